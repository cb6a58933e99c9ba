//! Encodes a snapshot in the Prometheus text and OpenMetrics formats.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, prometheus_text, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use super::format::ExpositionFormat;
use super::models::ModelMetrics;
use super::snapshot::{
    DecisionCounts, Histogram, PriorityMetrics, QueueMetrics, RedisMetrics, Snapshot, ZoneMetrics,
};

/// A metric's name, its help text, and the accessor that reads its value from a `T`.
type Metric<T> = (&'static str, &'static str, Accessor<T>);

enum Accessor<T> {
    Counter(fn(&T) -> u64),
    /// Returns `None` if the metric does not apply to this `T`.
    Gauge(fn(&T) -> Option<f64>),
    Histogram(fn(&T) -> &Histogram),
}

use Accessor::{Counter, Gauge};

#[rustfmt::skip]
const DECISION_METRICS: &[Metric<DecisionCounts>] = &[
    ("allowed", "Requests that passed at once.", Counter(|tier| tier.allowed)),
    ("delayed", "Requests that passed after a delay or a wait in the queue.", Counter(|tier| tier.delayed)),
    ("rejected", "Requests that were refused.", Counter(|tier| tier.rejected)),
    ("stale", "Fetches over the limit that were answered with a stale copy.", Counter(|tier| tier.stale)),
    ("dry_run_rejected", "Requests that only a dry run let through.", Counter(|tier| tier.dry_run_rejected)),
    ("banned", "Requests that were refused because of a ban.", Counter(|tier| tier.banned)),
    ("fallback", "Decisions made without Redis.", Counter(|tier| tier.fallback)),
];

#[rustfmt::skip]
const ZONE_METRICS: &[Metric<ZoneMetrics>] = &[
    ("limit", "The configured quota, rate, concurrency or bandwidth.", Gauge(|zone| Some(zone.limit.limit as f64))),
    ("adaptive_limit", "The limit in force in an adaptive zone.",
        Gauge(|zone| zone.adaptive_ratio.map(|ratio| ratio * zone.limit.limit as f64))),
    ("in_flight", "Slots held in a concurrency zone.", Gauge(|zone| zone.in_flight.map(|slots| slots as f64))),
    ("keys", "Keys with usage that still counts.", Gauge(|zone| Some(zone.keys as f64))),
    ("capacity", "Keys that the zone has room for.", Gauge(|zone| Some(zone.capacity as f64))),
    ("live_evictions", "Keys evicted with usage that still counted.", Counter(|zone| zone.live_evictions)),
    ("retained_keys", "Keys that a billing zone protects from eviction.",
        Gauge(|zone| zone.retained_keys.map(|key_count| key_count as f64))),
    ("lost_rows", "Keys that a full billing zone evicted after a successful response.", Counter(|zone| zone.lost_rows)),
    ("bans", "Bans that are active.", Gauge(|zone| Some(zone.bans as f64))),
    ("overrides", "Overrides that are active.", Gauge(|zone| Some(zone.overrides as f64))),
    ("automatic_bans", "Bans that this node has started.", Counter(|zone| zone.automatic_bans)),
    ("invalid_values", "Plans and costs that were no usable number.", Counter(|zone| zone.invalid_values)),
    ("empty_keys", "Requests whose key was empty, skipped or refused.", Counter(|zone| zone.empty_keys)),
];

#[rustfmt::skip]
const BANDWIDTH_METRICS: &[Metric<u64>] = &[
    ("transferred_bytes", "Bytes transferred under a bandwidth zone.", Counter(|bytes| *bytes)),
];

#[rustfmt::skip]
const QUEUE_METRICS: &[Metric<QueueMetrics>] = &[
    ("queue_depth", "Fetches that wait.", Gauge(|queue| Some(queue.depth as f64))),
    ("queue_capacity", "Fetches that may wait.", Gauge(|queue| Some(queue.capacity as f64))),
    ("queue_wait_seconds", "Waits in the queue, however they ended.", Accessor::Histogram(|queue| &queue.wait)),
];

#[rustfmt::skip]
const PRIORITY_METRICS: &[Metric<PriorityMetrics>] = &[
    ("queue_priority_wait_seconds", "Waits in the queue, by priority.", Accessor::Histogram(|priority| &priority.wait)),
];

#[rustfmt::skip]
const QUEUE_REFUSAL_METRICS: &[Metric<u64>] = &[
    ("queue_refused", "Fetches that the queue did not keep until their turn.", Counter(|count| *count)),
];

#[rustfmt::skip]
const REDIS_METRICS: &[Metric<RedisMetrics>] = &[
    ("redis_up", "0 while the fallback decides without asking Redis.", Gauge(|redis| Some(redis.up.into()))),
    ("redis_nodes", "Nodes that share the prefix.", Gauge(|redis| Some(redis.nodes as f64))),
    ("redis_outages", "Outages that have begun.", Counter(|redis| redis.outages)),
    ("redis_failures", "Calls that failed or were not answered in time.", Counter(|redis| redis.failures)),
    ("redis_shard_failures", "Calls that failed on one shard while others answered.", Counter(|redis| redis.shard_failures)),
    ("redis_full", "Answers in which Redis had no memory left.", Counter(|redis| redis.full)),
    ("redis_lost_keys", "Keys that Redis had lost with usage of this node's.", Counter(|redis| redis.lost_keys)),
    ("redis_latency_seconds", "Round trips to Redis.", Accessor::Histogram(|redis| &redis.latency)),
];

