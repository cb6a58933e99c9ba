//! Charges a request beyond its reservation while it runs, as for a growing stream.

use std::collections::VecDeque;

use super::cause::Cause;
use super::check::Check;
use super::check_state::Charge;
use super::event_loop::EventLoop;
use super::fleet::{Operation, Ticket};
use crate::limiter::{Permits, Reservation};
use crate::reason::Reason;

/// An increment charges `1 / PREPAID_DIVISOR` of the earlier charges in advance, so the number of
/// increments is logarithmic in the cost.
const PREPAID_DIVISOR: Permits = 8;
/// Older increments become final. The newest ones cover at least 85% of all charges.
const MAX_REFUNDABLE_COUNT: usize = 16;

/// The variants of [`Charge`] that an increment can have. It takes less than half of its memory.
enum Refundable {
    Local(Reservation),
    Redis(Ticket),
}

/// The charges that follow one check's reservation. Each expires by its own time, so a stream that
/// outlasts a window is not charged again at its end.
pub struct Increments {
    /// The check as it was before any override applied. It holds no charge.
    template: Check,
    total: Permits,
    refundable: VecDeque<(Permits, Refundable)>,
}

impl Increments {
    /// Caps the cost of `check`, which is not submitted yet, at its key's limit.
    pub fn new(check: &mut Check, events: &dyn EventLoop) -> Self {
        let rule = apply_current_policy(check, Operation::Peek, events).rule;
        check.cost = check.cost.min(rule.capacity()).min(rule.max_cost());
        Self {
            template: check.clone(),
            total: 0,
            refundable: VecDeque::new(),
        }
    }

    /// Returns the check that [`Self::new`] received.
    pub fn template(&self) -> &Check {
        &self.template
    }

    /// Raises the request's charge to at least `cost`, without waiting for Redis. If `is_enforced`,
    /// fails instead when the key is banned or the usage known to this node would exceed its limit.
    pub fn extend_to(
        &mut self,
        cost: Permits,
        is_enforced: bool,
        events: &dyn EventLoop,
    ) -> Result<(), Reason> {
        let charged_cost = self.template.cost + self.total;
        let shortfall = cost.saturating_sub(charged_cost);
        if shortfall == 0 && !is_enforced {
            return Ok(());
        }
        let Check { zone, mut state } =
            apply_current_policy(&self.template, Operation::Take, events);
        if shortfall > 0 {
            let increment = shortfall.saturating_add(charged_cost / PREPAID_DIVISOR);
            // A window moves earlier permits to the time of a charge above its limit, which would
            // prevent their refund. Later increments charge the remainder.
            state.cost = increment.min(state.rule.capacity());
        }
        if is_enforced && let Some(reason) = state.get_reason() {
            return Err(reason);
        }
        if is_enforced
            && let Some(refusal) =
                (zone.backend()).find_refusal(&zone.table, &state, &state.rule, events)
        {
            if refusal.remaining < shortfall.max(1) {
                state.refuse(Cause::OverLimit);
                return state.get_reason().map_or(Ok(()), Err);
            }
            state.cost = state.cost.min(refusal.remaining);
        }
        if state.cost > 0 {
            if self.refundable.len() == MAX_REFUNDABLE_COUNT
                && let Some(oldest) = self.refundable.pop_front()
            {
                self.refund_increment(oldest, 0, events);
            }
            (zone.backend()).force_reserve(&zone.table, &mut state, events);
            self.total += state.cost;
            let refundable = match state.take_charge() {
                Charge::Permits(reservation) => Refundable::Local(reservation),
                Charge::RedisPermits(ticket) => Refundable::Redis(ticket),
                _ => unreachable!("meter= accepts only quotas and rates"),
            };
            self.refundable.push_back((state.cost, refundable));
        }
        Ok(())
    }

    /// Makes all charges add up to `final_cost`, which becomes the cost of `check`. Without a
    /// pending `check`, the increments are refunded.
    pub fn settle(
        &mut self,
        check: Option<&mut Check>,
        final_cost: Permits,
        events: &dyn EventLoop,
    ) {
        let charged_cost = check.as_ref().map_or(0, |check| check.cost) + self.total;
        let mut excess = charged_cost.saturating_sub(if check.is_some() { final_cost } else { 0 });
        while let Some(increment) = self.refundable.pop_back() {
            let refund = excess.min(increment.0);
            self.refund_increment(increment, refund, events);
            (excess, self.total) = (excess - refund, self.total - refund);
        }
        if let Some(check) = check {
            check.settle(Some(final_cost.saturating_sub(self.total)), events);
            check.cost += self.total;
        }
    }

    /// Refunds `refund` permits of an increment, and makes the rest final.
    fn refund_increment(
        &self,
        (cost, refundable): (Permits, Refundable),
        refund: Permits,
        events: &dyn EventLoop,
    ) {
        let Check { zone, mut state } =
            apply_current_policy(&self.template, Operation::Peek, events);
        state.cost = cost;
        state.charge = match refundable {
            Refundable::Local(reservation) => Charge::Permits(reservation),
            Refundable::Redis(ticket) => Charge::RedisPermits(ticket),
        };
        (zone.backend()).settle(&zone.table, &mut state, cost - refund, events);
    }
}

/// Returns a copy of `check` with a cost of 0, and with its key's current rule and ban.
fn apply_current_policy(check: &Check, operation: Operation, events: &dyn EventLoop) -> Check {
    let mut check = check.clone();
    check.cost = 0;
    check.apply_policy(operation, events);
    check
}
