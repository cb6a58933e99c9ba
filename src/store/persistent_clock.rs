//! A state file's clock, which keeps advancing while nginx is stopped and across a reboot.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::limiter::Millis;

/// The monotonic clock and the wall clock, read at the same time.
#[derive(Clone, Copy)]
pub struct Clocks {
    /// Never jumps, but restarts at each boot.
    pub monotonic: Millis,
    pub wall: Millis,
}

crate::shared_struct! {
    /// The mutable part of a state file's header. The offsets use wrapping arithmetic.
    pub(super) struct PersistentClock {
        /// The digest of the running nginx's configuration path.
        pub owner: AtomicU64,
        monotonic_offset: AtomicU64,
        wall_offset: AtomicU64,
        last_checkpoint: AtomicU64,
    }
}

impl PersistentClock {
    /// The zone's time minus the monotonic clock.
    pub fn offset(&self) -> Millis {
        self.monotonic_offset.load(Relaxed)
    }

    /// Returns the offset to use after nginx was stopped. The downtime is measured by the wall
    /// clock and clamped to at least 0, so the zone's time never decreases.
    pub fn compute_offset_after_downtime(&self, clocks: Clocks) -> Millis {
        let last_checkpoint = self.last_checkpoint.load(Relaxed);
        let time_from_wall = clocks.wall.wrapping_add(self.wall_offset.load(Relaxed));
        let downtime_ms = (time_from_wall.wrapping_sub(last_checkpoint) as i64).max(0);
        last_checkpoint
            .wrapping_add_signed(downtime_ms)
            .wrapping_sub(clocks.monotonic)
    }

    pub fn set_offset(&self, offset: Millis, clocks: Clocks) {
        self.monotonic_offset.store(offset, Relaxed);
        self.checkpoint(clocks);
    }

    /// Records the zone's time and its offset from the wall clock. Call it frequently, so that a
    /// wall clock jump while nginx runs is not counted as downtime.
    pub fn checkpoint(&self, clocks: Clocks) {
        let now = clocks.monotonic.wrapping_add(self.offset());
        self.wall_offset
            .store(now.wrapping_sub(clocks.wall), Relaxed);
        self.last_checkpoint.store(now, Relaxed);
    }
}
