//! Parses and formats numbers, durations, sizes and rates in nginx's syntax.

use std::fmt;
use std::str::FromStr;

use super::ConfigError;
use crate::limiter::{DAY, HOUR, MINUTE, Millis, SECOND, Window};

/// In descending order of duration. Suffix matching searches from the end, so `ms` matches before
/// `m`.
const TIME_UNITS: [(&str, Millis); 7] = [
    ("M", 30 * DAY),
    ("w", 7 * DAY),
    ("d", DAY),
    ("h", HOUR),
    ("m", MINUTE),
    ("s", SECOND),
    ("ms", 1),
];

pub(super) const RATE_UNITS: [(&str, Millis); 4] =
    [("s", SECOND), ("m", MINUTE), ("h", HOUR), ("d", DAY)];

/// Parses ASCII decimal digits, without sign or whitespace. Saturates at `u64::MAX`.
#[inline]
pub(super) fn parse_unsigned(text: &[u8]) -> Option<u64> {
    let append_digit = |number: u64, byte: &u8| {
        byte.is_ascii_digit().then(|| {
            number
                .saturating_mul(10)
                .saturating_add((byte - b'0').into())
        })
    };
    text.iter()
        .try_fold(0, append_digit)
        .filter(|_| !text.is_empty())
}

/// Parses a duration such as `90`, `90s`, `1m30s` or `100ms` into milliseconds.
pub(super) fn parse_duration(mut text: &str) -> Option<Millis> {
    let mut total: Millis = 0;
    loop {
        let (digits, remainder) =
            text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
        let &(suffix, unit) = match remainder {
            "" => &("", SECOND),
            _ => TIME_UNITS
                .iter()
                .rfind(|(suffix, _)| remainder.starts_with(suffix))?,
        };
        total = total.checked_add(parse_unsigned(digits.as_bytes())?.checked_mul(unit)?)?;
        text = remainder[suffix.len()..].trim_start();
        if text.is_empty() {
            return Some(total);
        }
    }
}

/// Parses a size such as `32768`, `32k`, `10m` or `1g` into bytes.
pub(super) fn parse_size(text: &str) -> Option<u64> {
    let (digits, shift) = match text.as_bytes() {
        [digits @ .., b'k' | b'K'] => (digits, 10),
        [digits @ .., b'm' | b'M'] => (digits, 20),
        [digits @ .., b'g' | b'G'] => (digits, 30),
        digits => (digits, 0),
    };
    parse_unsigned(digits)?.checked_mul(1 << shift)
}

/// Displays a duration in directive syntax: `1m`, `90s` or `100ms`.
#[derive(Clone, Copy, Debug)]
pub struct DisplayDuration(pub Millis);

impl fmt::Display for DisplayDuration {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let divides_evenly =
            |&&(_, unit): &&(&str, Millis)| unit <= DAY.min(self.0) && self.0.is_multiple_of(unit);
        let (suffix, unit) = TIME_UNITS
            .iter()
            .find(divides_evenly)
            .unwrap_or(&("s", SECOND));
        write!(f, "{}{suffix}", self.0 / unit)
    }
}

/// A number of `requests` per `period`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    pub requests: u32,
    pub period: Millis,
}

impl Rate {
    pub(super) const EXPECTED_FORMAT: &str = "1 to 100000000 requests per second, minute, hour or day, such as 10r/s, 100r/m, 1r/h or 1r/d";

    /// Returns the sliding window that admits `requests` per `period`.
    pub fn to_window(self) -> Window {
        Window::new(self.requests, self.period)
    }

    pub fn requests_per_day(self) -> u64 {
        (u64::from(self.requests) * DAY).div_ceil(self.period)
    }

    /// Scales `requests` to a period of `duration` ms.
    pub fn scale_to_period(self, duration: Millis) -> f64 {
        f64::from(self.requests) * duration as f64 / self.period as f64
    }
}

impl FromStr for Rate {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let parse = || {
            let (digits, suffix) = text.split_once("r/")?;
            let requests = u32::try_from(parse_unsigned(digits.as_bytes())?).ok()?;
            let &(_, period) = RATE_UNITS.iter().find(|&&(name, _)| name == suffix)?;
            (1..=Window::MAX_LIMIT)
                .contains(&requests)
                .then_some(Self { requests, period })
        };
        parse().ok_or_else(|| ConfigError::invalid_value(text, Self::EXPECTED_FORMAT))
    }
}

/// Formats the rate as a value of `quota=`: `100r/m`, or `100 window=10s`.
impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match RATE_UNITS.iter().find(|&&(_, unit)| unit == self.period) {
            Some((suffix, _)) => write!(f, "{}r/{suffix}", self.requests),
            None => write!(
                f,
                "{} window={}",
                self.requests,
                DisplayDuration(self.period)
            ),
        }
    }
}
