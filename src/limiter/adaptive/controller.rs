//! The state machine that adjusts the scale.
//!
//! The backlog of an overloaded backend masks both its capacity and its base latency. The
//! controller therefore first drains the backlog and measures the latency. It then raises the scale
//! in large steps until requests queue in the backend, which is detectable before any of them
//! fails.

use bytemuck::{CheckedBitPattern, NoUninit};

use super::baseline::Baseline;
use super::health::{FetchCounts, Health, HealthTracker};
use super::traffic::{MIN_STABLE_SAMPLES, MeanEstimate, TrafficStats};
use super::{AdaptivePolicy, ConfiguredLimit, LatencyBound};
use crate::limiter::Millis;

/// Multiplies the scale in each interval whose reported load exceeds `AdaptivePolicy::high`.
const DECREASE_FACTOR: f64 = 0.9;
/// Multiplies the scale in each step of `Phase::Increase`.
const INCREASE_FACTOR: f64 = 1.05;
/// Multiplies the scale in each step of `Phase::Search`.
const SEARCH_FACTOR: f64 = 1.18;
/// Multiplies the scale when an overload gives no estimate of the capacity.
const OVERLOAD_DECREASE_FACTOR: f64 = 0.5;
/// A drain starts at this fraction of the overloaded backend's goodput.
const DRAIN_FACTOR: f64 = 0.4;
/// The backend has spare capacity if `goodput <= SPARE_CAPACITY_RATIO * peak_goodput`.
const SPARE_CAPACITY_RATIO: f64 = 0.7;
/// Multiplies a scale that overloaded the backend, to leave a safety margin.
const SAFETY_FACTOR: f64 = 0.9;
/// The fraction of the backend's measured capacity that a rate limit targets.
const TARGET_UTILIZATION: f64 = 0.93;
/// A mean latency above this multiple of `reference_latency` indicates queueing in the backend.
const QUEUEING_LATENCY_RATIO: f64 = 1.2;
/// Above this multiple of `reference_latency`, a search pauses for one interval.
const EARLY_QUEUEING_RATIO: f64 = 1.07;
/// The number of backoffs after an overshoot before the controller drains and searches again.
const MAX_BACKOFFS: u64 = 2;
/// A smaller latency increase may be caused by nginx's timer resolution.
const LATENCY_NOISE_MS: f64 = 3.0;
/// A drain or search with too few samples times out after this many intervals or `recover=`,
/// whichever is longer.
const MAX_IDLE_INTERVALS: u64 = 20;

/// The measurements of one interval.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Measurement {
    pub samples: FetchCounts,
    pub traffic: TrafficStats,
    /// The mean of the reported loads.
    pub load: Option<f64>,
    /// Whether a probe got no valid response. This blocks increases but causes no decrease.
    pub has_probe_failed: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, NoUninit, CheckedBitPattern)]
#[repr(u64)]
enum Phase {
    #[default]
    Hold,
    /// After `recover=` without overload, the scale rises by `INCREASE_FACTOR` per step.
    Increase,
    Drain,
    Search,
    /// One interval below `target`, to clear the backlog caused by an overshoot.
    Backoff,
}

#[derive(Clone, Copy, Debug, Default, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub(super) struct Controller {
    /// The effective limit divided by the configured limit.
    pub scale: f64,
    /// Fetches that started before this time are not sampled, because they ran under a previous
    /// limit.
    pub sample_start: Millis,
    /// Traffic before this time is not added to `window`, because it reflects a previous limit.
    measurement_start: Millis,
    phase: Phase,
    /// The scale at which a search or backoff ends.
    target: f64,
    /// The highest goodput per second since the overload began.
    peak_goodput: f64,
    /// The highest scale that the backend has sustained during the current increase.
    sustained_scale: f64,
    /// The mean latency before the scale changed.
    reference_latency: MeanEstimate,
    remaining_backoffs: u64,
    stable_since: Millis,
    last_drain: Millis,
    health_tracker: HealthTracker,
    baseline: Baseline,
    /// The traffic since the last decision. `last_window` is the traffic on which that decision was
    /// based.
    window: TrafficStats,
    last_window: TrafficStats,
}

