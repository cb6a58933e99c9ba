//! The request counts and intervals that follow from the published limits.

use std::time::Duration;

use crate::limits::{LimitKind, PublishedLimit};

/// A rate is paced for up to this many times its burst, so that a slower leak becomes visible.
const PACED_RATE_BURSTS: f64 = 10.0;
/// The maximum value of `--limit` and of `--flood`, in requests.
pub const MAX_REQUESTS: u32 = 100_000;

impl PublishedLimit {
    /// Returns the number of requests per window of a compliant client: 95% of the limit.
    fn compute_compliant_count(&self) -> u64 {
        (self.requests * 95 / 100).max(1)
    }

    fn compute_compliant_interval(&self) -> Duration {
        self.window.div_f64(self.requests as f64 * 0.95)
    }

    /// Returns a request count that no correct limiter admits at once: over 110% of the limit.
    fn compute_excessive_count(&self) -> u64 {
        self.requests * 110 / 100 + 1
    }

    /// Whether a correct limiter must refuse one of `request_count` requests within `duration`.
    fn is_exceeded_by(&self, request_count: u64, duration: Duration) -> bool {
        let window_count = duration.div_duration_f64(self.window);
        match self.kind {
            LimitKind::Rate => {
                request_count
                    >= self.compute_excessive_count()
                        + (self.requests as f64 * window_count).ceil() as u64
            }
            LimitKind::Window | LimitKind::Calendar => {
                request_count >= self.compute_excessive_count() && window_count < 1.0
            }
        }
    }
}

/// A limit is short if its window is at most `max_wait`. The requests of all steps share one window
/// of each long limit.
#[derive(Clone, Copy)]
pub struct TestPlan<'a> {
    /// At least one.
    pub limits: &'a [PublishedLimit],
    /// The maximum duration of one pacing or waiting step.
    pub max_wait: Duration,
    pub flood: Option<u64>,
}

impl TestPlan<'_> {
    fn is_short(&self, limit: &PublishedLimit) -> bool {
        limit.window <= self.max_wait
    }

    fn iter_limits(&self, is_short: bool) -> impl Iterator<Item = &PublishedLimit> {
        (self.limits.iter()).filter(move |limit| self.is_short(limit) == is_short)
    }

    /// Returns the idle time after which every short limit is unused, if there is one.
    pub fn get_recovery_time(&self) -> Option<Duration> {
        self.iter_limits(true).map(|limit| limit.window).max()
    }

    pub fn get_longest_window(&self) -> Duration {
        self.limits
            .iter()
            .map(|limit| limit.window)
            .max()
            .unwrap_or_default()
    }

    pub fn has_rate(&self) -> bool {
        self.limits
            .iter()
            .any(|limit| limit.kind == LimitKind::Rate)
    }

    /// Returns the interval and the number of the paced requests.
    pub fn get_pacing(&self) -> (Duration, u64) {
        let pacing_limits = self.iter_limits(self.get_recovery_time().is_some());
        let slowest = pacing_limits
            .max_by_key(|limit| limit.compute_compliant_interval())
            .expect("a plan has a limit");
        let interval = slowest.compute_compliant_interval();
        let max_wait_count = self.max_wait.div_duration_f64(interval) as u64;
        let count = match slowest.kind {
            _ if !self.is_short(slowest) => max_wait_count,
            LimitKind::Rate => {
                max_wait_count.min((slowest.requests as f64 * PACED_RATE_BURSTS) as u64)
            }
            // Continue into a second window, to detect a limiter that releases quota late.
            LimitKind::Window | LimitKind::Calendar => {
                slowest.compute_compliant_count() + slowest.compute_compliant_count().div_ceil(10)
            }
        };
        // Half of each long limit is reserved for the burst.
        let budgets = self
            .iter_limits(false)
            .map(|limit| limit.compute_compliant_count() / 2);
        (
            interval,
            budgets
                .fold(count, u64::min)
                .clamp(1, 2 * u64::from(MAX_REQUESTS)),
        )
    }

    /// Returns how many requests after the recovery time are compliant, and how many exceed a limit.
    pub fn get_burst_counts(&self, paced_count: u64) -> (u64, u64) {
        let get_min = |get_count: fn(&PublishedLimit) -> u64| {
            let get_unused_count = |limit| {
                get_count(limit).saturating_sub(if self.is_short(limit) { 0 } else { paced_count })
            };
            self.limits.iter().map(get_unused_count).min().unwrap_or(0)
        };
        (
            get_min(PublishedLimit::compute_compliant_count),
            get_min(PublishedLimit::compute_excessive_count),
        )
    }

    /// Whether some limit must have refused a request. Each argument is `(request_count, duration)`,
    /// since the start of the burst and since the start of the run.
    pub fn is_exceeded(&self, burst: (u64, Duration), run: (u64, Duration)) -> bool {
        self.limits.iter().any(|limit| {
            let (request_count, duration) = if self.is_short(limit) { burst } else { run };
            limit.is_exceeded_by(request_count, duration)
        })
    }
}
