//! The fields that are read from a log line, and the options that name them.

use super::decision::{DecisionField, RawDecision};

/// The fields that a command reads from each line, in addition to the time and the address.
#[derive(Clone, Copy, PartialEq)]
pub enum ReadPurpose {
    Keys,
    /// All of the module's variables. An explicit format must have this one.
    Decisions(DecisionField),
}

/// The options that locate the required fields in a log line.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Log layout")]
pub struct Layout {
    /// nginx's log_format string, or the whole directive [default: combined, or JSON lines]
    #[arg(long, value_name = "FORMAT")]
    pub format: Option<String>,

    /// The variable or JSON field that holds the client's key; a nested field is user.name
    /// [default: remote_user, or else the label or id in an origin zone]
    #[arg(long, value_name = "NAME", value_parser = parse_variable_name)]
    pub key: Option<String>,

    /// The variable or JSON field that holds the client's address
    #[arg(long, value_name = "NAME", default_value = "remote_addr", value_parser = parse_variable_name)]
    pub address: String,

    /// The variable or JSON field that holds the time [default: msec, time_iso8601, time_local,
    /// time, timestamp, @timestamp or ts]
    #[arg(long, value_name = "NAME", value_parser = parse_variable_name)]
    pub time: Option<String>,

    /// The variable or JSON field that holds the response's status [default: status]
    #[arg(long, value_name = "NAME", value_parser = parse_variable_name)]
    pub status: Option<String>,

    /// The variable or JSON field that holds the request's duration in seconds [default:
    /// request_time]
    #[arg(long, value_name = "NAME", value_parser = parse_variable_name)]
    pub duration: Option<String>,
}

fn parse_variable_name(text: &str) -> Result<String, &'static str> {
    match text.trim_start_matches('$').trim_matches(['{', '}']) {
        "" => Err("the name is empty"),
        name => Ok(name.to_owned()),
    }
}

impl Layout {
    pub fn key_name(&self) -> &str {
        self.key.as_deref().unwrap_or("remote_user")
    }

    pub(super) fn status_name(&self) -> &str {
        self.status.as_deref().unwrap_or("status")
    }

    pub(super) fn duration_name(&self) -> &str {
        self.duration.as_deref().unwrap_or("request_time")
    }

    /// Returns the candidate names of the time field, the most precise first.
    pub(super) fn time_names(&self) -> Vec<&str> {
        match &self.time {
            Some(name) => vec![name],
            None => vec![
                "msec",
                "time_iso8601",
                "time_local",
                "time",
                "timestamp",
                "@timestamp",
                "ts",
            ],
        }
    }
}

/// The unparsed fields of a line. A missing field is empty.
#[derive(Default)]
pub(super) struct RawFields<'a> {
    pub address: &'a [u8],
    pub key: &'a [u8],
    pub time: &'a [u8],
    pub status: &'a [u8],
    pub duration: &'a [u8],
    pub decision: RawDecision<'a>,
}

impl RawFields<'_> {
    pub fn has_key(&self) -> bool {
        !matches!(self.key, b"" | b"-")
    }
}
