//! Parses plans, costs, bursts, priorities and anchors from variable values at request time.

use super::values::{self, RATE_UNITS};
use crate::limiter::queue::{Priority, Weight};
use crate::limiter::{DAY, Permits, Rule, SECOND, Window, saturate_to_u32};

/// The result of parsing a variable's value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ParsedValue<T> {
    pub value: T,
    /// False if the text is not a number or exceeds the maximum. Empty text is valid.
    pub is_valid: bool,
}

/// Parses a cost. A fraction is rounded up, and non-numeric `text` costs 1.
#[inline]
pub fn parse_cost(rule: &Rule, text: &[u8]) -> ParsedValue<Permits> {
    let ParsedValue {
        value,
        is_valid: is_usable,
    } = parse_final_cost(rule, text);
    ParsedValue {
        value: value.unwrap_or(1),
        is_valid: is_usable,
    }
}

/// Parses the value of `settle=`. Non-numeric `text` yields `None`, which keeps the reserved cost.
#[inline]
pub fn parse_final_cost(rule: &Rule, text: &[u8]) -> ParsedValue<Option<Permits>> {
    let cost = parse_number(text, f64::ceil);
    ParsedValue {
        value: cost,
        is_valid: is_valid_number(text, cost, rule.max_cost()),
    }
}

/// Parses a priority. A fraction is rounded down, and non-numeric `text` yields 0.
pub fn parse_priority(text: &[u8]) -> Priority {
    Priority::new(parse_number(text, f64::floor).unwrap_or(0))
}

/// Parses the value of `weight=`. A fraction is rounded down, and non-numeric `text` yields 1.
pub fn parse_weight(text: &[u8]) -> Weight {
    Weight::new(parse_number(text, f64::floor).unwrap_or(1))
}

/// Returns `rule` with the burst in `text`. Non-numeric `text` yields a burst of 0.
#[inline]
pub fn parse_burst(rule: &Rule, text: &[u8], delay_after: Option<u32>) -> ParsedValue<Rule> {
    let burst = parse_number(text, f64::floor);
    ParsedValue {
        value: match rule {
            Rule::Bucket(bucket) => {
                Rule::Bucket(bucket.with_burst(saturate_to_u32(burst.unwrap_or(0)), delay_after))
            }
            Rule::Window(_) | Rule::Slots(_) | Rule::Calendar(_) => *rule,
        },
        is_valid: is_valid_number(text, burst, rule.max_cost()),
    }
}

/// Returns `rule` with the plan in `text`, or `None` for `unlimited`. A fraction is rounded down,
/// and non-numeric `text` selects the default plan.
#[inline]
pub fn parse_plan(rule: &Rule, text: &[u8]) -> ParsedValue<Option<Rule>> {
    let (quota, max_value) = match rule {
        Rule::Bucket(_) => parse_daily_rate(text),
        Rule::Window(_) | Rule::Slots(_) | Rule::Calendar(_) => {
            (parse_number(text, f64::floor), rule.max_cost())
        }
    };
    if quota.is_none() && text.trim_ascii().eq_ignore_ascii_case(b"unlimited") {
        return ParsedValue {
            value: None,
            is_valid: true,
        };
    }
    ParsedValue {
        value: Some(rule.with_plan(quota.map(|quota| quota.min(max_value)))),
        is_valid: is_valid_number(text, quota, max_value),
    }
}

/// Returns `rule` with periods that start on the day in `text`. An invalid day leaves `rule` as is.
#[inline]
pub fn parse_anchor(rule: &Rule, text: &[u8]) -> ParsedValue<Rule> {
    let last_anchor_day = match rule {
        Rule::Calendar(calendar) => calendar.unit().max_anchor(),
        Rule::Window(_) | Rule::Bucket(_) | Rule::Slots(_) => 1,
    };
    let day =
        parse_number(text, f64::floor).filter(|day| (1..=last_anchor_day.into()).contains(day));
    ParsedValue {
        value: rule.with_anchor(day.unwrap_or(1) as u8),
        is_valid: is_valid_number(text, day, last_anchor_day.into()),
    }
}

/// Parses `100r/m`, or a number of requests per second. Returns the requests per day, and the
/// maximum allowed value in the same unit.
#[inline]
fn parse_daily_rate(text: &[u8]) -> (Option<Permits>, Permits) {
    let (requests, period) = match text.trim_ascii_end() {
        [requests @ .., b'r', b'/', unit] => {
            let unit = RATE_UNITS
                .iter()
                .find(|(name, _)| name.as_bytes() == [*unit]);
            unit.map_or((text, SECOND), |&(_, period)| (requests, period))
        }
        _ => (text, SECOND),
    };
    let periods_per_day = DAY / period;
    let per_day = match values::parse_unsigned(requests) {
        Some(requests) => Some(requests.saturating_mul(periods_per_day)),
        None => {
            parse_decimal(requests).map(|requests| (requests * periods_per_day as f64) as Permits)
        }
    };
    (per_day, Permits::from(Window::MAX_LIMIT) * periods_per_day)
}

#[inline]
fn is_valid_number(text: &[u8], number: Option<Permits>, max_value: Permits) -> bool {
    number.map_or_else(
        || text.trim_ascii().is_empty(),
        |number| number <= max_value,
    )
}

/// Parses `1000`, `1000.0`, `1e3` or `+5`, ignoring surrounding whitespace.
#[inline]
pub(super) fn parse_number(text: &[u8], round: fn(f64) -> f64) -> Option<Permits> {
    values::parse_unsigned(text)
        .or_else(|| parse_decimal(text).map(|number| round(number) as Permits))
}

fn parse_decimal(text: &[u8]) -> Option<f64> {
    let number: f64 = str::from_utf8(text.trim_ascii()).ok()?.parse().ok()?;
    (number.is_finite() && number >= 0.0).then_some(number)
}
