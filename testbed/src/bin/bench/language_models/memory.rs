//! A worker's resident memory per open stream.

use testbed::process::read_status_kilobytes;

use super::*;

const STREAM_COUNT: usize = 5000;
/// Each has 100 tokens. Together they reach the maximum number of increments that a stream stores.
const EVENT_COUNT: usize = 100;

/// Returns the kilobytes per stream after one event, and after [`EVENT_COUNT`] more.
fn measure_variant(variant: &str) -> [f64; 2] {
    let listener = bind_backend();
    let nginx = build_config(listener.local_addr().unwrap())
        .connections(3 * STREAM_COUNT)
        .start();
    let read_kilobytes = || read_status_kilobytes(nginx.worker_pids()[0], "RssAnon").unwrap();
    let (baseline, event) = (
        read_kilobytes(),
        build_chat(1, &"word".repeat(100)).token_event,
    );
    let mut streams =
        Vec::from_iter((0..STREAM_COUNT).map(|_| Stream::open(&nginx, &listener, variant)));
    [1, EVENT_COUNT].map(|count| {
        let events = vec![event.clone(); count];
        (streams.iter_mut()).for_each(|stream| stream.forward_events(&events));
        (read_kilobytes() - baseline) as f64 / STREAM_COUNT as f64
    })
}

pub fn print_stream_memory() {
    rlimit::increase_nofile_limit(4 * STREAM_COUNT as u64).expect("failed to raise RLIMIT_NOFILE");
    println!("| Memory per stream, with {STREAM_COUNT} open | After 100 tokens | After 10,000 |");
    println!("| --- | ---: | ---: |");
    for variant in VARIANTS {
        let [short_stream_kilobytes, long_stream_kilobytes] = measure_variant(variant);
        println!("| {variant} | {short_stream_kilobytes:.1} kB | {long_stream_kilobytes:.1} kB |");
    }
    println!();
}
