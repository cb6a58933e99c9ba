//! Polling with a timeout, which unlike a fixed sleep is reliable on a loaded machine.

use std::thread::sleep;
use std::time::{Duration, Instant};

/// The timeout of every blocking operation in a test.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(30);

/// Polls until `probe` returns `Some`. Panics with "timed out waiting for {description}".
#[track_caller]
pub fn wait_for<T>(description: &str, probe: impl FnMut() -> Option<T>) -> T {
    match poll(probe) {
        Some(result) => result,
        None => panic!("timed out waiting for {description}"),
    }
}

/// Polls until `condition` returns true. Panics with "timed out waiting for {description}".
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    wait_for(description, || condition().then_some(()));
}

pub(crate) fn poll<T>(mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let deadline = Instant::now() + TEST_TIMEOUT;
    loop {
        let result = probe();
        if result.is_some() || Instant::now() > deadline {
            return result;
        }
        sleep(Duration::from_millis(10));
    }
}
