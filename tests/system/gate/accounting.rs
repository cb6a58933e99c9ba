//! Charges for fetches that are retried, sliced or rejected.

use std::cell::Cell;
use std::net::{Ipv4Addr, TcpListener};

use testbed::BackendResponse;
use testbed::redis::Redis;

use super::*;

/// Responds to 2 requests per connection, and closes the connection on the third request.
fn start_connection_closing_backend() -> Backend {
    thread_local!(static REQUEST_COUNT: Cell<u8> = const { Cell::new(0) });
    Backend::start(|_| match REQUEST_COUNT.replace(REQUEST_COUNT.get() + 1) {
        0 | 1 => BackendResponse::ok(),
        _ => BackendResponse::close_connection(),
    })
}

#[test]
fn charges_one_permit_for_retry_on_stale_connection() {
    let redis = Redis::start();
    let http = format!(
        "origin_limit_redis main {} timeout=20s;
         origin_limit_zone all zone=shared:64k quota=10r/h redis=main;",
        redis.url()
    );
    for (gate, expected_eleventh_status) in [
        (
            "origin_limit zone=paced; origin_limit_queue 1000 timeout=1m;",
            200,
        ),
        (SINGLE_SLOT_GATE, 200),
        ("origin_limit zone=quota_10;", 503),
        ("origin_limit zone=shared;", 503),
        ("origin_limit zone=hourly burst=9 nodelay;", 503),
        (
            "origin_limit zone=quota_10; origin_limit_retry zone=quota_1;",
            503,
        ),
    ] {
        let backend = start_connection_closing_backend();
        let nginx = build_gate_config(
            backend.addr(),
            &format!("{gate} keepalive 16;"),
            KEEPALIVE_DIRECTIVES,
        )
        .set("HTTP", &http)
        .workers(1)
        .start();
        assert_eq!(
            nginx.collect_statuses(&Request::get("/"), 10),
            [200; 10],
            "{gate}"
        );
        assert_eq!(backend.request_count(), 14, "{gate}");
        assert_eq!(nginx.get("/").status, expected_eleventh_status, "{gate}");
    }
}

#[testbed::requires(slice)]
#[test]
fn completes_started_sliced_response_over_the_limit() {
    let file_content: Vec<u8> = (0..8000u32).map(|index| (index % 251) as u8).collect();
    let origin = Config::new("server { listen @ADDR@; location / { try_files /file =404; } }")
        .file("html/file", file_content.clone())
        .without_module()
        .start();
    let redis = Redis::start();
    let http = format!(
        "origin_limit_redis main {} timeout=20s;
         origin_limit_zone all zone=shared:64k quota=2r/h redis=main;",
        redis.url()
    );
    let server = "slice 1k; proxy_set_header Range $slice_range; proxy_cache_key $uri$slice_range;";
    for (gate, path) in [
        ("origin_limit zone=quota_2;", "/cached"),
        (
            "origin_limit zone=quota_2; origin_limit_queue 9 timeout=10ms;",
            "/",
        ),
        ("origin_limit zone=hourly; origin_limit zone=slot;", "/"),
        ("origin_limit zone=shared;", "/cached"),
    ] {
        let nginx = build_gate_config(origin.addr(), gate, server)
            .set("HTTP", &http)
            .workers(1)
            .start();
        let response = nginx.get(path);
        assert!(
            response.status == 200 && response.body == file_content,
            "{gate}"
        );
        assert_eq!(
            get_outcome(&nginx.get("/another")),
            (503, "exhausted"),
            "{gate}"
        );
    }
}

#[test]
fn defaults_proxy_host_to_upstream_name_for_every_protocol() {
    for directive in ["fastcgi_pass", "grpc_pass", "uwsgi_pass", "scgi_pass"] {
        let unresponsive_backend = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let server = format!("{API_LOCATION} location /app {{ {directive} origin; }}");
        let nginx = build_gate_config(
            unresponsive_backend.local_addr().unwrap(),
            "origin_limit zone=cap;",
            &server,
        )
        .set(
            "HTTP",
            "origin_limit_zone $proxy_host zone=cap:64k concurrency=2;",
        )
        .workers(1)
        .start();
        let _open_connections = [1, 2].map(|_| {
            let mut client = nginx.connect();
            client.write(&Request::get("/app"));
            (client, unresponsive_backend.accept().unwrap())
        });
        assert_eq!(get_usage(&nginx, "cap", "origin"), 2, "{directive}");
        // `proxy_pass` to the same upstream uses the same key.
        for path in ["/app", "/"] {
            assert_eq!(
                get_outcome(&nginx.get(path)),
                (503, "exhausted"),
                "{directive}"
            );
        }
    }
}

