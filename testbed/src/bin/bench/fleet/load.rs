//! Measures the operations and the memory that zones use in Redis.

use std::thread::sleep;
use std::time::{Duration, Instant};

use testbed::redis::Redis;
use testbed::{Nginx, Request, run_concurrently};

use super::build_node_config;
use crate::keys::KeyDistribution;

/// Starts three nodes with an edge zone at the default `slack=`.
fn start_edge_nodes(redis: &Redis) -> [Nginx; 3] {
    let url = format!("{} timeout=10s", redis.url());
    let nodes =
        [(); 3].map(|()| build_node_config(&url, &[("edge", "quota=4000r/m redis=main")]).start());
    // Each node assumes a fleet size of 1 until it has read the other nodes' heartbeats.
    sleep(Duration::from_secs(2));
    nodes
}

/// Sends one request per key index, round-robin across `nodes`, paced to take at least `duration`.
fn send_requests(nodes: &[Nginx; 3], key_indices: &[usize], duration: Duration) {
    let start_time = Instant::now();
    run_concurrently(nodes.len(), |node_index| {
        let (mut connection, chunks) = (nodes[node_index].connect(), key_indices.chunks(50));
        let interval = duration / chunks.len() as u32;
        for (chunk_index, chunk) in chunks.enumerate().skip(node_index).step_by(nodes.len()) {
            sleep((interval * chunk_index as u32).saturating_sub(start_time.elapsed()));
            let requests = chunk
                .iter()
                .map(|key_index| Request::get(format!("/edge?{key_index}")));
            for response in connection.send_pipelined(&Vec::from_iter(requests)) {
                assert!([200, 429].contains(&response.status));
            }
        }
    });
    // Wait for the background usage deltas, so that the measurement includes them.
    sleep(Duration::from_millis(1500));
    assert!(
        nodes
            .iter()
            .all(|node| node.find_log_lines("is unavailable").is_empty())
    );
}

/// Counts key lookups in Redis: one per operation, including heartbeats.
fn count_operations(redis: &Redis) -> u64 {
    redis.get_info_field("keyspace_hits:") + redis.get_info_field("keyspace_misses:")
}

pub fn measure_zipf_operations() {
    const REQUEST_COUNT: usize = 150_000;
    let redis = Redis::start();
    let nodes = start_edge_nodes(&redis);
    let initial_operation_count = count_operations(&redis);
    send_requests(
        &nodes,
        &KeyDistribution::Zipf(100_000).sample_indices(REQUEST_COUNT),
        Duration::from_secs(10),
    );
    println!(
        "| Redis operations per request: three edge nodes, 100,000 addresses by Zipf's law, 15,000 requests a second | {:.3} |",
        (count_operations(&redis) - initial_operation_count) as f64 / REQUEST_COUNT as f64
    );
}

pub fn measure_unique_key_memory() {
    let redis = Redis::start();
    let nodes = start_edge_nodes(&redis);
    let initial_memory = redis.get_info_field("used_memory:");
    send_requests(
        &nodes,
        &KeyDistribution::Sequential(0).sample_indices(1_000_000),
        Duration::ZERO,
    );
    println!(
        "| Redis's memory for a million distinct keys on three edge nodes | {} kB |",
        redis
            .get_info_field("used_memory:")
            .saturating_sub(initial_memory)
            / 1000
    );
}

pub fn measure_exhausted_key_calls() {
    const REQUEST_COUNT: u64 = 100_000;
    let redis = Redis::start();
    let nginx = build_node_config(&redis.url(), &[("api", "quota=100r/h redis=main")]).start();
    let request = Request::get("/api?key");
    nginx.collect_statuses(&request, 100);
    let call_count = redis.count_script_calls();
    run_concurrently(20, |_| {
        let mut connection = nginx.connect();
        assert!((0..REQUEST_COUNT / 20).all(|_| connection.send(&request).status == 429));
    });
    let call_count = redis.count_script_calls() - call_count;
    println!(
        "| Redis calls in a flood of {REQUEST_COUNT} requests on a key at its limit | {call_count} |"
    );
}

pub fn measure_memory_per_key() {
    const KEY_COUNT: u64 = 5_000;
    for (label, limit, request_count) in [
        ("a `quota=` key with one request", "quota=20r/h", 1),
        ("a `quota=` key with 19 batches", "quota=19r/h", 19),
        ("a `rate=` key", "rate=1r/h", 1),
    ] {
        let redis = Redis::start();
        let nginx = build_node_config(
            &format!("{} timeout=10s", redis.url()),
            &[("api", &format!("{limit} tier=origin redis=main"))],
        )
        .start();
        nginx.get("/api?warm");
        let initial_memory = redis.get_info_field("used_memory:");
        run_concurrently(20, |client_index| {
            let mut connection = nginx.connect();
            for key_index in (0..KEY_COUNT).skip(client_index).step_by(20) {
                let request = Request::get(format!("/api?{key_index}"));
                assert!((0..request_count).all(|_| connection.send(&request).status == 200));
            }
        });
        println!(
            "| Redis's memory for {label} | {} bytes |",
            (redis.get_info_field("used_memory:") - initial_memory) / KEY_COUNT
        );
    }
}
