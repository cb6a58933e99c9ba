//! The shared memory in which the workers of a node publish their first waiters.
//!
//! Each worker publishes its waiters only in its own worker slot, so no lock is needed and a kill
//! leaves no partial update. A worker slot is ignored once its heartbeat is `HEARTBEAT_TIMEOUT_MS`
//! old.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use portable_atomic::AtomicU128;

use super::rank::{Rank, Ticket};
use super::tenant_table::TenantTable;
use crate::limiter::Millis;
use crate::shared_struct;

/// The maximum number of child processes of one nginx master.
pub const WORKER_SLOTS: usize = 1024;
/// A worker with no heartbeat for this long is considered dead or stalled, and its waiters are
/// ignored.
pub const HEARTBEAT_TIMEOUT_MS: Millis = 1000;

const BUCKET_COUNT: usize = 256;
const WAYS: usize = 8;
const TAG_BITS: u32 = 16;

/// Identifies one key of one zone, for whose permits a waiter waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lane(u32);

impl Lane {
    /// Derives the lane from the high bits of `keyed_hash`, the key's hash under the zone's secret.
    pub fn new(keyed_hash: u64) -> Self {
        Self((keyed_hash >> (u64::BITS - BUCKET_COUNT.ilog2() - TAG_BITS)) as u32)
    }

    fn bucket_index(self) -> usize {
        (self.0 >> TAG_BITS) as usize
    }

    fn matches_entry(self, entry: u128) -> bool {
        entry != 0 && entry as u16 == self.0 as u16
    }
}

shared_struct! {
    /// The first waiter of each worker in each lane. All upstreams of a node use one instance,
    /// because they may share a zone. Only the pages of worker slots in use are touched.
    pub struct QueueHeads {
        /// A bit mask of the worker slots that have waiters.
        busy_mask: [AtomicU64; WORKER_SLOTS / 64],
        last_ticket: AtomicU64,
        workers: [WorkerSlot; WORKER_SLOTS],
    }
}

shared_struct! {
    #[repr(align(64))]
    struct WorkerSlot {
        /// `rank << TAG_BITS | tag` for the first waiter of each lane, or 0 for a free way.
        lanes: [[AtomicU128; WAYS]; BUCKET_COUNT],
        tenants: TenantTable,
        process_id: AtomicU64,
        heartbeat: AtomicU64,
        /// Set by other workers: a bit mask of the buckets whose lanes may have permits available.
        notified_buckets: [AtomicU64; BUCKET_COUNT / 64],
        /// Set by other workers: one of this worker's waiters may have been displaced.
        overflow_flag: AtomicU64,
    }
}

