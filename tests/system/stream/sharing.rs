//! Zones that `stream` shares with `http`, with the API, and with other nodes.

use std::time::Duration;

use serde_json::json;
use testbed::redis::{Proxy, Redis};
use testbed::{Backend, Request, run_concurrently};

use super::*;
use crate::bans::call_api;

const HTTP_SITE: &str = "
    server { listen @ADDR3@; location / { origin_limit zone=api; empty_gif; } }
    server {
        listen @ADDR2@;
        location = /status  { origin_limit_api write=on; }
        location = /metrics { origin_limit_metrics; }
    }";

/// Returns the configuration with `http` first, and that with `stream` first.
fn build_both_orders(http_declarations: &str, stream_declarations: &str) -> [Config; 2] {
    let config = Config::new(format!("{http_declarations} {HTTP_SITE}"));
    let stream = format!(
        "{stream_declarations} server {{ listen @ADDR@; origin_limit zone=api; return hello; }}"
    );
    [
        config.clone().stream(&stream),
        config.main(&format!("stream {{ {stream} }}")),
    ]
}

fn get_http_status(nginx: &Nginx) -> u16 {
    Connection::open(nginx.addr3())
        .send(&Request::get("/"))
        .status
}

#[testbed::requires(stream)]
#[test]
fn one_name_is_one_zone_in_either_block_order() {
    let redis = Redis::start();
    let declarations = format!(
        "origin_limit_redis main {} timeout=10s;
         origin_limit_zone $origin_limit_addr zone=api:1m quota=4r/h tier=origin @STORAGE@;",
        redis.url()
    );
    for storage in ["state=api.state", "redis=main"] {
        for config in build_both_orders(&declarations, &declarations) {
            redis.run_command("FLUSHALL");
            let nginx = config.set("STORAGE", storage).start();
            assert_eq!(
                (count_admitted(&nginx, 2), get_http_status(&nginx)),
                (2, 200)
            );
            nginx.reload();
            assert_eq!(
                (count_admitted(&nginx, 2), get_http_status(&nginx)),
                (1, 429)
            );
            let metrics = Connection::open(nginx.addr2())
                .send(&Request::get("/metrics"))
                .text();
            for sample in [
                r#"allowed_total{zone="api",tier="origin"} 4"#,
                r#"limiter_rejected_total{zone="api",tier="origin"} 2"#,
            ] {
                assert_eq!(metrics.matches(sample).count(), 1, "{metrics}");
            }
        }
    }
}

#[testbed::requires(stream)]
#[test]
fn ban_from_either_block_or_the_api_covers_both() {
    let zone = "origin_limit_zone $binary_remote_addr zone=api:1m quota=2r/h ban=2h;";
    let [config, _] = build_both_orders(zone, zone);
    let nginx = config.start();
    let query = json!({"key": "127.0.0.1"});
    assert_eq!(count_admitted(&nginx, 3), 2);
    let response = Connection::open(nginx.addr3()).send(&Request::get("/"));
    assert!(response.parse_integer_header("Retry-After") > 7000);
    call_api(&nginx, "unban", query.clone());
    assert_eq!(count_admitted(&nginx, 1), 1);
    call_api(&nginx, "ban", json!({"key": "127.0.0.2", "for": "1m"}));
    assert!(!is_admitted_from([127, 0, 0, 2], nginx.addr()));
}

#[testbed::requires(stream)]
#[test]
fn different_declarations_of_one_name_are_rejected() {
    let declarations = "origin_limit_key $key address; origin_limit_redis main redis://@ADDR3@;
        origin_limit_zone $key zone=api:1m quota=4r/h state=api.state;";
    for (old, new, message) in [
        ("4r/h", "5r/h", "zone \"api\" is declared differently"),
        (
            "address;",
            "address ipv4=24;",
            "zone \"api\" is declared differently",
        ),
        ("@ADDR3@", "@ADDR3@/1", "\"main\" is declared differently"),
        (
            "state;",
            "state; origin_limit_zone a zone=b:1m quota=1r/h state=api.state;",
            "has state=",
        ),
    ] {
        for config in build_both_orders(declarations, &declarations.replace(old, new)) {
            let check = config.check();
            assert!(
                !check.ok && check.output.contains(message),
                "{}",
                check.output
            );
        }
    }
}

#[testbed::requires(stream)]
#[test]
fn fleet_shares_a_quota_and_concurrency_slots() {
    let (redis, backend) = (Redis::start(), Backend::start_ok());
    let config = build_config(
        "origin_limit_redis main @REDIS@ timeout=10s;
         origin_limit_zone $remote_addr zone=api:1m quota=30r/h redis=main slack=0;
         origin_limit_zone $remote_addr zone=open:1m concurrency=1 redis=main;
         server { listen @ADDR3@; origin_limit zone=open; proxy_pass @BACKEND@; }",
        "origin_limit zone=api;",
    );
    let config = config
        .set("REDIS", redis.url())
        .set("BACKEND", backend.addr());
    let nodes = [config.clone().start(), config.without_http().start()];
    let counts = run_concurrently(4, |index| count_admitted(&nodes[index % 2], 15));
    assert_eq!(counts.iter().sum::<usize>(), 30);

    let connection = try_open_proxied(nodes[0].addr3()).unwrap();
    assert!(try_open_proxied(nodes[1].addr3()).is_none());
    drop(connection);
    wait_for("a released slot", || try_open_proxied(nodes[1].addr3()));
}

#[testbed::requires(stream)]
#[test]
fn fallback_decides_when_redis_does_not_answer() {
    let redis = Redis::start();
    let proxy = Proxy::start(redis.addr());
    proxy.set_round_trip_time(Duration::from_secs(20));
    let nginx = build_config(
        "origin_limit_redis main @REDIS@ timeout=50ms;
         origin_limit_zone $remote_addr zone=api:1m quota=2r/h redis=main slack=0;",
        "origin_limit zone=api;",
    )
    .set("REDIS", proxy.url())
    .set("LOGGED", "$origin_limit_source")
    .start();
    assert_eq!(count_admitted(&nginx, 1), 1);
    assert_eq!(wait_for_access_log(&nginx, 1), ["200 PASSED api fallback"]);
}
