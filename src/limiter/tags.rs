//! The table's tag index: one byte of each key's hash, so that a lookup reads few cache lines.

use std::sync::atomic::Ordering::SeqCst;

use wide::u8x16;

use super::atomics::AtomicU64;
use super::key::Fingerprint;

/// The associativity. With two candidate sets of 16 ways, the load factor reaches 90% before the
/// first eviction.
pub const WAYS: usize = 16;

/// The tags of one set, one byte per way.
pub type SetTags = [AtomicU64; WAYS / 8];

#[derive(Clone, Copy)]
pub(super) struct Tags<'m>(pub &'m [SetTags]);

impl Tags<'_> {
    #[inline]
    pub fn set_count(self) -> usize {
        self.0.len()
    }

    /// Returns the ways in the two candidate sets of `key` whose tag equals `key.tag()`.
    #[inline(always)]
    pub fn candidate_ways(self, key: Fingerprint) -> WayIter {
        self.find_in_sets(key.candidate_set_indices(self.set_count()), key.tag())
    }

    #[inline(always)]
    pub fn find_in_sets(self, sets: [usize; 2], tag: u8) -> WayIter {
        // Use one mask for both sets, because a branch on which set stores the key is
        // unpredictable.
        let mask = self.match_tag(sets[0], tag) | self.match_tag(sets[1], tag) << WAYS;
        WayIter { sets, mask }
    }

    #[inline(always)]
    pub fn find_in_set(self, set: usize, tag: u8) -> WayIter {
        WayIter {
            sets: [set; 2],
            mask: self.match_tag(set, tag),
        }
    }

    /// Returns the ways of `set` that have never stored a key.
    pub fn iter_unused_ways(self, set: usize) -> WayIter {
        self.find_in_set(set, 0)
    }

    /// Returns the ways of `set` that store a key or once did.
    pub fn used_ways(self, set: usize) -> WayIter {
        const ALL_WAYS_MASK: u32 = (1 << WAYS) - 1;
        WayIter {
            sets: [set; 2],
            mask: self.match_tag(set, 0) ^ ALL_WAYS_MASK,
        }
    }

    pub fn get(self, way: usize) -> u8 {
        self.get_word(way).load(SeqCst).to_le_bytes()[way % 8]
    }

    /// Sets the tag of `way` to `new_tag` if it still equals `old_tag`.
    pub fn replace(self, way: usize, old_tag: u8, new_tag: u8) {
        let shift = way % 8 * 8;
        let _ = self.get_word(way).try_update(SeqCst, SeqCst, |word| {
            ((word >> shift) as u8 == old_tag).then(|| word ^ u64::from(old_tag ^ new_tag) << shift)
        });
    }

    fn get_word(&self, way: usize) -> &AtomicU64 {
        &self.0[way / WAYS][way % WAYS / 8]
    }

    /// Returns a bit mask of the ways in `set` whose tag equals `tag`.
    #[inline(always)]
    fn match_tag(self, set: usize, tag: u8) -> u32 {
        let words = self.0[set]
            .each_ref()
            .map(|word| word.load(SeqCst).to_le_bytes());
        let tags = u8x16::from_array(words.as_flattened().try_into().expect("a tag for each way"));
        tags.simd_eq(u8x16::splat(tag)).to_bitmask()
    }
}

/// An iterator over selected ways of one or two sets. It yields table-wide way indices.
pub(super) struct WayIter {
    sets: [usize; 2],
    mask: u32,
}

impl WayIter {
    pub fn len(&self) -> u32 {
        self.mask.count_ones()
    }
}

impl Iterator for WayIter {
    type Item = usize;

    #[inline]
    fn next(&mut self) -> Option<usize> {
        if self.mask == 0 {
            return None;
        }
        let bit = self.mask.trailing_zeros() as usize;
        self.mask &= self.mask - 1;
        let set = std::hint::select_unpredictable(bit < WAYS, self.sets[0], self.sets[1]);
        Some(set * WAYS + bit % WAYS)
    }
}
