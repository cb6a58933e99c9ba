//! Tests that each overload signal changes the limit in nginx. Unit tests cover the controller's
//! arithmetic in virtual time.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::{Duration, Instant};

use testbed::{Backend, BackendResponse, Certificates, Nginx, Port, Request, wait_until};

use super::{build_gate_config, wait_for_access_log};

const CONCURRENCY_ZONE: &str = "origin_limit_zone all zone=cap:64k concurrency=100;";

/// Starts a backend that returns `initial_reply`. The returned closure replaces the reply.
fn start_configurable_backend(
    initial_reply: BackendResponse,
) -> (Backend, impl Fn(BackendResponse)) {
    let reply = Arc::new(Mutex::new(initial_reply));
    let shared_reply = reply.clone();
    let backend = Backend::start(move |_| shared_reply.lock().unwrap().clone());
    (backend, move |new_reply| *reply.lock().unwrap() = new_reply)
}

/// Starts nginx with an adaptive concurrency limit of 100. A request with `cost=N` passes only if
/// the current limit is at least N.
fn start_adaptive_gate(backend: &Backend, signal: &str, server: &str) -> Nginx {
    let gate = format!(
        "origin_limit zone=cap cost=$arg_cost; origin_limit_adaptive zone=cap interval=50ms {signal};"
    );
    build_gate_config(backend.addr(), &gate, server)
        .set("HTTP", CONCURRENCY_ZONE)
        .start()
}

fn is_cost_admitted(nginx: &Nginx, cost: u32) -> bool {
    static NEXT_REQUEST_ID: AtomicU32 = AtomicU32::new(0);
    let path = format!("/{}", NEXT_REQUEST_ID.fetch_add(1, Relaxed));
    nginx.get(&format!("{path}?cost={cost}"));
    // nginx releases the slots before it logs the request, but possibly after the response.
    wait_for_access_log(nginx, &path).contains("PASSED")
}

/// Sends requests until the limit is below 60.
fn wait_for_limit_decrease(nginx: &Nginx) {
    wait_until("the limit to decrease", || {
        is_cost_admitted(nginx, 1) && !is_cost_admitted(nginx, 60)
    });
}

fn wait_for_recovery(nginx: &Nginx) {
    wait_until("the limit to recover", || {
        is_cost_admitted(nginx, 1) && is_cost_admitted(nginx, 100)
    });
}

#[test]
fn adapts_limit_to_load_header_and_strips_it_from_response() {
    let (backend, set_reply) =
        start_configurable_backend(BackendResponse::ok().header("x-origin-load", "0.95"));
    let nginx = start_adaptive_gate(
        &backend,
        "load_header=X-Origin-Load min=50% recover=200ms",
        "",
    );
    for cache_status in ["MISS", "HIT"] {
        let response = nginx.get("/cached");
        assert_eq!(response.header("X-Cache"), Some(cache_status));
        assert_eq!(response.header("X-Origin-Load"), None);
    }
    wait_until("the minimum limit", || {
        is_cost_admitted(&nginx, 50) && !is_cost_admitted(&nginx, 51)
    });
    set_reply(BackendResponse::ok().header("X-Origin-Load", "0.1"));
    wait_for_recovery(&nginx);
}

#[test]
fn reads_load_header_from_304_and_not_from_cached_response() {
    let backend = Backend::start(|request| {
        let reply = match request.headers.get("If-None-Match") {
            Some(_) => BackendResponse::status(304).header("X-Load", "1"),
            None if request.target == "/cached" => BackendResponse::ok().header("X-Load", "0"),
            None => BackendResponse::ok(),
        };
        reply
            .header("ETag", "\"1\"")
            .header("Cache-Control", "max-age=1")
    });
    let nginx = start_adaptive_gate(&backend, "load_header=X-Load", "proxy_cache_revalidate on;");
    wait_until("a revalidation", || {
        nginx.get("/cached").header("X-Cache") == Some("REVALIDATED")
    });
    wait_until("the limit to decrease", || !is_cost_admitted(&nginx, 100));
}