/// The inputs of one step.
#[derive(Clone, Copy)]
struct StepContext<'a> {
    policy: &'a AdaptivePolicy,
    limit: ConfiguredLimit,
    health: Health,
    now: Millis,
}

impl Controller {
    pub fn new(policy: &AdaptivePolicy) -> Self {
        Self {
            scale: policy.max,
            ..Self::default()
        }
    }

    /// Returns the latency above which a response is slow, or `None` if it is unset or has no
    /// baseline yet.
    pub fn latency_bound(&self, policy: &AdaptivePolicy) -> Option<Millis> {
        match policy.latency? {
            LatencyBound::Fixed(bound) => Some(bound),
            LatencyBound::Multiple(multiplier) => {
                Some((self.baseline.p95()? * multiplier) as Millis)
            }
        }
    }

    pub fn is_rising(&self) -> bool {
        matches!(self.phase, Phase::Increase | Phase::Search)
    }

    /// Updates the scale from the `measurement` of one interval.
    pub fn update_scale(
        &mut self,
        policy: &AdaptivePolicy,
        limit: ConfiguredLimit,
        measurement: &Measurement,
        now: Millis,
    ) {
        let health = self
            .health_tracker
            .evaluate_samples(policy, measurement.samples, now);
        let context = StepContext {
            policy,
            limit,
            health,
            now,
        };
        if now > self.measurement_start + measurement.traffic.duration / 2 {
            self.window.add(&measurement.traffic);
        }
        let is_loaded = measurement.load.is_some_and(|load| load >= policy.low);
        if is_loaded || measurement.has_probe_failed {
            self.stable_since = now;
            if self.is_rising() {
                // The reported load stopped the increase before an overload.
                (self.phase, self.remaining_backoffs) = (Phase::Hold, 0);
            }
        }
        let idle_timeout = policy
            .recover_ms
            .max(MAX_IDLE_INTERVALS * policy.interval_ms);
        match self.phase {
            Phase::Hold | Phase::Increase => {
                self.step_steady(context, !is_loaded && !measurement.has_probe_failed)
            }
            Phase::Drain | Phase::Search if now > self.measurement_start + idle_timeout => {
                self.phase = Phase::Hold;
            }
            Phase::Drain => self.step_drain(context),
            Phase::Search => self.step_search(context),
            Phase::Backoff => self.transition_to(context, Phase::Hold, self.target, 0),
        }
        if !health.is_overloaded() && measurement.load.is_some_and(|load| load > policy.high) {
            self.scale *= DECREASE_FACTOR;
        }
        self.scale = self.scale.clamp(policy.min, policy.max);
    }

    fn step_steady(&mut self, context: StepContext, may_increase: bool) {
        if context.health.is_overloaded() {
            if !self.window.has_enough_samples() {
                self.window.add(&self.last_window);
            }
            let is_collapse = self.phase == Phase::Hold && self.has_latency_risen(2.0, 3.0);
            return match self.remaining_backoffs == 0 || is_collapse {
                true => self.start_drain(context),
                false => self.back_off(context),
            };
        }
        let (has_enough_samples, is_binding) = (
            self.window.has_enough_samples(),
            self.is_limit_binding(context),
        );
        if has_enough_samples {
            self.update_baseline(context);
            if self.baseline.is_provisional() {
                return self.start_drain(context);
            }
            if self.phase == Phase::Hold {
                (self.reference_latency, self.sustained_scale) =
                    (self.window.estimate_latency(), 0.0);
            } else if is_binding && self.has_latency_risen(QUEUEING_LATENCY_RATIO, 3.0) {
                return self.back_off(context);
            }
            self.update_sustained_scale(context);
            self.last_window = std::mem::take(&mut self.window);
        }
        let is_stable = context.now >= self.stable_since + context.policy.recover_ms;
        if self.scale >= context.policy.max {
            (self.phase, self.remaining_backoffs) = (Phase::Hold, 0);
        } else if may_increase && is_stable && context.health == Health::Healthy {
            // While the limit is binding, wait for enough responses before the next increase.
            if has_enough_samples || !is_binding {
                (self.phase, self.remaining_backoffs) = (Phase::Increase, MAX_BACKOFFS);
                self.scale *= INCREASE_FACTOR;
            }
        }
    }

