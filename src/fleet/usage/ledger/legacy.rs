//! Reads a ledger file of format 1, which release 0.2 wrote.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use super::Ledger;
use super::set::{EvictionMetadata, WAYS};
use crate::fleet::key::Digest;
use crate::fleet::usage::billing::{BillingEntry, LegacyUsage};
use crate::fleet::usage::entry::{Batch, Batches, FleetUsage, LedgerEntry};
use crate::fleet::usage::limit::Limit;
use crate::limiter::billing::Rows;
use crate::limiter::{MINUTE, Millis, Rule};
use crate::shared_struct;
use crate::store::Mapping;

const SETS_OFFSET: usize = 128;
const FIELD_WORDS: usize = 13;
const BATCH_WORDS: usize = 12;
/// The master waits this long in total for the locks of release 0.2's workers.
const LOCK_TIMEOUT: Duration = Duration::from_millis(200);
const LOW_48: u64 = (1 << 48) - 1;

shared_struct! {
    struct LegacySet {
        /// Odd while a process holds it.
        lock: AtomicU32,
        tags: [AtomicU32; WAYS],
        metadata: [EvictionMetadata; WAYS],
        ways: [LegacyWay; WAYS],
    }
}

shared_struct! {
    struct LegacyWay {
        digest: [AtomicU64; 2],
        fields: [AtomicU64; FIELD_WORDS],
        batches: [AtomicU64; BATCH_WORDS],
    }
}

pub struct LegacyLedger(Mapping);

impl LegacyLedger {
    /// Returns `None` unless `memory` is a ledger with this `identity`.
    pub(super) fn from_mapping(memory: Mapping, identity: u64) -> Option<Self> {
        let has_valid_size =
            (memory.size_bytes() - SETS_OFFSET).is_multiple_of(size_of::<LegacySet>());
        (has_valid_size && memory.get_ref::<AtomicU64>(0).load(Relaxed) == identity)
            .then_some(Self(memory))
    }

    /// Copies the entries into `rows` if the zone has them, and otherwise into `ledger`. Unsent
    /// permits are moved, so that the workers of release 0.2 do not send them too.
    pub fn migrate_to(&self, ledger: &Ledger, rows: Option<&Rows>, rule: &Rule, now: Millis) {
        let set_count = (self.0.size_bytes() - SETS_OFFSET) / size_of::<LegacySet>();
        let deadline = Instant::now() + LOCK_TIMEOUT;
        for set in self.0.get_slice::<LegacySet>(SETS_OFFSET, set_count) {
            let locked_value = set.lock(deadline);
            // A calendar entry stays in its way after its period has ended.
            let min_expiry = now.saturating_sub(rows.map_or(0, |_| Limit::from(rule).retention()));
            for way in (0..WAYS).filter(|&way| set.metadata[way].is_live(min_expiry)) {
                set.ways[way].migrate_to(ledger, rows, rule.into(), now);
            }
            let _ = (set.lock).compare_exchange(
                locked_value,
                locked_value.wrapping_add(1),
                Release,
                Relaxed,
            );
        }
        ledger.set_node_count(self.0.get_ref::<AtomicU64>(16).load(Relaxed));
    }
}

impl LegacySet {
    /// Acquires the lock, or steals it at `deadline`. Returns its locked value.
    fn lock(&self, deadline: Instant) -> u32 {
        let to_locked = |value: u32| value.wrapping_add(1) | 1;
        let try_lock =
            |value| (value & 1 == 0 || Instant::now() > deadline).then(|| to_locked(value));
        loop {
            match self.lock.try_update(Acquire, Relaxed, try_lock) {
                Ok(value) => return to_locked(value),
                Err(_) => std::thread::yield_now(),
            }
        }
    }
}

impl LegacyWay {
    fn migrate_to(&self, ledger: &Ledger, rows: Option<&Rows>, zone_limit: Limit, now: Millis) {
        let [high, low] = self.digest.each_ref().map(|half| half.load(Relaxed));
        let digest = Digest::from(high) << 64 | Digest::from(low);
        let fields = self.fields.each_ref().map(|word| word.load(Relaxed));
        let limit = zone_limit.with_plan_fields((fields[3], fields[4] as u32));
        let [sent, unsent] = self.take_batches(rows.is_some());
        let (created_at, reset_mark, level) =
            (fields[7] & LOW_48, fields[8] & LOW_48, fields[9] & LOW_48);
        if let (Some(rows), Limit::Calendar(calendar)) = (rows, limit) {
            let usage = LegacyUsage {
                period_end: (fields[4] >> 32) * MINUTE,
                plan: calendar.limit(),
                reset_mark,
                created_at,
                sent: sent.total(),
                unsent: unsent.total(),
                fleet_usage: level,
            };
            BillingEntry::update(rows, digest, calendar, now, |entry| entry.import(&usage));
            return rows.retain(digest, &calendar, now);
        }
        ledger.update(digest, limit, now, |entry: &mut LedgerEntry| {
            (entry.confirmed, entry.unsent) = (sent, unsent);
            (entry.created_at, entry.reset_mark) = (created_at, reset_mark);
            entry.fleet = FleetUsage {
                level,
                at: (fields[0] & LOW_48).saturating_sub(fields[1] >> 32),
                stable_ms: fields[1] & u64::from(u32::MAX),
            };
            entry.fallback.permits = fields[10] & LOW_48;
            entry.fallback.at = (fields[0] & LOW_48).saturating_sub(fields[2] >> 32);
        });
    }

    /// Returns the sent and the unsent batches, and marks all as sent.
    fn take_batches(&self, is_calendar: bool) -> [Batches; 2] {
        let header = self.fields[0].load(Relaxed);
        let (sent_count, unsent_count) = (header >> 52 & 15, header >> 48 & 15);
        let mut lists = [Batches::default(), Batches::default()];
        let chunks = self.batches.chunks(1 + usize::from(is_calendar));
        for (index, words) in (0..sent_count + unsent_count).zip(chunks) {
            let (age, permits) = match (words[0].load(Relaxed), words.get(1)) {
                (age, Some(permits)) => (age, permits.load(Relaxed) & LOW_48),
                (word, None) => (word >> 32, word & u64::from(u32::MAX)),
            };
            let at = (header & LOW_48).saturating_sub(age);
            lists[usize::from(index >= sent_count)].add(Batch { at, permits });
        }
        let counts = (sent_count + unsent_count).min(15) << 52;
        self.fields[0].store(header & !(0xff << 48) | counts, Relaxed);
        lists
    }
}
