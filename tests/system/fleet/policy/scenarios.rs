//! One fault per test, with exact expectations.

use origin_limit::fleet::{Source, Topic};
use origin_limit::limiter::bans::BanCause;
use origin_limit::limiter::{DAY, HOUR, MINUTE, Millis, SECOND};
use testbed::redis::Redis;

use super::{AUTOMATIC_BAN_TTL, PolicyFleet, create_name, create_policy_key, with_policy_fleet};
use crate::fleet::simulator::Network;

fn with_nodes(node_count: usize, scenario: impl FnOnce(&mut PolicyFleet)) {
    with_policy_fleet(&Redis::start(), node_count, scenario);
}

/// Asserts that the ban of `key` has `expected_minutes` left on every running node.
#[track_caller]
fn assert_ban_minutes(fleet: &mut PolicyFleet, key: u64, expected_minutes: Millis) {
    for node in fleet.simulator.running_nodes() {
        let ttl_ms = fleet.get_ban(node, key).map_or(0, |ban| ban.ttl_ms);
        assert_eq!(
            ttl_ms.div_ceil(MINUTE),
            expected_minutes,
            "key {key} on node {node}"
        );
    }
}

#[test]
fn delivers_ban_and_its_removal_to_every_node_within_two_seconds() {
    with_nodes(3, |fleet| {
        for (node, minutes) in [(0, 60), (1, 0)] {
            fleet.set_ban(node, 1, minutes * MINUTE);
            fleet.run_for(2 * SECOND);
            assert_ban_minutes(fleet, 1, minutes);
        }
        let name = fleet
            .get_tables(2)
            .get_name(create_name(1).to_fingerprint());
        assert_eq!(name, Some(create_name(1)));
    });
}

#[test]
fn new_node_receives_latest_versions_and_redis_drops_expired_ones() {
    with_nodes(2, |fleet| {
        fleet.simulator.stop_node(1);
        (0..1000).for_each(|key| fleet.set_ban(0, key, HOUR));
        fleet.run_for(SECOND);
        for (key, ttl_ms) in [(0, 0), (1, 2 * HOUR), (5000, MINUTE)] {
            fleet.set_ban(0, key, ttl_ms);
        }
        fleet.run_for(SECOND);
        fleet.simulator.jump_clock(10 * MINUTE);
        fleet.start_node(1);
        fleet.run_for(SECOND);
        for (key, minutes) in (2..1000)
            .map(|key| (key, 50))
            .chain([(0, 0), (1, 110), (5000, 0)])
        {
            assert_ban_minutes(fleet, key, minutes);
        }

        fleet.simulator.jump_clock(2 * HOUR);
        fleet.run_for(5 * SECOND);
        let mut count_members = |range| {
            (fleet.simulator.redis)
                .query::<u64>(&format!("ZLEXCOUNT test:v1:announcements {range}"))
        };
        assert_eq!([count_members("- (K"), count_members("[L +")], [1, 0]);
    });
}

#[test]
fn reports_write_in_outage_as_pending_and_applies_it_later() {
    with_nodes(2, |fleet| {
        for (key, network, expected) in [
            (1, Network::Up, Source::Redis),
            (2, Network::Down, Source::Fallback),
        ] {
            fleet.simulator.network = network;
            fleet.set_ban(0, key, HOUR);
            assert_eq!(fleet.wait_for_confirmation(0, key), expected);
            assert_eq!(
                fleet.has_pending_change(0, key),
                expected == Source::Fallback
            );
        }
        fleet.simulator.jump_clock(30 * MINUTE);
        fleet.simulator.network = Network::Up;
        fleet.run_for(2 * SECOND);
        (1..=2).for_each(|key| assert_ban_minutes(fleet, key, 30));
        assert!(!fleet.has_pending_change(0, 2));
    });
}

