//! Stale cache entries are served to requests that exceed the limit.

use std::time::{Duration, Instant};

use testbed::{Backend, BackendResponse, Nginx, Request, wait_for, wait_until};

use super::{build_gate_config, get_outcome, get_queue_log_lines, wait_for_access_log};

/// Starts a backend that responds with `max-age=1` and appends the query string to `Cache-Control`.
fn start_short_ttl_backend() -> Backend {
    Backend::start(|request| {
        let extension = request
            .target
            .split_once('?')
            .map_or("", |(_, query)| query);
        let reply = match request.headers.get("If-None-Match") {
            Some(_) => BackendResponse::status(304),
            None => BackendResponse::ok(),
        };
        reply
            .header("Cache-Control", format!("max-age=1, {extension}"))
            .header("ETag", "\"1\"")
    })
}

/// Requests `target` until `X-Cache` is not `HIT`, and returns that response.
fn get_after_expiry(nginx: &Nginx, target: &str) -> testbed::Response {
    // The first response can arrive before the cache entry is written, and another worker would
    // then miss. The access log is written after the entry.
    wait_for_access_log(
        nginx,
        target.split_once('?').map_or(target, |(path, _)| path),
    );
    wait_for("the cache entry to expire", || {
        Some(nginx.get(target)).filter(|response| response.header("X-Cache") != Some("HIT"))
    })
}

#[test]
fn serves_stale_when_configuration_or_response_allows() {
    let cases = [
        ("", "", "", 503),
        ("", "proxy_cache_use_stale timeout;", "", 503),
        ("", "proxy_cache_use_stale error;", "", 200),
        ("", "proxy_cache_use_stale http_503;", "", 200),
        ("", "", "?stale-if-error=600", 200),
        ("origin_limit_stale 10m;", "", "", 200),
        (
            "origin_limit_stale off;",
            "proxy_cache_use_stale error;",
            "?stale-if-error=600",
            503,
        ),
    ];
    testbed::run_concurrently(cases.len(), |index| {
        let (stale_directive, use_stale, query, expected_status) = cases[index];
        let (backend, gate) = (
            start_short_ttl_backend(),
            format!("origin_limit zone=quota_1; {stale_directive}"),
        );
        let nginx = build_gate_config(backend.addr(), &gate, use_stale)
            .workers(1)
            .start();
        let target = format!("/cached{query}");
        nginx.get(&target);
        let expected_header = if expected_status == 200 {
            "stale"
        } else {
            "exhausted"
        };
        assert_eq!(
            get_outcome(&get_after_expiry(&nginx, &target)),
            (expected_status, expected_header),
            "{:?}",
            cases[index]
        );
        assert_eq!(backend.request_count(), 1);
    });
}

#[test]
fn serves_stale_instead_of_queueing_until_max_age() {
    let backend = start_short_ttl_backend();
    let gate = "origin_limit zone=quota_1; origin_limit_stale 4s; origin_limit_queue 9 timeout=1m;";
    let nginx = build_gate_config(backend.addr(), gate, "").start();
    let start = Instant::now();
    nginx.get("/cached");
    let stale_response = get_after_expiry(&nginx, "/cached");
    assert_eq!(
        (get_outcome(&stale_response), stale_response.text().as_str()),
        ((200, "stale"), "ok")
    );
    assert_eq!(
        (
            stale_response.header("X-Cache"),
            stale_response.header("Retry-After")
        ),
        (Some("STALE"), None)
    );
    wait_until("the STALE access log line", || {
        wait_for_access_log(&nginx, "/cached") == "200 STALE upstream quota_1 [-] [-]"
    });
    assert_eq!(get_queue_log_lines(&nginx), [""; 0]);

    wait_until("the cache entry to exceed origin_limit_stale", || {
        nginx.get("/cached").status == 503
    });
    assert!(start.elapsed() > Duration::from_secs(5));
}

#[test]
fn charges_revalidation_as_fetch() {
    let backend = start_short_ttl_backend();
    let revalidate_directive = "proxy_cache_revalidate on;";
    let nginx = build_gate_config(
        backend.addr(),
        "origin_limit zone=quota_2;",
        revalidate_directive,
    )
    .start();
    nginx.get("/cached");
    let response = get_after_expiry(&nginx, "/cached");
    assert_eq!(response.header("X-Cache"), Some("REVALIDATED"));
    assert_eq!(get_outcome(&response), (200, "passed"));
    assert_eq!(nginx.get("/").status, 503);
}

#[test]
fn charges_background_update_as_fetch_without_queueing() {
    let backend = start_short_ttl_backend();
    let gate = "origin_limit zone=quota_2; origin_limit_queue 9 timeout=5m;";
    let update_directives = "proxy_cache_use_stale updating; proxy_cache_background_update on;";
    let nginx = build_gate_config(backend.addr(), gate, update_directives).start();
    // On a single connection, a queued background update would block the next request.
    let (mut client, request) = (nginx.connect(), Request::get("/cached"));
    wait_until("three updates to be shed", || {
        let response = client.send(&request);
        assert_eq!(
            (response.status, response.header("Retry-After")),
            (200, None)
        );
        nginx.find_log_lines("fetches by zone \"quota_2\"").len() >= 3
    });
    assert_eq!(backend.request_count(), 2);
    assert_eq!(get_queue_log_lines(&nginx), [""; 0]);
}
