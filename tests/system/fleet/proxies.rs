//! Single endpoints that proxy to several shards.

use testbed::redis::{Cluster, Redis, Twemproxy};
use testbed::{Nginx, run_concurrently};

use super::nodes::{
    LONG_TIMEOUT, build_api_config, build_keyed_request, get_source, wait_for_remaining,
};
use super::servers::{PASSWORD, group_keys_by_shard};

/// Asserts that each key is admitted exactly 10 times. Clients run concurrently, so that calls
/// contain several keys.
fn assert_exact_under_load(url: &str) -> [Nginx; 2] {
    const KEY_COUNT: usize = 16;
    let nodes =
        [(); 2].map(|()| build_api_config(&format!("{url} {LONG_TIMEOUT}"), "quota=10r/h").start());
    let admitted_keys = run_concurrently(32, |client| {
        let (mut connection, mut admitted_keys) = (nodes[client % 2].connect(), Vec::new());
        for key in (0..KEY_COUNT).map(|index| (index + client) % KEY_COUNT) {
            let response = connection.send(&build_keyed_request(key));
            assert_ne!(get_source(&response), "fallback");
            admitted_keys.extend((response.status == 200).then_some(key));
        }
        admitted_keys
    })
    .concat();
    for key in 0..KEY_COUNT {
        assert_eq!(
            admitted_keys.iter().filter(|&&other| other == key).count(),
            10
        );
    }
    assert_eq!(nodes[0].find_log_lines("origin_limit_redis"), [""; 0]);
    nodes
}

#[test]
fn sends_one_slot_per_command_to_cluster_mode_endpoint() {
    let redis = Cluster::start_single_node();
    assert_exact_under_load(&redis.url());
}

#[test]
fn splits_commands_by_key_after_crossslot_error() {
    let redis = Cluster::start_single_node();
    let proxy = testbed::redis::Proxy::start(redis.addr());
    proxy.rewrite_replies("$7\r\ncluster\r\n", "$10\r\nstandalone\r\n");
    proxy.set_round_trip_time(std::time::Duration::from_millis(4));
    assert_exact_under_load(&proxy.url());
    assert!(redis.get_info_field("errorstat_CROSSSLOT:count=") > 0);
}

#[test]
fn stores_each_key_on_one_twemproxy_shard() {
    let shards = [(); 2].map(|()| Redis::start_with_settings(&format!("requirepass {PASSWORD}")));
    let proxy = Twemproxy::start(&shards, &format!("redis_auth: {PASSWORD}"));
    assert_exact_under_load(&proxy.url().replace("//", &format!("//:{PASSWORD}@")));
    let [first_key_count, second_key_count] = shards
        .each_ref()
        .map(|shard| shard.list_keys("*:api:*").len());
    assert!(
        first_key_count > 0 && second_key_count > 0 && first_key_count + second_key_count == 16,
        "{first_key_count} and {second_key_count}"
    );
}

#[test]
fn isolates_killed_twemproxy_shard() {
    let mut shards = [(); 2].map(|()| Redis::start());
    let proxy = Twemproxy::start(&shards, "");
    let nginx =
        build_api_config(&format!("{} {LONG_TIMEOUT}", proxy.url()), "quota=100r/h").start();
    let keys = group_keys_by_shard(&nginx, &shards);
    // Test every shard, because one of them also stores the node's heartbeat.
    for (failed_shard, healthy_shard) in [(0, 1), (1, 0)] {
        let remaining = nginx
            .send(&build_keyed_request(&keys[failed_shard][0]))
            .parse_integer_header("x-ratelimit-remaining");
        shards[failed_shard].run_command("SAVE");
        shards[failed_shard].kill();
        for _ in 0..5 {
            assert_eq!(
                get_source(&nginx.send(&build_keyed_request(&keys[failed_shard][0]))),
                "fallback"
            );
            assert_eq!(
                get_source(&nginx.send(&build_keyed_request(&keys[healthy_shard][1]))),
                "redis"
            );
        }
        shards[failed_shard].restart();
        wait_for_remaining(&nginx, &keys[failed_shard][0], remaining - 5);
    }
    assert_eq!(nginx.find_log_lines("is unavailable"), [""; 0]);
}
