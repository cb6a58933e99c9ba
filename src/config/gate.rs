//! Parses the directives that are valid only in an `upstream` block.

use ureq::http::{HeaderName, Uri};

use super::{ConfigError, LimitSpec, Param, Params};
use crate::limiter::adaptive::{AdaptivePolicy, LatencyBound};
use crate::limiter::queue::FairBy;
use crate::limiter::{DAY, HOUR, MINUTE, Millis, SECOND};

/// The arguments of `origin_limit_queue`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QueueSpec {
    pub capacity: u32,
    pub timeout: Millis,
    pub priority: Option<String>,
    /// The `fair=` expression. Each of its distinct values is a tenant.
    pub fair: Option<String>,
    /// `None` if tenants are served round-robin: by requests, and without `weight=`.
    pub fair_by: Option<FairBy>,
    pub weight: Option<String>,
}

impl QueueSpec {
    pub fn parse(arguments: &[&str]) -> Result<Self, ConfigError> {
        let (capacity, arguments) = arguments.split_first().unwrap_or((&"", arguments));
        let capacity = Param::positional(capacity).parse_u32(1..=1_000_000)?;
        let mut params = Params::new(arguments);
        let timeout = params.take_param("timeout=")?;
        let (priority, fair) = (params.take_param("priority=")?, params.take_param("fair=")?);
        let (fair_by, weight) = (
            params.take_param("fair_by=")?,
            params.take_param("weight=")?,
        );
        params.check_consumed()?;
        if let (None, Some(param)) = (fair, fair_by.or(weight)) {
            return Err(param.create_missing_dependency_error("fair="));
        }
        let choices = [
            ("requests", FairBy::Requests),
            ("time", FairBy::Time),
            ("cost", FairBy::Cost),
        ];
        let fair_by = fair_by.map_or(Ok(FairBy::Requests), |param| param.parse_choice(&choices))?;
        Ok(Self {
            capacity,
            timeout: timeout.map_or(Ok(2 * SECOND), |timeout| timeout.parse_duration(1..=HOUR))?,
            priority: require_variable(priority, "priority=$is_paid")?,
            fair: require_variable(fair, "fair=$http_x_tenant")?,
            fair_by: (fair_by != FairBy::Requests || weight.is_some()).then_some(fair_by),
            weight: require_variable(weight, "weight=$plan_weight")?,
        })
    }
}

/// Returns the value of `param`, which must contain a variable. The error message shows `example`.
fn require_variable(param: Option<Param>, example: &str) -> Result<Option<String>, ConfigError> {
    match param {
        Some(constant) if !constant.value.contains('$') => {
            Err(constant.create_invalid_value_error(format_args!("a variable, as in {example}")))
        }
        _ => Ok(param.map(|param| param.value.to_owned())),
    }
}

/// The arguments of `origin_limit_backoff`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BackoffSpec {
    pub zone: String,
    pub max: Millis,
}

impl BackoffSpec {
    pub fn parse(arguments: &[&str]) -> Result<Self, ConfigError> {
        let mut params = Params::new(arguments);
        let (zone, max) = (params.take_param("zone=")?, params.take_param("max=")?);
        params.check_consumed()?;
        let zone = zone.ok_or_else(|| ConfigError::conflict("no zone=", "add zone=NAME"))?;
        Ok(Self {
            zone: zone.value.to_owned(),
            max: max.map_or(Ok(MINUTE), |max| max.parse_duration(1..=DAY))?,
        })
    }
}

/// The argument of `origin_limit_stale`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum StalePolicy {
    /// Serves a stale cache entry whenever nginx would serve it on an upstream error.
    #[default]
    FollowProxyCacheUseStale,
    MaxAge(Millis),
    Off,
}

impl StalePolicy {
    pub fn parse(word: &str) -> Result<Self, ConfigError> {
        match (
            word,
            Param::positional(word).parse_duration(SECOND..=3650 * DAY),
        ) {
            ("off", _) => Ok(Self::Off),
            (_, Ok(time)) => Ok(Self::MaxAge(time)),
            _ => Err(ConfigError::invalid_value(
                word,
                "a time from 1s to 3650d, or off",
            )),
        }
    }

    /// Whether a cache entry that expired `stale_age` ms ago may be served.
    pub fn allows_stale_entry(self, stale_age: Millis, is_served_on_error: bool) -> bool {
        match self {
            Self::FollowProxyCacheUseStale => is_served_on_error,
            Self::MaxAge(time) => stale_age <= time,
            Self::Off => false,
        }
    }
}

