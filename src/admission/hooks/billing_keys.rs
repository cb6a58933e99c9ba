//! Finds the id of a key in a billing zone, and moves what is stored under its former ids.
//!
//! An id changes with the zone's name and the Redis `prefix=`, and was the key's fingerprint in
//! state file format 2. A new id can only be computed from the key, so a key moves when it appears.

use super::settled_usage::build_shadow_key;
use crate::admission::bans::Change;
use crate::admission::check_state::CheckState;
use crate::admission::event_loop::EventLoop;
use crate::admission::key_id::KeyId;
use crate::admission::stages::Stages;
use crate::admission::zone::{Hook, Zone};
use crate::fleet::KeyPrefix;
use crate::limiter::billing::{Plan, Request, RowKey, Rows};
use crate::limiter::{Fingerprint, KeyName};
use crate::store::IdPrefix;

impl CheckState {
    #[inline(always)]
    pub fn row_key(&self) -> RowKey {
        RowKey {
            fingerprint: self.fingerprint,
            id: self.id.0,
        }
    }

    /// The check must belong to a billing zone.
    #[inline(always)]
    pub fn to_row_request(&self) -> Request<'_> {
        let regular_rule = self.rule_after_override.as_ref().unwrap_or(&self.rule);
        Request {
            key: self.row_key(),
            calendar: self.rule.expect_calendar(),
            plan: Plan::from(regular_rule.expect_calendar()),
            cost: self.cost,
        }
    }
}

/// A prefix of `None` makes the id the key's fingerprint.
pub struct BillingKeys {
    current_prefix: Option<KeyPrefix>,
    former_prefixes: Vec<Option<KeyPrefix>>,
    events: &'static dyn EventLoop,
}

impl Hook for BillingKeys {
    fn get_stages(&self) -> Stages {
        Stages::NONE
    }
}

impl BillingKeys {
    pub fn new(zone: &Zone, events: &'static dyn EventLoop) -> Self {
        let prefixes = zone.table.storage.memory().read_id_prefixes();
        let to_key_prefix = |prefix: &Option<IdPrefix>| {
            let prefix = prefix.as_ref()?;
            Some(KeyPrefix::new(
                &prefix.redis_prefix,
                &prefix.zone_name,
                zone.rule.kind(),
            ))
        };
        Self {
            current_prefix: to_key_prefix(&prefixes.current),
            former_prefixes: prefixes.former.iter().map(to_key_prefix).collect(),
            events,
        }
    }

    /// Returns the id of `key`, after moving to it what is stored under the key's former ids.
    fn identify_key(&self, zone: &Zone, key: &[u8]) -> KeyId {
        let compute_id = |prefix: &Option<KeyPrefix>, key: &[u8]| match prefix {
            Some(prefix) => KeyId(prefix.digest(key)),
            None => zone.table.limiter().compute_fingerprint(key).into(),
        };
        let id = compute_id(&self.current_prefix, key);
        for prefix in &self.former_prefixes {
            let former_id = compute_id(prefix, key);
            self.transfer_restrictions(zone, former_id, id);
            if self.transfer_usage(zone, former_id, id) && zone.spec.ban.is_some() {
                let shadow_id = compute_id(&self.current_prefix, &build_shadow_key(id));
                let former_shadow_id = compute_id(prefix, &build_shadow_key(former_id));
                if self.transfer_usage(zone, former_shadow_id, shadow_id) {
                    zone.hide_row(shadow_id, self.events);
                }
            }
        }
        id
    }

    fn transfer_usage(&self, zone: &Zone, former_id: KeyId, id: KeyId) -> bool {
        let rows = zone.table.billing_rows();
        let is_transferred = rows.transfer_row(former_id.0, id.0, self.events.wall_time());
        for changed_id in [former_id, id].into_iter().filter(|_| is_transferred) {
            zone.backend().publish_row(changed_id, self.events);
        }
        is_transferred
    }

    /// A ban or an override under `id` is the later one, so it is kept.
    fn transfer_restrictions(&self, zone: &Zone, former_id: KeyId, id: KeyId) {
        let [former, current] = [former_id, id].map(|id| zone.get_restrictions(id, self.events));
        let ban = (former.ban).map(|ban| (Change::Ban(ban), current.ban.is_some(), Change::Unban));
        let limit = (former.limit).map(|limit| {
            (
                Change::Override(limit),
                current.limit.is_some(),
                Change::EndOverride,
            )
        });
        for (change, is_superseded, removal) in ban.into_iter().chain(limit) {
            let former_name = zone.find_key_name(former_id, None);
            let name = KeyName::new(id.0, former_name.label().as_bytes());
            if is_superseded || zone.apply_change(change, &name, self.events).is_ok() {
                let _ = zone.apply_change(removal, &former_name, self.events);
            }
        }
    }
}

impl Zone {
    /// Returns the id of `key` in a billing zone. It computes no digest for a known key.
    #[inline(never)]
    pub(in crate::admission) fn identify_row(&self, key: &[u8], fingerprint: Fingerprint) -> KeyId {
        let rows = self.table.billing_rows();
        match rows.find_id(fingerprint) {
            Some(id) => KeyId(id),
            None => self.identify_uncached_row(rows, key, fingerprint),
        }
    }

    #[inline(never)]
    fn identify_uncached_row(&self, rows: &Rows, key: &[u8], fingerprint: Fingerprint) -> KeyId {
        let keys = self.find_hook::<BillingKeys>();
        let id = (keys.expect("a billing zone has BillingKeys")).identify_key(self, key);
        rows.cache_id(RowKey {
            fingerprint,
            id: id.0,
        });
        id
    }

    /// Creates the row of `id` if necessary, and excludes it from listings.
    pub(super) fn hide_row(&self, id: KeyId, events: &dyn EventLoop) {
        let (calendar, now) = (self.rule.expect_calendar(), events.wall_time());
        (self.table.billing_rows()).update(id.0, calendar, now, |row| row.is_hidden = true);
    }
}
