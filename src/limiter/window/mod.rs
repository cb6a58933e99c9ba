//! The sliding window, implemented as a ring buffer of batches.
//!
//! Permits are grouped in batches of equal size. A batch takes the timestamp of its first permit
//! and expires one window length later. Every counted permit was therefore acquired within the
//! window, so a compliant client is never refused. At most one batch spans the start of a window,
//! so every window admits fewer than `limit + batch_size` permits.

mod batches;
mod rebatch;
mod ring;
mod settle;

use self::batches::{BatchSize, Batches};
use self::rebatch::{REBATCHING, request_rebatch};
use self::ring::TimestampWidth;
use super::algorithm::{Algorithm, EvictionWeight};
use super::entry::{Entry, Ring, State};
use super::permits::{Decision, Permits, Usage};
use super::time::{DAY, Millis, elapsed_since};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    length: u32,
    limit: u32,
    /// The smallest batch size with `size * ring_len >= limit`.
    min_batch_size: BatchSize,
    /// The largest batch size that keeps the overshoot within 5% (narrow timestamps) or 10% (wide
    /// ones).
    max_batch_size: u32,
    timestamp_width: TimestampWidth,
}

impl Window {
    pub const MAX_LIMIT: u32 = 100_000_000;
    pub const MIN_LENGTH: Millis = 100;
    pub const MAX_LENGTH: Millis = 31 * DAY;

    /// Allows `limit` permits in any interval of `length`. Both arguments are clamped to their
    /// bounds.
    #[inline]
    pub fn new(limit: u32, length: Millis) -> Self {
        let limit = limit.min(Self::MAX_LIMIT);
        let length = length.clamp(Self::MIN_LENGTH, Self::MAX_LENGTH);
        let timestamp_width = TimestampWidth::for_window(length);
        let (min_size, max_size) = match timestamp_width {
            TimestampWidth::Narrow => (
                limit.div_ceil(TimestampWidth::Narrow.ring_len()),
                limit.div_ceil(20),
            ),
            TimestampWidth::Wide => (
                limit.div_ceil(TimestampWidth::Wide.ring_len()),
                limit.div_ceil(10),
            ),
        };
        Self {
            length: length as u32,
            limit,
            min_batch_size: BatchSize::round_up_from(min_size),
            max_batch_size: max_size.clamp(1, BatchSize::LARGEST_EXACT.get() as u32),
            timestamp_width,
        }
    }

    #[inline]
    pub fn with_limit(&self, limit: u32) -> Self {
        Self::new(limit, self.length())
    }

    #[inline]
    pub fn limit(&self) -> u32 {
        self.limit
    }

    #[inline]
    pub fn length(&self) -> Millis {
        self.length.into()
    }

    /// Lists the unexpired batches, oldest first. The result is valid only if
    /// `entry.is_unchanged()` afterwards.
    pub(super) fn list_batches(&self, entry: &Entry, now: Millis) -> Vec<Usage> {
        let batches = Batches::unpack(entry.header.state());
        let Some(ring) = entry.ring else {
            return Vec::new();
        };
        let idle_ms = elapsed_since(batches.newest_timestamp, now);
        (0..=batches.closed_count)
            .map(|index| Usage {
                permits: match index < batches.closed_count {
                    true => batches.size.get(),
                    false => batches.open_permits,
                },
                ttl_ms: self
                    .length()
                    .saturating_sub(idle_ms + self.get_batch_age(ring, batches, index)),
            })
            .filter(|batch| batch.permits > 0 && batch.ttl_ms > 0)
            .collect()
    }

    pub(super) fn is_valid_state(&self, state: State) -> bool {
        let batches = Batches::unpack(state);
        batches.open_permits == 0
            || (BatchSize(1)..=BatchSize::MAX).contains(&batches.size)
                && (batches.write_index < self.timestamp_width.ring_len()
                    || batches.write_index == REBATCHING && batches.closed_count == 0)
                && self.can_store(batches.size, batches.usage())
    }

