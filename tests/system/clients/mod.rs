//! Keys, values and refusals, tested with real clients and protocols.

mod addresses;
mod browser;
mod credentials;
mod empty_key;
mod fail2ban;
mod fields;
mod grpc;
mod key_directive;
mod numbers;
mod parameters;
mod proxies;
mod realip_hint;
mod reasons;
mod recipes;
mod refusals;

use serde_json::{Value, json};
use testbed::redis::Redis;
use testbed::{Config, Connection, Nginx, Request, Response};

const KEY: &str = "X-Api-Key";
const LIMIT: &str = "X-RateLimit-Limit";
const REMAINING: &str = "X-RateLimit-Remaining";
const RETRY_AFTER: &str = "Retry-After";

/// Name, zone parameters and limit parameters. Each admits three requests of a key.
const ZONE_KINDS: [(&str, &str, &str); 4] = [
    ("quota", "quota=3r/h", ""),
    ("rate", "rate=1r/h", "burst=2 nodelay"),
    ("shared_quota", "quota=3r/h redis=main", ""),
    ("shared_rate", "rate=1r/h redis=main", "burst=2 nodelay"),
];
const TIERS: [&str; 2] = ["edge", "origin"];

/// `@ADDR2@` speaks HTTP/2, and `@ADDR3@` has the API and the metrics. `X-Real-IP` is trusted.
fn build_site_config(http: &str, server: &str) -> Config {
    Config::new(format!(
        "set_real_ip_from 127.0.0.1;
         {http}
         server {{ listen @ADDR@; listen @ADDR2@ http2; {server} }}
         server {{
             listen @ADDR3@;
             location = /status  {{ origin_limit_api write=on; }}
             location = /metrics {{ origin_limit_metrics; }}
         }}"
    ))
}

fn format_redis_directive(redis: &Redis) -> String {
    format!("origin_limit_redis main {} timeout=20s;", redis.url())
}

/// The names of the zones of [`start_every_zone_kind`].
fn list_zone_names() -> impl Iterator<Item = String> {
    let names_in_tier = |tier| ZONE_KINDS.map(|(kind, ..)| format!("{tier}_{kind}"));
    TIERS.into_iter().flat_map(names_in_tier)
}

/// A zone of each kind and tier with this key, applied at `/ZONE` with the cost `$http_x_cost`.
fn start_every_zone_kind(http: &str, server: &str, key: &str) -> (Nginx, Redis) {
    let redis = Redis::start();
    let (mut http, mut server) = (format_redis_directive(&redis) + http, server.to_owned());
    for tier in TIERS {
        for (kind, zone, limit) in ZONE_KINDS {
            let name = format!("{tier}_{kind}");
            http += &format!("origin_limit_zone {key} zone={name}:64k {zone} tier={tier};\n");
            server += &format!(
                "location = /{name} {{ origin_limit zone={name} {limit} cost=$http_x_cost; empty_gif; }}\n"
            );
        }
    }
    (build_site_config(&http, &server).start(), redis)
}

/// A GET of `/path`.
fn build_request(path: &str, headers: &[(&str, &str)]) -> Request {
    let add = |request: Request, (name, value): &(&str, &str)| request.header(name, value);
    headers.iter().fold(Request::get(format!("/{path}")), add)
}

fn send_to_api(nginx: &Nginx, request: &Request) -> Response {
    Connection::open(nginx.addr3()).send(request)
}

#[track_caller]
fn call_api(nginx: &Nginx, action: &str, zone: &str, key: &str) -> Value {
    let body = json!({"action": action, "zone": zone, "key": key}).to_string();
    let post = Request::post("/status", body).header("Content-Type", "application/json");
    let response = send_to_api(nginx, &post);
    assert_eq!(response.status, 200, "{key}: {}", response.text());
    response.json()
}

#[track_caller]
fn get_usage(nginx: &Nginx, zone: &str, key: &str) -> u64 {
    call_api(nginx, "lookup", zone, key)["used"]
        .as_u64()
        .unwrap()
}
