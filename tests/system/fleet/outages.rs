//! Real nodes during and after Redis outages.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::sleep;
use std::time::{Duration, Instant};

use testbed::redis::{Proxy, Redis};
use testbed::{Nginx, Port, run_concurrently, wait_until};

use super::nodes::{
    LONG_TIMEOUT, build_api_config, build_keyed_request, build_node_config, count_admitted,
    format_redis_with_long_timeout, get_source, wait_for_remaining, wait_for_source,
};

const OUTAGE_BEGAN_MESSAGE: &str = "origin_limit_redis \"main\" is unavailable";
const OUTAGE_ENDED_MESSAGE: &str = "origin_limit_redis \"main\" is back";

/// Waits for a heartbeat of each node after the last one has joined, which updates its node count.
fn wait_for_node_count(redis: &Redis, nodes: &[Nginx]) {
    nodes.iter().for_each(|node| wait_for_source(node, "redis"));
    let calls = redis.count_script_calls();
    wait_until("two rounds of heartbeats and policy reads", || {
        redis.count_script_calls() >= calls + 4 * nodes.len() as u64
    });
}

#[test]
fn starts_without_redis_and_applies_each_fallback() {
    let closed_port = Port::reserve();
    for (zone, apply, expected_admitted) in [
        ("quota=5r/h", "", 5),
        ("quota=5r/h fallback=auto", "", 5),
        ("quota=5r/h fallback=allow", "", 12),
        ("quota=5r/h fallback=deny", "", 0),
        ("quota=5r/h fallback=3r/h", "", 3),
        ("quota=5r/h fallback=1r/h fallback_burst=7", "", 8),
        ("rate=4r/h", "burst=7 nodelay", 8),
        ("rate=4r/h fallback=1r/h", "burst=7 nodelay", 2),
        (
            "rate=4r/h fallback=1r/h fallback_burst=3",
            "burst=7 nodelay",
            4,
        ),
    ] {
        let zones = format!("origin_limit_zone $arg_key zone=api:1m redis=main {zone};");
        let redis = format!("redis://{} {LONG_TIMEOUT}", closed_port.addr());
        let nodes = [
            build_node_config(&redis, &zones, &format!("origin_limit zone=api {apply};"))
                .workers(2)
                .start(),
        ];
        assert_eq!(
            count_admitted(&nodes, &build_keyed_request("a"), 12),
            expected_admitted,
            "{zone}"
        );
        assert_eq!(
            get_source(&nodes[0].send(&build_keyed_request("a"))),
            "fallback"
        );
        assert_eq!(
            nodes[0].find_log_lines(OUTAGE_BEGAN_MESSAGE).len(),
            1,
            "{zone}"
        );
    }
}

#[test]
fn applies_shares_and_restores_usage_after_empty_restart() {
    let mut redis = Redis::start();
    let nodes = [(); 3]
        .map(|()| build_api_config(&format_redis_with_long_timeout(&redis), "quota=30r/h").start());
    wait_for_node_count(&redis, &nodes);
    assert_eq!(
        count_admitted(&nodes[..1], &build_keyed_request("sticky"), 12),
        12
    );
    assert_eq!(count_admitted(&nodes, &build_keyed_request("quiet"), 6), 6);

    redis.kill();
    // The share is a third of the quota plus the node's usage before the outage.
    assert_eq!(
        count_admitted(&nodes[..1], &build_keyed_request("sticky"), 30),
        10
    );
    assert_eq!(
        count_admitted(&nodes, &build_keyed_request("fresh"), 90),
        30
    );
    assert_eq!(
        count_admitted(&nodes[1..], &build_keyed_request("quiet"), 4),
        4
    );

    redis.restart();
    let new_node = build_api_config(&format_redis_with_long_timeout(&redis), "quota=30r/h").start();
    for (key, remaining) in [("sticky", 8), ("fresh", 0), ("quiet", 20)] {
        wait_for_remaining(&new_node, key, remaining);
    }
    nodes.iter().for_each(|node| wait_for_source(node, "redis"));
    assert_eq!(
        count_admitted(&nodes, &build_keyed_request("quiet"), 40),
        20
    );
    for node in &nodes {
        assert_eq!(
            [OUTAGE_BEGAN_MESSAGE, OUTAGE_ENDED_MESSAGE]
                .map(|line| node.find_log_lines(line).len()),
            [1, 1]
        );
    }
}

