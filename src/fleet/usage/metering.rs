//! Settlements, refunds and forced charges. All are asynchronous, and produce no decision.

use super::Usage;
use super::decision::{KeyRequest, UsageResult};
use super::entry::Batch;
use super::op::Key;
use super::receipt::Receipt;
use crate::fleet::client::Source;
use crate::limiter::{Bucket, Decision, Fingerprint, Millis, Permits};

impl<T> Usage<'_, T> {
    /// Refunds the whole charge of `receipt`.
    pub fn refund(&mut self, receipt: Receipt, now: Millis) {
        self.settle(receipt, 0, now);
    }

    /// Adjusts the charge of `receipt` to `cost`. An increase may exceed the limit. A decrease
    /// refunds only permits that have not expired.
    pub fn settle(&mut self, receipt: Receipt, cost: Permits, now: Millis) {
        let (key, reserved) = (receipt.key.without_anchor(), receipt.batch.permits);
        if cost > reserved {
            self.force_charge(key, receipt.fingerprint, cost - reserved, now);
        } else if cost < reserved {
            self.refund_permits(key, &receipt, reserved - cost, now);
        }
    }

    /// Adds `request.cost` to the key's usage, even above the limit.
    pub fn charge(&mut self, request: KeyRequest, now: Millis) {
        self.force_charge(request.key(), request.fingerprint, request.cost, now);
    }

    /// Like [`Self::charge`], but returns an admission whose receipt can be settled.
    pub fn force_reserve(&mut self, request: KeyRequest, now: Millis) -> UsageResult {
        let receipt = self.force_charge(request.key(), request.fingerprint, request.cost, now);
        let decision = Decision {
            allowed: true,
            ..Default::default()
        };
        UsageResult {
            receipt: Some(receipt),
            ..UsageResult::uncharged(decision, Source::Redis)
        }
    }

    fn force_charge(
        &mut self,
        key: Key,
        fingerprint: Fingerprint,
        permits: Permits,
        now: Millis,
    ) -> Receipt {
        self.zones[key.zone].rejections.remove(fingerprint);
        let max_buffered = self.get_slack_budget(&key).max_buffered;
        let (receipt, needs_sync) = self.update_entry(&key, now, |entry, at| {
            entry.add_unsent(permits, max_buffered, at);
            let receipt = Receipt::new(key, fingerprint, entry, Batch { at, permits });
            (receipt, entry.needs_sync(max_buffered))
        });
        if needs_sync {
            self.schedule_sync(key, now);
        }
        receipt
    }

    fn refund_permits(&mut self, key: Key, receipt: &Receipt, permits: Permits, now: Millis) {
        self.zones[key.zone].rejections.remove(receipt.fingerprint);
        let max_buffered = self.get_slack_budget(&key).max_buffered;
        let (was_exhausted, needs_sync) = self.update_entry(&key, now, |entry, time| {
            let was_exhausted = !entry.decide_by_last_reply(permits, time).allowed;
            let refunded = entry.refund(receipt, permits, time);
            if receipt.by_fallback {
                let usage = entry.fallback_mut();
                usage.permits = usage.permits.saturating_sub(refunded);
                usage.level = (usage.level)
                    .saturating_sub(refunded.saturating_mul(Bucket::UNITS_PER_REQUEST));
            }
            (was_exhausted, entry.needs_sync(max_buffered))
        });
        if was_exhausted {
            self.client.membership.invalidate_rejections();
        }
        if needs_sync {
            self.schedule_sync(key, now);
        }
    }
}
