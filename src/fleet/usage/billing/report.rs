//! Synchronizes a billing row with its copy in Redis, one period per operation.

use super::result::{NEW_GENERATION, REMOVED_WRITERS, RowResult, WAS_FOLDED};
use super::stored::{HEADER_SIZE, StoredPeriod};
use super::sync::{PeriodSync, StoredUsage};
use super::{BillingEntry, CURRENT, PREVIOUS};
use crate::fleet::client::wire::{read_numbers, write_numbers};
use crate::fleet::usage::entry::Batch;
use crate::fleet::usage::op::{Action, OpResult, Report, RowCommand, Status};
use crate::fleet::usage::state::{OpContext, ReplyEffects};
use crate::fleet::usage::writer::OpId;
use crate::limiter::Millis;
use crate::limiter::billing::{MAX_USAGE, Plan};

pub const RESULT_SIZE: usize = 6 * 8 + HEADER_SIZE;

pub fn decode_result(bytes: &[u8]) -> Option<OpResult> {
    let ([status, flags, admitted, remote, interval, timestamp], header) = read_numbers(bytes)?;
    let period = StoredPeriod::decode(header);
    Some(OpResult {
        status: Status::from_code(status),
        created_at: period.created_at,
        reset_mark: period.generation,
        admitted,
        timestamp,
        level: period.used,
        reset_ms: period.end.saturating_sub(timestamp),
        wait_ms: period.end.saturating_sub(timestamp),
        row: RowResult {
            period,
            remote,
            interval: interval as u16,
            flags,
            has_label: header.last() != Some(&0),
        },
    })
}

