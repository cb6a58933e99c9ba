//! Round-robin scheduling of one worker's flows for one key.
//!
//! The group leases one quantum per active flow from the key's bucket, and releases each quantum
//! at its position in the bucket's backlog. It starts the next lease after the last release. The
//! bucket serves leases in FIFO order, so each flow on any worker gets one quantum per round.
//!
//! With `n` flows in total, `quantum = bandwidth * base_round / sqrt(n)`, and a round takes
//! `base_round * sqrt(n)`. A group estimates `n = backlog / quantum` from its last lease. The square
//! root halves the logarithm of the ratio between two groups' quanta in each round.

use std::collections::VecDeque;
use std::task::{Poll, Waker};

use slab::Slab;

use super::bandwidth::{Bandwidth, MAX_BACKLOG_MS};
use crate::limiter::{Millis, SECOND};

/// The duration of a round with one flow, for a zone in shared memory.
pub const LOCAL_ROUND_MS: Millis = 30;
/// The same for a zone in Redis, where each lease is a call.
pub const REDIS_ROUND_MS: Millis = 100;
const MAX_ROUND_MS: Millis = MAX_BACKLOG_MS / 2;
const MAX_LEASE_MS: Millis = SECOND;
/// Grants that are due within this time, and within the burst, are released with the last of them.
/// Waking an idle worker costs more CPU time than a write.
const MAX_BATCH_MS: Millis = 80;
/// Unused credit expires after this time without a transfer, so that it cannot add up to a burst.
const CREDIT_TTL_MS: Millis = SECOND;

struct FlowState {
    /// Negative after a transfer that could not be split, such as a datagram.
    credit: i64,
    /// The number of bytes that the flow last asked for.
    demand: u64,
    /// Set while the flow waits for credit.
    waker: Option<Waker>,
    /// The flow discards data that it cannot transfer at once, so it may overdraw the pool.
    is_lossy: bool,
    /// The flow has never waited, so it may use the pool.
    is_new: bool,
    /// Whether the flow was woken since the last lease, and whether it has transferred bytes.
    was_woken: bool,
    has_spent: bool,
    was_delayed: bool,
    active_at: Millis,
}

struct Grant {
    /// `None` sends the bytes to the pool.
    flow_index: Option<usize>,
    byte_count: u64,
    release_at: Millis,
}

/// Call order: [`Self::release_grants`], [`Self::start_lease`], and then [`Self::complete_lease`]
/// or [`Self::cancel_lease`]. Repeat at [`Self::next_deadline`].
pub struct FlowGroup {
    pub bandwidth: Bandwidth,
    base_round_ms: Millis,
    flows: Slab<FlowState>,
    waiting_count: usize,
    /// Leased bytes that belong to no flow. A negative value is added to the next lease.
    pool: i64,
    grants: VecDeque<Grant>,
    /// While a lease is unanswered, the part of `grants` that was taken from the pool.
    pool_contribution: Option<i64>,
    quantum: u64,
    /// The bucket's backlog at the last lease, in quanta. It is 0 while the key is below its limit.
    estimated_flow_count: f64,
    bytes_since_lease: u64,
    leased_at: Millis,
    retry_at: Millis,
}

impl FlowGroup {
    pub fn new(bandwidth: Bandwidth, base_round_ms: Millis, now: Millis) -> Self {
        Self {
            bandwidth,
            base_round_ms,
            flows: Slab::new(),
            waiting_count: 0,
            pool: 0,
            grants: VecDeque::new(),
            pool_contribution: None,
            quantum: 1,
            estimated_flow_count: 0.0,
            bytes_since_lease: 0,
            leased_at: now,
            retry_at: 0,
        }
    }

    /// Returns the new flow's index.
    pub fn add_flow(&mut self, is_lossy: bool, now: Millis) -> usize {
        self.flows.insert(FlowState {
            credit: 0,
            demand: 0,
            waker: None,
            is_lossy,
            is_new: true,
            was_woken: false,
            has_spent: false,
            was_delayed: false,
            active_at: now,
        })
    }

