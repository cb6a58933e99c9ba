//! Decides whether a blocked fetch waits, and manages its queue entry.

use super::{Fetch, QueueEntry, State};
use crate::admission::check::Check;
use crate::admission::event_loop::EventLoop;
use crate::admission::gate::block_reason::BlockReason;
use crate::admission::gate::client::{Client, FetchEvent};
use crate::admission::gate::settings::GateQueue;
use crate::admission::hooks::AdaptiveLimit;
use crate::limiter::queue::{EnqueueParams, Lane, Lanes, Queue, QueueRefusal, Share, Ticket};
use crate::limiter::{Millis, SECOND};
use crate::reason::Reason;

/// A refusal would truncate a response that is being sent. So a continuation waits up to this long
/// for permits, and is then sent without them.
const CONTINUATION_TIMEOUT: Millis = 10 * SECOND;
/// The interval at which a continuation without a queue entry polls for a slot.
const CONTINUATION_POLL_INTERVAL: Millis = 20;

fn get_lane(check: &Check) -> Lane {
    check.zone.table.get_lane(check.fingerprint)
}

fn exceeds_capacity(check: &Check) -> bool {
    let adaptive_limit = check.zone.find_hook::<AdaptiveLimit>();
    let rule = adaptive_limit.map_or(check.rule, |limit| limit.scale_rule(check.rule));
    check.cost > rule.capacity()
}

impl Fetch {
    /// Blocks a first attempt if other fetches are already queued for one of its keys.
    #[inline]
    pub(super) fn find_earlier_waiters(&self, client: &impl Client) -> Option<BlockReason> {
        let uses_queue = self.gate.queue.is_some() && !self.is_retry;
        let waiters = (client.waiters()).filter(|waiters| uses_queue && !waiters.is_empty())?;
        let (lanes, checks) = (self.collect_lanes(), self.enforced_checks());
        let contended_lane = waiters.find_contended_lane(&lanes, client.events().now())?;
        let check = &checks[lanes.iter().position(|&lane| lane == contended_lane)?];
        let reason = BlockReason::without_decision(check, None);
        Some(reason.max_with_known_refusals(checks, client.events()))
    }

    /// Returns the timeout of the current wait, or of one that starts now.
    pub(super) fn get_deadline(&self, client: &impl Client) -> Millis {
        let timeout = (self.gate.queue.as_ref()).map_or(0, |queue| queue.spec.timeout);
        let min_timeout = if client.is_continuation() {
            CONTINUATION_TIMEOUT
        } else {
            0
        };
        self.waiting_since.unwrap_or(client.events().now()) + timeout.max(min_timeout)
    }

    /// Enters the queue, or stays in it. Returns `None` if the try cannot wait.
    pub(super) fn try_wait(
        &mut self,
        reason: &mut BlockReason,
        client: &impl Client,
    ) -> Option<State> {
        let (events, now) = (client.events(), client.events().now());
        // A waiting background request would delay its client's next request. A cost above the
        // capacity would block the lane until its timeout.
        if self.is_retry && !client.is_continuation()
            || client.is_background()
            || self.enforced_checks().iter().any(exceeds_capacity)
        {
            return None;
        }
        let (lane, wait_ms) = (get_lane(&reason.check), reason.get_wait_ms(now));
        if now.saturating_add(wait_ms.unwrap_or(1).max(1)) > self.get_deadline(client) {
            self.count_queue_refusal(QueueRefusal::Timeout, client);
            // A fetch that has not waited is refused by the limit itself.
            if self.waiting_since.is_some() {
                reason.gate_reason.get_or_insert(Reason::QueueTimeout);
            }
            return None;
        }
        if self.queue_entry.is_some() {
            self.update_queue_entry(client, |queue, ticket, now| {
                queue.handle_refusal(ticket, lane, wait_ms.or(reason.check.retry_ms), now)
            });
            return Some(State::Queued);
        }
        let Some((queue, waiters)) = self.gate.queue.as_ref().zip(client.waiters()) else {
            return self.poll_outside_queue(QueueRefusal::Full, reason, client);
        };

        let mut arrival = self.build_enqueue_params(queue, client);
        let (priority, lanes) = (arrival.priority, &mut arrival.required_lanes);
        // A back-off may be in a zone that this try is not charged to.
        lanes.extend((!lanes.contains(&lane)).then_some(lane));
        let Some(ticket) = waiters.enqueue(client.create_turn_waker(), arrival, lane, events)
        else {
            return self.poll_outside_queue(QueueRefusal::Full, reason, client);
        };
        self.queue_entry = Some(QueueEntry { ticket, priority });
        self.waiting_since.get_or_insert(now);
        client.handle_event(FetchEvent::Queued(reason.check.zone));
        Some(State::Queued)
    }

