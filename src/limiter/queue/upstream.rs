//! One upstream's node-wide queue: its depth, its displacement order and its statistics.

use std::cmp::Reverse;
use std::sync::atomic::{
    AtomicU64,
    Ordering::{Acquire, Relaxed, Release, SeqCst},
};

use smallvec::SmallVec;

use super::heads::{QueueHeads, WORKER_SLOTS};
use super::rank::{Priority, Ticket};
use super::shares::ShareState;
use super::tenant_table::TenantId;
use crate::limiter::{Histogram, Millis};
use crate::shared_struct;

/// The upper bounds of the wait histogram's buckets.
pub const WAIT_BOUNDS_MS: [Millis; 10] = [5, 10, 25, 50, 100, 250, 500, 1000, 2500, 10_000];

pub type WaitHistogram = Histogram<{ WAIT_BOUNDS_MS.len() }>;

/// The reason why a queue refused a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QueueRefusal {
    Full,
    Displaced,
    /// The request's timeout expired, or its permit could not become available before then.
    Timeout,
}

impl QueueRefusal {
    pub const ALL: [Self; 3] = [Self::Full, Self::Displaced, Self::Timeout];

    pub fn name(self) -> &'static str {
        match self {
            Self::Full => "full",
            Self::Displaced => "displaced",
            Self::Timeout => "timeout",
        }
    }
}

shared_struct! {
    /// The shared memory of one upstream's queue.
    pub struct QueueState {
        workers: [WorkerSummary; WORKER_SLOTS],
        /// The capacity in the configuration of the last worker that enqueued a waiter.
        capacity: AtomicU64,
        /// The current round of each priority.
        rounds: [AtomicU64; Priority::COUNT],
        waits: [WaitHistogram; Priority::COUNT],
        refusals: [[AtomicU64; QueueRefusal::ALL.len()]; Priority::COUNT],
        pub(super) shares: ShareState,
    }
}

shared_struct! {
    #[repr(align(64))]
    struct WorkerSummary {
        waiter_count: AtomicU64,
        // The worker's [`DisplacementCandidate`], if `tenant` is not 0.
        tenant: AtomicU64,
        priority: AtomicU64,
        tenant_waiter_count: AtomicU64,
        latest_ticket: AtomicU64,
    }
}

/// A tenant whose latest waiter may be displaced. The greatest candidate is displaced first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct DisplacementCandidate {
    pub priority: Reverse<Priority>,
    pub waiter_count: u64,
    pub latest_ticket: Ticket,
    pub tenant: TenantId,
}

/// A view of one upstream's queue.
#[derive(Clone, Copy)]
pub struct UpstreamQueue<'a> {
    /// Identifies the upstream. It is equal in every worker.
    pub id: u64,
    pub capacity: u64,
    pub heads: &'a QueueHeads,
    pub state: &'a QueueState,
    /// The state that stores this queue's rounds and tags. Upstreams that share a zone must use the
    /// same one, because their ranks are compared. Other upstreams must not, because their rounds
    /// advance at different rates.
    pub round_state: &'a QueueState,
}

