//! Measures the worker's CPU time for one scrape of `origin_limit_metrics`.

use testbed::batch::{self, Batch, WorkerConnections};
use testbed::process::read_cpu_time;
use testbed::{Config, Request};

use crate::keys::format_key;
use crate::stats::compute_median;

const SCRAPE_COUNT: usize = 31;
const BATCH_SIZE: usize = 50_000;

pub fn run_scrape_benchmark() {
    println!(
        "## A metrics scrape\n\nThe worker's CPU time, the median of {SCRAPE_COUNT} scrapes.\n"
    );
    println!("| Zones | Keys in each | Reported | Scrape |\n| --- | ---: | ---: | ---: |");
    for (zone_count, zone_size, limit, key_count) in [
        (1, "10m", "quota=100r/h", 100_000),
        (1, "200m", "quota=100r/h", 2_000_000),
        (1, "1g", "rate=1r/h", 1_000),
        (100, "1m", "quota=100r/h", 10_000),
    ] {
        let format_per_zone = |format_directive: &dyn Fn(usize) -> String| {
            (0..zone_count).map(format_directive).collect::<String>()
        };
        let nginx = Config::new(format!(
            "{}
             server {{ listen @ADDR@; location / {{ {} empty_gif; }} location /metrics {{ origin_limit_metrics; }} }}
             {}",
            format_per_zone(&|zone_index| format!("origin_limit_zone $args zone=z{zone_index}:{zone_size} {limit};")),
            format_per_zone(&|zone_index| format!("origin_limit zone=z{zone_index};")),
            batch::HTTP_DIRECTIVES,
        ))
        .start();
        let mut connections = WorkerConnections::connect(&nginx);
        for start_index in (0..key_count).step_by(BATCH_SIZE) {
            let key_indices = start_index..key_count.min(start_index + BATCH_SIZE);
            let batch = Batch::new(
                "HEAD",
                "/",
                key_indices
                    .clone()
                    .map(|key_index| format_key(key_index, 16)),
            );
            assert_eq!(connections.send_and_count(&batch, 200), key_indices.len());
        }

        let (worker, mut connection) = (nginx.worker_pids()[0], nginx.connect());
        let metrics = nginx.get("/metrics").text();
        let reported_key_count = metrics
            .lines()
            .find_map(|line| line.strip_prefix("origin_limiter_keys{zone=\"z0\"} "));
        let reported_key_count: f64 = reported_key_count
            .and_then(|key_count| key_count.parse().ok())
            .expect("the metrics have origin_limiter_keys for zone z0");
        let milliseconds = compute_median((0..SCRAPE_COUNT).map(|_| {
            let start_cpu_time = read_cpu_time(worker);
            assert_eq!(connection.send(&Request::get("/metrics")).status, 200);
            // The kernel updates the worker's CPU time when the worker is descheduled.
            std::thread::sleep(std::time::Duration::from_millis(20));
            (read_cpu_time(worker) - start_cpu_time).as_secs_f64() * 1e3
        }));
        println!(
            "| {zone_count} of `{zone_size} {limit}` | {key_count} | {reported_key_count} | {milliseconds:.2} ms |"
        );
    }
    println!();
}
