//! Parses the limit of an `origin_limit_zone`: a quota, a rate, a concurrency or a bandwidth.

use jiff::tz::{TimeZone, TimeZoneDatabase};

use super::bandwidth::parse_bytes_per_second;
use super::{ConfigError, Param, Params, Rate};
use crate::limiter::pacing::Bandwidth;
use crate::limiter::{Bucket, Calendar, CalendarUnit, Rule, SECOND, Schedule, Slots, Window};

/// A zone's limit. In a zone with plans, it is the default plan.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ZoneLimit {
    Quota(Rate),
    Calendar(Calendar),
    Rate(Rate),
    Concurrency(u32),
    Bandwidth(Bandwidth),
}

/// The variables that set the plan and the anchor for each key.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct PerKeyVariables {
    pub plan: Option<String>,
    pub anchor: Option<String>,
}

impl ZoneLimit {
    /// Consumes the limit parameters from `params`. The limit is `None` if none is given, as in a
    /// zone that derives it from `guards=`.
    pub(super) fn parse(
        params: &mut Params,
    ) -> Result<(Option<Self>, PerKeyVariables), ConfigError> {
        let [
            quota,
            window,
            period,
            timezone,
            anchor,
            rate,
            concurrency,
            bandwidth,
            default,
        ] = [
            "quota=",
            "window=",
            "period=",
            "timezone=",
            "anchor=",
            "rate=",
            "concurrency=",
            "bandwidth=",
            "default=",
        ]
        .map(|name| params.take_param(name));
        let (quota, rate, concurrency, default) = (quota?, rate?, concurrency?, default?);
        let (window, period, timezone, anchor) = (window?, period?, timezone?, anchor?);

        let bandwidth = bandwidth?;
        let mut limit_params = [quota, rate, concurrency, bandwidth].into_iter().flatten();
        let (limit, second) = (limit_params.next(), limit_params.next());
        if let Some((first, second)) = limit.zip(second).or(window.zip(period)) {
            return Err(ConfigError::conflict(
                format_args!(
                    "\"{}\" and \"{}\" are two limits",
                    first.argument, second.argument
                ),
                "give each a zone of its own",
            ));
        }
        if let Some(orphan_param) = window.or(period).filter(|_| quota.is_none()) {
            return Err(orphan_param.create_missing_dependency_error("quota="));
        }
        if let Some(orphan_param) = timezone.or(anchor).filter(|_| period.is_none()) {
            return Err(orphan_param.create_missing_dependency_error("period="));
        }

        let plan = limit.filter(|limit| limit.has_variable());
        let amount = match (plan, default) {
            (Some(plan), None) if rate.is_some() => {
                return Err(plan.create_missing_dependency_error("default=RATE"));
            }
            (Some(plan), None) if bandwidth.is_some() => {
                return Err(plan.create_missing_dependency_error("default=SIZE"));
            }
            (Some(plan), None) => return Err(plan.create_missing_dependency_error("default=N")),
            (None, Some(default)) => {
                return Err(default.create_missing_dependency_error(
                    "a $variable in quota=, rate=, concurrency= or bandwidth=",
                ));
            }
            (Some(_), Some(_)) | (None, None) => default.or(limit),
        };
        let (Some(limit), Some(amount)) = (limit, amount) else {
            return Ok(Default::default());
        };
        // With plans, `default=0` is allowed, and refuses every key that has no plan.
        let min_amount = u32::from(plan.is_none());
        let limit = if let Some(period) = period {
            let quota = amount.parse_u64(min_amount.into()..=Calendar::MAX_LIMIT)?;
            Self::Calendar(parse_calendar(quota, period, timezone, anchor)?)
        } else if quota.is_some() {
            Self::Quota(parse_quota(limit, amount, min_amount, window)?)
        } else if rate.is_some() {
            Self::Rate(parse_rate(amount, min_amount)?)
        } else if bandwidth.is_some() {
            Self::Bandwidth(Bandwidth::new(parse_bytes_per_second(amount)?, None))
        } else {
            Self::Concurrency(amount.parse_u32(min_amount..=Slots::MAX_LIMIT)?)
        };
        let [plan, anchor] = [plan, anchor.filter(|anchor| anchor.has_variable())]
            .map(|variable| variable.map(|variable| variable.value.to_owned()));
        Ok((Some(limit), PerKeyVariables { plan, anchor }))
    }

