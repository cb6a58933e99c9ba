//! Zones in Redis: throughput against a Lua limiter, latency, load on Redis and exactness.

mod latency;
mod load;
mod throughput;

use std::time::{Duration, Instant};

use testbed::redis::Redis;
use testbed::{Config, Request, count_max_in_window, run_concurrently};

/// The label and the zone parameter of each tier, with its default `slack=`.
const TIERS: [(&str, &str); 2] = [("edge with slack", ""), ("origin, exact", "tier=origin")];

pub fn run_redis_benchmarks() {
    println!("## Redis\n");
    throughput::measure_throughput();

    println!("| What | Measured |\n| --- | ---: |");
    latency::measure_remote_latency();
    latency::measure_outage_latency();
    load::measure_zipf_operations();
    load::measure_unique_key_memory();
    load::measure_exhausted_key_calls();
    load::measure_memory_per_key();
    measure_exactness();
    println!();
}

/// One worker with a location `/NAME` for each `(NAME, limit)` in `zones`. The key is `$args`.
fn build_node_config(redis_url: &str, zones: &[(&str, &str)]) -> Config {
    let (mut zone_directives, mut locations) = (String::new(), String::new());
    for (name, limit) in zones {
        zone_directives += &format!("origin_limit_zone $args zone={name}:16m {limit};");
        locations += &format!("location = /{name} {{ origin_limit zone={name}; empty_gif; }}");
    }
    Config::new(format!(
        "origin_limit_redis main {redis_url};
         {zone_directives} @HTTP_DIRECTIVES@
         server {{
             listen @ADDR@; keepalive_requests 100000000;
             origin_limit_log_level info; error_log /dev/null error;
             {locations} @LOCATIONS@
         }}"
    ))
    .set("HTTP_DIRECTIVES", "")
    .set("LOCATIONS", "")
}

/// Alternates high and low request rates, and reports the maximum admitted in any second,
/// according to the nodes' `$msec`.
fn measure_exactness() {
    for (label, tier) in TIERS {
        let redis = Redis::start();
        let limit = format!("quota=1000r/s redis=main {tier}");
        let build_config = || {
            build_node_config(&redis.url(), &[("api", &limit)])
                .set("HTTP_DIRECTIVES", "add_header X-Time $msec;")
        };
        let (nodes, start_time) = ([(); 3].map(|()| build_config().start()), Instant::now());
        let mut admission_times = run_concurrently(6, |client_index| {
            let (mut connection, mut admission_times) =
                (nodes[client_index % 3].connect(), Vec::new());
            while start_time.elapsed() < Duration::from_secs(6) {
                if let Some(timestamp) = connection.send(&Request::get("/api?key")).header("x-time")
                {
                    admission_times.push(
                        timestamp
                            .replace('.', "")
                            .parse()
                            .expect("$msec is a number"),
                    );
                }
                let is_low_rate_phase = start_time.elapsed().as_millis() % 1700 < 900;
                std::thread::sleep(Duration::from_micros(if is_low_rate_phase {
                    12_000
                } else {
                    200
                }));
            }
            admission_times
        })
        .concat();
        admission_times.sort_unstable();
        println!(
            "| Most admitted in any second by three nodes at `quota=1000r/s`, {label} | {} |",
            count_max_in_window(&admission_times, 1000)
        );
    }
}
