//! `settle=`.

use std::io::Write;

use testbed::{Connection, FakeClock, Latch, http2, run_concurrently};

use super::*;

const QUOTA_ZONE: &str = "origin_limit_zone $arg_key zone=z:1m quota=1000r/d tier=origin @STORE@;";
const PROXY_LOCATION: &str = "location / {
    origin_limit zone=z cost=400 settle=$upstream_http_x_cost; proxy_pass http://@BACKEND@; }";

/// Starts a backend that copies the `cost` argument to `X-Cost`. It blocks targets that contain
/// `hold` until the latch opens.
fn start_cost_backend() -> (Backend, Latch) {
    let latch = Latch::default();
    let backend_latch = latch.clone();
    let backend = Backend::start(move |request| {
        if request.target.contains("hold") {
            backend_latch.wait();
        }
        let cost = get_query_argument(&request.target, "cost");
        cost.into_iter().fold(BackendResponse::ok(), |reply, cost| {
            reply.header("X-Cost", cost)
        })
    });
    (backend, latch)
}

#[test]
fn replaces_reservation_with_numeric_final_cost() {
    let (backend, _) = start_cost_backend();
    for store in Store::create_all() {
        let nginx = store
            .build_config(QUOTA_ZONE, PROXY_LOCATION)
            .set("BACKEND", backend.addr())
            .start();
        for (key, cost, expected_usage) in [
            ("less", "&cost=30", 30),
            ("fraction", "&cost=2.5", 3),
            ("free", "&cost=0", 0),
            ("more", "&cost=700", 700),
            ("same", "&cost=400", 400),
            ("none", "", 400),
            ("text", "&cost=many", 400),
        ] {
            assert_eq!(
                nginx
                    .get(&format!("/?key={key}{cost}"))
                    .parse_integer_header(REMAINING_HEADER),
                600
            );
            wait_for_usage(&nginx, key, expected_usage);
        }
        let metrics = nginx.get("/metrics").text();
        assert!(
            metrics.contains("invalid_values_total{zone=\"z\"} 1\n"),
            "{metrics}"
        );
    }
}

#[test]
fn limits_concurrent_requests_by_their_reservations() {
    for store in Store::create_all() {
        let (backend, latch) = start_cost_backend();
        let nginx = store
            .build_config(QUOTA_ZONE, PROXY_LOCATION)
            .workers(2)
            .set("BACKEND", backend.addr())
            .start();
        let send_request = |_| {
            let mut connection = nginx.connect();
            connection.write(&Request::get("/hold?key=a&cost=450"));
            connection
        };
        let mut connections: Vec<Connection> = run_concurrently(10, send_request);
        wait_until("8 rejections", || {
            nginx.find_log_lines("quota exceeded").len() == 8
        });
        latch.open();
        let admissions = connections
            .iter_mut()
            .map(|connection| connection.read().status == 200);
        assert_eq!(admissions.filter(|&is_admitted| is_admitted).count(), 2);
        wait_for_usage(&nginx, "a", 900);
    }
}

#[test]
fn records_usage_above_limit_and_reports_accurate_retry_after() {
    let (backend, _) = start_cost_backend();
    for (limit, burst) in [("quota=1000r/h", ""), ("rate=1000r/h", "burst=999 nodelay")] {
        let clock = FakeClock::create_frozen();
        let zone = format!("origin_limit_zone $arg_key zone=z:1m {limit} tier=origin;");
        let config = Store::Memory.build_config(
            &zone,
            &PROXY_LOCATION.replace("cost=400", &format!("cost=400 {burst}")),
        );
        let nginx = config.set("BACKEND", backend.addr()).clock(&clock).start();
        assert_eq!(nginx.get("/?key=a&cost=100000").status, 200);
        wait_for_usage(&nginx, "a", 100_000);

        let retry_after = nginx
            .get("/?key=a")
            .parse_integer_header(RETRY_AFTER_HEADER);
        clock.advance(std::time::Duration::from_secs(retry_after - 1));
        assert_eq!(nginx.get("/?key=a").status, 429, "{limit}");
        clock.advance(std::time::Duration::from_secs(1));
        assert_eq!(nginx.get("/?key=a").status, 200, "{limit}");
    }
}

