//! Settling, charging and calendar quotas in Redis, in virtual time.

use jiff::tz::TimeZone;
use origin_limit::limiter::{
    Bucket, Calendar, CalendarUnit, DAY, HOUR, MINUTE, Millis, Rule, SECOND, Schedule, Window,
};

use super::fault_recovery::{count_admitted, restart_redis_empty, with_fleet};
use super::simulator::{Network, Simulator};

fn month(limit: u64) -> Rule {
    let schedule = Schedule::intern(CalendarUnit::Month, TimeZone::UTC);
    Rule::Calendar(Calendar::new(limit, schedule))
}

/// Returns one rule of each kind with a limit of 1,000, whose usage outlasts a test.
fn create_rules_of_all_kinds() -> [Rule; 3] {
    let rate = Bucket::new(1, DAY).with_burst(999, None);
    [
        Rule::Window(Window::new(1000, DAY)),
        Rule::Bucket(rate),
        month(1000),
    ]
}

/// The simulation starts on 15 January 2027 at 08:00.
const FEBRUARY_START: Millis = 16 * DAY + 16 * HOUR;

fn jump_clock_to(simulator: &mut Simulator, time: Millis) {
    simulator.jump_clock(time - simulator.now);
}

#[test]
fn settles_usage_and_skips_call_for_unchanged_cost() {
    for rule in create_rules_of_all_kinds() {
        with_fleet(2, rule, |simulator, _| {
            let reservations = [(); 3].map(|()| simulator.decide(0, &rule, 300));
            assert!(!simulator.decide(1, &rule, 300).decision.allowed);
            let calls = simulator.call_count;
            simulator.settle(0, reservations[0], 300);
            simulator.run_for(SECOND);
            assert_eq!(simulator.call_count, calls);

            simulator.settle(0, reservations[1], 0);
            simulator.settle(0, reservations[2], 350);
            simulator.run_for(10);
            assert_eq!(simulator.get_usage(1, &rule), 650);
        });
    }
}

#[test]
fn preserves_settlements_across_outage_and_data_loss() {
    for (rule, is_emptied) in create_rules_of_all_kinds()
        .into_iter()
        .flat_map(|rule| [(rule, false), (rule, true)])
    {
        with_fleet(2, rule, |simulator, _| {
            let before = [(); 2].map(|()| simulator.decide(0, &rule, 100));
            simulator.network = Network::Down;
            let during = [(); 2].map(|()| simulator.decide(0, &rule, 100));
            for [less, more] in [before, during] {
                simulator.settle(0, less, 10);
                simulator.settle(0, more, 120);
            }
            simulator.charge(1, &rule, 7);
            simulator.run_for(2 * SECOND);
            assert_eq!(simulator.get_usage(0, &rule), 260);
            if is_emptied {
                simulator.redis.flush_all();
            }
            simulator.network = Network::Up;
            simulator.disconnect();
            simulator.run_for(2 * SECOND);
            assert_eq!(simulator.get_usage(1, &rule), 267, "{rule:?} {is_emptied}");
        });
    }
}

#[test]
fn refunds_permits_applied_late_by_frozen_redis() {
    for rule in create_rules_of_all_kinds() {
        with_fleet(1, rule, |simulator, _| {
            simulator.network = Network::Down;
            let reservation = simulator.decide(0, &rule, 100);
            // Its delta is in flight when Redis freezes.
            simulator.network = Network::Frozen;
            simulator.charge(0, &rule, 1);
            simulator.run_for(500);
            simulator.settle(0, reservation, 10);
            simulator.network = Network::Up;
            simulator.run_for(2 * SECOND);
            assert_eq!(simulator.get_usage(0, &rule), 11);
        });
    }
}

#[test]
fn keeps_usage_above_limit_and_reports_exact_wait() {
    let rate = Rule::Bucket(Bucket::new(10, MINUTE).with_burst(9, None));
    for (rule, wait) in [
        (Rule::Window(Window::new(10, MINUTE)), MINUTE),
        (rate, (1000 - 9) * 6 * SECOND),
        (month(10), FEBRUARY_START),
    ] {
        with_fleet(2, rule, |simulator, _| {
            simulator.charge(0, &rule, 1000);
            simulator.run_for(10);
            restart_redis_empty(simulator);
            let refusal = simulator.decide(1, &rule, 1).decision;
            assert!(
                (wait - 7 * SECOND..wait + 7 * SECOND).contains(&refusal.wait_ms),
                "{refusal:?}"
            );
            simulator.jump_clock(refusal.wait_ms - 20);
            assert!(!simulator.decide(1, &rule, 1).decision.allowed);
            simulator.jump_clock(20);
            assert!(simulator.decide(1, &rule, 1).decision.allowed);
        });
    }
}

#[test]
fn ignores_refund_after_expiry_or_reset() {
    let [window, _, calendar] = create_rules_of_all_kinds();
    let rate = Rule::Bucket(Bucket::new(1000, DAY).with_burst(999, None));
    for (rule, is_reset) in [window, rate, calendar]
        .into_iter()
        .flat_map(|rule| [(rule, false), (rule, true)])
    {
        for other in [0, 1] {
            with_fleet(2, rule, |simulator, _| {
                let reservation = simulator.decide(0, &rule, 600);
                match is_reset {
                    true => _ = simulator.reset(other, &rule),
                    false => simulator.jump_clock(FEBRUARY_START),
                }
                assert!(simulator.decide(other, &rule, 700).decision.allowed);
                simulator.settle(0, reservation, 0);
                simulator.run_for(10);
                assert_eq!(
                    simulator.get_usage(1, &rule),
                    700,
                    "{rule:?} {is_reset} {other}"
                );
            });
        }
    }
}