impl BillingEntry<'_> {
    /// Appends the payload for `billing.lua`, and then that for `prepare_row`.
    pub(super) fn encode_argument(&mut self, context: &OpContext, bytes: &mut Vec<u8>) -> Report {
        let action = context.action;
        let index = match action {
            Action::Debit { .. } => self.active,
            Action::Sync if self.period_needs_sync(PREVIOUS) => PREVIOUS,
            Action::Command(_) | Action::Sync | Action::Reconcile => CURRENT,
        };
        if action == Action::Reconcile {
            for index in [CURRENT, PREVIOUS] {
                if self.has_state(index) {
                    self.syncs[index].writer.set_fence();
                }
            }
        }
        let (cost, request_count) = action.get_debit();
        let has_label = matches!(action, Action::Command(_) | Action::Reconcile);
        let is_publishing = has_label && self.key_sync.has_unpublished_terms;
        let is_write = request_count > 0
            || is_publishing
            || matches!(action, Action::Command(_))
            || self.has_state(index);
        let (period, mut sync) = (*self.period(index), self.syncs[index]);
        let (mut op, mut since_fence) = (OpId::default(), 0);
        if is_write {
            op = sync.writer.start_op(context.random);
            since_fence = sync.writer.since_fence;
            sync.sent_changes = sync.count_changes(&period);
            self.syncs[index] = sync;
        }

        let ceiling = self.calendar.ceiling().min(MAX_USAGE);
        write_numbers(
            bytes,
            [context.deadline, cost, request_count, ceiling, period.end],
        );
        bytes.extend(period.generation.rotate_right(16).to_le_bytes());
        let flags = u64::from(self.row.anchor) | u64::from(self.row.is_hidden) << 8;
        bytes.extend((period.plan.encode() | flags << 48).to_le_bytes());
        write_numbers(bytes, [period.credit]);
        bytes.extend_from_slice(&op.writer_id.to_le_bytes()[..5]);
        write_numbers(bytes, [op.sequence.into(), since_fence.into()]);
        bytes.push(context.boot_id);
        let adjustment = period
            .charged
            .wrapping_sub(period.refunded)
            .wrapping_sub(sync.debited);
        bytes.extend((adjustment.cast_signed() as f64).to_le_bytes());
        write_numbers(bytes, [sync.debited]);
        bytes.push(u8::from(is_write && !has_label));

        // The next period may be half as long again, after a change of anchor.
        let retention = self.calendar.unit().max_length() * 3 / 2;
        write_numbers(bytes, [period.start, retention, sync.created_at]);
        for stored in [sync.confirmed, sync.folded] {
            write_numbers(bytes, [stored.permits, stored.interval.into()]);
        }
        let is_latest = is_publishing || request_count > 0 || action == Action::Sync;
        let (command, amount, credit_id) = match action {
            Action::Command(RowCommand::Credit { amount, id }) => (1, amount, id),
            Action::Command(RowCommand::Notify(mask)) => (2, mask.into(), 0),
            // `period.credit` restores the amount, and this the ID.
            Action::Reconcile if period.credit > 0 => (1, 0, self.key_sync.credit_id),
            _ => (0, 0, 0),
        };
        bytes.extend([is_latest.into(), command]);
        write_numbers(bytes, [amount]);
        bytes.extend_from_slice(&credit_id.to_le_bytes()[..6]);
        bytes.extend_from_slice(context.label.as_bytes());
        Report {
            op,
            created_at: sync.created_at,
            reset_mark: period.generation,
            totals: [sync.sent_changes, if amount > 0 { credit_id } else { 0 }],
            period_end: period.end,
            is_reset: action.is_reset(),
            has_label: is_publishing,
        }
    }

    /// Returns the index of the period whose writer has sent `report`.
    pub(super) fn find_sender(&self, report: &Report) -> Option<usize> {
        (self.syncs.iter()).position(|sync| sync.writer.has_sent(report.op))
    }

    pub(super) fn confirm_report(
        &mut self,
        report: &Report,
        result: &OpResult,
        debited: Batch,
    ) -> ReplyEffects {
        let (stored, sender) = (&result.row.period, self.find_sender(report));
        let mut effects = ReplyEffects {
            is_reset: result.row.flags & NEW_GENERATION != 0,
            ..ReplyEffects::default()
        };
        let Some(index) = sender.or_else(|| self.find_period(report.period_end)) else {
            return effects;
        };
        let generation = self.period(index).generation;
        if generation != report.reset_mark {
            if debited.at > generation >> 16 {
                self.charge(index, debited);
            }
            return effects;
        }
        // A read stores no version, so it would announce the same one again and again.
        effects.is_new_version =
            sender.is_some() && self.syncs[index].created_at != result.created_at;
        self.adopt_terms(index, report, stored);
        self.period_mut(index).credit = self.period(index).credit.max(stored.credit);
        if sender.is_none() {
            if !self.has_state(index) || self.syncs[index] == PeriodSync::default() {
                self.period_mut(index).remote = result.row.remote;
            }
            return effects;
        }
        let permits = self.charge(index, debited);
        let sync = &mut self.syncs[index];
        if effects.is_reset {
            sync.has_unannounced_reset = result.row.flags & REMOVED_WRITERS != 0;
        }
        if sync.writer.has_fenced(report.op) {
            return effects;
        }
        effects.has_unannounced_reset = sync.has_unannounced_reset;
        sync.debited += permits;
        sync.writer.has_unconfirmed_fence = false;
        sync.confirmed_changes = sync.confirmed_changes.max(report.totals[0]);
        if sync.created_at != result.created_at {
            effects.is_lost = sync.created_at != 0 && sync.confirmed.permits > 0;
            (sync.created_at, sync.folded) = (result.created_at, StoredUsage::default());
        } else if result.row.flags & WAS_FOLDED != 0 {
            sync.folded = sync.confirmed;
        }
        if report
            .op
            .sequence
            .wrapping_sub(sync.confirmed_sequence)
            .cast_signed()
            > 0
        {
            sync.confirmed_sequence = report.op.sequence;
            sync.confirmed = StoredUsage {
                permits: stored.used.saturating_sub(result.row.remote),
                interval: result.row.interval,
            };
            self.period_mut(index).remote = result.row.remote;
        }
        // The row may have been lost with its previous period, also just before a new one began.
        if effects.is_new_version && index == CURRENT && self.has_state(PREVIOUS) {
            self.syncs[PREVIOUS].writer.set_fence();
        }
        self.key_sync.fallback.baseline = None;
        self.key_sync.has_unpublished_terms &= !report.has_label;
        if report.totals[1] != 0 {
            self.key_sync.credit_id = report.totals[1];
        }
        effects
    }

    /// Copies the period's bounds, the plan and the anchor that the fleet has for the key.
    fn adopt_terms(&mut self, index: usize, report: &Report, stored: &StoredPeriod) {
        if index != CURRENT || stored.created_at == 0 {
            return;
        }
        let current = &mut self.row.current;
        if current.end == report.period_end && stored.end > current.start {
            current.end = stored.end;
            if self.row.previous.end != current.start {
                current.start = stored.start;
            }
        }
        if !self.key_sync.has_unpublished_terms {
            if stored.plan != Plan::Unknown {
                current.plan = stored.plan;
            }
            if stored.anchor != 0 {
                self.row.anchor = stored.anchor;
            }
        }
    }

    /// Adopts a later generation, or the period that follows an ended one which the node missed.
    pub(super) fn adopt_version(&mut self, report: &Report, stored: &StoredPeriod, now: Millis) {
        let sender = self.find_sender(report);
        let Some(index) = sender.or_else(|| self.find_period(report.period_end)) else {
            return;
        };
        if stored.end <= now && self.get_range(index).contains(&now) {
            let calendar = match self.calendar.has_anchor() {
                true => self.calendar,
                false => self.calendar.with_anchor(stored.anchor),
            };
            let (range, period) = (
                calendar.get_next_period(stored.end, now),
                self.period_mut(index),
            );
            (period.start, period.end) = (range.start.max(stored.end), range.end);
        } else if stored.generation > self.period(index).generation {
            let used = self.discard_history(index, (stored.generation >> 16) + 1);
            let period = self.period_mut(index);
            let used = used.min(period.charged.saturating_sub(period.refunded));
            period.start_generation(stored.generation, used);
            period.remote = stored.used;
            self.syncs[index] = PeriodSync::default();
        }
    }
}
