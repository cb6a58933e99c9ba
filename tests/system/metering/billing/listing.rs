//! The paged listing of rows on each kind of Redis.

use testbed::redis::{Cluster, Twemproxy};

use super::*;

const KEY_COUNT: u64 = 300;

fn store_keys(nginx: &Nginx) {
    let rows = String::from_iter((1..=KEY_COUNT).map(|index| format!("k{index},{index}\n")));
    let output = run_zone_command(nginx, "import -", &format!("key,used\n{rows}"));
    assert_eq!(output.exit_code, 0, "{output:?}");
}

#[track_caller]
fn assert_lists_every_key_once(redis_arguments: Option<&str>) {
    let nginx = build_config(redis_arguments, "quota=1000")
        .workers(2)
        .start();
    store_keys(&nginx);
    for page_size in [7, 1000] {
        let rows = list_rows(&nginx, json!({"page_size": page_size}));
        let mut usages = Vec::from_iter(rows.iter().map(|row| row["used"].as_u64().unwrap()));
        usages.sort();
        assert_eq!(usages, Vec::from_iter(1..=KEY_COUNT));
    }
}

#[test]
fn lists_every_key_of_a_local_zone() {
    assert_lists_every_key_once(None);
}

#[test]
fn lists_every_key_of_a_server_but_not_of_another_prefix() {
    let redis = Redis::start();
    for prefix in ["xa*", "ab", "a*"] {
        assert_lists_every_key_once(Some(&format!("{} prefix={prefix}", redis.url())));
    }
}

#[test]
fn lists_every_key_of_a_cluster() {
    let cluster = Cluster::start();
    assert_lists_every_key_once(Some(&format!("{} cluster", cluster.urls())));
}

#[test]
fn lists_every_key_behind_a_proxy() {
    let shards = [(); 3].map(|()| Redis::start());
    let proxy = Twemproxy::start(&shards, "");
    assert_lists_every_key_once(Some(&proxy.url()));
}

#[test]
fn fails_listing_instead_of_omitting_rows() {
    let mut redis = Redis::start();
    let nginx = build_config(Some(&redis.url()), "quota=1000").start();
    store_keys(&nginx);
    let cursor = call_api(&nginx, "usage", json!({"page_size": 1}))["next"].take();
    redis.kill();
    run_zone_command(&nginx, "export", "").assert_fatal_error("Redis did not list the rows");
    redis.restart();
    wait_until("the stale cursor to be rejected", || {
        let status = try_call_api(&nginx, "usage", json!({"cursor": cursor})).status;
        assert_ne!(status, 200);
        status == 409
    });
}
