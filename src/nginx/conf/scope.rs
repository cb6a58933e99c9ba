//! The limits and settings of one block, and what it inherits.

use std::rc::Rc;

use nginx_sys::{NGX_HTTP_LOC_CONF, NGX_HTTP_UPS_CONF};

use super::api::Api;
use super::auth_request;
use super::bandwidth_limit::BandwidthLimit;
use super::limit::{DeclaredLimit, Limit, group_into_transactions};
use super::settings::Settings;
use super::usage::Usage;
use super::zone::Zone;
use super::zones::Zones;
use crate::admission::DryRun;
use crate::api::AccessPolicy;
use crate::config::{ConfigError, LimitSpec, Tier};
use crate::nginx::sys::parser::{ConfigFailure, Parser, SourceLocation};
use crate::nginx::sys::request::Request;

#[derive(Default)]
pub struct Scope {
    /// The limits of each tier, in the order of their transactions.
    edge_limits: Vec<Limit>,
    origin_limits: Vec<Limit>,
    /// The limits of the edge and of the origin that need the request body. They decide last.
    body_limits: [Vec<Limit>; 2],
    pub has_body_limits: bool,
    /// The limits of `bandwidth=` zones, of both tiers. They are part of no transaction.
    pub bandwidth_limits: Vec<BandwidthLimit>,
    /// The limits with `meter=messages`, of both tiers.
    pub message_limits: Vec<Limit>,
    pub has_meter: bool,
    pub settings: Settings,
    pub declared: Vec<&'static DeclaredLimit>,
    /// Inherited because an `if` block keeps its location's content handler.
    pub api: Option<Rc<Api>>,
    /// Inherited only by `if` blocks.
    pub usage: Option<Rc<Usage>>,
    usage_zones: Vec<&'static Zone>,
    /// Whether this block itself has the API or the metrics.
    pub is_monitoring: bool,
    /// Whether this block, or the location around this `if`, may have deferred a `return`.
    pub defers_return: bool,
    /// Inherited by `if` blocks, as `defers_return` is.
    declares_only_dry_runs: bool,
    is_off: bool,
    is_location: bool,
    /// Inherited and own limits, in declaration order.
    limits: Vec<Limit>,
}

