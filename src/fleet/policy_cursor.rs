//! A node's position in the policy log in Redis. All of its workers share it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use portable_atomic::AtomicU128;

use crate::limiter::Millis;

/// The minimum interval between two periodic reads by one node.
const READ_INTERVAL: Millis = 400;

const SEQUENCE_BITS: u32 = 54;
const SEQUENCE_MASK: u128 = (1 << SEQUENCE_BITS) - 1;

#[derive(Clone, Copy)]
pub(super) struct PolicyPosition {
    /// 20 bits that identify the log and its server.
    pub log_id: u64,
    /// The log's last sequence number at the latest read. Redis has lost data if it lacks it.
    pub checkpoint: u64,
    /// The sequence number up to which all entries were merged. 0 before the first read.
    pub read_sequence: u64,
}

impl PolicyPosition {
    fn pack(self) -> u128 {
        let fields = [self.log_id, self.checkpoint, self.read_sequence];
        let append = |bits, field| bits << SEQUENCE_BITS | u128::from(field) & SEQUENCE_MASK;
        fields.into_iter().fold(0, append)
    }
}

crate::shared_struct! {
    pub(super) struct PolicyCursor {
        position: AtomicU128,
        /// Identifies the tables of the newest workers.
        tables_hash: AtomicU64,
        read_due_at: AtomicU64,
        /// An upper bound of Redis's time minus the monotonic time, or 0 if it is unknown.
        clock_offset: AtomicU64,
    }
}

impl PolicyCursor {
    pub fn get_position(&self) -> PolicyPosition {
        let bits = self.position.load(SeqCst);
        let [read_sequence, checkpoint, log_id] =
            [0, 1, 2].map(|index| (bits >> (index * SEQUENCE_BITS) & SEQUENCE_MASK) as u64);
        PolicyPosition {
            log_id,
            checkpoint,
            read_sequence,
        }
    }

    /// Returns false, and changes nothing, if the position is no longer `from`.
    pub fn try_advance(&self, from: PolicyPosition, to: PolicyPosition) -> bool {
        (self
            .position
            .compare_exchange(from.pack(), to.pack(), SeqCst, SeqCst))
        .is_ok()
    }

    /// Restarts the read for a new worker. It may have other tables, or replace a worker that was
    /// killed before it merged a page.
    pub fn rewind(&self, tables_hash: u64) {
        self.tables_hash.store(tables_hash, SeqCst);
        self.position.fetch_and(!SEQUENCE_MASK, SeqCst);
        self.read_due_at.store(0, SeqCst);
    }

    pub fn has_tables(&self, tables_hash: u64) -> bool {
        self.tables_hash.load(SeqCst) == tables_hash
    }

    pub fn is_read_due(&self, now: Millis) -> bool {
        self.read_due_at.load(SeqCst) <= now
    }

    pub fn postpone_read(&self, now: Millis) {
        self.read_due_at.store(now + READ_INTERVAL, SeqCst);
    }

    /// Returns an upper bound of Redis's time at `now`, once any worker has had a reply.
    pub fn to_redis_time(&self, now: Millis) -> Option<Millis> {
        let offset = self.clock_offset.load(SeqCst);
        (offset != 0).then(|| now.wrapping_add(offset))
    }

    /// Stores the `redis_time` that a call sent at `sent_at` returned.
    pub fn set_redis_time(&self, redis_time: Millis, sent_at: Millis) {
        // 1 ms for the rounding of both clocks, and 1 ms to exceed a version of the same time.
        (self.clock_offset).store((redis_time + 2).wrapping_sub(sent_at), SeqCst);
    }
}
