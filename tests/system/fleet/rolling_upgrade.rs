//! Nodes of the last release in one fleet with current nodes. Run with `make test-upgrade`.

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::thread;

use serde_json::json;
use testbed::process::is_running;
use testbed::redis::Redis;
use testbed::{Config, Connection, Nginx, Request, wait_until};

use super::nodes::{
    build_keyed_request, build_node_config, count_admitted, format_redis_with_long_timeout,
    wait_for_source,
};

const LIMITS: [(&str, &str); 3] = [
    ("quota=30r/h", ""),
    ("quota=30 period=month", ""),
    ("rate=1r/h", "burst=29 nodelay"),
];

pub fn released_module() -> PathBuf {
    let path = std::env::var("ORIGIN_LIMIT_TEST_RELEASED").expect("the released module");
    Path::new(&path).canonicalize().unwrap()
}

/// Starts one node of the last release, and one current node.
fn start_mixed_fleet(redis: &Redis, (limit, burst): (&str, &str)) -> [Nginx; 2] {
    let zone = format!("origin_limit_zone $arg_key zone=api:1m tier=origin redis=main {limit};");
    let limits = format!(
        "origin_limit zone=api cost=$arg_cost {burst};
         location /status {{ origin_limit_api write=on remote=on; }}"
    );
    let config = || build_node_config(&format_redis_with_long_timeout(redis), &zone, &limits);
    let old = config().module(released_module());
    let nodes = [old.start(), config().start()];
    for node in &nodes {
        wait_for_source(node, "redis");
        wait_until("each to count the other", || {
            node.get("/status?format=json").json()["redis"][0]["nodes"] == 2
        });
    }
    nodes
}

#[test]
#[ignore = "needs a build of the last release"]
fn both_releases_count_and_restore_same_keys() {
    for limit in LIMITS {
        let mut redis = Redis::start();
        let nodes = start_mixed_fleet(&redis, limit);
        for (node, remaining) in nodes.iter().cycle().zip((10..30).rev()) {
            let response = node.send(&build_keyed_request("a"));
            assert_eq!(
                response.parse_integer_header("x-ratelimit-remaining"),
                remaining
            );
        }
        redis.restart();
        for node in &nodes {
            wait_for_source(node, "redis");
            wait_until("all usage to be back", || get_usage(node) == 20);
        }
        nodes.iter().for_each(|node| wait_for_source(node, "redis"));
        assert_eq!(count_admitted(&nodes, &build_keyed_request("a"), 30), 10);
    }
}

#[test]
#[ignore = "needs a build of the last release"]
fn propagates_reset_between_releases() {
    for limit in LIMITS {
        let redis = Redis::start();
        let nodes = start_mixed_fleet(&redis, limit);
        assert_eq!(count_admitted(&nodes, &build_keyed_request("a"), 40), 30);
        for (resetting_node, other) in [(&nodes[1], &nodes[0]), (&nodes[0], &nodes[1])] {
            assert_eq!(
                resetting_node.send(&build_api_request("reset")).json()["source"],
                "redis"
            );
            wait_until("the refusal to end", || {
                other.send(&build_keyed_request("a")).status == 200
            });
            wait_until("the reset to hold", || get_usage(resetting_node) == 1);
            assert_eq!(count_admitted(&nodes, &build_keyed_request("a"), 40), 29);
        }
    }
}

/// No usage expires during the test, so each zone's final usage must equal the admitted cost.
const COUNTING_NODE: &str = "
    origin_limit_redis main @REDIS@;
    origin_limit_zone $arg_key zone=shared:1m quota=1000000r/d tier=origin redis=main state=shared.state;
    origin_limit_zone $arg_key zone=shield:1m quota=1000000r/d redis=main;
    origin_limit_zone $arg_key zone=bill:1m quota=1000000 period=month tier=origin redis=main state=bill.state;
    origin_limit_zone $arg_key zone=daily:1m quota=1000000r/d tier=origin state=daily.state;
    origin_limit_zone $arg_key zone=monthly:1m quota=1000000 period=month tier=origin state=monthly.state;
    origin_limit_zone $arg_key zone=slow:1m rate=1r/d state=slow.state;
    server {
        listen @ADDR@;
        origin_limit zone=shared cost=$arg_cost;
        origin_limit zone=shield cost=$arg_cost;
        origin_limit zone=bill cost=5 settle=$arg_cost;
        origin_limit zone=daily cost=$arg_cost;
        origin_limit zone=monthly cost=5 settle=$arg_cost;
        origin_limit zone=slow cost=$arg_cost burst=999999 nodelay;
        location / { empty_gif; }
    }
    server { listen @ADDR2@; location / { origin_limit_api write=on; } }";

const KEYS: usize = 20;

/// Each of these zones bans the key that has its name.
const BANNING_ZONES: [&str; 4] = ["shared", "bill", "daily", "monthly"];

