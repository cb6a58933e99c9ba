//! Invalidation feeds: logs in Redis of keys that other nodes must reconcile.
//!
//! A feed is bounded, so a node can miss items. It then reconciles all keys. Every operation on a
//! key also detects a reset or data loss.

use super::Usage;
use super::ledger::ReconcileScope;
use super::op::Action;
use super::queue::Op;
use crate::fleet::client::wire::{read_numbers, write_numbers};
use crate::fleet::key::{Digest, truncate_digest};
use crate::fleet::membership::Position;
use crate::limiter::Millis;

/// An item is a truncated digest (8 bytes) and the low 4 bytes of the key's new version, or 0.
const ITEM_SIZE: usize = 12;
const MAX_OUTBOX_BYTES: usize = 256 * ITEM_SIZE;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feed {
    /// Keys that were reset, credited or detected as lost. The version is unused.
    Changed,
    /// Keys that did not exist in Redis. The version is the creation time. Most are new keys, and
    /// a separate feed keeps them from evicting `Changed` items.
    Absent,
}

impl Feed {
    pub const ALL: [Self; 2] = [Self::Changed, Self::Absent];

    pub fn name(self) -> &'static str {
        match self {
            Self::Changed => "feed:changed",
            Self::Absent => "feed:absent",
        }
    }
}

/// Encoded items that a worker has not yet appended to a feed.
pub type Outbox = Vec<u8>;

impl<T> Usage<'_, T> {
    /// Returns false if the outbox of `feed` is full.
    pub(super) fn enqueue_invalidation(
        &mut self,
        feed: Feed,
        digest: Digest,
        version: u64,
    ) -> bool {
        let outbox = &mut self.outboxes[feed as usize];
        let has_room = outbox.len() < MAX_OUTBOX_BYTES;
        if has_room {
            outbox.extend(truncate_digest(digest).to_le_bytes());
            outbox.extend((version as u32).to_le_bytes());
        }
        has_room
    }

    pub(in crate::fleet) fn has_feed_entries(&self) -> bool {
        self.outboxes.iter().any(|outbox| !outbox.is_empty())
    }

    pub(in crate::fleet) fn has_unpublished_reset(&self) -> bool {
        self.has_unpublished_reset
    }

    pub(in crate::fleet) fn take_outbox(&mut self, feed: Feed) -> Outbox {
        self.has_unpublished_reset = false;
        std::mem::take(&mut self.outboxes[feed as usize])
    }

    /// Prepends the `items` of a failed heartbeat to the outbox of `feed`.
    pub(in crate::fleet) fn requeue_outbox(&mut self, feed: Feed, items: Outbox) {
        let outbox = &mut self.outboxes[feed as usize];
        outbox.splice(..0, items);
        if outbox.len() > MAX_OUTBOX_BYTES {
            outbox.truncate(MAX_OUTBOX_BYTES);
            self.reconcile_billing_zones(ReconcileScope::Unsynced);
        }
    }

    /// Returns the payload for `sync_feed` in `heartbeat.lua`.
    pub(in crate::fleet) fn encode_feed_request(&self, feed: Feed, items: &[u8]) -> Vec<u8> {
        let position = self.client.membership.feed_cursor(feed as usize).position();
        let mut payload = Vec::new();
        write_numbers(&mut payload, [position.created_at, position.offset]);
        payload.extend_from_slice(items);
        payload
    }

    /// Advances the node's cursor and reconciles the keys in `reply`. Returns `None` if `reply`
    /// is malformed.
    pub(in crate::fleet) fn handle_feed_reply(
        &mut self,
        feed: Feed,
        reply: &[u8],
        now: Millis,
    ) -> Option<()> {
        let ([created_at, offset, has_missed_items], items) = read_numbers(reply)?;
        let membership = self.client.membership;
        let previous =
            (membership.feed_cursor(feed as usize)).replace(Position { created_at, offset });
        let has_gap = has_missed_items != 0 || ![0, created_at].contains(&previous.created_at);
        if feed == Feed::Changed && has_gap {
            match membership.record_data_loss(now) {
                true => membership.restore_schedule().request(),
                false => self.reconcile_all_zones(ReconcileScope::All),
            }
        }
        if feed == Feed::Changed && !items.is_empty() {
            membership.invalidate_rejections();
        }
        for &[short_digest @ .., a, b, c, d] in items.as_chunks::<ITEM_SIZE>().0 {
            let version = u32::from_le_bytes([a, b, c, d]);
            self.reconcile_feed_item(feed, u64::from_le_bytes(short_digest), version, now);
        }
        Some(())
    }

    /// Enqueues a reconcile operation if the key has state on this node with another `version`.
    fn reconcile_feed_item(&mut self, feed: Feed, short_digest: u64, version: u32, now: Millis) {
        let zones = self.zones.iter().enumerate();
        let mut found = zones.filter_map(|(id, zone)| zone.find_key(id, short_digest, now));
        let Some((key, created_at)) = found.next() else {
            return;
        };
        let is_other_version = |created_at: Millis| version == 0 || version != created_at as u32;
        if !self.zones[key.zone].is_owner() {
            return self.request_reconcile(&key, ReconcileScope::All);
        }
        if feed == Feed::Changed {
            self.update_entry(&key, now, |entry, _| entry.confirm_announcement());
        }
        // The reply that ends an outage is handled while the circuit breaker is still open.
        if feed == Feed::Changed || created_at.is_some_and(is_other_version) {
            self.enqueue(Op::new(key, Action::Reconcile), now);
        }
    }
}
