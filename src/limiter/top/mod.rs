//! Tracks the keys with the highest request rates over about the last minute, in fixed memory, and
//! ranks them by their current rates.
//!
//! Each key maps to one set of 8 ways. A key that is not in its set replaces the way with the
//! lowest `count` with probability `weight / (count + weight)`. A frequent key therefore enters
//! quickly, and a flood of infrequent keys replaces only other infrequent keys. Processes share the
//! table without a lock. A race can lose or misattribute a few counts, which is within the sampling
//! error.

mod sampler;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

pub use sampler::{Sample, Sampler};

use super::key::Fingerprint;
use super::key_name::{KeyName, NameCell};
use super::time::{Millis, SECOND};

const SET_COUNT: usize = 128;
const WAYS: usize = 8;
/// A window is the current period and the two previous ones.
const PERIODS_PER_WINDOW: usize = 3;
/// 50 to 75 seconds. It decides which keys are tracked.
const LONG_WINDOW: usize = 0;
/// 8 to 12 seconds.
const SHORT_WINDOW: usize = 1;
/// The length of a period in each window.
const PERIOD_LENGTHS: [Millis; 2] = [25 * SECOND, 4 * SECOND];
const PERIOD_COUNT: usize = PERIOD_LENGTHS.len() * PERIODS_PER_WINDOW;

/// Returns the indices of the periods of `window`.
fn get_periods(window: usize) -> Range<usize> {
    window * PERIODS_PER_WINDOW..(window + 1) * PERIODS_PER_WINDOW
}

crate::shared_struct! {
    struct Set {
        keys: [AtomicU64; WAYS],
        counts: [[AtomicU32; WAYS]; PERIOD_COUNT],
        /// A bit mask of the ways whose name has been written.
        named_mask: AtomicU32,
    }
}

crate::shared_struct! {
    /// The heavy-hitter table. All-zero memory is empty.
    pub struct TopKeys {
        /// For each period, the time of its first sample plus 1, or 0 if it has no sample.
        period_starts: [AtomicU64; PERIOD_COUNT],
        sets: [Set; SET_COUNT],
        names: [[NameCell; WAYS]; SET_COUNT],
    }
}

#[derive(Debug)]
pub struct HeavyHitter {
    pub name: KeyName,
    /// The rate in the short window.
    pub per_second: f64,
    /// The rate in the long window.
    pub average_per_second: f64,
}

impl TopKeys {
    /// Adds `sample` to the count of `key`. `make_name` is called only if the name is not stored
    /// yet, and `key` either takes an empty way or is already in its set.
    pub fn add_sample(
        &self,
        key: Fingerprint,
        sample: Sample,
        now: Millis,
        make_name: impl FnOnce() -> KeyName,
    ) {
        let periods = [LONG_WINDOW, SHORT_WINDOW].map(|window| self.rotate_period(window, now));
        let set_index = key.to_index(SET_COUNT);
        let set = &self.sets[set_index];
        let existing_way = (set.keys.iter()).position(|other| other.load(Relaxed) == key.bits());
        let Some((way, needs_name)) = existing_way
            .map(|way| (way, true))
            .or_else(|| set.try_replace_min(key, sample))
        else {
            return;
        };
        for period in periods {
            set.counts[period][way].fetch_add(sample.weight, Relaxed);
        }
        if needs_name && set.named_mask.load(Relaxed) & 1 << way == 0 {
            make_name().write(&self.names[set_index][way], key);
            set.named_mask.fetch_or(1 << way, Relaxed);
        }
    }

