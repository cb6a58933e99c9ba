//! Per-key pauses that a backend has requested with `Retry-After`.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use portable_atomic::AtomicU128;

use super::{Fingerprint, Millis, SECOND};
use crate::shared_struct;

const SET_COUNT: usize = 512;
const WAYS: usize = 8;

shared_struct! {
    /// The table of pauses. A full set evicts the pause that ends first. All-zero memory is empty.
    pub struct BackoffTable {
        /// Each entry is `fingerprint << 64 | end`.
        entries: [[AtomicU128; WAYS]; SET_COUNT],
        /// The latest `end` of any pause. Once it has passed, a fetch skips the lookup.
        latest_end: AtomicU64,
    }
}

impl BackoffTable {
    /// Returns whether no key is paused at `now`.
    #[inline]
    pub fn is_empty(&self, now: Millis) -> bool {
        self.latest_end.load(Relaxed) <= now
    }

    /// Returns the end of the pause of `key`, if it is paused at `now`.
    pub fn get_pause_end(&self, key: Fingerprint, now: Millis) -> Option<Millis> {
        // Two workers that pause `key` concurrently may create two entries.
        (self.entries[key.to_index(SET_COUNT)].iter())
            .map(|way| unpack(way.load(Relaxed)))
            .filter(|&(owner, end)| owner == key.bits() && end > now)
            .map(|(_, end)| end)
            .max()
    }

    /// Pauses `key` until `end`. Returns false if the entry to replace already ends at or after
    /// `end`.
    pub fn pause(&self, key: Fingerprint, end: Millis) -> bool {
        let new = u128::from(key.bits()) << u64::BITS | u128::from(end);
        loop {
            let (way, old) = (self.entries[key.to_index(SET_COUNT)].iter())
                .map(|way| (way, way.load(Relaxed)))
                .min_by_key(|&(_, entry)| (unpack(entry).0 != key.bits(), unpack(entry).1))
                .expect("a set has ways");
            if unpack(old).1 >= end {
                return false;
            }
            self.latest_end.fetch_max(end, Relaxed);
            if way.compare_exchange(old, new, Relaxed, Relaxed).is_ok() {
                return true;
            }
        }
    }
}

fn unpack(entry: u128) -> (u64, Millis) {
    ((entry >> u64::BITS) as u64, entry as Millis)
}

/// Parses a `Retry-After` `value` into a positive duration. An HTTP date is relative to the
/// response's `date` header if that is valid, so the backend's clock need not agree with
/// `wall_clock`.
pub fn parse_retry_after(
    value: &[u8],
    date: Option<&[u8]>,
    wall_clock: SystemTime,
) -> Option<Millis> {
    let parse_date =
        |text: &[u8]| httpdate::parse_http_date(str::from_utf8(text).ok()?.trim()).ok();
    let value = value.trim_ascii();
    let pause = if value.iter().all(|byte| matches!(byte, b'0'..=b'9' | b'.')) {
        let seconds: f64 = str::from_utf8(value).ok()?.parse().ok()?;
        (seconds * SECOND as f64).ceil() as Millis
    } else {
        let reference_time = date.and_then(parse_date).unwrap_or(wall_clock);
        parse_date(value)?
            .duration_since(reference_time)
            .ok()?
            .as_millis() as Millis
    };
    (pause > 0).then_some(pause)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::store::Shared;

    fn make_key(key_index: u64) -> Fingerprint {
        Fingerprint::from_hash(key_index.wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }

    #[test]
    fn pauses_one_key_until_end_and_never_shortens_pause() {
        let table = Shared::<BackoffTable>::new().unwrap();
        assert!(table.pause(make_key(1), 5000));
        assert!(!table.pause(make_key(1), 3000));
        assert_eq!(table.get_pause_end(make_key(1), 4999), Some(5000));
        assert_eq!(table.get_pause_end(make_key(2), 4999), None);
        assert_eq!(table.get_pause_end(make_key(1), 5000), None);
        assert!(table.is_empty(5000) && !table.is_empty(4999));
        assert!(table.pause(make_key(1), 9000));
        assert_eq!(table.get_pause_end(make_key(1), 5000), Some(9000));
    }

    #[test]
    fn keeps_long_pauses_during_flood_of_short_ones() {
        let table = Shared::<BackoffTable>::new().unwrap();
        assert!((1..=500).all(|key_index| table.pause(make_key(key_index), 60_000)));
        for key_index in 1000..50_000 {
            table.pause(make_key(key_index), key_index);
        }
        assert!(
            (1..=500).all(|key_index| table.get_pause_end(make_key(key_index), 0) == Some(60_000))
        );
        assert_eq!(table.get_pause_end(make_key(49_999), 0), Some(49_999));
    }

    #[test]
    fn parses_retry_after_seconds_and_all_three_date_formats() {
        let wall_clock = SystemTime::UNIX_EPOCH + Duration::from_secs(784_123_200);
        let parse_value = |value: &str| parse_retry_after(value.as_bytes(), None, wall_clock);
        assert_eq!([" 30 ", "1.5"].map(parse_value), [Some(30_000), Some(1500)]);
        assert_eq!(parse_value(&"9".repeat(40)), Some(Millis::MAX));
        let dates = [
            "Sun, 06 Nov 1994 12:00:30 GMT",
            "Sunday, 06-Nov-94 12:00:30 GMT",
            "Sun Nov  6 12:00:30 1994",
        ];
        assert_eq!(dates.map(parse_value), [Some(30_000); 3]);
        let past_date = "Sun, 06 Nov 1994 11:00:00 GMT";
        assert_eq!(
            ["", "0", "-5", "soon", "inf", past_date].map(parse_value),
            [None; 6]
        );

        let date_header = Some(&b"Sun, 06 Nov 1994 10:59:53 GMT"[..]);
        assert_eq!(
            parse_retry_after(past_date.as_bytes(), date_header, wall_clock),
            Some(7000)
        );
    }
}
