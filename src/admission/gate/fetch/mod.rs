//! The state machine of a fetch: it is sent, gets a stale copy, waits or is refused.

mod queueing;
mod usage;

use super::block_reason::BlockReason;
use super::client::{Client, FetchEvent};
use super::settings::Gate;
use crate::admission::cause::Cause;
use crate::admission::check::Check;
use crate::admission::check_state::DryRun;
use crate::admission::event_loop::EventLoop;
use crate::admission::fleet::Operation;
use crate::admission::outcome::{Outcome, Status};
use crate::admission::transaction::Admission;
use crate::config::Tier;
use crate::limiter::queue::{Priority, QueueRefusal, Service, ServiceId, Ticket};
use crate::limiter::{MINUTE, Millis};
use crate::metrics::Counter;

/// The caller's next action.
#[derive(Clone, Copy)]
pub enum Step {
    Send,
    /// Call [`Fetch::advance`] at `until`, or when the waker is called.
    Wait {
        until: Millis,
    },
    ServeStale,
    Refuse(Outcome),
}

#[derive(Clone, Copy)]
enum State {
    AwaitingRedis,
    Queued,
    /// A continuation without a queue entry retries at `retry_at`.
    Polling {
        retry_at: Millis,
    },
    Admitted,
    /// The try has ended, but nginx may repeat it with the same permits.
    Interrupted,
    Stale,
    Refused,
}

#[derive(Clone, Copy)]
struct QueueEntry {
    ticket: Ticket,
    priority: Priority,
}

/// The usage of the current try that is not settled yet.
enum PendingUsage {
    Time(ServiceId),
    Cost(Service<'static>),
}

/// A request's tries at one upstream. Each try is [`Self::begin`], any number of [`Self::advance`]
/// and [`Self::take_turn`], and then [`Self::end`].
pub struct Fetch {
    gate: &'static Gate,
    admission: Admission,
    /// The unsubmitted checks of the current try, ordered by `dry_run`.
    checks: Vec<Check>,
    /// The index in `checks` after the last transaction that was submitted.
    submitted_count: usize,
    state: State,
    has_tried: bool,
    has_used_free_retry: bool,
    /// Whether the current try is a retry or a hedged request.
    is_retry: bool,
    /// The end of the current try's delay.
    send_at: Millis,
    block_reason: Option<BlockReason>,
    waiting_since: Option<Millis>,
    queue_entry: Option<QueueEntry>,
    pending_usage: Option<PendingUsage>,
}

impl Fetch {
    pub fn new(gate: &'static Gate) -> Self {
        Self {
            gate,
            admission: Admission::default(),
            checks: Vec::new(),
            submitted_count: 0,
            state: State::Admitted,
            has_tried: false,
            has_used_free_retry: false,
            is_retry: false,
            send_at: 0,
            block_reason: None,
            waiting_since: None,
            queue_entry: None,
            pending_usage: None,
        }
    }

    /// Resets an ended fetch for another request, and keeps its allocations.
    pub fn reset(&mut self, gate: &'static Gate) {
        (self.gate, self.block_reason) = (gate, None);
        (self.has_tried, self.has_used_free_retry) = (false, false);
    }

    /// Decides a try.
    pub fn begin(&mut self, client: &impl Client) -> Step {
        if self.is_interrupted() {
            self.state = State::Admitted;
            return Step::Send;
        }
        self.is_retry = std::mem::replace(&mut self.has_tried, true) || client.is_hedged();
        self.send_at = 0;
        self.checks.clear();
        client.append_checks(self.is_retry, &mut self.checks);
        self.state = match (self.find_backoff(client)).or_else(|| self.find_earlier_waiters(client))
        {
            Some(reason) => self.handle_block(reason, client),
            None => self.submit_enforced(client),
        };
        self.get_step(client)
    }

    /// Continues a try after [`Step::Wait`].
    pub fn advance(&mut self, client: &impl Client) -> Step {
        let now = client.events().now();
        self.state = match (self.state, self.block_reason.clone()) {
            (State::AwaitingRedis, _) => self.poll_transaction(client),
            (State::Polling { retry_at }, _) if now >= retry_at => self.resubmit(client),
            (State::Queued, Some(mut reason)) if now >= self.get_deadline(client) => {
                let reason = self.find_backoff(client).unwrap_or_else(|| {
                    reason.gate_reason = None;
                    reason.max_with_known_refusals(self.enforced_checks(), client.events())
                });
                self.handle_block(reason, client)
            }
            (state, _) => state,
        };
        self.get_step(client)
    }

