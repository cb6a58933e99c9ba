//! Bans in a fleet with a node of the last release. Run with `make test-upgrade`.

use serde_json::json;
use testbed::redis::Redis;
use testbed::wait_until;

use super::nodes::format_redis_with_long_timeout;
use super::rolling_upgrade::released_module;
use crate::bans::convergence::wait_for_banned_keys;
use crate::bans::{build_custom_site_config, call_api, send_requests};

#[test]
#[ignore = "needs a build of the last release"]
fn exchanges_bans_with_last_release_and_keeps_them_through_its_upgrade() {
    let redis = Redis::start();
    let http = format!(
        "origin_limit_redis main {};",
        format_redis_with_long_timeout(&redis)
    );
    let parameters = "quota=1r/h tier=origin redis=main ban=1h state=api.state";
    let config = build_custom_site_config(&http, parameters, "");
    let mut nodes = [
        config.clone().module(released_module()).start(),
        config.start(),
    ];
    for (node, [automatic_key, manual_key]) in nodes.iter().zip([["a0", "m0"], ["a1", "m1"]]) {
        assert_eq!(send_requests(node, automatic_key, 2), [200, 429]);
        call_api(node, "ban", json!({"key": manual_key, "for": "1d"}));
        call_api(
            node,
            "override",
            json!({"key": manual_key, "limit": 7, "for": "1d"}),
        );
    }
    wait_for_banned_keys(&nodes, &["a0", "m0", "a1", "m1"]);
    call_api(&nodes[0], "unban", json!({"key": "m1"}));
    call_api(&nodes[1], "unban", json!({"key": "a0"}));
    wait_for_banned_keys(&nodes, &["m0", "a1"]);

    redis.run_command("FLUSHALL");
    call_api(&nodes[0], "ban", json!({"key": "after_flush", "for": "1d"}));
    wait_for_banned_keys(&nodes, &["m0", "a1", "after_flush"]);

    // Only the old node's state file of format 2 has the entries now.
    nodes.iter_mut().for_each(|node| node.stop());
    redis.run_command("FLUSHALL");
    nodes[0].use_current_module().try_start().unwrap();
    let new_node = build_custom_site_config(&http, parameters, "").start();
    wait_for_banned_keys([&nodes[0], &new_node], &["m0", "a1", "after_flush"]);
    wait_until("the overrides", || {
        call_api(&new_node, "bans", json!({}))["total_overrides"] == 2
    });
}
