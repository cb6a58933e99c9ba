//! `origin-limit import`.

mod file;

use std::collections::HashMap;
use std::fmt;
use std::path::PathBuf;

use indicatif::HumanCount;
use serde::{Deserialize, Serialize};
use serde_json::json;

use self::file::{ImportRow, RowError};
use super::node::{ApiClient, ApiError, ZoneOptions};
use super::secret;
use crate::error::CommandError;
use crate::output::escape_for_terminal;
use crate::progress;

const MAX_FILE_BYTES: u64 = 1 << 30;
/// The API accepts bodies of up to 32 KiB, which includes the query's other fields.
const MAX_BATCH_BYTES: usize = 30 << 10;
const MAX_BATCH_ROW_COUNT: usize = 200;
const MAX_PRINTED_ERROR_COUNT: usize = 20;

/// Set the current usage of many keys of a billing zone from a CSV file
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  origin-limit import http://127.0.0.1:8081/status --zone month usage.csv"
)]
pub struct Options {
    #[command(flatten)]
    zone_options: ZoneOptions,

    /// CSV with a header, and the columns key (or id) and used; - is standard input
    file: PathBuf,

    /// Validate the file, and change nothing
    #[arg(long)]
    dry_run: bool,
}

#[derive(Deserialize)]
struct BatchResponse {
    rows: Vec<RowResult>,
    free_rows: Option<u64>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum RowResult {
    Invalid {
        error: String,
    },
    Valid {
        id: String,
        changed: bool,
        new: bool,
    },
}

#[derive(Serialize)]
pub struct Report {
    rows: u64,
    changed: u64,
    dry_run: bool,
}

pub fn run(options: &Options) -> Result<Report, CommandError> {
    options
        .zone_options
        .check_single_stdin_reader(&options.file, "the file")?;
    let file_name = options.file.display();
    let bytes = secret::read_decoded_bytes(&options.file, MAX_FILE_BYTES + 1)
        .map_err(|error| format!("{file_name}: {error}"))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(format!("{file_name} is over 1 GiB: split it").into());
    }
    let (rows, mut errors) =
        file::parse_rows(&bytes).map_err(|message| format!("{file_name}: {message}"))?;
    let client = options.zone_options.create_client()?;
    let importer = Importer {
        client,
        zone: &options.zone_options.zone,
        rows: &rows,
    };

    let (mut line_by_id, mut changed_count, mut new_key_count) = (HashMap::new(), 0, 0);
    let validation = importer.send_rows(true, |&ImportRow { line, .. }, result| {
        let message = match result {
            RowResult::Invalid { error } => escape_for_terminal(&error),
            RowResult::Valid { id, changed, new } => {
                new_key_count += u64::from(new);
                changed_count += u64::from(changed);
                match line_by_id.insert(id, line) {
                    Some(other_line) => format!("line {other_line} has the same key"),
                    None => return,
                }
            }
        };
        errors.push(RowError { line, message });
    });
    let free_row_count = validation.map_err(|error| format!("nothing was imported: {error}"))?;
    if !errors.is_empty() {
        return Err(format!(
            "nothing was imported from {file_name}:{}",
            format_errors(errors)
        )
        .into());
    }

    if let Some(free_row_count) = free_row_count.filter(|&count| count < new_key_count) {
        let [new_keys, free_rows] = [new_key_count, free_row_count].map(HumanCount);
        return Err(format!("nothing was imported: {file_name} has {new_keys} new keys, and the zone has room for {free_rows}: raise its size").into());
    }

    if !options.dry_run {
        let mut imported_count = 0;
        importer.send_rows(false, |_, _| imported_count += 1).map_err(|error| {
            format!("the import stopped after {imported_count} of {} rows, and it is safe to repeat it: {error}", rows.len())
        })?;
    }
    Ok(Report {
        rows: rows.len() as u64,
        changed: changed_count,
        dry_run: options.dry_run,
    })
}

struct Importer<'a> {
    client: ApiClient,
    zone: &'a str,
    rows: &'a [ImportRow],
}

impl Importer<'_> {
    /// Sends all rows in batches, and returns the last `free_rows`. An empty file sends one empty batch, which validates the zone.
    fn send_rows(
        &self,
        is_dry_run: bool,
        mut handle_result: impl FnMut(&ImportRow, RowResult),
    ) -> Result<Option<u64>, ApiError> {
        let spinner = progress::create_spinner();
        let mut remaining_rows = self.rows;
        loop {
            let batch;
            (batch, remaining_rows) = remaining_rows.split_at(count_batch_rows(remaining_rows));
            let query = json!({"action": "set_usage", "zone": self.zone, "rows": batch, "dry_run": is_dry_run});
            let response: BatchResponse = self.client.call_with_retries(&query)?;
            (batch.iter().zip(response.rows)).for_each(|(row, result)| handle_result(row, result));
            if remaining_rows.is_empty() {
                return Ok(response.free_rows);
            }
            let phase = if is_dry_run { "validate" } else { "import" };
            spinner.set_message(format!("{} rows left to {phase}", remaining_rows.len()));
        }
    }
}

/// Returns how many of the first `rows` fit one request, and at least 1 unless there is none.
fn count_batch_rows(rows: &[ImportRow]) -> usize {
    let mut batch_bytes = 0;
    let fits = |(index, row): &(usize, &ImportRow)| {
        batch_bytes += serde_json::to_vec(row).map_or(0, |json| json.len() + 1);
        *index == 0 || batch_bytes <= MAX_BATCH_BYTES
    };
    (rows.iter().enumerate().take(MAX_BATCH_ROW_COUNT))
        .take_while(fits)
        .count()
}

fn format_errors(mut errors: Vec<RowError>) -> String {
    errors.sort();
    let lines = errors.iter().take(MAX_PRINTED_ERROR_COUNT);
    let mut text: String = lines.map(|error| format!("\n  {error}")).collect();
    if let omitted_count @ 1.. = errors.len().saturating_sub(MAX_PRINTED_ERROR_COUNT) {
        text += &format!(
            "\n  and {} more invalid rows",
            HumanCount(omitted_count as u64)
        );
    }
    text
}

impl fmt::Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let (rows, changed) = (HumanCount(self.rows), HumanCount(self.changed));
        match self.dry_run {
            true => writeln!(
                formatter,
                "Valid rows: {rows}. An import would change {changed}."
            ),
            false => writeln!(formatter, "Imported rows: {rows}. Changed: {changed}."),
        }
    }
}
