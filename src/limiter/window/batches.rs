//! The state of one sliding window key, and its encoding in the entry's header.

use crate::limiter::entry::{STATE_BITS, State};
use crate::limiter::permits::Permits;
use crate::limiter::time::{Millis, TIMESTAMP_BITS, TIMESTAMP_MASK};

/// The timestamp is followed by 8 bits of `size`, 5 of `write_index` and 5 of `closed_count`.
const OPEN_PERMITS_SHIFT: u32 = TIMESTAMP_BITS + 18;

/// A batch size as an 8-bit float: exact up to 16, and with four significant bits above that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct BatchSize(pub u8);

impl BatchSize {
    /// The batch size for `Window::MAX_LIMIT`. Only usage above that limit needs larger batches.
    pub const LARGEST_EXACT: Self = Self(168);
    /// The batch size that suffices for the maximum stored usage.
    pub const MAX: Self = Self(240);

    #[inline]
    pub fn round_up_from(permits: u32) -> Self {
        let exponent = permits.max(8).ilog2() - 3;
        let mantissa = (permits.max(1) + (1 << exponent) - 1) >> exponent;
        Self((exponent * 8 + mantissa) as u8)
    }

    #[inline]
    pub fn get(self) -> Permits {
        match Permits::from(self.0) {
            exact @ ..16 => exact,
            code => (8 + code % 8) << (code / 8 - 1),
        }
    }

    pub fn double_size(self) -> Self {
        Self(self.0.saturating_add(self.0.clamp(1, 8)))
    }

    /// The maximum value of `Batches::open_permits` at this size.
    #[inline]
    pub fn max_open_permits(self) -> Permits {
        ((1 << (STATE_BITS - OPEN_PERMITS_SHIFT)) - 1) << self.dropped_bits()
    }

    /// The number of low bits of `open_permits` that are not stored. 0 up to `LARGEST_EXACT`.
    #[inline(always)]
    fn dropped_bits(self) -> u32 {
        #[cold]
        fn compute_dropped_bits(size: BatchSize) -> u32 {
            u32::from(size.0 - BatchSize::LARGEST_EXACT.0 - 1) / 8 + 3
        }
        if self <= Self::LARGEST_EXACT {
            0
        } else {
            compute_dropped_bits(self)
        }
    }
}

/// The unpacked state of a key.
#[derive(Clone, Copy)]
pub(super) struct Batches {
    /// The timestamp of the open batches, which are not in the ring yet.
    pub newest_timestamp: Millis,
    /// The permits in the open batches. It is 0 only for a key with no usage.
    pub open_permits: Permits,
    pub size: BatchSize,
    /// The ring index at which the next timestamp is written.
    pub write_index: u32,
    /// The number of full batches, whose timestamps precede `write_index` in the ring.
    pub closed_count: u32,
}

impl Batches {
    #[inline(always)]
    pub fn unpack(state: State) -> Self {
        let (low_word, open_permits) = (state as u64, (state >> OPEN_PERMITS_SHIFT) as Permits);
        let size = BatchSize((low_word >> TIMESTAMP_BITS) as u8);
        Self {
            newest_timestamp: low_word & TIMESTAMP_MASK,
            size,
            write_index: (low_word >> (TIMESTAMP_BITS + 8)) as u32 & 31,
            closed_count: (low_word >> (TIMESTAMP_BITS + 13)) as u32 & 31,
            open_permits: open_permits << size.dropped_bits(),
        }
    }

    /// Returns `None` unless `state` has this `size`, which must be at most
    /// [`BatchSize::LARGEST_EXACT`].
    #[inline(always)]
    pub fn unpack_exact(state: State, size: BatchSize) -> Option<Self> {
        ((state >> TIMESTAMP_BITS) as u8 == size.0).then(|| Self {
            size,
            ..Self::unpack(state & !(0xff << TIMESTAMP_BITS))
        })
    }

    #[inline]
    pub fn pack(self) -> State {
        let packed_fields =
            u64::from(self.size.0) | u64::from(self.write_index << 8 | self.closed_count << 13);
        let dropped_bits = self.size.dropped_bits();
        let open_permits = (self.open_permits + (1 << dropped_bits) - 1) >> dropped_bits;
        State::from(self.newest_timestamp & TIMESTAMP_MASK | packed_fields << TIMESTAMP_BITS)
            | State::from(open_permits) << OPEN_PERMITS_SHIFT
    }

    /// Adds `permits` to the open batches of a packed `state` whose size is at most
    /// `LARGEST_EXACT`.
    #[inline]
    pub fn add_open(state: State, permits: Permits) -> State {
        state + (State::from(permits) << OPEN_PERMITS_SHIFT)
    }

    /// Removes the oldest closed batch from a packed `state`.
    #[inline]
    pub fn drop_oldest(state: State) -> State {
        state - (1 << (TIMESTAMP_BITS + 13))
    }

    #[inline]
    pub fn with_single_timestamp(
        newest_timestamp: Millis,
        open_permits: Permits,
        size: BatchSize,
    ) -> Self {
        Self {
            newest_timestamp,
            open_permits,
            size,
            write_index: 0,
            closed_count: 0,
        }
    }

    #[inline]
    pub fn usage(self) -> Permits {
        Permits::from(self.closed_count) * self.size.get() + self.open_permits
    }
}