    pub(super) fn to_rule(self, has_plans: bool) -> Rule {
        match self {
            Self::Quota(quota) => Rule::Window(quota.to_window()),
            Self::Calendar(calendar) => Rule::Calendar(calendar),
            Self::Rate(rate) => {
                let rule = Rule::Bucket(Bucket::new(rate.requests.into(), rate.period));
                rule.with_plan(has_plans.then(|| rate.requests_per_day()))
            }
            Self::Bandwidth(bandwidth) => bandwidth.to_burst_rule(),
            Self::Concurrency(limit) => Rule::Slots(Slots::new(limit)),
        }
    }
}

fn parse_quota(
    quota: Param,
    amount: Param,
    min_amount: u32,
    window: Option<Param>,
) -> Result<Rate, ConfigError> {
    if quota.value.contains('/') && !quota.has_variable() {
        return match window {
            None => quota.parse_rate(),
            Some(window) => Err(ConfigError::conflict(
                format_args!("\"{}\" has its own window", quota.argument),
                format_args!("remove \"{}\"", window.argument),
            )),
        };
    }
    let requests = amount.parse_u32(min_amount..=Window::MAX_LIMIT)?;
    let window = window.ok_or_else(|| {
        quota.create_missing_dependency_error("window=TIME or period=day|week|month")
    })?;
    let period = window.parse_duration(Window::MIN_LENGTH..=Window::MAX_LENGTH)?;
    Ok(Rate { requests, period })
}

fn parse_rate(rate: Param, min_amount: u32) -> Result<Rate, ConfigError> {
    // As in `limit_req`, a number without a unit means requests per second.
    let per_second = rate
        .parse_u32(min_amount..=Window::MAX_LIMIT)
        .map(|requests| Rate {
            requests,
            period: SECOND,
        });
    per_second.or_else(|_| rate.parse_rate())
}

fn parse_calendar(
    quota: u64,
    period: Param,
    timezone: Option<Param>,
    anchor: Option<Param>,
) -> Result<Calendar, ConfigError> {
    let unit = period.parse_choice(&CalendarUnit::ALL.map(|unit| (unit.name(), unit)))?;
    let time_zone = timezone.map_or(Ok(TimeZone::UTC), |name| {
        parse_time_zone(name, jiff::tz::db())
    })?;
    let day = match anchor {
        Some(anchor) if unit == CalendarUnit::Day => {
            return Err(anchor.create_missing_dependency_error("period=week or period=month"));
        }
        Some(anchor) if !anchor.has_variable() => anchor.parse_u32(1..=unit.max_anchor().into())?,
        Some(_) | None => 1,
    };
    let calendar = Calendar::new(quota, Schedule::intern(unit, time_zone));
    Ok(match anchor.is_some_and(|anchor| anchor.has_variable()) {
        true => calendar.without_anchor(),
        false => calendar.with_anchor(day as u8),
    })
}

fn parse_time_zone(name: Param, database: &TimeZoneDatabase) -> Result<TimeZone, ConfigError> {
    match database.get(name.value) {
        Ok(time_zone) if !time_zone.is_unknown() => Ok(time_zone),
        _ if name.value.eq_ignore_ascii_case("UTC") => Ok(TimeZone::UTC),
        _ if database.is_definitively_empty() => Err(ConfigError::conflict(
            format_args!(
                "\"{}\" needs time zone data, and this machine has none",
                name.argument
            ),
            "install the tzdata package",
        )),
        _ => Err(name.create_invalid_value_error(
            "an IANA time zone that this machine's tzdata has, such as Europe/Berlin",
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn accepts_only_utc_and_names_tzdata_when_database_is_empty() {
        let parse = |name| parse_time_zone(Param::positional(name), &TimeZoneDatabase::none());
        assert_eq!(parse("UTC").ok(), Some(TimeZone::UTC));
        let error = parse("Europe/Berlin").unwrap_err().to_string();
        assert!(error.contains("Europe/Berlin") && error.contains("install the tzdata"));
    }
}
