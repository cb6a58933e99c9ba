//! A billing zone in Redis. The node's state for a key is its row, and an operation carries a
//! period's totals, so it can be repeated by any worker at any time.

mod report;
mod result;
mod stored;
mod sync;
mod usage;

use std::ops::Range;

pub(super) use self::report::{RESULT_SIZE, decode_result};
pub(super) use self::result::RowResult;
pub use self::stored::{StoredPeriod, StoredRow};
use self::sync::{PeriodSync, RowSync, StoredUsage};
use super::entry::Batch;
use crate::fleet::key::Digest;
use crate::limiter::billing::{MAX_USAGE, PeriodUsage, Plan, Row, Rows};
use crate::limiter::{Calendar, Millis, Permits};

const CURRENT: usize = 0;
const PREVIOUS: usize = 1;

/// A row with its decoded replication state.
pub(super) struct BillingEntry<'r> {
    row: &'r mut Row,
    calendar: Calendar,
    store_id: u64,
    /// Indexed by `CURRENT` and `PREVIOUS`, like `active`.
    syncs: [PeriodSync; 2],
    /// The period that requests are charged to. A faster clock may have started the next one.
    active: usize,
    key_sync: RowSync,
}

/// A key's usage in a ledger file of format 1.
pub(super) struct LegacyUsage {
    pub period_end: Millis,
    pub plan: Permits,
    pub reset_mark: u64,
    /// The creation time of the key in Redis that contains `sent`.
    pub created_at: Millis,
    pub sent: Permits,
    pub unsent: Permits,
    pub fleet_usage: Permits,
}

impl<'r> BillingEntry<'r> {
    #[inline]
    pub fn new(row: &'r mut Row, calendar: Calendar, store_id: u64, now: Millis) -> Self {
        let is_early = (row.previous.start..row.previous.end).contains(&now);
        Self {
            calendar,
            store_id,
            syncs: [&row.current, &row.previous].map(|period| PeriodSync::decode(&period.sync)),
            active: if is_early { PREVIOUS } else { CURRENT },
            key_sync: RowSync::decode(row),
            row,
        }
    }

    /// Calls `modify` on the row of `id`, which is created if necessary.
    #[inline]
    pub fn update<R>(
        rows: &Rows,
        id: Digest,
        calendar: Calendar,
        now: Millis,
        modify: impl FnOnce(&mut BillingEntry) -> R,
    ) -> R {
        rows.update(id, &calendar, now, |row| {
            let mut entry = BillingEntry::new(row, calendar, rows.store_id(), now);
            let result = modify(&mut entry);
            [entry.row.current.sync, entry.row.previous.sync] =
                entry.syncs.each_ref().map(PeriodSync::encode);
            entry.row.replication = entry.key_sync.encode(entry.row.current.start, now);
            result
        })
    }

    /// Makes the row's label, plan and anchor replace those in Redis.
    pub fn publish_terms(&mut self) {
        self.key_sync.has_unpublished_terms = true;
    }

    /// Adds `usage` to the row, unless the row has usage of that period.
    pub fn import(&mut self, usage: &LegacyUsage) {
        let period_end = usage.period_end;
        if self.row.current.end != period_end && self.row.previous.end == 0 {
            // Usage counts until a period starts at or after its end.
            let Range { start, end } = self.get_range(CURRENT);
            match period_end <= start {
                true => {
                    self.row.previous = PeriodUsage::new(period_end - (end - start)..period_end)
                }
                false => self.row.current.end = period_end,
            }
        }
        let index = self.find_period(period_end);
        let Some(index) = index.filter(|&index| self.period(index).charged == 0) else {
            return;
        };
        let period = self.period_mut(index);
        period.start_generation(usage.reset_mark << 16, usage.sent + usage.unsent);
        period.plan = Plan::Limit(usage.plan);
        period.remote = usage.fleet_usage.saturating_sub(usage.sent);
        self.syncs[index] = PeriodSync {
            created_at: usage.created_at,
            sent_changes: usage.sent,
            confirmed_changes: usage.sent,
            confirmed: StoredUsage {
                permits: usage.sent,
                interval: 0,
            },
            ..PeriodSync::default()
        };
    }

    #[inline]
    fn period(&self, index: usize) -> &PeriodUsage {
        [&self.row.current, &self.row.previous][index]
    }

    #[inline]
    fn period_mut(&mut self, index: usize) -> &mut PeriodUsage {
        match index {
            CURRENT => &mut self.row.current,
            _ => &mut self.row.previous,
        }
    }

    fn get_range(&self, index: usize) -> Range<Millis> {
        self.period(index).start..self.period(index).end
    }

    fn find_period(&self, end: Millis) -> Option<usize> {
        [CURRENT, PREVIOUS]
            .into_iter()
            .find(|&index| self.period(index).end == end)
    }

    /// Returns whether Redis should have the period at `index`.
    fn has_state(&self, index: usize) -> bool {
        let period = self.period(index);
        period.charged | period.refunded | period.generation | period.credit != 0
            || self.syncs[index].writer.id != 0
    }

    #[inline]
    fn period_needs_sync(&self, index: usize) -> bool {
        let sync = &self.syncs[index];
        sync.count_changes(self.period(index)) > sync.sent_changes || sync.writer.has_unsent_fence()
    }

    /// Adds `batch` to this node's usage of the period at `index`. Returns the permits added.
    #[inline]
    fn charge(&mut self, index: usize, batch: Batch) -> Permits {
        let period = self.period_mut(index);
        let permits = batch.permits.min(MAX_USAGE - period.used());
        period.charged += permits;
        let at = batch.at.min(period.end - 1).max(period.start);
        self.key_sync.history.add(Batch { at, permits });
        permits
    }

    /// Removes the period's history before `time`, after a reset. Returns the permits that remain.
    fn discard_history(&mut self, index: usize, time: Millis) -> Permits {
        let (range, mut remaining) = (self.get_range(index), 0);
        for &batch in std::mem::take(&mut self.key_sync.history).as_slice() {
            if !range.contains(&batch.at) || batch.at >= time {
                remaining += batch.permits * Permits::from(range.contains(&batch.at));
                self.key_sync.history.add(batch);
            }
        }
        if index == CURRENT {
            self.key_sync.fallback = Default::default();
        }
        remaining
    }
}
