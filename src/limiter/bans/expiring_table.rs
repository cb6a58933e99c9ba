//! A fixed-size hash table of [`BanEntry`] values. Writers take a lock, and requests read without it.

use std::cmp::Reverse;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use portable_atomic::AtomicU128;

use super::entry::{BanEntry, MIN_MANUAL_VERSION, UNCERTAINTY_BITS};
use super::packed_entry::PackedEntry;
use crate::limiter::key::Fingerprint;
use crate::limiter::key_name::{KeyName, NAME_WORDS, NameCell};

use crate::limiter::lock::{Lock, LockHost};
use crate::limiter::tags::{Tags, WAYS};
use crate::limiter::time::Millis;

/// The eviction rank of an entry that is never evicted.
const PROTECTED_RANK: i64 = i64::MAX;

/// Up to this many tombstones in a set outrank automatic bans. They use the quarter of
/// the ways that the table's capacity leaves free.
const RESERVED_TOMBSTONE_COUNT: usize = WAYS / 4;

/// The insertion failed because every candidate way holds a protected entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TableFull;

/// All-zero memory is an empty table. Corrupt memory causes no panic or infinite loop.
#[derive(Clone, Copy)]
pub struct ExpiringTable<'m> {
    /// An upper bound on the expiry times of all entries. 0 if the table was never written.
    latest_end: &'m AtomicU64,
    tags: Tags<'m>,
    entries: &'m [AtomicU128],
    lock: &'m AtomicU64,
    lock_host: &'m (dyn LockHost + Sync),
    names: &'m [NameCell],
    /// For each way, `version << UNCERTAINTY_BITS | uncertainty_ms` and the end of the retention.
    revisions: &'m [[AtomicU64; 2]],
    dirty_bits: &'m [AtomicU64],
    is_automatic: fn(u64) -> bool,
}

impl<'m> ExpiringTable<'m> {
    /// The header is padded so that the tags start on a cache line boundary.
    const HEADER_WORDS: usize = 8;

    pub(super) const fn word_count(set_count: usize, has_revisions: bool) -> usize {
        let way_count = set_count * WAYS;
        let revision_word_count = 2 * way_count + way_count.div_ceil(512) * 8;
        Self::HEADER_WORDS
            + (way_count / 8 + way_count * NAME_WORDS)
            + if has_revisions {
                revision_word_count
            } else {
                0
            }
    }

    /// `entries` must have [`WAYS`] elements per set, and `words` must have [`Self::word_count`]
    /// elements. A table without revisions is read-only.
    pub(super) fn new(
        entries: &'m [AtomicU128],
        words: &'m [AtomicU64],
        lock_host: &'m (dyn LockHost + Sync),
        is_automatic: fn(u64) -> bool,
    ) -> Self {
        let (tags, rest) = words[Self::HEADER_WORDS..].split_at(entries.len() / 8);
        let (names, rest) = rest.split_at(entries.len() * NAME_WORDS);
        let (revisions, dirty_bits) = rest.split_at(rest.len().min(2 * entries.len()));
        Self {
            latest_end: &words[0],
            tags: Tags(tags.as_chunks().0),
            entries,
            lock: &words[1],
            lock_host,
            names: names.as_chunks().0,
            revisions: revisions.as_chunks().0,
            dirty_bits,
            is_automatic,
        }
    }

    /// Returns `value` and `ttl_ms` of the unexpired entry of `key`. This costs one load while no
    /// entry is active.
    #[inline(always)]
    pub(super) fn get_active(&self, key: Fingerprint, now: Millis) -> Option<(u64, Millis)> {
        if !self.may_have_active(now) {
            return None;
        }
        self.find_active(key, now)
    }

    #[inline(never)]
    fn find_active(&self, key: Fingerprint, now: Millis) -> Option<(u64, Millis)> {
        let entry = self.find_way(key)?.1.unpack(now);
        (entry.is_active()).then_some((entry.value, entry.ttl_ms as Millis))
    }

    #[inline(always)]
    pub(super) fn may_have_active(&self, now: Millis) -> bool {
        now < self.latest_end.load(Relaxed)
    }

    /// Returns the entry of `key`, even if it has expired.
    pub fn get(&self, key: Fingerprint, now: Millis) -> Option<BanEntry> {
        let _lock = Lock::acquire_word(self.lock, self.lock_host);
        Some(self.read_entry(self.find_way(key)?.0, now))
    }

    /// Stores and returns the result of `compute_entry` for the current entry of `key`. If that
    /// result is `None`, nothing changes.
    pub(super) fn update(
        &self,
        key: Fingerprint,
        name: &KeyName,
        now: Millis,
        compute_entry: impl FnOnce(Option<BanEntry>) -> Option<BanEntry>,
    ) -> Result<Option<BanEntry>, TableFull> {
        let _lock = Lock::acquire_word(self.lock, self.lock_host);
        let existing_way = self.find_way(key).map(|(way, _)| way);
        let Some(entry) = compute_entry(existing_way.map(|way| self.read_entry(way, now))) else {
            return Ok(None);
        };
        let way = (existing_way.or_else(|| self.choose_way(key, now))).ok_or(TableFull)?;
        self.write_entry(way, key, Some(name), &entry, now);
        Ok(Some(entry))
    }