    /// Moves the flow's credit and its unreleased grant to the pool. Returns whether the flow ever
    /// waited for the bucket.
    pub fn remove_flow(&mut self, index: usize) -> bool {
        let flow = self.flows.remove(index);
        self.waiting_count -= usize::from(flow.waker.is_some());
        self.pool += flow.credit;
        let mut grants = self
            .grants
            .iter_mut()
            .filter(|_| !flow.is_new || flow.is_lossy);
        if let Some(grant) = grants.find(|grant| grant.flow_index == Some(index)) {
            grant.flow_index = None;
        }
        flow.was_delayed
    }

    /// Returns the number of bytes that the flow may transfer now, or has `waker` called when it
    /// has credit. `demand` is the number of bytes that it has ready.
    pub fn poll_credit(&mut self, index: usize, demand: u64, waker: &Waker) -> Poll<u64> {
        let flow = &mut self.flows[index];
        let credit = match (flow.credit > 0, flow.is_lossy, flow.is_new) {
            (false, true, _) => self.pool + self.bandwidth.get_bytes_in(REDIS_ROUND_MS) as i64,
            (false, false, true) => self.pool,
            _ => flow.credit,
        };
        if credit > 0 {
            return Poll::Ready(credit as u64);
        }
        (flow.demand, flow.is_new) = (demand, false);
        self.waiting_count += usize::from(flow.waker.replace(waker.clone()).is_none());
        Poll::Pending
    }

    /// Deducts a transfer that [`Self::poll_credit`] allowed. It may exceed the credit.
    pub fn spend_credit(&mut self, index: usize, byte_count: u64, now: Millis) {
        let flow = &mut self.flows[index];
        match flow.credit <= 0 && (flow.is_new || flow.is_lossy) {
            true => self.pool -= byte_count as i64,
            false => flow.credit -= byte_count as i64,
        }
        (flow.has_spent, flow.active_at) = (true, now);
        self.bytes_since_lease += byte_count;
    }

    /// Credits each grant whose release time is not after `now`, and wakes its flow.
    pub fn release_grants(&mut self, now: Millis) {
        while let Some(grant) = self.grants.pop_front_if(|grant| grant.release_at <= now) {
            let Some(index) = grant.flow_index else {
                self.pool += grant.byte_count as i64;
                continue;
            };
            let flow = &mut self.flows[index];
            flow.credit += grant.byte_count as i64;
            if let Some(waker) = flow.waker.take_if(|_| flow.credit > 0) {
                (flow.was_woken, flow.active_at) = (true, now);
                self.waiting_count -= 1;
                waker.wake();
            }
        }
    }

    /// Returns the number of bytes to charge to the bucket, if a lease is due. It is 0 if the pool
    /// covers the whole round.
    pub fn start_lease(&mut self, now: Millis) -> Option<u64> {
        if !self.grants.is_empty() || !self.needs_lease() || now < self.retry_at {
            return None;
        }
        self.quantum = self.compute_quantum();
        let min_grant = self.predict_demand(now).min(self.quantum);
        let mut add_grant = |flow_index, byte_count| {
            self.grants.push_back(Grant {
                flow_index,
                byte_count,
                release_at: Millis::MAX,
            });
        };
        for (index, flow) in &mut self.flows {
            let byte_count = flow.demand.clamp(min_grant, self.quantum);
            // A flow that still has credit gets its next grant early, so that it does not stall.
            let is_low = flow.has_spent && !flow.is_new && flow.credit <= byte_count as i64;
            if flow.waker.is_some() || flow.was_woken || is_low {
                add_grant(Some(index), byte_count);
            } else if flow.credit > 0 && now > flow.active_at + CREDIT_TTL_MS {
                self.pool += std::mem::take(&mut flow.credit);
            }
            (flow.was_woken, flow.has_spent) = (false, false);
        }
        if self.waiting_count == 0 {
            add_grant(None, min_grant);
        }
        let total = self
            .grants
            .iter()
            .map(|grant| grant.byte_count)
            .sum::<u64>() as i64;
        let max_debt = self.bandwidth.get_bytes_in(MAX_LEASE_MS) as i64;
        let contribution = self.pool.clamp(-max_debt, total);
        // The debt stays in the pool until its grant is released, so it limits lossy flows.
        if contribution < 0 {
            self.grants.push_front(Grant {
                flow_index: None,
                byte_count: contribution.unsigned_abs(),
                release_at: Millis::MAX,
            });
        }
        self.pool -= contribution.max(0);
        self.pool_contribution = Some(contribution.max(0));
        (self.bytes_since_lease, self.leased_at) = (0, now);
        Some((total - contribution) as u64)
    }

