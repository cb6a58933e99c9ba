//! The replication of bans, overrides and back-offs, in the simulator.

mod convergence;
mod scenarios;

use origin_limit::fleet::{PolicyKey, PolicyZone, Source, Submission, Topic};
use origin_limit::limiter::backoff::BackoffTable;
use origin_limit::limiter::bans::{Ban, BanPolicy, BanTables, Override, WriteContext};
use origin_limit::limiter::{DAY, HOUR, KeyName, Millis, Rule, Window};
use origin_limit::store::{Shared, ZoneMemory};
use testbed::redis::Redis;

use super::simulator::{Node, RequestInfo, Simulator};

const AUTOMATIC_BAN_TTL: Millis = 20 * DAY;
/// The number of empty memories that a test may give to replaced or resized nodes.
const SPARE_MEMORY_COUNT: usize = 12;

struct NodeMemory {
    zone: ZoneMemory,
    backoffs: Shared<BackoffTable>,
}

/// Simulated nodes with two workers each, whose tables persist as with `state=`.
struct PolicyFleet<'m> {
    simulator: Simulator<'m>,
    nodes: &'m [Node],
    memories: Vec<&'m NodeMemory>,
    spare_memories: std::slice::Iter<'m, NodeMemory>,
    /// Unix time when the simulator's `now` is 0.
    wall_epoch: Millis,
    manual_retention_ms: Millis,
}

fn with_policy_fleet(redis: &Redis, node_count: usize, scenario: impl FnOnce(&mut PolicyFleet)) {
    let rule = Rule::Window(Window::new(1, HOUR));
    let nodes = Vec::from_iter((0..node_count).map(|_| Node::new(rule, 32 << 10, 2, None)));
    let memories = Vec::from_iter((0..node_count + SPARE_MEMORY_COUNT).map(|_| NodeMemory {
        zone: ZoneMemory::new(rule.kind(), 256 << 10).unwrap(),
        backoffs: Shared::new().unwrap(),
    }));
    let simulator = Simulator::new(redis, &nodes, 0);
    let mut fleet = PolicyFleet {
        wall_epoch: simulator.redis_epoch,
        manual_retention_ms: 0,
        simulator,
        nodes: &nodes,
        memories: memories[..node_count].iter().collect(),
        spare_memories: memories[node_count..].iter(),
    };
    fleet.simulator.one_way_latency = 1;
    (0..node_count).for_each(|node| fleet.attach_tables(node));
    fleet.simulator.run_until_joined();
    scenario(&mut fleet);
}

fn create_name(key: u64) -> KeyName {
    let digest = fastrand::Rng::with_seed(key).u128(1 << 64..);
    KeyName::new(digest, format!("label {key}").as_bytes())
}

fn create_policy_key(topic: Topic, key: u64) -> PolicyKey {
    let (zone, digest) = (0, create_name(key).id);
    PolicyKey {
        topic,
        zone,
        digest,
    }
}

impl<'m> PolicyFleet<'m> {
    fn run_for(&mut self, duration: Millis) {
        self.simulator.run_for(duration);
    }

    fn get_tables(&self, node: usize) -> &'m BanTables<'m> {
        self.memories[node].zone.bans()
    }

    fn attach_tables(&mut self, node: usize) {
        let zone = PolicyZone {
            tables: self.get_tables(node),
            backoffs: Some(&self.memories[node].backoffs),
            clock_offset: 0,
        };
        for index in self.simulator.worker_indices(node) {
            (self.simulator).with_worker(index, |worker, _| worker.member.start_policy(vec![zone]));
        }
    }

    fn start_node(&mut self, node: usize) {
        self.simulator.restart_node(node);
        self.attach_tables(node);
    }

    /// Restarts the node with empty tables.
    fn replace_node(&mut self, node: usize) {
        self.memories[node] = self.spare_memories.next().unwrap();
        self.start_node(node);
    }

