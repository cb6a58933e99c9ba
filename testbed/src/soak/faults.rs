//! Fault injection for nginx and Redis.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use fastrand::Rng;

use super::deployment::{NODE_COUNT, REDIS_TIMEOUT};
use super::history::{Fault, History, sleep_seconds};
use crate::process::Pid;
use crate::redis::{Redis, Sentinel};
use crate::{Nginx, wait_until};

/// In seconds: the guaranteed time from Redis's recovery until nodes count in it again.
pub const RECOVERY_TIMEOUT: f64 = 2.0;
/// In seconds: the fault-free interval before a round's Redis faults, and after the recovery from
/// them.
const FAULT_FREE_SECONDS: f64 = 2.0;

/// Injects nginx faults. Node 0 gets none and node 1 gets no binary upgrade, so that leaks in
/// long-lived processes can accumulate.
pub struct NodeFaults {
    rng: Rng,
    pending_faults: Vec<Fault>,
    /// Processes that were signalled to shut down gracefully.
    pub exiting_pids: Vec<Pid>,
}

impl NodeFaults {
    pub fn new(rng: Rng) -> Self {
        Self {
            rng,
            pending_faults: Vec::new(),
            exiting_pids: Vec::new(),
        }
    }

    pub fn inject_until_stopped(
        &mut self,
        history: &History,
        nodes: &mut [Nginx; NODE_COUNT],
        should_stop: &AtomicBool,
    ) {
        use Fault::{Kill, Reload, Upgrade};
        while !should_stop.load(Relaxed) {
            if self.pending_faults.is_empty() {
                self.pending_faults = vec![Kill(1), Kill(2), Reload(1), Reload(2), Upgrade(2)];
                self.rng.shuffle(&mut self.pending_faults);
            }
            sleep_seconds(self.rng.f64());
            let fault = self
                .pending_faults
                .pop()
                .expect("pending_faults is empty after a refill");
            history.record_fault(fault, || match fault {
                Kill(node) => {
                    let worker_pid = self.rng.choice(nodes[node].worker_pids());
                    nodes[node].kill_worker(worker_pid.expect("nginx has no worker process"));
                }
                Reload(node) => {
                    self.exiting_pids.extend(nodes[node].worker_pids());
                    nodes[node].reload();
                }
                Upgrade(node) => self.upgrade_binary(&mut nodes[node]),
                _ => unreachable!("{fault:?} is not an nginx fault"),
            });
        }
    }

    fn upgrade_binary(&mut self, nginx: &mut Nginx) {
        let old_master = nginx.master_pid();
        self.exiting_pids.extend(nginx.worker_pids());
        self.exiting_pids.push(old_master);
        nginx.start_upgrade();
        sleep_seconds(self.rng.f64());
        nginx.finish_upgrade();
        // nginx ignores another upgrade signal until the old master has exited.
        wait_until("the old master to exit", || {
            !crate::process::is_running(old_master)
        });
    }
}

#[derive(Clone, Copy, Debug)]
pub enum RedisFault {
    Freeze,
    Restart,
    Failover,
}

impl RedisFault {
    pub const ALL: [Self; 3] = [Self::Freeze, Self::Restart, Self::Failover];

    pub fn choose_random(rng: &mut Rng) -> Self {
        Self::ALL[rng.usize(..Self::ALL.len())]
    }
}

/// Injects each of `faults` into the current primary. An outage of over 1.5 s also triggers a
/// Sentinel failover.
pub fn inject_redis_faults(
    history: &History,
    group: &mut Sentinel,
    faults: &[RedisFault],
    rng: &mut Rng,
) {
    sleep_seconds(FAULT_FREE_SECONDS);
    for fault in faults {
        let address = group.primary().addr();
        let primary = usize::from(group.servers[1].addr() == address);
        let outage_seconds = 0.2 + rng.f64() * 2.3;
        let injected_fault = match fault {
            RedisFault::Freeze => Fault::Freeze,
            RedisFault::Restart => Fault::Restart,
            RedisFault::Failover => Fault::Failover,
        };
        history.record_fault(injected_fault, || {
            match fault {
                RedisFault::Freeze => {
                    group.servers[primary].suspend();
                    sleep_seconds(REDIS_TIMEOUT + outage_seconds);
                    group.servers[primary].resume();
                }
                RedisFault::Restart => {
                    group.servers[primary].kill();
                    sleep_seconds(outage_seconds);
                    group.servers[primary].restart();
                }
                RedisFault::Failover => group.fail_over(),
            }
            wait_until("one primary and one replica", || restore_replication(group));
        });
        sleep_seconds(rng.f64());
    }
    sleep_seconds(RECOVERY_TIMEOUT + FAULT_FREE_SECONDS);
}

/// Demotes the former primary without Sentinel's 8 s delay. Returns whether replication is up.
fn restore_replication(group: &Sentinel) -> bool {
    let master_info: HashMap<String, String> = group
        .sentinel
        .query(&format!("SENTINEL MASTER {}", Sentinel::MASTER));
    if master_info["flags"] != "master" {
        return false;
    }
    let is_primary = |server: &&Redis| server.addr().port().to_string() == master_info["port"];
    let replica = group
        .servers
        .iter()
        .find(|server| !is_primary(server))
        .expect("the group has no replica");
    // A replica refuses commands while it loads the primary's data.
    let try_command = |command: &str| replica.try_query::<String>(command).is_ok();
    try_command(&format!("REPLICAOF 127.0.0.1 {}", master_info["port"]))
        && try_command("CONFIG REWRITE")
        && (replica.query::<String>("INFO replication")).contains("master_link_status:up")
}

/// Records a `Fault::Stall` when connecting to `servers` takes over half of `REDIS_TIMEOUT`, as on
/// an overloaded machine.
pub fn detect_stalls(history: &History, servers: [SocketAddr; 2], should_stop: &AtomicBool) {
    let timeout = Duration::from_secs_f64(REDIS_TIMEOUT);
    while !should_stop.load(Relaxed) {
        let start = history.now();
        for server in servers {
            let _ = redis::Client::open(format!("redis://{server}"))
                .and_then(|client| client.get_connection_with_timeout(timeout));
        }
        sleep_seconds(0.05);
        let span = start..history.now();
        if span.end - span.start > REDIS_TIMEOUT / 2.0 {
            history.lock_entries().faults.push((Fault::Stall, span));
        }
    }
}
