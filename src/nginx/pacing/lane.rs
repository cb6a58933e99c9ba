//! One direction of a paced connection: its flows, and the event that waits for their credit.

use std::cell::{Cell, RefCell};
use std::ptr::null_mut;
use std::task::Poll;

use nginx_sys::*;
use smallvec::SmallVec;

use crate::admission::Zone;
use crate::admission::pacing::{Banned, Flow};
use crate::nginx::runtime::{Worker, get_pacing_scheduler};
use crate::nginx::sys::waker::{self, Wake};

#[derive(Default)]
pub struct Lane {
    flows: RefCell<SmallVec<Flow, 1>>,
    /// The event to post when the flows have credit. It is null until the lane is bound.
    event: Cell<*mut ngx_event_t>,
    /// The number of the event's connection. nginx may reuse an upstream's connection earlier.
    connection_number: Cell<ngx_atomic_uint_t>,
    /// Whether this lane has set the event's `delayed` flag.
    has_delayed_event: Cell<bool>,
    /// The number of bytes that the last write was allowed to send, but did not.
    pub(super) retry_length: Cell<u64>,
}

impl Lane {
    pub fn add_flow(&self, flow: Flow) {
        self.flows.borrow_mut().push(flow);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.flows.borrow().is_empty()
    }

    /// Whether a limit on `zone` would add nothing. A dry run does not replace an enforced limit.
    pub fn covers_zone(&self, zone: &Zone, is_dry_run: bool) -> bool {
        let covers =
            |flow: &Flow| std::ptr::eq(flow.zone(), zone) && (is_dry_run || !flow.is_dry_run());
        self.flows.borrow().iter().any(covers)
    }

    /// # Safety
    ///
    /// `event` belongs to a live connection, and its memory outlives the lane.
    pub unsafe fn bind_event(&self, event: *mut ngx_event_t) {
        self.event.set(event);
        // SAFETY: the `data` of a connection's event is that connection.
        (self.connection_number).set(unsafe { (*(*event).data.cast::<ngx_connection_t>()).number });
    }

    /// Returns null unless the lane is bound to a connection that is still open.
    pub(super) fn get_event(&self) -> *mut ngx_event_t {
        let event = self.event.get();
        // SAFETY: see `bind_event`.
        let is_open = unsafe {
            event.as_ref().is_some_and(|event| {
                let connection = &*event.data.cast::<ngx_connection_t>();
                event.closed() == 0 && connection.number == self.connection_number.get()
            })
        };
        if is_open { event } else { null_mut() }
    }

    /// Returns the number of bytes, up to `demand`, that all flows allow. On `Pending`, the event
    /// is posted later.
    #[inline]
    pub fn poll_credit(&self, demand: u64, is_lossy: bool) -> Poll<Result<u64, Banned>> {
        // SAFETY: the lane does not move, and `drop` finishes its flows.
        let waker = unsafe { waker::create_waker::<LaneWaker>(self) };
        let (scheduler, mut result) = (get_pacing_scheduler(), Poll::Ready(demand));
        // All flows are polled, so that they wait concurrently.
        for flow in self.flows.borrow_mut().iter_mut() {
            result = match flow.poll_credit(demand, is_lossy, &waker, scheduler, &Worker)? {
                Poll::Ready(credit) => result.map(|byte_count| byte_count.min(credit)),
                Poll::Pending => Poll::Pending,
            };
        }
        result.map(Ok)
    }

    #[inline]
    pub fn spend_credit(&self, byte_count: u64) {
        for flow in self.flows.borrow().iter().filter(|_| byte_count > 0) {
            flow.spend_credit(byte_count, get_pacing_scheduler(), &Worker);
        }
    }

    /// Sets the event's `delayed` flag until the flows have credit. nginx then neither retries the
    /// I/O nor treats the event's timer as a timeout.
    pub fn delay_event(&self) {
        // SAFETY: the event is null or live.
        if let Some(event) = unsafe { self.get_event().as_mut() } {
            event.set_delayed(1);
            self.has_delayed_event.set(true);
        }
    }

    /// Reverts [`Self::delay_event`] for the lane's `event`. Returns whether it was still delayed.
    fn end_delay(&self, event: &mut ngx_event_t) -> bool {
        if !self.has_delayed_event.take() {
            return false;
        }
        // A delayed `recv` clears `ready`, and the kernel does not report its data again.
        event.set_ready(event.ready() | u32::from(event.write() == 0));
        let was_delayed = event.delayed() != 0;
        event.set_delayed(0);
        was_delayed
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        for flow in self.flows.get_mut().drain(..) {
            flow.finish(get_pacing_scheduler(), &Worker);
        }
        // SAFETY: the event is null or live.
        if let Some(event) = unsafe { self.get_event().as_mut() } {
            self.end_delay(event);
        }
    }
}

struct LaneWaker;

impl Wake for LaneWaker {
    type Target = Lane;

    unsafe fn wake(lane: *mut Lane) {
        // SAFETY: the lane is live, and so is an event that it returns.
        unsafe {
            let (lane, event) = (&*lane, (*lane).get_event());
            if event.is_null() {
                return;
            }
            // The handler restarts the timer, so the time spent waiting counts towards no timeout.
            if lane.end_delay(&mut *event) && (*event).timer_set() != 0 {
                ngx_del_timer(event);
            }
            ngx_post_event(event, &raw mut ngx_posted_events);
        }
    }
}
