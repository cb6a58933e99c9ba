//! The verified rules, and their evaluation against responses.

use serde::Serialize;

use super::target::{LIMIT, REMAINING, RESET, Response};
use crate::limits::PublishedLimit;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rule {
    Paced,
    Burst,
    QuotaHeaders,
    OriginRefuses,
    RetryAfter,
    EdgeRefuses,
    EdgeHeaders,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum RuleStatus {
    Holds,
    Violated,
    /// The run could not test the rule.
    Unknown,
    /// The command-line options exclude the rule.
    Skipped,
}

#[derive(Debug, Serialize)]
pub struct RuleResult {
    pub rule: Rule,
    pub statement: &'static str,
    pub outcome: RuleStatus,
    pub evidence: String,
}

impl Rule {
    pub fn create_result(self, outcome: RuleStatus, evidence: impl Into<String>) -> RuleResult {
        let statement = match self {
            Self::Paced => "A client paced at 95% of the limit is never refused",
            Self::Burst => "A client that sends 95% of the limit at once is never refused",
            Self::QuotaHeaders => "A compliant client always sees the origin's quota headers",
            Self::OriginRefuses => "Past the limit, the origin refuses",
            Self::RetryAfter => "The origin's Retry-After is true",
            Self::EdgeRefuses => "The edge refuses a flood",
            Self::EdgeHeaders => {
                "The edge's refusals have its tier, a Retry-After and no quota headers"
            }
        };
        RuleResult {
            rule: self,
            statement,
            outcome,
            evidence: evidence.into(),
        }
    }

    /// Reports a violation if `is_violation` matches any of `responses`. `violation_text` describes
    /// the matching responses in the report.
    fn check_all_responses(
        self,
        responses: &[Response],
        violation_text: &str,
        is_violation: impl Fn(&Response) -> bool,
    ) -> RuleResult {
        let violations: Vec<_> = responses
            .iter()
            .filter(|response| is_violation(response))
            .collect();
        let summary = format!(
            "{} of {} {violation_text}",
            violations.len(),
            responses.len()
        );
        match (violations.first(), responses.last()) {
            (Some(first), _) => self.create_result(
                RuleStatus::Violated,
                format!("{summary}; the first: {first}"),
            ),
            (None, Some(last)) => {
                self.create_result(RuleStatus::Holds, format!("{summary}; the last: {last}"))
            }
            (None, None) => self.create_result(RuleStatus::Skipped, "there was no such response"),
        }
    }
}

pub fn check_never_refused(rule: Rule, responses: &[Response]) -> RuleResult {
    rule.check_all_responses(responses, "were refused", Response::is_refusal)
}

/// The headers describe whichever of `limits` has the fewest requests left.
pub fn check_quota_headers(responses: &[Response], limits: &[PublishedLimit]) -> RuleResult {
    let counts = Vec::from_iter(limits.iter().map(|limit| limit.requests.to_string()));
    let violation_text = format!(
        "lacked the origin's headers for a limit of {}",
        counts.join(" or ")
    );
    Rule::QuotaHeaders.check_all_responses(responses, &violation_text, |response| {
        !(limits.iter()).any(|limit| has_quota_headers(response, limit.requests))
    })
}

fn has_quota_headers(response: &Response, limit: u64) -> bool {
    response.is_from_tier("origin")
        && response.parse_numeric_header(LIMIT) == Some(limit)
        && response
            .parse_numeric_header(REMAINING)
            .is_some_and(|remaining| remaining < limit)
        && response.parse_numeric_header(RESET).is_some()
}

/// Checks that the origin refused at least one of `responses`. `is_limit_exceeded` is true if they
/// were sent fast enough that a correct limiter must refuse.
pub fn check_origin_refuses(responses: &[Response], is_limit_exceeded: bool) -> RuleResult {
    let sent_count = responses.len();
    let refusals: Vec<_> = responses
        .iter()
        .filter(|response| response.is_refusal())
        .collect();
    let admitted_count = sent_count - refusals.len();
    let (outcome, evidence) = match (
        refusals
            .iter()
            .find(|response| !response.is_from_tier("origin")),
        refusals.first(),
    ) {
        (Some(foreign_refusal), _) => (
            RuleStatus::Violated,
            format!("something else refused: {foreign_refusal}"),
        ),
        (None, Some(first)) => (
            RuleStatus::Holds,
            format!("{admitted_count} of {sent_count} passed; the first refusal: {first}"),
        ),
        (None, None) if is_limit_exceeded => (
            RuleStatus::Violated,
            format!(
                "all {sent_count} passed within one window; if settle= makes this URL free, use another"
            ),
        ),
        (None, None) => (
            RuleStatus::Unknown,
            format!(
                "sending {sent_count} took too long to exceed a limit: use a key with a smaller one, and a rate with nodelay"
            ),
        ),
    };
    Rule::OriginRefuses.create_result(outcome, evidence)
}

/// Whether `response` is a refusal from neither the origin nor the upstream tier. The edge is
/// identified by exclusion, because nginx's `limit_req` sends no tier header.
pub fn is_edge_refusal(response: &Response) -> bool {
    response.is_refusal() && !response.is_from_tier("origin") && !response.is_from_tier("upstream")
}

pub fn check_edge_refuses(sent_count: u64, refusals: &[Response]) -> RuleResult {
    match refusals.first() {
        Some(first) => Rule::EdgeRefuses.create_result(
            RuleStatus::Holds,
            format!("within {sent_count} requests: {first}"),
        ),
        None => Rule::EdgeRefuses.create_result(
            RuleStatus::Violated,
            format!("it refused none of {sent_count} requests"),
        ),
    }
}

pub fn check_edge_headers(refusals: &[Response]) -> RuleResult {
    Rule::EdgeHeaders.check_all_responses(refusals, "had other headers", |response| {
        !response.is_from_tier("edge")
            || response.retry_after_seconds().is_none()
            || response.has_any_quota_header()
    })
}