    /// Merges the copy in Redis into the entry of `name`, and leaves it dirty if the local version
    /// is newer. `sent_version` is set if `remote` is the reply to a write of that version.
    pub fn merge(
        &self,
        name: &KeyName,
        remote: BanEntry,
        sent_version: Option<u64>,
        now: Millis,
    ) -> Result<(), TableFull> {
        let merge = |local: Option<BanEntry>| {
            Some(local.map_or(remote, |local| local.merge(remote, sent_version)))
        };
        (self.update(name.to_fingerprint(), name, now, merge)).map(|_| ())
    }

    /// Marks every entry dirty that Redis should store.
    pub fn mark_all_dirty(&self, now: Millis) {
        for (way, ..) in self.iter(0, now) {
            if self.read_entry(way, now).is_retained() {
                self.set_dirty(way, true);
            }
        }
    }

    /// Yields the ids of the dirty entries.
    pub fn iter_dirty(&self) -> impl Iterator<Item = u128> {
        // In a table that was never written, reading the bits would allocate their pages.
        let words = (self.dirty_bits.iter()).take_while(|_| self.may_have_active(0));
        let ways = (words.map(|word| word.load(Relaxed)).enumerate())
            .filter(|&(_, bits)| bits != 0)
            .flat_map(|(index, bits)| {
                let set_bits = (0..64).filter(move |bit| bits >> bit & 1 == 1);
                set_bits.map(move |bit| index * 64 + bit)
            });
        (ways.take_while(|&way| way < self.entries.len())).filter_map(|way| {
            let _lock = Lock::acquire_word(self.lock, self.lock_host);
            let key = self.load_way(way).key();
            // An id of 64 bits is a fingerprint, which identifies no key on another node.
            let name = KeyName::read(&self.names[way], key)
                .filter(|name| name.id > u64::MAX.into() && name.to_fingerprint() == key)
                .filter(|_| self.find_way(key).is_some_and(|(found, _)| found == way));
            if name.is_none() {
                self.set_dirty(way, false);
            }
            Some(name?.id)
        })
    }

    pub fn get_name(&self, key: Fingerprint) -> Option<KeyName> {
        KeyName::read(&self.names[self.find_way(key)?.0], key)
    }

    /// Stores `name` if `key` has an entry without a label, or with another one.
    pub(super) fn set_name(&self, key: Fingerprint, name: &KeyName) {
        if let Some((way, _)) = self.find_way(key)
            && self.needs_name(way, key, name)
        {
            let _lock = Lock::acquire_word(self.lock, self.lock_host);
            if self.load_way(way).matches_key(key) {
                name.write(&self.names[way], key);
            }
        }
    }

    /// Yields `(way, key, entry)` starting at `first_way`, where `entry` has only `value` and
    /// `ttl_ms`. Entries never move between ways.
    pub(super) fn iter(
        &self,
        first_way: usize,
        now: Millis,
    ) -> impl Iterator<Item = (usize, Fingerprint, BanEntry)> {
        // In a table that was never written, reading the tags would allocate their pages.
        let set_count = if self.may_have_active(0) {
            self.tags.set_count()
        } else {
            0
        };
        (first_way / WAYS..set_count)
            .flat_map(|set| self.tags.used_ways(set))
            .map(|way| (way, self.load_way(way)))
            .filter(move |&(way, packed)| way >= first_way && packed != PackedEntry::EMPTY)
            .map(move |(way, packed)| (way, packed.key(), packed.unpack(now)))
    }

    /// Copies the entries of `source` by descending eviction rank. Returns the number of active
    /// manual entries that did not fit.
    pub(super) fn copy_from(&self, source: &ExpiringTable, now: Millis) -> usize {
        let read_way = |(way, ..): (usize, Fingerprint, BanEntry)| {
            let _lock = Lock::acquire_word(source.lock, source.lock_host);
            (source.load_way(way).key(), source.read_entry(way, now))
        };
        let mut entries = Vec::from_iter(source.iter(0, now).map(read_way));
        entries.sort_by_key(|(_, entry)| Reverse(compute_eviction_rank(entry, false)));
        let mut dropped_count = 0;
        for (key, entry) in entries {
            let is_free = |&way: &usize| self.load_way(way) == PackedEntry::EMPTY;
            let existing_way = self.find_way(key).map(|(way, _)| way);
            match existing_way.or_else(|| self.choose_way(key, now).filter(is_free)) {
                Some(way) => self.write_entry(way, key, source.get_name(key).as_ref(), &entry, now),
                None => dropped_count += usize::from(entry.is_active() && !entry.is_automatic),
            }
        }
        dropped_count
    }

    /// Returns a value that differs between any two tables that this process has mapped.
    pub(super) fn get_address(&self) -> usize {
        self.entries.as_ptr().addr()
    }

    #[inline]
    fn load_way(&self, way: usize) -> PackedEntry {
        PackedEntry(self.entries[way].load(SeqCst))
    }

