//! `fair_by=` and `weight=`, across workers.

use std::time::Duration;

use serde_json::json;
use testbed::redis::Redis;
use testbed::storm::slot_time::measure_slots_held;
use testbed::{Backend, BackendResponse, Latch, Request, wait_until};

use super::{build_gate_config, enqueue_request, get_received_targets, send_held_request};

const LOCAL_SLOT: &str = "origin_limit_zone all zone=gpu:64k concurrency=1;";

/// Queues 24 requests for each of the tenants `a` and `b` behind one slot, and returns how many of
/// the first 24 that are served belong to `a`. The backend reports `?cost=` as the final cost,
/// in a header and as token usage. `http` must declare the zone `gpu`.
fn count_first_served(http: &str, gate: &str, queries: [&str; 2]) -> usize {
    let latch = Latch::default();
    let backend_latch = latch.clone();
    let backend = Backend::start(move |request| {
        backend_latch.wait();
        let cost = request
            .target
            .split_once("cost=")
            .map_or("1", |(_, cost)| cost);
        let usage = json!({"prompt_tokens": cost.parse::<u64>().unwrap(), "completion_tokens": 0});
        (BackendResponse::ok()
            .header("X-Cost", cost)
            .header("Content-Type", "application/json"))
        .body(json!({"usage": usage}).to_string())
    });
    let gate = format!("origin_limit zone=gpu; {gate}");
    let nginx = build_gate_config(backend.addr(), &gate, "")
        .set(
            "HTTP",
            format!("{http} origin_limit_zone all zone=costs:64k quota=100000r/h;"),
        )
        .start();
    let _slot_holder = send_held_request(&nginx, &backend, &Request::get("/hold"));
    let _waiters = Vec::from_iter((0..48).map(|index| {
        let (tenant, query) = (["a", "b"][index % 2], queries[index % 2]);
        enqueue_request(
            &nginx,
            &Request::post(format!("/{tenant}/v1/chat/completions?{query}"), "{}"),
        )
    }));
    latch.open();
    wait_until("all waiters to be served", || backend.request_count() == 49);
    let targets = get_received_targets(&backend);
    (targets[1..=24].iter())
        .filter(|target| target.starts_with("/a"))
        .count()
}

#[test]
fn shares_requests_by_weight() {
    let queue = "origin_limit_queue 99 timeout=1m fair=$uri weight=$arg_weight;";
    for (queries, expected) in [
        (["weight=3", "weight=none"], 18),
        (["weight=250", "weight=5000"], 5),
    ] {
        let count = count_first_served(LOCAL_SLOT, queue, queries);
        assert!(count.abs_diff(expected) <= 1, "{queries:?}: {count}");
    }
}

#[test]
fn shares_a_slot_in_redis_by_weight() {
    let redis = Redis::start();
    let http = format!(
        "origin_limit_redis main {} timeout=20s;
         origin_limit_zone all zone=gpu:64k concurrency=1 redis=main;",
        redis.url()
    );
    let queue = "origin_limit_queue 99 timeout=1m fair=$uri weight=$arg_weight;";
    let count = count_first_served(&http, queue, ["weight=3", "weight=1"]);
    assert!(count.abs_diff(18) <= 2, "{count}");
}

#[test]
fn shares_final_costs() {
    let queue = "origin_limit_queue 99 timeout=1m fair=$uri fair_by=cost weight=$arg_weight;";
    for (limit, queries, expected) in [
        (
            "cost=50 settle=$upstream_http_x_cost",
            ["cost=50", "cost=10"],
            4,
        ),
        ("meter=tokens", ["cost=500", "cost=100"], 4),
        ("cost=$arg_cost", ["weight=5&cost=50", "cost=10"], 12),
    ] {
        let gate = format!("origin_limit zone=costs {limit}; {queue}");
        let count = count_first_served(LOCAL_SLOT, &gate, queries);
        assert!(count.abs_diff(expected) <= 2, "{limit}: {count}");
    }
}

#[test]
fn shares_slot_time_between_short_and_long_requests() {
    let (warmup_time, measured_time) = (Duration::from_secs(2), Duration::from_secs(3));
    let slots_held = measure_slots_held(
        "fair_by=time",
        &[600, 30, 30, 30],
        warmup_time,
        measured_time,
    );
    let mean = slots_held.iter().sum::<f64>() / 4.0;
    // Without `fair_by=time`, the first tenant has 3.5 times the mean.
    let is_near_mean = |slots: &f64| (0.65..1.35).contains(&(slots / mean));
    assert!(slots_held.iter().all(is_near_mean), "{slots_held:?}");
}
