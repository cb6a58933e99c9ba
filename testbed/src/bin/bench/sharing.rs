//! One backend behind three nodes: the concurrency limit, fair queueing, priorities, the adaptive
//! limit and their CPU cost.

use std::error::Error;
use std::path::Path;
use std::thread;
use std::time::Duration;

use testbed::Config;
use testbed::process::read_cpu_time;
use testbed::storm::ClientGroup::Background;
use testbed::storm::sharing::{
    self, ADAPTIVE_BACKEND_MODEL, CAPACITY, CAPACITY_DROP_TIME, CONCURRENCY_LIMIT,
    HIGH_PRIORITY_RATE, Proxy, SERVICE_TIME, Scenario,
};
use testbed::storm::slot_time::{SLOT_COUNT, measure_slots_held};
use testbed::storm::{ENTIRE_RUN, LoadRecording, send_closed_loop};

use crate::gate_cpu;
use crate::plot::{self, PlotPanel};
use crate::stats::compute_median;

const DURATION_SECONDS: f64 = 9.0;
/// The requests per second of each light tenant, in two runs. The fair share is 8.
const LIGHT_TENANT_RATES: [u32; 2] = [2, 5];
const FAULT_SECONDS: f64 = 16.0;
const CAPACITY_DROP_SECONDS: f64 = 16.0;

/// The target, the measured value, and whether the target is met.
type TargetResult = (String, String, bool);

pub fn run_sharing_benchmark(output_directory: &Path) -> Result<(), Box<dyn Error>> {
    std::fs::create_dir_all(output_directory)?;
    println!(
        "## Sharing a backend\n\nThree nodes of two workers, and a backend that takes {CONCURRENCY_LIMIT} \
         requests at once for {SERVICE_TIME:?} each ({CAPACITY} a second). Requests wait up to 2 s.\n"
    );
    let mut results = measure_fairness(&output_directory.join("sharing.svg"))?;
    results.push(measure_priorities());
    results.extend(measure_slot_time_shares());
    results.extend(measure_fault_recovery());
    results.extend(measure_capacity_drop(
        &output_directory.join("adaptive.svg"),
    )?);
    results.push(measure_dequeue_cost());
    let overhead = gate_cpu::measure_overhead();
    results.push((
        "A request that does not wait costs under 3% more than plain `proxy_pass`".into(),
        format!("{:+.1}%", overhead * 100.0),
        overhead < 0.03,
    ));
    println!("| Target | Measured | Met |\n| --- | ---: | --- |");
    for (target, measured, is_met) in results {
        println!(
            "| {target} | {measured} | {} |",
            if is_met { "yes" } else { "NO" }
        );
    }
    println!();
    Ok(())
}

/// Runs `cases` on one thread each. They use little CPU, and share no server.
fn run_in_parallel<T: Send, const N: usize>(
    cases: [T; N],
    run_case: impl Fn(T) -> LoadRecording + Sync,
) -> [LoadRecording; N] {
    thread::scope(|scope| {
        let recordings = cases.map(|case| scope.spawn(|| run_case(case)));
        recordings.map(|recording| {
            recording
                .join()
                .expect("the load test thread does not panic")
        })
    })
}

fn compare_proxies(scenario: Scenario, client_label: &str) -> [LoadRecording; 4] {
    let run_proxy = |proxy| sharing::run_scenario(proxy, scenario, DURATION_SECONDS);
    let [released, haproxy, haproxy_split] = run_in_parallel(Proxy::PEERS, run_proxy);
    let recordings = [run_proxy(Proxy::Gate), released, haproxy, haproxy_split];
    println!("| | Most in flight | Backend busy | {client_label}: lost | Their p99 wait |");
    println!("| --- | ---: | ---: | ---: | ---: |");
    for recording in &recordings {
        println!(
            "| {} | {} | {:.0}% | {:.1}% | {:.0} ms |",
            recording.name,
            recording.compute_peak_concurrency(ENTIRE_RUN),
            100.0 * recording.compute_utilization(recording.load_interval()),
            100.0 * recording.compute_failure_ratio(Background, ENTIRE_RUN),
            get_p99_wait_ms(recording, ENTIRE_RUN),
        );
    }
    println!();
    recordings
}

fn get_p99_wait_ms(recording: &LoadRecording, time_range: std::ops::Range<f64>) -> f64 {
    (recording.compute_p99_wait(Background, time_range))
        .map_or(f64::NAN, |wait| wait.as_secs_f64() * 1000.0)
}

