//! A cache from a key's fingerprint to its row, so that a request need not compute the key's id.
//!
//! It is an open-addressing table of `tag | (1 + row index)`. An entry may be lost or stale at any
//! time, because the row's own fingerprint confirms it. The table's size follows the number of
//! rows, which keeps it in the CPU cache: each doubling starts an empty table after the last one.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::encoding::HotRow;
use super::rows::Rows;
use crate::limiter::atomics::AtomicU32;
use crate::limiter::key::Fingerprint;

const MAX_PROBES: usize = 32;
const MIN_TABLE_LEN: usize = 1 << 6;

/// A table of this length has a load factor of at most 1/2. It starts at the same offset.
#[inline(always)]
pub(super) fn compute_table_len(row_count: usize) -> usize {
    2 << ((2 * row_count).max(MIN_TABLE_LEN) - 1).ilog2()
}

impl<'m> Rows<'m> {
    /// Returns the tag of `key`, and the entries that may hold it.
    #[inline(always)]
    fn probe_hints(&self, key: Fingerprint) -> (u32, impl Iterator<Item = &'m AtomicU32>) {
        let (hints, table_len) = (self.hints, compute_table_len(self.row_count()));
        let first = key.signature() as usize;
        let get_entry = move |step| &hints[table_len + ((first + step) & (table_len - 1))];
        let tag = (key.bits() >> 32) as u32 & !self.hint_index_mask;
        (tag, (0..MAX_PROBES).map(get_entry))
    }

    /// Returns a row that had the fingerprint `key` during the call.
    #[inline(always)]
    pub(super) fn find_hinted_row(&self, key: Fingerprint) -> Option<&'m HotRow> {
        let (tag, entries) = self.probe_hints(key);
        for entry in entries {
            let entry = entry.load(Acquire);
            if entry == 0 {
                break;
            }
            // Another tag gives an index that is out of bounds.
            if let Some(hot) = self.hot.get((entry ^ tag).wrapping_sub(1) as usize)
                && hot.fingerprint.load(Acquire) == key.bits()
            {
                return Some(hot);
            }
        }
        None
    }

    /// Returns the id of the key whose fingerprint is `key`, if it is cached.
    #[inline(always)]
    pub fn find_id(&self, key: Fingerprint) -> Option<u128> {
        let hot = self.find_hinted_row(key)?;
        let id = hot.load_id();
        (hot.fingerprint.load(Acquire) == key.bits()).then_some(id)
    }

    /// The caller must hold the lock of the row at `index`.
    pub(super) fn insert_hint(&self, key: Fingerprint, index: usize) {
        self.hot[index].fingerprint.store(key.bits(), Release);
        let (tag, mut entries) = self.probe_hints(key);
        let hint = tag | (index as u32 + 1);
        let is_usable = |entry: &&AtomicU32| [0, hint].contains(&entry.load(Relaxed));
        let find_victim = || self.probe_hints(key).1.nth(index % MAX_PROBES);
        if let Some(entry) = entries.find(is_usable).or_else(find_victim) {
            entry.store(hint, Release);
        }
    }

    /// The caller must hold the lock of the row at `index`.
    pub(super) fn remove_hint(&self, index: usize) {
        let bits = self.hot[index].fingerprint.load(Relaxed);
        self.hot[index].fingerprint.store(0, Release);
        if bits != 0 {
            let (tag, entries) = self.probe_hints(Fingerprint::from_hash(bits));
            let matches = entries.filter(|entry| entry.load(Relaxed) == tag | (index as u32 + 1));
            matches.for_each(|entry| entry.store(0, Relaxed));
        }
    }
}
