//! The measurements of an overload run. Times are in seconds since its start.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::load::ClientResult;
use super::origin::{Origin, OriginModel, OriginRequest};

/// The entire run, including responses that arrive after the load has stopped.
pub const ENTIRE_RUN: Range<f64> = 0.0..f64::INFINITY;

/// The two client groups of a run.
#[derive(Clone, Copy)]
pub enum ClientGroup {
    /// The clients that cause the overload.
    Flood,
    /// The clients that must be protected: cache hits, low-rate tenants or high-priority requests.
    Background,
}

pub struct LoadRecording {
    /// The name of the limiter under test.
    pub name: &'static str,
    pub duration_seconds: f64,
    start: Instant,
    model: OriginModel,
    origin_requests: Vec<OriginRequest>,
    results: [Vec<ClientResult>; 2],
}

impl LoadRecording {
    /// `results` is indexed by [`ClientGroup`].
    pub(super) fn new(
        name: &'static str,
        duration_seconds: f64,
        start: Instant,
        origin: &Origin,
        results: [Vec<ClientResult>; 2],
    ) -> Self {
        let mut origin_requests = origin.take_requests();
        origin_requests.sort_by_key(|request| request.arrived_at);
        Self {
            name,
            duration_seconds,
            start,
            model: origin.model,
            origin_requests,
            results,
        }
    }

    /// Returns the interval in which load was sent.
    pub fn load_interval(&self) -> Range<f64> {
        0.0..self.duration_seconds
    }

    /// Returns the peak number of requests in flight at the origin during `interval`.
    pub fn compute_peak_concurrency(&self, interval: Range<f64>) -> usize {
        let concurrency_levels = self
            .filter_origin_requests(interval)
            .map(|request| request.concurrency);
        concurrency_levels.max().unwrap_or(0)
    }

    /// Returns the utilization of the origin's handlers during `interval`, from 0 to 1.
    pub fn compute_utilization(&self, interval: Range<f64>) -> f64 {
        let busy_time: Duration = self
            .filter_origin_requests(interval.clone())
            .map(|request| request.busy_time)
            .sum();
        busy_time.as_secs_f64() / (interval.end - interval.start) / self.model.handler_count as f64
    }

    /// Returns the fraction of the origin's requests in `interval` that failed.
    pub fn compute_error_ratio(&self, interval: Range<f64>) -> f64 {
        let failures = self
            .filter_origin_requests(interval.clone())
            .filter(|request| request.has_failed);
        failures.count() as f64 / self.filter_origin_requests(interval).count().max(1) as f64
    }

    /// Returns the maximum number of origin requests in any 1 s window.
    pub fn compute_peak_rate(&self) -> usize {
        let count_in_window = |(index, first): (usize, &OriginRequest)| {
            let end = first.arrived_at + Duration::from_secs(1);
            self.origin_requests[index..].partition_point(|request| request.arrived_at < end)
        };
        let window_counts = self.origin_requests.iter().enumerate().map(count_in_window);
        window_counts.max().unwrap_or(0)
    }

    /// Returns the successful responses per second of `ClientGroup::Flood` during `interval`.
    pub fn compute_goodput(&self, interval: Range<f64>) -> f64 {
        let is_counted = |result: &&ClientResult| {
            result.is_success && interval.contains(&self.to_elapsed_seconds(result.completed_at))
        };
        let results = self.results[ClientGroup::Flood as usize].iter();
        results.filter(is_counted).count() as f64 / (interval.end - interval.start)
    }

    /// Returns the number of requests that `clients` sent during `interval`, and how many of them
    /// failed.
    pub fn count_sent_and_failed(
        &self,
        clients: ClientGroup,
        interval: Range<f64>,
    ) -> (usize, usize) {
        let failures = self
            .filter_client_results(clients, interval.clone())
            .filter(|result| !result.is_success);
        (
            self.filter_client_results(clients, interval).count(),
            failures.count(),
        )
    }

    pub fn compute_failure_ratio(&self, clients: ClientGroup, interval: Range<f64>) -> f64 {
        let (sent_count, failure_count) = self.count_sent_and_failed(clients, interval);
        failure_count as f64 / sent_count.max(1) as f64
    }

    /// Returns the p99 latency of successful requests, minus the origin's service time.
    pub fn compute_p99_wait(&self, clients: ClientGroup, interval: Range<f64>) -> Option<Duration> {
        let compute_wait = |result: &ClientResult| {
            (result.completed_at - result.sent_at).saturating_sub(self.model.service_time)
        };
        let successes = self
            .filter_client_results(clients, interval)
            .filter(|result| result.is_success);
        let mut waits: Vec<Duration> = successes.map(compute_wait).collect();
        waits.sort();
        waits.get(waits.len() * 99 / 100).copied()
    }

    fn filter_client_results(
        &self,
        clients: ClientGroup,
        interval: Range<f64>,
    ) -> impl Iterator<Item = &ClientResult> {
        (self.results[clients as usize].iter())
            .filter(move |result| interval.contains(&self.to_elapsed_seconds(result.sent_at)))
    }

    fn filter_origin_requests(&self, interval: Range<f64>) -> impl Iterator<Item = &OriginRequest> {
        (self.origin_requests.iter())
            .filter(move |request| interval.contains(&self.to_elapsed_seconds(request.arrived_at)))
    }

    fn to_elapsed_seconds(&self, instant: Instant) -> f64 {
        (instant - self.start).as_secs_f64()
    }
}
