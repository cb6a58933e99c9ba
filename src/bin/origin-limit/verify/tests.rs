//! Tests every rule against conforming and violating deployments, on a virtual clock.

use std::collections::VecDeque;
use std::time::Duration;

use ureq::http::{HeaderMap, HeaderName};

use super::plan::TestPlan;
use super::rules::{Rule, RuleStatus};
use super::scenario::run_checks;
use super::target::{LIMIT, REMAINING, RESET, RETRY_AFTER, Response, TIER, Target};
use crate::error::CommandError;
use crate::limits::{LimitKind, PublishedLimit};

const MINUTE: Duration = Duration::from_secs(60);
const QUOTA: PublishedLimit = PublishedLimit {
    kind: LimitKind::Window,
    requests: 100,
    window: MINUTE,
};
const PLAN: TestPlan = TestPlan {
    limits: &[QUOTA],
    max_wait: Duration::from_secs(120),
    flood: Some(2_000),
};

/// An exact sliding window.
struct SlidingLog {
    limit: u64,
    window: Duration,
    admitted: VecDeque<Duration>,
}

impl SlidingLog {
    fn new(limit: u64, window: Duration) -> Self {
        Self {
            limit,
            window,
            admitted: VecDeque::new(),
        }
    }

    /// Returns whether the request is admitted, and the seconds until the oldest entry expires.
    fn try_admit(&mut self, now: Duration) -> (bool, u64) {
        self.admitted.retain(|&time| time + self.window > now);
        let is_admitted = (self.admitted.len() as u64) < self.limit;
        if is_admitted {
            self.admitted.push_back(now);
        }
        (
            is_admitted,
            (self.admitted[0] + self.window - now).as_secs_f64().ceil() as u64,
        )
    }
}

struct FakeDeployment {
    now: Duration,
    latency: Duration,
    sent: u64,
    edge: SlidingLog,
    origin: SlidingLog,
    mutate_response: fn(&mut Response),
}

fn create_conforming_deployment() -> FakeDeployment {
    FakeDeployment {
        now: Duration::ZERO,
        latency: Duration::from_millis(1),
        sent: 0,
        edge: SlidingLog::new(400, MINUTE),
        origin: SlidingLog::new(100, MINUTE),
        mutate_response: |_| {},
    }
}

fn set_header(response: &mut Response, name: &str, value: impl ToString) {
    response.headers.insert(
        name.parse::<HeaderName>().unwrap(),
        value.to_string().parse().unwrap(),
    );
}

impl FakeDeployment {
    fn handle_request(&mut self) -> Response {
        let sent_at = self.now;
        self.now += self.latency;
        self.sent += 1;
        let mut response = Response {
            status: 200,
            headers: HeaderMap::new(),
            exceeds_limit: false,
            sent_at,
            received_at: self.now,
        };
        let (mut is_admitted, mut retry_after) = self.edge.try_admit(sent_at);
        set_header(
            &mut response,
            TIER,
            if is_admitted { "origin" } else { "edge" },
        );
        if is_admitted {
            (is_admitted, retry_after) = self.origin.try_admit(sent_at);
            set_header(&mut response, LIMIT, self.origin.limit);
            set_header(
                &mut response,
                REMAINING,
                self.origin.limit - self.origin.admitted.len() as u64,
            );
            set_header(&mut response, RESET, retry_after);
        }
        if !is_admitted {
            response.status = 429;
            set_header(&mut response, RETRY_AFTER, retry_after);
        }
        (self.mutate_response)(&mut response);
        response
    }
}

