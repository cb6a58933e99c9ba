//! Jobs that hold concurrency slots on simulated nodes, and an independent count of them.

use std::collections::VecDeque;
use std::task::{Poll, Waker};

use origin_limit::fleet::leases::{Claim, Intent, SlotRequest};
use origin_limit::limiter::{Millis, Permits, Rule, Secret, Slots};
use testbed::redis::Redis;

use super::simulator::{Network, Node, Simulator};

#[derive(Clone, Copy)]
pub struct Job {
    pub cost: Permits,
    pub duration: Millis,
}

struct Request {
    worker: usize,
    claim: Claim,
    job: Job,
    intent: Intent,
}

#[derive(Default)]
pub struct NodeLoad {
    pub queue: VecDeque<Job>,
    pub admitted_at: Vec<Millis>,
    pending: Vec<Request>,
    /// Each running request, with its end time.
    running: Vec<(Request, Millis)>,
    /// When the head of `queue` next claims a slot, unless it is in `pending`.
    retry_at: Millis,
}

impl NodeLoad {
    pub fn in_flight(&self) -> Permits {
        self.running
            .iter()
            .map(|(request, _)| request.job.cost)
            .sum()
    }
}

pub struct Workload<'m> {
    pub simulator: Simulator<'m>,
    pub nodes: Vec<NodeLoad>,
    pub random: fastrand::Rng,
    /// The fleet's slots in use in each millisecond so far.
    pub in_flight: Vec<Permits>,
    limit: Permits,
}

/// Returns `count` nodes with two workers each.
pub fn create_slot_nodes(count: u32, limit: Permits) -> Vec<Node> {
    let rule = Rule::Slots(Slots::new(limit as u32));
    Vec::from_iter((0..count).map(|_| Node::new(rule, 0, 2, Some(count))))
}

impl<'m> Workload<'m> {
    pub fn new(redis: &Redis, nodes: &'m [Node], seed: u64) -> Self {
        Self {
            simulator: Simulator::new(redis, nodes, 0),
            nodes: nodes.iter().map(|_| NodeLoad::default()).collect(),
            random: fastrand::Rng::with_seed(seed),
            in_flight: Vec::new(),
            limit: nodes[0].rule.capacity(),
        }
    }

    pub fn now(&self) -> Millis {
        self.simulator.now
    }

    /// Changes the network state, and resets all connections.
    pub fn set_network(&mut self, network: Network) {
        self.simulator.network = network;
        self.simulator.disconnect();
    }

    /// Replaces the workers of `node`, which do not release their slots.
    pub fn kill_workers(&mut self, node: usize) {
        self.simulator.kill_node(node);
        self.simulator.start_node(node);
        self.nodes[node].pending.clear();
        self.nodes[node].running.clear();
    }

    /// Returns the number of keys for which any worker keeps state.
    pub fn count_tracked_keys(&mut self) -> usize {
        let workers = Vec::from_iter(
            (0..self.nodes.len()).flat_map(|node| self.simulator.worker_indices(node)),
        );
        let count_keys = |index| self.simulator.worker(index).slots.key_count();
        workers.into_iter().map(count_keys).sum()
    }

    /// Submits `job` without queueing it.
    pub fn send_request(&mut self, node: usize, job: Job) {
        self.claim_slots(node, job, Intent::Take);
    }

    /// Cancels the requests of `node` that wait for Redis.
    pub fn cancel_pending(&mut self, node: usize) {
        for request in std::mem::take(&mut self.nodes[node].pending) {
            self.release_slots(request, self.nodes[node].in_flight());
        }
    }

    /// Calls `on_tick` before each millisecond of `duration`. Returns the slots in use in each.
    pub fn run_for(
        &mut self,
        duration: Millis,
        mut on_tick: impl FnMut(&mut Self),
    ) -> Vec<Permits> {
        let start = self.in_flight.len();
        for _ in 0..duration {
            on_tick(self);
            (0..self.nodes.len()).for_each(|node| self.step_node(node));
            self.in_flight
                .push(self.nodes.iter().map(NodeLoad::in_flight).sum());
            self.simulator.run_for(1);
        }
        self.in_flight[start..].to_vec()
    }

    fn claim_slots(&mut self, node: usize, job: Job, intent: Intent) {
        let fingerprint = Secret([1, 2]).compute_fingerprint(b"key");
        let request = SlotRequest {
            zone: 0,
            digest: 1,
            fingerprint,
            limit: self.limit,
            cost: job.cost,
            intent,
        };
        let in_flight = self.nodes[node].in_flight();
        let worker = self.random.usize(self.simulator.worker_indices(node));
        let claim = (self.simulator).with_worker(worker, |worker, now| {
            worker.slots.claim(request, in_flight, now)
        });
        self.nodes[node].pending.push(Request {
            worker,
            claim,
            job,
            intent,
        });
    }

    fn release_slots(&mut self, request: Request, node_in_flight: Permits) {
        self.simulator.with_worker(request.worker, |worker, now| {
            worker.slots.release(request.claim, node_in_flight, now)
        });
    }

    fn step_node(&mut self, node: usize) {
        let now = self.now();
        while let Some(index) = self.nodes[node]
            .running
            .iter()
            .position(|&(_, ends_at)| ends_at <= now)
        {
            let in_flight = self.nodes[node].in_flight();
            let (request, _) = self.nodes[node].running.remove(index);
            self.release_slots(request, in_flight);
            self.nodes[node].retry_at = now;
        }
        for request in std::mem::take(&mut self.nodes[node].pending) {
            self.poll_request(node, request);
        }
        let load = &self.nodes[node];
        if let Some(&job) = load.queue.front()
            && load.retry_at <= now
            && load
                .pending
                .iter()
                .all(|request| request.intent != Intent::TakeQueued)
        {
            self.claim_slots(node, job, Intent::TakeQueued);
        }
    }

    fn poll_request(&mut self, node: usize, request: Request) {
        let (now, load) = (self.now(), &mut self.nodes[node]);
        let slots = &mut self.simulator.worker(request.worker).slots;
        let Poll::Ready(decision) = slots.poll_decision(&request.claim, Waker::noop()) else {
            return load.pending.push(request);
        };
        let (in_flight, job) = (load.in_flight(), request.job);
        let is_admitted = decision.decision.allowed && in_flight + job.cost <= decision.node_limit;
        match (request.intent, is_admitted) {
            (Intent::TakeQueued, true) => _ = load.queue.pop_front(),
            (Intent::TakeQueued, false) => load.retry_at = now + decision.retry_ms,
            _ => {}
        }
        if is_admitted {
            load.running.push((request, now + job.duration));
            load.admitted_at.push(now);
        } else {
            self.release_slots(request, in_flight);
        }
    }
}
