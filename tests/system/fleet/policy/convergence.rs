//! Random changes and faults. After each recovery, every node must agree with a log of the changes.

use std::collections::BTreeMap;

use fastrand::Rng;
use origin_limit::limiter::bans::{BanCause, Override};
use origin_limit::limiter::{DAY, HOUR, MINUTE, Millis, SECOND};
use testbed::redis::Redis;

use super::{PolicyFleet, with_policy_fleet};
use crate::fleet::simulator::{Fault, Network};

const KEY_COUNT: u64 = 6;
const RECOVERY_TIME: Millis = 5 * SECOND;
/// Unconfirmed changes are ordered to within `timeout=`, or the skew of a node without a reply.
const MIN_CHANGE_INTERVAL: Millis = 100;
/// An entry carries its remaining time, so each delayed message extends it.
const MAX_EXTENSION: Millis = 15 * SECOND;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum AutomaticBan {
    #[default]
    Forbidden,
    /// It is concurrent with the latest manual change.
    Allowed,
    Required,
}

/// The latest changes of one key. It knows nothing of versions, tables or Redis.
#[derive(Clone, Copy, Debug, Default)]
struct KeyModel {
    ban_end: Millis,
    /// Until the next recovery, the only node that is sure to know the latest manual ban or lift.
    ban_author: Option<usize>,
    automatic_ban: AutomaticBan,
    has_new_automatic_ban: bool,
    override_end: Millis,
    override_limit: u64,
}

#[derive(Default)]
struct Model(BTreeMap<u64, KeyModel>);

fn make_random_change(fleet: &mut PolicyFleet, model: &mut Model, rng: &mut Rng) {
    let Some(node) = rng.choice(fleet.simulator.running_nodes()) else {
        return;
    };
    let (key, now) = (rng.u64(..KEY_COUNT), fleet.simulator.now);
    let ttl_ms = [0, 0, 20 * SECOND, HOUR + rng.u64(..DAY), 30 * DAY][rng.usize(..5)];
    let state = model.0.entry(key).or_default();
    match rng.u8(..5) {
        0 | 1 => {
            fleet.set_ban(node, key, ttl_ms);
            (state.ban_end, state.ban_author) = (now + ttl_ms, Some(node));
            state.automatic_ban = match state.has_new_automatic_ban {
                true => AutomaticBan::Allowed,
                false => AutomaticBan::Forbidden,
            };
        }
        2 if fleet.ban_automatically(node, key) => {
            let is_successor = state.ban_author.is_none_or(|author| author == node);
            state.has_new_automatic_ban = true;
            state.automatic_ban = state.automatic_ban.max(match is_successor {
                true => AutomaticBan::Required,
                false => AutomaticBan::Allowed,
            });
        }
        _ => {
            let limit = rng.u64(..1 << 40);
            fleet.set_override(node, key, Override { ttl_ms, limit });
            (state.override_end, state.override_limit) = (now + ttl_ms, limit);
        }
    }
    fleet.run_for(MIN_CHANGE_INTERVAL);
}

fn inject_message_faults(fleet: &mut PolicyFleet, mut rng: Rng) {
    let fault_percentage = [0, 10, 40][rng.usize(..3)];
    fleet.simulator.fault_injector = Box::new(move |_, _| {
        let delay = [3, 40, 900, 3000][rng.usize(..4)];
        let faults = [
            Fault::DropCommand,
            Fault::DelayCommand(delay),
            Fault::RepeatCommand(delay),
            Fault::DropReply,
            Fault::DelayReply(delay),
            Fault::RepeatReply(delay),
        ];
        rng.choice(faults)
            .filter(|_| rng.u8(..100) < fault_percentage)
    });
}

fn recover(fleet: &mut PolicyFleet) {
    let simulator = &mut fleet.simulator;
    simulator.network = Network::Up;
    simulator.fault_injector = Box::new(|_, _| None);
    simulator.partitioned_nodes.clear();
    simulator.failed_shards.clear();
    let running_nodes = simulator.running_nodes();
    for node in (0..fleet.nodes.len()).filter(|node| !running_nodes.contains(node)) {
        fleet.start_node(node);
    }
    fleet.run_for(RECOVERY_TIME);
}

