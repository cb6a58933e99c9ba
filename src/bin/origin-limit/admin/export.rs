//! `origin-limit export`.

use std::io::{self, Write};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::node::ZoneOptions;
use super::spreadsheet::escape_formulas;
use crate::error::CommandError;
use crate::output::{escape_for_terminal, write_to_stdout};
use crate::progress;

const COLUMN_NAMES: [&str; 8] = [
    "id", "label", "start", "end", "limit", "credit", "used", "overage",
];

/// Write the usage of every key of a billing zone as CSV
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  origin-limit export http://127.0.0.1:8081/status --zone month --period previous > usage.csv"
)]
pub struct Options {
    #[command(flatten)]
    zone_options: ZoneOptions,

    /// The period of each key to export
    #[arg(long, default_value = "current", value_parser = ["current", "previous"])]
    period: String,
}

#[derive(Deserialize)]
struct UsagePage {
    rows: Vec<UsageRow>,
    next: Option<String>,
}

/// The fields are in the order of [`COLUMN_NAMES`].
#[derive(Deserialize, Serialize)]
struct UsageRow {
    id: Box<str>,
    label: Option<Box<str>>,
    start: Timestamp,
    end: Timestamp,
    /// `None` for an unlimited plan.
    limit: Option<u64>,
    credit: u64,
    used: u64,
    overage: u64,
}

/// Writes nothing unless every page was fetched, so that no invoice is based on a partial file.
pub fn run(options: &Options, is_json: bool) -> Result<(), CommandError> {
    let rows = fetch_rows(options)?;
    write_to_stdout(|output| match is_json {
        true => write_json(&rows, output),
        false => write_csv(rows, output),
    })
}

/// Returns one row per key, sorted by label and id.
fn fetch_rows(options: &Options) -> Result<Vec<UsageRow>, CommandError> {
    let client = options.zone_options.create_client()?;
    let spinner = progress::create_spinner();
    let mut query =
        json!({"action": "usage", "zone": options.zone_options.zone, "period": options.period});
    let mut rows = Vec::new();
    loop {
        let mut page: UsagePage = client.call_with_retries(&query)?;
        rows.append(&mut page.rows);
        spinner.set_message(format!("{} keys", rows.len()));
        match page.next {
            Some(cursor) => query["cursor"] = cursor.into(),
            None => break,
        }
    }
    // Redis's SCAN can return a key on several pages.
    rows.sort_unstable_by(|left, right| left.id.cmp(&right.id));
    rows.dedup_by(|left, right| left.id == right.id);
    rows.sort_unstable_by(|left, right| (&left.label, &left.id).cmp(&(&right.label, &right.id)));
    Ok(rows)
}

fn write_csv(rows: Vec<UsageRow>, output: &mut dyn Write) -> io::Result<()> {
    let mut writer = csv::WriterBuilder::new()
        .has_headers(false)
        .from_writer(output);
    let escape_cell = |text: Box<str>| escape_formulas(&escape_for_terminal(&text)).into();
    let write_rows = || {
        writer.write_record(COLUMN_NAMES)?;
        rows.into_iter().try_for_each(|row| {
            writer.serialize(UsageRow {
                id: escape_cell(row.id),
                label: row.label.map(escape_cell),
                ..row
            })
        })
    };
    write_rows().map_err(|error| match error.into_kind() {
        csv::ErrorKind::Io(error) => error,
        kind => io::Error::other(format!("{kind:?}")),
    })?;
    writer.flush()
}

/// Writes an object with the array `rows`, one row per line.
fn write_json(rows: &[UsageRow], output: &mut dyn Write) -> io::Result<()> {
    write!(output, "{{\"rows\": [")?;
    for (index, row) in rows.iter().enumerate() {
        let separator = if index == 0 { "" } else { "," };
        let line = escape_for_terminal(&serde_json::to_string(row)?);
        write!(output, "{separator}\n  {line}")?;
    }
    writeln!(output, "\n]}}")
}
