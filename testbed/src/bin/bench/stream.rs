//! The CPU time of a decision in `stream`, compared with `limit_conn` and HAProxy's `conn_rate`.
//!
//! A connection takes about 100 times as long as its decision. So the server is stopped while a
//! batch fills its backlog, and each batch is paired with one for a listener without limits.

use std::io::Read;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use testbed::process::{Pid, Signal, read_cpu_time, send_signal};
use testbed::{Config, Haproxy, Port, TEST_TIMEOUT};

use crate::stats::compute_median;

const ROUND_COUNT: usize = 400;
const BATCH_SIZE: usize = 100;
const LIMIT: usize = ROUND_COUNT * BATCH_SIZE;

pub fn run_stream_benchmark() {
    println!("## A decision in `stream`\n");
    println!(
        "| Clients | Zones | `limit_conn` | HAProxy | `quota=` | `rate=` | `concurrency=` | Control |"
    );
    println!("| --- | ---: | ---: | ---: | ---: | ---: | ---: | ---: |");
    for (client_count, zone_count) in [(1, 1), (1000, 1), (1000, 3)] {
        let [limit_conn, quota, rate, concurrency, control] =
            measure_nginx(client_count, zone_count);
        let haproxy = measure_haproxy(client_count, zone_count);
        let cells = [limit_conn, haproxy, quota, rate, concurrency, control]
            .map(|time| format!("{time:.0} ns"));
        println!("| {client_count} | {zone_count} | {} |", cells.join(" | "));
    }
    println!();
}

fn measure_nginx(client_count: u32, zone_count: usize) -> [f64; 5] {
    // Each variant has a zone's declaration and its limit, with `NAME` for the zone's name.
    let module_zone =
        |limit: String| format!("origin_limit_zone $binary_remote_addr zone=NAME:1m {limit};");
    let variants = [
        (String::new(), String::new()),
        (
            "limit_conn_zone $binary_remote_addr zone=NAME:1m;".into(),
            "limit_conn NAME 1000;".into(),
        ),
        (
            module_zone(format!("quota={LIMIT}r/h")),
            "origin_limit zone=NAME;".into(),
        ),
        (
            module_zone("rate=100r/s".into()),
            format!("origin_limit zone=NAME burst={LIMIT} nodelay;"),
        ),
        (
            module_zone("concurrency=1000".into()),
            "origin_limit zone=NAME;".into(),
        ),
        (String::new(), String::new()),
    ];
    let (ports, mut stream) = ([(); 6].map(|()| Port::reserve()), String::new());
    for ((zone, limit), port) in variants.iter().zip(&ports) {
        let repeat_per_zone = |text: &str| {
            String::from_iter(
                (0..zone_count).map(|index| text.replace("NAME", &format!("z{port}_{index}"))),
            )
        };
        let (zones, limits) = (repeat_per_zone(zone), repeat_per_zone(limit));
        stream += &format!(
            "{zones} server {{ listen {}; error_log logs/error.log error; {limits} return ''; }}\n",
            port.addr()
        );
    }
    let nginx = Config::new("").without_http().stream(&stream).start();
    let times = measure_listeners(nginx.worker_pids()[0], &ports, client_count);
    assert!(nginx.find_log_lines("limiting connections").is_empty());
    times
        .try_into()
        .expect("there are five variants besides the baseline")
}

fn measure_haproxy(client_count: u32, zone_count: usize) -> f64 {
    let ports = [Port::reserve(), Port::reserve()];
    let [baseline_address, limited_address] = ports.each_ref().map(Port::addr);
    let (mut tables, mut rules) = (String::new(), String::new());
    for index in 0..zone_count {
        tables += &format!(
            "backend t{index}\nstick-table type ip size 16k expire 1h store conn_rate(1h)\n"
        );
        rules += &format!(
            "tcp-request connection track-sc{index} src table t{index}
             tcp-request connection reject if {{ sc_conn_rate({index}) gt {} }}\n",
            2 * LIMIT
        );
    }
    let config = format!(
        "global
             nbthread 1
             maxconn 500
         defaults
             mode tcp
             timeout client 1h
             timeout connect 1h
             timeout server 1h
         {tables}
         frontend baseline
             bind {baseline_address}
             tcp-request session reject
         frontend limited
             bind {limited_address}
             {rules}
             tcp-request session reject\n"
    );
    let haproxy = Haproxy::start(&config, limited_address);
    measure_listeners(haproxy.pid(), &ports, client_count)[0]
}

/// Returns the median CPU nanoseconds per connection that each of `ports[1..]` adds to `ports[0]`.
fn measure_listeners(server: Pid, ports: &[Port], client_count: u32) -> Vec<f64> {
    let mut port_indices = Vec::from_iter(0..ports.len());
    let mut nanoseconds = vec![Vec::new(); ports.len()];
    for _ in 0..ROUND_COUNT {
        let first_source = Ipv4Addr::new(127, 1, 0, 0).to_bits();
        let sources = [(); BATCH_SIZE]
            .map(|()| Ipv4Addr::from(first_source + fastrand::u32(1..=client_count)));
        fastrand::shuffle(&mut port_indices);
        for &index in &port_indices {
            let cpu_time = measure_batch(server, ports[index].addr(), &sources);
            nanoseconds[index].push(cpu_time.as_nanos() as f64 / BATCH_SIZE as f64);
        }
    }
    let compute_difference = |times: &Vec<f64>| {
        compute_median(
            times
                .iter()
                .zip(&nanoseconds[0])
                .map(|(time, baseline)| time - baseline),
        )
    };
    nanoseconds[1..].iter().map(compute_difference).collect()
}

fn measure_batch(server: Pid, address: SocketAddr, sources: &[Ipv4Addr]) -> Duration {
    let connect = |&source: &Ipv4Addr| {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        // A reset at close leaves no socket in TIME_WAIT.
        socket.set_linger(Some(Duration::ZERO))?;
        socket.set_read_timeout(Some(TEST_TIMEOUT))?;
        socket.bind(&SocketAddr::from((source, 0)).into())?;
        socket.connect(&address.into()).map(|()| socket)
    };
    send_signal(server, Signal::SIGSTOP);
    let sockets: std::io::Result<Vec<Socket>> = sources.iter().map(connect).collect();
    let start_cpu_time = read_cpu_time(server);
    send_signal(server, Signal::SIGCONT);
    let sockets = sockets.expect("failed to connect");
    // The server closes the last connection last, so this thread sleeps during the batch.
    for mut socket in sockets.iter().rev() {
        if let Err(error) = socket.read(&mut [0]) {
            assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
        }
    }
    // The kernel updates a process's CPU time when it sleeps.
    std::thread::sleep(Duration::from_micros(100));
    read_cpu_time(server) - start_cpu_time
}
