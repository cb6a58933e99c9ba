//! One request against one zone. It joins the zone's backend, bans and hooks.

use std::ops::{Deref, DerefMut};

use super::cause::Cause;
use super::check_state::{Charge, CheckState, Source};
use super::event_loop::{EventLoop, Requester};
use super::fleet::Operation;
use super::key_id::KeyId;
use super::stages::Stages;
use super::zone::Zone;
use crate::limiter::{Fingerprint, Millis, Permits, Rule};
use crate::metrics::Counter;

pub struct Check {
    pub zone: &'static Zone,
    pub(super) state: CheckState,
}

impl Deref for Check {
    type Target = CheckState;

    #[inline(always)]
    fn deref(&self) -> &CheckState {
        &self.state
    }
}

impl DerefMut for Check {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut CheckState {
        &mut self.state
    }
}

/// The clone has no charge, because only one check may release it.
impl Clone for Check {
    fn clone(&self) -> Self {
        let (zone, charge) = (self.zone, Charge::None);
        let state = CheckState {
            charge,
            ..self.state
        };
        Self { zone, state }
    }
}

impl Check {
    /// Creates an enforced check in the zone's own tier.
    #[inline(always)]
    pub fn new(zone: &'static Zone, key: &[u8], rule: Rule, cost: Permits) -> Self {
        Self::from_hashes(zone, zone.identify_key(key), rule, cost)
    }

    /// Like [`Self::new`], for the result of [`Zone::identify_key`].
    #[inline(always)]
    pub fn from_hashes(
        zone: &'static Zone,
        hashes: (Fingerprint, KeyId),
        rule: Rule,
        cost: Permits,
    ) -> Self {
        let state = CheckState::new(hashes, rule, cost, zone.spec.tier);
        Self { zone, state }
    }

    /// Creates a check that can only read or reset the usage of `id`.
    pub fn from_id(zone: &'static Zone, id: KeyId, rule: Rule) -> Self {
        Self::from_hashes(zone, (id.to_fingerprint(), id), rule, 0)
    }

    /// Applies everything that does not depend on the key's usage: its override, the zone's hooks
    /// and its ban.
    #[inline(always)]
    pub(super) fn apply_policy(&mut self, operation: Operation, events: &dyn EventLoop) {
        self.apply_zone_policy(operation, self.cost >= self.rule.capacity(), events);
    }

    /// `may_exceed_limit` must be true unless `cost < rule.capacity()`.
    #[inline(always)]
    pub(super) fn apply_zone_policy(
        &mut self,
        operation: Operation,
        may_exceed_limit: bool,
        events: &dyn EventLoop,
    ) {
        if may_exceed_limit
            || self.zone.may_have_restrictions(events)
            || self.zone.needs(Stages::ADJUST_RULE)
        {
            self.apply_exceptions(operation, events);
        }
    }

    #[inline(never)]
    fn apply_exceptions(&mut self, operation: Operation, events: &dyn EventLoop) {
        let Self { zone, state } = self;
        let ban = (zone.may_have_restrictions(events))
            .then(|| zone.apply_override(state, events))
            .flatten();
        // A plan of 0 also refuses a request whose whole cost is charged afterwards.
        let min_capacity = state.cost.max(state.settle.is_some().into());
        if min_capacity > state.rule.ceiling() {
            state.cause = state.cause.max(Cause::ExceedsLimit);
            match state.rule {
                // Only the key's row has its credit, so a reservation of 1 permit decides.
                Rule::Calendar(_) => state.cost = min_capacity,
                _ => state.decision.allowed &= state.cost > 0,
            }
        }
        (zone.iter_hooks(Stages::ADJUST_RULE)).for_each(|hook| hook.adjust_rule(state));
        if let Some(ban) = ban
            && (operation == Operation::Take || operation == Operation::Peek && state.cost > 0)
        {
            zone.apply_ban(state, ban, events);
        }
    }

    /// Decides from this node's memory, without a charge. Returns false for a refusal.
    #[inline(always)]
    pub(super) fn prepare(&mut self, events: &dyn EventLoop) -> bool {
        let Self { zone, state } = self;
        if !state.is_refused() {
            (zone.backend()).prepare(&zone.table, state, events.now(), events);
        }
        !state.is_refused()
    }

    /// Charges a check that is not refused. Returns false if the zone refuses it instead.
    #[inline(always)]
    pub(super) fn acquire(&mut self, events: &dyn EventLoop) -> bool {
        let Self { zone, state } = self;
        (zone.backend()).acquire(&zone.table, state, events.now(), events);
        !state.is_refused()
    }

