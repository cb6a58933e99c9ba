//! Parses process events from nginx's error log.

use crate::process::Pid;

const ERROR_MARKERS: [&str; 6] = [
    "[emerg]",
    "[alert]",
    "[crit]",
    "panic",
    "exited on signal",
    "Sanitizer",
];

/// Whether `line` contains one of `ERROR_MARKERS`, or starts with valgrind's `==` prefix.
pub(super) fn is_error_line(line: &str) -> bool {
    line.starts_with("==") || ERROR_MARKERS.iter().any(|marker| line.contains(marker))
}

/// The workers that `master` forked for its latest configuration, including those that have exited.
pub(super) fn parse_current_workers(log: &str, master: Pid) -> Vec<Pid> {
    let mut workers = Vec::new();
    for message in parse_notices(log, master) {
        if message == "start worker processes" {
            workers.clear();
        } else if let Some(pid) = message.strip_prefix("start worker process ") {
            workers.extend(pid.parse().map(Pid::from_raw));
        }
    }
    workers
}

/// Every child of every master, cache processes included.
pub(super) fn parse_child_pids(log: &str) -> Vec<Pid> {
    log.lines()
        .filter(|line| line.contains("[notice]") && line.contains(": start "))
        .filter_map(|line| line.rsplit_once(" process ")?.1.parse().ok())
        .map(Pid::from_raw)
        .collect()
}

pub(super) fn has_stopped_accepting(log: &str, worker: Pid) -> bool {
    // PIDs can be reused, so search only from the latest start of `worker`.
    let start_offset = log.rfind(&format!("start worker process {worker}\n"));
    parse_notices(&log[start_offset.unwrap_or(0)..], worker)
        .any(|message| message == "gracefully shutting down")
}

fn parse_notices(log: &str, process: Pid) -> impl Iterator<Item = &str> {
    let prefix = format!("[notice] {process}#");
    log.lines()
        .filter_map(move |line| Some(line.split_once(&prefix)?.1.split_once(": ")?.1))
}
