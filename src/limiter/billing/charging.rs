//! Decides, charges and settles requests.
//!
//! The fast path loads a row's counters, then its summary, and commits by a compare-and-swap on the
//! counters. Every locked write changes their version, so the swap fails if the summary has changed.

use std::sync::atomic::Ordering::SeqCst;

use super::encoding::{Counters, HotRow, Summary};
use super::row::{MAX_USAGE, Plan, Row};
use super::rows::Rows;
use crate::limiter::algorithm::Reservation;
use crate::limiter::calendar::Calendar;
use crate::limiter::key::Fingerprint;
use crate::limiter::permits::{Decision, Permits};
use crate::limiter::reservation::PreparedUpdate;
use crate::limiter::time::Millis;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowKey {
    pub fingerprint: Fingerprint,
    pub id: u128,
}

#[derive(Clone, Copy)]
pub struct Request<'c> {
    pub key: RowKey,
    /// The limit in force, and the key's anchor.
    pub calendar: &'c Calendar,
    /// The plan to store in the row. `Plan::Unknown` keeps the stored one.
    pub plan: Plan,
    pub cost: Permits,
}

/// A charge, with the period and the generation that a refund must go to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receipt {
    pub permits: Permits,
    pub period_end: Millis,
    /// Whether the row needed no [`Rows::retain`] at the time of the charge.
    pub is_retained: bool,
    serial: u16,
    reset_count: u16,
}

impl From<Receipt> for Reservation {
    #[inline(always)]
    fn from(receipt: Receipt) -> Self {
        Self {
            permits: receipt.permits,
            charged_at: 0,
            position: receipt.period_end,
            reset_count: u64::from(receipt.is_retained) << 32
                | u64::from(receipt.serial) << 16
                | u64::from(receipt.reset_count),
        }
    }
}

impl From<Reservation> for Receipt {
    #[inline(always)]
    fn from(reservation: Reservation) -> Self {
        Self {
            permits: reservation.permits,
            period_end: reservation.position,
            is_retained: reservation.reset_count >> 32 != 0,
            serial: (reservation.reset_count >> 16) as u16,
            reset_count: reservation.reset_count as u16,
        }
    }
}

/// A row as the fast path has read it.
struct Observation<'m> {
    hot: &'m HotRow,
    word: u128,
    counters: Counters,
    summary: Summary,
}

impl Observation<'_> {
    /// Returns whether no locked write has started since the row was read.
    #[inline(always)]
    fn is_consistent(&self) -> bool {
        let latest = Counters::decode(self.hot.counters.load(SeqCst));
        !latest.is_frozen && latest.version == self.counters.version
    }

    #[inline(always)]
    fn can_charge(&self, cost: Permits) -> bool {
        cost <= Counters::MAX_DELTA - self.counters.charged && self.summary.used + cost <= MAX_USAGE
    }

    /// Returns false if the counters have changed since they were loaded.
    #[inline(always)]
    fn try_add(&self, increment: u128) -> bool {
        let counters = &self.hot.counters;
        (counters.compare_exchange(self.word, self.word + increment, SeqCst, SeqCst)).is_ok()
    }

    #[inline(always)]
    fn build_receipt(&self, permits: Permits) -> Receipt {
        Receipt {
            permits,
            period_end: self.summary.end,
            is_retained: self.summary.has_success,
            serial: self.summary.serial,
            reset_count: self.summary.reset_count,
        }
    }
}

impl Request<'_> {
    #[inline(always)]
    fn decide_on_summary(&self, summary: &Summary, now: Millis) -> Decision {
        (self.calendar).decide_usage(summary.used, summary.credit, self.cost, summary.end - now)
    }

    fn decide_on_row(&self, row: &Row, now: Millis) -> Decision {
        let (period, ttl_ms) = (&row.current, row.expires_at().saturating_sub(now));
        (self.calendar).decide_usage(period.used(), period.credit, self.cost, ttl_ms)
    }
}

impl Row {
    fn charge(&mut self, permits: Permits) -> Receipt {
        self.current.add_charge(permits);
        Receipt {
            permits,
            period_end: self.current.end,
            is_retained: self.current.has_success,
            serial: self.serial as u16,
            reset_count: self.current.reset_count,
        }
    }
}

impl<'m> Rows<'m> {
    /// Decides `request`, and charges it if it is allowed. Returns `None` for a refusal.
    #[inline(always)]
    pub fn acquire(
        &self,
        request: &Request,
        now: Millis,
        decision: &mut Decision,
    ) -> Option<Receipt> {
        while let Some(row) = self.observe_unchanged_terms(request, now) {
            *decision = request.decide_on_summary(&row.summary, now);
            if !decision.allowed {
                if row.summary.has_refusal && row.is_consistent() {
                    return None;
                }
                break;
            } else if !row.can_charge(request.cost) {
                break;
            } else if row.try_add(u128::from(request.cost) * Counters::ONE_CHARGED) {
                return Some(row.build_receipt(request.cost));
            }
        }
        self.update_for_request(request, now, |row| {
            *decision = request.decide_on_row(row, now);
            row.current.has_refusal |= !decision.allowed;
            decision.allowed.then(|| row.charge(request.cost))
        })
    }

    /// Computes an admission that needs only the compare-and-swap on the row's counters. Returns
    /// `None` in every other case.
    #[inline(always)]
    pub fn prepare_update(
        &self,
        request: &Request,
        now: Millis,
    ) -> Option<(Decision, PreparedUpdate<'m>)> {
        let row = self.observe_unchanged_terms(request, now)?;
        let decision = request.decide_on_summary(&row.summary, now);
        (decision.allowed && row.can_charge(request.cost)).then(|| {
            let update = PreparedUpdate {
                word: &row.hot.counters,
                expected: row.word,
                replacement: row.word + u128::from(request.cost) * Counters::ONE_CHARGED,
                reservation: row.build_receipt(request.cost).into(),
            };
            (decision, update)
        })
    }

