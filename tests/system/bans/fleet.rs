//! Bans and overrides in zones with `redis=`.

use testbed::redis::{Proxy, Redis};
use testbed::wait_until;

use super::*;

fn start_node(redis: &Redis, parameters: &str) -> Nginx {
    let http = format!("origin_limit_redis main {} timeout=2s;", redis.url());
    build_custom_site_config(
        &http,
        &format!("{parameters} tier=origin redis=main label=$arg_name"),
        "",
    )
    .workers(2)
    .start()
}

fn start_node_behind_proxy(proxy: &Proxy, timeout: &str, parameters: &str) -> Nginx {
    let http = format!("origin_limit_redis main {} timeout={timeout};", proxy.url());
    build_custom_site_config(&http, &format!("{parameters} tier=origin redis=main"), "").start()
}

#[track_caller]
fn wait_for_bans(nginx: &Nginx, expected_count: usize) {
    wait_until("the bans to propagate", || {
        list_bans(nginx).len() == expected_count
    });
}

fn get_key_limit(nginx: &Nginx, key: &str) -> Value {
    call_api(nginx, "lookup", json!({"key": key}))["limit"].take()
}

#[test]
fn propagates_bans_overrides_and_removals_to_running_and_new_nodes() {
    let redis = Redis::start();
    let [first_node, second_node] = [(); 2].map(|()| start_node(&redis, "quota=2r/m ban=1h"));
    assert_eq!(
        send_requests(&first_node, "automatic&name=Acme", 3),
        [200, 200, 429]
    );
    let ban_response = call_api(&first_node, "ban", json!({"key": "manual", "for": "1h"}));
    assert_eq!(ban_response["source"], "redis");
    call_api(
        &second_node,
        "override",
        json!({"key": "partner", "limit": 9, "for": "1h"}),
    );

    let new_node = start_node(&redis, "quota=2r/m ban=1h");
    for nginx in [&first_node, &second_node, &new_node] {
        wait_for_bans(nginx, 2);
        assert!(
            list_bans(nginx)
                .iter()
                .any(|ban| ban["label"] == "Acme" && ban["automatic"] == true)
        );
        for key in ["automatic", "manual"] {
            assert!((3_500..=3_600).contains(&get_retry_after(nginx, key)));
        }
        wait_until("the override", || get_key_limit(nginx, "partner") == 9);
        assert_eq!(send_requests(nginx, "partner", 3), [200; 3]);
    }
    assert_eq!(send_requests(&first_node, "partner", 1), [429]);

    for ban in list_bans(&new_node) {
        call_api(&new_node, "unban", json!({"id": ban["id"]}));
    }
    call_api(&new_node, "unban", json!({"key": "partner"}));
    call_api(
        &new_node,
        "override",
        json!({"key": "partner", "limit": null}),
    );
    for nginx in [
        &first_node,
        &second_node,
        &start_node(&redis, "quota=2r/m ban=1h"),
    ] {
        wait_for_bans(nginx, 0);
        wait_until("the override to end", || {
            get_key_limit(nginx, "partner") == 2
        });
    }
    assert_eq!(send_requests(&first_node, "automatic", 2), [200, 200]);
}

#[test]
fn rejects_banned_key_without_redis_and_extends_retry_after_to_window() {
    let redis = Redis::start();
    let [first_node, second_node] = [(); 2].map(|()| start_node(&redis, "quota=1r/d ban=10m"));
    assert_eq!(send_requests(&first_node, "a", 2), [200, 429]);
    call_api(&first_node, "ban", json!({"key": "b", "for": "1h"}));
    wait_for_bans(&second_node, 2);
    redis.suspend();
    assert!(get_retry_after(&second_node, "a") > 86_000);
    assert_eq!(send_requests(&second_node, "b", 50), [429; 50]);
    assert_eq!(get_metric(&second_node, "fallback_total"), 0.0);
    redis.resume();
    assert_eq!(
        call_api(&second_node, "lookup", json!({"key": "b"}))["used"],
        0
    );
}

