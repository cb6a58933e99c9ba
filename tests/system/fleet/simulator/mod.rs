//! A deterministic fleet simulator: the real state machines and scripts, on a virtual clock.
//!
//! It is not in `testbed`, which does not depend on `origin_limit`.

mod network;
mod node;
mod redis;
mod requests;

use std::collections::BTreeMap;
use std::ops::Range;

use origin_limit::fleet::leases::{SharedSlots, SlotFallback, SlotZone};
use origin_limit::fleet::{Fallback, KeyPrefix, Member, Notice, ReconcileScope, SharedZone};
use origin_limit::limiter::{Millis, SECOND, Secret};
use origin_limit::store::ZoneMemory;
use testbed::redis::Redis;

use self::network::{Command, Message};
pub use self::network::{Fault, FaultInjector, Network};
pub use self::node::{Node, create_nodes, create_nodes_with_zone_size};
pub use self::redis::Snapshot;
use self::redis::VirtualRedis;
pub use self::requests::{CompletedRequest, RequestInfo};

/// Unix time when `Simulator::now` is 0.
const START_TIME: Millis = 1_800_000_000_000;
const REDIS_TIMEOUT: Millis = 45;
const SECRET: Secret = Secret([1, 7]);

/// Returns the range in `ORIGIN_LIMIT_TEST_SEEDS`, such as `100..200`, or else `default`.
pub fn get_seeds(default: Range<u64>) -> Range<u64> {
    std::env::var("ORIGIN_LIMIT_TEST_SEEDS").map_or(default, |seeds| {
        let (first, end) = seeds.split_once("..").expect("a range of seeds");
        first.parse().unwrap()..end.parse().unwrap()
    })
}

pub struct Worker<'m> {
    pub member: Member<'m, RequestInfo>,
    pub slots: SharedSlots<'m>,
    node: usize,
    /// Set by a reload: the worker exits once no request waits, and this time has passed.
    exit_at: Option<Millis>,
}

pub struct Simulator<'m> {
    pub now: Millis,
    pub one_way_latency: Millis,
    pub network: Network,
    /// Nodes for which the network is [`Network::Down`].
    pub partitioned_nodes: Vec<usize>,
    pub shard_count: u64,
    pub failed_shards: Vec<u64>,
    pub fault_injector: FaultInjector,
    pub redis: VirtualRedis,
    /// Redis's time when `now` is 0.
    pub redis_epoch: Millis,
    /// The key of subsequent requests.
    pub key: String,
    /// Selects the worker of subsequent requests, modulo the node's worker count.
    pub worker_offset: usize,
    pub completed: Vec<CompletedRequest>,
    pub notices: Vec<Notice>,
    /// The number of calls and operations on zone keys, which excludes heartbeats.
    pub call_count: usize,
    pub op_count: usize,
    nodes: &'m [Node],
    slack: u32,
    prefix: KeyPrefix,
    /// An index is never reused, so a new worker gets no reply that was meant for an old one.
    workers: Vec<Option<Worker<'m>>>,
    poll_times: Vec<Millis>,
    /// Each node's current workers. Empty for a stopped node.
    node_workers: Vec<Range<usize>>,
    /// Messages by arrival time.
    in_transit: BTreeMap<Millis, Vec<Message>>,
    redis_backlog: Vec<Command>,
}

impl<'m> Simulator<'m> {
    /// Flushes `redis` and starts all `nodes`. `slack` is in basis points.
    pub fn new(redis: &Redis, nodes: &'m [Node], slack: u32) -> Self {
        let mut simulator = Self {
            now: 0,
            one_way_latency: 0,
            network: Network::Up,
            partitioned_nodes: Vec::new(),
            shard_count: 1,
            failed_shards: Vec::new(),
            fault_injector: Box::new(|_, _| None),
            redis: VirtualRedis::new(redis),
            redis_epoch: START_TIME,
            key: "key".into(),
            worker_offset: 0,
            completed: Vec::new(),
            notices: Vec::new(),
            call_count: 0,
            op_count: 0,
            nodes,
            slack,
            prefix: KeyPrefix::new("test", "zone", nodes[0].rule.kind()),
            workers: Vec::new(),
            poll_times: Vec::new(),
            node_workers: vec![0..0; nodes.len()],
            in_transit: BTreeMap::new(),
            redis_backlog: Vec::new(),
        };
        (0..nodes.len()).for_each(|node| simulator.start_node(node));
        simulator
    }

    /// Starts workers on the node's existing memory. This adds a stopped node to the fleet.
    pub fn start_node(&mut self, index: usize) {
        let (node, first_worker) = (&self.nodes[index], self.workers.len());
        let (health, membership) = (node.health(), node.membership());
        // As when a ledger file is opened.
        if self.node_workers[index].is_empty() {
            node.ledger.request_reconcile(ReconcileScope::All);
        }
        self.node_workers[index] = first_worker..first_worker + node.worker_count;
        for worker_id in self.worker_indices(index) {
            let zone = SharedZone {
                prefix: self.prefix.clone(),
                rule: node.rule,
                secret: SECRET,
                ledger: &node.ledger,
                rows: node
                    .zone_memory
                    .as_ref()
                    .and_then(ZoneMemory::rows)
                    .copied(),
                owner: 0,
                clock_offset: START_TIME
                    - u64::from(node.has_exact_zone_clock) * (self.to_node_time(index) - self.now),
                slack: self.slack,
                fallback: Fallback::Auto,
            };
            let slot_zone = SlotZone {
                prefix: self.prefix.clone(),
                fallback: SlotFallback::Share,
            };
            let holder_id = fastrand::Rng::with_seed(worker_id as u64).u64(..);
            self.workers.push(Some(Worker {
                member: Member::new(vec![zone], health, membership, "test", REDIS_TIMEOUT),
                slots: SharedSlots::new(
                    vec![slot_zone],
                    health,
                    membership,
                    holder_id,
                    REDIS_TIMEOUT,
                ),
                node: index,
                exit_at: None,
            }));
            self.poll_times.push(self.now);
        }
    }

