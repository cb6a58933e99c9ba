//! Transactions: checks that are charged all together or not at all.
//!
//! No local zone is charged until the others have been checked, so a refused request never holds a
//! permit that another request could have had. Only a lost race or a charge in Redis is refunded.

use std::ptr;
use std::task::{Poll, Waker, ready};

use super::cause::Cause;
use super::check::Check;
use super::check_list::CheckList;
use super::check_state::Source;
use super::check_template::{CheckTemplate, Terms};
use super::event_loop::{EventLoop, Requester};
use super::fleet::Operation;
use super::outcome::Status;
use super::stages::Stages;
use super::zone::Zone;
use crate::config::Tier;
use crate::limiter::{Fingerprint, Millis, Rule};
use crate::metrics::Counter;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(u8)]
enum Phase {
    /// The last transaction, if any, is decided.
    #[default]
    Idle,
    Building,
    Submitted(Operation),
    /// The transaction is refused, and its charges are not yet refunded.
    RollingBack,
    /// The transaction is refused, and waits for its `refusal_probes`.
    Verifying,
}

/// The transactions of one request or fetch. It is reusable after [`Self::finish`].
#[derive(Default)]
pub struct Admission {
    checks: CheckList,
    /// The index of the last transaction's first check.
    start_index: usize,
    phase: Phase,
    /// The stages that the last transaction needs.
    last_stages: Stages,
    /// The stages that all transactions need.
    stages: Stages,
    /// Each probe has the index of the refused check that it verifies.
    refusal_probes: Vec<(usize, Check)>,
}

impl Admission {
    /// Adds `check` to the open transaction, or opens one.
    #[inline]
    pub fn add(&mut self, check: Check, events: &dyn EventLoop) {
        self.push(check.zone, || check)
            .apply_policy(Operation::Take, events);
    }

    /// Like [`Self::add`], but writes the check of `key` in place.
    #[inline(always)]
    pub fn add_key(
        &mut self,
        template: &CheckTemplate,
        key: &[u8],
        terms: &Terms,
        events: &dyn EventLoop,
    ) {
        let (zone, limiter) = (template.zone, template.zone.table.limiter());
        let fingerprint = (template.fingerprint_source)
            .and_then(|source| self.find_fingerprint(source))
            .unwrap_or_else(|| limiter.compute_fingerprint(key));
        if template.needs_prefetch {
            limiter.prefetch(fingerprint);
        }
        let hashes = (fingerprint, zone.compute_id(key, fingerprint));
        let check = self.push(zone, || {
            let mut check = Check::from_hashes(zone, hashes, terms.rule, terms.cost);
            template.apply_parameters(&mut check);
            check
        });
        check.apply_zone_policy(Operation::Take, terms.may_exceed_limit, events);
    }

    /// Returns the fingerprint of the open transaction's key in `zone`.
    #[inline(always)]
    fn find_fingerprint(&self, zone: &Zone) -> Option<Fingerprint> {
        let mut checks = self.last_transaction().iter().rev();
        let check = checks.find(|check| self.is_building() && ptr::eq(check.zone, zone))?;
        Some(check.fingerprint)
    }

    #[inline(always)]
    fn push(&mut self, zone: &Zone, create_check: impl FnOnce() -> Check) -> &mut Check {
        let is_transaction_start = !self.is_building();
        if is_transaction_start {
            (self.phase, self.start_index) = (Phase::Building, self.checks.len());
            self.last_stages = Stages::NONE;
        }
        self.last_stages = self.last_stages | zone.stages();
        self.stages = self.stages | self.last_stages;
        let check = self.checks.push_with(create_check);
        check.is_transaction_start = is_transaction_start;
        check
    }

    /// Whether [`Self::add`] has opened a transaction that is not submitted yet.
    #[inline(always)]
    pub fn is_building(&self) -> bool {
        matches!(self.phase, Phase::Building)
    }

    /// Whether every transaction is decided.
    #[inline(always)]
    pub(super) fn is_idle(&self) -> bool {
        matches!(self.phase, Phase::Idle)
    }

