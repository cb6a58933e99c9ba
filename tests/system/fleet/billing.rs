//! Billing zones in Redis, in virtual time: rows, commands, and nodes that come and go.

use jiff::tz::TimeZone;
use origin_limit::fleet::{RowCommand, Source, StoredPeriod};
use origin_limit::limiter::billing::{Plan, Request, RowKey};
use origin_limit::limiter::{
    Bucket, Calendar, CalendarUnit, DAY, Fingerprint, HOUR, Permits, Rule, SECOND, Schedule, Window,
};
use testbed::redis::Redis;

use super::fault_recovery::{count_admitted, restart_redis_empty, with_fleet};
use super::simulator::{Network, Node, Simulator, create_nodes};

fn create_calendar(limit: Permits) -> Calendar {
    Calendar::new(limit, Schedule::intern(CalendarUnit::Month, TimeZone::UTC))
}

fn get_newest_period(simulator: &mut Simulator) -> StoredPeriod {
    simulator.get_stored_row().unwrap().periods[0].unwrap()
}

/// Stores a plan, an anchor and a label in the node's row, as a request does.
fn set_terms(
    simulator: &mut Simulator,
    nodes: &[Node],
    node: usize,
    calendar: &Calendar,
    label: &str,
) {
    let rows = nodes[node].zone_memory.as_ref().unwrap().rows().unwrap();
    let (id, fingerprint) = (simulator.get_digest(), Fingerprint::from_hash(1));
    let request = Request {
        key: RowKey { fingerprint, id },
        calendar,
        plan: Plan::Limit(calendar.limit()),
        cost: 0,
    };
    rows.record_terms(&request, simulator.redis_epoch + simulator.now);
    rows.set_label(id, label);
    simulator.with_member(node, |member, now| member.publish_row(0, id, now));
    simulator.run_for(10);
}

#[test]
fn restores_label_plan_and_credit_after_data_loss() {
    let calendar = create_calendar(10).with_anchor(20);
    let rule = Rule::Calendar(calendar);
    with_fleet(3, rule, |simulator, nodes| {
        set_terms(simulator, nodes, 0, &calendar, "Acme");
        assert_eq!(count_admitted(simulator, 0..2, &rule, 12), 10);
        let add_credit = |simulator: &mut Simulator, node, id| {
            let result = simulator.update_row(node, &rule, RowCommand::Credit { amount: 5, id });
            (result.source, result.changes)
        };
        assert_eq!(add_credit(simulator, 2, 77), (Source::Redis, 1));
        assert_eq!(add_credit(simulator, 1, 77), (Source::Redis, 0));
        simulator.run_for(2 * SECOND);
        assert_eq!(count_admitted(simulator, 0..2, &rule, 3), 3);

        let before = simulator.get_stored_row().unwrap();
        restart_redis_empty(simulator);
        assert_eq!(add_credit(simulator, 0, 77), (Source::Redis, 0));
        let (after, period) = (
            simulator.get_stored_row().unwrap(),
            get_newest_period(simulator),
        );
        assert_eq!([before.label, after.label], ["Acme"; 2]);
        assert_eq!(
            (
                period.plan,
                period.anchor,
                period.credit,
                period.used,
                period.end
            ),
            (Plan::Limit(10), 20, 5, 13, before.periods[0].unwrap().end)
        );
        assert_eq!(count_admitted(simulator, 0..3, &rule, 9), 2);
    });
}

#[test]
fn one_node_is_first_to_set_each_threshold() {
    let rule = Rule::Calendar(create_calendar(10));
    with_fleet(2, rule, |simulator, _| {
        let mut notify = |node, mask| {
            simulator
                .update_row(node, &rule, RowCommand::Notify(mask))
                .changes
        };
        assert_eq!([notify(0, 1), notify(1, 3), notify(0, 2)], [1, 2, 0]);
        simulator.jump_clock(20 * DAY);
        assert_eq!(
            simulator
                .update_row(1, &rule, RowCommand::Notify(1))
                .changes,
            1
        );
    });
}

