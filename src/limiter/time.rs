//! Time units, and arithmetic on truncated timestamps.

/// Milliseconds: a duration, or a time relative to any fixed origin.
pub type Millis = u64;

pub const SECOND: Millis = 1000;
pub const MINUTE: Millis = 60 * SECOND;
pub const HOUR: Millis = 60 * MINUTE;
pub const DAY: Millis = 24 * HOUR;

/// The width of a stored timestamp, which wraps after 17 years.
pub(super) const TIMESTAMP_BITS: u32 = 39;
pub(super) const TIMESTAMP_MASK: Millis = (1 << TIMESTAMP_BITS) - 1;

/// Returns `now - timestamp`. Each worker caches its own clock, so `timestamp` may be ahead of
/// `now`; the result is then 0, for up to one day of skew.
#[inline]
pub(super) fn elapsed_since(timestamp: Millis, now: Millis) -> Millis {
    let elapsed = now.wrapping_sub(timestamp) & TIMESTAMP_MASK;
    if elapsed > TIMESTAMP_MASK - DAY {
        0
    } else {
        elapsed
    }
}

/// Returns `later - earlier`, modulo `2^TIMESTAMP_BITS`. Either may be a stored timestamp.
#[inline]
pub(super) fn signed_difference(earlier: Millis, later: Millis) -> i64 {
    const UNUSED_BITS: u32 = Millis::BITS - TIMESTAMP_BITS;
    (later.wrapping_sub(earlier) << UNUSED_BITS) as i64 >> UNUSED_BITS
}
