//! Handles the replies and failures of usage calls.

use super::Usage;
use super::decision::{UsageResult, get_retry_after_ms};
use super::entry::Batch;
use super::feed::Feed;
use super::ledger::ReconcileScope;
use super::limit::Limit;
use super::op::{Action, OpResult, RowCommand, Status};
use super::queue::Op;
use super::receipt::Receipt;
use super::rejections::Rejection;
use super::script::ScriptKind;
use super::state::ReplyEffects;
use crate::fleet::client::{CallError, Response, Source};
use crate::fleet::message::{Event, Scope};
use crate::limiter::{Millis, SECOND};

/// Data loss causes one version mismatch, and a reset before that loss causes a second.
const MAX_RETRIES: u8 = 3;

/// With a shorter retention, usage expires before other nodes can restore it.
const MIN_RESTORED_RETENTION: Millis = 2 * SECOND;

impl<T> Usage<'_, T> {
    pub(in crate::fleet) fn handle_event(&mut self, event: &Event, now: Millis) {
        if let Some(response) = self.in_flight.take_response(event) {
            self.handle_response(response, now);
        } else if let Event::Disconnected = event {
            self.reconcile_all_zones(ReconcileScope::All);
        }
    }

    fn handle_response(&mut self, response: Response<Op<T>>, now: Millis) {
        let Response { ops, sent_at, .. } = response;
        let waiter_count: usize = ops.iter().map(|op| op.tickets.len()).sum();
        self.in_flight_waiter_count -= waiter_count;
        if response.is_last {
            self.reconcile
                .handle_call_completion(response.call_id, sent_at, now);
        }
        let (kind, op_count) = (ScriptKind::for_limit(&ops[0].key.limit), ops.len());
        let decode_reply = |reply| {
            kind.decode(reply, op_count)
                .ok_or(CallError::MALFORMED_REPLY)
        };
        match response.result.and_then(decode_reply) {
            Ok(results) => {
                if waiter_count > 0 {
                    self.client.health.record_success();
                }
                for (op, result) in ops.into_iter().zip(results) {
                    self.handle_result(op, &result, sent_at, now);
                }
            }
            Err(error) => {
                if waiter_count > 0 && error.scope == Scope::All {
                    self.client.record_failure(error.reason.into(), now);
                }
                (ops.into_iter()).for_each(|op| self.fail_op(op, sent_at, now));
            }
        }
    }

    /// Fences `op`, decides its tickets with the fallback, and leaves the key to the next scan.
    pub(super) fn fail_op(&mut self, op: Op<T>, sent_at: Millis, now: Millis) {
        self.update_entry(&op.key, now, |entry, time| {
            entry.handle_failure(&op.report, time);
        });
        if op.action.is_reset() {
            self.defer_reset(&op.key, sent_at, now);
        }
        for ticket in op.tickets {
            let decision = match (op.action, op.fingerprint) {
                (Action::Debit { cost, .. }, Some(fingerprint)) => {
                    self.take_from_fallback(op.key, fingerprint, cost, now)
                }
                _ => self.peek_fallback(op.key, op.action, now),
            };
            self.decisions.push_back((ticket, decision));
        }
        self.request_reconcile(&op.key, ReconcileScope::Unsynced);
        self.reconcile.back_off_after_failure(now);
    }

    fn handle_result(&mut self, op: Op<T>, result: &OpResult, sent_at: Millis, now: Millis) {
        let (key, report) = (&op.key, &op.report);
        match result.status {
            // A reload has replaced this worker's server or its copy of the rows.
            _ if !self.zones[key.zone].is_owner() => return self.fail_op(op, sent_at, now),
            Status::Applied | Status::Absent => {
                return self.handle_applied_op(op, result, sent_at, now);
            }
            Status::OutOfMemory => {
                self.client.membership.record_out_of_memory();
                self.reconcile.back_off_for_memory(now);
                return self.fail_op(op, sent_at, now);
            }
            Status::VersionMismatch => {
                // The current ledger has a copy of a retired one's usage, and restores it itself.
                let is_retired = self.zones[key.zone].shared.ledger.is_retired();
                let effects = self.update_entry(key, now, |entry, time| {
                    if is_retired {
                        entry.discard_confirmed();
                    }
                    let effects = entry.handle_mismatch(report, result, time);
                    // The new generation must follow the one in Redis.
                    if let Action::Command(RowCommand::SetUsage(used)) = op.action {
                        entry.set_usage(used, time);
                    }
                    effects
                });
                self.publish_effects(&op, effects, result);
            }
            // The call has not timed out, so the estimate of Redis's clock was wrong.
            Status::Expired => {
                self.set_redis_time(result.timestamp, sent_at);
                self.update_entry(key, now, |entry, time| entry.handle_failure(report, time));
            }
            Status::Duplicate => self.update_entry(key, now, |entry, time| {
                entry.handle_duplicate(report, result.timestamp, time);
            }),
        }
        match op.retries {
            MAX_RETRIES => self.fail_op(op, sent_at, now),
            retries => {
                let retries = retries + 1;
                self.enqueue(Op { retries, ..op }, now);
            }
        }
    }

    /// Tells the other nodes, through the feeds, to reconcile the key.
    fn publish_effects(&mut self, op: &Op<T>, effects: ReplyEffects, result: &OpResult) {
        let (digest, is_reconcile) = (op.key.digest, op.action == Action::Reconcile);
        let is_credit = matches!(op.action, Action::Command(RowCommand::Credit { .. }));
        if effects.is_lost {
            self.client.membership.record_lost_key();
        }
        let is_changed = effects.is_reset
            || is_credit
            || effects.has_unannounced_reset && (effects.is_new_version || is_reconcile);
        if is_changed {
            self.client.membership.invalidate_rejections();
            self.has_unpublished_reset = true;
        }
        if is_changed || effects.is_lost && !is_reconcile {
            if !self.enqueue_invalidation(Feed::Changed, digest, 0) && effects.has_unannounced_reset
            {
                self.request_reconcile(&op.key, ReconcileScope::Unsynced);
            }
        } else if (effects.is_new_version || result.status == Status::Absent && !is_reconcile)
            && op.key.limit.retention() > MIN_RESTORED_RETENTION
        {
            // Other nodes may have usage to restore for this key.
            self.enqueue_invalidation(Feed::Absent, digest, result.created_at);
        }
    }

    fn handle_applied_op(&mut self, op: Op<T>, result: &OpResult, sent_at: Millis, now: Millis) {
        let (key, limit, (cost, _)) = (op.key, op.key.limit, op.action.get_debit());
        let (at, timestamp) = match limit {
            Limit::Calendar(_) => (result.timestamp, result.row.period.end),
            // With `sent_at`, the entry's permits expire no later than those in Redis.
            _ => (self.zones[key.zone].to_zone_time(sent_at), result.timestamp),
        };
        let permits = result.admitted.saturating_mul(cost);
        let max_buffered = self.get_slack_budget(&key).max_buffered;
        let (effects, needs_sync) = self.update_entry(&key.without_anchor(), now, |entry, _| {
            let effects = entry.handle_success(&op.report, result, Batch { at, permits });
            (effects, entry.needs_sync(max_buffered))
        });
        self.publish_effects(&op, effects, result);
        if needs_sync {
            self.schedule_sync(key.without_anchor(), now);
        }
        let has_label = || self.zones[key.zone].has_label(key.digest);
        if result.row.may_lack_label() && has_label() {
            self.publish_row(key.zone, key.digest, now);
        }

        let next = result.build_decision(&limit, cost, result.admitted);
        if let Some(fingerprint) = op.fingerprint {
            let rejections = &mut self.zones[key.zone].rejections;
            if permits > 0 {
                rejections.remove(fingerprint);
            }
            if result.admitted < op.tickets.len() as u64 {
                let rejection = Rejection {
                    limit,
                    cost,
                    decision: next,
                    sent_at,
                    answered_at: now,
                };
                rejections.insert(fingerprint, rejection);
            }
        }
        for (index, ticket) in (0..).zip(op.tickets) {
            let create_receipt = |fingerprint| Receipt {
                key,
                fingerprint,
                batch: Batch { at, permits: cost },
                timestamp,
                level: result.level_after(&limit, cost, index + 1),
                by_fallback: false,
                created_at: result.created_at * u64::from(!effects.is_fenced),
                reset_mark: op.report.reset_mark,
            };
            let decision = UsageResult {
                receipt: (op.fingerprint.filter(|_| index < result.admitted)).map(create_receipt),
                next_admission_ms: get_retry_after_ms(next),
                changes: result.row.get_changes(),
                ..UsageResult::uncharged(result.build_decision(&limit, cost, index), Source::Redis)
            };
            self.decisions.push_back((ticket, decision));
        }
    }
}
