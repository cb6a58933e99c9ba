//! The part of an entry that requests read, with one atomic load.

use super::entry::{BanEntry, MAX_TTL};
use crate::limiter::key::Fingerprint;
use crate::limiter::time::{DAY, Millis};

const VALUE_BITS: u32 = 40;
const VALUE_MASK: u64 = (1 << VALUE_BITS) - 1;
/// The width of a stored expiry time, which wraps after 8 years.
const END_BITS: u32 = 38;
const END_MASK: u64 = (1 << END_BITS) - 1;
const KEY_SHIFT: u32 = VALUE_BITS + END_BITS;
const _: () = assert!(KEY_SHIFT + u8::BITS + Fingerprint::SIGNATURE_BITS <= u128::BITS);

/// A fingerprint, an expiry time and a value, packed into one word. 0 is an empty way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct PackedEntry(pub u128);

impl PackedEntry {
    pub const EMPTY: Self = Self(0);

    pub fn new(key: Fingerprint, entry: &BanEntry, now: Millis) -> Self {
        let end = now.wrapping_add_signed(entry.ttl_ms) & END_MASK;
        Self(
            Self::key_bits(key) << KEY_SHIFT
                | u128::from(end) << VALUE_BITS
                | u128::from(entry.value.min(VALUE_MASK)),
        )
    }

    #[inline]
    fn key_bits(key: Fingerprint) -> u128 {
        u128::from(key.signature() << u8::BITS | u64::from(key.tag()))
    }

    #[inline]
    pub fn matches_key(self, key: Fingerprint) -> bool {
        self.0 >> KEY_SHIFT == Self::key_bits(key)
    }

    pub fn tag(self) -> u8 {
        (self.0 >> KEY_SHIFT) as u8
    }

    pub fn key(self) -> Fingerprint {
        Fingerprint::from_parts((self.0 >> (KEY_SHIFT + u8::BITS)) as u64, self.tag())
    }

    /// Returns an entry with only `value` and `ttl_ms`.
    #[inline]
    pub fn unpack(self, now: Millis) -> BanEntry {
        let remaining_ms = ((self.0 >> VALUE_BITS) as u64).wrapping_sub(now) & END_MASK;
        // The extra `DAY` allows for a process whose clock lags.
        let has_ended = remaining_ms > MAX_TTL + DAY;
        BanEntry {
            value: self.0 as u64 & VALUE_MASK,
            ttl_ms: remaining_ms as i64 - if has_ended { 1 << END_BITS } else { 0 },
            ..BanEntry::default()
        }
    }
}
