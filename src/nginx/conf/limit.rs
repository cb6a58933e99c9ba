//! One `origin_limit` directive.

use nginx_sys::NGX_HTTP_UPS_CONF;

use super::zone::{VariableBurst, Zone};
use super::zones::Zones;
use crate::admission::{CheckTemplate, DryRun, Terms, attach_reservation_hooks};
use crate::api::AppliedLimit;
use crate::config::{Cost, LimitSpec, MeterSpec, Tier, is_set_after_limits, iter_variable_names};
use crate::limiter::{Permits, Rule};
use crate::nginx::sys::parser::{ConfigFailure, Parser, SourceLocation};
use crate::nginx::sys::value::ComplexValue;

#[derive(Clone, Copy)]
pub enum CostValue {
    Fixed(Permits),
    Variable(ComplexValue),
    Metered(MeterSpec),
}

/// A parsed limit. Its zone may be declared later in the configuration.
pub struct DeclaredLimit {
    pub spec: LimitSpec,
    pub location: SourceLocation,
    pub burst: Option<VariableBurst>,
    cost: CostValue,
    settle: Option<ComplexValue>,
    is_in_upstream: bool,
}

/// A limit with its zone, rule and variables resolved, so that a request only evaluates it.
#[derive(Clone, Copy)]
pub struct Limit {
    pub zone: &'static Zone,
    pub rule: Rule,
    /// Whether a variable sets the plan, the anchor, the overage or the burst.
    pub has_rule_variables: bool,
    pub cost: CostValue,
    /// `None` if a variable sets the rule or the cost.
    pub fixed_terms: Option<Terms>,
    pub template: CheckTemplate,
    /// Whether the next limit of the block belongs to another transaction.
    pub ends_transaction: bool,
    pub declared: &'static DeclaredLimit,
}

impl DeclaredLimit {
    /// The result lives as long as the configuration.
    pub fn new(parser: &Parser, spec: LimitSpec) -> Result<&'static Self, ConfigFailure> {
        let cost = match &spec.cost {
            Cost::Fixed(cost) => CostValue::Fixed(*cost),
            Cost::Metered(meter) => CostValue::Metered(*meter),
            Cost::Variable(text) => CostValue::Variable(parser.compile_value(text)?),
        };
        let compile = |text: &Option<String>| {
            text.as_ref()
                .map(|text| parser.compile_value(text))
                .transpose()
        };
        let delay_after = spec.delay_after;
        let limit = parser.store_in_pool(Self {
            burst: compile(&spec.burst_variable)?.map(|value| VariableBurst { value, delay_after }),
            settle: compile(&spec.settle)?,
            spec,
            location: parser.source_location(),
            cost,
            is_in_upstream: parser.is_in_block(NGX_HTTP_UPS_CONF),
        });
        // SAFETY: it was just put in the configuration's pool, and nothing else refers to it.
        Ok(unsafe { &*limit.ok_or(ConfigFailure::AlreadyLogged)? })
    }

    pub fn resolve(
        &'static self,
        parser: &Parser,
        zones: &'static Zones,
    ) -> Result<Limit, ConfigFailure> {
        let zone = zones.resolve_name(&self.spec.zone, &self.location)?;
        let rule = self.spec.build_rule(&zone.resolved, zone.plan.is_some());
        let rule = rule.map_err(|error| self.location.attach_to_error(error))?;
        let tier = match self.is_in_upstream {
            true => Tier::Upstream,
            false => zone.core.spec.tier,
        };
        if let Cost::Metered(spec) = self.spec.cost {
            zones.meters.add_limit(spec.meter, &self.location)?;
        }
        if self.spec.settle.is_some() {
            attach_reservation_hooks(&zone.core);
        }
        zone.applied_rules.borrow_mut().push((tier, rule));
        zone.burst.update(|first_burst| first_burst.or(self.burst));
        let settle = self.settle.map(|value| zones.add_settle_value(value));
        let dry_run = match self.spec.is_dry_run {
            true => DryRun::Explicit,
            false => DryRun::Off,
        };
        let has_rule_variables =
            zone.plan.or(zone.anchor).or(zone.overage).is_some() || self.burst.is_some();
        let limit = Limit {
            has_rule_variables,
            fixed_terms: match self.cost {
                CostValue::Fixed(cost) if !has_rule_variables => Some(Terms::new(rule, cost)),
                _ => None,
            },
            zone,
            rule,
            cost: self.cost,
            template: CheckTemplate::new(&zone.core, settle, tier, dry_run),
            ends_transaction: true,
            declared: self,
        };
        for name in limit
            .iter_variables()
            .filter(|name| is_set_after_limits(name, self.is_in_upstream))
        {
            limit.warn_unset_variable(
                parser,
                &name,
                "use one of the request or from auth_request_set, or settle= for a cost",
            );
        }
        Ok(limit)
    }
}

