//! The tables of one zone that are replicated.

use super::update::{PolicyUpdate, Topic};
use crate::fleet::key::Digest;
use crate::limiter::backoff::BackoffTable;
use crate::limiter::bans::{BanEntry, BanTables, ExpiringTable};
use crate::limiter::{KeyName, Millis};

#[derive(Clone, Copy)]
pub struct PolicyZone<'m> {
    pub tables: &'m BanTables<'m>,
    pub backoffs: Option<&'m BackoffTable>,
    /// The time of `tables` minus the monotonic time.
    pub clock_offset: Millis,
}

impl PolicyZone<'_> {
    /// Returns `None` for back-offs, which have no versions: the later end wins.
    fn get_table(&self, topic: Topic) -> Option<&ExpiringTable<'_>> {
        match topic {
            Topic::Ban => Some(&self.tables.bans),
            Topic::Override => Some(&self.tables.overrides),
            Topic::Backoff => None,
        }
    }

    pub(super) fn read_entry(
        &self,
        topic: Topic,
        digest: Digest,
        now: Millis,
    ) -> Option<(KeyName, BanEntry)> {
        let unlabelled_name = KeyName::new(digest, b"");
        let key = unlabelled_name.to_fingerprint();
        let Some(table) = self.get_table(topic) else {
            let entry = BanEntry {
                ttl_ms: (self.backoffs?.get_pause_end(key, now)? - now) as i64,
                ..BanEntry::default()
            };
            return Some((unlabelled_name, entry));
        };
        let name = table.get_name(key).filter(|name| name.id == digest);
        let entry = table.get(key, now.wrapping_add(self.clock_offset))?;
        Some((name.unwrap_or(unlabelled_name), entry))
    }

    /// Returns false if `update` is active and its table is full.
    pub(super) fn merge(
        &self,
        update: &PolicyUpdate,
        sent_version: Option<u64>,
        now: Millis,
    ) -> bool {
        let (PolicyUpdate { name, entry, .. }, zone_time) =
            (update, now.wrapping_add(self.clock_offset));
        if let Some(table) = self.get_table(update.topic) {
            return table.merge(name, *entry, sent_version, zone_time).is_ok()
                || !entry.is_active();
        }
        if let Some(backoffs) = self
            .backoffs
            .filter(|_| entry.is_active() && sent_version.is_none())
        {
            backoffs.pause(name.to_fingerprint(), now + entry.ttl_ms as Millis);
        }
        true
    }

    pub(super) fn mark_all_dirty(&self, now: Millis) {
        for table in [&self.tables.bans, &self.tables.overrides] {
            table.mark_all_dirty(now.wrapping_add(self.clock_offset));
        }
    }

    pub(super) fn iter_dirty(&self) -> impl Iterator<Item = (Topic, Digest)> {
        let overrides = (self.tables.overrides.iter_dirty()).map(|id| (Topic::Override, id));
        overrides.chain(self.tables.bans.iter_dirty().map(|id| (Topic::Ban, id)))
    }
}
