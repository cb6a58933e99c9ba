//! `bandwidth=`: accuracy and shares on one node and in a fleet, and the CPU time of pacing.

use std::fs::File;
use std::net::SocketAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use testbed::process::{Pid, read_cpu_time};
use testbed::redis::Redis;
use testbed::{Config, Connection, Download, Haproxy, Nginx, Port, Request};

use crate::stats::{compute_median, compute_median_ratio};

const WARM_UP: Duration = Duration::from_secs(1);
const INTERVAL: Duration = Duration::from_secs(5);
const MEGABYTE: u64 = 1_000_000;

pub fn run_accuracy_benchmark() {
    println!("## Bandwidth on two workers\n");
    println!("| Bandwidth | Connections | Total | Smallest share | Largest share |");
    println!("| ---: | ---: | ---: | ---: | ---: |");
    let cases = [1, 8, 200];
    // The lower bandwidths need little CPU time, so their cases run concurrently, each with a key.
    for (bytes_per_second, batch_size) in [(100_000, 3), (10 * MEGABYTE, 3), (1000 * MEGABYTE, 1)] {
        let zone = format!("origin_limit_zone $arg_key zone=z:1m bandwidth={bytes_per_second};");
        let nginx = start_nginx(&zone, "origin_limit zone=z;", 2);
        for connection_counts in cases.chunks(batch_size) {
            let start_case = |&count: &usize| {
                start_downloads(&[nginx.addr()], &format!("/large?key={count}"), count)
            };
            let downloads = Vec::from_iter(connection_counts.iter().flat_map(start_case));
            sleep(2 * WARM_UP);
            let mut all_rates = Download::measure_rates(&downloads, INTERVAL).into_iter();
            for &count in connection_counts {
                let rates = Vec::from_iter(all_rates.by_ref().take(count));
                let share = bytes_per_second as f64 / count as f64;
                let to_percent = |rate: f64| 100.0 * rate / share;
                println!(
                    "| {} MB/s | {count} | {:.1}% | {:.0}% | {:.0}% |",
                    bytes_per_second as f64 / MEGABYTE as f64,
                    to_percent(rates.iter().sum()) / count as f64,
                    to_percent(rates.iter().copied().fold(f64::MAX, f64::min)),
                    to_percent(rates.iter().copied().fold(0.0, f64::max)),
                );
            }
        }
    }
    println!();
}

pub fn run_fleet_benchmark() {
    const BYTES_PER_SECOND: u64 = 10 * MEGABYTE;
    println!("## Bandwidth on three nodes\n");
    println!("| Traffic | Total | Calls a second per active node | Total in an outage |");
    println!("| --- | ---: | ---: | ---: |");
    for (name, node_count) in [("even", 3), ("all on one node", 1)] {
        let redis = Redis::start();
        let http = format!(
            "origin_limit_redis main {};
             origin_limit_zone all zone=z:1m bandwidth={BYTES_PER_SECOND} redis=main;",
            redis.url()
        );
        let nodes = [(); 3].map(|()| start_nginx(&http, "origin_limit zone=z;", 2));
        let get_call_rate = |start_count: u64, duration: Duration| {
            (redis.count_script_calls() - start_count) as f64 / duration.as_secs_f64()
        };
        sleep(WARM_UP);
        let start_count = redis.count_script_calls();
        sleep(2 * WARM_UP);
        let heartbeat_rate = get_call_rate(start_count, 2 * WARM_UP);
        let addresses = nodes.each_ref().map(Nginx::addr);
        let downloads = start_downloads(&addresses[..node_count], "/large", 12);
        let measure_percent = || {
            let total_rate: f64 = Download::measure_rates(&downloads, INTERVAL).iter().sum();
            100.0 * total_rate / BYTES_PER_SECOND as f64
        };
        sleep(WARM_UP);
        let start_count = redis.count_script_calls();
        let percent = measure_percent();
        let call_rate = (get_call_rate(start_count, INTERVAL) - heartbeat_rate) / node_count as f64;
        redis.suspend();
        let outage_percent = measure_percent();
        redis.resume();
        println!("| {name} | {percent:.1}% | {call_rate:.1} | {outage_percent:.0}% |");
    }
    println!();
}

pub fn run_cpu_benchmark() {
    println!("## CPU time per gigabyte\n");
    print_pacing_cpu_times();
    print_unpaced_overhead();
}

