//! Synchronizes a ledger entry with its key in Redis.
//!
//! An operation reports all unconfirmed permits and refunds, each list with its running total.
//! Redis stores the totals that it has applied, so any worker can send a report again. After data
//! loss or a reset, Redis applies nothing and returns `Status::VersionMismatch`.

use std::fmt::NumBuffer;

use super::{Batch, FleetUsage, LedgerEntry};
use crate::fleet::client::wire::write_numbers;
use crate::fleet::usage::limit::Limit;
use crate::fleet::usage::op::{OpResult, Report};
use crate::fleet::usage::state::{KeyState, OpContext, ReplyEffects};
use crate::fleet::usage::writer::{OpId, Writer};
use crate::limiter::{Millis, Permits};

/// A window's batch in Redis holds at most the limit divided by this number. Smaller batches reduce
/// the window's error, which offsets the slack.
const BATCHES_PER_WINDOW: Permits = 20;
const BATCHES_PER_WINDOW_WITH_SLACK: Permits = 50;

/// The latency difference tolerated when a refund identifies its batch by age.
const REFUND_JITTER: Millis = 50;

/// An upper bound of the time between a charge and the reply to its immediate sync. A bucket's
/// older permits are reduced by the amount that has leaked.
const RECENT_CHARGE_AGE: Millis = 250;

/// A running total has 48 bits in Redis. Above this value, an idle writer is replaced.
const MAX_TOTAL: Permits = 1 << 46;

impl LedgerEntry {
    /// Appends the payload for `decode_op` and `open_writer` in `usage_common.lua`.
    pub(super) fn encode_argument(
        &mut self,
        context: &OpContext,
        now: Millis,
        bytes: &mut Vec<u8>,
    ) -> Report {
        if self.refunds.items.is_empty() && self.confirmed.level(&self.limit, now) == 0 {
            self.created_at = 0;
        }
        if self.reported_base.max(self.debited) > MAX_TOTAL && !self.awaits_confirmation() {
            (self.writer, self.debited) = (Writer::default(), 0);
            (self.reported_base, self.refunds.base) = (0, 0);
        }
        // Release 0.2 removes the writer table from a window. Redis then relies on these totals.
        // A new writer has no record either, and its first operations may arrive in any order.
        let has_record = self.debited + self.reported_base + self.refunds.base > 0;
        let presumed = match has_record && self.created_at != 0 && self.writer.since_fence > 0 {
            true => {
                let sent = self.refunds.items.iter().filter(|refund| refund.is_sent);
                [
                    self.in_flight.total(),
                    sent.map(|refund| refund.permits).sum(),
                ]
            }
            false => [0; 2],
        };
        self.in_flight.add_all(&std::mem::take(&mut self.unsent));
        let has_report = !(self.in_flight.is_empty() && self.refunds.items.is_empty());
        let (cost, requests) = context.action.get_debit();
        let (mut op, mut since_fence) = (OpId::default(), 0);
        if requests > 0 || self.awaits_confirmation() {
            op = self.writer.start_op(context.random);
            (since_fence, self.sent_at) = (self.writer.since_fence, now);
        }

        let is_reset = context.action.is_reset();
        bytes.extend([
            1 + u8::from(is_reset),
            self.writer.has_unconfirmed_fence.into(),
        ]);
        write_numbers(bytes, [context.deadline, cost, requests]);
        write_numbers(
            bytes,
            [self.created_at, self.reset_mark, self.limit.capacity()],
        );
        write_numbers(bytes, self.get_rule_fields(context.has_slack, now));
        // Bit 47 keeps the ID distinct from every total and time in the key.
        bytes.extend_from_slice(&u128::from(self.writer.id | 1 << 47).to_le_bytes()[..10]);
        let sequence = u64::from(op.sequence) % (1 << 24);
        write_numbers(bytes, [sequence, since_fence.into(), self.debited]);
        // A window's TTL as zero-terminated text, because formatting a number in Lua is slow.
        if let Limit::Window(window) = self.limit {
            bytes.extend_from_slice(
                window
                    .length()
                    .format_into(&mut NumBuffer::new())
                    .as_bytes(),
            );
        }
        bytes.push(0);
        if has_report {
            let bases = [self.reported_base, self.refunds.base];
            write_numbers(bytes, bases);
            write_numbers(bytes, [bases[0] + presumed[0], bases[1] + presumed[1]]);
            self.encode_changes(context.redis_time, now, bytes);
        }
        Report {
            op,
            created_at: self.created_at,
            reset_mark: self.reset_mark,
            totals: [
                self.reported_base + self.in_flight.total(),
                self.refunds.base + self.refunds.total(),
            ],
            is_reset,
            ..Report::default()
        }
    }

    fn get_rule_fields(&self, has_slack: bool, now: Millis) -> [u64; 3] {
        let (limit, length) = (&self.limit, self.limit.retention());
        let is_late = |first: &Batch| first.at + RECENT_CHARGE_AGE < now;
        match limit {
            Limit::Bucket(bucket) if self.in_flight.as_slice().first().is_some_and(is_late) => {
                let unleaked = self.in_flight.level(limit, now).div_ceil(limit.unit());
                let ceiling = limit.capacity().max(unleaked);
                [bucket.daily_rate().max(1), unleaked, ceiling]
            }
            Limit::Bucket(bucket) => [bucket.daily_rate().max(1), MAX_TOTAL, MAX_TOTAL],
            _ if has_slack => [
                length,
                limit.capacity() / BATCHES_PER_WINDOW_WITH_SLACK + 1,
                length / BATCHES_PER_WINDOW_WITH_SLACK,
            ],
            _ => [length, limit.capacity() / BATCHES_PER_WINDOW + 1, length],
        }
    }

