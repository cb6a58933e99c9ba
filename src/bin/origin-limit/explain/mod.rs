//! `origin-limit explain`.

mod history;
mod report;

use std::path::PathBuf;

use jiff::{Timestamp, civil, tz::TimeZone};
use origin_limit::config::Param;
use origin_limit::limiter::{DAY, KeyName, Millis};

use crate::error::CommandError;
use crate::log::{self, DecisionField, Layout, ReadPurpose};
use history::History;
use report::Report;

/// Say when a client was refused, by which zone and why
///
/// Reads access logs that have $origin_limit_reason, and $origin_limit_label or $origin_limit_id.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  origin-limit explain /var/log/nginx/access.log* --label acme --since 2h",
    mut_arg("key", |argument| argument.hide(true)),
    mut_arg("status", |argument| argument.hide(true))
)]
pub struct Options {
    /// Access logs, plain or gzipped, in any order; - is standard input
    #[arg(required = true, value_name = "LOG")]
    logs: Vec<PathBuf>,

    /// The client's label, as the zone's label= gives it; in an address zone, its address
    #[arg(long, value_name = "TEXT", required_unless_present = "id", conflicts_with = "id", value_parser = parse_label)]
    label: Option<String>,

    /// The key's id, as the API and the status page show it
    #[arg(long, value_name = "ID", value_parser = parse_id)]
    id: Option<String>,

    /// Skip earlier requests: 2027-01-31, 2027-01-31T14:00 (UTC), 2027-01-31T14:00+01:00, or an age such as 2h
    #[arg(long, value_name = "TIME", value_parser = parse_instant)]
    since: Option<Millis>,

    /// Skip requests from this time on
    #[arg(long, value_name = "TIME", value_parser = parse_instant)]
    until: Option<Millis>,

    #[command(flatten)]
    layout: Layout,
}

/// Truncates `text` as the module truncates a label.
fn parse_label(text: &str) -> Result<String, &'static str> {
    match KeyName::new(0, text.as_bytes()).label() {
        "" => Err("the label is empty"),
        label => Ok(label.to_owned()),
    }
}

fn parse_id(text: &str) -> Result<String, &'static str> {
    let id = text.trim().to_ascii_lowercase();
    match matches!(id.len(), 16 | 32) && id.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        true => Ok(id),
        false => Err("an id has 16 or 32 hexadecimal digits: for a name, use --label"),
    }
}

fn parse_instant(text: &str) -> Result<Millis, &'static str> {
    let parse_utc = || {
        TimeZone::UTC
            .to_timestamp(text.parse::<civil::DateTime>().ok()?)
            .ok()
    };
    // A bare number could be a year or a Unix time.
    let has_unit = text.ends_with(char::is_alphabetic);
    let unix_millis = match Param::positional(text).parse_duration(0..=3650 * DAY) {
        Ok(age_ms) if has_unit => Some(Timestamp::now().as_millisecond() - age_ms as i64),
        _ => (text.parse().ok().or_else(parse_utc)).map(Timestamp::as_millisecond),
    };
    (unix_millis.and_then(|millis| millis.try_into().ok()))
        .ok_or("use a time such as 2027-01-31, 2027-01-31T14:00 or 2027-01-31T14:00+01:00, or an age such as 2h")
}

pub fn run(options: &Options) -> Result<Report, CommandError> {
    let (field, name) = match (&options.label, &options.id) {
        (Some(label), _) => (DecisionField::Label, label),
        (None, id) => (
            DecisionField::Id,
            id.as_ref().ok_or("give --label or --id")?,
        ),
    };
    let time_range = options.since.unwrap_or(0)..options.until.unwrap_or(Millis::MAX);
    if time_range.is_empty() {
        return Err("--since is not before --until".into());
    }
    let (mut history, mut has_field) = (History::default(), false);
    let (mut first_time, mut last_time) = (Millis::MAX, 0);
    let lines = log::read_logs(
        &options.logs,
        &options.layout,
        ReadPurpose::Decisions(field),
        |entry| {
            let time = entry.unix_millis;
            (first_time, last_time) = (first_time.min(time), last_time.max(time));
            has_field |= !entry.decision[field].is_empty();
            if entry.decision[field] == *name.as_bytes() && time_range.contains(&time) {
                history.add_request(time, entry.decision);
            }
            Ok(())
        },
    )?;
    if !has_field {
        let remedy = match field {
            DecisionField::Label => ", and give the zone a label=",
            _ => "",
        };
        let variable = field.variable();
        return Err(format!(
            "no line has a value of ${variable}: use the log format of docs/monitoring.md or pass yours with --format{remedy}"
        )
        .into());
    }
    Report::new(history, lines, (first_time, last_time))
}
