//! `Rule`: a limit of any kind.

use super::bucket::Bucket;
use super::calendar::{Calendar, CalendarUnit};
use super::permits::{Permits, saturate_to_u32};
use super::slots::Slots;
use super::time::{DAY, Millis};
use super::window::Window;

/// The algorithm of a zone. State that was stored under one kind is invalid under another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RuleKind {
    Window { length: Millis },
    Bucket,
    Slots,
    Calendar { unit: CalendarUnit },
}

impl RuleKind {
    /// Whether usage counts for a day or more, so that no configuration change may drop it silently.
    pub fn is_long_lived(self) -> bool {
        matches!(self, Self::Calendar { .. } | Self::Window { length: DAY.. })
    }
}

/// A limit. It is an argument of every call, so it may differ between keys and change over time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
// A word-sized discriminant is fast to load, and lets a rule be copied in whole words.
#[repr(u64)]
pub enum Rule {
    Window(Window),
    Bucket(Bucket),
    Slots(Slots),
    Calendar(Calendar),
}

/// Evaluates `$body` with `$algorithm` bound to the algorithm of `$rule`, monomorphized per kind.
macro_rules! with_algorithm {
    ($rule:expr, $algorithm:ident => $body:expr) => {
        match $rule {
            Rule::Window($algorithm) => $body,
            Rule::Bucket($algorithm) => $body,
            Rule::Slots($algorithm) => $body,
            Rule::Calendar(_) => $crate::limiter::rule::reject_calendar(),
        }
    };
}
pub(super) use with_algorithm;

#[cold]
pub(super) fn reject_calendar() -> ! {
    unreachable!("a calendar quota is counted in billing::Rows, not in the usage table")
}

impl Rule {
    /// Panics unless this is the rule of a billing zone.
    #[inline(always)]
    pub fn expect_calendar(&self) -> &Calendar {
        match self {
            Self::Calendar(calendar) => calendar,
            _ => unreachable!("a billing zone has a calendar rule"),
        }
    }

    /// Whether this is the `unlimited` plan of a billing zone, which counts but never refuses.
    #[inline]
    pub fn is_unlimited(&self) -> bool {
        matches!(self, Self::Calendar(calendar) if calendar.is_unlimited())
    }

    #[inline]
    pub fn kind(&self) -> RuleKind {
        match self {
            Self::Window(window) => RuleKind::Window {
                length: window.length(),
            },
            Self::Bucket(_) => RuleKind::Bucket,
            Self::Slots(_) => RuleKind::Slots,
            Self::Calendar(calendar) => RuleKind::Calendar {
                unit: calendar.unit(),
            },
        }
    }

    /// The number of permits that a key with no usage may acquire at once.
    #[inline]
    pub fn capacity(&self) -> Permits {
        match self {
            Self::Window(window) => window.limit().into(),
            Self::Bucket(bucket) => bucket.capacity(),
            Self::Slots(slots) => slots.limit().into(),
            Self::Calendar(calendar) => calendar.limit(),
        }
    }

    /// The largest cost that this rule admits for a key without usage or credit.
    #[inline]
    pub fn ceiling(&self) -> Permits {
        match self {
            Self::Calendar(calendar) => calendar.ceiling(),
            _ => self.capacity(),
        }
    }

    /// The largest cost that a rule of this kind can admit.
    #[inline]
    pub fn max_cost(&self) -> Permits {
        match self {
            Self::Window(_) => Window::MAX_LIMIT.into(),
            Self::Bucket(_) => Bucket::MAX_BURST.into(),
            Self::Slots(_) => Slots::MAX_LIMIT.into(),
            Self::Calendar(_) => Calendar::MAX_LIMIT,
        }
    }

    /// Returns this rule with its limit replaced by `plan`, if any: a quota, a slot count, or a
    /// bucket's requests per day. `Some(0)` refuses every request.
    #[inline]
    pub fn with_plan(&self, plan: Option<Permits>) -> Self {
        let Some(plan) = plan else { return *self };
        match self {
            Self::Window(window) => Self::Window(window.with_limit(saturate_to_u32(plan))),
            Self::Bucket(bucket) => Self::Bucket(bucket.with_plan(plan)),
            Self::Slots(_) => Self::Slots(Slots::new(saturate_to_u32(plan))),
            Self::Calendar(calendar) => Self::Calendar(calendar.with_limit(plan)),
        }
    }

    /// Returns a calendar rule whose periods start on `day`. Other kinds are returned unchanged.
    #[inline]
    pub fn with_anchor(&self, day: u8) -> Self {
        match self {
            Self::Calendar(calendar) => Self::Calendar(calendar.with_anchor(day)),
            Self::Window(_) | Self::Bucket(_) | Self::Slots(_) => *self,
        }
    }

    /// Returns this rule with its quota, rate or slot count multiplied by `factor`. A nonzero limit
    /// stays at least 1.
    pub fn with_scale(&self, factor: f64) -> Self {
        let scale = |limit: u64| ((limit as f64 * factor).round() as u64).max(limit.min(1));
        match self {
            Self::Bucket(bucket) => {
                Self::Bucket(bucket.with_daily_rate(scale(bucket.daily_rate())))
            }
            Self::Window(_) | Self::Slots(_) | Self::Calendar(_) => {
                self.with_plan(Some(scale(self.capacity())))
            }
        }
    }
}
