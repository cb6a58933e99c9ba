//! Logs that a billing zone is filling up, and each row that it has lost.

use nginx_sys::NGX_LOG_ERR;

use crate::admission::{KeyId, Zone};
use crate::limiter::Millis;
use crate::nginx::sys::log::Log;
use crate::store::LostRow;

/// Every process that writes to `zone` must call it regularly. `now` is Unix time.
pub fn log_capacity_problems(zone: &Zone, log: Log, now: Millis) {
    let (memory, name) = (zone.table.storage.memory(), zone.name());
    let Some(rows) = memory.rows() else { return };
    if let Some(key_count) = rows.claim_capacity_warning(now) {
        let capacity = rows.capacity();
        let message = format_args!(
            "origin_limit zone \"{name}\" retains {key_count} keys, which is 80% or more of its \
             capacity of {capacity}: raise its size"
        );
        log.write(NGX_LOG_ERR, message);
    }
    for LostRow { row, label } in memory.take_losses() {
        // The debug format escapes quotes and control characters, which a client could inject.
        let message = format_args!(
            "origin_limit zone \"{name}\" is full, and has lost the usage of a key, id {}, label \
             {label:?}, used {}, previous period {}",
            KeyId(row.id),
            row.current.used(),
            row.previous.used(),
        );
        log.write(NGX_LOG_ERR, message);
    }
}
