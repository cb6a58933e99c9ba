//! Settled costs, calendar quotas, per-key plans, and per-limit dry runs.

mod billing;
mod calendar;
mod dry_run;
mod edits;
mod lua;
mod memory;
mod plans;
mod recipes;
mod retention;
mod settle;
mod usage;

use serde_json::{Value, json};
use testbed::redis::Redis;
use testbed::{Backend, BackendResponse, Config, Nginx, Request, wait_until};

const REMAINING_HEADER: &str = "X-RateLimit-Remaining";
const RETRY_AFTER_HEADER: &str = "Retry-After";

/// The storage backend of a zone.
enum Store {
    Memory,
    File,
    Redis(Redis),
}

impl Store {
    fn create_all() -> [Self; 3] {
        [Self::Memory, Self::File, Self::Redis(Redis::start())]
    }

    /// `@STORE@` in `http` expands to this backend's zone parameter. The server accepts HTTP/2 on
    /// `@ADDR2@`, and `/usage` reports the zone `z`.
    fn build_config(&self, http: &str, server: &str) -> Config {
        let (redis, parameter) = match self {
            Self::Memory => (String::new(), ""),
            Self::File => (String::new(), "state=z.state"),
            Self::Redis(redis) => (
                format!("origin_limit_redis main {} timeout=5s;", redis.url()),
                "redis=main",
            ),
        };
        Config::new(format!(
            "{redis} {http}
             server {{
                 listen @ADDR@; listen @ADDR2@ http2; {server}
                 location = /usage {{ origin_limit_usage zone=z; }}
                 location = /metrics {{ origin_limit off; origin_limit_metrics; }}
             }}"
        ))
        .set("STORE", parameter)
    }
}

fn get_usage(nginx: &Nginx, arguments: &str) -> Value {
    nginx.get(&format!("/usage?{arguments}")).json()["z"].take()
}

/// Waits until the usage of `key` equals `expected_usage`. A request is settled after its response
/// is sent.
#[track_caller]
fn wait_for_usage(nginx: &Nginx, key: &str, expected_usage: u64) {
    let read_usage = || get_usage(nginx, &format!("key={key}"))["used"].take();
    wait_until(
        &format!("the usage of {key} to be {expected_usage}"),
        || read_usage() == json!(expected_usage),
    );
}

fn collect_statuses(nginx: &Nginx, target: &str, request_count: usize) -> Vec<u16> {
    nginx.collect_statuses(&Request::get(target), request_count)
}

/// Returns the value of the query argument `name` in `target`.
fn get_query_argument<'t>(target: &'t str, name: &str) -> Option<&'t str> {
    let mut arguments = target.split(['?', '&']);
    arguments.find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
}