    /// Closes the open transaction, and sends its calls to Redis.
    #[inline(always)]
    pub fn submit(&mut self, events: &dyn EventLoop) {
        self.phase = Phase::Submitted(Operation::Take);
        if self.last_stages.intersects(Stages::ROUND_TRIP) {
            let checks = &mut self.checks[self.start_index..];
            start_operation(checks, Operation::Take, events);
        }
    }

    /// Like [`Self::add`] and [`Self::submit`], for any `operation`.
    #[inline]
    pub fn start(
        &mut self,
        operation: Operation,
        checks: impl IntoIterator<Item = Check>,
        events: &dyn EventLoop,
    ) {
        for check in checks {
            self.push(check.zone, || check)
                .apply_policy(operation, events);
        }
        self.phase = Phase::Submitted(operation);
        if self.last_stages.intersects(Stages::ROUND_TRIP) || operation != Operation::Take {
            start_operation(&mut self.checks[self.start_index..], operation, events);
        }
    }

    /// Decides the submitted transaction, or has `waker` called when Redis or the fallback has
    /// answered. `waker` is not called after [`Self::finish`].
    #[inline(always)]
    pub fn poll(&mut self, waker: &Waker, events: &dyn EventLoop) -> Poll<()> {
        let checks = &mut self.checks[self.start_index..];
        if self.last_stages.intersects(Stages::ROUND_TRIP) {
            ready!(poll_replies(checks.iter_mut(), waker, events));
        }
        // Local zones are charged only now, so a request holds none of their permits while it waits.
        if self.phase == Phase::Submitted(Operation::Take) {
            self.phase = match commit_checks(checks, events) {
                true => Phase::Idle,
                false => Phase::RollingBack,
            };
        }
        if !self.is_idle() {
            ready!(self.complete_uncommitted(waker, events));
            self.phase = Phase::Idle;
        }
        Poll::Ready(())
    }

    /// Runs [`Self::submit`] if the transaction is open, then [`Self::poll`] and [`Self::count`].
    /// Returns `None` if there is no transaction to decide.
    #[inline(always)]
    pub fn decide(
        &mut self,
        create_waker: impl Fn() -> Waker,
        requester: &dyn Requester,
        events: &dyn EventLoop,
    ) -> Option<Poll<Status>> {
        if self.is_building() && !self.last_stages.intersects(Stages::ROUND_TRIP) {
            let checks = &mut self.checks[self.start_index..];
            self.phase = Phase::Idle;
            if commit_checks(checks, events) {
                return Some(Poll::Ready(count_checks(checks, false, requester, events)));
            }
            self.phase = Phase::RollingBack;
        }
        (!self.is_idle()).then(|| self.resume(&create_waker(), requester, events))
    }

    /// Completes [`Self::decide`] for a refusal or a round trip.
    #[inline(never)]
    fn resume(
        &mut self,
        waker: &Waker,
        requester: &dyn Requester,
        events: &dyn EventLoop,
    ) -> Poll<Status> {
        if self.is_building() {
            self.submit(events);
        }
        ready!(self.poll(waker, events));
        Poll::Ready(self.count(false, requester, events))
    }

    /// Rolls back a refused transaction, and completes the causes and waits of its refusals.
    #[inline(never)]
    fn complete_uncommitted(&mut self, waker: &Waker, events: &dyn EventLoop) -> Poll<()> {
        let checks = &mut self.checks[self.start_index..];
        if self.phase == Phase::RollingBack {
            self.phase = Phase::Verifying;
            for (index, check) in checks.iter_mut().enumerate() {
                check.refund(events);
                if check.is_refused() && check.zone.needs(Stages::REFUSAL) {
                    for mut probe in check.iter_refusal_probes() {
                        start_operation(std::slice::from_mut(&mut probe), Operation::Peek, events);
                        self.refusal_probes.push((index, probe));
                    }
                }
            }
        }
        while let Some((index, probe)) = self.refusal_probes.last_mut() {
            ready!(poll_replies([&mut *probe].into_iter(), waker, events));
            checks[*index].is_provisional |= !probe.is_refused() || probe.is_provisional;
            probe.finish(events);
            self.refusal_probes.pop();
        }
        for Check { zone, state } in checks {
            if state.is_refused() && state.rule_after_override.is_some() {
                zone.limit_wait_to_override(state, events);
            }
        }
        Poll::Ready(())
    }

