//! What users call in a billing zone: the API, the command, `overage=`, `notify=` and the recipe.

mod api;
mod charged_variable;
mod cycle;
mod fuzz;
mod import;
mod listing;
mod notify;
mod overage;
mod reset;

use std::time::Duration;

use serde_json::{Value, json};
use testbed::redis::Redis;
use testbed::{Backend, Config, Connection, FakeClock, Nginx, Request, Response, wait_until};

use crate::command::{CommandOutput, run_command};

const MONTH: Duration = Duration::from_hours(31 * 24);

/// Scripts on this server use the nodes' clocks, so a `FakeClock` can end a period.
fn start_redis_without_time() -> Redis {
    let redis = Redis::start();
    redis.run_command("ACL SETUSER default -time");
    redis
}

/// The zone `z` with `parameters`, applied at `/`. The API is at `@ADDR2@`.
fn build_config(redis_arguments: Option<&str>, parameters: &str) -> Config {
    let (redis, sharing) = match redis_arguments {
        Some(arguments) => (
            format!("origin_limit_redis main {arguments} timeout=5s;"),
            "redis=main",
        ),
        None => Default::default(),
    };
    Config::new(format!(
        "{redis}
         origin_limit_zone $arg_key zone=z:4m period=month tier=origin label=$arg_label {parameters} {sharing};
         server {{
             listen @ADDR@;
             location / {{ origin_limit zone=z cost=$arg_cost settle=$arg_final; empty_gif; }}
             location = /usage {{ origin_limit_usage zone=z; }}
         }}
         server {{ listen @ADDR2@; location = /status {{ origin_limit_api write=on; }} }}"
    ))
}

/// Runs `test` on a local zone, and on a fleet of two nodes. Its arguments are the node for
/// requests, the node for the API and their clock, which starts on 17 March 2030.
fn run_in_each_store(parameters: &str, test: impl Fn(&Nginx, &Nginx, &FakeClock)) {
    let clock = FakeClock::create_frozen();
    let nginx = build_config(None, parameters).clock(&clock).start();
    test(&nginx, &nginx, &clock);

    let (redis, clock) = (start_redis_without_time(), FakeClock::create_frozen());
    let config = build_config(Some(&redis.url()), parameters).clock(&clock);
    test(&config.clone().start(), &config.start(), &clock);
}

/// Advances `clock`, and waits until `nodes` have recovered from the timeouts that this causes.
fn advance_clock(clock: &FakeClock, duration: Duration, nodes: [&Nginx; 2]) {
    clock.advance(duration);
    for nginx in nodes {
        wait_until("the node to reach Redis", || {
            clock.advance(Duration::from_millis(100));
            call_api(nginx, "lookup", json!({"key": "probe"}))["source"] != "fallback"
        });
    }
}

fn try_call_api(nginx: &Nginx, action: &str, mut query: Value) -> Response {
    query["action"] = action.into();
    query["zone"] = query.get("zone").cloned().unwrap_or("z".into());
    let request =
        Request::post("/status", query.to_string()).header("Content-Type", "application/json");
    Connection::open(nginx.addr2()).send(&request)
}

#[track_caller]
fn call_api(nginx: &Nginx, action: &str, query: Value) -> Value {
    let response = try_call_api(nginx, action, query);
    assert_eq!(response.status, 200, "{}", response.text());
    response.json()
}

/// Returns the rows of all pages, sorted by label.
#[track_caller]
fn list_rows(nginx: &Nginx, mut query: Value) -> Vec<Value> {
    let mut rows = Vec::new();
    loop {
        let mut page = call_api(nginx, "usage", query.clone());
        let page_rows = page["rows"].as_array_mut().unwrap();
        assert!(page_rows.len() as u64 <= query["page_size"].as_u64().unwrap_or(1000));
        rows.append(page_rows);
        query["cursor"] = page["next"].take();
        if query["cursor"].is_null() {
            rows.sort_by_key(|row| row["label"].to_string());
            return rows;
        }
    }
}

/// Waits until the space-separated `fields` of the rows of `period` equal `expected_rows`.
#[track_caller]
fn wait_for_rows(nginx: &Nginx, period: &str, fields: &str, expected_rows: Value) {
    let (mut rows, deadline) = (
        Value::Null,
        std::time::Instant::now() + testbed::TEST_TIMEOUT / 2,
    );
    wait_until("the rows", || {
        let listed_rows = list_rows(nginx, json!({"period": period}));
        rows = listed_rows
            .iter()
            .map(|row| select_fields(row, fields))
            .collect();
        rows == expected_rows || std::time::Instant::now() > deadline
    });
    assert_eq!(rows, expected_rows);
}

fn select_fields(object: &Value, fields: &str) -> Value {
    fields
        .split(' ')
        .map(|field| object[field].clone())
        .collect()
}

fn send_request(nginx: &Nginx, arguments: &str) -> u16 {
    nginx.get(&format!("/?{arguments}")).status
}

/// Runs the space-separated `command` on the zone `z`, with `input` on standard input.
fn run_zone_command(nginx: &Nginx, command: &str, input: &str) -> CommandOutput {
    let url = format!("http://{}/status", nginx.addr2());
    let (name, options) = command.split_once(' ').unwrap_or((command, ""));
    let zone_option = ["--zone", "z"]
        .into_iter()
        .filter(|_| !options.contains("--zone"));
    let arguments = [name, &url]
        .into_iter()
        .chain(zone_option)
        .chain(options.split_whitespace());
    run_command(&Vec::from_iter(arguments), input.as_bytes())
}