impl Limit {
    /// Returns the names of the variables that a decision evaluates.
    pub fn iter_variables(&self) -> impl Iterator<Item = String> {
        let cost = match &self.declared.spec.cost {
            Cost::Variable(text) => Some(text.as_str()),
            Cost::Fixed(_) | Cost::Metered(_) => None,
        };
        let zone = &self.zone.core.spec;
        let burst = self.declared.spec.burst_variable.as_deref();
        let texts = [
            Some(zone.key.as_str()),
            zone.plan_variable(),
            zone.anchor_variable(),
            zone.billing.overage_variable.as_deref(),
            cost,
            burst,
            zone.label.as_deref(),
        ];
        texts.into_iter().flatten().flat_map(iter_variable_names)
    }

    pub fn warn_unset_variable(&self, parser: &Parser, variable: &str, remedy: &str) {
        let zone = self.zone.name();
        let message =
            format_args!("${variable} has no value yet when zone \"{zone}\" reads it: {remedy}");
        parser.warn(&self.declared.location, message);
    }

    pub fn has_meter(&self) -> bool {
        matches!(self.cost, CostValue::Metered(_))
    }

    /// Whether the limit can be evaluated only after the request body has been read.
    pub fn needs_body(&self, zones: &Zones) -> bool {
        self.has_meter() || (self.iter_variables()).any(|name| zones.body_variables.contains(&name))
    }

    #[inline]
    pub fn is_dry_run(&self) -> bool {
        self.template.dry_run != DryRun::Off
    }
}

/// Orders `limits` as they are decided, and marks the end of each transaction: first the enforced
/// limits together, then each limit with its own `dry_run` parameter alone.
pub fn group_into_transactions(
    limits: impl Iterator<Item = Limit>,
    is_block_dry_run: bool,
) -> Vec<Limit> {
    let mut limits = Vec::from_iter(limits);
    limits.sort_by_key(|limit| limit.template.dry_run);
    let shared_count = limits.partition_point(|limit| limit.template.dry_run != DryRun::Explicit);
    let shared_zones = Vec::from_iter(
        limits[..shared_count]
            .iter()
            .map(|limit| limit.template.zone),
    );
    for (index, limit) in limits.iter_mut().enumerate() {
        if index < shared_count {
            limit.template.join_transaction(&shared_zones);
        }
        limit.ends_transaction = index + 1 >= shared_count;
        if is_block_dry_run {
            limit.template.dry_run = limit.template.dry_run.max(DryRun::Block);
        }
        limit.zone.add_applied_limit(AppliedLimit {
            burst: match limit.rule {
                Rule::Bucket(bucket) => limit.declared.burst.is_none().then(|| bucket.burst()),
                Rule::Window(_) | Rule::Slots(_) | Rule::Calendar(_) => Some(0),
            },
            cost: match limit.cost {
                CostValue::Fixed(cost) => Some(cost),
                CostValue::Variable(_) | CostValue::Metered(_) => None,
            },
            is_dry_run: limit.is_dry_run(),
        });
    }
    limits
}
