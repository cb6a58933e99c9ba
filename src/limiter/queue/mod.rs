//! The gate's queue across the workers of a node. Waiters are ordered by priority, then by tenant
//! (round-robin, or by weighted [`shares`]), then FIFO.
//!
//! Waiters are stored in their worker's private memory. A worker publishes only its first waiter in
//! each lane ([`QueueHeads`]), a summary of each tenant, and its displacement candidate.
//!
//! A flow is the set of waiters in one worker that have the same tenant and need the same lanes.
//! With `fair=`, only the first waiter of a flow has a rank. The next is ranked when that one is
//! removed, so a tenant loses no round for waiters that time out or are displaced.

mod accounts;
mod heads;
mod lane_queues;
mod rank;
mod ranking;
mod shares;
mod tenant_table;
mod tenants;
#[cfg(test)]
mod tests;
mod timed_services;
mod upstream;

use std::collections::{BTreeMap, BTreeSet, HashMap};

pub use heads::{HEARTBEAT_TIMEOUT_MS, Lane, QueueHeads, WORKER_SLOTS};
use lane_queues::LaneQueues;
pub use lane_queues::{Lanes, RECHECK_INTERVAL_MS};
use rank::Rank;
pub use rank::{Priority, Ticket};
use shares::WeightedTenant;
pub use shares::{FairBy, Service, Share, Weight};
use tenant_table::TenantId;
use tenants::{TenantRef, Tenants};
pub use timed_services::{ServiceId, TimedServices};
pub use upstream::{QueueRefusal, QueueState, UpstreamQueue, WAIT_BOUNDS_MS, WaitHistogram};

use super::Millis;

/// The parameters of a request to enqueue.
pub struct EnqueueParams<'a> {
    pub upstream: UpstreamQueue<'a>,
    pub required_lanes: Lanes,
    pub priority: Priority,
    /// The keyed hash of the `fair=` value, or `None` without that parameter.
    pub tenant: Option<u64>,
    /// `None` if tenants are served round-robin.
    pub share: Option<Share>,
}

impl<'a> EnqueueParams<'a> {
    /// For a request that is admitted without waiting. Returns `None` without `share`.
    pub fn into_service(self) -> Option<Service<'a>> {
        let (tenant, share) = (self.get_tenant(), self.share?);
        let tenant = WeightedTenant { tenant, share };
        Some(Service::without_prepayment(tenant, self.required_lanes))
    }

    fn get_tenant(&self) -> TenantRef<'a> {
        TenantRef {
            id: TenantId::new(self.upstream.id, self.priority, self.tenant.unwrap_or(0)),
            upstream: self.upstream,
            priority: self.priority,
        }
    }
}

/// The action that a waiter must perform next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaiterAction<T> {
    /// Try to acquire the permits, and report the result with `Queue::handle_admission`,
    /// `Queue::handle_refusal`, `Queue::handle_pending` or `Queue::cancel_waiter`.
    TryAcquire(Ticket, T),
    /// The waiter was displaced from a full queue, and must call `Queue::cancel_waiter`.
    Displaced(Ticket, T),
}

#[derive(Clone, Copy)]
enum Position {
    /// Queued behind another waiter of the same flow.
    Unranked {
        expected_round: u64,
    },
    Ranked(Rank),
    /// Removed from its lane's queue until Redis replies.
    Pending(Rank, Lane),
}

struct Waiter<'a, T> {
    item: T,
    lanes: Lanes,
    tenant: TenantRef<'a>,
    is_fair: bool,
    share: Option<Share>,
    position: Position,
}

#[derive(Default)]
struct Flow {
    /// The number of ranked waiters: 1, or more after Redis has refused several concurrent
    /// attempts.
    ranked_count: usize,
    unranked: BTreeSet<Ticket>,
}