#[test]
fn keeps_node_count_across_binary_upgrade_during_outage() {
    let mut redis = Redis::start();
    let mut nodes = [(); 3]
        .map(|()| build_api_config(&format_redis_with_long_timeout(&redis), "quota=30r/h").start());
    wait_for_node_count(&redis, &nodes);
    redis.kill();
    nodes[0].reload();
    nodes[0].start_upgrade();
    nodes[0].finish_upgrade();
    assert_eq!(
        count_admitted(&nodes[..1], &build_keyed_request("fresh"), 30),
        10
    );
}

#[test]
fn syncs_partition_usage_once_across_reload() {
    let redis = Redis::start();
    let proxy = Proxy::start(redis.addr());
    let zones = "origin_limit_zone $arg_key zone=api:@SIZE@ tier=origin quota=20r/h redis=main;";
    let config = |size| {
        build_node_config(
            &format!("{} {LONG_TIMEOUT}", proxy.url()),
            &zones.replace("@SIZE@", size),
            "origin_limit zone=api cost=$arg_cost;",
        )
    };
    let mut nodes = [config("1m").workers(2).start()];
    assert_eq!(count_admitted(&nodes, &build_keyed_request("a"), 5), 5);

    proxy.start_partition();
    wait_for_source(&nodes[0], "fallback");
    assert_eq!(count_admitted(&nodes, &build_keyed_request("a"), 3), 3);
    nodes[0]
        .set("ZONES", zones.replace("@SIZE@", "2m"))
        .reload();
    assert_eq!(count_admitted(&nodes, &build_keyed_request("a"), 4), 4);

    proxy.end_partition();
    wait_for_remaining(
        &build_api_config(&format_redis_with_long_timeout(&redis), "quota=20r/h").start(),
        "a",
        8,
    );
    proxy.close_connections();
    wait_for_source(&nodes[0], "redis");
    assert_eq!(count_admitted(&nodes, &build_keyed_request("a"), 20), 8);
}

#[test]
fn restores_rate_after_restart() {
    let mut redis = Redis::start();
    let zone = "origin_limit_zone $arg_key zone=api:1m tier=origin rate=1r/h redis=main;";
    let config = |redis: &Redis| {
        build_node_config(
            &format_redis_with_long_timeout(redis),
            zone,
            "origin_limit zone=api burst=9 nodelay cost=$arg_cost;",
        )
    };
    let nodes = [config(&redis).start()];
    assert_eq!(count_admitted(&nodes, &build_keyed_request("a"), 4), 4);
    redis.kill();
    assert_eq!(count_admitted(&nodes, &build_keyed_request("a"), 3), 3);
    redis.restart();
    wait_for_remaining(&config(&redis).start(), "a", 3);
}

#[test]
fn restores_data_lost_without_outage() {
    let redis = Redis::start();
    let nodes = [(); 2]
        .map(|()| build_api_config(&format_redis_with_long_timeout(&redis), "quota=10r/h").start());
    assert_eq!(
        count_admitted(&nodes, &build_keyed_request("flushed"), 6),
        6
    );
    redis.run_command("FLUSHALL");
    wait_for_remaining(&nodes[0], "flushed", 4);

    let before = redis.list_keys("*:api:*");
    assert_eq!(
        count_admitted(&nodes[..1], &build_keyed_request("evicted"), 6),
        6
    );
    let name = redis
        .list_keys("*:api:*")
        .into_iter()
        .find(|name| !before.contains(name))
        .unwrap();
    redis.run_command(&format!("DEL {name}"));
    assert_eq!(
        count_admitted(&nodes[..1], &build_keyed_request("evicted"), 10),
        4
    );
}