    /// Schedules the grants of the lease, whose last byte may be transferred in `wait_ms`.
    pub fn complete_lease(&mut self, wait_ms: Millis, now: Millis) {
        let (mut later_bytes, mut batch_delay_ms) = (0, wait_ms);
        let max_batch_ms = MAX_BATCH_MS.min(self.bandwidth.get_burst_ms());
        for grant in self.grants.iter_mut().rev() {
            let delay_ms = wait_ms.saturating_sub(self.bandwidth.get_duration_ms(later_bytes));
            if delay_ms == 0 || delay_ms + max_batch_ms < batch_delay_ms {
                batch_delay_ms = delay_ms;
            }
            grant.release_at = now + batch_delay_ms;
            later_bytes += grant.byte_count;
            if let Some(flow) = grant.flow_index.map(|index| &mut self.flows[index]) {
                flow.was_delayed |= delay_ms > 0 && flow.waker.is_some();
            }
        }
        if self.pool_contribution.take() != Some(later_bytes as i64) {
            self.estimate_flow_count(wait_ms);
        }
    }

    /// Abandons a lease that the bucket refused for `wait_ms`. It wakes the waiting flows, so that
    /// they notice a ban.
    pub fn cancel_lease(&mut self, wait_ms: Millis, now: Millis) {
        self.grants.clear();
        self.pool += self.pool_contribution.take().unwrap_or(0);
        self.retry_at = now + wait_ms.clamp(self.base_round_ms, SECOND);
        self.estimate_flow_count(MAX_BACKLOG_MS);
        self.waiting_count = 0;
        for (_, flow) in &mut self.flows {
            if let Some(waker) = flow.waker.take() {
                flow.was_delayed = true;
                waker.wake();
            }
        }
    }

    /// Returns the time of the next release, lease or expiry. It is `None` while a lease is
    /// unanswered, and while the flows need nothing.
    pub fn next_deadline(&self) -> Option<Millis> {
        match self.grants.front() {
            Some(grant) => self.pool_contribution.is_none().then_some(grant.release_at),
            None if self.needs_lease() => Some(self.retry_at),
            None => (self.flows.is_empty()).then_some(self.leased_at + CREDIT_TTL_MS),
        }
    }

    /// Whether the group has no flows, and its pool is no longer valid.
    pub fn is_expired(&self, now: Millis) -> bool {
        self.flows.is_empty() && self.grants.is_empty() && now >= self.leased_at + CREDIT_TTL_MS
    }

    fn needs_lease(&self) -> bool {
        self.waiting_count > 0 || self.pool < 0
    }

    fn estimate_flow_count(&mut self, backlog_ms: Millis) {
        let backlog_bytes = self.bandwidth.bytes_per_second() * backlog_ms / SECOND;
        self.estimated_flow_count = backlog_bytes as f64 / self.quantum as f64;
    }

    fn compute_quantum(&self) -> u64 {
        let is_active = |flow: &FlowState| flow.waker.is_some() || flow.was_woken || flow.has_spent;
        let active_flows = self.flows.iter().filter(|(_, flow)| is_active(flow));
        let own_count = active_flows.count().max(1) as f64;
        let total_count = self.estimated_flow_count.max(own_count);
        let quantum_ms = (self.base_round_ms as f64 / total_count.sqrt())
            .min(MAX_ROUND_MS as f64 / total_count)
            .min(MAX_LEASE_MS as f64 / own_count);
        ((quantum_ms * self.bandwidth.bytes_per_second() as f64) as u64 / SECOND).max(1)
    }

    /// Returns the size of a grant that lasts two base rounds at the recent throughput, so that a key
    /// below its limit leases little more than it uses. At its limit, all grants must be equal.
    fn predict_demand(&self, now: Millis) -> u64 {
        if self.estimated_flow_count > 0.0 {
            return u64::MAX;
        }
        let elapsed_ms = (now - self.leased_at).max(self.base_round_ms / 2);
        (self.bytes_since_lease * 2 * self.base_round_ms / elapsed_ms).max(1)
    }
}
