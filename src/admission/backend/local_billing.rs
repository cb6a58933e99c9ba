//! A calendar quota in the rows of this node's shared memory.

use super::interface::{Backend, Table};
use super::local::{decide_at_current_time, read_time};
use crate::admission::check_state::{Charge, CheckState};
use crate::admission::event_loop::EventLoop;
use crate::limiter::billing::Request;
use crate::limiter::{Decision, Millis, Permits, PreparedUpdate, Rule};

pub struct LocalBilling;

#[inline(always)]
fn try_fast_path(
    table: Table,
    check: &mut CheckState,
    now: Millis,
    events: &dyn EventLoop,
) -> Option<PreparedUpdate<'static>> {
    check.decided_at = Some(now);
    let (request, now) = (check.to_row_request(), events.wall_time());
    let update;
    (check.decision, update) = table.billing_rows().prepare_update(&request, now)?;
    Some(update)
}

#[inline(never)]
fn prepare_slow_path(table: Table, check: &mut CheckState, events: &dyn EventLoop) {
    LocalBilling.peek(table, check, events);
    if check.is_refused() {
        (table.billing_rows()).record_terms(&check.to_row_request(), events.wall_time());
    }
}

#[inline(never)]
fn acquire_slow_path(table: Table, check: &mut CheckState, events: &dyn EventLoop) {
    decide_at_current_time(table, check, events.wall_time(), events, |check, now| {
        let mut decision = Decision::default();
        let receipt = (table.billing_rows()).acquire(&check.to_row_request(), now, &mut decision);
        check.decision = decision;
        check.charge = receipt.map_or(Charge::None, |receipt| Charge::Permits(receipt.into()));
    });
}

impl Backend for LocalBilling {
    fn prepare(&self, table: Table, check: &mut CheckState, now: Millis, events: &dyn EventLoop) {
        match try_fast_path(table, check, now, events) {
            Some(update) => check.charge = Charge::Prepared(update),
            None => prepare_slow_path(table, check, events),
        }
    }

    fn acquire(&self, table: Table, check: &mut CheckState, now: Millis, events: &dyn EventLoop) {
        match try_fast_path(table, check, now, events).and_then(|update| update.commit()) {
            Some(reservation) => check.charge = Charge::Permits(reservation),
            None => acquire_slow_path(table, check, events),
        }
    }

    fn settle(&self, table: Table, check: &mut CheckState, cost: Permits, events: &dyn EventLoop) {
        if let Charge::Permits(reservation) = check.take_charge()
            && cost != check.cost
        {
            let (Request { key, calendar, .. }, now) = (check.to_row_request(), events.wall_time());
            (table.billing_rows()).settle(key, calendar, reservation.into(), cost, now);
        }
    }

    fn refund(&self, table: Table, check: &mut CheckState, events: &dyn EventLoop) {
        self.settle(table, check, 0, events);
    }

    fn peek(&self, table: Table, check: &mut CheckState, events: &dyn EventLoop) {
        let now = read_time(table, check, events);
        decide_at_current_time(table, check, now, events, |check, now| {
            check.decision = table.billing_rows().peek(&check.to_row_request(), now);
        });
    }

    fn reset(&self, table: Table, check: &mut CheckState, events: &dyn EventLoop) {
        let (Request { key, calendar, .. }, now) = (check.to_row_request(), events.wall_time());
        let rows = table.billing_rows();
        if rows.read_summary(key).is_some() {
            rows.set_usage(key.id, 0, calendar, now);
        }
        self.peek(table, check, events);
    }

    fn force_charge(&self, table: Table, check: &mut CheckState, events: &dyn EventLoop) {
        let now = read_time(table, check, events);
        let receipt = (table.billing_rows()).force_charge(&check.to_row_request(), now);
        check.charge = Charge::Permits(receipt.into());
    }

    fn find_refusal(
        &self,
        table: Table,
        check: &CheckState,
        rule: &Rule,
        events: &dyn EventLoop,
    ) -> Option<Decision> {
        let request = Request {
            calendar: rule.expect_calendar(),
            ..check.to_row_request()
        };
        let decision = table.billing_rows().peek(&request, events.wall_time());
        (!decision.allowed).then_some(decision)
    }
}
