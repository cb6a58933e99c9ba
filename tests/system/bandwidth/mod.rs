//! `bandwidth=` zones. A slow machine only makes a transfer longer, so the tests assert minimum
//! durations, ratios of byte counts and the order of events.

mod directives;
mod protocols;
mod sharing;
mod stream;

use std::time::{Duration, Instant};

use testbed::{Config, Download, Nginx, Request, wait_until};

/// The file `/large` is never transferred completely.
const LARGE_FILE_SIZE: u64 = 1 << 40;

/// Serves `@DIR@/html` under the zone `api`, which has `parameters` and is keyed on `$arg_key`.
fn build_config(http: &str, parameters: &str, server: &str) -> Config {
    Config::new(format!(
        "{http}
         origin_limit_zone $arg_key zone=api:1m {parameters};
         server {{
             listen @ADDR@ reuseport;
             root @DIR@/html;
             sendfile on;
             origin_limit zone=api;
             {server}
         }}
         server {{
             listen @ADDR2@;
             location = /status  {{ origin_limit_api write=on; }}
             location = /metrics {{ origin_limit_metrics; }}
         }}"
    ))
    .file("html/small", "small")
}

fn start_with_large_file(config: Config) -> Nginx {
    let nginx = config.start();
    let file = std::fs::File::create(nginx.directory().join("html/large")).unwrap();
    file.set_len(LARGE_FILE_SIZE).unwrap();
    nginx
}

fn start_download(nginx: &Nginx, target: &str) -> Download {
    Download::start(nginx.connect(), &Request::get(target))
}

fn sum_bytes(downloads: &[Download]) -> u64 {
    downloads.iter().map(Download::get_byte_count).sum()
}

/// Waits until `downloads` have received `byte_count` more bytes, and returns each one's part.
fn wait_for_bytes(downloads: &[Download], byte_count: u64) -> Vec<u64> {
    let start_counts = Vec::from_iter(downloads.iter().map(Download::get_byte_count));
    let expected_total = start_counts.iter().sum::<u64>() + byte_count;
    wait_until("the downloads", || sum_bytes(downloads) >= expected_total);
    let get_part = |(download, start): (&Download, u64)| download.get_byte_count() - start;
    downloads.iter().zip(start_counts).map(get_part).collect()
}

/// Asserts that `byte_count` bytes since `start` are within the bandwidth and the default burst.
/// The tolerance covers the request's first packet and the rounding of a file to pages.
#[track_caller]
fn assert_within_bandwidth(byte_count: u64, bytes_per_second: u64, start: Instant, case: &str) {
    let duration = start.elapsed() + Duration::from_millis(100);
    let max_bytes = (bytes_per_second as f64 * duration.as_secs_f64() * 1.02) as u64 + 5000;
    assert!(
        byte_count <= max_bytes,
        "{case}: {byte_count} > {max_bytes}"
    );
}