    #[inline(always)]
    fn find_way(&self, key: Fingerprint) -> Option<(usize, PackedEntry)> {
        (self.tags.candidate_ways(key))
            .map(|way| (way, self.load_way(way)))
            .find(|(_, packed)| packed.matches_key(key))
    }

    fn read_entry(&self, way: usize, now: Millis) -> BanEntry {
        let entry = self.load_way(way).unpack(now);
        let is_automatic = (self.is_automatic)(entry.value);
        let [version_bits, retained_until] = (self.revisions.get(way)).map_or([0; 2], |words| {
            words.each_ref().map(|word| word.load(Relaxed))
        });
        let dirty_word = (self.dirty_bits.get(way / 64)).map_or(0, |word| word.load(Relaxed));
        let min_version = if is_automatic { 0 } else { MIN_MANUAL_VERSION };
        BanEntry {
            is_automatic,
            version: (version_bits >> UNCERTAINTY_BITS).max(min_version),
            uncertainty_ms: version_bits & ((1 << UNCERTAINTY_BITS) - 1),
            retention_ms: (retained_until.saturating_sub(now)).max(entry.ttl_ms.max(0) as Millis),
            is_dirty: dirty_word >> (way % 64) & 1 == 1,
            ..entry
        }
    }

    /// A process that is killed in here leaves the way empty, or the previous value with the new
    /// version. The entry is dirty in that case, so the fleet still agrees on one value.
    fn write_entry(
        &self,
        way: usize,
        key: Fingerprint,
        name: Option<&KeyName>,
        entry: &BanEntry,
        now: Millis,
    ) {
        let packed = PackedEntry::new(key, entry, now);
        if !self.load_way(way).matches_key(key) {
            self.entries[way].store(PackedEntry::EMPTY.0, SeqCst);
        }
        self.tags.replace(way, self.tags.get(way), packed.tag());
        (self.latest_end).fetch_max(now.saturating_add_signed(entry.ttl_ms).max(1), SeqCst);
        if let Some(name) = name.filter(|name| self.needs_name(way, key, name)) {
            name.write(&self.names[way], key);
        }
        self.set_dirty(way, true);
        let [version_bits, retained_until] = &self.revisions[way];
        version_bits.store(
            entry.version << UNCERTAINTY_BITS | entry.uncertainty_ms,
            Relaxed,
        );
        retained_until.store(now.saturating_add(entry.retention_ms), Relaxed);
        self.entries[way].store(packed.0, SeqCst);
        self.set_dirty(way, entry.is_dirty);
    }

    /// An empty label does not overwrite the label of the same id.
    fn needs_name(&self, way: usize, key: Fingerprint, name: &KeyName) -> bool {
        KeyName::read(&self.names[way], key).is_none_or(|stored| {
            stored.id != name.id || !name.label().is_empty() && stored != *name
        })
    }

    fn set_dirty(&self, way: usize, is_dirty: bool) {
        let (word, mask) = (&self.dirty_bits[way / 64], 1 << (way % 64));
        match is_dirty {
            true => word.fetch_or(mask, SeqCst),
            false => word.fetch_and(!mask, SeqCst),
        };
    }

    /// Returns a free way in the emptier candidate set of `key`, or else the way with the lowest
    /// eviction rank.
    fn choose_way(&self, key: Fingerprint, now: Millis) -> Option<usize> {
        let sets = key.candidate_set_indices(self.tags.set_count()).map(|set| {
            std::array::from_fn::<_, WAYS, _>(|index| {
                let way = set * WAYS + index;
                let is_used = self.load_way(way) != PackedEntry::EMPTY;
                (way, is_used.then(|| self.read_entry(way, now)))
            })
        });
        let candidates = sets.iter().flat_map(|ways| {
            let entries = ways.iter().flat_map(|(_, entry)| entry);
            let keeps_tombstones =
                entries.filter(|entry| is_tombstone(entry)).count() <= RESERVED_TOMBSTONE_COUNT;
            let compute_rank = |entry| compute_eviction_rank(&entry, keeps_tombstones);
            let ranks = ways.map(|(way, entry)| (entry.map_or(i64::MIN, compute_rank), way));
            let free_count = ranks.iter().filter(|&&(rank, _)| rank <= 0).count();
            ranks.map(|(rank, way)| (Reverse(free_count), rank, way))
        });
        let (_, rank, way) = candidates.min()?;
        (rank < PROTECTED_RANK).then_some(way)
    }
}

/// Whether `entry` is an ended manual change that the fleet still needs.
fn is_tombstone(entry: &BanEntry) -> bool {
    !entry.is_automatic && !entry.is_active() && entry.is_retained()
}

/// The entry with the lowest rank is evicted first. A way with a rank of 0 or less counts as free.
fn compute_eviction_rank(entry: &BanEntry, keeps_tombstones: bool) -> i64 {
    match is_tombstone(entry) {
        _ if !entry.is_automatic && (entry.is_pending() || entry.is_active()) => PROTECTED_RANK,
        true if keeps_tombstones => PROTECTED_RANK - 1,
        true => 1,
        false => entry.ttl_ms,
    }
}
