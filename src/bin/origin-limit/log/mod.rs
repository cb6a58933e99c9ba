//! Reads access logs: the time, address, key, status and decision of each request.

mod container;
mod decision;
mod fields;
mod input;
mod json;
mod layout;
mod lines;
mod prefix;
mod template;
#[cfg(test)]
mod tests;
mod trailing;

use std::net::IpAddr;

pub use decision::{DecisionField, LoggedDecision};
pub use input::{LineCounts, read_logs};
pub use layout::{Layout, ReadPurpose};

use fields::TimeParser;
use json::JsonLines;
use lines::{Lines, MAX_LINE_BYTES};
use template::Template;

/// The maximum number of nested prefixes on a line, such as syslog, `docker compose` and
/// `host:port`.
const MAX_PREFIXES: usize = 4;

/// One logged request.
#[derive(Debug, PartialEq)]
pub struct Entry<'a> {
    pub unix_millis: u64,
    pub address: IpAddr,
    /// `None` if the request has no key, or has status 401.
    pub key: Option<&'a [u8]>,
    pub status: Option<u16>,
    pub timing: TimestampKind,
    /// Empty unless the purpose is [`ReadPurpose::Decisions`].
    pub decision: &'a LoggedDecision,
}

/// The fields of an [`Entry`] that borrow nothing from the parser.
struct ParsedFields {
    unix_millis: u64,
    address: IpAddr,
    status: Option<u16>,
    timing: TimestampKind,
}

/// Which instant `Entry::unix_millis` denotes. nginx logs a request at its end, but limits it at
/// its start.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TimestampKind {
    Start,
    /// The log has one-second precision, so the time is the start second or the next one.
    RoundedStart,
    /// The end of the request, because the line has no duration.
    End,
}

/// The reason that a line cannot be parsed. No message includes the line, which may contain a key.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum LineError {
    #[error("it does not match the log format (see --format)")]
    Mismatch,
    #[error(
        "it is not JSON, and the combined format lacks a variable that you named (see --format)"
    )]
    NotCombined,
    #[error("it is not one JSON object (turn an array into lines with jq -c '.[]')")]
    NotJson,
    #[error("it has no IP address where one should be (see --address and --format)")]
    Address,
    #[error("it has no time where one should be (see --time and --format)")]
    Time,
    #[error("it is longer than {MAX_LINE_BYTES} bytes")]
    TooLong,
    #[error("it is not text (decompress anything but gzip into standard input)")]
    Binary,
}

/// Parses log lines according to a `Layout`.
pub struct Parser {
    /// The template for non-JSON lines, or the error to report for them.
    template: Result<Template, LineError>,
    /// `None` if `--format` specifies a non-JSON format.
    json: Option<JsonLines>,
    time_parser: TimeParser,
    purpose: ReadPurpose,
    /// Whether a line without a key takes it from the module's variables.
    has_default_key: bool,
    /// The zone of the first line whose key was an id.
    first_id_zone: Option<Vec<u8>>,
    has_ids_of_several_zones: bool,
    /// The key and the decision of the most recently parsed line.
    key: Vec<u8>,
    decision: LoggedDecision,
}

impl Parser {
    pub fn new(layout: &Layout, purpose: ReadPurpose) -> Result<Self, template::Error> {
        let (template, json) = match layout.format.as_deref() {
            None => {
                let combined =
                    Template::new_combined(layout, purpose).map_err(|_| LineError::NotCombined);
                (combined, Some(JsonLines::new(layout, purpose)))
            }
            Some("combined") => (Ok(Template::new_combined(layout, purpose)?), None),
            Some("json") => (
                Err(LineError::NotJson),
                Some(JsonLines::new(layout, purpose)),
            ),
            Some(format) => (Ok(Template::new(format, layout, purpose)?), None),
        };
        Ok(Self {
            template,
            json,
            time_parser: TimeParser::default(),
            purpose,
            has_default_key: layout.key.is_none(),
            first_id_zone: None,
            has_ids_of_several_zones: false,
            key: Vec::new(),
            decision: LoggedDecision::default(),
        })
    }

