//! Usage stays correct through outages and data loss, in virtual time.

use origin_limit::fleet::Source;
use origin_limit::limiter::{Bucket, DAY, HOUR, Millis, Permits, Rule, SECOND, Window};
use testbed::redis::Redis;

use super::simulator::{Network, Node, Simulator, create_nodes};

fn quota(limit: u32, window: Millis) -> Rule {
    Rule::Window(Window::new(limit, window))
}

fn create_daily_rate(capacity: u32) -> Rule {
    Rule::Bucket(Bucket::new(1, DAY).with_burst(capacity - 1, None))
}

pub fn with_fleet(node_count: usize, rule: Rule, scenario: impl FnOnce(&mut Simulator, &[Node])) {
    let (redis, nodes) = (Redis::start(), create_nodes(node_count, rule));
    let mut simulator = Simulator::new(&redis, &nodes, 0);
    simulator.one_way_latency = 1;
    simulator.run_until_joined();
    scenario(&mut simulator, &nodes);
}

/// Sends `count` requests to `nodes` round-robin, and returns the number admitted.
pub fn count_admitted(
    simulator: &mut Simulator,
    nodes: std::ops::Range<usize>,
    rule: &Rule,
    count: usize,
) -> usize {
    let requests = nodes.cycle().take(count);
    requests
        .filter(|&node| simulator.decide(node, rule, 1).decision.allowed)
        .count()
}

pub fn restart_redis_empty(simulator: &mut Simulator) {
    simulator.redis.flush_all();
    simulator.disconnect();
    simulator.run_for(2 * SECOND);
}

#[test]
fn restores_lost_key_within_two_seconds_of_next_request() {
    for rule in [quota(1000, DAY), create_daily_rate(1000)] {
        // Node 4 has no ledger entry for the key.
        for requesting_node in [0, 4] {
            with_fleet(5, rule, |simulator, nodes| {
                assert_eq!(count_admitted(simulator, 0..4, &rule, 900), 900);
                simulator.run_for(5 * SECOND);
                simulator.evict_key();
                assert_eq!(
                    count_admitted(simulator, requesting_node..requesting_node + 1, &rule, 1),
                    1
                );
                simulator.run_for(2 * SECOND);
                assert_eq!(
                    count_admitted(simulator, requesting_node..requesting_node + 1, &rule, 200),
                    99
                );
                let lost = nodes.iter().map(|node| node.membership().lost_key_count());
                assert_eq!(Vec::from_iter(lost), [1, 1, 1, 1, 0]);
            });
        }
    }
}

#[test]
fn avoids_double_count_when_failover_restores_lost_key() {
    let rule = quota(1000, DAY);
    with_fleet(2, rule, |simulator, _| {
        assert_eq!(count_admitted(simulator, 0..2, &rule, 100), 100);
        let name = simulator
            .redis
            .query::<Vec<String>>("KEYS test:v1:zone:*")
            .remove(0);
        simulator
            .redis
            .query::<()>(&format!("RENAME {name} replica"));
        simulator.disconnect();
        simulator.run_for(SECOND);
        assert_eq!(simulator.get_usage(0, &rule), 100);
        simulator
            .redis
            .query::<()>(&format!("RENAME replica {name}"));
        simulator.disconnect();
        simulator.run_for(SECOND);
        assert_eq!(simulator.get_usage(0, &rule), 100);
    });
}

#[test]
fn does_not_count_expired_key_as_lost() {
    let rate = Rule::Bucket(Bucket::new(10, SECOND).with_burst(9, None));
    for rule in [quota(10, 3 * SECOND), rate] {
        with_fleet(2, rule, |simulator, nodes| {
            for interval in (2900..3100).step_by(7) {
                assert!(count_admitted(simulator, 0..2, &rule, 4) == 4);
                simulator.run_for(interval);
            }
            assert!(
                nodes
                    .iter()
                    .all(|node| node.membership().lost_key_count() == 0)
            );
        });
    }
}

#[test]
fn preserves_reset_across_redis_restart() {
    for rule in [quota(90, DAY), create_daily_rate(90)] {
        with_fleet(3, rule, |simulator, _| {
            assert_eq!(count_admitted(simulator, 0..3, &rule, 91), 90);
            simulator.reset(0, &rule);
            assert_eq!(count_admitted(simulator, 0..3, &rule, 30), 30);
            restart_redis_empty(simulator);
            assert_eq!(simulator.get_usage(1, &rule), 30);
        });
    }
}

#[test]
fn preserves_reset_when_stale_node_rejoins() {
    for rule in [quota(90, DAY), create_daily_rate(90)] {
        with_fleet(3, rule, |simulator, _| {
            assert_eq!(count_admitted(simulator, 0..3, &rule, 90), 90);
            simulator.stop_node(2);
            simulator.reset(0, &rule);
            assert_eq!(count_admitted(simulator, 0..2, &rule, 10), 10);

            // Node 2 reaches the empty Redis first, and restores its usage from before the reset.
            [0, 1]
                .into_iter()
                .for_each(|node| simulator.stop_node(node));
            simulator.start_node(2);
            restart_redis_empty(simulator);
            [0, 1]
                .into_iter()
                .for_each(|node| simulator.start_node(node));
            simulator.disconnect();
            simulator.run_for(2 * SECOND);
            assert_eq!(simulator.get_usage(2, &rule), 10);
        });
    }
}

