//! Finds the key capacity of a 1m zone by binary search, with two requests per key.

use testbed::Config;
use testbed::batch::{self, Batch, WorkerConnections};

use crate::keys::format_key;

/// The name, directive and limit. At 1r/m, a key is admitted twice only if it was evicted.
const LIMITERS: [(&str, &str, &str); 3] = [
    ("`limit_req`", "limit_req", "rate=1r/m"),
    ("`quota=`", "origin_limit", "quota=1r/m"),
    ("`rate=`", "origin_limit", "rate=1r/m"),
];
const KEY_LENGTHS: [usize; 3] = [4, 64, 512];

pub fn run_capacity_benchmark() {
    println!(
        "## Keys in a megabyte\n\nThe largest key count at which at most 1 in 10,000 is evicted.\n"
    );
    let headings = KEY_LENGTHS.map(|length| format!("{length} bytes"));
    println!("| Limiter | {} |", headings.join(" | "));
    println!("| --- |{}", " ---: |".repeat(headings.len()));
    let key_counts: Vec<usize> = (1..1 << 16).collect();
    for (name, directive, limit) in LIMITERS {
        let config = Config::new(format!(
            "{directive}_zone $args zone=z:1m {limit};
             server {{ listen @ADDR@; error_log /dev/null crit; location / {{ {directive} zone=z; empty_gif; }} }}
             {}",
            batch::HTTP_DIRECTIVES
        ));
        let find_capacity = |length| {
            key_counts.partition_point(|&key_count| retains_keys(&config, key_count, length))
        };
        println!(
            "| {name} | {} |",
            KEY_LENGTHS
                .map(|length| find_capacity(length).to_string())
                .join(" | ")
        );
    }
    println!();
}

/// Whether at most 1 in 10,000 of `key_count` keys is evicted.
fn retains_keys(config: &Config, key_count: usize, key_length: usize) -> bool {
    let nginx = config.clone().start();
    let batch = Batch::new(
        "HEAD",
        "/",
        (0..key_count).map(|key_index| format_key(key_index, key_length)),
    );
    let mut connections = WorkerConnections::connect(&nginx);
    assert_eq!(
        connections.send_and_count(&batch, 200),
        key_count,
        "expected the first request of every key to be admitted"
    );
    connections.send_and_count(&batch, 200) <= key_count / 10_000
}
