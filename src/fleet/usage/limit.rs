//! The rule types that the usage script supports.

use crate::limiter::{
    Bucket, Calendar, DAY, Decision, Millis, Permits, Rule, SECOND, Window, saturate_to_u32,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Limit {
    Window(Window),
    Bucket(Bucket),
    Calendar(Calendar),
}

impl From<&Rule> for Limit {
    fn from(rule: &Rule) -> Self {
        match *rule {
            Rule::Window(window) => Self::Window(window),
            Rule::Bucket(bucket) => Self::Bucket(bucket),
            Rule::Calendar(calendar) => Self::Calendar(calendar),
            Rule::Slots(_) => unreachable!("concurrency rules are handled by fleet::leases"),
        }
    }
}

impl Limit {
    /// Returns this limit with the result of another key's [`Self::to_plan_fields`].
    pub fn with_plan_fields(self, (amount, extra): (u64, u32)) -> Self {
        match self {
            Self::Window(window) => Self::Window(window.with_limit(saturate_to_u32(amount))),
            Self::Bucket(_) => Self::Bucket(Bucket::new(amount, DAY).with_burst(extra, None)),
            Self::Calendar(calendar) => {
                Self::Calendar(calendar.with_limit(amount).with_anchor(extra as u8))
            }
        }
    }

    /// Returns the fields that vary by plan: the limit or rate, and the burst or anchor.
    pub fn to_plan_fields(self) -> (u64, u32) {
        match self {
            Self::Window(window) => (window.limit().into(), 0),
            Self::Bucket(bucket) => (bucket.daily_rate(), bucket.burst()),
            Self::Calendar(calendar) => (calendar.limit(), calendar.anchor().into()),
        }
    }

    /// Returns the maximum cost that a key without usage can be charged.
    pub fn capacity(&self) -> Permits {
        match *self {
            Self::Window(window) => Rule::Window(window).capacity(),
            Self::Bucket(bucket) => Rule::Bucket(bucket).capacity(),
            Self::Calendar(calendar) => calendar.limit(),
        }
    }

    /// Returns the maximum time for which the ledger retains an admission.
    pub fn retention(&self) -> Millis {
        match self {
            Self::Window(window) => window.length(),
            Self::Calendar(calendar) => calendar.unit().max_length(),
            // Four drain times, so that one burst does not dominate the estimate of the node's
            // rate.
            Self::Bucket(bucket) => (4 * DAY * self.capacity() / bucket.daily_rate().max(1))
                .clamp(2 * SECOND, Window::MAX_LENGTH),
        }
    }

    /// The level that one permit adds. A quota's level is its usage.
    pub fn unit(&self) -> u64 {
        match self {
            Self::Window(_) | Self::Calendar(_) => 1,
            Self::Bucket(_) => Bucket::UNITS_PER_REQUEST,
        }
    }

    /// Returns the level that leaks in `time` milliseconds, which is 0 for a quota.
    pub fn leak(&self, time: Millis) -> u64 {
        match self {
            Self::Window(_) | Self::Calendar(_) => 0,
            Self::Bucket(bucket) => {
                time.saturating_mul(bucket.daily_rate()) / (DAY / Bucket::UNITS_PER_REQUEST)
            }
        }
    }

    /// Returns the time in which a bucket leaks `level`, rounded up.
    pub fn get_drain_ms(&self, level: u64) -> Millis {
        let daily_level = level.saturating_mul(DAY / Bucket::UNITS_PER_REQUEST);
        (daily_level.div_ceil(self.to_plan_fields().0.max(1))).min(1 << 43)
    }

    /// Returns the decision for `cost` at `level`. A quota reports `reset_ms` if it admits, and
    /// `wait_ms` if it rejects.
    pub fn build_decision(
        &self,
        level: u64,
        cost: Permits,
        reset_ms: Millis,
        wait_ms: Millis,
    ) -> Decision {
        let limit = match self {
            Self::Bucket(bucket) => return bucket.decide_at_level(level, saturate_to_u32(cost)),
            Self::Window(_) | Self::Calendar(_) => self.capacity(),
        };
        match level.checked_add(cost).filter(|&after| after <= limit) {
            Some(after) => Decision::allow(limit, after, reset_ms),
            None => Decision::refuse(limit, level, cost, wait_ms),
        }
    }
}
