//! A histogram in shared memory.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Counts values in `N` buckets with upper bounds, plus an overflow bucket. All-zero memory is an
/// empty histogram.
#[repr(C)]
pub struct Histogram<const N: usize> {
    sum: AtomicU64,
    buckets: [AtomicU64; N],
    overflow: AtomicU64,
}

impl<const N: usize> Histogram<N> {
    /// Adds `value`. `bounds` must be inclusive upper bounds in ascending order, identical in every
    /// call.
    pub fn observe(&self, bounds: &[u64; N], value: u64) {
        let bucket = self
            .buckets
            .get(bounds.partition_point(|&bound| bound < value));
        bucket.unwrap_or(&self.overflow).fetch_add(1, Relaxed);
        self.sum.fetch_add(value, Relaxed);
    }

    /// Returns the non-cumulative count of each bucket, followed by the overflow count.
    pub fn counts(&self) -> Vec<u64> {
        let buckets = self.buckets.iter().chain([&self.overflow]);
        buckets.map(|bucket| bucket.load(Relaxed)).collect()
    }

    /// Resets the histogram, and returns the bucket counts and the sum. The overflow count is
    /// discarded.
    pub fn take(&self) -> ([u64; N], u64) {
        self.overflow.store(0, Relaxed);
        let counts = self.buckets.each_ref().map(|count| count.swap(0, Relaxed));
        (counts, self.sum.swap(0, Relaxed))
    }

    pub fn sum(&self) -> u64 {
        self.sum.load(Relaxed)
    }
}
