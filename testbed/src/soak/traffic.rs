//! The traffic generator of the soak test.

use std::collections::VecDeque;
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use fastrand::Rng;

use self::TrafficPattern::{Abort, Flood, WithinLimit};
use super::deployment::Route::{
    Cached, Daily, Download, Failing, Gate, Local, Paced, Shared, Slack, Slots, Undersized,
};
use super::deployment::{
    LOCAL_QUOTA, LOCAL_RATE, NODE_COUNT, NodeAddresses, OVER_LIMIT_KEY, Route, SECRET_KEY_PREFIX,
    SHARED_QUOTA,
};
use super::history::ClientKind::{Compliant, OverLimit, UniqueKey};
use super::history::{ClientKind, ClientRequest, History, RequestResult, sleep_seconds};
use crate::{Connection, Request, http2};

/// In seconds: twice the sum of all timeouts on any route.
pub const REQUEST_TIMEOUT: f64 = 8.0;
/// In seconds: the error in a window's length due to millisecond clock resolution.
pub const CLOCK_TOLERANCE: f64 = 0.005;

pub const MAX_COST: u64 = 9;

#[derive(Clone, Copy)]
enum TrafficPattern {
    Flood(usize, f64),
    WithinLimit,
    Abort,
}

/// The client count per route, client kind, routes and traffic pattern of each group.
const CLIENT_GROUPS: [(usize, ClientKind, &[Route], TrafficPattern); 12] = [
    (2, OverLimit, &[Local, Paced, Shared], Flood(10, 0.02)),
    (1, Compliant, &[Local, Paced, Shared], WithinLimit),
    (2, OverLimit, &[Slack], Flood(30, 0.008)),
    (8, OverLimit, &[Slots], Flood(3, 0.1)),
    (20, OverLimit, &[Gate], Flood(3, 0.1)),
    (2, OverLimit, &[Cached], Flood(5, 0.1)),
    (1, OverLimit, &[Failing], Flood(1, 0.5)),
    (2, OverLimit, &[Daily], Flood(10, 0.02)),
    (2, UniqueKey, &[Daily], Flood(50, 0.002)),
    (4, OverLimit, &[Download], Flood(10, 0.02)),
    (1, UniqueKey, &[Undersized], Flood(50, 0.005)),
    (
        1,
        OverLimit,
        &[Shared, Slack, Slots, Gate, Cached, Download],
        Abort,
    ),
];

/// Sends requests until `should_stop` is set, and returns after all of them have completed.
pub fn send_traffic(
    history: &History,
    addresses: &[NodeAddresses; NODE_COUNT],
    seed: u64,
    should_stop: &AtomicBool,
) {
    let mut rng = Rng::with_seed(seed);
    thread::scope(|scope| {
        let mut spawn_client = |client, route, pattern: TrafficPattern| {
            let mut traffic_client =
                TrafficClient::new(history, *addresses, client, route, rng.fork());
            scope.spawn(move || {
                while !should_stop.load(Relaxed) {
                    match pattern {
                        Flood(max_requests, max_interval) => {
                            traffic_client.send_flood(max_requests, max_interval)
                        }
                        WithinLimit => traffic_client.send_within_limit(),
                        Abort => traffic_client.send_and_abort(),
                    }
                }
            });
        };
        for (count, client, routes, pattern) in CLIENT_GROUPS {
            for &route in routes {
                (0..count).for_each(|_| spawn_client(client, route, pattern));
            }
        }
    });
}

/// Sends a request that exceeds `REQUEST_TIMEOUT`, to inject a `Rule::NoHang` violation.
pub fn send_hanging_request(history: &History, addresses: &[NodeAddresses; NODE_COUNT]) {
    let mut traffic_client = TrafficClient::new(history, *addresses, UniqueKey, Gate, Rng::new());
    // Retry, because the gate may reject the request.
    for _ in 0..20 {
        let sent_at = history.now();
        traffic_client.send_request(REQUEST_TIMEOUT + 1.0);
        if history.now() - sent_at >= REQUEST_TIMEOUT {
            break;
        }
    }
}

struct TrafficClient {
    history: History,
    addresses: [NodeAddresses; NODE_COUNT],
    client: ClientKind,
    route: Route,
    rng: Rng,
    own_key: String,
    node: usize,
    /// The keepalive connection, and the send time of its last request.
    connection: Option<(Connection, f64)>,
    /// The completion times of the most recent requests, oldest first.
    completion_times: VecDeque<f64>,
}

