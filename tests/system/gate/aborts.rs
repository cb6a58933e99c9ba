//! The charge to origin zones when the gate refuses a request, or its client aborts it there.

use std::io::Write;

use testbed::redis::Redis;
use testbed::{Backend, BackendResponse, Config, Nginx, Request, http2, wait_until};

use super::{
    API_LOCATION, SINGLE_SLOT_GATE, build_gate_config, enqueue_request, get_usage,
    send_held_request, wait_for_access_log,
};

const ORIGIN_ZONES: [&str; 5] = ["quota", "rate", "settled", "shared", "shared_settled"];
const COST: u64 = 4000;

#[derive(Clone, Copy, Debug)]
enum AbortMethod {
    TcpClose,
    TcpReset,
    Http2Reset,
    Http2Close,
}

/// `/metered` charges [`COST`] to each of [`ORIGIN_ZONES`], with `location_directives` added.
fn build_metered_config(
    backend: &Backend,
    redis: &Redis,
    gate: &str,
    location_directives: &str,
) -> Config {
    let http = format!(
        "origin_limit_redis main {} timeout=20s;
         origin_limit_zone all zone=quota:64k          quota=100000r/h tier=origin;
         origin_limit_zone all zone=rate:64k           rate=1r/h       tier=origin;
         origin_limit_zone all zone=settled:64k        quota=100000r/h tier=origin;
         origin_limit_zone all zone=shared:64k         quota=100000r/h tier=origin redis=main;
         origin_limit_zone all zone=shared_settled:64k quota=100000r/h tier=origin redis=main;
         origin_limit_zone all zone=edge:64k           quota=100000r/h;",
        redis.url()
    );
    let server = format!(
        "{API_LOCATION}
         location @gated {{ proxy_pass http://origin; }}
         location /metered {{
             origin_limit zone=edge;
             origin_limit zone=quota          cost={COST};
             origin_limit zone=rate           cost={COST} burst=50000 nodelay;
             origin_limit zone=settled        cost={COST} settle=$upstream_http_x_cost;
             origin_limit zone=shared         cost={COST};
             origin_limit zone=shared_settled cost={COST} settle=$upstream_http_x_cost;
             {location_directives}
         }}"
    );
    build_gate_config(backend.addr(), gate, &server)
        .set("HTTP", http)
        .workers(1)
}

fn wait_for_origin_usage(nginx: &Nginx, expected: u64) {
    wait_until(
        &format!("a usage of {expected} in every origin zone"),
        || (ORIGIN_ZONES.iter()).all(|zone| get_usage(nginx, zone, "all") == expected),
    );
}

/// Aborts one request with each method after it was charged, and asserts that each is refunded.
fn assert_aborts_are_refunded(nginx: &Nginx) {
    use AbortMethod::*;
    for method in [TcpClose, TcpReset, Http2Reset, Http2Close] {
        let path = format!("/metered/{method:?}");
        let (addr, request_bytes) = match method {
            TcpClose | TcpReset => (nginx.addr(), Request::get(&path).to_bytes()),
            Http2Reset | Http2Close => {
                let frames = [http2::encode_preface(), http2::encode_get_frame(1, &path)];
                (nginx.addr2(), frames.concat())
            }
        };
        let mut client = testbed::Connection::open(addr);
        client.stream().get_mut().write_all(&request_bytes).unwrap();
        wait_for_origin_usage(nginx, COST);
        match method {
            TcpClose | Http2Close => drop(client),
            TcpReset => client.abort(),
            Http2Reset => {
                let socket = client.stream().get_mut();
                socket.write_all(&http2::encode_reset_frame(1)).unwrap();
                wait_for_access_log(nginx, &path);
            }
        }
        assert!(
            wait_for_access_log(nginx, &path).starts_with("499"),
            "{method:?}"
        );
        wait_for_origin_usage(nginx, 0);
    }
    assert_eq!(get_usage(nginx, "edge", "all"), 4);
}

#[test]
fn refunds_a_request_aborted_in_the_queue() {
    for cache in ["", "proxy_cache cache;"] {
        let (redis, (backend, _latch)) = (Redis::start(), Backend::start_blocking());
        let location = format!("proxy_pass http://origin; {cache}");
        let nginx = build_metered_config(&backend, &redis, SINGLE_SLOT_GATE, &location).start();
        let _slot_holder = send_held_request(&nginx, &backend, &Request::get("/hold"));
        assert_aborts_are_refunded(&nginx);
        assert_eq!(backend.request_count(), 1);
    }
}

#[test]
fn refunds_a_request_aborted_during_a_rate_delay() {
    let (redis, backend) = (Redis::start(), Backend::start_ok());
    let gate = "origin_limit zone=hourly burst=5;";
    let nginx = build_metered_config(&backend, &redis, gate, "proxy_pass http://origin;").start();
    assert_eq!(nginx.get("/").status, 200);
    assert_aborts_are_refunded(&nginx);
    assert_eq!(backend.request_count(), 1);
}

#[test]
fn refunds_a_request_aborted_while_the_gate_waits_for_redis() {
    let (redis, gate_redis, backend) = (Redis::start(), Redis::start(), Backend::start_ok());
    let gate = "origin_limit zone=budget;";
    let gate_zone = format!(
        "origin_limit_redis gate {} timeout=20s;
         origin_limit_zone all zone=budget:64k quota=10r/h redis=gate;",
        gate_redis.url()
    );
    let nginx = build_metered_config(&backend, &redis, gate, "proxy_pass http://origin;")
        .replace("@HTTP@", &format!("@HTTP@ {gate_zone}"))
        .start();
    assert_eq!(nginx.get("/").status, 200);
    gate_redis.suspend();
    assert_aborts_are_refunded(&nginx);
    gate_redis.resume();
    assert_eq!(backend.request_count(), 1);
}

#[test]
fn keeps_the_charge_when_an_earlier_try_was_sent() {
    let failing_backend = Backend::start(|_| BackendResponse::status(500));
    let location = format!(
        "proxy_pass http://{}; proxy_intercept_errors on; error_page 500 = @gated;",
        failing_backend.addr()
    );
    let (redis, (backend, _latch)) = (Redis::start(), Backend::start_blocking());
    let nginx = build_metered_config(&backend, &redis, SINGLE_SLOT_GATE, &location).start();
    let _slot_holder = send_held_request(&nginx, &backend, &Request::get("/hold"));
    enqueue_request(&nginx, &Request::get("/metered")).abort();
    assert!(wait_for_access_log(&nginx, "/metered").starts_with("499"));
    assert_eq!(
        ORIGIN_ZONES.map(|zone| get_usage(&nginx, zone, "all")),
        [COST; 5]
    );
}

#[test]
fn keeps_the_charge_when_the_client_aborts_during_the_fetch() {
    let (redis, (backend, _latch)) = (Redis::start(), Backend::start_blocking());
    let nginx = build_metered_config(
        &backend,
        &redis,
        SINGLE_SLOT_GATE,
        "proxy_pass http://origin;",
    )
    .start();
    send_held_request(&nginx, &backend, &Request::get("/metered/hold")).abort();
    assert!(wait_for_access_log(&nginx, "/metered/hold").starts_with("499"));
    assert_eq!(
        ORIGIN_ZONES.map(|zone| get_usage(&nginx, zone, "all")),
        [COST; 5]
    );
}

#[testbed::requires(slice)]
#[test]
fn keeps_the_charge_when_an_earlier_slice_was_fetched() {
    let backend = Backend::start(|_| {
        let first_slice = BackendResponse::status(206).header("Content-Range", "bytes 0-3/8");
        first_slice.body("data")
    });
    let gate = "origin_limit zone=quota_2 cost=2; origin_limit_queue 5 timeout=5m;";
    let location = "proxy_pass http://origin; slice 4; proxy_set_header Range $slice_range;";
    let redis = Redis::start();
    let nginx = build_metered_config(&backend, &redis, gate, location).start();
    enqueue_request(&nginx, &Request::get("/metered")).abort();
    wait_for_access_log(&nginx, "/metered");
    assert_eq!(backend.request_count(), 1);
    assert_eq!(
        ORIGIN_ZONES.map(|zone| get_usage(&nginx, zone, "all")),
        [COST; 5]
    );
}

#[test]
fn charges_a_refused_request_only_if_a_backend_got_it() {
    let (other_backend, redis) = (
        Backend::start(|_| BackendResponse::status(500)),
        Redis::start(),
    );
    let other_pass = format!("proxy_pass http://{};", other_backend.addr());
    let spare_location = format!("}} location @spare {{ {other_pass}");
    let locations = [
        ("proxy_pass http://origin;".to_owned(), 0),
        (
            "proxy_pass http://origin; error_page 503 = @page; } location @page { empty_gif;"
                .into(),
            0,
        ),
        (
            format!("proxy_pass http://origin; error_page 503 = @spare; {spare_location}"),
            COST,
        ),
        (
            format!("{other_pass} proxy_intercept_errors on; error_page 500 = @gated;"),
            COST,
        ),
    ];
    for gate in [
        "origin_limit zone=slot;",
        "origin_limit zone=slot; origin_limit_queue 5 timeout=50ms;",
    ] {
        for (location, expected_usage) in &locations {
            redis.run_command("FLUSHALL");
            let (backend, _latch) = Backend::start_blocking();
            let nginx = build_metered_config(&backend, &redis, gate, location).start();
            let _slot_holder = send_held_request(&nginx, &backend, &Request::get("/hold"));
            let initial_count = other_backend.request_count();
            let response = nginx.get("/metered");
            assert_eq!(
                other_backend.request_count() > initial_count,
                *expected_usage > 0
            );
            assert_eq!(
                response.parse_integer_header("X-RateLimit-Remaining"),
                50_001 - *expected_usage,
                "{location}"
            );
            assert_eq!(
                response.parse_integer_header("Retry-After"),
                1,
                "{location}"
            );
            wait_for_origin_usage(&nginx, *expected_usage);
        }
    }
}
