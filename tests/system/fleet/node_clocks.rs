//! A Redis in which scripts may not call `TIME`.

use origin_limit::limiter::{Bucket, Millis, Rule, SECOND, Window};
use testbed::redis::{Cluster, Redis};
use testbed::{Backend, Config, Nginx, Request, count_max_in_window, wait_until};

use super::nodes::{LONG_TIMEOUT, build_keyed_request, count_admitted, get_source};
use super::simulator::{Simulator, create_nodes};

fn start_node(redis_arguments: &str, backend: &Backend) -> Nginx {
    Config::new(format!(
        "origin_limit_redis main {redis_arguments} {LONG_TIMEOUT};
         origin_limit_zone $arg_key zone=window:1m quota=10r/h tier=origin redis=main;
         origin_limit_zone $arg_rate zone=rate:1m rate=1r/h tier=origin redis=main;
         origin_limit_zone $arg_month zone=month:1m quota=10 period=month tier=origin redis=main;
         origin_limit_zone $arg_slot zone=slots:1m concurrency=1 tier=origin redis=main;
         add_header X-Source $origin_limit_source always;
         server {{
             listen @ADDR@;
             origin_limit zone=window;
             origin_limit zone=rate burst=9 nodelay;
             origin_limit zone=month;
             origin_limit zone=slots;
             location / {{ empty_gif; }}
             location /hold {{ proxy_pass http://{}; }}
         }}
         server {{ listen @ADDR2@; location / {{ origin_limit_api write=on; }} }}",
        backend.addr()
    ))
    .start()
}

fn get_redis_status(node: &Nginx, field: &str) -> serde_json::Value {
    let response = testbed::Connection::open(node.addr2()).send(&Request::get("/?format=json"));
    response.json()["redis"][0][field].clone()
}

#[test]
fn shares_counts_slots_and_bans_without_time() {
    let (redis, (backend, _latch)) = (Redis::start(), Backend::start_blocking());
    redis.run_command("ACL SETUSER default -time");
    let nodes = [(); 3].map(|()| start_node(&redis.url(), &backend));
    for argument in ["key", "rate", "month"] {
        let request = Request::get(format!("/?{argument}=a"));
        assert_eq!(count_admitted(&nodes, &request, 45), 10, "{argument}");
    }
    let mut slot_holder = nodes[0].connect();
    slot_holder.write(&Request::get("/hold?slot=a"));
    wait_until("the slot to be taken", || backend.request_count() == 1);
    let response = nodes[1].get("/?slot=a");
    assert_eq!((response.status, get_source(&response)), (429, "redis"));

    let ban = Request::post(
        "/",
        r#"{"action":"ban","zone":"window","key":"b","for":"10m"}"#,
    );
    let ban = ban.header("Content-Type", "application/json");
    let response = testbed::Connection::open(nodes[0].addr2()).send(&ban);
    assert_eq!(response.status, 200, "{}", response.text());
    wait_until("the ban to replicate", || {
        let lookup = Request::post("/", r#"{"action":"bans","zone":"window"}"#);
        let lookup = lookup.header("Content-Type", "application/json");
        let response = testbed::Connection::open(nodes[2].addr2()).send(&lookup);
        response.json()["bans"]
            .as_array()
            .is_some_and(|bans| bans.len() == 1)
    });
    assert_ne!(nodes[2].send(&build_keyed_request("b")).status, 200);
    wait_until("the node count", || {
        get_redis_status(&nodes[0], "nodes") == 3
    });
}

#[test]
fn reports_a_cluster_that_rejects_the_scripts_as_down() {
    let (redis, backend) = (Cluster::start_single_node(), Backend::start_ok());
    let node = start_node(&format!("{} cluster", redis.url()), &backend);
    for (permission, is_up) in [("-mget", false), ("+mget", true)] {
        redis.run_command(&format!("ACL SETUSER default {permission}"));
        wait_until(&format!("up={is_up}"), || {
            get_redis_status(&node, "up") == is_up
        });
    }
}

#[test]
fn clock_skew_shortens_a_window_by_at_most_the_skew() {
    const LENGTH: Millis = 10 * SECOND;
    const SKEW: Millis = 400;
    let redis = Redis::start();
    let bucket = Bucket::new(100, LENGTH).with_burst(4, None);
    for rule in [Rule::Window(Window::new(100, LENGTH)), Rule::Bucket(bucket)] {
        let nodes = create_nodes(3, rule);
        nodes[0].clock_skew.set(SKEW as i64 / 2);
        nodes[1].clock_skew.set(-(SKEW as i64) / 2);
        let mut simulator = Simulator::new(&redis, &nodes, 0);
        simulator.redis.is_time_denied = true;
        for index in 0..1000 {
            simulator.send_request(index % 3, &rule, 1);
            simulator.run_for(40);
        }
        let admission_times = simulator.admission_times();
        assert!(
            admission_times.len() >= 380,
            "{rule:?}: {}",
            admission_times.len()
        );
        let peak = count_max_in_window(&admission_times, LENGTH - SKEW);
        assert!(peak <= 105, "{rule:?}: {peak}");
        assert!(nodes.iter().all(|node| node.membership().node_count() == 3));
    }
}
