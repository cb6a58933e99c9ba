//! Stores the label of a billing zone's key, and retains its row after a successful response.

use crate::admission::check_state::{Charge, CheckState};
use crate::admission::event_loop::{EventLoop, PendingRetention, Requester, RowOwner};
use crate::admission::key_id::KeyId;
use crate::admission::stages::Stages;
use crate::admission::zone::{Hook, Zone};
use crate::limiter::billing::{Receipt, RowKey};
use crate::limiter::top::Sampler;

#[derive(Default)]
pub struct Retention {
    /// Selects the requests whose label is compared with the stored one.
    sampler: Sampler,
}

impl RowOwner for Zone {
    fn retain_row(&self, key: RowKey, events: &dyn EventLoop) {
        let calendar = self.rule.expect_calendar();
        (self.table.billing_rows()).retain(key.id, calendar, events.wall_time());
    }

    fn refresh_label(&self, key: RowKey, requester: &dyn Requester, events: &dyn EventLoop) {
        if (self.table.billing_rows()).refresh_label(key, &requester.get_label(self.name())) {
            self.backend().publish_row(KeyId(key.id), events);
        }
    }
}

impl Hook for Retention {
    fn get_stages(&self) -> Stages {
        Stages::ADMISSION | Stages::REFUSAL
    }

    fn on_admission(
        &self,
        zone: &'static Zone,
        check: &CheckState,
        requester: &dyn Requester,
        events: &dyn EventLoop,
    ) {
        let key = check.row_key();
        let is_retained = match check.charge {
            Charge::Permits(reservation) => Receipt::from(reservation).is_retained,
            _ => zone
                .table
                .billing_rows()
                .is_retained(key, events.wall_time()),
        };
        if !is_retained {
            zone.refresh_label(key, requester, events);
            requester.await_response(PendingRetention { zone, key }, events);
        } else if zone.spec.label.is_some() && self.sampler.sample(events.now()).is_some() {
            zone.refresh_label(key, requester, events);
        }
    }

    fn on_refusal(
        &self,
        zone: &Zone,
        check: &mut CheckState,
        requester: &dyn Requester,
        events: &dyn EventLoop,
    ) {
        if check.decided_at.is_some() && self.sampler.sample(events.now()).is_some() {
            zone.refresh_label(check.row_key(), requester, events);
        }
    }
}