#[test]
fn restores_bans_after_redis_outage_with_data_loss() {
    let mut redis = Redis::start();
    let first_node = start_node(&redis, "quota=9r/m");
    call_api(&first_node, "ban", json!({"key": "before", "for": "1h"}));
    redis.kill();
    let outage_response = try_call_api(&first_node, "ban", json!({"key": "during", "for": "1h"}));
    assert!(
        outage_response.status == 202 && outage_response.json()["pending"] == true,
        "{}",
        outage_response.text()
    );
    assert_eq!(
        ["before", "during"].map(|key| send_requests(&first_node, key, 1)[0]),
        [429; 2]
    );
    redis.restart();
    wait_for_bans(&start_node(&redis, "quota=9r/m"), 2);
}

#[test]
fn does_not_ban_on_fallback_rejection() {
    let mut redis = Redis::start();
    let http = format!("origin_limit_redis main {} nodes=20;", redis.url());
    redis.kill();
    let nginx =
        build_custom_site_config(&http, "quota=40r/h redis=main slack=0 ban=1h", "").start();
    assert!(send_requests(&nginx, "a", 20).contains(&429));
    assert!(list_bans(&nginx).is_empty());
}

#[test]
fn bans_on_first_rejection_in_every_zone_type_and_unbans_under_load() {
    let redis = Redis::start();
    let http = format!("origin_limit_redis main {} timeout=2s;", redis.url());
    for limit in [
        "quota=2r/h",
        "quota=200r/h",
        "rate=1r/h",
        "quota=2 period=month",
    ] {
        let parameters = format!("{limit} redis=main ban=40d ban_max=99d");
        let nginx = build_custom_site_config(&http, &parameters, "")
            .workers(2)
            .start();
        let key = limit.replace(' ', "");
        let rejection = (0..)
            .map(|_| nginx.get(&format!("/?key={key}")))
            .find(|response| response.status == 429);
        assert!(
            rejection.unwrap().parse_integer_header("Retry-After") >= 40 * 86_400,
            "{limit}"
        );
    }

    let nginx = start_node(&redis, "quota=100000r/h ban=1h");
    call_api(
        &nginx,
        "override",
        json!({"key": "a", "limit": 1, "for": "1h"}),
    );
    assert_eq!(send_requests(&nginx, "a", 2), [200, 429]);
    let results = testbed::run_concurrently(3, |thread_index| match thread_index {
        0 => vec![call_api(&nginx, "unban", json!({"key": "a"}))["lifted"] == true],
        _ => send_requests(&nginx, "a", 100)
            .iter()
            .map(|&status| status == 200)
            .collect(),
    });
    // If the usage from before `unban` had triggered another ban, no request would be admitted.
    let admissions = results[1..]
        .concat()
        .into_iter()
        .chain([send_requests(&nginx, "a", 1) == [200]]);
    assert!(results[0][0] && admissions.filter(|&is_admitted| is_admitted).count() == 1);
}

#[test]
fn does_not_restore_or_shorten_manual_ban_after_partition() {
    let redis = Redis::start();
    let proxy = Proxy::start(redis.addr());
    let first_node = start_node(&redis, "quota=1r/m ban=1h");
    let partitioned_node = start_node_behind_proxy(&proxy, "2s", "quota=1r/m ban=1h");
    call_api(&first_node, "ban", json!({"key": "unbanned", "for": "30d"}));
    wait_for_bans(&partitioned_node, 1);
    proxy.start_partition();

    call_api(&first_node, "unban", json!({"key": "unbanned"}));
    assert_eq!(send_requests(&first_node, "unbanned", 2), [200, 429]);
    call_api(&first_node, "ban", json!({"key": "kept", "for": "30d"}));
    wait_until("an automatic ban in the outage", || {
        send_requests(&partitioned_node, "kept", 1);
        list_bans(&partitioned_node).len() == 2
    });
    proxy.end_partition();

    let has_converged = |nginx: &Nginx| {
        let is_automatic =
            |key| call_api(nginx, "lookup", json!({"key": key}))["ban"]["automatic"].take();
        [is_automatic("unbanned"), is_automatic("kept")] == [true, false]
    };
    wait_until("the node to converge", || has_converged(&partitioned_node));
    let new_node = start_node(&redis, "quota=1r/m ban=1h");
    wait_for_bans(&new_node, 2);
    assert!(has_converged(&first_node) && has_converged(&new_node));
}

