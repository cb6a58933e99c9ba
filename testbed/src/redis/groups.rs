//! Multi-server deployments: Redis Cluster and Sentinel.

use std::ops::Range;

use super::Redis;
use crate::wait_until;

const SLOT_COUNT: usize = 16_384;

/// Three primaries, with a third of the slots each.
pub struct Cluster {
    pub primaries: [Redis; 3],
    settings: String,
}

impl Cluster {
    pub fn start() -> Self {
        Self::start_with_settings("")
    }

    /// Starts a cluster with `settings` appended to each server's configuration.
    pub fn start_with_settings(settings: &str) -> Self {
        let primaries = [(); 3].map(|()| Self::start_node(settings));
        for (index, primary) in primaries.iter().enumerate() {
            add_slots(
                primary,
                SLOT_COUNT * index / 3..SLOT_COUNT * (index + 1) / 3,
            );
            primary.run_command(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1));
        }
        for (from, to) in [(0, 1), (0, 2), (1, 2)] {
            send_cluster_meet(&primaries[from], &primaries[to]);
        }
        let cluster = Self {
            primaries,
            settings: settings.to_owned(),
        };
        cluster.wait_until_state_ok();
        cluster
    }

    /// Starts a single-node cluster, which rejects commands whose keys are in different slots.
    pub fn start_single_node() -> Redis {
        let node = Self::start_node("");
        add_slots(&node, 0..SLOT_COUNT);
        wait_until("the cluster to form", || is_cluster_state_ok(&node));
        node
    }

    fn start_node(settings: &str) -> Redis {
        Redis::start_with_settings(&format!("cluster-enabled yes\n{settings}"))
    }

    pub fn wait_until_state_ok(&self) {
        wait_until("the cluster to form", || {
            self.primaries.iter().all(is_cluster_state_ok)
        });
    }

    /// Adds a primary that has no slots.
    pub fn add_node(&self) -> Redis {
        let node = Self::start_node(&self.settings);
        self.primaries
            .iter()
            .for_each(|primary| send_cluster_meet(&node, primary));
        let id: String = node.query("CLUSTER MYID");
        let lists_new_node =
            |primary: &Redis| primary.query::<String>("CLUSTER NODES").contains(&id);
        wait_until("the node to join", || {
            is_cluster_state_ok(&node) && self.primaries.iter().all(lists_new_node)
        });
        node
    }

    pub fn add_replica(&self, primary: &Redis) -> Redis {
        let replica = self.add_node();
        let id: String = primary.query("CLUSTER MYID");
        replica.run_command(&format!("CLUSTER REPLICATE {id}"));
        replica.wait_for_sync_with(primary);
        let lists_new_node = |node: &Redis| {
            !node
                .query::<Vec<String>>(&format!("CLUSTER REPLICAS {id}"))
                .is_empty()
        };
        wait_until("all primaries to list the replica", || {
            self.primaries.iter().all(lists_new_node)
        });
        replica
    }

    /// Returns the URLs of the primaries, separated by spaces.
    pub fn urls(&self) -> String {
        self.primaries.each_ref().map(Redis::url).join(" ")
    }
}

fn add_slots(node: &Redis, slots: Range<usize>) {
    let slots = Vec::from_iter(slots.map(|slot| slot.to_string()));
    node.run_command(&format!("CLUSTER ADDSLOTS {}", slots.join(" ")));
}

fn send_cluster_meet(node: &Redis, other: &Redis) {
    node.run_command(&format!("CLUSTER MEET 127.0.0.1 {}", other.port));
}

fn is_cluster_state_ok(node: &Redis) -> bool {
    node.query::<String>("CLUSTER INFO")
        .contains("cluster_state:ok")
}

/// A primary and its replica, monitored by one sentinel as [`Sentinel::MASTER`].
pub struct Sentinel {
    pub sentinel: Redis,
    /// `servers[0]` is the initial primary.
    pub servers: [Redis; 2],
}

impl Sentinel {
    pub const MASTER: &str = "limits";

    pub fn start() -> Self {
        Self::start_with_settings("")
    }

    /// Starts the group with `settings` appended to the configuration of the servers and the
    /// sentinel.
    pub fn start_with_settings(settings: &str) -> Self {
        let primary = Redis::start_with_settings(settings);
        let replica = Redis::start_with_settings(&format!(
            "replicaof 127.0.0.1 {}\n{settings}",
            primary.port
        ));
        wait_until("the replica to join", || {
            replica
                .query::<String>("INFO replication")
                .contains("master_link_status:up")
        });
        let master = Self::MASTER;
        let monitor = format!(
            "{settings}\nsentinel monitor {master} 127.0.0.1 {} 1
             sentinel down-after-milliseconds {master} 1500\nsentinel failover-timeout {master} 5000",
            primary.port
        );
        let group = Self {
            sentinel: Redis::start_process(&monitor, true),
            servers: [primary, replica],
        };
        wait_until("the sentinel to discover the replica", || {
            let replicas: Vec<Vec<String>> =
                group.sentinel.query(&format!("SENTINEL REPLICAS {master}"));
            replicas
                .concat()
                .windows(2)
                .any(|field| field == ["master-link-status", "ok"])
        });
        group
    }

    /// Returns the server that the sentinel reports as the primary.
    pub fn primary(&self) -> &Redis {
        let (_, port): (String, u16) = self.sentinel.query(&format!(
            "SENTINEL GET-MASTER-ADDR-BY-NAME {}",
            Self::MASTER
        ));
        self.servers
            .iter()
            .find(|server| server.addr().port() == port)
            .expect("the sentinel reported an unknown primary port")
    }

    /// Runs `SENTINEL FAILOVER`, and waits until the replica is promoted. The old primary keeps
    /// running.
    pub fn fail_over(&self) {
        let old_primary_addr = self.primary().addr();
        let command = format!("SENTINEL FAILOVER {}", Self::MASTER);
        wait_until("a failover to start", || {
            self.sentinel.try_query::<String>(&command).is_ok()
        });
        wait_until("the failover", || self.primary().addr() != old_primary_addr);
    }
}
