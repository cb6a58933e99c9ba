//! A set-associative table of one zone's ledger entries, in memory that all workers share.
//!
//! Entries are indexed by digest, which is equal on every node. A key has two candidate sets.

mod file;
mod legacy;
mod migration;
mod scan;
mod set;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub use self::file::{LedgerDraft, LedgerFile};
pub use self::legacy::LegacyLedger;
pub use self::scan::ReconcileScope;
use self::scan::Scan;
use self::set::{Set, WAYS};
use super::entry::LedgerEntry;
use super::limit::Limit;
use crate::fleet::key::{Digest, truncate_digest};
use crate::limiter::{LockGuard, Millis};
use crate::shared_struct;
use crate::store::Mapping;

/// The zone's size divided by this number is its key capacity.
const BYTES_PER_KEY: usize = 80;
const SETS_OFFSET: usize = 128;

/// The number of keys is estimated from this many sets.
const SAMPLE_SET_COUNT: usize = 2048;

shared_struct! {
    struct Header {
        /// A hash of the zone, the format and the state file's secret.
        identity: AtomicU64,
        /// Prevents clients from choosing keys that collide in one set.
        salt: AtomicU64,
        /// The last known node count, which is restored after a restart.
        node_count: AtomicU64,
        evictions: AtomicU64,
        owner: AtomicU64,
        /// The time of a billing zone's last periodic scan.
        refreshed_at: AtomicU64,
        /// The end of the scans for merged rows, or `Millis::MAX` if no worker has set it yet.
        merging_until: AtomicU64,
        scan: Scan,
        /// In a retired ledger, 1 + the index of the first set that may have unconfirmed changes.
        retirement_cursor: AtomicU64,
    }
}

/// A set, and the index of a way in it.
type Location<'l> = (&'l Set, usize);

/// The memory is the header, the sets, and one bit for each set that has been used. A scan skips
/// the other sets, so their pages are never allocated.
pub struct Ledger {
    memory: Mapping,
    sets: usize,
}

impl Ledger {
    /// Creates an empty ledger for a zone of `zone_bytes`.
    pub fn new(zone_bytes: usize) -> io::Result<Self> {
        Self::empty(Mapping::map_anonymous(Self::compute_size(zone_bytes))?)
    }

    fn compute_size(zone_bytes: usize) -> usize {
        Self::compute_size_for_sets((zone_bytes / BYTES_PER_KEY / WAYS).max(1))
    }

    fn compute_size_for_sets(sets: usize) -> usize {
        SETS_OFFSET + sets * size_of::<Set>() + sets.div_ceil(64) * 8
    }

    fn empty(memory: Mapping) -> io::Result<Self> {
        let ledger = Self::from_mapping(memory);
        let salt = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
        ledger.header().salt.store(salt, Relaxed);
        Ok(ledger)
    }

    fn from_mapping(memory: Mapping) -> Self {
        let sets = (memory.size_bytes() - SETS_OFFSET) * 8 / (8 * size_of::<Set>() + 1);
        Self { memory, sets }
    }

    pub fn has_size_for(&self, zone_bytes: usize) -> bool {
        self.memory.size_bytes() == Self::compute_size(zone_bytes)
    }

    /// Returns the maximum number of entries.
    pub fn capacity(&self) -> usize {
        self.sets * WAYS
    }

    /// Returns the number of unexpired entries, estimated from a sample in a large zone.
    pub fn live_key_count(&self, now: Millis) -> usize {
        let sample = self.sets.min(SAMPLE_SET_COUNT);
        let sets = (0..sample).filter_map(|set| self.get_used_set(set));
        sets.map(|set| set.index.count_live(now)).sum::<usize>() * self.sets / sample
    }

    /// Returns the number of unexpired entries that were evicted.
    pub fn eviction_count(&self) -> u64 {
        self.header().evictions.load(Relaxed)
    }

    pub(in crate::fleet) fn node_count(&self) -> u64 {
        self.header().node_count.load(Relaxed)
    }

    pub(super) fn set_node_count(&self, node_count: u64) {
        if self.node_count() != node_count {
            self.header().node_count.store(node_count, Relaxed);
        }
    }

    /// Calls `modify` on the entry of `digest` under the set's lock. A missing entry is created,
    /// and stored only if it has unexpired state afterwards.
    #[inline]
    pub(super) fn update<R>(
        &self,
        digest: Digest,
        limit: Limit,
        now: Millis,
        modify: impl FnOnce(&mut LedgerEntry) -> R,
    ) -> R {
        let (locks, location, [first, second]) = self.lock_key(truncate_digest(digest));
        let mut entry = match location.filter(|(set, way)| set.index.is_live(*way, now)) {
            Some((set, way)) => set.read(way, limit, false),
            None => LedgerEntry::new(limit),
        };
        entry.expire(now);
        let result = modify(&mut entry);
        let allocate =
            || (entry.expires_at() > now).then(|| self.allocate_way([first, second], digest, now));
        let is_held = locks.iter().flatten().all(LockGuard::is_held);
        if let Some((set, way)) = is_held.then(|| location.or_else(allocate)).flatten() {
            set.write(way, &mut entry, now);
        }
        result
    }

    /// Returns the entry whose digest starts with `short_digest`. `limit` is the zone's default.
    pub(super) fn find(
        &self,
        short_digest: u64,
        limit: Limit,
        now: Millis,
    ) -> Option<(Digest, LedgerEntry)> {
        let sets = self.compute_set_indices(short_digest).into_iter();
        sets.filter_map(|set| self.get_used_set(set))
            .find_map(|set| {
                let _lock = set.index.lock();
                let way = (set.find(short_digest)).filter(|&way| set.index.is_live(way, now))?;
                Some((set.ways[way].digest(), set.snapshot(way, limit, now)))
            })
    }

