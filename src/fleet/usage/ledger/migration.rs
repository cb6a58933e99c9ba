//! Moves a ledger to new memory at a reload.
//!
//! Old workers keep charging the old ledger, which is then **retired**. The new workers also scan
//! it, so that its changes reach Redis even if the old workers exit during an outage.

use std::sync::atomic::Ordering::Relaxed;

use super::set::WAYS;
use super::{Ledger, ReconcileScope};
use crate::fleet::usage::state::KeyState;
use crate::limiter::{Millis, Rule};

/// About 1 ms of work.
const SETS_PER_STEP: usize = 512;

impl Ledger {
    /// Copies the entries of `old` into this unused ledger. Unconfirmed changes are moved, so that
    /// workers still using `old` do not send them too.
    pub fn migrate_from(&self, old: &Self, rule: &Rule, now: Millis) {
        for set in (0..old.sets).filter_map(|set| old.get_used_set(set)) {
            let _lock = set.index.lock();
            for way in (0..WAYS).filter(|&way| set.index.is_live(way, now)) {
                let mut entry = set.snapshot(way, rule.into(), now);
                self.update(set.ways[way].digest(), entry.limit, now, |copy| {
                    *copy = entry.hand_over();
                });
                set.write(way, &mut entry, now);
            }
        }
        self.set_node_count(old.node_count());
        (self.header().evictions).store(old.eviction_count(), Relaxed);
        self.request_reconcile(ReconcileScope::All);
    }

    pub fn retire(&self) {
        self.header().retirement_cursor.store(1, Relaxed);
    }

    /// Returns true from [`Self::retire`] until the memory is freed.
    pub fn is_retired(&self) -> bool {
        self.header().retirement_cursor.load(Relaxed) != 0
    }

    /// Checks the next sets of a retired ledger that no process charges any more. Frees the memory
    /// once Redis has confirmed all its changes.
    pub fn free_if_confirmed(&self, rule: &Rule, now: Millis) {
        let cursor = &self.header().retirement_cursor;
        let Some(start) = (cursor.load(Relaxed) as usize).checked_sub(1) else {
            return;
        };
        let end = self.sets.min(start.saturating_add(SETS_PER_STEP));
        let mut has_changes = false;
        for set in start..end {
            self.for_each_in(set, rule.into(), now, |_, entry| {
                has_changes |= entry.needs_sync(0) || entry.awaits_confirmation();
            });
        }
        if has_changes {
            self.request_reconcile(ReconcileScope::Unsynced);
        } else if end == self.sets {
            self.memory.discard();
        } else {
            let _ = cursor.compare_exchange(start as u64 + 1, end as u64 + 1, Relaxed, Relaxed);
        }
    }
}