    /// Like [`Self::acquire`], after [`Self::prepare`].
    #[inline(always)]
    pub(super) fn commit(&mut self, events: &dyn EventLoop) -> bool {
        if let Charge::Prepared(update) = &self.charge
            && let Some(reservation) = update.commit()
        {
            self.charge = Charge::Permits(reservation);
            return true;
        }
        self.acquire(events)
    }

    /// Counts the final decision, which may start a ban.
    #[inline(always)]
    pub(super) fn count(
        &mut self,
        counter: Counter,
        requester: &dyn Requester,
        events: &dyn EventLoop,
    ) {
        let Self { zone, state } = self;
        zone.increment_counter(state.tier, counter, state.source, events);
        zone.track_top_key(state, requester, events);
        if counter == Counter::Rejected {
            if state.cause == Cause::Banned {
                zone.increment_counter(state.tier, Counter::Banned, Source::Local, events);
            }
            for hook in zone.iter_hooks(Stages::REFUSAL) {
                hook.on_refusal(zone, state, requester, events);
            }
        } else if zone.needs(Stages::ADMISSION | Stages::FINAL_COST) {
            self.report_admission(requester, events);
        }
    }

    #[inline(never)]
    fn report_admission(&self, requester: &dyn Requester, events: &dyn EventLoop) {
        if self.is_charged() {
            for hook in self.zone.iter_hooks(Stages::ADMISSION) {
                hook.on_admission(self.zone, self, requester, events);
            }
            if self.zone.needs(Stages::FINAL_COST) && !self.is_refundable() {
                self.report_final_cost(events);
            }
        }
    }

    /// Replaces the reservation by `final_cost`. With `None`, the reservation becomes final.
    #[inline]
    pub fn settle(&mut self, final_cost: Option<Permits>, events: &dyn EventLoop) {
        let Self { zone, state } = self;
        if state.get_pending_settlement().is_some() {
            let final_cost = final_cost.unwrap_or(state.cost);
            (zone.backend()).settle(&zone.table, state, final_cost, events);
            (state.cost, state.charge) = (final_cost, Charge::Final);
        }
    }

    pub(super) fn refund(&mut self, events: &dyn EventLoop) {
        let Self { zone, state } = self;
        if !matches!(state.charge, Charge::None) {
            zone.backend().refund(&zone.table, state, events);
        }
    }

    /// Ends the check: releases slots and cancels an unanswered call. Other charges stay.
    #[inline]
    pub fn finish(&mut self, events: &dyn EventLoop) {
        if self.zone.needs(Stages::FINAL_COST) && self.is_charged() && self.is_refundable() {
            self.report_final_cost(events);
        }
        if self.zone.needs(Stages::RELEASE) {
            (self.zone.backend()).release(&self.zone.table, &mut self.state, events);
        }
    }

    /// Charges a quota or a rate regardless of its limit, without waiting.
    pub fn force_charge(mut self, events: &dyn EventLoop) {
        let Self { zone, state } = &mut self;
        (zone.iter_hooks(Stages::ADJUST_RULE)).for_each(|hook| hook.adjust_rule(state));
        zone.backend().force_charge(&zone.table, state, events);
        self.report_final_cost(events);
    }

    /// For a charged check, returns the time until an identical one would be admitted.
    pub(super) fn get_next_wait_ms(&self, events: &dyn EventLoop) -> Millis {
        match self.charge {
            Charge::Permits(_) | Charge::RedisPermits(_) => {
                let wait_ms =
                    (self.zone.backend()).get_next_wait_ms(&self.zone.table, self, events);
                (self.zone.find_wait_after_override(self, wait_ms, events)).unwrap_or(wait_ms)
            }
            _ => 0,
        }
    }

    /// Returns the checks whose admission would make this check's refusal provisional.
    pub(super) fn iter_refusal_probes(&self) -> impl Iterator<Item = Self> {
        let needs_proof = self.cause == Cause::OverLimit && !self.is_provisional;
        let hooks = (self.zone.iter_hooks(Stages::REFUSAL))
            .filter(move |_| needs_proof && !self.is_dry_run());
        let states = hooks.filter_map(|hook| hook.get_refusal_probe(self.zone, self));
        states.map(|state| Self { state, ..*self })
    }

    #[inline]
    fn report_final_cost(&self, events: &dyn EventLoop) {
        for hook in self.zone.iter_hooks(Stages::FINAL_COST) {
            hook.on_final_cost(self.zone, self, events);
        }
    }
}