    fn update_baseline(&mut self, context: StepContext) {
        let is_binding = self.is_limit_binding(context);
        // nginx may have started during an overload. Only the first responses were then fast.
        let may_be_overload = |initial_traffic: &TrafficStats| match context.policy.latency {
            Some(LatencyBound::Multiple(multiplier)) => {
                let has_wide_spread = initial_traffic.compute_quantile(0.95)
                    > multiplier * initial_traffic.compute_quantile(0.0).max(5.0);
                has_wide_spread
                    && (is_binding || initial_traffic.completion_ratio() < SPARE_CAPACITY_RATIO)
            }
            Some(LatencyBound::Fixed(_)) | None => false,
        };
        self.baseline.observe(&self.window, may_be_overload);
    }

    fn start_drain(&mut self, context: StepContext) {
        let (window, effective_scale) = (self.window, self.effective_scale(context));
        if window.sample_count() < MIN_STABLE_SAMPLES {
            return self.transition_to(
                context,
                Phase::Hold,
                effective_scale * OVERLOAD_DECREASE_FACTOR,
                context.policy.interval_ms,
            );
        }
        let is_repeat =
            self.last_drain != 0 && context.now < self.last_drain + context.policy.recover_ms;
        self.target = match context.health {
            _ if is_repeat => effective_scale * SAFETY_FACTOR * SAFETY_FACTOR,
            Health::Failing => effective_scale * SAFETY_FACTOR,
            // The latency may be unrelated to the load.
            Health::Slow | Health::Inconclusive | Health::Healthy => self.scale,
        };
        (self.peak_goodput, self.last_drain) = (window.compute_goodput(), context.now);
        self.reference_latency = window.estimate_latency();
        let sustainable_fraction = match context.limit {
            ConfiguredLimit::Rate { .. } => window.completion_ratio().max(0.4),
            ConfiguredLimit::Concurrency { .. } => (self.baseline.mean())
                .map_or(1.0, |baseline_mean| {
                    baseline_mean / window.mean_latency().max(1.0)
                }),
        };
        self.decrease_scale_to(
            context,
            effective_scale * DRAIN_FACTOR * sustainable_fraction.clamp(0.25, 1.0),
        );
    }

