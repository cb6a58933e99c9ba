//! Moves usage between rows: from a zone's previous memory, and from a key's former id.

use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

use siphasher::sip::SipHasher13;

use super::encoding::TRANSFER_ID_BITS;
use super::journal::encode_label;
use super::row::{MAX_CREDIT, PeriodUsage, Plan, Row};
use super::rows::Rows;
use crate::limiter::key::{Fingerprint, GOLDEN_RATIO};
use crate::limiter::time::Millis;

impl PeriodUsage {
    /// Adds what another copy of this period has gained from `before` to `after`.
    fn add_difference(&mut self, before: &Self, after: &Self) {
        let increase = |get: fn(&Self) -> u64| get(after).saturating_sub(get(before));
        self.credit = (self.credit + increase(|period| period.credit)).min(MAX_CREDIT);
        self.notified |= after.notified;
        self.has_success |= after.has_success;
        if self.plan == Plan::Unknown {
            self.plan = after.plan;
        }
        if after.generation > self.generation {
            self.start_generation(after.generation, 0);
        }
        if after.generation == self.generation {
            let before = Some(*before).filter(|before| before.generation == after.generation);
            let before = before.unwrap_or_default();
            // In a source of state file format 2, a refund lowers `charged`.
            let refund = before.charged.saturating_sub(after.charged)
                + after.refunded.saturating_sub(before.refunded);
            self.charged =
                (self.charged).saturating_add(after.charged.saturating_sub(before.charged));
            self.refunded = self.refunded.saturating_add(refund);
            self.remote = self.remote.max(after.remote);
            if self.sync == [0; 8] {
                self.sync = after.sync;
            }
        }
    }
}

impl Row {
    /// Returns the period of this row that corresponds to `other`, and starts it if necessary.
    fn match_period(&mut self, other: &PeriodUsage) -> Option<&mut PeriodUsage> {
        let midpoint = other.start.midpoint(other.end);
        if midpoint >= self.current.end {
            self.start_period(other.start.max(self.current.end)..other.end);
            self.current.plan = Plan::Unknown;
        } else if midpoint < self.current.start {
            if midpoint >= self.previous.end {
                self.previous = PeriodUsage::new(other.start..other.end);
            }
            return Some(&mut self.previous).filter(|previous| midpoint >= previous.start);
        }
        Some(&mut self.current)
    }

    fn add_difference(&mut self, mut before: Self, after: &Self) {
        for period in [&after.previous, &after.current] {
            let baseline = before.find_period(period.end).copied().unwrap_or_default();
            if period.end != 0
                && let Some(target) = self.match_period(period)
            {
                target.add_difference(&baseline, period);
            }
        }
        if self.anchor == 0 {
            self.anchor = after.anchor;
        }
        if after.last_credit_id != before.last_credit_id {
            self.last_credit_id = after.last_credit_id;
        }
    }
}

