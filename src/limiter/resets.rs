//! A ring buffer of recently reset keys. A reservation that predates a reset must not be refunded,
//! because the refund would remove permits that were charged after the reset.

use std::sync::atomic::Ordering::SeqCst;

use super::atomics::AtomicU64;
use super::key::Fingerprint;

const HISTORY_LEN: u64 = 29;

#[derive(Default)]
#[repr(C)]
pub(super) struct RecentResets {
    count: AtomicU64,
    keys: [AtomicU64; HISTORY_LEN as usize],
}

impl RecentResets {
    #[inline]
    pub fn count(&self) -> u64 {
        self.count.load(SeqCst)
    }

    pub fn add(&self, key: Fingerprint) {
        self.get_cell(self.count.fetch_add(1, SeqCst))
            .store(key.bits(), SeqCst);
    }

    /// Returns whether `key` was reset since [`Self::count`] returned `count`. Only the last
    /// `HISTORY_LEN` resets are checked.
    #[inline]
    pub fn was_reset_since(&self, key: Fingerprint, count: u64) -> bool {
        let mut reset_indices = (count..self.count()).rev().take(HISTORY_LEN as usize);
        reset_indices.any(|index| self.get_cell(index).load(SeqCst) == key.bits())
    }

    fn get_cell(&self, index: u64) -> &AtomicU64 {
        &self.keys[(index % HISTORY_LEN) as usize]
    }
}