    /// Adds a transaction that is charged regardless of the limits. Rates are not charged: their
    /// waits would grow until every later fetch timed out and was forced through too.
    pub(super) fn force_charge(&mut self, checks: &[Check], events: &dyn EventLoop) {
        (checks.iter()).for_each(|check| self.add(check.clone(), events));
        self.phase = Phase::Idle;
        for check in &mut self.checks[self.start_index..] {
            if !matches!(check.rule, Rule::Bucket(_)) {
                (check.zone.backend()).force_charge(&check.zone.table, &mut check.state, events);
            }
        }
    }

    /// Counts the decided transaction: an admission in every zone, or a refusal in the zones that
    /// refused. `has_waited` is true for a fetch that comes from the queue.
    #[inline(always)]
    pub fn count(
        &mut self,
        has_waited: bool,
        requester: &dyn Requester,
        events: &dyn EventLoop,
    ) -> Status {
        let checks = &mut self.checks[self.start_index..];
        count_checks(checks, has_waited, requester, events)
    }

    /// Returns the tier of the transaction that waits for Redis, if there is one.
    #[inline]
    pub fn get_pending_tier(&self) -> Option<Tier> {
        (self.phase != Phase::Idle).then(|| self.checks[self.start_index].tier)
    }

    #[inline]
    pub fn last_transaction(&self) -> &[Check] {
        &self.checks[self.start_index..]
    }

    pub(super) fn iter_decided_transactions(&self) -> impl Iterator<Item = &[Check]> {
        (self.decided_checks()).chunk_by(|_, next| !next.is_transaction_start)
    }

    #[inline]
    pub fn decided_checks(&self) -> &[Check] {
        match self.phase {
            Phase::Idle => &self.checks,
            _ => &self.checks[..self.start_index],
        }
    }

    #[inline]
    pub(super) fn checks_mut(&mut self) -> &mut [Check] {
        &mut self.checks
    }

    /// Takes the reservations and the logged charges. Only [`Self::finish`] may follow.
    #[inline]
    pub(super) fn extract_reservations(&mut self) -> impl Iterator<Item = Check> {
        let checks = self.checks.iter_mut();
        checks.filter(|check| check.outlives_fetch()).map(|check| {
            let mut extracted_check = check.clone();
            extracted_check.charge = check.take_charge();
            extracted_check
        })
    }

    /// Returns the time until an identical request would pass all limits that this one was charged to.
    pub(super) fn get_next_wait_ms(&self, events: &dyn EventLoop) -> Millis {
        let enforced_checks =
            (self.checks.iter()).filter(|check| !check.is_dry_run() && !check.is_refund_due);
        (enforced_checks.map(|check| check.get_next_wait_ms(events))).fold(0, Ord::max)
    }

    /// Reverts the charges of the checks in `tier`.
    pub fn refund(&mut self, tier: Tier, events: &dyn EventLoop) {
        let checks = self.checks.iter_mut().filter(|check| check.tier == tier);
        checks.for_each(|check| check.refund(events));
    }

    /// Releases slots, refunds an undecided transaction, and removes all checks.
    #[inline(always)]
    pub fn finish(&mut self, events: &dyn EventLoop) {
        if std::mem::take(&mut self.stages).intersects(Stages::RELEASE | Stages::FINAL_COST) {
            self.finish_checks(events);
        }
        self.checks.clear();
        (self.start_index, self.phase) = (0, Phase::Idle);
    }

    #[inline(never)]
    fn finish_checks(&mut self, events: &dyn EventLoop) {
        while let Some((_, mut probe)) = self.refusal_probes.pop() {
            probe.finish(events);
        }
        (self.checks.iter_mut().rev()).for_each(|check| check.finish(events));
    }
}

