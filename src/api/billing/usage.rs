//! The `usage` action: one page of a zone's rows.

use serde_json::{Value, json};

use super::rows::{describe_period, require_calendar};
use crate::admission::{EventLoop, KeyId, Zone};
use crate::api::HttpError;
use crate::api::lists::{SearchText, add_key_fields};
use crate::api::query::{INVALID_CURSOR, PageRequest, PeriodName};
use crate::api::target::TargetZone;
use crate::fleet::ListingError;
use crate::limiter::{Calendar, Millis};

pub async fn list_usage(
    target: &TargetZone,
    period_name: PeriodName,
    page: PageRequest<'_>,
    events: &dyn EventLoop,
) -> Result<Value, HttpError> {
    let zone = target.zone;
    let next_boundary = find_next_boundary(zone, require_calendar(zone)?, events.wall_time());
    let cursor = page
        .cursor
        .map(|text| parse_cursor(text).ok_or(INVALID_CURSOR))
        .transpose()?;
    // The first number of a cursor is the boundary after the first page.
    let (expires_at, position) = match cursor.as_deref() {
        Some([expires_at, position @ ..]) => (*expires_at, Some(position)),
        _ => (next_boundary.into(), None),
    };
    let (rows, next_position) =
        zone.list_rows(position, page.size, events)
            .await
            .map_err(|error| {
                let status = match error {
                    ListingError::InvalidCursor => return INVALID_CURSOR,
                    ListingError::ShardChanged => 409,
                    ListingError::Failed(_) => 503,
                };
                HttpError::from_message(status, error.to_string())
            })?;
    if u128::from(events.wall_time()) >= expires_at {
        return Err(HttpError::new(
            409,
            "a period has ended since the first page, so the pages would mix periods: start again",
        ));
    }
    let search = SearchText::new(page.search);
    let rows = rows.iter().filter_map(|(name, row)| {
        let period = match period_name {
            PeriodName::Current => &row.current,
            PeriodName::Previous => &row.previous,
        };
        let is_listed = period.end != 0 && search.matches(KeyId(name.id), name.label());
        is_listed.then(|| add_key_fields(name, describe_period(zone, period)))
    });
    let mut response =
        json!({"next": next_position.map(|position| format_cursor(expires_at, position))});
    response["rows"] = rows.collect();
    Ok(response)
}

/// Returns the earliest time after `now` at which the period of any key can end.
fn find_next_boundary(zone: &Zone, calendar: &Calendar, now: Millis) -> Millis {
    let anchors = match zone.spec.anchor_variable() {
        Some(_) => 1..=calendar.unit().max_anchor(),
        None => calendar.anchor()..=calendar.anchor(),
    };
    (anchors.map(|day| calendar.with_anchor(day).get_period(now).end)).fold(Millis::MAX, Ord::min)
}

fn format_cursor(expires_at: u128, position: Vec<u128>) -> String {
    let numbers = [expires_at].into_iter().chain(position);
    Vec::from_iter(numbers.map(|number| format!("{number:x}"))).join(".")
}

fn parse_cursor(text: &str) -> Option<Vec<u128>> {
    (text
        .split('.')
        .map(|number| u128::from_str_radix(number, 16).ok()))
    .collect()
}
