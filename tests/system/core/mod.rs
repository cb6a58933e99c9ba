//! Zones, directives and tiers on one node.

mod bad_config;
mod calendar;
mod capacity;
mod concurrency;
mod directives;
mod drop_in;
mod examples;
mod guards;
mod headers;
mod inheritance;
mod keys;
mod quota;
mod redirects;
mod reloads;
mod retry_after;
mod tiers;

use std::time::Duration;

use testbed::{Config, FakeClock, Nginx, Request, Response, wait_for};

const LIMIT_HEADER: &str = "X-RateLimit-Limit";
const REMAINING_HEADER: &str = "X-RateLimit-Remaining";
const RESET_HEADER: &str = "X-RateLimit-Reset";
const TIER_HEADER: &str = "X-RateLimit-Tier";
const RETRY_AFTER_HEADER: &str = "Retry-After";

/// Configures one server that accepts HTTP/2 on `@ADDR2@`.
fn build_server_config(http: &str, server: &str) -> Config {
    Config::new(format!(
        "{http}
         server {{ listen @ADDR@; listen @ADDR2@ http2; keepalive_requests 1000000; {server} }}"
    ))
}

/// Configures a server that applies the zone `z`, keyed on `$arg_key`, to every request.
fn build_single_zone_config(zone: &str, limit: &str) -> Config {
    build_server_config(
        &format!("origin_limit_zone $arg_key zone=z:1m {zone};"),
        &format!("location / {{ origin_limit zone=z {limit}; empty_gif; }}"),
    )
}

fn start_with_frozen_clock(config: Config) -> (FakeClock, Nginx) {
    let clock = FakeClock::create_frozen();
    let nginx = config.clock(&clock).start();
    (clock, nginx)
}

fn collect_statuses(nginx: &Nginx, target: &str, request_count: usize) -> Vec<u16> {
    nginx.collect_statuses(&Request::get(target), request_count)
}

/// Pipelines one request per target and returns the number of 200 responses. Asserts that all
/// others are 429.
fn count_admitted_targets(nginx: &Nginx, targets: impl IntoIterator<Item = String>) -> usize {
    let requests: Vec<_> = targets
        .into_iter()
        .map(|target| Request::new("HEAD", target))
        .collect();
    let mut connection = nginx.connect();
    let responses = requests
        .chunks(100)
        .flat_map(|chunk| connection.send_pipelined(chunk));
    responses
        .inspect(|response| assert!(matches!(response.status, 200 | 429), "{response:?}"))
        .filter(|response| response.status == 200)
        .count()
}

fn count_admitted(nginx: &Nginx, target: &str, request_count: usize) -> usize {
    count_admitted_targets(nginx, vec![target.to_owned(); request_count])
}

/// Waits until `logs/access.log` has `line_count` lines and returns them. nginx writes a line after
/// it sends the response.
fn wait_for_access_log(nginx: &Nginx, line_count: usize) -> Vec<String> {
    wait_for("the access log", || {
        let lines: Vec<_> = nginx
            .read_file("logs/access.log")
            .lines()
            .map(str::to_owned)
            .collect();
        (lines.len() >= line_count).then_some(lines)
    })
}

#[track_caller]
fn assert_no_quota_headers(response: &Response) {
    for name in [
        LIMIT_HEADER,
        REMAINING_HEADER,
        RESET_HEADER,
        "RateLimit",
        "RateLimit-Policy",
    ] {
        assert_eq!(response.header(name), None, "{name} in {response:?}");
    }
}

const fn from_millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

const fn from_secs(count: u64) -> Duration {
    Duration::from_secs(count)
}
