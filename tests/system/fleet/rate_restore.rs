//! A node must restore its usage to a lost key, but not to one that has drained.

use std::thread::sleep;
use std::time::Duration;

use origin_limit::limiter::{Bucket, DAY, Rule, SECOND};
use testbed::redis::Redis;
use testbed::{Nginx, Request, wait_until};

use super::fault_recovery::with_fleet;
use super::nodes::{build_node_config, format_redis_with_long_timeout, wait_for_source};

fn start_rate_node(redis: &Redis, rate: &str) -> Nginx {
    let zone = format!("origin_limit_zone $arg_key zone=api:1m redis=main {rate};");
    let limits = "origin_limit zone=api burst=59 nodelay cost=$arg_cost;
                  location /status { origin_limit_api write=on remote=on; }";
    let nginx = build_node_config(&format_redis_with_long_timeout(redis), &zone, limits).start();
    wait_for_source(&nginx, "redis");
    nginx
}

fn send_with_cost(nginx: &Nginx, cost: u32) -> u16 {
    nginx.get(&format!("/?key=a&cost={cost}")).status
}

#[test]
fn refunds_only_what_a_full_bucket_was_charged_in_an_outage() {
    let mut redis = Redis::start();
    let zone = "origin_limit_zone $arg_key zone=api:1m redis=main rate=1r/h fallback=allow;";
    let limits = "origin_limit zone=api burst=59 nodelay cost=$arg_cost settle=$arg_final;
                  location /status { origin_limit off; origin_limit_api remote=on; }";
    let nginx = build_node_config(&format_redis_with_long_timeout(&redis), zone, limits).start();
    wait_for_source(&nginx, "redis");
    redis.kill();
    assert_eq!(send_with_cost(&nginx, 50), 200);
    assert_eq!(nginx.get("/?key=a&cost=30&final=0").status, 200);
    redis.restart();
    let lookup = Request::post("/status", r#"{"action":"lookup","zone":"api","key":"a"}"#);
    let lookup = lookup.header("Content-Type", "application/json");
    wait_until("Redis to have the usage", || {
        let answer = nginx.send(&lookup).json();
        answer["source"] == "redis" && answer["used"] == 50
    });
}

#[test]
fn stale_ledger_entry_does_not_undo_rate_reset() {
    let redis = Redis::start();
    let [busy, idle] = [(); 2].map(|()| start_rate_node(&redis, "rate=1r/s"));
    assert_eq!(send_with_cost(&busy, 60), 200);
    let reset = Request::post("/status", r#"{"action":"reset","zone":"api","key":"a"}"#);
    let reset = reset.header("Content-Type", "application/json");
    assert_eq!(idle.send(&reset).json()["source"], "redis");
    assert_eq!(send_with_cost(&idle, 1), 200);
    // Exceeds the TTL of a key with only that request.
    sleep(Duration::from_millis(3200));
    assert_eq!([1, 50].map(|cost| send_with_cost(&busy, cost)), [200; 2]);
}

#[test]
fn caps_fallback_usage_at_bucket_capacity() {
    let mut redis = Redis::start();
    let nginx = start_rate_node(&redis, "rate=30r/s fallback=allow");
    redis.kill();
    wait_for_source(&nginx, "fallback");
    assert_eq!([60; 50].map(|cost| send_with_cost(&nginx, cost)), [200; 50]);
    redis.restart();
    wait_for_source(&nginx, "redis");
    // Deltas are rounded up to whole requests, so the level may slightly exceed the capacity.
    let lookup = nginx.get("/?key=a&cost=0");
    assert!(lookup.status == 200 || lookup.parse_integer_header("Retry-After") < 20);
    wait_until("the key to drain", || redis.list_keys("*:api:*").is_empty());
    assert_eq!([1, 50].map(|cost| send_with_cost(&nginx, cost)), [200; 2]);
}

#[test]
fn refund_of_capped_fallback_usage_frees_no_other_permits() {
    let rule = Rule::Bucket(Bucket::new(1, DAY).with_burst(19, None));
    with_fleet(2, rule, |simulator, _| {
        assert!(simulator.decide(0, &rule, 20).decision.allowed);
        simulator.partitioned_nodes.push(1);
        let reservation = simulator.decide(1, &rule, 2);
        simulator.run_for(100);
        simulator.settle(1, reservation, 0);
        simulator.run_for(SECOND);
        simulator.partitioned_nodes.clear();
        simulator.run_for(5 * SECOND);
        assert_eq!(simulator.get_usage(0, &rule), 20);
    });
}
