//! Detects a stale keepalive connection, and replaces a cached connection with a new one.

use nginx_sys::*;

use crate::limiter::Millis;
use crate::nginx::sys::accessors::ol_was_closed_while_idle;
use crate::nginx::sys::process;

/// Added to the round-trip time, for scheduling delays in the worker and in the backend.
const SCHEDULING_MARGIN_MS: Millis = 50;

// Defined in `sys/keepalive.c`.
unsafe extern "C" {
    fn ol_get_round_trip_ms(peer_connection: *mut ngx_peer_connection_t) -> u32;
    pub fn ol_bypass_keepalive_cache(
        peer_connection: *mut ngx_peer_connection_t,
        code: ngx_int_t,
    ) -> ngx_int_t;
}

/// Whether the failed attempt used a keepalive connection, received no byte, and failed within one
/// round trip plus [`SCHEDULING_MARGIN_MS`]. A later failure means that the backend received the
/// request.
///
/// # Safety
///
/// `upstream` belongs to a live request that is in the balancer's `free`.
pub unsafe fn was_connection_stale(upstream: *mut ngx_http_upstream_t) -> bool {
    // SAFETY: `upstream` is live, and `ol_was_closed_while_idle` is true only if it has a connection.
    unsafe {
        ol_was_closed_while_idle(upstream) && {
            let round_trip_ms = Millis::from(ol_get_round_trip_ms(&raw mut (*upstream).peer));
            process::now() - (*upstream).start_time as Millis
                <= round_trip_ms + SCHEDULING_MARGIN_MS
        }
    }
}
