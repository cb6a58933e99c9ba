//! With Redis up, a fleet is as exact as one node.

use std::collections::HashSet;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use testbed::redis::{Proxy, Redis};
use testbed::{Config, Request, run_concurrently, wait_until};

use super::nodes::{
    LONG_TIMEOUT, build_api_config, build_keyed_request, build_node_config, count_admitted,
    format_redis_with_long_timeout, get_source, wait_for_remaining,
};

#[test]
fn admits_exact_quota_on_three_nodes() {
    let redis = Redis::start();
    let nodes = [(); 3].map(|()| {
        build_api_config(&format_redis_with_long_timeout(&redis), "quota=100r/h")
            .workers(2)
            .start()
    });
    let responses = run_concurrently(30, |client| {
        nodes[client % 3]
            .connect()
            .send_pipelined(&vec![build_keyed_request("secret-key"); 20])
    });
    let admitted_requests = Vec::from_iter(
        responses
            .iter()
            .flatten()
            .filter(|response| response.status == 200),
    );
    assert_eq!(admitted_requests.len(), 100);
    let remaining: HashSet<_> = admitted_requests
        .iter()
        .map(|response| response.parse_integer_header("x-ratelimit-remaining"))
        .collect();
    assert_eq!(remaining, (0..100).collect());
    assert!(
        responses
            .iter()
            .flatten()
            .all(|response| get_source(response) == "redis")
    );

    let names = redis.list_keys("origin_limit:v1:api:*");
    assert_eq!(names.len(), 1);
    assert!(!names[0].contains("secret") && !nodes[0].read_error_log().contains("unavailable"));
}

#[test]
fn sends_same_headers_as_local_zone() {
    let redis = Redis::start();
    for (limit, apply) in [("quota=3r/h", ""), ("rate=1r/h", "burst=2 nodelay")] {
        let headers = |sharing: &str| {
            let zone =
                format!("origin_limit_zone $arg_key zone=api:1m tier=origin {limit} {sharing};");
            let nginx = build_node_config(
                &format_redis_with_long_timeout(&redis),
                &zone,
                &format!("origin_limit zone=api {apply};"),
            )
            .start();
            let responses = nginx
                .connect()
                .send_pipelined(&vec![build_keyed_request("a"); 5]);
            Vec::from_iter(responses.iter().map(|response| {
                let number = |name| {
                    response
                        .header(name)
                        .map(|text| text.parse::<u64>().unwrap())
                };
                let minutes = ["x-ratelimit-reset", "retry-after"]
                    .map(|name| number(name).map(|seconds| seconds.div_ceil(60)));
                (
                    response.status,
                    number("x-ratelimit-limit"),
                    number("x-ratelimit-remaining"),
                    minutes,
                )
            }))
        };
        let shared = headers("redis=main");
        assert_eq!(shared, headers(""));
        assert_eq!(shared[4], (429, Some(3), Some(0), [Some(60); 2]));
    }
}

#[test]
fn admits_after_retry_after() {
    let redis = Redis::start();
    let nodes = [(); 2].map(|()| {
        build_api_config(&format_redis_with_long_timeout(&redis), "quota=2 window=2s").start()
    });
    let refusal = (0..)
        .map(|_| nodes[0].send(&build_keyed_request("a")))
        .find(|response| response.status == 429)
        .unwrap();
    sleep(Duration::from_secs(
        refusal.parse_integer_header("retry-after"),
    ));
    assert_eq!(nodes[0].send(&build_keyed_request("a")).status, 200);
}

#[test]
fn plans_costs_and_derived_edges_are_shared() {
    let redis = Redis::start();
    let zones = "origin_limit_zone $arg_key zone=api:1m tier=origin redis=main quota=$arg_plan default=10 window=1h;
                 origin_limit_zone $arg_ip zone=shield:1m guards=2r/h keys_per_ip=2 redis=main;";
    let limits = "origin_limit zone=shield; origin_limit zone=api cost=$arg_cost;";
    let nodes = [(); 2].map(|()| {
        build_node_config(&format_redis_with_long_timeout(&redis), zones, limits).start()
    });
    assert_eq!(
        count_admitted(&nodes, &build_keyed_request("a&cost=3"), 6),
        3
    );
    assert_eq!(count_admitted(&nodes, &build_keyed_request("a"), 6), 1);
    assert_eq!(
        count_admitted(&nodes, &build_keyed_request("a&plan=14"), 6),
        4
    );
    assert_eq!(
        count_admitted(&nodes, &build_keyed_request("a&plan=unlimited"), 6),
        6
    );
    assert_eq!(
        count_admitted(&nodes, &build_keyed_request("b&plan=0"), 6),
        0
    );
    assert_eq!(count_admitted(&nodes, &Request::get("/?ip=1"), 12), 8);
}

