//! Decides when a node sends all its billing rows again, after Redis may have lost any of them.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::limiter::{MINUTE, Millis};

/// Slightly less than two heartbeat intervals.
const PROBE_INTERVAL: Millis = 1900;

/// In a full Redis, each restore evicts other keys. While restores are requested without a pause,
/// the delay between them is therefore this fraction of the series' duration.
const DELAY_DIVISOR: u64 = 8;
const MAX_DELAY: Millis = 10 * MINUTE;

crate::shared_struct! {
    pub(super) struct RestoreSchedule {
        probe_due_at: AtomicU64,
        /// The sum of all shards' `evicted_keys` at the last probe.
        evicted_key_count: AtomicU64,
        is_requested: AtomicU64,
        not_before: AtomicU64,
        series_started_at: AtomicU64,
    }
}

impl RestoreSchedule {
    /// Returns true for at most one worker per `PROBE_INTERVAL`.
    pub fn try_claim_probe(&self, now: Millis) -> bool {
        let next = |due_at| (due_at <= now).then_some(now + PROBE_INTERVAL);
        (self.probe_due_at.try_update(Relaxed, Relaxed, next)).is_ok()
    }

    pub fn record_evicted_key_count(&self, count: u64) {
        if self.evicted_key_count.swap(count, Relaxed) != count {
            self.request();
        }
    }

    pub fn request(&self) {
        self.is_requested.store(1, Relaxed);
    }

    /// Returns true, to one worker, if a requested restore is due.
    pub fn try_start_restore(&self, now: Millis) -> bool {
        let not_before = self.not_before.load(Relaxed);
        let is_due = self.is_requested.load(Relaxed) != 0
            && now >= not_before
            && self.is_requested.swap(0, Relaxed) != 0;
        if is_due {
            if now > not_before + 2 * PROBE_INTERVAL {
                self.series_started_at.store(now, Relaxed);
            }
            let duration = now.saturating_sub(self.series_started_at.load(Relaxed));
            let delay = (duration / DELAY_DIVISOR).min(MAX_DELAY);
            self.not_before.store(now + delay, Relaxed);
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::limiter::HOUR;
    use crate::store::Shared;

    #[test]
    fn backs_off_during_evictions_and_restores_after_the_last() {
        let schedule = Shared::<RestoreSchedule>::new().unwrap();
        let restore_times = Vec::from_iter((HOUR..4 * HOUR).step_by(2000).filter(|&now| {
            let later_count = u64::from(now >= 3 * HOUR);
            schedule.record_evicted_key_count(now.min(2 * HOUR) + later_count);
            schedule.try_start_restore(now)
        }));
        let [.., last_in_series, isolated] = restore_times[..] else {
            panic!("{restore_times:?}");
        };
        assert_eq!([restore_times[0], isolated], [HOUR, 3 * HOUR]);
        assert!((2 * HOUR..=2 * HOUR + MAX_DELAY).contains(&last_in_series));
        assert!(restore_times.len() <= 60, "{restore_times:?}");
    }
}