#[rustfmt::skip]
const MODEL_METRICS: &[Metric<ModelMetrics>] = &[
    ("input_tokens", "Input tokens of metered requests, cached or not.", Counter(|model| model.input_tokens)),
    ("cached_input_tokens", "Input tokens that were read from a cache.", Counter(|model| model.cached_input_tokens)),
    ("output_tokens", "Output tokens of metered requests, including reasoning.", Counter(|model| model.output_tokens)),
    ("cost_millionths", "The price of metered requests, in millionths of the currency.", Counter(|model| model.cost)),
    ("cutoffs", "Streams that were ended by a cutoff.", Counter(|model| model.cutoffs)),
];

impl Snapshot {
    pub fn into_exposition(self, format: ExpositionFormat) -> String {
        let mut registry = Registry::with_prefix("origin_limiter");
        registry.register_collector(Box::new(self));
        let mut exposition = String::new();
        let result = match format {
            ExpositionFormat::PrometheusText => prometheus_text::encode(&mut exposition, &registry),
            ExpositionFormat::OpenMetrics => text::encode(&mut exposition, &registry),
        };
        result.expect("writing to a String cannot fail");
        exposition
    }
}

impl Collector for Snapshot {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let decisions = self.zones.iter().flat_map(|zone| {
            zone.tiers
                .iter()
                .map(|tier| ([("zone", &*zone.name), ("tier", tier.tier)], tier))
        });
        encode_metrics(&mut encoder, DECISION_METRICS, decisions)?;
        encode_metrics(
            &mut encoder,
            ZONE_METRICS,
            self.zones
                .iter()
                .map(|zone| ([("zone", &*zone.name)], zone)),
        )?;
        let transfers = (self.zones.iter())
            .filter_map(|zone| Some(([("zone", &*zone.name)], zone.bytes.as_ref()?)));
        encode_metrics(&mut encoder, BANDWIDTH_METRICS, transfers)?;
        encode_metrics(
            &mut encoder,
            QUEUE_METRICS,
            self.queues
                .iter()
                .map(|queue| ([("upstream", &*queue.upstream)], queue)),
        )?;
        let priorities = self.queues.iter().flat_map(|queue| {
            queue.priorities.iter().map(|priority_metrics| {
                let digit = &"0123456789"[priority_metrics.priority..=priority_metrics.priority];
                (
                    [("upstream", &*queue.upstream), ("priority", digit)],
                    priority_metrics,
                )
            })
        });
        encode_metrics(&mut encoder, PRIORITY_METRICS, priorities.clone())?;
        let refusals = priorities.flat_map(|([upstream, priority], priority_metrics)| {
            (priority_metrics.refused.iter())
                .map(move |(reason, count)| ([upstream, priority, ("reason", *reason)], count))
        });
        encode_metrics(&mut encoder, QUEUE_REFUSAL_METRICS, refusals)?;
        let models = (self.models.iter()).map(|metrics| ([("model", &*metrics.model)], metrics));
        encode_metrics(&mut encoder, MODEL_METRICS, models)?;
        encode_metrics(
            &mut encoder,
            REDIS_METRICS,
            self.redis
                .iter()
                .map(|redis| ([("redis", &*redis.name)], redis)),
        )
    }
}

fn encode_metrics<'a, T: 'a, const LABEL_COUNT: usize>(
    encoder: &mut DescriptorEncoder,
    metrics: &[Metric<T>],
    sources: impl Iterator<Item = ([(&'a str, &'a str); LABEL_COUNT], &'a T)> + Clone,
) -> fmt::Result {
    for (name, help, accessor) in metrics {
        let metric_type = match accessor {
            Counter(_) => MetricType::Counter,
            Gauge(_) => MetricType::Gauge,
            Accessor::Histogram(_) => MetricType::Histogram,
        };
        let mut family = encoder.encode_descriptor(name, help, None, metric_type)?;
        for (labels, source) in sources.clone() {
            let mut series = family.encode_family(&labels)?;
            match accessor {
                Counter(get_value) => {
                    series.encode_counter::<NoLabelSet, _, u64>(&get_value(source), None)
                }
                Gauge(get_value) => {
                    get_value(source).map_or(Ok(()), |value| series.encode_gauge(&value))
                }
                Accessor::Histogram(get_value) => {
                    let Histogram {
                        bounds_seconds,
                        counts,
                        sum_seconds,
                    } = get_value(source);
                    // `prometheus_client` encodes `f64::MAX` as `+Inf`.
                    let bounds = bounds_seconds.iter().copied().chain([f64::MAX]);
                    let buckets: Vec<_> = bounds.zip(counts.iter().copied()).collect();
                    series.encode_histogram::<NoLabelSet>(
                        *sum_seconds,
                        counts.iter().sum(),
                        &buckets,
                        None,
                    )
                }
            }?;
        }
    }
    Ok(())
}
