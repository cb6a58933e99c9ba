//! Configurations and helpers for nginx nodes that share a Redis.

use testbed::redis::Redis;
use testbed::{Config, Nginx, Request, Response, wait_until};

/// A timeout long enough that CPU contention causes no outage.
pub const LONG_TIMEOUT: &str = "timeout=20s";

pub fn format_redis_with_long_timeout(redis: &Redis) -> String {
    format!("{} {LONG_TIMEOUT}", redis.url())
}

/// `/` applies `limits`. `/probe` uses a separate zone, and reports the decision's source.
pub fn build_node_config(redis: &str, zones: &str, limits: &str) -> Config {
    Config::new(
        "origin_limit_redis main @REDIS@;
         origin_limit_zone probe zone=probe:32k quota=100000000r/s redis=main slack=0;
         @ZONES@
         keepalive_requests 1000000;
         add_header X-Source $origin_limit_source always;
         server {
             listen @ADDR@;
             listen @ADDR2@ http2;
             location / { @LIMITS@ empty_gif; }
             location /probe { origin_limit zone=probe; empty_gif; }
         }",
    )
    .set("REDIS", redis)
    .set("ZONES", zones)
    .set("LIMITS", limits)
}

/// A node with one origin zone, `api`, which has these parameters and the key `$arg_key`.
pub fn build_api_config(redis: &str, parameters: &str) -> Config {
    let zone =
        format!("origin_limit_zone $arg_key zone=api:1m tier=origin redis=main {parameters};");
    build_node_config(redis, &zone, "origin_limit zone=api cost=$arg_cost;")
}

pub fn build_keyed_request(key: impl std::fmt::Display) -> Request {
    Request::get(format!("/?key={key}"))
}

pub fn get_source(response: &Response) -> &str {
    response.header("x-source").unwrap_or_default()
}

#[track_caller]
pub fn wait_for_source(nginx: &Nginx, expected: &str) {
    wait_until(&format!("decisions by {expected}"), || {
        get_source(&nginx.get("/probe")) == expected
    });
}

/// Sends `count` requests to `nodes` round-robin, and returns the number admitted.
pub fn count_admitted(nodes: &[Nginx], request: &Request, count: usize) -> usize {
    let statuses = Vec::from_iter(
        nodes
            .iter()
            .cycle()
            .take(count)
            .map(|node| node.send(request).status),
    );
    assert!(
        statuses.iter().all(|status| [200, 429].contains(status)),
        "{statuses:?}"
    );
    statuses.into_iter().filter(|&status| status == 200).count()
}

/// Waits until Redis reports `remaining` permits for `key` in the zone `api`.
#[track_caller]
pub fn wait_for_remaining(nginx: &Nginx, key: &str, remaining: u64) {
    let mut cost = 1_000_000;
    wait_until(&format!("{remaining} to remain of {key}"), || {
        // The cost exceeds the limit, so nothing is charged. It varies to bypass the rejection
        // cache.
        cost += 1;
        let response = nginx.get(&format!("/?key={key}&cost={cost}"));
        get_source(&response) == "redis"
            && response.parse_integer_header("x-ratelimit-remaining") == remaining
    });
}
