//! Progress on standard error, drawn only on a terminal and cleared when the work ends.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub fn create_spinner() -> ProgressBar {
    let spinner = apply_style(ProgressBar::new_spinner(), "{spinner} {elapsed} {msg}");
    spinner.enable_steady_tick(Duration::from_millis(200));
    spinner
}

/// Creates a progress bar for reading `total` bytes. `total` is `None` for a pipe.
pub fn create_read_bar(total: Option<u64>) -> ProgressBar {
    match total {
        Some(total) => apply_style(
            ProgressBar::new(total),
            "reading {wide_bar} {bytes}/{total_bytes}, {eta} left",
        ),
        None => apply_style(ProgressBar::no_length(), "reading {bytes}"),
    }
}

pub fn create_replay_bar(request_count: u64) -> ProgressBar {
    apply_style(
        ProgressBar::new(request_count),
        "replaying {wide_bar} {percent}%, {eta} left",
    )
}

fn apply_style(bar: ProgressBar, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates above are valid");
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}
