//! Forced charges and refunds in a sliding window.
//!
//! A refund must not let later requests inherit the timestamps of the refunded permits, or they
//! would expire early. Whole batches are therefore removed at the reservation's position in the
//! ring. A remainder below the batch size is subtracted from the newest batch, and accumulated in
//! `PartialRefunds` until the remainders add up to a whole batch.

use super::batches::Batches;
use super::rebatch::REBATCHING;
use super::ring::MAX_RING_LEN;
use super::{LiveUsage, Window};
use crate::limiter::atomics::AtomicU128;
use crate::limiter::entry::{Entry, Header, State, Status};
use crate::limiter::key::Fingerprint;
use crate::limiter::permits::Permits;
use crate::limiter::table::Table;
use crate::limiter::time::{Millis, elapsed_since, signed_difference};

/// Usage saturates at this value, which exceeds `100 * Window::MAX_LIMIT`.
const MAX_USAGE: Permits = 1 << 34;

impl Window {
    /// Returns the state with `cost` added regardless of the limit, or `None` if `entry` has
    /// changed.
    pub(in crate::limiter) fn force_charge(
        &self,
        entry: Option<&Entry>,
        cost: Permits,
        now: Millis,
    ) -> Option<State> {
        let Some(live_usage) = self.load_live_usage(entry, now) else {
            let cost = cost.min(MAX_USAGE);
            return Some(
                Batches::with_single_timestamp(
                    now,
                    cost,
                    self.double_until_fits(self.min_batch_size, cost),
                )
                .pack(),
            );
        };
        let headroom = MAX_USAGE.saturating_sub(Batches::unpack(live_usage.state).usage());
        self.add_permits(live_usage, cost.min(headroom), now)
    }

    /// Returns the timestamp of the charge that produced `state`. It is later than `now` if another
    /// worker's clock is ahead.
    #[inline]
    pub(in crate::limiter) fn charge_time(state: State, now: Millis) -> Millis {
        now.wrapping_add_signed(
            signed_difference(now, Batches::unpack(state).newest_timestamp).max(0),
        )
    }

    /// Refunds the `cost` most recently charged permits.
    #[inline]
    pub(in crate::limiter) fn refund(&self, entry: &Entry, cost: Permits) -> State {
        self.remove_newest_permits(entry, Batches::unpack(entry.header.state()), cost)
    }

    #[inline]
    fn remove_newest_permits(
        &self,
        entry: &Entry,
        mut batches: Batches,
        mut cost: Permits,
    ) -> State {
        while cost >= batches.open_permits {
            let Some(ring) = entry.ring.filter(|_| batches.closed_count > 0) else {
                return 0;
            };
            cost -= batches.open_permits;
            let age = self.get_batch_age(ring, batches, batches.closed_count - 1);
            batches = Batches {
                newest_timestamp: batches.newest_timestamp.wrapping_sub(age),
                open_permits: batches.size.get(),
                write_index: self.timestamp_width.index_before(batches.write_index, 1),
                closed_count: batches.closed_count - 1,
                ..batches
            };
        }
        batches.open_permits -= cost;
        batches.pack()
    }

    /// Refunds up to `permits` that were charged at `charged_at`, unless they have expired.
    pub(in crate::limiter) fn refund_reservation(
        &self,
        (table, direct_word): (&Table, Option<&AtomicU128>),
        key: Fingerprint,
        charged_at: Millis,
        permits: Permits,
        now: Millis,
    ) {
        if elapsed_since(charged_at, now) >= self.length() {
            return;
        }
        let mut remaining_permits = permits;
        while remaining_permits > 0
            && let Some(entry) = table.find(key)
            && let Some(live_usage) = self.load_live_usage(Some(&entry), now)
        {
            let batches = Batches::unpack(live_usage.state);
            let min_age_ms = signed_difference(charged_at, batches.newest_timestamp);
            if min_age_ms <= 0 || batches.write_index == REBATCHING {
                let next_state = self.remove_newest_permits(&entry, batches, remaining_permits);
                remaining_permits = entry
                    .update(Status::Admitted, next_state)
                    .map_or(remaining_permits, |_| 0);
            } else {
                remaining_permits = self.refund_closed_batches(
                    direct_word,
                    key,
                    live_usage,
                    min_age_ms as Millis,
                    remaining_permits,
                );
            }
        }
    }

