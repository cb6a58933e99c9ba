//! Measures false refusals and over-admission of each limiter at 100 requests per second.

use std::thread::sleep;
use std::time::{Duration, Instant};

use testbed::{Config, Nginx, Request, count_max_in_window};

const QUOTA: usize = 100;
const WINDOW: Duration = Duration::from_secs(1);
const BURST_COUNT: usize = 3;

/// The name, the zone directive and the limit directive.
const LIMITERS: [(&str, &str, &str); 3] = [
    (
        "`limit_req`",
        "limit_req_zone $args zone=z:1m rate=100r/s",
        "limit_req zone=z",
    ),
    (
        "`limit_req burst=99 nodelay`",
        "limit_req_zone $args zone=z:1m rate=100r/s",
        "limit_req zone=z burst=99 nodelay",
    ),
    (
        "`quota=100r/s`",
        "origin_limit_zone $args zone=z:1m quota=100r/s",
        "origin_limit zone=z",
    ),
];

pub fn run_exactness_benchmark() {
    println!(
        "## Exactness\n\nThe limit is {QUOTA} a second. A compliant client sends {QUOTA} at once, \
         {BURST_COUNT} times, a second apart. A greedy one floods, from the start or from just before its \
         first request expires.\n"
    );
    println!("| Limiter | Admitted of the worst compliant burst | Admitted in the worst second |");
    println!("| --- | ---: | ---: |");
    for (name, zone_directive, limit_directive) in LIMITERS {
        let nginx = Config::new(format!(
            "{zone_directive};
             server {{
                 listen @ADDR@; keepalive_requests 1000000000; error_log /dev/null crit;
                 location / {{ {limit_directive}; add_header X-Time $msec; empty_gif; }}
             }}"
        ))
        .start();
        let max_admitted = measure_max_window_admissions(&nginx, Duration::ZERO)
            .max(measure_max_window_admissions(&nginx, WINDOW * 9 / 10));
        println!(
            "| {name} | {} | {max_admitted} |",
            measure_min_burst_admissions(&nginx)
        );
    }
    println!();
}

/// The fewest requests admitted in any of `BURST_COUNT` bursts of `QUOTA`, one `WINDOW` apart.
fn measure_min_burst_admissions(nginx: &Nginx) -> usize {
    let request = Request::get("/?compliant");
    let send_burst = |_| {
        let responses = nginx.connect().send_pipelined([&request; QUOTA]);
        sleep(WINDOW);
        responses
            .iter()
            .filter(|response| response.status == 200)
            .count()
    };
    (0..BURST_COUNT).map(send_burst).min().unwrap_or(0)
}

/// The most requests admitted in any `WINDOW`, with a flood that starts `flood_delay` after the
/// key's first request.
fn measure_max_window_admissions(nginx: &Nginx, flood_delay: Duration) -> usize {
    let request = Request::get(format!("/?greedy{}", flood_delay.as_millis()));
    let mut connection = nginx.connect();
    let mut fetch_admission_time = || {
        let timestamp = connection.send(&request).header("X-Time")?.replace('.', "");
        timestamp.parse::<u64>().ok()
    };
    let mut admission_times = Vec::from_iter(fetch_admission_time());
    sleep(flood_delay);
    let start_time = Instant::now();
    while start_time.elapsed() < 2 * WINDOW {
        admission_times.extend(fetch_admission_time());
    }
    // `$msec` and the limiters' clock round to milliseconds at different times.
    count_max_in_window(&admission_times, WINDOW.as_millis() as u64 - 1)
}
