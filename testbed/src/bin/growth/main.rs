//! Checks that CPU time and memory grow linearly when the input size is multiplied by 10.

mod billing;
mod bodies;
mod connections;

use std::fs;
use std::ops::Range;
use std::process::ExitCode;

use testbed::batch::{self, Batch, WorkerConnections};
use testbed::process::{Pid, read_status_kilobytes};
use testbed::redis::Redis;
use testbed::{Backend, Config, Nginx, Request, wait_until};

/// The allowed cost ratio for 10 times the input: linear growth, doubled for CPU cache misses.
const MAX_GROWTH_FACTOR: f64 = 20.0;
const SAMPLE_COUNT: usize = 3;
/// The smallest measurable cost. Lower measurements are raised to it.
const NOISE_FLOOR: ResourceCost = [2.0, 512.0];

/// More keys than any zone of 1m holds, so that each key of a flood causes an eviction.
const FULL_ZONE_KEY_COUNT: usize = 80_000;

const HOURLY_QUOTA: &str = "quota=1r/h";

/// CPU time in milliseconds, and peak memory in kilobytes.
type ResourceCost = [f64; 2];
type GrowthCase = (&'static str, usize, fn(usize) -> ResourceCost);

const CASES: &[GrowthCase] = &[
    ("new keys", 100_000, |size| {
        measure_new_keys(size, HOURLY_QUOTA, "")
    }),
    ("new keys, by the calendar and settled", 100_000, |size| {
        measure_new_keys(
            size,
            "quota=9 period=month timezone=Europe/Berlin",
            "settle=$status",
        )
    }),
    ("new keys, with mixed costs in a day", 100_000, |size| {
        measure_new_keys(size, "quota=100000000r/d", "cost=$args")
    }),
    ("new keys, in Redis", 10_000, |size| {
        measure_new_keys(size, "quota=1r/h redis=main", "")
    }),
    ("new keys, in Redis within slack", 50_000, |size| {
        measure_new_keys(size, "quota=1000r/d redis=main slack=10%", "")
    }),
    ("new keys, each with a slot in Redis", 5_000, |size| {
        measure_new_keys(size, "concurrency=1 redis=main", "")
    }),
    ("keys of a flood over a full zone", 100_000, |size| {
        measure_flood(size, "quota=5r/d")
    }),
    ("keys carried into a larger zone", 200_000, |size| {
        measure_resize(size, HOURLY_QUOTA)
    }),
    ("keys carried into a larger state file", 200_000, |size| {
        measure_resize(size, &format!("{HOURLY_QUOTA} state=z.state"))
    }),
    ("zones loaded", 500, |size| {
        measure_reload(format_zones(size, ""), "")
    }),
    ("zones loaded, with state files", 100, |size| {
        measure_reload(format_zones(size, "state=z#.state"), "")
    }),
    ("zones loaded, in Redis", 200, |size| {
        measure_reload(format_zones(size, "redis=main"), "")
    }),
    ("locations loaded", 2000, measure_locations),
    ("gates loaded", 100, measure_gates),
    ("zones of each tier on a request", 8, measure_stacked_zones),
    ("waiters for one slot", 150, |size| {
        measure_queue(size, "slot", "")
    }),
    ("waiters, each a tenant with a priority", 150, |size| {
        measure_queue(size, "slot", "priority=$args fair=$args")
    }),
    ("waiters, each for a rate of its own", 150, |size| {
        measure_queue(size, "own", "")
    }),
];

/// A quadratic case that must fail, which shows that the check detects superlinear growth.
const QUADRATIC_CONTROL: GrowthCase = ("control: N squared locations", 20, |size| {
    measure_locations(size * size)
});

fn main() -> ExitCode {
    rlimit::increase_nofile_limit(8192).expect("failed to raise RLIMIT_NOFILE");
    println!("| Work | N | CPU for N | for 10 N | Memory for N | for 10 N | |");
    println!("| --- | ---: | ---: | ---: | ---: | ---: | --- |");
    // The first argument filters the cases by a substring of their names.
    let name_filter = std::env::args().nth(1).unwrap_or_default();
    let cases = [CASES, billing::CASES, bodies::CASES, connections::CASES].concat();
    let cases = cases.iter().filter(|case| case.0.contains(&name_filter));
    let failure_count = cases.filter(|case| !is_linear(case)).count();
    ExitCode::from(u8::from(is_linear(&QUADRATIC_CONTROL) || failure_count > 0))
}

/// Compares the costs at `base_size` and at 10 times that. The cost at size 1 is subtracted from
/// both, to exclude fixed overhead.
fn is_linear(&(name, base_size, measure): &GrowthCase) -> bool {
    let measure_minimum = |size| {
        let samples = [(); SAMPLE_COUNT].map(|()| measure(size));
        [0, 1].map(|index| {
            samples
                .iter()
                .map(|cost| cost[index])
                .fold(f64::MAX, f64::min)
        })
    };
    let [baseline, base_cost, scaled_cost] = [1, base_size, 10 * base_size].map(measure_minimum);
    let subtract_baseline = |cost: ResourceCost| {
        [0, 1].map(|index| (cost[index] - baseline[index]).max(NOISE_FLOOR[index]))
    };
    let ([millis, kilobytes], scaled_cost) =
        (subtract_baseline(base_cost), subtract_baseline(scaled_cost));
    let (time_ratio, memory_ratio) = (scaled_cost[0] / millis, scaled_cost[1] / kilobytes);
    let is_linear = time_ratio <= MAX_GROWTH_FACTOR && memory_ratio <= MAX_GROWTH_FACTOR;
    let result = if is_linear { "linear" } else { "TOO STEEP" };
    println!(
        "| {name} | {base_size} | {millis:.0} ms | {time_ratio:.1}x | {kilobytes:.0} KB | {memory_ratio:.1}x | {result} |"
    );
    is_linear
}

/// Starts nginx, and Redis if `http` contains `redis=`.
fn start_servers(http: &str, server: &str) -> (Nginx, Option<Redis>) {
    let redis = http.contains("redis=").then(Redis::start);
    let format_directive =
        |redis: &Redis| format!("origin_limit_redis main {} timeout=10s;", redis.url());
    let nginx = Config::new(format!(
        "{} {http} server {{ listen @ADDR@ backlog=4096; {server} }} {}",
        redis.as_ref().map(format_directive).unwrap_or_default(),
        batch::HTTP_DIRECTIVES.replace(" reuseport", ""),
    ));
    (nginx.set("MEGABYTES", 1).start(), redis)
}

/// Returns the CPU time that the master and the worker use during `work`, and their peak memory.
fn measure_cost(nginx: &Nginx, work: impl FnOnce()) -> ResourceCost {
    let list_processes = || nginx.worker_pids().into_iter().chain([nginx.master_pid()]);
    let initial_millis: Vec<_> = list_processes()
        .map(|process| (process, read_cpu_millis(process)))
        .collect();
    work();
    // Wait for a response, which implies that a new worker has finished its initialization.
    WorkerConnections::connect(nginx);
    let get_initial_millis = |process| {
        initial_millis
            .iter()
            .find(|(pid, _)| *pid == process)
            .map_or(0.0, |(_, millis)| *millis)
    };
    let millis =
        list_processes().map(|process| read_cpu_millis(process) - get_initial_millis(process));
    let kilobytes = list_processes().filter_map(|process| read_status_kilobytes(process, "VmHWM"));
    [millis.sum(), kilobytes.sum::<usize>() as f64]
}

/// Returns the total CPU time of all threads of `process`, in milliseconds.
fn read_cpu_millis(process: Pid) -> f64 {
    let threads = fs::read_dir(format!("/proc/{process}/task"))
        .expect("failed to list the process's threads");
    let ids = threads
        .flatten()
        .filter_map(|thread| thread.file_name().to_str()?.parse().ok());
    ids.map(|id| testbed::process::read_cpu_time(Pid::from_raw(id)).as_secs_f64() * 1000.0)
        .sum()
}

/// Repeats `template` `count` times, with each `#` replaced by the index.
fn repeat_template(size: usize, template: &str) -> String {
    (0..size)
        .map(|index| template.replace('#', &index.to_string()) + "\n")
        .collect()
}

fn send_keys(nginx: &Nginx, keys: Range<usize>) {
    let mut lanes = WorkerConnections::connect(nginx);
    for first_key in keys.clone().step_by(2000) {
        let keys = first_key..keys.end.min(first_key + 2000);
        let batch = Batch::new("HEAD", "/", keys.clone().map(|key| key.to_string()));
        assert_eq!(lanes.send_and_count(&batch, 200), keys.len());
    }
}

/// Starts nginx with a zone sized for `key_count` keys. `zone` and `limit` are the parameters of
/// `origin_limit_zone` and `origin_limit`.
fn start_with_zone(key_count: usize, zone: &str, limit: &str) -> (Nginx, Option<Redis>) {
    let zone = format!("origin_limit_zone $args zone=z:@MEGABYTES@m {zone};");
    let server = format!("origin_limit zone=z {limit}; location / {{ empty_gif; }}");
    let (mut nginx, redis) = start_servers(&zone, &server);
    nginx.set("MEGABYTES", key_count.div_ceil(10_000)).reload();
    (nginx, redis)
}

fn measure_new_keys(size: usize, zone: &str, limit: &str) -> ResourceCost {
    let (nginx, _redis) = start_with_zone(size, zone, limit);
    measure_cost(&nginx, || send_keys(&nginx, 0..size))
}

fn measure_flood(key_count: usize, zone: &str) -> ResourceCost {
    let (nginx, _) = start_with_zone(1, zone, "");
    send_keys(&nginx, 0..FULL_ZONE_KEY_COUNT);
    let keys = FULL_ZONE_KEY_COUNT..FULL_ZONE_KEY_COUNT + key_count;
    measure_cost(&nginx, || send_keys(&nginx, keys))
}

fn measure_resize(key_count: usize, zone: &str) -> ResourceCost {
    let (mut nginx, _) = start_with_zone(key_count, zone, "");
    send_keys(&nginx, 0..key_count);
    nginx.set("MEGABYTES", 2 * key_count.div_ceil(10_000));
    let cost = measure_cost(&nginx, || nginx.reload());
    assert_eq!(
        nginx.get("/?0").status,
        429,
        "the resize lost the usage of key 0"
    );
    cost
}

fn format_zones(size: usize, options: &str) -> String {
    repeat_template(
        size,
        &format!("origin_limit_zone $args zone=z#:32k quota=9999r/h {options};"),
    )
}

fn measure_reload(http: String, server: &str) -> ResourceCost {
    let (nginx, _redis) = start_servers(&http, server);
    measure_cost(&nginx, || nginx.reload())
}

fn measure_locations(size: usize) -> ResourceCost {
    measure_reload(
        format_zones(1, ""),
        &repeat_template(size, "location /#/ { origin_limit zone=z0; return 204; }"),
    )
}

fn measure_gates(size: usize) -> ResourceCost {
    let upstream = "upstream u# {
        server @ADDR2@; origin_limit zone=z#; origin_limit_queue 100;
        origin_limit_adaptive zone=z# errors=1%;
    }";
    measure_reload(
        format_zones(size, "") + &repeat_template(size, upstream),
        "",
    )
}

