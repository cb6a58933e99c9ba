//! A quota that resets at the end of each day, week or month. `now` is Unix time in this module.
//!
//! It computes periods and decisions. The usage is stored in `billing::Rows`.

mod schedule;

use std::ops::Range;

pub use self::schedule::{CalendarUnit, Schedule};
use super::permits::{Decision, Permits};
use super::time::Millis;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Calendar {
    limit: Permits,
    schedule: &'static Schedule,
    /// The percentage of `limit` that is admitted above it.
    overage_percent: u32,
    anchor: u8,
    /// False if each key has its own anchor, and this one is only the default.
    has_anchor: bool,
    is_unlimited: bool,
}

impl Calendar {
    pub const MAX_LIMIT: Permits = 1_000_000_000_000;

    /// Allows `limit` permits per period. Periods start on the first day of the week or month.
    pub fn new(limit: Permits, schedule: &'static Schedule) -> Self {
        Self {
            limit: limit.min(Self::MAX_LIMIT),
            schedule,
            overage_percent: 0,
            anchor: 1,
            has_anchor: true,
            is_unlimited: false,
        }
    }

    #[inline]
    pub fn with_limit(&self, limit: Permits) -> Self {
        Self {
            limit: limit.min(Self::MAX_LIMIT),
            is_unlimited: false,
            ..*self
        }
    }

    /// Returns a quota that counts usage and admits every request.
    pub fn without_limit(&self) -> Self {
        Self {
            is_unlimited: true,
            ..self.with_limit(Self::MAX_LIMIT)
        }
    }

    #[inline]
    pub fn with_overage(&self, overage_percent: u32) -> Self {
        Self {
            overage_percent,
            ..*self
        }
    }

    /// Returns a quota for keys whose anchor is unknown. A key's row then supplies it.
    pub fn without_anchor(&self) -> Self {
        Self {
            anchor: 1,
            has_anchor: false,
            ..*self
        }
    }

    /// Returns this quota with periods that start on `day` of the month, or of the week (Monday is
    /// 1).
    #[inline]
    pub fn with_anchor(&self, day: u8) -> Self {
        Self {
            anchor: day.clamp(1, self.unit().max_anchor()),
            has_anchor: true,
            ..*self
        }
    }

    #[inline]
    pub fn limit(&self) -> Permits {
        self.limit
    }

    #[inline]
    pub fn anchor(&self) -> u8 {
        self.anchor
    }

    #[inline]
    pub fn has_anchor(&self) -> bool {
        self.has_anchor
    }

    #[inline]
    pub fn is_unlimited(&self) -> bool {
        self.is_unlimited
    }

    #[inline]
    pub fn overage_percent(&self) -> u32 {
        self.overage_percent
    }

    /// The highest usage that is admitted without credit: the limit plus the overage.
    #[inline]
    pub fn ceiling(&self) -> Permits {
        match self.is_unlimited {
            true => Permits::MAX,
            false => self.limit + self.limit.saturating_mul(self.overage_percent.into()) / 100,
        }
    }

    /// Decides a request of `cost` for a key whose period ends in `ttl_ms`. The decision's limit
    /// includes `credit`, but not the overage.
    #[inline(always)]
    pub fn decide_usage(
        &self,
        used: Permits,
        credit: Permits,
        cost: Permits,
        ttl_ms: Millis,
    ) -> Decision {
        let (limit, usage) = (self.limit + credit, used.saturating_add(cost));
        if usage <= limit {
            Decision::allow(limit, usage, ttl_ms)
        } else if usage <= self.ceiling().saturating_add(credit) {
            Decision {
                excess: (usage - limit).saturating_mul(1000),
                ..Decision::allow(limit, limit, ttl_ms)
            }
        } else {
            Decision::refuse(limit, used, cost, ttl_ms)
        }
    }

    #[inline]
    pub fn unit(&self) -> CalendarUnit {
        self.schedule.unit()
    }

    /// Returns the period that contains `now`.
    #[inline(always)]
    pub fn get_period(&self, now: Millis) -> Range<Millis> {
        self.schedule.get_period(self.anchor, now)
    }

    /// Returns the period that contains `now`, for a key whose last period ended at `previous_end`.
    pub fn get_next_period(&self, previous_end: Millis, now: Millis) -> Range<Millis> {
        let (successor, period) = (self.compute_successor(previous_end), self.get_period(now));
        match now < successor.end {
            true => successor,
            false => period,
        }
    }

    /// Returns the period that starts at `start`. If that is no boundary, because the anchor or the
    /// time zone has changed, the period ends at the boundary nearest to one period later.
    pub(super) fn compute_successor(&self, start: Millis) -> Range<Millis> {
        let period = self.schedule.compute_period(self.anchor, start);
        let target = self.schedule.add_period(start);
        let next_end = self.schedule.compute_period(self.anchor, period.end).end;
        match target.abs_diff(period.end) <= target.abs_diff(next_end) {
            true => start..period.end,
            false => start..next_end,
        }
    }

    /// Returns the start of a period that ends at `end`, or near it after a change of time zone.
    pub(super) fn compute_start(&self, end: Millis) -> Millis {
        let midpoint = end.saturating_sub(self.unit().max_length() / 2);
        self.schedule.compute_period(self.anchor, midpoint).start
    }

    /// Returns `self` if it has an anchor, or else a copy whose anchor lets a period end at `end`.
    pub(super) fn infer_anchor(&self, end: Millis) -> Self {
        match self.has_anchor {
            true => *self,
            false => self.with_anchor(self.schedule.compute_anchor(end)),
        }
    }

    /// Returns false if a period that ends at `end` implies that the clock was or is wrong.
    #[inline(always)]
    pub(super) fn is_plausible_end(&self, end: Millis, now: Millis) -> bool {
        end <= now + 3 * self.unit().max_length()
    }
}
