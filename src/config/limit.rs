//! Parses the `origin_limit` directive.

use super::{ConfigError, Direction, MeterSpec, PacingSpec, Param, Params, ResolvedZone, values};
use crate::limiter::pacing::Bandwidth;
use crate::limiter::{Bucket, Calendar, Permits, Rule};

/// The number of permits that a request consumes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cost {
    Fixed(Permits),
    Variable(String),
    /// It is read from the bodies of the request and the response.
    Metered(MeterSpec),
}

/// The arguments of one `origin_limit` directive.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LimitSpec {
    pub zone: String,
    pub cost: Cost,
    /// `meter=messages`: `cost` is charged per WebSocket message, and not for the request.
    pub counts_messages: bool,
    pub is_dry_run: bool,
    /// The unevaluated value of `settle=`. It is empty for `meter=`, which supplies the final cost.
    pub settle: Option<String>,
    /// The unevaluated value of `burst=`, if it contains a variable.
    pub burst_variable: Option<String>,
    /// A constant `burst=`: requests for a rate, and a size for a bandwidth.
    burst_argument: Option<String>,
    pub direction: Option<Direction>,
    /// The first argument that counts or delays requests, which a `bandwidth=` zone does not.
    request_argument: Option<String>,
    pub delay_after: Option<u32>,
    /// The first argument that is valid only for a `rate=` zone: `burst=`, `nodelay` or `delay=`.
    rate_only_argument: Option<String>,
}

impl LimitSpec {
    pub fn parse(arguments: &[&str]) -> Result<Self, ConfigError> {
        let mut params = Params::new(arguments);
        let zone = params.take_param("zone=")?;
        let (burst, nodelay) = (params.take_param("burst=")?, params.take_param("nodelay")?);
        let (delay, cost) = (params.take_param("delay=")?, params.take_param("cost=")?);
        let (settle, dry_run) = (params.take_param("settle=")?, params.take_param("dry_run")?);
        let (meter, cutoff) = (params.take_param("meter=")?, params.take_param("cutoff")?);
        let direction = params.take_param("direction=")?;
        params.check_consumed()?;
        let burst_variable = burst.filter(|burst| burst.has_variable());
        let request_argument = cost
            .or(settle)
            .or(meter)
            .or(nodelay)
            .or(delay)
            .or(burst_variable);
        let has_meter = meter.is_some();
        let meter = MeterSpec::parse(meter, cutoff, cost, settle)?;
        let counts_messages = has_meter && meter.is_none();

        let zone = zone.ok_or_else(|| ConfigError::conflict("no zone=", "add zone=NAME"))?;
        let delay_after = match (nodelay, delay) {
            (Some(_), Some(delay)) => {
                let problem = format_args!("\"nodelay\" contradicts \"{}\"", delay.argument);
                return Err(ConfigError::conflict(problem, "keep one"));
            }
            (Some(_), None) => None,
            (None, Some(delay)) => Some(delay.parse_u32(0..=u32::MAX)?),
            // A connection waits for each delay, so a delayed burst would be no burst.
            (None, None) if counts_messages => None,
            (None, None) => Some(0),
        };
        if let Some(constant) = settle.filter(|settle| !settle.has_variable()) {
            return Err(constant
                .create_invalid_value_error("a variable, as in settle=$upstream_http_x_tokens"));
        }
        let fixed_burst = burst.filter(|burst| !burst.has_variable());
        if let Some(burst) = fixed_burst.filter(|burst| values::parse_size(burst.value).is_none()) {
            return Err(
                burst.create_invalid_value_error("a whole number, or a size for bandwidth=")
            );
        }
        Ok(Self {
            zone: zone.value.to_owned(),
            cost: match cost {
                None => meter.map_or(Cost::Fixed(1), Cost::Metered),
                Some(cost) if cost.value.contains('$') => Cost::Variable(cost.value.to_owned()),
                Some(cost) => Cost::Fixed(cost.parse_u64(0..=Calendar::MAX_LIMIT)?),
            },
            counts_messages,
            is_dry_run: dry_run.is_some(),
            settle: (settle.map(|settle| settle.value.to_owned())).or(meter.map(|_| String::new())),
            burst_variable: burst_variable.map(|burst| burst.value.to_owned()),
            burst_argument: fixed_burst.map(|burst| burst.argument.to_owned()),
            direction: direction.map(Direction::parse).transpose()?,
            request_argument: request_argument.map(|param| param.argument.to_owned()),
            delay_after,
            rate_only_argument: burst
                .or(nodelay)
                .or(delay)
                .map(|param| param.argument.to_owned()),
        })
    }

