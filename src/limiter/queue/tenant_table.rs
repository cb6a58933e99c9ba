//! The summary that a worker publishes for each tenant that has waiters in it.
//!
//! A reader may observe a partially updated entry. At worst, one waiter is then served out of
//! order.

use std::sync::atomic::{
    AtomicU64,
    Ordering::{Acquire, Release},
};

use super::rank::{Priority, Ticket};
use crate::shared_struct;

const BUCKET_COUNT: usize = 512;
const WAYS: usize = 8;

/// Identifies the waiters of one upstream that have the same priority and `fair=` value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct TenantId(pub u64);

impl TenantId {
    pub fn new(upstream: u64, priority: Priority, keyed_hash: u64) -> Self {
        let mix = |hash: u64, word: u64| {
            let product = (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            product ^ product >> 32
        };
        let words = [upstream, priority.index() as u64, keyed_hash];
        // 0 marks a free entry.
        Self(words.into_iter().fold(1, mix).max(1))
    }
}

/// A summary of one tenant's waiters in one worker.
#[derive(Clone, Copy, Debug)]
pub(super) struct TenantEntry {
    pub waiter_count: u64,
    /// The next round that one of these waiters has reserved, or 0.
    pub round: u64,
    pub latest_ticket: Ticket,
}

shared_struct! {
    pub(super) struct TenantTable {
        buckets: [Bucket; BUCKET_COUNT],
    }
}

shared_struct! {
    struct Bucket {
        ids: [AtomicU64; WAYS],
        entries: [SharedEntry; WAYS],
    }
}

shared_struct! {
    struct SharedEntry {
        waiter_count: AtomicU64,
        round: AtomicU64,
        latest_ticket: AtomicU64,
    }
}

impl Bucket {
    fn find(&self, id: u64) -> Option<usize> {
        self.ids.iter().position(|way| way.load(Acquire) == id)
    }
}

impl TenantTable {
    pub fn get(&self, id: TenantId) -> Option<TenantEntry> {
        let bucket = self.get_bucket(id);
        let entry = &bucket.entries[bucket.find(id.0)?];
        Some(TenantEntry {
            waiter_count: entry.waiter_count.load(Acquire),
            round: entry.round.load(Acquire),
            latest_ticket: Ticket(entry.latest_ticket.load(Acquire)),
        })
    }

    /// Publishes `new_entry`. If the bucket is full, the tenant is not published, and each worker
    /// schedules it independently.
    pub fn set(&self, id: TenantId, new_entry: TenantEntry) {
        let bucket = self.get_bucket(id);
        if let Some(way) = bucket.find(id.0).or_else(|| bucket.find(0)) {
            let entry = &bucket.entries[way];
            entry.waiter_count.store(new_entry.waiter_count, Release);
            entry.round.store(new_entry.round, Release);
            entry
                .latest_ticket
                .store(new_entry.latest_ticket.0, Release);
            bucket.ids[way].store(id.0, Release);
        }
    }

    pub fn remove(&self, id: TenantId) {
        let bucket = self.get_bucket(id);
        if let Some(way) = bucket.find(id.0) {
            bucket.ids[way].store(0, Release);
        }
    }

    pub fn clear(&self) {
        let ids = self.buckets.iter().flat_map(|bucket| &bucket.ids);
        ids.for_each(|id| id.store(0, Release));
    }

    fn get_bucket(&self, id: TenantId) -> &Bucket {
        &self.buckets[id.0 as usize % BUCKET_COUNT]
    }
}
