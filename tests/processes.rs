//! Tests concurrent processes that share one table and are killed at random times.
//!
//! This is a separate test binary, because a forked child would inherit the file locks of other
//! tests.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use jiff::tz::TimeZone;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork};
use origin_limit::limiter::billing::{Plan, Request, RowKey};
use origin_limit::limiter::{
    Bucket, Calendar, CalendarUnit, DAY, Decision, Fingerprint, Limiter, MINUTE, Millis, Rule,
    Schedule, Slots, Window,
};
use origin_limit::store::{SharedWords, ZoneMemory};

const START: Millis = 1_800_000_000_000;
const PROCESS_COUNT: u64 = 4;

fn make_memory(rule: &Rule, bytes: usize) -> ZoneMemory {
    ZoneMemory::new(rule.kind(), bytes).unwrap()
}

fn make_key(zone: &Limiter, key_index: u64) -> Fingerprint {
    zone.compute_fingerprint(&key_index.to_le_bytes())
}

/// `task` must not allocate: another thread may have held the allocator's lock at the fork.
#[allow(unsafe_code)]
fn fork_child(task: impl FnOnce()) -> Pid {
    // SAFETY: the child only computes and accesses atomics, and `_exit` runs no exit handlers.
    unsafe {
        match fork().unwrap() {
            ForkResult::Parent { child } => child,
            ForkResult::Child => {
                let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(task));
                nix::libc::_exit(result.is_err().into())
            }
        }
    }
}

fn wait_for_success(child: Pid) {
    assert_eq!(waitpid(child, None).unwrap(), WaitStatus::Exited(child, 0));
}

/// Runs `task(seed)` in `PROCESS_COUNT` children, and kills and replaces a random one `kill_count`
/// times. `task` must terminate by itself, in case this process dies before killing it.
fn kill_at_random(kill_count: u64, task: impl Fn(u64) + Copy) {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut children: Vec<_> = (0..PROCESS_COUNT)
        .map(|seed| fork_child(|| task(seed)))
        .collect();
    for seed in PROCESS_COUNT..PROCESS_COUNT + kill_count {
        std::thread::sleep(Duration::from_micros(rng.u64(..2000)));
        let victim = children.swap_remove(rng.usize(..children.len()));
        kill(victim, Signal::SIGKILL).unwrap();
        assert_ne!(
            waitpid(victim, None).unwrap(),
            WaitStatus::Exited(victim, 1)
        );
        children.push(fork_child(|| task(seed)));
    }
    children.into_iter().for_each(wait_for_success);
}

#[test]
fn admits_exact_limit_with_unique_remaining_under_insertion_races() {
    const KEY_COUNT: u64 = 3000;
    const LIMIT: u32 = 25;
    let window = Rule::Window(Window::new(LIMIT, MINUTE));
    for rule in [
        window,
        Rule::Bucket(Bucket::new(1, DAY).with_burst(LIMIT - 1, None)),
    ] {
        let memory = make_memory(&rule, 1 << 20);
        let (zone, remaining_masks) = (
            memory.limiter(),
            SharedWords::new(KEY_COUNT as usize + 1).unwrap(),
        );
        let (current_key, remaining_masks) = remaining_masks.split_first().unwrap();
        // All children use the same key until it is exhausted, so that every insertion is a race.
        let run_child = || {
            let mut now = START;
            while let key_index @ ..KEY_COUNT = current_key.load(SeqCst) {
                now = START + (now + 1) % 1000;
                let decision = zone.acquire_permits(make_key(zone, key_index), &rule, 1, now);
                if decision.allowed {
                    let bit = 1 << decision.remaining;
                    assert_eq!(
                        remaining_masks[key_index as usize].fetch_or(bit, SeqCst) & bit,
                        0
                    );
                } else {
                    current_key.fetch_max(key_index + 1, SeqCst);
                }
            }
        };
        (0..PROCESS_COUNT)
            .map(|_| fork_child(run_child))
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(wait_for_success);
        assert!(
            remaining_masks
                .iter()
                .all(|mask| mask.load(SeqCst) == (1 << LIMIT) - 1)
        );
        assert_eq!(zone.count_live_keys(&rule, START), KEY_COUNT as usize);
    }
}

