//! Metrics, alerts, the dashboard, the status API and its page.

mod access;
mod api;
mod metrics;
mod page;
mod prometheus;
mod writes;

use serde_json::{Value, json};
use testbed::redis::Redis;
use testbed::{Backend, Config, Connection, Nginx, Request, Response};

/// `/status` and `/metrics`, beside the test's own locations. `@ADDR2@` speaks HTTP/2.
/// Only the `/status` at `@ADDR3@`, which has a server of its own, accepts writes.
fn build_site_config(http: &str, server: &str) -> Config {
    Config::new(format!(
        "{http}
         server {{
             listen @ADDR@ reuseport;
             listen @ADDR2@ http2;
             location = /status  {{ origin_limit_api; }}
             location = /metrics {{ origin_limit_metrics; }}
             {server}
         }}
         server {{ listen @ADDR3@; location = /status {{ origin_limit_api write=on; }} }}"
    ))
}

/// A quota of 3 an hour at `/`, keyed on the argument `key`.
fn build_one_zone_config(server: &str) -> Config {
    build_site_config(
        "origin_limit_zone $arg_key zone=api:1m quota=3r/h tier=origin;",
        &format!("location / {{ origin_limit zone=api; empty_gif; }} {server}"),
    )
}

/// A configuration that produces every metric: both tiers, Redis, and a gate with a queue and an adaptive limit.
fn build_full_config(redis: &Redis, backend: &Backend) -> Config {
    build_site_config(
        "origin_limit_redis main @REDIS@ timeout=5s;
         origin_limit_zone $arg_key           zone=api:1m     quota=3r/h tier=origin redis=main;
         origin_limit_zone $origin_limit_addr zone=shield:1m  quota=8r/h;
         origin_limit_zone all                zone=budget:64k rate=1000r/s;
         origin_limit_zone all                zone=slots:64k  concurrency=1;
         upstream backend {
             server @BACKEND@;
             origin_limit zone=budget burst=100 nodelay;
             origin_limit zone=slots;
             origin_limit_queue 5 timeout=1m;
             origin_limit_adaptive zone=budget load_header=X-Load max=80%;
         }",
        "location /api   { origin_limit zone=shield; origin_limit zone=api; empty_gif; }
         location /model { origin_limit zone=api meter=tokens; empty_gif; }
         location /fetch { proxy_pass http://backend; }",
    )
    .set("REDIS", redis.url())
    .set("BACKEND", backend.addr())
}

fn build_json_post(target: &str, body: impl ToString) -> Request {
    Request::post(target, body.to_string()).header("Content-Type", "application/json")
}

/// Sends a request to the server that accepts writes.
fn send_to_api(nginx: &Nginx, request: &Request) -> Response {
    Connection::open(nginx.addr3()).send(request)
}

fn call_api(nginx: &Nginx, action: &str, zone: &str, key: &str) -> Response {
    let body = json!({"action": action, "zone": zone, "key": key});
    send_to_api(nginx, &build_json_post("/status", body))
}

fn get_status(nginx: &Nginx) -> Value {
    nginx.get("/status?format=json").json()
}

fn send_requests(nginx: &Nginx, target: &str, count: usize) -> Vec<u16> {
    nginx.collect_statuses(&Request::get(target), count)
}
