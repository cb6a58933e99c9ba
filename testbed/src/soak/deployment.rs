//! The servers and nginx configuration of the soak test, and the injection of rule violations.

use std::io::Write;
use std::net::SocketAddr;

use super::Rule;
use super::connections::ConnectionTraffic;
use super::history::{Fetch, History, sleep_seconds};
use super::shared_backend::SharedBackend;
use crate::process::{self, Pid, Signal};
use crate::redis::Sentinel;
use crate::{Backend, BackendResponse, Config, Connection, Nginx, ReceivedRequest, Request};

pub const NODE_COUNT: usize = 3;
/// The prefix of every key. It must not appear in logs or in Redis.
pub const SECRET_KEY_PREFIX: &str = "hunter2";
pub const OVER_LIMIT_KEY: &str = "hunter2-over-limit";

/// Limits in requests per second.
pub const LOCAL_QUOTA: usize = 10;
pub const LOCAL_RATE: usize = 10;
pub const SHARED_QUOTA: usize = 40;
pub const SLACK_QUOTA: usize = 100;
pub const BUDGET: usize = 60;

/// The local `bandwidth=` of [`Route::Download`], in responses per second.
pub const DOWNLOAD_RATE: usize = 10;
const DOWNLOAD_SIZE: usize = 1000;

pub const BUDGET_BURST: usize = 15;
/// The `concurrency=` limit per node.
pub const SLOT_COUNT: usize = 2;
pub const QUEUE_LENGTH: usize = 4;
/// `timeout=` in seconds. It is far above the default, to tolerate a loaded machine.
pub const REDIS_TIMEOUT: f64 = 0.5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// A local quota.
    Local,
    /// A local rate.
    Paced,
    /// A quota in Redis.
    Shared,
    /// A quota in Redis, with slack.
    Slack,
    /// A concurrency limit in a location.
    Slots,
    /// The gate: a budget in Redis, a concurrency limit and a queue.
    Gate,
    /// The gate behind a cache.
    Cached,
    /// The gate, with a backend that closes the connection without a response.
    Failing,
    /// Undersized zones that evict constantly, one local and one in Redis.
    Undersized,
    /// A daily window and a calendar quota in Redis, with mixed costs. Both zones are undersized
    /// for the key count.
    Daily,
    /// A local bandwidth, and a larger one in Redis.
    Download,
}

impl Route {
    pub const PROXIED: [Self; 4] = [Self::Slots, Self::Gate, Self::Cached, Self::Failing];

    /// Returns the request target, which encodes `sent_at` and the backend's `service_seconds`.
    pub fn format_target(self, sent_at: f64, service_seconds: f64) -> String {
        format!("/{self:?}?{sent_at}&{service_seconds}")
    }
}