#[test]
fn fallback_admits_new_keys_when_nodes_exceed_quota() {
    let rule = quota(10, DAY);
    with_fleet(20, rule, |simulator, _| {
        simulator.network = Network::Frozen;
        for key in 0..200 {
            simulator.key = key.to_string();
            simulator.send_request(key % 20, &rule, 1);
            simulator.run_for(1);
        }
        simulator.finish_requests();
        assert_eq!(simulator.admission_times().len(), 200);

        assert!(simulator.decide(0, &rule, 1).decision.allowed);
        let refusal = simulator.decide(0, &rule, 1);
        assert_eq!(
            (refusal.is_share_exhausted, refusal.decision.wait_ms),
            (true, 5 * SECOND)
        );
    });
}

#[test]
fn rejects_exhausted_key_and_counts_admissions_during_outage() {
    let rule = quota(30, 30 * DAY);
    with_fleet(3, rule, |simulator, _| {
        assert_eq!(count_admitted(simulator, 0..2, &rule, 32), 30);
        simulator.jump_clock(DAY);
        simulator.network = Network::Frozen;
        assert_eq!(count_admitted(simulator, 0..2, &rule, 20), 0);
        assert!(simulator.decide(0, &rule, 1).decision.wait_ms > 28 * DAY);
        // Node 2 has no ledger entry for the key.
        assert_eq!(count_admitted(simulator, 2..3, &rule, 20), 10);
        simulator.network = Network::Up;
        simulator.run_for(2 * SECOND);
        assert_eq!(simulator.get_usage(0, &rule), 40);
        simulator.jump_clock(29 * DAY + HOUR);
        assert_eq!(simulator.get_usage(0, &rule), 10);
    });
}

#[test]
fn reports_actual_usage_during_outage() {
    for rule in [quota(30, DAY), create_daily_rate(30)] {
        with_fleet(3, rule, |simulator, _| {
            simulator.network = Network::Frozen;
            assert_eq!(simulator.peek(0, &rule).source, Source::Fallback);
            assert_eq!(simulator.get_usage(0, &rule), 0);
            assert_eq!(count_admitted(simulator, 0..1, &rule, 4), 4);
            assert_eq!(simulator.get_usage(0, &rule), 4);
        });
    }
}

#[test]
fn computes_exact_wait_and_remaining_for_mixed_costs() {
    let rule = quota(10, 6 * SECOND);
    for other in [0, 1] {
        with_fleet(2, rule, |simulator, _| {
            let results = [4, 8, 8].map(|cost| simulator.decide(0, &rule, cost).decision.allowed);
            assert_eq!(results, [true, false, false]);
            simulator.run_for(3 * SECOND);
            assert_eq!(count_admitted(simulator, other..other + 1, &rule, 6), 6);
            let refusal = simulator.decide(0, &rule, 8).decision;
            assert_eq!(
                (refusal.wait_ms.div_ceil(SECOND), refusal.remaining),
                (6, 0)
            );
            simulator.run_for(refusal.wait_ms);
            assert!(simulator.decide(0, &rule, 8).decision.allowed);
        });
    }
}

#[test]
fn clock_step_blocks_key_for_at_most_one_window() {
    let rate = Rule::Bucket(Bucket::new(10, SECOND).with_burst(9, None));
    for rule in [quota(10, SECOND), rate] {
        for step in [-(HOUR as i64), HOUR as i64] {
            with_fleet(2, rule, |simulator, _| {
                assert_eq!(count_admitted(simulator, 0..1, &rule, 10), 10);
                simulator.redis_epoch = simulator.redis_epoch.wrapping_add_signed(step);
                let refusal = simulator.decide(0, &rule, 10).decision;
                assert!(!refusal.allowed && refusal.wait_ms <= SECOND, "{refusal:?}");
                simulator.run_for(refusal.wait_ms);
                assert!(simulator.decide(1, &rule, 10).decision.allowed);
            });
        }
    }
}

#[test]
fn keeps_share_and_node_count_across_repeated_outages() {
    let rule = quota(120, HOUR);
    with_fleet(12, rule, |simulator, nodes| {
        let mut admitted_count = count_admitted(simulator, 0..1, &rule, 120);
        for flap in 0..12 {
            simulator.network = Network::Down;
            simulator.redis.flush_all();
            simulator.disconnect();
            admitted_count += count_admitted(simulator, 0..12, &rule, 240);
            simulator.run_for(SECOND + 330 * flap);
            simulator.network = Network::Up;
            for _ in 0..6 {
                admitted_count += count_admitted(simulator, 0..12, &rule, 12);
                simulator.run_for(100);
            }
            assert!(
                nodes
                    .iter()
                    .all(|node| node.membership().node_count() == 12)
            );
        }
        assert!((120..=300).contains(&admitted_count), "{admitted_count}");
    });
}

#[test]
fn updates_node_count_after_nodes_stop() {
    with_fleet(5, quota(1, HOUR), |simulator, nodes| {
        (2..5).for_each(|node| simulator.stop_node(node));
        simulator.run_for(20 * SECOND);
        assert_eq!(nodes[0].membership().node_count(), 2);
    });
}

#[test]
fn counts_permits_once_after_lost_reply() {
    let rule = quota(100, DAY);
    with_fleet(1, rule, |simulator, _| {
        let mut admitted_count = 0;
        for network in [Network::LosesReplies, Network::Down].repeat(3) {
            simulator.network = network;
            admitted_count += count_admitted(simulator, 0..1, &rule, 7) as Permits;
            simulator.run_for(SECOND);
        }
        simulator.network = Network::Up;
        simulator.run_for(2 * SECOND);
        assert_eq!((admitted_count, simulator.get_usage(0, &rule)), (42, 42));
    });
}