#[inline(always)]
fn count_checks(
    checks: &mut [Check],
    has_waited: bool,
    requester: &dyn Requester,
    events: &dyn EventLoop,
) -> Status {
    let is_plain_admission = |check: &Check| !check.is_refused() && check.decision.wait_ms == 0;
    if has_waited || !checks.iter().all(is_plain_admission) {
        return count_delays_or_refusals(checks, has_waited, requester, events);
    }
    for check in checks {
        check.count(Counter::Allowed, requester, events);
    }
    Status::Passed
}

#[inline(never)]
fn count_delays_or_refusals(
    checks: &mut [Check],
    has_waited: bool,
    requester: &dyn Requester,
    events: &dyn EventLoop,
) -> Status {
    let status = (checks.iter().map(Status::from_check)).fold(Status::Passed, Ord::max);
    for check in checks {
        let counter = match status {
            Status::Rejected | Status::RejectedDryRun if !check.is_refused() => continue,
            Status::Rejected => Counter::Rejected,
            Status::RejectedDryRun => Counter::DryRunRejected,
            _ if check.is_dry_run() => Counter::Allowed,
            _ if has_waited || check.decision.wait_ms > 0 => Counter::Delayed,
            _ => Counter::Allowed,
        };
        check.count(counter, requester, events);
    }
    status
}

/// Sends the calls of a transaction to Redis, and runs local peeks and resets.
#[inline(never)]
fn start_operation(checks: &mut [Check], operation: Operation, events: &dyn EventLoop) {
    // No call is sent for a request that another zone is known to refuse.
    if operation == Operation::Take && checks.len() > 1 {
        checks
            .iter_mut()
            .for_each(|check| _ = check.prepare(events));
    }
    let is_refused = checks.iter().any(|check| check.is_refused());
    for Check { zone, state } in checks {
        let (backend, table) = (zone.backend(), &zone.table);
        match operation {
            // The client's wait must also cover the zones in Redis that get no call.
            _ if is_refused => {
                if zone.redis().is_some()
                    && !state.is_refused()
                    && let Some(refusal) = backend.find_refusal(table, state, &state.rule, events)
                {
                    (state.decision, state.source) = (refusal, Source::Redis);
                    (state.decided_at, state.is_provisional) = (Some(events.now()), true);
                }
                // Only a billing zone has credit, which can admit a cost above the limit.
                if state.cause == Cause::ExceedsLimit && !matches!(state.rule, Rule::Calendar(_)) {
                    state.refuse(Cause::ExceedsLimit);
                }
            }
            Operation::Take => {
                // A prepared update would be out of date after the round trip.
                state.take_charge();
                backend.request(table, state, events);
            }
            Operation::Peek => backend.peek(table, state, events),
            Operation::Reset => {
                for hook in zone.iter_hooks(Stages::FINAL_COST) {
                    hook.on_reset(zone, state, events);
                }
                backend.reset(table, state, events);
            }
        }
    }
}

#[inline(never)]
fn poll_replies<'c>(
    checks: impl Iterator<Item = &'c mut Check>,
    waker: &Waker,
    events: &dyn EventLoop,
) -> Poll<()> {
    for Check { zone, state } in checks {
        ready!(zone.backend().poll(&zone.table, state, waker, events));
    }
    Poll::Ready(())
}

/// Charges all `checks`, or returns false if any is refused. Every zone is still decided in that
/// case, because the client's wait is the longest of them.
#[inline(always)]
fn commit_checks(checks: &mut [Check], events: &dyn EventLoop) -> bool {
    let Some((last_check, other_checks)) = checks.split_last_mut() else {
        return true;
    };
    let mut is_allowed = !last_check.is_refused();
    for check in &mut *other_checks {
        is_allowed &= check.prepare(events);
    }
    if !is_allowed {
        last_check.prepare(events);
        return false;
    }
    // The last zone needs no separate decision, since all others are known to admit the request.
    last_check.acquire(events) && other_checks.iter_mut().all(|check| check.commit(events))
}
