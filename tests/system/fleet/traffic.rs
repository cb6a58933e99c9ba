//! Steady traffic and floods on fleets of up to 300 nodes, in virtual time.

use origin_limit::fleet::{Notice, Source};
use origin_limit::limiter::{Bucket, MINUTE, Millis, Rule, SECOND, Window};
use testbed::count_max_in_window;
use testbed::redis::Redis;

use super::simulator::{Network, Simulator, create_nodes, create_nodes_with_zone_size};

const LIMIT: usize = 1000;
const ONE_WAY_LATENCY: Millis = 2;
/// The default `slack=` of an edge zone, in basis points.
const EDGE_SLACK: u32 = 300;

fn quota() -> Rule {
    Rule::Window(Window::new(LIMIT as u32, SECOND))
}

struct TrafficGenerator<'m> {
    simulator: Simulator<'m>,
    rule: Rule,
    node_count: usize,
    /// Requests go to this many nodes. The subset changes every `rotation_interval`.
    active_node_count: usize,
    rotation_interval: Millis,
    random: fastrand::Rng,
}

impl TrafficGenerator<'_> {
    fn simulate(
        node_count: usize,
        rule: Rule,
        slack: u32,
        scenario: impl FnOnce(&mut TrafficGenerator),
    ) {
        let (redis, nodes) = (Redis::start(), create_nodes(node_count, rule));
        let mut simulator = Simulator::new(&redis, &nodes, slack);
        simulator.one_way_latency = ONE_WAY_LATENCY;
        simulator.run_until_joined();
        scenario(&mut TrafficGenerator {
            simulator,
            rule,
            node_count,
            active_node_count: node_count,
            rotation_interval: Millis::MAX,
            random: fastrand::Rng::with_seed(node_count as u64),
        });
    }

    /// Sends `per_second` requests a second to random nodes for `time`. Returns the rejected
    /// fraction.
    fn offer_load(&mut self, per_second: u64, time: Millis) -> f64 {
        let (start, first) = (self.simulator.now, self.simulator.completed.len());
        let count = per_second * time / SECOND;
        for index in 0..count {
            self.simulator
                .run_until(start + index * SECOND / per_second);
            let first =
                (self.simulator.now / self.rotation_interval) as usize * self.active_node_count;
            self.simulator.send_request(
                (first + self.random.usize(..self.active_node_count)) % self.node_count,
                &self.rule,
                1,
            );
        }
        self.simulator.run_until(start + time);
        let completed = &self.simulator.completed[first..];
        completed
            .iter()
            .filter(|item| !item.result.decision.allowed)
            .count() as f64
            / count as f64
    }

    fn run_for(&mut self, time: Millis) {
        self.simulator.run_for(time);
    }

    fn disconnect_redis(&mut self) {
        self.simulator.network = Network::Down;
        self.simulator.disconnect();
    }

    /// Returns the maximum number of admissions in any second, divided by `LIMIT`.
    fn peak_ratio(&self) -> f64 {
        count_max_in_window(&self.simulator.admission_times(), SECOND) as f64 / LIMIT as f64
    }
}

#[test]
fn enforces_quota_on_300_nodes() {
    TrafficGenerator::simulate(300, quota(), 0, |fleet| {
        fleet.offer_load(100_000, 30);
        fleet.run_for(2 * SECOND);
        assert_eq!(fleet.simulator.admission_times().len(), LIMIT);
        assert_eq!(fleet.offer_load(1000, 2 * SECOND), 0.0);
        fleet.offer_load(3000, 2 * SECOND);
        println!("300 nodes: worst {}", fleet.peak_ratio());
        assert!(fleet.peak_ratio() <= 1.05);
    });
}

#[test]
fn admits_500_of_800_requests_per_second_on_two_nodes() {
    TrafficGenerator::simulate(2, Rule::Window(Window::new(500, SECOND)), 0, |fleet| {
        fleet.offer_load(800, 30 * SECOND);
        let admissions = fleet.simulator.admission_times();
        assert!(
            (30 * 500..=30 * 525).contains(&admissions.len()),
            "{}",
            admissions.len()
        );
        assert!(count_max_in_window(&admissions, SECOND) <= 525);
    });
}