impl QueueHeads {
    /// Returns whether no worker has a waiter. This is the only cost per request while nothing is
    /// queued.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.busy_mask.iter().all(|word| word.load(SeqCst) == 0)
    }

    /// Yields the worker slots that have waiters and an unexpired heartbeat.
    pub(super) fn iter_busy_workers(&self, now: Millis) -> impl Iterator<Item = usize> {
        (self.busy_mask.iter().enumerate())
            .flat_map(|(index, word)| {
                iter_set_bits(word.load(SeqCst)).map(move |bit| index * 64 + bit)
            })
            .filter(move |&worker| {
                now < self.workers[worker].heartbeat.load(SeqCst) + HEARTBEAT_TIMEOUT_MS
            })
    }

    /// Yields `(rank, worker)` for each worker's first waiter in `lane`.
    pub(super) fn iter_lane_heads(
        &self,
        lane: Lane,
        now: Millis,
    ) -> impl Iterator<Item = (Rank, usize)> {
        self.iter_busy_workers(now).filter_map(move |worker| {
            let ways = &self.workers[worker].lanes[lane.bucket_index()];
            let mut entries = ways.iter().map(|way| way.load(SeqCst));
            let entry = entries.find(|&entry| lane.matches_entry(entry))?;
            Some((Rank(entry >> TAG_BITS), worker))
        })
    }

    /// Publishes `head` as the first waiter of `worker` in `lane`. If the bucket is full, the lane
    /// is not published, and only its own worker's periodic recheck serves it.
    pub(super) fn publish(&self, worker: usize, lane: Lane, head: Option<Rank>) {
        let ways = &self.workers[worker].lanes[lane.bucket_index()];
        let existing_way = ways.iter().find(|way| lane.matches_entry(way.load(SeqCst)));
        if let Some(way) = existing_way.or_else(|| ways.iter().find(|way| way.load(SeqCst) == 0)) {
            let pack_entry = |rank: Rank| rank.0 << TAG_BITS | u128::from(lane.0 as u16);
            way.store(head.map_or(0, pack_entry), SeqCst);
        }
    }

    pub(super) fn get_tenant_table(&self, worker: usize) -> &TenantTable {
        &self.workers[worker].tenants
    }

    /// Flags `lane` for `worker` to recheck. Returns the process id to wake, or `None` if the flag
    /// was already set.
    pub(super) fn notify_lane(&self, worker: usize, lane: Lane) -> Option<u64> {
        let (slot, bit) = (&self.workers[worker], 1 << (lane.bucket_index() % 64));
        let previous_mask = slot.notified_buckets[lane.bucket_index() / 64].fetch_or(bit, SeqCst);
        (previous_mask & bit == 0).then(|| slot.process_id.load(SeqCst))
    }

    /// Returns and clears the ranges of lanes that were flagged for `worker`.
    pub(super) fn take_notified_lanes(&self, worker: usize) -> impl Iterator<Item = Range<Lane>> {
        let first_lane_of = |bucket: usize| Lane((bucket as u32) << TAG_BITS);
        (self.workers[worker].notified_buckets.iter().enumerate())
            .filter(|(_, word)| word.load(SeqCst) != 0)
            .flat_map(|(index, word)| {
                iter_set_bits(word.swap(0, SeqCst)).map(move |bit| index * 64 + bit)
            })
            .map(move |bucket| first_lane_of(bucket)..first_lane_of(bucket + 1))
    }

    /// Flags `worker` to check for displaced waiters. The result is as for [`Self::notify_lane`].
    pub(super) fn notify_overflow(&self, worker: usize) -> Option<u64> {
        let slot = &self.workers[worker];
        (slot.overflow_flag.swap(1, SeqCst) == 0).then(|| slot.process_id.load(SeqCst))
    }

    pub(super) fn take_overflow_flag(&self, worker: usize) -> bool {
        let flag = &self.workers[worker].overflow_flag;
        flag.load(SeqCst) != 0 && flag.swap(0, SeqCst) != 0
    }

    /// Assigns slot `worker` to `process_id`, and clears any state left by a killed worker.
    pub(super) fn register(&self, worker: usize, process_id: u64) {
        let slot = &self.workers[worker];
        slot.heartbeat.store(0, SeqCst);
        if self.busy_mask[worker / 64].load(SeqCst) & 1 << (worker % 64) != 0 {
            (slot.lanes.as_flattened().iter()).for_each(|way| way.store(0, SeqCst));
            slot.tenants.clear();
            self.set_busy(worker, false);
        }
        (slot.notified_buckets.iter()).for_each(|word| word.store(0, SeqCst));
        slot.overflow_flag.store(0, SeqCst);
        slot.process_id.store(process_id, SeqCst);
    }

    /// The busy bit must be set before a worker publishes its first waiter, and cleared after it
    /// removes its last.
    pub(super) fn set_busy(&self, worker: usize, is_busy: bool) {
        let (word, bit) = (&self.busy_mask[worker / 64], 1 << (worker % 64));
        if is_busy {
            word.fetch_or(bit, SeqCst);
        } else {
            word.fetch_and(!bit, SeqCst);
        }
    }

    pub(super) fn record_heartbeat(&self, worker: usize, now: Millis) {
        self.workers[worker].heartbeat.store(now, SeqCst);
    }

    pub(super) fn next_ticket(&self) -> Ticket {
        Ticket(self.last_ticket.fetch_add(1, SeqCst) + 1)
    }
}

/// Yields the indices of the set bits of `word`.
fn iter_set_bits(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros() as usize)?;
        word &= word - 1;
        Some(bit)
    })
}
