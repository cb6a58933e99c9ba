//! Parses a zone's `redis=`, `slack=`, `fallback=` and `fallback_burst=` parameters.

use super::{ConfigError, Param, Params, Rate, Tier};
use crate::limiter::{Bucket, MINUTE, RuleKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FallbackSpec {
    Auto,
    Rate { rate: Rate, burst: Option<u32> },
    Allow,
    Deny,
}

/// The Redis settings of a zone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SharingSpec {
    pub redis: String,
    /// `slack=` in basis points of the limit, or `None` for the default.
    slack: Option<u32>,
    pub fallback: FallbackSpec,
}

const BASIS_POINTS_PER_PERCENT: u32 = 100;

impl SharingSpec {
    /// Returns the share of the limit that the fleet may admit before it syncs with Redis, in basis
    /// points.
    pub fn slack(&self, tier: Tier, kind: RuleKind) -> u32 {
        // Batching in Redis uses another 2% of a window's error bound.
        let percent = match kind {
            RuleKind::Window { .. } if tier == Tier::Origin => 0,
            RuleKind::Window { length } if length <= MINUTE => 3,
            RuleKind::Window { .. } => 8,
            RuleKind::Bucket | RuleKind::Slots | RuleKind::Calendar { .. } => 0,
        };
        self.slack.unwrap_or(percent * BASIS_POINTS_PER_PERCENT)
    }

    /// Whether `slack=` or `fallback=` has a value that is valid only for a quota or a rate.
    pub(super) fn requires_time_based_limit(&self) -> bool {
        let has_slack = self.slack.is_some_and(|slack| slack > 0);
        has_slack || matches!(self.fallback, FallbackSpec::Rate { .. })
    }

    /// Consumes the Redis parameters from `params`. Returns `None` if `redis=` is absent.
    pub(super) fn parse(params: &mut Params) -> Result<Option<Self>, ConfigError> {
        let [redis, slack, fallback, burst] = ["redis=", "slack=", "fallback=", "fallback_burst="]
            .map(|name| params.take_param(name));
        let (redis, slack, fallback, burst) = (redis?, slack?, fallback?, burst?);
        let Some(redis) = redis else {
            return match slack.or(fallback).or(burst) {
                Some(param) => Err(ConfigError::conflict(
                    format_args!("\"{}\" is for a zone in Redis", param.argument),
                    "add redis=NAME",
                )),
                None => Ok(None),
            };
        };
        let fallback = match fallback.map(|fallback| (fallback, fallback.value)) {
            None | Some((_, "auto")) => FallbackSpec::Auto,
            Some((_, "allow")) => FallbackSpec::Allow,
            Some((_, "deny")) => FallbackSpec::Deny,
            Some((rate, _)) => FallbackSpec::Rate {
                rate: rate.parse_rate().map_err(|_| {
                    rate.create_invalid_value_error("auto, allow, deny or a rate such as 25r/s")
                })?,
                burst: burst
                    .map(|burst| burst.parse_u32(0..=Bucket::MAX_BURST))
                    .transpose()?,
            },
        };
        if let Some(burst) = burst.filter(|_| !matches!(fallback, FallbackSpec::Rate { .. })) {
            return Err(ConfigError::conflict(
                format_args!("\"{}\" requires a rate in fallback=", burst.argument),
                "add one, as in fallback=25r/s",
            ));
        }
        Ok(Some(Self {
            redis: redis
                .require_non_empty("the name of an origin_limit_redis")?
                .to_owned(),
            slack: slack.map(parse_slack).transpose()?,
            fallback,
        }))
    }
}

/// Parses `slack=` into basis points. `%` is required except for 0, so that the value cannot be
/// mistaken for a request count.
fn parse_slack(slack: Param) -> Result<u32, ConfigError> {
    let number = slack
        .value
        .strip_suffix('%')
        .or((slack.value == "0").then_some("0"));
    let percent =
        number.and_then(|number| Param::positional(number).parse_decimal(0.0..=50.0).ok());
    let percent = percent.ok_or_else(|| {
        slack.create_invalid_value_error("0, or a percentage up to 50%, such as 2.5%")
    })?;
    Ok((percent * f64::from(BASIS_POINTS_PER_PERCENT)).round() as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defaults_to_slack_only_for_edge_quotas() {
        let (minute, hour) = (
            RuleKind::Window { length: MINUTE },
            RuleKind::Window {
                length: 60 * MINUTE,
            },
        );
        for (parameter, tier, kind, expected) in [
            ("fallback=auto", Tier::Edge, minute, 300),
            ("fallback=auto", Tier::Edge, hour, 800),
            ("fallback=auto", Tier::Origin, minute, 0),
            ("fallback=auto", Tier::Edge, RuleKind::Bucket, 0),
            ("slack=0", Tier::Edge, minute, 0),
            ("slack=2.5%", Tier::Origin, hour, 250),
        ] {
            let sharing = SharingSpec::parse(&mut Params::new(&["redis=main", parameter]));
            assert_eq!(
                sharing.unwrap().unwrap().slack(tier, kind),
                expected,
                "{parameter}"
            );
        }
    }
}
