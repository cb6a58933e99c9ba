//! Runs the worker's pacing scheduler from a timer.

use std::cell::Cell;

use super::worker::Worker;
use crate::admission::pacing::Scheduler;
use crate::nginx::sys::timer::Timer;
use crate::nginx::sys::waker::{self, Wake};

static PACING_TIMER: Timer = Timer::new();

thread_local! {
    static SCHEDULER: Cell<Option<&'static Scheduler>> = const { Cell::new(None) };
}

#[inline]
pub fn get_pacing_scheduler() -> &'static Scheduler {
    SCHEDULER.get().unwrap_or_else(start_scheduler)
}

#[cold]
fn start_scheduler() -> &'static Scheduler {
    PACING_TIMER.set_callback(|| {
        PACING_TIMER.set_deadline(get_pacing_scheduler().run_groups(&Worker));
    });
    // A paced connection may have no timer of its own that delays a graceful shutdown.
    PACING_TIMER.set_blocks_exit(true);
    // SAFETY: the waker has no target, and only the main thread uses the scheduler.
    let waker = unsafe { waker::create_waker::<TimerWaker>(&()) };
    let scheduler = &*Box::leak(Box::new(Scheduler::new(waker)));
    SCHEDULER.set(Some(scheduler));
    scheduler
}

struct TimerWaker;

impl Wake for TimerWaker {
    type Target = ();

    unsafe fn wake(_: *mut ()) {
        PACING_TIMER.post();
    }
}