/// The arguments of `origin_limit_retry`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RetrySpec {
    pub limit: LimitSpec,
    /// The `if=` expression, which marks a first attempt as a hedged request.
    pub condition: Option<String>,
}

impl RetrySpec {
    pub fn parse(arguments: &[&str]) -> Result<Self, ConfigError> {
        let mut params = Params::new(arguments);
        let (zone, burst) = (params.take_param("zone=")?, params.take_param("burst=")?);
        let condition = params.take_param("if=")?;
        params.check_consumed()?;
        let condition = require_variable(condition, "if=$http_x_hedged")?;
        // A retry is already delayed, so `burst=` always implies `nodelay`.
        let (zone, burst) = (
            zone.map(|zone| zone.argument),
            burst.map(|burst| burst.argument),
        );
        let arguments: Vec<_> = [zone, burst, burst.and(Some("nodelay"))]
            .into_iter()
            .flatten()
            .collect();
        Ok(Self {
            limit: LimitSpec::parse(&arguments)?,
            condition,
        })
    }
}

/// The encoding of the load in a probe's response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoadFormat {
    Text,
    /// A single byte, where 255 is full load.
    Byte,
}

impl LoadFormat {
    /// Parses `bytes` as a load from 0 to 1. Larger values are clamped to 1.
    pub fn parse_load(self, bytes: &[u8]) -> Option<f64> {
        match (self, bytes) {
            (Self::Byte, [byte]) => Some(f64::from(*byte) / 255.0),
            (Self::Byte, _) => None,
            (Self::Text, _) => {
                let load: f64 = str::from_utf8(bytes).ok()?.trim().parse().ok()?;
                (load.is_finite() && load >= 0.0).then(|| load.min(1.0))
            }
        }
    }
}

/// The source of the backend's load signal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LoadSource {
    Header(String),
    Probe(Uri, LoadFormat),
}

/// The arguments of `origin_limit_adaptive`.
#[derive(Clone, Debug, PartialEq)]
pub struct AdaptiveSpec {
    pub zone: String,
    pub policy: AdaptivePolicy,
    pub load: Option<LoadSource>,
}

impl AdaptiveSpec {
    pub fn parse(arguments: &[&str]) -> Result<Self, ConfigError> {
        let mut params = Params::new(arguments);
        let zone = params.take_param("zone=")?;
        let (header, probe) = (
            params.take_param("load_header=")?,
            params.take_param("probe=")?,
        );
        let format = params.take_param("probe_format=")?;
        let (latency, errors) = (
            params.take_param("latency=")?,
            params.take_param("errors=")?,
        );
        let (min, max) = (params.take_param("min=")?, params.take_param("max=")?);
        let (low, high) = (params.take_param("low=")?, params.take_param("high=")?);
        let (interval, recover) = (
            params.take_param("interval=")?,
            params.take_param("recover=")?,
        );
        params.check_consumed()?;

        let zone = zone.ok_or_else(|| ConfigError::conflict("no zone=", "add zone=NAME"))?;
        let load = parse_load_source(header, probe, format)?;
        if load.is_none() && latency.or(errors).is_none() {
            let fix = "add load_header=, probe=, latency= or errors=";
            return Err(ConfigError::conflict("no signal to adapt to", fix));
        }
        if let (None, Some(threshold)) = (&load, low.or(high)) {
            let problem = format_args!("\"{}\" has no load to compare", threshold.argument);
            return Err(ConfigError::conflict(problem, "add load_header= or probe="));
        }

        let default = AdaptivePolicy::default();
        let parse_fraction = |param: Param| param.parse_decimal(0.0..=1.0);
        let policy = AdaptivePolicy {
            min: min.map_or(Ok(default.min), |min| parse_percentage(min, 0.1, 100.0))?,
            max: max.map_or(Ok(default.max), |max| parse_percentage(max, 0.1, 100.0))?,
            low: low.map_or(Ok(default.low), parse_fraction)?,
            high: high.map_or(Ok(default.high), parse_fraction)?,
            interval_ms: interval.map_or(Ok(default.interval_ms), |time| {
                time.parse_duration(50..=HOUR)
            })?,
            recover_ms: recover
                .map_or(Ok(default.recover_ms), |time| time.parse_duration(0..=DAY))?,
            latency: latency.map(parse_latency_bound).transpose()?,
            errors: errors
                .map(|errors| parse_percentage(errors, 0.0, 99.0))
                .transpose()?,
        };
        if policy.min > policy.max {
            let (min, max) = (policy.min * 100.0, policy.max * 100.0);
            let problem = format_args!("min={min:.1}% is above max={max:.1}%");
            return Err(ConfigError::conflict(problem, "lower min="));
        }
        if policy.low > policy.high || policy.low == 0.0 {
            let problem = format_args!("low={} does not suit high={}", policy.low, policy.high);
            return Err(ConfigError::conflict(
                problem,
                "set low= above 0 and up to high=",
            ));
        }
        Ok(Self {
            zone: zone.value.to_owned(),
            policy,
            load,
        })
    }
}

