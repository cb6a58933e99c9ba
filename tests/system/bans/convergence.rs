//! Bans converge to their latest version after faults of real Redis servers.

use origin_limit::fleet::KeyPrefix;
use origin_limit::limiter::{MINUTE, RuleKind};
use testbed::redis::{Cluster, Proxy, Redis};
use testbed::wait_until;

use super::*;

const LOG_KEY: &str = "origin_limit:v1:announcements";

/// Appends bans as release 0.2 stores them. The arguments are the zone's tag, the first index, the
/// count, the time to live of index 0, and whether they are automatic. A ban lasts one second
/// longer than its predecessor.
const APPEND_BANS_SCRIPT: &str = "
    local pack, is_automatic = struct.pack, ARGV[5] == '1'
    local now = redis.call('TIME')[1] * 1000
    for index = ARGV[2] + 0, ARGV[2] + ARGV[3] - 1 do
        local id = ARGV[1] .. '\\1' .. pack('<I4I4I4I4', index, index * 2654435761 % 2 ^ 32, index, 1)
        local ends_at = now + ARGV[4] + index * 1000
        local sequence = 1700000000000000 + index
        redis.call('ZADD', KEYS[1],
            '0', pack('>c1I7c25I6', 'L', sequence, id, ends_at) .. pack('<I4I4', is_automatic and 0 or 256, 0),
            '0', pack('>c1c25I7I6I6I6', 'I', id, sequence, ends_at, is_automatic and 0 or ends_at, now),
            '0', pack('>c1I6c25', is_automatic and 'E' or 'F', ends_at, id))
    end
    if #redis.call('ZRANGEBYLEX', KEYS[1], '[H', '(I') == 0 then
        redis.call('ZADD', KEYS[1], '0', pack('>c1I6I7', 'H', now, now * 1000))
    end";

fn build_node_config(redis_arguments: &str, parameters: &str) -> Config {
    let http = format!("origin_limit_redis main {redis_arguments} timeout=2s;");
    let parameters = format!("quota=9r/m tier=origin redis=main {parameters}");
    build_custom_site_config(&http, &parameters, "")
}

fn start_node(redis_arguments: &str) -> Nginx {
    build_node_config(redis_arguments, "").workers(2).start()
}

fn ban_key(nginx: &Nginx, key: &str) {
    call_api(nginx, "ban", json!({"key": key, "for": "1d"}));
}

/// Waits until `expected_keys` are the only banned keys on each of `nodes`.
#[track_caller]
pub fn wait_for_banned_keys<'n>(
    nodes: impl IntoIterator<Item = &'n Nginx>,
    expected_keys: &[&str],
) {
    for nginx in nodes {
        let is_banned = |key| !call_api(nginx, "lookup", json!({"key": key}))["ban"].is_null();
        wait_until(&format!("exactly the bans of {expected_keys:?}"), || {
            list_bans(nginx).len() == expected_keys.len() && expected_keys.iter().all(is_banned)
        });
    }
}

fn append_bans(redis: &Redis, indices: std::ops::Range<u64>, ttl_ms: u64, is_automatic: bool) {
    let prefix = KeyPrefix::new("origin_limit", "api", RuleKind::Window { length: MINUTE });
    let zone_tag = ((prefix.digest(b"") >> 64) as u64).to_le_bytes();
    // A longer script would make Redis answer BUSY on an overloaded machine.
    for first_index in indices.clone().step_by(10_000) {
        let count = (indices.end - first_index).min(10_000);
        let mut command = redis::cmd("EVAL");
        command.arg((APPEND_BANS_SCRIPT, 1, LOG_KEY, &zone_tag[..]));
        command.arg((first_index, count, ttl_ms, is_automatic));
        command.exec(&mut redis.connect()).unwrap();
    }
}

fn count_stored_bans(nginx: &Nginx) -> u64 {
    call_api(nginx, "bans", json!({"page_size": 1}))["total_bans"]
        .as_u64()
        .unwrap()
}

#[test]
fn keeps_ban_lifted_after_failover_to_lagging_replica() {
    let (primary, replica) = (Redis::start(), Redis::start());
    primary.run_command("CONFIG SET repl-diskless-sync-delay 0");
    replica.run_command(&format!("REPLICAOF 127.0.0.1 {}", primary.addr().port()));
    let proxies = [(); 2].map(|()| Proxy::start(primary.addr()));
    let [informed_node, partitioned_node] =
        proxies.each_ref().map(|proxy| start_node(&proxy.url()));
    ban_key(&informed_node, "lifted");
    wait_for_banned_keys([&partitioned_node], &["lifted"]);
    replica.wait_for_sync_with(&primary);
    replica.run_command("REPLICAOF NO ONE");

    proxies[1].start_partition();
    call_api(&informed_node, "unban", json!({"key": "lifted"}));
    ban_key(&informed_node, "unreplicated");
    // The first write to the replica comes from a node that has seen nothing of the lost data.
    proxies[0].start_partition();
    for (proxy, nginx) in [
        (&proxies[1], &partitioned_node),
        (&proxies[0], &informed_node),
    ] {
        proxy.set_target(replica.addr());
        proxy.end_partition();
        proxy.close_connections();
        wait_until("a confirmed write", || {
            try_call_api(nginx, "ban", json!({"key": "later", "for": "1d"})).status == 200
        });
    }
    let nodes = [informed_node, partitioned_node, start_node(&replica.url())];
    wait_for_banned_keys(&nodes, &["unreplicated", "later"]);
}

