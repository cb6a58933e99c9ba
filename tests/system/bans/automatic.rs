//! Automatic bans with `ban=` and `ban_max=`.

use testbed::redis::Redis;
use testbed::{Backend, BackendResponse, wait_until};

use super::*;

#[test]
fn escalates_ban_duration_and_reports_accurate_retry_after() {
    for limit in ["quota=1 window=5s", "rate=12r/m"] {
        let clock = FakeClock::create_frozen();
        let config = build_site_config(&format!("{limit} tier=origin ban=1m ban_max=3m"));
        let nginx = config.workers(2).clock(&clock).start();
        for (idle_seconds, ban_seconds) in [(0, 60), (0, 120), (170, 180), (0, 180), (181, 60)] {
            clock.advance(idle_seconds * SECOND);
            assert_eq!(send_requests(&nginx, "a", 1), [200], "{limit}");
            let rejection = nginx.get("/?key=a");
            let headers = ["Retry-After", "X-RateLimit-Reset", "X-RateLimit-Remaining"];
            assert_eq!(
                headers.map(|name| rejection.parse_integer_header(name)),
                [ban_seconds, ban_seconds, 0]
            );
            clock.advance((ban_seconds as u32 - 1) * SECOND);
            assert_eq!(get_retry_after(&nginx, "a"), 1);
            assert_eq!(send_requests(&nginx, "b", 1), [200]);
            clock.advance(SECOND);
        }
        let metric_names = [
            "automatic_bans_total",
            "banned_total",
            "rejected_total",
            "bans",
        ];
        assert_eq!(
            metric_names.map(|name| get_metric(&nginx, name)),
            [5.0, 5.0, 10.0, 0.0]
        );
        assert_eq!(nginx.find_log_lines("banned a key").len(), 5);
    }
}

#[test]
fn extends_retry_after_to_window_longer_than_ban() {
    let clock = FakeClock::create_frozen();
    let nginx = build_site_config("quota=1 window=1h tier=origin ban=10s")
        .clock(&clock)
        .start();
    send_requests(&nginx, "a", 1);
    assert_eq!([(); 2].map(|()| get_retry_after(&nginx, "a")), [3_600; 2]);
    assert_eq!(list_bans(&nginx)[0]["expires_ms"], 10_000);
    clock.advance(3_600 * SECOND);
    assert_eq!(send_requests(&nginx, "a", 1), [200]);
}

#[test]
fn bans_only_in_rejecting_zone_and_charges_no_other_zone() {
    let nginx = build_custom_site_config(
        "origin_limit_zone $arg_key zone=other:1m quota=2r/h;",
        "quota=3r/h ban=1h",
        "location /both { origin_limit zone=api; origin_limit zone=other; empty_gif; }",
    )
    .start();
    assert_eq!(
        nginx.collect_statuses(&Request::get("/both?key=a"), 4),
        [200, 200, 429, 429]
    );
    assert!(list_bans(&nginx).is_empty());
    assert_eq!(send_requests(&nginx, "b", 4), [200, 200, 200, 429]);
    call_api(&nginx, "reset", json!({"key": "b"}));
    assert_eq!(nginx.get("/both?key=b").status, 429);
    assert_eq!(
        call_api(&nginx, "lookup", json!({"zone": "other", "key": "b"}))["used"],
        0
    );
}

#[test]
fn does_not_ban_on_dry_run_or_cost_above_limit() {
    let nginx = build_custom_site_config(
        "",
        "quota=2r/h ban=1h",
        "location /dry  { origin_limit zone=api; origin_limit_dry_run on; empty_gif; }
         location /cost { origin_limit zone=api cost=$arg_cost; empty_gif; }",
    )
    .start();
    assert_eq!(
        nginx.collect_statuses(&Request::get("/dry?key=a"), 4),
        [200; 4]
    );
    assert_eq!(nginx.get("/cost?key=b&cost=3").status, 429);
    assert!(list_bans(&nginx).is_empty());
    assert_eq!(send_requests(&nginx, "a", 1), [429]);
    assert_eq!(list_bans(&nginx).len(), 1);
    assert_eq!(nginx.get("/dry?key=a").status, 200);
}

