//! A snapshot of one node's metrics. The field names are the status API's JSON.

use std::collections::BTreeMap;

use serde::Serialize;

use super::models::ModelMetrics;

#[derive(Debug, Serialize)]
pub struct Snapshot {
    pub version: &'static str,
    /// Monotonic time in milliseconds, from which clients compute rates.
    pub clock_ms: u64,
    pub zones: Vec<ZoneMetrics>,
    pub queues: Vec<QueueMetrics>,
    pub redis: Vec<RedisMetrics>,
    /// Empty unless a limit has `meter=`.
    pub models: Vec<ModelMetrics>,
}

#[derive(Debug, Serialize)]
pub struct ZoneMetrics {
    pub name: String,
    /// The key expression from the configuration, such as `$http_x_api_key`.
    pub key: String,
    #[serde(flatten)]
    pub limit: LimitMetrics,
    pub has_plans: bool,
    /// An adaptive zone's effective limit, as a fraction of `limit`.
    pub adaptive_ratio: Option<f64>,
    pub in_flight: Option<u64>,
    pub redis: Option<String>,
    pub keys: u64,
    pub capacity: u64,
    pub live_evictions: u64,
    /// In a billing zone, the keys that are protected from eviction.
    pub retained_keys: Option<u64>,
    /// The keys that a full billing zone has evicted although they had a successful response.
    pub lost_rows: u64,
    pub invalid_values: u64,
    /// The bytes that a bandwidth zone has transferred.
    pub bytes: Option<u64>,
    pub empty_keys: u64,
    /// Whether the zone has recently refused a proxy's address.
    pub needs_realip: bool,
    pub bans: u64,
    pub overrides: u64,
    pub automatic_bans: u64,
    pub tiers: Vec<DecisionCounts>,
}

#[derive(Debug, Serialize)]
pub struct LimitMetrics {
    pub kind: &'static str,
    /// Requests or bytes per `period_ms`, or concurrent requests in a concurrency zone.
    pub limit: u64,
    pub period_ms: Option<u64>,
    /// `day`, `week` or `month` for a calendar quota.
    pub period: Option<&'static str>,
}

#[derive(Debug, Serialize)]
pub struct DecisionCounts {
    pub tier: &'static str,
    pub allowed: u64,
    pub delayed: u64,
    pub rejected: u64,
    pub stale: u64,
    pub dry_run_rejected: u64,
    pub banned: u64,
    pub fallback: u64,
}

#[derive(Debug, Serialize)]
pub struct QueueMetrics {
    pub upstream: String,
    pub depth: u64,
    pub capacity: u64,
    pub wait: Histogram,
    /// Priorities 0 to 9 if the queue has `priority=`, otherwise only priority 0.
    pub priorities: Vec<PriorityMetrics>,
}

#[derive(Debug, Serialize)]
pub struct PriorityMetrics {
    pub priority: usize,
    pub wait: Histogram,
    /// Refusal counts, keyed by reason.
    pub refused: BTreeMap<&'static str, u64>,
}

#[derive(Debug, Serialize)]
pub struct RedisMetrics {
    pub name: String,
    pub up: bool,
    pub nodes: u64,
    pub outages: u64,
    pub failures: u64,
    pub shard_failures: u64,
    pub full: u64,
    pub lost_keys: u64,
    pub latency: Histogram,
}

#[derive(Debug, Serialize)]
pub struct Histogram {
    /// The upper bound of each bucket.
    pub bounds_seconds: Vec<f64>,
    /// Non-cumulative counts: one per bound, followed by the overflow bucket.
    pub counts: Vec<u64>,
    pub sum_seconds: f64,
}

impl Histogram {
    /// Creates a histogram in seconds, by dividing `bounds` and `sum` by `units_per_second`.
    pub fn new(bounds: &[u64], counts: &[u64], sum: u64, units_per_second: f64) -> Self {
        Self {
            bounds_seconds: bounds
                .iter()
                .map(|&bound| bound as f64 / units_per_second)
                .collect(),
            counts: counts.to_vec(),
            sum_seconds: sum as f64 / units_per_second,
        }
    }
}
