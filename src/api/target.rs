//! Resolves a query's key and rule in its zone.

use super::error::HttpError;
use super::key_selector::KeySelector;
use super::query::NumberOrText;
use crate::admission::{Check, EventLoop, KeyId, Zone};
use crate::config::{KeyFormat, parse_anchor, parse_bandwidth_plan, parse_plan};
use crate::limiter::billing::Plan;
use crate::limiter::{KeyName, Permits, Rule};

/// One `origin_limit` directive, as it applies in one block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AppliedLimit {
    /// `None` for `burst=$variable`.
    pub burst: Option<u32>,
    /// `None` if the cost depends on the request.
    pub cost: Option<Permits>,
    pub is_dry_run: bool,
}

/// The zone that a query applies to.
pub struct TargetZone {
    pub zone: &'static Zone,
    /// The zone's rule, with the largest burst that any directive configures for it.
    pub rule: Rule,
    pub format: KeyFormat,
    pub limits: Vec<AppliedLimit>,
}

pub(super) struct TargetKey {
    pub name: KeyName,
    /// `None` if the query has an id.
    pub bytes: Option<Vec<u8>>,
}

impl TargetKey {
    pub fn id(&self) -> KeyId {
        KeyId(self.name.id)
    }

    pub fn build_check(&self, zone: &'static Zone, rule: Rule, cost: Permits) -> Check {
        let mut check = match &self.bytes {
            Some(bytes) => Check::new(zone, bytes, rule, 0),
            None => Check::from_id(zone, self.id(), rule),
        };
        check.cost = cost;
        check
    }
}

impl TargetZone {
    /// Returns `all`, `some` or `none`: how many of the zone's limits are dry runs.
    pub(super) fn describe_dry_runs(&self) -> &'static str {
        match self.limits.iter().filter(|limit| limit.is_dry_run).count() {
            0 => "none",
            count if count == self.limits.len() => "all",
            _ => "some",
        }
    }

    pub(super) fn resolve_key(
        &self,
        selector: KeySelector,
        events: &dyn EventLoop,
    ) -> Result<TargetKey, HttpError> {
        let bytes = selector.encode_key(self.format)?;
        let id = match (selector, &bytes) {
            (KeySelector::Text(text), _) if self.is_known_id(text.trim(), events) => {
                return Err(HttpError::bad_request(
                    "key is the id of one of this zone's keys: give it as id",
                ));
            }
            (_, Some(bytes)) => self.zone.identify_key(bytes).1,
            (KeySelector::Id(text) | KeySelector::Text(text) | KeySelector::Hex(text), None) => {
                self.zone
                    .parse_id(text.trim())
                    .ok_or(HttpError::bad_request(
                        "id is not one of this zone: copy it from top, bans or usage",
                    ))?
            }
        };
        let address = (bytes.as_ref()).and_then(|bytes| self.format.extract_address(bytes));
        let name = self.zone.find_key_name(id, address);
        Ok(TargetKey { name, bytes })
    }

    /// A credential can have the form of an id, so only an id that this node has stored counts.
    fn is_known_id(&self, text: &str, events: &dyn EventLoop) -> bool {
        (self.zone.parse_id(text)).is_some_and(|id| self.zone.has_stored_key(id, events))
    }

    /// Returns the zone's rule with the `plan` and the `anchor` of a query.
    pub(super) fn resolve_terms(
        &self,
        plan: Option<&NumberOrText>,
        anchor: Option<u64>,
    ) -> Result<RuleParameters, HttpError> {
        let (zone, spec) = (self.zone, &self.zone.spec);
        let mut terms = RuleParameters {
            rule: self.rule,
            plan: Plan::Unknown,
        };
        if let Some(day) = anchor {
            let parsed = parse_anchor(&terms.rule, day.to_string().as_bytes());
            if !parsed.is_valid || spec.anchor_variable().is_none() {
                return Err(HttpError::bad_request(
                    "anchor must be a day of the period, in a zone with anchor=$variable",
                ));
            }
            terms.rule = parsed.value;
        }
        let planned_rule =
            match plan {
                None => return Ok(terms),
                Some(_) if spec.plan_variable().is_none() => {
                    return Err(HttpError::bad_request(
                        "quota is only for a zone with plans",
                    ));
                }
                Some(&NumberOrText::Number(plan)) => Some(zone.replace_limit(&terms.rule, plan)),
                Some(NumberOrText::Text(text)) if let Some(default) = spec.bandwidth() => {
                    let parsed = parse_bandwidth_plan(default, text.as_bytes());
                    let error =
                        HttpError::bad_request("quota must be a size such as 5m, or unlimited");
                    parsed
                        .is_valid
                        .then_some(parsed.value)
                        .ok_or(error)?
                        .map(|_| terms.rule)
                }
                Some(NumberOrText::Text(text)) => {
                    let parsed = parse_plan(&terms.rule, text.as_bytes());
                    parsed.is_valid.then_some(parsed.value).ok_or(HttpError::bad_request(
                    "quota must be a number, unlimited, or in a rate= zone a rate such as 2r/m",
                ))?
                }
            };
        match planned_rule {
            Some(rule) => (terms.rule, terms.plan) = (rule, Plan::Limit(rule.capacity())),
            None => terms.apply_plan(zone, Plan::Unlimited),
        }
        Ok(terms)
    }
}

pub(super) struct RuleParameters {
    /// For an unlimited plan, it has the maximum limit.
    pub rule: Rule,
    pub plan: Plan,
}

impl RuleParameters {
    pub fn apply_plan(&mut self, zone: &Zone, plan: Plan) {
        let limit = match plan {
            Plan::Unknown => return,
            Plan::Unlimited => zone.get_max_limit(),
            Plan::Limit(limit) => limit,
        };
        (self.rule, self.plan) = (zone.replace_limit(&self.rule, limit), plan);
    }
}
