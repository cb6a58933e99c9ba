//! A quota or a rate in Redis.

use std::task::{Poll, Waker, ready};

use super::interface::{Backend, Table};
use crate::admission::check_state::{Charge, CheckState, Source};
use crate::admission::event_loop::EventLoop;
use crate::admission::fleet::{Fleet, FleetMember, Operation};
use crate::admission::key_id::KeyId;
use crate::fleet::{self, KeyRequest, Submission, ZoneId};
use crate::limiter::{Decision, Millis, Permits, Rule};

/// A zone's address in its fleet.
#[derive(Clone, Copy)]
pub struct RedisZone {
    pub fleet: &'static Fleet,
    pub id: ZoneId,
}

pub struct RedisUsage(pub RedisZone);

impl From<fleet::Source> for Source {
    #[inline]
    fn from(source: fleet::Source) -> Self {
        match source {
            fleet::Source::Redis => Self::Redis,
            fleet::Source::Fallback => Self::Fallback,
        }
    }
}

impl RedisUsage {
    fn build_request<'c>(&self, check: &'c CheckState) -> KeyRequest<'c> {
        KeyRequest {
            zone: self.0.id,
            digest: check.id.0,
            fingerprint: check.fingerprint,
            rule: &check.rule,
            cost: check.cost,
        }
    }

    fn send_operation(&self, operation: Operation, check: &mut CheckState, events: &dyn EventLoop) {
        let fleet = self.0.fleet;
        let ticket = fleet.send(operation, self.build_request(check), events.now());
        check.charge = Charge::Requested(ticket);
        if fleet.member().has_work() {
            events.schedule_fleets();
        }
    }
}

/// Stores the plan and the anchor of `check` in a billing zone's row, from which Redis gets them.
#[inline]
fn record_terms(table: Table, check: &CheckState, events: &dyn EventLoop) {
    if let Rule::Calendar(_) = check.rule {
        (table.billing_rows()).record_terms(&check.to_row_request(), events.wall_time());
    }
}

impl Backend for RedisUsage {
    /// Applies a refusal that this worker has cached.
    fn prepare(&self, _: Table, check: &mut CheckState, now: Millis, _: &dyn EventLoop) {
        let RedisZone { fleet, id } = self.0;
        if check.decided_at.is_none()
            && let Some(refusal) = (fleet.member()).get_cached_rejection(
                id,
                check.fingerprint,
                &check.rule,
                check.cost,
                now,
            )
        {
            (check.decision, check.source) = (refusal, Source::Redis);
            (check.decided_at, check.is_provisional) = (Some(now), true);
        }
    }

    fn request(&self, table: Table, check: &mut CheckState, events: &dyn EventLoop) {
        record_terms(table, check, events);
        self.send_operation(Operation::Take, check, events);
    }

    fn poll(
        &self,
        _: Table,
        check: &mut CheckState,
        waker: &Waker,
        events: &dyn EventLoop,
    ) -> Poll<()> {
        if let (Charge::Requested(ticket), None) = (&check.charge, check.decided_at) {
            let reply = ready!(self.0.fleet.poll(ticket, waker));
            (check.decision, check.source) = (reply.decision, reply.source.into());
            check.is_provisional = reply.is_share_exhausted || reply.is_cached;
            check.decided_at = Some(events.now());
        }
        Poll::Ready(())
    }

    fn acquire(&self, _: Table, check: &mut CheckState, _: Millis, _: &dyn EventLoop) {
        if let Charge::Requested(ticket) = check.take_charge() {
            check.charge = Charge::RedisPermits(ticket);
        }
    }

    fn settle(&self, table: Table, check: &mut CheckState, cost: Permits, events: &dyn EventLoop) {
        if cost == check.cost {
            self.release(table, check, events);
        } else if let Charge::RedisPermits(ticket) = check.take_charge() {
            self.0.fleet.settle(ticket, cost, events.now());
            events.schedule_fleets();
        }
    }

    fn refund(&self, _: Table, check: &mut CheckState, events: &dyn EventLoop) {
        if let Charge::Requested(ticket) | Charge::RedisPermits(ticket) = check.take_charge() {
            self.0.fleet.cancel(ticket, events.now());
            events.schedule_fleets();
        }
    }

    fn release(&self, table: Table, check: &mut CheckState, events: &dyn EventLoop) {
        if matches!(check.charge, Charge::Requested(_)) {
            self.refund(table, check, events);
        } else if let Charge::RedisPermits(ticket) = check.take_charge() {
            self.0.fleet.commit(ticket);
        }
    }

    fn peek(&self, _: Table, check: &mut CheckState, events: &dyn EventLoop) {
        self.send_operation(Operation::Peek, check, events);
    }

    fn reset(&self, _: Table, check: &mut CheckState, events: &dyn EventLoop) {
        self.send_operation(Operation::Reset, check, events);
    }

    fn force_charge(&self, table: Table, check: &mut CheckState, events: &dyn EventLoop) {
        record_terms(table, check, events);
        self.0.fleet.charge(self.build_request(check), events.now());
        events.schedule_fleets();
        check.charge = Charge::Final;
    }

    fn force_reserve(&self, _: Table, check: &mut CheckState, events: &dyn EventLoop) {
        let (request, now) = (self.build_request(check), events.now());
        let reserve =
            |member: &mut FleetMember, _| Submission::Ready(member.force_reserve(request, now));
        check.charge = Charge::RedisPermits(self.0.fleet.open_ticket(reserve));
        events.schedule_fleets();
    }

    fn publish_row(&self, id: KeyId, events: &dyn EventLoop) {
        (self.0.fleet.member()).publish_row(self.0.id, id.0, events.now());
        events.schedule_fleets();
    }

    fn find_refusal(
        &self,
        _: Table,
        check: &CheckState,
        rule: &Rule,
        events: &dyn EventLoop,
    ) -> Option<Decision> {
        let member = self.0.fleet.member();
        let decision = member.peek_ledger(self.0.id, check.id.0, rule, check.cost, events.now())?;
        (!decision.allowed).then_some(decision)
    }

    fn get_next_wait_ms(&self, _: Table, check: &CheckState, events: &dyn EventLoop) -> Millis {
        let Charge::RedisPermits(ticket) = &check.charge else {
            return 0;
        };
        let next_ms = (self.0.fleet.decision(ticket)).map_or(0, |reply| reply.next_admission_ms);
        (check.decided_at.unwrap_or_default() + next_ms).saturating_sub(events.now())
    }
}
