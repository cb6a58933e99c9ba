//! The budget for retries and hedged requests.

use testbed::{Backend, BackendResponse, Port, Request};

use super::{
    build_gate_config, enqueue_request, get_outcome, get_queue_log_lines, send_held_request,
    wait_for_access_log,
};

const NEXT_UPSTREAM_DIRECTIVE: &str = "proxy_next_upstream error http_500;";

/// Starts a backend that returns 500, and a gate whose upstream has `healthy_backend` as its backup
/// server.
fn start_with_failing_primary(gate: &str, healthy_backend: &Backend) -> (Backend, testbed::Nginx) {
    let failing_backend = Backend::start(|_| BackendResponse::status(500));
    let gate = format!("{gate} server {} backup;", healthy_backend.addr());
    let nginx = build_gate_config(
        format!("{} max_fails=0", failing_backend.addr()),
        &gate,
        NEXT_UPSTREAM_DIRECTIVE,
    )
    .workers(1)
    .start();
    (failing_backend, nginx)
}

#[test]
fn charges_retries_to_retry_zone_without_queueing() {
    let healthy_backend = Backend::start_ok();
    let gate =
        "origin_limit zone=quota_10; origin_limit zone=slot; origin_limit_queue 9 timeout=5m;
                origin_limit_retry zone=quota_2;";
    let (failing_backend, nginx) = start_with_failing_primary(gate, &healthy_backend);
    assert_eq!(nginx.collect_statuses(&Request::get("/"), 2), [200; 2]);
    assert_eq!(get_outcome(&nginx.get("/third")), (503, "exhausted"));
    let expected_line = format!(
        "503 REJECTED upstream quota_2 [500] [{}]",
        failing_backend.addr()
    );
    assert_eq!(wait_for_access_log(&nginx, "/third"), expected_line);
    assert_eq!(nginx.collect_statuses(&Request::get("/"), 12), [503; 12]);
    assert_eq!(
        (
            failing_backend.request_count(),
            healthy_backend.request_count()
        ),
        (10, 2)
    );
    assert_eq!(get_queue_log_lines(&nginx), [""; 0]);
}

#[test]
fn charges_retries_to_main_zone_without_retry_zone() {
    let healthy_backend = Backend::start_ok();
    let (failing_backend, nginx) =
        start_with_failing_primary("origin_limit zone=quota_10;", &healthy_backend);
    assert_eq!(
        nginx.collect_statuses(&Request::get("/"), 6),
        [200, 200, 200, 200, 200, 503]
    );
    assert_eq!(
        (
            failing_backend.request_count(),
            healthy_backend.request_count()
        ),
        (5, 5)
    );
}

#[test]
fn applies_retry_zone_with_burst_without_other_limits() {
    let healthy_backend = Backend::start_ok();
    let (failing_backend, nginx) =
        start_with_failing_primary("origin_limit_retry zone=hourly burst=2;", &healthy_backend);
    assert_eq!(
        nginx.collect_statuses(&Request::get("/"), 5),
        [200, 200, 200, 503, 503]
    );
    assert_eq!(failing_backend.request_count(), 5);
}

#[test]
fn preserves_retry_count_after_queueing() {
    let ((backend, latch), closed_port) = (Backend::start_blocking(), Port::reserve());
    let gate = format!(
        "{} server {} backup;",
        super::SINGLE_SLOT_GATE,
        backend.addr()
    );
    let nginx = build_gate_config(
        format!("{} max_fails=0", closed_port.addr()),
        &gate,
        NEXT_UPSTREAM_DIRECTIVE,
    )
    .start();
    let _slot_holder = send_held_request(&nginx, &backend, &Request::get("/hold"));
    let mut waiter = enqueue_request(&nginx, &Request::post("/waiter", "data"));
    latch.open();
    assert_eq!(get_outcome(&waiter.read()), (200, "delayed"));
    assert!(wait_for_access_log(&nginx, "/waiter").contains("[502, 200]"));
}

#[test]
fn enforces_proxy_next_upstream_tries_with_and_without_queueing() {
    let ((backend, latch), failing_backend) = (
        Backend::start_blocking(),
        Backend::start(|_| BackendResponse::status(500)),
    );
    let servers = format!("server {} max_fails=0;", failing_backend.addr()).repeat(3);
    let server = format!(
        "{NEXT_UPSTREAM_DIRECTIVE} proxy_next_upstream_tries 2;
         location /hold {{ origin_limit zone=slot; proxy_pass http://{}; }}",
        backend.addr()
    );
    let gate = format!("{} {servers}", super::SINGLE_SLOT_GATE);
    let nginx = build_gate_config(failing_backend.addr(), &gate, &server)
        .workers(1)
        .start();
    assert_eq!(
        (nginx.get("/").status, failing_backend.request_count()),
        (500, 2)
    );

    let _slot_holder = send_held_request(&nginx, &backend, &Request::get("/hold"));
    let mut waiter = enqueue_request(&nginx, &Request::get("/"));
    latch.open();
    assert_eq!(
        (waiter.read().status, failing_backend.request_count()),
        (500, 4)
    );
}

#[test]
fn charges_hedged_requests_to_retry_zone_and_requires_slot() {
    let (backend, latch) = Backend::start_blocking();
    let gate = "origin_limit zone=quota_1; origin_limit zone=slot; origin_limit_queue 9 timeout=5m;
                origin_limit_retry zone=quota_2 if=$http_x_hedged;";
    let nginx = build_gate_config(backend.addr(), gate, "")
        .workers(1)
        .start();
    let hedged_request = Request::get("/").header("X-Hedged", "1");
    let mut slot_holder = send_held_request(
        &nginx,
        &backend,
        &Request::get("/hold").header("X-Hedged", "0"),
    );
    assert_eq!(nginx.send(&hedged_request).status, 503);
    latch.open();
    slot_holder.read();
    assert_eq!(nginx.collect_statuses(&hedged_request, 3), [200, 200, 503]);
    assert_eq!(get_queue_log_lines(&nginx), [""; 0]);
}
