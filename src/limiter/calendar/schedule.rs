//! Computes the boundaries of days, weeks and months in a time zone.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use jiff::civil::Date;
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};

use crate::limiter::time::{DAY, HOUR, MINUTE, Millis};

/// The year 2200. Later times are clamped to it, so that a period's end fits in a key's state.
const MAX_TIME: Millis = 7_258_118_400_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CalendarUnit {
    Day,
    Week,
    Month,
}

impl CalendarUnit {
    pub const ALL: [Self; 3] = [Self::Day, Self::Week, Self::Month];

    pub fn name(self) -> &'static str {
        match self {
            Self::Day => "day",
            Self::Week => "week",
            Self::Month => "month",
        }
    }

    /// The maximum anchor. The minimum is 1.
    #[inline]
    pub fn max_anchor(self) -> u8 {
        match self {
            Self::Day => 1,
            Self::Week => 7,
            Self::Month => 31,
        }
    }

    /// The maximum length of a period, including a daylight saving time transition.
    #[inline]
    pub fn max_length(self) -> Millis {
        Millis::from(self.max_anchor()) * DAY + 2 * HOUR
    }
}

/// The periods of one unit in one time zone.
#[derive(Debug)]
pub struct Schedule {
    unit: CalendarUnit,
    time_zone: TimeZone,
    /// For each anchor, the most recently requested period as `start << 32 | end`, in minutes.
    cached_periods: [AtomicU64; 32],
}

impl PartialEq for Schedule {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Schedule {}

impl Schedule {
    /// Returns the interned schedule for `unit` and `time_zone`. It is never freed, so that `Rule`
    /// can be `Copy`.
    pub fn intern(unit: CalendarUnit, time_zone: TimeZone) -> &'static Self {
        static SCHEDULES: Mutex<Vec<&'static Schedule>> = Mutex::new(Vec::new());
        let mut schedules = SCHEDULES
            .lock()
            .unwrap_or_else(|poisoned| poisoned.into_inner());
        let is_match = |schedule: &&&Self| schedule.unit == unit && schedule.time_zone == time_zone;
        if let Some(schedule) = schedules.iter().find(is_match) {
            return schedule;
        }
        let schedule = Box::leak(Box::new(Self {
            unit,
            time_zone,
            cached_periods: Default::default(),
        }));
        schedules.push(schedule);
        schedule
    }

    #[inline]
    pub fn unit(&self) -> CalendarUnit {
        self.unit
    }

    /// Returns the period that contains `now`, from the cache if possible.
    #[inline(always)]
    pub(super) fn get_period(&self, anchor: u8, now: Millis) -> Range<Millis> {
        let cache_entry = &self.cached_periods[usize::from(anchor % 32)];
        let minutes = cache_entry.load(Relaxed);
        let period = (minutes >> 32) * MINUTE..(minutes as u32 as Millis) * MINUTE;
        if period.contains(&now) {
            return period;
        }
        let period = self.compute_period(anchor, now);
        cache_entry.store(
            (period.start / MINUTE) << 32 | (period.end / MINUTE),
            Relaxed,
        );
        period
    }

    /// Like [`Self::get_period`], but bypasses the cache, which keeps the current period.
    #[cold]
    pub(super) fn compute_period(&self, anchor: u8, now: Millis) -> Range<Millis> {
        let now = now.min(MAX_TIME);
        let today = self.to_local_date(now);
        // If the clock is set back across midnight, `today` can belong to a period that has ended.
        let period_starts = [-1, 0, 1, 2].map(|period_offset| {
            self.compute_day_start(self.compute_first_day(today, anchor, period_offset))
        });
        let mut periods = period_starts
            .array_windows()
            .map(|&[start, end]| start..end);
        let current_period = periods.find(|period| now < period.end);
        current_period.expect("a period that ends after today")
    }

    /// Returns the time that is one day, week or month after `time`.
    pub(super) fn add_period(&self, time: Millis) -> Millis {
        let date = self.to_local_date(time.min(MAX_TIME));
        let day_count = match self.unit {
            CalendarUnit::Month => date.days_in_month() as u8,
            CalendarUnit::Day | CalendarUnit::Week => self.unit.max_anchor(),
        };
        time + Millis::from(day_count) * DAY
    }

    /// Returns the anchor whose periods start on the local date of `time`.
    pub(super) fn compute_anchor(&self, time: Millis) -> u8 {
        let date = self.to_local_date(time.min(MAX_TIME));
        match self.unit {
            CalendarUnit::Day => 1,
            CalendarUnit::Week => date.weekday().to_monday_one_offset() as u8,
            CalendarUnit::Month => date.day() as u8,
        }
    }

    fn to_local_date(&self, time: Millis) -> Date {
        let instant = Timestamp::from_millisecond(time as i64).expect("a time before 2201");
        self.time_zone.to_datetime(instant).date()
    }

    /// Returns the `anchor` date in the day, week or month that is `period_offset` periods after
    /// that of `today`.
    fn compute_first_day(&self, today: Date, anchor: u8, period_offset: i32) -> Date {
        match self.unit {
            CalendarUnit::Day => today.saturating_add(period_offset.days()),
            CalendarUnit::Week => {
                let weekday = i32::from(today.weekday().to_monday_one_offset());
                today.saturating_add((7 * period_offset + i32::from(anchor) - weekday).days())
            }
            CalendarUnit::Month => {
                let first = today
                    .first_of_month()
                    .saturating_add(period_offset.months());
                let day = i32::from(anchor).min(first.days_in_month().into());
                first.saturating_add((day - 1).days())
            }
        }
    }

    /// Returns the first midnight of `day`, or the transition time if the clock skips midnight.
    fn compute_day_start(&self, day: Date) -> Millis {
        let midnight = self.time_zone.to_timestamp(day.at(0, 0, 0, 0));
        let millis = midnight.expect("a date before 2201").as_millisecond();
        (millis.max(0) as Millis).next_multiple_of(MINUTE)
    }
}
