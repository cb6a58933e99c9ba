//! Tenants with requests of different durations at one gate, and the slots that each one holds.

use std::thread;
use std::time::{Duration, Instant, SystemTime};

use crate::{Backend, BackendResponse, Config, Request, run_concurrently};

pub const SLOT_COUNT: usize = 8;
/// Enough for each tenant to have waiters while it holds all slots.
const CLIENTS_PER_TENANT: usize = SLOT_COUNT + 2;

/// Runs one closed-loop tenant per element of `durations_ms`, on 4 workers, with
/// `fair=$arg_tenant` and `queue_parameters`. Returns the mean number of slots that each holds
/// during `measured_time`, which follows `warmup_time`, according to `$upstream_response_time`.
pub fn measure_slots_held(
    queue_parameters: &str,
    durations_ms: &[u64],
    warmup_time: Duration,
    measured_time: Duration,
) -> Vec<f64> {
    let end = Instant::now() + warmup_time + measured_time;
    let backend = Backend::start(move |request| {
        let duration = (request.headers.get("X-Duration")).and_then(|ms| ms.parse().ok());
        let time_left = end.saturating_duration_since(Instant::now());
        thread::sleep(Duration::from_millis(duration.unwrap_or(0)).min(time_left));
        BackendResponse::ok()
    });
    let window_start = SystemTime::UNIX_EPOCH
        .elapsed()
        .expect("the clock is after 1970")
        + warmup_time;
    let window = window_start.as_secs_f64()..(window_start + measured_time).as_secs_f64();
    let mut nginx = Config::new(
        "origin_limit_zone $proxy_host zone=gpu:64k concurrency=@SLOTS@;
         log_format slots '$arg_tenant $msec $upstream_response_time';
         upstream model {
             server @BACKEND@;
             origin_limit zone=gpu;
             origin_limit_queue 200 timeout=1m fair=$arg_tenant @QUEUE@;
         }
         server {
             listen @ADDR@ reuseport;
             location / { access_log logs/slots.log slots; proxy_pass http://model; }
         }",
    )
    .set("SLOTS", SLOT_COUNT)
    .set("BACKEND", backend.addr())
    .set("QUEUE", queue_parameters)
    .workers(4)
    .start();
    run_concurrently(durations_ms.len() * CLIENTS_PER_TENANT, |client_index| {
        let tenant = client_index % durations_ms.len();
        let request = Request::get(format!("/?tenant={tenant}"))
            .header("X-Duration", durations_ms[tenant].to_string());
        let mut connection = nginx.connect();
        while Instant::now() < end {
            assert_eq!(connection.send(&request).status, 200);
        }
    });
    nginx.quit();
    assert!(backend.peak_in_flight() <= SLOT_COUNT);

    let mut slots_held = vec![0.0; durations_ms.len()];
    for line in nginx.read_file("logs/slots.log").lines() {
        let numbers = Vec::from_iter(line.split(' ').filter_map(|word| word.parse::<f64>().ok()));
        let [tenant, ended_at, duration] = numbers[..] else {
            panic!("expected three numbers in the log line {line:?}");
        };
        let overlap = ended_at.min(window.end) - (ended_at - duration).max(window.start);
        slots_held[tenant as usize] += overlap.max(0.0) / measured_time.as_secs_f64();
    }
    slots_held
}
