//! Changes a key's batch size after its limit has changed or its usage has exceeded the ring's
//! capacity.

use super::Window;
use super::batches::{BatchSize, Batches};
use super::ring::MAX_RING_LEN;
use crate::limiter::entry::{Entry, REBATCH, State};
use crate::limiter::permits::Permits;
use crate::limiter::time::{Millis, TIMESTAMP_MASK};

/// A sentinel `write_index`: the ring is being rewritten.
pub(super) const REBATCHING: u32 = 31;

/// Returns a sentinel next state, which requests a rebatch to `size` before the charge.
pub(super) fn request_rebatch(size: BatchSize) -> State {
    REBATCH | State::from(size.0)
}

impl Window {
    /// Chooses the batch size for a key whose batches have `size` and whose usage will be `usage`.
    ///
    /// A new batch that starts inside an old batch inherits its timestamp, which is too early. So
    /// `size` is kept while it is valid, and a multiple or divisor of `size` is preferred
    /// otherwise.
    #[inline]
    pub(super) fn choose_batch_size(&self, size: BatchSize, usage: Permits) -> BatchSize {
        match size == self.min_batch_size && usage <= self.limit.into() {
            true => size,
            false => self.choose_batch_size_slow(size, usage),
        }
    }

    fn choose_batch_size_slow(&self, size: BatchSize, usage: Permits) -> BatchSize {
        if usage > self.limit.into() {
            return self.double_until_fits(size, usage);
        }
        let is_within_max_size = |size: &BatchSize| size.get() <= self.max_batch_size.into();
        if is_within_max_size(&size) && self.can_store(size, usage) {
            return size;
        }
        let mut candidate_sizes = (self.min_batch_size.0..)
            .map(BatchSize)
            .take_while(is_within_max_size);
        let is_aligned = |new_size: &BatchSize| {
            size.max(*new_size)
                .get()
                .is_multiple_of(size.min(*new_size).get())
        };
        candidate_sizes
            .find(is_aligned)
            .unwrap_or(self.min_batch_size)
    }

    pub(super) fn double_until_fits(&self, mut size: BatchSize, usage: Permits) -> BatchSize {
        while !self.can_store(size, usage) {
            size = size.double_size();
        }
        size
    }

    /// Executes a [`request_rebatch`]. Each new batch takes the timestamp of its first permit.
    ///
    /// The ring cannot be replaced atomically, so all permits are first collapsed into open batches
    /// with timestamp `now`, which need no ring. The usage is thus preserved if this process is
    /// killed or loses a race.
    #[cold]
    pub(in crate::limiter) fn rebatch(&self, entry: &Entry, rebatch_request: State, now: Millis) {
        let Some(live_usage) = self.load_live_usage(Some(entry), now) else {
            return;
        };
        let (old_batches, size) = (
            Batches::unpack(live_usage.state),
            BatchSize(rebatch_request as u8),
        );
        let (usage, status) = (old_batches.usage(), entry.header.status());
        if !self.can_store(size, usage) {
            return;
        }
        if old_batches.closed_count == 0 {
            entry.update(
                status,
                Batches::with_single_timestamp(old_batches.newest_timestamp, usage, size).pack(),
            );
            return;
        }
        let closed_count = (usage - 1) / size.get();
        let timestamps: [Millis; MAX_RING_LEN] = std::array::from_fn(|index| {
            let first_permit = closed_count.min(index as u64) * size.get();
            let old_index = (first_permit / old_batches.size.get()) as u32;
            old_batches
                .newest_timestamp
                .wrapping_sub(self.get_batch_age(live_usage.ring, old_batches, old_index))
        });

        let collapsed = Batches {
            write_index: REBATCHING,
            ..Batches::with_single_timestamp(now & TIMESTAMP_MASK, usage, size)
        };
        let Some(mut entry) = entry.update(status, collapsed.pack()) else {
            return;
        };
        let signature = entry.header.signature();
        loop {
            // Other processes may concurrently charge or refund permits in the open batches.
            let current = Batches::unpack(entry.header.state());
            let normalized = Batches {
                open_permits: usage,
                ..current
            };
            let owns_rebatch =
                entry.header.signature() == signature && normalized.pack() == collapsed.pack();
            if !owns_rebatch || current.open_permits == 0 {
                return;
            }
            let closed_count = closed_count.min((current.open_permits - 1) / size.get());
            let rebatched = Batches {
                newest_timestamp: timestamps[closed_count as usize],
                open_permits: current.open_permits - closed_count * size.get(),
                size,
                write_index: closed_count as u32,
                closed_count: closed_count as u32,
            };
            let publish_timestamp = |ring_index| {
                self.timestamp_width.publish_timestamp(
                    &entry,
                    live_usage.ring,
                    ring_index,
                    timestamps[ring_index as usize],
                )
            };
            if (0..closed_count as u32).all(publish_timestamp)
                && entry.update(status, rebatched.pack()).is_some()
            {
                return;
            }
            entry = entry.reload();
        }
    }
}