fn measure_stacked_zones(size: usize) -> ResourceCost {
    let http =
        format_zones(size, "") + &format_zones(size, "tier=origin").replace("zone=z", "zone=o");
    let limits = repeat_template(size, "origin_limit zone=z#; origin_limit zone=o#;");
    let (nginx, _) = start_servers(&http, &format!("{limits} location / {{ empty_gif; }}"));
    let mut lanes = WorkerConnections::connect(&nginx);
    // Use only 10 keys, so that both input sizes fit in the CPU cache.
    let batch = Batch::new("HEAD", "/", (0..200).map(|index| (index % 10).to_string()));
    measure_cost(&nginx, || {
        (0..90).for_each(|_| assert_eq!(lanes.send_and_count(&batch, 200), 200))
    })
}

/// Measures `waiter_count` queued requests. Each has its own key, whose permit a prior request
/// consumes.
fn measure_queue(waiter_count: usize, zone: &str, order: &str) -> ResourceCost {
    let (backend, latch) = Backend::start_blocking();
    let http = format!(
        "origin_limit_zone all   zone=slot:64k concurrency=1;
         origin_limit_zone $args zone=own:1m   rate=30r/m;
         upstream gated {{
             server {}; origin_limit zone={zone}; origin_limit_queue {waiter_count} timeout=1m {order};
         }}",
        backend.addr()
    );
    let server = "location / { proxy_pass http://gated; } location /spend { origin_limit zone=own; empty_gif; }";
    let (nginx, _) = start_servers(&http, server);
    let send_request = |target: String| {
        let mut connection = nginx.connect();
        connection.write(&Request::get(target));
        connection
    };
    let _holder = send_request("/hold".to_owned());
    wait_until("the slot to be taken", || backend.in_flight_count() == 1);
    measure_cost(&nginx, || {
        let enqueue_waiter = |key| {
            assert_eq!(nginx.get(&format!("/spend?{key}")).status, 200);
            send_request(format!("/?{key}"))
        };
        let connections: Vec<_> = (0..waiter_count).map(enqueue_waiter).collect();
        wait_until("all requests to be queued", || {
            nginx.find_log_lines("queueing fetch").len() == waiter_count
        });
        latch.open();
        for mut connection in connections {
            assert_eq!(connection.read().status, 200);
        }
    })
}
