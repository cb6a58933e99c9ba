//! The JSON of a key's row.

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::admission::{EventLoop, Source, Zone};
use crate::api::HttpError;
use crate::api::lists::describe_key;
use crate::api::target::TargetKey;
use crate::limiter::billing::{PeriodUsage, Plan};
use crate::limiter::{Calendar, Millis, Rule};

pub fn require_calendar(zone: &Zone) -> Result<&Calendar, HttpError> {
    match &zone.rule {
        Rule::Calendar(calendar) => Ok(calendar),
        _ => Err(HttpError::new(
            409,
            "this action needs a billing zone, which has period=",
        )),
    }
}

pub fn describe_period(zone: &Zone, period: &PeriodUsage) -> Value {
    let limit = match period.plan {
        Plan::Limit(limit) => Some(limit),
        Plan::Unknown if zone.spec.plan_variable().is_none() => Some(zone.rule.capacity()),
        Plan::Unknown | Plan::Unlimited => None,
    };
    let to_timestamp = |time: Millis| Timestamp::from_millisecond(time as i64).ok();
    json!({
        "start": to_timestamp(period.start),
        "end": to_timestamp(period.end),
        "limit": limit,
        "credit": period.credit,
        "used": period.used(),
        "overage": limit.map_or(0, |limit| period.used().saturating_sub(limit + period.credit)),
    })
}

/// Describes the current period of `key` after a write.
pub fn describe_written_key(
    zone: &Zone,
    key: TargetKey,
    source: Source,
    events: &dyn EventLoop,
) -> Value {
    let row = zone.get_row(key.id(), events).unwrap_or_default();
    let fields = describe_period(zone, &row.current);
    describe_key(zone, &zone.add_label(key.name), source, fields, events)
}
