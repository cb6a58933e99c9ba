//! The inputs of a check that can be computed when the configuration is loaded.

use std::ptr;

use super::check::Check;
use super::check_state::{DryRun, SettleId};
use super::zone::Zone;
use crate::config::Tier;
use crate::limiter::{Permits, Rule};

/// The rule and the cost of a check.
#[derive(Clone, Copy)]
pub struct Terms {
    pub(super) rule: Rule,
    pub(super) cost: Permits,
    pub(super) may_exceed_limit: bool,
}

impl Terms {
    #[inline(always)]
    pub fn new(rule: Rule, cost: Permits) -> Self {
        Self {
            rule,
            cost,
            may_exceed_limit: cost >= rule.capacity(),
        }
    }
}

#[derive(Clone, Copy)]
pub struct CheckTemplate {
    pub zone: &'static Zone,
    pub settle: Option<SettleId>,
    pub tier: Tier,
    pub dry_run: DryRun,
    /// An earlier zone of the transaction whose key and secret are the same.
    pub(super) fingerprint_source: Option<&'static Zone>,
    /// Whether a prefetch lets this zone's cache misses overlap those of other zones.
    pub(super) needs_prefetch: bool,
}

impl CheckTemplate {
    pub fn new(zone: &'static Zone, settle: Option<SettleId>, tier: Tier, dry_run: DryRun) -> Self {
        Self {
            zone,
            settle,
            tier,
            dry_run,
            fingerprint_source: None,
            needs_prefetch: false,
        }
    }

    /// Optimizes this template for a transaction of `zones`, which include its own.
    pub fn join_transaction(&mut self, zones: &[&'static Zone]) {
        let get_hash_input = |zone: &'static Zone| (&zone.spec.key, zone.table.limiter().secret());
        self.fingerprint_source = (zones.iter().copied())
            .take_while(|&zone| !ptr::eq(zone, self.zone))
            .filter(|&zone| get_hash_input(zone) == get_hash_input(self.zone))
            .last();
        self.needs_prefetch =
            zones.len() > 1 && matches!(self.zone.rule, Rule::Window(_) | Rule::Bucket(_));
    }

    #[inline(always)]
    pub fn apply_parameters(&self, check: &mut Check) {
        (check.settle, check.tier, check.dry_run) = (self.settle, self.tier, self.dry_run);
    }
}
