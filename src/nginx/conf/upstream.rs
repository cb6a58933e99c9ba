//! An upstream with a gate.

use std::collections::HashMap;
use std::rc::Rc;

use nginx_sys::ngx_http_upstream_init_peer_pt;

use super::key::{DefinedKey, ZoneKey};
use super::limit::{CostValue, Limit, group_into_transactions};
use super::settings::Settings;
use super::upstream_block::UpstreamBlock;
use super::zones::Zones;
use crate::admission::gate::{Gate, GateQueue};
use crate::admission::{AdaptiveLimit, Zone};
use crate::config::BackoffSpec;
use crate::limiter::Millis;
use crate::limiter::queue::{FairBy, QueueHeads};
use crate::nginx::registry::Registry;
use crate::nginx::sys::parser::{ConfigFailure, Parser, SourceLocation};
use crate::nginx::sys::value::ComplexValue;
use crate::store::Shared;

pub struct Upstream {
    pub name: String,
    location: &'static SourceLocation,
    pub gate: Gate,
    pub settings: &'static Settings,
    /// In transaction order: dry runs come last.
    pub limits: Vec<Limit>,
    /// Replaces `limits` for a retry or a hedged request.
    pub retry_limits: Vec<Limit>,
    pub has_meter: bool,
    pub hedge_condition: Option<ComplexValue>,
    pub priority: Option<ComplexValue>,
    pub fair_key: Option<ZoneKey>,
    pub weight: Option<ComplexValue>,
    /// The limit whose key a `Retry-After` pauses, and the maximum duration.
    pub backoff: Option<(Limit, Millis)>,
    pub init_balancer: ngx_http_upstream_init_peer_pt,
}

/// An upstream's dependencies in the new configuration and in the running one.
pub struct UpstreamContext<'a> {
    pub zones: &'static Zones,
    pub keys: &'a [Rc<DefinedKey>],
    /// Set if this upstream has a queue.
    pub queue_heads: Option<Rc<Shared<QueueHeads>>>,
    pub previous: Option<&'a Upstream>,
}

impl Upstream {
    /// Validates and resolves the block's directives. `location` is that of its first directive.
    pub fn new(
        parser: &Parser,
        name: String,
        (block, location): (&'static UpstreamBlock, &'static SourceLocation),
        init_balancer: ngx_http_upstream_init_peer_pt,
        context: UpstreamContext,
    ) -> Result<Self, ConfigFailure> {
        let has_zone =
            |limits: &[Limit], name: &str| limits.iter().any(|limit| limit.zone.name() == name);
        let limits = block.scope.resolve_own_limits(parser, context.zones)?;
        if limits.is_empty() && (block.retry.is_none() || block.queue.is_some()) {
            return Err(location.attach_to_error(format_args!(
                "upstream \"{name}\" has no limit: add origin_limit zone=NAME"
            )));
        }

        let mut retry_limits = limits.clone();
        if let Some((retry, _)) = block.retry {
            let zone = &retry.spec.zone;
            if has_zone(&limits, zone) {
                return Err(retry.location.attach_to_error(format_args!(
                    "zone \"{zone}\" is a limit of this upstream: give the retry budget a zone of its own"
                )));
            }
            retry_limits.retain(|limit| limit.zone.core.is_concurrency_limit());
            retry_limits.push(retry.resolve(parser, context.zones)?);
        }

        let create_unused_zone_error = |name: &str, location: &SourceLocation| {
            location.attach_to_error(format_args!(
                "this upstream does not use zone \"{name}\": add origin_limit zone={name}"
            ))
        };
        let find_previous_zone = |name: &str| Some(&Registry::current()?.find_zone(name)?.core);
        let mut adaptive_limits = Vec::new();
        for (spec, location) in &block.adaptive {
            let (zone, name) = (
                &context.zones.resolve_name(&spec.zone, location)?.core,
                &spec.zone,
            );
            if !has_zone(&limits, name) && !has_zone(&retry_limits, name) {
                return Err(create_unused_zone_error(name, location));
            }
            let previous = find_previous_zone(name).and_then(|zone| zone.find_hook());
            let limit = AdaptiveLimit::new(spec.clone(), previous)
                .map_err(|error| location.attach_to_error(error))?;
            if !zone.add_hook(limit) {
                return Err(location.attach_to_error(format_args!(
                    "zone \"{name}\" adapts already: put all its signals in one directive"
                )));
            }
            adaptive_limits.extend(zone.find_hook().map(|limit| (zone, limit)));
        }

        let previous = context
            .previous
            .and_then(|upstream| upstream.gate.queue.as_ref());
        let open_queue = |(spec, heads)| GateQueue::new(spec, heads, previous);
        let queue = block
            .queue
            .clone()
            .zip(context.queue_heads)
            .map(open_queue)
            .transpose();
        let settings = &block.scope.settings;
        let group_limits =
            |limits: Vec<Limit>| group_into_transactions(limits.into_iter(), settings.is_dry_run());
        let limits = group_limits(limits);
        let resolve_backoff = |(spec, location): &(BackoffSpec, SourceLocation)| {
            let limit = limits.iter().find(|limit| limit.zone.name() == spec.zone);
            (limit.map(|limit| (*limit, spec.max)))
                .ok_or_else(|| create_unused_zone_error(&spec.zone, location))
        };
        let backoff = block.backoff.as_ref().map(resolve_backoff).transpose()?;
        for Limit { zone, .. } in &limits {
            // Another node may publish a back-off for a zone in Redis.
            if zone.redis_state.is_some()
                || backoff.is_some_and(|(limit, _)| limit.zone.name() == zone.name())
            {
                (zone.core.enable_backoffs(find_previous_zone(zone.name())))
                    .map_err(|error| location.attach_to_error(error))?;
            }
        }
        let fair = block
            .queue
            .as_ref()
            .and_then(|spec| spec.fair.as_deref())
            .zip(block.fair);
        Ok(Self {
            name,
            location,
            gate: Gate {
                stale: block.stale.unwrap_or_default(),
                queue: queue.map_err(|error| location.attach_to_error(error))?,
                adaptive_limits,
                cost_zone: find_cost_zone(block, &limits, location)?,
            },
            settings,
            has_meter: limits.iter().any(Limit::has_meter),
            limits,
            retry_limits: group_limits(retry_limits),
            hedge_condition: block.retry.and_then(|(_, condition)| condition),
            priority: block.priority,
            weight: block.weight,
            fair_key: fair.map(|(text, value)| ZoneKey::new(text, value, context.keys).0),
            backoff,
            init_balancer,
        })
    }

