//! Connection and authentication to a standalone server.

use std::fs;

use testbed::redis::{Proxy, Redis};
use testbed::{Certificates, Nginx, wait_until};

use super::nodes::{
    LONG_TIMEOUT, build_api_config, build_keyed_request, count_admitted, get_source,
    wait_for_remaining, wait_for_source,
};

pub const PASSWORD: &str = "hunter2-secret";

pub fn fleet(redis: &str) -> [Nginx; 3] {
    [(); 3].map(|()| {
        build_api_config(&format!("{redis} {LONG_TIMEOUT}"), "quota=10r/h")
            .file("password", format!("\u{feff}{PASSWORD} \r\n"))
            .start()
    })
}

#[track_caller]
pub fn assert_shared(redis: &str) -> [Nginx; 3] {
    let nodes = fleet(redis);
    assert_eq!(
        count_admitted(&nodes, &build_keyed_request("shared"), 30),
        10,
        "{}",
        nodes[0].read_error_log()
    );
    nodes
}

pub fn with_tls(urls: &str, certificates: &Certificates) -> String {
    format!(
        "{} ca_file={}",
        urls.replace("redis://", "rediss://"),
        certificates.ca.display()
    )
}

/// Returns the ACL user from docs/redis.md, with the extra rules that it lists for `scenario`.
pub fn read_minimal_acl_user(scenario: Option<&str>) -> String {
    let documentation = fs::read_to_string(testbed::project_root().join("docs/redis.md")).unwrap();
    let find_line_suffix = |prefix: &str| {
        documentation
            .lines()
            .find_map(|line| line.strip_prefix(prefix))
            .unwrap()
    };
    let extra_rules = scenario.map_or(String::new(), |scenario| {
        find_line_suffix(&format!("- {scenario}: ")).replace('`', "")
    });
    format!(
        "user {} {extra_rules}",
        find_line_suffix("ACL SETUSER ").replace("PASSWORD", PASSWORD)
    )
}

#[test]
fn connects_by_unix_socket_host_name_and_database() {
    let redis = Redis::start();
    assert_shared(&format!("unix://{}", redis.socket_path().display()));
    assert_shared(&format!("redis://localhost:{}/3", redis.addr().port()));
    assert!(redis.get_info_field("db0:keys=") > 0 && redis.get_info_field("db3:keys=") > 0);
}

#[test]
fn authenticates_with_password_or_documented_acl_user() {
    let redis = Redis::start_with_settings(&format!(
        "requirepass {PASSWORD}\n{}",
        read_minimal_acl_user(Some("for a database other than 0"))
    ));
    let addr = redis.addr();
    assert_shared(&format!("redis://:{PASSWORD}@{addr} prefix=url"));
    assert_shared(&format!(
        "redis://{addr} password_file=password prefix=file"
    ));
    assert_shared(&format!("redis://nginx@{addr}/1 password_file=password"));
}

#[test]
fn omits_rejected_or_echoed_password_from_log() {
    let redis = Redis::start_with_settings("requirepass another");
    let echo_proxy = Proxy::start(redis.addr());
    echo_proxy.rewrite_replies("WRONGPASS", &format!("ERR no such password as {PASSWORD}"));
    for url in [redis.url(), echo_proxy.url()] {
        let nginx = build_api_config(
            &url.replace("//", &format!("//:{PASSWORD}@")),
            "quota=10r/h",
        )
        .start();
        assert_eq!(
            get_source(&nginx.send(&build_keyed_request("a"))),
            "fallback"
        );
        nginx.wait_for_log("is unavailable");
        assert!(!nginx.read_error_log().contains("hunter2"));
    }
}

#[test]
fn rereads_password_file_for_each_connection() {
    let redis = Redis::start_with_settings(&format!("requirepass {PASSWORD}"));
    let [nginx, ..] = assert_shared(&format!("{} password_file=password", redis.url()));
    let file = nginx.directory().join("password");
    let reconnect = |key: &str| {
        redis.run_command("CLIENT KILL USER default");
        assert_eq!(nginx.send(&build_keyed_request(key)).status, 200);
        wait_for_remaining(&nginx, key, 9);
    };

    fs::write(&file, "second\n").unwrap();
    redis.run_command("CONFIG SET requirepass second");
    reconnect("a");
    // The cached password is used while the file is empty or missing.
    fs::write(&file, "").unwrap();
    reconnect("b");
    fs::remove_file(&file).unwrap();
    reconnect("c");
}

#[test]
fn ignores_password_when_server_requires_none() {
    let redis = Redis::start();
    assert_shared(&format!("redis://:{PASSWORD}@{}", redis.addr()));
}

#[test]
fn reconnects_when_primary_is_demoted() {
    let (old_primary, new_primary) = (Redis::start(), Redis::start());
    let dns_proxy = Proxy::start(old_primary.addr());
    let nodes = [build_api_config(
        &format!("{} {LONG_TIMEOUT}", dns_proxy.url()),
        "quota=10r/h",
    )
    .start()];
    assert_eq!(count_admitted(&nodes, &build_keyed_request("a"), 4), 4);

    dns_proxy.set_target(new_primary.addr());
    old_primary.run_command(&format!(
        "REPLICAOF 127.0.0.1 {}",
        new_primary.addr().port()
    ));
    wait_until("the node to use the new primary", || {
        new_primary.count_script_calls() > 0
    });
    wait_for_source(&nodes[0], "redis");
    wait_for_remaining(&nodes[0], "a", 6);
}

#[test]
fn resends_scripts_after_script_flush() {
    let redis = Redis::start();
    let nodes = assert_shared(&redis.url());
    redis.run_command("SCRIPT FLUSH");
    assert_eq!(
        get_source(&nodes[0].send(&build_keyed_request("a"))),
        "redis"
    );
    assert!(redis.get_info_field("errorstat_NOSCRIPT:count=") > 0);
}

/// Sends one request per key until each of `shards` has at least two keys. Returns the keys grouped
/// by shard.
pub fn group_keys_by_shard(nginx: &Nginx, shards: &[Redis]) -> Vec<Vec<String>> {
    let mut keys = vec![Vec::new(); shards.len()];
    for key in (0..).map(|index| format!("key{index}")) {
        assert_eq!(get_source(&nginx.send(&build_keyed_request(&key))), "redis");
        let has_new_key =
            |&index: &usize| shards[index].list_keys("*:api:*").len() > keys[index].len();
        let shard = (0..shards.len())
            .find(has_new_key)
            .expect("a shard stores the new key");
        keys[shard].push(key);
        if keys.iter().all(|keys| keys.len() >= 2) {
            break;
        }
    }
    keys
}
