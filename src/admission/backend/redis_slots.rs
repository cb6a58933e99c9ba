//! A concurrency limit in Redis. Each slot is also counted in the node's table, which limits all
//! workers to the node's share during an outage.

use std::task::{Poll, Waker, ready};

use super::interface::{Backend, Table};
use super::redis::RedisZone;
use crate::admission::check_state::{Charge, CheckState, Source};
use crate::admission::event_loop::EventLoop;
use crate::fleet::leases::{Intent, SlotRequest};
use crate::limiter::{Decision, Fingerprint, Millis, Permits, Rule, Slots, saturate_to_u32};

pub struct RedisSlots(pub RedisZone);

impl RedisSlots {
    fn send_claim(
        &self,
        intent: Intent,
        table: Table,
        check: &mut CheckState,
        events: &dyn EventLoop,
    ) {
        let request = SlotRequest {
            zone: self.0.id,
            digest: check.id.0,
            // A lookup by id must find the same lease as the requests of the key.
            fingerprint: check.id.to_fingerprint(),
            limit: check.rule.capacity(),
            cost: check.cost,
            intent,
        };
        let in_flight = count_node_slots(table, check.fingerprint, events);
        let claim = (self.0.fleet.slots()).claim(request, in_flight, events.now());
        check.charge = Charge::RedisSlots(claim, None);
        events.schedule_fleets();
    }
}

impl Backend for RedisSlots {
    fn prepare(&self, _: Table, _: &mut CheckState, _: Millis, _: &dyn EventLoop) {}

    fn request(&self, table: Table, check: &mut CheckState, events: &dyn EventLoop) {
        let intent = match check.is_queued && !check.is_dry_run() {
            true => Intent::TakeQueued,
            false => Intent::Take,
        };
        self.send_claim(intent, table, check, events);
    }

    fn poll(
        &self,
        table: Table,
        check: &mut CheckState,
        waker: &Waker,
        events: &dyn EventLoop,
    ) -> Poll<()> {
        let (Charge::RedisSlots(claim, local_slots), None) = (&mut check.charge, check.decided_at)
        else {
            return Poll::Ready(());
        };
        let reply = ready!(self.0.fleet.slots().poll_decision(claim, waker));
        let (
            key,
            Decision {
                limit, reset_ms, ..
            },
        ) = (check.fingerprint, reply.decision);
        check.decision = reply.decision;
        if reply.slots > 0 {
            let (rule, epoch) = (
                build_node_rule(table, key, reply.node_limit),
                table.get_epoch(events),
            );
            if table
                .limiter()
                .acquire_permits(key, &rule, reply.slots, epoch)
                .allowed
            {
                *local_slots = table.hold_slots(key, reply.slots, events);
            } else {
                check.decision = Decision::refuse(limit, limit, reply.slots, reset_ms);
            }
        }
        check.source = match reply.is_fallback {
            true => Source::Fallback,
            false => Source::Redis,
        };
        (check.retry_ms, check.is_provisional) = (Some(reply.retry_ms), reply.is_fallback);
        check.decided_at = Some(events.now());
        Poll::Ready(())
    }

    fn acquire(&self, _: Table, _: &mut CheckState, _: Millis, _: &dyn EventLoop) {}

    fn release(&self, table: Table, check: &mut CheckState, events: &dyn EventLoop) {
        let Charge::RedisSlots(claim, local_slots) = check.take_charge() else {
            return;
        };
        let in_flight = count_node_slots(table, check.fingerprint, events);
        (self.0.fleet.slots()).release(claim, in_flight, events.now());
        events.schedule_fleets();
        if let Some(slots) = local_slots {
            table.release_slots(slots, events);
        }
    }

    fn peek(&self, table: Table, check: &mut CheckState, events: &dyn EventLoop) {
        self.send_claim(Intent::Peek, table, check, events);
    }
}

/// Returns a rule of `limit` slots, less those that are held in tables from before a resize.
fn build_node_rule(table: Table, key: Fingerprint, limit: Permits) -> Rule {
    Rule::Slots(
        table
            .storage
            .subtract_predecessor_slots(Slots::new(saturate_to_u32(limit)), key),
    )
}

fn count_node_slots(table: Table, key: Fingerprint, events: &dyn EventLoop) -> Permits {
    let max_limit = Slots::MAX_LIMIT.into();
    let rule = build_node_rule(table, key, max_limit);
    max_limit
        - (table
            .limiter()
            .peek_decision(key, &rule, 0, table.get_epoch(events)))
        .remaining
}