#[test]
fn settles_once_on_every_exit_path() {
    let http = format!("{QUOTA_ZONE} map $status $final {{ 499 7; 504 11; 200 13; }}");
    let server = "origin_limit zone=z cost=100 settle=$final;
        location / { proxy_pass http://@BACKEND@; }
        location /slow { proxy_pass http://@BACKEND@; proxy_read_timeout 50ms; }
        location /redirected { try_files /none /target?$args; }";
    for store in Store::create_all() {
        let (backend, latch) = start_cost_backend();
        let nginx = store
            .build_config(&http, server)
            .set("BACKEND", backend.addr())
            .start();
        let send_held_request = |key: &str| {
            let mut connection = nginx.connect();
            connection.write(&Request::get(format!("/hold?key={key}")));
            wait_until("the fetch", || {
                backend
                    .get_received_requests()
                    .iter()
                    .any(|request| request.target.ends_with(key))
            });
            connection
        };

        send_held_request("aborted").abort();
        wait_for_usage(&nginx, "aborted", 7);

        let mut stream = Connection::open(nginx.addr2());
        let frames = [
            http2::encode_preface(),
            http2::encode_get_frame(1, "/hold?key=reset"),
        ]
        .concat();
        stream.stream().get_mut().write_all(&frames).unwrap();
        wait_for_usage(&nginx, "reset", 100);
        stream
            .stream()
            .get_mut()
            .write_all(&http2::encode_reset_frame(1))
            .unwrap();
        wait_for_usage(&nginx, "reset", 7);

        assert_eq!(nginx.get("/slow/hold?key=late").status, 504);
        wait_for_usage(&nginx, "late", 11);

        assert_eq!(nginx.get("/redirected?key=moved").status, 200);
        wait_for_usage(&nginx, "moved", 13);

        let _killed_connection = send_held_request("killed");
        nginx.kill_worker(nginx.worker_pids()[0]);
        let mut reloaded_connection = send_held_request("reloaded");
        nginx.reload();
        latch.open();
        assert_eq!(reloaded_connection.read().status, 200);
        wait_for_usage(&nginx, "reloaded", 13);
        wait_for_usage(&nginx, "killed", 100);
    }
}

#[test]
fn does_not_apply_late_refund_to_next_window_or_period() {
    for limit in ["quota=1000r/d", "quota=1000 period=day"] {
        let ((backend, latch), clock) = (start_cost_backend(), FakeClock::create_frozen());
        let zone = format!("origin_limit_zone $arg_key zone=z:1m {limit} tier=origin;");
        let config =
            Store::Memory.build_config(&zone, &format!("proxy_read_timeout 3d; {PROXY_LOCATION}"));
        let nginx = config.set("BACKEND", backend.addr()).clock(&clock).start();
        let mut slow_client = nginx.connect();
        slow_client.write(&Request::get("/hold?key=a&cost=0"));
        wait_until("the fetch", || backend.in_flight_count() == 1);

        clock.advance(std::time::Duration::from_secs(25 * 3600));
        assert_eq!(nginx.get("/?key=a&cost=500").status, 200);
        latch.open();
        assert_eq!(slow_client.read().status, 200);
        assert_eq!(
            slow_client.send(&Request::get("/usage?key=a")).json()["z"]["used"],
            500,
            "{limit}"
        );
    }
}

#[test]
fn settles_edge_zone_with_body_bytes_sent() {
    for store in Store::create_all() {
        let nginx = store
            .build_config(
                "origin_limit_zone $arg_key zone=z:1m quota=10000r/d @STORE@;",
                "location / { origin_limit zone=z settle=$body_bytes_sent; }",
            )
            .file("html/file", vec![b'x'; 6000])
            .start();
        for expected_usage in [6000, 12_000] {
            assert_eq!(nginx.get("/file?key=a").status, 200);
            wait_for_usage(&nginx, "a", expected_usage);
        }
        assert_eq!(nginx.get("/file?key=a").status, 429);
    }
}

/// A single edge limit uses the fast path, which allocates the request state only on demand.
#[test]
fn settles_fast_path_limit_once_whenever_request_state_is_allocated() {
    for (limit, burst) in [("quota=1000r/d", ""), ("rate=1r/d", "burst=999 nodelay")] {
        let http = format!(
            "origin_limit_zone $arg_key zone=z:1m {limit};
             map $origin_limit_status $if_passed {{ PASSED $arg_cost; }}
             log_format own $origin_limit_status;"
        );
        let limit_prefix = format!("origin_limit zone=z cost=400 {burst} settle");
        let server = format!(
            "location /never    {{ {limit_prefix}=$arg_cost; empty_gif; }}
             location /header   {{ {limit_prefix}=$arg_cost; empty_gif; add_header X-Own $origin_limit_status; }}
             location /redirect {{ {limit_prefix}=$arg_cost; try_files /none /never?$args; }}
             location /cost     {{ {limit_prefix}=$if_passed; empty_gif; }}
             location /log      {{ {limit_prefix}=$arg_cost; empty_gif; access_log logs/own.log own; }}"
        );
        let nginx = Store::Memory.build_config(&http, &server).start();
        for path in ["never", "header", "redirect", "cost", "log"] {
            for (cost, expected_usage) in [("30", 30), ("0", 30), ("", 430), ("500", 930)] {
                let response = nginx.get(&format!("/{path}?key={path}&cost={cost}"));
                assert_eq!(response.status, 200);
                wait_for_usage(&nginx, path, expected_usage);
            }
            assert_eq!(nginx.get(&format!("/{path}?key={path}")).status, 429);
        }
    }
}

#[test]
fn settles_gate_fetches_of_requests_and_subrequests() {
    let (backend, _) = start_cost_backend();
    let http = format!(
        "{QUOTA_ZONE} upstream gated {{ server @BACKEND@; origin_limit zone=z cost=400 settle=$upstream_http_x_cost; }}"
    );
    let server = "location / { proxy_pass http://gated; } location /page { ssi on; default_type text/html; }";
    for store in Store::create_all() {
        let ssi_page = r#"<!--# include virtual="/?key=b&cost=5" --><!--# include virtual="/?key=b&cost=60" -->"#;
        let config = store
            .build_config(&http, server)
            .file("html/page", ssi_page);
        let nginx = config.set("BACKEND", backend.addr()).start();
        assert_eq!(nginx.get("/?key=a&cost=900").status, 200);
        wait_for_usage(&nginx, "a", 900);
        assert_eq!(nginx.get("/?key=a&cost=1").status, 503);
        assert_eq!(nginx.get("/page").text(), "okok");
        wait_for_usage(&nginx, "b", 65);
    }
}

#[test]
fn syncs_cost_settled_during_outage_to_redis() {
    let (backend, _) = start_cost_backend();
    let store = Store::Redis(Redis::start());
    let Store::Redis(redis) = &store else {
        unreachable!()
    };
    let http = format!(
        "origin_limit_redis quick {} timeout=200ms; {}",
        redis.url(),
        QUOTA_ZONE.replace("@STORE@", "redis=quick")
    );
    let config = Store::Memory
        .build_config(&http, PROXY_LOCATION)
        .set("BACKEND", backend.addr());
    let nginx = config.clone().start();
    wait_until("the node to register in Redis", || {
        nginx
            .get("/metrics")
            .text()
            .contains("redis_nodes{redis=\"quick\"} 1")
    });
    redis.suspend();
    for target in ["/?key=more&cost=5000", "/?key=less&cost=10"] {
        assert_eq!(nginx.get(target).status, 200);
    }
    assert_eq!(nginx.get("/?key=more").status, 429);
    redis.resume();
    let other_node = config.start();
    wait_for_usage(&other_node, "more", 5000);
    wait_for_usage(&other_node, "less", 10);
}

#[test]
fn rejects_invalid_settle_parameter() {
    for (zone, limit, expected_message) in [
        ("concurrency=5", "settle=$status", "concurrency="),
        ("quota=5r/s", "settle=3", "settle=$"),
    ] {
        let zone = format!("origin_limit_zone $arg_key zone=z:1m {zone};");
        let check = Store::Memory
            .build_config(&zone, &format!("origin_limit zone=z {limit};"))
            .check();
        assert!(
            !check.ok && check.output.contains(expected_message),
            "{}",
            check.output
        );
    }
}
