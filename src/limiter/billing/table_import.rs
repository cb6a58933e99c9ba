//! Reads the usage table of a calendar quota in a state file of format 2.

use super::row::{MAX_USAGE, PeriodUsage, Row};
use crate::limiter::calendar::Calendar;
use crate::limiter::decision::Limiter;
use crate::limiter::key::{Fingerprint, GOLDEN_RATIO};
use crate::limiter::time::{MINUTE, Millis};

/// A key's state is `end_minutes << END_SHIFT | 10 unused bits | usage`.
const END_SHIFT: u32 = 57;

impl Limiter<'_> {
    /// Returns a value that changes whenever `way` does. It is 0 for an empty way.
    pub fn get_change_token(&self, way: usize) -> u64 {
        let header = self.table.read(way).header.0;
        ((header >> 64) as u64).wrapping_mul(GOLDEN_RATIO) ^ header as u64
    }

    /// Converts the entry in `way` to a row whose id is the key's fingerprint. The table has no
    /// response status, so the key is assumed to have had a successful response.
    pub fn read_calendar_row(&self, way: usize, calendar: &Calendar) -> Option<(Row, Fingerprint)> {
        let header = self.table.read(way).header;
        let key = Fingerprint::from_parts(header.signature(), self.table.tags.get(way));
        let state = header.matches_key(key).then(|| header.state())?;
        let end = (state >> END_SHIFT) as Millis * MINUTE;
        let calendar = calendar.infer_anchor(end);
        let row = Row {
            anchor: calendar.anchor(),
            current: PeriodUsage {
                charged: state as u64 & MAX_USAGE,
                has_success: true,
                ..PeriodUsage::new(calendar.compute_start(end)..end)
            },
            retained_until: calendar.compute_successor(end).end,
            ..Row::new(key.bits().into())
        };
        Some((row, key))
    }
}
