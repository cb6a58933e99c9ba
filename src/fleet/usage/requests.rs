//! The operations that a request can submit: take, peek and reset.

use super::Usage;
use super::decision::{KeyRequest, Submission, UsageResult, get_retry_after_ms};
use super::entry::Batch;
use super::fallback::Fallback;
use super::ledger::ReconcileScope;
use super::limit::Limit;
use super::op::{Action, Key, RowCommand};
use super::queue::Op;
use super::receipt::Receipt;
use crate::fleet::client::Source;
use crate::fleet::key::{Digest, ZoneId};
use crate::limiter::{Decision, Fingerprint, Millis, Permits, Rule};

/// Above this number of waiting requests per worker, the fallback decides.
const MAX_WAITERS: usize = 4096;

impl<T> Usage<'_, T> {
    /// Decides `request`, and charges `request.cost` if it is allowed.
    pub fn take(&mut self, request: KeyRequest, ticket: T, now: Millis) -> Submission {
        let KeyRequest {
            zone,
            fingerprint,
            rule,
            cost,
            ..
        } = request;
        if let Some(decision) = self.get_cached_rejection(zone, fingerprint, rule, cost, now) {
            return Submission::Ready(UsageResult {
                is_cached: true,
                ..UsageResult::uncharged(decision, Source::Redis)
            });
        }
        let key = request.key();
        if matches!(key.limit, Limit::Calendar(calendar) if calendar.is_unlimited()) {
            return Submission::Ready(self.force_reserve(request, now));
        }
        let is_recovering =
            now < self.recovering_until && self.zones[zone].shared.fallback == Fallback::Auto;
        if self.is_up(zone) && !is_recovering {
            if let Some(decision) = self.take_from_slack(key, fingerprint, cost, now) {
                return Submission::Ready(decision);
            }
            if self.waiter_count() < MAX_WAITERS {
                let debit = Op {
                    fingerprint: Some(fingerprint),
                    ..Op::new(key, Action::Debit { cost, requests: 1 })
                };
                return self.enqueue_with_ticket(debit, ticket, now);
            }
        }
        let decision = self.take_from_fallback(key, fingerprint, cost, now);
        if decision.receipt.is_some() {
            self.schedule_sync(key, now);
        }
        Submission::Ready(decision)
    }

    /// Returns a rejection without a call if the limit is 0, or the rejection cache has an entry.
    #[inline]
    pub fn get_cached_rejection(
        &mut self,
        zone: ZoneId,
        key: Fingerprint,
        rule: &Rule,
        cost: Permits,
        now: Millis,
    ) -> Option<Decision> {
        let limit = Limit::from(rule);
        // A billing zone may have a credit.
        if limit.capacity() == 0 && cost > 0 && !matches!(limit, Limit::Calendar(_)) {
            return Some(limit.build_decision(0, cost, 0, limit.retention()));
        }
        let invalidation_count = self.client.membership.invalidation_count();
        if std::mem::replace(&mut self.invalidation_count, invalidation_count) != invalidation_count
        {
            (self.zones.iter_mut()).for_each(|zone| zone.rejections.clear());
        }
        self.zones[zone].rejections.get(key, &limit, cost, now)
    }

    /// Returns the decision for the lower bound of the key's usage, or `None` without a ledger
    /// entry.
    pub fn peek_ledger(
        &self,
        zone: ZoneId,
        digest: Digest,
        rule: &Rule,
        cost: Permits,
        now: Millis,
    ) -> Option<Decision> {
        let (zone, key) = (&self.zones[zone], Key::new(zone, digest, rule));
        zone.read_entry(&key, now, |entry, time| {
            entry.decide_by_known_usage(cost, time)
        })
    }

    /// Returns whether this node has reset the key, and Redis has not confirmed it.
    pub fn has_pending_reset(&self, zone: ZoneId, digest: Digest, now: Millis) -> bool {
        let state = &self.zones[zone];
        let read_entry = |limit| {
            let key = Key {
                zone,
                digest,
                limit,
            };
            state.read_entry(&key.without_anchor(), now, |entry, _| {
                entry.has_pending_reset()
            })
        };
        state.limit().and_then(read_entry).unwrap_or(false)
    }

    /// Returns the digest of `key`, which is equal on every node. `fingerprint` indexes the cache.
    #[inline]
    pub fn digest(&mut self, zone: ZoneId, key: &[u8], fingerprint: Fingerprint) -> Digest {
        let prefix = &self.zones[zone].shared.prefix;
        self.digests.get(zone, fingerprint, || prefix.digest(key))
    }

    /// Like [`Self::take`], but charges nothing. With a cost of 0, it reads the key's usage.
    pub fn peek(&mut self, request: KeyRequest, ticket: T, now: Millis) -> Submission {
        let action = Action::Debit {
            cost: request.cost,
            requests: 0,
        };
        self.query(request.key(), action, ticket, now)
    }

    /// Resets the key's usage on all nodes. If the decision's source is the fallback, the other
    /// nodes follow when Redis is back.
    pub fn reset(&mut self, request: KeyRequest, ticket: T, now: Millis) -> Submission {
        self.update_row(request, RowCommand::SetUsage(0), ticket, now)
    }

    /// Runs `command`. If the decision's source is the fallback, only `RowCommand::SetUsage` is
    /// sure to take effect.
    pub fn update_row(
        &mut self,
        request: KeyRequest,
        command: RowCommand,
        ticket: T,
        now: Millis,
    ) -> Submission {
        let (key, action) = (request.key(), Action::Command(command));
        if let RowCommand::SetUsage(used) = command {
            self.update_entry(&key, now, |entry, time| entry.set_usage(used, time));
            self.client.membership.invalidate_rejections();
        }
        if let RowCommand::SetUsage(1..) | RowCommand::Credit { .. } = command {
            self.zones[key.zone].retain_row(&key, now);
        }
        let submission = self.query(key, action, ticket, now);
        if action.is_reset() && matches!(submission, Submission::Ready(_)) {
            self.defer_reset(&key, now, now);
        }
        submission
    }

    /// Sends the row of `digest`, whose label, plan or anchor has changed, in a billing zone.
    pub fn publish_row(&mut self, zone: ZoneId, digest: Digest, now: Millis) {
        if let Some(key) = self.zones[zone].publish_terms(zone, digest, now) {
            self.schedule_op(Op::new(key, Action::Reconcile), now);
        }
    }

    /// Leaves a reset that was issued at `issued_at` to the key's next operation.
    pub(super) fn defer_reset(&self, key: &Key, issued_at: Millis, now: Millis) {
        let redis_time = self.client.estimate_redis_time(issued_at);
        self.update_entry(key, now, |entry, time| entry.defer_reset(redis_time, time));
        self.request_reconcile(key, ReconcileScope::Unsynced);
    }

    #[inline]
    fn take_from_slack(
        &mut self,
        key: Key,
        fingerprint: Fingerprint,
        cost: Permits,
        now: Millis,
    ) -> Option<UsageResult> {
        let budget = self.get_slack_budget(&key);
        if budget.unconfirmed < cost.max(1) {
            return None;
        }
        let (decision, needs_sync) = self.update_entry(&key, now, |entry, at| {
            let decision = budget.admit(entry, cost, at)?;
            let batch = Batch { at, permits: cost };
            let decision = UsageResult {
                receipt: Some(Receipt::new(key, fingerprint, entry, batch)),
                ..UsageResult::uncharged(decision, Source::Redis)
            };
            Some((decision, entry.needs_sync(budget.max_buffered)))
        })?;
        if needs_sync {
            self.schedule_sync(key, now);
        }
        Some(decision)
    }

    pub(super) fn take_from_fallback(
        &self,
        key: Key,
        fingerprint: Fingerprint,
        cost: Permits,
        now: Millis,
    ) -> UsageResult {
        let fallback = self.zones[key.zone].shared.fallback;
        let node_rank = self.client.membership.get_node_rank(key.digest);
        self.update_entry(&key, now, |entry, at| {
            let result = fallback.take(entry, node_rank, cost, at);
            let (decision, permits) = (result.decision, result.charged_permits);
            let receipt = Receipt {
                by_fallback: true,
                ..Receipt::new(key, fingerprint, entry, Batch { at, permits })
            };
            let is_last = decision.allowed && decision.remaining < cost;
            let next = is_last.then(|| fallback.peek(entry, node_rank, cost, at).decision);
            UsageResult {
                receipt: decision.allowed.then_some(receipt),
                next_admission_ms: next.map_or(0, get_retry_after_ms),
                is_share_exhausted: result.is_share,
                ..UsageResult::uncharged(decision, Source::Fallback)
            }
        })
    }

    /// Returns the fallback's decision for `action` without charging.
    pub(super) fn peek_fallback(&self, key: Key, action: Action, now: Millis) -> UsageResult {
        let (cost, _) = action.get_debit();
        let fallback = self.zones[key.zone].shared.fallback;
        let node_rank = self.client.membership.get_node_rank(key.digest);
        let result = self.update_entry(&key, now, |entry, at| {
            fallback.peek(entry, node_rank, cost, at)
        });
        UsageResult {
            is_share_exhausted: result.is_share,
            ..UsageResult::uncharged(result.decision, Source::Fallback)
        }
    }

    pub(super) fn schedule_sync(&mut self, key: Key, now: Millis) {
        self.schedule_op(Op::new(key, Action::Sync), now);
    }

    /// Sends `op`, which has no ticket, now. In an outage, the scan after it finds the key.
    pub(super) fn schedule_op(&mut self, op: Op<T>, now: Millis) {
        match self.is_up(op.key.zone) {
            true => self.enqueue(op, now),
            false => self.request_reconcile(&op.key, ReconcileScope::Unsynced),
        }
    }

    fn query(&mut self, key: Key, action: Action, ticket: T, now: Millis) -> Submission {
        match self.is_up(key.zone) && self.waiter_count() < MAX_WAITERS {
            true => self.enqueue_with_ticket(Op::new(key, action), ticket, now),
            false => Submission::Ready(self.peek_fallback(key, action, now)),
        }
    }

    fn enqueue_with_ticket(&mut self, mut op: Op<T>, ticket: T, now: Millis) -> Submission {
        op.tickets.push(ticket);
        self.enqueue(op, now);
        Submission::Pending
    }
}