#[test]
fn adapts_limit_to_probe_and_polls_once_per_node() {
    let backend = Backend::start_ok();
    for (format, high_load, low_load) in [
        ("text", &b"0.9\n"[..], &b"0.2\n"[..]),
        ("byte", &[230], &[50]),
    ] {
        let ((probe, set_reply), start) = (
            start_configurable_backend(BackendResponse::ok().body(high_load)),
            Instant::now(),
        );
        let signal = format!("probe=http://{}/load probe_format={format}", probe.addr());
        let nginx = start_adaptive_gate(&backend, &format!("{signal} min=50% recover=100ms"), "");
        wait_for_limit_decrease(&nginx);
        set_reply(BackendResponse::ok().body(low_load));
        wait_for_recovery(&nginx);
        // A worker that starts late reschedules the next step from its fork time, which adds at
        // most one poll per worker. 30 polls are enough to detect polling by every worker.
        wait_until("30 polls", || probe.request_count() >= 30);
        let poll_count = probe.request_count() as u128;
        let max_poll_count =
            start.elapsed().as_millis() / 50 + 2 + nginx.worker_pids().len() as u128;
        assert!(
            poll_count <= max_poll_count,
            "{poll_count} polls, of at most {max_poll_count}"
        );
    }
}

#[test]
fn logs_failed_probe_once_and_keeps_serving() {
    let (backend, closed_port) = (Backend::start_ok(), Port::reserve());
    let (unresponsive_backend, _latch) = Backend::start_blocking();
    for probe in [
        closed_port.addr(),
        unresponsive_backend.addr(),
        backend.addr(),
    ] {
        let mut nginx = start_adaptive_gate(&backend, &format!("probe=http://{probe}/hold"), "");
        nginx.wait_for_log("probe of zone \"cap\" failed");
        assert!((0..20).all(|_| is_cost_admitted(&nginx, 100)));
        nginx.quit();
        assert_eq!(nginx.find_log_lines("probe of zone").len(), 1);
    }
}

#[test]
fn verifies_https_probe_certificate() {
    let (backend, certificates) = (Backend::start_ok(), Certificates::generate());
    let server = format!(
        "listen @ADDR3@ ssl; ssl_certificate {}; ssl_certificate_key {};
         location /load {{ return 200 1; }}",
        certificates.cert.display(),
        certificates.key.display()
    );
    let nginx = start_adaptive_gate(&backend, "probe=https://@ADDR3@/load", &server);
    wait_until("the probe to reject the certificate", || {
        let failures = nginx.find_log_lines("probe of zone \"cap\" failed");
        failures.iter().any(|line| line.contains("UnknownIssuer"))
    });
    assert!(is_cost_admitted(&nginx, 100));
}

#[test]
fn halves_limit_on_forwarded_and_intercepted_errors() {
    let cases = [
        (BackendResponse::status(500), ""),
        (
            BackendResponse::status(503),
            "proxy_intercept_errors on; error_page 503 @page; location @page { return 204; }",
        ),
        (BackendResponse::close_connection(), ""),
    ];
    for (error_reply, server) in cases {
        let (backend, set_reply) = start_configurable_backend(error_reply);
        let nginx = start_adaptive_gate(&backend, "errors=5% min=50% recover=200ms", server);
        wait_for_limit_decrease(&nginx);
        set_reply(BackendResponse::status(404));
        wait_for_recovery(&nginx);
    }
}

#[test]
fn halves_limit_on_high_latency_and_timeouts() {
    let backend = Backend::start(|_| {
        sleep(Duration::from_millis(40));
        BackendResponse::ok()
    });
    wait_for_limit_decrease(&start_adaptive_gate(&backend, "latency=20ms", ""));
    wait_for_limit_decrease(&start_adaptive_gate(
        &backend,
        "errors=5%",
        "proxy_read_timeout 10ms;",
    ));
}

