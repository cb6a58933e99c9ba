//! A concurrency limit in this node's shared memory.

use super::interface::{Backend, Table};
use crate::admission::check_state::{Charge, CheckState};
use crate::admission::event_loop::EventLoop;
use crate::limiter::{Decision, Millis, Rule};

pub struct LocalSlots;

/// Returns the rule of `check`, less the slots that are held in tables from before a resize.
#[inline(always)]
fn get_effective_rule(table: Table, check: &CheckState) -> Rule {
    match check.rule {
        Rule::Slots(slots) if table.storage.has_predecessors() => Rule::Slots(
            table
                .storage
                .subtract_predecessor_slots(slots, check.fingerprint),
        ),
        rule => rule,
    }
}

/// Stores a `decision` under [`get_effective_rule`], so that the slots it has subtracted count as used.
#[inline(always)]
fn store_decision(check: &mut CheckState, decision: Decision, now: Millis) {
    let limit = check.rule.capacity();
    (check.decision, check.decided_at) = (Decision { limit, ..decision }, Some(now));
}

#[inline(always)]
fn hold_slots(table: Table, check: &mut CheckState, events: &dyn EventLoop) {
    let slots = table.hold_slots(check.fingerprint, check.cost, events);
    check.charge = slots.map_or(Charge::None, Charge::Slots);
}

impl Backend for LocalSlots {
    fn prepare(&self, table: Table, check: &mut CheckState, now: Millis, events: &dyn EventLoop) {
        match get_effective_rule(table, check) {
            Rule::Slots(slots) if table.limiter().is_known_idle(check.fingerprint) => {
                store_decision(check, slots.decide_when_idle(check.cost), now);
            }
            _ => self.peek(table, check, events),
        }
    }

    fn acquire(&self, table: Table, check: &mut CheckState, now: Millis, events: &dyn EventLoop) {
        let (rule, epoch) = (get_effective_rule(table, check), table.get_epoch(events));
        let decision =
            (table.limiter()).acquire_permits(check.fingerprint, &rule, check.cost, epoch);
        store_decision(check, decision, now);
        if check.decision.allowed {
            hold_slots(table, check, events);
        }
    }

    fn release(&self, table: Table, check: &mut CheckState, events: &dyn EventLoop) {
        if let Charge::Slots(slots) = check.take_charge() {
            table.release_slots(slots, events);
        }
    }

    #[inline(never)]
    fn peek(&self, table: Table, check: &mut CheckState, events: &dyn EventLoop) {
        let (rule, epoch) = (get_effective_rule(table, check), table.get_epoch(events));
        let decision = (table.limiter()).peek_decision(check.fingerprint, &rule, check.cost, epoch);
        store_decision(check, decision, events.now());
    }

    fn force_charge(&self, table: Table, check: &mut CheckState, events: &dyn EventLoop) {
        let epoch = table.get_epoch(events);
        (table.limiter()).force_charge(check.fingerprint, &check.rule, check.cost, epoch);
        check.decided_at = Some(events.now());
        hold_slots(table, check, events);
    }
}
