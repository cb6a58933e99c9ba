//! `grpc-status` and `grpc-retry-pushback-ms`, in trailers-only responses and in trailers.

use testbed::{Config, Nginx, wait_until};

use super::{build_gate_config, wait_for_access_log};

const RESPONSE_PATHS: [&str; 2] = ["/grpc/trailers_only", "/grpc/trailers"];

/// Responds with the arguments `status` and `pushback` as the gRPC fields.
fn start_grpc_backend() -> Nginx {
    let server = "server {
        listen @ADDR@ http2;
        default_type application/grpc;
        location = /grpc/trailers_only {
            add_header grpc-status $arg_status; add_header grpc-retry-pushback-ms $arg_pushback;
            return 200;
        }
        location = /grpc/trailers {
            add_trailer grpc-status $arg_status; add_trailer grpc-retry-pushback-ms $arg_pushback;
            return 200 message;
        }
    }";
    Config::new(server).without_module().start()
}

/// The gate has a cap of 100 slots, and takes a request's cost from the argument `cost`.
fn start_gate(backend: &Nginx, directive: &str) -> Nginx {
    let gate = format!("origin_limit zone=cap cost=$arg_cost; {directive}");
    build_gate_config(
        backend.addr(),
        &gate,
        "location /grpc { grpc_pass origin; }",
    )
    .set(
        "HTTP",
        "origin_limit_zone all zone=cap:64k concurrency=100;",
    )
    .workers(1)
    .start()
}

#[test]
fn counts_statuses_4_13_and_14_as_errors() {
    let backend = start_grpc_backend();
    for (path, status) in RESPONSE_PATHS
        .into_iter()
        .flat_map(|path| [4, 13, 14].map(|status| (path, status)))
    {
        let nginx = start_gate(
            &backend,
            "origin_limit_adaptive zone=cap errors=5% interval=50ms min=50%;",
        );
        wait_until(
            &format!("status {status} at {path} to lower the limit"),
            || {
                assert_eq!(nginx.get(&format!("{path}?status={status}")).status, 200);
                nginx.get(&format!("{path}?status={status}&cost=60")).status == 503
            },
        );
    }
}

#[test]
fn keeps_the_limit_for_other_statuses() {
    let backend = start_grpc_backend();
    let nginx = start_gate(
        &backend,
        "origin_limit_adaptive zone=cap errors=5% interval=50ms;",
    );
    for status in [0, 3, 5, 8, 16].into_iter().cycle().take(100) {
        for path in RESPONSE_PATHS {
            assert_eq!(nginx.get(&format!("{path}?status={status}")).status, 200);
        }
    }
    // The controller must evaluate those responses in at least one interval.
    std::thread::sleep(std::time::Duration::from_millis(150));
    assert_eq!(nginx.get("/grpc/trailers?status=0&cost=100").status, 200);
}

#[test]
fn backs_off_for_the_pushback_of_statuses_8_and_14() {
    let backend = start_grpc_backend();
    for (path, status, pushback_ms, expected_seconds) in RESPONSE_PATHS
        .into_iter()
        .flat_map(|path| [(path, 8, 30_000, 20..=30), (path, 14, 900_000, 50..=60)])
    {
        let nginx = start_gate(&backend, "origin_limit_backoff zone=cap;");
        for ignored in [
            "status=13&pushback=30000",
            "status=14&pushback=-1",
            "status=8",
        ] {
            assert_eq!(nginx.get(&format!("{path}?{ignored}")).status, 200);
        }
        let target = format!("{path}?status={status}&pushback={pushback_ms}");
        assert_eq!(nginx.get(&target).status, 200);
        nginx.wait_for_log("pausing fetches");
        let retry_after = nginx.get("/grpc/next").parse_integer_header("Retry-After");
        assert!(
            expected_seconds.contains(&retry_after),
            "{target}: {retry_after}"
        );
        assert!(wait_for_access_log(&nginx, "/grpc/next").starts_with("503 REJECTED"));
    }
}
