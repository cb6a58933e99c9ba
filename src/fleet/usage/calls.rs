//! Batches operations into calls, and applies the fallback when a call times out.

use super::Usage;
use super::op::Action;
use super::queue::Op;
use super::script::ScriptKind;
use super::state::OpContext;
use crate::limiter::Millis;

/// A script blocks Redis, for about 1 ms at this batch size.
const MAX_OPS: usize = 256;

/// The queue is flushed after 1 ms, or once in-flight waiters divided by queued waiters is at most
/// this ratio. Batches are therefore small under light load, and large when Redis is busy.
const MAX_IN_FLIGHT_PER_QUEUED_WAITER: usize = 4;

const NO_DEADLINE: Millis = 1 << 52;

/// 2^64 divided by the golden ratio, whose multiples differ in their high bits.
const WEYL_INCREMENT: u64 = 0x9e37_79b9_7f4a_7c15;

impl<T> Usage<'_, T> {
    pub(super) fn enqueue(&mut self, op: Op<T>, now: Millis) {
        self.queue.push(op, now);
        if self.queue.op_count() >= MAX_OPS {
            self.flush(now);
        }
    }

    pub(in crate::fleet) fn flush_if_due(&mut self, now: Millis) {
        let is_due = |opened_at| match self.queue.waiter_count() {
            _ if now > opened_at => true,
            0 => self.in_flight.is_empty(),
            waiter_count => {
                waiter_count * MAX_IN_FLIGHT_PER_QUEUED_WAITER >= self.in_flight_waiter_count
            }
        };
        if self.queue.opened_at().is_some_and(is_due) {
            self.flush(now);
        }
    }

    /// Sends the queued operations, as one call for each script.
    pub(super) fn flush(&mut self, now: Millis) {
        let Some(opened_at) = self.queue.opened_at() else {
            return;
        };
        self.in_flight_waiter_count += self.queue.waiter_count();
        let mut ops = Vec::from_iter(self.queue.drain());
        while let Some(first) = ops.first() {
            let kind = ScriptKind::for_limit(&first.key.limit);
            let is_other_kind = |op: &mut Op<T>| ScriptKind::for_limit(&op.key.limit) != kind;
            let other_ops = Vec::from_iter(ops.extract_if(.., is_other_kind));
            self.send_call(kind, std::mem::replace(&mut ops, other_ops), opened_at, now);
        }
    }

    fn send_call(&mut self, kind: ScriptKind, mut ops: Vec<Op<T>>, opened_at: Millis, now: Millis) {
        let (mut call, timeout) = (self.client.create_call(kind.script()), self.client.timeout);
        let redis_time = self.client.to_redis_time(now);
        let mut bytes = Vec::with_capacity(512);
        let mut try_encode = |op: &mut Op<T>| {
            self.writer_id_source = self.writer_id_source.wrapping_add(WEYL_INCREMENT);
            let (zone, digest) = (&self.zones[op.key.zone].shared, op.key.digest);
            bytes.clear();
            zone.prefix.write_name(digest, &mut bytes);
            let name_end = bytes.len();
            if kind != ScriptKind::Window {
                zone.prefix.write_companion_name(digest, &mut bytes);
            }
            let companion_end = bytes.len();
            self.client.write_argument_header(now, &mut bytes);
            let label = match (op.action, &zone.rows) {
                (Action::Command(_) | Action::Reconcile, Some(rows)) => rows.get_label(digest),
                _ => String::new(),
            };
            let context = OpContext {
                action: op.action,
                // After `timeout` the fallback has decided the requests.
                deadline: (redis_time.filter(|_| !op.tickets.is_empty()))
                    .map_or(NO_DEADLINE, |redis_time| redis_time + timeout),
                redis_time,
                has_slack: zone.slack > 0,
                random: self.writer_id_source,
                boot_id: self.client.membership.id() as u8,
                label: &label,
            };
            // A reload changes the owner before it copies the key, so with this check under the
            // key's lock, the copy never reuses a sequence number.
            let report = self.update_entry(&op.key, now, |entry, time| {
                let is_owner = self.zones[op.key.zone].is_owner();
                is_owner.then(|| entry.encode_op(&context, time, &mut bytes))
            });
            op.report = report?;
            let (names, argument) = bytes.split_at(companion_end);
            call.push_with_companion(&names[..name_end], &names[name_end..], argument);
            Some(())
        };
        for op in Vec::from_iter(ops.extract_if(.., |op| try_encode(op).is_none())) {
            self.in_flight_waiter_count -= op.tickets.len();
            self.fail_op(op, now, now);
        }
        if !ops.is_empty() {
            (self.in_flight).insert(call.id, ops, now, Some(opened_at + timeout));
            self.client.send(call);
        }
    }

    /// Fails the operations of expired calls. A late reply is ignored.
    pub(in crate::fleet) fn expire_calls(&mut self, now: Millis) {
        while let Some(call) = self.in_flight.pop_expired(now) {
            let mut waiter_count = 0;
            for op in call.ops.into_iter().flatten() {
                waiter_count += op.tickets.len();
                self.fail_op(op, call.sent_at, now);
            }
            self.in_flight_waiter_count -= waiter_count;
            (self.reconcile).handle_call_completion(call.id, call.sent_at, now);
            // A call that the worker sent late does not indicate a slow Redis.
            if waiter_count > 0 && now >= call.sent_at + self.client.timeout / 2 {
                self.client.record_timeout(now);
            }
        }
    }
}
