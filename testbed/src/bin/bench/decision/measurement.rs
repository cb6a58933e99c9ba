//! Measures one row at one key distribution, with all sides in the same worker.
//!
//! System calls cost more than a limiter, and CPU speed varies over time. So a round sends the same
//! keys to each side in random order, and subtracts the baseline of that round.

use std::collections::{BTreeSet, HashMap};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use testbed::batch::{Batch, WorkerConnections};
use testbed::process::read_cpu_time;
use testbed::{Config, Connection, Nginx, Request};

use super::config::{Side, build_config};
use super::key::RequestTemplate;
use super::row::{Row, Scenario};
use crate::keys::KeyDistribution;
use crate::stats::compute_median;

pub const BATCH_SIZE: usize = 1024;

/// The memory layout of a server's configuration changes its time by up to 20 ns per request, so
/// the rounds are divided among nginx instances with different server orders.
const INSTANCE_COUNT: usize = 6;
/// From this key count on, one instance is used: cache misses exceed the effect of the layout,
/// and populating the zones takes longer than the rounds.
const SINGLE_INSTANCE_KEY_COUNT: usize = 100_000;

/// The cost per request of the two limiters, in nanoseconds or instructions.
#[derive(Clone, Copy)]
pub struct Comparison {
    pub peer: f64,
    pub module: f64,
}

impl Comparison {
    /// Measurement error can make a cost negative, so each counts as at least 1.
    pub fn get_ratio(self) -> f64 {
        self.module.max(1.0) / self.peer.max(1.0)
    }
}

pub struct Measurement<'a> {
    pub row: &'a Row,
    pub template: RequestTemplate,
    /// The keys of the measured requests: [`BATCH_SIZE`] for each round.
    pub key_indices: Vec<usize>,
    /// How many requests each key may make.
    pub request_limit: usize,
    key_count: usize,
}

impl<'a> Measurement<'a> {
    pub fn new(row: &'a Row, distribution: KeyDistribution, round_count: usize) -> Self {
        let key_count = distribution.get_initial_key_count();
        let key_indices = distribution.sample_indices(round_count * BATCH_SIZE);
        let keys = Vec::from_iter(row.zones.iter().map(|zone| zone.key));
        let method = match row.scenario {
            Scenario::Refused { .. } => "GET",
            _ => "HEAD",
        };
        let request_limit = match row.exceeds_limit() {
            true => 1,
            false => compute_request_limit(&key_indices) * row.worker_count,
        };
        Self {
            row,
            template: RequestTemplate::new(method, &keys, key_count),
            key_indices,
            request_limit,
            key_count,
        }
    }

    /// Returns the median CPU times of all rounds.
    pub fn compare_cpu_time(&self) -> Comparison {
        let instance_count = match self.key_count {
            ..SINGLE_INSTANCE_KEY_COUNT => INSTANCE_COUNT,
            _ => 1,
        };
        let rounds = Vec::from_iter(self.key_indices.chunks(BATCH_SIZE));
        let rounds_per_instance = rounds.len().div_ceil(instance_count);
        let mut samples = Vec::new();
        for (instance_index, rounds) in rounds.chunks(rounds_per_instance).enumerate() {
            let (_nginx, mut connections) = self.start_nginx(self.build_config(instance_index));
            for key_indices in rounds {
                let mut sides = Side::ALL;
                fastrand::shuffle(&mut sides);
                let mut nanoseconds = [0.0; 3];
                for side in sides {
                    nanoseconds[side as usize] =
                        self.run_batch(&mut connections, side, key_indices);
                }
                samples.push(self.subtract_baseline(nanoseconds));
            }
        }
        Comparison {
            peer: compute_median(samples.iter().map(|sample| sample.peer)),
            module: compute_median(samples.iter().map(|sample| sample.module)),
        }
    }

    /// `costs` is indexed by [`Side`]. A refusal has no baseline, so its total cost is compared.
    pub fn subtract_baseline(&self, costs: [f64; 3]) -> Comparison {
        let [baseline, peer, module] = match self.row.scenario {
            Scenario::Refused { .. } => [0.0, costs[1], costs[2]],
            _ => costs,
        };
        Comparison {
            peer: peer - baseline,
            module: module - baseline,
        }
    }

