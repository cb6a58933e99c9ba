//! Evaluates a limit's variables into a [`Check`].

use std::cell::RefCell;

use nginx_sys::NGX_LOG_ERR;

use super::LimitedClient;
use crate::admission::{self, Cause, Check, RequestPart, RequestState, Terms};
use crate::config::billing::parse_overage;
use crate::config::{ParsedValue, parse_anchor, parse_burst, parse_cost, parse_plan};
use crate::limiter::{Bucket, Permits, Rule};
use crate::nginx::conf::limit::{CostValue, Limit};
use crate::nginx::conf::zone::{VariableBurst, Zone};
use crate::nginx::runtime::Worker;
use crate::nginx::sys::log::Log;
use crate::nginx::sys::process;

/// Adds the check for `limit` to the open transaction of `part`, unless the client skips the zone.
#[inline(always)]
pub fn add_check(
    limit: &Limit,
    client: &impl LimitedClient,
    state: &RefCell<RequestState>,
    part: RequestPart,
) {
    let (key, mut evaluated_terms) = (client.evaluate_zone_key(&limit.zone.key), None);
    let terms = match &limit.fixed_terms {
        Some(terms) if !key.is_empty() && !client.is_key_ambiguous(&limit.zone.key) => terms,
        _ => {
            evaluate_terms(limit, key, client, (state, part), &mut evaluated_terms);
            let Some(terms) = &evaluated_terms else {
                return;
            };
            terms
        }
    };
    (state.borrow_mut().admission_mut(part)).add_key(&limit.template, key, terms, &Worker);
}

/// Stores the limit's rule and cost in `terms`. If the key is exempt, invalid or metered, it adds
/// the check itself instead.
#[inline(never)]
fn evaluate_terms(
    limit: &Limit,
    key: &[u8],
    client: &impl LimitedClient,
    (state, part): (&RefCell<RequestState>, RequestPart),
    terms: &mut Option<Terms>,
) {
    let rule = evaluate_limit_rule(limit, client);
    if let Some(rule) = rule
        && !key.is_empty()
        && !client.is_key_ambiguous(&limit.zone.key)
        && let Some(cost) = evaluate_cost(limit, client)
    {
        *terms = Some(Terms::new(rule, cost));
    } else if let Some(check) = evaluate_check(limit, key, rule, client) {
        (state.borrow_mut().admission_mut(part)).add(check, &Worker);
    }
}

/// Returns `None` if the client skips the zone.
pub fn build_check(limit: &Limit, client: &impl LimitedClient) -> Option<Check> {
    let key = client.evaluate_zone_key(&limit.zone.key);
    evaluate_check(limit, key, evaluate_limit_rule(limit, client), client)
}

/// Whether the client's plan exempts it from `limit`. A billing zone exempts no key.
pub fn has_unlimited_plan(limit: &Limit, client: &impl LimitedClient) -> bool {
    let is_unlimited = |plan| parse_plan(&limit.rule, plan).value.is_none();
    !matches!(limit.rule, Rule::Calendar(_))
        && (limit.zone.plan).is_some_and(|plan| is_unlimited(plan.evaluate(client)))
}

/// Returns `None` for an unlimited plan.
#[inline(always)]
fn evaluate_limit_rule(limit: &Limit, client: &impl LimitedClient) -> Option<Rule> {
    match limit.has_rule_variables {
        true => evaluate_rule(limit.zone, &limit.rule, limit.declared.burst, None, client),
        false => Some(limit.rule),
    }
}

/// Returns `None` for a metered cost, which depends on the key's limit.
#[inline(always)]
fn evaluate_cost(limit: &Limit, client: &impl LimitedClient) -> Option<Permits> {
    match &limit.cost {
        CostValue::Fixed(cost) => Some(*cost),
        CostValue::Variable(cost) => {
            let reading = parse_cost(&limit.rule, cost.evaluate(client));
            Some(validate_reading(&limit.zone.core, "cost", reading))
        }
        CostValue::Metered(_) => None,
    }
}

#[inline(never)]
fn evaluate_check(
    limit: &Limit,
    key: &[u8],
    rule: Option<Rule>,
    client: &impl LimitedClient,
) -> Option<Check> {
    let zone = limit.zone;
    if key.is_empty() {
        client.count_empty_key(zone);
    }
    let is_ambiguous = client.is_key_ambiguous(&zone.key);
    let mut check = build_key_check(zone, key, rule, is_ambiguous, Some(client))?;
    limit.template.apply_parameters(&mut check);
    if let CostValue::Metered(spec) = limit.cost {
        return client.reserve_metered_cost(spec, check);
    }
    check.cost = evaluate_cost(limit, client)?;
    Some(check)
}