impl Rows<'_> {
    /// Returns a value that changes whenever the row at `index` does.
    pub fn get_change_token(&self, index: usize) -> u64 {
        let word = self.hot[index].counters.load(SeqCst);
        ((word >> 64) as u64).wrapping_mul(GOLDEN_RATIO) ^ word as u64
    }

    /// Returns the row at `index` as it is stored, with its fingerprint and its label.
    pub fn read_stored(&self, index: usize) -> Option<(Row, Option<Fingerprint>, String)> {
        let locked = self.lock_row(index);
        let bits = Some(self.hot[index].fingerprint.load(Acquire)).filter(|&bits| bits != 0);
        let row = Some(locked.read()).filter(Row::has_period)?;
        Some((row, bits.map(Fingerprint::from_hash), locked.read_label()))
    }

    /// Adds to the row of `id` what a row of another memory has gained from `before` to `after`.
    pub fn merge_row(&self, id: u128, [before, after]: [&Row; 2], label: &str, now: Millis) {
        let locked = self.lock_or_create(id, now);
        locked.write(|row| {
            if id != after.id && row.has_period() {
                row.add_difference_of_other_id(*before, *after);
            } else if row.has_period() || before.has_period() {
                row.add_difference(*before, after);
            } else {
                *row = Row {
                    id,
                    retained_until: 0,
                    ..*after
                };
            }
            self.extend_retention(row, after.retained_until, now);
        });
        if !label.is_empty() {
            locked.write_label(encode_label(label.as_bytes()));
        }
    }

    /// Continues the identity and the counters of `source`.
    pub fn copy_header(&self, source: &Rows) {
        let (target, source) = (self.header, source.header);
        for (target, source) in [
            (&target.store_id, &source.store_id),
            (&target.creation_count, &source.creation_count),
            (&target.live_evictions, &source.live_evictions),
            (&target.loss_count, &source.loss_count),
        ] {
            target.store(source.load(Relaxed), Relaxed);
        }
    }

    /// Leaves transfers to a copy of these rows. If both made one, a merge would add it twice.
    pub fn stop_transfers(&self) {
        let _guard = self.header.index_lock.acquire(self.lock_host);
        self.header.has_successor.store(1, Relaxed);
    }

    /// Moves the usage and the credit of `former_id` to `id`. The former row is refunded.
    /// Returns false if there was nothing to move.
    ///
    /// The new row stores a hash of the former one in the same write as its usage, so a transfer
    /// that a killed process left half done is completed, not repeated.
    pub fn transfer_row(&self, former_id: u128, id: u128, now: Millis) -> bool {
        let read_former = || {
            let locked = self.try_lock_by_id(former_id)?;
            let row = Some(locked.read()).filter(|row| row.has_period() && row.has_balance())?;
            Some((row, locked.read_label()))
        };
        if self
            .lock_by_id(former_id)
            .is_none_or(|locked| !locked.read().has_balance())
        {
            return false;
        }
        drop(self.lock_or_create(id, now));
        let _guard = self.header.index_lock.acquire(self.lock_host);
        if self.header.has_successor.load(Relaxed) != 0 {
            return false;
        }
        let Some(((former, label), locked)) =
            read_former().and_then(|former| Some((former, self.try_lock_by_id(id)?)))
        else {
            return false;
        };
        let hash = SipHasher13::new().hash(former.encode().map(u64::to_le_bytes).as_flattened());
        let transfer_id = (hash >> (u64::BITS - TRANSFER_ID_BITS)).max(1) as u32;
        locked.write(|row| {
            if std::mem::replace(&mut row.last_transfer_id, transfer_id) != transfer_id {
                row.add_transfer(&former);
            }
        });
        if !label.is_empty() {
            locked.write_label(encode_label(label.as_bytes()));
        }
        drop(locked);
        if let Some(locked) = self.try_lock_by_id(former_id) {
            locked.write(|row| row.remove_transfer(&former));
        }
        true
    }
}

impl Row {
    pub(super) fn has_balance(&self) -> bool {
        ([&self.current, &self.previous].iter()).any(|period| period.used() + period.credit > 0)
    }

    /// Like `add_difference`, but the generations and the Redis state of two ids are unrelated.
    fn add_difference_of_other_id(&mut self, mut before: Self, mut after: Self) {
        for period in [&mut after.previous, &mut after.current] {
            let target = (period.end != 0).then(|| self.match_period(period));
            let generation = target.flatten().map_or(0, |target| target.generation);
            if let Some(baseline) = before.find_period(period.end) {
                if baseline.generation != period.generation {
                    (baseline.charged, baseline.refunded) = (0, 0);
                }
                baseline.generation = generation;
            }
            (period.generation, period.sync) = (generation, Default::default());
        }
        self.add_difference(before, &after);
    }

    fn add_transfer(&mut self, former: &Self) {
        self.add_difference_of_other_id(Self::default(), *former);
        self.retained_until = self.retained_until.max(former.retained_until);
        self.is_hidden |= former.is_hidden;
    }

    fn remove_transfer(&mut self, moved: &Self) {
        for moved in [&moved.previous, &moved.current] {
            if let Some(period) = self.find_period(moved.end) {
                (period.remote, period.credit, period.has_success) = (0, 0, false);
                period.add_refund(moved.charged.saturating_sub(moved.refunded));
            }
        }
        (self.is_transferred, self.retained_until) = (true, 0);
    }
}
