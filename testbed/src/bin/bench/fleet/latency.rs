//! The latency of a zone in Redis for one client, compared with a local zone in the same worker.

use std::time::{Duration, Instant};

use testbed::redis::{Proxy, Redis};
use testbed::{Nginx, Request};

use super::{TIERS, build_node_config};
use crate::stats::compute_median;

const LOCAL_ZONE: (&str, &str) = ("local", "quota=100000000r/m");

/// A request's send time and latency, in milliseconds.
type Timing = (f64, f64);

/// Alternates sequential requests to the local zone and the Redis zone for `duration`.
fn sample_latencies(nginx: &Nginx, duration: Duration) -> [Vec<Timing>; 2] {
    let requests = ["/local?key", "/shared?key"].map(Request::get);
    let (mut connection, start_time, mut timings) =
        (nginx.connect(), Instant::now(), [Vec::new(), Vec::new()]);
    let get_elapsed_ms = || start_time.elapsed().as_secs_f64() * 1000.0;
    while start_time.elapsed() < duration {
        for (request, timings) in requests.iter().zip(&mut timings) {
            let send_time = get_elapsed_ms();
            assert_eq!(connection.send(request).status, 200);
            timings.push((send_time, get_elapsed_ms() - send_time));
        }
    }
    timings
}

pub fn measure_remote_latency() {
    let redis = Redis::start();
    let proxy = Proxy::start(redis.addr());
    proxy.set_round_trip_time(Duration::from_millis(5));
    for (label, tier) in TIERS {
        let nginx = build_node_config(
            &proxy.url(),
            &[
                LOCAL_ZONE,
                ("shared", &format!("{} redis=main {tier}", LOCAL_ZONE.1)),
            ],
        )
        .start();
        let timings = sample_latencies(&nginx, Duration::from_secs(2));
        let [local_latency, redis_latency] =
            timings.map(|timings| 1000.0 * compute_median(timings.iter().map(|timing| timing.1)));
        assert!(nginx.find_log_lines("is unavailable").is_empty());
        println!(
            "| Median latency of a hot key with Redis 5 ms away, {label} | {redis_latency:.1} µs, {:.2} times a local zone's |",
            redis_latency / local_latency
        );
    }
}

pub fn measure_outage_latency() {
    let redis = Redis::start();
    let nginx = build_node_config(
        &redis.url(),
        &[
            LOCAL_ZONE,
            (
                "shared",
                &format!("{} tier=origin redis=main", LOCAL_ZONE.1),
            ),
        ],
    )
    .start();
    sample_latencies(&nginx, Duration::from_millis(300));
    redis.suspend();
    let [local_timings, redis_timings] = sample_latencies(&nginx, Duration::from_millis(2500));

    let timeouts = Vec::from_iter(redis_timings.iter().filter(|timing| timing.1 > 40.0));
    let last_timeout_ms = timeouts
        .last()
        .map_or(0.0, |(send_time, latency)| send_time + latency);
    println!(
        "| Redis frozen: requests that time out | {}, the last until {last_timeout_ms:.0} ms |",
        timeouts.len()
    );
    let [local_latency, redis_latency] = [local_timings, redis_timings].map(|timings| {
        let mut latencies = Vec::from_iter(
            timings
                .iter()
                .filter(|timing| timing.0 >= 500.0)
                .map(|timing| timing.1),
        );
        latencies.sort_by(f64::total_cmp);
        latencies[latencies.len() * 99 / 100]
    });
    println!(
        "| Redis frozen: p99 latency from 500 ms on | {redis_latency:.3} ms, a local zone {local_latency:.3} ms |"
    );

    redis.resume();
    let resume_time = Instant::now();
    nginx.wait_for_log("counting resumes");
    println!(
        "| Redis thawed: counting resumes after | {} ms |",
        resume_time.elapsed().as_millis()
    );
}