fn measure_slot_time_shares() -> [TargetResult; 2] {
    let cases: [(&str, &[u64]); 3] = [
        ("fair_by=time", &[1000, 50, 50, 50]),
        ("fair_by=requests", &[1000, 50, 50, 50]),
        ("fair_by=time", &[1000]),
    ];
    let results = testbed::run_concurrently(cases.len(), |index| {
        let (warmup_time, measured_time) = (Duration::from_secs(3), Duration::from_secs(10));
        measure_slots_held(cases[index].0, cases[index].1, warmup_time, measured_time)
    });
    let (by_time, by_requests, lone_slots) = (&results[0], &results[1], results[2][0]);
    [
        (
            "8 slots, four tenants, the first with requests 20 times as long: each has 2 slots within 15%".into(),
            format!("{by_time:.2?} with `fair_by=time`; {by_requests:.2?} without"),
            by_time.iter().all(|slots| (slots / 2.0 - 1.0).abs() <= 0.15),
        ),
        (
            "A lone tenant has all 8".into(),
            format!("{lone_slots:.2}"),
            lone_slots > SLOT_COUNT as f64 - 0.1,
        ),
    ]
}

fn measure_fairness(plot_path: &Path) -> Result<Vec<TargetResult>, Box<dyn Error>> {
    println!(
        "Nine tenants send {} a second each, and one sends {}.\n",
        LIGHT_TENANT_RATES[0],
        100 * LIGHT_TENANT_RATES[0]
    );
    let recordings = compare_proxies(
        Scenario::Tenants {
            rate_per_tenant: LIGHT_TENANT_RATES[0],
        },
        "Light tenants",
    );
    let panels = [
        PlotPanel::with_linear_scale("In flight at the backend", |recording, time_range| {
            recording.compute_peak_concurrency(time_range) as f64
        }),
        PlotPanel::with_linear_scale(
            "Light tenants: requests lost, %",
            |recording, time_range| 100.0 * recording.compute_failure_ratio(Background, time_range),
        ),
        PlotPanel::with_linear_scale("Light tenants: longest wait, ms", get_p99_wait_ms),
    ];
    plot::write_plot(plot_path, &recordings, &panels)?;

    let (gate, tenant_rate) = (&recordings[0], LIGHT_TENANT_RATES[1]);
    let higher_rate_recording = sharing::run_scenario(
        Proxy::Gate,
        Scenario::Tenants {
            rate_per_tenant: tenant_rate,
        },
        DURATION_SECONDS,
    );
    let utilization = gate.compute_utilization(gate.load_interval());
    let mut results = vec![
        check_peak_concurrency("", gate),
        (
            "The backend is at least 90% busy".into(),
            format!("{:.1}%", utilization * 100.0),
            utilization >= 0.9,
        ),
    ];
    for (recording, tenant_rate) in [gate, &higher_rate_recording]
        .into_iter()
        .zip(LIGHT_TENANT_RATES)
    {
        let (sent_count, failed_count) = recording.count_sent_and_failed(Background, ENTIRE_RUN);
        let (wait, max_wait_ms) = (
            get_p99_wait_ms(recording, ENTIRE_RUN),
            3 * SERVICE_TIME.as_millis(),
        );
        results.extend([
            (
                format!("At {tenant_rate} a second each, no request of a light tenant fails"),
                format!("{failed_count} of {sent_count}"),
                failed_count == 0,
            ),
            (
                format!("Their p99 wait is at most {max_wait_ms} ms"),
                format!("{wait:.0} ms"),
                wait <= max_wait_ms as f64,
            ),
        ]);
    }
    Ok(results)
}

fn check_peak_concurrency(condition: &str, recording: &LoadRecording) -> TargetResult {
    let peak_concurrency = recording.compute_peak_concurrency(ENTIRE_RUN);
    (
        format!("At most {CONCURRENCY_LIMIT} in flight{condition}"),
        peak_concurrency.to_string(),
        peak_concurrency <= CONCURRENCY_LIMIT,
    )
}

fn measure_priorities() -> TargetResult {
    println!(
        "{} requests a second, of which {HIGH_PRIORITY_RATE} have a high priority.\n",
        10 * CAPACITY
    );
    let [gate, ..] = compare_proxies(Scenario::Priorities, "High priority");
    let (sent_count, failed_count) = gate.count_sent_and_failed(Background, ENTIRE_RUN);
    (
        "The high priority loses under 0.1%".into(),
        format!("{failed_count} of {sent_count}"),
        failed_count * 1000 < sent_count,
    )
}