/// The waiters of one worker.
pub struct Queue<'a, T> {
    heads: &'a QueueHeads,
    worker: usize,
    waiters: HashMap<Ticket, Waiter<'a, T>>,
    flows: HashMap<(TenantId, Lanes), Flow>,
    tenants: Tenants,
    lane_queues: LaneQueues<'a>,
    /// Every upstream that has had a waiter in this worker, keyed by `UpstreamQueue::id`.
    upstreams: BTreeMap<u64, UpstreamQueue<'a>>,
    /// The upstreams whose depth may exceed their capacity.
    overflowing_upstreams: Vec<UpstreamQueue<'a>>,
    /// Set while a waiter may have a weighted tenant.
    next_rerank_at: Option<Millis>,
}

impl<'a, T: Copy> Queue<'a, T> {
    /// Registers in slot `worker`, which no running worker may own. Other workers use `process_id`
    /// to wake this one.
    pub fn new(heads: &'a QueueHeads, worker: usize, process_id: u64) -> Self {
        heads.register(worker, process_id);
        Self {
            heads,
            worker,
            waiters: HashMap::new(),
            flows: HashMap::new(),
            tenants: Tenants::new(worker),
            lane_queues: LaneQueues::new(heads, worker),
            upstreams: BTreeMap::new(),
            overflowing_upstreams: Vec::new(),
            next_rerank_at: None,
        }
    }

    /// Returns the first of `required_lanes` that has a waiter, which a new request must not overtake.
    pub fn find_contended_lane(&self, required_lanes: &[Lane], now: Millis) -> Option<Lane> {
        let has_waiter = |lane: &Lane| self.heads.iter_lane_heads(*lane, now).next().is_some();
        required_lanes.iter().copied().find(has_waiter)
    }

    /// Enqueues `item`, which was refused in `lane`. Returns `None` if the queue is full and no
    /// waiter can be displaced.
    pub fn enqueue_waiter(
        &mut self,
        item: T,
        arrival: EnqueueParams<'a>,
        lane: Lane,
        now: Millis,
    ) -> Option<Ticket> {
        let tenant = arrival.get_tenant();
        let (id, upstream, priority) = (tenant.id, tenant.upstream, tenant.priority);
        self.heads.record_heartbeat(self.worker, now);
        if !upstream.can_accept(id, priority, now) {
            return None;
        }
        if self.waiters.is_empty() {
            self.heads.set_busy(self.worker, true);
        }
        if let Some(share) = arrival.share {
            self.next_rerank_at.get_or_insert(now + RECHECK_INTERVAL_MS);
            if !self.tenants.has_waiters(tenant, now) {
                WeightedTenant { tenant, share }.activate();
            }
        }
        let is_fair = arrival.tenant.is_some();
        let expected_round = match is_fair {
            true => self.tenants.compute_tail_round(tenant, now),
            false => upstream.current_round(priority) + 1,
        };
        let ticket = self.heads.next_ticket();
        // Publish the tenant before the depth, so that a worker that observes the overflow also
        // observes this tenant.
        self.tenants.add(tenant, ticket);
        upstream.increment_depth(self.worker);
        self.upstreams.insert(upstream.id, upstream);
        self.overflowing_upstreams.push(upstream);

        let flow_key = (id, arrival.required_lanes.clone());
        let waiter = Waiter {
            item,
            lanes: arrival.required_lanes,
            tenant,
            is_fair,
            share: arrival.share,
            position: Position::Unranked { expected_round },
        };
        self.waiters.insert(ticket, waiter);
        if !is_fair {
            self.enqueue_ranked(Rank::new(priority, expected_round, ticket), lane, now);
        } else if let Some(flow) = self.flows.get_mut(&flow_key) {
            flow.unranked.insert(ticket);
        } else {
            self.assign_rank(ticket, None, lane, now);
        }
        Some(ticket)
    }