    /// Handles a dispatch by the queue: retries this waiter, or refuses it if it was displaced.
    pub fn take_turn(&mut self, client: &impl Client) {
        self.state = match self
            .block_reason
            .clone()
            .filter(|_| self.is_displaced(client))
        {
            Some(mut reason) => {
                self.admission.finish(client.events());
                let state = self.poll_outside_queue(QueueRefusal::Displaced, &mut reason, client);
                state.unwrap_or_else(|| self.reject(State::Refused, reason, client))
            }
            None => self.resubmit(client),
        };
        if matches!(self.state, State::AwaitingRedis) {
            self.update_queue_entry(client, |queue, ticket, now| {
                queue.handle_pending(ticket, now)
            });
        }
        if !matches!(self.state, State::Queued) {
            client.create_waker().wake();
        }
    }

    /// Reports a try that is sent, and its slots in use, to the adaptive limits.
    #[inline]
    pub fn report_start(&self) {
        for &(zone, limit) in &self.gate.adaptive_limits {
            let mut checks = self.admission.decided_checks().iter();
            let check = checks.find(|check| std::ptr::eq(check.zone, zone));
            // The slots of a plan are not comparable with the zone's own limit.
            let slots = check
                .filter(|_| zone.is_concurrency_limit() && zone.spec.plan_variable().is_none());
            let in_flight =
                slots.map_or(0, |check| check.decision.limit - check.decision.remaining);
            (limit.controller()).record_start(check.map_or(0, |check| check.cost), in_flight);
        }
    }

    /// For a try that failed on a stale keepalive connection: keeps its permits for the next try.
    /// Returns false if the request has used its one free retry. The caller must call
    /// [`Self::end`] in that case, and also if no retry follows.
    pub fn try_grant_free_retry(&mut self) -> bool {
        let is_granted = !std::mem::replace(&mut self.has_used_free_retry, true);
        if is_granted {
            self.state = State::Interrupted;
        }
        is_granted
    }

    pub fn is_interrupted(&self) -> bool {
        matches!(self.state, State::Interrupted)
    }

    /// Ends a try, and refunds it unless `was_sent`.
    pub fn end(&mut self, was_sent: bool, client: &impl Client) {
        self.stop_waiting(false, client);
        if !was_sent {
            self.admission.refund(Tier::Upstream, client.events());
        }
        let mut service = match self.pending_usage {
            Some(_) => self.settle_usage(client),
            None => None,
        };
        for check in self.admission.extract_reservations() {
            let service = service.take_if(|_| self.gate.is_cost_zone(check.zone));
            client.store_reservation(check, service);
        }
        self.admission.finish(client.events());
        self.state = State::Admitted;
    }

    fn get_step(&self, client: &impl Client) -> Step {
        let now = client.events().now();
        let until = match (self.state, &self.block_reason) {
            (State::Admitted, _) if self.send_at > now => self.send_at,
            (State::Refused, Some(reason)) => {
                return Step::Refuse(reason.to_outcome(Status::Rejected, now));
            }
            (State::Admitted | State::Interrupted | State::Refused, _) => return Step::Send,
            (State::Stale, _) => return Step::ServeStale,
            (State::Queued, _) => self.get_deadline(client),
            (State::Polling { retry_at }, _) => retry_at,
            // The reply or its timeout calls the waker earlier.
            (State::AwaitingRedis, _) => now + MINUTE,
        };
        Step::Wait { until }
    }

    fn enforced_checks(&self) -> &[Check] {
        &self.checks[..self.checks.partition_point(|check| !check.is_dry_run())]
    }

    /// Returns the backend's back-off, or a known refusal that lasts longer.
    #[inline]
    fn find_backoff(&self, client: &impl Client) -> Option<BlockReason> {
        let now = client.events().now();
        if !client.has_backoffs(now) {
            return None;
        }
        let backoff = BlockReason::from_backoffs(&client.build_all_checks(), now)?;
        Some(backoff.max_with_known_refusals(self.enforced_checks(), client.events()))
    }

    fn resubmit(&mut self, client: &impl Client) -> State {
        match self.find_backoff(client) {
            Some(reason) => self.handle_block(reason, client),
            None => self.submit_enforced(client),
        }
    }