#[test]
fn late_refund_on_rate_takes_no_other_permits() {
    let rule = Rule::Bucket(Bucket::new(10, SECOND).with_burst(999, None));
    for network in [Network::Down, Network::Frozen] {
        with_fleet(2, rule, |simulator, _| {
            let reservation = simulator.decide(0, &rule, 20);
            simulator.charge(1, &rule, 500);
            simulator.run_for(10);
            simulator.network = network;
            simulator.settle(0, reservation, 0);
            simulator.run_for(3 * SECOND);
            simulator.network = Network::Up;
            simulator.run_for(2 * SECOND);
            assert_eq!(simulator.get_usage(1, &rule), 520 - 50, "{network:?}");
        });
    }
}

#[test]
fn applies_refunds_of_worker_that_exits_during_outage() {
    for rule in create_rules_of_all_kinds() {
        with_fleet(2, rule, |simulator, _| {
            let reservations = [(); 50].map(|()| simulator.decide(0, &rule, 20));
            simulator.network = Network::Down;
            (reservations.into_iter()).for_each(|reservation| simulator.settle(0, reservation, 3));
            simulator.reload_node(0, 0);
            simulator.run_for(SECOND);
            simulator.network = Network::Up;
            simulator.run_for(2 * SECOND);
            assert_eq!(simulator.get_usage(1, &rule), 150, "{rule:?}");
        });
    }
}

#[test]
fn applies_charge_from_node_with_stale_reset_mark() {
    for rule in create_rules_of_all_kinds() {
        with_fleet(2, rule, |simulator, _| {
            simulator.reset(0, &rule);
            simulator.run_for(5 * SECOND);
            simulator.charge(1, &rule, 7);
            simulator.run_for(10);
            assert_eq!(simulator.get_usage(0, &rule), 7);
        });
    }
}

#[test]
fn calendar_quota_is_exact_at_maximum_limit_and_period_end() {
    const LIMIT: u64 = 1_000_000_000_000;
    let rule = month(LIMIT);
    with_fleet(3, rule, |simulator, _| {
        assert_eq!(simulator.decide(0, &rule, LIMIT - 3).decision.remaining, 3);
        restart_redis_empty(simulator);
        assert_eq!(count_admitted(simulator, 0..3, &rule, 9), 3);
        simulator.charge(1, &rule, 100 * LIMIT);
        simulator.run_for(10);
        assert_eq!(simulator.get_usage(2, &rule), 101 * LIMIT);

        // Send one request per millisecond across the end of the month.
        jump_clock_to(simulator, FEBRUARY_START - 50);
        let mut admitted_count = Vec::new();
        for node in (0..3).cycle().take(100) {
            simulator.send_request(node, &rule, LIMIT / 4);
            simulator.run_for(1);
            admitted_count = simulator.admission_times();
        }
        assert_eq!(admitted_count.len(), 4);
        assert!(
            admitted_count[0].abs_diff(FEBRUARY_START) < 5,
            "{admitted_count:?}"
        );
        restart_redis_empty(simulator);
        assert_eq!(simulator.get_usage(0, &rule), LIMIT);
    });
}

#[test]
fn grants_no_second_allowance_after_anchor_change_or_clock_step() {
    let rule = month(10);
    with_fleet(2, rule, |simulator, _| {
        assert_eq!(count_admitted(simulator, 0..2, &rule, 20), 10);
        // The running allowance ends on 1 February, as the client was told.
        simulator.jump_clock(6 * DAY);
        let moved = rule.with_anchor(20);
        let refusal = simulator.decide(1, &moved, 1).decision;
        assert_eq!((refusal.allowed, refusal.wait_ms / DAY), (false, 10));
        simulator.jump_clock(refusal.wait_ms);
        assert_eq!(count_admitted(simulator, 0..2, &moved, 20), 10);

        simulator.redis_epoch -= HOUR;
        assert_eq!(count_admitted(simulator, 0..2, &moved, 20), 0);
        simulator.jump_clock(2 * HOUR);
        assert_eq!(count_admitted(simulator, 0..2, &moved, 20), 0);
    });
}

#[test]
fn starts_new_period_during_outage() {
    let rule = month(30);
    with_fleet(3, rule, |simulator, _| {
        assert_eq!(count_admitted(simulator, 0..3, &rule, 33), 30);
        jump_clock_to(simulator, FEBRUARY_START - MINUTE);
        simulator.network = Network::Down;
        assert_eq!(count_admitted(simulator, 0..3, &rule, 9), 0);
        simulator.jump_clock(MINUTE);
        assert_eq!(count_admitted(simulator, 0..3, &rule, 9), 9);
        simulator.network = Network::Up;
        restart_redis_empty(simulator);
        assert_eq!(simulator.get_usage(0, &rule), 9);
    });
}

#[test]
fn restores_each_rate_key_with_its_plan() {
    let zone = Rule::Bucket(Bucket::new(1, SECOND).with_burst(99, None));
    let plans = [("slow", 24, 100), ("fast", 10 * 86_400, 0)];
    with_fleet(2, zone, |simulator, _| {
        for (key, per_day, _) in plans {
            simulator.key = key.into();
            assert!(
                simulator
                    .decide(0, &zone.with_plan(Some(per_day)), 100)
                    .decision
                    .allowed
            );
        }
        simulator.jump_clock(MINUTE);
        restart_redis_empty(simulator);
        for (key, per_day, used) in plans {
            simulator.key = key.into();
            assert_eq!(simulator.get_usage(1, &zone.with_plan(Some(per_day))), used);
        }
    });
}