    /// Returns up to `count` keys, by descending current rate, and then by descending average rate.
    pub fn list_heavy_hitters(&self, count: usize, now: Millis) -> Vec<HeavyHitter> {
        let windows = [SHORT_WINDOW, LONG_WINDOW].map(|window| {
            let get_start = |period| self.get_period_start(period, now);
            let periods =
                Vec::from_iter(get_periods(window).filter(|&period| get_start(period).is_some()));
            let earliest_start = get_periods(window)
                .filter_map(get_start)
                .min()
                .unwrap_or(now);
            (
                periods,
                now.saturating_sub(earliest_start).max(SECOND) as f64 / SECOND as f64,
            )
        });
        let compute_rates = |set: &Set, way| {
            (windows.each_ref()).map(|(periods, seconds)| {
                set.sum_counts(way, periods.iter().copied()) as f64 / seconds
            })
        };
        let ways = (0..SET_COUNT).flat_map(|set_index| (0..WAYS).map(move |way| (set_index, way)));
        let mut ways: Vec<_> = ways
            .map(|(set_index, way)| (compute_rates(&self.sets[set_index], way), set_index, way))
            .filter(|&([_, average_per_second], ..)| average_per_second > 0.0)
            .collect();
        ways.sort_by(|(left, ..), (right, ..)| right.partial_cmp(left).expect("rates are finite"));
        let keys =
            ways.into_iter()
                .filter_map(|([per_second, average_per_second], set_index, way)| {
                    let name = self.read_name(set_index, way)?;
                    Some(HeavyHitter {
                        name,
                        per_second,
                        average_per_second,
                    })
                });
        keys.take(count).collect()
    }

    /// Finds the name with this `id` by scanning the whole table.
    pub fn find_name(&self, id: u128) -> Option<KeyName> {
        let mut ways =
            (0..SET_COUNT).flat_map(|set_index| (0..WAYS).map(move |way| (set_index, way)));
        ways.find_map(|(set_index, way)| {
            let may_match = KeyName::may_have_id(&self.names[set_index][way], id);
            may_match
                .then(|| self.read_name(set_index, way))?
                .filter(|name| name.id == id)
        })
    }

    fn read_name(&self, set_index: usize, way: usize) -> Option<KeyName> {
        let set = &self.sets[set_index];
        let name = KeyName::read(
            &self.names[set_index][way],
            Fingerprint::from_hash(set.keys[way].load(Relaxed)),
        );
        if name.is_none() {
            // After a race, the bit may refer to another key's name. Clear it so that the next
            // sample rewrites the name.
            set.named_mask.fetch_and(!(1 << way), Relaxed);
        }
        name
    }

    /// Returns the time of the first sample of `period`, or `None` if that period has expired.
    fn get_period_start(&self, period: usize, now: Millis) -> Option<Millis> {
        let start = self.period_starts[period].load(Relaxed).checked_sub(1)?;
        let length = PERIOD_LENGTHS[period / PERIODS_PER_WINDOW];
        ((now / length).abs_diff(start / length) < PERIODS_PER_WINDOW as u64).then_some(start)
    }

    /// Returns the index of the current period of `window`. Its first sample clears the expired
    /// counts, and in the long window `named_mask` too, because labels can change.
    fn rotate_period(&self, window: usize, now: Millis) -> usize {
        let current = get_periods(window).start
            + (now / PERIOD_LENGTHS[window]) as usize % PERIODS_PER_WINDOW;
        if self.get_period_start(current, now).is_none() {
            if window == LONG_WINDOW {
                (self.sets.iter()).for_each(|set| set.named_mask.store(0, Relaxed));
            }
            for period in
                get_periods(window).filter(|&period| self.get_period_start(period, now).is_none())
            {
                let start = if period == current { now + 1 } else { 0 };
                if self.period_starts[period].swap(start, Relaxed) != 0 {
                    let counts = self.sets.iter().flat_map(|set| &set.counts[period]);
                    counts.for_each(|count| count.store(0, Relaxed));
                }
            }
        }
        current
    }
}

impl Set {
    fn sum_counts(&self, way: usize, periods: impl Iterator<Item = usize>) -> u64 {
        periods
            .map(|period| u64::from(self.counts[period][way].load(Relaxed)))
            .sum()
    }

    /// Replaces the way with the lowest count by `key`, with probability
    /// `weight / (count + weight)`. Returns the way, and whether it was empty.
    fn try_replace_min(&self, key: Fingerprint, sample: Sample) -> Option<(usize, bool)> {
        let (count, way) = (0..WAYS)
            .map(|way| (self.sum_counts(way, get_periods(LONG_WINDOW)), way))
            .min()?;
        let weight = u64::from(sample.weight);
        if u64::from(sample.random) % (count + weight) >= weight {
            return None;
        }
        self.keys[way].store(key.bits(), Relaxed);
        self.named_mask.fetch_and(!(1 << way), Relaxed);
        (self.counts.iter()).for_each(|counts| counts[way].store(0, Relaxed));
        Some((way, count == 0))
    }
}