#[test]
fn learns_baseline_for_relative_latency_bound() {
    let service_ms = Arc::new(AtomicU32::new(10));
    let shared_service_ms = service_ms.clone();
    let backend = Backend::start(move |_| {
        sleep(Duration::from_millis(
            shared_service_ms.load(Relaxed).into(),
        ));
        BackendResponse::ok()
    });
    let nginx = start_adaptive_gate(&backend, "latency=5x", "");
    assert!((0..40).all(|_| is_cost_admitted(&nginx, 100)));
    service_ms.store(1000, Relaxed);
    wait_until("the limit to decrease", || {
        testbed::run_concurrently(20, |_| nginx.get("/"));
        !is_cost_admitted(&nginx, 60)
    });
}

#[test]
fn lowers_limit_below_observed_traffic_in_one_step() {
    let backend = Backend::start(|_| BackendResponse::status(500));
    let gate = "origin_limit zone=cap cost=$arg_cost;
                origin_limit_adaptive zone=cap errors=1% interval=50ms min=1%;";
    let metrics = "location = /metrics { origin_limit_metrics; }";
    let nginx = build_gate_config(backend.addr(), gate, metrics)
        .set("HTTP", CONCURRENCY_ZONE)
        .start();
    // The controller needs 10 failures for one step.
    assert!((0..10).all(|_| is_cost_admitted(&nginx, 10)));
    wait_until("half of the slots that were in use", || {
        let metrics = nginx.get("/metrics").text();
        metrics.contains(r#"adaptive_limit{zone="cap"} 5.0"#)
    });
}

#[test]
fn keeps_adapted_limit_across_reload_until_directive_is_removed() {
    let (backend, set_reply) = start_configurable_backend(BackendResponse::status(500));
    let gate = "origin_limit zone=cap cost=$arg_cost; @ADAPTIVE@";
    let mut nginx = build_gate_config(backend.addr(), gate, "")
        .set("HTTP", CONCURRENCY_ZONE)
        .set(
            "ADAPTIVE",
            "origin_limit_adaptive zone=cap errors=1% max=80% interval=50ms recover=1h;",
        )
        .start();
    assert!(is_cost_admitted(&nginx, 80) && !is_cost_admitted(&nginx, 81));
    wait_for_limit_decrease(&nginx);
    set_reply(BackendResponse::ok());
    nginx.reload();
    assert!(!is_cost_admitted(&nginx, 60));
    nginx.set("ADAPTIVE", "").reload();
    assert!(is_cost_admitted(&nginx, 100));
}

#[test]
fn applies_shorter_interval_on_reload() {
    let backend = Backend::start(|_| BackendResponse::status(500));
    let gate = "origin_limit zone=cap cost=$arg_cost;
                origin_limit_adaptive zone=cap errors=1% interval=@INTERVAL@;";
    let mut nginx = build_gate_config(backend.addr(), gate, "")
        .set("HTTP", CONCURRENCY_ZONE)
        .set("INTERVAL", "1h")
        .start();
    assert!(is_cost_admitted(&nginx, 100));
    nginx.set("INTERVAL", "50ms").reload();
    wait_for_limit_decrease(&nginx);
}

#[test]
fn adapts_rate_and_quota_zones() {
    let backend = Backend::start_ok();
    for (zone, burst) in [("quota=20r/h", ""), ("rate=20r/h", "burst=9 nodelay")] {
        let gate =
            format!("origin_limit zone=z {burst}; origin_limit_adaptive zone=z errors=1% max=50%;");
        let zone = format!("origin_limit_zone all zone=z:64k {zone};");
        let nginx = build_gate_config(backend.addr(), &gate, "")
            .set("HTTP", zone)
            .start();
        assert_eq!(nginx.collect_statuses(&Request::get("/"), 10), [200; 10]);
        // At 100% of the limit, `Retry-After` would be 180 s.
        assert!(nginx.get("/").parse_integer_header("Retry-After") > 300);
    }
}
