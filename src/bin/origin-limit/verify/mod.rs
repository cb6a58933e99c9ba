//! `origin-limit verify`.

mod http;
mod plan;
#[cfg(test)]
mod plan_tests;
mod rules;
mod scenario;
mod target;
#[cfg(test)]
mod tests;

use std::fmt;
use std::time::Duration;

use origin_limit::limiter::Millis;
use serde::Serialize;

use crate::error::{CommandError, EXIT_ERROR};
use crate::limits;
use plan::{MAX_REQUESTS, TestPlan};
use rules::{RuleResult, RuleStatus};

/// Check that a compliant client is never refused, and that the right tier refuses the others
///
/// Spends the quota of the key that you give it, and takes about three windows. Point it only at
/// a service of your own.
#[derive(clap::Args)]
#[command(
    after_help = "Exit status: 0 if the rules hold, 1 if one is violated, 2 if the check could not run.\n\n\
Example:\n  origin-limit verify https://api.example.com/v1/ping --limit 100r/m -H \"X-Api-Key: $KEY\""
)]
pub struct Options {
    /// A published limit: 100r/m, "100 window=10s", "1000 period=month" or "rate=5r/s burst=10";
    /// repeat it for each origin limit of the URL
    #[arg(long = "limit", required = true, value_name = "LIMIT", value_parser = limits::parse_published_limit)]
    limits: Vec<limits::PublishedLimit>,

    #[command(flatten)]
    endpoint: http::Endpoint,

    /// Then send up to N requests, until the edge refuses this address
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=u64::from(MAX_REQUESTS)))]
    flood: Option<u64>,

    /// The longest that one step may pace or wait; a longer window is checked in part
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = limits::parse_time)]
    max_wait: Millis,
}

#[derive(Serialize)]
pub struct Report {
    outcome: RuleStatus,
    rules: Vec<RuleResult>,
}

pub fn run(options: &Options) -> Result<Report, CommandError> {
    if (options.limits.iter()).all(|limit| limit.requests > MAX_REQUESTS.into()) {
        return Err(format!(
            "the limit is over {MAX_REQUESTS} requests: use a key with a smaller plan"
        )
        .into());
    }
    let plan = TestPlan {
        limits: &options.limits,
        max_wait: Duration::from_millis(options.max_wait),
        flood: options.flood,
    };
    let rules = scenario::run_checks(&mut http::HttpTarget::new(&options.endpoint)?, plan)?;
    let worst_status = [RuleStatus::Violated, RuleStatus::Unknown]
        .into_iter()
        .find(|&outcome| {
            rules
                .iter()
                .any(|rule_result| rule_result.outcome == outcome)
        });
    Ok(Report {
        outcome: worst_status.unwrap_or(RuleStatus::Holds),
        rules,
    })
}

impl Report {
    pub fn exit_status(&self) -> u8 {
        match self.outcome {
            RuleStatus::Holds | RuleStatus::Skipped => 0,
            RuleStatus::Violated => 1,
            RuleStatus::Unknown => EXIT_ERROR,
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for rule_result in &self.rules {
            let status_label = match rule_result.outcome {
                RuleStatus::Holds => "holds",
                RuleStatus::Violated => "VIOLATED",
                RuleStatus::Unknown => "UNKNOWN",
                RuleStatus::Skipped => "skipped",
            };
            writeln!(
                f,
                "{status_label:9} {}\n{:9}   {}",
                rule_result.statement, "", rule_result.evidence
            )?;
        }
        let count_rules = |outcome| {
            self.rules
                .iter()
                .filter(|rule_result| rule_result.outcome == outcome)
                .count()
        };
        writeln!(
            f,
            "\n{} hold, {} violated, {} unknown, {} skipped",
            count_rules(RuleStatus::Holds),
            count_rules(RuleStatus::Violated),
            count_rules(RuleStatus::Unknown),
            count_rules(RuleStatus::Skipped)
        )
    }
}
