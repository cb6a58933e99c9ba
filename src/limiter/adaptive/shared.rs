//! One controller shared by the workers of a node. Any worker records samples, and one at a time
//! runs a step.

use std::sync::atomic::{
    AtomicU64,
    Ordering::{AcqRel, Acquire, Relaxed},
};

use super::controller::{Controller, Measurement};
use super::health::{FetchCounts, is_failing};
use super::traffic::{BOUNDS_MS, BUCKET_COUNT, TrafficStats};
use super::{AdaptivePolicy, ConfiguredLimit, LatencyBound};
use crate::limiter::{Histogram, Millis};
use crate::shared_struct;

const CONTROLLER_WORDS: usize = size_of::<Controller>() / size_of::<u64>();

shared_struct! {
    /// The shared memory of one adaptive limit. All-zero memory means `scale == Policy::max`.
    pub struct ControllerState {
        next_step: AtomicU64,
        last_step: AtomicU64,
        // Copies of the controller's fields that fetches read. 0 means unset.
        scale: AtomicU64,
        sample_start: AtomicU64,
        latency_bound: AtomicU64,
        is_rising: AtomicU64,
        controller: [AtomicU64; CONTROLLER_WORDS],
        counters: IntervalCounters,
    }
}

shared_struct! {
    /// The samples recorded since the last step.
    #[repr(align(64))]
    struct IntervalCounters {
        started: AtomicU64,
        permits: AtomicU64,
        peak_in_flight: AtomicU64,
        served: AtomicU64,
        total: AtomicU64,
        failed: AtomicU64,
        slow: AtomicU64,
        /// `count << 32 | sum` of the reported loads, with `sum` in thousandths.
        loads: AtomicU64,
        has_probe_failed: AtomicU64,
        latencies: Histogram<BUCKET_COUNT>,
    }
}

/// The result of one fetch, taken when its response header arrives or when it ends without one.
#[derive(Clone, Copy, Debug)]
pub struct FetchResult {
    pub started_at: Millis,
    pub elapsed_ms: Millis,
    /// Whether the fetch failed. `None` if the client disconnected before that was known.
    pub failed: Option<bool>,
}

#[derive(Clone, Copy)]
pub struct SharedController<'a> {
    policy: &'a AdaptivePolicy,
    state: &'a ControllerState,
}

impl<'a> SharedController<'a> {
    pub fn new(policy: &'a AdaptivePolicy, state: &'a ControllerState) -> Self {
        Self { policy, state }
    }

    /// The effective limit divided by the configured limit.
    pub fn scale(&self) -> f64 {
        match self.state.scale.load(Relaxed) {
            0 => self.policy.max,
            bits => f64::from_bits(bits).clamp(self.policy.min, self.policy.max),
        }
    }

    /// Returns the latency above which a response is slow, or `None` if it is unset or has no
    /// baseline yet.
    pub fn latency_bound(&self) -> Option<Millis> {
        match self.policy.latency? {
            LatencyBound::Fixed(bound) => Some(bound),
            LatencyBound::Multiple(_) => {
                Some(self.state.latency_bound.load(Relaxed)).filter(|bound| *bound > 0)
            }
        }
    }

    /// Records the start of a fetch. In a `concurrency=` zone, `in_flight` is the slot count of its
    /// key, including this fetch.
    pub fn record_start(&self, cost: u64, in_flight: u64) {
        let counters = &self.state.counters;
        counters.started.fetch_add(1, Relaxed);
        counters.permits.fetch_add(cost, Relaxed);
        if in_flight > counters.peak_in_flight.load(Relaxed) {
            counters.peak_in_flight.fetch_max(in_flight, Relaxed);
        }
    }

    /// Records `result`. Returns whether a step is now due immediately.
    pub fn record_result(&self, result: FetchResult) -> bool {
        let counters = &self.state.counters;
        let increment_if =
            |counter: &AtomicU64, condition: bool| condition.then(|| counter.fetch_add(1, Relaxed));
        let is_success = result.failed == Some(false);
        increment_if(&counters.served, is_success);
        if result.started_at < self.state.sample_start.load(Relaxed) {
            return false;
        }
        let is_slow = (self.latency_bound()).is_some_and(|bound| result.elapsed_ms > bound);
        increment_if(&counters.total, is_slow || result.failed.is_some());
        increment_if(&counters.slow, is_slow);
        if is_success {
            counters.latencies.observe(&BOUNDS_MS, result.elapsed_ms);
        }
        result.failed == Some(true) && self.count_failure()
    }