    /// Returns whether `usage` is representable with batches of `size`.
    #[inline]
    fn can_store(&self, size: BatchSize, usage: Permits) -> bool {
        usage
            <= size
                .max_open_permits()
                .min(size.get() * Permits::from(self.timestamp_width.ring_len()))
    }

    #[inline]
    fn decide_without_usage(&self, cost: Permits, now: Millis) -> (Decision, State) {
        let limit = self.limit.into();
        if cost > limit {
            return (Decision::refuse(limit, 0, cost, self.length()), 0);
        }
        let reset_ms = if cost == 0 { 0 } else { self.length() };
        (
            Decision::allow(limit, cost, reset_ms),
            Batches::with_single_timestamp(now, cost, self.min_batch_size).pack(),
        )
    }

    /// Returns the unexpired usage of `entry`, or `None` if there is none.
    #[inline(always)]
    fn load_live_usage<'e>(
        &self,
        entry: Option<&'e Entry<'e>>,
        now: Millis,
    ) -> Option<LiveUsage<'e>> {
        let (entry, ring) = (entry?, entry?.ring?);
        let mut state = entry.header.state();
        let idle_ms = elapsed_since(Batches::unpack(state).newest_timestamp, now);
        if idle_ms >= self.length() || Batches::unpack(state).open_permits == 0 {
            return None;
        }
        loop {
            let oldest_age_ms = idle_ms + self.get_batch_age(ring, Batches::unpack(state), 0);
            if oldest_age_ms < self.length() {
                return Some(LiveUsage {
                    entry,
                    ring,
                    state,
                    idle_ms,
                    oldest_age_ms,
                });
            }
            state = Batches::drop_oldest(state);
        }
    }

    /// Returns the time until enough batches have expired that `usage + cost <= limit`.
    #[inline(never)]
    fn compute_wait(&self, ring: &Ring, state: State, cost: Permits, idle_ms: Millis) -> Millis {
        let batches = Batches::unpack(state);
        let Some(max_usage) = Permits::from(self.limit).checked_sub(cost) else {
            return self.length();
        };
        let last_expiring_index = (batches.usage() - max_usage - 1) / batches.size.get();
        self.length()
            .saturating_sub(idle_ms + self.get_batch_age(ring, batches, last_expiring_index as u32))
    }

    /// Returns `newest_timestamp` minus the timestamp of batch `index`, where 0 is the oldest.
    #[inline]
    fn get_batch_age(&self, ring: &Ring, batches: Batches, index: u32) -> Millis {
        if index >= batches.closed_count {
            return 0;
        }
        self.timestamp_width.read_age(
            ring,
            self.get_ring_index(batches, index),
            batches.newest_timestamp,
        )
    }

    /// Returns the ring index of the timestamp of closed batch `index`, where 0 is the oldest.
    #[inline]
    fn get_ring_index(&self, batches: Batches, index: u32) -> u32 {
        self.timestamp_width
            .index_before(batches.write_index, batches.closed_count - index)
    }

    /// Returns the state with `cost` added, or `None` if the entry has changed.
    #[inline]
    fn add_permits(&self, live_usage: LiveUsage, cost: Permits, now: Millis) -> Option<State> {
        let batches = Batches::unpack(live_usage.state);
        if cost == 0 {
            return Some(live_usage.state);
        }
        let size = self.choose_batch_size(batches.size, batches.usage() + cost);
        if size != batches.size {
            return Some(request_rebatch(size));
        }
        let (size, open_permits) = (size.get(), batches.open_permits + cost);
        // If `cost > limit`, the key must be refused for a full window, so no part of `cost` may
        // join a batch with an older timestamp.
        let filled_count = match cost > self.limit.into() {
            true => batches.open_permits / size,
            false => batches.open_permits.div_ceil(size),
        };
        if live_usage.idle_ms == 0 || open_permits <= filled_count * size {
            return Some(
                Batches {
                    open_permits,
                    ..batches
                }
                .pack(),
            );
        }

        let mut write_index = batches.write_index;
        if write_index == REBATCHING {
            // Abort the concurrent rebatch, so that two processes do not write the same ring
            // indices.
            let state = Batches {
                write_index: 0,
                ..batches
            }
            .pack();
            live_usage
                .entry
                .update(live_usage.entry.header.status(), state);
            return None;
        }
        for _ in 0..filled_count {
            let is_published = self.timestamp_width.publish_timestamp(
                live_usage.entry,
                live_usage.ring,
                write_index,
                batches.newest_timestamp,
            );
            is_published.then_some(())?;
            write_index = (write_index + 1) % self.timestamp_width.ring_len();
        }
        let next_state = Batches {
            newest_timestamp: now,
            open_permits: open_permits - filled_count * size,
            write_index,
            closed_count: batches.closed_count + filled_count as u32,
            ..batches
        };
        Some(next_state.pack())
    }
}

