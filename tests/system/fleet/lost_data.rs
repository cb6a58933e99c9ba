//! Real nodes with an out-of-memory Redis, data loss and node restarts.

use std::io::Write;
use std::thread::sleep;
use std::time::Duration;

use testbed::process::is_running;
use testbed::redis::Redis;
use testbed::{Config, Nginx, Port, wait_until};

use super::nodes::{
    LONG_TIMEOUT, build_api_config, build_keyed_request, build_node_config, count_admitted,
    format_redis_with_long_timeout, get_source, wait_for_remaining, wait_for_source,
};

fn build_config(redis: &str, parameters: &str) -> Config {
    let zone = format!("origin_limit_zone $arg_key zone=api:4m redis=main {parameters};");
    let limits = "origin_limit zone=api cost=$arg_cost; location /status { origin_limit_api; }";
    build_node_config(redis, &zone, limits)
}

fn get_redis_metric(nginx: &Nginx, name: &str) -> u64 {
    let status = nginx.get("/status?format=json");
    status.json()["redis"][0][name].as_u64().unwrap()
}

fn send_unique_keys(nginx: &Nginx, keys: usize) {
    for start in (0..keys).step_by(200) {
        let requests = Vec::from_iter(
            (start..start + 200).map(|key| build_keyed_request(format!("flood{key}"))),
        );
        let responses = nginx.connect().send_pipelined(&requests);
        assert!(responses.iter().all(|response| response.status == 200));
    }
}

/// Sets `maxmemory` to allow about 1,000 more keys.
fn limit_memory(redis: &Redis, policy: &str) {
    redis.run_command(&format!("CONFIG SET maxmemory-policy {policy}"));
    let limit = redis.get_info_field("used_memory:") + 300_000;
    redis.run_command(&format!("CONFIG SET maxmemory {limit}"));
}

#[test]
fn counts_existing_keys_above_maxmemory() {
    let redis = Redis::start();
    let config = || {
        build_config(
            &format_redis_with_long_timeout(&redis),
            "quota=10r/d tier=origin",
        )
    };
    let nodes = [(); 2].map(|()| config().start());
    assert_eq!(count_admitted(&nodes, &build_keyed_request("known"), 2), 2);
    redis.run_command("CONFIG SET maxmemory 1");

    let fresh = nodes[0].send(&build_keyed_request("new"));
    assert_eq!((fresh.status, get_source(&fresh)), (200, "fallback"));
    for (node, remaining) in nodes.iter().cycle().zip((0..8).rev()) {
        let response = node.send(&build_keyed_request("known"));
        assert_eq!(
            response.parse_integer_header("x-ratelimit-remaining"),
            remaining
        );
        assert_eq!(get_source(&response), "redis");
    }
    assert_eq!(count_admitted(&nodes, &build_keyed_request("known"), 2), 0);
    assert!(get_redis_metric(&nodes[0], "full") > 0);
    assert_eq!(get_redis_metric(&nodes[0], "outages"), 0);

    redis.run_command("CONFIG SET maxmemory 0");
    wait_for_remaining(&nodes[1], "new", 9);
}

#[test]
fn stops_restoring_after_flood_with_volatile_ttl() {
    assert_evictions_stop_after_flood("volatile-ttl");
}

#[test]
fn stops_restoring_after_flood_with_allkeys_random() {
    assert_evictions_stop_after_flood("allkeys-random");
}

