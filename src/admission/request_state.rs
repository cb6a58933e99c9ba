//! All decisions about one client request, across internal redirects and subrequests.

use std::cell::Cell;
use std::ptr;

use super::cause::Cause;
use super::check::Check;
use super::check_state::{DryRun, SettleId};
use super::event_loop::EventLoop;
use super::outcome::{Outcome, Status, get_tightness};
use super::transaction::Admission;
use super::zone::Zone;
use crate::config::Tier;
use crate::limiter::queue::Service;
use crate::limiter::{Millis, Permits, SECOND};
use crate::reason::Reason;

/// The main request, or the single subrequest that may be limited.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestPart {
    Main,
    Subrequest,
}

/// The content of a refusal's response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub tier: Tier,
    pub cause: Cause,
    pub reason: Reason,
    /// In seconds. `None` if a retry cannot succeed.
    pub retry_after: Option<u64>,
}

/// The reservation of a finished fetch.
struct FetchReservation {
    subrequest_id: Option<usize>,
    check: Check,
    /// Set if the final cost also counts toward the tenant's share of the gate's queue.
    service: Option<Service<'static>>,
}

impl FetchReservation {
    fn finish(mut self, events: &dyn EventLoop) {
        self.check.finish(events);
        if let Some(service) = self.service {
            service.settle(self.check.cost, events.now());
        }
    }
}

/// The state that only subrequests and gates use.
#[derive(Default)]
struct AuxiliaryState {
    subrequest_admission: Admission,
    subrequest_id: Option<usize>,
    fetch_reservations: Vec<FetchReservation>,
    /// The highest-ranking outcome at a gate.
    fetch_outcome: Option<Outcome>,
    /// The greatest status at a gate, without dry runs.
    fetch_status: Option<Status>,
    fetch_delay_ms: Millis,
}

/// It stores checks only. Outcomes, headers and variables are derived on demand.
#[derive(Default)]
#[repr(C)]
pub struct RequestState {
    main_admission: Admission,
    pub refusal: Option<Refusal>,
    /// A bit for each tier that has been entered.
    visited_tiers: u8,
    /// False while `auxiliary` is empty, so that most requests never load it.
    has_auxiliary: bool,
    /// Cleared by every method that can change a check, because a log format reads many variables.
    has_cached_outcome: Cell<bool>,
    auxiliary: AuxiliaryState,
    cached_outcome: Cell<Option<Outcome>>,
}

impl RequestState {
    /// Returns `None` for a request that is not limited: the error page of a refusal, and (as with
    /// `limit_req`) a subrequest after any other part was limited. `subrequest_id` is `None` for the
    /// main request.
    #[inline(always)]
    pub fn select_part(&mut self, subrequest_id: Option<usize>) -> Option<RequestPart> {
        match subrequest_id {
            _ if self.refusal.is_some() => None,
            None => Some(RequestPart::Main),
            Some(id) => self
                .select_subrequest(id)
                .then_some(RequestPart::Subrequest),
        }
    }

    #[inline(never)]
    fn select_subrequest(&mut self, id: usize) -> bool {
        let is_limiting = |check: &Check| check.dry_run != DryRun::Explicit;
        let auxiliary = &mut self.auxiliary;
        let is_limited = self.main_admission.checks_mut().iter().any(is_limiting)
            || !auxiliary.subrequest_admission.last_transaction().is_empty()
            || auxiliary.fetch_outcome.is_some();
        if !is_limited {
            (auxiliary.subrequest_id, self.has_auxiliary) = (Some(id), true);
        }
        auxiliary.subrequest_id == Some(id)
    }

    #[inline(always)]
    pub fn admission_mut(&mut self, part: RequestPart) -> &mut Admission {
        self.has_cached_outcome.set(false);
        match part {
            RequestPart::Main => &mut self.main_admission,
            RequestPart::Subrequest => &mut self.auxiliary.subrequest_admission,
        }
    }

