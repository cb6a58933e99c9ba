//! The `lookup` action: reads a key's usage, and decides its next request without charging it.
//!
//! The burst, the cost and the overage of that request depend on its location and its variables.
//! It is therefore decided twice, with the most lenient and with the strictest values. If the two
//! decisions differ, the response names the values that the caller must supply.

use serde_json::{Value, json};

use super::bandwidth::{convert_lookup, resolve_bandwidth};
use super::lists::describe_key;
use super::target::{TargetKey, TargetZone};
use super::{HttpError, Query};
use crate::admission::billing::peek_checks;
use crate::admission::{Check, EventLoop, Source};
use crate::config::billing::MAX_PERCENT;
use crate::limiter::billing::{Plan, Row};
use crate::limiter::{Bucket, Millis, Permits, Rule};
use crate::reason::Reason;

/// The range of a parameter over the zone's limits.
#[derive(Clone, Copy)]
struct Bounds {
    min: Permits,
    /// `None` if a variable sets the parameter.
    max: Option<Permits>,
}

impl Bounds {
    /// `queried_value` replaces `values`, in which `None` is a variable.
    fn new(queried_value: Option<Permits>, values: impl Iterator<Item = Option<Permits>>) -> Self {
        let values =
            queried_value.map_or_else(|| Vec::from_iter(values), |value| vec![Some(value)]);
        Self {
            min: values.iter().min().copied().flatten().unwrap_or(0),
            max: (values.iter()).try_fold(0, |max, &value| Some(value?.max(max))),
        }
    }

    fn is_exact(self) -> bool {
        self.max == Some(self.min)
    }
}

/// What is known about a key's next request.
struct NextRequest {
    rule: Rule,
    is_unlimited: bool,
    bursts: Bounds,
    costs: Bounds,
    overages: Bounds,
    /// The parameters without which the key's limit is unknown.
    unknown_terms: Vec<&'static str>,
}

impl NextRequest {
    /// `row` supplies the plan and the anchor that `query` lacks.
    fn new(
        target: &TargetZone,
        query: &Query,
        row: Option<&Row>,
        has_override: bool,
    ) -> Result<Self, HttpError> {
        let (zone, spec, limits) = (target.zone, &target.zone.spec, &target.limits);
        if query.burst.is_some() && !matches!(zone.rule, Rule::Bucket(_)) {
            return Err(HttpError::bad_request("burst is only for a rate= zone"));
        }
        if query.overage.is_some() && spec.billing.overage_variable.is_none() {
            return Err(HttpError::bad_request(
                "overage is only for a zone with overage=$variable",
            ));
        }
        let needs_plan = spec.plan_variable().is_some() && query.quota.is_none();
        let stored_plan = row
            .filter(|_| needs_plan)
            .map_or(Plan::Unknown, |row| row.current.plan);
        let mut terms = target.resolve_terms(query.quota.as_ref(), query.anchor)?;
        terms.apply_plan(zone, stored_plan);
        let is_unlimited = terms.plan == Plan::Unlimited && !has_override;

        let queried_burst = match terms.rule {
            _ if is_unlimited => Some(Bucket::MAX_BURST),
            // The override of an unlimited key has the zone's largest fixed burst.
            Rule::Bucket(bucket) if terms.plan == Plan::Unlimited => Some(bucket.burst()),
            _ => query.burst,
        };
        let bursts = Bounds::new(
            queried_burst.map(Permits::from),
            limits.iter().map(|limit| limit.burst.map(Permits::from)),
        );
        let configured_overage = match terms.rule {
            Rule::Calendar(calendar) if spec.billing.overage_variable.is_none() => {
                Some(calendar.overage_percent().into())
            }
            Rule::Calendar(_) => None,
            Rule::Window(_) | Rule::Bucket(_) | Rule::Slots(_) => Some(0),
        };
        Ok(Self {
            rule: terms.rule,
            is_unlimited,
            bursts,
            costs: Bounds::new(
                query.cost.or(is_unlimited.then_some(1)),
                limits.iter().map(|limit| limit.cost),
            ),
            overages: Bounds::new(query.overage, [configured_overage].into_iter()),
            unknown_terms: select_names([
                (
                    "plan",
                    needs_plan && stored_plan == Plan::Unknown && !has_override,
                ),
                ("burst", bursts.max.is_none()),
                (
                    "anchor",
                    spec.anchor_variable().is_some()
                        && query.anchor.is_none()
                        && row.is_none_or(|row| row.anchor == 0),
                ),
            ]),
        })
    }

