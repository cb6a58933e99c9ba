//! Quotas, rates and concurrency limits on TCP connections.

use std::net::Shutdown;
use std::time::{Duration, Instant};

use serde_json::json;
use testbed::{Backend, Connection, Request, run_concurrently, wait_for};

use super::*;
use crate::bans::call_api;

const QUOTA: &str = "origin_limit_zone $origin_limit_addr zone=api:1m quota=3r/h";

#[testbed::requires(stream)]
#[test]
fn quota_counts_connections_per_address() {
    let config = build_config(
        &format!("{QUOTA};"),
        "origin_limit zone=api; origin_limit_log_level warn;",
    );
    let nginx = config
        .set("LOGGED", "$origin_limit_remaining $origin_limit_addr")
        .start();
    assert_eq!(count_admitted(&nginx, 4), 3);
    assert!(is_admitted_from([127, 0, 0, 2], nginx.addr()));
    let expected = [
        "200 PASSED api 2 127.0.0.1",
        "200 PASSED api 1 127.0.0.1",
        "200 PASSED api 0 127.0.0.1",
        "503 REJECTED api 0 127.0.0.1",
        "200 PASSED api 2 127.0.0.2",
    ];
    assert_eq!(wait_for_access_log(&nginx, 5), expected);
    let line = nginx.wait_for_log("limiting connections by zone \"api\"");
    assert!(
        line.contains("[warn]") && line.contains("client: 127.0.0.1"),
        "{line}"
    );
}

#[testbed::requires(stream)]
#[test]
fn workers_admit_exactly_the_tighter_quota_and_charge_no_refusal() {
    let nginx = build_custom_config(
        "origin_limit_zone $binary_remote_addr zone=api:1m quota=500r/h;
         origin_limit_zone $server_port:$protocol zone=total:1m quota=100r/h;",
        "listen @ADDR@ reuseport; return hello; origin_limit zone=api; origin_limit zone=total;",
    )
    .workers(3)
    .start();
    let counts = run_concurrently(6, |_| count_admitted(&nginx, 40));
    assert_eq!(counts.iter().sum::<usize>(), 100);
    assert_eq!(
        call_api(&nginx, "lookup", json!({"key": "127.0.0.1"}))["used"],
        100
    );
}

#[testbed::requires(stream)]
#[test]
fn rate_delays_a_connection_and_keeps_its_data() {
    let backend = Backend::start_ok();
    let nginx = build_custom_config(
        "origin_limit_zone $remote_addr zone=api:1m rate=5r/s;",
        "listen @ADDR@; origin_limit zone=api burst=10; proxy_pass @BACKEND@; proxy_half_close on;",
    )
    .set("BACKEND", backend.addr())
    .start();
    let start = Instant::now();
    let connections = [(); 3].map(|()| {
        let mut connection = nginx.connect();
        connection.write(&Request::get("/"));
        connection
            .stream()
            .get_ref()
            .shutdown(Shutdown::Write)
            .unwrap();
        connection
    });
    for mut connection in connections {
        assert_eq!(connection.read().status, 200);
    }
    assert!(start.elapsed() >= Duration::from_millis(390));
}

#[testbed::requires(stream)]
#[test]
fn shutdown_timeout_ends_a_delayed_connection() {
    let zone = "origin_limit_zone $remote_addr zone=api:1m rate=1r/h;";
    let config = build_config(zone, "origin_limit zone=api burst=5;");
    let mut nginx = config.main("worker_shutdown_timeout 50ms;").start();
    assert_eq!(count_admitted(&nginx, 1), 1);
    let delayed_connection = nginx.connect();
    nginx.wait_for_log("delaying connection by zone \"api\"");
    nginx.quit();
    assert_eq!(read_to_end(delayed_connection), "");
    assert_eq!(wait_for_access_log(&nginx, 2)[1], "200 DELAYED api");
}

#[testbed::requires(stream)]
#[test]
fn concurrency_counts_open_connections_across_a_reload() {
    let backend = Backend::start_ok();
    let nginx = build_custom_config(
        "origin_limit_zone $remote_addr zone=api:1m concurrency=2;",
        "listen @ADDR@; origin_limit zone=api; proxy_pass @BACKEND@;",
    )
    .set("BACKEND", backend.addr())
    .start();
    let first = try_open_proxied(nginx.addr()).unwrap();
    nginx.reload();
    let _second = try_open_proxied(nginx.addr()).unwrap();
    assert!(try_open_proxied(nginx.addr()).is_none());
    first.abort();
    let _third = wait_for("a released slot", || try_open_proxied(nginx.addr()));
    assert!(try_open_proxied(nginx.addr()).is_none());
}

