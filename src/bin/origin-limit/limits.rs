//! Parses limits given on the command line, reusing the module's directive parsers.

use std::time::Duration;

use origin_limit::config::{ConfigError, LimitSpec, Param, Rate, ZoneSpec};
use origin_limit::limiter::{CalendarUnit, DAY, HOUR, Millis, Rule};

/// Parses the value of `quota=`: `100r/m`, or `100 window=10s`.
pub fn parse_quota(text: &str) -> Result<Rate, ConfigError> {
    if text.contains("period=") {
        return Err(ConfigError::conflict(
            "a calendar quota does not limit bursts, so no edge limit follows from it",
            "give the limit per second or per minute that applies beside it",
        ));
    }
    if !text.contains("window=") {
        return text.parse();
    }
    match parse_rule(text)? {
        Rule::Window(window) => Ok(Rate {
            requests: window.limit(),
            period: window.length(),
        }),
        _ => Err(ConfigError::invalid_value(
            text,
            "a quota, such as 100r/m or \"100 window=10s\"",
        )),
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LimitKind {
    Window,
    Calendar,
    Rate,
}

/// A limit that admits `requests` in every `window`.
#[derive(Clone, Copy, Debug)]
pub struct PublishedLimit {
    pub kind: LimitKind,
    /// For a rate, `burst + 1`.
    pub requests: u64,
    /// For a calendar quota, the maximum length of a period. For a rate, the time in which a full
    /// bucket drains.
    pub window: Duration,
}

/// Parses `100r/m`, `100 window=10s`, `1000 period=month` or `rate=5r/s burst=10`.
pub fn parse_published_limit(text: &str) -> Result<PublishedLimit, ConfigError> {
    let (kind, requests, window) = match parse_rule(text)? {
        Rule::Window(window) => (
            LimitKind::Window,
            window.limit().into(),
            Duration::from_millis(window.length()),
        ),
        Rule::Bucket(bucket) => {
            let days = bucket.capacity() as f64 / bucket.daily_rate() as f64;
            (
                LimitKind::Rate,
                bucket.capacity(),
                Duration::from_millis(DAY).mul_f64(days),
            )
        }
        Rule::Calendar(calendar) => {
            let max_days = match calendar.unit() {
                CalendarUnit::Day => 1,
                CalendarUnit::Week => 7,
                CalendarUnit::Month => 31,
            };
            // The end of daylight saving time adds up to two hours.
            (
                LimitKind::Calendar,
                calendar.limit(),
                Duration::from_millis(max_days * DAY + 2 * HOUR),
            )
        }
        Rule::Slots(_) => return Err(ConfigError::invalid_value(text, "a quota or a rate")),
    };
    match requests {
        0 => Err(ConfigError::invalid_value(
            text,
            "a limit that admits requests",
        )),
        _ => Ok(PublishedLimit {
            kind,
            requests,
            window,
        }),
    }
}

/// Parses a quota, or a rate with its burst: `rate=67r/s burst=200`.
pub fn parse_rule(text: &str) -> Result<Rule, ConfigError> {
    let text = match text.starts_with(|first: char| first.is_ascii_digit()) {
        true => format!("quota={text}"),
        false => text.to_owned(),
    };
    let (mut zone_arguments, mut limit_arguments) =
        (vec!["$key", "zone=given:1m"], vec!["zone=given"]);
    for argument in text.split_whitespace() {
        match argument.split('=').next() {
            Some("burst" | "nodelay" | "delay") => limit_arguments.push(argument),
            Some("concurrency") => {
                return Err(ConfigError::invalid_value(argument, "quota= or rate="));
            }
            _ => zone_arguments.push(argument),
        }
    }
    LimitSpec::parse(&limit_arguments)?
        .build_rule(&ZoneSpec::parse(&zone_arguments)?.resolve(|_| None)?, false)
}

pub fn parse_burst_factor(text: &str) -> Result<f64, ConfigError> {
    Param::positional(text).parse_decimal(1.0..=1000.0)
}

pub fn parse_time(text: &str) -> Result<Millis, ConfigError> {
    Param::positional(text).parse_duration(1..=DAY)
}