#[test]
fn loses_no_usage_when_killed_during_plan_changes() {
    const KEY_COUNT: u64 = 50;
    const KILL_COUNT: u64 = 400;
    let build_window_rule = |limit| Rule::Window(Window::new(limit, DAY));
    let memory = make_memory(&build_window_rule(1), 64 << 10);
    let (zone, words) = (
        memory.limiter(),
        SharedWords::new(KEY_COUNT as usize + 1).unwrap(),
    );
    let (clock, admitted) = words.split_first().unwrap();
    kill_at_random(KILL_COUNT, |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        for _ in 0..50_000 {
            let (key_index, now) = (rng.u64(..KEY_COUNT), START + clock.fetch_add(1, SeqCst) / 8);
            let rule = build_window_rule(if rng.u8(..) == 0 { 900_000 } else { 300_000 });
            if zone
                .acquire_permits(make_key(zone, key_index), &rule, 1, now)
                .allowed
            {
                admitted[key_index as usize].fetch_add(1, SeqCst);
            }
        }
    });

    let now = START + clock.load(SeqCst) / 8;
    let mut charged_but_unreported = 0;
    for (key_index, admitted) in (0..).zip(admitted) {
        let remaining = zone
            .peek_decision(
                make_key(zone, key_index),
                &build_window_rule(900_000),
                0,
                now,
            )
            .remaining;
        let unreported_count = (900_000 - remaining).checked_sub(admitted.load(SeqCst));
        charged_but_unreported += unreported_count.expect("no count is lost");
    }
    assert!(charged_but_unreported <= KILL_COUNT);
    assert!(zone.is_consistent(build_window_rule(1).kind()));
}

#[test]
fn leaves_no_duplicate_key_or_leaked_way_when_killed_during_eviction() {
    const KEY_COUNT: u64 = 2000;
    let rule = Rule::Window(Window::new(1000, MINUTE));
    let memory = make_memory(&rule, 32 << 10);
    let zone = memory.limiter();
    kill_at_random(400, |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        for _ in 0..20_000 {
            zone.acquire_permits(
                make_key(zone, rng.u64(..KEY_COUNT)),
                &rule,
                1,
                START + rng.u64(..100),
            );
        }
    });
    assert!(zone.is_consistent(rule.kind()));

    (0..KEY_COUNT).for_each(|key_index| zone.reset_usage(make_key(zone, key_index)));
    assert_eq!(zone.count_live_keys(&rule, START), 0);
    let after_expiry = START + MINUTE;
    (0..10 * KEY_COUNT).for_each(|key_index| {
        assert!(
            zone.acquire_permits(make_key(zone, key_index), &rule, 1, after_expiry)
                .allowed
        )
    });
    assert_eq!(zone.count_live_keys(&rule, after_expiry), zone.capacity());
}

#[test]
fn enforces_slot_limit_when_keys_race_for_direct_word() {
    const LIMIT: u64 = 2;
    let rule = Rule::Slots(Slots::new(LIMIT as u32));
    let memory = make_memory(&rule, 32 << 10);
    let (zone, held) = (memory.limiter(), SharedWords::new(2).unwrap());
    let run_child = |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        for _ in 0..30_000 {
            let key_index = rng.usize(..held.len());
            let key = Fingerprint::from_hash((key_index as u64) << 30);
            let mut acquired_count = 0;
            for _ in 0..LIMIT {
                if zone.acquire_permits(key, &rule, 1, 0).allowed {
                    assert!(held[key_index].fetch_add(1, SeqCst) < LIMIT);
                    acquired_count += 1;
                }
            }
            held[key_index].fetch_sub(acquired_count, SeqCst);
            (0..acquired_count).for_each(|_| zone.refund_permits(key, &rule, 1, 0));
        }
    };
    let children: Vec<_> = (0..PROCESS_COUNT)
        .map(|seed| fork_child(|| run_child(seed)))
        .collect();
    children.into_iter().for_each(wait_for_success);
    assert_eq!(zone.count_held_slots(0), 0);
}

