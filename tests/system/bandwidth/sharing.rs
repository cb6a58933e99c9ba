//! One key's bandwidth across connections, workers, reloads and nodes.

use std::time::Instant;

use testbed::redis::Redis;
use testbed::{Connection, Nginx, Request, wait_until};

use super::*;

#[track_caller]
fn assert_equal_shares(byte_counts: &[u64]) {
    let (min_count, max_count) = (byte_counts.iter().min(), byte_counts.iter().max());
    assert!(
        min_count.unwrap() * 2 > *max_count.unwrap(),
        "{byte_counts:?}"
    );
}

#[test]
fn connections_on_several_workers_share_equally() {
    // A share of a round is far less than a page, to which nginx rounds a limit for sendfile.
    let nginx = start_with_large_file(build_config("", "bandwidth=20k", "").workers(2));
    let start = Instant::now();
    let downloads = Vec::from_iter((0..12).map(|_| start_download(&nginx, "/large?key=a")));
    wait_for_bytes(&downloads, 15_000);
    assert_equal_shares(&wait_for_bytes(&downloads, 30_000));
    assert_within_bandwidth(sum_bytes(&downloads), 20 << 10, start, "12 connections");
}

#[test]
fn redistributes_share_of_stalled_connections() {
    let nginx = start_with_large_file(build_config(
        "",
        "bandwidth=8m",
        "listen @ADDR3@ sndbuf=4k;",
    ));
    let stalled_connections = [(); 40].map(|()| {
        let mut connection = Connection::open(nginx.addr3());
        connection.write(&Request::get("/large?key=a"));
        connection
    });
    // With 1/41 of the bandwidth, this would exceed the test's timeout.
    wait_for_bytes(&[start_download(&nginx, "/large?key=a")], 8 << 20);
    stalled_connections.into_iter().for_each(Connection::abort);
}

#[test]
fn applies_each_of_several_zones() {
    let http = "origin_limit_zone all zone=total:64k bandwidth=300k;";
    let nginx = start_with_large_file(build_config(
        http,
        "bandwidth=200k",
        "origin_limit zone=total;",
    ));
    let start = Instant::now();
    let first_download = [start_download(&nginx, "/large?key=a")];
    wait_for_bytes(&first_download, 100_000);
    assert_within_bandwidth(sum_bytes(&first_download), 200 << 10, start, "one key");
    let downloads = ["b", "c", "d"].map(|key| start_download(&nginx, &format!("/large?key={key}")));
    wait_for_bytes(&downloads, 300_000);
    let total_bytes = sum_bytes(&first_download) + sum_bytes(&downloads);
    assert_within_bandwidth(total_bytes, 300 << 10, start, "all keys");
}

#[test]
fn old_worker_finishes_its_transfer_and_shares_with_the_new_one() {
    let config = build_config("", "bandwidth=200k", "").file("html/body", vec![b'x'; 200_000]);
    let nginx = start_with_large_file(config);
    let start = Instant::now();
    let old_download = start_download(&nginx, "/body?key=a");
    wait_until("the first bytes", || old_download.get_byte_count() > 0);
    nginx.send_signal(testbed::process::Signal::SIGHUP);
    nginx.wait_for_log("gracefully shutting down");
    let downloads = [old_download, start_download(&nginx, "/large?key=a")];
    wait_until("the old worker's exit", || downloads[0].is_closed());
    assert!(downloads[0].get_byte_count() > 200_000);
    assert_within_bandwidth(sum_bytes(&downloads), 200 << 10, start, "both workers");
}

fn start_fleet(redis: &Redis, timeout: &str) -> [Nginx; 3] {
    let http = format!(
        "origin_limit_redis main {} timeout={timeout} nodes=3;",
        redis.url()
    );
    let config = build_config(&http, "bandwidth=400k redis=main", "").workers(2);
    [(); 3].map(|()| start_with_large_file(config.clone()))
}

#[test]
fn nodes_share_equally_with_few_calls() {
    let redis = Redis::start();
    let nodes = start_fleet(&redis, "20s");
    let (start, start_call_count) = (Instant::now(), redis.count_script_calls());
    let downloads = [0, 0, 0, 0, 1, 2].map(|index| start_download(&nodes[index], "/large?key=a"));
    wait_for_bytes(&downloads, 400_000);
    assert_equal_shares(&wait_for_bytes(&downloads, 800_000));
    assert_within_bandwidth(sum_bytes(&downloads), 400 << 10, start, "three nodes");
    let call_count = (redis.count_script_calls() - start_call_count) as f64;
    assert!(call_count < 3.0 * 20.0 * start.elapsed().as_secs_f64());
}

#[test]
fn small_responses_share_a_lease() {
    let redis = Redis::start();
    let http = format!("origin_limit_redis main {} timeout=20s;", redis.url());
    let nginx = build_config(&http, "bandwidth=100m redis=main", "").start();
    let (start, start_call_count) = (Instant::now(), redis.count_script_calls());
    assert_eq!(
        nginx.collect_statuses(&Request::get("/small?key=a"), 500),
        [200; 500]
    );
    let call_count = (redis.count_script_calls() - start_call_count) as f64;
    assert!(
        call_count < 15.0 + 20.0 * start.elapsed().as_secs_f64(),
        "{call_count}"
    );
}

#[test]
fn transfers_continue_through_an_outage() {
    let mut redis = Redis::start();
    let nodes = start_fleet(&redis, "500ms");
    let downloads = nodes
        .each_ref()
        .map(|node| start_download(node, "/large?key=a"));
    wait_for_bytes(&downloads, 200_000);
    redis.kill();
    let start = Instant::now();
    let byte_counts = wait_for_bytes(&downloads, 800_000);
    assert_within_bandwidth(byte_counts.iter().sum(), 1000 << 10, start, "the outage");
    assert!(byte_counts.iter().all(|&count| count > 0));
    redis.restart();
    wait_for_bytes(&downloads, 200_000);
}
