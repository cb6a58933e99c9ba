//! A worker's state for one zone, and its access to the keys in the zone's ledger or rows.

use super::billing::BillingEntry;
use super::fallback::Fallback;
use super::ledger::{Ledger, ReconcileScope};
use super::limit::Limit;
use super::op::Key;
use super::rejections::RejectionCache;
use super::state::KeyState;
use crate::fleet::key::{Digest, KeyPrefix, ZoneId, truncate_digest};
use crate::limiter::billing::{Row, Rows};
use crate::limiter::{Calendar, HOUR, Millis, Rule, RuleKind, SECOND, Secret};

/// A scan visits a billing zone in chunks of this many rows, and a ledger by set.
const ROWS_PER_CHUNK: usize = 32;

/// Redis folds the record of a writer that has been idle for twice this time.
const REFRESH_INTERVAL: Millis = 6 * HOUR;

/// After a resize, a change by an old worker reaches the new rows within this time.
const MAX_MERGE_DELAY: Millis = 30 * SECOND;

/// The configuration and shared memory of a zone with `redis=`.
pub struct SharedZone<'m> {
    pub prefix: KeyPrefix,
    /// The zone's rule with the default plan.
    pub rule: Rule,
    /// The key of the zone's fingerprint hash.
    pub secret: Secret,
    /// In a billing zone, the ledger has no entries, and only schedules the scans of `rows`.
    pub ledger: &'m Ledger,
    pub rows: Option<Rows<'m>>,
    /// The worker sends operations only while this is the ledger's [owner](Ledger::set_owner).
    pub owner: u64,
    /// The ledger's time minus `now`. For a calendar quota, the ledger's time is Unix time, and
    /// follows Redis's clock once that is known.
    pub clock_offset: Millis,
    /// In basis points of the limit.
    pub slack: u32,
    pub fallback: Fallback,
}

impl SharedZone<'_> {
    /// Returns a hash that identifies the zone on every node.
    pub(in crate::fleet) fn tag(&self) -> u64 {
        truncate_digest(self.prefix.digest(b""))
    }

    /// Returns a hash that changes on a reload unless the zone keeps its shared memory.
    pub(in crate::fleet) fn config_hash(&self) -> u64 {
        self.tag() ^ self.secret.0[0] ^ self.ledger.capacity() as u64 ^ self.owner
    }
}

pub(super) struct ZoneState<'m> {
    pub shared: SharedZone<'m>,
    pub rejections: RejectionCache,
}

impl<'m> ZoneState<'m> {
    pub fn new(shared: SharedZone<'m>) -> Self {
        Self {
            rejections: RejectionCache::new(shared.slack == 0),
            shared,
        }
    }

    /// Returns `None` for a `concurrency=` zone, which has no ledger entries.
    pub fn limit(&self) -> Option<Limit> {
        let rule = &self.shared.rule;
        (rule.kind() != RuleKind::Slots).then(|| Limit::from(rule))
    }

    #[inline]
    pub fn to_zone_time(&self, now: Millis) -> Millis {
        now.wrapping_add(self.shared.clock_offset)
    }

    #[inline]
    pub fn is_owner(&self) -> bool {
        self.shared.ledger.owner() == self.shared.owner
    }

    /// Calls `modify` with the locked state of `key`, and `now` on the zone's clock.
    #[inline(always)]
    pub fn update_entry<R>(
        &self,
        key: &Key,
        now: Millis,
        modify: impl FnOnce(&mut dyn KeyState, Millis) -> R,
    ) -> R {
        let (time, digest) = (self.to_zone_time(now), key.digest);
        match self.get_rows(key.limit) {
            Some((rows, calendar)) => {
                BillingEntry::update(rows, digest, calendar, time, |entry| modify(entry, time))
            }
            None => {
                (self.shared.ledger).update(digest, key.limit, time, |entry| modify(entry, time))
            }
        }
    }

    /// Like [`Self::update_entry`], but returns `None` if the node has no state for `key`.
    pub fn read_entry<R>(
        &self,
        key: &Key,
        now: Millis,
        read: impl FnOnce(&dyn KeyState, Millis) -> R,
    ) -> Option<R> {
        let time = self.to_zone_time(now);
        if let Some((rows, calendar)) = self.get_rows(key.limit) {
            let mut row = rows.get(key.digest, &calendar, time)?;
            return Some(read(&BillingEntry::new(&mut row, calendar, 0, time), time));
        }
        let (_, mut entry) =
            (self.shared.ledger).find(truncate_digest(key.digest), key.limit, time)?;
        entry.limit = key.limit;
        entry.expire(time);
        Some(read(&entry, time))
    }