impl Scope {
    /// Returns the scope of the request's current location.
    #[inline]
    pub fn from_request(request: Request) -> &'static Self {
        // SAFETY: `create_loc_conf` put a `Scope` in every location.
        unsafe { &*request.location_conf().cast() }
    }

    #[inline]
    pub fn get_limits(&self, tier: Tier) -> &[Limit] {
        match tier {
            Tier::Edge => &self.edge_limits,
            Tier::Origin => &self.origin_limits,
            Tier::Upstream => &[],
        }
    }

    pub fn get_body_limits(&self, tier: Tier) -> &[Limit] {
        &self.body_limits[usize::from(tier == Tier::Origin)]
    }

    /// Whether `limit` is this block's own, as opposed to an inherited one.
    pub fn declares(&self, limit: &Limit) -> bool {
        (self.declared.iter()).any(|&declared| std::ptr::eq(declared, limit.declared))
    }

    pub fn usage_zones(&self) -> &[&'static Zone] {
        &self.usage_zones
    }

    /// Panics unless the location has `origin_limit_api`.
    pub fn get_api_access(&self) -> &AccessPolicy {
        &self.api.as_ref().expect("a location with the API").access
    }

    /// Returns the source location of the first `origin_limit`, if this block is a `location`.
    pub fn find_first_limit_location(&self) -> Option<&SourceLocation> {
        let first = self.declared.first().filter(|_| self.is_location);
        first.map(|limit| &limit.location)
    }

    /// Whether a limit runs before this block's `return`. An inherited limit does only if the
    /// location declares an enforced limit.
    pub fn runs_before_return(&self, limit: &Limit) -> bool {
        limit.template.dry_run == DryRun::Explicit || !self.declares_only_dry_runs
    }

    pub fn parse_limit(
        &mut self,
        parser: &Parser,
        arguments: &[&str],
    ) -> Result<(), ConfigFailure> {
        if arguments == ["off"] {
            self.is_off = true;
            return Ok(());
        }
        let spec = LimitSpec::parse(arguments)?;
        if self.declared.iter().any(|other| {
            other.spec.zone == spec.zone
                && other.spec.direction.unwrap_or_default() == spec.direction.unwrap_or_default()
        }) {
            return Err(ConfigError::Duplicate(format!("zone={}", spec.zone)).into());
        }
        if spec.counts_messages && parser.is_in_block(NGX_HTTP_UPS_CONF) {
            let problem = "meter=messages does not work in an upstream";
            return Err(ConfigError::conflict(problem, "move it to the location").into());
        }
        self.is_location = parser.is_in_block(NGX_HTTP_LOC_CONF);
        self.declared.push(DeclaredLimit::new(parser, spec)?);
        Ok(())
    }

    pub fn resolve_own_limits(
        &self,
        parser: &Parser,
        zones: &'static Zones,
    ) -> Result<Vec<Limit>, ConfigFailure> {
        (self.declared.iter())
            .map(|limit| limit.resolve(parser, zones)?.check_bandwidth(zones))
            .collect()
    }

    /// Edge, origin, concurrency, download, upload and message limits each replace only the
    /// inherited limits of the same class.
    pub fn inherit(
        &mut self,
        parser: &Parser,
        parent: &Self,
        zones: &'static Zones,
    ) -> Result<(), ConfigFailure> {
        self.settings.inherit(&parent.settings);
        self.api = self.api.take().or_else(|| parent.api.clone());
        self.defers_return = parent.defers_return;
        if !parser.is_in_location() {
            self.usage = parent.usage.clone();
        }
        if let Some(usage) = &self.usage {
            self.usage_zones = usage.resolve(zones)?;
        }

        let own_limits = self.resolve_own_limits(parser, zones)?;
        self.declares_only_dry_runs = match own_limits.is_empty() {
            true => parent.declares_only_dry_runs,
            false => own_limits.iter().all(Limit::is_dry_run),
        };
        let counts_messages = |limit: &Limit| limit.declared.spec.counts_messages;
        let get_class = |limit: &Limit| {
            (!counts_messages(limit)).then(|| match limit.build_pacing() {
                Some(pacing) => (None, Some(pacing.direction)),
                None => (
                    (!limit.zone.core.is_concurrency_limit()).then_some(limit.template.tier),
                    None,
                ),
            })
        };
        // A dry run must not disable an inherited limit of another zone.
        let replaces = |own: &Limit, inherited: &Limit| match own.is_dry_run() {
            true => {
                std::ptr::eq(own.zone, inherited.zone) && get_class(own) == get_class(inherited)
            }
            false => get_class(own) == get_class(inherited),
        };
        let is_inherited =
            |limit: &&Limit| !self.is_off && !own_limits.iter().any(|own| replaces(own, limit));
        self.limits = parent
            .limits
            .iter()
            .filter(is_inherited)
            .chain(&own_limits)
            .copied()
            .collect();

        let select_limits = |tier: Tier, needs_body: bool| {
            // A client with an exhausted quota can still query its usage.
            let is_usage_zone = |limit: &Limit| {
                (self.usage_zones.iter()).any(|&zone| std::ptr::eq(zone, limit.zone))
            };
            let limits = self
                .limits
                .iter()
                .filter(|limit| limit.template.tier == tier && !is_usage_zone(limit))
                .filter(|limit| limit.build_pacing().is_none() && !counts_messages(limit))
                .filter(|limit| limit.needs_body(zones) == needs_body);
            group_into_transactions(limits.copied(), self.settings.is_dry_run())
        };
        let tiers = [Tier::Edge, Tier::Origin];
        self.body_limits = tiers.map(|tier| select_limits(tier, true));
        [self.edge_limits, self.origin_limits] = tiers.map(|tier| select_limits(tier, false));
        self.bandwidth_limits = BandwidthLimit::select_from(&self.limits, &self.settings);
        let message_limits = self.limits.iter().copied().filter(counts_messages);
        self.message_limits = group_into_transactions(message_limits, self.settings.is_dry_run());
        (zones.meters.has_message_limits).update(|any| any || !self.message_limits.is_empty());
        self.has_body_limits = self.body_limits.iter().any(|limits| !limits.is_empty());
        self.has_meter = self.body_limits.iter().flatten().any(Limit::has_meter);
        Ok(())
    }
}

/// Warns of edge limits that read a variable of `auth_request_set`, which is assigned after the
/// edge has run. `scope` must be merged.
pub fn check_edge_variables(parser: &Parser, scope: &Scope) {
    let auth_variables = auth_request::get_variable_names(parser);
    for limit in scope
        .edge_limits
        .iter()
        .chain(scope.get_body_limits(Tier::Edge))
        .chain(
            (scope.bandwidth_limits.iter())
                .filter(|limit| limit.tier == Tier::Edge)
                .map(|limit| &limit.admission),
        )
        .filter(|_| !auth_variables.is_empty())
    {
        for name in limit
            .iter_variables()
            .filter(|name| auth_variables.contains(name))
        {
            limit.warn_unset_variable(
                parser,
                &name,
                "auth_request runs after the edge, so add tier=origin",
            );
        }
    }
}