#[test]
fn slack_admits_compliant_traffic_and_bounds_flood() {
    for (node_count, active_node_count, slack, bound) in [
        (3, 3, EDGE_SLACK, 1.05),
        (10, 10, EDGE_SLACK, 1.05),
        (3, 3, 1000, 1.12),
        (30, 5, 1000, 1.12),
        (100, 100, 5000, 1.52),
    ] {
        TrafficGenerator::simulate(node_count, quota(), slack, |fleet| {
            (fleet.active_node_count, fleet.rotation_interval) = (active_node_count, 250);
            let refused = fleet.offer_load(950, 2 * SECOND);
            let completed = &fleet.simulator.completed;
            let waited = completed
                .iter()
                .filter(|item| item.at > item.request.at)
                .count();
            let (requests, ops) = (completed.len(), fleet.simulator.op_count);
            for (per_second, time) in [(3000, 1300), (200, 900), (20_000, 100), (2000, SECOND)] {
                fleet.offer_load(per_second, time);
            }
            let peak_ratio = fleet.peak_ratio();
            println!(
                "slack {slack}, {active_node_count} of {node_count} nodes: {waited} of {requests} waited, {ops} operations, worst {peak_ratio}"
            );
            assert!(refused == 0.0 && (1.0..=bound).contains(&peak_ratio));
            assert!(node_count > 3 || waited < requests / 20);
        });
    }
}

/// Sends one request per node, and a flood just before those requests expire.
#[test]
fn bounds_flood_timed_to_batch_expiry() {
    let rule = Rule::Window(Window::new(4000, MINUTE));
    for node_count in [1, 3, 10, 40] {
        TrafficGenerator::simulate(node_count, rule, EDGE_SLACK, |fleet| {
            let simulator = &mut fleet.simulator;
            for node in 0..node_count {
                simulator.send_request(node, &rule, 1);
                simulator.run_for(10);
            }
            for interval in [MINUTE - 1000, 1000] {
                simulator.jump_clock(interval);
                for index in 0..4400 {
                    simulator.send_request(index / 100 % node_count, &rule, 1);
                    simulator.run_for(u64::from(index % 10 == 0));
                }
            }
            let peak_ratio = count_max_in_window(&simulator.admission_times(), MINUTE);
            assert!(
                (4000..=4200).contains(&peak_ratio),
                "{peak_ratio} on {node_count}"
            );
        });
    }
}

#[test]
fn edge_zone_sends_few_operations_for_zipf_keys_and_none_for_unique_keys() {
    const REQUESTS: usize = 60_000;
    let (redis, rule) = (Redis::start(), Rule::Window(Window::new(4000, MINUTE)));
    let nodes = create_nodes_with_zone_size(3, rule, 2 << 20);
    let (mut simulator, mut random) = (
        Simulator::new(&redis, &nodes, EDGE_SLACK),
        fastrand::Rng::with_seed(1),
    );
    simulator.run_until_joined();
    for index in 0..REQUESTS {
        // Zipf's law over 100,000 addresses.
        simulator.key = (100_000_f64.powf(random.f64()) as u32).to_string();
        simulator.send_request(random.usize(..3), &rule, 1);
        simulator.run_for(index as u64 % 2);
    }
    let ops = simulator.op_count;
    println!("Zipf addresses: {ops} operations for {REQUESTS} requests");
    assert!((1..=REQUESTS / 20).contains(&ops));

    for index in 0..REQUESTS {
        simulator.key = format!("fresh {index}");
        simulator.send_request(index % 3, &rule, 1);
    }
    simulator.run_for(2 * SECOND);
    assert_eq!(simulator.op_count, ops);
}

#[test]
fn fallback_admits_compliant_client_and_bounds_flood() {
    for (node_count, active_node_count) in [(3, 3), (40, 40), (300, 300), (300, 1)] {
        TrafficGenerator::simulate(node_count, quota(), 0, |fleet| {
            fleet.active_node_count = active_node_count;
            fleet.offer_load(950, 1500);
            fleet.disconnect_redis();
            let refused = fleet.offer_load(950, 2 * SECOND);
            fleet.active_node_count = node_count;
            fleet.offer_load(10_000, 2 * SECOND);
            let peak_ratio = fleet.peak_ratio();
            println!(
                "no Redis, {active_node_count} of {node_count} nodes: {refused} refused, worst {peak_ratio}"
            );
            assert!(refused < 0.1 && peak_ratio <= 2.5);
            let began = |notice: &&Notice| matches!(notice, Notice::OutageBegan { .. });
            assert_eq!(
                fleet.simulator.notices.iter().filter(began).count(),
                node_count
            );
        });
    }
}

