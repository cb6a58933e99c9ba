//! Model-checks the table's lock-free protocols with loom, on the limiter's own source files.
//!
//! Loom runs each test under every interleaving of its threads with up to two preemptions, and lets
//! each load return every value that the memory model allows. This covers ARM's weak ordering.

mod atomics;
mod billing;

#[allow(dead_code, unused_imports)]
#[path = "../../src/limiter"]
mod limiter {
    use crate::atomics;
    pub mod algorithm;
    pub mod billing;
    pub mod bucket;
    pub mod calendar;
    pub mod decision;
    pub mod direct;
    pub mod entry;
    pub mod insertion;
    pub mod key;
    pub mod lock;
    pub mod metering;
    pub mod permits;
    pub mod reservation;
    pub mod resets;
    pub mod rule;
    pub mod scan;
    pub mod slots;
    pub mod table;
    pub mod tags;
    pub mod time;
    pub mod window;
}

use std::sync::Arc;

use atomics::AtomicU128;
use limiter::decision::Limiter;
use limiter::entry::Ring;
use limiter::key::{Fingerprint, Secret};
use limiter::rule::Rule;
use limiter::slots::Slots;
use limiter::table::{Table, TableCounters, TableParts};
use limiter::tags::{SetTags, WAYS};
use limiter::time::{MINUTE, Millis, SECOND};
use limiter::window::Window;

const START: Millis = 1_800_000_000_000;
const SET_COUNT: usize = 2;

/// A table with one dense set, one main set and one direct word, so that all keys collide.
struct Memory {
    tags: Vec<SetTags>,
    heads: Vec<AtomicU128>,
    rings: Vec<Ring>,
    words: [AtomicU128; 1],
    counters: TableCounters,
}

impl Memory {
    fn new() -> Self {
        Self {
            tags: zeroed_vec(SET_COUNT),
            heads: zeroed_vec(SET_COUNT * WAYS),
            rings: zeroed_vec(SET_COUNT * WAYS),
            words: Default::default(),
            counters: TableCounters::default(),
        }
    }

    fn limiter(&self) -> Limiter<'_> {
        let table = Table::new(TableParts {
            tags: &self.tags,
            headers: &self.heads,
            rings: &self.rings,
            counters: &self.counters,
            dense_set_count: 1,
        });
        Limiter::new(Secret([0, 0]), table, &self.words)
    }
}

fn zeroed_vec<T: Default>(count: usize) -> Vec<T> {
    (0..count).map(|_| T::default()).collect()
}

fn make_key(key_index: u64) -> Fingerprint {
    Fingerprint::from_hash(key_index << 22 | (key_index + 1))
}

fn build_window_rule(limit: u32) -> Rule {
    Rule::Window(Window::new(limit, MINUTE))
}

/// The body of one simulated process. It returns the number of admitted requests.
type Process = fn(&Limiter) -> u64;

/// Runs `prepare`, then `processes` concurrently, then `check` with the sum of their results.
fn run_model<M: Send + Sync + 'static>(
    preemption_bound: usize,
    prepare: impl Fn() -> Arc<M> + Copy + Send + Sync + 'static,
    processes: Vec<impl Fn(&M) -> u64 + Copy + Send + Sync + 'static>,
    check: impl Fn(&M, u64) + Copy + Send + Sync + 'static,
) {
    fn spawn<T: Send + 'static>(
        stack_size: usize,
        task: impl FnOnce() -> T + Send + 'static,
    ) -> loom::thread::JoinHandle<T> {
        let thread = loom::thread::Builder::new().stack_size(stack_size);
        thread.spawn(task).unwrap()
    }
    let mut builder = loom::model::Builder::new();
    (builder.preemption_bound, builder.max_branches) = (Some(preemption_bound), 100_000);
    builder.check(move || {
        let processes = processes.clone();
        let run = move || {
            let memory = prepare();
            let threads = Vec::from_iter(processes.into_iter().map(|process| {
                let memory = Arc::clone(&memory);
                spawn(1 << 15, move || process(&memory))
            }));
            let sum = threads
                .into_iter()
                .map(|thread| thread.join().unwrap())
                .sum();
            check(&memory, sum);
        };
        spawn(1 << 17, run).join().unwrap();
    });
}

fn check_model(prepare: fn(&Limiter), processes: &'static [Process], check: fn(&Limiter, u64)) {
    let bind_memory = |&process: &Process| move |memory: &Memory| process(&memory.limiter());
    run_model(
        2,
        move || {
            let memory = Arc::new(Memory::new());
            prepare(&memory.limiter());
            memory
        },
        processes.iter().map(bind_memory).collect(),
        move |memory, sum| check(&memory.limiter(), sum),
    );
}

fn acquire_one(limiter: &Limiter, key_index: u64, rule: Rule, now: Millis) -> u64 {
    limiter
        .acquire_permits(make_key(key_index), &rule, 1, now)
        .allowed
        .into()
}

/// Returns `(permits, seconds after START)` for each batch of key 0.
fn list_batches(limiter: &Limiter, rule: Rule, now: Millis) -> Vec<(u64, Millis)> {
    assert!(limiter.is_consistent(rule.kind()));
    let usage = limiter.list_usage(make_key(0), &rule, now).into_iter();
    usage
        .map(|batch| {
            (
                batch.permits,
                (now + batch.ttl_ms - MINUTE - START) / SECOND,
            )
        })
        .collect()
}

