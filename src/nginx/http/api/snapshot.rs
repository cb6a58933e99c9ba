//! Builds a metrics snapshot from shared memory.

use crate::admission::AdaptiveLimit;
use crate::config::{Tier, ZoneLimit};
use crate::fleet::LATENCY_BOUNDS;
use crate::limiter::queue::{Priority, QueueRefusal, WAIT_BOUNDS_MS};
use crate::limiter::{Rule, SECOND};
use crate::metrics::{
    Counter, DecisionCounts, Histogram, LimitMetrics, ModelCounters, PriorityMetrics, QueueMetrics,
    RedisMetrics, Snapshot, ZoneMetrics,
};
use crate::nginx::conf::main_conf::MainConf;
use crate::nginx::conf::upstream::Upstream;
use crate::nginx::registry::{Redis, Registry, Zone};
use crate::nginx::runtime::Worker;
use crate::nginx::sys::process;

pub fn collect_snapshot() -> Snapshot {
    let main_conf = MainConf::current().expect("a worker has a configuration");
    let queues = main_conf.iter_upstreams().filter_map(collect_queue_metrics);
    let registry = Registry::current().expect("a worker has a registry");
    Snapshot {
        version: env!("CARGO_PKG_VERSION"),
        clock_ms: process::now(),
        models: MainConf::current()
            .and_then(|main_conf| main_conf.zones.meters.get_counters())
            .map_or_default(ModelCounters::collect_metrics),
        zones: registry.iter_zones().map(collect_zone_metrics).collect(),
        queues: queues.collect(),
        redis: registry
            .iter_used_redis_servers()
            .map(|redis| collect_redis_metrics(redis))
            .collect(),
    }
}

fn collect_queue_metrics(upstream: &Upstream) -> Option<QueueMetrics> {
    let queue = upstream.gate.queue.as_ref()?.get_shared_queue();
    let build_wait_histogram = |priorities: &[Priority]| {
        let (mut counts, mut sum) = ([0; WAIT_BOUNDS_MS.len() + 1], 0);
        for histogram in priorities
            .iter()
            .map(|&priority| queue.wait_histogram(priority))
        {
            (counts.iter_mut().zip(histogram.counts()))
                .for_each(|(count, added_count)| *count += added_count);
            sum += histogram.sum();
        }
        Histogram::new(&WAIT_BOUNDS_MS, &counts, sum, 1e3)
    };
    let collect_priority_metrics = |&priority: &Priority| PriorityMetrics {
        priority: priority.index(),
        wait: build_wait_histogram(&[priority]),
        refused: (QueueRefusal::ALL.into_iter())
            .map(|reason| (reason.name(), queue.refusal_count(priority, reason)))
            .collect(),
    };
    let all_priorities = Vec::from_iter(Priority::all());
    let used_priorities = if upstream.priority.is_some() {
        &all_priorities
    } else {
        &all_priorities[..1]
    };
    Some(QueueMetrics {
        upstream: upstream.name.clone(),
        depth: queue.depth(process::now()),
        capacity: queue.capacity,
        wait: build_wait_histogram(&all_priorities),
        priorities: used_priorities
            .iter()
            .map(collect_priority_metrics)
            .collect(),
    })
}

fn collect_zone_metrics(zone: &Zone) -> ZoneMetrics {
    let core = &zone.core;
    let (spec, table, now) = (
        &core.spec,
        core.table.limiter(),
        core.table.get_time(&core.rule, &Worker),
    );
    let ledger_zone = zone
        .redis_state
        .as_ref()
        .filter(|_| !core.is_concurrency_limit());
    let rows = core.table.storage.memory().rows();
    let (key_count, capacity, live_evictions) = match ledger_zone.map(|shared| &shared.ledger) {
        _ if let Some(rows) = rows => (
            rows.count_live_keys(now),
            rows.capacity(),
            rows.live_evictions(),
        ),
        Some(ledger) => (
            ledger.live_key_count(now),
            ledger.capacity(),
            ledger.eviction_count(),
        ),
        None => (
            table.count_live_keys(&core.rule, now),
            table.capacity(),
            table.live_evictions(),
        ),
    };
    ZoneMetrics {
        name: spec.name.clone(),
        key: spec.key.clone(),
        limit: collect_limit_metrics(zone),
        has_plans: spec.plan_variable().is_some(),
        adaptive_ratio: core
            .find_hook::<AdaptiveLimit>()
            .map(|limit| limit.controller().scale()),
        in_flight: core
            .is_concurrency_limit()
            .then(|| core.table.storage.count_held_slots(now)),
        redis: zone
            .redis_state
            .as_ref()
            .map(|shared| shared.redis.spec.name.clone()),
        keys: key_count as u64,
        capacity: capacity as u64,
        live_evictions,
        retained_keys: rows.map(|rows| rows.count_retained_keys(now) as u64),
        lost_rows: rows.map_or(0, |rows| rows.loss_count()),
        invalid_values: core.counters.invalid_value_count(),
        needs_realip: core.counters.has_recent_realip_hint(process::now()),
        bytes: (spec.bandwidth()).map(|_| core.counters.sum_counter(spec.tier, Counter::Bytes)),
        empty_keys: core.counters.sum_counter(spec.tier, Counter::EmptyKey),
        bans: core.bans().count_bans(core.get_ban_time(&Worker)) as u64,
        overrides: core.bans().count_overrides(core.get_ban_time(&Worker)) as u64,
        automatic_bans: core.counters.automatic_ban_count(),
        tiers: collect_tier_counts(zone),
    }
}