fn assert_evictions_stop_after_flood(policy: &str) {
    let redis = Redis::start();
    let nginx = build_config(
        &format_redis_with_long_timeout(&redis),
        "quota=10r/d tier=origin",
    )
    .start();
    wait_for_source(&nginx, "redis");
    limit_memory(&redis, policy);
    send_unique_keys(&nginx, 3000);
    assert!(redis.get_info_field("evicted_keys:") > 500);
    wait_until("two seconds with hardly an eviction", || {
        let before = redis.get_info_field("evicted_keys:");
        sleep(Duration::from_secs(2));
        redis.get_info_field("evicted_keys:") - before < 50
    });

    // The next request for an evicted key restores it, and increments `lost_keys`.
    let responses = (0..50).map(|key| nginx.send(&build_keyed_request(format!("flood{key}"))));
    assert!(
        responses
            .into_iter()
            .all(|response| response.parse_integer_header("x-ratelimit-remaining") == 8)
    );
    assert!(get_redis_metric(&nginx, "lost_keys") > 0);
}

#[test]
fn edge_zone_sends_no_unique_keys_to_redis() {
    let redis = Redis::start();
    let nginx = build_config(&format_redis_with_long_timeout(&redis), "quota=4000r/m").start();
    wait_for_source(&nginx, "redis");
    wait_until("the first heartbeat", || {
        !redis.list_keys("*census").is_empty()
    });
    assert_eq!(get_source(&nginx.get("/probe")), "redis");
    send_unique_keys(&nginx, 4000);
    assert_eq!(redis.list_keys("*:api:*"), [""; 0]);
}

#[test]
fn persists_ledger_and_node_count() {
    let mut redis = Redis::start();
    let config = || {
        build_config(
            &format_redis_with_long_timeout(&redis),
            "quota=30r/d tier=origin state=api.state",
        )
    };
    let mut nodes = [(); 3].map(|()| config().start());
    assert_eq!(count_admitted(&nodes, &build_keyed_request("a"), 12), 12);
    for node in &nodes {
        wait_until("all to be counted", || get_redis_metric(node, "nodes") == 3);
    }
    redis.kill();
    for node in &mut nodes {
        node.quit();
        node.restart();
    }
    assert_eq!(
        count_admitted(&nodes[..1], &build_keyed_request("b"), 30),
        10
    );

    redis.restart();
    let new_node = build_api_config(&format_redis_with_long_timeout(&redis), "quota=30r/d").start();
    wait_for_remaining(&new_node, "a", 18);
    wait_for_remaining(&new_node, "b", 20);
}

#[test]
fn uses_configured_node_count_before_first_heartbeat() {
    let closed_port = Port::reserve();
    let redis = format!("redis://{} {LONG_TIMEOUT} nodes=5", closed_port.addr());
    let nodes = [build_api_config(&redis, "quota=30r/h").start()];
    assert_eq!(count_admitted(&nodes, &build_keyed_request("a"), 30), 6);
}

#[test]
fn restores_usage_to_the_empty_server_of_a_new_url() {
    for limit in ["quota=10r/d", "quota=10 period=month"] {
        let [old, new] = [(); 2].map(|()| Redis::start());
        let mut nodes = [(); 2]
            .map(|()| build_api_config(&format_redis_with_long_timeout(&old), limit).start());
        assert_eq!(count_admitted(&nodes, &build_keyed_request("a"), 8), 8);
        for node in &mut nodes {
            node.set("REDIS", format_redis_with_long_timeout(&new))
                .reload();
        }
        wait_for_remaining(&nodes[0], "a", 2);
    }
}

#[test]
fn quitting_node_reports_the_slack_of_every_key() {
    let redis = Redis::start();
    let mut nginx = build_config(
        &format_redis_with_long_timeout(&redis),
        "quota=1000r/h slack=10%",
    )
    .start();
    wait_until("the first heartbeat", || {
        !redis.list_keys("*census").is_empty()
    });
    wait_for_source(&nginx, "redis");
    send_unique_keys(&nginx, 3000);
    assert!(redis.list_keys("*:api:*").len() < 500);
    nginx.quit();
    assert_eq!(redis.list_keys("*:api:*").len(), 3000);
}