/// Returns a check that reads the usage of the client's key, or `None` if it skips the zone.
pub fn build_lookup(zone: &'static Zone, client: &impl LimitedClient) -> Option<Check> {
    let key = client.evaluate_zone_key(&zone.key);
    let rule = evaluate_rule(
        zone,
        &zone.get_lookup_rule(),
        zone.burst.get(),
        None,
        client,
    );
    let is_ambiguous = client.is_key_ambiguous(&zone.key);
    build_key_check(zone, key, rule, is_ambiguous, Some(client))
}

/// Returns a check with a cost of 0, or `None` if the client skips the zone. `rule` is `None` for
/// an unlimited plan.
#[inline(always)]
pub fn build_key_check(
    zone: &'static Zone,
    key: &[u8],
    rule: Option<Rule>,
    is_ambiguous: bool,
    client: Option<&impl LimitedClient>,
) -> Option<Check> {
    let (rule, refusal) = match rule {
        Some(rule) if !key.is_empty() && !is_ambiguous => (rule, None),
        _ => resolve_exemption(zone, key, is_ambiguous, client)?,
    };
    let mut check = Check::new(&zone.core, key, rule, 0);
    if let Some(cause) = refusal {
        check.refuse(cause);
    }
    Some(check)
}

/// For an empty or ambiguous key or an unlimited plan, returns the rule and the cause of an
/// immediate refusal. Returns `None` if the client skips the zone.
#[cold]
fn resolve_exemption(
    zone: &Zone,
    key: &[u8],
    is_ambiguous: bool,
    client: Option<&impl LimitedClient>,
) -> Option<(Rule, Option<Cause>)> {
    let core = &zone.core;
    // A `map` may turn an ambiguous client into an empty key or an unlimited plan.
    if is_ambiguous {
        Some((core.rule, Some(Cause::AmbiguousKey)))
    } else if key.is_empty() {
        (core.spec.rejects_empty_key && !client.is_some_and(LimitedClient::is_preflight))
            .then_some((core.rule, Some(Cause::MissingKey)))
    } else {
        // An unlimited plan does not lift a ban or an override.
        core.has_restrictions(key, &Worker).then(|| {
            let restrictions = core.get_restrictions(core.identify_key(key).1, &Worker);
            let rule = match core.replace_limit(&zone.get_lookup_rule(), core.get_max_limit()) {
                // Only an override makes the burst apply.
                Rule::Bucket(bucket) if restrictions.limit.is_none() => {
                    Rule::Bucket(bucket.with_burst(Bucket::MAX_BURST, None))
                }
                rule => rule,
            };
            (rule, None)
        })
    }
}

/// Returns `rule` with the burst, the anchor and the plan of the client's key, or `None` for an
/// unlimited plan. `plan` takes precedence over the zone's variable.
#[inline(never)]
pub fn evaluate_rule(
    zone: &Zone,
    rule: &Rule,
    burst: Option<VariableBurst>,
    plan: Option<&[u8]>,
    client: &impl LimitedClient,
) -> Option<Rule> {
    let mut rule = *rule;
    if let Some(VariableBurst { value, delay_after }) = burst {
        let reading = parse_burst(&rule, value.evaluate(client), delay_after);
        rule = validate_reading(&zone.core, "burst", reading);
    }
    if let Some(anchor) = zone.anchor {
        rule = validate_reading(
            &zone.core,
            "anchor",
            parse_anchor(&rule, anchor.evaluate(client)),
        );
    }
    if let Some(overage) = zone.overage {
        rule = validate_reading(
            &zone.core,
            "overage",
            parse_overage(&rule, overage.evaluate(client)),
        );
    }
    match plan.or_else(|| Some(zone.plan?.evaluate(client))) {
        Some(plan) => apply_plan(zone, &rule, plan),
        None => Some(rule),
    }
}

/// Returns `rule` under the plan in `text`. For `unlimited` it returns `None`, except in a billing
/// zone, which still counts the key.
#[inline]
pub fn apply_plan(zone: &Zone, rule: &Rule, text: &[u8]) -> Option<Rule> {
    validate_reading(&zone.core, "plan", parse_plan(rule, text)).or_else(|| match rule {
        Rule::Calendar(calendar) => Some(Rule::Calendar(calendar.without_limit())),
        _ => None,
    })
}

/// Returns the value of `reading`, and counts it if it is invalid.
#[inline]
pub fn validate_reading<T>(zone: &admission::Zone, parameter: &str, reading: ParsedValue<T>) -> T {
    if !reading.is_valid {
        report_invalid_value(zone, parameter);
    }
    reading.value
}

/// The value itself is not logged, because it may be a client's secret.
#[cold]
fn report_invalid_value(zone: &admission::Zone, parameter: &str) {
    if zone.counters.add_invalid_value(process::now()) {
        let zone = zone.name();
        let message = format_args!(
            "origin_limit zone \"{zone}\" got an unusable {parameter}: it is no number, or is above the maximum"
        );
        Log::from_cycle().write(NGX_LOG_ERR, message);
    }
}
