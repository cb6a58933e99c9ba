//! The circuit breaker and the latency of one Redis. All workers of a node share them.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use crate::store::SharedWords;

/// The number of consecutive failed calls that opens the circuit breaker.
const FAILURE_THRESHOLD: u64 = 3;

/// The upper bounds of the latency histogram, in microseconds. A last bucket holds the rest.
pub const LATENCY_BOUNDS: [u64; 12] = [
    100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 45_000, 100_000, 250_000, 1_000_000,
];

/// Every request reads `Down`, so frequently written fields are in other cache lines.
#[derive(Clone, Copy)]
enum Field {
    Down,
    ConsecutiveFailures,
    Outages,
    Failures,
    Sharded,
    ShardWarnedAt,
    ShardFailures = 15,
    LatencySum,
    FirstBucket,
}

pub struct Health(SharedWords);

impl Health {
    pub fn new() -> io::Result<Self> {
        SharedWords::new(Field::FirstBucket as usize + LATENCY_BOUNDS.len() + 1).map(Self)
    }

    fn field(&self, field: Field) -> &AtomicU64 {
        &self.0[field as usize]
    }

    /// Returns false while the circuit breaker is open.
    pub fn is_up(&self) -> bool {
        self.field(Field::Down).load(Relaxed) == 0
    }

    pub fn outage_count(&self) -> u64 {
        self.field(Field::Outages).load(Relaxed)
    }

    /// Returns the number of calls that failed or timed out.
    pub fn failure_count(&self) -> u64 {
        self.field(Field::Failures).load(Relaxed)
    }

    /// Returns whether Redis is a cluster, in which the link handles timeouts per shard.
    pub fn is_sharded(&self) -> bool {
        self.field(Field::Sharded).load(Relaxed) != 0
    }

    /// Returns the number of commands that failed with `Scope::Shard`.
    pub fn shard_failure_count(&self) -> u64 {
        self.field(Field::ShardFailures).load(Relaxed)
    }

    /// Returns the non-cumulative call count per bucket of [`LATENCY_BOUNDS`], and the latency sum.
    pub fn latency(&self) -> ([u64; LATENCY_BOUNDS.len() + 1], Duration) {
        let buckets =
            std::array::from_fn(|index| self.0[Field::FirstBucket as usize + index].load(Relaxed));
        (
            buckets,
            Duration::from_micros(self.field(Field::LatencySum).load(Relaxed)),
        )
    }

    pub(super) fn record_latency(&self, latency: Duration) {
        let micros = latency.as_micros() as u64;
        let bucket = LATENCY_BOUNDS.partition_point(|&bound| bound < micros);
        self.0[Field::FirstBucket as usize + bucket].fetch_add(1, Relaxed);
        self.field(Field::LatencySum).fetch_add(micros, Relaxed);
    }

    pub(super) fn set_sharded(&self, is_sharded: bool) {
        self.field(Field::Sharded).store(is_sharded.into(), Relaxed);
    }

    /// Counts a shard failure. Returns true at most once a minute, to rate-limit logging.
    pub(super) fn record_shard_failure(&self) -> bool {
        self.field(Field::ShardFailures).fetch_add(1, Relaxed);
        let now = SystemTime::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .as_secs();
        let renew = |last: u64| (now.abs_diff(last) >= 60).then_some(now);
        let warned_at = self.field(Field::ShardWarnedAt);
        warned_at.try_update(Relaxed, Relaxed, renew).is_ok()
    }

    pub(super) fn record_success(&self) {
        if self.field(Field::ConsecutiveFailures).load(Relaxed) != 0 {
            self.field(Field::ConsecutiveFailures).store(0, Relaxed);
        }
    }

    /// Returns true if this failure opened the circuit breaker.
    pub(super) fn record_failure(&self) -> bool {
        self.field(Field::Failures).fetch_add(1, Relaxed);
        self.field(Field::ConsecutiveFailures).fetch_add(1, Relaxed) + 1 >= FAILURE_THRESHOLD
            && self.set_down()
    }

    /// Returns false if the circuit breaker was already open.
    pub(super) fn set_down(&self) -> bool {
        let started = self.field(Field::Down).swap(1, Relaxed) == 0;
        self.field(Field::Outages)
            .fetch_add(started.into(), Relaxed);
        started
    }

    /// Returns false if the circuit breaker was already closed.
    pub(super) fn set_up(&self) -> bool {
        let ended = !self.is_up() && self.field(Field::Down).swap(0, Relaxed) == 1;
        if ended {
            self.record_success();
        }
        ended
    }
}
