//! The `credit` action.

use serde_json::Value;

use super::rows::{describe_written_key, require_calendar};
use crate::admission::billing::{RowTerms, RowUpdate};
use crate::admission::{EventLoop, Requester, Source};
use crate::api::target::TargetZone;
use crate::api::{HttpError, Query};
use crate::limiter::{Calendar, Permits};

pub async fn add_credit(
    target: &TargetZone,
    query: &Query,
    amount: Permits,
    idempotency_key: &str,
    requester: &dyn Requester,
    events: &dyn EventLoop,
) -> Result<Value, HttpError> {
    let zone = target.zone;
    require_calendar(zone)?;
    if amount > Calendar::MAX_LIMIT {
        return Err(HttpError::bad_request(
            "amount must be at most 1000000000000",
        ));
    }
    let key = target.resolve_key(query.select_key()?, events)?;
    let terms = target.resolve_terms(query.quota.as_ref(), query.anchor)?;
    zone.fetch_rows(&[key.id()], events).await;
    zone.fill_row(
        key.id(),
        RowTerms {
            plan: terms.plan,
            anchor: query.anchor.map(|day| day as u8),
            label: key.name.label(),
        },
        events,
    );
    let update = RowUpdate::Credit {
        amount,
        idempotency_key,
    };
    let (source, effect) = zone.update_row(key.id(), update, events).await;
    let is_added = effect != 0;
    if source == Source::Fallback {
        return Err(HttpError::new(
            503,
            "Redis did not confirm the credit: repeat it with the same idempotency_key",
        ));
    }
    if is_added {
        let message = format_args!(
            "added a credit of {amount} to a key of zone \"{}\"",
            zone.name()
        );
        requester.log_change(format_args!("{message}, {}", key.name));
    }
    let mut response = describe_written_key(zone, key, source, events);
    response["added"] = if is_added { amount } else { 0 }.into();
    Ok(response)
}