fn parse_latency_bound(param: Param) -> Result<LatencyBound, ConfigError> {
    let bound = match param.value.strip_suffix('x') {
        Some(value) => {
            (Param { value, ..param }.parse_decimal(1.2..=100.0)).map(LatencyBound::Multiple)
        }
        None => param.parse_duration(1..=HOUR).map(LatencyBound::Fixed),
    };
    bound.map_err(|_| {
        param.create_invalid_value_error("a time from 1ms to 1h, or a multiple from 1.2x to 100x")
    })
}

/// Parses a percentage in `min_percent..=max_percent`, and returns it as a fraction of 1.
fn parse_percentage(param: Param, min_percent: f64, max_percent: f64) -> Result<f64, ConfigError> {
    let percent = param
        .value
        .strip_suffix('%')
        .and_then(|text| text.parse::<f64>().ok());
    (percent.filter(|percent| (min_percent..=max_percent).contains(percent)))
        .map(|percent| percent / 100.0)
        .ok_or_else(|| {
            param.create_invalid_value_error(format_args!(
                "a percentage from {min_percent}% to {max_percent}%"
            ))
        })
}

fn parse_load_source(
    header: Option<Param>,
    probe: Option<Param>,
    format: Option<Param>,
) -> Result<Option<LoadSource>, ConfigError> {
    match (header, probe, format) {
        (Some(_), Some(_), _) => Err(ConfigError::conflict(
            "load_header= and probe= both give the load",
            "keep one",
        )),
        (_, None, Some(format)) => {
            let problem = format_args!("\"{}\" has no probe", format.argument);
            Err(ConfigError::conflict(problem, "add probe=URL"))
        }
        (Some(header), None, None) => {
            match header.value.parse::<HeaderName>() {
                Ok(name) => Ok(Some(LoadSource::Header(name.to_string()))),
                Err(_) => Err(header
                    .create_invalid_value_error("the name of a header, such as X-Origin-Load")),
            }
        }
        (None, Some(probe), _) => {
            let is_http_url = |url: &Uri| matches!(url.scheme_str(), Some("http" | "https"));
            let url = (probe.value.parse().ok())
                .filter(|url| is_http_url(url) && !probe.value.contains('$'))
                .ok_or_else(|| {
                    probe.create_invalid_value_error("an http:// or https:// URL without variables")
                })?;
            let formats = [("text", LoadFormat::Text), ("byte", LoadFormat::Byte)];
            let format =
                format.map_or(Ok(LoadFormat::Text), |format| format.parse_choice(&formats))?;
            Ok(Some(LoadSource::Probe(url, format)))
        }
        (None, None, None) => Ok(None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_load_and_rejects_invalid_values() {
        let parse_text = |text: &str| LoadFormat::Text.parse_load(text.as_bytes());
        assert_eq!(
            [" 0.25\r\n", "1", "7"].map(parse_text),
            [0.25, 1.0, 1.0].map(Some)
        );
        assert_eq!(
            ["", "NaN", "inf", "-0.1", "0,5", "<html>"].map(parse_text),
            [None; 6]
        );
        assert_eq!(LoadFormat::Byte.parse_load(&[51]), Some(0.2));
        assert_eq!(LoadFormat::Byte.parse_load(b"0.2"), None);
    }

    #[test]
    fn maps_every_adaptive_parameter_to_policy() {
        let arguments = "zone=z load_header=X-Load min=10% max=50% low=0.1 high=0.2 \
                     interval=1s recover=1m latency=80ms errors=25%";
        let spec = AdaptiveSpec::parse(&arguments.split(' ').collect::<Vec<_>>()).unwrap();
        let policy = AdaptivePolicy {
            min: 0.1,
            max: 0.5,
            low: 0.1,
            high: 0.2,
            interval_ms: 1000,
            recover_ms: 60_000,
            latency: Some(LatencyBound::Fixed(80)),
            errors: Some(0.25),
        };
        assert_eq!(spec.policy, policy);
        assert_eq!(spec.load, Some(LoadSource::Header("x-load".into())));
    }
}
