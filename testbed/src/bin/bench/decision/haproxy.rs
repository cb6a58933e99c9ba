//! One `quota=` zone beside a stick table in one HAProxy thread.

use std::net::TcpStream;

use testbed::batch::{SENTINEL_SUFFIX, WorkerConnections};
use testbed::{Haproxy, Port};

use super::key::KeyKind::{BinaryAddress, Header, Query};
use super::measurement::{BATCH_SIZE, Measurement, measure_batch};
use super::row::{LimitKind, Row, Zone};
use crate::keys::KeyDistribution;
use crate::stats::compute_median;

pub fn run_haproxy_comparison(round_count: usize) {
    println!("## Beside HAProxy\n");
    println!("| Keys | HAProxy | `quota=` | Ratio |\n| --- | ---: | ---: | ---: |");
    for (name, key, key_count, table_type, sample_fetch) in [
        ("One client", BinaryAddress, 1, "ip", "src"),
        ("1,000 of 8 bytes", Query, 1000, "string len 8", "query"),
        (
            "100,000 of 8 bytes",
            Query,
            100_000,
            "string len 8",
            "query",
        ),
        (
            "1,000 API keys",
            Header,
            1000,
            "string len 40",
            "req.hdr(x-api-key)",
        ),
    ] {
        let row = Row::new(name, &[Zone::new(LimitKind::Window("1h"), key)]);
        let measurement = Measurement::new(&row, KeyDistribution::Uniform(key_count), round_count);
        let module = measurement.compare_cpu_time().module;
        let haproxy = measure_stick_table(&measurement, key_count, table_type, sample_fetch);
        let ratio = module / haproxy;
        println!("| {name} | {haproxy:.0} ns | {module:.0} ns | {ratio:.2} |");
    }
    println!();
}

/// The CPU nanoseconds per request of a frontend with a stick table, minus those of one without.
fn measure_stick_table(
    measurement: &Measurement,
    key_count: usize,
    table_type: &str,
    sample_fetch: &str,
) -> f64 {
    let ports = [Port::reserve(), Port::reserve()];
    let addresses @ [baseline_address, limited_address] = ports.each_ref().map(Port::addr);
    // HAProxy also counts the terminating request of each batch.
    let limit = 2 * measurement.request_limit;
    let response_rule = format!(
        "http-request return status 200 content-type text/plain string '{SENTINEL_SUFFIX}'"
    );
    let config = format!(
        "global
             nbthread 1
             maxconn 100
         defaults
             mode http
             timeout client 1h
         frontend baseline
             bind {baseline_address}
             {response_rule}
         frontend limited
             bind {limited_address}
             stick-table type {table_type} size 256k expire 1h store http_req_rate(1h)
             http-request track-sc0 {sample_fetch}
             http-request deny deny_status 429 if {{ sc_http_req_rate(0) gt {limit} }}
             {response_rule}\n"
    );
    let haproxy = Haproxy::start(&config, limited_address);
    let mut connections = addresses.map(|address| {
        let socket = TcpStream::connect(address).expect("HAProxy accepts connections");
        WorkerConnections::from_socket(socket, haproxy.pid())
    });
    let mut run_round = |key_indices: &[usize]| {
        let batch = measurement.template.build_batch("peer", key_indices);
        let mut nanoseconds = [0.0; 2];
        let first_index = fastrand::usize(..2);
        for index in [first_index, 1 - first_index] {
            nanoseconds[index] =
                measure_batch(&mut connections[index], &batch, key_indices.len(), 200);
        }
        nanoseconds[1] - nanoseconds[0]
    };
    for key_indices in Vec::from_iter(0..key_count).chunks(BATCH_SIZE) {
        run_round(key_indices);
    }
    compute_median(measurement.key_indices.chunks(BATCH_SIZE).map(run_round))
}