    /// Appends the number of batches, each batch's age and permits, and each refund's time and
    /// permits. A time is on Redis's clock, or else a distance from `now` with a negative sign.
    fn encode_changes(&mut self, redis_time: Option<Millis>, now: Millis, bytes: &mut Vec<u8>) {
        let is_bucket = matches!(self.limit, Limit::Bucket(_));
        if is_bucket {
            write_numbers(bytes, [1, 0, self.in_flight.total()]);
        } else {
            write_numbers(bytes, [self.in_flight.as_slice().len() as u64]);
            for batch in self.in_flight.as_slice() {
                write_numbers(bytes, [now.saturating_sub(batch.at), batch.permits]);
            }
        }
        for refund in &mut self.refunds.items {
            let drain_ms = refund.position.saturating_sub(now) as f64;
            let time = match redis_time {
                Some(redis_time) if is_bucket => redis_time as f64 + drain_ms,
                None if is_bucket => -drain_ms,
                _ if refund.position > 0 => refund.position as f64,
                _ => -(now.saturating_sub(refund.at + REFUND_JITTER) as f64),
            };
            bytes.extend(time.to_le_bytes());
            write_numbers(bytes, [refund.permits]);
            refund.is_sent = true;
        }
    }

    pub(super) fn confirm_report(
        &mut self,
        report: &Report,
        result: &OpResult,
        debited: Batch,
    ) -> ReplyEffects {
        let mut effects = ReplyEffects::default();
        if report.is_reset {
            effects.is_reset = true;
            (self.reset_mark, self.is_reset_deferred) = (result.reset_mark, false);
            self.confirmed.clear();
        } else if ![report.reset_mark, result.reset_mark].contains(&self.reset_mark) {
            // The reply predates a reset.
            return effects;
        }
        if self.writer.has_fenced(report.op) {
            self.unsent.add(debited);
            effects.is_fenced = true;
            return effects;
        }
        if self.writer.has_sent(report.op) {
            let [reported, refunded] = report.totals;
            let moved = (self.in_flight).take_oldest(reported.saturating_sub(self.reported_base));
            self.reported_base += moved.total();
            self.confirmed.add_all(&moved);
            (self.refunds).confirm(refunded, |at, permits| {
                self.confirmed.remove(Batch { at, permits });
            });
            self.debited += debited.permits;
            self.writer.has_unconfirmed_fence = false;
            effects.is_reset |= std::mem::take(&mut self.is_reset_deferred);
        }
        if self.created_at == 0 {
            self.created_at = result.created_at;
        }
        self.confirmed.add(debited);
        self.fallback.baseline = None;
        if debited.at >= self.fleet.at {
            self.fleet = FleetUsage {
                level: match self.limit {
                    // Usage above the limit may expire within `stable_ms`.
                    Limit::Window(_) => result.level.min(self.limit.capacity()),
                    _ => result.level,
                },
                at: debited.at,
                stable_ms: result.reset_ms,
            };
        }
        effects
    }

    /// Returns true if Redis lost permits of this node, which are now unsent again.
    pub(super) fn adopt_version(
        &mut self,
        report: &Report,
        result: &OpResult,
        now: Millis,
    ) -> bool {
        if (report.created_at, report.reset_mark) != (self.created_at, self.reset_mark) {
            return false;
        }
        if ![0, self.reset_mark].contains(&result.reset_mark) {
            self.adopt_reset(result, now);
            return false;
        }
        if result.admitted > 0 {
            // A failover has restored an earlier copy of the key, which has this node's permits.
            self.created_at = result.created_at;
            return false;
        }
        let (lost, local) = (self.confirmed.level(&self.limit, now), self.merge_batches());
        self.fleet.level = self.fleet.level.saturating_sub(lost);
        self.clear_permits(now);
        self.unsent = local;
        lost > 0
    }

    /// Removes the permits from before the reset in `result`.
    fn adopt_reset(&mut self, result: &OpResult, now: Millis) {
        (self.confirmed).remove_before((now + 1).saturating_sub(result.reset_ms));
        // A bucket's mark has no age, so keep charges younger than `RECENT_CHARGE_AGE`.
        let reset_at = (now + 1).saturating_sub(result.reset_ms.max(RECENT_CHARGE_AGE));
        self.reported_base += self.in_flight.remove_before(reset_at);
        self.unsent.remove_before(reset_at);
        // A refund remains only if its permits do.
        let lists = [&self.confirmed, &self.in_flight];
        let oldest = lists.map(|list| list.get_admission_time(1).unwrap_or(Millis::MAX));
        let oldest = oldest[0].min(oldest[1]);
        self.refunds.base += self.refunds.total();
        self.refunds.items.retain(|refund| refund.at >= oldest);
        self.refunds.base -= self.refunds.total();
        (self.reset_mark, self.is_reset_deferred) = (result.reset_mark, false);
        (self.fleet, self.fallback) = Default::default();
        self.fleet.at = now;
        self.set_fence(now);
    }
}