#[test]
fn bans_on_settled_failures_but_not_on_reservations() {
    let redis = Redis::start();
    for (redis_parameter, node_count) in [("", 1), ("redis=main", 2)] {
        let ((blocking_backend, latch), failing_backend) = (
            Backend::start_blocking(),
            Backend::start(|_| BackendResponse::status(401)),
        );
        let config = build_custom_site_config(
            &format!(
                "origin_limit_redis main {} timeout=5s; map $status $failed {{ 401 1; default 0; }}",
                redis.url()
            ),
            &format!("quota=3 window=15m ban=1h {redis_parameter}"),
            &format!(
                "location /hold {{ origin_limit zone=api settle=$failed; proxy_pass http://{}; }}
                 location /fail {{ origin_limit zone=api settle=$failed; proxy_pass http://{}; }}",
                blocking_backend.addr(),
                failing_backend.addr()
            ),
        );
        let nodes: Vec<_> = (0..node_count).map(|_| config.clone().start()).collect();
        let (first_node, last_node) = (&nodes[0], &nodes[node_count - 1]);
        let wait_for_usage = |expected_usage| {
            wait_until("the settlement", || {
                call_api(last_node, "lookup", json!({"key": "a"}))["used"] == expected_usage
            })
        };
        // The second iteration verifies that `unban` also cleared the settled failure count.
        for _ in 0..2 {
            latch.close();
            assert_eq!(first_node.get("/fail?key=a").status, 401);
            let mut logins = [(); 2].map(|()| first_node.connect());
            logins
                .iter_mut()
                .for_each(|login| login.write(&Request::get("/hold?key=a")));
            wait_until("two reservations", || {
                blocking_backend.in_flight_count() == 2
            });
            for path in ["/fail?key=a", "/?key=a"] {
                assert!(
                    last_node.get(path).parse_integer_header("Retry-After") < 1_000,
                    "{redis_parameter}"
                );
            }
            assert!(list_bans(last_node).is_empty());
            latch.open();
            assert_eq!(logins.map(|mut login| login.read().status), [200; 2]);
            wait_for_usage(1);

            wait_until("a second failure", || {
                first_node.get("/fail?key=a").status == 401
            });
            wait_until("a non-refundable request", || {
                first_node.get("/?key=a").status == 200
            });
            wait_until("the ban", || {
                last_node
                    .get("/fail?key=a")
                    .parse_integer_header("Retry-After")
                    > 3_500
            });
            wait_until("the ban to propagate", || list_bans(first_node).len() == 1);
            call_api(first_node, "unban", json!({"key": "a"}));
            wait_until("the ban to be removed", || list_bans(last_node).is_empty());
        }
    }
}

#[test]
fn bans_in_concurrency_zone() {
    let (backend, latch) = Backend::start_blocking();
    let server = format!(
        "location /hold {{ origin_limit zone=api; proxy_pass http://{}; }}",
        backend.addr()
    );
    let nginx = build_custom_site_config("", "concurrency=1 tier=origin ban=1h", &server).start();
    let mut slot_holder = nginx.connect();
    slot_holder.write(&Request::get("/hold?key=a"));
    wait_until("the slot to be held", || backend.in_flight_count() == 1);
    assert_eq!(get_retry_after(&nginx, "a"), 3_600);
    latch.open();
    assert_eq!(slot_holder.read().status, 200);
    assert_eq!(send_requests(&nginx, "a", 1), [429]);
    assert_eq!(
        call_api(&nginx, "unban", json!({"key": "a"}))["lifted"],
        true
    );
    assert_eq!(send_requests(&nginx, "a", 2), [200, 200]);
}

#[test]
fn reports_invalid_ban_parameters() {
    for (parameters, expected_message) in [
        ("ban_max=1h", "needs ban="),
        ("ban=2h ban_max=1h", "ban_max="),
        ("ban=0", "ban=0"),
        ("ban=400d", "ban=400d"),
        ("label=", "label="),
        ("label=$no_such_variable", "no_such_variable"),
    ] {
        let check = build_site_config(&format!("quota=1r/s {parameters}")).check();
        assert!(
            !check.ok && check.output.contains(expected_message),
            "{parameters}: {}",
            check.output
        );
    }
}

#[test]
fn counts_reservation_of_retried_fetch_towards_ban() {
    let (failing_backend, healthy_backend) = (
        Backend::start(|_| BackendResponse::status(502)),
        Backend::start_ok(),
    );
    let upstream = format!(
        "upstream gated {{ server {} max_fails=0; server {} backup; origin_limit zone=api settle=$arg_cost; }}",
        failing_backend.addr(),
        healthy_backend.addr()
    );
    let server = "location /fetch { proxy_pass http://gated; proxy_next_upstream http_502; }";
    let nginx = build_custom_site_config(&upstream, "quota=2r/m ban=1h", server).start();
    assert_eq!(nginx.get("/fetch?key=a&cost=1").status, 200);
    assert_eq!(call_api(&nginx, "lookup", json!({"key": "a"}))["used"], 2);
    assert!(get_retry_after(&nginx, "a") >= 3_600);
}

#[test]
fn does_not_ban_on_charges_that_gate_can_refund() {
    let (backend, latch) = Backend::start_blocking();
    let http = format!(
        "origin_limit_zone $proxy_host zone=cap:64k concurrency=1;
         upstream gated {{ server {}; origin_limit zone=cap; origin_limit_queue 9 timeout=1m; }}",
        backend.addr()
    );
    let location = "location /hold { origin_limit zone=api; proxy_pass http://gated; }";
    let nginx = build_custom_site_config(&http, "quota=2r/d tier=origin ban=30d", location).start();
    let mut connections = [(); 2].map(|()| nginx.connect());
    for connection in &mut connections {
        connection.write(&Request::get("/hold?key=a"));
    }
    wait_until("both to be charged", || {
        call_api(&nginx, "lookup", json!({"key": "a"}))["used"] == 2
    });
    // The gate can still reject and refund the queued request, so this rejection starts no ban.
    assert_eq!(send_requests(&nginx, "a", 1), [429]);
    assert!(list_bans(&nginx).is_empty());
    latch.open();
    assert_eq!(
        connections.map(|mut connection| connection.read().status),
        [200; 2]
    );
    assert!(get_retry_after(&nginx, "a") > 29 * 86_400);
}