    pub fn parse(&mut self, line: &[u8]) -> Result<Entry<'_>, LineError> {
        if line.len() > MAX_LINE_BYTES {
            return Err(LineError::TooLong);
        }
        let ParsedFields {
            unix_millis,
            address,
            status,
            timing,
        } = self.parse_prefixed(line, MAX_PREFIXES)?;
        let has_key = !matches!(&*self.key, b"" | b"-") && status != Some(401);
        Ok(Entry {
            unix_millis,
            address,
            key: has_key.then_some(&self.key),
            status,
            timing,
            decision: &self.decision,
        })
    }

    /// Parses `line` with up to `max_prefixes` prefixes stripped. Stripping is tried first, because
    /// a format that starts with the key would include the prefix in the key. It falls back to the
    /// whole line, because an apparent prefix can be the format's first field.
    fn parse_prefixed(
        &mut self,
        line: &[u8],
        max_prefixes: usize,
    ) -> Result<ParsedFields, LineError> {
        match prefix::strip_log_prefix(line).filter(|_| max_prefixes > 0) {
            Some(remainder) => (self.parse_prefixed(remainder, max_prefixes - 1))
                .or_else(|_| self.parse_unprefixed(line)),
            None => self.parse_unprefixed(line).or_else(|error| {
                let remainder = prefix::strip_ambiguous_host(line).ok_or(error)?;
                self.parse_unprefixed(remainder).or(Err(error))
            }),
        }
    }

    /// Parses `line` without stripping a prefix, and stores its key in `self.key`.
    fn parse_unprefixed(&mut self, line: &[u8]) -> Result<ParsedFields, LineError> {
        let is_json = self.json.is_some() && matches!(line, [b'{' | b'[', ..]);
        let values = match (&mut self.json, &self.template) {
            (Some(json), _) if is_json => json.extract_values(line).ok_or(LineError::NotJson),
            (_, Ok(template)) => template.extract_values(line).ok_or(LineError::Mismatch),
            (_, Err(error)) => Err(*error),
        };
        let values = values.map_err(|error| match line.contains(&0) {
            true => LineError::Binary,
            false => error,
        })?;
        let address = fields::parse_address(values.address).ok_or(LineError::Address)?;
        let end = self.time_parser.parse(values.time).ok_or(LineError::Time)?;
        let (duration, timing) = match fields::parse_duration_millis(values.duration) {
            Some(duration) if end.has_millis => (duration, TimestampKind::Start),
            Some(duration) => (duration - duration % 1000, TimestampKind::RoundedStart),
            None => (0, TimestampKind::End),
        };
        let key_field = (self.has_default_key && !values.has_key())
            .then(|| decision::find_origin_key_field(&values.decision))
            .flatten();
        key_field
            .map_or(values.key, |field| values.decision[field as usize])
            .clone_into(&mut self.key);
        if key_field == Some(DecisionField::Id) {
            let zone = values.decision[DecisionField::Zone as usize];
            self.has_ids_of_several_zones |=
                self.first_id_zone.get_or_insert_with(|| zone.to_vec()) != zone;
        }
        if self.purpose != ReadPurpose::Keys {
            self.decision.store(&values.decision, !is_json);
        }
        Ok(ParsedFields {
            unix_millis: end.unix_millis.saturating_sub(duration),
            address,
            status: fields::parse_status(values.status),
            timing,
        })
    }
}

/// Returns `line` with every byte except separators replaced by `x`, so that no key is printed.
fn mask_line(line: &[u8]) -> String {
    const MAX_SHOWN_BYTES: usize = 200;
    let mut masked: String = (line.iter().take(MAX_SHOWN_BYTES))
        .map(|&byte| {
            if b" \t\"[]{}:,./-".contains(&byte) {
                char::from(byte)
            } else {
                'x'
            }
        })
        .collect();
    if line.len() > MAX_SHOWN_BYTES {
        masked.push_str("...");
    }
    masked
}
