//! Splits lines written by an nginx `log_format`.

use super::decision::{DECISION_FIELDS, DecisionField};
use super::layout::{Layout, RawFields, ReadPurpose};
use super::trailing::read_trailing_fields;

const COMBINED: &str = r#"$remote_addr - $remote_user [$time_local] "$request" $status $body_bytes_sent "$http_referer" "$http_user_agent""#;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("the log format has no ${name}: name the right variable with {option}")]
    Missing { name: String, option: &'static str },
    #[error("the log format has no ${0}: add it to the log_format")]
    MissingDecision(&'static str),
    #[error("the log format has nothing between ${0} and ${1}, so its lines cannot be split")]
    Adjacent(String, String),
    #[error("the log format has a \"$\" with no name after it, or a \"${{\" with no \"}}\"")]
    MissingName,
    #[error("the log_format directive has a quote that is not closed")]
    UnclosedQuote,
}

/// A variable, and the literal text that follows it.
struct Column {
    name: String,
    /// The number of spaces in a typical value, such as 2 for `$request`.
    space_count: usize,
    terminator: Vec<u8>,
    decision_field: Option<DecisionField>,
}

pub struct Template {
    prefix: Vec<u8>,
    /// Truncated after the last used column, so the rest of a line is never parsed.
    columns: Vec<Column>,
    /// The number of columns that a line must have. The duration column is optional.
    required_columns: usize,
    address: usize,
    key: Option<usize>,
    time: usize,
    status: Option<usize>,
    duration: Option<usize>,
    /// Whether to search for `name=value` fields after the last column.
    allows_trailing_text: bool,
    purpose: ReadPurpose,
}

impl Template {
    /// Creates the template of the combined format, allowing trailing text.
    pub fn new_combined(layout: &Layout, purpose: ReadPurpose) -> Result<Self, Error> {
        let template = Self::new(COMBINED, layout, ReadPurpose::Keys)?;
        Ok(Self {
            allows_trailing_text: true,
            purpose,
            ..template
        })
    }

    pub fn new(format: &str, layout: &Layout, purpose: ReadPurpose) -> Result<Self, Error> {
        let (prefix, mut columns) = tokenize_format(unquote_format(format.trim())?.trim())?;
        let find_column = |name: &str| {
            columns
                .iter()
                .position(|column| column.name.eq_ignore_ascii_case(name))
        };
        let require_column = |names: &[&str], option| {
            (names.iter().find_map(|name| find_column(name))).ok_or_else(|| Error::Missing {
                name: names.join(" or $"),
                option,
            })
        };
        let address = require_column(&[&layout.address], "--address")?;
        let has_field = |field: DecisionField| find_column(field.variable()).is_some();
        let reads_decision = match purpose {
            ReadPurpose::Decisions(field) if !has_field(field) => {
                return Err(Error::MissingDecision(field.variable()));
            }
            ReadPurpose::Decisions(_) => true,
            ReadPurpose::Keys => {
                layout.key.is_none()
                    && has_field(DecisionField::Tier)
                    && (has_field(DecisionField::Label) || has_field(DecisionField::Id))
            }
        };
        let time = require_column(&layout.time_names(), "--time")?;
        let find_optional_column = |name: &str, is_required: bool, option| match is_required {
            true => require_column(&[name], option).map(Some),
            false => Ok(find_column(name)),
        };
        let key = find_optional_column(layout.key_name(), !reads_decision, "--key")?;
        let status =
            find_optional_column(layout.status_name(), layout.status.is_some(), "--status")?;
        let duration = find_optional_column(
            layout.duration_name(),
            layout.duration.is_some(),
            "--duration",
        )?;

        let last_decision =
            (columns.iter()).rposition(|column| reads_decision && column.decision_field.is_some());
        let required_columns = [key, status, last_decision]
            .into_iter()
            .flatten()
            .fold(address.max(time), usize::max)
            + 1;
        if let Some(pair) = columns
            .windows(2)
            .take(required_columns)
            .find(|pair| pair[0].terminator.is_empty())
        {
            return Err(Error::Adjacent(pair[0].name.clone(), pair[1].name.clone()));
        }
        columns.truncate(required_columns.max(duration.map_or(0, |index| index + 1)));
        Ok(Self {
            prefix,
            columns,
            required_columns,
            address,
            key,
            time,
            status,
            duration,
            allows_trailing_text: false,
            purpose,
        })
    }

    pub(super) fn extract_values<'a>(&self, line: &'a [u8]) -> Option<RawFields<'a>> {
        let mut values = RawFields::default();
        let mut rest = line.strip_prefix(&*self.prefix)?;
        for (index, column) in self.columns.iter().enumerate() {
            let Some(end) = column.find_value_end(rest) else {
                return (index >= self.required_columns).then_some(values);
            };
            let (value, after) = rest.split_at(end);
            rest = &after[column.terminator.len()..];
            if index == self.address {
                values.address = value;
            }
            if Some(index) == self.key {
                values.key = value;
            }
            if index == self.time {
                values.time = value;
            }
            if Some(index) == self.status {
                values.status = value;
            }
            if Some(index) == self.duration {
                values.duration = value;
            }
            if let Some(field) = column.decision_field {
                values.decision[field as usize] = value;
            }
        }
        if self.allows_trailing_text {
            let reads_decision = self.purpose != ReadPurpose::Keys || !values.has_key();
            read_trailing_fields(rest, reads_decision, &mut values);
        }
        Some(values)
    }
}

