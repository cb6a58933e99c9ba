//! The module's metrics: shared counters, snapshots and their encodings.

mod counters;
#[cfg(feature = "server")]
mod exposition;
mod format;
mod models;
mod snapshot;

pub use counters::{Counter, CounterRow, Counters};
pub use format::ExpositionFormat;
pub use models::{ModelCounters, ModelMetrics};
pub use snapshot::{
    DecisionCounts, Histogram, LimitMetrics, PriorityMetrics, QueueMetrics, RedisMetrics, Snapshot,
    ZoneMetrics,
};
