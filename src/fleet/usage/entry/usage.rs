//! `KeyState` for a ledger entry: local decisions, charges and refunds.

use super::refunds::Refund;
use super::{Batch, Batches, FleetUsage, LedgerEntry};
use crate::fleet::usage::limit::Limit;
use crate::fleet::usage::op::{OpResult, Report};
use crate::fleet::usage::receipt::Receipt;
use crate::fleet::usage::state::{FallbackUsage, KeyState, OpContext, ReplyEffects};
use crate::fleet::usage::writer::Writer;
use crate::limiter::{Decision, Millis, Permits, SECOND};

impl LedgerEntry {
    /// Returns a lower bound of the level in Redis and, for a quota, how long that bound is valid.
    fn get_min_fleet_level(&self, now: Millis) -> (u64, Millis) {
        let stable_ms = (self.fleet.at + self.fleet.stable_ms).saturating_sub(now);
        match self.limit {
            Limit::Window(_) if stable_ms == 0 => (0, 0),
            _ => (self.get_fleet_level(now), stable_ms),
        }
    }
}

impl KeyState for LedgerEntry {
    fn limit(&self) -> Limit {
        self.limit
    }

    fn get_capacity(&self) -> Permits {
        self.limit.capacity()
    }

    fn get_local_batches(&self, _: Millis) -> Batches {
        self.merge_batches()
    }

    fn get_expiry_time(&self, at: Millis) -> Millis {
        at + self.limit.retention()
    }

    fn fallback_mut(&mut self) -> &mut FallbackUsage {
        &mut self.fallback
    }

    fn decide_by_known_usage(&self, cost: Permits, now: Millis) -> Decision {
        let (limit, local) = (self.limit, self.merge_batches());
        let (fleet, stable_ms) = self.get_min_fleet_level(now);
        let unsent_level = self.unsent.level(&limit, now);
        let local_level = local.level(&limit, now);
        let fleet = if fleet == 0 { 0 } else { fleet + unsent_level };
        let get_expiry_ms = |permits| {
            let at = local.get_admission_time(permits).unwrap_or(now);
            self.get_expiry_time(at).saturating_sub(now)
        };
        let get_excess = |level: u64| level.saturating_add(cost).saturating_sub(limit.capacity());
        let local_wait =
            (get_excess(local_level) > 0).then(|| get_expiry_ms(get_excess(local_level)));
        let fleet_wait = (get_excess(fleet) > 0).then_some(stable_ms);
        let reset_ms = match fleet {
            0 if local_level == 0 && cost == 0 => 0,
            0 => get_expiry_ms(1),
            _ => stable_ms,
        };
        let wait_ms = local_wait.max(fleet_wait).unwrap_or(0);
        limit.build_decision(local_level.max(fleet), cost, reset_ms, wait_ms)
    }

    fn is_exhausted(&self, cost: Permits, now: Millis) -> bool {
        let (level, _) = self.get_min_fleet_level(now);
        level > 0 && !self.limit.build_decision(level, cost, 0, 0).allowed
    }

    #[inline]
    fn count_unconfirmed(&self) -> Permits {
        self.unsent.total() + self.in_flight.total()
    }

    #[inline]
    fn decide_by_last_reply(&self, cost: Permits, now: Millis) -> Decision {
        let unconfirmed = self.count_unconfirmed().saturating_mul(self.limit.unit());
        let reset_ms = match (self.fleet.at + self.fleet.stable_ms).saturating_sub(now) {
            0 => self.limit.retention(),
            stable_ms => stable_ms,
        };
        let level = self.get_fleet_level(now).saturating_add(unconfirmed);
        self.limit.build_decision(level, cost, reset_ms, 0)
    }

    #[inline]
    fn add_unsent(&mut self, permits: Permits, max_buffered: Permits, now: Millis) {
        // A stored batch has 32 bits.
        let unconfirmed = self.count_unconfirmed();
        let permits = permits.min(Permits::from(u32::MAX).saturating_sub(unconfirmed));
        let is_buffered = self.unsent.total() + permits <= max_buffered;
        let at = self.unsent.newest().filter(|_| is_buffered).unwrap_or(now);
        self.unsent.add(Batch { at, permits });
    }