#[track_caller]
fn assert_nodes_match_model(fleet: &mut PolicyFleet, model: &mut Model, seed: u64) {
    let now = fleet.simulator.now;
    let has_end = |ttl_ms: Option<Millis>, end: Millis| {
        (ttl_ms.unwrap_or(0)).abs_diff(end.saturating_sub(now)) <= MAX_EXTENSION
    };
    for (&key, state) in &mut model.0 {
        for node in 0..fleet.nodes.len() {
            let (ban, limit_override) = (fleet.get_ban(node, key), fleet.get_override(node, key));
            let context = format!(
                "seed {seed}, node {node}, key {key} at {now}: {ban:?}, {limit_override:?}, {state:?}"
            );
            let is_automatic = ban.is_some_and(|ban| ban.cause != BanCause::Manual);
            assert!(
                has_end(
                    ban.filter(|_| !is_automatic).map(|ban| ban.ttl_ms),
                    state.ban_end
                ),
                "{context}"
            );
            // The other nodes must agree with the first.
            if state.automatic_ban == AutomaticBan::Allowed {
                state.automatic_ban = match is_automatic {
                    true => AutomaticBan::Required,
                    false => AutomaticBan::Forbidden,
                };
            }
            assert_eq!(
                is_automatic,
                state.automatic_ban == AutomaticBan::Required,
                "{context}"
            );
            assert!(
                has_end(limit_override.map(|entry| entry.ttl_ms), state.override_end),
                "{context}"
            );
            assert!(
                limit_override.is_none_or(|entry| entry.limit == state.override_limit),
                "{context}"
            );
            assert!(!fleet.has_pending_change(node, key), "{context}");
        }
        (state.ban_author, state.has_new_automatic_ban) = (None, false);
    }
}

fn run_seed(fleet: &mut PolicyFleet, seed: u64) {
    let (mut rng, mut model) = (Rng::with_seed(seed), Model::default());
    let (node_count, mut resize_count) = (fleet.nodes.len(), 0);
    fleet.simulator.one_way_latency = [0, 1, 10][rng.usize(..3)];
    fleet.simulator.shard_count = [1, 3][rng.usize(..2)];
    fleet.simulator.redis.is_time_denied = rng.u8(..4) == 0;
    fleet
        .nodes
        .iter()
        .for_each(|node| node.clock_skew.set(rng.i64(-4..=4)));
    let mut snapshots = vec![fleet.simulator.redis.take_snapshot()];
    for _ in 0..3 {
        inject_message_faults(fleet, rng.fork());
        for _ in 0..40 {
            let (node, simulator) = (rng.usize(..node_count), &mut fleet.simulator);
            let is_running = simulator.running_nodes().contains(&node);
            match rng.u8(..30) {
                0 => simulator.redis.flush_all(),
                1 | 2 => snapshots.push(simulator.redis.take_snapshot()),
                3 | 4 => {
                    // A failover takes longer than one checkpoint period.
                    let network = std::mem::replace(&mut simulator.network, Network::Down);
                    simulator.run_for(20);
                    (simulator.redis).roll_back(&snapshots[rng.usize(..snapshots.len())]);
                    simulator.network = network;
                }
                5 => {
                    let networks = [Network::Down, Network::Frozen, Network::LosesReplies];
                    simulator.network = networks[rng.usize(..3)];
                }
                6 | 7 => simulator.network = Network::Up,
                8 => simulator.partitioned_nodes = vec![node],
                9 if simulator.shard_count > 1 => simulator.failed_shards = vec![rng.u64(..4)],
                10 => simulator.stop_node(node),
                11 => simulator.kill_node(node),
                12 => fleet.start_node(node),
                13 if is_running => {
                    let is_resized = resize_count < 6 && rng.bool();
                    resize_count += usize::from(is_resized);
                    fleet.reload_node(node, is_resized);
                }
                14 if simulator.network == Network::Up => {
                    // The clock jumps only once no message is in transit.
                    simulator.fault_injector = Box::new(|_, _| None);
                    simulator.disconnect();
                    simulator.jump_clock([2 * MINUTE, 3 * HOUR][rng.usize(..2)]);
                    inject_message_faults(fleet, rng.fork());
                }
                15..20 => simulator.run_for(rng.u64(..1500)),
                _ => make_random_change(fleet, &mut model, &mut rng),
            }
        }
        recover(fleet);
        assert_nodes_match_model(fleet, &mut model, seed);
        // Redis must have the same state, since a node with empty tables reads it from there.
        fleet.replace_node(rng.usize(..node_count));
        fleet.run_for(200);
        assert_nodes_match_model(fleet, &mut model, seed);
    }
}

/// `ORIGIN_LIMIT_TEST_SEEDS=FROM..TO` selects other seeds.
#[test]
fn converges_to_latest_change_under_random_faults() {
    let text = std::env::var("ORIGIN_LIMIT_TEST_SEEDS").unwrap_or("0..12".into());
    let (from, to) = text.split_once("..").unwrap();
    let redis = Redis::start();
    for seed in from.parse::<u64>().unwrap()..to.parse().unwrap() {
        with_policy_fleet(&redis, 2 + seed as usize % 3, |fleet| run_seed(fleet, seed));
    }
}
