//! A key of a `bandwidth=` zone, and the bandwidth that applies to it.

use crate::admission::check::Check;
use crate::admission::check_state::CheckState;
use crate::admission::event_loop::EventLoop;
use crate::admission::key_id::KeyId;
use crate::admission::zone::Zone;
use crate::limiter::pacing::Bandwidth;
use crate::limiter::{Fingerprint, Permits, Rule};

/// The key is banned, so the transfer must end.
#[derive(Debug, PartialEq, Eq)]
pub struct Banned;

/// A key under its plan.
#[derive(Clone, Copy)]
pub(super) struct PacedKey {
    pub zone: &'static Zone,
    pub fingerprint: Fingerprint,
    pub id: KeyId,
    pub plan: Bandwidth,
}

impl PacedKey {
    #[inline]
    pub fn create_check(&self, rule: Rule, cost: Permits) -> Check {
        let Self { zone, .. } = *self;
        let state = CheckState::new((self.fingerprint, self.id), rule, cost, zone.spec.tier);
        Check { zone, state }
    }

    /// Returns the plan, or the key's override.
    #[inline]
    pub fn get_bandwidth(&self, events: &dyn EventLoop) -> Result<Bandwidth, Banned> {
        if !self.zone.may_have_restrictions(events) {
            return Ok(self.plan);
        }
        let restrictions = self.zone.get_restrictions(self.id, events);
        match (restrictions.ban, restrictions.limit) {
            (Some(_), _) => Err(Banned),
            (None, Some(active)) => Ok(self.plan.with_bytes_per_second(active.limit)),
            (None, None) => Ok(self.plan),
        }
    }
}
