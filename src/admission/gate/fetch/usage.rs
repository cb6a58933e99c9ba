//! Reports a try's slot time or cost to its tenant, for `fair_by=`.

use super::{Fetch, PendingUsage};
use crate::admission::event_loop::EventLoop;
use crate::admission::gate::client::Client;
use crate::limiter::queue::{FairBy, Service};

impl Fetch {
    /// For an admitted try. One that comes from the queue is tracked already.
    #[inline]
    pub(super) fn track_unqueued_usage(&mut self, client: &impl Client) {
        if let Some(queue) = &self.gate.queue
            && matches!(queue.spec.fair_by, Some(FairBy::Time | FairBy::Cost))
            && self.pending_usage.is_none()
            && let Some(service) = self.build_enqueue_params(queue, client).into_service()
        {
            self.track_usage(service, client);
        }
    }

    pub(super) fn track_usage(&mut self, service: Service<'static>, client: &impl Client) {
        self.pending_usage = match service.fair_by() {
            FairBy::Requests => None,
            FairBy::Time => (client.waiters())
                .map(|waiters| PendingUsage::Time(waiters.start_service(service, client.events()))),
            FairBy::Cost => Some(PendingUsage::Cost(service)),
        };
    }

    /// Settles the usage of a try that has ended. Returns its service instead if the final cost is
    /// known only when the request ends.
    #[inline(never)]
    pub(super) fn settle_usage(&mut self, client: &impl Client) -> Option<Service<'static>> {
        let events = client.events();
        match self.pending_usage.take()? {
            PendingUsage::Time(id) => client.waiters()?.stop_service(id, events),
            PendingUsage::Cost(service) => {
                let mut checks = self.admission.decided_checks().iter();
                let check = checks.find(|check| self.gate.is_cost_zone(check.zone))?;
                if check.get_pending_settlement().is_some() {
                    return Some(service);
                }
                let is_refunded = !check.is_charged() && !check.is_refused();
                service.settle(if is_refunded { 0 } else { check.cost }, events.now());
            }
        }
        None
    }
}
