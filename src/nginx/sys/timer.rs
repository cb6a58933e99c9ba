//! Timers that run callbacks from a worker's event loop.

use std::cell::{Cell, UnsafeCell};

use nginx_sys::*;

use super::log::{Log, catch_panic};
use super::process;
use crate::limiter::Millis;

/// Runs a callback from the event loop. By default it still fires during graceful shutdown, but
/// does not delay the worker's exit.
#[repr(C)]
pub struct Timer {
    event: UnsafeCell<ngx_event_t>,
    /// nginx's debug log casts `event.data` to a connection.
    fake_connection: UnsafeCell<ngx_connection_t>,
    callback: Cell<fn()>,
    blocks_exit: Cell<bool>,
}

// SAFETY: only the main thread uses a timer.
unsafe impl Sync for Timer {}

impl Timer {
    pub const fn new() -> Self {
        // SAFETY: nginx zero-initializes both structs too.
        let (event, fake_connection) = unsafe { std::mem::zeroed() };
        Self {
            event,
            fake_connection,
            callback: Cell::new(|| {}),
            blocks_exit: Cell::new(false),
        }
    }

    /// Sets the `callback` that runs when the timer fires.
    pub fn set_callback(&self, callback: fn()) {
        self.callback.set(callback);
    }

    /// Replaces the current deadline with `deadline`, on the [`process::now`] clock. `None`
    /// cancels.
    pub fn set_deadline(&'static self, deadline: Option<Millis>) {
        // SAFETY: the event is initialized, and never moves.
        unsafe { set_timer(self.prepare_event(), deadline) }
    }

    pub fn set_deadline_if_unset(&'static self, deadline: Millis) {
        // SAFETY: the event is initialized.
        if unsafe { (*self.prepare_event()).timer_set() } == 0 {
            self.set_deadline(Some(deadline));
        }
    }

    /// Sets whether this timer delays a graceful shutdown. Applies from the next `set_deadline`.
    pub fn set_blocks_exit(&self, blocks_exit: bool) {
        self.blocks_exit.set(blocks_exit);
    }

    /// Runs the callback after the current event has been handled.
    pub fn post(&'static self) {
        // SAFETY: the event is initialized, and never moves.
        unsafe { ngx_post_event(self.prepare_event(), &raw mut ngx_posted_events) }
    }

    fn prepare_event(&'static self) -> *mut ngx_event_t {
        let event = std::ptr::from_ref(self).cast::<ngx_event_t>().cast_mut();
        // SAFETY: the event is the first field, and its cell is not aliased.
        unsafe {
            (*event).data = self.fake_connection.get().cast();
            (*event).handler = Some(on_timer_event);
            (*event).log = Log::from_cycle().as_ptr();
            (*event).set_cancelable((!self.blocks_exit.get()).into());
        }
        event
    }
}

unsafe extern "C" fn on_timer_event(event: *mut ngx_event_t) {
    // SAFETY: nginx passes the result of `Timer::prepare_event`, which points to the whole timer.
    catch_panic((), unsafe { (*event.cast::<Timer>()).callback.get() });
}

/// Sets or cancels the timer of `event`. Unlike `ngx_add_timer`, it also replaces an existing
/// deadline that is within 300 ms of `deadline`.
///
/// # Safety
///
/// `event` has a handler, and stays valid while its timer is set.
pub unsafe fn set_timer(event: *mut ngx_event_t, deadline: Option<Millis>) {
    // SAFETY: the caller guarantees that `event` is valid and has a handler.
    unsafe {
        if (*event).timer_set() != 0 {
            ngx_del_timer(event);
        }
        if let Some(deadline) = deadline {
            ngx_add_timer(event, deadline.saturating_sub(process::now()) as ngx_msec_t);
        }
    }
}
