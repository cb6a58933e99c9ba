//! The pace and the position of one worker's background scans.

use crate::limiter::{Millis, SECOND};

/// The delay between steps, in round-trip times. It bounds the fleet's load on Redis.
const BACKOFF_ROUND_TRIPS: u64 = 4;
const FAILURE_BACKOFF: Millis = 50;

#[derive(Default)]
pub(super) struct ReconcileSchedule {
    /// The ID of the last step's call, while it is in flight.
    pub call_id: Option<u64>,
    pub not_before: Millis,
    /// The start of the round-robin search for the next step's zone.
    pub next_zone: usize,
    /// The position of the zone, in the order of a shutdown, and the chunk that are scanned next.
    pub shutdown_cursor: (usize, usize),
}

impl ReconcileSchedule {
    pub fn handle_call_completion(&mut self, id: u64, sent_at: Millis, now: Millis) {
        if self.call_id.take_if(|call_id| *call_id == id).is_some() {
            self.delay_until(now + (BACKOFF_ROUND_TRIPS * now.saturating_sub(sent_at)).min(SECOND));
        }
    }

    pub fn back_off_after_failure(&mut self, now: Millis) {
        self.delay_until(now + FAILURE_BACKOFF);
    }

    pub fn back_off_for_memory(&mut self, now: Millis) {
        self.delay_until(now + SECOND);
    }

    /// Resumes immediately after an outage.
    pub fn restart(&mut self) {
        (self.call_id, self.not_before) = (None, 0);
    }

    fn delay_until(&mut self, time: Millis) {
        self.not_before = self.not_before.max(time);
    }
}
