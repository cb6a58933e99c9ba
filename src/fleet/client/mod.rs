//! One worker's Redis client: call IDs, the send queue, clock offsets and the circuit breaker.

mod in_flight;
mod tickets;
pub(super) mod wire;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;

pub(super) use self::in_flight::{CallError, InFlightCalls, Response};
pub use self::tickets::Tickets;
use super::health::Health;
use super::membership::Membership;
use super::message::{Call, Script};
use crate::limiter::Millis;

/// The component that produced a decision.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Redis,
    Fallback,
}

/// An event for the caller to log or handle. It is delivered to one worker per node.
#[derive(Debug, PartialEq, Eq)]
pub enum Notice {
    OutageBegan {
        reason: String,
    },
    OutageEnded,
    /// Redis rejected a write of bans, overrides or back-offs, which is retried. Delivered once per
    /// worker until a call succeeds.
    PolicyWriteFailed {
        reason: String,
    },
    /// Bans or overrides from other nodes do not fit their tables.
    PolicyEntriesDropped {
        dropped_count: usize,
    },
}

pub struct Client<'m> {
    pub(super) health: &'m Health,
    pub(super) membership: &'m Membership,
    pub(super) timeout: Millis,
    /// Unix time on this node minus `now`.
    wall_clock_offset: Cell<Millis>,
    /// An upper bound of Redis's time minus `now`.
    redis_clock_offset: Cell<Option<Millis>>,
    /// The node's outage count at this worker's last successful heartbeat.
    recovered_outage_count: Cell<u64>,
    last_call_id: Cell<u64>,
    send_queue: RefCell<VecDeque<Call>>,
    notices: RefCell<VecDeque<Notice>>,
}

impl<'m> Client<'m> {
    pub(super) fn new(health: &'m Health, membership: &'m Membership, timeout: Millis) -> Self {
        let ended_outage_count = health
            .outage_count()
            .saturating_sub((!health.is_up()).into());
        Self {
            health,
            membership,
            timeout,
            wall_clock_offset: Cell::new(0),
            redis_clock_offset: Cell::new(None),
            recovered_outage_count: Cell::new(ended_outage_count),
            last_call_id: Cell::new(0),
            send_queue: RefCell::default(),
            notices: RefCell::default(),
        }
    }

    /// Sets the Unix time that corresponds to `now`. Scripts use it if they may not call `TIME`.
    pub fn set_wall_time(&self, wall_time: Millis, now: Millis) {
        self.wall_clock_offset.set(wall_time.wrapping_sub(now));
    }

    pub fn pop_call(&self) -> Option<Call> {
        self.send_queue.borrow_mut().pop_front()
    }

    pub fn pop_notice(&self) -> Option<Notice> {
        self.notices.borrow_mut().pop_front()
    }

    #[inline]
    pub(super) fn has_queued_calls(&self) -> bool {
        !self.send_queue.borrow().is_empty()
    }

    /// Returns an empty call whose ID is greater than all earlier ones.
    pub(super) fn create_call(&self, script: &'static Script) -> Call {
        self.last_call_id.update(|id| id + 1);
        Call::new(self.last_call_id.get(), script)
    }

    /// Appends the header of every script argument: this node's Unix time.
    pub(super) fn write_argument_header(&self, now: Millis, argument: &mut Vec<u8>) {
        wire::write_numbers(argument, [now.wrapping_add(self.wall_clock_offset.get())]);
    }

    pub(super) fn send(&self, call: Call) {
        self.send_queue.borrow_mut().push_back(call);
    }

    pub(super) fn push_notice(&self, notice: Notice) {
        self.notices.borrow_mut().push_back(notice);
    }

    /// Converts `time` to Redis's clock. Returns `None` until Redis has replied.
    pub(super) fn to_redis_time(&self, time: Millis) -> Option<Millis> {
        Some(time.wrapping_add(self.redis_clock_offset.get()?))
    }

    /// Like [`Self::to_redis_time`], but falls back to this node's clock.
    pub(super) fn estimate_redis_time(&self, time: Millis) -> Millis {
        (self.to_redis_time(time)).unwrap_or(time.wrapping_add(self.wall_clock_offset.get()))
    }

    /// Stores the `redis_time` that a call sent at `sent_at` returned.
    pub(super) fn set_redis_time(&self, redis_time: Millis, sent_at: Millis) {
        (self.redis_clock_offset).set(Some(redis_time.wrapping_sub(sent_at)));
    }

    /// Returns whether this worker has reached Redis since the node's last outage. Until it has,
    /// its calls could fail and open the circuit breaker again.
    #[inline]
    pub(super) fn is_up(&self) -> bool {
        self.health.is_up() && self.recovered_outage_count.get() == self.health.outage_count()
    }

    /// Counts a failed call with waiting requests towards the circuit breaker's threshold.
    pub(super) fn record_failure(&self, reason: String, now: Millis) {
        let is_from_ended_outage = self.health.is_up() && !self.is_up();
        self.membership.record_outage(now);
        if !is_from_ended_outage && self.health.record_failure() {
            self.push_notice(Notice::OutageBegan { reason });
        }
    }

    /// Counts a timeout as a failure, except in a cluster, where the link reports it per shard.
    pub(super) fn record_timeout(&self, now: Millis) {
        if !self.health.is_sharded() {
            self.record_failure(format!("no reply within {} ms", self.timeout), now);
        }
    }

    /// Opens the circuit breaker regardless of the failure count.
    pub(super) fn begin_outage(&self, reason: String, now: Millis) {
        self.membership.record_outage(now);
        if self.is_up() && self.health.set_down() {
            self.push_notice(Notice::OutageBegan { reason });
        }
    }

    /// Closes the circuit breaker. Returns false if [`Self::is_up`] was already true.
    pub(super) fn end_outage(&self) -> bool {
        if self.is_up() {
            return false;
        }
        self.recovered_outage_count.set(self.health.outage_count());
        if self.health.set_up() {
            self.push_notice(Notice::OutageEnded);
        }
        true
    }
}