#[test]
fn preserves_unsent_and_lost_updates_across_reload() {
    let mut redis = Redis::start();
    let first_node = start_node(&redis, "quota=9r/m");
    for key in ["before", "unbanned"] {
        call_api(&first_node, "ban", json!({"key": key, "for": "1h"}));
    }
    redis.run_command("SAVE");
    redis.kill();
    for (action, query) in [
        ("ban", json!({"key": "during", "for": "1h"})),
        ("unban", json!({"key": "unbanned"})),
        ("override", json!({"key": "a", "limit": 5, "for": "1h"})),
    ] {
        assert_eq!(try_call_api(&first_node, action, query).status, 202);
    }
    first_node.reload();
    redis.restart();
    let has_converged = |nginx: &Nginx| {
        let is_banned = |key| !call_api(nginx, "lookup", json!({"key": key}))["ban"].is_null();
        ["before", "during", "unbanned"].map(is_banned) == [true, true, false]
            && get_key_limit(nginx, "a") == 5
    };
    let second_node = start_node(&redis, "quota=9r/m");
    wait_until("the changes", || {
        has_converged(&second_node) && has_converged(&first_node)
    });
    drop(second_node);

    first_node.reload();
    redis.run_command("FLUSHALL");
    call_api(&first_node, "ban", json!({"key": "after", "for": "1h"}));
    wait_for_bans(&start_node(&redis, "quota=9r/m"), 3);
}

#[test]
fn includes_locally_known_usage_in_retry_after_of_manual_ban() {
    let redis = Redis::start();
    let nginx = start_node(&redis, "quota=1r/d");
    send_requests(&nginx, "a", 1);
    call_api(&nginx, "ban", json!({"key": "a", "for": "1m"}));
    assert!(get_retry_after(&nginx, "a") > 86_000);
}

#[test]
fn doubles_ban_duration_on_node_started_after_previous_ban_expired() {
    let redis = Redis::start();
    let parameters = "quota=1 window=1s ban=2s ban_max=1h";
    let trigger_ban = |nginx: &Nginx| {
        let rejection = (0..)
            .map(|_| nginx.get("/?key=a"))
            .find(|response| response.status == 429);
        rejection.unwrap().parse_integer_header("Retry-After")
    };
    let first_node = start_node(&redis, parameters);
    assert_eq!(trigger_ban(&first_node), 2);
    wait_for_bans(&first_node, 0);
    call_api(&first_node, "ban", json!({"key": "marker", "for": "1h"}));
    let new_node = start_node(&redis, parameters);
    wait_for_bans(&new_node, 1);
    assert_eq!(trigger_ban(&new_node), 4);
}

#[test]
fn preserves_timestamp_of_unsent_update_across_reload() {
    let redis = Redis::start();
    let proxy = Proxy::start(redis.addr());
    let first_node = start_node(&redis, "quota=9r/m");
    let partitioned_node = start_node_behind_proxy(&proxy, "200ms", "quota=9r/m");
    proxy.start_partition();
    for key in ["replaced", "kept"] {
        let query = json!({"key": key, "limit": 1, "for": "1h"});
        assert_eq!(
            try_call_api(&partitioned_node, "override", query).status,
            202
        );
    }
    // A new worker overestimates the timestamp of a change by the latency of its Redis call. The
    // sleep exceeds that latency.
    std::thread::sleep(2 * SECOND);
    call_api(
        &first_node,
        "override",
        json!({"key": "replaced", "limit": 2, "for": "1h"}),
    );
    partitioned_node.reload();
    proxy.end_partition();
    for nginx in [&first_node, &partitioned_node] {
        wait_until("the latest override of each key", || {
            get_key_limit(nginx, "kept") == 1 && get_key_limit(nginx, "replaced") == 2
        });
    }
}
