//! Starts and stops the module's timers and threads in a worker.

use std::cell::Cell;

use super::{adaptive, redis, waiters};
use crate::limiter::Millis;
use crate::nginx::registry::{Registry, log_capacity_problems};
use crate::nginx::sys::log::Log;
use crate::nginx::sys::process;
use crate::nginx::sys::timer::Timer;
use crate::store::{request_maintenance, take_maintenance_request};

/// The maintenance interval. The slots of a killed worker are released within about three
/// intervals.
const MAINTENANCE_INTERVAL: Millis = 200;

static MAINTENANCE_TIMER: Timer = Timer::new();

thread_local! {
    static IS_STARTED: Cell<bool> = const { Cell::new(false) };
}

/// Idempotent, because Lua's `init_worker` may call it before the module's own `init_process`.
pub fn start_worker() {
    let Some(registry) = Registry::current() else {
        return;
    };
    if IS_STARTED.replace(true) || registry.iter_zones().next().is_none() {
        return;
    }
    request_maintenance();
    MAINTENANCE_TIMER.set_callback(run_maintenance);
    MAINTENANCE_TIMER.set_deadline(Some(process::now() + MAINTENANCE_INTERVAL));
    waiters::start_dispatcher(registry);
    adaptive::start_controllers(registry);
    redis::start(registry);
}

pub fn stop_worker() {
    adaptive::stop_controllers();
    redis::stop();
}

fn run_maintenance() {
    MAINTENANCE_TIMER.set_deadline(Some(process::now() + MAINTENANCE_INTERVAL));
    if !(take_maintenance_request() || process::is_first_worker()) {
        return;
    }
    for zone in Registry::current()
        .into_iter()
        .flat_map(Registry::iter_zones)
    {
        zone.core.table.tick(process::clocks(), process::is_alive);
        (zone.redis_state.iter()).for_each(|state| state.free_retired_ledgers(&zone.core));
        log_capacity_problems(&zone.core, Log::from_cycle(), process::clocks().wall);
    }
}
