//! Tests whether enough fetches were slow or failed to classify the backend as overloaded.

use bytemuck::{Pod, Zeroable};

use super::AdaptivePolicy;
use crate::limiter::{MINUTE, Millis};

/// `latency=` bounds the 95th percentile, so this fraction of responses may be slower.
pub(super) const MAX_SLOW_FRACTION: f64 = 0.05;
const MIN_SAMPLES: u64 = 10;
/// Inconclusive samples are discarded after this time.
const MAX_AGE: Millis = MINUTE;

/// The number of sampled fetches, and how many of them failed or were slow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct FetchCounts {
    pub total: u64,
    pub failed: u64,
    pub slow: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Health {
    Healthy,
    /// A bound is exceeded, but not by a statistically significant amount.
    Inconclusive,
    Slow,
    Failing,
}

impl Health {
    pub fn is_overloaded(self) -> bool {
        self >= Self::Slow
    }
}

/// Accumulates samples that exceed a bound until the result is statistically significant.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct HealthTracker {
    samples: FetchCounts,
    started_at: Millis,
}

impl HealthTracker {
    pub fn evaluate_samples(
        &mut self,
        policy: &AdaptivePolicy,
        new_counts: FetchCounts,
        now: Millis,
    ) -> Health {
        if self.samples.total == 0 || now > self.started_at + MAX_AGE {
            (self.samples, self.started_at) = (FetchCounts::default(), now);
        }
        let samples = &mut self.samples;
        samples.total += new_counts.total;
        samples.failed += new_counts.failed;
        samples.slow += new_counts.slow;

        let signals = [
            (samples.failed, policy.errors, Health::Failing),
            (
                samples.slow,
                policy.latency.map(|_| MAX_SLOW_FRACTION),
                Health::Slow,
            ),
        ];
        let worst_health = (signals.into_iter())
            .filter_map(|(bad_count, max_fraction, unhealthy_state)| {
                classify_samples(bad_count, samples.total, max_fraction?, unhealthy_state)
            })
            .max();
        if worst_health.is_none_or(Health::is_overloaded) {
            *self = Self::default();
        }
        worst_health.unwrap_or(Health::Healthy)
    }
}

pub(super) fn is_failing(policy: &AdaptivePolicy, failed: u64, total: u64) -> bool {
    let classify = |max_fraction| classify_samples(failed, total, max_fraction, Health::Failing);
    policy.errors.and_then(classify) == Some(Health::Failing)
}

/// Returns `None` if `bad_count <= total * max_fraction`, and `unhealthy_state` if the excess is
/// significant.
fn classify_samples(
    bad_count: u64,
    total: u64,
    max_fraction: f64,
    unhealthy_state: Health,
) -> Option<Health> {
    let allowed_count = total as f64 * max_fraction;
    // The mean plus 3 standard deviations plus 2, which a backend within `max_fraction` rarely
    // reaches.
    let significance_threshold =
        allowed_count + 3.0 * (allowed_count * (1.0 - max_fraction)).sqrt() + 2.0;
    (bad_count as f64 > allowed_count).then_some(match bad_count {
        _ if total >= MIN_SAMPLES && bad_count as f64 >= significance_threshold => unhealthy_state,
        1 => Health::Healthy,
        _ => Health::Inconclusive,
    })
}
