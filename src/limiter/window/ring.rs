//! The ring buffer that stores the timestamps of a sliding window's closed batches.

use std::sync::atomic::Ordering::SeqCst;

use crate::limiter::atomics::AtomicU32;
use crate::limiter::entry::{Entry, Ring};
use crate::limiter::time::{MINUTE, Millis};

const RING_WORDS: u32 = (size_of::<Ring>() / size_of::<AtomicU32>()) as u32;

/// The maximum number of timestamps in a ring.
pub(super) const MAX_RING_LEN: usize = 2 * RING_WORDS as usize;

/// The width of a ring's timestamps. They must resolve every millisecond of the window: a coarser
/// resolution either refuses compliant clients or admits twice the quota.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TimestampWidth {
    /// 24 timestamps of 16 bits.
    Narrow,
    /// 12 timestamps of 32 bits.
    Wide,
}

impl TimestampWidth {
    #[inline]
    pub fn for_window(length: Millis) -> Self {
        if length <= MINUTE {
            Self::Narrow
        } else {
            Self::Wide
        }
    }

    #[inline]
    pub fn ring_len(self) -> u32 {
        match self {
            Self::Narrow => 2 * RING_WORDS,
            Self::Wide => RING_WORDS,
        }
    }

    /// Returns `(write_index - offset) mod ring_len`.
    #[inline]
    pub fn index_before(self, write_index: u32, offset: u32) -> u32 {
        if offset <= write_index {
            write_index - offset
        } else {
            write_index + self.ring_len() - offset
        }
    }

    /// Returns `newest_timestamp` minus the timestamp at `ring_index`.
    #[inline]
    pub fn read_age(self, ring: &Ring, ring_index: u32, newest_timestamp: Millis) -> Millis {
        let (word, shift, mask) = self.locate_timestamp(ring, ring_index);
        Millis::from((newest_timestamp as u32).wrapping_sub(word.load(SeqCst) >> shift) & mask)
    }

    /// Writes `timestamp` at a `ring_index` that the header of `entry` does not use yet. Returns
    /// false if the header has changed.
    ///
    /// All processes that loaded the same header write the same timestamps, so any of them may
    /// commit. The compare-and-swap keeps a stalled process from overwriting a later timestamp.
    pub fn publish_timestamp(
        self,
        entry: &Entry,
        ring: &Ring,
        ring_index: u32,
        timestamp: Millis,
    ) -> bool {
        let (word, shift, mask) = self.locate_timestamp(ring, ring_index);
        loop {
            let old = word.load(SeqCst);
            if !entry.is_unchanged() {
                return false;
            }
            let new = old & !(mask << shift) | (timestamp as u32 & mask) << shift;
            if old == new || word.compare_exchange(old, new, SeqCst, SeqCst).is_ok() {
                return true;
            }
        }
    }

    /// Sets the timestamp of a closed batch to `new` if it still equals `old`.
    pub fn replace_timestamp(self, ring: &Ring, ring_index: u32, old: Millis, new: Millis) -> bool {
        let (word, shift, mask) = self.locate_timestamp(ring, ring_index);
        let [old, new] = [old, new].map(|timestamp| (timestamp as u32 & mask) << shift);
        let swap = |word: u32| (word & mask << shift == old).then_some(word ^ old ^ new);
        word.try_update(SeqCst, SeqCst, swap).is_ok()
    }

    #[inline]
    fn locate_timestamp(self, ring: &Ring, ring_index: u32) -> (&AtomicU32, u32, u32) {
        match self {
            Self::Narrow => (
                &ring[ring_index as usize / 2],
                ring_index % 2 * 16,
                u16::MAX.into(),
            ),
            Self::Wide => (&ring[ring_index as usize], 0, u32::MAX),
        }
    }
}