    /// Returns the decision of [`Self::acquire`], and changes nothing.
    #[inline]
    pub fn peek(&self, request: &Request, now: Millis) -> Decision {
        match self.observe_running_period(request.key, request.calendar, now) {
            Some(row) if row.summary.anchor != 0 && row.is_consistent() => {
                request.decide_on_summary(&row.summary, now)
            }
            _ => {
                let row = self.get(request.key.id, request.calendar, now);
                let mut row = row.unwrap_or_default();
                row.advance(request.calendar, now);
                request.decide_on_row(&row, now)
            }
        }
    }

    /// Stores the plan and the anchor of `request`, and charges nothing.
    #[inline]
    pub fn record_terms(&self, request: &Request, now: Millis) {
        if self.observe_unchanged_terms(request, now).is_none() {
            self.update_for_request(request, now, |_| ());
        }
    }

    /// Charges `request` regardless of the limit.
    pub fn force_charge(&self, request: &Request, now: Millis) -> Receipt {
        while let Some(row) = self.observe_unchanged_terms(request, now)
            && row.can_charge(request.cost)
        {
            if row.try_add(u128::from(request.cost) * Counters::ONE_CHARGED) {
                return row.build_receipt(request.cost);
            }
        }
        self.update_for_request(request, now, |row| row.charge(request.cost))
    }

    /// Replaces the charge of `receipt` by `final_cost`. A surplus is charged to the current period.
    /// A refund goes to the receipt's period, unless its usage was set since. Returns the usage of
    /// the current period.
    pub fn settle(
        &self,
        key: RowKey,
        calendar: &Calendar,
        receipt: Receipt,
        final_cost: Permits,
        now: Millis,
    ) -> Permits {
        let surplus = final_cost.saturating_sub(receipt.permits);
        let refund = receipt.permits.saturating_sub(final_cost);
        while let Some(row) = self.observe_running_period(key, calendar, now)
            && (row.summary.end, row.summary.serial, row.summary.reset_count)
                == (receipt.period_end, receipt.serial, receipt.reset_count)
            && row.can_charge(surplus)
            && refund <= (Counters::MAX_DELTA - row.counters.refunded).min(row.summary.used)
        {
            let increment = u128::from(surplus) * Counters::ONE_CHARGED
                + u128::from(refund) * Counters::ONE_REFUNDED;
            if row.try_add(increment) {
                return row.summary.used + surplus - refund;
            }
        }
        self.update(key.id, calendar, now, |row| {
            if row.serial as u16 != receipt.serial {
                // The reservation was evicted with its row.
                row.current.add_charge(final_cost);
                return row.current.used();
            }
            row.current.add_charge(surplus);
            if let Some(period) = row.find_period(receipt.period_end)
                && period.reset_count == receipt.reset_count
            {
                period.add_refund(refund);
            }
            row.current.used()
        })
    }

    /// Returns the summary of the row of `key`. It takes no lock if the key's id is cached.
    #[inline]
    pub fn read_summary(&self, key: RowKey) -> Option<Summary> {
        self.read_hinted_summary(key).or_else(|| {
            let locked = self.lock_by_id(key.id)?;
            Some(self.peek_summary(locked.index))
        })
    }

    #[inline]
    pub(super) fn read_hinted_summary(&self, key: RowKey) -> Option<Summary> {
        let row = self.observe_row(key)?;
        row.is_consistent().then_some(row.summary)
    }

    /// The result may be inconsistent unless the caller holds the row's lock.
    pub(super) fn peek_summary(&self, index: usize) -> Summary {
        let hot = &self.hot[index];
        hot.load_summary(Counters::decode(hot.counters.load(SeqCst)))
    }

    #[inline(always)]
    fn observe_row(&self, key: RowKey) -> Option<Observation<'m>> {
        let hot = self.find_hinted_row(key.fingerprint)?;
        let word = hot.counters.load(SeqCst);
        let counters = Counters::decode(word);
        let summary = hot.load_summary(counters);
        (!counters.is_frozen && hot.load_id() == key.id).then_some(Observation {
            hot,
            word,
            counters,
            summary,
        })
    }

    #[inline(always)]
    fn observe_running_period(
        &self,
        key: RowKey,
        calendar: &Calendar,
        now: Millis,
    ) -> Option<Observation<'m>> {
        let row = self.observe_row(key)?;
        (now < row.summary.end && calendar.is_plausible_end(row.summary.end, now)).then_some(row)
    }

    #[inline(always)]
    fn observe_unchanged_terms(&self, request: &Request, now: Millis) -> Option<Observation<'m>> {
        let Request { calendar, plan, .. } = *request;
        let row = self.observe_running_period(request.key, calendar, now)?;
        let has_same_plan = row.summary.plan_code == plan.encode() || plan == Plan::Unknown;
        let has_same_anchor = row.summary.anchor == calendar.anchor() || !calendar.has_anchor();
        (has_same_plan && has_same_anchor).then_some(row)
    }

    #[inline(never)]
    fn update_for_request<R>(
        &self,
        request: &Request,
        now: Millis,
        modify: impl FnOnce(&mut Row) -> R,
    ) -> R {
        let locked = self.lock_or_create(request.key.id, now);
        self.insert_hint(request.key.fingerprint, locked.index);
        locked.write(|row| {
            row.advance(request.calendar, now);
            if request.plan != Plan::Unknown {
                row.current.plan = request.plan;
            }
            modify(row)
        })
    }
}
