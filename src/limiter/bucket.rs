//! The leaky bucket, with the decisions and delays of nginx's `limit_req`.

use super::algorithm::{Algorithm, EvictionWeight, Reservation};
use super::entry::{Entry, State};
use super::permits::{Decision, Permits, Usage, saturate_to_u32};
use super::time::{DAY, Millis, TIMESTAMP_BITS, TIMESTAMP_MASK, elapsed_since};

/// The level units per request. With 60,000, an integer rate per second or per minute leaks an
/// integer number of units per millisecond.
const UNITS_PER_REQUEST: u64 = 60_000;

const UNITS_PER_THOUSANDTH: u64 = UNITS_PER_REQUEST / 1000;

/// The milliseconds in which one unit leaks at a rate of one request per day.
const MILLIS_PER_UNIT: u64 = DAY / UNITS_PER_REQUEST;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bucket {
    per_day: u64,
    /// `burst + 1`, or 0 under a plan that refuses every request.
    capacity: u32,
    /// The `burst` that applies again when an override replaces a plan of 0.
    configured_burst: u32,
    undelayed: u32,
    /// Whether the zone's keys may have different rates.
    has_plans: bool,
}

/// The encoded level, stored in the 45 bits above the timestamp.
///
/// It is a plain integer if `level < EXTENDED_FLAG` and the zone has no plans. Otherwise it is a
/// 38-bit mantissa, a scale and the key's rate. The rate keeps an insertion under a fast plan from
/// treating a key with a slow plan as expired.
#[derive(Clone, Copy)]
struct StoredLevel(u64);

impl StoredLevel {
    const EXTENDED_FLAG: u64 = 1 << 44;
    const MANTISSA_BITS: u32 = 38;
    const MAX: u64 = (1 << (Self::MANTISSA_BITS + 12)) - 1;

    #[inline(always)]
    fn from_state(state: State) -> Self {
        Self((state >> TIMESTAMP_BITS) as u64)
    }

    #[inline(always)]
    fn new(level: u64, bucket: &Bucket) -> Self {
        if level < Self::EXTENDED_FLAG && !bucket.has_plans {
            return Self(level);
        }
        let level = level.min(Self::MAX);
        let excess_bits = (u64::BITS - level.leading_zeros()).saturating_sub(Self::MANTISSA_BITS);
        let scale = u64::from(excess_bits.div_ceil(4));
        let rate_exponent = u64::from(bucket.per_day.ilog2() / 3).min(15);
        Self(
            Self::EXTENDED_FLAG
                | (rate_exponent << 2 | scale) << Self::MANTISSA_BITS
                | level >> (4 * scale),
        )
    }

    #[inline(always)]
    fn get(self) -> u64 {
        if self.0 < Self::EXTENDED_FLAG {
            return self.0;
        }
        (self.0 & ((1 << Self::MANTISSA_BITS) - 1)) << (4 * (self.0 >> Self::MANTISSA_BITS & 3))
    }

    /// The key's requests per day, rounded down to a power of 8. `None` in the plain encoding.
    #[inline]
    fn per_day(self) -> Option<u64> {
        (self.0 >= Self::EXTENDED_FLAG)
            .then(|| 1 << (3 * (self.0 >> (Self::MANTISSA_BITS + 2) & 15)))
    }
}

impl Bucket {
    pub const MAX_BURST: u32 = 100_000_000;
    /// The level units that one request adds.
    pub const UNITS_PER_REQUEST: u64 = UNITS_PER_REQUEST;

    /// Creates a bucket that leaks `requests` per `period`, with a burst of 0.
    pub fn new(requests: u64, period: Millis) -> Self {
        let per_day = (u128::from(requests) * u128::from(DAY)).div_ceil(period.into());
        Self {
            per_day: 1,
            capacity: 1,
            configured_burst: 0,
            undelayed: 0,
            has_plans: false,
        }
        .with_daily_rate(per_day.try_into().unwrap_or(u64::MAX))
    }

    /// Allows `burst` requests in excess of the rate, and delays those after the first
    /// `delay_after`. With `None`, no request is delayed.
    #[inline]
    pub fn with_burst(self, burst: u32, delay_after: Option<u32>) -> Self {
        let burst = burst.min(Self::MAX_BURST);
        Self {
            capacity: if self.capacity == 0 { 0 } else { burst + 1 },
            configured_burst: burst,
            undelayed: delay_after.map_or(burst, |threshold| threshold.min(burst)),
            ..self
        }
    }