fn measure_fault_recovery() -> [TargetResult; 2] {
    let recording = sharing::run_scenario(Proxy::Gate, Scenario::Faults, FAULT_SECONDS);
    let utilization = recording.compute_utilization(FAULT_SECONDS - 3.0..FAULT_SECONDS);
    [
        check_peak_concurrency(
            " through a reload, a killed worker, a Redis failover and a killed node",
            &recording,
        ),
        (
            "At least 90% busy again after those".into(),
            format!("{:.1}%", utilization * 100.0),
            utilization >= 0.9,
        ),
    ]
}

fn measure_capacity_drop(plot_path: &Path) -> Result<Vec<TargetResult>, Box<dyn Error>> {
    let recordings = run_in_parallel(["errors=1%", "latency=2x"], |signal| {
        sharing::run_capacity_drop(signal, CAPACITY_DROP_SECONDS)
    });
    let panels = [
        PlotPanel::with_linear_scale(
            "Successful responses per second",
            LoadRecording::compute_goodput,
        ),
        PlotPanel::with_linear_scale("Errors, %", |recording, time_range| {
            100.0 * recording.compute_error_ratio(time_range)
        }),
    ];
    plot::write_plot(plot_path, &recordings, &panels)?;

    let (remaining_capacity, steady_state_start) = (
        f64::from(ADAPTIVE_BACKEND_MODEL.capacity()) / 2.0,
        CAPACITY_DROP_TIME + 5.0,
    );
    let check_targets = |recording: &LoadRecording| {
        let (name, steady_state_range) =
            (recording.name, steady_state_start..CAPACITY_DROP_SECONDS);
        let (goodput, error_ratio) = (
            recording.compute_goodput(steady_state_range.clone()) / remaining_capacity,
            recording.compute_error_ratio(steady_state_range),
        );
        let min_goodput = (steady_state_start as u32..CAPACITY_DROP_SECONDS as u32 - 1)
            .map(|second| {
                recording.compute_goodput(f64::from(second)..f64::from(second + 2))
                    / remaining_capacity
            })
            .fold(f64::MAX, f64::min);
        [
            (
                format!(
                    "`{name}`: from 5 s after capacity halves, goodput is at least 80% of the remaining capacity"
                ),
                format!("{:.0}%", goodput * 100.0),
                goodput >= 0.8,
            ),
            (
                format!("`{name}`: goodput is at least 80% in every two seconds"),
                format!("{:.0}%", min_goodput * 100.0),
                min_goodput >= 0.8,
            ),
            (
                format!("`{name}`: errors are under 1%"),
                format!("{:.1}%", error_ratio * 100.0),
                error_ratio < 0.01,
            ),
        ]
    };
    Ok(recordings.iter().flat_map(check_targets).collect())
}

/// A worker's CPU time per queued request at `concurrency=1`, with 10 waiters and with 10,000.
fn measure_dequeue_cost() -> TargetResult {
    const REQUEST_COUNT: usize = 8000;
    let origin =
        Config::new("server { listen @ADDR@; keepalive_requests 1000000; return 200 ok; }");
    let origin = origin.without_module().start();
    let nginx = Config::new(
        "origin_limit_zone $proxy_host zone=z:64k concurrency=1;
         upstream origin {
             server @ORIGIN@; keepalive 2; keepalive_requests 1000000;
             origin_limit zone=z; origin_limit_queue 20000 timeout=1m fair=$arg_tenant;
         }
         server {
             listen @ADDR@ backlog=4096; keepalive_requests 1000000;
             error_log logs/error.log crit;
             proxy_http_version 1.1; proxy_set_header Connection '';
             location / { proxy_pass http://origin; }
         }",
    );
    let nginx = nginx
        .set("ORIGIN", origin.addr())
        .connections(12_000)
        .start();
    let worker = nginx.worker_pids()[0];
    let measure_microseconds = |waiter_count: usize| {
        let mut cpu_times = Vec::new();
        let format_target = |client_index: usize| format!("/?tenant={}", client_index % 1000);
        send_closed_loop(
            nginx.addr(),
            waiter_count + 1,
            REQUEST_COUNT,
            format_target,
            || cpu_times.push(read_cpu_time(worker)),
        );
        (cpu_times[1] - cpu_times[0]).as_secs_f64() * 1e6 / REQUEST_COUNT as f64
    };
    let rounds = [(); 3].map(|()| [10, 10_000].map(measure_microseconds));
    let [short_queue_cost, long_queue_cost] =
        [0, 1].map(|case_index| compute_median(rounds.map(|round| round[case_index])));
    (
        "Dequeuing among 10,000 waiters of 1,000 tenants costs at most twice as much as among 10"
            .into(),
        format!("{long_queue_cost:.0} µs against {short_queue_cost:.0} µs, with the whole request"),
        long_queue_cost <= 2.0 * short_queue_cost,
    )
}
