//! Throughput and latency over a period.

use bytemuck::{Pod, Zeroable};

use super::ConfiguredLimit;
use crate::limiter::{Millis, SECOND};

pub(super) const BUCKET_COUNT: usize = 127;

const MIN_SAMPLES: u64 = 10;
pub(super) const MIN_STABLE_SAMPLES: u64 = 4;
const MAX_RELATIVE_ERROR: f64 = 0.07;

/// The upper bounds of the latency buckets. Each is 12.5% above the previous one, up to several
/// hours.
pub(super) const BOUNDS_MS: [Millis; BUCKET_COUNT] = {
    let (mut bounds, mut index) = ([0; BUCKET_COUNT], 1);
    while index < BUCKET_COUNT {
        bounds[index] = bounds[index - 1] + bounds[index - 1] / 8 + 1;
        index += 1;
    }
    bounds
};

/// A mean latency and its standard error.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct MeanEstimate {
    pub value: f64,
    pub error: f64,
    samples: f64,
}

impl MeanEstimate {
    pub fn combine(self, other: Self) -> Self {
        let samples = self.samples + other.samples;
        let (self_weight, other_weight) = (self.samples / samples, other.samples / samples);
        Self {
            value: self_weight * self.value + other_weight * other.value,
            error: (self_weight * self.error).hypot(other_weight * other.error),
            samples,
        }
    }
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct TrafficStats {
    pub duration: Millis,
    /// The number of fetches sent to the backend. `permits` is their total cost.
    pub started: u64,
    pub permits: u64,
    /// The maximum slot count of any key in a `concurrency=` zone.
    pub peak_in_flight: u64,
    /// The number of successful responses, regardless of when their fetches started.
    pub served: u64,
    /// A histogram of the time to the header, for successful fetches that started under the current
    /// limit.
    pub latencies: [u64; BUCKET_COUNT],
    pub latency_sum: Millis,
}

impl Default for TrafficStats {
    fn default() -> Self {
        Self::zeroed()
    }
}

impl TrafficStats {
    pub(super) fn add(&mut self, other: &Self) {
        self.duration += other.duration;
        self.started += other.started;
        self.permits += other.permits;
        self.peak_in_flight = self.peak_in_flight.max(other.peak_in_flight);
        self.served += other.served;
        (self.latencies.iter_mut().zip(other.latencies))
            .for_each(|(count, other_count)| *count += other_count);
        self.latency_sum += other.latency_sum;
    }

    pub(super) fn sample_count(&self) -> u64 {
        self.latencies.iter().sum()
    }

    /// Returns whether there are at least `samples` samples, and `duration` is long enough to
    /// include slow ones.
    pub(super) fn has_samples(&self, samples: u64) -> bool {
        self.sample_count() >= samples && self.duration as f64 >= self.mean_latency()
    }

    /// Returns whether the mean latency is precise enough to act on. Fewer samples suffice if their
    /// variance is low.
    pub(super) fn has_enough_samples(&self) -> bool {
        self.has_samples(MIN_SAMPLES)
            || self.has_samples(MIN_STABLE_SAMPLES)
                && self.estimate_latency().error < MAX_RELATIVE_ERROR * self.mean_latency()
    }

    /// Successful responses per second.
    pub(super) fn compute_goodput(&self) -> f64 {
        self.compute_rate(self.served)
    }

    /// Returns `served / started`, which exceeds 1 while a backlog shrinks.
    pub(super) fn completion_ratio(&self) -> f64 {
        self.served as f64 / self.started.max(1) as f64
    }

    /// Returns the fraction of the configured `limit` that was in use, if known.
    pub(super) fn compute_utilization(&self, limit: ConfiguredLimit) -> Option<f64> {
        let utilization = match limit {
            ConfiguredLimit::Rate { per_second } => self.compute_rate(self.permits) / per_second?,
            ConfiguredLimit::Concurrency { slots } => self.peak_in_flight as f64 / slots as f64,
        };
        (utilization > 0.0).then_some(utilization)
    }

    pub(super) fn mean_latency(&self) -> f64 {
        self.latency_sum as f64 / self.sample_count().max(1) as f64
    }

    pub(super) fn estimate_latency(&self) -> MeanEstimate {
        let count = self.sample_count().max(1) as f64;
        let compute_moment = |power: i32| {
            let compute_term =
                |(&samples, bound): (&u64, Millis)| samples as f64 * (bound as f64).powi(power);
            self.latencies
                .iter()
                .zip(BOUNDS_MS)
                .map(compute_term)
                .sum::<f64>()
                / count
        };
        MeanEstimate {
            value: self.mean_latency(),
            error: ((compute_moment(2) - compute_moment(1).powi(2)).max(0.0) / count).sqrt(),
            samples: count,
        }
    }

    /// Returns the latency within which `fraction` of the responses arrived.
    pub(super) fn compute_quantile(&self, fraction: f64) -> f64 {
        let (mut remaining_rank, mut lower_bound) = (self.sample_count() as f64 * fraction, 0.0);
        for (&samples, bound) in self.latencies.iter().zip(BOUNDS_MS) {
            let (samples, bound) = (samples as f64, bound as f64);
            if samples > 0.0 && samples >= remaining_rank {
                return lower_bound + (bound - lower_bound) * remaining_rank / samples;
            }
            (remaining_rank, lower_bound) = (remaining_rank - samples, bound);
        }
        0.0
    }

    fn compute_rate(&self, count: u64) -> f64 {
        (count * SECOND) as f64 / self.duration.max(1) as f64
    }
}