#[test]
fn shares_ban_after_shard_accepts_writes_again() {
    let cluster = Cluster::start();
    let nodes = [(); 2].map(|()| start_node(&format!("{} cluster", cluster.urls())));
    ban_key(&nodes[0], "before");
    let mut shards = cluster.primaries.iter();
    let shard = shards
        .find(|shard| shard.list_keys(LOG_KEY).len() == 1)
        .unwrap();
    shard.run_command("CONFIG SET min-replicas-to-write 1");
    let response = try_call_api(&nodes[0], "ban", json!({"key": "during", "for": "1d"}));
    assert_ne!(response.status, 200);
    assert!(
        nodes[0]
            .wait_for_log("cannot store bans")
            .contains("NOREPLICAS")
    );

    shard.run_command("CONFIG SET min-replicas-to-write 0");
    wait_for_banned_keys(&nodes, &["before", "during"]);
    assert!(nodes[0].find_log_lines("its user").is_empty());
}

#[test]
fn shares_ban_after_acl_permits_its_commands() {
    let redis = Redis::start();
    let nodes = [(); 2].map(|()| start_node(&redis.url()));
    redis.run_command("ACL SETUSER default -zadd");
    let response = try_call_api(&nodes[0], "ban", json!({"key": "a", "for": "1d"}));
    assert_ne!(response.status, 200);
    nodes[0].wait_for_log("allow +zadd");
    assert_eq!(
        call_api(&nodes[0], "lookup", json!({"key": "b"}))["source"],
        "redis"
    );
    redis.run_command("ACL SETUSER default +zadd");
    wait_for_banned_keys(&nodes, &["a"]);
}

#[test]
fn merges_state_file_of_stopped_node_by_version() {
    let mut redis = Redis::start();
    let running_node = start_node(&redis.url());
    let mut stopped_node = build_node_config(&redis.url(), "state=api.state").start();
    for key in ["lifted_while_stopped", "lifted_in_outage"] {
        ban_key(&stopped_node, key);
    }
    wait_for_banned_keys(
        [&running_node],
        &["lifted_while_stopped", "lifted_in_outage"],
    );

    redis.kill();
    for (action, query) in [
        ("unban", json!({"key": "lifted_in_outage"})),
        ("ban", json!({"key": "banned_in_outage", "for": "1d"})),
    ] {
        assert_ne!(try_call_api(&stopped_node, action, query).status, 200);
    }
    stopped_node.kill();
    try_call_api(
        &running_node,
        "unban",
        json!({"key": "lifted_while_stopped"}),
    );
    redis.restart();
    stopped_node.try_start().unwrap();
    let nodes = [running_node, stopped_node, start_node(&redis.url())];
    wait_for_banned_keys(&nodes, &["banned_in_outage"]);
}

#[test]
fn reads_every_ban_that_release_0_2_stored() {
    let redis = Redis::start();
    append_bans(&redis, 0..700, 60 * MINUTE, true);
    append_bans(&redis, 700..1000, 60 * MINUTE, false);
    let nginx = start_node(&redis.url());
    wait_until("all bans", || count_stored_bans(&nginx) == 1000);
    let page = call_api(&nginx, "bans", json!({"page_size": 1000}));
    let rows = page["bans"].as_array().unwrap();
    assert_eq!(
        rows.iter().filter(|row| row["automatic"] == true).count(),
        700
    );
    assert!(
        rows.iter()
            .all(|row| row["expires_ms"].as_u64() > Some(55 * MINUTE))
    );
}

#[test]
fn delivers_new_ban_before_backlog_and_evicts_automatic_bans_first() {
    let redis = Redis::start();
    // The manual bans end first, so only their kind protects them.
    append_bans(&redis, 0..5_000, 60 * MINUTE, false);
    append_bans(&redis, 5_000..295_000, 120 * MINUTE, true);
    let [first_node, starting_node] = [(); 2].map(|()| {
        build_node_config(&redis.url(), "")
            .set("SIZE", "32m")
            .start()
    });
    ban_key(&first_node, "new");
    let banned_at = std::time::Instant::now();
    wait_until("the new ban", || {
        !call_api(&starting_node, "lookup", json!({"key": "new"}))["ban"].is_null()
    });
    println!("the ban arrived after {:?}", banned_at.elapsed());
    assert!(count_stored_bans(&starting_node) < 200_000);
    drop((first_node, starting_node));

    let count_members = |range: &str| redis.query::<u64>(&format!("ZLEXCOUNT {LOG_KEY} {range}"));
    append_bans(&redis, 295_000..304_000, 180 * MINUTE, true);
    let nginx = build_node_config(&redis.url(), "")
        .set("SIZE", "32m")
        .start();
    ban_key(&nginx, "last");
    assert_eq!(count_members("[F (G"), 5_002);
    assert!((300_000..=302_001).contains(&count_members("[I (J")));
    // An expiry member ends with the ID, whose digest starts with the ban's index.
    let first_member: Vec<Vec<u8>> = redis.query(&format!("ZRANGEBYLEX {LOG_KEY} [E (F LIMIT 0 1"));
    let first_index = u32::from_le_bytes(first_member[0][16..20].try_into().unwrap());
    assert_eq!(u64::from(first_index), 304_000 - count_members("[E (F"));
}
