//! The baseline: the latency of the healthy backend.
//!
//! Normal traffic can only lower it, so a slowly growing overload never becomes the baseline. It
//! rises only through `recalibrate`, when the backend is known to have spare capacity.

use bytemuck::{Pod, Zeroable};

use super::health::MAX_SLOW_FRACTION;
use super::traffic::TrafficStats;

const INITIAL_SAMPLE_COUNT: u64 = 20;
const UPDATE_SAMPLE_COUNT: u64 = 200;
/// The weight of a lower measurement in the exponential moving average.
const SMOOTHING_FACTOR: f64 = 0.25;
/// The minimum `p95`. A multiple of a lower value would measure timer and network noise.
const MIN_P95_MS: f64 = 5.0;

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Baseline {
    /// `p95` and `mean` are 0 until the first measurement.
    p95: f64,
    mean: f64,
    /// Nonzero if the first measurement may have been taken during an overload.
    provisional_flag: u64,
    collected: TrafficStats,
}

impl Baseline {
    pub fn p95(&self) -> Option<f64> {
        (self.p95 > 0.0).then_some(self.p95)
    }

    pub fn mean(&self) -> Option<f64> {
        self.p95().map(|_| self.mean)
    }

    pub fn is_provisional(&self) -> bool {
        self.provisional_flag != 0
    }

    pub fn confirm(&mut self) {
        self.provisional_flag = 0;
    }

    /// Adds `traffic` that violated no bound. `may_be_overload` is called for the first measurement
    /// only.
    pub fn observe(
        &mut self,
        traffic: &TrafficStats,
        may_be_overload: impl FnOnce(&TrafficStats) -> bool,
    ) {
        self.collected.add(traffic);
        let collected = self.collected;
        if !collected.has_samples(
            self.p95()
                .map_or(INITIAL_SAMPLE_COUNT, |_| UPDATE_SAMPLE_COUNT),
        ) {
            return;
        }
        self.collected = TrafficStats::default();
        if self.p95().is_none() {
            (self.p95, self.mean) = (compute_p95(&collected), collected.mean_latency());
            self.provisional_flag = may_be_overload(&collected).into();
        } else if compute_p95(&collected) < self.p95 {
            self.p95 += SMOOTHING_FACTOR * (compute_p95(&collected) - self.p95);
            self.mean += SMOOTHING_FACTOR * (collected.mean_latency() - self.mean);
        }
    }

    /// Replaces the baseline with the latency of `unloaded_traffic`, measured with spare capacity.
    pub fn recalibrate(&mut self, unloaded_traffic: &TrafficStats) {
        // A small sample estimates the mean well, but usually underestimates the p95.
        let scaled_p95 = self.p95 * unloaded_traffic.mean_latency() / self.mean.max(1.0);
        *self = Self {
            p95: compute_p95(unloaded_traffic).max(if self.is_provisional() {
                0.0
            } else {
                scaled_p95
            }),
            mean: unloaded_traffic.mean_latency(),
            ..Self::default()
        };
    }
}

fn compute_p95(traffic: &TrafficStats) -> f64 {
    traffic
        .compute_quantile(1.0 - MAX_SLOW_FRACTION)
        .max(MIN_P95_MS)
}