#[test]
fn orders_confirmed_changes_exactly_despite_latency_and_clock_skew() {
    with_nodes(3, |fleet| {
        for (node, skew) in fleet.nodes.iter().zip([HOUR as i64, 0, -(HOUR as i64)]) {
            node.clock_skew.set(skew);
        }
        // Each node overestimates Redis's time by the latency of its last call.
        for key in 0..12 {
            fleet.simulator.one_way_latency = 20;
            fleet.run_for(2 * SECOND);
            fleet.simulator.one_way_latency = 0;
            let (first_node, second_node) = (key as usize % 3, (key as usize + 1) % 3);
            fleet.set_ban(second_node, 100, HOUR);
            assert_eq!(fleet.wait_for_confirmation(second_node, 100), Source::Redis);
            for (node, ttl_ms) in [(first_node, HOUR), (second_node, 0)] {
                fleet.set_ban(node, key, ttl_ms);
                assert_eq!(fleet.wait_for_confirmation(node, key), Source::Redis);
            }
            fleet.run_for(2 * SECOND);
            assert_ban_minutes(fleet, key, 0);
        }
    });
}

#[test]
fn detects_rollback_after_another_node_has_written() {
    with_nodes(3, |fleet| {
        fleet.set_ban(0, 1, HOUR);
        fleet.run_for(2 * SECOND);
        let snapshot = fleet.simulator.redis.take_snapshot();
        fleet.simulator.partitioned_nodes = vec![2];
        fleet.set_ban(0, 1, 0);
        fleet.set_ban(0, 2, HOUR);
        fleet.run_for(2 * SECOND);

        fleet.simulator.redis.roll_back(&snapshot);
        fleet.simulator.partitioned_nodes = vec![0, 1];
        fleet.set_ban(2, 3, HOUR);
        fleet.run_for(SECOND);
        fleet.simulator.partitioned_nodes.clear();
        fleet.run_for(3 * SECOND);
        for (key, minutes) in [(1, 0), (2, 60), (3, 60)] {
            assert_ban_minutes(fleet, key, minutes);
        }
    });
}

#[test]
fn detects_failover_to_a_server_whose_clock_repeats_the_lost_change() {
    for clock_lag in 2..12 {
        with_nodes(2, |fleet| {
            fleet.set_ban(0, 1, HOUR);
            fleet.run_for(2 * SECOND + 300);
            let snapshot = fleet.simulator.redis.take_snapshot();
            fleet.set_ban(0, 2, HOUR);
            assert_eq!(fleet.wait_for_confirmation(0, 2), Source::Redis);

            fleet.simulator.redis.roll_back(&snapshot);
            fleet.simulator.redis.server_id = 0x1234_5678;
            fleet.simulator.redis_epoch -= clock_lag;
            fleet.set_ban(1, 3, HOUR);
            fleet.run_for(4 * SECOND);
            (1..=3).for_each(|key| assert_ban_minutes(fleet, key, 60));
        });
    }
}

#[test]
fn unban_outlasts_automatic_ban_of_an_unreachable_node() {
    with_nodes(2, |fleet| {
        fleet.manual_retention_ms = AUTOMATIC_BAN_TTL;
        fleet.simulator.partitioned_nodes = vec![1];
        assert!(fleet.ban_automatically(1, 1));
        fleet.set_ban(0, 1, 0);
        fleet.run_for(2 * SECOND);
        fleet.simulator.jump_clock(10 * DAY);
        fleet.run_for(2 * SECOND);
        assert!(fleet.get_ban(1, 1).is_some());
        fleet.simulator.partitioned_nodes.clear();
        fleet.run_for(3 * SECOND);
        assert_ban_minutes(fleet, 1, 0);
    });
}

#[test]
fn keeps_tombstone_through_data_loss_and_replacement_of_all_other_nodes() {
    with_nodes(2, |fleet| {
        fleet.set_ban(0, 1, 30 * DAY);
        fleet.run_for(2 * SECOND);
        fleet.simulator.stop_node(1);
        fleet.set_ban(0, 1, 0);
        fleet.run_for(SECOND);
        for _ in 0..2 {
            fleet.simulator.jump_clock(10 * DAY);
            fleet.simulator.redis.flush_all();
            fleet.run_for(2 * SECOND);
            fleet.replace_node(0);
            fleet.run_for(SECOND);
        }
        fleet.start_node(1);
        fleet.run_for(100);
        assert_ban_minutes(fleet, 1, 0);
    });
}

