//! Prevents reservations from causing a ban.
//!
//! A refusal may be caused by reservations, on any node, that are refunded later. So a zone with
//! `ban=` also counts each key's final costs under a shadow key. A refusal starts a ban only if the
//! shadow key would refuse the request too.

use crate::admission::check_state::CheckState;
use crate::admission::event_loop::EventLoop;
use crate::admission::key_id::KeyId;
use crate::admission::stages::Stages;
use crate::admission::zone::{Hook, Zone};
use crate::limiter::Permits;

/// No header, argument or address starts with these bytes.
const SHADOW_KEY_PREFIX: &[u8; 8] = b"\0settled";

pub struct SettledUsage;

pub(super) fn build_shadow_key(id: KeyId) -> [u8; 24] {
    let mut key = [0; 24];
    let (prefix, id_bytes) = key.split_at_mut(SHADOW_KEY_PREFIX.len());
    prefix.copy_from_slice(SHADOW_KEY_PREFIX);
    id_bytes.copy_from_slice(&id.0.to_le_bytes());
    key
}

fn build_shadow_check(zone: &Zone, check: &CheckState, cost: Permits) -> CheckState {
    CheckState::new(
        zone.identify_key(&build_shadow_key(check.id)),
        check.rule,
        cost,
        check.tier,
    )
}

impl Hook for SettledUsage {
    fn get_stages(&self) -> Stages {
        Stages::REFUSAL | Stages::FINAL_COST
    }

    fn get_refusal_probe(&self, zone: &Zone, check: &CheckState) -> Option<CheckState> {
        Some(build_shadow_check(zone, check, check.cost))
    }

    fn on_final_cost(&self, zone: &'static Zone, check: &CheckState, events: &dyn EventLoop) {
        if check.cost > 0 {
            let shadow_check = &mut build_shadow_check(zone, check, check.cost);
            let rows = zone.table.storage.memory().rows();
            if rows.is_some_and(|rows| rows.find_id(shadow_check.fingerprint).is_none()) {
                zone.hide_row(shadow_check.id, events);
            }
            (zone.backend()).force_charge(&zone.table, shadow_check, events);
        }
    }

    fn on_reset(&self, zone: &'static Zone, check: &CheckState, events: &dyn EventLoop) {
        let shadow_check = &mut build_shadow_check(zone, check, 0);
        zone.backend().reset(&zone.table, shadow_check, events);
        zone.backend().release(&zone.table, shadow_check, events);
    }
}