#[test]
fn node_without_the_row_follows_the_fleets_period_after_anchor_change() {
    let calendar = create_calendar(10).with_anchor(20);
    let [old_rule, new_rule] = [calendar, calendar.with_anchor(21)].map(Rule::Calendar);
    with_fleet(3, old_rule, |simulator, _| {
        assert_eq!(count_admitted(simulator, 0..1, &old_rule, 10), 10);
        let first_end = get_newest_period(simulator).end;
        assert_eq!(count_admitted(simulator, 1..2, &new_rule, 1), 0);
        simulator.jump_clock(first_end + HOUR - simulator.redis_epoch - simulator.now);
        assert_eq!(count_admitted(simulator, 2..3, &new_rule, 4), 4);
        assert_eq!(count_admitted(simulator, 0..2, &new_rule, 10), 6);
        let [current, previous] = simulator
            .get_stored_row()
            .unwrap()
            .periods
            .map(Option::unwrap);
        assert_eq!(
            (current.start, current.end),
            (first_end, first_end + 32 * DAY)
        );
        assert_eq!(
            (current.used, previous.used, previous.end),
            (10, 10, first_end)
        );
    });
}

#[test]
fn stores_at_most_one_kilobyte_with_ten_nodes_replaced_daily() {
    let calendar = create_calendar(1_000_000).with_anchor(15);
    let (redis, rule) = (Redis::start(), Rule::Calendar(calendar));
    let nodes = create_nodes(10 * 30, rule);
    let mut simulator = Simulator::new(&redis, &nodes, 0);
    (10..nodes.len()).for_each(|node| simulator.kill_node(node));
    for first in (0..nodes.len()).step_by(10) {
        (first..first + 10)
            .filter(|_| first > 0)
            .for_each(|node| simulator.start_node(node));
        simulator.run_for(10);
        set_terms(
            &mut simulator,
            &nodes,
            first,
            &calendar,
            "accounts@example.com",
        );
        assert_eq!(
            count_admitted(&mut simulator, first..first + 10, &rule, 20),
            20
        );
        // With `state=`, a node may return long after its record was folded.
        if first == 100 {
            let snapshot = simulator.redis.take_snapshot();
            simulator.start_node(3);
            simulator.run_for(10);
            assert_eq!(count_admitted(&mut simulator, 3..4, &rule, 5), 5);
            simulator.redis.roll_back(&snapshot);
            simulator.disconnect();
            simulator.run_for(SECOND);
            simulator.stop_node(3);
        }
        let expected = 2 * first + 20 + 5 * usize::from(first >= 100);
        assert_eq!(get_newest_period(&mut simulator).used, expected as Permits);
        let names = simulator.get_key_names();
        let sizes = names.map(|name| {
            simulator
                .redis
                .query::<u64>(&format!("MEMORY USAGE {name}"))
        });
        assert!(
            sizes[0] + sizes[1] <= 1000,
            "{sizes:?} on day {}",
            first / 10
        );

        // The last refresh of a running node is at most six hours before it stops.
        simulator.jump_clock(DAY - HOUR);
        simulator.run_for(100);
        (first..first + 10).for_each(|node| simulator.stop_node(node));
    }
}

#[test]
fn applies_reset_from_an_outage_and_keeps_later_usage() {
    let rate = Bucket::new(1, DAY).with_burst(99, None);
    let window = Window::new(100, DAY);
    // A rate's reset has no time, so it also discards the other nodes' usage of the outage.
    for (rule, expected) in [
        (Rule::Calendar(create_calendar(100)), 7),
        (Rule::Window(window), 7),
        (Rule::Bucket(rate), 3),
    ] {
        with_fleet(2, rule, |simulator, _| {
            assert_eq!(count_admitted(simulator, 0..2, &rule, 20), 20);
            simulator.network = Network::Down;
            assert_eq!(count_admitted(simulator, 0..2, &rule, 10), 10);
            simulator.run_for(SECOND);
            assert_eq!(simulator.reset(0, &rule).source, Source::Fallback);
            simulator.reload_node(0, 0);
            simulator.run_for(SECOND);
            assert_eq!(count_admitted(simulator, 0..1, &rule, 3), 3);
            assert_eq!(count_admitted(simulator, 1..2, &rule, 4), 4);
            simulator.run_for(SECOND);
            simulator.network = Network::Up;
            simulator.run_for(5 * SECOND);
            assert_eq!(simulator.get_usage(1, &rule), expected, "{rule:?}");
        });
    }
}