impl TrafficClient {
    fn new(
        history: &History,
        addresses: [NodeAddresses; NODE_COUNT],
        client: ClientKind,
        route: Route,
        mut rng: Rng,
    ) -> Self {
        Self {
            history: history.clone(),
            addresses,
            client,
            route,
            own_key: format!("{SECRET_KEY_PREFIX}-{}", rng.u64(..)),
            rng,
            node: 0,
            connection: None,
            completion_times: VecDeque::new(),
        }
    }

    /// Sends up to `max_requests` requests to one node, at most `max_interval` seconds apart.
    fn send_flood(&mut self, max_requests: usize, max_interval: f64) {
        self.choose_node();
        for _ in 0..self.rng.usize(1..=max_requests) {
            let service_seconds = self.choose_service_time();
            self.send_request(service_seconds);
            sleep_seconds(self.rng.f64() * max_interval);
        }
    }

    /// Sends a burst at the maximum rate that the limit allows. Each request is assumed to be
    /// charged at its completion time.
    fn send_within_limit(&mut self) {
        let limit = match self.route {
            Local => LOCAL_QUOTA,
            Paced => LOCAL_RATE,
            _ => SHARED_QUOTA,
        };
        // A local limit is per node, so the client must keep using the same node.
        if self.route == Shared || self.completion_times.is_empty() {
            self.choose_node();
        }
        for _ in 0..self.rng.usize(1..=limit) {
            if self.completion_times.len() == limit {
                let oldest = self
                    .completion_times
                    .pop_front()
                    .expect("limit must be positive");
                sleep_seconds(oldest + 1.0 + CLOCK_TOLERANCE - self.history.now());
            }
            self.send_request(0.0);
            self.completion_times.push_back(self.history.now());
        }
        sleep_seconds(self.rng.f64() * 0.2);
    }

    /// Sends a request and aborts it with an HTTP/2 `RST_STREAM`, a TCP reset or a close.
    fn send_and_abort(&mut self) {
        let [http1_address, http2_address, _] = self.addresses[self.rng.usize(..NODE_COUNT)];
        let target = self
            .route
            .format_target(self.history.now(), self.choose_service_time());
        let (abort_mode, timeout) = (self.rng.u8(..3), self.rng.f64().powi(4) * 0.2);
        let mut connection = Connection::open(if abort_mode == 0 {
            http2_address
        } else {
            http1_address
        });
        let request_bytes = match abort_mode {
            0 => [http2::encode_preface(), http2::encode_get_frame(1, &target)].concat(),
            _ => Request::get(target).to_bytes(),
        };
        // The worker may have been killed.
        let _ = connection.stream().get_mut().write_all(&request_bytes);
        sleep_seconds(timeout);
        match abort_mode {
            0 => {
                let _ = connection
                    .stream()
                    .get_mut()
                    .write_all(&http2::encode_reset_frame(1));
                sleep_seconds(0.01);
            }
            1 => connection.abort(),
            _ => drop(connection),
        }
        self.history.lock_entries().abort_count += 1;
        sleep_seconds(self.rng.f64() * 0.2);
    }

    fn choose_node(&mut self) {
        (self.node, self.connection) = (self.rng.usize(..NODE_COUNT), None);
    }

    fn choose_service_time(&mut self) -> f64 {
        self.rng.f64().powi(2) * 0.2
    }

    fn send_request(&mut self, service_seconds: f64) {
        let key = match self.client {
            OverLimit => OVER_LIMIT_KEY.to_owned(),
            Compliant => self.own_key.clone(),
            UniqueKey => format!("{SECRET_KEY_PREFIX}-{}", self.rng.u64(..)),
        };
        let sent_at = self.history.now();
        let (mut connection, idle_since) = match self.connection.take() {
            Some((connection, idle_since)) => (connection, Some(idle_since)),
            None => (Connection::open(self.addresses[self.node][0]), None),
        };
        let timeout = Some(Duration::from_secs_f64(REQUEST_TIMEOUT));
        let socket = connection.stream().get_ref();
        socket
            .set_read_timeout(timeout)
            .expect("failed to set a socket option");
        let request =
            Request::get(self.route.format_target(sent_at, service_seconds)).header("X-Key", key);
        // Unique keys cost less than `OVER_LIMIT_KEY`, so they must not cause its eviction.
        let cost = if self.client == OverLimit {
            self.rng.u64(1..=MAX_COST)
        } else {
            1
        };
        let request = request.header("X-Cost", cost.to_string());
        let result = connection.try_send(&request);
        let client_request = ClientRequest {
            client: self.client,
            route: self.route,
            node: self.node,
            span: sent_at..self.history.now(),
            idle_since,
            cost,
            result: RequestResult::from_response(&result),
        };
        self.history.lock_entries().requests.push(client_request);
        if result.is_ok_and(|response| response.header("Connection") != Some("close")) {
            self.connection = Some((connection, sent_at));
        }
    }
}