    fn submit_enforced(&mut self, client: &impl Client) -> State {
        let is_queued = self.queue_entry.is_some();
        (self.checks.iter_mut()).for_each(|check| check.is_queued = is_queued);
        self.submitted_count = 0;
        if self.enforced_checks().is_empty() {
            self.stop_waiting(true, client);
        }
        self.submit_next(client)
    }

    /// Submits the next transaction of the try. Dry runs follow the enforced limits.
    fn submit_next(&mut self, client: &impl Client) -> State {
        let is_same_transaction = |check: &Check, next: &Check| {
            check.dry_run == next.dry_run && check.dry_run != DryRun::Explicit
        };
        let mut transactions = self.checks[self.submitted_count..].chunk_by(is_same_transaction);
        let Some(checks) = transactions.next() else {
            return State::Admitted;
        };
        self.submitted_count += checks.len();
        (self.admission).start(Operation::Take, checks.iter().cloned(), client.events());
        self.poll_transaction(client)
    }

    fn poll_transaction(&mut self, client: &impl Client) -> State {
        let events = client.events();
        if self
            .admission
            .poll(&client.create_waker(), events)
            .is_pending()
        {
            return State::AwaitingRedis;
        }
        let checks = self.admission.last_transaction();
        match BlockReason::from_refusals(checks, events.now()).filter(|_| !checks[0].is_dry_run()) {
            None => self.admit(client),
            Some(reason) => {
                self.admission.finish(events);
                self.handle_block(reason, client)
            }
        }
    }

    /// The last transaction has admitted the try.
    fn admit(&mut self, client: &impl Client) -> State {
        let queued_ms = self.stop_waiting(true, client);
        (self.admission).count(queued_ms.is_some(), client, client.events());
        let mut outcome = Outcome::from_checks(self.admission.last_transaction());
        if queued_ms.is_some() {
            outcome.status = Status::Delayed;
        }
        let queued_ms = queued_ms.unwrap_or(0);
        client.handle_event(FetchEvent::Decided { outcome, queued_ms });
        if !outcome.is_dry_run {
            self.track_unqueued_usage(client);
            self.send_at = client.events().now() + outcome.wait_ms;
        }
        self.submit_next(client)
    }

    /// Serves a stale copy if possible, else waits if possible, else refuses.
    fn handle_block(&mut self, mut reason: BlockReason, client: &impl Client) -> State {
        let cause = reason.check.cause;
        self.block_reason = Some(reason.clone());
        // A ban does not truncate a response that is being sent.
        if cause.is_invalid_key() || cause == Cause::Banned && !client.is_continuation() {
            return self.reject(State::Refused, reason, client);
        }
        if self.waiting_since.is_none() && self.has_stale_copy(client) {
            return self.reject(State::Stale, reason, client);
        }
        if let Some(state) = self.try_wait(&mut reason, client) {
            return state;
        }
        if !client.is_continuation() {
            return self.reject(State::Refused, reason, client);
        }
        self.submitted_count = self.enforced_checks().len();
        if self.submitted_count == 0 {
            return self.submit_enforced(client);
        }
        (self.admission).force_charge(&self.checks[..self.submitted_count], client.events());
        self.admit(client)
    }

    /// Ends the try without a fetch. `state` is `Stale` or `Refused`.
    fn reject(&mut self, state: State, mut reason: BlockReason, client: &impl Client) -> State {
        let (events, Check { zone, .. }) = (client.events(), &reason.check);
        let status = if matches!(state, State::Stale) {
            zone.increment_counter(Tier::Upstream, Counter::Stale, reason.check.source, events);
            Status::Stale
        } else {
            reason.count_refusal(client, events);
            Status::Rejected
        };
        let queued_ms = self.stop_waiting(false, client).unwrap_or(0);
        let outcome = reason.to_outcome(status, events.now());
        self.block_reason = Some(reason);
        client.handle_event(FetchEvent::Decided { outcome, queued_ms });
        state
    }

    fn has_stale_copy(&self, client: &impl Client) -> bool {
        // The client of a background update has already received the expired cache entry.
        client.find_expired_copy().is_some_and(|copy| {
            client.is_background()
                || (self.gate.stale)
                    .allows_stale_entry(copy.expired_for_ms, copy.is_served_on_error)
        })
    }
}