    /// Marks `tier` as entered. Returns true if this is the first time, and the request is neither
    /// refused nor waiting for Redis.
    #[inline(always)]
    pub fn visit_tier(&mut self, tier: Tier) -> bool {
        let (visited_tiers, bit) = (self.visited_tiers, 1 << tier as u8);
        self.visited_tiers |= bit;
        visited_tiers & bit == 0 && self.refusal.is_none() && self.main_admission.is_idle()
    }

    /// Whether a limit on `zone` still applies. A request is checked once per zone, except that a
    /// refusal in a dry run does not exempt it from an enforced limit in a later location.
    #[inline(always)]
    pub fn needs_check(&self, zone: &Zone, is_dry_run: bool) -> bool {
        let is_final = |check: &Check| {
            ptr::eq(check.zone, zone) && (!check.is_dry_run() || check.is_charged() || is_dry_run)
        };
        !self.iter_checks().any(is_final)
    }

    /// Whether the request holds a concurrency slot for the zone and key of `other`.
    pub fn holds_slot(&self, other: &Check) -> bool {
        let is_same_slot = |check: &Check| {
            ptr::eq(check.zone, other.zone)
                && check.id == other.id
                && check.is_charged()
                && check.cost > 0
        };
        other.zone.is_concurrency_limit() && self.iter_checks().any(is_same_slot)
    }

    /// Stores a gate's outcome for the main request, which was queued for `queued_ms`.
    pub fn add_fetch_outcome(&mut self, outcome: Outcome, queued_ms: Millis) {
        self.has_cached_outcome.set(false);
        self.has_auxiliary = true;
        let auxiliary = &mut self.auxiliary;
        if !outcome.is_dry_run {
            auxiliary.fetch_status = auxiliary.fetch_status.max(Some(outcome.status));
        }
        auxiliary.fetch_delay_ms += queued_ms + get_delay_ms(&outcome);
        select_outcome(&mut auxiliary.fetch_outcome, outcome);
    }

    /// Returns the status of the request's fetches at a gate, without dry runs.
    #[inline]
    pub fn get_fetch_status(&self) -> Option<Status> {
        self.get_auxiliary()?.fetch_status
    }

    /// Returns the status of [`Self::get_outcome`], at a lower cost.
    pub fn get_status(&self) -> Option<Status> {
        let fetch_outcome = self
            .get_auxiliary()
            .and_then(|state| state.fetch_outcome.as_ref());
        let statuses = self
            .iter_checks()
            .map(|check| Some(Status::from_check(check)));
        statuses.fold(fetch_outcome.map(|outcome| outcome.status), Ord::max)
    }

    /// Returns the outcome that the variables describe.
    #[inline]
    pub fn get_outcome(&self) -> Option<Outcome> {
        if !self.has_cached_outcome.replace(true) {
            self.cached_outcome.set(self.compute_outcome());
        }
        self.cached_outcome.get()
    }

    #[inline(never)]
    fn compute_outcome(&self) -> Option<Outcome> {
        let mut selected = None;
        self.for_each_outcome(|outcome| select_outcome(&mut selected, outcome));
        if let Some(outcome) = self.get_auxiliary().and_then(|state| state.fetch_outcome) {
            select_outcome(&mut selected, outcome);
        }
        selected
    }

    /// Returns the sum of all delays, including dry runs and the gate's queue.
    pub fn get_total_delay_ms(&self) -> Millis {
        let mut delay_ms = self.auxiliary.fetch_delay_ms;
        self.for_each_outcome(|outcome| delay_ms += get_delay_ms(&outcome));
        delay_ms
    }

