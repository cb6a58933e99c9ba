//! The history of a run: client requests, backend fetches and injected faults.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::Rule;
use super::deployment::Route;
use super::faults::RECOVERY_TIMEOUT;

/// In seconds since the start of the run.
pub type TimeSpan = Range<f64>;

pub fn spans_overlap(a: &TimeSpan, b: &TimeSpan) -> bool {
    a.start < b.end && b.start < a.end
}

pub fn sleep_seconds(seconds: f64) {
    sleep(Duration::from_secs_f64(seconds.max(0.0)));
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientKind {
    /// Exceeds the limit, on one key that all such clients share.
    OverLimit,
    /// Stays within the limit, on its own key.
    Compliant,
    /// Uses a new key for each request.
    UniqueKey,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestResult {
    Response {
        status: u16,
        is_fallback: bool,
        /// Whether there is exactly one `Retry-After` header, with a positive integer.
        has_retry_after: bool,
    },
    ConnectionError,
    TimedOut,
}

impl RequestResult {
    pub fn from_response(result: &io::Result<crate::Response>) -> Self {
        match result {
            Ok(response) => Self::Response {
                status: response.status,
                is_fallback: response.header("X-Source") == Some("fallback"),
                has_retry_after: matches!(
                    response.headers.get_all("Retry-After")[..],
                    [seconds] if seconds.parse::<std::num::NonZeroU64>().is_ok()
                ),
            },
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Self::TimedOut,
            Err(_) => Self::ConnectionError,
        }
    }
}

/// A request as recorded by its client. `span.start` also serves as its ID.
#[derive(Clone, Debug)]
pub struct ClientRequest {
    pub client: ClientKind,
    pub route: Route,
    pub node: usize,
    pub span: TimeSpan,
    /// The time of the previous request on its connection, or `None` for a new connection.
    pub idle_since: Option<f64>,
    pub cost: u64,
    pub result: RequestResult,
}

impl ClientRequest {
    pub fn get_status(&self) -> Option<u16> {
        match self.result {
            RequestResult::Response { status, .. } => Some(status),
            _ => None,
        }
    }
}

/// A request as recorded by the backend.
#[derive(Clone, Debug)]
pub struct Fetch {
    pub route: Route,
    pub node: usize,
    pub is_over_limit_key: bool,
    /// The client's send time, which identifies the `ClientRequest`.
    pub sent_at: f64,
    pub span: TimeSpan,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Kill(usize),
    Reload(usize),
    Upgrade(usize),
    Freeze,
    Restart,
    Failover,
    /// Redis was slow to respond because the machine was overloaded.
    Stall,
}

#[derive(Default)]
pub struct HistoryEntries {
    pub requests: Vec<ClientRequest>,
    pub fetches: Vec<Fetch>,
    pub faults: Vec<(Fault, TimeSpan)>,
    pub abort_count: usize,
    /// Violations detected during the run, with their details.
    pub violations: Vec<(Rule, String)>,
    /// The largest growth of any process over its baseline.
    pub max_memory_growth_kb: usize,
    pub max_handle_growth: usize,
}

impl HistoryEntries {
    /// Returns the spans of Redis faults, each extended by `RECOVERY_TIMEOUT`.
    pub fn list_outages(&self) -> Vec<TimeSpan> {
        use Fault::{Failover, Freeze, Restart, Stall};
        (self.faults.iter())
            .filter(|(kind, _)| matches!(kind, Freeze | Restart | Failover | Stall))
            .map(|(_, span)| span.start..span.end + RECOVERY_TIMEOUT)
            .collect()
    }
}

/// A shared handle: clones append to the same entries.
#[derive(Clone)]
pub struct History {
    start: Instant,
    entries: Arc<Mutex<HistoryEntries>>,
}

impl History {
    pub fn start() -> Self {
        Self {
            start: Instant::now(),
            entries: Arc::default(),
        }
    }

    pub fn now(&self) -> f64 {
        self.start.elapsed().as_secs_f64()
    }

    pub fn lock_entries(&self) -> MutexGuard<'_, HistoryEntries> {
        self.entries.lock().unwrap()
    }

    pub fn record_fault(&self, injected_fault: Fault, action: impl FnOnce()) {
        let start = self.now();
        action();
        let span = start..self.now();
        self.lock_entries().faults.push((injected_fault, span));
    }

    pub fn add_violation(&self, rule: Rule, details: String) {
        let details = format!("at {:.3} s, {details}", self.now());
        self.lock_entries().violations.push((rule, details));
    }
}

/// Returns the maximum number of `spans` that overlap at any time.
pub fn compute_peak_concurrency<'a>(spans: impl Iterator<Item = &'a TimeSpan>) -> i32 {
    let mut deltas: Vec<_> = spans
        .flat_map(|span| [(span.start, 1), (span.end, -1)])
        .collect();
    deltas.sort_by(|a, b| a.0.total_cmp(&b.0));
    let concurrency_levels = deltas.iter().scan(0, |concurrency, (_, delta)| {
        *concurrency += delta;
        Some(*concurrency)
    });
    concurrency_levels.max().unwrap_or(0)
}