    /// Performs one step of a refund of `permits` that were charged `min_age_ms` before the newest
    /// timestamp. Returns the number of permits still to refund.
    #[inline(never)]
    fn refund_closed_batches(
        &self,
        direct_word: Option<&AtomicU128>,
        key: Fingerprint,
        live_usage: LiveUsage,
        min_age_ms: Millis,
        permits: Permits,
    ) -> Permits {
        let batches = Batches::unpack(live_usage.state);
        let size = batches.size.get();
        let eligible_count = self.count_older_batches(live_usage, min_age_ms);
        if eligible_count == 0 {
            // The reservation's batch has expired, so the remaining usage belongs to other
            // requests.
            return if live_usage.entry.is_unchanged() {
                0
            } else {
                permits
            };
        }
        if permits >= size {
            let batch_count = (permits / size).min(eligible_count.into());
            let is_removed = self.remove_closed(live_usage, eligible_count, batch_count as u32, 0);
            return permits - if is_removed { batch_count * size } else { 0 };
        }

        // `newest_timestamp` validates the partial refunds, so it must be in the past, where it
        // cannot recur.
        let direct_word = direct_word
            .filter(|_| live_usage.idle_ms > 0)
            .map(|direct_word| Entry::read(direct_word, None));
        let pending = direct_word.and_then(|direct_word| {
            PartialRefunds::read(&direct_word, key, batches.newest_timestamp)
        });
        let mut partial_refunds = PartialRefunds {
            permits: permits + pending.map_or(0, |pending| pending.permits),
            min_age_ms: pending.map_or(min_age_ms, |pending| pending.min_age_ms.min(min_age_ms)),
        };
        let eligible_count = self.count_older_batches(live_usage, partial_refunds.min_age_ms);
        if partial_refunds.permits >= size && eligible_count > 0 {
            // Write the remainder first, so that two processes cannot consume the same partial
            // refunds.
            partial_refunds.permits = (partial_refunds.permits - size).min(size - 1);
            let written_entry = direct_word.and_then(|direct_word| {
                partial_refunds.write(&direct_word, key, batches.newest_timestamp)
            });
            let is_removed = written_entry.is_some()
                && self.remove_closed(live_usage, eligible_count, 1, size - permits);
            return if is_removed { 0 } else { permits };
        }
        let next_state = self.remove_newest_permits(live_usage.entry, batches, permits);
        if live_usage
            .entry
            .update(Status::Admitted, next_state)
            .is_none()
        {
            return permits;
        }
        let newest_timestamp = Batches::unpack(next_state).newest_timestamp;
        let rewind_ms = signed_difference(newest_timestamp, batches.newest_timestamp) as Millis;
        if let Some((direct_word, min_age_ms @ 1..)) =
            direct_word.zip(partial_refunds.min_age_ms.checked_sub(rewind_ms))
        {
            PartialRefunds {
                min_age_ms,
                ..partial_refunds
            }
            .write(&direct_word, key, newest_timestamp);
        }
        0
    }

    /// Counts the closed batches that were opened at least `min_age_ms` before the newest
    /// timestamp.
    fn count_older_batches(&self, live_usage: LiveUsage, min_age_ms: Millis) -> u32 {
        let batches = Batches::unpack(live_usage.state);
        let is_old_enough =
            |&index: &u32| self.get_batch_age(live_usage.ring, batches, index) >= min_age_ms;
        (0..batches.closed_count).take_while(is_old_enough).count() as u32
    }

    /// Removes the newest `count` of the `eligible_count` oldest closed batches, and adds
    /// `readded_permits` to the open batches. Returns false if the entry has changed.
    ///
    /// A header update can only drop the oldest batches, so their timestamps are then shifted over
    /// those of the removed batches. A process that is killed in between leaves timestamps that are
    /// too late, never too early.
    fn remove_closed(
        &self,
        live_usage: LiveUsage,
        eligible_count: u32,
        count: u32,
        readded_permits: Permits,
    ) -> bool {
        let batches = Batches::unpack(live_usage.state);
        let timestamps: [Millis; MAX_RING_LEN] = std::array::from_fn(|index| {
            let age = self.get_batch_age(live_usage.ring, batches, index as u32);
            batches.newest_timestamp.wrapping_sub(age)
        });
        let next_state = Batches {
            closed_count: batches.closed_count - count,
            open_permits: batches.open_permits + readded_permits,
            ..batches
        };
        if live_usage
            .entry
            .update(Status::Admitted, next_state.pack())
            .is_none()
        {
            return false;
        }
        for index in count..eligible_count {
            let (old, new) = (
                timestamps[index as usize],
                timestamps[(index - count) as usize],
            );
            if !self.timestamp_width.replace_timestamp(
                live_usage.ring,
                self.get_ring_index(batches, index),
                old,
                new,
            ) {
                break;
            }
        }
        true
    }
}

/// Refunds that were subtracted from a key's newest batches although their permits were in closed
/// batches.
///
/// They are stored in the key's direct word, where another key may overwrite them. The only effect
/// is that some permits keep an earlier timestamp.
#[derive(Clone, Copy)]
struct PartialRefunds {
    permits: Permits,
    /// The minimum age of these permits, relative to the newest timestamp.
    min_age_ms: Millis,
}

impl PartialRefunds {
    const FIELD_MASK: u64 = (1 << 26) - 1;

    /// Returns `None` if `direct_word` belongs to another key, or if `key` has since opened a
    /// batch, whose timestamp is already correct.
    fn read(direct_word: &Entry, key: Fingerprint, newest_timestamp: Millis) -> Option<Self> {
        let state = direct_word.header.state();
        (direct_word.header.matches_key(key) && state as u32 == newest_timestamp as u32).then_some(
            Self {
                permits: (state >> 32) as u64 & Self::FIELD_MASK,
                min_age_ms: (state >> 58) as u64,
            },
        )
    }

    fn write<'m>(
        self,
        direct_word: &Entry<'m>,
        key: Fingerprint,
        newest_timestamp: Millis,
    ) -> Option<Entry<'m>> {
        let [permits, min_age_ms] =
            [self.permits, self.min_age_ms].map(|field| State::from(field.min(Self::FIELD_MASK)));
        let state = min_age_ms << 58 | permits << 32 | State::from(newest_timestamp as u32);
        direct_word.replace(Header::new(key.signature(), Status::Admitted, state))
    }
}
