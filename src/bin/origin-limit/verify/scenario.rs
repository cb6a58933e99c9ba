//! Generates the traffic that tests each rule.

use std::time::Duration;

use super::plan::TestPlan;
use super::rules::{self, Rule, RuleResult, RuleStatus};
use super::target::{LIMIT, RESET, Response, Target};
use crate::error::CommandError;
use crate::http_client::MAX_CONNECTIONS;
use crate::limits::LimitKind;

/// Added to waits, to tolerate a limiter with a coarse clock.
const CLOCK_MARGIN: Duration = Duration::from_millis(50);
const MAX_FLOOD_TIME: Duration = Duration::from_secs(60);
const FLOOD_BATCH_SIZE: u64 = 64;
const SECOND: Duration = Duration::from_secs(1);
/// A rate leaks while requests are sent, so it takes up to this many more to exceed it.
const MAX_RATE_EXCESS: u64 = 256;

pub fn run_checks(
    target: &mut impl Target,
    plan: TestPlan,
) -> Result<Vec<RuleResult>, CommandError> {
    let mut client = Client { target, plan };
    let paced = client.send_paced_requests()?;
    let (burst, excess, is_limit_exceeded) = client.send_burst_and_excess(&paced)?;
    let window_responses = match plan.get_recovery_time() {
        Some(_) => [&burst[..], &excess].concat(),
        None => [&paced[..], &burst, &excess].concat(),
    };

    let mut rule_results = vec![
        rules::check_never_refused(Rule::Paced, &paced),
        rules::check_never_refused(Rule::Burst, &burst),
        rules::check_quota_headers(&[paced, burst].concat(), plan.limits),
        rules::check_origin_refuses(&window_responses, is_limit_exceeded),
    ];
    rule_results.push(
        match window_responses
            .iter()
            .any(|response| response.is_refusal() && response.is_from_tier("origin"))
        {
            true => client.check_retry_after()?,
            false => {
                Rule::RetryAfter.create_result(RuleStatus::Skipped, "the origin refused nothing")
            }
        },
    );
    rule_results.extend(client.check_flood()?);
    Ok(rule_results)
}

fn create_exceeds_limit_error(response: &Response) -> CommandError {
    format!(
        "one request costs more than this key's whole limit, and got {response}: \
         use a cheaper URL, or a key with a larger plan"
    )
    .into()
}

/// Fails if the used quota exceeds the number of `responses`. The rules assume a cost of 1.
fn check_cost(responses: &[Response]) -> Result<(), CommandError> {
    let (sent_count, last) = (responses.len() as u64, responses.last());
    match last.filter(|response| response.is_from_tier("origin")).and_then(Response::parse_used_quota) {
        Some(used_quota) if used_quota > sent_count => Err(format!(
            "{sent_count} requests have used {used_quota} of the quota, so cost=, settle= or another client adds to it: \
             use a URL that costs 1, and a key that nothing else uses"
        )
        .into()),
        _ => Ok(()),
    }
}

struct Client<'a, T> {
    target: &'a mut T,
    plan: TestPlan<'a>,
}