    /// Returns the next action that is due at `now`. The caller must complete it before polling
    /// again.
    pub fn poll_action(&mut self, now: Millis) -> Option<WaiterAction<T>> {
        self.heads.record_heartbeat(self.worker, now);
        self.lower_outdated_ranks(now);
        while let Some((rank, lane, credit)) = self.lane_queues.pop_due(now) {
            if self.raise_outdated_rank(rank, now) {
                continue;
            }
            let waiter = &self.waiters[&rank.ticket()];
            let round_length = match waiter.get_weighted_tenant() {
                Some(tenant) => Some(tenant.get_quantum()),
                None => waiter.is_fair.then_some(1),
            };
            let must_yield_in = |lane: &Lane| {
                self.lane_queues
                    .must_yield(rank, round_length, credit, *lane, now)
            };
            if must_yield_in(&lane) {
                continue;
            }
            let mut other_lanes = waiter.lanes.iter().copied().filter(|other| *other != lane);
            match other_lanes.find(must_yield_in) {
                Some(other) => self.lane_queues.change_lane(&waiter.lanes, other, now),
                None => return Some(WaiterAction::TryAcquire(rank.ticket(), waiter.item)),
            }
        }
        // Displace last, because each admission reduces the depth.
        self.next_displaced(now)
    }

