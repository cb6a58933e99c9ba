//! Simulates several workers of one node on a fake clock.

mod fairness;
mod order;
mod shares;

use super::*;
use crate::store::Shared;

fn make_lane(lane_id: u64) -> Lane {
    Lane::new(lane_id.wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

struct Memory {
    heads: Shared<QueueHeads>,
    state: Shared<QueueState>,
}

impl Memory {
    fn new() -> Self {
        Self {
            heads: Shared::new().unwrap(),
            state: Shared::new().unwrap(),
        }
    }

    fn make_upstream_queue(&self, capacity: u64) -> UpstreamQueue<'_> {
        UpstreamQueue {
            id: 1,
            capacity,
            heads: &self.heads,
            state: &self.state,
            round_state: &self.state,
        }
    }

    fn make_queue<T: Copy>(&self, worker: usize) -> Queue<'_, T> {
        self.make_upstream_queue(0).register(worker);
        Queue::new(&self.heads, worker, worker as u64)
    }

    /// Returns a request for lane 1, with ample capacity, the default priority and no tenant.
    fn build_default_request(&self) -> EnqueueParams<'_> {
        EnqueueParams {
            upstream: self.make_upstream_queue(1_000_000),
            required_lanes: Lanes::from(&[make_lane(1)]),
            priority: Priority::default(),
            tenant: None,
            share: None,
        }
    }
}

/// Simulated workers, which run only on a wakeup or a timer, and the available permits of each
/// lane.
struct Node<'a> {
    memory: &'a Memory,
    capacity: u64,
    /// The share of the next waiters.
    share: Option<Share>,
    /// The services of the admitted waiters that have a share.
    services: HashMap<usize, Service<'a>>,
    now: Millis,
    workers: Vec<Queue<'a, usize>>,
    woken_workers: BTreeSet<usize>,
    stalled_workers: BTreeSet<usize>,
    permits: HashMap<Lane, u64>,
    waiting: BTreeMap<usize, (usize, Ticket, Lanes)>,
    arrival_count: usize,
    served: Vec<usize>,
    refused_ids: Vec<usize>,
    displaced: Vec<usize>,
    attempt_count: usize,
}

impl<'a> Node<'a> {
    fn new(memory: &'a Memory, workers: usize) -> Self {
        Self {
            memory,
            capacity: 1_000_000,
            share: None,
            services: HashMap::new(),
            now: 10_000,
            workers: (0..workers)
                .map(|worker| memory.make_queue(worker))
                .collect(),
            woken_workers: BTreeSet::new(),
            stalled_workers: BTreeSet::new(),
            permits: HashMap::new(),
            waiting: BTreeMap::new(),
            arrival_count: 0,
            served: Vec::new(),
            refused_ids: Vec::new(),
            displaced: Vec::new(),
            attempt_count: 0,
        }
    }

    fn enqueue(&mut self, worker: usize, required_lanes: &[u64]) -> usize {
        self.enqueue_with(worker, required_lanes, 0, None)
    }

    fn enqueue_with(
        &mut self,
        worker: usize,
        required_lanes: &[u64],
        priority: u64,
        tenant: Option<u64>,
    ) -> usize {
        let required_lanes: Lanes = required_lanes.iter().copied().map(make_lane).collect();
        let arrival = EnqueueParams {
            upstream: self.memory.make_upstream_queue(self.capacity),
            required_lanes: required_lanes.clone(),
            priority: Priority::new(priority),
            tenant,
            share: self.share,
        };
        let id = self.arrival_count;
        self.arrival_count += 1;
        match self.workers[worker].enqueue_waiter(id, arrival, required_lanes[0], self.now) {
            Some(ticket) => drop(self.waiting.insert(id, (worker, ticket, required_lanes))),
            None => self.refused_ids.push(id),
        }
        self.woken_workers.insert(worker);
        self.run_until_idle();
        id
    }

    fn cancel(&mut self, id: usize) {
        if let Some((worker, ticket, _)) = self.waiting.remove(&id) {
            self.workers[worker].cancel_waiter(ticket, self.now);
            self.run_until_idle();
        }
    }

    fn add_permits(&mut self, worker: usize, lane_id: u64, permits: u64) {
        *self.permits.entry(make_lane(lane_id)).or_default() += permits;
        self.workers[worker].notify_lane(make_lane(lane_id), self.now);
    }

    /// Releases `count` slots of lane 1, one at a time.
    fn release_slots(&mut self, count: usize) {
        for _ in 0..count {
            self.add_permits(0, 1, 1);
            self.run_until_idle();
        }
    }

    fn depth(&self) -> u64 {
        self.memory
            .make_upstream_queue(self.capacity)
            .depth(self.now)
    }

    fn run_worker(&mut self, worker: usize) {
        while let Some(action) = self.workers[worker].poll_action(self.now) {
            match action {
                WaiterAction::TryAcquire(ticket, id) => self.try_acquire(worker, ticket, id),
                WaiterAction::Displaced(ticket, id) => {
                    self.workers[worker].cancel_waiter(ticket, self.now);
                    self.waiting.remove(&id);
                    self.displaced.push(id);
                }
            }
        }
    }

    fn try_acquire(&mut self, worker: usize, ticket: Ticket, id: usize) {
        self.attempt_count += 1;
        let required_lanes = &self.waiting[&id].2;
        let is_exhausted = |lane: &&Lane| {
            self.permits
                .get(*lane)
                .is_none_or(|available| *available == 0)
        };
        if let Some(&exhausted_lane) = required_lanes.iter().find(is_exhausted) {
            return self.workers[worker].handle_refusal(ticket, exhausted_lane, None, self.now);
        }
        for lane in required_lanes {
            *self.permits.get_mut(lane).unwrap() -= 1;
        }
        let service = self.workers[worker].handle_admission(ticket, self.now);
        self.services.extend(service.map(|service| (id, service)));
        self.waiting.remove(&id);
        self.served.push(id);
    }

    /// Runs each worker that was woken or whose timer has expired, once. Returns whether any ran.
    fn run_ready_workers(&mut self) -> bool {
        for queue in &mut self.workers {
            self.woken_workers
                .extend(queue.drain_wakeups().map(|id| id as usize));
        }
        let ready: Vec<usize> = (0..self.workers.len())
            .filter(|worker| !self.stalled_workers.contains(worker))
            .filter(|worker| {
                let deadline = self.workers[*worker].next_deadline();
                self.woken_workers.remove(worker)
                    || deadline.is_some_and(|deadline| deadline <= self.now)
            })
            .collect();
        ready.iter().for_each(|&worker| self.run_worker(worker));
        !ready.is_empty()
    }

    fn run_until_idle(&mut self) {
        assert!(
            (0..10_000).any(|_| !self.run_ready_workers()),
            "the workers did not become idle"
        );
    }

    fn advance_time(&mut self, duration_ms: Millis) {
        for _ in 0..duration_ms {
            self.now += 1;
            self.run_until_idle();
        }
    }

    fn is_empty(&self) -> bool {
        let is_empty = |queue: &Queue<usize>| {
            queue.lane_queues.is_empty() && queue.tenants.is_empty() && queue.flows.is_empty()
        };
        self.memory.heads.is_idle() && self.workers.iter().all(is_empty)
    }
}
