//! Marks a zone whose charges `$origin_limit_charged_ZONE` reports.

use crate::admission::check::Check;
use crate::admission::stages::Stages;
use crate::admission::zone::Hook;

pub struct LoggedCharges;

impl Hook for LoggedCharges {
    fn get_stages(&self) -> Stages {
        Stages::NONE
    }
}

impl Check {
    /// Whether a gate must keep this check until its request ends, to settle it or to log its cost.
    #[inline]
    pub(in crate::admission) fn outlives_fetch(&self) -> bool {
        self.get_pending_settlement().is_some()
            || self.is_charged() && self.zone.find_hook::<LoggedCharges>().is_some()
    }
}