    /// Returns the key whose digest starts with `short_digest`, and its
    /// [version](KeyState::get_expected_version).
    pub fn find_key(
        &self,
        zone: ZoneId,
        short_digest: u64,
        now: Millis,
    ) -> Option<(Key, Option<Millis>)> {
        if let Some(rows) = &self.shared.rows {
            let key = self.create_row_key(zone, rows.find_id_by_prefix(short_digest)?);
            return self.read_entry(&key, now, |entry, _| (key, entry.get_expected_version()));
        }
        let time = self.to_zone_time(now);
        let (digest, entry) = (self.shared.ledger).find(short_digest, self.limit()?, time)?;
        let limit = entry.limit;
        Some((
            Key {
                zone,
                digest,
                limit,
            },
            entry.get_expected_version(),
        ))
    }

    pub fn count_chunks(&self) -> usize {
        match &self.shared.rows {
            Some(rows) => rows.row_count().div_ceil(ROWS_PER_CHUNK),
            None => self.shared.ledger.sets(),
        }
    }

    /// Calls `visit` for each key of `chunk`. Returns false if the chunk has never been used.
    pub fn for_each_key(
        &self,
        zone: ZoneId,
        chunk: usize,
        now: Millis,
        mut visit: impl FnMut(Key, &dyn KeyState),
    ) -> bool {
        let (time, Some(limit)) = (self.to_zone_time(now), self.limit()) else {
            return false;
        };
        let Some((rows, calendar)) = self.get_rows(limit) else {
            return (self.shared.ledger).for_each_in(chunk, limit, time, |digest, entry| {
                let limit = entry.limit;
                visit(
                    Key {
                        zone,
                        digest,
                        limit,
                    },
                    entry,
                );
            });
        };
        let (calendar, start) = (calendar.without_anchor(), chunk * ROWS_PER_CHUNK);
        for index in start..rows.row_count().min(start + ROWS_PER_CHUNK) {
            if let Some(mut row @ Row { id, .. }) = rows.get_at(index, &calendar, time) {
                let entry = BillingEntry::new(&mut row, calendar, 0, time);
                visit(self.create_row_key(zone, id), &entry);
            }
        }
        start < rows.row_count()
    }

    /// Marks the terms of a billing row as changed. Returns its key.
    pub fn publish_terms(&self, zone: ZoneId, digest: Digest, now: Millis) -> Option<Key> {
        let key = self
            .shared
            .rows
            .map(|_| self.create_row_key(zone, digest))?;
        let ((rows, calendar), time) = (self.get_rows(key.limit)?, self.to_zone_time(now));
        BillingEntry::update(rows, digest, calendar, time, |entry| entry.publish_terms());
        Some(key)
    }

    pub fn has_label(&self, digest: Digest) -> bool {
        (self.shared.rows).is_some_and(|rows| !rows.get_label(digest).is_empty())
    }

    /// Protects a billing row from eviction.
    pub fn retain_row(&self, key: &Key, now: Millis) {
        if let Some((rows, calendar)) = self.get_rows(key.limit) {
            rows.retain(key.digest, &calendar, self.to_zone_time(now));
        }
    }

    /// Sends all rows every `REFRESH_INTERVAL`. This also restores keys that Redis has evicted.
    pub fn refresh_rows_if_due(&self, now: Millis) {
        let (ledger, time) = (self.shared.ledger, self.to_zone_time(now));
        if self.shared.rows.is_none() {
            return;
        }
        if ledger.try_start_refresh(time, REFRESH_INTERVAL) {
            ledger.request_reconcile(ReconcileScope::All);
        } else if ledger.may_have_merged_rows(time, MAX_MERGE_DELAY) {
            ledger.request_reconcile(ReconcileScope::Unsynced);
        }
    }

    #[inline(always)]
    fn get_rows(&self, limit: Limit) -> Option<(&Rows<'m>, Calendar)> {
        match limit {
            Limit::Calendar(calendar) => Some((self.shared.rows.as_ref()?, calendar)),
            Limit::Window(_) | Limit::Bucket(_) => None,
        }
    }

    fn create_row_key(&self, zone: ZoneId, digest: Digest) -> Key {
        Key::new(zone, digest, &self.shared.rule).without_anchor()
    }
}