    pub fn iter_adaptive_limits(&self) -> impl Iterator<Item = &'static AdaptiveLimit> {
        self.gate.adaptive_limits.iter().map(|&(_, limit)| limit)
    }

    /// Whether an adaptive limit or a back-off depends on the backend's responses.
    #[inline]
    pub fn reads_responses(&self) -> bool {
        !self.gate.adaptive_limits.is_empty() || self.backoff.is_some()
    }
}

/// For `fair_by=cost`, returns the zone of the first limit whose cost differs between requests.
fn find_cost_zone(
    block: &UpstreamBlock,
    limits: &[Limit],
    location: &SourceLocation,
) -> Result<Option<&'static Zone>, ConfigFailure> {
    if block.queue.as_ref().and_then(|spec| spec.fair_by) != Some(FairBy::Cost) {
        return Ok(None);
    }
    let has_variable_cost = |limit: &&Limit| {
        limit.template.settle.is_some() || !matches!(limit.cost, CostValue::Fixed(_))
    };
    let limit = limits.iter().find(has_variable_cost).ok_or_else(|| {
        location.attach_to_error(
            "fair_by=cost has no costs to share: add a limit with meter=, settle= or \
             cost=$variable to this upstream",
        )
    })?;
    Ok(Some(&limit.zone.core))
}

/// Makes all queues that are connected through common zones share their round-robin state. They use
/// that of the first upstream by name, which a reload is unlikely to change. Fails if their
/// ranks are not comparable.
pub fn link_queues(upstreams: &[&Upstream]) -> Result<(), ConfigFailure> {
    let mut queues = Vec::from_iter(
        (upstreams.iter()).filter_map(|&upstream| Some((upstream, upstream.gate.queue.as_ref()?))),
    );
    queues.sort_by_key(|(upstream, _)| &upstream.name);
    let mut queues_by_zone: HashMap<&str, Vec<_>> = HashMap::new();
    for &(upstream, queue) in &queues {
        for limit in &upstream.limits {
            queues_by_zone
                .entry(limit.zone.name())
                .or_default()
                .push((upstream, queue));
        }
    }
    for &(first_upstream, first_queue) in &queues {
        let mut pending_queues = vec![(first_upstream, first_queue)];
        while let Some((upstream, queue)) = pending_queues.pop() {
            if queue.spec.fair_by != first_queue.spec.fair_by {
                return Err(upstream.location.attach_to_error(format_args!(
                    "upstreams \"{}\" and \"{}\" wait for a common zone: give their queues the \
                     same fair_by=, and weight= in both or in neither",
                    first_upstream.name, upstream.name
                )));
            }
            queue.share_round_robin_with(first_queue);
            let zones = upstream.limits.iter().map(|limit| limit.zone.name());
            pending_queues.extend(
                zones
                    .filter_map(|zone| queues_by_zone.remove(zone))
                    .flatten(),
            );
        }
    }
    Ok(())
}
