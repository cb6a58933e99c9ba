//! A worker's CPU time for WebSocket messages of 100 bytes, with and without `meter=messages`.
//!
//! Each round runs all variants in random order. The second plain location is a control that shows
//! the measurement error.

use std::io::Read;
use std::time::Duration;

use testbed::Config;
use testbed::process::read_cpu_time;
use testbed::websocket::{Listener, PROXY_DIRECTIVES, Peer, TEXT, encode_frame};

use crate::stats::{compute_median, compute_median_ratio};

const ROUND_COUNT: usize = 200;
const PAYLOAD: [u8; 100] = [b'x'; 100];

const VARIANTS: [&str; 4] = [
    "",
    "origin_limit zone=quota meter=messages;",
    "origin_limit zone=rate burst=1000000 meter=messages;",
    "",
];

pub fn run_websocket_benchmark() {
    let backend = Listener::bind();
    let format_location =
        |(index, limit)| format!("location = /{index} {{ {limit} {PROXY_DIRECTIVES} }}");
    let nginx = Config::new(format!(
        "origin_limit_zone $binary_remote_addr zone=quota:1m quota=100000000r/m;
         origin_limit_zone $binary_remote_addr zone=rate:1m rate=10000000r/s;
         server {{ listen @ADDR@; {} }}",
        String::from_iter(VARIANTS.iter().enumerate().map(format_location))
    ))
    .set("BACKEND", backend.addr())
    .start();
    let worker = nginx.worker_pids()[0];

    println!("## WebSocket messages\n");
    println!(
        "| Traffic | Plain, per message | `quota=` | `rate=` | Control |\n| --- | ---: | ---: | ---: | ---: |"
    );
    for (name, batch_size, batch_count, is_echoed) in [
        ("One message at a time, echoed", 1, 100, true),
        ("One message at a time, one way", 1, 100, false),
        ("500 messages per write, echoed", 500, 10, true),
        ("500 messages per write, one way", 500, 10, false),
    ] {
        let mut variant_indices = Vec::from_iter(0..VARIANTS.len());
        let mut nanoseconds = vec![Vec::new(); VARIANTS.len()];
        for _ in 0..ROUND_COUNT {
            fastrand::shuffle(&mut variant_indices);
            for &index in &variant_indices {
                let (mut client, mut server) = backend.open(nginx.addr(), &format!("/{index}"));
                let mut run_batches = || {
                    transfer_batches(&mut client, &mut server, batch_size, batch_count, is_echoed);
                    // The kernel updates a process's CPU time when it sleeps.
                    std::thread::sleep(Duration::from_micros(100));
                    read_cpu_time(worker)
                };
                // The first run grows the socket buffers.
                let (start_cpu_time, end_cpu_time) = (run_batches(), run_batches());
                let cpu_time = (end_cpu_time - start_cpu_time).as_nanos() as f64;
                nanoseconds[index].push(cpu_time / (batch_size * batch_count) as f64);
            }
        }
        let plain = compute_median(nanoseconds[0].iter().copied());
        let format_overhead = |times: &Vec<f64>| {
            format!(
                " {:+.1}% |",
                (compute_median_ratio(times, &nanoseconds[0]) - 1.0) * 100.0
            )
        };
        println!(
            "| {name} | {plain:.0} ns |{}",
            String::from_iter(nanoseconds[1..].iter().map(format_overhead))
        );
    }
    println!();
}

fn transfer_batches(
    client: &mut Peer,
    server: &mut Peer,
    batch_size: usize,
    batch_count: usize,
    is_echoed: bool,
) {
    let [messages, replies] =
        [true, false].map(|is_masked| encode_frame(TEXT, &PAYLOAD, is_masked).repeat(batch_size));
    let mut buffer = vec![0; messages.len()];
    let mut transfer = |sender: &mut Peer, receiver: &mut Peer, bytes: &[u8]| {
        sender.write_bytes(bytes);
        let buffer = &mut buffer[..bytes.len()];
        (receiver.stream.read_exact(buffer)).expect("the proxy closed the connection");
        assert!(buffer == bytes);
    };
    for _ in 0..batch_count {
        transfer(client, server, &messages);
        if is_echoed {
            transfer(server, client, &replies);
        }
    }
}