impl Column {
    /// Returns the offset at which this column's value ends. `text` starts with the value.
    fn find_value_end(&self, text: &[u8]) -> Option<usize> {
        let Some(&first) = self.terminator.first() else {
            return Some(text.len());
        };
        let mut candidates = memchr::memchr_iter(first, text);
        if first == b' ' && self.space_count > 0 && !text.starts_with(b"- ") {
            candidates.nth(self.space_count - 1);
        }
        candidates.find(|&offset| {
            let (before, after) = text.split_at(offset);
            let is_inside_value = match first {
                b'"' => {
                    before
                        .iter()
                        .rev()
                        .take_while(|&&byte| byte == b'\\')
                        .count()
                        % 2
                        == 1
                }
                // A separator inside a list, as in `$upstream_addr` and `$http_x_forwarded_for`:
                // `a, b : c`.
                b' ' => {
                    self.terminator == b" "
                        && (before.ends_with(b",")
                            || before.ends_with(b" :")
                            || after.starts_with(b" : "))
                }
                _ => false,
            };
            !is_inside_value && after.starts_with(&self.terminator)
        })
    }
}

/// Extracts the format string from `log_format NAME [escape=...] 'a' 'b';`. Any other `text` is
/// returned unchanged.
fn unquote_format(text: &str) -> Result<String, Error> {
    if !text.starts_with("log_format ") && !text.starts_with('\'') {
        return Ok(text.to_owned());
    }
    let mut format = String::new();
    let mut characters = text.chars();
    while let Some(quote) = characters.find(|character| matches!(character, '\'' | '"')) {
        loop {
            match characters.next().ok_or(Error::UnclosedQuote)? {
                character if character == quote => break,
                '\\' => match characters.next().ok_or(Error::UnclosedQuote)? {
                    escaped @ ('\'' | '"' | '\\') => format.push(escaped),
                    other => format.extend(['\\', other]),
                },
                character => format.push(character),
            }
        }
    }
    Ok(format)
}

fn tokenize_format(format: &str) -> Result<(Vec<u8>, Vec<Column>), Error> {
    let unescape_literal = |text: &str| text.replace("\\t", "\t").into_bytes();
    let mut segments = format.split('$');
    let prefix = unescape_literal(segments.next().unwrap_or_default());
    let columns = segments.map(|segment| {
        let (name, terminator) = match segment.strip_prefix('{') {
            Some(braced) => braced.split_once('}').ok_or(Error::MissingName)?,
            None => {
                let end = segment.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
                segment.split_at(end.unwrap_or(segment.len()))
            }
        };
        let space_count = match name {
            "" => return Err(Error::MissingName),
            "time_local" => 1,
            "request" => 2,
            _ => 0,
        };
        Ok(Column {
            name: name.to_owned(),
            space_count,
            decision_field: (DECISION_FIELDS.iter()).find_map(|&(field, variable, _)| {
                variable.eq_ignore_ascii_case(name).then_some(field)
            }),
            terminator: unescape_literal(terminator),
        })
    });
    Ok((prefix, columns.collect::<Result<_, _>>()?))
}