#[test]
fn keeps_usage_that_an_outdated_state_file_lacks() {
    let calendar = create_calendar(100);
    let rule = Rule::Calendar(calendar);
    for lost_count in [1, 30] {
        with_fleet(1, rule, |simulator, nodes| {
            let rows = nodes[0].zone_memory.as_ref().unwrap().rows().unwrap();
            let (id, time) = (simulator.get_digest(), simulator.redis_epoch);
            assert_eq!(count_admitted(simulator, 0..1, &rule, 10), 10);
            let backup = rows.get(id, &calendar, time).unwrap();
            assert_eq!(
                count_admitted(simulator, 0..1, &rule, lost_count),
                lost_count
            );
            let old_boot_id = nodes[0].membership().id() as u8;
            while nodes[0].membership().id() as u8 == old_boot_id {
                simulator.restart_node(0);
            }
            rows.update(id, &calendar, time, |row| *row = backup);
            simulator.run_for(SECOND);
            assert_eq!(count_admitted(simulator, 0..1, &rule, 2), 2);
            assert_eq!(simulator.get_usage(0, &rule), 12 + lost_count as Permits);
        });
    }
}

/// Node 0 resets the key while it is partitioned, and node 1 then reports 4 permits to Redis.
fn run_with_late_reset(scenario: impl FnOnce(&mut Simulator)) {
    let rule = Rule::Calendar(create_calendar(100));
    with_fleet(2, rule, |simulator, _| {
        assert_eq!(count_admitted(simulator, 0..2, &rule, 6), 6);
        simulator.partitioned_nodes.push(0);
        assert_eq!(simulator.reset(0, &rule).source, Source::Fallback);
        simulator.run_for(SECOND);
        assert_eq!(count_admitted(simulator, 1..2, &rule, 4), 4);
        let digest = simulator.get_digest();
        let is_pending = |simulator: &mut Simulator| {
            simulator.with_member(0, |member, now| member.has_pending_reset(0, digest, now))
        };
        assert!(is_pending(simulator));
        (simulator.partitioned_nodes, simulator.one_way_latency) = (Vec::new(), 1);
        while is_pending(simulator) {
            simulator.run_for(1);
        }
        assert_eq!(get_newest_period(simulator).used, 0);
        scenario(simulator);
        assert_eq!(get_newest_period(simulator).used, 4);
    });
}

#[test]
fn leaving_node_reports_usage_that_a_late_reset_has_removed() {
    run_with_late_reset(|simulator| {
        simulator.run_for(5);
        simulator.stop_node(1);
    });
}

#[test]
fn node_in_an_outage_reports_usage_that_a_late_reset_has_removed() {
    run_with_late_reset(|simulator| {
        simulator.partitioned_nodes.push(1);
        simulator.run_for(3 * SECOND);
        simulator.partitioned_nodes.clear();
        simulator.run_for(5 * SECOND);
    });
}

#[test]
fn announces_reset_again_after_a_worker_was_killed() {
    run_with_late_reset(|simulator| {
        simulator.partitioned_nodes.push(0);
        simulator.run_for(5);
        simulator.kill_node(0);
        simulator.partitioned_nodes.clear();
        simulator.start_node(0);
        simulator.run_for(5 * SECOND);
    });
}

#[test]
fn sends_nothing_for_an_idle_key_of_the_previous_period() {
    let rule = Rule::Calendar(create_calendar(100));
    with_fleet(2, rule, |simulator, _| {
        assert_eq!(count_admitted(simulator, 0..2, &rule, 2), 2);
        simulator.jump_clock(20 * DAY);
        simulator.run_for(SECOND);
        assert_eq!(count_admitted(simulator, 0..1, &rule, 1), 1);
        simulator.run_for(5 * SECOND);
        let op_count = simulator.op_count;
        simulator.run_for(10 * SECOND);
        assert_eq!(simulator.op_count, op_count);
    });
}

#[test]
fn restores_previous_period_of_a_row_that_was_deleted_before_its_end() {
    let rule = Rule::Calendar(create_calendar(100));
    with_fleet(1, rule, |simulator, _| {
        assert_eq!(count_admitted(simulator, 0..1, &rule, 3), 3);
        let end = get_newest_period(simulator).end;
        simulator.jump_clock(end - 5 * SECOND - simulator.redis_epoch - simulator.now);
        simulator.run_for(4 * SECOND);
        simulator.evict_key();
        simulator.run_for(2 * SECOND);
        assert_eq!(count_admitted(simulator, 0..1, &rule, 1), 1);
        simulator.run_for(SECOND);
        let periods = simulator.get_stored_row().unwrap().periods;
        assert_eq!(
            periods.map(|period| period.map(|period| period.used)),
            [Some(1), Some(3)]
        );
    });
}