#[test]
fn rejection_refunds_other_zones() {
    let redis = Redis::start();
    let zones = "origin_limit_zone $arg_key zone=api:1m tier=origin quota=10r/h redis=main;
                 origin_limit_zone $arg_team zone=team:1m tier=origin quota=2r/h redis=main;
                 origin_limit_zone $arg_local zone=local:1m tier=origin quota=3r/h;";
    let limits =
        "origin_limit zone=local; origin_limit zone=api cost=$arg_cost; origin_limit zone=team;";
    let nodes = [build_node_config(&format_redis_with_long_timeout(&redis), zones, limits).start()];

    assert_eq!(
        count_admitted(&nodes, &build_keyed_request("a&team=t&local=l"), 6),
        2
    );
    wait_for_remaining(&nodes[0], "a", 8);
    let admitted_requests = run_concurrently(6, |_| {
        count_admitted(&nodes, &build_keyed_request("a&local=l"), 1)
    });
    assert_eq!(admitted_requests.iter().sum::<usize>(), 1);
    wait_for_remaining(&nodes[0], "a", 7);
}

/// The zones of paid-api.conf, with fixed plans.
#[test]
fn checks_three_zones_in_one_round_trip() {
    let redis = Redis::start();
    let zones = "origin_limit_zone $arg_key zone=second:1m rate=5r/s tier=origin redis=main;
                 origin_limit_zone $arg_key zone=minute:1m quota=60 window=1m tier=origin redis=main;
                 origin_limit_zone $arg_key zone=month:1m quota=1000 period=month tier=origin redis=main;
                 origin_limit_zone $remote_addr zone=shield:1m quota=4000r/m;
                 map $status $billed { ~^5 0; default ''; }";
    let limits = "origin_limit zone=shield;
                  origin_limit zone=second burst=5 nodelay;
                  origin_limit zone=minute;
                  origin_limit zone=month settle=$billed;";
    let nginx = build_node_config(&format_redis_with_long_timeout(&redis), zones, limits).start();
    assert_eq!(
        get_source(&nginx.send(&build_keyed_request("warm-up"))),
        "redis"
    );
    // Each kind of zone has its own script, and Redis reads all three commands at once.
    let count_reads = || redis.get_info_field("total_reads_processed:");
    let (started, reads_before) = (Instant::now(), count_reads());
    assert!((0..100).all(|key| nginx.send(&build_keyed_request(key)).status == 200));
    let read_count = count_reads() - reads_before;
    let max_other_reads = 10 + started.elapsed().as_millis() as u64 / 125;
    assert!(
        (100..=100 + max_other_reads).contains(&read_count),
        "{read_count}"
    );
    assert_eq!(redis.list_keys("origin_limit:v1:m*").len(), 2 * 101);
}

#[test]
fn isolates_prefixes() {
    let redis = Redis::start();
    let nodes = ["one", "two"].map(|prefix| {
        build_api_config(
            &format!("{} prefix={prefix}", format_redis_with_long_timeout(&redis)),
            "quota=2r/h",
        )
        .start()
    });
    assert_eq!(count_admitted(&nodes, &build_keyed_request("a"), 8), 4);
    assert!(
        redis
            .list_keys("*")
            .iter()
            .all(|name| name.starts_with("one:v1:") || name.starts_with("two:v1:"))
    );
}

