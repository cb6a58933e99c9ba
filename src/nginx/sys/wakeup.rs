//! Wakeup notifications between worker processes.
//!
//! A signal needs no shared descriptor, so it also reaches the workers of another configuration.
//! nginx does not use `SIGURG`, and its default disposition is to ignore it.

use std::cell::OnceCell;
use std::io;
use std::os::fd::AsRawFd;

use nginx_sys::*;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

use super::accessors::ol_add_read_event;
use super::status::OK;
use super::timer::Timer;

thread_local! {
    static LISTENER: OnceCell<(SignalFd, &'static Timer)> = const { OnceCell::new() };
}

/// Posts `on_wakeup` whenever this process receives `SIGURG`.
pub fn listen_for_wakeups(on_wakeup: &'static Timer) -> io::Result<()> {
    let signals = SigSet::from(Signal::SIGURG);
    signals.thread_block()?;
    let signal = SignalFd::with_flags(&signals, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
    let fd = LISTENER.with(|cell| cell.get_or_init(|| (signal, on_wakeup)).0.as_raw_fd());
    // SAFETY: the descriptor stays open.
    match unsafe { ol_add_read_event(fd, Some(on_signal)) } {
        OK => Ok(()),
        _ => Err(io::Error::other("no free connection")),
    }
}

/// Sends `SIGURG` to `pid`. Errors are ignored, because the target also polls periodically.
pub fn wake_process(pid: u64) {
    // `kill` with PID 0 would signal the whole process group.
    if let Ok(pid @ 1..) = i32::try_from(pid) {
        let _ = kill(Pid::from_raw(pid), Signal::SIGURG);
    }
}

unsafe extern "C" fn on_signal(_: *mut ngx_event_t) {
    LISTENER.with(|cell| {
        if let Some((signal, on_wakeup)) = cell.get() {
            // Standard signals do not queue, so one read clears the pending signal.
            let _ = signal.read_signal();
            on_wakeup.post();
        }
    });
}
