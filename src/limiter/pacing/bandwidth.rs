//! Converts a bandwidth and byte counts to the rules and permits of a leaky bucket.
//!
//! A permit is 10 µs of transfer time, so every key's bucket leaks at the same rate. A new plan or
//! an override therefore changes the cost of later bytes only, and leaves no debt at the old rate.

use crate::limiter::{Bucket, MINUTE, Millis, Permits, Rule, SECOND};

const PERMITS_PER_MS: Permits = 100;
const PERMITS_PER_SECOND: Permits = PERMITS_PER_MS * SECOND;
const DEFAULT_BURST_MS: Millis = 100;
/// The minimum covers the event loop's latency, which would otherwise reduce the throughput.
const BURST_RANGE_MS: (Millis, Millis) = (10, 15 * MINUTE);
/// The bucket refuses a lease that would have to wait longer than this.
pub(super) const MAX_BACKLOG_MS: Millis = 4 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Bandwidth {
    bytes_per_second: u64,
    /// `None` selects [`DEFAULT_BURST_MS`].
    burst_bytes: Option<u64>,
}

impl Bandwidth {
    pub const MAX_BYTES_PER_SECOND: u64 = 100 << 30;

    pub fn new(bytes_per_second: u64, burst_bytes: Option<u64>) -> Self {
        Self {
            bytes_per_second: bytes_per_second.clamp(1, Self::MAX_BYTES_PER_SECOND),
            burst_bytes,
        }
    }

    pub fn with_bytes_per_second(self, bytes_per_second: u64) -> Self {
        Self::new(bytes_per_second, self.burst_bytes)
    }

    pub fn bytes_per_second(self) -> u64 {
        self.bytes_per_second
    }

    /// Returns the number of bytes that are transferred in `duration`, and at least 1.
    #[inline]
    pub fn get_bytes_in(self, duration: Millis) -> u64 {
        (self.bytes_per_second * duration / SECOND).max(1)
    }

    /// Returns the transfer time of `byte_count` bytes, rounded down.
    pub fn get_duration_ms(self, byte_count: u64) -> Millis {
        byte_count.saturating_mul(SECOND) / self.bytes_per_second
    }

    #[inline]
    pub fn to_permits(self, byte_count: u64) -> Permits {
        (byte_count.saturating_mul(PERMITS_PER_SECOND)).div_ceil(self.bytes_per_second)
    }

    /// Returns the cost of a lease of `byte_count` bytes. It is capped so that an idle key's
    /// [`Self::to_lease_rule`] always admits it.
    pub fn to_lease_cost(self, byte_count: u64) -> Permits {
        (self.to_permits(byte_count)).min(MAX_BACKLOG_MS / 2 * PERMITS_PER_MS)
    }

    pub fn to_bytes(self, permits: Permits) -> u64 {
        permits.saturating_mul(self.bytes_per_second) / PERMITS_PER_SECOND
    }

    /// Returns the rule that admits bytes only within the burst, and therefore without a delay.
    #[inline]
    pub fn to_burst_rule(self) -> Rule {
        create_rule(self.get_burst_permits(), None)
    }

    /// Returns the rule that delays a lease until all earlier leases and the lease itself have
    /// leaked down to the burst.
    pub fn to_lease_rule(self) -> Rule {
        let burst = self.get_burst_permits();
        create_rule(burst + MAX_BACKLOG_MS * PERMITS_PER_MS, Some(burst))
    }

    pub(super) fn get_burst_ms(self) -> Millis {
        self.get_burst_permits() / PERMITS_PER_MS
    }

    #[inline]
    fn get_burst_permits(self) -> Permits {
        let (min_ms, max_ms) = BURST_RANGE_MS;
        (self.burst_bytes).map_or(DEFAULT_BURST_MS * PERMITS_PER_MS, |burst_bytes| {
            (self.to_permits(burst_bytes)).clamp(min_ms * PERMITS_PER_MS, max_ms * PERMITS_PER_MS)
        })
    }
}

/// `Bucket::with_burst` takes permits in excess of the first.
#[inline]
fn create_rule(capacity: Permits, undelayed: Option<Permits>) -> Rule {
    let to_excess = |permits: Permits| permits as u32 - 1;
    let bucket = Bucket::new(PERMITS_PER_SECOND, SECOND);
    Rule::Bucket(bucket.with_burst(to_excess(capacity), undelayed.map(to_excess)))
}
