//! `KeyState` for a billing row: local decisions, charges and refunds.

use super::sync::PeriodSync;
use super::{BillingEntry, CURRENT, PREVIOUS};
use crate::fleet::usage::entry::{Batch, Batches};
use crate::fleet::usage::limit::Limit;
use crate::fleet::usage::op::{OpResult, Report};
use crate::fleet::usage::receipt::Receipt;
use crate::fleet::usage::state::{FallbackUsage, KeyState, OpContext, ReplyEffects};
use crate::limiter::billing::MAX_USAGE;
use crate::limiter::{Decision, Millis, Permits};

impl KeyState for BillingEntry<'_> {
    fn limit(&self) -> Limit {
        Limit::Calendar(self.calendar)
    }

    fn get_capacity(&self) -> Permits {
        let credit = self.period(self.active).credit;
        self.calendar
            .ceiling()
            .saturating_add(credit)
            .min(MAX_USAGE)
    }

    fn get_local_batches(&self, now: Millis) -> Batches {
        let (period, mut batches) = (self.period(self.active), Batches::default());
        let permits = period.charged.saturating_sub(period.refunded);
        batches.add(Batch { at: now, permits });
        batches
    }

    fn get_expiry_time(&self, _: Millis) -> Millis {
        match self.active {
            CURRENT => self.row.expires_at(),
            _ => self.row.previous.end,
        }
    }

    fn fallback_mut(&mut self) -> &mut FallbackUsage {
        &mut self.key_sync.fallback
    }

    fn decide_by_known_usage(&self, cost: Permits, now: Millis) -> Decision {
        let (period, ttl_ms) = (
            self.period(self.active),
            self.get_expiry_time(now).saturating_sub(now),
        );
        (self.calendar).decide_usage(period.used(), period.credit, cost, ttl_ms)
    }

    fn is_exhausted(&self, cost: Permits, _: Millis) -> bool {
        let confirmed = (self.period(self.active).used()).saturating_sub(self.count_unconfirmed());
        confirmed > 0 && confirmed.saturating_add(cost) > self.get_capacity()
    }

    fn count_unconfirmed(&self) -> Permits {
        let sync = &self.syncs[self.active];
        (sync.count_changes(self.period(self.active))).saturating_sub(sync.confirmed_changes)
    }

    fn decide_by_last_reply(&self, cost: Permits, now: Millis) -> Decision {
        self.decide_by_known_usage(cost, now)
    }

    fn add_unsent(&mut self, permits: Permits, _: Permits, at: Millis) {
        self.charge(self.active, Batch { at, permits });
    }

    fn complete_receipt(&self, receipt: &mut Receipt) {
        let period = self.period(self.active);
        (receipt.timestamp, receipt.reset_mark) = (period.end, period.generation);
    }

    fn refund(&mut self, receipt: &Receipt, permits: Permits, _: Millis) -> Permits {
        let at = receipt.batch.at;
        // The period's end changes if the node adopts that of the fleet.
        let Some(index) = self.find_period(receipt.timestamp).or_else(|| {
            [CURRENT, PREVIOUS]
                .into_iter()
                .find(|&index| self.get_range(index).contains(&at))
        }) else {
            return 0;
        };
        let in_history = self
            .key_sync
            .history
            .remove_since(self.get_range(index).start, Batch { at, permits });
        let period = self.period_mut(index);
        let permits = match period.generation == receipt.reset_mark {
            true => permits.min(MAX_USAGE),
            false => in_history,
        };
        period.refunded += permits;
        permits
    }

    fn set_usage(&mut self, used: Permits, now: Millis) {
        self.row.set_usage(used, now, self.store_id);
        self.syncs[CURRENT] = PeriodSync::default();
        self.syncs[CURRENT].writer.set_fence();
        self.syncs[CURRENT].has_unannounced_reset = true;
        self.discard_history(CURRENT, Millis::MAX);
    }

    fn has_pending_reset(&self) -> bool {
        (self.syncs.iter()).any(|sync| sync.has_unannounced_reset && sync.created_at == 0)
    }

    fn confirm_announcement(&mut self) {
        for sync in &mut self.syncs {
            sync.has_unannounced_reset &= sync.created_at == 0;
        }
    }

    #[inline]
    fn needs_sync(&self, _: Permits) -> bool {
        self.period_needs_sync(CURRENT) || self.period_needs_sync(PREVIOUS)
    }

    fn awaits_confirmation(&self) -> bool {
        let is_unconfirmed = |sync: &PeriodSync| {
            sync.writer.has_unconfirmed_fence
                || sync.confirmed_changes < sync.sent_changes
                || sync.has_unannounced_reset
        };
        self.key_sync.has_unpublished_terms || self.syncs.iter().any(is_unconfirmed)
    }

    fn get_expected_version(&self) -> Option<Millis> {
        let expects_key = self.has_state(CURRENT) || self.has_state(PREVIOUS);
        expects_key.then_some(self.syncs[CURRENT].created_at)
    }

    fn encode_op(&mut self, context: &OpContext, _: Millis, bytes: &mut Vec<u8>) -> Report {
        self.encode_argument(context, bytes)
    }

    fn handle_failure(&mut self, report: &Report, _: Millis) {
        if let Some(index) = self.find_sender(report) {
            self.syncs[index].writer.fence_op(report.op);
        }
    }

    fn handle_success(
        &mut self,
        report: &Report,
        result: &OpResult,
        debited: Batch,
    ) -> ReplyEffects {
        self.confirm_report(report, result, debited)
    }

    fn handle_mismatch(&mut self, report: &Report, result: &OpResult, now: Millis) -> ReplyEffects {
        self.handle_failure(report, now);
        self.adopt_version(report, &result.row.period, result.timestamp);
        ReplyEffects::default()
    }

    fn handle_duplicate(&mut self, report: &Report, lead: u64, now: Millis) {
        self.handle_failure(report, now);
        if let Some(index) = self.find_sender(report)
            && self.syncs[index].writer.is_outdated(report.op, lead)
        {
            // Redis keeps the old writer's record, which includes all that this row had confirmed.
            let confirmed = std::mem::take(&mut self.syncs[index]).confirmed.permits;
            let period = self.period_mut(index);
            period.refunded += confirmed;
            period.remote += confirmed;
            self.syncs[index].writer.set_fence();
        }
    }
}
