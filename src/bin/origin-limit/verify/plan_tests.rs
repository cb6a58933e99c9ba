//! Tests of several limits at once, against an origin with independent models of windows and buckets.

use std::time::Duration;

use ureq::http::{HeaderMap, HeaderName};

use super::plan::TestPlan;
use super::rules::{Rule, RuleStatus};
use super::scenario::run_checks;
use super::target::{LIMIT, REMAINING, RESET, RETRY_AFTER, Response, TIER, Target};
use crate::error::CommandError;
use crate::limits::{LimitKind, PublishedLimit, parse_published_limit};

/// Charges a request to all of its limits or to none.
struct FakeOrigin {
    limits: Vec<PublishedLimit>,
    now: Duration,
    admission_times: Vec<Duration>,
}

impl FakeOrigin {
    /// Returns the number of requests that `limit` admits now, and the wait until it admits one.
    fn get_allowance(&self, limit: &PublishedLimit) -> (u64, Duration) {
        if limit.kind == LimitKind::Rate {
            let interval = limit.window / limit.requests as u32;
            let times = self.admission_times.iter();
            let empty_at = times.fold(Duration::ZERO, |empty_at, &time| {
                empty_at.max(time) + interval
            });
            let backlog = empty_at.saturating_sub(self.now);
            let remaining = limit
                .window
                .saturating_sub(backlog)
                .div_duration_f64(interval) as u64;
            return (remaining, (backlog + interval).saturating_sub(limit.window));
        }
        let expired_count =
            (self.admission_times).partition_point(|&time| time + limit.window <= self.now);
        let times = &self.admission_times[expired_count..];
        let wait = times.first().map(|&time| time + limit.window - self.now);
        (
            limit.requests - times.len() as u64,
            wait.unwrap_or(limit.window),
        )
    }

    fn handle_request(&mut self) -> Response {
        let allowances = self
            .limits
            .iter()
            .map(|limit| (limit.requests, self.get_allowance(limit)));
        let tightest =
            allowances.min_by_key(|&(_, (remaining, wait))| (remaining, std::cmp::Reverse(wait)));
        let (limit, (remaining, wait)) = tightest.unwrap();
        let seconds = (wait.as_secs_f64().ceil() as u64).max(1);
        let mut numbers = vec![
            (LIMIT, limit),
            (REMAINING, remaining.saturating_sub(1)),
            (RESET, seconds),
        ];
        match remaining {
            0 => numbers.push((RETRY_AFTER, seconds)),
            _ => self.admission_times.push(self.now),
        }
        let parse_name = |name: &str| name.parse::<HeaderName>().unwrap();
        let mut headers = HeaderMap::from_iter(
            numbers
                .into_iter()
                .map(|(name, number)| (parse_name(name), number.into())),
        );
        headers.insert(parse_name(TIER), "origin".parse().unwrap());
        let sent_at = self.now;
        self.now += Duration::from_millis(1);
        Response {
            status: if remaining == 0 { 429 } else { 200 },
            headers,
            exceeds_limit: false,
            sent_at,
            received_at: self.now,
        }
    }
}

impl Target for FakeOrigin {
    fn now(&self) -> Duration {
        self.now
    }

    fn sleep_until(&mut self, time: Duration) {
        self.now = self.now.max(time);
    }

    fn send_requests(&mut self, count: u64) -> Result<Vec<Response>, CommandError> {
        Ok((0..count).map(|_| self.handle_request()).collect())
    }
}

/// Each argument is a comma-separated list of limits. Returns the rules that are violated or unknown.
fn find_failed_rules(published: &str, deployed: &str) -> Vec<Rule> {
    let parse_limits = |text: &str| {
        Vec::from_iter(
            text.split(", ")
                .map(|limit| parse_published_limit(limit).unwrap()),
        )
    };
    let mut origin = FakeOrigin {
        limits: parse_limits(deployed),
        now: Duration::ZERO,
        admission_times: Vec::new(),
    };
    let plan = TestPlan {
        limits: &parse_limits(published),
        max_wait: Duration::from_secs(120),
        flood: None,
    };
    let results = run_checks(&mut origin, plan).unwrap().into_iter();
    let failures = results
        .filter(|result| matches!(result.outcome, RuleStatus::Violated | RuleStatus::Unknown));
    failures.map(|result| result.rule).collect()
}

#[test]
fn enforces_every_combination_of_limits() {
    for rate in [
        "",
        "rate=5r/s, ",
        "rate=5r/s burst=10, ",
        "rate=30r/m burst=40, ",
        "rate=200r/s burst=50, ",
    ] {
        for quota in ["", "60r/m, ", "8 window=2s, 100r/m, "] {
            for long_quota in ["", "30r/d, ", "1000 period=month, "] {
                let limits = [rate, quota, long_quota].concat();
                if let Some(limits) = limits.strip_suffix(", ") {
                    assert_eq!(find_failed_rules(limits, limits), [], "{limits}");
                }
            }
        }
    }
}

#[test]
fn detects_a_rate_or_a_quota_that_differs() {
    let published = "rate=5r/s burst=10, 600r/m";
    for (deployed, expected_rule) in [
        ("rate=4r/s burst=10, 600r/m", Rule::Paced),
        ("rate=5r/s burst=5, 600r/m", Rule::Burst),
        ("rate=5r/s burst=10, 60r/m", Rule::Paced),
        ("600r/m", Rule::OriginRefuses),
    ] {
        assert!(
            find_failed_rules(published, deployed).contains(&expected_rule),
            "{deployed}"
        );
    }
}
