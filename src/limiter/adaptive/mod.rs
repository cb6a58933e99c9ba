//! The adaptive limit: a pure controller that maps backend measurements to a scale factor for a
//! zone's limit.

mod baseline;
mod controller;
mod health;
mod shared;
#[cfg(test)]
mod tests;
mod traffic;

pub use shared::{ControllerState, FetchResult, SharedController};

use super::Millis;

/// The parameters of one `origin_limit_adaptive` directive. Scales, loads and error rates range
/// from 0 to 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdaptivePolicy {
    pub min: f64,
    pub max: f64,
    pub interval_ms: Millis,
    pub high: f64,
    pub low: f64,
    pub recover_ms: Millis,
    pub latency: Option<LatencyBound>,
    pub errors: Option<f64>,
}

impl Default for AdaptivePolicy {
    fn default() -> Self {
        Self {
            min: 0.05,
            max: 1.0,
            interval_ms: 500,
            high: 0.8,
            low: 0.6,
            recover_ms: 30_000,
            latency: None,
            errors: None,
        }
    }
}

/// The bound on the 95th percentile of the time to the response header.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LatencyBound {
    Fixed(Millis),
    /// A multiple of the baseline, the healthy backend's 95th percentile.
    Multiple(f64),
}

/// The zone's configured limit, which the controller scales.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ConfiguredLimit {
    /// `per_second` is `None` if this node's traffic is not comparable with the limit, as in a
    /// fleet.
    Rate {
        per_second: Option<f64>,
    },
    Concurrency {
        slots: u64,
    },
}