/// An entry with unexpired usage.
#[derive(Clone, Copy)]
struct LiveUsage<'e> {
    entry: &'e Entry<'e>,
    ring: &'e Ring,
    /// The entry's state without its expired batches.
    state: State,
    /// The age of the newest batch.
    idle_ms: Millis,
    oldest_age_ms: Millis,
}

impl Algorithm for Window {
    #[inline(always)]
    fn decide(
        &self,
        entry: Option<&Entry>,
        cost: Permits,
        now: Millis,
    ) -> Option<(Decision, State)> {
        let Some(live_usage) = self.load_live_usage(entry, now) else {
            return Some(self.decide_without_usage(cost, now));
        };
        let batches = Batches::unpack(live_usage.state);
        let (limit, usage) = (self.limit.into(), batches.usage());
        if usage.saturating_add(cost) > limit {
            let wait_ms =
                self.compute_wait(live_usage.ring, live_usage.state, cost, live_usage.idle_ms);
            let decision = Decision::refuse(limit, usage, cost, wait_ms);
            return live_usage
                .entry
                .is_unchanged()
                .then_some((decision, live_usage.state));
        }
        let next_state = self.add_permits(live_usage, cost, now)?;
        let reset_ms = self.length() - live_usage.oldest_age_ms;
        Some((Decision::allow(limit, usage + cost, reset_ms), next_state))
    }

    /// Applies when `cost` fits the open batch and no batch has expired.
    #[inline(always)]
    fn try_fast_path(
        &self,
        entry: &Entry,
        cost: Permits,
        now: Millis,
    ) -> Option<(Decision, State)> {
        let state = entry.header.state();
        let batches = Batches::unpack_exact(state, self.min_batch_size)?;
        let idle_ms = elapsed_since(batches.newest_timestamp, now);
        let oldest_age_ms = idle_ms + self.get_batch_age(entry.ring?, batches, 0);
        let (limit, usage) = (self.limit.into(), batches.usage().checked_add(cost)?);
        let fits_open_batch =
            batches.open_permits + cost <= self.min_batch_size.get() || idle_ms == 0;
        (usage <= limit
            && fits_open_batch
            && batches.open_permits > 0
            && oldest_age_ms < self.length())
        .then(|| {
            let decision = Decision::allow(limit, usage, self.length() - oldest_age_ms);
            (decision, Batches::add_open(state, cost))
        })
    }

    #[inline(always)]
    fn locate_charge(&self, state: State, now: Millis) -> (Millis, u64) {
        (Self::charge_time(state, now), 0)
    }

    /// Does not read the ring, so the usage may include expired batches.
    #[inline]
    fn compute_weight(&self, state: State, now: Millis, _: u64) -> EvictionWeight {
        let batches = Batches::unpack(state);
        let idle_ms = elapsed_since(batches.newest_timestamp, now);
        let is_live = idle_ms < self.length() && batches.open_permits > 0;
        EvictionWeight::new(if is_live { batches.usage() } else { 0 }, idle_ms)
    }
}