/// The load on one node. Holding its lock takes the node out of service.
#[derive(Default)]
struct Load {
    admitted: [u64; KEYS],
    requests: u64,
    is_stopped: bool,
}

#[test]
#[ignore = "needs a build of the last release"]
fn preserves_usage_and_bans_during_upgrade_under_load() {
    let redis = Redis::start();
    let config = Config::new(COUNTING_NODE).set("REDIS", format_redis_with_long_timeout(&redis));
    let config = config.module(released_module()).workers(2);
    let mut nodes = [(); 3].map(|()| config.clone().start());
    for node in &nodes {
        for zone in BANNING_ZONES {
            let body = json!({"action": "ban", "zone": zone, "key": zone, "for": "1d"});
            let request =
                Request::post("/", body.to_string()).header("Content-Type", "application/json");
            assert_eq!(Connection::open(node.addr2()).send(&request).status, 200);
        }
    }
    let loads = [(); 3].map(|()| Mutex::new(Load::default()));
    let wait_for_traffic = || {
        for load in &loads {
            let target_count = load.lock().unwrap().requests + 200;
            wait_until("traffic", || load.lock().unwrap().requests > target_count);
        }
    };

    thread::scope(|scope| {
        for (seed, (node, load)) in nodes.iter().zip(&loads).enumerate() {
            let (address, mut rng) = (node.addr(), fastrand::Rng::with_seed(seed as u64));
            scope.spawn(move || {
                // Bounded, so that a failure elsewhere ends the test.
                for _ in 0..20_000 {
                    thread::sleep(std::time::Duration::from_millis(1));
                    let mut load = load.lock().unwrap();
                    if load.is_stopped {
                        return;
                    }
                    let (key, cost) = (rng.usize(..KEYS), rng.u64(1..10));
                    let request = build_keyed_request(format!("{key}&cost={cost}"));
                    assert_eq!(Connection::open(address).send(&request).status, 200);
                    load.admitted[key] += cost;
                    load.requests += 1;
                    let zone = rng.choice(BANNING_ZONES).unwrap();
                    let request = build_keyed_request(zone);
                    assert_eq!(
                        Connection::open(address).send(&request).status,
                        429,
                        "{zone}"
                    );
                }
            });
        }
        // Two nodes get a binary upgrade (USR2), and the third a restart.
        let [first, second, restarted] = &mut nodes;
        for node in [first, second] {
            wait_for_traffic();
            let old = node.master_pid();
            node.use_current_module().start_upgrade();
            wait_for_traffic();
            node.finish_upgrade();
            wait_until("the old master to exit", || !is_running(old));
            node.reload();
        }
        wait_for_traffic();
        {
            let _out_of_service = loads[2].lock().unwrap();
            restarted.use_current_module().restart();
        }
        wait_for_traffic();
        (loads.iter()).for_each(|load| load.lock().unwrap().is_stopped = true);
    });

    // A stopping node flushes the permits that it admitted within its slack.
    nodes.iter_mut().for_each(Nginx::restart);
    let admitted = loads.map(|load| load.into_inner().unwrap().admitted);
    for (node, node_usage) in nodes.iter().zip(admitted) {
        for key in 0..KEYS {
            let in_fleet: u64 = admitted.iter().map(|admitted| admitted[key]).sum();
            for (zone, expected) in [
                ("daily", node_usage[key]),
                ("monthly", node_usage[key]),
                ("slow", node_usage[key]),
                ("shared", in_fleet),
                ("shield", in_fleet),
                ("bill", in_fleet),
            ] {
                let lookup = build_zone_request("lookup", zone, &key.to_string());
                wait_until(&format!("{expected} to be used of {key} in {zone}"), || {
                    Connection::open(node.addr2()).send(&lookup).json()["used"] == expected
                });
            }
        }
    }

    // The rows have taken over the `.fleet` files of release 0.2.
    redis.run_command("FLUSHALL");
    redis.run_command("CLIENT KILL TYPE normal");
    for key in 0..KEYS {
        let expected: u64 = admitted.iter().map(|admitted| admitted[key]).sum();
        let lookup = build_zone_request("lookup", "bill", &key.to_string());
        // What release 0.2 admitted after the new binary had started is in no row.
        wait_until(
            &format!("most of {expected} to be restored of {key}"),
            || {
                let used = Connection::open(nodes[0].addr2()).send(&lookup).json()["used"].as_u64();
                used.is_some_and(|used| (expected / 2..=expected).contains(&used))
            },
        );
    }
}

fn build_api_request(action: &str) -> Request {
    build_zone_request(action, "api", "a")
}

fn build_zone_request(action: &str, zone: &str, key: &str) -> Request {
    let body = format!(r#"{{"action":"{action}","zone":"{zone}","key":"{key}"}}"#);
    Request::post("/status", body).header("Content-Type", "application/json")
}

fn get_usage(node: &Nginx) -> u64 {
    node.send(&build_api_request("lookup")).json()["used"]
        .as_u64()
        .unwrap()
}
