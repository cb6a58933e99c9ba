//! Threads inside an nginx worker.

use std::io;
use std::thread::{Builder, JoinHandle};

use nix::sys::signal::{SigSet, SigmaskHow};

/// Spawns a thread with all signals blocked. A signal delivered to it would not interrupt the
/// worker's event loop.
pub fn spawn_thread<T: Send + 'static>(
    task: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    // The new thread inherits the signal mask.
    let previous_mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let thread = Builder::new().name("origin_limit".into()).spawn(task);
    previous_mask.thread_set_mask()?;
    thread
}
