//! The replication state in a billing row, and its encoding in the row's spare words.

use crate::fleet::usage::entry::{Batch, Batches};
use crate::fleet::usage::state::FallbackUsage;
use crate::fleet::usage::writer::Writer;
use crate::limiter::billing::{PeriodUsage, Row};
use crate::limiter::{Millis, Permits, SECOND};

const LOW_48: u64 = (1 << 48) - 1;
const MAX_BATCHES: usize = 6;

/// A writer's usage in Redis, and the number of the 4-hour interval in which Redis stored it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StoredUsage {
    pub permits: Permits,
    pub interval: u16,
}

impl StoredUsage {
    fn to_word(self) -> u64 {
        u64::from(self.interval) << 48 | self.permits & LOW_48
    }

    fn from_word(word: u64) -> Self {
        Self {
            permits: word & LOW_48,
            interval: (word >> 48) as u16,
        }
    }
}

/// The state of one period, in `PeriodUsage::sync`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PeriodSync {
    pub writer: Writer,
    /// The highest sequence number that has had a reply.
    pub confirmed_sequence: u32,
    /// The part of `PeriodUsage::charged` that Redis debited, and the node confirmed.
    pub debited: Permits,
    /// The values of [`Self::count_changes`] that were sent, and confirmed.
    pub sent_changes: u64,
    pub confirmed_changes: u64,
    /// The creation time of the period in Redis, or 0.
    pub created_at: Millis,
    /// If Redis has folded the writer's record, its sum includes `confirmed`. If it has since been
    /// rolled back, the sum may include `folded`, which was `confirmed` before.
    pub confirmed: StoredUsage,
    pub folded: StoredUsage,
    /// This node's reset may have removed the records of other writers, and `Feed::Changed` has not
    /// yet told them to report again.
    pub has_unannounced_reset: bool,
}

impl PeriodSync {
    #[inline]
    pub fn decode(words: &[u64; 8]) -> Self {
        Self {
            writer: Writer::from_word(words[0], words[1] as u32),
            confirmed_sequence: (words[1] >> 32) as u32,
            debited: words[2],
            sent_changes: words[3],
            confirmed_changes: words[4],
            created_at: words[5] & LOW_48,
            confirmed: StoredUsage::from_word(words[6]),
            folded: StoredUsage::from_word(words[7]),
            has_unannounced_reset: words[5] >> 63 == 1,
        }
    }

    #[inline]
    pub fn encode(&self) -> [u64; 8] {
        [
            self.writer.to_word(),
            u64::from(self.confirmed_sequence) << 32 | u64::from(self.writer.sequence),
            self.debited,
            self.sent_changes,
            self.confirmed_changes,
            u64::from(self.has_unannounced_reset) << 63 | self.created_at,
            self.confirmed.to_word(),
            self.folded.to_word(),
        ]
    }

    /// Returns the sum of the charges and refunds that Redis has not made itself. It only grows.
    #[inline]
    pub fn count_changes(&self, period: &PeriodUsage) -> u64 {
        (period.charged.saturating_add(period.refunded)).saturating_sub(self.debited)
    }
}

/// The state of the key, in `Row::replication`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RowSync {
    /// When the node admitted its usage. It decides what another node's reset discards.
    pub history: Batches,
    pub fallback: FallbackUsage,
    /// The ID of the last credit that this node has added.
    pub credit_id: u64,
    /// The label, the plan or the anchor was changed, and Redis has not confirmed it.
    pub has_unpublished_terms: bool,
}

impl RowSync {
    #[inline]
    pub fn decode(row: &Row) -> Self {
        let words = &row.replication;
        let mut sync = Self {
            credit_id: words[13] & LOW_48,
            has_unpublished_terms: words[13] >> 63 == 1,
            ..Self::default()
        };
        for (index, word) in words[..MAX_BATCHES].iter().enumerate() {
            let low_bits = (words[MAX_BATCHES + index / 2] >> (index % 2 * 32)) as u32;
            let (at, permits) = (word >> 48 << 32 | u64::from(low_bits), word & LOW_48);
            if at >= row.previous.start {
                sync.history.add(Batch { at, permits });
            }
        }
        if words[11] >= row.current.start {
            sync.fallback = FallbackUsage {
                permits: words[9] & LOW_48,
                level: words[10] >> 4,
                at: words[11] & LOW_48,
                baseline: (words[12] & LOW_48).checked_sub(1),
            };
        }
        sync
    }

    #[inline]
    pub fn encode(&mut self, period_start: Millis, now: Millis) -> [u64; 14] {
        self.compact_history(period_start, now);
        let (mut words, fallback) = ([0; 14], self.fallback);
        for (index, batch) in self.history.as_slice().iter().enumerate() {
            words[index] = batch.at >> 32 << 48 | batch.permits.min(LOW_48);
            words[MAX_BATCHES + index / 2] |= u64::from(batch.at as u32) << (index % 2 * 32);
        }
        words[9..].copy_from_slice(&[
            fallback.permits.min(LOW_48),
            fallback.level.saturating_mul(16),
            fallback.at,
            fallback.baseline.map_or(0, |baseline| baseline + 1),
            u64::from(self.has_unpublished_terms) << 63 | self.credit_id & LOW_48,
        ]);
        words
    }

    /// Merges the adjacent batches with the lowest ratio of time gap to age, but none across
    /// `period_start`.
    fn compact_history(&mut self, period_start: Millis, now: Millis) {
        while self.history.as_slice().len() > MAX_BATCHES {
            let get_relative_gap = |[older, newer]: &[Batch; 2]| {
                let gap = ((newer.at - older.at) << 16) / (now.saturating_sub(newer.at) + SECOND);
                (older.at < period_start && newer.at >= period_start, gap)
            };
            let gaps = self
                .history
                .as_slice()
                .array_windows()
                .map(get_relative_gap);
            let (_, index) = gaps.zip(0..).min().expect("there are two batches");
            self.history.merge_pair(index);
        }
    }
}
