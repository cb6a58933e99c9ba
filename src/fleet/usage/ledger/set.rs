//! One set of the ledger: its lock, its ways and its eviction policy.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use crate::fleet::key::Digest;
use crate::fleet::usage::entry::{LedgerEntry, WORDS};
use crate::fleet::usage::limit::Limit;
use crate::limiter::{HOUR, Lock, LockGuard, Millis, saturate_to_u32};
use crate::shared_struct;
use crate::store::SystemLockHost;

pub const WAYS: usize = 30;

shared_struct! {
    pub struct Set {
        pub index: SetIndex,
        pub ways: [Way; WAYS],
    }
}

shared_struct! {
    pub struct SetIndex {
        lock: Lock,
        /// The low bits of each way's truncated digest, or 0 for an empty way.
        tags: [AtomicU32; WAYS],
        metadata: [EvictionMetadata; WAYS],
    }
}

shared_struct! {
    /// Stored separately from the entries, so that victim selection reads fewer cache lines.
    pub struct EvictionMetadata {
        /// The low bits of the time.
        used_at: AtomicU32,
        /// In units of 1,024 ms, rounded up.
        expires_at: AtomicU32,
        weight: AtomicU32,
    }
}

shared_struct! {
    pub struct Way {
        digest: [AtomicU64; 2],
        pub entry: [AtomicU64; WORDS],
    }
}

impl EvictionMetadata {
    #[inline]
    pub fn is_live(&self, now: Millis) -> bool {
        u64::from(self.expires_at.load(Relaxed)) << 10 > now
    }
}

impl Way {
    pub fn digest(&self) -> Digest {
        let [high, low] = self.digest.each_ref().map(|half| half.load(Relaxed));
        Digest::from(high) << 64 | Digest::from(low)
    }
}

impl SetIndex {
    #[inline]
    pub fn lock(&self) -> LockGuard<'_> {
        self.lock.acquire(&SystemLockHost)
    }

    pub fn clear_lock(&self) {
        self.lock.clear();
    }

    #[inline]
    pub fn is_live(&self, way: usize, now: Millis) -> bool {
        self.metadata[way].is_live(now)
    }

    /// Returns a free way, or else the lowest weight among the least recently used half. A flood of
    /// new keys then evicts neither heavier keys nor recent ones.
    pub fn select_victim(&self, now: Millis) -> usize {
        if let Some(free_way) = (0..WAYS).find(|&way| !self.is_live(way, now)) {
            return free_way;
        }
        // The offset keeps ages positive although the workers' cached clocks differ.
        let reference_time = (now as u32).wrapping_add(60_000);
        let mut ways: [(u32, usize); WAYS] = std::array::from_fn(|way| {
            let age = reference_time.wrapping_sub(self.metadata[way].used_at.load(Relaxed));
            (u32::MAX - age, way)
        });
        let (older, ..) = ways.select_nth_unstable(WAYS / 2);
        let get_priority = |&(recency, way): &(u32, usize)| {
            (self.metadata[way].weight.load(Relaxed), recency, way)
        };
        older
            .iter()
            .map(get_priority)
            .min()
            .expect("a set has ways")
            .2
    }

    pub fn count_live(&self, now: Millis) -> usize {
        (0..WAYS).filter(|&way| self.is_live(way, now)).count()
    }
}

impl Set {
    /// Returns the index of the way whose digest starts with `short_digest`.
    #[inline]
    pub fn find(&self, short_digest: u64) -> Option<usize> {
        (0..WAYS).find(|&way| {
            self.index.tags[way].load(Relaxed) == compute_tag(short_digest)
                && self.ways[way].digest[0].load(Relaxed) == short_digest
        })
    }

    #[inline]
    pub fn read(&self, way: usize, limit: Limit, use_stored_plan: bool) -> LedgerEntry {
        let words = &self.ways[way].entry;
        LedgerEntry::decode(|index| words[index].load(Relaxed), limit, use_stored_plan)
    }

    /// Returns the entry of `way` with its stored plan, expired up to `now`.
    pub fn snapshot(&self, way: usize, zone_limit: Limit, now: Millis) -> LedgerEntry {
        let mut entry = self.read(way, zone_limit, true);
        entry.expire(now);
        entry
    }

    pub fn assign(&self, way: usize, digest: Digest) {
        let [high, low] = &self.ways[way].digest;
        // Invalidate first, so that a crash cannot leave the old entry under the new digest.
        self.index.metadata[way].expires_at.store(0, Relaxed);
        high.store((digest >> 64) as u64, Relaxed);
        low.store(digest as u64, Relaxed);
        self.index.tags[way].store(compute_tag((digest >> 64) as u64), Relaxed);
    }

    /// Stores `entry`. A crash during the write leaves an empty way, never a torn entry.
    #[inline]
    pub fn write(&self, way: usize, entry: &mut LedgerEntry, now: Millis) {
        let (metadata, words) = (&self.index.metadata[way], &self.ways[way].entry);
        let written_at = self
            .index
            .is_live(way, now)
            .then(|| LedgerEntry::written_at(words[0].load(Relaxed)));
        let (weight, expires_at) = (entry.weight(), entry.expires_at());
        metadata.expires_at.store(0, Relaxed);
        fence(Release);
        // The base time never decreases, so a lagging clock cannot age other workers' permits.
        let base = written_at.unwrap_or(now).clamp(now, now + HOUR);
        entry.encode(base, |index, word| words[index].store(word, Relaxed));
        metadata.used_at.store(now as u32, Relaxed);
        metadata.weight.store(saturate_to_u32(weight), Relaxed);
        let expires_at = saturate_to_u32(expires_at.div_ceil(1024));
        metadata.expires_at.store(expires_at, Release);
    }
}

fn compute_tag(short_digest: u64) -> u32 {
    short_digest as u32 | 1
}