    /// Turns a success that [`Self::record_result`] counted into a failure, and returns the same flag.
    pub fn record_late_failure(&self, started_at: Millis) -> bool {
        let counters = &self.state.counters;
        let replaces_success = (counters
            .served
            .try_update(Relaxed, Relaxed, |count| count.checked_sub(1)))
        .is_ok();
        if started_at < self.state.sample_start.load(Relaxed) {
            return false;
        }
        // The success was counted in an earlier interval, so this one gets a new sample.
        if !replaces_success {
            counters.total.fetch_add(1, Relaxed);
        }
        self.count_failure()
    }

    fn count_failure(&self) -> bool {
        let counters = &self.state.counters;
        let failure_count = counters.failed.fetch_add(1, Relaxed) + 1;
        // A backend that fails immediately also releases each slot immediately. One excess slot
        // would then fail the entire queue before the interval ends.
        let is_urgent = self.state.is_rising.load(Relaxed) != 0
            && is_failing(self.policy, failure_count, counters.total.load(Relaxed));
        if is_urgent {
            self.state.next_step.store(0, Relaxed);
        }
        is_urgent
    }

    /// Records a `load` between 0 and 1.
    pub fn record_load(&self, load: f64) {
        let loads = &self.state.counters.loads;
        // Further samples would add no information, and would overflow the sum.
        if loads.load(Relaxed) >> 32 < 4_000_000 {
            loads.fetch_add(1 << 32 | (load * 1000.0).round() as u64, Relaxed);
        }
    }

    /// Records whether the last probe `failed`. Returns whether that differs from the previous
    /// result.
    pub fn record_probe_result(&self, failed: bool) -> bool {
        self.state
            .counters
            .has_probe_failed
            .swap(failed.into(), Relaxed)
            != u64::from(failed)
    }

    /// Moves the next step to at most `now + interval_ms`, in case a reload shortened the interval.
    pub fn reschedule_step(&self, now: Millis) {
        (self.state.next_step).fetch_min(now + self.policy.interval_ms, Relaxed);
    }

    /// The time at which the next step is due.
    pub fn next_step_time(&self) -> Millis {
        self.state.next_step.load(Relaxed)
    }

    /// Runs a step if one is due and no other worker has claimed it, and returns the new scale. A
    /// worker that is killed during a step leaves some fields one step stale, which is harmless.
    pub fn run_step_if_due(
        &self,
        limit: ConfiguredLimit,
        has_probe: bool,
        now: Millis,
    ) -> Option<f64> {
        if !self.claim_step(now) {
            return None;
        }
        let state = self.state;
        let words = state.controller.each_ref().map(|word| word.load(Relaxed));
        let mut controller =
            bytemuck::checked::try_cast(words).unwrap_or_else(|_| Controller::new(self.policy));
        controller.scale = self.scale();
        controller.update_scale(
            self.policy,
            limit,
            &self.take_measurement(has_probe, now),
            now,
        );

        let words: [u64; CONTROLLER_WORDS] = bytemuck::cast(controller);
        (state.controller.iter().zip(words)).for_each(|(word, value)| word.store(value, Relaxed));
        state.scale.store(controller.scale.to_bits(), Relaxed);
        state.sample_start.store(controller.sample_start, Relaxed);
        state
            .is_rising
            .store(controller.is_rising().into(), Relaxed);
        let bound = controller.latency_bound(self.policy);
        state.latency_bound.store(bound.unwrap_or(0), Relaxed);
        Some(controller.scale)
    }

    fn claim_step(&self, now: Millis) -> bool {
        let interval = self.policy.interval_ms;
        // Align to multiples of `interval` on the shared clock, so that timer delays do not
        // accumulate.
        let next_deadline = |deadline| (deadline <= now).then_some((now / interval + 1) * interval);
        (self
            .state
            .next_step
            .try_update(AcqRel, Acquire, next_deadline))
        .is_ok()
    }

    fn take_measurement(&self, has_probe: bool, now: Millis) -> Measurement {
        let counters = &self.state.counters;
        let take_count = |counter: &AtomicU64| counter.swap(0, Relaxed);
        let loads = take_count(&counters.loads);
        let (latencies, latency_sum) = counters.latencies.take();
        Measurement {
            samples: FetchCounts {
                total: take_count(&counters.total),
                failed: take_count(&counters.failed),
                slow: take_count(&counters.slow),
            },
            traffic: TrafficStats {
                duration: match self.state.last_step.swap(now, Relaxed) {
                    0 => 0,
                    last_step => now.saturating_sub(last_step),
                },
                started: take_count(&counters.started),
                permits: take_count(&counters.permits),
                peak_in_flight: take_count(&counters.peak_in_flight),
                served: take_count(&counters.served),
                latencies,
                latency_sum,
            },
            load: (loads != 0).then(|| f64::from(loads as u32) / 1000.0 / (loads >> 32) as f64),
            has_probe_failed: has_probe && counters.has_probe_failed.load(Relaxed) != 0,
        }
    }
}
