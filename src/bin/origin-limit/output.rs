//! Writes to standard output. Labels are client input, so control characters are always escaped.

use std::fmt::Display;
use std::io::{self, BufWriter, ErrorKind, Write};

use jiff::Timestamp;
use serde::Serialize;

use crate::error::CommandError;

pub fn print_report(report: &(impl Display + Serialize), json: bool) -> Result<(), CommandError> {
    let text = match json {
        true => to_json(report)?,
        false => report.to_string(),
    };
    write_to_stdout(|output| output.write_all(text.as_bytes()))
}

/// A reader that closes the pipe early is not an error.
pub fn write_to_stdout(
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<(), CommandError> {
    let mut output = BufWriter::new(io::stdout().lock());
    match write(&mut output).and_then(|()| output.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Whether `character` is a control character or a bidirectional formatting character.
fn is_terminal_unsafe(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn escape_characters(text: &str, needs_escape: impl Fn(char) -> bool) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match needs_escape(character) {
            true => escaped += &format!("\\u{:04x}", u32::from(character)),
            false => escaped.push(character),
        }
    }
    escaped
}

/// Escapes control characters, including newlines, in untrusted `text` from a server.
pub fn escape_for_terminal(text: &str) -> String {
    escape_characters(text, is_terminal_unsafe)
}

/// Serializes `report` with extra escaping, because JSON escapes only controls below U+0020.
fn to_json(report: &impl Serialize) -> serde_json::Result<String> {
    let json = serde_json::to_string_pretty(report)?;
    Ok(escape_characters(&json, |character| {
        character != '\n' && is_terminal_unsafe(character)
    }) + "\n")
}

/// Formats `millis` in its two largest units, such as `4 min 12 s`.
pub fn format_duration(millis: u64) -> String {
    let mut remaining_seconds = millis.div_ceil(1000);
    let units = [("d", 86_400), ("h", 3_600), ("min", 60), ("s", 1)];
    let counts = units.map(|(unit, seconds)| {
        let count = remaining_seconds / seconds;
        remaining_seconds %= seconds;
        (count, unit)
    });
    let parts = counts
        .into_iter()
        .skip_while(|&(count, _)| count == 0)
        .take(2);
    let parts: Vec<_> = parts
        .filter(|&(count, _)| count > 0)
        .map(|(count, unit)| format!("{count} {unit}"))
        .collect();
    if parts.is_empty() {
        "0 s".to_owned()
    } else {
        parts.join(" ")
    }
}

/// Formats `unix_millis` in RFC 3339, in UTC.
pub fn format_timestamp(unix_millis: u64) -> Result<String, CommandError> {
    Ok(Timestamp::from_millisecond(unix_millis.try_into()?)?.to_string())
}