    fn step_drain(&mut self, context: StepContext) {
        let (window, is_at_min) = (self.window, self.scale <= context.policy.min);
        let has_enough_samples = window.has_enough_samples();
        if has_enough_samples && window.served > window.started + window.started / 5 + 2 {
            // The backlog is still shrinking.
            self.peak_goodput = self.peak_goodput.max(window.compute_goodput());
            return self.transition_to(context, Phase::Drain, self.scale, 0);
        }
        let is_fixed = matches!(context.policy.latency, Some(LatencyBound::Fixed(_)));
        let violates_bound =
            context.health == Health::Failing || context.health == Health::Slow && is_fixed;
        if !has_enough_samples && !violates_bound {
            return;
        }
        let (mean, reference_mean) = (window.mean_latency(), self.reference_latency.value);
        let is_healthy = (self.baseline.mean())
            .is_some_and(|baseline_mean| mean <= QUEUEING_LATENCY_RATIO * baseline_mean);
        // Under a rate limit a backlog either grows or clears. Under a concurrency limit it can
        // persist.
        let has_cleared =
            matches!(context.limit, ConfiguredLimit::Rate { .. }) && mean < reference_mean / 2.0;
        let is_below_peak = window.compute_goodput() <= SPARE_CAPACITY_RATIO * self.peak_goodput
            || is_at_min && !self.is_limit_binding(context);
        let has_spare_capacity = is_healthy && !self.baseline.is_provisional()
            || has_cleared
            || is_below_peak && !self.has_latency_risen(QUEUEING_LATENCY_RATIO, 2.0);
        self.reference_latency = window.estimate_latency();
        if has_spare_capacity && !violates_bound {
            let provisional_p95 = self
                .baseline
                .p95()
                .filter(|_| self.baseline.is_provisional());
            self.baseline.recalibrate(&window);
            let bound = self.latency_bound(context.policy).unwrap_or(0);
            if provisional_p95.is_some_and(|p95| p95 <= bound as f64) {
                // The provisional baseline was valid, so the backend was not overloaded.
                self.last_drain = 0;
                return self.transition_to(context, Phase::Hold, self.target, 0);
            }
            self.sustained_scale = self.effective_scale(context);
            let known_safe_scale =
                self.sustained_scale * self.peak_goodput / window.compute_goodput();
            return self.raise_scale(context, known_safe_scale);
        }
        // The goodput of a thrashing backend rises after each cut.
        let has_goodput_risen = window.compute_goodput() * SAFETY_FACTOR > self.peak_goodput;
        self.peak_goodput = self.peak_goodput.max(window.compute_goodput());
        if !is_at_min
            && (context.health.is_overloaded()
                || has_goodput_risen
                || self.baseline.is_provisional())
        {
            return self.decrease_scale_to(
                context,
                self.effective_scale(context) * OVERLOAD_DECREASE_FACTOR,
            );
        }
        if is_below_peak && !violates_bound {
            // The latency is still changing.
            return self.transition_to(context, Phase::Drain, self.scale, 0);
        }
        self.baseline.confirm();
        self.transition_to(context, Phase::Hold, self.scale, 0);
    }

    fn step_search(&mut self, context: StepContext) {
        self.remaining_backoffs = MAX_BACKOFFS;
        let (has_enough_samples, is_binding) = (
            self.window.has_enough_samples(),
            self.is_limit_binding(context),
        );
        if context.health.is_overloaded()
            || has_enough_samples
                && is_binding
                && self.has_latency_risen(QUEUEING_LATENCY_RATIO, 3.0)
        {
            return self.back_off(context);
        }
        if has_enough_samples {
            let may_be_queueing = context.health != Health::Healthy
                || is_binding && self.has_latency_risen(EARLY_QUEUEING_RATIO, 1.5);
            self.update_sustained_scale(context);
            self.reference_latency = self
                .reference_latency
                .combine(self.window.estimate_latency());
            if may_be_queueing {
                self.window = TrafficStats::default();
            } else if self.scale >= self.target {
                self.transition_to(context, Phase::Hold, self.scale, 0);
            } else {
                self.raise_scale(context, 0.0);
            }
        }
    }

    /// Multiplies the scale by `SEARCH_FACTOR`, or raises it to `known_safe_scale` if that is
    /// higher, up to `target`.
    fn raise_scale(&mut self, context: StepContext, known_safe_scale: f64) {
        let next_scale =
            (self.scale * SEARCH_FACTOR).max(self.scale + scale_per_slot(context.limit));
        self.target = self.target.min(context.policy.max).max(self.scale);
        self.transition_to(
            context,
            Phase::Search,
            next_scale.max(known_safe_scale).min(self.target),
            0,
        );
        self.measurement_start += self.reference_latency.value as Millis;
    }

    fn update_sustained_scale(&mut self, context: StepContext) {
        let served_scale = self.effective_scale(context) * self.window.completion_ratio().min(1.0);
        self.sustained_scale = self.sustained_scale.max(served_scale);
    }

