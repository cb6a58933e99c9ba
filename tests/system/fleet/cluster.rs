//! Redis Cluster: slot migration and shard failures.

use testbed::process::{Signal, send_signal};
use testbed::redis::{Cluster, Redis};
use testbed::{Nginx, run_concurrently, wait_until};

use super::nodes::{
    LONG_TIMEOUT, build_api_config, build_keyed_request, build_node_config, count_admitted,
    get_source, wait_for_remaining,
};
use super::servers::group_keys_by_shard;

fn start_node(cluster: &Cluster, timeout: &str) -> Nginx {
    build_api_config(
        &format!("{} cluster {timeout}", cluster.urls()),
        "quota=100r/h",
    )
    .start()
}

#[track_caller]
fn assert_decided_by(nginx: &Nginx, keys: &[String], expected: &str) {
    for key in keys {
        assert_eq!(
            get_source(&nginx.send(&build_keyed_request(key))),
            expected,
            "{}",
            nginx.read_error_log()
        );
    }
}

/// Returns the number of `HELLO` commands that `server` received. Only the module sends them.
fn count_handshakes(server: &Redis) -> u64 {
    server.get_info_field("cmdstat_hello:calls=")
}

#[test]
fn enforces_two_zones_across_slot_migration_and_restart() {
    let mut cluster = Cluster::start();
    let zones = "origin_limit_zone $arg_key zone=api:1m tier=origin quota=10r/h redis=main;
                 origin_limit_zone $arg_team zone=team:1m tier=origin quota=3r/h redis=main;";
    let limits = "origin_limit zone=api cost=$arg_cost; origin_limit zone=team;";
    let nodes = [(); 3].map(|()| {
        build_node_config(
            &format!("{} cluster {LONG_TIMEOUT}", cluster.urls()),
            zones,
            limits,
        )
        .start()
    });
    for key in 0..12 {
        assert_eq!(
            count_admitted(&nodes, &build_keyed_request(format!("{key}&team={key}")), 5),
            3
        );
    }
    assert!(
        cluster
            .primaries
            .iter()
            .all(|primary| !primary.list_keys("*:api:*").is_empty())
    );

    // A migrating slot redirects with `ASK`, and a migrated slot with `MOVED`.
    let [source_node, target_node, _] = &cluster.primaries;
    let redis_key = source_node.list_keys("*:api:*").remove(0);
    let slot: u16 = source_node.query(&format!("CLUSTER KEYSLOT {redis_key}"));
    let [source_id, target_id] =
        [source_node, target_node].map(|primary| primary.query::<String>("CLUSTER MYID"));
    target_node.run_command(&format!("CLUSTER SETSLOT {slot} IMPORTING {source_id}"));
    source_node.run_command(&format!("CLUSTER SETSLOT {slot} MIGRATING {target_id}"));
    source_node.run_command(&format!(
        "MIGRATE 127.0.0.1 {} {redis_key} 0 20000",
        target_node.addr().port()
    ));
    let are_all_decided_by_redis =
        || (0..12).all(|key| get_source(&nodes[0].send(&build_keyed_request(key))) == "redis");
    assert!(are_all_decided_by_redis());
    for primary in [target_node, source_node] {
        primary.run_command(&format!("CLUSTER SETSLOT {slot} NODE {target_id}"));
    }
    assert!(are_all_decided_by_redis());
    assert!(
        source_node.get_info_field("errorstat_ASK:count=") > 0
            && source_node.get_info_field("errorstat_MOVED:count=") > 0
    );

    cluster.primaries[2].restart();
    for key in 0..12 {
        wait_for_remaining(&nodes[1], &key.to_string(), 5);
    }
}

