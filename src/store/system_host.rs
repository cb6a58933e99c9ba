//! The operating system's part in the locks and the rows of shared memory.
#![allow(unsafe_code)]

use std::fs::File;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, Once};
use std::time::Duration;

use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::kill;
use nix::unistd::Pid;

use super::layout::Layout;
use super::maintenance::request_maintenance;
use super::state_file;
use crate::limiter::LockHost;
use crate::limiter::billing::{Host, Row};

const SPIN_ATTEMPTS: u32 = 200;
const SLEEP_INTERVAL: Duration = Duration::from_micros(100);
/// At least 5 s. It frees a lock whose owner is stopped, or whose process id was reused.
const MAX_ATTEMPTS: u32 = 50_000;
/// The capacity of the list of lost rows. Until it is drained, further rows are only counted.
const MAX_PENDING_LOSSES: usize = 100_000;

/// A cache of `getpid`, or 0. A forked child starts with 0.
static PROCESS_ID: AtomicU32 = AtomicU32::new(0);

/// Takes a lock over as soon as its owner has exited.
pub struct SystemLockHost;

impl LockHost for SystemLockHost {
    #[inline]
    fn get_process_id(&self) -> u32 {
        match PROCESS_ID.load(Relaxed) {
            0 => cache_process_id(),
            process_id => process_id,
        }
    }

    fn wait_for_lock(&self, owner_id: u32, attempt_count: u32) -> bool {
        if attempt_count < SPIN_ATTEMPTS {
            std::hint::spin_loop();
            return false;
        }
        std::thread::sleep(SLEEP_INTERVAL);
        attempt_count >= MAX_ATTEMPTS || !is_alive(owner_id)
    }
}

#[cold]
fn cache_process_id() -> u32 {
    extern "C" fn clear_process_id() {
        PROCESS_ID.store(0, Relaxed);
    }
    static REGISTRATION: Once = Once::new();
    REGISTRATION.call_once(|| {
        // SAFETY: the handler only stores to an atomic, which is allowed in a forked child.
        unsafe { libc::pthread_atfork(None, None, Some(clear_process_id)) };
    });
    PROCESS_ID.store(std::process::id(), Relaxed);
    std::process::id()
}

pub(super) fn is_alive(process_id: u32) -> bool {
    // `kill` treats an id of 0 or less as a process group, and workers can write `process_id`.
    let process_id = i32::try_from(process_id).ok().filter(|&pid| pid > 0);
    process_id.is_some_and(|pid| kill(Pid::from_raw(pid), None) != Err(Errno::ESRCH))
}

/// An evicted row that had a successful response.
pub struct LostRow {
    pub row: Row,
    pub label: String,
}

pub(super) struct RowsHost {
    pub layout: Layout,
    /// The state file, whose blocks are allocated as rows are added.
    pub file: Option<File>,
    /// The losses that this process has caused and not yet logged.
    pub losses: Mutex<Vec<LostRow>>,
}

impl Host for RowsHost {
    fn lock_host(&self) -> &dyn LockHost {
        &SystemLockHost
    }

    fn allocate_row(&self, index: usize) -> bool {
        let allocate = |file| state_file::preallocate_rows(file, self.layout, index..index + 1);
        !index.is_multiple_of(state_file::ROWS_PER_ALLOCATION)
            || self.file.as_ref().is_none_or(|file| allocate(file).is_ok())
    }

    fn report_loss(&self, row: &Row, label: &str) {
        if let Ok(mut losses) = self.losses.lock()
            && losses.len() < MAX_PENDING_LOSSES
        {
            let (row, label) = (*row, label.to_owned());
            losses.push(LostRow { row, label });
            request_maintenance();
        }
    }
}