    /// Lowers the scale after an overshoot, when the capacity is slightly below the limit.
    fn back_off(&mut self, context: StepContext) {
        let (interval, mean) = (context.policy.interval_ms, self.window.mean_latency());
        self.remaining_backoffs = self.remaining_backoffs.saturating_sub(1);
        match context.limit {
            ConfiguredLimit::Rate { .. } => {
                self.update_sustained_scale(context);
                self.target = TARGET_UTILIZATION
                    * self
                        .sustained_scale
                        .clamp(self.scale * OVERLOAD_DECREASE_FACTOR, self.scale);
                // The backlog grew throughout `window`, so it is now about twice its mean.
                let backlog_ms = 2.5 * (mean - self.reference_latency.value);
                let factor = (1.0 - backlog_ms / interval as f64).clamp(0.25, 1.0);
                self.transition_to(context, Phase::Backoff, self.target * factor, interval);
            }
            ConfiguredLimit::Concurrency { .. } => {
                let factor = (self.reference_latency.value / mean.max(1.0))
                    .clamp(OVERLOAD_DECREASE_FACTOR, SAFETY_FACTOR);
                let effective_scale = self.effective_scale(context);
                let scale =
                    (effective_scale * factor).min(effective_scale - scale_per_slot(context.limit));
                self.transition_to(context, Phase::Hold, scale, interval);
            }
        }
        self.sustained_scale = 0.0;
    }

    fn decrease_scale_to(&mut self, context: StepContext, scale: f64) {
        // The time to clear the backlog is about the current mean latency.
        let backlog_ms = context
            .policy
            .interval_ms
            .max(self.window.mean_latency() as Millis);
        self.transition_to(context, Phase::Drain, scale, backlog_ms);
    }

    /// Sets `phase` and `scale`, and ignores the fetches that start within `settling_ms`.
    fn transition_to(
        &mut self,
        context: StepContext,
        phase: Phase,
        scale: f64,
        settling_ms: Millis,
    ) {
        (self.phase, self.scale, self.stable_since) = (phase, scale, context.now);
        (self.sample_start, self.measurement_start) =
            (context.now + settling_ms, context.now + settling_ms);
        (self.window, self.last_window) = Default::default();
        self.health_tracker = HealthTracker::default();
    }

    /// Returns `min(scale, utilization)`. A cut relative to `scale` alone might not reduce the
    /// traffic.
    fn effective_scale(&self, context: StepContext) -> f64 {
        match (
            self.window.compute_utilization(context.limit),
            context.limit,
        ) {
            // The limit is rounded to whole slots.
            (Some(utilization), ConfiguredLimit::Concurrency { .. }) => {
                utilization.min(self.scale + scale_per_slot(context.limit) / 2.0)
            }
            (Some(utilization), ConfiguredLimit::Rate { .. }) => utilization.min(self.scale),
            (None, _) => self.scale,
        }
    }

    /// Returns whether the limit, rather than the demand, bounds the traffic.
    fn is_limit_binding(&self, context: StepContext) -> bool {
        self.window.started > 0
            && self.effective_scale(context) + scale_per_slot(context.limit) / 2.0
                >= 0.85 * self.scale
    }

    /// Returns whether the mean latency exceeds `reference_latency` by `factor`, by
    /// `standard_errors`, and by `LATENCY_NOISE_MS`.
    fn has_latency_risen(&self, factor: f64, standard_errors: f64) -> bool {
        let (reference_latency, current_latency) =
            (self.reference_latency, self.window.estimate_latency());
        let noise_threshold = reference_latency.value
            + standard_errors * reference_latency.error.hypot(current_latency.error);
        current_latency.value
            > noise_threshold
                .max(reference_latency.value * factor)
                .max(reference_latency.value + LATENCY_NOISE_MS)
    }
}

fn scale_per_slot(limit: ConfiguredLimit) -> f64 {
    match limit {
        ConfiguredLimit::Rate { .. } => 0.0,
        ConfiguredLimit::Concurrency { slots } => 1.0 / slots.max(1) as f64,
    }
}
