//! Parses the `origin_limit_zone` directive.

use std::path::PathBuf;

use super::billing::BillingSpec;
use super::guard::{Guard, GuardTarget};
use super::zone_limit::{PerKeyVariables, ZoneLimit};
use super::{ConfigError, Param, Params, Rate, SharingSpec, Tier, values};
use crate::limiter::bans::BanPolicy;
use crate::limiter::pacing::Bandwidth;
use crate::limiter::{Rule, Window};

const ZONE_SIZE_RANGE: std::ops::RangeInclusive<u64> = 32 << 10..=64 << 30;

#[derive(Clone, Debug, PartialEq)]
struct GuardSpec {
    target: GuardTarget,
    keys_per_ip: u32,
    burst_factor: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ZoneSpec {
    pub key: String,
    pub name: String,
    pub bytes: usize,
    /// `None` if the limit is derived from `guards=`.
    pub limit: Option<ZoneLimit>,
    pub tier: Tier,
    pub state: Option<PathBuf>,
    pub sharing: Option<SharingSpec>,
    pub ban: Option<BanPolicy>,
    pub label: Option<String>,
    pub billing: BillingSpec,
    /// Whether `empty_key=reject` is set.
    pub rejects_empty_key: bool,
    per_key: PerKeyVariables,
    guard: Option<GuardSpec>,
}

/// A zone's rule, resolved after all zones have been declared.
#[derive(Debug)]
pub struct ResolvedZone {
    pub rule: Rule,
    pub guard: Option<Guard>,
    pub warning: Option<String>,
    pub bandwidth: Option<Bandwidth>,
}

impl ZoneSpec {
    pub fn parse(arguments: &[&str]) -> Result<Self, ConfigError> {
        let Some((&key, arguments)) = arguments
            .split_first()
            .filter(|(key, _)| !key.starts_with("zone="))
        else {
            return Err(ConfigError::conflict(
                "the key is missing",
                "put it first, as in \"$origin_limit_addr zone=NAME:10m rate=10r/s\"",
            ));
        };
        let mut params = Params::new(arguments);
        let zone = params.take_param("zone=")?;
        let mut limit = ZoneLimit::parse(&mut params);
        let parsed_limit = limit.as_mut().ok().and_then(|(limit, _)| limit.as_mut());
        let billing = BillingSpec::parse(&mut params, parsed_limit);
        let guard = parse_guard(&mut params);
        let tier = params.take_param("tier=")?;
        let state = params.take_param("state=")?;
        let sharing = SharingSpec::parse(&mut params);
        let ban = super::ban::parse_ban_policy(&mut params);
        let label = params.take_param("label=")?;
        let empty_key = params.take_param("empty_key=")?;
        // Report an unknown parameter first, because a typo is the likely cause of a missing one.
        params.check_consumed()?;
        let ((limit, per_key), guard, sharing) = (limit?, guard?, sharing?);

        let zone = zone.ok_or_else(|| ConfigError::conflict("no zone=", "add zone=NAME:SIZE"))?;
        let (name, bytes) = parse_name_and_size(zone)?;
        let tiers = [("edge", Tier::Edge), ("origin", Tier::Origin)];
        let tier = tier.map_or(Ok(Tier::Edge), |tier| tier.parse_choice(&tiers))?;
        if let Some(state) = state.filter(|state| state.value.is_empty()) {
            return Err(state.create_invalid_value_error("the path of a file"));
        }
        let state = state.map(|state| state.value.into());
        let label = label
            .map(|label| label.require_non_empty("some text, such as $account"))
            .transpose()?;

        let actions = [("skip", false), ("reject", true)];
        let rejects_empty_key =
            empty_key.map_or(Ok(false), |param| param.parse_choice(&actions))?;

        let conflict = match (&limit, &guard) {
            (None, None) => Some((
                "has no limit",
                "add quota=, rate=, concurrency=, bandwidth= or guards=",
            )),
            (Some(ZoneLimit::Bandwidth(_)), _) if guard.is_some() || matches!(ban, Ok(Some(_))) => {
                Some((
                    "has bandwidth= with guards= or ban=",
                    "remove that, as a bandwidth counts no requests and refuses none",
                ))
            }
            (Some(ZoneLimit::Bandwidth(_)), _)
                if sharing
                    .as_ref()
                    .is_some_and(SharingSpec::requires_time_based_limit) =>
            {
                Some((
                    "has bandwidth= with slack= or a rate as its fallback",
                    "remove that, as both are for requests",
                ))
            }
            (Some(ZoneLimit::Concurrency(_)), Some(_)) => Some((
                "has both concurrency= and guards=",
                "guard with a zone of its own",
            )),
            (Some(ZoneLimit::Concurrency(_)), _)
                if sharing
                    .as_ref()
                    .is_some_and(SharingSpec::requires_time_based_limit) =>
            {
                Some((
                    "has concurrency= with slack= or a rate as its fallback",
                    "remove that, as slots are always asked of Redis and do not refill with time",
                ))
            }
            (Some(ZoneLimit::Calendar(_)), Some(_)) => Some((
                "has both period= and guards=",
                "guard with a zone of its own",
            )),
            (_, Some(_)) if tier == Tier::Origin => {
                Some(("has guards=, which makes an edge", "remove tier=origin"))
            }
            _ => None,
        };
        if let Some((problem, fix)) = conflict {
            return Err(ConfigError::conflict(
                format_args!("zone \"{name}\" {problem}"),
                fix,
            ));
        }
        Ok(Self {
            key: key.to_owned(),
            name,
            bytes,
            limit,
            tier,
            state,
            sharing,
            ban: ban?,
            label: label.map(str::to_owned),
            billing: billing?,
            rejects_empty_key,
            per_key,
            guard,
        })
    }