    /// Each `instance_index` below 6 selects a different permutation of the servers.
    pub fn build_config(&self, instance_index: usize) -> Config {
        let mut sides = Side::ALL;
        sides.rotate_left(instance_index % 3);
        if instance_index >= 3 {
            sides.reverse();
        }
        let needs_realip = self.template.needs_realip();
        build_config(self.row, self.request_limit, sides, needs_realip)
    }

    /// Starts nginx, and inserts every key into the zones of both limiters.
    pub fn start_nginx(&self, config: Config) -> (Nginx, WorkerConnections) {
        let nginx = config.start();
        ban_keys(&nginx, &self.row.banned_keys);
        let mut connections = WorkerConnections::connect(&nginx);
        // `burst=1` admits two requests, so a key is over its limit after two passes.
        let pass_count = 1 + usize::from(self.row.exceeds_limit());
        let key_indices = Vec::from_iter(0..self.key_count).repeat(pass_count);
        for side in [Side::Peer, Side::Module] {
            for key_indices in key_indices.chunks(4 * BATCH_SIZE) {
                let batch = self.template.build_batch(side.get_host(), key_indices);
                connections.send_and_count(&batch, 200);
            }
        }
        assert_eq!(
            self.fetch_header_names(&nginx, Side::Peer),
            self.fetch_header_names(&nginx, Side::Module),
            "{}: the two limiters send different response headers",
            self.row.name
        );
        (nginx, connections)
    }

    /// Sends one request per key index, and returns the CPU nanoseconds per request.
    pub fn run_batch(
        &self,
        connections: &mut WorkerConnections,
        side: Side,
        key_indices: &[usize],
    ) -> f64 {
        let expected_status = match self.row.scenario {
            Scenario::Refused { .. } if side != Side::Baseline => 429,
            _ => 200,
        };
        let batch = self.template.build_batch(side.get_host(), key_indices);
        let request_count = key_indices.len() * self.row.worker_count;
        measure_batch(connections, &batch, request_count, expected_status)
    }

    fn fetch_header_names(&self, nginx: &Nginx, side: Side) -> BTreeSet<String> {
        let mut socket = TcpStream::connect(nginx.addr()).expect("nginx accepts connections");
        let request = self.template.format_request(side.get_host(), 0);
        socket.write_all(&request).expect("the socket is writable");
        let lines = BufReader::new(socket).lines().map_while(Result::ok);
        (lines.skip(1))
            .map_while(|line| Some(line.split_once(':')?.0.to_owned()))
            .collect()
    }
}

/// Returns the workers' CPU nanoseconds per request.
/// Panics unless `request_count` responses have `expected_status`.
pub fn measure_batch(
    connections: &mut WorkerConnections,
    batch: &Batch,
    request_count: usize,
    expected_status: u16,
) -> f64 {
    let read_cpu_time = |connections: &WorkerConnections| -> u128 {
        let workers = connections.workers();
        workers.map(|worker| read_cpu_time(worker).as_nanos()).sum()
    };
    let start_time = read_cpu_time(connections);
    let response_count = connections.send_and_count(batch, expected_status);
    assert_eq!(
        response_count, request_count,
        "responses with status {expected_status}"
    );
    (read_cpu_time(connections) - start_time) as f64 / request_count as f64
}

/// The smallest multiple of 100 that admits the most frequent key, with its two setup requests.
/// An arbitrarily high limit would be unrealistic, because a window's precision depends on it.
fn compute_request_limit(key_indices: &[usize]) -> usize {
    let mut request_counts = HashMap::new();
    for index in key_indices {
        *request_counts.entry(index).or_insert(2usize) += 1;
    }
    let max_count = request_counts.into_values().max().unwrap_or(1);
    max_count.next_multiple_of(100)
}

fn ban_keys(nginx: &Nginx, keys: &[String]) {
    let zone = Side::Module.format_zone_name(0);
    let build_request = |key| {
        let body = serde_json::json!({"action": "ban", "zone": zone, "key": key, "for": "1h"});
        Request::post("/", body.to_string()).header("Content-Type", "application/json")
    };
    for keys in keys.chunks(200) {
        let requests = Vec::from_iter(keys.iter().map(build_request));
        let responses = Connection::open(nginx.addr2()).send_pipelined(&requests);
        assert!(responses.iter().all(|response| response.status == 200));
    }
}