#[testbed::requires(stream)]
#[test]
fn key_is_the_address_from_the_proxy_protocol() {
    let nginx = build_custom_config(
        "origin_limit_key $network address ipv4=24;
         origin_limit_zone $network zone=api:1m quota=1r/h;",
        "listen @ADDR@ proxy_protocol; set_real_ip_from 127.0.0.1; origin_limit zone=api; return $network;",
    )
    .start();
    let connect_as = |header: &str| {
        let mut connection = nginx.connect();
        write_bytes(
            &mut connection,
            format!("PROXY {header} 1 2\r\n").as_bytes(),
        );
        read_to_end(connection)
    };
    assert_eq!(connect_as("TCP4 192.0.2.1 192.0.2.9"), "192.0.2.0/24");
    assert_eq!(connect_as("TCP4 192.0.2.2 192.0.2.9"), "");
    assert_eq!(connect_as("TCP6 2001:db8::1 2001:db8::9"), "2001:db8::/64");
    assert_eq!(connect_as("TCP6 2001:db8::2 2001:db8::9"), "");
}

#[testbed::requires(stream)]
#[test]
fn dry_run_and_bypass_refuse_nothing() {
    for (directives, last_line) in [
        ("origin_limit zone=api dry_run;", "200 REJECTED_DRY_RUN api"),
        (
            "origin_limit zone=api; origin_limit_dry_run on;",
            "200 REJECTED_DRY_RUN api",
        ),
        (
            "origin_limit zone=api; origin_limit_bypass 0 $remote_port;",
            "200 - -",
        ),
        ("origin_limit off;", "200 - -"),
    ] {
        let nginx = build_config(&format!("{QUOTA}; origin_limit zone=api;"), directives).start();
        assert_eq!(count_admitted(&nginx, 4), 4, "{directives}");
        assert_eq!(wait_for_access_log(&nginx, 4)[3], last_line, "{directives}");
    }
}

#[testbed::requires(stream)]
#[test]
fn plans_costs_and_labels_read_stream_variables() {
    let nginx = build_config(
        "geo $plan { default 4; 127.0.0.2 unlimited; }
         map $remote_addr $name { ~^127\\.(.*) host-$1; }
         origin_limit_zone $remote_addr zone=api:1m quota=$plan default=1 window=1h label=$name ban=1h;",
        "set $cost 2; origin_limit zone=api cost=$cost;",
    )
    .start();
    assert_eq!(count_admitted(&nginx, 3), 2);
    assert!((0..3).all(|_| is_admitted_from([127, 0, 0, 2], nginx.addr())));
    assert!(
        call_api(&nginx, "bans", json!({}))
            .to_string()
            .contains("host-0.0.1")
    );
}

#[testbed::requires(stream)]
#[test]
fn settle_charges_the_bytes_of_a_session() {
    let zone = "origin_limit_zone $remote_addr zone=api:1m quota=12 period=month;";
    let nginx = build_config(zone, "origin_limit zone=api settle=$bytes_sent;").start();
    assert_eq!(count_admitted(&nginx, 5), 3);
    assert_eq!(
        call_api(&nginx, "lookup", json!({"key": "127.0.0.1"}))["used"],
        15
    );
}

#[testbed::requires(stream)]
#[test]
fn empty_key_is_skipped_or_refused() {
    for (action, admitted_count) in [("skip", 2), ("reject", 0)] {
        let zone = format!(
            "origin_limit_zone $proxy_protocol_addr zone=api:1m quota=1r/h empty_key={action};"
        );
        let nginx = build_config(&zone, "origin_limit zone=api;").start();
        assert_eq!(count_admitted(&nginx, 2), admitted_count);
        let metrics = Connection::open(nginx.addr2())
            .send(&Request::get("/metrics"))
            .text();
        assert!(
            metrics.contains("empty_keys_total{zone=\"api\"} 2"),
            "{metrics}"
        );
    }
}

#[testbed::requires(stream)]
#[test]
fn recipe_limits_open_connections_and_bans_a_flood() {
    let backend = Backend::start_ok();
    let nginx = Config::from_example("stream/tcp-service.conf", backend.addr()).start();
    let mut connections = Vec::from_iter((0..11).filter_map(|_| try_open_proxied(nginx.addr())));
    assert_eq!(connections.len(), 10);
    connections.clear();
    testbed::wait_until("a ban", || {
        try_open_proxied(nginx.addr());
        !nginx
            .find_log_lines("banned a key of zone \"tcp_attempts\"")
            .is_empty()
    });
    assert_eq!(backend.request_count(), 30);
}
