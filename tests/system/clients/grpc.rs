//! A real gRPC client in front of a real gRPC server.

use testbed::grpc::{CallResult, EchoServer};
use testbed::{FakeClock, http2};

use super::*;

/// Each service admits one call. The clock is frozen, so a retry is refused again.
fn start_services(server: &EchoServer, clock: &FakeClock) -> Nginx {
    build_site_config(
        "origin_limit_key $client header=X-Api-Key;
         origin_limit_zone $client zone=edge:64k   rate=1r/s;
         origin_limit_zone $client zone=origin:64k quota=1r/s tier=origin;
         origin_limit_zone $proxy_host zone=gate:64k quota=1r/s;
         origin_limit_jitter 0;
         log_format calls $uri;
         access_log logs/calls.log calls;
         upstream plain { server @ECHO@; }
         upstream gated { server @ECHO@; origin_limit zone=gate; }",
        "location /edge/   { origin_limit zone=edge; grpc_pass plain; }
         location /origin/ { origin_limit zone=origin cost=$http_x_cost; grpc_pass plain; }
         location /gate/   { grpc_pass gated; }
         location /page/   { origin_limit zone=origin cost=$http_x_cost; error_page 429 = /own; grpc_pass plain; }
         location = /own {
             default_type application/grpc;
             add_header grpc-status 9;
             add_header grpc-message 'buy a plan';
             return 200;
         }",
    )
    .set("ECHO", server.addr())
    .clock(clock)
    .start()
}

fn call(nginx: &Nginx, service: &str, attempts: u8, metadata: &[(&str, &str)]) -> CallResult {
    testbed::grpc::call(
        nginx.addr2(),
        &format!("/{service}/Echo"),
        attempts,
        metadata,
    )
}

#[test]
fn refusal_sets_grpc_status_and_retry_pushback() {
    let (server, clock) = (EchoServer::start(), FakeClock::create_frozen());
    let nginx = start_services(&server, &clock);
    for (service, code, tier) in [
        ("edge", "RESOURCE_EXHAUSTED", "edge"),
        ("origin", "RESOURCE_EXHAUSTED", "origin"),
        ("gate", "UNAVAILABLE", "upstream"),
    ] {
        let passed = call(&nginx, service, 1, &[]);
        assert_eq!((&*passed.code, &*passed.message), ("OK", "hello"));

        let refused = call(&nginx, service, 2, &[]);
        assert_eq!(refused.code, code, "{refused:?}");
        assert!(
            refused.seconds >= 0.9 && !refused.details.is_empty(),
            "{refused:?}"
        );
        let field = |name| refused.metadata.get(name);
        assert_eq!(
            ["retry-after", "x-ratelimit-tier", "x-ratelimit-remaining"].map(field),
            [Some("1"), Some(tier), (tier == "origin").then_some("0")]
        );
    }
}

#[test]
fn permanent_refusal_is_not_retried() {
    let (server, clock) = (EchoServer::start(), FakeClock::create_frozen());
    let mut nginx = start_services(&server, &clock);
    let over_cost = call(&nginx, "origin", 5, &[("x-cost", "2")]);
    assert_eq!(over_cost.code, "RESOURCE_EXHAUSTED", "{over_cost:?}");
    let two_keys = call(&nginx, "edge", 5, &[("x-api-key", "a"), ("x-api-key", "b")]);
    assert_eq!(two_keys.code, "INVALID_ARGUMENT", "{two_keys:?}");
    nginx.stop();
    assert_eq!(
        nginx.read_file("logs/calls.log"),
        "/origin/Echo\n/edge/Echo\n"
    );
}

#[test]
fn error_page_replaces_grpc_response() {
    let (server, clock) = (EchoServer::start(), FakeClock::create_frozen());
    let nginx = start_services(&server, &clock);
    let refused = call(&nginx, "page", 1, &[("x-cost", "2")]);
    assert_eq!(
        (&*refused.code, &*refused.details),
        ("FAILED_PRECONDITION", "buy a plan")
    );
}

#[test]
fn every_zone_kind_sends_grpc_status_only_to_grpc_requests() {
    let (nginx, _redis) = start_every_zone_kind("", "", "all");
    for zone in list_zone_names() {
        let send = |kind, cost| {
            let call = Request::new("POST", format!("/{zone}")).header("Content-Type", kind);
            http2::send(nginx.addr2(), &call.header("X-Cost", cost))
        };
        assert_eq!(send("application/grpc", "3").header("grpc-status"), None);

        let refused = send("application/grpc+proto", "1");
        assert_eq!(
            (
                refused.status,
                refused.header("grpc-status"),
                refused.body.len()
            ),
            (200, Some("8"), 0),
            "{zone}"
        );
        assert!(
            refused
                .header("Content-Type")
                .unwrap()
                .starts_with("application/grpc")
        );
        let pushback = refused.parse_integer_header("grpc-retry-pushback-ms");
        assert_eq!(
            pushback.div_ceil(1000),
            refused.parse_integer_header(RETRY_AFTER)
        );

        let over_cost = send("application/grpc", "4");
        let waits = ["grpc-retry-pushback-ms", RETRY_AFTER].map(|name| over_cost.header(name));
        assert_eq!(waits, [Some("-1"), None], "{zone}");
        assert_eq!(send("application/grpcx", "1").status, 429);

        // An `auth_request` or a cache in front would treat the 200 of gRPC as a success.
        let get = build_request(&zone, &[("Content-Type", "application/grpc")]);
        assert_eq!(http2::send(nginx.addr2(), &get).status, 429);
        let over_http1 =
            |kind| nginx.send(&Request::post(format!("/{zone}"), "").header("Content-Type", kind));
        assert_eq!(over_http1("application/grpc").status, 429);
        assert_eq!(
            over_http1("application/grpc-web+proto").header("grpc-status"),
            Some("8")
        );
    }
}
