//! A manually advanced fake clock for nginx, implemented with libfaketime.

use std::fs;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use tempfile::TempDir;

use crate::Config;

/// nginx's timers also use this clock, so [`advance`](Self::advance) can time out an open
/// connection.
#[derive(Debug)]
pub struct FakeClock {
    directory: TempDir,
    /// The Unix time of a frozen clock, or a running clock's offset from the real time.
    value: Mutex<Duration>,
    is_running: bool,
}

impl FakeClock {
    pub fn create_frozen() -> Self {
        Self::create_frozen_at(Duration::from_millis(1_900_000_000_123))
    }

    pub fn create_frozen_at(since_epoch: Duration) -> Self {
        Self::create(since_epoch, false)
    }

    /// A clock that runs `offset` ahead of the real one, so that nginx's timers keep firing.
    pub fn create_running(offset: Duration) -> Self {
        Self::create(offset, true)
    }

    fn create(value: Duration, is_running: bool) -> Self {
        let clock = Self {
            directory: TempDir::new().expect("failed to create a temporary directory"),
            value: Mutex::default(),
            is_running,
        };
        clock.advance(value);
        clock
    }

    pub fn advance(&self, duration: Duration) {
        let mut now = self.value.lock().unwrap();
        *now += duration;
        // The extra 0.5 ms compensates for libfaketime's rounding.
        let sign = if self.is_running { "+" } else { "" };
        let timestamp = format!("{sign}{}.{:03}5\n", now.as_secs(), now.subsec_millis());
        let temporary_path = self.directory.path().join("now.tmp");
        fs::write(&temporary_path, timestamp).expect("failed to write to the temporary directory");
        fs::rename(temporary_path, self.timestamp_path())
            .expect("failed to write to the temporary directory");
    }

    fn timestamp_path(&self) -> PathBuf {
        self.directory.path().join("now")
    }
}

impl Config {
    /// Makes nginx and the module read both real and monotonic time from `clock`.
    pub fn clock(self, clock: &FakeClock) -> Self {
        self.env("LD_PRELOAD", "/usr/$LIB/faketime/libfaketimeMT.so.1")
            .env("FAKETIME_TIMESTAMP_FILE", clock.timestamp_path().display())
            .env("FAKETIME_FMT", "%s")
            .env("FAKETIME_NO_CACHE", 1)
            .env("FAKETIME_DONT_FAKE_MONOTONIC", 0)
            .env("NO_FAKE_STAT", 1)
    }
}