#[test]
fn bounds_flood_across_outage_start() {
    TrafficGenerator::simulate(300, quota(), 0, |fleet| {
        fleet.offer_load(3000, 1700);
        fleet.disconnect_redis();
        fleet.offer_load(20_000, 2 * SECOND);
        println!(
            "a flood before and after Redis goes, 300 nodes: worst {}",
            fleet.peak_ratio()
        );
        assert!((1.0..=2.5).contains(&fleet.peak_ratio()));
    });
}

#[test]
fn bounds_rate_with_slack_and_during_outage() {
    let rate = Rule::Bucket(Bucket::new(LIMIT as u64, SECOND).with_burst(100, None));
    for node_count in [3, 40] {
        TrafficGenerator::simulate(node_count, rate, 5000, |fleet| {
            assert!(fleet.offer_load(950, 3 * SECOND) < 0.001);
            fleet.offer_load(2000, 2 * SECOND);
            // The bound is the sum of the rate, the burst and the slack.
            assert!(
                (1.0..=1.2).contains(&fleet.peak_ratio()),
                "{}",
                fleet.peak_ratio()
            );
            fleet.disconnect_redis();
            fleet.offer_load(10_000, 2 * SECOND);
            assert!(
                (1.0..=2.5).contains(&fleet.peak_ratio()),
                "{}",
                fleet.peak_ratio()
            );
        });
    }
}

#[test]
fn restores_usage_once_across_repeated_disconnects() {
    let rule = Rule::Window(Window::new(LIMIT as u32, 60 * SECOND));
    TrafficGenerator::simulate(300, rule, 0, |fleet| {
        fleet.offer_load(300, SECOND);
        for loses_data in [false, true, false] {
            fleet.disconnect_redis();
            fleet.offer_load(100, SECOND);
            if loses_data {
                fleet.simulator.redis.flush_all();
            }
            fleet.simulator.network = Network::Up;
            fleet.run_for(300);
            fleet.simulator.disconnect();
            fleet.run_for(700);
        }
        let recovered = fleet.simulator.completed.len();
        fleet.offer_load(1000, SECOND);
        assert!(
            fleet.simulator.completed[recovered..]
                .iter()
                .all(|item| item.result.source == Source::Redis)
        );
        assert_eq!(fleet.simulator.admission_times().len(), LIMIT);
        assert_eq!(
            fleet
                .simulator
                .notices
                .iter()
                .filter(|&notice| *notice == Notice::OutageEnded)
                .count(),
            900
        );
    });
}

#[test]
fn bounds_wait_by_timeout_and_settles_late_replies() {
    let rule = Rule::Window(Window::new(LIMIT as u32, 60 * SECOND));
    TrafficGenerator::simulate(3, rule, 0, |fleet| {
        fleet.offer_load(200, SECOND);
        fleet.simulator.one_way_latency = 200;
        fleet.offer_load(300, 200);
        let breaker_open_at = fleet.simulator.now;
        fleet.offer_load(300, SECOND);
        for item in &fleet.simulator.completed {
            assert!(
                item.at - item.request.at
                    <= if item.request.at < breaker_open_at {
                        45
                    } else {
                        0
                    }
            );
        }
        fleet.simulator.one_way_latency = ONE_WAY_LATENCY;
        fleet.run_for(2 * SECOND);
        fleet.offer_load(1000, SECOND);
        assert_eq!(fleet.simulator.admission_times().len(), LIMIT);
    });
}

#[test]
fn counts_fallback_decisions_above_waiter_limit() {
    let rule = Rule::Window(Window::new(10_000, 60 * SECOND));
    TrafficGenerator::simulate(1, rule, 0, |fleet| {
        (0..5000).for_each(|_| fleet.simulator.send_request(0, &rule, 1));
        assert_eq!(fleet.simulator.completed.len(), 5000 - 4096);
        assert!(
            fleet
                .simulator
                .completed
                .iter()
                .all(|item| item.result.source == Source::Fallback)
        );
        fleet.run_for(10);
        fleet.offer_load(100_000, 100);
        assert_eq!(fleet.simulator.admission_times().len(), 10_000);
    });
}
