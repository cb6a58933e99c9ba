//! Protects the rows of keys with a successful response from eviction, and counts them.

use std::sync::atomic::Ordering::Relaxed;

use super::charging::RowKey;
use super::row::Row;
use super::rows::Rows;
use crate::limiter::atomics::AtomicU64;
use crate::limiter::calendar::Calendar;
use crate::limiter::time::{HOUR, Millis};

/// A histogram of `Row::retained_until`, so that rows leave the count without being visited. Each
/// word is `interval << 32 | row_count`. The words cover four periods.
pub(super) type RetentionCounts = [[AtomicU64; INTERVALS_PER_PERIOD]; 4];
const INTERVALS_PER_PERIOD: usize = 32;

/// The number of rows from which [`Rows::count_live_keys`] extrapolates.
const SAMPLE_SIZE: usize = 1 << 13;

impl Row {
    pub(super) fn has_period(&self) -> bool {
        self.is_occupied && self.current.end != 0
    }

    /// Whether the key has had a successful response in a period that can still be read.
    pub(super) fn is_protected(&self, now: Millis) -> bool {
        let is_readable = |start: Millis, end: Millis| now < end + end.saturating_sub(start);
        let mut periods = [&self.current, &self.previous].into_iter();
        now < self.retained_until
            || periods.any(|period| period.has_success && is_readable(period.start, period.end))
    }
}

impl Rows<'_> {
    /// Keeps the row of `id` for the current period and the next, unless the zone is full.
    pub fn retain(&self, id: u128, calendar: &Calendar, now: Millis) {
        self.update(id, calendar, now, |row| self.retain_row(row, calendar, now));
    }

    /// Returns whether the row needs no [`Self::retain`] in this period. It takes no lock.
    #[inline]
    pub fn is_retained(&self, key: RowKey, now: Millis) -> bool {
        (self.read_hinted_summary(key))
            .is_some_and(|summary| summary.has_success && now < summary.end)
    }

    pub(super) fn retain_row(&self, row: &mut Row, calendar: &Calendar, now: Millis) {
        row.current.has_success = true;
        let successor = (row.resolve_anchor(calendar)).compute_successor(row.expires_at());
        self.extend_retention(row, successor.end, now);
    }

    pub(super) fn extend_retention(&self, row: &mut Row, until: Millis, now: Millis) {
        if until > row.retained_until
            && (now < row.retained_until || self.count_retained_keys(now) < self.capacity())
        {
            row.retained_until = until;
        }
    }

    /// Counts the rows that cannot be evicted. It includes those whose retention ended within the
    /// last 1/32 of a period.
    pub fn count_retained_keys(&self, now: Millis) -> usize {
        let words = self.header.retention_counts.as_flattened().iter();
        let first_interval = self.compute_interval(now + 1);
        (words.map(|word| word.load(Relaxed)))
            .filter(|word| word >> 32 >= first_interval)
            .map(|word| word as u32 as usize)
            .sum()
    }

    /// Returns the number of retained keys if it is 80% of the capacity or more, to one caller an
    /// hour.
    pub fn claim_capacity_warning(&self, now: Millis) -> Option<usize> {
        let is_high = |key_count: &usize| 5 * key_count >= 4 * self.capacity();
        let key_count = is_high(&self.row_count()).then(|| self.count_retained_keys(now));
        let key_count = key_count.filter(is_high)?;
        let claim = |warned_at: Millis| (now.abs_diff(warned_at) >= HOUR).then_some(now);
        (self.header.warned_at.try_update(Relaxed, Relaxed, claim))
            .ok()
            .map(|_| key_count)
    }

    /// Counts the keys with usage in a running period. It is an estimate above `SAMPLE_SIZE` rows.
    pub fn count_live_keys(&self, now: Millis) -> usize {
        let row_count = self.row_count();
        let sample_size = row_count.min(SAMPLE_SIZE);
        let live_rows = (0..sample_size).filter(|&step| {
            let summary = self.peek_summary(step * row_count / sample_size);
            summary.used > 0 && now < summary.end
        });
        live_rows.count() * row_count / sample_size.max(1)
    }

    /// The number of rows that were evicted with usage in a running period.
    pub fn live_evictions(&self) -> u64 {
        self.header.live_evictions.load(Relaxed)
    }

    /// The number of rows that were evicted although they had a successful response.
    pub fn loss_count(&self) -> u64 {
        self.header.loss_count.load(Relaxed)
    }

    /// Moves one row in the histogram. A time of 0 is not counted.
    pub(super) fn count_retention(&self, old_until: Millis, new_until: Millis) {
        let [old, new] = [old_until, new_until].map(|until| self.compute_interval(until));
        let words = self.header.retention_counts.as_flattened();
        let update = |interval: u64, compute: fn(u64, u64) -> Option<u64>| {
            let word = &words[interval as usize % words.len()];
            if old != new && interval != 0 {
                let _ = word.try_update(Relaxed, Relaxed, |value| compute(value, interval << 32));
            }
        };
        update(new, |value, empty| {
            Some(
                if value >> 32 == empty >> 32 {
                    value
                } else {
                    empty
                } + 1,
            )
        });
        update(old, |value, empty| {
            (value >> 32 == empty >> 32 && value > empty).then(|| value - 1)
        });
    }

    fn compute_interval(&self, time: Millis) -> u64 {
        time.div_ceil(self.unit.max_length() / INTERVALS_PER_PERIOD as u64)
    }
}