    /// Shuts the node's workers down gracefully, which removes it from the fleet.
    pub fn stop_node(&mut self, node: usize) {
        for index in self.worker_indices(node) {
            self.with_worker(index, |worker, now| worker.member.shut_down(now));
        }
        let mut is_sending = true;
        while std::mem::take(&mut is_sending) {
            self.run_for(4 * self.one_way_latency + 1);
            for index in self.worker_indices(node) {
                is_sending |=
                    self.with_worker(index, |worker, now| worker.member.continue_shutdown(now));
            }
        }
        self.kill_node(node);
    }

    /// Terminates the node's workers without their final calls.
    pub fn kill_node(&mut self, node: usize) {
        for index in std::mem::take(&mut self.node_workers[node]) {
            (self.workers[index], self.poll_times[index]) = (None, Millis::MAX);
        }
    }

    /// Restarts the node with its ledger, but a new node ID and circuit breaker.
    pub fn restart_node(&mut self, node: usize) {
        self.stop_node(node);
        self.nodes[node].discard_volatile_memory();
        self.start_node(node);
    }

    /// Starts new workers. The old ones run for another `drain_time`, as after `nginx -s reload`.
    pub fn reload_node(&mut self, node: usize, drain_time: Millis) {
        let exit_at = Some(self.now + drain_time);
        for index in self.worker_indices(node) {
            self.with_worker(index, |worker, _| worker.exit_at = exit_at);
        }
        self.start_node(node);
    }

    pub fn worker_indices(&self, node: usize) -> Range<usize> {
        self.node_workers[node].clone()
    }

    pub fn running_nodes(&self) -> Vec<usize> {
        Vec::from_iter((0..self.nodes.len()).filter(|&node| !self.node_workers[node].is_empty()))
    }

    /// Gives access to a worker without scheduling a poll.
    pub fn worker(&mut self, index: usize) -> &mut Worker<'m> {
        self.workers[index].as_mut().expect("the worker is running")
    }

    /// Calls `action` with a worker and its node's monotonic time, and schedules a poll.
    pub fn with_worker<R>(
        &mut self,
        index: usize,
        action: impl FnOnce(&mut Worker<'m>, Millis) -> R,
    ) -> R {
        self.poll_times[index] = self.now;
        let node = self.worker(index).node;
        let node_time = self.to_node_time(node);
        action(self.worker(index), node_time)
    }

    /// Runs until every node knows the node count and has its full slack budget.
    pub fn run_until_joined(&mut self) {
        self.run_for(SECOND + 100);
    }

    /// Advances the clock by `duration`, without timers once no message is in transit.
    pub fn jump_clock(&mut self, duration: Millis) {
        self.run_until(self.now);
        let end = self.now + duration;
        while let Some(arrives_at) = self.next_arrival().filter(|&time| time < end) {
            self.run_until(arrives_at);
        }
        self.now = end;
    }

    pub fn run_for(&mut self, duration: Millis) {
        self.run_until(self.now + duration);
    }

    pub fn run_until(&mut self, end: Millis) {
        self.process_redis_backlog();
        while let Some(time) = self
            .poll_times
            .iter()
            .copied()
            .chain(self.next_arrival())
            .min()
            && time <= end
        {
            self.now = self.now.max(time);
            for message in self.in_transit.remove(&time).unwrap_or_default() {
                self.deliver(message);
            }
            self.process_redis_backlog();
            for index in 0..self.workers.len() {
                if self.poll_times[index] <= self.now {
                    self.poll_worker(index);
                }
            }
        }
        self.now = end;
    }

    fn next_arrival(&self) -> Option<Millis> {
        self.in_transit.keys().next().copied()
    }

    /// Returns `now` on the node's monotonic clock, whose origin differs between nodes.
    fn to_node_time(&self, node: usize) -> Millis {
        self.now + 30_000 * (1 + node as Millis % 7)
    }

    fn poll_worker(&mut self, index: usize) {
        let mut worker = self.workers[index].take().expect("the worker is running");
        let Worker {
            member,
            slots,
            node,
            exit_at,
        } = &mut worker;
        let node_time = self.to_node_time(*node);
        let wall_time =
            (START_TIME + self.now).wrapping_add_signed(self.nodes[*node].clock_skew.get());
        member.client().set_wall_time(wall_time, node_time);
        slots.poll(member.client(), node_time);
        member.poll(node_time);
        while slots.pop_waker().is_some() {}
        while let Some((request, decision)) = member.pop_decision() {
            self.complete_request(request, decision);
        }
        let is_exiting = exit_at.is_some_and(|time| time <= self.now) && member.waiter_count() == 0;
        if is_exiting {
            member.shut_down(node_time);
        }
        while let Some(call) = member.client().pop_call() {
            self.send_call(index, *node, call);
        }
        (self.notices).extend(std::iter::from_fn(|| member.client().pop_notice()));
        let deadline =
            (slots.next_deadline().into_iter()).fold(member.next_deadline(), Millis::min);
        (self.workers[index], self.poll_times[index]) = match is_exiting {
            true => (None, Millis::MAX),
            false => (Some(worker), self.now + deadline.saturating_sub(node_time)),
        };
    }
}