const HTTP_CONFIG: &str = "
    origin_limit_redis main @SENTINEL@ sentinel=@MASTER@ timeout=@TIMEOUT@ms;
    map $http_x_key $key { default $http_x_key; '' @OVER_LIMIT_KEY@; }

    origin_limit_zone $origin_limit_addr zone=shield:64k guards=10000r/s keys_per_ip=5;
    origin_limit_zone $key zone=local:64k  quota=@LOCAL@r/s tier=origin state=local.state;
    origin_limit_zone $key zone=paced:64k  rate=@PACED@r/s state=paced.state;
    origin_limit_zone $key zone=shared:64k quota=@SHARED@r/s tier=origin state=shared.state
                      redis=main fallback=@FALLBACK@;
    origin_limit_zone $key zone=slack:64k quota=@SLACK@r/s state=slack.state redis=main slack=10%;
    origin_limit_zone $key zone=budget:64k rate=@BUDGET@r/s state=budget.state redis=main;
    origin_limit_zone all  zone=slots:64k    concurrency=@SLOTS@ state=slots.state;
    origin_limit_zone all  zone=inflight:64k concurrency=@INFLIGHT@ state=inflight.state;
    origin_limit_zone $key zone=bytes:64k        bandwidth=@BANDWIDTH@ state=bytes.state;
    origin_limit_zone $key zone=shared_bytes:64k bandwidth=25k state=shared_bytes.state redis=main;
    origin_limit_zone $key zone=undersized:32k        quota=9r/h;
    origin_limit_zone $key zone=shared_undersized:32k quota=9r/m tier=origin redis=main;
    origin_limit_zone $key zone=daily:32k quota=100000000r/d tier=origin state=daily.state redis=main;
    origin_limit_zone $key zone=monthly:32k quota=100000000 period=month anchor=@ANCHOR@ tier=origin
                      state=monthly.state redis=main;

    @SHARING@
    @CONNECTIONS@

    proxy_cache_path cache keys_zone=cache:1m;
    upstream gated {
        server @BACKEND@ max_fails=0;
        server @BACKEND@ max_fails=0;
        origin_limit zone=budget burst=@BUDGET_BURST@ nodelay;
        origin_limit zone=inflight;
        origin_limit_queue @QUEUE_LENGTH@ timeout=2s;
        origin_limit_stale 1h;
        origin_limit_adaptive zone=budget load_header=X-Load min=70% recover=1s;
    }
    server {
        listen @ADDR@;
        listen @ADDR2@ http2;
        error_log logs/requests.log info;
        client_header_buffer_size 256k;
        add_header X-Source $origin_limit_source always;
        proxy_set_header X-Node @NODE@;
        origin_limit zone=shield;

        location /Local   { origin_limit zone=local; empty_gif; }
        location /Paced   { origin_limit zone=paced burst=@PACED_BURST@ nodelay; empty_gif; }
        location /Shared  { origin_limit zone=shared; empty_gif; }
        location /Slack  { origin_limit zone=slack; empty_gif; @SLACK_VIOLATION@ }
        location /Undersized { origin_limit zone=undersized; origin_limit zone=shared_undersized; @UNDERSIZED@; }
        location /Daily   {
            origin_limit zone=daily cost=@COST@;
            origin_limit zone=monthly cost=5 settle=$http_x_cost;
            empty_gif;
        }
        location /Download { origin_limit zone=bytes; origin_limit zone=shared_bytes; @DOWNLOAD_VIOLATION@ return 200 @DOWNLOAD@; }
        location /Usage   { origin_limit_usage zone=daily zone=monthly; }
        location /Slots   { origin_limit zone=slots; proxy_pass http://@BACKEND@; }
        location /Stuck   { proxy_pass http://@BACKEND@; }
        location /        { proxy_pass http://gated; }
        location /Cached  {
            proxy_pass http://gated;
            proxy_cache cache; proxy_cache_key $uri; proxy_cache_valid 1s;
            proxy_cache_lock on; proxy_cache_lock_timeout 1s; proxy_cache_lock_age 1s;
        }
    }";

/// A node's listeners: HTTP/1.1, HTTP/2, and the proxy to the shared backend.
pub type NodeAddresses = [SocketAddr; 3];

pub struct Deployment {
    pub nodes: [Nginx; NODE_COUNT],
    pub redis: Sentinel,
    pub shared_backend: SharedBackend,
    pub connections: ConnectionTraffic,
    _backend: Backend,
}

impl Deployment {
    pub fn start(history: &History, injected_violations: &[Rule]) -> Self {
        let connections = ConnectionTraffic::start(history);
        let (shared_backend, history) = (SharedBackend::start(history), history.clone());
        let backend = Backend::start(move |request| handle_request(&history, request));
        let redis = Sentinel::start();
        let is_injected = |rule| injected_violations.contains(&rule);
        let triple_if_injected =
            |rule, limit: usize| if is_injected(rule) { 3 * limit } else { limit };
        let select_text = |rule, injected_text, default_text| {
            if is_injected(rule) {
                injected_text
            } else {
                default_text
            }
        };

        let nodes = std::array::from_fn(|node| {
            let has_wrong_master = is_injected(Rule::CountingResumes) && node == 1;
            let paced_burst = if is_injected(Rule::CompliantPass) {
                0
            } else {
                LOCAL_RATE
            };
            let config = connections.configure(Config::new(HTTP_CONFIG), injected_violations);
            let nginx = (shared_backend.configure(config, injected_violations))
                .set("NODE", node)
                .set("BACKEND", backend.addr())
                .set("SENTINEL", redis.sentinel.url())
                .set(
                    "MASTER",
                    if has_wrong_master {
                        "unknown"
                    } else {
                        Sentinel::MASTER
                    },
                )
                .set("TIMEOUT", REDIS_TIMEOUT * 1000.0)
                .set("OVER_LIMIT_KEY", OVER_LIMIT_KEY)
                .set("LOCAL", triple_if_injected(Rule::LocalLimits, LOCAL_QUOTA))
                .set("PACED", LOCAL_RATE)
                .set("BANDWIDTH", DOWNLOAD_RATE * DOWNLOAD_SIZE)
                .set("DOWNLOAD", "x".repeat(DOWNLOAD_SIZE))
                .set(
                    "DOWNLOAD_VIOLATION",
                    select_text(Rule::BandwidthLimits, "origin_limit_dry_run on;", ""),
                )
                .set("PACED_BURST", paced_burst)
                .set(
                    "SHARED",
                    triple_if_injected(Rule::FleetLimits, SHARED_QUOTA),
                )
                .set("FALLBACK", select_text(Rule::OutageLimits, "allow", "auto"))
                .set("SLACK", SLACK_QUOTA)
                .set("BUDGET", BUDGET)
                .set("BUDGET_BURST", BUDGET_BURST)
                .set("SLOTS", triple_if_injected(Rule::Concurrency, SLOT_COUNT))
                .set("INFLIGHT", SLOT_COUNT)
                .set("QUEUE_LENGTH", QUEUE_LENGTH)
                .set("ANCHOR", choose_anchor_day())
                .set("COST", select_text(Rule::TrueCounts, "1", "$http_x_cost"))
                .set(
                    "UNDERSIZED",
                    select_text(Rule::ProperAnswers, "return 500", "empty_gif"),
                )
                .set(
                    "SLACK_VIOLATION",
                    select_text(Rule::AllExercised, "origin_limit_dry_run on;", ""),
                )
                .workers(2)
                .start();
            // nginx logs these messages after a worker is killed during a cache operation.
            nginx.allow_log_message("shared memory zone \"cache\" was locked by");
            nginx.allow_log_message("stalled cache updating");
            nginx
        });
        Self {
            nodes,
            redis,
            shared_backend,
            connections,
            _backend: backend,
        }
    }

    pub fn list_addresses(&self) -> [NodeAddresses; NODE_COUNT] {
        self.nodes
            .each_ref()
            .map(|node| [node.addr(), node.addr2(), node.addr3()])
    }

    /// Injects the violations that need no configuration change. Leaks persist until the returned
    /// connections are dropped.
    pub fn inject_violations(
        &self,
        injected_violations: &[Rule],
        exiting_pids: &mut Vec<Pid>,
    ) -> Vec<Connection> {
        let [fault_free_node, second_node, third_node] = &self.nodes;
        let mut connections = Vec::new();
        let mut open_connection = |nginx: &Nginx, bytes: &[u8]| {
            let mut connection = nginx.connect();
            connection
                .stream()
                .get_mut()
                .write_all(bytes)
                .expect("failed to write to nginx");
            connections.push(connection);
        };
        let build_slow_request = |path| Request::get(format!("/{path}?0&20")).to_bytes();
        for rule in injected_violations {
            match rule {
                Rule::NoCrash => {
                    let worker_pid = third_node.worker_pids()[0];
                    process::send_signal(worker_pid, Signal::SIGKILL);
                    third_node.wait_for_log(&format!("{worker_pid} exited on signal"));
                }
                Rule::OldWorkersExit => {
                    open_connection(second_node, &build_slow_request("Stuck"));
                    // nginx accepts connections in order, so this response implies that the slow
                    // request was accepted.
                    second_node.get("/Local");
                    exiting_pids.extend(second_node.worker_pids());
                    second_node.reload();
                }
                Rule::SlotsReturn => open_connection(fault_free_node, &build_slow_request("Gate")),
                Rule::NoHandleLeak => (0..40).for_each(|_| open_connection(fault_free_node, b"")),
                Rule::NoMemoryLeak => {
                    let partial_request = format!("GET /{}", "x".repeat(250_000));
                    (0..40)
                        .for_each(|_| open_connection(fault_free_node, partial_request.as_bytes()));
                }
                Rule::KeysExpire => self
                    .redis
                    .primary()
                    .run_command("SET origin_limit:planted 1"),
                Rule::KeysStaySecret => {
                    self.redis
                        .primary()
                        .run_command(&format!("SETEX origin_limit:{SECRET_KEY_PREFIX} 60 1"));
                }
                _ => {}
            }
        }
        connections
    }

    /// Stops the nodes, and checks their logs for errors and plaintext keys.
    pub fn stop(mut self, history: &History) {
        for (node, nginx) in self.nodes.iter_mut().enumerate() {
            nginx.stop();
            let logs = ["stderr", "error.log", "requests.log", "model.log"];
            let log = logs
                .map(|name| nginx.read_file(&format!("logs/{name}")))
                .concat();
            for line in nginx.find_error_lines(&log) {
                history.add_violation(Rule::NoCrash, format!("node {node} has logged {line}"));
                nginx.allow_log_message(line);
            }
            if let Some(line) = log.lines().find(|line| line.contains(SECRET_KEY_PREFIX)) {
                history.add_violation(
                    Rule::KeysStaySecret,
                    format!("node {node} has logged {line}"),
                );
            }
        }
    }
}

/// Returns a day of the month at least a week from today, so that no period ends during the run.
fn choose_anchor_day() -> u8 {
    let today = jiff::tz::TimeZone::UTC
        .to_datetime(jiff::Timestamp::now())
        .day();
    if (8..22).contains(&today) { 1 } else { 15 }
}

fn handle_request(history: &History, request: &ReceivedRequest) -> BackendResponse {
    let target_parts: Vec<_> = request.target[1..].split(['?', '&']).collect();
    let [sent_at, service_seconds] = [1, 2].map(|index| {
        target_parts[index]
            .parse()
            .expect("the target has an invalid time in seconds")
    });
    let arrived_at = history.now();
    sleep_seconds(service_seconds);
    let route = Route::PROXIED
        .into_iter()
        .find(|route| format!("{route:?}") == target_parts[0]);
    let node = request
        .headers
        .get("X-Node")
        .and_then(|node| node.parse().ok());
    let fetch = route.zip(node).map(|(route, node)| Fetch {
        route,
        node,
        is_over_limit_key: request
            .headers
            .get("X-Key")
            .is_none_or(|key| key == OVER_LIMIT_KEY),
        sent_at,
        span: arrived_at..history.now(),
    });
    history.lock_entries().fetches.extend(fetch);
    match route {
        Some(Route::Failing) => BackendResponse::close_connection(),
        // Alternate the reported load, so that the adaptive limit keeps changing.
        _ => BackendResponse::ok().header("X-Load", if arrived_at % 8.0 < 2.0 { 0.9 } else { 0.1 }),
    }
}