#[test]
fn sums_final_costs_exactly_under_concurrent_settlement() {
    let window = Rule::Window(Window::new(1_000_000, DAY));
    let memory = make_memory(&window, 32 << 10);
    let (zone, words) = (memory.limiter(), SharedWords::new(2).unwrap());
    let (clock, total_cost) = (&words[0], &words[1]);
    let run_child = |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let now = || START + clock.fetch_add(1, SeqCst);
        for _ in 0..5000 {
            let reserve = |cost| {
                let decision = &mut Default::default();
                zone.reserve_permits(make_key(zone, 0), &window, cost, now(), decision)
                    .unwrap_or_default()
            };
            for reservation in [rng.u64(..100_000), rng.u64(..50)].map(reserve) {
                let cost = rng.u64(..20);
                zone.settle_reservation(make_key(zone, 0), &window, reservation, cost, now());
                total_cost.fetch_add(cost, SeqCst);
            }
        }
    };
    let children: Vec<_> = (0..PROCESS_COUNT)
        .map(|seed| fork_child(|| run_child(seed)))
        .collect();
    children.into_iter().for_each(wait_for_success);
    let used = zone.get_total_usage(make_key(zone, 0), &window, START + clock.load(SeqCst));
    assert_eq!(used, total_cost.load(SeqCst));
    assert!(zone.is_consistent(window.kind()));
}

/// Each child counts an operation before and after it, which bounds the effect of a killed one.
#[test]
fn keeps_billing_rows_exact_when_writers_are_killed() {
    const CUSTOMER_COUNT: u64 = 3;
    const KILL_COUNT: u64 = 150;
    let schedule = Schedule::intern(CalendarUnit::Month, TimeZone::UTC);
    let calendar = &Calendar::new(Calendar::MAX_LIMIT, schedule);
    let memory = make_memory(&Rule::Calendar(*calendar), 4 << 10);
    let (rows, counts) = (memory.rows().unwrap(), SharedWords::new(2).unwrap());
    let charge = |key_index: u64| {
        let key = RowKey {
            fingerprint: make_key(memory.limiter(), key_index),
            id: key_index.into(),
        };
        let request = Request {
            key,
            calendar,
            plan: Plan::Unknown,
            cost: 1,
        };
        rows.acquire(&request, START, &mut Decision::default())
            .unwrap();
    };
    (0..CUSTOMER_COUNT).for_each(|key_index| rows.retain(key_index.into(), calendar, START));
    kill_at_random(KILL_COUNT, |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        for _ in 0..1000 {
            counts[0].fetch_add(1, SeqCst);
            charge(rng.u64(..CUSTOMER_COUNT));
            counts[1].fetch_add(1, SeqCst);
            rows.update(rng.u64(..CUSTOMER_COUNT).into(), calendar, START, |row| {
                assert_eq!(row.replication, [row.current.credit; 14]);
                row.current.credit += 1;
                row.replication = [row.current.credit; 14];
            });
            charge(rng.u64(CUSTOMER_COUNT..1000));
        }
    });
    let get_usage = |key_index: u64| {
        rows.get(key_index.into(), calendar, START)
            .unwrap()
            .current
            .used()
    };
    let usage: u64 = (0..CUSTOMER_COUNT).map(get_usage).sum();
    assert!((counts[1].load(SeqCst)..=counts[0].load(SeqCst)).contains(&usage));
    let stored_rows = (0..rows.row_count()).filter_map(|index| rows.get_at(index, calendar, START));
    let mut ids = std::collections::HashSet::new();
    for row in stored_rows {
        assert!(ids.insert(row.id));
        assert_eq!(rows.get(row.id, calendar, START), Some(row));
    }
    assert!(rows.live_evictions() > 1000);
}