#[test]
fn follows_redirect_to_primary_without_slots() {
    let cluster = Cluster::start();
    let (source_node, target_node) = (&cluster.primaries[0], cluster.add_node());
    let nginx = start_node(&cluster, LONG_TIMEOUT);
    let keys = group_keys_by_shard(&nginx, &cluster.primaries).swap_remove(0);
    let redis_key = source_node.list_keys("*:api:*").remove(0);
    let slot: u16 = source_node.query(&format!("CLUSTER KEYSLOT {redis_key}"));
    let [source_id, target_id] =
        [source_node, &target_node].map(|node| node.query::<String>("CLUSTER MYID"));
    target_node.run_command(&format!("CLUSTER SETSLOT {slot} IMPORTING {source_id}"));
    source_node.run_command(&format!("CLUSTER SETSLOT {slot} MIGRATING {target_id}"));
    source_node.run_command(&format!(
        "MIGRATE 127.0.0.1 {} {redis_key} 0 20000",
        target_node.addr().port()
    ));

    for used in 2..6 {
        for key in &keys {
            let response = nginx.send(&build_keyed_request(key));
            assert_eq!(get_source(&response), "redis");
            assert_eq!(
                response.parse_integer_header("x-ratelimit-remaining"),
                100 - used
            );
        }
    }
    assert!(target_node.count_script_calls() >= 4);
    assert_eq!(
        [
            count_handshakes(source_node),
            count_handshakes(&target_node)
        ],
        [1, 1]
    );
}

#[test]
fn isolates_suspended_full_or_killed_shard() {
    let mut cluster = Cluster::start_with_settings("cluster-require-full-coverage no");
    let nginx = start_node(&cluster, "timeout=1500ms");
    let keys = group_keys_by_shard(&nginx, &cluster.primaries);
    let assert_other_shards_available = |shard| {
        for other in (0..3).filter(|&other| other != shard) {
            assert_decided_by(&nginx, &keys[other], "redis");
        }
    };

    // Test every shard, because one of them also stores the node's heartbeat.
    for (shard, primary) in cluster.primaries.iter().enumerate() {
        let key = &keys[shard][0];
        let remaining = nginx
            .send(&build_keyed_request(key))
            .parse_integer_header("x-ratelimit-remaining");
        primary.suspend();
        run_concurrently(5, |_| {
            assert_decided_by(&nginx, &keys[shard][..1], "fallback")
        });
        assert_other_shards_available(shard);
        primary.resume();
        wait_for_remaining(&nginx, key, remaining - 5);
    }

    let full_shard = &cluster.primaries[0];
    let initial_handshake_count = count_handshakes(full_shard);
    full_shard.run_command("CONFIG SET maxmemory 1");
    for key in 0..20 {
        assert_eq!(nginx.send(&build_keyed_request(key)).status, 200);
    }
    assert_other_shards_available(0);
    assert_eq!(count_handshakes(full_shard), initial_handshake_count);
    full_shard.run_command("CONFIG SET maxmemory 0");

    cluster.primaries[1].kill();
    for _ in 0..5 {
        assert_decided_by(&nginx, &keys[1], "fallback");
        assert_other_shards_available(1);
    }
    assert_eq!(nginx.find_log_lines("is unavailable"), [""; 0]);
    assert_eq!(nginx.find_log_lines("has a shard that fails").len(), 1);

    cluster.primaries.iter_mut().for_each(Redis::kill);
    nginx.wait_for_log("is unavailable");
}

#[test]
fn follows_replica_promotion_without_losing_usage() {
    let cluster = Cluster::start_with_settings("cluster-node-timeout 2000");
    let old_primary = &cluster.primaries[0];
    let replica = cluster.add_replica(old_primary);
    // The only seed node is the primary that fails.
    let nodes = [build_api_config(
        &format!("{} cluster timeout=1s", old_primary.url()),
        "quota=100r/h",
    )
    .start()];
    wait_until("a connection", || {
        get_source(&nodes[0].get("/probe")) == "redis"
    });
    let key = group_keys_by_shard(&nodes[0], &cluster.primaries)[0].remove(0);
    assert_eq!(count_admitted(&nodes, &build_keyed_request(&key), 9), 9);
    replica.wait_for_sync_with(old_primary);

    old_primary.suspend();
    assert_eq!(count_admitted(&nodes, &build_keyed_request(&key), 5), 5);
    wait_until("the failover", || {
        replica
            .query::<String>("INFO replication")
            .contains("role:master")
    });
    let send_oversized_request =
        || nodes[0].get(&format!("/?key={key}&cost={}", fastrand::u32(1000..)));
    wait_until("counting to resume", || {
        get_source(&send_oversized_request()) == "redis"
    });
    // Commands sent to the suspended primary stay in flight until its connection closes.
    send_signal(old_primary.pid(), Signal::SIGKILL);
    wait_until("the usage to include all requests", || {
        let response = send_oversized_request();
        get_source(&response) == "redis"
            && response.parse_integer_header("x-ratelimit-remaining") == 85
    });
}
