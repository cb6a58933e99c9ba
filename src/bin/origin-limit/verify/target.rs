//! The interface to the deployment under test. Tests implement it with a virtual clock.

use std::time::Duration;

use ureq::http::HeaderMap;

use crate::error::CommandError;

pub const LIMIT: &str = "X-RateLimit-Limit";
pub const REMAINING: &str = "X-RateLimit-Remaining";
pub const RESET: &str = "X-RateLimit-Reset";
pub const TIER: &str = "X-RateLimit-Tier";
pub const RETRY_AFTER: &str = "Retry-After";

pub trait Target {
    /// Returns the time elapsed since the start of the run.
    fn now(&self) -> Duration;

    fn sleep_until(&mut self, time: Duration);

    /// Sends `count` requests without pacing, and returns their responses.
    fn send_requests(&mut self, count: u64) -> Result<Vec<Response>, CommandError>;

    /// Shows the current `step` to the user.
    fn report_progress(&mut self, _step: String) {}
}

#[derive(Clone, Debug)]
pub struct Response {
    pub status: u16,
    /// Only the rate limit headers and `Retry-After`.
    pub headers: HeaderMap,
    /// Whether the body is the `exceeds_limit` error, for which retrying never succeeds.
    pub exceeds_limit: bool,
    pub sent_at: Duration,
    pub received_at: Duration,
}

impl Response {
    /// Whether the status is 429, 503 (`limit_req`), or any other error with `Retry-After`.
    pub fn is_refusal(&self) -> bool {
        matches!(self.status, 429 | 503)
            || self.status >= 400 && self.headers.contains_key(RETRY_AFTER)
    }

    /// Whether this is the module's refusal of a request whose cost exceeds the limit. Unlike the
    /// body, the status and headers are preserved by `error_page` and in a response to HEAD.
    pub fn is_permanent_refusal(&self) -> bool {
        self.status == 429
            && self.headers.contains_key(TIER)
            && !self.headers.contains_key(RETRY_AFTER)
    }

    pub fn is_from_tier(&self, tier: &str) -> bool {
        self.get_single_header(TIER) == Some(tier)
    }

    /// Returns the value of the header `name` if it occurs exactly once.
    fn get_single_header(&self, name: &str) -> Option<&str> {
        let mut values = self.headers.get_all(name).iter();
        values
            .next()
            .filter(|_| values.next().is_none())?
            .to_str()
            .ok()
    }

    pub fn parse_numeric_header(&self, name: &str) -> Option<u64> {
        self.get_single_header(name)
            .filter(|value| !value.starts_with('+'))?
            .parse()
            .ok()
    }

    /// Returns `Limit - Remaining` from the headers, or `None` for a refusal.
    pub fn parse_used_quota(&self) -> Option<u64> {
        let used_quota = self
            .parse_numeric_header(LIMIT)?
            .saturating_sub(self.parse_numeric_header(REMAINING)?);
        (!self.is_refusal()).then_some(used_quota)
    }

    pub fn retry_after_seconds(&self) -> Option<u64> {
        self.parse_numeric_header(RETRY_AFTER)
            .filter(|&seconds| seconds >= 1)
    }

    /// Whether the response has an `X-RateLimit-*` or IETF `RateLimit` header other than the tier.
    pub fn has_any_quota_header(&self) -> bool {
        (self.headers.keys()).any(|name| name.as_str().contains("ratelimit") && name != TIER)
    }
}

impl std::fmt::Display for Response {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let headers: Vec<_> = (self.headers.iter())
            .map(|(name, value)| format!("{name}: {}", value.as_bytes().escape_ascii()))
            .collect();
        match headers.is_empty() {
            true => write!(formatter, "{} with no rate limit headers", self.status),
            false => write!(formatter, "{} ({})", self.status, headers.join(", ")),
        }
    }
}