fn collect_limit_metrics(zone: &Zone) -> LimitMetrics {
    let rule = zone.core.rule;
    let (kind, limit, period_ms) = match (rule, zone.core.spec.limit) {
        (Rule::Window(window), _) => ("quota", rule.capacity(), Some(window.length())),
        (Rule::Calendar(calendar), _) => {
            let period = calendar.get_period(process::clocks().wall);
            ("quota", rule.capacity(), Some(period.end - period.start))
        }
        (Rule::Slots(_), _) => ("concurrency", rule.capacity(), None),
        (Rule::Bucket(_), Some(ZoneLimit::Rate(rate))) => {
            ("rate", rate.requests.into(), Some(rate.period))
        }
        (Rule::Bucket(_), Some(ZoneLimit::Bandwidth(bandwidth))) => {
            ("bandwidth", bandwidth.bytes_per_second(), Some(SECOND))
        }
        (Rule::Bucket(_), _) => unreachable!("only rate= and bandwidth= make a bucket"),
    };
    LimitMetrics {
        kind,
        limit,
        period_ms,
        period: match rule {
            Rule::Calendar(calendar) => Some(calendar.unit().name()),
            Rule::Window(_) | Rule::Bucket(_) | Rule::Slots(_) => None,
        },
    }
}

/// Returns the decision counts of each tier in which `zone` is applied or has admitted a request,
/// or of its default tier if it is applied nowhere. Zero counts are included, so that Prometheus
/// records the first refusal as an increase.
fn collect_tier_counts(zone: &Zone) -> Vec<DecisionCounts> {
    let count_decisions = |tier: Tier| {
        let get_total = |counter| zone.core.counters.sum_counter(tier, counter);
        DecisionCounts {
            tier: tier.name(),
            allowed: get_total(Counter::Allowed),
            delayed: get_total(Counter::Delayed),
            rejected: get_total(Counter::Rejected),
            stale: get_total(Counter::Stale),
            dry_run_rejected: get_total(Counter::DryRunRejected),
            banned: get_total(Counter::Banned),
            fallback: get_total(Counter::Fallback),
        }
    };
    let applied_rules = zone.applied_rules.borrow();
    let is_reported = |&tier: &Tier| {
        applied_rules
            .iter()
            .any(|&(applied_tier, _)| applied_tier == tier)
            || (applied_rules.is_empty() && tier == zone.core.spec.tier)
            || zone.core.counters.sum_counter(tier, Counter::Allowed) > 0
    };
    Tier::ALL
        .into_iter()
        .filter(is_reported)
        .map(count_decisions)
        .collect()
}

fn collect_redis_metrics(redis: &Redis) -> RedisMetrics {
    let (counts, sum) = redis.health.latency();
    RedisMetrics {
        name: redis.spec.name.clone(),
        up: redis.health.is_up(),
        nodes: redis.membership.node_count(),
        outages: redis.health.outage_count(),
        failures: redis.health.failure_count(),
        shard_failures: redis.health.shard_failure_count(),
        full: redis.membership.out_of_memory_count(),
        lost_keys: redis.membership.lost_key_count(),
        latency: Histogram::new(&LATENCY_BOUNDS, &counts, sum.as_micros() as u64, 1e6),
    }
}
