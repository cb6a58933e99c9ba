//! Gate zones in Redis. Every fetch waits for a Redis reply, even if it is admitted.

use std::time::Duration;

use testbed::redis::{Proxy, Redis};
use testbed::{Backend, BackendResponse, Config, Port, Request, run_concurrently};

use super::{
    SINGLE_SLOT_GATE, build_gate_config, enqueue_request, get_outcome, get_received_targets,
    send_held_request, wait_for_access_log,
};

/// Declares the zone `budget` with `limit`, stored in the Redis at `url`.
pub(super) fn format_shared_zone(url: &str, limit: &str) -> String {
    format!(
        "origin_limit_redis main {url} timeout=10s;
         origin_limit_zone all zone=budget:64k {limit} redis=main;"
    )
}

fn build_node_config(origin: impl std::fmt::Display, url: &str, limit: &str, gate: &str) -> Config {
    let gate = format!("origin_limit zone=budget; {gate}");
    build_gate_config(origin, &gate, "proxy_next_upstream error http_500;")
        .set("HTTP", format_shared_zone(url, limit))
}

#[test]
fn enforces_shared_quota_and_per_node_rate() {
    let (redis, backend) = (Redis::start(), Backend::start_ok());
    let gate = "origin_limit zone=hourly burst=5 nodelay; origin_limit zone=per_user;";
    let nodes = [1, 2].map(|_| {
        build_node_config(backend.addr(), &redis.url(), "quota=10r/h", gate)
            .workers(1)
            .start()
    });
    let count_admitted = |node: &testbed::Nginx| {
        let statuses = node.collect_statuses(&Request::get("/").header("X-User", "a"), 9);
        statuses.iter().filter(|status| **status == 200).count()
    };
    assert_eq!(nodes.each_ref().map(count_admitted), [6, 4]);
    assert!(nodes[1].get("/").parse_integer_header("Retry-After") > 3000);
    assert_eq!(backend.request_count(), 10);
}

#[test]
fn reports_no_delay_for_redis_round_trip_and_refunds_failed_connect() {
    let (redis, closed_port, backend) = (Redis::start(), Port::reserve(), Backend::start_ok());
    let unreachable_upstream = format!(
        "upstream broken {{ server {}; origin_limit zone=budget; }}",
        closed_port.addr()
    );
    let location = "location /broken { proxy_pass http://broken; }";
    // With one worker, the refund reaches Redis before the next request's command.
    let nginx = build_gate_config(backend.addr(), "origin_limit zone=budget;", location)
        .set(
            "HTTP",
            format_shared_zone(&redis.url(), "quota=1r/h") + &unreachable_upstream,
        )
        .workers(1)
        .start();
    assert_eq!(
        nginx.collect_statuses(&Request::get("/broken"), 3),
        [502; 3]
    );
    assert_eq!(get_outcome(&nginx.get("/first")), (200, "passed"));
    let expected_line = format!("200 PASSED upstream budget [200] [{}]", backend.addr());
    assert_eq!(wait_for_access_log(&nginx, "/first"), expected_line);
    assert_eq!(nginx.get("/").status, 503);
}

#[test]
fn checks_retry_in_redis_and_resends_request_body() {
    let (redis, healthy_backend) = (Redis::start(), Backend::start_ok());
    let failing_backend = Backend::start(|_| BackendResponse::status(500));
    let (primary_server, backup_server) = (
        format!("{} max_fails=0", failing_backend.addr()),
        format!("server {} backup;", healthy_backend.addr()),
    );
    let nginx =
        build_node_config(primary_server, &redis.url(), "quota=3r/h", &backup_server).start();
    let put_request = Request::new("PUT", "/put").header("Content-Length", "4");
    let mut client = nginx.connect();
    client.write(&put_request);
    std::io::Write::write_all(client.stream().get_mut(), b"data").unwrap();
    assert_eq!(get_outcome(&client.read()), (200, "passed"));
    assert_eq!(healthy_backend.get_received_requests()[0].body, b"data");
    assert!(wait_for_access_log(&nginx, "/put").contains("[500, 200]"));
    assert_eq!(nginx.get("/").status, 503);
    assert_eq!(
        (
            failing_backend.request_count(),
            healthy_backend.request_count()
        ),
        (2, 1)
    );
}

#[test]
fn preserves_queue_order_and_charges_redis_once() {
    let (redis, (backend, latch)) = (Redis::start(), Backend::start_blocking());
    let nginx = build_node_config(
        backend.addr(),
        &redis.url(),
        "quota=20r/h",
        SINGLE_SLOT_GATE,
    )
    .start();
    let _slot_holder = send_held_request(&nginx, &backend, &Request::get("/hold"));
    let paths: Vec<String> = (0..10).map(|index| format!("/{index}")).collect();
    let mut waiters: Vec<_> = paths
        .iter()
        .map(|path| enqueue_request(&nginx, &Request::get(path)))
        .collect();
    latch.open();
    assert!(waiters.iter_mut().all(|waiter| waiter.read().status == 200));
    assert_eq!(get_received_targets(&backend)[1..], paths);
    assert_eq!(
        nginx.collect_statuses(&Request::get("/"), 10),
        [[200; 9].as_slice(), &[503]].concat()
    );
}

#[test]
fn drains_queue_with_high_redis_latency() {
    let (redis, backend) = (Redis::start(), Backend::start_ok());
    let redis_proxy = Proxy::start(redis.addr());
    redis_proxy.set_round_trip_time(Duration::from_millis(20));
    let queue_directive = "origin_limit_queue 100 timeout=1m;";
    let nginx = build_node_config(
        backend.addr(),
        &redis_proxy.url(),
        "quota=20 window=300ms",
        queue_directive,
    )
    .start();
    assert_eq!(run_concurrently(60, |_| nginx.get("/").status), [200; 60]);
    assert!(!super::get_queue_log_lines(&nginx).is_empty());
}

#[test]
fn uses_fallback_when_redis_is_unreachable() {
    let (closed_port, backend) = (Port::reserve(), Backend::start_ok());
    let zones = format_shared_zone(
        &format!("redis://{}", closed_port.addr()),
        "quota=100r/h fallback=1r/h fallback_burst=2",
    );
    let nginx = build_gate_config(backend.addr(), "origin_limit zone=budget;", "")
        .set("HTTP", zones.replace("10s", "50ms"))
        .start();
    assert_eq!(
        nginx.collect_statuses(&Request::get("/"), 5),
        [200, 200, 200, 503, 503]
    );
}
