//! Soak checks for a backend that all nodes share: its concurrency limit, queue order and back-off.

use std::collections::HashSet;
use std::io::{ErrorKind, Write};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use fastrand::Rng;

use super::Rule;
use super::deployment::{NODE_COUNT, NodeAddresses};
use super::history::{
    History, RequestResult, TimeSpan, compute_peak_concurrency, sleep_seconds, spans_overlap,
};
use super::traffic::REQUEST_TIMEOUT;
use crate::{Backend, BackendResponse, Config, Connection, Latch, Nginx, ReceivedRequest, Request};

/// The fleet-wide `concurrency=` limit.
const CONCURRENCY_LIMIT: usize = 4;
const CLIENT_COUNT: usize = 18;
/// In seconds: the guaranteed time, plus a margin for a loaded machine.
const SLOT_RECLAIM_TIMEOUT: f64 = 8.0;
const BACKOFF_PROPAGATION_TIMEOUT: f64 = 4.0;

const HTTP_CONFIG: &str = "
    origin_limit_zone all          zone=model:64k  concurrency=@CAP@ redis=main;
    origin_limit_zone $arg_account zone=paused:64k rate=1000r/s redis=main;
    upstream model {
        server @BACKEND@ max_fails=0;
        origin_limit zone=model;
        origin_limit zone=paused burst=1000 nodelay;
        origin_limit_queue 4 timeout=3s @ORDER@;
        @BACKOFF@
    }
    server {
        listen @ADDR3@;
        error_log logs/model.log info;
        location / { proxy_pass http://model; }
    }";

/// The ID of a request, and the span for which the backend processed it.
type BackendRequest = (String, TimeSpan);

pub struct SharedBackend {
    backend: Backend,
    latch: Latch,
    backend_requests: Arc<Mutex<Vec<BackendRequest>>>,
    /// The IDs of requests with a 200 response. Only these count, because the backend keeps
    /// processing aborted requests.
    completed_ids: Mutex<HashSet<String>>,
    healthy_request_count: usize,
}

impl SharedBackend {
    pub fn start(history: &History) -> Self {
        let (latch, backend_requests) = (
            Latch::default(),
            Arc::<Mutex<Vec<BackendRequest>>>::default(),
        );
        let (history, backend_latch, request_log) = (
            history.clone(),
            latch.clone(),
            Arc::clone(&backend_requests),
        );
        let backend = Backend::start(move |request: &ReceivedRequest| {
            let (arrived_at, request_id) = (
                history.now(),
                request.target.split('?').next().unwrap_or("/"),
            );
            match request_id {
                "/busy" => return BackendResponse::status(429).header("Retry-After", 30),
                "/hold" => backend_latch.wait(),
                _ => sleep_seconds(0.03),
            }
            (request_log.lock().unwrap())
                .push((request_id[1..].to_owned(), arrived_at..history.now()));
            BackendResponse::ok()
        });
        Self {
            backend,
            latch,
            backend_requests,
            completed_ids: Mutex::default(),
            healthy_request_count: 0,
        }
    }

    /// Sets the `@SHARING@` placeholder in `config`.
    pub fn configure(&self, config: Config, injected_violations: &[Rule]) -> Config {
        let omit_if_injected = |rule, text| {
            if injected_violations.contains(&rule) {
                ""
            } else {
                text
            }
        };
        let concurrency_limit = if injected_violations.contains(&Rule::SharedCap) {
            3 * CONCURRENCY_LIMIT
        } else {
            CONCURRENCY_LIMIT
        };
        let http = (HTTP_CONFIG.replace("@CAP@", &concurrency_limit.to_string()))
            .replace("@BACKEND@", &self.backend.addr().to_string())
            .replace(
                "@ORDER@",
                omit_if_injected(Rule::FairTurns, "priority=$arg_priority fair=$arg_tenant"),
            )
            .replace(
                "@BACKOFF@",
                omit_if_injected(Rule::Backoff, "origin_limit_backoff zone=paused;"),
            );
        config.set("SHARING", http)
    }

    /// Sends requests with random tenants and priorities until `should_stop` is set.
    pub fn send_traffic(
        &self,
        history: &History,
        addresses: &[NodeAddresses; NODE_COUNT],
        seed: u64,
        should_stop: &AtomicBool,
    ) {
        let run_client = |mut rng: Rng| {
            while !should_stop.load(Relaxed) {
                let (request_id, tenant) = (rng.u64(..).to_string(), rng.u8(..6).min(3));
                let target = format!("/{request_id}?tenant={tenant}&priority={}", rng.u8(..2));
                let mut connection = send_request(addresses[rng.usize(..NODE_COUNT)][2], &target);
                if rng.u8(..20) == 0 {
                    // Disconnect while the request is queued.
                    sleep_seconds(rng.f64() * 0.05);
                    continue;
                }
                match RequestResult::from_response(&connection.try_read()) {
                    RequestResult::Response { status: 200, .. } => {
                        self.completed_ids.lock().unwrap().insert(request_id);
                    }
                    RequestResult::Response {
                        status: 503,
                        has_retry_after: true,
                        ..
                    }
                    | RequestResult::ConnectionError => sleep_seconds(0.1),
                    RequestResult::TimedOut => history.add_violation(
                        Rule::NoHang,
                        "a request to the shared backend timed out".into(),
                    ),
                    other => history.add_violation(
                        Rule::ProperAnswers,
                        format!("{other:?} from the shared backend"),
                    ),
                }
            }
        };
        let mut rng = Rng::with_seed(seed);
        thread::scope(|scope| {
            for rng in (0..CLIENT_COUNT).map(|_| rng.fork()) {
                scope.spawn(|| run_client(rng));
            }
        });
    }

    /// Checks the round's peak concurrency against `CONCURRENCY_LIMIT`, or 2.5 times that during
    /// outages.
    pub fn check_concurrency_limit(&mut self, history: &History) {
        let outages = history.lock_entries().list_outages();
        let backend_requests = std::mem::take(&mut *self.backend_requests.lock().unwrap());
        let completed_ids = std::mem::take(&mut *self.completed_ids.lock().unwrap());
        let all_spans = (backend_requests.iter())
            .filter_map(|(request_id, span)| completed_ids.contains(request_id).then_some(span));
        let healthy_spans = (all_spans.clone())
            .filter(|span| !outages.iter().any(|outage| spans_overlap(outage, span)));
        self.healthy_request_count += healthy_spans.clone().count();
        for (peak_concurrency, bound, condition) in [
            (
                compute_peak_concurrency(healthy_spans),
                CONCURRENCY_LIMIT,
                "with Redis healthy",
            ),
            (
                compute_peak_concurrency(all_spans),
                CONCURRENCY_LIMIT * 5 / 2,
                "including outages",
            ),
        ] {
            if peak_concurrency > bound as i32 {
                history.add_violation(
                    Rule::SharedCap,
                    format!("{peak_concurrency} in flight {condition}, with a limit of {bound}"),
                );
            }
        }
    }

    /// Checks that requests reached the backend while Redis was healthy. Called once per run,
    /// because an overloaded machine can stall Redis for an entire round.
    pub fn check_coverage(&self, history: &History) {
        if self.healthy_request_count == 0 {
            let details = "nothing reached the shared backend with Redis healthy";
            history.add_violation(Rule::AllExercised, details.into());
        }
    }

    /// Checks that no slot has leaked, that the queue order is correct, and that a back-off reaches
    /// all nodes. Requires that no traffic is running.
    pub fn check_idle_state(&self, history: &History, nodes: &[Nginx; NODE_COUNT]) {
        self.latch.close();
        let mut holders = Vec::new();
        let has_all_slots = poll_until(history, SLOT_RECLAIM_TIMEOUT, || {
            holders.retain_mut(is_response_pending);
            while holders.len() < CONCURRENCY_LIMIT {
                holders.push(send_request(
                    nodes[holders.len() % NODE_COUNT].addr3(),
                    "/hold",
                ));
            }
            self.backend.in_flight_count() >= CONCURRENCY_LIMIT
        });
        if has_all_slots {
            self.check_queue_order(history, &nodes[0], &mut holders);
        } else {
            history.add_violation(
                Rule::SlotsReturn,
                "the idle fleet has leaked a shared slot".into(),
            );
        }
        self.latch.open();
        holders
            .iter_mut()
            .for_each(|holder| drop(holder.try_read()));

        let account = format!("?account={}", history.now());
        let get_status = |node: &Nginx, path: &str| {
            Connection::open(node.addr3())
                .send(&Request::get(format!("{path}{account}")))
                .status
        };
        get_status(&nodes[0], "/busy");
        if !poll_until(history, BACKOFF_PROPAGATION_TIMEOUT, || {
            nodes.iter().all(|node| get_status(node, "/") == 503)
        }) {
            history.add_violation(
                Rule::Backoff,
                "a node still forwards requests after the backend's Retry-After".into(),
            );
        }
    }

    /// Fills the queue of `node`, releases one slot, and checks the order in which the requests are
    /// served.
    fn check_queue_order(&self, history: &History, node: &Nginx, holders: &mut Vec<Connection>) {
        let count_queued = || {
            node.read_file("logs/model.log")
                .matches("GET /audit")
                .count()
        };
        let arrivals = [("a", 0), ("a", 0), ("a", 0), ("a", 0), ("b", 0), ("c", 9)];
        let enqueue = |(index, (tenant, priority))| {
            let initial_count = count_queued();
            let mut waiter = send_request(
                node.addr3(),
                &format!("/audit{index}?tenant={tenant}&priority={priority}"),
            );
            poll_until(history, REQUEST_TIMEOUT, || {
                count_queued() > initial_count || !is_response_pending(&mut waiter)
            });
            waiter
        };
        let mut waiters: Vec<_> = arrivals.into_iter().enumerate().map(enqueue).collect();
        // nginx releases the slot when its client disconnects.
        holders.remove(0).abort();
        waiters
            .iter_mut()
            .for_each(|waiter| drop(waiter.try_read()));
        let backend_requests = self.backend_requests.lock().unwrap();
        let order: String = backend_requests
            .iter()
            .filter_map(|(request_id, _)| request_id.strip_prefix("audit"))
            .collect();
        if order != "5041" {
            history.add_violation(
                Rule::FairTurns,
                format!("the waiters were served in the order {order}, not 5041"),
            );
        }
    }
}

fn send_request(node: SocketAddr, target: &str) -> Connection {
    let mut connection = Connection::open(node);
    let timeout = Some(Duration::from_secs_f64(REQUEST_TIMEOUT));
    let socket = connection.stream().get_mut();
    socket
        .set_read_timeout(timeout)
        .expect("failed to set a socket option");
    // The worker may have been killed.
    let _ = socket.write_all(&Request::get(target).to_bytes());
    connection
}

fn is_response_pending(connection: &mut Connection) -> bool {
    let socket = connection.stream().get_ref();
    socket
        .set_nonblocking(true)
        .expect("failed to set a socket option");
    let would_block =
        (socket.peek(&mut [0])).is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
    socket
        .set_nonblocking(false)
        .expect("failed to set a socket option");
    would_block
}

fn poll_until(
    history: &History,
    timeout_seconds: f64,
    mut condition: impl FnMut() -> bool,
) -> bool {
    let deadline = history.now() + timeout_seconds;
    while !condition() {
        if history.now() > deadline {
            return false;
        }
        sleep_seconds(0.02);
    }
    true
}
