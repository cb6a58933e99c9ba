//! The optional features of a zone, each a [`Hook`](super::Hook).

mod adaptive;
mod automatic_bans;
mod billing_keys;
mod retention;
mod settled_usage;

pub use adaptive::AdaptiveLimit;

use super::event_loop::EventLoop;
use super::zone::Zone;

/// Adds the hooks that follow from the zone's own parameters.
pub fn attach_default_hooks(zone: &Zone, events: &'static dyn EventLoop) {
    if zone.table.storage.memory().rows().is_some() {
        zone.add_hook(billing_keys::BillingKeys::new(zone, events));
        zone.add_hook(retention::Retention::default());
    }
    if let Some(policy) = zone.spec.ban {
        zone.add_hook(automatic_bans::AutomaticBans(policy));
    }
}

/// Adds the hooks for a zone whose charges can be refunded, by `settle=` or by a gate.
pub fn attach_reservation_hooks(zone: &Zone) {
    if zone.spec.ban.is_some() && !zone.is_concurrency_limit() {
        zone.add_hook(settled_usage::SettledUsage);
    }
}