#[test]
fn refunds_origin_zones_when_gate_rejects_request() {
    let (redis, backend) = (Redis::start(), Backend::start_ok());
    let http = format!(
        "origin_limit_redis main {} timeout=20s;
         origin_limit_zone all zone=budget:64k      quota=23r/h;
         origin_limit_zone all zone=edge:64k        quota=200r/h;
         origin_limit_zone all zone=quota:64k       quota=100r/h tier=origin;
         origin_limit_zone all zone=rate:64k        rate=1r/h tier=origin;
         origin_limit_zone all zone=shared:64k      quota=200r/h tier=origin redis=main;
         origin_limit_zone all zone=shared_rate:64k rate=1r/h tier=origin redis=main;",
        redis.url()
    );
    let server = format!(
        "{API_LOCATION}
         origin_limit zone=edge;
         origin_limit zone=quota;
         origin_limit zone=rate burst=199 nodelay;
         origin_limit zone=shared cost=2;
         origin_limit zone=shared_rate burst=199 nodelay;
         location /page  {{ error_page 503 @error; proxy_pass http://origin; }}
         location @error {{ return 503; }}"
    );
    let nginx = build_gate_config(backend.addr(), "origin_limit zone=budget;", &server)
        .set("HTTP", http)
        .start();
    for (request_number, path) in (1..=60).zip(["/", "/page"].iter().cycle()) {
        let response = nginx.get(path);
        assert_eq!(
            response.status,
            if request_number <= 23 { 200 } else { 503 }
        );
        if let Some(remaining) = response.header("X-RateLimit-Remaining") {
            assert_eq!(
                remaining,
                (100 - request_number.min(23)).to_string(),
                "{path}"
            );
        }
    }
    let zones = ["edge", "quota", "rate", "shared", "shared_rate"];
    wait_until("the refunds to reach Redis", || {
        zones.map(|zone| get_usage(&nginx, zone, "all")) == [60, 23, 23, 46, 23]
    });
}

#[test]
fn refunds_origin_zones_after_queue_timeout() {
    let gate = "origin_limit zone=slot; origin_limit_queue 9 timeout=20ms;";
    let (nginx, _backend, latch, mut slot_holder) =
        start_with_slot_held(gate, "origin_limit zone=plan;");
    let user_request = Request::get("/").header("X-User", "alice");
    assert_eq!(nginx.collect_statuses(&user_request, 3), [503; 3]);
    latch.open();
    slot_holder.read();
    wait_until("the user's request to return 200", || {
        nginx.send(&user_request).status == 200
    });
    assert_eq!(nginx.send(&user_request).status, 429);
}

#[test]
fn keeps_charge_when_gate_rejects_mirror_subrequest() {
    let backend = Backend::start_ok();
    let server = "location /served { origin_limit zone=plan; mirror /copy; empty_gif; }";
    let nginx = build_gate_config(backend.addr(), "origin_limit zone=quota_1;", server)
        .workers(1)
        .start();
    assert_eq!(nginx.get("/").status, 200);
    let user_request = Request::get("/served").header("X-User", "alice");
    assert_eq!(nginx.send(&user_request).status, 200);
    nginx.wait_for_log("limiting fetches");
    assert_eq!(nginx.send(&user_request).status, 429);
}

#[test]
fn counts_slots_held_across_resize_as_in_flight() {
    let (backend, latch) = Backend::start_blocking();
    let format_zone = |size| format!("origin_limit_zone all zone=cap:{size} concurrency=60;");
    let mut nginx = build_gate_config(backend.addr(), "origin_limit zone=cap;", API_LOCATION)
        .set("HTTP", format_zone("64k"))
        .workers(2)
        .start();
    let get_in_flight_count = |nginx: &Nginx| {
        let status = nginx.get("/status?format=json").json();
        let mut zones = status["zones"].as_array().unwrap().iter();
        zones.find(|zone| zone["name"] == "cap").unwrap()["in_flight"].clone()
    };
    let _slot_holders = Vec::from_iter((0..60).map(|_| {
        let mut slot_holder = nginx.connect();
        slot_holder.write(&Request::get("/hold"));
        slot_holder
    }));
    wait_until("60 requests at the backend", || {
        backend.in_flight_count() == 60
    });
    for size in ["1m", "128k"] {
        nginx.set("HTTP", format_zone(size)).reload();
        assert_eq!(get_in_flight_count(&nginx), 60, "{size}");
        assert_eq!(nginx.get("/").status, 503);
    }
    latch.open();
    wait_until("every slot to be free", || get_in_flight_count(&nginx) == 0);
}