    pub(super) fn build_enqueue_params(
        &self,
        queue: &'static GateQueue,
        client: &impl Client,
    ) -> EnqueueParams<'static> {
        EnqueueParams {
            upstream: queue.get_shared_queue(),
            required_lanes: self.collect_lanes(),
            priority: client.get_priority(),
            tenant: client.get_tenant(),
            share: queue.spec.fair_by.map(|fair_by| Share {
                fair_by,
                weight: client.get_weight(),
            }),
        }
    }

    /// The queue has refused this try. Only a continuation keeps waiting, by polling.
    pub(super) fn poll_outside_queue(
        &mut self,
        refusal: QueueRefusal,
        reason: &mut BlockReason,
        client: &impl Client,
    ) -> Option<State> {
        if !client.is_continuation() {
            self.count_queue_refusal(refusal, client);
            reason.gate_reason = Some(Reason::QueueFull);
            return None;
        }
        let now = client.events().now();
        self.leave_queue(false, client);
        self.waiting_since.get_or_insert(now);
        let wait_ms = reason
            .get_wait_ms(now)
            .unwrap_or(CONTINUATION_POLL_INTERVAL);
        let retry_at = now + wait_ms.max(1);
        Some(State::Polling { retry_at })
    }

    pub(super) fn is_displaced(&self, client: &impl Client) -> bool {
        (self.queue_entry.zip(client.waiters()))
            .is_some_and(|(entry, waiters)| waiters.is_displaced(entry.ticket))
    }

    /// Does nothing for a try without a queue entry.
    pub(super) fn update_queue_entry(
        &self,
        client: &impl Client,
        update: impl FnOnce(&mut Queue<'static, ()>, Ticket, Millis),
    ) {
        if let Some((entry, waiters)) = self.queue_entry.zip(client.waiters()) {
            waiters.update_queue(client.events(), |queue, now| {
                update(queue, entry.ticket, now)
            });
        }
    }

    /// Returns the duration of the try's wait, or `None` if it has not waited.
    #[inline]
    pub(super) fn stop_waiting(
        &mut self,
        is_admitted: bool,
        client: &impl Client,
    ) -> Option<Millis> {
        let queued_ms = client.events().now() - self.waiting_since.take()?;
        if let Some(entry) = self.leave_queue(is_admitted, client)
            && let Some(queue) = &self.gate.queue
        {
            queue
                .get_shared_queue()
                .record_wait(entry.priority, queued_ms);
        }
        Some(queued_ms)
    }

    fn leave_queue(&mut self, is_admitted: bool, client: &impl Client) -> Option<QueueEntry> {
        let entry = self.queue_entry.take()?;
        let waiters = client.waiters()?;
        if let Some(service) = waiters.remove(entry.ticket, is_admitted, client.events()) {
            self.track_usage(service, client);
        }
        Some(entry)
    }

    fn count_queue_refusal(&self, refusal: QueueRefusal, client: &impl Client) {
        if let Some(queue) = self
            .gate
            .queue
            .as_ref()
            .filter(|_| !client.is_continuation())
        {
            let priority =
                (self.queue_entry).map_or_else(|| client.get_priority(), |entry| entry.priority);
            queue.get_shared_queue().record_refusal(priority, refusal);
        }
    }

    fn collect_lanes(&self) -> Lanes {
        let checks = self.enforced_checks().iter();
        checks.map(get_lane).collect()
    }
}