impl Target for FakeDeployment {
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

/// Runs the checks, and returns each rule whose status is not `Holds`.
fn find_unmet_rules(deployment: &mut FakeDeployment, plan: TestPlan) -> Vec<(Rule, RuleStatus)> {
    let rule_results = run_checks(deployment, plan).unwrap().into_iter();
    rule_results
        .map(|rule_result| (rule_result.rule, rule_result.outcome))
        .filter(|result| result.1 != RuleStatus::Holds)
        .collect()
}

fn find_violations(mut deployment: FakeDeployment) -> Vec<Rule> {
    let unmet_rules = find_unmet_rules(&mut deployment, PLAN).into_iter();
    unmet_rules
        .filter(|result| result.1 == RuleStatus::Violated)
        .map(|result| result.0)
        .collect()
}

fn find_violations_with_mutation(mutate_response: fn(&mut Response)) -> Vec<Rule> {
    find_violations(FakeDeployment {
        mutate_response,
        ..create_conforming_deployment()
    })
}

fn shift_origin_retry_after(response: &mut Response, offset_seconds: i64) {
    if let Some(seconds) = response
        .retry_after_seconds()
        .filter(|_| response.is_from_tier("origin"))
    {
        set_header(response, RETRY_AFTER, seconds as i64 + offset_seconds);
        set_header(response, RESET, seconds as i64 + offset_seconds);
    }
}

#[test]
fn passes_conforming_deployment_at_any_limit_on_repeated_runs() {
    for (limit, seconds) in [
        (1, 10),
        (2, 1),
        (5, 1),
        (19, 60),
        (100, 1),
        (100, 60),
        (300, 120),
    ] {
        let window = Duration::from_secs(seconds);
        let mut deployment = FakeDeployment {
            edge: SlidingLog::new(4 * limit + 4, window),
            origin: SlidingLog::new(limit, window),
            ..create_conforming_deployment()
        };
        for _ in 0..2 {
            assert_eq!(
                find_unmet_rules(
                    &mut deployment,
                    TestPlan {
                        limits: &[PublishedLimit {
                            requests: limit,
                            window,
                            ..QUOTA
                        }],
                        ..PLAN
                    }
                ),
                [],
                "{limit} in {seconds} s"
            );
        }
    }
}

#[test]
fn detects_edge_limit_below_published_limit() {
    assert!(
        find_violations(FakeDeployment {
            edge: SlidingLog::new(90, MINUTE),
            ..create_conforming_deployment()
        })
        .contains(&Rule::Paced)
    );
}

#[test]
fn detects_origin_that_releases_quota_late() {
    assert!(
        find_violations(FakeDeployment {
            origin: SlidingLog::new(100, 2 * MINUTE),
            ..create_conforming_deployment()
        })
        .contains(&Rule::Paced)
    );
}

#[test]
fn detects_edge_without_burst_capacity() {
    let rules = find_violations(FakeDeployment {
        edge: SlidingLog::new(67, Duration::from_secs(1)),
        ..create_conforming_deployment()
    });
    assert_eq!(
        rules,
        [Rule::Burst, Rule::QuotaHeaders, Rule::OriginRefuses]
    );
}

#[test]
fn detects_missing_incorrect_or_duplicate_quota_headers() {
    let mutations: [fn(&mut Response); 5] = [
        |response| _ = response.headers.remove(LIMIT),
        |response| _ = response.headers.remove(REMAINING),
        |response| _ = response.headers.remove(RESET),
        |response| _ = response.headers.remove(TIER),
        |response| _ = response.headers.append(LIMIT, 4_000.into()),
    ];
    for mutate_response in mutations {
        assert!(find_violations_with_mutation(mutate_response).contains(&Rule::QuotaHeaders));
    }
    assert_eq!(
        find_violations(FakeDeployment {
            origin: SlidingLog::new(105, MINUTE),
            ..create_conforming_deployment()
        }),
        [Rule::QuotaHeaders]
    );
}

#[test]
fn detects_origin_over_admission() {
    let rules = find_violations(FakeDeployment {
        origin: SlidingLog::new(111, MINUTE),
        ..create_conforming_deployment()
    });
    assert_eq!(rules, [Rule::QuotaHeaders, Rule::OriginRefuses]);
}

#[test]
fn detects_edge_refusing_before_origin() {
    assert_eq!(
        find_violations(FakeDeployment {
            edge: SlidingLog::new(100, MINUTE),
            ..create_conforming_deployment()
        }),
        [Rule::OriginRefuses]
    );
}

#[test]
fn detects_inaccurate_or_malformed_retry_after() {
    let mutations: [fn(&mut Response); 4] = [
        |response| shift_origin_retry_after(response, -1),
        |response| shift_origin_retry_after(response, 5),
        |response| set_header(response, RESET, 1),
        |response| set_header(response, RETRY_AFTER, "Sat, 02 Jan 2027 12:00:00 GMT"),
    ];
    for mutate_response in mutations {
        assert!(find_violations_with_mutation(mutate_response).contains(&Rule::RetryAfter));
    }
    // With a slow burst, `Retry-After` is too large but still less than the window.
    let slow_deployment = FakeDeployment {
        latency: Duration::from_millis(200),
        mutate_response: |response| shift_origin_retry_after(response, 3),
        ..create_conforming_deployment()
    };
    assert_eq!(
        find_violations(FakeDeployment {
            edge: SlidingLog::new(200, MINUTE),
            ..slow_deployment
        }),
        [Rule::RetryAfter]
    );
}

#[test]
fn detects_inactive_edge_within_flood_limit() {
    let mut deployment = FakeDeployment {
        edge: SlidingLog::new(1_000_000, MINUTE),
        ..create_conforming_deployment()
    };
    let expected = [
        (Rule::EdgeRefuses, RuleStatus::Violated),
        (Rule::EdgeHeaders, RuleStatus::Skipped),
    ];
    assert_eq!(find_unmet_rules(&mut deployment, PLAN), expected);

    let mut without_flood = create_conforming_deployment();
    find_unmet_rules(
        &mut without_flood,
        TestPlan {
            flood: None,
            ..PLAN
        },
    );
    assert_eq!(deployment.sent - without_flood.sent, 2_000);
}

#[test]
fn detects_edge_with_quota_headers_or_without_retry_after() {
    let mutations: [fn(&mut Response); 3] = [
        |response| set_header(response, LIMIT, 100),
        |response| set_header(response, "RateLimit-Policy", "\"edge\";q=400;w=60"),
        |response| {
            _ = response
                .is_from_tier("edge")
                .then(|| response.headers.remove(RETRY_AFTER))
        },
    ];
    for mutate_response in mutations {
        assert_eq!(
            find_violations_with_mutation(mutate_response),
            [Rule::EdgeHeaders]
        );
    }
}

#[test]
fn checks_daily_quota_without_waiting_full_window() {
    let window = 24 * 60 * MINUTE;
    let plan = TestPlan {
        limits: &[PublishedLimit { window, ..QUOTA }],
        ..PLAN
    };
    let mut deployment = FakeDeployment {
        origin: SlidingLog::new(100, window),
        ..create_conforming_deployment()
    };
    assert_eq!(
        find_unmet_rules(&mut deployment, plan),
        [(Rule::RetryAfter, RuleStatus::Skipped)]
    );
    assert!(deployment.now < 3 * MINUTE);
    assert!(
        run_checks(&mut deployment, plan)
            .unwrap_err()
            .to_string()
            .contains("the key is in use")
    );
}

#[test]
fn reports_unknown_when_client_cannot_exceed_limit() {
    let mut deployment = FakeDeployment {
        latency: Duration::from_secs(1),
        ..create_conforming_deployment()
    };
    let results = find_unmet_rules(&mut deployment, PLAN);
    assert!(results.contains(&(Rule::OriginRefuses, RuleStatus::Unknown)));
    assert!(results.contains(&(Rule::EdgeRefuses, RuleStatus::Unknown)));
    assert!(
        results
            .iter()
            .all(|result| result.1 != RuleStatus::Violated)
    );
}

#[test]
fn detects_permanent_refusal_without_body() {
    let mutate_response = |response: &mut Response| {
        response.status = 429;
        response.headers.remove(RETRY_AFTER);
    };
    for window in [MINUTE, 24 * 60 * MINUTE] {
        let mut deployment = FakeDeployment {
            mutate_response,
            ..create_conforming_deployment()
        };
        let limits = &[PublishedLimit { window, ..QUOTA }];
        let error = run_checks(&mut deployment, TestPlan { limits, ..PLAN }).unwrap_err();
        assert!(error.to_string().contains("whole limit"), "{error}");
        assert!(deployment.sent <= 2);
    }
}

#[test]
fn stops_after_one_request_on_status_401() {
    let mutate_response =
        |response: &mut Response| (response.status, response.headers) = (401, HeaderMap::new());
    let mut deployment = FakeDeployment {
        mutate_response,
        ..create_conforming_deployment()
    };
    assert!(
        run_checks(&mut deployment, PLAN)
            .unwrap_err()
            .to_string()
            .contains("pass credentials with -H")
    );
    assert_eq!(deployment.sent, 1);
}

#[test]
fn rejects_calendar_period_ending_during_run() {
    let plan = TestPlan {
        limits: &[PublishedLimit {
            kind: LimitKind::Calendar,
            window: 1_500 * MINUTE,
            ..QUOTA
        }],
        ..PLAN
    };
    let error = run_checks(&mut create_conforming_deployment(), plan)
        .unwrap_err()
        .to_string();
    assert!(error.contains("period ends in 60 s"), "{error}");
}
