//! Overload scenarios for three nodes, with two workers each, that share one backend.

use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::load::{ArrivalProcess, send_open_loop};
use super::origin::{Origin, OriginModel};
use super::{LoadRecording, block_on};
use crate::redis::{Redis, Sentinel};
use crate::{Config, Haproxy, Nginx, Port, wait_until};

pub const CONCURRENCY_LIMIT: usize = 8;
pub const SERVICE_TIME: Duration = Duration::from_millis(100);
/// The rate of high-priority requests, per second.
pub const HIGH_PRIORITY_RATE: u32 = 60;
/// The time in seconds at which the backend of [`run_capacity_drop`] loses half of its capacity.
pub const CAPACITY_DROP_TIME: f64 = 4.0;

const BACKEND_MODEL: OriginModel = OriginModel {
    handler_count: CONCURRENCY_LIMIT,
    service_time: SERVICE_TIME,
};
pub const CAPACITY: u32 = BACKEND_MODEL.capacity();
/// The backend model of [`run_capacity_drop`].
pub const ADAPTIVE_BACKEND_MODEL: OriginModel = super::cold_start::ORIGIN_MODEL;

/// The proxy software and configuration of the three nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proxy {
    /// One fleet-wide concurrency limit in Redis, with `priority=` and `fair=`.
    Gate,
    /// The 0.1 gate: a concurrency limit per node and a FIFO queue. Uses the module at
    /// `ORIGIN_LIMIT_TEST_RELEASED` if that is set, and otherwise the current one.
    Released,
    /// `maxconn` and `set-priority-class`. Each node has the full limit, or a third of it in
    /// `HaproxySplit`.
    Haproxy,
    HaproxySplit,
}

impl Proxy {
    pub const PEERS: [Self; 3] = [Self::Released, Self::Haproxy, Self::HaproxySplit];