    pub fn with_daily_rate(self, per_day: u64) -> Self {
        Self {
            per_day: per_day.max(1),
            ..self
        }
    }

    /// Sets one key's rate in a zone with plans. A `per_day` of 0 refuses every request.
    #[inline]
    pub fn with_plan(self, per_day: u64) -> Self {
        Self {
            // Under a plan of 0, earlier usage still leaks.
            per_day: if per_day == 0 { self.per_day } else { per_day },
            capacity: if per_day == 0 {
                0
            } else {
                self.configured_burst + 1
            },
            has_plans: true,
            ..self
        }
    }

    /// The rate in requests per day.
    pub fn daily_rate(&self) -> u64 {
        self.per_day
    }

    pub fn burst(&self) -> u32 {
        self.capacity.saturating_sub(1)
    }

    /// The number of requests that an empty bucket admits at once: `burst + 1`.
    #[inline]
    pub fn capacity(&self) -> Permits {
        self.capacity.into()
    }

    /// The number of excess requests that are admitted without delay.
    pub fn delay_threshold(&self) -> u32 {
        self.undelayed
    }

    /// Returns the decision for `cost` permits in a bucket at `level` that is stored externally, as
    /// in Redis.
    pub fn decide_at_level(&self, level: u64, cost: u32) -> Decision {
        self.try_add(self.pack_state(0, level, 0), cost, 0).0
    }

    #[inline(always)]
    fn try_add(&self, state: State, cost: u32, now: Millis) -> (Decision, State) {
        let previous_level = self.compute_level(state, now);
        let level = previous_level + u64::from(cost) * UNITS_PER_REQUEST;
        let capacity = self.capacity() * UNITS_PER_REQUEST;
        if level <= capacity {
            // `pack_state` rounds the leak down, so requests with `cost == 0` could stop the leak.
            let next_state = match cost {
                0 => state,
                _ => self.pack_state(state, level, now),
            };
            return (self.admit_at_level(level), next_state);
        }
        // `previous_level` omits the leaked fraction of a unit, which takes up to 1.44 s at one
        // request per day.
        let partial_leak = match previous_level {
            0 => 0,
            _ => self.compute_leak(state, now) % MILLIS_PER_UNIT,
        };
        let units = (level - capacity).min(capacity.max(previous_level).max(1));
        let wait_ms = (units * MILLIS_PER_UNIT - partial_leak).div_ceil(self.per_day);
        let decision = Decision {
            allowed: false,
            limit: self.capacity(),
            remaining: capacity.saturating_sub(previous_level) / UNITS_PER_REQUEST,
            reset_ms: wait_ms,
            wait_ms,
            excess: compute_excess_units(level) / UNITS_PER_THOUSANDTH,
        };
        (decision, state)
    }

    /// Returns the admission of a request that raises the bucket to `level`, within its capacity.
    #[inline(always)]
    fn admit_at_level(&self, level: u64) -> Decision {
        let (usage, excess_units) = (
            level.div_ceil(UNITS_PER_REQUEST),
            compute_excess_units(level),
        );
        let last_permit_units = level - usage.saturating_sub(1) * UNITS_PER_REQUEST;
        let reset_ms = (last_permit_units * MILLIS_PER_UNIT).div_ceil(self.per_day);
        let undelayed_units = u64::from(self.undelayed) * UNITS_PER_REQUEST;
        Decision {
            wait_ms: match excess_units.saturating_sub(undelayed_units) {
                0 => 0,
                delayed_units => delayed_units * MILLIS_PER_UNIT / self.per_day,
            },
            excess: excess_units / UNITS_PER_THOUSANDTH,
            ..Decision::allow(self.capacity(), usage, reset_ms)
        }
    }

    pub(super) fn force_charge(&self, state: State, cost: Permits, now: Millis) -> State {
        let level = self.compute_level(state, now);
        self.pack_state(
            state,
            level.saturating_add(cost.saturating_mul(UNITS_PER_REQUEST)),
            now,
        )
    }

    pub(super) fn refund(&self, state: State, cost: Permits, now: Millis) -> State {
        self.decrease_level(state, cost.saturating_mul(UNITS_PER_REQUEST), now)
    }