impl<T: Target> Client<'_, T> {
    fn send_one_request(&mut self) -> Result<Response, CommandError> {
        Ok(self.target.send_requests(1)?.remove(0))
    }

    /// Waits until every short limit is unused. Returns false if there is none.
    fn wait_for_recovery(&mut self, reason: &str) -> bool {
        let Some(duration) = self.plan.get_recovery_time() else {
            return false;
        };
        self.target
            .report_progress(format!("{reason} ({duration:?})"));
        self.target
            .sleep_until(self.target.now() + duration + CLOCK_MARGIN);
        true
    }

    /// Sends the first request with the key's full quota available, waiting one window if an
    /// earlier run has used part of it.
    fn send_first_request(&mut self) -> Result<Response, CommandError> {
        let mut response = self.send_one_request()?;
        if response.exceeds_limit {
            return Err(create_exceeds_limit_error(&response));
        }
        if response.status >= 300 && !response.is_refusal() && !response.has_any_quota_header() {
            return Err(format!(
                "the URL answered {response}: check it, and pass credentials with -H"
            )
            .into());
        }
        if !response.is_refusal()
            && response
                .parse_used_quota()
                .is_none_or(|used_quota| used_quota <= 1)
        {
            return Ok(response);
        }
        let can_wait = self.wait_for_recovery("the key is in use: waiting a window");
        if can_wait {
            response = self.send_one_request()?;
        }
        if response.is_permanent_refusal() {
            return Err(create_exceeds_limit_error(&response));
        }
        if !can_wait {
            return Err(format!(
                "the key is in use, at {response}: use a fresh one and a URL that costs 1, or raise --max-wait"
            )
            .into());
        }
        Ok(response)
    }

    fn send_paced_requests(&mut self) -> Result<Vec<Response>, CommandError> {
        let plan = self.plan;
        let (interval, count) = plan.get_pacing();
        let mut responses = vec![self.send_first_request()?];
        self.target
            .report_progress(format!("pacing {count} requests, {interval:.1?} apart"));
        self.check_period(&responses[0])?;
        let start = responses[0].received_at;
        for index in 1..count {
            // A slow request may have been counted as late as `received_at`. Wait until it has
            // expired from the window, or this client would exceed the limit.
            let expiries = plan.limits.iter().filter_map(|limit| {
                let expired_index = index.checked_sub(limit.requests)?;
                Some(responses[expired_index as usize].received_at + limit.window + CLOCK_MARGIN)
            });
            self.target
                .sleep_until(expiries.fold(start + interval.mul_f64(index as f64), Duration::max));
            responses.push(self.send_one_request()?);
            check_cost(&responses)?;
        }
        check_cost(&responses).map(|()| responses)
    }

    /// Returns the responses to the compliant burst, those to the requests beyond it, and whether
    /// they have exceeded a limit.
    fn send_burst_and_excess(
        &mut self,
        paced: &[Response],
    ) -> Result<(Vec<Response>, Vec<Response>, bool), CommandError> {
        self.wait_for_recovery("waiting a window before the burst");
        self.target
            .report_progress("sending a burst, then past the limit".to_owned());
        let (paced_count, start) = (paced.len() as u64, self.target.now());
        let (compliant_count, excessive_count) = self.plan.get_burst_counts(paced_count);
        let burst = self.target.send_requests(compliant_count)?;
        let mut excess = self
            .target
            .send_requests(excessive_count - compliant_count)?;
        loop {
            let (sent_count, now) = (compliant_count + excess.len() as u64, self.target.now());
            let is_limit_exceeded = (self.plan).is_exceeded(
                (sent_count, now - start),
                (paced_count + sent_count, now - paced[0].sent_at),
            );
            if is_limit_exceeded
                || !self.plan.has_rate()
                || excess.iter().any(Response::is_refusal)
                || sent_count >= excessive_count + MAX_RATE_EXCESS
                || now - start > self.plan.max_wait
            {
                return Ok((burst, excess, is_limit_exceeded));
            }
            excess.extend(self.target.send_requests(MAX_CONNECTIONS as u64)?);
        }
    }

    /// Fails if the calendar period may end during the run, since the reset would be reported as a
    /// violation.
    fn check_period(&self, first: &Response) -> Result<(), CommandError> {
        let max_run_duration = self.plan.max_wait + 2 * MAX_FLOOD_TIME;
        let describes_calendar = self.plan.limits.iter().any(|limit| {
            limit.kind == LimitKind::Calendar
                && first.parse_numeric_header(LIMIT) == Some(limit.requests)
        });
        match first
            .parse_numeric_header(RESET)
            .filter(|_| describes_calendar)
        {
            Some(seconds) if seconds <= max_run_duration.as_secs() => Err(format!(
                "the quota's period ends in {seconds} s: run this again after that"
            )
            .into()),
            _ => Ok(()),
        }
    }

    /// Sends requests serially until one is refused, so that no in-flight request takes the next
    /// permit.
    fn send_until_refused(&mut self) -> Result<Option<Response>, CommandError> {
        let (_, excessive_count) = self.plan.get_burst_counts(0);
        for _ in 0..excessive_count
            + if self.plan.has_rate() {
                MAX_RATE_EXCESS
            } else {
                0
            }
        {
            let response = self.send_one_request()?;
            if response.is_refusal() {
                return Ok(Some(response));
            }
        }
        Ok(None)
    }

    fn check_retry_after(&mut self) -> Result<RuleResult, CommandError> {
        let build_result =
            |outcome, evidence: String| Ok(Rule::RetryAfter.create_result(outcome, evidence));
        let Some(refusal) = self.send_until_refused()? else {
            return build_result(
                RuleStatus::Unknown,
                "one connection cannot outrun the limit: use a smaller one".to_owned(),
            );
        };
        let Some(seconds) = refusal.retry_after_seconds() else {
            return build_result(
                RuleStatus::Violated,
                format!("not one header of whole seconds, at least 1: {refusal}"),
            );
        };
        if refusal.parse_numeric_header(RESET) != Some(seconds) {
            return build_result(
                RuleStatus::Violated,
                format!("it differs from {RESET}: {refusal}"),
            );
        }
        let retry_delay = Duration::from_secs(seconds);
        if retry_delay > self.plan.get_longest_window() + SECOND {
            return build_result(
                RuleStatus::Violated,
                format!("it is longer than the window: {refusal}"),
            );
        }
        if retry_delay > self.plan.max_wait + SECOND {
            return build_result(
                RuleStatus::Skipped,
                format!("well formed, but {seconds} s is longer than --max-wait"),
            );
        }

        self.target
            .report_progress(format!("waiting out Retry-After ({seconds}s)"));
        let mut evidence = format!("passed after {seconds} s");
        if seconds > 2 {
            self.target
                .sleep_until(refusal.sent_at + retry_delay - 2 * SECOND);
            let early_response = self.send_one_request()?;
            if early_response.is_refusal() {
                evidence.push_str(", and was refused 2 s sooner");
            } else if early_response.received_at < refusal.sent_at + retry_delay - SECOND {
                return build_result(
                    RuleStatus::Violated,
                    format!("it said {seconds} s, but 2 s sooner came {early_response}"),
                );
            } else {
                return build_result(RuleStatus::Holds, format!("passed within {seconds} s"));
            }
        }
        self.target.sleep_until(refusal.received_at + retry_delay);
        match self.send_one_request()? {
            response if response.is_refusal() => build_result(
                RuleStatus::Violated,
                format!("it said {seconds} s, but then came {response}"),
            ),
            _ => build_result(RuleStatus::Holds, evidence),
        }
    }

    fn check_flood(&mut self) -> Result<[RuleResult; 2], CommandError> {
        let Some(max_requests) = self.plan.flood else {
            return Ok([Rule::EdgeRefuses, Rule::EdgeHeaders]
                .map(|rule| rule.create_result(RuleStatus::Skipped, "needs --flood")));
        };
        self.target
            .report_progress(format!("flooding with up to {max_requests} requests"));
        let deadline = self.target.now() + MAX_FLOOD_TIME;
        let (mut sent_count, mut refusals) = (0, Vec::new());
        while sent_count < max_requests && refusals.is_empty() && self.target.now() < deadline {
            let batch_size = FLOOD_BATCH_SIZE.min(max_requests - sent_count);
            refusals.extend(
                self.target
                    .send_requests(batch_size)?
                    .into_iter()
                    .filter(rules::is_edge_refusal),
            );
            sent_count += batch_size;
        }
        let refusal_result = match sent_count < max_requests && refusals.is_empty() {
            true => Rule::EdgeRefuses.create_result(
                RuleStatus::Unknown,
                format!("only {sent_count} requests fit in {MAX_FLOOD_TIME:?}"),
            ),
            false => rules::check_edge_refuses(sent_count, &refusals),
        };
        Ok([refusal_result, rules::check_edge_headers(&refusals)])
    }
}
