//! Encodes a ledger entry as words of shared memory. Every bit pattern decodes to a valid entry.

use super::refunds::{MAX_REFUNDS, Refund};
use super::{Batch, FleetUsage, LedgerEntry};
use crate::fleet::usage::limit::Limit;
use crate::fleet::usage::state::FallbackUsage;
use crate::fleet::usage::writer::Writer;
use crate::limiter::{Millis, saturate_to_u32};

const FIELD_WORDS: usize = 14;
/// A batch takes one of these words, and a refund two.
const LIST_WORDS: usize = 14;
pub const WORDS: usize = FIELD_WORDS + LIST_WORDS;

/// Masks that bound times and amounts, so that their sums cannot overflow.
const LOW_48: u64 = (1 << 48) - 1;
const LOW_60: u64 = (1 << 60) - 1;

fn pack_pair(high: u64, low: u64) -> u64 {
    u64::from(saturate_to_u32(high)) << 32 | u64::from(saturate_to_u32(low))
}

fn unpack_pair(word: u64) -> (u64, u64) {
    (word >> 32, word & u64::from(u32::MAX))
}

impl LedgerEntry {
    /// Extracts the `now` of [`Self::encode`] from the first word.
    pub fn written_at(header: u64) -> Millis {
        header & LOW_48
    }

    /// `word` reads a word by index. With `use_stored_plan`, the stored plan fields override
    /// `limit`.
    #[inline]
    pub fn decode(word: impl Fn(usize) -> u64, limit: Limit, use_stored_plan: bool) -> Self {
        let header = word(0);
        let age_to_time = |age: Millis| Self::written_at(header).saturating_sub(age);
        let (fleet_age, stable_ms) = unpack_pair(word(1));
        let (fallback_age, sent_age) = unpack_pair(word(2));
        let (fallback_permits, extra) = unpack_pair(word(4));
        let (baseline, sequence) = unpack_pair(word(6));
        let mut entry = Self {
            reported_base: word(11) & LOW_48,
            debited: word(13) & LOW_48,
            writer: Writer::from_word(word(5), sequence as u32),
            sent_at: age_to_time(sent_age),
            created_at: word(7) & LOW_48,
            reset_mark: word(8) & LOW_48,
            is_reset_deferred: header >> 63 == 1,
            fleet: FleetUsage {
                level: word(9) & LOW_60,
                at: age_to_time(fleet_age),
                stable_ms,
            },
            fallback: FallbackUsage {
                permits: fallback_permits,
                level: word(10) & LOW_60,
                at: age_to_time(fallback_age),
                baseline: baseline.checked_sub(1),
            },
            ..Self::new(match use_stored_plan {
                true => limit.with_plan_fields((word(3), extra as u32)),
                false => limit,
            })
        };
        entry.refunds.base = word(12) & LOW_48;
        let read_batch = |index: usize| {
            let (age, permits) = unpack_pair(word(index));
            let at = age_to_time(age);
            Batch { at, permits }
        };
        let mut index = FIELD_WORDS;
        for _ in 0..((header >> 60) as usize & 7).min(MAX_REFUNDS) {
            let (Batch { at, permits }, position) = (read_batch(index), word(index + 1));
            let is_sent = position >> 63 == 1;
            let position = match (entry.limit, position & LOW_48) {
                // Under another rate, the same permits take another time to leak.
                (Limit::Bucket(bucket), leaked_at) if bucket.daily_rate() != word(3) => {
                    let written_at = Self::written_at(header);
                    let stored_limit = limit.with_plan_fields((word(3), extra as u32));
                    let level = stored_limit.leak(leaked_at.saturating_sub(written_at));
                    leaked_at.min(written_at) + entry.limit.get_drain_ms(level)
                }
                (_, position) => position,
            };
            entry.refunds.items.push(Refund {
                at,
                permits,
                position,
                is_sent,
            });
            index += 2;
        }
        let lists = [
            &mut entry.confirmed,
            &mut entry.in_flight,
            &mut entry.unsent,
        ];
        for (list, shift) in lists.into_iter().zip([48, 52, 56]) {
            let end = (index + ((header >> shift) as usize & 15)).min(WORDS);
            (index..end).for_each(|index| list.add(read_batch(index)));
            index = end;
        }
        entry
    }

    /// `write` stores a word by index. The smallest batches are merged until all fit.
    #[inline]
    pub fn encode(&mut self, now: Millis, write: impl Fn(usize, u64)) {
        self.compact_batches(LIST_WORDS - 2 * self.refunds.items.len());
        let age = |at: Millis| now.saturating_sub(at);
        let lists = [&self.confirmed, &self.in_flight, &self.unsent].map(|list| list.as_slice());
        let sizes = lists[0].len()
            | lists[1].len() << 4
            | lists[2].len() << 8
            | self.refunds.items.len() << 12;
        let (amount, extra) = self.limit.to_plan_fields();
        let baseline = self.fallback.baseline.map_or(0, |baseline| baseline + 1);
        let fields: [u64; FIELD_WORDS] = [
            u64::from(self.is_reset_deferred) << 63 | (sizes as u64) << 48 | now & LOW_48,
            pack_pair(age(self.fleet.at), self.fleet.stable_ms),
            pack_pair(age(self.fallback.at), age(self.sent_at)),
            amount,
            pack_pair(self.fallback.permits, extra.into()),
            self.writer.to_word(),
            pack_pair(baseline, self.writer.sequence.into()),
            self.created_at,
            self.reset_mark,
            self.fleet.level.min(LOW_60),
            self.fallback.level.min(LOW_60),
            self.reported_base,
            self.refunds.base,
            self.debited,
        ];
        let mut index = 0;
        let mut append = |word: u64| {
            write(index, word);
            index += 1;
        };
        fields.into_iter().for_each(&mut append);
        for refund in &self.refunds.items {
            append(pack_pair(age(refund.at), refund.permits));
            append(u64::from(refund.is_sent) << 63 | refund.position.min(LOW_48));
        }
        for list in lists {
            (list.iter()).for_each(|batch| append(pack_pair(age(batch.at), batch.permits)));
        }
    }

    #[inline]
    fn compact_batches(&mut self, max_count: usize) {
        let mut lists = [&mut self.confirmed, &mut self.in_flight, &mut self.unsent];
        while lists
            .iter()
            .map(|list| list.as_slice().len())
            .sum::<usize>()
            > max_count
        {
            let pairs =
                (lists.iter_mut()).filter_map(|list| Some((list.find_smallest_pair()?, list)));
            let ((_, first), list) = pairs
                .min_by_key(|&(pair, _)| pair)
                .expect("a list has at least two batches");
            list.merge_pair(first);
        }
    }
}
