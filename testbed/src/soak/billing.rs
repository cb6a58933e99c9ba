//! A billing zone on three nodes, with faults of Redis and its network, and configuration edits.
//! After each round, the export must equal the costs of the requests that the backend received.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use serde_json::{Value, json};

use super::SetOnDrop;
use crate::backend::Backend;
use crate::redis::{Cluster, Proxy, Redis};
use crate::{Config, Connection, Nginx, Request};

const KEY_COUNT: u32 = 40;
const CLIENT_COUNT: usize = 4;

/// The contract's 5 s, and time for an overloaded machine.
const CONVERGENCE_TIMEOUT: Duration = Duration::from_secs(15);

const NODE_CONFIG: &str = "
    origin_limit_redis main @REDIS@;
    map $arg_key $@VARIABLE@ { default $arg_key; }
    origin_limit_zone $@VARIABLE@ zone=bill:@SIZE@ quota=1000000000 period=month tier=origin
                      redis=main state=bill.state label=$arg_key timezone=@TIMEZONE@ slack=@SLACK@;
    server {
        listen @ADDR@;
        location / {
            origin_limit zone=bill cost=100 settle=$arg_cost;
            proxy_pass http://@BACKEND@;
        }
        location /status { origin_limit_api; }
    }";

/// Each edit sets a placeholder of `NODE_CONFIG` to one of its values. The first is the initial one.
const CONFIG_EDITS: [(&str, [&str; 2]); 4] = [
    ("VARIABLE", ["client", "customer"]),
    ("SIZE", ["1m", "2m"]),
    ("TIMEZONE", ["UTC", "Europe/Berlin"]),
    ("SLACK", ["0", "10%"]),
];

#[derive(Clone, Copy, Debug)]
enum Fault {
    Partition,
    Freeze,
    /// A server restarts from its last snapshot, or empty.
    RollBack,
    Flush,
    /// All nodes move to a new, empty deployment.
    NewUrl,
    Edit,
    RestartNode,
    UpgradeNode,
}

const FAULTS: [Fault; 10] = [
    Fault::RollBack,
    Fault::Edit,
    Fault::Partition,
    Fault::RestartNode,
    Fault::Edit,
    Fault::Freeze,
    Fault::Flush,
    Fault::UpgradeNode,
    Fault::Edit,
    Fault::NewUrl,
];

/// Redis servers that the nodes reach only through proxies.
struct Servers {
    primaries: Vec<Redis>,
    proxies: Vec<Proxy>,
}

impl Servers {
    fn start(is_cluster: bool) -> Self {
        let primaries = match is_cluster {
            true => Cluster::start_with_settings("cluster-require-full-coverage no")
                .primaries
                .into(),
            false => vec![Redis::start()],
        };
        let proxies = Vec::from_iter(primaries.iter().map(|server| Proxy::start(server.addr())));
        for (server, proxy) in primaries.iter().zip(&proxies).filter(|_| is_cluster) {
            server.run_command(&format!(
                "CONFIG SET cluster-announce-port {}",
                proxy.addr().port()
            ));
            server.run_command("CONFIG REWRITE");
        }
        Self { primaries, proxies }
    }

    fn format_directive(&self) -> String {
        let urls = Vec::from_iter(self.proxies.iter().map(Proxy::url)).join(" ");
        urls + if self.proxies.len() > 1 {
            " cluster"
        } else {
            ""
        }
    }

    fn set_loss_interval(&self, interval: u32) {
        (self.proxies.iter()).for_each(|proxy| proxy.set_loss_interval(interval));
    }
}

/// Runs at least one round for `seconds`. Returns the number of requests, or the first difference.
pub fn run_billing_soak(is_cluster: bool, seconds: f64, seed: u64) -> Result<usize, String> {
    let (mut rng, started_at) = (Rng::with_seed(seed), Instant::now());
    let (backend, mut servers) = (Backend::start_ok(), Servers::start(is_cluster));
    let config = Config::new(NODE_CONFIG)
        .workers(2)
        .set("BACKEND", backend.addr());
    let config =
        (CONFIG_EDITS.iter()).fold(config, |config, (name, values)| config.set(name, values[0]));
    let mut nodes = [(); 3].map(|()| {
        config
            .clone()
            .set("REDIS", servers.format_directive())
            .start()
    });
    let mut faults = FAULTS;
    loop {
        let (addresses, should_stop) = (nodes.each_ref().map(Nginx::addr), &AtomicBool::new(false));
        thread::scope(|scope| {
            let _stop = SetOnDrop(should_stop);
            for mut rng in (0..CLIENT_COUNT).map(|_| rng.fork()) {
                scope.spawn(move || {
                    while !should_stop.load(Relaxed) {
                        let (key, cost) = (rng.u32(..KEY_COUNT), rng.u32(..150));
                        let request = Request::get(format!("/?key=k{key}&cost={cost}"));
                        // A node that is restarting refuses the connection.
                        let _ = Connection::try_open(addresses[rng.usize(..addresses.len())])
                            .and_then(|mut connection| connection.try_send(&request));
                        thread::sleep(Duration::from_millis(5));
                    }
                });
            }
            for fault in faults {
                servers.set_loss_interval(150);
                thread::sleep(Duration::from_millis(rng.u64(200..500)));
                inject_fault(fault, &mut servers, &mut nodes, &mut rng);
            }
        });
        servers.set_loss_interval(0);
        compare_export(&nodes[rng.usize(..nodes.len())], &backend)
            .map_err(|difference| format!("after {faults:?}: {difference}"))?;
        if started_at.elapsed().as_secs_f64() >= seconds {
            return Ok(backend.request_count());
        }
        // A flush or a new URL makes the nodes send everything again, which could hide a fault.
        faults = [(); FAULTS.len()].map(|()| FAULTS[rng.usize(..FAULTS.len())]);
    }
}

