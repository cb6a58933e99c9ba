//! The interface through which a fetch reaches its request.

use std::task::Waker;

use super::waiters::Waiters;
use crate::admission::check::Check;
use crate::admission::event_loop::{EventLoop, Requester};
use crate::admission::outcome::Outcome;
use crate::admission::zone::Zone;
use crate::limiter::Millis;
use crate::limiter::queue::{Priority, Service, Weight};

/// A cached response that is no longer fresh.
#[derive(Clone, Copy)]
pub struct ExpiredCopy {
    pub expired_for_ms: Millis,
    /// Whether it would be served if the backend failed.
    pub is_served_on_error: bool,
}

/// An event to log and to store in the request's state. It is counted already.
#[derive(Clone, Copy)]
pub enum FetchEvent {
    Queued(&'static Zone),
    Decided { outcome: Outcome, queued_ms: Millis },
}

pub trait Client: Requester {
    fn events(&self) -> &impl EventLoop;

    /// This worker's waiters, if any upstream has a queue.
    fn waiters(&self) -> Option<&Waiters>;

    /// Appends the checks of one try, ordered by `dry_run`. `is_retry` includes hedged requests.
    fn append_checks(&self, is_retry: bool, checks: &mut Vec<Check>);

    /// Whether any key has a back-off in a zone of the upstream.
    fn has_backoffs(&self, now: Millis) -> bool;

    /// Returns the checks of all limits of the upstream. A back-off in any of them blocks retries too.
    fn build_all_checks(&self) -> Vec<Check>;

    fn get_priority(&self) -> Priority;

    /// Returns a keyed hash of the value of `fair=`, if the queue has that parameter.
    fn get_tenant(&self) -> Option<u64>;

    fn get_weight(&self) -> Weight;

    fn is_hedged(&self) -> bool;

    /// Whether the fetch is a cache update or a mirror, for which no client waits.
    fn is_background(&self) -> bool;

    /// Whether the fetch is a later part of a response that is being sent, such as a slice.
    fn is_continuation(&self) -> bool;

    fn find_expired_copy(&self) -> Option<ExpiredCopy>;

    /// The waker must schedule a call of [`Fetch::advance`](super::Fetch::advance).
    fn create_waker(&self) -> Waker;

    /// The waker must call [`Fetch::take_turn`](super::Fetch::take_turn) before it returns.
    fn create_turn_waker(&self) -> Waker;

    fn handle_event(&self, event: FetchEvent);

    /// Takes ownership of a reservation, to settle it when the request ends. `service` is then
    /// settled with the same final cost.
    fn store_reservation(&self, check: Check, service: Option<Service<'static>>);
}
