//! Scans the ledgers in the background, and synchronizes keys that receive no requests.

use super::Usage;
use super::ledger::ReconcileScope;
use super::op::{Action, Key};
use super::queue::Op;
use crate::fleet::key::ZoneId;
use crate::limiter::Millis;

/// A step ends at whichever of these limits it reaches first.
const MAX_KEYS_PER_STEP: usize = 96;
const MAX_CHUNKS_PER_STEP: usize = 64;
/// This many chunks that have never been used count as one.
const UNUSED_CHUNKS_PER_CHUNK: usize = 256;

const MAX_KEYS_PER_SHUTDOWN_STEP: usize = 512;

impl<T> Usage<'_, T> {
    /// Fences the operations in flight, whose replies this worker will not use, and starts to send
    /// all unsent changes.
    pub(in crate::fleet) fn flush_for_shutdown(&mut self, now: Millis) {
        self.flush(now);
        while let Some(call) = self.in_flight.pop_expired(Millis::MAX) {
            for mut op in call.ops.into_iter().flatten() {
                op.tickets.clear();
                self.fail_op(op, call.sent_at, now);
            }
        }
        self.in_flight_waiter_count = 0;
        self.continue_shutdown(now);
    }

    /// Sends the next unsent changes of an exiting worker, once the last ones have had their
    /// replies. Returns false when nothing is left to send or to wait for.
    pub(in crate::fleet) fn continue_shutdown(&mut self, now: Millis) -> bool {
        let mut keys = Vec::new();
        // A fast shutdown may end before the scan does, so billing and exact zones come first.
        let mut ids = Vec::from_iter(0..self.zones.len());
        ids.sort_by_key(|&id| {
            (
                self.zones[id].shared.rows.is_none(),
                self.zones[id].shared.slack,
            )
        });
        while let (index, chunk) = self.reconcile.shutdown_cursor
            && let Some(&id) = ids.get(index)
            && self.in_flight.is_empty()
            && keys.len() < MAX_KEYS_PER_SHUTDOWN_STEP
        {
            let zone = &self.zones[id];
            if chunk >= zone.count_chunks() || !self.is_up(id) {
                self.reconcile.shutdown_cursor = (index + 1, 0);
                continue;
            }
            zone.for_each_key(id, chunk, now, |key, entry| {
                keys.extend((entry.needs_sync(0) || entry.awaits_confirmation()).then_some(key));
            });
            self.reconcile.shutdown_cursor = (index, chunk + 1);
        }
        self.send_reconcile_ops(keys, now);
        !self.in_flight.is_empty()
    }

    pub(super) fn reconcile_all_zones(&self, scope: ReconcileScope) {
        (self.zones.iter()).for_each(|zone| zone.shared.ledger.request_reconcile(scope));
    }

    pub(in crate::fleet) fn reconcile_billing_zones(&self, scope: ReconcileScope) {
        let zones = self.zones.iter().filter(|zone| zone.shared.rows.is_some());
        zones.for_each(|zone| zone.shared.ledger.request_reconcile(scope));
    }

    pub(super) fn next_reconcile_at(&self) -> Option<Millis> {
        self.find_zone_to_reconcile()
            .map(|_| self.reconcile.not_before)
    }

    pub(in crate::fleet) fn poll_reconcile(&mut self, now: Millis) {
        let Some(id) = (self.find_zone_to_reconcile()).filter(|_| now >= self.reconcile.not_before)
        else {
            return;
        };
        let (zone, mut keys, mut work) = (&self.zones[id], Vec::new(), 0);
        while keys.len() < MAX_KEYS_PER_STEP
            && work < MAX_CHUNKS_PER_STEP * UNUSED_CHUNKS_PER_CHUNK
            && let Some((chunk, scope)) = zone.shared.ledger.scan().claim_chunk(zone.count_chunks())
        {
            // The successor of a retired ledger restores the permits that both contain.
            let is_restoring = scope == ReconcileScope::All && !zone.shared.ledger.is_retired();
            let is_used = zone.for_each_key(id, chunk, now, |key, entry| {
                let is_due = entry.needs_sync(self.get_slack_budget(&key).max_buffered)
                    || entry.awaits_confirmation()
                    || is_restoring && entry.get_expected_version().is_some();
                keys.extend(is_due.then_some(key));
            });
            work += if is_used { UNUSED_CHUNKS_PER_CHUNK } else { 1 };
        }
        (self.reconcile.not_before, self.reconcile.next_zone) = (now + 1, id + 1);
        if !keys.is_empty() {
            self.send_reconcile_ops(keys, now);
            self.reconcile.call_id = self.in_flight.last_id();
        }
    }

    fn send_reconcile_ops(&mut self, keys: Vec<Key>, now: Millis) {
        for key in keys {
            self.enqueue(Op::new(key, Action::Reconcile), now);
        }
        self.flush(now);
    }

    fn find_zone_to_reconcile(&self) -> Option<ZoneId> {
        if self.reconcile.call_id.is_some() || !self.client.is_up() {
            return None;
        }
        let (first, count) = (self.reconcile.next_zone, self.zones.len());
        let mut round_robin = (first..first + count).map(|index| index % count);
        round_robin.find(|&id| self.zones[id].shared.ledger.scan().is_pending() && self.is_up(id))
    }
}