    fn name(self) -> &'static str {
        match self {
            Self::Gate => "origin_limit gate",
            Self::Released => "released gate, 8 a node",
            Self::Haproxy => "HAProxy, 8 a node",
            Self::HaproxySplit => "HAProxy, 3 + 3 + 2",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scenario {
    /// Nine low-rate tenants, and one that sends 100 times the rate of each.
    Tenants { rate_per_tenant: u32 },
    /// 10 times the capacity, including high-priority traffic that is below the capacity.
    Priorities,
    /// The `Tenants` traffic, with a reload, a killed worker, a Redis failover and a killed node.
    Faults,
}

/// Three running proxies. The fields are dropped in order, Redis last.
#[derive(Default)]
struct Nodes {
    addresses: Vec<SocketAddr>,
    nginx_nodes: Vec<Nginx>,
    _haproxy_nodes: Vec<(Haproxy, Port)>,
    redis: Option<Redis>,
    /// Replaces `redis` only in scenarios with a failover, because it takes seconds to start.
    sentinel: Option<Sentinel>,
}

impl Nodes {
    fn start(proxy: Proxy, scenario: Scenario, origin: SocketAddr) -> Self {
        let zone =
            format!("origin_limit_zone $proxy_host zone=z:64k concurrency={CONCURRENCY_LIMIT}");
        match proxy {
            Proxy::Gate => {
                let sentinel = (scenario == Scenario::Faults).then(Sentinel::start);
                let redis = sentinel.is_none().then(Redis::start);
                let format_sentinel_arguments = |group: &Sentinel| {
                    format!("{} sentinel={}", group.sentinel.url(), Sentinel::MASTER)
                };
                let url = (sentinel.as_ref().map(format_sentinel_arguments))
                    .or(redis.as_ref().map(Redis::url));
                let url = url.expect("neither Sentinel nor Redis was started");
                let zones = format!("origin_limit_redis main {url}; {zone} redis=main;");
                let gate = "origin_limit zone=z;
                            origin_limit_queue 100 priority=$arg_priority fair=$arg_tenant;";
                let nodes = Self::start_nginx(&build_config(&zones, gate, origin));
                Self {
                    redis,
                    sentinel,
                    ..nodes
                }
            }
            Proxy::Released => {
                let config = build_config(
                    &(zone + ";"),
                    "origin_limit zone=z; origin_limit_queue 100;",
                    origin,
                );
                Self::start_nginx(&match std::env::var_os("ORIGIN_LIMIT_TEST_RELEASED") {
                    Some(path) => config.module(path),
                    None => config,
                })
            }
            Proxy::Haproxy => Self::start_haproxy([CONCURRENCY_LIMIT; 3], origin),
            Proxy::HaproxySplit => {
                Self::start_haproxy([0, 1, 2].map(|node| (CONCURRENCY_LIMIT + node) / 3), origin)
            }
        }
    }

    fn start_nginx(config: &Config) -> Self {
        let nginx_nodes: Vec<Nginx> = (0..3).map(|_| config.clone().start()).collect();
        Self {
            addresses: nginx_nodes.iter().map(Nginx::addr).collect(),
            nginx_nodes,
            ..Self::default()
        }
    }

    fn start_haproxy(connection_limits: [usize; 3], origin: SocketAddr) -> Self {
        let haproxy_nodes = connection_limits.map(|connection_limit| {
            let port = Port::reserve();
            let config = format!(
                "global
                     nbthread 2
                     maxconn 4000
                 defaults
                     mode http
                     http-reuse always
                     timeout connect 5s
                     timeout client 1m
                     timeout server 1m
                     timeout queue 2s
                 listen node
                     bind {}
                     http-request set-priority-class int(-1) if {{ urlp(priority) -m found }}
                     server origin {origin} maxconn {connection_limit}\n",
                port.addr()
            );
            (Haproxy::start(&config, port.addr()), port)
        });
        Self {
            addresses: haproxy_nodes.iter().map(|(_, port)| port.addr()).collect(),
            _haproxy_nodes: haproxy_nodes.into(),
            ..Self::default()
        }
    }

    /// Injects four faults at equal intervals over the first half of `duration`.
    fn inject_faults(&mut self, duration: Duration) {
        let faults: [fn(&mut Self); 4] = [
            |nodes| nodes.nginx_nodes[0].reload(),
            |nodes| nodes.nginx_nodes[1].kill_worker(nodes.nginx_nodes[1].worker_pids()[0]),
            |nodes| nodes.sentinel.iter().for_each(Sentinel::fail_over),
            |nodes| nodes.nginx_nodes[2].kill(),
        ];
        for fault in faults {
            thread::sleep(duration / 8);
            fault(self);
        }
    }
}

fn build_config(zones: &str, gate: &str, origin: SocketAddr) -> Config {
    let http = format!(
        "{zones}
         upstream origin {{ server {origin}; keepalive 128; {gate} }}
         server {{
             listen @ADDR@ reuseport backlog=4096;
             error_log logs/error.log crit;
             location / {{
                 proxy_pass http://origin;
                 proxy_http_version 1.1; proxy_set_header Connection '';
             }}
         }}"
    );
    Config::new(http).workers(2)
}

/// Runs `scenario` for `seconds`. `Clients::Background` are the low-rate tenants or the
/// high-priority requests.
pub fn run_scenario(proxy: Proxy, scenario: Scenario, seconds: f64) -> LoadRecording {
    block_on(async {
        let origin = Origin::start(BACKEND_MODEL).expect("failed to bind the origin's port");
        let mut nodes = Nodes::start(proxy, scenario, origin.addr);
        let primary = nodes.sentinel.as_ref().map(Sentinel::primary);
        if let Some(redis) = primary.or(nodes.redis.as_ref()) {
            // A node uses its local fallback until it has connected.
            wait_until("the nodes to reach Redis", || {
                redis.get_info_field("connected_clients:") > 6
            });
            sleep(Duration::from_secs(1)).await;
        }
        let (servers, duration) = (nodes.addresses.clone(), Duration::from_secs_f64(seconds));
        let format_tenant_target = |index: u32| format!("/?tenant={}", index % 9);
        let (flood_rate, protected_rate, target): (_, _, fn(u32) -> String) = match scenario {
            Scenario::Priorities => (
                10 * CAPACITY - HIGH_PRIORITY_RATE,
                HIGH_PRIORITY_RATE,
                |_| "/?priority=9".into(),
            ),
            Scenario::Tenants {
                rate_per_tenant: each,
            } => (100 * each, 9 * each, format_tenant_target),
            Scenario::Faults => (500, 45, format_tenant_target),
        };
        let start = Instant::now();
        let faults = thread::spawn(move || {
            if scenario == Scenario::Faults {
                nodes.inject_faults(duration);
            }
            nodes
        });
        let results = tokio::join!(
            send_open_loop(
                &servers,
                ArrivalProcess::Uniform(flood_rate),
                duration,
                |_| { "/?tenant=heavy".into() }
            ),
            send_open_loop(
                &servers,
                ArrivalProcess::Poisson(protected_rate),
                duration,
                target
            ),
        );
        drop(faults.join().expect("the fault injection thread panicked"));
        LoadRecording::new(proxy.name(), seconds, start, &origin, results.into())
    })
}

/// Halves the backend's capacity at `CAPACITY_DROP_TIME`. Each node has a third of the rate limit, and
/// `signal` as its `origin_limit_adaptive` parameter.
pub fn run_capacity_drop(signal: &'static str, seconds: f64) -> LoadRecording {
    block_on(async {
        let origin =
            Origin::start(ADAPTIVE_BACKEND_MODEL).expect("failed to bind the origin's port");
        let zone = format!(
            "origin_limit_zone $proxy_host zone=z:64k rate={}r/s;",
            super::BUDGET / 3
        );
        let gate = format!(
            "origin_limit zone=z burst=2 nodelay; origin_limit_queue 20;
             origin_limit_adaptive zone=z {signal};"
        );
        let nodes = Nodes::start_nginx(&build_config(&zone, &gate, origin.addr));
        let (start, duration) = (Instant::now(), Duration::from_secs_f64(seconds));
        let degrade_origin = async {
            sleep(Duration::from_secs_f64(CAPACITY_DROP_TIME)).await;
            origin.set_degraded(true);
        };
        let arrivals = ArrivalProcess::Uniform(3 * ADAPTIVE_BACKEND_MODEL.capacity());
        let (flood, ()) = tokio::join!(
            send_open_loop(&nodes.addresses, arrivals, duration, |_| "/".into()),
            degrade_origin
        );
        LoadRecording::new(signal, seconds, start, &origin, [flood, Vec::new()])
    })
}