    pub(super) fn sets(&self) -> usize {
        self.sets
    }

    /// Calls `visit` for each live entry of `set` under its lock, so `visit` must not use the
    /// ledger. Returns false if the set has never been used.
    pub(super) fn for_each_in(
        &self,
        set: usize,
        limit: Limit,
        now: Millis,
        mut visit: impl FnMut(Digest, &LedgerEntry),
    ) -> bool {
        let Some(set) = self.get_used_set(set) else {
            return false;
        };
        let _lock = set.index.lock();
        for way in (0..WAYS).filter(|&way| set.index.is_live(way, now)) {
            visit(set.ways[way].digest(), &set.snapshot(way, limit, now));
        }
        true
    }

    /// Clears the locks of an nginx that has exited. Their process ids may be in use again.
    pub fn clear_locks(&self) {
        let used_sets = (0..self.sets).filter_map(|set| self.get_used_set(set));
        used_sets.for_each(|set| set.index.clear_lock());
    }

    /// `owner` is a hash of the server and the memory that the newest workers use. Older workers
    /// with another one leave their usage to these, which send all keys again.
    pub fn set_owner(&self, owner: u64) {
        if self.header().owner.swap(owner, Relaxed) != owner {
            self.request_reconcile(ReconcileScope::All);
            self.expect_merged_rows();
        }
    }

    /// Reports that old workers have changed their copy of the rows, which is merged later.
    pub(super) fn expect_merged_rows(&self) {
        self.header().merging_until.store(Millis::MAX, Relaxed);
    }

    /// Returns true for `duration` after [`Self::expect_merged_rows`].
    pub(super) fn may_have_merged_rows(&self, now: Millis, duration: Millis) -> bool {
        let until = &self.header().merging_until;
        let _ = until.compare_exchange(Millis::MAX, now + duration, Relaxed, Relaxed);
        now < until.load(Relaxed)
    }

    #[inline]
    pub(super) fn owner(&self) -> u64 {
        self.header().owner.load(Relaxed)
    }

    /// Returns true once per `interval`, to one worker.
    pub(super) fn try_start_refresh(&self, now: Millis, interval: Millis) -> bool {
        let start = |refreshed_at: Millis| (now.abs_diff(refreshed_at) >= interval).then_some(now);
        (self.header().refreshed_at)
            .try_update(Relaxed, Relaxed, start)
            .is_ok()
    }

    /// Requests one full scan, which the workers perform cooperatively.
    pub fn request_reconcile(&self, scope: ReconcileScope) {
        self.scan().request(scope);
    }

    pub(super) fn scan(&self) -> &Scan {
        &self.header().scan
    }

    /// Locks the set that has the key, or else both of its sets. Returns the locks, the key's set
    /// and way, and the indices of its sets.
    #[inline(always)]
    fn lock_key(
        &self,
        short_digest: u64,
    ) -> ([Option<LockGuard<'_>>; 2], Option<Location<'_>>, [usize; 2]) {
        let indices @ [first, second] = self.compute_set_indices(short_digest);
        let find = |set: usize| Some((self.set(set), self.set(set).find(short_digest)?));
        let lock = self.set(first).index.lock();
        let location = find(first);
        if location.is_some() || first == second {
            return ([Some(lock), None], location, indices);
        }
        drop(lock);
        let locks =
            [first.min(second), first.max(second)].map(|set| Some(self.set(set).index.lock()));
        (locks, find(first).or_else(|| find(second)), indices)
    }

    /// Takes a way of the first set, or of the second if the first is crowded and has more keys.
    fn allocate_way(
        &self,
        [first, second]: [usize; 2],
        digest: Digest,
        now: Millis,
    ) -> Location<'_> {
        let count_live = |set| self.set(set).index.count_live(now);
        let first_count = count_live(first);
        let is_crowded = first_count > WAYS / 2 && first_count > count_live(second);
        let index = if is_crowded { second } else { first };
        let (set, (word, bit)) = (self.set(index), self.get_used_bit(index));
        if word.load(Relaxed) & bit == 0 {
            word.fetch_or(bit, Relaxed);
        }
        let way = set.index.select_victim(now);
        if set.index.is_live(way, now) {
            self.header().evictions.fetch_add(1, Relaxed);
        }
        set.assign(way, digest);
        (set, way)
    }

    fn get_used_bit(&self, set: usize) -> (&AtomicU64, u64) {
        let offset = SETS_OFFSET + self.sets * size_of::<Set>() + set / 64 * 8;
        (self.memory.get_ref(offset), 1 << (set % 64))
    }

    fn get_used_set(&self, set: usize) -> Option<&Set> {
        let (word, bit) = self.get_used_bit(set);
        (word.load(Relaxed) & bit != 0).then(|| self.set(set))
    }

    #[inline]
    fn header(&self) -> &Header {
        self.memory.get_ref(0)
    }

    #[inline]
    fn set(&self, set: usize) -> &Set {
        self.memory.get_ref(SETS_OFFSET + set * size_of::<Set>())
    }

    #[inline]
    fn compute_set_indices(&self, short_digest: u64) -> [usize; 2] {
        let salt = self.header().salt.load(Relaxed) | 1;
        [short_digest, short_digest.rotate_left(32)]
            .map(|bits| ((u128::from(bits.wrapping_mul(salt)) * self.sets as u128) >> 64) as usize)
    }
}