impl UpstreamQueue<'_> {
    /// Returns the number of waiters on this node.
    pub fn depth(&self, now: Millis) -> u64 {
        let waiter_count = |worker: usize| self.state.workers[worker].waiter_count.load(SeqCst);
        self.heads.iter_busy_workers(now).map(waiter_count).sum()
    }

    /// Clears the state that a previous process left in slot `worker`.
    pub fn register(&self, worker: usize) {
        self.state.workers[worker].waiter_count.store(0, SeqCst);
        self.publish_candidate(worker, None);
    }

    pub fn record_wait(&self, priority: Priority, wait_ms: Millis) {
        self.wait_histogram(priority)
            .observe(&WAIT_BOUNDS_MS, wait_ms);
    }

    /// The histogram of completed waits, with any outcome.
    pub fn wait_histogram(&self, priority: Priority) -> &WaitHistogram {
        &self.state.waits[priority.index()]
    }

    pub fn record_refusal(&self, priority: Priority, reason: QueueRefusal) {
        self.state.refusals[priority.index()][reason as usize].fetch_add(1, Relaxed);
    }

    pub fn refusal_count(&self, priority: Priority, reason: QueueRefusal) -> u64 {
        self.state.refusals[priority.index()][reason as usize].load(Relaxed)
    }

    pub(super) fn current_round(&self, priority: Priority) -> u64 {
        self.round_state.rounds[priority.index()].load(Acquire)
    }

    pub(super) fn advance_round(&self, priority: Priority, round: u64) {
        self.round_state.rounds[priority.index()].fetch_max(round, Release);
    }

    pub(super) fn reset_rounds(&self) {
        (self.round_state.rounds.iter()).for_each(|round| round.store(0, Release));
    }

    /// Returns whether a new waiter of `tenant` fits in the queue or can displace another.
    pub(super) fn can_accept(&self, tenant: TenantId, priority: Priority, now: Millis) -> bool {
        let depth = self.depth(now);
        if depth < self.capacity {
            return true;
        }
        // Bound the depth: a displaced waiter stays until its worker runs, and that worker may be
        // stalled.
        if depth >= 2 * self.capacity + 8 {
            return false;
        }
        let tenant_counts = self
            .iter_tenant_entries(tenant, now)
            .map(|(waiter_count, ..)| waiter_count);
        let order_after_enqueue = (Reverse(priority), tenant_counts.sum::<u64>() + 1);
        self.find_greatest_candidate(now)
            .is_some_and(|(candidate, _)| {
                candidate.tenant != tenant
                    && (candidate.priority, candidate.waiter_count) > order_after_enqueue
            })
    }

    pub(super) fn increment_depth(&self, worker: usize) {
        if self.state.capacity.load(Relaxed) != self.capacity {
            self.state.capacity.store(self.capacity, SeqCst);
        }
        self.state.workers[worker].waiter_count.fetch_add(1, SeqCst);
    }

    pub(super) fn decrement_depth(&self, worker: usize) {
        self.state.workers[worker].waiter_count.fetch_sub(1, SeqCst);
    }

    /// Returns the ticket and worker slot of the waiter to displace, if `depth > capacity`.
    pub(super) fn find_displaced(&self, now: Millis) -> Option<(Ticket, usize)> {
        let is_over_capacity = || self.depth(now) > self.state.capacity.load(SeqCst);
        let (candidate, worker) =
            is_over_capacity().then(|| self.find_greatest_candidate(now))??;
        // A worker decrements the depth before it publishes its next candidate. Checking the depth
        // again keeps two workers from each displacing a waiter for the same arrival.
        is_over_capacity().then_some((candidate.latest_ticket, worker))
    }

    pub(super) fn publish_candidate(
        &self,
        worker: usize,
        candidate: Option<DisplacementCandidate>,
    ) {
        let slot = &self.state.workers[worker];
        if let Some(candidate) = candidate {
            slot.priority
                .store(candidate.priority.0.index() as u64, Release);
            slot.tenant_waiter_count
                .store(candidate.waiter_count, Release);
            slot.latest_ticket.store(candidate.latest_ticket.0, Release);
        }
        (slot.tenant).store(candidate.map_or(0, |candidate| candidate.tenant.0), SeqCst);
    }

    /// Returns the greatest of the workers' candidates, with `waiter_count` summed across the node,
    /// and the worker slot of its latest waiter.
    fn find_greatest_candidate(&self, now: Millis) -> Option<(DisplacementCandidate, usize)> {
        let mut seen_tenants = SmallVec::<TenantId, 8>::new();
        let aggregate_candidate = |worker: usize| {
            let mut candidate = self.load_candidate(worker)?;
            if seen_tenants.contains(&candidate.tenant) {
                return None;
            }
            seen_tenants.push(candidate.tenant);
            let mut owner = worker;
            for (waiter_count, latest_ticket, other_worker) in
                self.iter_tenant_entries(candidate.tenant, now)
            {
                if other_worker != worker {
                    candidate.waiter_count += waiter_count;
                    if latest_ticket > candidate.latest_ticket {
                        (candidate.latest_ticket, owner) = (latest_ticket, other_worker);
                    }
                }
            }
            Some((candidate, owner))
        };
        self.heads
            .iter_busy_workers(now)
            .filter_map(aggregate_candidate)
            .max()
    }

    fn load_candidate(&self, worker: usize) -> Option<DisplacementCandidate> {
        let slot = &self.state.workers[worker];
        let tenant = slot.tenant.load(SeqCst);
        (tenant != 0).then(|| DisplacementCandidate {
            priority: Reverse(Priority::new(slot.priority.load(Acquire))),
            waiter_count: slot.tenant_waiter_count.load(Acquire),
            latest_ticket: Ticket(slot.latest_ticket.load(Acquire)),
            tenant: TenantId(tenant),
        })
    }

    /// Yields `(waiter_count, latest_ticket, worker)` for each worker that has waiters of `tenant`.
    fn iter_tenant_entries(
        &self,
        tenant: TenantId,
        now: Millis,
    ) -> impl Iterator<Item = (u64, Ticket, usize)> {
        self.heads.iter_busy_workers(now).filter_map(move |worker| {
            let entry = self.heads.get_tenant_table(worker).get(tenant)?;
            Some((entry.waiter_count, entry.latest_ticket, worker))
        })
    }
}
