//! Operations that read or change a key's usage without a decision: settling, forced charges and
//! refunds.

use super::algorithm::{Algorithm, Reservation};
use super::decision::Limiter;
use super::entry::{Entry, State, Status};
use super::key::Fingerprint;
use super::permits::{Permits, Usage, saturate_to_u32};
use super::rule::{Rule, reject_calendar, with_algorithm};
use super::slots::Slots;
use super::time::Millis;

impl Limiter<'_> {
    /// Settles `reservation` at its final `cost`. If `cost > reservation.permits`, the difference
    /// is charged at `now`, even above the limit. If it is lower, the difference is refunded, up to
    /// the unexpired part of the reservation.
    #[inline]
    pub fn settle_reservation(
        &self,
        key: Fingerprint,
        rule: &Rule,
        reservation: Reservation,
        cost: Permits,
        now: Millis,
    ) {
        if cost > reservation.permits {
            self.force_charge(key, rule, cost - reservation.permits, now);
        } else if cost < reservation.permits
            && !self
                .table
                .counters
                .resets
                .was_reset_since(key, reservation.reset_count)
        {
            self.refund_reservation(key, rule, &reservation, reservation.permits - cost, now);
        }
    }

    fn refund_reservation(
        &self,
        key: Fingerprint,
        rule: &Rule,
        reservation: &Reservation,
        permits: Permits,
        now: Millis,
    ) {
        match rule {
            Rule::Window(window) => window.refund_reservation(
                (&self.table, self.get_direct_word(key)),
                key,
                reservation.charged_at,
                permits,
                now,
            ),
            Rule::Bucket(bucket) => self.decrease_usage(key, |entry| {
                bucket.refund_reservation(entry.header.state(), reservation, permits, now)
            }),
            Rule::Calendar(_) => reject_calendar(),
            Rule::Slots(_) => self.release_slots(key, saturate_to_u32(permits), now),
        }
    }

    /// Refunds the `cost` most recently charged permits, or releases `cost` concurrency slots.
    pub fn refund_permits(&self, key: Fingerprint, rule: &Rule, cost: Permits, now: Millis) {
        match rule {
            Rule::Window(window) => self.decrease_usage(key, |entry| window.refund(entry, cost)),
            Rule::Bucket(bucket) => {
                self.decrease_usage(key, |entry| bucket.refund(entry.header.state(), cost, now))
            }
            Rule::Calendar(_) => reject_calendar(),
            Rule::Slots(_) => self.release_slots(key, saturate_to_u32(cost), now),
        }
    }

    #[inline]
    fn decrease_usage(&self, key: Fingerprint, compute_state: impl Fn(&Entry) -> State) {
        self.modify_entry(key, |entry| {
            entry.update(Status::Admitted, compute_state(entry))
        });
    }

    /// Charges `cost` regardless of the limit. Quota and rate usage saturates at no less than 100
    /// times the maximum limit, and slots are counted up to `Slots::MAX_LIMIT`.
    pub fn force_charge(
        &self,
        key: Fingerprint,
        rule: &Rule,
        cost: Permits,
        now: Millis,
    ) -> Reservation {
        let (mut stored_state, reset_count) = (0, self.table.counters.resets.count());
        let mut add_usage = |compute_state: &dyn Fn(Option<&Entry>, State) -> Option<State>| {
            self.upsert_state(key, rule, now, |entry| {
                stored_state = compute_state(entry, entry.map_or(0, |entry| entry.header.state()))?;
                Some(stored_state)
            })
        };
        match rule {
            _ if cost == 0 => {}
            Rule::Window(window) => add_usage(&|entry, _| window.force_charge(entry, cost, now)),
            Rule::Bucket(bucket) => {
                add_usage(&|_, state| Some(bucket.force_charge(state, cost, now)))
            }
            Rule::Calendar(_) => reject_calendar(),
            Rule::Slots(_) => {
                _ = self.acquire_permits(key, &Rule::Slots(Slots::new(Slots::MAX_LIMIT)), cost, now)
            }
        }
        with_algorithm!(rule, algorithm => {
            algorithm.build_reservation(stored_state, cost, reset_count, now)
        })
    }

    /// Stores the result of `compute_state`, inserting `key` if it is absent. A result of `None`
    /// causes a retry.
    #[inline]
    pub(super) fn upsert_state(
        &self,
        key: Fingerprint,
        rule: &Rule,
        now: Millis,
        mut compute_state: impl FnMut(Option<&Entry>) -> Option<State>,
    ) {
        loop {
            let entry = self.table.find(key);
            let try_store =
                |next_state| self.store_state(entry.as_ref(), next_state, key, rule, now);
            if compute_state(entry.as_ref()).is_some_and(try_store) {
                return;
            }
        }
    }

    /// Returns the total usage of `key` in whole permits. It may exceed the limit.
    pub fn get_total_usage(&self, key: Fingerprint, rule: &Rule, now: Millis) -> Permits {
        match rule {
            Rule::Window(_) | Rule::Bucket(_) | Rule::Calendar(_) => {
                let batches = self.list_usage(key, rule, now);
                batches.iter().map(|batch| batch.permits).sum()
            }
            Rule::Slots(_) => {
                let decision =
                    self.peek_decision(key, &Rule::Slots(Slots::new(Slots::MAX_LIMIT)), 0, now);
                decision.limit - decision.remaining
            }
        }
    }

    /// Lists the quota or rate usage of `key` in whole permits, oldest first.
    pub fn list_usage(&self, key: Fingerprint, rule: &Rule, now: Millis) -> Vec<Usage> {
        while let Some(entry) = self.table.find(key) {
            let usage = rule.list_usage(&entry, now);
            if entry.is_unchanged() {
                return usage;
            }
        }
        Vec::new()
    }
}

impl Rule {
    /// Lists the unexpired usage of `entry`, oldest first. The result is valid only if
    /// `entry.is_unchanged()` afterwards.
    pub(super) fn list_usage(&self, entry: &Entry, now: Millis) -> Vec<Usage> {
        let usage = match self {
            Self::Window(window) => return window.list_batches(entry, now),
            Self::Bucket(bucket) => bucket.compute_usage(entry.header.state(), now),
            Self::Calendar(_) => reject_calendar(),
            Self::Slots(_) => return Vec::new(),
        };
        Vec::from_iter((usage.permits > 0).then_some(usage))
    }
}