    /// Refuses the main request. An edge refusal adds up to `max_jitter_ms` to the wait.
    pub fn refuse(
        &mut self,
        outcome: &Outcome,
        max_jitter_ms: Millis,
        events: &dyn EventLoop,
    ) -> Refusal {
        let Outcome { tier, cause, .. } = *outcome;
        // The edge keeps its charge, so the wait must also cover the edge's next admission.
        let waits = (self.iter_admissions()).map(|admission| admission.get_next_wait_ms(events));
        let mut seconds = (waits.fold(outcome.wait_ms, Ord::max).div_ceil(SECOND)).max(1);
        if tier == Tier::Edge {
            seconds += (outcome.fingerprint).to_index((max_jitter_ms / SECOND) as usize + 1) as u64;
        }
        // A gate may refuse the error page of an earlier refusal.
        let earlier_seconds = self.refusal.and_then(|refusal| refusal.retry_after);
        let retry_after = (cause.is_temporary()).then(|| seconds.max(earlier_seconds.unwrap_or(0)));
        *self.refusal.insert(Refusal {
            tier,
            cause,
            reason: outcome.reason.unwrap_or(Reason::OverLimit),
            retry_after,
        })
    }

    /// Refunds the origin tier, for a request that the gate did not send to the backend.
    pub fn refund_origin_zones(&mut self, events: &dyn EventLoop) {
        for part in [RequestPart::Main, RequestPart::Subrequest] {
            self.admission_mut(part).refund(Tier::Origin, events);
        }
    }

    /// Returns the origin checks that the response describes. An edge refusal hides them.
    #[inline]
    pub fn iter_quotas(&self) -> impl Iterator<Item = &Check> {
        let hides_quotas =
            |refusal: Refusal| refusal.tier == Tier::Edge || refusal.cause.is_invalid_key();
        let checks = match self.refusal.is_some_and(hides_quotas) {
            true => &[],
            false => self.main_admission.decided_checks(),
        };
        (checks.iter()).filter(|check| {
            check.tier == Tier::Origin
                && !check.is_dry_run()
                && (!check.rule.is_unlimited() || check.is_refused())
        })
    }

    /// Returns the quota for the `X-RateLimit-*` headers. A concurrency limit says little about a
    /// client's allowance, so it is selected only if it refuses or there is no other.
    pub fn find_tightest_quota(&self) -> Option<&Check> {
        let is_tighter =
            |check: &Check, other: &Check| match (check.is_refused(), other.is_refused()) {
                (true, true) => {
                    (check.cause, check.decision.wait_ms) >= (other.cause, other.decision.wait_ms)
                }
                (false, false) => {
                    (check.zone.is_concurrency_limit(), get_tightness(check))
                        < (other.zone.is_concurrency_limit(), get_tightness(other))
                }
                (is_refused, _) => is_refused,
            };
        let mut tightest = None;
        for check in self.iter_quotas() {
            if check.decided_at.is_some() && tightest.is_none_or(|other| is_tighter(check, other)) {
                tightest = Some(check);
            }
        }
        tightest
    }

    /// Keeps a fetch's reservation until the request ends. The variables describe only the last
    /// try, so the reservation of an earlier try in the same zone becomes final.
    pub fn add_fetch_reservation(
        &mut self,
        subrequest_id: Option<usize>,
        check: Check,
        service: Option<Service<'static>>,
        events: &dyn EventLoop,
    ) {
        self.has_auxiliary = true;
        let reservations = &mut self.auxiliary.fetch_reservations;
        let is_earlier_try = |other: &&mut FetchReservation| {
            other.subrequest_id == subrequest_id && ptr::eq(other.check.zone, check.zone)
        };
        (reservations.iter_mut().filter(is_earlier_try))
            .for_each(|earlier| earlier.check.settle(None, events));
        reservations.push(FetchReservation {
            subrequest_id,
            check,
            service,
        });
    }

    /// Returns the first unsettled reservation, and the id of the subrequest that has its final cost.
    #[inline]
    pub fn find_reservation(&mut self) -> Option<(Option<usize>, &mut Check)> {
        self.has_cached_outcome.set(false);
        let is_pending = |check: &Check| check.get_pending_settlement().is_some();
        let mut main_checks = self.main_admission.checks_mut().iter_mut();
        if let Some(check) = main_checks.find(|check| is_pending(check)) {
            return Some((None, check));
        }
        let auxiliary = self.has_auxiliary.then_some(&mut self.auxiliary)?;
        let subrequest_checks = auxiliary.subrequest_admission.checks_mut().iter_mut();
        (subrequest_checks.map(|check| (auxiliary.subrequest_id, check)))
            .chain(
                (auxiliary.fetch_reservations.iter_mut())
                    .map(|fetch| (fetch.subrequest_id, &mut fetch.check)),
            )
            .find(|(_, check)| is_pending(check))
    }