#[test]
fn stores_concurrently_inserted_key_once() {
    const INSERT: Process = |limiter| acquire_one(limiter, 0, build_window_rule(1), START);
    check_model(
        |_| {},
        &[INSERT, INSERT],
        |limiter, admitted| {
            assert_eq!(
                (
                    admitted,
                    limiter.count_live_keys(&build_window_rule(1), START)
                ),
                (1, 1)
            );
        },
    );
}

#[test]
fn stores_key_once_when_inserted_in_dense_and_main_regions() {
    // The dense set is full, and has expired only for the process whose clock is ahead.
    check_model(
        |limiter| {
            (1..=WAYS as u64).for_each(|key_index| {
                _ = acquire_one(limiter, key_index, build_window_rule(1), START)
            })
        },
        &[
            |limiter| acquire_one(limiter, 0, build_window_rule(1), START + MINUTE - 1),
            |limiter| acquire_one(limiter, 0, build_window_rule(1), START + MINUTE),
        ],
        |limiter, admitted| {
            assert_eq!(
                (
                    admitted,
                    limiter.count_live_keys(&build_window_rule(1), START + MINUTE)
                ),
                (1, 1)
            );
        },
    );
}

#[test]
fn stores_both_keys_that_race_for_one_way() {
    check_model(
        |_| {},
        &[
            |limiter| acquire_one(limiter, 0, build_window_rule(1), START),
            |limiter| acquire_one(limiter, 1, build_window_rule(1), START),
        ],
        |limiter, admitted| {
            let used = [0, 1].map(|key_index| {
                limiter.get_total_usage(make_key(key_index), &build_window_rule(1), START)
            });
            assert_eq!((admitted, used), (2, [1, 1]));
        },
    );
}

#[test]
fn commits_last_permit_once() {
    const ACQUIRE: Process = |limiter| acquire_one(limiter, 0, build_window_rule(2), START);
    check_model(
        |limiter| _ = ACQUIRE(limiter),
        &[ACQUIRE, ACQUIRE],
        |_, admitted| assert_eq!(admitted, 1),
    );
}

#[test]
fn preserves_timestamps_of_concurrently_opened_batches() {
    check_model(
        |limiter| _ = acquire_one(limiter, 0, build_window_rule(9), START),
        &[
            |limiter| {
                acquire_one(limiter, 0, build_window_rule(9), START + SECOND)
                    + acquire_one(limiter, 0, build_window_rule(9), START + 3 * SECOND)
            },
            |limiter| acquire_one(limiter, 0, build_window_rule(9), START + 2 * SECOND),
        ],
        |limiter, _| {
            // A permit acquired with a lagging clock takes the newest timestamp.
            let permits =
                list_batches(limiter, build_window_rule(9), START + 3 * SECOND).into_iter();
            let timestamps: Vec<_> = permits
                .flat_map(|(count, timestamp)| vec![timestamp; count as usize])
                .collect();
            assert!(
                matches!(timestamps[..], [0, 1, 2, 3] | [0, 2, 2, 3] | [0, 1, 3, 3]),
                "{timestamps:?}"
            );
        },
    );
}

/// Charges key 0 three batches of one permit, one second apart.
fn fill_three_batches(limiter: &Limiter) {
    (0..3).for_each(|second| {
        _ = acquire_one(limiter, 0, build_window_rule(24), START + second * SECOND)
    });
}

#[test]
fn preserves_permits_when_rebatch_races_with_decision() {
    const NOW: Millis = START + 5 * SECOND;
    check_model(
        fill_three_batches,
        &[
            |limiter| {
                limiter
                    .acquire_permits(make_key(0), &build_window_rule(48), 30, NOW)
                    .allowed
                    .into()
            },
            |limiter| acquire_one(limiter, 0, build_window_rule(48), NOW + SECOND),
        ],
        |limiter, admitted| {
            let batches = list_batches(limiter, build_window_rule(48), NOW + SECOND);
            assert_eq!(
                (admitted, batches.iter().map(|batch| batch.0).sum()),
                (2, 34)
            );
            assert!(batches.is_sorted_by_key(|batch| batch.1), "{batches:?}");
        },
    );
}

#[test]
fn refunds_only_reserved_permit_when_racing_with_decision() {
    const NOW: Millis = START + 5 * SECOND;
    check_model(
        fill_three_batches,
        &[
            |limiter| {
                let reservation =
                    limiter::algorithm::Reservation::from_charge_time(1, START + SECOND);
                limiter.settle_reservation(
                    make_key(0),
                    &build_window_rule(24),
                    reservation,
                    0,
                    NOW,
                );
                0
            },
            |limiter| acquire_one(limiter, 0, build_window_rule(24), NOW),
        ],
        |limiter, _| {
            assert_eq!(
                list_batches(limiter, build_window_rule(24), NOW),
                [(1, 0), (1, 2), (1, 5)]
            )
        },
    );
}

#[test]
fn grants_single_slot_once_while_direct_word_is_released() {
    fn build_slots_rule() -> Rule {
        Rule::Slots(Slots::new(1))
    }
    check_model(
        |limiter| _ = acquire_one(limiter, 1, build_slots_rule(), 0),
        &[
            |limiter| acquire_one(limiter, 0, build_slots_rule(), 0),
            |limiter| {
                limiter.refund_permits(make_key(1), &build_slots_rule(), 1, 0);
                acquire_one(limiter, 0, build_slots_rule(), 0)
            },
        ],
        |limiter, admitted| assert_eq!((admitted, limiter.count_held_slots(0)), (1, 1)),
    );
}
