//! A zone's decision counters, in shared memory that survives reloads and worker exits.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::config::Tier;
use crate::limiter::top::TopKeys;
use crate::limiter::{MINUTE, Millis};
use crate::shared_struct;
use crate::store::Shared;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counter {
    Allowed,
    Delayed,
    Rejected,
    Stale,
    DryRunRejected,
    /// Refused because of a ban. Also counted in `Rejected`.
    Banned,
    /// The key was empty. Counted under the zone's configured tier.
    EmptyKey,
    /// Bytes that were transferred under `bandwidth=`. Counted under the zone's configured tier.
    Bytes,
    /// Decided by the fallback, without Redis. Also counted under the decision's result.
    Fallback,
}

const COUNTER_COUNT: usize = Counter::Fallback as usize + 1;

/// The counters per row, padded to a multiple of 128 bytes because CPUs prefetch cache lines in
/// pairs.
const ROW_LENGTH: usize = (COUNTER_COUNT * Tier::ALL.len()).next_multiple_of(16);

/// nginx's `NGX_MAX_PROCESSES`.
const MAX_PROCESSES: usize = 1024;

/// The minimum interval between two log lines of a zone about the same problem.
const LOG_INTERVAL: Millis = MINUTE;

type CounterArray = [AtomicU64; ROW_LENGTH];

shared_struct! {
    struct SharedCounters {
        /// Must be the first field, so that each row is aligned to a cache line.
        rows: [CounterArray; MAX_PROCESSES],
        rows_in_use: AtomicU64,
        invalid_values: AtomicU64,
        next_log_at: AtomicU64,
        /// 0 until the first realip hint is logged.
        next_realip_hint_at: AtomicU64,
        automatic_bans: AtomicU64,
        /// The top keys by admitted requests (index 0) and by refused requests (index 1).
        top: [TopKeys; 2],
    }
}

/// One row of counters per process, which avoids atomic read-modify-write and false sharing.
pub struct Counters(Shared<SharedCounters>);

impl Counters {
    pub fn new() -> io::Result<Self> {
        Shared::new().map(Self)
    }

    /// Returns the row at `process_index`, which must be unique among running processes.
    pub fn process_row(&self, process_index: usize) -> CounterRow<'_> {
        self.0
            .rows_in_use
            .fetch_max(process_index as u64 + 1, Relaxed);
        CounterRow(&self.0.rows[process_index])
    }

    pub fn sum_counter(&self, tier: Tier, counter: Counter) -> u64 {
        let rows = self
            .0
            .rows
            .iter()
            .take(self.0.rows_in_use.load(Relaxed) as usize);
        rows.map(|row| get_counter(row, tier, counter).load(Relaxed))
            .sum()
    }

    #[inline]
    pub fn top_keys(&self, is_refused: bool) -> &TopKeys {
        &self.0.top[usize::from(is_refused)]
    }

    pub fn automatic_ban_count(&self) -> u64 {
        self.0.automatic_bans.load(Relaxed)
    }

    pub fn add_automatic_ban(&self) {
        self.0.automatic_bans.fetch_add(1, Relaxed);
    }

    pub fn is_realip_hint_due(&self, now: Millis) -> bool {
        self.0.next_realip_hint_at.load(Relaxed) <= now
    }

    /// Records a hint at `now`. Returns false if another was recorded within [`LOG_INTERVAL`].
    pub fn try_add_realip_hint(&self, now: Millis) -> bool {
        try_start_interval(&self.0.next_realip_hint_at, now)
    }

    /// True for `2 * LOG_INTERVAL` after a hint, so that it stays true while the refusals continue.
    pub fn has_recent_realip_hint(&self, now: Millis) -> bool {
        let deadline = self.0.next_realip_hint_at.load(Relaxed);
        deadline != 0 && now < deadline + LOG_INTERVAL
    }

    /// Returns the number of plan and cost values that were invalid.
    pub fn invalid_value_count(&self) -> u64 {
        self.0.invalid_values.load(Relaxed)
    }

    /// Counts an invalid value. Returns true at most once per `LOG_INTERVAL`, when it should be
    /// logged.
    pub fn add_invalid_value(&self, now: Millis) -> bool {
        self.0.invalid_values.fetch_add(1, Relaxed);
        try_start_interval(&self.0.next_log_at, now)
    }
}

/// If `due_at` has passed, moves it to [`LOG_INTERVAL`] after `now`.
fn try_start_interval(due_at: &AtomicU64, now: Millis) -> bool {
    let advance_deadline = |deadline| (deadline <= now).then_some(now + LOG_INTERVAL);
    due_at
        .try_update(Relaxed, Relaxed, advance_deadline)
        .is_ok()
}

#[inline]
fn get_counter(row: &CounterArray, tier: Tier, counter: Counter) -> &AtomicU64 {
    &row[tier as usize * COUNTER_COUNT + counter as usize]
}

/// The counters of one process, which is their only writer.
#[derive(Clone, Copy)]
pub struct CounterRow<'a>(&'a CounterArray);

impl CounterRow<'_> {
    #[inline]
    pub fn increment(self, tier: Tier, counter: Counter) {
        self.add(tier, counter, 1);
    }

    #[inline]
    pub fn add(self, tier: Tier, counter: Counter, amount: u64) {
        let cell = get_counter(self.0, tier, counter);
        cell.store(cell.load(Relaxed) + amount, Relaxed);
    }
}
