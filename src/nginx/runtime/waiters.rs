//! Dispatches this worker's queued fetches, and wakes the other workers.

use nginx_sys::NGX_LOG_ALERT;

use super::worker::{QUEUE_TIMER, WAITERS, Worker};
use crate::admission::EventLoop;
use crate::admission::gate::Waiters;
use crate::nginx::registry::Registry;
use crate::nginx::sys::log::Log;
use crate::nginx::sys::{process, wakeup};

pub fn start_dispatcher(registry: &'static Registry) {
    let Some(heads) = &registry.queue_heads else {
        return;
    };
    for queue in &registry.queues {
        queue.get_shared_queue().register(process::table_index());
    }
    let waiters = Waiters::new(heads, Worker.process());
    WAITERS.set(Some(Box::leak(Box::new(waiters))));
    QUEUE_TIMER.set_callback(dispatch_waiters);
    if let Err(error) = wakeup::listen_for_wakeups(&QUEUE_TIMER) {
        let message = format_args!("origin_limit_queue will be slow to wake its waiters: {error}");
        Log::from_cycle().write(NGX_LOG_ALERT, message);
    }
}

fn dispatch_waiters() {
    QUEUE_TIMER.set_deadline(
        (Worker.waiters()).and_then(|waiters| waiters.dispatch(&Worker, wakeup::wake_process)),
    );
}
