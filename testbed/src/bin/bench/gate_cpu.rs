//! A worker's CPU time for a request that the gate admits, compared with plain `proxy_pass`.
//!
//! Paired comparisons of short rounds in random order cancel changes in CPU speed. The second
//! plain upstream is a control that shows the measurement error.

use testbed::process::read_cpu_time;
use testbed::{Config, Request};

use crate::stats::{compute_median, compute_median_ratio};

const ROUND_COUNT: usize = 300;
const BATCH_SIZE: usize = 256;

const RATE_DIRECTIVES: &str = "origin_limit zone=budget burst=100000 nodelay;";
const CONCURRENCY_DIRECTIVES: &str = "origin_limit zone=inflight;
                   origin_limit_queue 1000 priority=$arg_priority fair=$remote_addr;";
const ADAPTIVE_DIRECTIVES: &str = "origin_limit_adaptive zone=budget latency=100x errors=1%;
                        origin_limit_backoff zone=inflight;";

/// The relative increase in CPU time per request with all gate directives: 0.03 is 3%.
pub fn measure_overhead() -> f64 {
    let nanoseconds = measure_variants(&[
        String::new(),
        [RATE_DIRECTIVES, CONCURRENCY_DIRECTIVES, ADAPTIVE_DIRECTIVES].concat(),
    ]);
    compute_median_ratio(&nanoseconds[1], &nanoseconds[0]) - 1.0
}

pub fn run_gate_cpu_benchmark() {
    let variants = [
        ("plain `proxy_pass`", String::new()),
        ("plain `proxy_pass` again", String::new()),
        ("gate: a rate", RATE_DIRECTIVES.to_owned()),
        (
            "gate: a rate, a concurrency cap and a queue",
            [RATE_DIRECTIVES, CONCURRENCY_DIRECTIVES].concat(),
        ),
        (
            "gate: those, an adaptive limit and back-off",
            [RATE_DIRECTIVES, CONCURRENCY_DIRECTIVES, ADAPTIVE_DIRECTIVES].concat(),
        ),
    ];
    let nanoseconds = measure_variants(
        &variants
            .each_ref()
            .map(|(_, directives)| directives.clone()),
    );
    println!("## The gate's CPU cost\n");
    println!("| Upstream | CPU per request | Against plain |\n| --- | ---: | ---: |");
    for ((name, _), measured) in variants.iter().zip(&nanoseconds) {
        let microseconds = compute_median(measured.iter().copied()) / 1000.0;
        let overhead_percent = (compute_median_ratio(measured, &nanoseconds[0]) - 1.0) * 100.0;
        println!("| {name} | {microseconds:.2} µs | {overhead_percent:+.1}% |");
    }
    println!();
}

/// Returns the CPU nanoseconds per request, indexed by variant and then by round.
/// Each of `variants` is the gate directives of one `upstream` block.
fn measure_variants(variants: &[String]) -> Vec<Vec<f64>> {
    let origin =
        Config::new("server { listen @ADDR@; keepalive_requests 1000000; return 200 ok; }");
    let origin = origin.without_module().start();
    let (mut upstreams, mut locations) = (String::new(), String::new());
    for (index, directives) in variants.iter().enumerate() {
        let directives = directives.replace("zone=budget", &format!("zone=budget{index}"));
        upstreams += &format!(
            "origin_limit_zone $proxy_host zone=budget{index}:1m rate=10000000r/s;
             upstream u{index} {{ server @ORIGIN@; keepalive 4; keepalive_requests 1000000; {directives} }}"
        );
        locations += &format!("location = /{index} {{ proxy_pass http://u{index}; }}");
    }
    let nginx = Config::new(format!(
        "origin_limit_zone $proxy_host zone=inflight:1m concurrency=900;
         {upstreams}
         server {{
             listen @ADDR@; keepalive_requests 1000000;
             proxy_http_version 1.1; proxy_set_header Connection '';
             {locations}
         }}"
    ))
    .set("ORIGIN", origin.addr())
    .start();

    let (worker, mut connection) = (nginx.worker_pids()[0], nginx.connect());
    let mut variant_indices: Vec<usize> = (0..variants.len()).collect();
    let mut nanoseconds = vec![Vec::new(); variants.len()];
    for _ in 0..ROUND_COUNT {
        fastrand::shuffle(&mut variant_indices);
        for &index in &variant_indices {
            let (request, start_cpu_time) =
                (Request::get(format!("/{index}")), read_cpu_time(worker));
            let responses = connection.send_pipelined([&request; BATCH_SIZE]);
            assert!(responses.iter().all(|response| response.status == 200));
            nanoseconds[index].push(
                (read_cpu_time(worker) - start_cpu_time).as_nanos() as f64 / BATCH_SIZE as f64,
            );
        }
    }
    nanoseconds
}
