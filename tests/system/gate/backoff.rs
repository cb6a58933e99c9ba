//! `origin_limit_backoff`.

use std::time::{Duration, Instant};

use testbed::redis::Redis;
use testbed::{Backend, BackendResponse, Config, Request, wait_until};

use super::fleet::format_shared_zone;
use super::{build_gate_config, get_outcome, get_received_targets, wait_for_access_log};

const BACKOFF_DIRECTIVES: &str = "origin_limit zone=quota_10; origin_limit_backoff zone=quota_10";

/// Responds to `/STATUS` with that status code, and copies the request's `X-After` header to
/// `Retry-After`.
fn start_backend() -> Backend {
    Backend::start(|request| {
        let reply = BackendResponse::status(request.target[1..].parse().unwrap_or(200));
        match request.headers.get("X-After") {
            Some(retry_after) => reply
                .header("Retry-After", retry_after)
                .header("Date", "Sun, 06 Nov 1994 08:00:00 GMT"),
            None => reply.header("Cache-Control", "max-age=1"),
        }
    })
}

fn build_backoff_request(status: u16, retry_after: &str) -> Request {
    Request::get(format!("/{status}")).header("X-After", retry_after)
}

fn build_backoff_config(backend: &Backend, extra_directives: &str, server: &str) -> Config {
    build_gate_config(
        backend.addr(),
        &format!("{BACKOFF_DIRECTIVES} {extra_directives};"),
        server,
    )
}

#[test]
fn applies_retry_after_to_all_workers_up_to_max() {
    let cases = [
        (429, "30", "", 30),
        (503, "Sun, 06 Nov 1994 08:00:45 GMT", "", 45),
        (429, "86400", "", 60),
        (429, "86400", "max=10m", 600),
    ];
    for (status, retry_after, max_parameter, expected_seconds) in cases {
        let backend = start_backend();
        let (nginx, start) = (
            build_backoff_config(&backend, max_parameter, "").start(),
            Instant::now(),
        );
        assert_eq!(
            get_outcome(&nginx.send(&build_backoff_request(status, retry_after))),
            (status, "passed")
        );
        nginx.reload();
        for _ in 0..12 {
            let rejection = nginx.get("/");
            assert_eq!(get_outcome(&rejection), (503, "exhausted"));
            let remaining_seconds = rejection.parse_integer_header("Retry-After");
            assert!(
                (expected_seconds - start.elapsed().as_secs() - 1..=expected_seconds + 1)
                    .contains(&remaining_seconds),
                "{remaining_seconds}"
            );
        }
        assert_eq!(backend.request_count(), 1);
        assert_eq!(nginx.find_log_lines("pausing fetches").len(), 1);
    }
}

#[test]
fn ignores_other_statuses_and_invalid_retry_after() {
    let backend = start_backend();
    let nginx = build_backoff_config(&backend, "", "").start();
    let requests = [
        build_backoff_request(500, "30"),
        build_backoff_request(200, "30"),
        build_backoff_request(429, "soon"),
        build_backoff_request(429, "0"),
        Request::get("/503"),
    ];
    for request in requests {
        assert_eq!(get_outcome(&nginx.send(&request)).1, "passed");
    }
    assert_eq!(get_outcome(&nginx.get("/")), (200, "passed"));
}

#[test]
fn backs_off_on_intercepted_or_retried_response() {
    let intercept_directives =
        "proxy_intercept_errors on; error_page 429 = @page; location @page { return 204; }";
    let backend = start_backend();
    let nginx = build_backoff_config(&backend, "", intercept_directives).start();
    assert_eq!(nginx.send(&build_backoff_request(429, "30")).status, 204);
    assert_eq!((nginx.get("/").status, backend.request_count()), (503, 1));

    let second_server = format!("; server {}", backend.addr());
    let nginx =
        build_backoff_config(&backend, &second_server, "proxy_next_upstream http_429;").start();
    assert_eq!(
        get_outcome(&nginx.send(&build_backoff_request(429, "30"))),
        (503, "exhausted")
    );
    assert_eq!(backend.request_count(), 2);
}

#[test]
fn backs_off_per_key_without_charging_rejections() {
    let backend = start_backend();
    let gate = "origin_limit zone=quota_10; origin_limit zone=per_user; origin_limit_backoff zone=per_user;";
    let nginx = build_gate_config(backend.addr(), gate, "").start();
    nginx.send(&build_backoff_request(429, "30").header("X-User", "a"));
    let build_user_request = |user: &str| Request::get("/").header("X-User", user);
    assert_eq!(
        nginx.collect_statuses(&build_user_request("a"), 20),
        [503; 20]
    );
    assert_eq!(nginx.collect_statuses(&Request::get("/"), 8), [200; 8]);
    assert_eq!(nginx.send(&build_user_request("b")).status, 200);
}

#[test]
fn queues_during_short_backoff_and_rejects_during_long_backoff() {
    let backend = start_backend();
    let nginx = build_backoff_config(&backend, "; origin_limit_queue 5 timeout=20s", "").start();
    let start = Instant::now();
    nginx.send(&build_backoff_request(429, "1"));
    assert_eq!(get_outcome(&nginx.get("/late")), (200, "delayed"));
    assert!(start.elapsed() >= Duration::from_millis(990));
    nginx.send(&build_backoff_request(429, "50"));
    assert!(nginx.get("/").parse_integer_header("Retry-After") > 25);
    assert_eq!(get_received_targets(&backend), ["/429", "/late", "/429"]);
}

#[test]
fn serves_stale_response_during_backoff() {
    let backend = start_backend();
    let nginx = build_backoff_config(&backend, "; origin_limit_stale 1h", "").start();
    nginx.get("/cached");
    nginx.send(&build_backoff_request(503, "60"));
    wait_until("the cache entry to expire", || {
        get_outcome(&nginx.get("/cached")) == (200, "stale")
    });
    assert_eq!(backend.request_count(), 2);
}

#[test]
fn propagates_backoff_to_running_and_new_nodes() {
    for limit in ["rate=100000r/s", "concurrency=5"] {
        let (redis, backend) = (Redis::start(), start_backend());
        let start_node = || {
            let gate = "origin_limit zone=budget; origin_limit_backoff zone=budget;";
            let config = build_gate_config(backend.addr(), gate, "").workers(2);
            config
                .set("HTTP", format_shared_zone(&redis.url(), limit))
                .start()
        };
        let (first_node, second_node) = (start_node(), start_node());
        assert_eq!(
            first_node.send(&build_backoff_request(429, "50")).status,
            429
        );
        for other_node in [second_node, start_node()] {
            wait_until("the back-off to propagate", || {
                let seconds = other_node.get("/").header("Retry-After").map(str::to_owned);
                seconds.is_some_and(|seconds| (20..=51).contains(&seconds.parse().unwrap()))
            });
            assert_eq!(other_node.collect_statuses(&Request::get("/"), 8), [503; 8]);
        }
    }
}

#[test]
fn only_logs_backoff_in_dry_run() {
    let backend = start_backend();
    let nginx = build_backoff_config(&backend, "; origin_limit_dry_run on", "").start();
    nginx.send(&build_backoff_request(429, "30"));
    assert_eq!(nginx.get("/next").status, 200);
    assert!(wait_for_access_log(&nginx, "/next").starts_with("200"));
    nginx.wait_for_log("pausing fetches, dry run,");
}