#[test]
fn keeps_automatic_ban_of_new_node_despite_expired_entry_on_old_node() {
    with_nodes(2, |fleet| {
        fleet.set_ban(0, 1, MINUTE);
        fleet.run_for(SECOND);
        fleet.simulator.jump_clock(DAY);
        fleet.run_for(2 * SECOND);
        fleet.replace_node(1);
        fleet.run_for(SECOND);
        assert!(fleet.ban_automatically(1, 1));
        fleet.run_for(4 * SECOND);
        for node in 0..2 {
            let cause = fleet.get_ban(node, 1).map(|ban| ban.cause);
            assert_eq!(cause, Some(BanCause::Automatic { repeats: 0 }));
        }
    });
}

#[test]
fn orders_changes_from_outage_by_creation_time() {
    with_nodes(3, |fleet| {
        fleet.simulator.network = Network::Down;
        for (key, [earlier, later]) in [(1, [0, 1]), (2, [1, 0])] {
            fleet.set_ban(earlier, key, HOUR);
            fleet.run_for(SECOND);
            fleet.set_ban(later, key, 2 * HOUR);
        }
        fleet.simulator.network = Network::Up;
        fleet.run_for(3 * SECOND);
        (1..=2).for_each(|key| assert_ban_minutes(fleet, key, 120));
    });
}

#[test]
fn keeps_backoff_with_later_end() {
    with_nodes(3, |fleet| {
        let key = create_name(1).to_fingerprint();
        fleet.simulator.stop_node(2);
        for (node, duration) in [(0, 5 * MINUTE), (1, HOUR), (0, MINUTE)] {
            fleet.write_entry(
                node,
                create_policy_key(Topic::Backoff, 1),
                |memory, context| memory.backoffs.pause(key, context.now + duration),
            );
            fleet.run_for(20);
        }
        fleet.start_node(2);
        fleet.run_for(SECOND);
        let now = fleet.get_node_time(2);
        let end = fleet.memories[2].backoffs.get_pause_end(key, now).unwrap();
        assert_eq!((end - now).div_ceil(MINUTE), 60);
    });
}

#[test]
fn sends_new_change_before_restoring_lost_entries() {
    with_nodes(2, |fleet| {
        (1..3000).for_each(|key| fleet.set_ban(0, key, HOUR));
        fleet.simulator.stop_node(1);
        fleet.run_for(SECOND);
        fleet.simulator.redis.flush_all();
        for key in 5000..5003 {
            fleet.set_ban(0, key, HOUR);
            assert_eq!(fleet.wait_for_confirmation(0, key), Source::Redis);
        }
        assert!(fleet.get_tables(0).bans.iter_dirty().count() > 2000);
        fleet.run_for(SECOND);
        fleet.replace_node(1);
        fleet.run_for(SECOND);
        (1..3000)
            .chain(5000..5003)
            .for_each(|key| assert_ban_minutes(fleet, key, 60));
    });
}

#[test]
fn starting_node_receives_new_ban_before_its_backlog() {
    with_nodes(2, |fleet| {
        fleet.simulator.stop_node(1);
        (1..3000).for_each(|key| fleet.set_ban(0, key, HOUR));
        fleet.run_for(SECOND);
        fleet.simulator.one_way_latency = 150;
        fleet.start_node(1);
        fleet.set_ban(0, 0, HOUR);
        fleet.run_for(2 * SECOND);
        assert_ban_minutes(fleet, 0, 60);
        let now = fleet.get_node_time(1);
        assert!(fleet.get_tables(1).count_bans(now) < 2500);
    });
}
