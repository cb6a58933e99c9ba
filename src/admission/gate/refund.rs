//! The refund of the origin zones of a request that the gate did not send.
//!
//! `error_page` may still pass it to a backend, so the zones stay charged until the response
//! header is sent, or the request ends without one.

use crate::admission::event_loop::EventLoop;
use crate::admission::request_state::{RequestPart, RequestState};
use crate::config::Tier;

const REQUEST_PARTS: [RequestPart; 2] = [RequestPart::Main, RequestPart::Subrequest];

impl RequestState {
    /// From now on, waits and remaining permits exclude the charges of the origin tier.
    pub fn schedule_origin_refund(&mut self) {
        for part in REQUEST_PARTS {
            for check in self.admission_mut(part).checks_mut() {
                check.is_refund_due = check.tier == Tier::Origin;
            }
        }
    }

    /// Makes a scheduled refund, or cancels it if `has_reached_backend`. Call it before any
    /// settlement.
    #[inline]
    pub fn resolve_origin_refund(
        &mut self,
        has_reached_backend: impl FnOnce() -> bool,
        events: &dyn EventLoop,
    ) {
        let mut is_refund_due = false;
        for part in REQUEST_PARTS {
            for check in self.admission_mut(part).checks_mut() {
                is_refund_due |= std::mem::take(&mut check.is_refund_due);
            }
        }
        if is_refund_due && !has_reached_backend() {
            self.refund_origin_zones(events);
        }
    }
}