    /// Returns the main request's unsettled reservation for the limit with `settle_id`.
    pub fn find_reservation_by_id(&mut self, settle_id: Option<SettleId>) -> Option<&mut Check> {
        self.has_cached_outcome.set(false);
        let fetch_checks =
            (self.auxiliary.fetch_reservations.iter_mut()).map(|fetch| &mut fetch.check);
        (self.main_admission.checks_mut().iter_mut())
            .chain(fetch_checks)
            .find(|check| settle_id.is_some() && check.get_pending_settlement() == settle_id)
    }

    /// Returns the sum of the request's charges in the zones that `is_selected` accepts.
    pub fn sum_charges(&self, is_selected: impl Fn(&Zone) -> bool) -> Permits {
        let fetch_checks = (self.auxiliary.fetch_reservations.iter()).map(|fetch| &fetch.check);
        (self.iter_checks().chain(fetch_checks))
            .filter(|check| check.is_charged() && is_selected(check.zone))
            .fold(0, |sum, check| sum.saturating_add(check.cost))
    }

    /// Ends the request. The state can then be reused for another.
    #[inline(always)]
    pub fn finish(&mut self, events: &dyn EventLoop) {
        self.main_admission.finish(events);
        self.has_cached_outcome.set(false);
        (self.refusal, self.visited_tiers) = (None, 0);
        if std::mem::take(&mut self.has_auxiliary) {
            self.auxiliary.finish(events);
        }
    }

    #[inline(always)]
    fn get_auxiliary(&self) -> Option<&AuxiliaryState> {
        self.has_auxiliary.then_some(&self.auxiliary)
    }

    #[inline(always)]
    fn iter_admissions(&self) -> impl Iterator<Item = &Admission> {
        let subrequest_admission = self
            .get_auxiliary()
            .map(|state| &state.subrequest_admission);
        std::iter::once(&self.main_admission).chain(subrequest_admission)
    }

    #[inline(always)]
    fn iter_checks(&self) -> impl Iterator<Item = &Check> {
        let subrequest_checks = (self.get_auxiliary())
            .map_or(&[][..], |state| state.subrequest_admission.decided_checks());
        self.main_admission
            .decided_checks()
            .iter()
            .chain(subrequest_checks)
    }

    #[inline(always)]
    fn for_each_outcome(&self, mut visit: impl FnMut(Outcome)) {
        self.iter_admissions().for_each(|admission| {
            for checks in admission.iter_decided_transactions() {
                visit(Outcome::from_checks(checks));
            }
        });
    }
}

impl AuxiliaryState {
    #[inline(never)]
    fn finish(&mut self, events: &dyn EventLoop) {
        self.subrequest_admission.finish(events);
        (self.fetch_reservations.drain(..)).for_each(|fetch| fetch.finish(events));
        (self.subrequest_id, self.fetch_outcome) = (None, None);
        (self.fetch_status, self.fetch_delay_ms) = (None, 0);
    }
}

fn get_delay_ms(outcome: &Outcome) -> Millis {
    match outcome.status {
        Status::Delayed | Status::DelayedDryRun => outcome.wait_ms,
        Status::Passed | Status::RejectedDryRun | Status::Stale | Status::Rejected => 0,
    }
}

/// Selects by the greatest status, then the origin tier, then the fewest permits, then the first.
#[inline]
fn select_outcome(selected: &mut Option<Outcome>, outcome: Outcome) {
    let get_rank = |outcome: &Outcome| {
        (
            outcome.status,
            outcome.tier == Tier::Origin,
            !outcome.remaining,
        )
    };
    if (selected.as_ref()).is_none_or(|earlier| get_rank(&outcome) > get_rank(earlier)) {
        *selected = Some(outcome);
    }
}
