//! `meter=messages`.

mod closing;
mod counting;
mod rates;

use serde_json::json;
use testbed::websocket::{Listener, PROXY_DIRECTIVES, Peer, TEXT, encode_frame};
use testbed::{Config, Nginx};

use crate::bans::{build_custom_site_config, call_api};

/// Proxies `/socket?key=KEY` to `backend`, with the zone `api` and the location's `directives`.
fn build_config(backend: &Listener, http: &str, zone_parameters: &str, directives: &str) -> Config {
    let location = format!("location /socket {{ {directives} {PROXY_DIRECTIVES} }}");
    build_custom_site_config(http, zone_parameters, &location).set("BACKEND", backend.addr())
}

fn start_nginx(backend: &Listener, zone_parameters: &str, limit_parameters: &str) -> Nginx {
    let limit = format!("origin_limit zone=api meter=messages {limit_parameters};");
    build_config(backend, "", zone_parameters, &limit).start()
}

/// Returns `count` client messages, whose payloads are their indices.
fn encode_messages(count: usize) -> Vec<u8> {
    Vec::from_iter(
        (0..count).flat_map(|index| encode_frame(TEXT, index.to_string().as_bytes(), true)),
    )
}

/// Asserts that the next frames of `server` are those of `encode_messages(count)`.
#[track_caller]
fn expect_messages(server: &mut Peer, count: usize) {
    for index in 0..count {
        assert_eq!(server.read_frame(), (TEXT, index.to_string().into_bytes()));
    }
}

fn get_usage(nginx: &Nginx, key: &str) -> u64 {
    call_api(nginx, "lookup", json!({"key": key}))["used"]
        .as_u64()
        .unwrap()
}

fn read_counter(nginx: &Nginx, name: &str, zone: &str) -> u64 {
    let metrics = testbed::Connection::open(nginx.addr2())
        .send(&testbed::Request::get("/metrics"))
        .text();
    let prefix = format!("origin_limiter_{name}_total{{zone=\"{zone}\"");
    let sample = metrics
        .lines()
        .find(|line| line.starts_with(&prefix))
        .unwrap();
    sample.rsplit(' ').next().unwrap().parse().unwrap()
}
