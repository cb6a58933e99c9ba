//! Throughput, latency and Redis's CPU time under `wrk`, against a Lua limiter in the same nginx.
//!
//! The Lua limiter is minimal: one `EVALSHA` of a fixed-window counter per request, on pooled
//! connections. Ratios are paired within short rounds, which run the limiters in random order.

use std::process::Command;

use testbed::Nginx;
use testbed::process::read_cpu_time;
use testbed::redis::Redis;

use super::build_node_config;
use crate::stats::compute_median;

const ROUND_COUNT: usize = 5;

const COUNTER_SCRIPT: &str = "local count = redis.call('INCR', KEYS[1])
                      if count == 1 then redis.call('PEXPIRE', KEYS[1], 60000) end
                      return count";

const PEER_LOCATIONS: &str = "
    location = /none { empty_gif; }
    location = /lua {
        access_by_lua_block {
            local redis = require('nginx.redis'):new()
            assert(redis:connect('127.0.0.1', @REDIS_PORT@))
            local count = assert(redis:evalsha('@HASH@', 1, ngx.var.args))
            redis:set_keepalive(60000, 128)
            if count > 4000 then return ngx.exit(429) end
        }
        empty_gif;
    }";

/// Cycles through 50,000 keys from the index in `args[1]`, and prints one line of results.
const WRK_SCRIPT: &str = "
    local requests, key_index = {}, 0
    function init(args)
        key_index = tonumber(args[1])
        local prefix, suffix = wrk.format('GET', wrk.path .. '?customer-KEY'):match('(.*)KEY(.*)')
        for key = 1, 50000 do
            requests[key] = prefix .. key .. suffix
        end
    end
    function request()
        key_index = key_index % #requests + 1
        return requests[key_index]
    end
    function done(summary, latency)
        print('results', summary.requests, summary.duration, latency:percentile(50), latency:percentile(99))
    end";

/// The location and the label of each limiter. The first is the denominator of the ratios.
const LIMITERS: [(&str, &str); 4] = [
    ("lua", "Lua, one script call per request"),
    ("edge", "edge, default slack"),
    ("origin", "origin, exact"),
    ("none", "none"),
];

/// The result of one `wrk` run. Latencies and CPU time are in microseconds.
struct RoundResult {
    requests_per_second: f64,
    median_latency: f64,
    p99_latency: f64,
    redis_cpu_time: f64,
}

pub fn measure_throughput() {
    let redis = Redis::start();
    let script_hash: String = redis::cmd("SCRIPT")
        .arg("LOAD")
        .arg(COUNTER_SCRIPT)
        .query(&mut redis.connect())
        .expect("Redis loads the script");
    // With the default timeout, a slow reply would switch to the fallback and inflate throughput.
    let nginx = build_node_config(
        &format!("{} timeout=10s", redis.url()),
        &[
            ("edge", "quota=4000r/m redis=main"),
            ("origin", "quota=4000r/m redis=main tier=origin"),
        ],
    )
    .on_system_nginx()
    .set("REDIS_PORT", redis.addr().port())
    .set("HASH", script_hash)
    .set("LOCATIONS", PEER_LOCATIONS)
    .file("load.lua", WRK_SCRIPT)
    .start();

    println!(
        "`quota=4000r/m` over 50,000 keys. Each figure is the median of {ROUND_COUNT} rounds.\n"
    );
    println!(
        "| Connections | Limiter | Requests a second | Against Lua | Median | p99 \
         | Redis's CPU per decision | Decisions a second on one Redis core |\n\
         | ---: | --- | ---: | ---: | ---: | ---: | ---: | ---: |"
    );
    for connection_count in [1, 8, 64] {
        let (mut limiter_indices, mut rounds) = ([0, 1, 2, 3], LIMITERS.map(|_| Vec::new()));
        for _ in 0..ROUND_COUNT {
            fastrand::shuffle(&mut limiter_indices);
            for index in limiter_indices {
                rounds[index].push(run_wrk(&nginx, &redis, LIMITERS[index].0, connection_count));
            }
        }
        for ((_, name), measured) in LIMITERS.iter().zip(&rounds) {
            println!(
                "| {connection_count} | {name} | {} |",
                format_columns(measured, &rounds[0])
            );
        }
    }
    assert!(nginx.find_log_lines("is unavailable").is_empty());
    println!();
}

fn format_columns(measured: &[RoundResult], baseline: &[RoundResult]) -> String {
    let compute_field_median =
        |get_field: fn(&RoundResult) -> f64| compute_median(measured.iter().map(get_field));
    let ratios = measured
        .iter()
        .zip(baseline)
        .map(|(measured, baseline)| measured.requests_per_second / baseline.requests_per_second);
    let redis_cpu_time = compute_field_median(|round| round.redis_cpu_time);
    // Below 2% CPU utilization, Redis's periodic timers dominate its CPU time.
    let decisions_per_core =
        match compute_field_median(|round| round.redis_cpu_time * round.requests_per_second)
            > 20_000.0
        {
            true => format!("{:.0}", 1e6 / redis_cpu_time),
            false => "not the limit".to_owned(),
        };
    format!(
        "{:.0} | {:.2} | {:.0} µs | {:.0} µs | {redis_cpu_time:.1} µs | {decisions_per_core}",
        compute_field_median(|round| round.requests_per_second),
        compute_median(ratios),
        compute_field_median(|round| round.median_latency),
        compute_field_median(|round| round.p99_latency),
    )
}

fn run_wrk(nginx: &Nginx, redis: &Redis, location: &str, connection_count: usize) -> RoundResult {
    let start_cpu_time = read_cpu_time(redis.pid());
    let output = Command::new("wrk")
        .args(["-t1", &format!("-c{connection_count}"), "-d1s", "-s"])
        .arg(nginx.directory().join("load.lua"))
        .args([nginx.url(&format!("/{location}")), "--".into()])
        .arg(fastrand::u32(..50_000).to_string())
        .output()
        .expect("wrk is installed");
    let redis_cpu_time = read_cpu_time(redis.pid()) - start_cpu_time;
    let wrk_output = String::from_utf8_lossy(&output.stdout);
    assert!(
        !wrk_output.contains("Non-2xx") && !wrk_output.contains("Socket errors"),
        "{wrk_output}"
    );
    let (_, results) = wrk_output
        .split_once("results")
        .expect("wrk's output has a results line");
    let fields = Vec::from_iter(results.split_whitespace().flat_map(str::parse::<f64>));
    let [
        request_count,
        duration_microseconds,
        median_latency,
        p99_latency,
    ] = fields[..]
    else {
        panic!("{wrk_output}");
    };
    RoundResult {
        requests_per_second: 1e6 * request_count / duration_microseconds,
        median_latency,
        p99_latency,
        redis_cpu_time: 1e6 * redis_cpu_time.as_secs_f64() / request_count,
    }
}
