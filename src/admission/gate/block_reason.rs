//! The reason why a fetch cannot be sent yet.

use crate::admission::cause::Cause;
use crate::admission::check::Check;
use crate::admission::event_loop::{EventLoop, Requester};
use crate::admission::fleet::Operation;
use crate::admission::outcome::{Outcome, Status};
use crate::limiter::{Millis, SECOND};
use crate::metrics::Counter;
use crate::reason::Reason;

#[derive(Clone)]
pub(super) struct BlockReason {
    /// A refused check without a charge.
    pub check: Check,
    /// The time at which the block ends. It is unknown for a slot and for a turn in the queue.
    ends_at: Option<Millis>,
    /// Set if a back-off or the queue refuses the fetch. It replaces a reason that a wait can end.
    pub gate_reason: Option<Reason>,
}

impl BlockReason {
    /// For a fetch that must yield to others, or to a back-off that lasts until `ends_at`.
    pub fn without_decision(check: &Check, ends_at: Option<Millis>) -> Self {
        let mut check = check.clone();
        check.refuse(Cause::OverLimit);
        (check.cause, check.is_provisional) = (Cause::OverLimit, true);
        let gate_reason = ends_at.map(|_| Reason::Backoff);
        Self {
            check,
            ends_at,
            gate_reason,
        }
    }

    /// Returns the longest back-off of the enforced `checks`.
    pub fn from_backoffs(checks: &[Check], now: Millis) -> Option<Self> {
        let get_end = |check: &Check| check.zone.get_backoff_end(check.id, now);
        let enforced_checks = checks.iter().filter(|check| !check.is_dry_run());
        let check = enforced_checks.max_by_key(|check| get_end(check))?;
        Some(Self::without_decision(check, Some(get_end(check)?)))
    }

    /// Returns the refusal in `checks` with the greatest cause and the longest wait.
    pub fn from_refusals(checks: &[Check], now: Millis) -> Option<Self> {
        let refusals = checks.iter().filter(|check| check.is_refused());
        let check = (refusals.clone()).max_by_key(|check| (check.cause, check.decision.wait_ms))?;
        let mut reason = Self::from_refusal(check.clone(), now);
        for other in refusals.filter(|other| other.cause < check.cause) {
            reason.extend_to(&Self::from_refusal(other.clone(), now));
        }
        Some(reason)
    }

    /// Returns `self`, or a more severe or longer refusal of `checks` that needs no call to Redis.
    pub fn max_with_known_refusals(self, checks: &[Check], events: &dyn EventLoop) -> Self {
        let find_refusal = |check: &Check| {
            let mut check = check.clone();
            check.apply_policy(Operation::Take, events);
            if check.prepare(events) {
                return None;
            }
            let is_allowed = |mut probe: Check| probe.prepare(events);
            check.is_provisional |= check.clone().iter_refusal_probes().any(is_allowed);
            Some(Self::from_refusal(check, events.now()))
        };
        let get_rank = |reason: &Self| (reason.check.cause, reason.ends_at);
        let refusals = checks.iter().filter_map(find_refusal);
        refusals.fold(self, |mut max, mut other| {
            if get_rank(&other) > get_rank(&max) {
                std::mem::swap(&mut max, &mut other);
            }
            max.extend_to(&other);
            max
        })
    }

    /// A refusal with a lesser cause may last longer, as a spent quota beside a short ban does.
    fn extend_to(&mut self, other: &Self) {
        self.ends_at = self.ends_at.max(other.ends_at);
    }

    /// Counts the refusal of the fetch, which may start a ban.
    pub fn count_refusal(&mut self, requester: &dyn Requester, events: &dyn EventLoop) {
        let (cause, now) = (self.check.cause, events.now());
        self.check.decision.wait_ms = self.get_wait_ms(now).unwrap_or(0);
        self.check.count(Counter::Rejected, requester, events);
        if self.check.cause != cause {
            self.ends_at = Some(now + self.check.decision.wait_ms);
        }
    }

    pub fn get_wait_ms(&self, now: Millis) -> Option<Millis> {
        self.ends_at.map(|end| end.saturating_sub(now))
    }

    /// `status` is `Stale` or `Rejected`.
    pub fn to_outcome(&self, status: Status, now: Millis) -> Outcome {
        Outcome {
            status,
            wait_ms: self.get_wait_ms(now).unwrap_or(SECOND),
            reason: (self
                .gate_reason
                .filter(|_| self.check.cause == Cause::OverLimit))
            .or(self.check.get_reason()),
            excess: 0,
            remaining: 0,
            ..Outcome::from_checks(std::slice::from_ref(&self.check))
        }
    }

    fn from_refusal(check: Check, now: Millis) -> Self {
        // No released slot ends a ban, or an override below the cost.
        let has_end = !check.zone.is_concurrency_limit()
            || check.cause == Cause::Banned
            || check.cause == Cause::OverLimit
                && check.cost > check.rule.capacity()
                && check.rule_after_override.is_some();
        let ends_at = has_end.then(|| now.saturating_add(check.decision.wait_ms));
        Self {
            check,
            ends_at,
            gate_reason: None,
        }
    }
}
