//! `origin_limit` in `upstream` blocks.

mod aborts;
mod accounting;
mod adaptive;
mod backoff;
mod budget;
mod directives;
mod example;
mod fleet;
mod grpc;
mod keepalive;
mod memory;
mod protocols;
mod queue;
mod resolve;
mod retry;
mod shares;
mod sharing;
mod stale;
mod storm;

use std::fmt::Display;

use serde_json::json;
use testbed::process::Pid;
use testbed::{Backend, Config, Connection, Latch, Nginx, Request, Response, wait_until};

const SINGLE_SLOT_GATE: &str = "origin_limit zone=slot; origin_limit_queue 100 timeout=1m;";
const KEEPALIVE_DIRECTIVES: &str = "proxy_http_version 1.1; proxy_set_header Connection '';";
const API_LOCATION: &str = "location = /status { origin_limit off; origin_limit_api; }";

/// Requires [`API_LOCATION`] in the server.
fn get_usage(nginx: &Nginx, zone: &str, key: &str) -> u64 {
    let body = json!({"action": "lookup", "zone": zone, "key": key}).to_string();
    let lookup = Request::post("/status", body).header("Content-Type", "application/json");
    nginx.send(&lookup).json()["used"].as_u64().unwrap()
}

/// Configures 4 workers that proxy to `origin`. `gate` goes into the upstream block, and `server`
/// into the server block that has the locations `/` and `/cached`. `@ADDR2@` accepts HTTP/2.
fn build_gate_config(origin: impl Display, gate: &str, server: &str) -> Config {
    Config::new(
        "proxy_cache_path cache keys_zone=cache:1m;
         origin_limit_zone all          zone=quota_1:64k  quota=1r/h;
         origin_limit_zone all          zone=quota_2:64k  quota=2r/m;
         origin_limit_zone all          zone=quota_10:64k quota=10r/h;
         origin_limit_zone all          zone=hourly:64k   rate=1r/h;
         origin_limit_zone all          zone=paced:64k    rate=20r/s;
         origin_limit_zone all          zone=slot:64k     concurrency=1;
         origin_limit_zone $http_x_user zone=per_user:64k concurrency=1;
         origin_limit_zone $http_x_user zone=plan:64k     quota=1r/d tier=origin;
         log_format fetch '$uri $status $origin_limit_status $origin_limit_tier $origin_limit_zone'
                          ' [$upstream_status] [$upstream_addr]';
         @HTTP@
         upstream origin { @GATE@ server @ORIGIN@; }
         server {
             listen @ADDR@ reuseport;
             listen @ADDR2@ http2;
             access_log logs/fetch.log fetch;
             add_header X-Cache $upstream_cache_status always;
             proxy_cache_valid any 1h;
             location / { proxy_pass http://origin; }
             location /cached { proxy_pass http://origin; proxy_cache cache; proxy_cache_lock on; }
             @SERVER@
         }"
        .replace("@GATE@", gate)
        .replace("@SERVER@", server),
    )
    .set("HTTP", "")
    .set("ORIGIN", origin)
    .workers(4)
}

/// Returns the status code and the `X-Origin-Limiter` header, or `"absent"` without that header.
fn get_outcome(response: &Response) -> (u16, &str) {
    let limiter_header = response.header("X-Origin-Limiter");
    (response.status, limiter_header.unwrap_or("absent"))
}

/// Sends `request` and waits until it is in flight at `backend`.
fn send_held_request(nginx: &Nginx, backend: &Backend, request: &Request) -> Connection {
    let initial_count = backend.in_flight_count();
    let mut connection = nginx.connect();
    connection.write(request);
    wait_until("the request to reach the backend", || {
        backend.in_flight_count() > initial_count
    });
    connection
}

/// Starts nginx with one request in flight until the latch opens. Also returns that request's
/// connection.
fn start_with_slot_held(gate: &str, server: &str) -> (Nginx, Backend, Latch, Connection) {
    let (backend, latch) = Backend::start_blocking();
    let nginx = build_gate_config(backend.addr(), gate, server).start();
    let slot_holder = send_held_request(&nginx, &backend, &Request::get("/hold"));
    (nginx, backend, latch, slot_holder)
}

fn get_queue_log_lines(nginx: &Nginx) -> Vec<String> {
    nginx.find_log_lines("queueing fetch")
}

/// Returns the PID in the error log line `line`.
fn parse_worker_pid(line: &str) -> Pid {
    let pid = line
        .split_once("] ")
        .and_then(|(_, strip_path)| strip_path.split_once('#')?.0.parse().ok());
    Pid::from_raw(pid.expect("a process id"))
}

/// Calls `send` and waits until the error log shows one more queued request.
fn run_and_wait_until_queued<T>(nginx: &Nginx, send: impl FnOnce() -> T) -> T {
    let initial_count = get_queue_log_lines(nginx).len();
    let result = send();
    wait_until("a request to queue", || {
        get_queue_log_lines(nginx).len() > initial_count
    });
    result
}

fn enqueue_request(nginx: &Nginx, request: &Request) -> Connection {
    let mut connection = nginx.connect();
    run_and_wait_until_queued(nginx, || connection.write(request));
    connection
}

/// Waits for the last access log line of `path`, and returns it without the path.
fn wait_for_access_log(nginx: &Nginx, path: &str) -> String {
    testbed::wait_for(&format!("{path} in the access log"), || {
        let log = nginx.read_file("logs/fetch.log");
        let strip_path = |line: &str| Some(line.strip_prefix(path)?.strip_prefix(' ')?.to_owned());
        log.lines().rev().find_map(strip_path)
    })
}

fn get_received_targets(backend: &Backend) -> Vec<String> {
    let received = backend.get_received_requests().into_iter();
    received.map(|request| request.target).collect()
}