    fn get_burst_param(&self) -> Option<Param<'_>> {
        let argument = self.burst_argument.as_deref()?;
        let value = argument.strip_prefix("burst=")?;
        Some(Param { argument, value })
    }

    /// Returns `None` unless `zone` has `bandwidth=`.
    pub fn build_pacing(&self, zone: &ResolvedZone) -> Result<Option<PacingSpec>, ConfigError> {
        let name = &self.zone;
        let problem = match (zone.bandwidth, &self.request_argument) {
            (None, _) if self.direction.is_none() => return Ok(None),
            (None, _) => format!("direction= is for bandwidth= zones, and \"{name}\" is none"),
            (Some(_), Some(word)) => {
                format!("\"{word}\" does not apply to the bandwidth= zone \"{name}\"")
            }
            (Some(bandwidth), None) => {
                let burst = self
                    .get_burst_param()
                    .and_then(|burst| values::parse_size(burst.value));
                return Ok(Some(PacingSpec {
                    direction: self.direction.unwrap_or_default(),
                    bandwidth: Bandwidth::new(bandwidth.bytes_per_second(), burst),
                }));
            }
        };
        Err(ConfigError::conflict(problem, "remove it"))
    }

    /// Returns the rule of `zone` with this directive's burst. `has_plans` skips the check of the
    /// cost against the default limit, because a key's plan may be larger.
    pub fn build_rule(&self, zone: &ResolvedZone, has_plans: bool) -> Result<Rule, ConfigError> {
        if let Some(pacing) = self.build_pacing(zone)? {
            return Ok(pacing.bandwidth.to_burst_rule());
        }
        let rule = match (zone.rule, &self.rate_only_argument) {
            (Rule::Slots(_), _) if self.counts_messages => {
                let problem = format_args!("zone \"{}\" cannot count messages", self.zone);
                return Err(ConfigError::conflict(problem, "use quota= or rate="));
            }
            (Rule::Slots(_), _) if self.settle.is_some() => {
                let problem = format_args!(
                    "zone \"{}\" has concurrency=, whose slots have no final cost",
                    self.zone
                );
                return Err(ConfigError::conflict(problem, "remove settle= or meter="));
            }
            (Rule::Bucket(_), _) if zone.guard.is_some() && self.burst_variable.is_some() => {
                let problem = format_args!(
                    "zone \"{}\" has guards=, which cannot check a burst in a variable",
                    self.zone
                );
                return Err(ConfigError::conflict(problem, "give a number"));
            }
            (Rule::Bucket(bucket), _) => {
                let burst = (self.get_burst_param())
                    .map_or(Ok(0), |burst| burst.parse_u32(0..=Bucket::MAX_BURST))?;
                if let Some(guard) = zone.guard {
                    guard.check_burst(burst + 1, |burst| format!("burst={burst}"))?;
                }
                Rule::Bucket(bucket.with_burst(burst, self.delay_after))
            }
            (_, Some(word)) => {
                return Err(ConfigError::conflict(
                    format_args!(
                        "\"{word}\" is for rate= zones, and \"{}\" is none",
                        self.zone
                    ),
                    "remove it",
                ));
            }
            (rule @ (Rule::Window(_) | Rule::Slots(_) | Rule::Calendar(_)), None) => rule,
        };
        let max_allowed_cost = if has_plans || self.burst_variable.is_some() {
            rule.max_cost()
        } else {
            rule.capacity()
        };
        match self.cost {
            Cost::Fixed(cost) if cost > max_allowed_cost => Err(ConfigError::conflict(
                format_args!("\"cost={cost}\" can never pass zone \"{}\"", self.zone),
                format_args!("lower it to {max_allowed_cost}, or raise the limit or its burst="),
            )),
            _ => Ok(rule),
        }
    }
}
