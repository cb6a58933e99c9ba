//! Reads all log files in a single pass.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::{Entry, Layout, Lines, Parser, ReadPurpose, TimestampKind, mask_line};
use crate::error::CommandError;
use crate::progress;

/// Counts of log lines by category. Blank lines are not counted.
#[derive(Default, Serialize)]
pub struct LineCounts {
    pub requests: u64,
    pub unreadable_lines: u64,
    pub first_unreadable: Option<UnreadableLine>,
    #[serde(skip)]
    pub with_status: u64,
    #[serde(skip)]
    pub with_duration: u64,
    /// The number of requests whose start time has only one-second precision.
    #[serde(skip)]
    pub with_rounded_start: u64,
    /// Whether ids of different zones were taken as keys. A client has another id in each zone.
    #[serde(skip)]
    pub has_ids_of_several_zones: bool,
}

#[derive(Serialize)]
pub struct UnreadableLine {
    file: String,
    line: u64,
    cause: String,
    masked: String,
}

impl std::fmt::Display for UnreadableLine {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self {
            file,
            line,
            cause,
            masked,
        } = self;
        write!(
            f,
            "{file}, line {line}: {cause}. Masked, as it may hold a key:\n    {masked}"
        )
    }
}

/// Calls `visit` for every request in `logs`. Fails if no line can be parsed.
pub fn read_logs(
    logs: &[PathBuf],
    layout: &Layout,
    purpose: ReadPurpose,
    mut visit: impl FnMut(&Entry) -> Result<(), CommandError>,
) -> Result<LineCounts, CommandError> {
    let mut parser = Parser::new(layout, purpose)?;
    let mut counts = LineCounts::default();
    let get_file_size = |path| Some(fs::metadata(path).ok().filter(fs::Metadata::is_file)?.len());
    let progress = progress::create_read_bar(logs.iter().map(get_file_size).sum());
    for path in logs {
        let (name, stream) = open_log(path);
        let add_file_name = |error| format!("{name}: {error}");
        let lines = stream.and_then(|stream| Lines::new(progress.wrap_read(stream)));
        let mut lines = lines.map_err(add_file_name)?;
        while let Some((line_number, line)) = lines.next_line().map_err(add_file_name)? {
            match parser.parse(line) {
                Ok(entry) => {
                    counts.requests += 1;
                    counts.with_status += u64::from(entry.status.is_some());
                    counts.with_duration += u64::from(entry.timing != TimestampKind::End);
                    counts.with_rounded_start +=
                        u64::from(entry.timing == TimestampKind::RoundedStart);
                    visit(&entry)?;
                }
                Err(error) => {
                    counts.unreadable_lines += 1;
                    counts
                        .first_unreadable
                        .get_or_insert_with(|| UnreadableLine {
                            file: name.clone(),
                            line: line_number,
                            cause: error.to_string(),
                            masked: mask_line(line),
                        });
                }
            }
        }
    }
    counts.has_ids_of_several_zones = parser.has_ids_of_several_zones;
    match (counts.requests, &counts.first_unreadable) {
        (0, None) => Err("no usable line: the log is empty".into()),
        (0, Some(first)) => Err(format!("no usable line; the first is {first}").into()),
        _ => Ok(counts),
    }
}

/// Opens `path` (`-` is standard input), and returns its display name and its stream.
fn open_log(path: &Path) -> (String, io::Result<Box<dyn Read>>) {
    if path == Path::new("-") {
        return (
            "standard input".to_owned(),
            Ok(Box::new(io::stdin().lock())),
        );
    }
    let file = File::open(path).map(|file| Box::new(file) as _);
    (path.display().to_string(), file)
}