fn inject_fault(fault: Fault, servers: &mut Servers, nodes: &mut [Nginx; 3], rng: &mut Rng) {
    let (shard, node) = (
        rng.usize(..servers.primaries.len()),
        rng.usize(..nodes.len()),
    );
    let (server, duration) = (
        &mut servers.primaries[shard],
        Duration::from_millis(rng.u64(100..600)),
    );
    match fault {
        Fault::Partition => {
            servers.proxies[shard].start_partition();
            nodes[node].reload();
            thread::sleep(duration);
            servers.proxies[shard].end_partition();
        }
        Fault::Freeze => {
            server.suspend();
            thread::sleep(duration);
            server.resume();
        }
        Fault::RollBack => {
            server.run_command("SAVE");
            thread::sleep(duration);
            server.restart();
        }
        Fault::Flush => {
            server.run_command("FLUSHALL");
            servers.proxies[shard].close_connections();
        }
        Fault::NewUrl => {
            let new_servers = Servers::start(servers.primaries.len() > 1);
            for node in nodes {
                node.set("REDIS", new_servers.format_directive()).reload();
            }
            *servers = new_servers;
        }
        Fault::Edit => {
            let (name, values) = CONFIG_EDITS[rng.usize(..CONFIG_EDITS.len())];
            nodes[node]
                .set(name, values[rng.usize(..values.len())])
                .reload();
        }
        Fault::RestartNode => {
            nodes[node].quit();
            nodes[node].restart();
        }
        Fault::UpgradeNode => {
            let old_master = nodes[node].master_pid();
            nodes[node].start_upgrade();
            thread::sleep(duration);
            nodes[node].finish_upgrade();
            crate::wait_until("the old master to exit", || {
                !crate::process::is_running(old_master)
            });
        }
    }
}

fn compare_export(node: &Nginx, backend: &Backend) -> Result<(), String> {
    let mut expected = BTreeMap::new();
    for request in backend.get_received_requests() {
        let (key, cost) = request.target["/?key=".len()..]
            .split_once("&cost=")
            .expect("a cost");
        *expected.entry(key.to_owned()).or_default() += cost.parse::<u64>().expect("a number");
    }
    expected.retain(|_, used| *used > 0);
    let deadline = Instant::now() + CONVERGENCE_TIMEOUT;
    let readers: [(_, fn(&Nginx) -> _); 2] =
        [("looked up", look_up_usage), ("exported", export_usage)];
    for (verb, read_usage) in readers {
        while let usage = read_usage(node)
            && usage.as_ref() != Some(&expected)
        {
            if Instant::now() > deadline {
                return Err(format!("{verb} {usage:?}, expected {expected:?}"));
            }
            thread::sleep(Duration::from_millis(200));
        }
    }
    Ok(())
}

fn call_api(node: &Nginx, query: &Value) -> Value {
    let request = Request::post("/status", query.to_string());
    node.send(&request.header("Content-Type", "application/json"))
        .json()
}

fn look_up_usage(node: &Nginx) -> Option<BTreeMap<String, u64>> {
    let mut usage = BTreeMap::new();
    for key in (0..KEY_COUNT).map(|index| format!("k{index}")) {
        let reply = call_api(
            node,
            &json!({"action": "lookup", "zone": "bill", "key": key}),
        );
        usage.insert(key, reply["used"].as_u64()?);
    }
    usage.retain(|_, used| *used > 0);
    Some(usage)
}

/// Returns each label's usage in both periods, or `None` if Redis is unavailable.
fn export_usage(node: &Nginx) -> Option<BTreeMap<String, u64>> {
    let mut rows = BTreeMap::new();
    for period in ["current", "previous"] {
        let mut query = json!({"action": "usage", "zone": "bill", "period": period});
        loop {
            let page = call_api(node, &query);
            for row in page["rows"].as_array()? {
                let label = row["label"].as_str().unwrap_or_default().to_owned();
                rows.insert(
                    (label, period, row["id"].to_string()),
                    row["used"].as_u64()?,
                );
            }
            match page["next"].as_str() {
                Some(cursor) => query["cursor"] = cursor.into(),
                None => break,
            }
        }
    }
    let mut usage = BTreeMap::new();
    for ((label, ..), used) in rows.into_iter().filter(|&(_, used)| used > 0) {
        *usage.entry(label).or_default() += used;
    }
    Some(usage)
}
