//! The result of `explain`, as text and as JSON.

use std::collections::BTreeSet;
use std::fmt;

use origin_limit::limiter::Millis;
use origin_limit::reason::Reason;
use serde::Serialize;

use super::history::{History, RefusalEffect};
use crate::error::CommandError;
use crate::log::LineCounts;
use crate::output::{escape_for_terminal, format_timestamp};

#[derive(Serialize)]
pub struct Report {
    /// The times of the log's first and last request.
    from: String,
    to: String,
    #[serde(flatten)]
    lines: LineCounts,
    client_requests: u64,
    refused: u64,
    intervals: Vec<ReportedInterval>,
    omitted: u64,
    #[serde(skip)]
    reasons: BTreeSet<Reason>,
}

#[derive(Serialize)]
struct ReportedInterval {
    from: String,
    to: String,
    requests: u64,
    effect: RefusalEffect,
    zone: String,
    reason: Option<&'static str>,
    used: Option<u64>,
    limit: Option<u64>,
}

impl Report {
    pub fn new(
        history: History,
        lines: LineCounts,
        (first_time, last_time): (Millis, Millis),
    ) -> Result<Self, CommandError> {
        let mut report = Self {
            from: format_timestamp(first_time)?,
            to: format_timestamp(last_time)?,
            lines,
            client_requests: history.request_count,
            refused: history.refusal_count,
            intervals: Vec::new(),
            omitted: history.omitted_count,
            reasons: BTreeSet::new(),
        };
        for (cause, interval) in history.into_intervals() {
            report.reasons.extend(cause.reason);
            report.intervals.push(ReportedInterval {
                from: format_timestamp(interval.first_time)?,
                to: format_timestamp(interval.last_time)?,
                requests: interval.request_count,
                effect: cause.effect,
                zone: cause.zone,
                reason: cause.reason.map(Reason::name),
                used: interval.used,
                limit: interval.limit,
            });
        }
        Ok(report)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "Log from {} to {}", self.from, self.to)?;
        match self.client_requests {
            0 => writeln!(
                f,
                "No request of this client was found. A refusal by the edge has the client's address as its label."
            )?,
            count => writeln!(
                f,
                "Requests of this client: {count}, of which refused: {}",
                self.refused
            )?,
        }
        if !self.intervals.is_empty() {
            writeln!(f)?;
        }
        (self.intervals.iter()).try_for_each(|interval| writeln!(f, "{interval}"))?;
        if !self.reasons.is_empty() {
            writeln!(f)?;
        }
        (self.reasons.iter())
            .try_for_each(|reason| writeln!(f, "{}: {}", reason.name(), reason.description()))?;
        if self.omitted > 0 {
            writeln!(
                f,
                "\nRequests with further zones or reasons, not listed: {}",
                self.omitted
            )?;
        }
        if let Some(first) = &self.lines.first_unreadable {
            writeln!(
                f,
                "\nUnreadable lines: {}. The first is {first}",
                self.lines.unreadable_lines
            )?;
        }
        Ok(())
    }
}

impl fmt::Display for ReportedInterval {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let effect = match self.effect {
            RefusalEffect::Refused => "refused",
            RefusalEffect::Stale => "served stale",
            RefusalEffect::DryRun => "refused in a dry run",
        };
        let (zone, reason) = (
            escape_for_terminal(&self.zone),
            self.reason.unwrap_or("no reason in the log"),
        );
        write!(
            f,
            "{} to {}  {:>6} {effect} by zone \"{zone}\": {reason}",
            self.from, self.to, self.requests
        )?;
        match (self.used, self.limit) {
            (Some(used), Some(limit)) => write!(f, ", {used} of {limit} used"),
            _ => Ok(()),
        }
    }
}