#[test]
fn caches_rejections_of_exhausted_key() {
    let redis = Redis::start();
    let nodes = [build_api_config(&format_redis_with_long_timeout(&redis), "quota=5r/h").start()];
    assert_eq!(count_admitted(&nodes, &build_keyed_request("a"), 6), 5);
    let (calls, started) = (redis.count_script_calls(), Instant::now());
    let mut connection = nodes[0].connect();
    assert!((0..2000).all(|_| connection.send(&build_keyed_request("a")).status == 429));
    // The first few are confirmed. Each second then has one confirmation, one heartbeat and one
    // read of the policy log.
    assert!(redis.count_script_calls() - calls <= 9 + 3 * started.elapsed().as_secs());
}

#[test]
fn enforces_rate_on_two_overloaded_nodes() {
    let redis = Redis::start();
    let zone = "origin_limit_zone $arg_key zone=api:1m rate=500r/s redis=main;";
    let nodes = [(); 2].map(|()| {
        build_node_config(
            &format_redis_with_long_timeout(&redis),
            zone,
            "origin_limit zone=api burst=250 nodelay;",
        )
        .start()
    });
    let started = Instant::now();
    let admitted_requests = run_concurrently(8, |client| {
        let mut connection = nodes[client % 2].connect();
        let sleep_until_due = |index: &u32| {
            sleep(
                (started + *index * Duration::from_millis(10))
                    .saturating_duration_since(Instant::now()),
            )
        };
        (0..300)
            .inspect(sleep_until_due)
            .filter(|_| connection.send(&build_keyed_request("a")).status == 200)
            .count()
    });
    let (admitted_requests, elapsed) = (
        admitted_requests.iter().sum::<usize>() as f64,
        started.elapsed().as_secs_f64(),
    );
    assert!(
        (1400.0..=500.0 * elapsed + 252.0).contains(&admitted_requests),
        "{admitted_requests} in {elapsed} s"
    );
}

#[test]
fn ignores_node_clock_skew() {
    let redis = Redis::start();
    let library = format!(
        "/usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1",
        std::env::consts::ARCH
    );
    assert!(Path::new(&library).exists(), "faketime is installed");
    let config = || build_api_config(&format_redis_with_long_timeout(&redis), "quota=10r/m");
    let skewed = |config: Config| config.env("LD_PRELOAD", &library).env("FAKETIME", "+90s");
    let nodes = [config().start(), skewed(config()).start()];
    let dates = nodes
        .each_ref()
        .map(|node| node.get("/probe").header("date").unwrap()[..22].to_owned());
    assert_ne!(dates[0], dates[1]);
    assert_eq!(count_admitted(&nodes, &build_keyed_request("a"), 30), 10);
}

#[test]
fn slack_avoids_calls_and_flushes_on_exit() {
    let redis = Redis::start();
    let proxy = Proxy::start(redis.addr());
    proxy.set_round_trip_time(Duration::from_millis(5));
    let mut nginx = build_api_config(
        &format!("{} {LONG_TIMEOUT}", proxy.url()),
        "quota=100000r/h slack=10%",
    )
    .start();
    let mut connection = nginx.connect();
    assert!((0..2000).all(|_| connection.send(&build_keyed_request("a")).status == 200));
    assert!(
        redis.count_script_calls() < 200,
        "{} calls",
        redis.count_script_calls()
    );

    proxy.set_round_trip_time(Duration::ZERO);
    assert!((0..500).all(|_| connection.send(&build_keyed_request("b")).status == 200));
    drop(connection);
    nginx.quit();
    let other =
        build_api_config(&format_redis_with_long_timeout(&redis), "quota=100000r/h").start();
    wait_for_remaining(&other, "a", 98_000);
    wait_for_remaining(&other, "b", 99_500);
}

#[test]
fn keys_expire_with_their_usage() {
    let redis = Redis::start();
    let zones = "origin_limit_zone $arg_key zone=a:1m quota=1 window=500ms redis=main;
                 origin_limit_zone $arg_key zone=b:1m rate=10r/s redis=main;";
    let nginx = build_node_config(
        &format_redis_with_long_timeout(&redis),
        zones,
        "origin_limit zone=a; origin_limit zone=b;",
    )
    .start();
    assert_eq!(get_source(&nginx.send(&build_keyed_request("a"))), "redis");
    wait_until("the keys to expire", || {
        redis.get_info_field("expired_keys:") == 3
    });
    assert_eq!(redis.list_keys("*:v1:[ab]:*"), [""; 0]);
}