    /// Returns the checks for the key's usage, for the most lenient request and for the strictest.
    fn build_checks(&self, target: &TargetZone, key: &TargetKey) -> Vec<Check> {
        let Self {
            bursts,
            costs,
            overages,
            ..
        } = *self;
        let build_check = |(burst, overage, cost): (Option<Permits>, Option<Permits>, Permits)| {
            let overage = overage.unwrap_or(Permits::MAX).min(MAX_PERCENT.into());
            let rule = match (self.rule, burst) {
                (Rule::Bucket(bucket), Some(burst)) => {
                    Rule::Bucket(bucket.with_burst(burst as u32, None))
                }
                (Rule::Calendar(calendar), _) => {
                    Rule::Calendar(calendar.with_overage(overage as u32))
                }
                (rule, _) => rule,
            };
            key.build_check(target.zone, rule, cost)
        };
        // A peek with a cost of 0 only reads the usage.
        let parameters = [
            (bursts.max, Some(overages.min), 0),
            (bursts.max, overages.max, costs.min.max(1)),
            (
                Some(bursts.min),
                Some(overages.min),
                costs.max.unwrap_or(costs.min).max(1),
            ),
        ];
        parameters.map(build_check).into()
    }

    /// Returns the reason and the wait of a refusal that does not depend on an unknown term.
    fn find_refusal(&self, check: &Check) -> Option<(Reason, Option<Millis>)> {
        let is_certain =
            |&reason: &Reason| reason == Reason::Banned || self.unknown_terms.is_empty();
        let retry_ms = check.cause.is_temporary().then_some(check.decision.wait_ms);
        Some((check.get_reason().filter(is_certain)?, retry_ms))
    }

    /// Returns the parameters that could decide a request that passes under the most lenient ones.
    fn list_deciding_parameters(&self, strict: &Check) -> Vec<&'static str> {
        select_names([
            (
                "burst",
                strict.is_refused() && self.bursts.max.is_some() && !self.bursts.is_exact(),
            ),
            ("overage", strict.is_refused() && !self.overages.is_exact()),
            (
                "cost",
                self.costs.max.is_none() || strict.is_refused() && !self.costs.is_exact(),
            ),
        ])
    }
}

pub(super) async fn look_up_key(
    target: &TargetZone,
    query: &Query,
    events: &dyn EventLoop,
) -> Result<Value, HttpError> {
    let (zone, key) = (
        target.zone,
        target.resolve_key(query.select_key()?, events)?,
    );
    let row = match zone.rule {
        Rule::Calendar(_) => zone.fetch_rows(&[key.id()], events).await.0[0],
        Rule::Window(_) | Rule::Bucket(_) | Rule::Slots(_) => None,
    };
    let has_override = zone.get_restrictions(key.id(), events).limit.is_some();
    let request = NextRequest::new(target, query, row.as_ref(), has_override)?;
    let checks = peek_checks(request.build_checks(target, &key), events).await;
    let [usage, lenient, strict] = [0, 1, 2].map(|index| &checks[index]);
    let source = checks
        .iter()
        .map(|check| check.source)
        .fold(Source::Local, Ord::max);
    if source == Source::Fallback && zone.is_concurrency_limit() && key.bytes.is_none() {
        return Err(HttpError::new(
            409,
            "while Redis is down, slots are looked up by key, not by id",
        ));
    }

    let backoff_end = zone.get_backoff_end(key.id(), events.now());
    let backoff = backoff_end.map(|end| (Reason::Backoff, Some(end - events.now())));
    let (refusal, mut unknown) = (
        request.find_refusal(lenient).or(backoff),
        request.unknown_terms.clone(),
    );
    if refusal.is_none() {
        unknown.extend(request.list_deciding_parameters(strict));
    }
    // The peeks are separate calls, so the key's usage may have changed between them.
    let refusal = refusal.or(request.find_refusal(strict).filter(|_| unknown.is_empty()));
    let hide_if_unlimited = |permits: Permits| (!request.is_unlimited).then_some(permits);
    let mut fields = json!({
        "limit": hide_if_unlimited(usage.decision.limit),
        "used": usage.get_usage(),
        "remaining": hide_if_unlimited(usage.get_remaining()),
        "reset_ms": usage.decision.reset_ms,
        "passes": if refusal.is_some() { Some(false) } else { unknown.is_empty().then_some(true) },
        "reason": refusal.map(|(reason, _)| reason.name()),
        "retry_ms": refusal.and_then(|(_, retry_ms)| retry_ms),
        "unknown": unknown,
        "dry_runs": target.describe_dry_runs(),
        "pending": zone.has_pending_change(key.id(), events),
    });
    if let Some(row) = row {
        fields["credit"] = row.current.credit.into();
    }
    if let Some(bandwidth) = resolve_bandwidth(zone, key.id(), query.quota.as_ref(), events) {
        convert_lookup(&mut fields, bandwidth, usage, &target.rule);
    }
    Ok(describe_key(
        zone,
        &zone.add_label(key.name),
        source,
        fields,
        events,
    ))
}

fn select_names<const N: usize>(candidates: [(&'static str, bool); N]) -> Vec<&'static str> {
    let selected = candidates
        .into_iter()
        .filter(|&(_, is_selected)| is_selected);
    selected.map(|(name, _)| name).collect()
}
