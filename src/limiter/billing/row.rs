//! `Row`: one key's data as plain values, and the rule by which its periods follow each other.

use std::ops::Range;

use crate::limiter::calendar::Calendar;
use crate::limiter::permits::Permits;
use crate::limiter::time::{DAY, Millis};

/// A key's usage saturates at this value, which exceeds `100 * Calendar::MAX_LIMIT`.
pub const MAX_USAGE: Permits = (1 << 47) - 1;
pub const MAX_CREDIT: Permits = MAX_USAGE;

/// A clock that is further than this past `Row::early_end` is assumed to be wrong itself.
const MAX_EARLY_END_AGE: Millis = 256 * DAY;

/// A key's limit per period, without its override, credit and overage.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Plan {
    #[default]
    Unknown,
    Unlimited,
    Limit(Permits),
}

impl From<&Calendar> for Plan {
    #[inline(always)]
    fn from(calendar: &Calendar) -> Self {
        match calendar.is_unlimited() {
            true => Self::Unlimited,
            false => Self::Limit(calendar.limit()),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PeriodUsage {
    /// `start` and `end` are multiples of a minute. `end` is 0 if there is no period.
    pub start: Millis,
    pub end: Millis,
    /// The plan of the period's last request.
    pub plan: Plan,
    /// 0 until the usage is set or reset. Only [`Self::start_generation`] may change it.
    pub generation: u64,
    /// This node's totals in `generation`. They never decrease.
    pub charged: Permits,
    pub refunded: Permits,
    /// The net usage of the other nodes, as last received from Redis.
    pub remote: Permits,
    /// Belongs to the replication protocol. It is 0 in a new period or generation.
    pub sync: [u64; 8],
    pub credit: Permits,
    /// One bit for each `notify=` threshold that was reported.
    pub notified: u8,
    /// The key has had a successful response in this period.
    pub(super) has_success: bool,
    /// The key was refused in this period, so other keys with equal usage are evicted first.
    pub(super) has_refusal: bool,
    /// The number of generations, which identifies one in a `Receipt`.
    pub(super) reset_count: u16,
}

impl PeriodUsage {
    pub fn new(period: Range<Millis>) -> Self {
        Self {
            start: period.start,
            end: period.end,
            ..Self::default()
        }
    }

    /// The usage of all nodes.
    pub fn used(&self) -> Permits {
        let gross = self.remote.saturating_add(self.charged);
        gross.saturating_sub(self.refunded).min(MAX_USAGE)
    }

    /// Discards all usage, and charges `used` to this node in `generation`.
    pub fn start_generation(&mut self, generation: u64, used: Permits) {
        (self.generation, self.charged) = (generation, used.min(MAX_USAGE));
        (self.refunded, self.remote, self.sync) = (0, 0, [0; 8]);
        self.reset_count = self.reset_count.wrapping_add(1);
    }

    pub(super) fn add_charge(&mut self, permits: Permits) {
        self.charged = (self.charged).saturating_add(permits.min(MAX_USAGE - self.used()));
    }

    pub(super) fn add_refund(&mut self, permits: Permits) {
        self.refunded = self.refunded.saturating_add(permits.min(self.used()));
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Row {
    pub id: u128,
    /// Changes if the row is evicted and created again, which restarts its totals at 0.
    pub serial: u32,
    /// The anchor of the key's last request, or 0.
    pub anchor: u8,
    /// The row is internal, and must not be listed.
    pub is_hidden: bool,
    pub current: PeriodUsage,
    pub previous: PeriodUsage,
    /// Belongs to the replication protocol. It is 0 in a new row.
    pub replication: [u64; 14],
    /// False while the row's memory is between two keys.
    pub(super) is_occupied: bool,
    /// The row belongs to a former id of its key, and its usage was moved to the current id.
    pub(super) is_transferred: bool,
    /// The row is not evicted before this time.
    pub(super) retained_until: Millis,
    /// If `current.end` is implausibly late, the time at which the period ends instead.
    pub(super) early_end: Millis,
    /// A hash of the idempotency key of the last credit.
    pub(super) last_credit_id: u64,
    /// A hash of the last row that was transferred into this one.
    pub(super) last_transfer_id: u32,
}

impl Row {
    pub fn new(id: u128) -> Self {
        Self {
            id,
            is_occupied: true,
            ..Self::default()
        }
    }

    pub fn find_period(&mut self, end: Millis) -> Option<&mut PeriodUsage> {
        let mut periods = [&mut self.current, &mut self.previous].into_iter();
        periods.find(|period| period.end == end && end != 0)
    }

    /// Sets the usage of `current` in a new generation. Generations are ordered by `now`, and the
    /// low bits of `store_id` break a tie between nodes.
    pub fn set_usage(&mut self, used: Permits, now: Millis, store_id: u64) {
        let generation =
            (now << 16 | store_id & 0xffff).max(self.current.generation.saturating_add(1));
        self.current.start_generation(generation, used);
    }

    /// Makes `current` the period that contains `now`. A running period keeps its end, whatever
    /// `calendar` says, so a key's periods never overlap.
    pub fn advance(&mut self, calendar: &Calendar, now: Millis) {
        if calendar.has_anchor() && std::mem::replace(&mut self.anchor, calendar.anchor()) == 0 {
            self.replace_assumed_period(calendar, now);
        }
        let calendar = &self.resolve_anchor(calendar);
        if self.current.end == 0 {
            self.current = PeriodUsage::new(calendar.get_period(now));
        } else if now >= self.current.end {
            self.start_period(calendar.get_next_period(self.current.end, now));
        }
        match calendar.is_plausible_end(self.current.end, now) {
            true => self.early_end = 0,
            false => self.correct_future_period(calendar.get_period(now)),
        }
    }

    /// The time at which `current` ends.
    pub fn expires_at(&self) -> Millis {
        match self.early_end {
            0 => self.current.end,
            early_end => early_end,
        }
    }

    pub(super) fn resolve_anchor(&self, calendar: &Calendar) -> Calendar {
        match calendar.has_anchor() || self.anchor == 0 {
            true => *calendar,
            false => calendar.with_anchor(self.anchor),
        }
    }

    pub(super) fn start_period(&mut self, period: Range<Millis>) {
        let next = PeriodUsage {
            plan: self.current.plan,
            ..PeriodUsage::new(period)
        };
        self.previous = std::mem::replace(&mut self.current, next);
        if self.retained_until > next.start && self.previous.end == next.start {
            self.retained_until = self.retained_until.max(next.end);
        }
    }

    /// A row that was written before the key's first request has a period of the default anchor.
    fn replace_assumed_period(&mut self, calendar: &Calendar, now: Millis) {
        if (self.current.start..self.current.end) == calendar.with_anchor(1).get_period(now) {
            let period = calendar.get_period(now);
            (self.current.start, self.current.end) = (period.start, period.end);
        }
    }

    /// `current` began while the clock was far ahead, or the clock is now far behind. Its usage
    /// counts until the end of `period`, and again if the clock is corrected before that.
    #[cold]
    fn correct_future_period(&mut self, period: Range<Millis>) {
        let early_end_age = period.start.checked_sub(self.early_end);
        if self.previous.end == period.end {
            let future = std::mem::replace(&mut self.current, std::mem::take(&mut self.previous));
            (self.current).add_charge(future.charged.saturating_sub(future.refunded));
            self.early_end = 0;
        } else if self.early_end != 0 && early_end_age.is_some_and(|age| age < MAX_EARLY_END_AGE) {
            let length = self.current.end.saturating_sub(self.current.start);
            self.current.end = std::mem::take(&mut self.early_end);
            self.current.start = self.current.end.saturating_sub(length);
            self.retained_until = self.retained_until.min(period.end);
            self.start_period(period);
        } else {
            self.early_end = period.end;
        }
    }
}