    /// Refunds up to `permits` of `reservation`, limited to the units that have not leaked. Permits
    /// leak in FIFO order, so the reserved ones start to leak once all earlier ones have.
    pub(super) fn refund_reservation(
        &self,
        state: State,
        reservation: &Reservation,
        permits: Permits,
        now: Millis,
    ) -> State {
        let reserved_level = reservation
            .permits
            .saturating_mul(UNITS_PER_REQUEST)
            .max(reservation.position);
        let leaked = self.compute_leak(reservation.charged_at.into(), now) / MILLIS_PER_UNIT;
        let unleaked_units = reserved_level.saturating_sub(leaked);
        self.decrease_level(
            state,
            unleaked_units.min(permits.saturating_mul(UNITS_PER_REQUEST)),
            now,
        )
    }

    #[inline]
    fn decrease_level(&self, state: State, units: u64, now: Millis) -> State {
        self.pack_state(
            state,
            self.compute_level(state, now).saturating_sub(units),
            now,
        )
    }

    /// Returns this bucket with the approximate rate stored in `state`, which never exceeds the
    /// key's actual rate.
    #[inline]
    pub(super) fn with_stored_rate(&self, state: State) -> Self {
        StoredLevel::from_state(state)
            .per_day()
            .map_or(*self, |per_day| self.with_plan(per_day))
    }

    pub(super) fn compute_usage(&self, state: State, now: Millis) -> Usage {
        Usage {
            permits: self.compute_level(state, now).div_ceil(UNITS_PER_REQUEST),
            ttl_ms: 0,
        }
    }

    #[inline]
    pub(super) fn compute_level(&self, state: State, now: Millis) -> u64 {
        let leaked = self.compute_leak(state, now) / MILLIS_PER_UNIT;
        StoredLevel::from_state(state).get().saturating_sub(leaked)
    }

    /// Returns `elapsed_ms * per_day`: the units leaked since `state` was stored, times
    /// `MILLIS_PER_UNIT`.
    #[inline]
    fn compute_leak(&self, state: State, now: Millis) -> u64 {
        elapsed_since(state as Millis, now).saturating_mul(self.per_day)
    }

    #[inline]
    fn pack_state(&self, old_state: State, level: u64, now: Millis) -> State {
        // Never move the timestamp back to a lagging worker's `now`: that interval would leak
        // twice.
        let timestamp = if old_state != 0 && elapsed_since(old_state as Millis, now) == 0 {
            old_state as Millis
        } else {
            now
        };
        State::from(StoredLevel::new(level, self).0) << TIMESTAMP_BITS
            | State::from(timestamp & TIMESTAMP_MASK)
    }
}

/// As in `limit_req`, the first request is not part of the excess.
#[inline(always)]
fn compute_excess_units(level: u64) -> u64 {
    level.saturating_sub(UNITS_PER_REQUEST)
}

impl Algorithm for Bucket {
    #[inline(always)]
    fn decide(
        &self,
        entry: Option<&Entry>,
        cost: Permits,
        now: Millis,
    ) -> Option<(Decision, State)> {
        let state = entry.map_or(0, |entry| entry.header.state());
        Some(self.try_add(state, saturate_to_u32(cost), now))
    }

    /// Applies to an admission with a cost, when no worker's clock is ahead of `now`.
    #[inline(always)]
    fn try_fast_path(
        &self,
        entry: &Entry,
        cost: Permits,
        now: Millis,
    ) -> Option<(Decision, State)> {
        let (state, cost) = (entry.header.state(), u32::try_from(cost).ok()?);
        let elapsed_ms = now.wrapping_sub(state as Millis) & TIMESTAMP_MASK;
        if cost == 0 || elapsed_ms > TIMESTAMP_MASK - DAY {
            return None;
        }
        let leaked = elapsed_ms.checked_mul(self.per_day)? / MILLIS_PER_UNIT;
        let level = StoredLevel::from_state(state).get().saturating_sub(leaked)
            + u64::from(cost) * UNITS_PER_REQUEST;
        (level <= self.capacity() * UNITS_PER_REQUEST)
            .then(|| (self.admit_at_level(level), self.pack_state(0, level, now)))
    }

    #[inline(always)]
    fn locate_charge(&self, state: State, now: Millis) -> (Millis, u64) {
        (now, StoredLevel::from_state(state).get())
    }

    #[inline]
    fn compute_weight(&self, state: State, now: Millis, _: u64) -> EvictionWeight {
        let usage = self.with_stored_rate(state).compute_usage(state, now);
        EvictionWeight::new(usage.permits, elapsed_since(state as Millis, now))
    }
}
