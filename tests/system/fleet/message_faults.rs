//! Usage under faults of single commands, shards and nodes, in virtual time.

use origin_limit::limiter::{DAY, Permits, Rule, SECOND, Window};

use super::fault_recovery::{count_admitted, with_fleet};
use super::simulator::Fault;

fn daily_quota() -> Rule {
    Rule::Window(Window::new(1000, DAY))
}

#[test]
fn counts_each_permit_once_despite_message_faults() {
    let rule = daily_quota();
    for fault in [
        Fault::DropCommand,
        Fault::DropReply,
        Fault::DelayCommand(200),
        Fault::DelayReply(200),
        Fault::RepeatReply(30),
    ] {
        with_fleet(1, rule, |simulator, _| {
            let mut random = fastrand::Rng::with_seed(1);
            simulator.fault_injector =
                Box::new(move |_, _| (random.u32(..5) == 0).then_some(fault));
            let admitted = count_admitted(simulator, 0..1, &rule, 40) as Permits;
            simulator.fault_injector = Box::new(|_, _| None);
            simulator.run_for(15 * SECOND);
            assert_eq!(
                (admitted, simulator.get_usage(0, &rule)),
                (40, 40),
                "{fault:?}"
            );
        });
    }
}

#[test]
fn keeps_usage_across_reloads_and_restarts() {
    let rule = daily_quota();
    with_fleet(3, rule, |simulator, nodes| {
        let old_id = nodes[1].membership().id();
        (0..30).for_each(|index| simulator.send_request(index % 3, &rule, 1));
        simulator.reload_node(0, 100);
        simulator.finish_requests();
        simulator.restart_node(1);
        simulator.run_for(2 * SECOND);
        assert_ne!(nodes[1].membership().id(), old_id);
        simulator.redis.flush_all();
        simulator.disconnect();
        simulator.run_for(2 * SECOND);
        assert_eq!(simulator.get_usage(2, &rule), 30);
    });
}

#[test]
fn restores_a_key_that_is_missing_from_an_old_snapshot() {
    let rule = daily_quota();
    with_fleet(2, rule, |simulator, _| {
        let snapshot = simulator.redis.take_snapshot();
        assert_eq!(count_admitted(simulator, 0..2, &rule, 20), 20);
        simulator.redis.roll_back(&snapshot);
        assert_eq!(
            simulator.redis.query::<Vec<String>>("KEYS test:v1:zone:*"),
            [""; 0]
        );
        simulator.disconnect();
        simulator.run_for(2 * SECOND);
        assert_eq!(simulator.get_usage(0, &rule), 20);
    });
}

#[test]
fn reports_redis_down_only_if_all_shards_fail() {
    with_fleet(2, daily_quota(), |simulator, nodes| {
        simulator.shard_count = 6;
        for healthy_shard in [0, 1, 2, 6, 3, 6, 4, 5] {
            simulator.failed_shards = (0..6).filter(|&shard| shard != healthy_shard).collect();
            simulator.run_for(3 * SECOND);
            for node in nodes {
                assert_eq!(
                    node.health().is_up(),
                    healthy_shard < 6,
                    "shard {healthy_shard}"
                );
            }
        }
        assert!(nodes.iter().all(|node| node.health().outage_count() == 2));
    });
}
