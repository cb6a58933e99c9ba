//! A fixed-size, lock-free, set-associative hash table that evicts when it is full.
//!
//! Each key has three candidate sets. One is in the small dense region, which fills first, so that
//! a few thousand active keys stay in the CPU cache regardless of the zone's size. The other two
//! are in the main region.

use std::sync::atomic::Ordering::Relaxed;

use super::atomics::{AtomicU64, AtomicU128};
use super::entry::{Entry, Header, Ring, State, Status};
use super::key::Fingerprint;
use super::resets::RecentResets;
use super::tags::{SetTags, Tags, WAYS};

/// Counters that only insertions and resets write.
#[derive(Default)]
#[repr(C)]
pub struct TableCounters {
    pub(super) claim_count: AtomicU64,
    pub(super) live_evictions: AtomicU64,
    pub(super) resets: RecentResets,
}

/// The memory of a table. All-zero memory is a valid empty table.
pub struct TableParts<'m> {
    pub tags: &'m [SetTags],
    /// [`WAYS`] headers per set.
    pub headers: &'m [AtomicU128],
    /// One ring per header, or empty.
    pub rings: &'m [Ring],
    pub counters: &'m TableCounters,
    /// The number of leading sets that form the dense region. It may be 0.
    pub dense_set_count: usize,
}

#[derive(Clone, Copy)]
pub struct Table<'m> {
    pub(super) tags: Tags<'m>,
    headers: &'m [AtomicU128],
    rings: &'m [Ring],
    dense_sets: usize,
    pub(super) counters: &'m TableCounters,
}

impl<'m> Table<'m> {
    pub fn new(parts: TableParts<'m>) -> Self {
        assert!(parts.dense_set_count < parts.tags.len());
        assert!(parts.headers.len() == parts.tags.len() * WAYS);
        assert!(parts.rings.is_empty() || parts.rings.len() == parts.headers.len());
        Self {
            tags: Tags(parts.tags),
            headers: parts.headers,
            rings: parts.rings,
            dense_sets: parts.dense_set_count,
            counters: parts.counters,
        }
    }

    pub(super) fn capacity(&self) -> usize {
        self.headers.len()
    }

    pub(super) fn dense_way_count(&self) -> usize {
        self.dense_sets * WAYS
    }

    pub(super) fn live_evictions(&self) -> &AtomicU64 {
        &self.counters.live_evictions
    }

    /// A logical clock that advances by 32 for every `capacity()` insertions.
    pub(super) fn generation(&self) -> u64 {
        self.counters.claim_count.load(Relaxed) / self.capacity().div_ceil(32) as u64
    }

    /// Prefetches the first cache lines that a lookup of `key` reads, so that the cache misses of
    /// several lookups overlap.
    #[inline(always)]
    pub(super) fn prefetch(&self, key: Fingerprint) {
        /// The entries of fewer keys are in the CPU's cache already.
        const MIN_KEY_COUNT: u64 = 256;
        if self.counters.claim_count.load(Relaxed) >= MIN_KEY_COUNT {
            self.prefetch_sets(key);
        }
    }

    #[inline(never)]
    fn prefetch_sets(&self, key: Fingerprint) {
        // Prefetching an untouched page causes a page table walk every time, so the main region is
        // prefetched only if no tag in the dense set matches.
        match self
            .tags
            .find_in_set(self.dense_set_index(key), key.tag())
            .next()
        {
            Some(way) => prefetch(self.headers.as_ptr().wrapping_add(way)),
            None => (self.main_set_indices(key).into_iter())
                .for_each(|set| prefetch(self.tags.0.as_ptr().wrapping_add(set))),
        }
    }

    #[inline(always)]
    pub(super) fn find(&self, key: Fingerprint) -> Option<Entry<'m>> {
        let set = self.dense_set_index(key);
        self.prefetch_headers(set, 0);
        let dense_way = self.tags.find_in_set(set, key.tag()).next();
        let read_if_matching =
            |way| Some(self.read(way)).filter(|entry| entry.header.matches_key(key));
        dense_way
            .and_then(read_if_matching)
            .or_else(|| read_if_matching(self.search_all_sets(key)?))
    }

    /// Like [`Self::find`], for a retry.
    #[cold]
    pub(super) fn find_again(&self, key: Fingerprint) -> Option<Entry<'m>> {
        self.find(key)
    }

    /// Returns the way that stores `key`, after checking every way with a matching tag.
    #[inline(never)]
    fn search_all_sets(&self, key: Fingerprint) -> Option<usize> {
        let is_match = |&way: &usize| self.read(way).header.matches_key(key);
        let dense_way = self
            .tags
            .find_in_set(self.dense_set_index(key), key.tag())
            .find(is_match);
        dense_way.or_else(|| {
            let sets = self.main_set_indices(key);
            for set in sets {
                self.prefetch_headers(set, 0);
                self.prefetch_headers(set, 1);
            }
            self.tags.find_in_sets(sets, key.tag()).find(is_match)
        })
    }

    /// Prefetches cache line `line_index` of the headers of `set`. A set fills from way 0, so the
    /// header that a lookup needs usually loads in parallel with the tags.
    #[inline(always)]
    fn prefetch_headers(&self, set: usize, line_index: usize) {
        const HEADERS_PER_CACHE_LINE: usize = 64 / size_of::<u128>();
        prefetch(
            (self.headers.as_ptr()).wrapping_add(set * WAYS + line_index * HEADERS_PER_CACHE_LINE),
        );
    }

    /// Yields `(way, key, entry)` for every key stored in `sets`.
    pub(super) fn iter_entries(
        &self,
        sets: std::ops::Range<usize>,
    ) -> impl Iterator<Item = (usize, Fingerprint, Entry<'m>)> {
        sets.flat_map(|set| self.tags.used_ways(set))
            .filter_map(|way| {
                let entry = self.read(way);
                let key = Fingerprint::from_parts(entry.header.signature(), self.tags.get(way));
                entry.header.matches_key(key).then_some((way, key, entry))
            })
    }

    /// Returns whether every key is in one of its candidate sets and satisfies `is_valid_state`.
    pub(super) fn is_consistent(&self, is_valid_state: impl Fn(State) -> bool) -> bool {
        (0..self.capacity()).all(|way| {
            let header = self.read(way).header;
            let (key, set) = (Fingerprint::from_parts(header.signature(), 0), way / WAYS);
            let is_in_candidate_set = match set < self.dense_sets {
                true => set == self.dense_set_index(key),
                false => self.main_set_indices(key).contains(&set),
            };
            match header.status() {
                Status::Empty => header == Header::EMPTY,
                Status::Claimed => is_in_candidate_set,
                Status::Admitted | Status::Refused => {
                    is_in_candidate_set && is_valid_state(header.state())
                }
            }
        })
    }

    #[inline(always)]
    pub(super) fn read(&self, way: usize) -> Entry<'m> {
        Entry::read(&self.headers[way], self.rings.get(way))
    }

    /// Returns 0 if there is no dense region. Searching set 0 is harmless.
    #[inline(always)]
    pub(super) fn dense_set_index(&self, key: Fingerprint) -> usize {
        key.low_bits_index(self.dense_sets)
    }

    #[inline(always)]
    pub(super) fn main_set_indices(&self, key: Fingerprint) -> [usize; 2] {
        let [first, second] = key.candidate_set_indices(self.tags.set_count() - self.dense_sets);
        [self.dense_sets + first, self.dense_sets + second]
    }
}

#[inline(always)]
fn prefetch<T>(address: *const T) {
    branches::prefetch_read_data::<T, 0>(address);
}