fn print_pacing_cpu_times() {
    const CONNECTION_COUNT: usize = 8;
    const ROUND_COUNT: usize = 3;
    const DURATION: Duration = Duration::from_secs(2);
    let version @ (major, minor) = Haproxy::get_version();
    let has_bwlim = version >= (2, 7);
    if !has_bwlim {
        println!(
            "HAProxy {major}.{minor} has no `bwlim-out`. To measure it, set \
             `ORIGIN_LIMIT_TEST_HAPROXY` to the path of version 2.7 or later.\n"
        );
    }
    println!(
        "| Throughput | `sendfile_max_chunk` | `bandwidth=` | `limit_rate` | Ratio | HAProxy | Ratio |"
    );
    println!("| ---: | ---: | ---: | ---: | ---: | ---: | ---: |");
    let measure_ms = |address: SocketAddr, pid: Pid| {
        let downloads = start_downloads(&[address], "/large", CONNECTION_COUNT);
        sleep(WARM_UP / 2);
        let start_cpu_time = read_cpu_time(pid);
        let rate: f64 = Download::measure_rates(&downloads, DURATION).iter().sum();
        let gigabytes = rate * DURATION.as_secs_f64() / 1e9;
        (read_cpu_time(pid) - start_cpu_time).as_secs_f64() * 1000.0 / gigabytes
    };
    // 2m is nginx's default. At 40 MB/s, 512k gives `limit_rate` about the write size of `bandwidth=`.
    for (megabytes, max_chunk) in [(40, "2m"), (40, "512k"), (400, "2m")] {
        let bytes_per_second = megabytes * MEGABYTE;
        let zone = format!(
            "sendfile_max_chunk {max_chunk};
             origin_limit_zone all zone=z:1m bandwidth={bytes_per_second};"
        );
        let limit_rate = format!("limit_rate {};", bytes_per_second / CONNECTION_COUNT as u64);
        let [paced, per_request, origin] = ["origin_limit zone=z;", &limit_rate, ""]
            .map(|directives| start_nginx(&zone, directives, 1));
        let rounds = [(); ROUND_COUNT].map(|()| {
            [&paced, &per_request].map(|nginx| measure_ms(nginx.addr(), nginx.worker_pids()[0]))
        });
        let [own_ms, limit_rate_ms] =
            [0, 1].map(|index| compute_median(rounds.map(|round| round[index])));
        let haproxy_cells = has_bwlim.then(|| {
            let port = Port::reserve();
            let haproxy = start_haproxy(port.addr(), origin.addr(), bytes_per_second);
            let haproxy_ms = measure_ms(port.addr(), haproxy.pid());
            format!("{haproxy_ms:.0} ms | {:.2}", own_ms / haproxy_ms)
        });
        println!(
            "| {megabytes} MB/s | {max_chunk} | {own_ms:.0} ms | {limit_rate_ms:.0} ms | {:.2} | {} |",
            own_ms / limit_rate_ms,
            haproxy_cells.as_deref().unwrap_or("not measured |"),
        );
    }
    println!();
}

/// The control is a second location without a limit, which shows the measurement error.
fn print_unpaced_overhead() {
    const ROUND_COUNT: usize = 1000;
    const LOCATIONS: [(&str, &str); 3] = [("a", ""), ("b", "origin_limit zone=z;"), ("c", "")];
    println!("| A key below its bandwidth | No limit | Added time | Control |");
    println!("| --- | ---: | ---: | ---: |");
    let zone = "origin_limit_zone $binary_remote_addr zone=z:1m bandwidth=100g;";
    let locations = LOCATIONS
        .map(|(name, limit)| format!("location /{name}/ {{ {limit} alias @DIR@/html/; }}"));
    let nginx = start_nginx(zone, &locations.concat(), 1);
    let requests = LOCATIONS.map(|(name, _)| Request::get(format!("/{name}/body")));
    for (size, request_count) in [(10_000, 50), (MEGABYTE, 4)] {
        std::fs::write(nginx.directory().join("html/body"), vec![0; size as usize])
            .expect("failed to write the body");
        let (mut connection, mut order) = (nginx.connect(), [0, 1, 2]);
        let mut microseconds = [const { Vec::new() }; 3];
        for _ in 0..ROUND_COUNT {
            fastrand::shuffle(&mut order);
            for index in order {
                let (request, start) = (&requests[index], Instant::now());
                (0..request_count).for_each(|_| assert_eq!(connection.send(request).status, 200));
                microseconds[index].push((start.elapsed() / request_count).as_secs_f64() * 1e6);
            }
        }
        let [plain, paced, control] = microseconds;
        let [paced, control] =
            [paced, control].map(|times| 100.0 * (compute_median_ratio(&times, &plain) - 1.0));
        println!(
            "| Responses of {} kB | {:.0} µs | {paced:+.1}% | {control:+.1}% |",
            size / 1000,
            compute_median(plain),
        );
    }
    println!();
}

/// Serves `/large`, a sparse file in the page cache.
fn start_nginx(http: &str, directives: &str, worker_count: usize) -> Nginx {
    let nginx = Config::new(format!(
        "{http}
         server {{
             listen @ADDR@ reuseport backlog=1024; keepalive_requests 10000000;
             root @DIR@/html; sendfile on; {directives}
         }}"
    ))
    .file("html/large", "")
    .workers(worker_count)
    .start();
    let mut file = File::options()
        .write(true)
        .read(true)
        .open(nginx.directory().join("html/large"));
    let file = file.as_mut().expect("failed to open the file");
    file.set_len(64 * MEGABYTE)
        .expect("failed to resize the file");
    std::io::copy(file, &mut std::io::sink()).expect("failed to read the file");
    nginx
}

/// Opens `count` connections to `addresses` in turn. Each pipelines enough requests for a run.
fn start_downloads(addresses: &[SocketAddr], target: &str, count: usize) -> Vec<Download> {
    let (request, addresses) = (Request::get(target), addresses.iter().cycle());
    let start_download = |&address| {
        let mut connection = Connection::open(address);
        (0..160).for_each(|_| connection.write(&request));
        Download::start(connection, &request)
    };
    addresses.take(count).map(start_download).collect()
}

/// Needs HAProxy 2.7 or later.
fn start_haproxy(address: SocketAddr, origin: SocketAddr, bytes_per_second: u64) -> Haproxy {
    let config = format!(
        "global
             nbthread 1
         listen downloads
             mode http
             timeout client 1m
             timeout connect 1m
             timeout server 1m
             bind {address}
             stick-table type ip size 1k expire 1m store bytes_out_rate(1s)
             filter bwlim-out shared key src limit {bytes_per_second}
             http-response set-bandwidth-limit shared
             server origin {origin}
         "
    );
    Haproxy::start(&(config.trim_end().to_owned() + "\n"), address)
}