#[test]
fn opens_circuit_breaker_when_redis_freezes() {
    const TIMEOUT: Duration = Duration::from_millis(700);
    let redis = Redis::start();
    let nodes = [
        build_api_config(&format!("{} timeout=700ms", redis.url()), "quota=20r/h")
            .workers(2)
            .start(),
    ];
    assert_eq!(count_admitted(&nodes, &build_keyed_request("a"), 19), 19);
    redis.suspend();

    let send_timed = |key| {
        let started = Instant::now();
        (nodes[0].send(&build_keyed_request(key)), started.elapsed())
    };
    let responses = Vec::from_iter(["a"; 10].into_iter().chain(["b"; 10]).map(send_timed));
    assert!(
        responses
            .iter()
            .all(|(response, _)| get_source(response) == "fallback")
    );
    assert_eq!(
        responses
            .iter()
            .filter(|(response, _)| response.status == 200)
            .count(),
        11
    );
    let waited = responses
        .iter()
        .filter(|(_, time)| *time > TIMEOUT * 9 / 10)
        .count();
    assert!((1..=3).contains(&waited), "{waited} waited");

    // Redis now executes the buffered commands. Each admitted request must count exactly once.
    redis.resume();
    wait_for_remaining(&nodes[0], "a", 0);
    wait_for_remaining(&nodes[0], "b", 10);
    assert_eq!(
        [OUTAGE_BEGAN_MESSAGE, OUTAGE_ENDED_MESSAGE]
            .map(|line| nodes[0].find_log_lines(line).len()),
        [1, 1]
    );
}

#[test]
fn charges_once_after_lost_reply() {
    let redis = Redis::start();
    let proxy = Proxy::start(redis.addr());
    let nodes =
        [build_api_config(&format!("{} {LONG_TIMEOUT}", proxy.url()), "quota=10r/h").start()];
    assert_eq!(count_admitted(&nodes, &build_keyed_request("a"), 2), 2);
    proxy.drop_reply_to(":api:");
    let response = nodes[0].send(&build_keyed_request("a"));
    assert_eq!((response.status, get_source(&response)), (200, "fallback"));
    wait_for_source(&nodes[0], "redis");
    assert_eq!(count_admitted(&nodes, &build_keyed_request("a"), 10), 7);
}

#[test]
fn sets_ttl_on_every_key_despite_connection_resets() {
    let redis = Redis::start();
    let proxy = Proxy::start(redis.addr());
    let zones = "origin_limit_zone $arg_key zone=quota:1m quota=5r/h redis=main;
                 origin_limit_zone $arg_key zone=rate:1m rate=1r/h redis=main;";
    let limits = "origin_limit zone=quota; origin_limit zone=rate burst=3 nodelay;";
    let nodes = [(); 3].map(|()| {
        build_node_config(&format!("{} {LONG_TIMEOUT}", proxy.url()), zones, limits).start()
    });
    let done = AtomicBool::new(false);
    run_concurrently(7, |client| {
        let mut random = fastrand::Rng::with_seed(client as u64);
        if client == 6 {
            for _ in 0..25 {
                sleep(Duration::from_millis(random.u64(10..100)));
                proxy.close_connections();
            }
            return done.store(true, Relaxed);
        }
        let mut connection = nodes[client % 3].connect();
        for _ in (0..5000).take_while(|_| !done.load(Relaxed)) {
            assert!(
                [200, 429].contains(
                    &connection
                        .send(&build_keyed_request(random.u32(..1000)))
                        .status
                )
            );
        }
    });
    let keyspace: String = redis.query("INFO keyspace");
    let keys = keyspace.split(['=', ',']).nth(1).unwrap();
    assert!(
        keys.parse::<u32>().unwrap() > 20 && keyspace.contains(&format!("expires={keys},")),
        "{keyspace}"
    );
}

#[test]
fn counting_resumes_after_a_script_flush_and_a_demotion() {
    let (redis, closed_port) = (Redis::start(), Port::reserve());
    let nodes = [build_api_config(&format_redis_with_long_timeout(&redis), "quota=10r/h").start()];
    assert_eq!(count_admitted(&nodes, &build_keyed_request("a"), 1), 1);
    redis.run_command("SCRIPT FLUSH");
    assert_eq!(
        get_source(&nodes[0].send(&build_keyed_request("a"))),
        "redis"
    );

    redis.run_command(&format!("REPLICAOF 127.0.0.1 {closed_port}"));
    wait_for_source(&nodes[0], "fallback");
    assert_eq!(count_admitted(&nodes, &build_keyed_request("a"), 3), 3);
    redis.run_command("REPLICAOF NO ONE");
    wait_for_source(&nodes[0], "redis");
    wait_for_remaining(&nodes[0], "a", 5);
}
