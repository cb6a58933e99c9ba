//! Describes a key of a `bandwidth=` zone in bytes, because its permits are units of time.

use serde_json::{Value, json};

use super::query::NumberOrText;
use crate::admission::{Check, EventLoop, KeyId, Reason, Zone};
use crate::config::parse_bandwidth_plan;
use crate::limiter::Rule;
use crate::limiter::pacing::Bandwidth;

/// Returns the key's override, or else `plan`, or else the default. It is `None` in other zones,
/// and for an unlimited plan.
pub(super) fn resolve_bandwidth(
    zone: &Zone,
    id: KeyId,
    plan: Option<&NumberOrText>,
    events: &dyn EventLoop,
) -> Option<Bandwidth> {
    let default = zone.spec.bandwidth()?;
    match (zone.get_restrictions(id, events).limit, plan) {
        (Some(active), _) => Some(default.with_bytes_per_second(active.limit)),
        (None, Some(&NumberOrText::Number(plan))) => Some(default.with_bytes_per_second(plan)),
        (None, Some(NumberOrText::Text(text))) => {
            parse_bandwidth_plan(default, text.as_bytes()).value
        }
        (None, None) => Some(default),
    }
}

/// Replaces the `fields` of a lookup, whose peek at the key's usage was `usage`. `rule` has
/// the zone's largest burst, at its default plan.
pub(super) fn convert_lookup(fields: &mut Value, bandwidth: Bandwidth, usage: &Check, rule: &Rule) {
    // The default burst is a duration, and `burst=` is a size.
    let burst_bandwidth = (usage.zone.spec.bandwidth()).filter(|_| *rule != usage.zone.rule);
    let burst_bytes = burst_bandwidth
        .unwrap_or(bandwidth)
        .to_bytes(rule.capacity());
    let used_bytes = bandwidth.to_bytes(usage.get_usage());
    fields["limit"] = json!(bandwidth.bytes_per_second());
    fields["used"] = json!(used_bytes);
    fields["remaining"] = json!(burst_bytes.saturating_sub(used_bytes));
    if fields["reason"] != Reason::Banned.name() {
        fields["passes"] = json!(true);
        fields["reason"] = Value::Null;
        fields["retry_ms"] = Value::Null;
    }
}