    /// Returns the variable that holds each key's limit.
    pub fn plan_variable(&self) -> Option<&str> {
        self.per_key.plan.as_deref()
    }

    /// Returns the zone's `bandwidth=`, or its `default=` in a zone with plans.
    #[inline]
    pub fn bandwidth(&self) -> Option<Bandwidth> {
        match self.limit {
            Some(ZoneLimit::Bandwidth(bandwidth)) => Some(bandwidth),
            _ => None,
        }
    }

    /// Returns the variable that holds the day on which each key's period starts.
    pub fn anchor_variable(&self) -> Option<&str> {
        self.per_key.anchor.as_deref()
    }

    /// Derives the limit from `guards=`, or validates it against that. `find_zone` looks up a zone
    /// by name.
    pub fn resolve<'a>(
        &self,
        find_zone: impl Fn(&str) -> Option<&'a ZoneSpec>,
    ) -> Result<ResolvedZone, ConfigError> {
        let guard = self
            .guard
            .as_ref()
            .map(|guard| guard.resolve(find_zone))
            .transpose()?;
        let rule = match (&self.limit, &guard) {
            (Some(limit), _) => limit.to_rule(self.plan_variable().is_some()),
            (None, Some(guard)) => Rule::Window(guard.derive_edge_limit()?.to_window()),
            (None, None) => unreachable!("parse() requires a limit or a guard"),
        };
        let warning = match (&self.limit, &guard) {
            (Some(ZoneLimit::Quota(quota)), Some(guard)) => {
                let warning = guard.check_rate("quota", *quota)?;
                let format_setting = |requests| format!("quota={}", Rate { requests, ..*quota });
                guard.check_burst(quota.requests, format_setting)?;
                warning
            }
            (Some(ZoneLimit::Rate(rate)), Some(guard)) => guard.check_rate("rate", *rate)?,
            (
                Some(ZoneLimit::Calendar(_) | ZoneLimit::Concurrency(_) | ZoneLimit::Bandwidth(_))
                | None,
                _,
            )
            | (_, None) => None,
        };
        Ok(ResolvedZone {
            rule,
            guard,
            warning,
            bandwidth: self.bandwidth(),
        })
    }
}

impl GuardSpec {
    fn resolve<'a>(
        &self,
        find_zone: impl Fn(&str) -> Option<&'a ZoneSpec>,
    ) -> Result<Guard, ConfigError> {
        let published = match &self.target {
            GuardTarget::Rate(rate) => *rate,
            GuardTarget::Zone(name) => get_published_quota(name, find_zone(name))?,
        };
        Ok(Guard {
            published,
            keys_per_ip: self.keys_per_ip,
            burst_factor: self.burst_factor,
        })
    }
}

/// Returns the quota of `zone`, which `guards=NAME` refers to.
fn get_published_quota(name: &str, zone: Option<&ZoneSpec>) -> Result<Rate, ConfigError> {
    let largest_plan_hint = "name a zone with one, or give the largest plan, as in guards=1000r/m";
    let (problem, fix) = match zone.map(|zone| (zone.limit, zone.plan_variable())) {
        Some((Some(ZoneLimit::Quota(quota)), None)) => return Ok(quota),
        Some((Some(ZoneLimit::Calendar(_)), _)) => (
            "has period=, and a client may spend a whole period's quota at once",
            "guard the zone that limits a second or a minute, or give a rate, as in guards=1000r/m",
        ),
        Some((
            Some(
                ZoneLimit::Quota(_)
                | ZoneLimit::Rate(_)
                | ZoneLimit::Concurrency(_)
                | ZoneLimit::Bandwidth(_),
            )
            | None,
            _,
        )) => ("has no fixed quota=", largest_plan_hint),
        None => ("is unknown", largest_plan_hint),
    };
    let problem = format!("the zone in \"guards={name}\" {problem}");
    Err(ConfigError::conflict(problem, fix))
}

fn parse_name_and_size(zone: Param) -> Result<(String, usize), ConfigError> {
    let parse = || {
        let (name, size) = zone
            .value
            .split_once(':')
            .filter(|(name, _)| !name.is_empty())?;
        let bytes = values::parse_size(size).filter(|bytes| ZONE_SIZE_RANGE.contains(bytes))?;
        Some((name.to_owned(), bytes.try_into().ok()?))
    };
    parse().ok_or_else(|| {
        zone.create_invalid_value_error("zone=NAME:SIZE, with a size from 32k to 64g")
    })
}

fn parse_guard(params: &mut Params) -> Result<Option<GuardSpec>, ConfigError> {
    let [guards, keys_per_ip, burst_factor] =
        ["guards=", "keys_per_ip=", "burst_factor="].map(|name| params.take_param(name));
    let (keys_per_ip, burst_factor) = (keys_per_ip?, burst_factor?);
    let Some(guards) = guards? else {
        return keys_per_ip
            .or(burst_factor)
            .map_or(Ok(None), |orphan_param| {
                Err(orphan_param.create_missing_dependency_error("guards="))
            });
    };
    let keys_per_ip =
        keys_per_ip.ok_or_else(|| guards.create_missing_dependency_error("keys_per_ip=N"))?;
    Ok(Some(GuardSpec {
        target: GuardTarget::parse(guards)?,
        keys_per_ip: keys_per_ip.parse_u32(1..=Window::MAX_LIMIT)?,
        burst_factor: burst_factor.map_or(Ok(Guard::DEFAULT_BURST_FACTOR), |factor| {
            factor.parse_decimal(1.0..=1000.0)
        })?,
    }))
}
