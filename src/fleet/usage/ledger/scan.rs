//! The progress of a zone's background scan, which the workers of a node share.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::shared_struct;

/// Selects the keys that a scan synchronizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReconcileScope {
    /// Keys with changes that Redis has not confirmed.
    Unsynced,
    /// Also all keys that should exist in Redis, after possible data loss.
    All,
}

/// Each pass over the chunks takes this many positions, because their number can grow.
const PASS_LENGTH: u64 = 1 << 28;

shared_struct! {
    pub struct Scan {
        /// The pass times `PASS_LENGTH`, plus the index of the next chunk.
        position: AtomicU64,
        /// The position at which each scope ends.
        end_positions: [AtomicU64; 2],
    }
}

impl Scan {
    /// Requests that every chunk is visited once more.
    pub fn request(&self, scope: ReconcileScope) {
        let end = self.position.load(Relaxed).wrapping_add(PASS_LENGTH);
        if self.end_positions[scope as usize].load(Relaxed) < end {
            self.end_positions[scope as usize].fetch_max(end, Relaxed);
        }
    }

    pub fn is_pending(&self) -> bool {
        self.find_scope(self.position.load(Relaxed)).is_some()
    }

    /// Returns the next chunk to scan, exclusively to this caller.
    pub fn claim_chunk(&self, chunk_count: usize) -> Option<(usize, ReconcileScope)> {
        let mut claimed = None;
        let advance = |position: u64| {
            let chunk = (position % PASS_LENGTH) as usize;
            claimed = self.find_scope(position).map(|scope| (chunk, scope));
            claimed.map(|_| match chunk + 1 < chunk_count {
                true => position + 1,
                false => (position | (PASS_LENGTH - 1)).wrapping_add(1),
            })
        };
        self.position.try_update(Relaxed, Relaxed, advance).ok()?;
        claimed
    }

    fn find_scope(&self, position: u64) -> Option<ReconcileScope> {
        let mut scopes = [ReconcileScope::All, ReconcileScope::Unsynced].into_iter();
        scopes.find(|&scope| position < self.end_positions[scope as usize].load(Relaxed))
    }
}