    /// With `is_resized`, the new workers get a copy of the tables.
    fn reload_node(&mut self, node: usize, is_resized: bool) {
        if is_resized {
            let (old_tables, now) = (self.get_tables(node), self.get_node_time(node));
            self.memories[node] = self.spare_memories.next().unwrap();
            assert_eq!(self.get_tables(node).copy_from(old_tables, now), 0);
        }
        self.simulator.reload_node(node, 300);
        self.attach_tables(node);
    }

    fn get_node_time(&mut self, node: usize) -> Millis {
        self.simulator.with_member(node, |_, now| now)
    }

    /// Runs `write` on the tables of `node`, and has one of its workers publish the entry.
    fn write_entry<R>(
        &mut self,
        node: usize,
        policy_key: PolicyKey,
        write: impl FnOnce(&NodeMemory, WriteContext) -> R,
    ) -> R {
        let (memory, skew) = (self.memories[node], self.nodes[node].clock_skew.get());
        let wall_time = (self.wall_epoch + self.simulator.now).wrapping_add_signed(skew);
        let manual_retention_ms = self.manual_retention_ms;
        let worker = self.simulator.worker_indices(node).start + self.simulator.now as usize % 2;
        self.simulator.with_worker(worker, |worker, now| {
            worker.member.publish(policy_key);
            let context = WriteContext {
                now,
                timestamp: worker.member.get_policy_time(now).unwrap_or(wall_time),
                is_replicated: true,
                manual_retention_ms,
            };
            write(memory, context)
        })
    }

    /// A `ttl_ms` of 0 lifts the ban.
    fn set_ban(&mut self, node: usize, key: u64, ttl_ms: Millis) {
        let name = create_name(key);
        let result = self.write_entry(
            node,
            create_policy_key(Topic::Ban, key),
            |memory, context| {
                (memory.zone.bans()).set_ban(name.to_fingerprint(), ttl_ms, &name, context)
            },
        );
        result.unwrap();
    }

    fn set_override(&mut self, node: usize, key: u64, limit_override: Override) {
        let (name, policy_key) = (create_name(key), create_policy_key(Topic::Override, key));
        let result = self.write_entry(node, policy_key, |memory, context| {
            (memory.zone.bans()).set_override(name.to_fingerprint(), limit_override, &name, context)
        });
        result.unwrap();
    }

    /// Returns false if the key is banned already on `node`.
    fn ban_automatically(&mut self, node: usize, key: u64) -> bool {
        let (name, policy_key) = (create_name(key), create_policy_key(Topic::Ban, key));
        let policy = BanPolicy {
            initial_duration: AUTOMATIC_BAN_TTL,
            max_duration: AUTOMATIC_BAN_TTL,
        };
        let ban = self.write_entry(node, policy_key, |memory, context| {
            (memory.zone.bans()).ban_after_refusal(name.to_fingerprint(), policy, 0, &name, context)
        });
        ban.is_some()
    }

    /// Waits as the API does after a change of the ban of `key`.
    fn wait_for_confirmation(&mut self, node: usize, key: u64) -> Source {
        let (cost, at) = (0, self.simulator.now);
        let (policy_key, ticket) = (
            create_policy_key(Topic::Ban, key),
            RequestInfo {
                node,
                digest: 0,
                cost,
                at,
            },
        );
        let submission = (self.simulator).with_member(node, |member, now| {
            member.publish_and_wait(policy_key, ticket, now)
        });
        self.simulator.finish_requests();
        match submission {
            Submission::Ready(result) => result.source,
            Submission::Pending => self.simulator.completed.pop().unwrap().result.source,
        }
    }

    fn get_ban(&mut self, node: usize, key: u64) -> Option<Ban> {
        let now = self.get_node_time(node);
        (self.get_tables(node)).get_ban(create_name(key).to_fingerprint(), now)
    }

    fn get_override(&mut self, node: usize, key: u64) -> Option<Override> {
        let now = self.get_node_time(node);
        (self.get_tables(node)).get_override(create_name(key).to_fingerprint(), now)
    }

    fn has_pending_change(&mut self, node: usize, key: u64) -> bool {
        let now = self.get_node_time(node);
        (self.get_tables(node)).has_pending_change(create_name(key).to_fingerprint(), now)
    }
}