#[test]
fn restores_evicted_billing_rows_without_a_request() {
    let redis = Redis::start();
    let nginx = build_config(
        &format_redis_with_long_timeout(&redis),
        "quota=10 period=month",
    )
    .start();
    wait_for_source(&nginx, "redis");
    send_unique_keys(&nginx, 200);
    let count_keys = || redis.list_keys("*:api:*").len();
    assert_eq!(count_keys(), 400);
    // With the feeds out of the eviction's reach, only `evicted_keys` reveals it.
    for name in ["changed", "absent"] {
        wait_until("the feed", || {
            !redis.list_keys(&format!("*feed:{name}")).is_empty()
        });
    }
    redis.run_command("CONFIG SET maxmemory-policy volatile-ttl");
    let script = "for _, key in ipairs(redis.call('KEYS', '*')) do
            if not string.find(key, ':api:') then redis.call('PERSIST', key) end
        end
        return redis.call('PING')";
    let mut pipeline = redis::pipe();
    pipeline.cmd("EVAL").arg(script).arg(0);
    for limit in [1, 0] {
        pipeline
            .cmd("CONFIG")
            .arg("SET")
            .arg("maxmemory")
            .arg(limit);
    }
    pipeline.exec(&mut redis.connect()).unwrap();
    assert!(redis.get_info_field("evicted_keys:") > 0);
    wait_until("all rows to be restored", || count_keys() == 400);
}

#[test]
fn reports_usage_of_old_workers_after_resize_in_an_outage() {
    for limit in ["quota=100r/d", "quota=100 period=month"] {
        let mut redis = Redis::start();
        let format_zone = |size| {
            format!("origin_limit_zone $arg_key zone=api:{size} tier=origin redis=main {limit};")
        };
        let limits = "origin_limit zone=api cost=$arg_cost;";
        let mut nginx = build_node_config(
            &format_redis_with_long_timeout(&redis),
            &format_zone("1m"),
            limits,
        )
        .start();
        wait_for_source(&nginx, "redis");
        redis.kill();
        assert_eq!(nginx.get("/?key=a&cost=3").status, 200);

        // The old worker stays until this request is complete.
        let mut connection = nginx.connect();
        let request = build_keyed_request("a&cost=4").to_bytes();
        let (head, last_line) = request.split_at(request.len() - 2);
        connection.stream().get_mut().write_all(head).unwrap();
        assert_eq!(nginx.get("/?key=a&cost=1").status, 200);
        let old_workers = nginx.worker_pids();
        nginx.set("ZONES", format_zone("2m")).reload();
        connection.stream().get_mut().write_all(last_line).unwrap();
        assert_eq!(connection.read().status, 200);
        wait_until("the old worker to exit", || {
            !old_workers.iter().copied().any(is_running)
        });

        redis.restart();
        wait_for_remaining(&nginx, "a", 92);
    }
}

#[test]
fn restores_usage_once_while_old_workers_use_a_retired_ledger() {
    let redis = Redis::start();
    let format_zone = |size| {
        format!("origin_limit_zone $arg_key zone=api:{size} tier=origin redis=main quota=100r/d;")
    };
    let mut nginx = build_node_config(
        &format_redis_with_long_timeout(&redis),
        &format_zone("1m"),
        "origin_limit zone=api cost=$arg_cost;",
    )
    .start();
    wait_for_source(&nginx, "redis");

    // The old worker stays until this request is complete.
    let mut connection = nginx.connect();
    let request = build_keyed_request("a&cost=4").to_bytes();
    let (head, last_line) = request.split_at(request.len() - 2);
    connection.stream().get_mut().write_all(head).unwrap();
    assert_eq!(nginx.get("/?key=a&cost=30").status, 200);
    nginx.set("ZONES", format_zone("2m")).reload();
    wait_for_source(&nginx, "redis");
    redis.run_command("FLUSHALL");
    wait_for_remaining(&nginx, "a", 70);
    connection.stream().get_mut().write_all(last_line).unwrap();
    assert_eq!(
        connection
            .read()
            .parse_integer_header("X-RateLimit-Remaining"),
        66
    );
}
