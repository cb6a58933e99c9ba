//! A lock in shared memory that is taken over when its owner dies.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::atomics::AtomicU64;

/// The services of the operating system that a lock needs.
pub trait LockHost {
    /// Returns a nonzero id of the calling process.
    fn get_process_id(&self) -> u32;

    /// Waits briefly for a lock that `owner_id` has held for `attempt_count` calls. Returns true if
    /// the lock must be taken over instead.
    fn wait_for_lock(&self, owner_id: u32, attempt_count: u32) -> bool;
}

/// `acquisition_count << 32 | owner_id`. A waiter detects a new owner by the count.
#[derive(Default)]
#[repr(C)]
pub struct Lock(AtomicU64);

pub struct LockGuard<'m> {
    word: &'m AtomicU64,
    value: u64,
}

impl Lock {
    pub fn acquire(&self, host: &dyn LockHost) -> LockGuard<'_> {
        Self::acquire_word(&self.0, host)
    }

    /// Like [`Self::acquire`], for a lock that is one of an array of words.
    pub(super) fn acquire_word<'m>(word: &'m AtomicU64, host: &dyn LockHost) -> LockGuard<'m> {
        let process_id = u64::from(host.get_process_id());
        let (mut observed, mut attempt_count) = (word.load(Relaxed), 0);
        loop {
            let owner_id = observed as u32;
            if owner_id == 0 || host.wait_for_lock(owner_id, attempt_count) {
                let value = ((observed >> 32) + 1) << 32 | process_id;
                if (word.compare_exchange(observed, value, Acquire, Relaxed)).is_ok() {
                    return LockGuard { word, value };
                }
            }
            let last_observed = std::mem::replace(&mut observed, word.load(Relaxed));
            attempt_count = (attempt_count + 1) * u32::from(observed == last_observed);
        }
    }

    /// Releases the lock regardless of its owner. No other process may be using the memory.
    pub fn clear(&self) {
        self.0.store(0, Release);
    }
}

impl LockGuard<'_> {
    /// Returns false if this process stalled for so long that another took the lock over.
    pub fn is_held(&self) -> bool {
        self.word.load(Relaxed) == self.value
    }
}

impl Drop for LockGuard<'_> {
    fn drop(&mut self) {
        let _ = (self.word).compare_exchange(self.value, self.value >> 32 << 32, Release, Relaxed);
    }
}
