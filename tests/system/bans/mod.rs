//! Key lookup, bans, overrides, and their removal.

mod automatic;
pub mod convergence;
mod fleet;
mod fuzz;
mod manual;
mod storage;
mod top;

use std::time::Duration;

use serde_json::{Value, json};
use testbed::{Config, FakeClock, Nginx, Request, Response};

const SECOND: Duration = Duration::from_secs(1);

/// Configures the zone `api` with `parameters`, keyed on `$arg_key`. The API listens on `@ADDR2@`.
pub fn build_site_config(parameters: &str) -> Config {
    build_custom_site_config("", parameters, "")
}

pub fn build_custom_site_config(http: &str, parameters: &str, server: &str) -> Config {
    Config::new(format!(
        "{http}
         origin_limit_zone $arg_key zone=api:@SIZE@ {parameters};
         server {{
             listen @ADDR@ reuseport;
             location / {{ origin_limit zone=api; empty_gif; }}
             {server}
         }}
         server {{
             listen @ADDR2@;
             location = /status  {{ origin_limit_api write=on; }}
             location = /metrics {{ origin_limit_metrics; }}
         }}"
    ))
    .set("SIZE", "1m")
}

fn send_admin_request(nginx: &Nginx, request: &Request) -> Response {
    testbed::Connection::open(nginx.addr2()).send(request)
}

/// Sends the API request `action` with the fields of `query`. `zone` defaults to `api`.
fn try_call_api(nginx: &Nginx, action: &str, mut query: Value) -> Response {
    query["action"] = json!(action);
    query["zone"] = json!(query["zone"].as_str().unwrap_or("api"));
    send_admin_request(
        nginx,
        &Request::post("/status", query.to_string()).header("Content-Type", "application/json"),
    )
}

#[track_caller]
pub fn call_api(nginx: &Nginx, action: &str, query: Value) -> Value {
    let response = try_call_api(nginx, action, query);
    assert_eq!(response.status, 200, "{}", response.text());
    response.json()
}

pub fn send_requests(nginx: &Nginx, key: &str, request_count: usize) -> Vec<u16> {
    nginx.collect_statuses(&Request::get(format!("/?key={key}")), request_count)
}

#[track_caller]
fn get_retry_after(nginx: &Nginx, key: &str) -> u64 {
    nginx
        .get(&format!("/?key={key}"))
        .parse_integer_header("Retry-After")
}

fn list_bans(nginx: &Nginx) -> Vec<Value> {
    call_api(nginx, "bans", json!({}))["bans"]
        .as_array()
        .unwrap()
        .clone()
}

#[track_caller]
fn get_metric(nginx: &Nginx, name: &str) -> f64 {
    let text = send_admin_request(nginx, &Request::get("/metrics")).text();
    let prefix = format!("origin_limiter_{name}{{zone=\"api\"");
    let line = text.lines().find(|line| line.starts_with(&prefix));
    line.and_then(|line| line.rsplit(' ').next()?.parse().ok())
        .expect(&text)
}
