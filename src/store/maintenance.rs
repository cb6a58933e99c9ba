//! Lets a process skip the maintenance of its zones while it has no work of its own in them.
//!
//! One worker maintains every zone's shared state. With many zones and workers, the others would
//! otherwise spend most of an idle machine's CPU time on visiting zones.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static IS_REQUESTED: AtomicBool = AtomicBool::new(false);

/// Requests one maintenance pass over all zones in this process.
pub fn request_maintenance() {
    IS_REQUESTED.store(true, Relaxed);
}

/// Returns whether a pass was requested since the last call.
pub fn take_maintenance_request() -> bool {
    IS_REQUESTED.swap(false, Relaxed)
}
