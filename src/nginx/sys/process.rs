//! The current process: its clocks, its role, and the module's context index.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use nginx_sys::*;
use nix::errno::Errno;
use nix::sys::signal::kill;
use nix::unistd::Pid;

use crate::limiter::Millis;
use crate::store::Clocks;

static MODULE_INDEX: AtomicUsize = AtomicUsize::new(0);

/// Returns this module's index in nginx's arrays of configurations and request contexts.
#[inline]
pub fn module_index() -> usize {
    MODULE_INDEX.load(Relaxed)
}

/// # Safety
///
/// `index` is the `ctx_index` that nginx assigned to this module.
pub unsafe fn set_module_index(index: usize) {
    MODULE_INDEX.store(index, Relaxed);
}

/// nginx's cached monotonic clock.
#[inline]
pub fn now() -> Millis {
    // SAFETY: only the main thread writes this global.
    unsafe { ngx_current_msec as Millis }
}

/// Updates nginx's cached time, and returns whether `now()` changed.
pub fn refresh_clock() -> bool {
    let cached = now();
    // SAFETY: nginx allows this at any time on the main thread.
    unsafe { ngx_time_update() };
    now() != cached
}

#[inline]
pub fn clocks() -> Clocks {
    let wall = ngx_timeofday();
    Clocks {
        monotonic: now(),
        wall: wall.sec as Millis * 1000 + wall.msec as Millis,
    }
}

/// Returns the index in nginx's process table, unique among this instance's running processes.
#[inline]
pub fn table_index() -> usize {
    // SAFETY: this global is constant in a worker.
    unsafe { ngx_process_slot as usize }
}

#[inline]
pub fn id() -> u32 {
    // SAFETY: this global is constant in a worker.
    unsafe { ngx_pid as u32 }
}

/// Whether this is the first worker of its configuration, or the one that replaced it.
pub fn is_first_worker() -> bool {
    // SAFETY: this global is constant in a worker.
    unsafe { ngx_worker == 0 }
}

/// `role` is one of nginx's `NGX_PROCESS_*`.
pub fn has_role(role: u32) -> bool {
    // SAFETY: only the main thread writes this global.
    unsafe { ngx_process == role as ngx_uint_t }
}

/// Whether this worker is shutting down gracefully and accepts no connections, as after a reload.
pub fn is_exiting() -> bool {
    // SAFETY: only the main thread writes this global.
    unsafe { ngx_exiting != 0 }
}

pub fn is_alive(pid: u32) -> bool {
    kill(Pid::from_raw(pid as i32), None) != Err(Errno::ESRCH)
}
