//! Counts a key in a zone's memory: in its rows for a calendar quota, and otherwise in its table.

use origin_limit::limiter::billing::{Plan, Request, RowKey};
use origin_limit::limiter::{Decision, Fingerprint, Millis, Permits, Reservation, Rule};
use origin_limit::store::ZoneMemory;

pub struct CountedKey<'a> {
    memory: &'a ZoneMemory,
    fingerprint: Fingerprint,
    rule: &'a Rule,
}

impl<'a> CountedKey<'a> {
    pub fn new(memory: &'a ZoneMemory, key: impl AsRef<[u8]>, rule: &'a Rule) -> Self {
        Self {
            memory,
            fingerprint: memory.limiter().compute_fingerprint(key.as_ref()),
            rule,
        }
    }

    /// The id is the fingerprint, as in a row from state file format 2.
    pub fn row_key(&self) -> RowKey {
        RowKey {
            fingerprint: self.fingerprint,
            id: self.fingerprint.bits().into(),
        }
    }

    fn build_request(&self, cost: Permits) -> Request<'a> {
        let calendar = self.rule.expect_calendar();
        Request {
            key: self.row_key(),
            calendar,
            plan: Plan::from(calendar),
            cost,
        }
    }

    pub fn acquire(&self, cost: Permits, now: Millis) -> Decision {
        let Some(rows) = self.memory.rows() else {
            return (self.memory.limiter()).acquire_permits(self.fingerprint, self.rule, cost, now);
        };
        let mut decision = Decision::default();
        rows.acquire(&self.build_request(cost), now, &mut decision);
        decision
    }

    /// Returns `None` if the request is refused.
    pub fn reserve(&self, cost: Permits, now: Millis) -> Option<Reservation> {
        let (limiter, decision) = (self.memory.limiter(), &mut Decision::default());
        match self.memory.rows() {
            Some(rows) => (rows.acquire(&self.build_request(cost), now, decision)).map(Into::into),
            None => limiter.reserve_permits(self.fingerprint, self.rule, cost, now, decision),
        }
    }

    pub fn peek(&self, cost: Permits, now: Millis) -> Decision {
        match self.memory.rows() {
            Some(rows) => rows.peek(&self.build_request(cost), now),
            None => (self.memory.limiter()).peek_decision(self.fingerprint, self.rule, cost, now),
        }
    }

    pub fn settle(&self, reservation: Reservation, cost: Permits, now: Millis) {
        let (limiter, rule) = (self.memory.limiter(), self.rule);
        match self.memory.rows() {
            Some(rows) => {
                rows.settle(
                    self.row_key(),
                    rule.expect_calendar(),
                    reservation.into(),
                    cost,
                    now,
                );
            }
            None => limiter.settle_reservation(self.fingerprint, rule, reservation, cost, now),
        }
    }

    pub fn force_charge(&self, cost: Permits, now: Millis) {
        match self.memory.rows() {
            Some(rows) => _ = rows.force_charge(&self.build_request(cost), now),
            None => {
                _ = (self.memory.limiter()).force_charge(self.fingerprint, self.rule, cost, now)
            }
        }
    }

    pub fn get_usage(&self, now: Millis) -> Permits {
        match self.memory.rows() {
            Some(rows) => (rows.get(self.row_key().id, self.rule.expect_calendar(), now))
                .map_or(0, |row| row.current.used()),
            None => (self.memory.limiter()).get_total_usage(self.fingerprint, self.rule, now),
        }
    }
}