    /// Removes a waiter that has acquired its permits. Returns its [`Service`] if it has a share.
    pub fn handle_admission(&mut self, ticket: Ticket, now: Millis) -> Option<Service<'a>> {
        let (waiter, rank_and_lane) = (&self.waiters[&ticket], self.get_rank_and_lane(ticket));
        let mut service = None;
        if let Some((rank, lane)) = rank_and_lane {
            match waiter.get_weighted_tenant() {
                Some(tenant) => {
                    // `rank` may have overtaken the waiters of other workers.
                    let lane_heads = self.heads.iter_lane_heads(lane, now).map(|(head, _)| head);
                    let rounds = lane_heads.filter(|head| head.priority() == rank.priority());
                    let first_round = rounds.map(Rank::round).fold(rank.round(), u64::min);
                    service = Some(tenant.admit(first_round, waiter.lanes.clone()));
                }
                None => (waiter.tenant.upstream).advance_round(rank.priority(), rank.round()),
            }
            self.lane_queues.record_admission(lane);
        }
        self.remove(ticket, true, now);
        service
    }

    /// Records that `lane` refused the waiter, for `wait_ms` or, if that is `None`, until a slot is
    /// released.
    pub fn handle_refusal(
        &mut self,
        ticket: Ticket,
        lane: Lane,
        wait_ms: Option<Millis>,
        now: Millis,
    ) {
        let Some((rank, attempted_lane)) = self.get_rank_and_lane(ticket) else {
            return;
        };
        self.lane_queues.record_refusal(attempted_lane);
        let was_pending = matches!(self.waiters[&ticket].position, Position::Pending(..));
        if was_pending {
            self.enqueue_ranked(rank, lane, now);
            self.lane_queues.remove_pending(rank, attempted_lane, now);
        }
        let required_lanes = &self.waiters[&ticket].lanes;
        let changes_lane = self.lane_queues.get_group_lane(required_lanes) != lane;
        if changes_lane {
            self.lane_queues.change_lane(required_lanes, lane, now);
        }
        // A slot released before this waiter was published triggered no wakeup, so schedule a
        // retry.
        let retry_delay_ms = match wait_ms {
            Some(wait) => wait.clamp(1, RECHECK_INTERVAL_MS),
            // Not 0: a Redis link that fails without I/O would keep the worker in this event
            // handler.
            None if was_pending => 1,
            None if changes_lane => 0,
            None => RECHECK_INTERVAL_MS,
        };
        self.lane_queues.schedule(lane, now + retry_delay_ms);
    }

    /// Records that the waiter's decision is pending in Redis. It keeps its rank, but later waiters
    /// may attempt concurrently.
    pub fn handle_pending(&mut self, ticket: Ticket, now: Millis) {
        let waiter = self.waiters.get_mut(&ticket).expect("a waiting ticket");
        if let Position::Ranked(rank) = waiter.position {
            let lane = self.lane_queues.get_group_lane(&waiter.lanes);
            waiter.position = Position::Pending(rank, lane);
            self.lane_queues.add_pending(rank, lane);
            self.dequeue_ranked(rank, None, now);
        }
    }

    /// Removes a waiter without admitting it.
    pub fn cancel_waiter(&mut self, ticket: Ticket, now: Millis) {
        self.remove(ticket, false, now);
    }

    /// Notifies the first waiter of `lane`, in any worker, that permits may be available.
    pub fn notify_lane(&mut self, lane: Lane, now: Millis) {
        self.lane_queues.notify(lane, now);
    }

    /// The deadline for the next call of `poll_action`, if no other method is called first.
    pub fn next_deadline(&self) -> Option<Millis> {
        self.lane_queues.next_deadline()
    }

    /// Drains the ids of the processes that must be woken to call `poll_action`.
    pub fn drain_wakeups(&mut self) -> impl Iterator<Item = u64> {
        self.lane_queues.pending_wakeups.drain(..)
    }

    fn next_displaced(&mut self, now: Millis) -> Option<WaiterAction<T>> {
        if self.heads.take_overflow_flag(self.worker) {
            self.overflowing_upstreams.extend(self.upstreams.values());
        }
        while let Some(upstream) = self.overflowing_upstreams.last() {
            match upstream.find_displaced(now) {
                Some((_, worker)) if worker != self.worker => {
                    (self.lane_queues.pending_wakeups).extend(self.heads.notify_overflow(worker));
                }
                Some((ticket, _)) => {
                    if let Some(waiter) = self.waiters.get(&ticket) {
                        return Some(WaiterAction::Displaced(ticket, waiter.item));
                    }
                }
                None => {}
            }
            self.overflowing_upstreams.pop();
        }
        None
    }

    fn get_rank_and_lane(&self, ticket: Ticket) -> Option<(Rank, Lane)> {
        let waiter = &self.waiters[&ticket];
        match waiter.position {
            Position::Unranked { .. } => None,
            Position::Ranked(rank) => Some((rank, self.lane_queues.get_group_lane(&waiter.lanes))),
            Position::Pending(rank, lane) => Some((rank, lane)),
        }
    }

    fn remove(&mut self, ticket: Ticket, was_served: bool, now: Millis) {
        let waiter = &self.waiters[&ticket];
        let round = match waiter.position {
            Position::Unranked { .. } => None,
            Position::Ranked(rank) | Position::Pending(rank, _) => Some(rank.round()),
        };
        if let Some((tenant, round)) = waiter.get_weighted_tenant().zip(round) {
            tenant.discard_skipped_rounds(round);
        }
        waiter.tenant.upstream.decrement_depth(self.worker);
        self.tenants.remove(waiter.tenant, ticket, round);
        match waiter.position {
            Position::Unranked { .. } => {
                let flow = self
                    .flows
                    .get_mut(&waiter.flow_key())
                    .expect("a waiter's flow");
                flow.unranked.remove(&ticket);
            }
            Position::Ranked(rank) => self.dequeue_ranked(rank, round.filter(|_| !was_served), now),
            Position::Pending(rank, lane) => self.lane_queues.remove_pending(rank, lane, now),
        }
        self.waiters.remove(&ticket);
        if self.waiters.is_empty() {
            self.heads.set_busy(self.worker, false);
        }
    }
}

impl<'a, T> Waiter<'a, T> {
    fn get_weighted_tenant(&self) -> Option<WeightedTenant<'a>> {
        let (tenant, share) = (self.tenant, self.share?);
        Some(WeightedTenant { tenant, share })
    }

    fn flow_key(&self) -> (TenantId, Lanes) {
        (self.tenant.id, self.lanes.clone())
    }
}