    #[inline]
    fn complete_receipt(&self, receipt: &mut Receipt) {
        let unconfirmed = self.count_unconfirmed().saturating_mul(self.limit.unit());
        receipt.level = (self.get_fleet_level(receipt.batch.at)).saturating_add(unconfirmed);
        receipt.reset_mark = self.reset_mark;
    }

    fn refund(&mut self, receipt: &Receipt, permits: Permits, now: Millis) -> Permits {
        let (limit, at) = (self.limit, receipt.batch.at);
        let age = now.saturating_sub(at);
        let unexpired = match limit {
            // Permits charged after `receipt` remain in the bucket.
            Limit::Bucket(_) => {
                (receipt.level.saturating_sub(limit.leak(age))).div_ceil(limit.unit())
            }
            _ if age >= limit.retention() => 0,
            _ => Permits::MAX,
        };
        let (mut permits, mut local) = (permits.min(unexpired), self.merge_batches());
        // The entry may have expired or lost the permits that Redis debited.
        let is_in_redis = receipt.created_at != 0
            && receipt.reset_mark == self.reset_mark
            && (receipt.created_at == self.created_at || self.created_at == 0 && local.is_empty());
        let mut cancelled = 0;
        if is_in_redis {
            self.created_at = receipt.created_at;
        } else {
            permits = local.remove(Batch { at, permits });
            cancelled = self.unsent.remove(Batch { at, permits });
        }
        if permits > cancelled {
            let refund = Refund {
                at,
                permits: permits - cancelled,
                position: match limit {
                    Limit::Bucket(_) => at + limit.get_drain_ms(receipt.level),
                    _ => receipt.timestamp * u64::from(is_in_redis),
                },
                is_sent: false,
            };
            self.refunds.push(refund, &limit);
            self.fleet.level = (self.fleet.level).saturating_sub(refund.permits * limit.unit());
        }
        permits
    }

    fn set_usage(&mut self, _: Permits, now: Millis) {
        self.clear_permits(now);
        (self.fleet, self.fallback) = Default::default();
        self.fleet.at = now;
    }

    fn defer_reset(&mut self, redis_time: Millis, now: Millis) {
        let mark = match self.limit {
            // A bucket's mark is the time until which other nodes may keep the old level.
            Limit::Bucket(_) => {
                let drain_ms = (self.limit).get_drain_ms(self.limit.capacity() * self.limit.unit());
                redis_time + drain_ms + 2 * SECOND
            }
            _ => redis_time,
        };
        (self.reset_mark, self.is_reset_deferred) = (mark.max(self.reset_mark + 1), true);
        self.fleet = FleetUsage {
            at: now,
            ..FleetUsage::default()
        };
        self.set_fence(now);
    }

    fn has_pending_reset(&self) -> bool {
        self.is_reset_deferred
    }

    #[inline]
    fn needs_sync(&self, max_buffered: Permits) -> bool {
        self.unsent.total() > max_buffered
            || self.writer.has_unsent_fence()
            || self.refunds.items.iter().any(|refund| !refund.is_sent)
    }

    fn awaits_confirmation(&self) -> bool {
        self.writer.has_unconfirmed_fence
            || !(self.in_flight.is_empty() && self.refunds.items.is_empty())
    }

    fn get_expected_version(&self) -> Option<Millis> {
        (!self.confirmed.is_empty() || self.reset_mark != 0).then_some(self.created_at)
    }

    fn encode_op(&mut self, context: &OpContext, now: Millis, bytes: &mut Vec<u8>) -> Report {
        self.encode_argument(context, now, bytes)
    }

    fn handle_failure(&mut self, report: &Report, now: Millis) {
        self.writer.fence_op(report.op);
        self.sent_at = now;
    }

    fn handle_success(
        &mut self,
        report: &Report,
        result: &OpResult,
        debited: Batch,
    ) -> ReplyEffects {
        self.confirm_report(report, result, debited)
    }

    fn discard_confirmed(&mut self) {
        self.confirmed.clear();
    }

    fn handle_mismatch(&mut self, report: &Report, result: &OpResult, now: Millis) -> ReplyEffects {
        let is_lost = self.adopt_version(report, result, now);
        self.handle_failure(report, now);
        ReplyEffects {
            is_lost,
            ..ReplyEffects::default()
        }
    }

    fn handle_duplicate(&mut self, report: &Report, lead: u64, now: Millis) {
        if self.writer.is_outdated(report.op, lead) {
            self.writer = Writer::default();
        }
        self.handle_failure(report, now);
    }
}
