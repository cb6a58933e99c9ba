//! Failures on keepalive connections: the one free retry, and the tries that are charged.

use std::cell::Cell;
use std::thread::sleep;
use std::time::Duration;

use testbed::{Backend, BackendResponse, Certificates, Config, Latch, Nginx, Request, wait_until};

use super::{API_LOCATION, KEEPALIVE_DIRECTIVES, build_gate_config, get_usage, send_held_request};

const IDLE_CONNECTION_COUNT: usize = 16;

/// Starts nginx with a quota `budget` at the gate, and fills its keepalive cache. The backend calls
/// `respond` with the request's target and with whether its connection was reused.
fn start_with_idle_connections(
    gate: &str,
    respond: impl Fn(&str, bool) -> BackendResponse + Send + Sync + 'static,
) -> (Nginx, Backend) {
    // The backend has one thread for each connection.
    thread_local!(static IS_REUSED: Cell<bool> = const { Cell::new(false) });
    let latch = Latch::default();
    let backend_latch = latch.clone();
    let backend = Backend::start(move |request| {
        let is_reused = IS_REUSED.replace(true);
        if request.target != "/hold" {
            return respond(&request.target, is_reused);
        }
        backend_latch.wait();
        BackendResponse::ok()
    });
    let gate = format!("origin_limit zone=budget; keepalive 32; {gate}");
    let server = format!(
        "{API_LOCATION} {KEEPALIVE_DIRECTIVES} location = /metrics {{ origin_limit_metrics; }}"
    );
    let nginx = build_gate_config(backend.addr(), &gate, &server)
        .set(
            "HTTP",
            "origin_limit_zone all zone=budget:64k quota=100000r/h;",
        )
        .workers(1)
        .start();
    let clients = [(); IDLE_CONNECTION_COUNT]
        .map(|()| send_held_request(&nginx, &backend, &Request::get("/hold")));
    latch.open();
    for mut client in clients {
        assert_eq!(client.read().status, 200);
    }
    (nginx, backend)
}

/// The backend's request count and the gate's usage, without those that filled the cache.
fn count_tries_and_permits(nginx: &Nginx, backend: &Backend) -> (usize, usize) {
    let usage = get_usage(nginx, "budget", "all") as usize;
    (
        backend.request_count() - IDLE_CONNECTION_COUNT,
        usage - IDLE_CONNECTION_COUNT,
    )
}

fn is_limit_lowered(nginx: &Nginx) -> bool {
    let metrics = nginx.get("/metrics").text();
    let (_, rest) = metrics
        .split_once(r#"adaptive_limit{zone="budget"} "#)
        .unwrap();
    rest.lines().next().unwrap().parse::<f64>().unwrap() < 100_000.0
}

#[test]
fn charges_every_try_that_the_backend_drops_after_processing() {
    let (nginx, backend) = start_with_idle_connections("", |_, _| {
        sleep(Duration::from_millis(150));
        BackendResponse::close_connection()
    });
    assert_eq!(nginx.get("/").status, 502);
    assert_eq!(count_tries_and_permits(&nginx, &backend), (17, 17));
}

#[test]
fn retries_an_immediately_dropped_request_only_once() {
    let (nginx, backend) =
        start_with_idle_connections("", |_, _| BackendResponse::close_connection());
    assert_eq!(nginx.get("/").status, 502);
    assert_eq!(count_tries_and_permits(&nginx, &backend), (2, 1));
}

#[test]
fn charges_one_permit_when_every_idle_connection_is_stale() {
    let gate = "origin_limit_retry zone=quota_1;";
    let (nginx, backend) = start_with_idle_connections(gate, |_, is_reused| match is_reused {
        true => BackendResponse::close_connection(),
        false => BackendResponse::ok(),
    });
    assert_eq!(nginx.collect_statuses(&Request::get("/"), 8), [200; 8]);
    assert_eq!(count_tries_and_permits(&nginx, &backend), (16, 8));
    assert_eq!(get_usage(&nginx, "quota_1", "all"), 0);
}

#[test]
fn charges_a_dropped_post_and_counts_it_as_an_error() {
    let gate = "origin_limit_adaptive zone=budget errors=1% interval=50ms min=50%;";
    let (nginx, backend) = start_with_idle_connections(gate, |target, _| match target {
        "/drop" => BackendResponse::close_connection(),
        _ => BackendResponse::ok(),
    });
    assert!(!is_limit_lowered(&nginx));
    wait_until("the limit to decrease", || {
        assert_eq!(
            nginx.collect_statuses(&Request::post("/", "data"), 4),
            [200; 4]
        );
        assert_eq!(nginx.send(&Request::post("/drop", "data")).status, 502);
        is_limit_lowered(&nginx)
    });
    let (try_count, permit_count) = count_tries_and_permits(&nginx, &backend);
    assert_eq!(try_count, permit_count);
}

#[test]
fn opens_a_new_tls_connection_for_the_free_retry() {
    let tls = Certificates::generate();
    let (backend, latch) = Backend::start_blocking();
    let origin = Config::new(format!(
        "server {{
             listen @ADDR@ ssl; ssl_certificate {}; ssl_certificate_key {};
             if ($connection_requests != 1) {{ return 444; }}
             location / {{ proxy_pass http://{}; }}
         }}",
        tls.cert.display(),
        tls.key.display(),
        backend.addr()
    ));
    let origin = origin.without_module().start();
    let server = format!(
        "{API_LOCATION} {KEEPALIVE_DIRECTIVES} location /tls {{ proxy_pass https://origin; }}"
    );
    let nginx = build_gate_config(
        origin.addr(),
        "origin_limit zone=quota_10; keepalive 8;",
        &server,
    )
    .workers(1)
    .start();
    let clients = [(); 4].map(|()| send_held_request(&nginx, &backend, &Request::get("/tls/hold")));
    latch.open();
    assert_eq!(clients.map(|mut client| client.read().status), [200; 4]);
    assert_eq!(nginx.collect_statuses(&Request::get("/tls"), 3), [200; 3]);
    assert_eq!(get_usage(&nginx, "quota_10", "all"), 7);
}
