//! Implements admission's [`EventLoop`] interface on nginx's event loop.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};

use crate::admission::gate::Waiters;
use crate::admission::{Admission, EventLoop, Process};
use crate::limiter::Millis;
use crate::limiter::queue::Lane;
use crate::nginx::sys::process;
use crate::nginx::sys::timer::Timer;

/// When posted, sends the Redis operations of the current event loop iteration in one call.
pub(super) static FLEET_TIMER: Timer = Timer::new();
pub(super) static QUEUE_TIMER: Timer = Timer::new();

thread_local! {
    pub(super) static WAITERS: Cell<Option<&'static Waiters>> = const { Cell::new(None) };
}

#[derive(Clone, Copy)]
pub struct Worker;

impl Worker {
    /// Returns `None` unless an upstream has a queue.
    #[inline]
    pub fn waiters(self) -> Option<&'static Waiters> {
        WAITERS.get()
    }
}

impl EventLoop for Worker {
    #[inline]
    fn now(&self) -> Millis {
        process::now()
    }

    #[inline]
    fn wall_time(&self) -> Millis {
        process::clocks().wall
    }

    fn refresh_clock(&self) -> bool {
        process::refresh_clock()
    }

    #[inline]
    fn process(&self) -> Process {
        Process {
            id: process::id(),
            slot: process::table_index(),
        }
    }

    fn schedule_fleets(&self) {
        FLEET_TIMER.post();
    }

    fn schedule_waiters(&self) {
        QUEUE_TIMER.post();
    }

    #[inline]
    fn notify_slot_released(&self, lane: Lane) {
        if let Some(waiters) = self.waiters() {
            waiters.notify_slot_released(lane, self);
        }
    }
}

/// An admission that is finished when it is dropped.
#[derive(Default)]
pub struct OwnedAdmission(Admission);

impl Deref for OwnedAdmission {
    type Target = Admission;

    fn deref(&self) -> &Admission {
        &self.0
    }
}

impl DerefMut for OwnedAdmission {
    fn deref_mut(&mut self) -> &mut Admission {
        &mut self.0
    }
}

impl Drop for OwnedAdmission {
    fn drop(&mut self) {
        self.0.finish(&Worker);
    }
}
