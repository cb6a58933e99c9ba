//! Primary discovery and authentication with Redis Sentinel.

use std::net::TcpListener;

use testbed::redis::{Sentinel, format_tls_settings};
use testbed::{Certificates, wait_until};

use super::nodes::{
    LONG_TIMEOUT, build_api_config, build_keyed_request, count_admitted, get_source,
    wait_for_source,
};
use super::servers::{PASSWORD, assert_shared, fleet, read_minimal_acl_user, with_tls};

#[test]
fn sends_url_password_to_sentinel_and_file_password_to_primary() {
    let group = Sentinel::start();
    group
        .primary()
        .run_command(&read_minimal_acl_user(None).replacen("user", "ACL SETUSER", 1));
    group
        .sentinel
        .run_command("ACL SETUSER nginx on >another +@all");
    let url = group.sentinel.url().replace("//", "//nginx:another@");
    let _nodes = assert_shared(&format!(
        "{url} sentinel={} password_file=password",
        Sentinel::MASTER
    ));
    assert!(
        group
            .primary()
            .query::<String>("CLIENT LIST")
            .contains("user=nginx")
    );
}

#[test]
fn connects_with_each_combination_of_primary_and_sentinel_credentials() {
    const SENTINEL_FILE: &str = "sentinel_password_file=sentinel";
    let group = Sentinel::start();
    // Each pair is the only user that the server accepts, and its password rule.
    for (primary, sentinel, userinfo, parameters) in [
        (("nginx", ">one"), ("default", ">one"), "nginx:one@", ""),
        (
            ("nginx", ">one"),
            ("default", ">two"),
            "nginx:two@",
            "password_file=primary",
        ),
        (
            ("nginx", ">one"),
            ("default", ">two"),
            "nginx:one@",
            SENTINEL_FILE,
        ),
        (
            ("nginx", ">one"),
            ("nginx", ">two"),
            "nginx:one@",
            SENTINEL_FILE,
        ),
        (
            ("nginx", ">one"),
            ("monitor", ">one"),
            "nginx:one@",
            "sentinel_user=monitor",
        ),
        (("nginx", ">one"), ("default", "nopass"), "nginx:one@", ""),
        (
            ("default", ">one"),
            ("default", ">two"),
            ":one@",
            SENTINEL_FILE,
        ),
        (("default", "nopass"), ("default", ">two"), ":two@", ""),
        (
            ("default", "nopass"),
            ("monitor", ">two"),
            "",
            "sentinel_user=monitor sentinel_password_file=sentinel",
        ),
        (("default", "nopass"), ("default", "nopass"), "", ""),
    ] {
        for (server, (user, password_rule)) in
            [(&group.servers[0], primary), (&group.sentinel, sentinel)]
        {
            server.run_command("ACL DELUSER nginx monitor");
            server.run_command("ACL SETUSER default resetpass >unused");
            server.run_command(&format!(
                "ACL SETUSER {user} on resetpass {password_rule} ~* +@all"
            ));
        }
        let url = group.sentinel.url().replace("//", &format!("//{userinfo}"));
        let arguments = format!(
            "{url} sentinel={} {parameters} {LONG_TIMEOUT}",
            Sentinel::MASTER
        );
        let nginx = build_api_config(&arguments, "quota=100r/h")
            .file("primary", "one")
            .file("sentinel", "two")
            .start();
        assert_eq!(
            get_source(&nginx.send(&build_keyed_request("a"))),
            "redis",
            "{arguments}: {}",
            nginx.read_error_log()
        );
    }
}

#[test]
fn logs_remedy_for_rejected_sentinel_credentials() {
    let group = Sentinel::start();
    group
        .sentinel
        .run_command("ACL SETUSER default resetpass >other");
    for parameters in ["", "sentinel_password_file=password"] {
        let arguments = format!(
            "{} sentinel={} {parameters}",
            group.sentinel.url(),
            Sentinel::MASTER
        );
        let nginx = build_api_config(&arguments, "quota=10r/h")
            .file("password", PASSWORD)
            .start();
        nginx.wait_for_log("with sentinel_password_file= and sentinel_user=");
        assert!(!nginx.read_error_log().contains(PASSWORD));
    }
}

#[test]
fn follows_failover_with_running_or_killed_old_primary() {
    let certificates = Certificates::generate();
    for is_old_primary_running in [true, false] {
        let mut group = Sentinel::start_with_settings(&if is_old_primary_running {
            format_tls_settings(&certificates)
        } else {
            String::new()
        });
        let url = if is_old_primary_running {
            with_tls(&group.sentinel.url(), &certificates)
        } else {
            group.sentinel.url()
        };
        let nodes = fleet(&format!("{url} sentinel={}", Sentinel::MASTER));
        assert_eq!(count_admitted(&nodes, &build_keyed_request("a"), 4), 4);
        group.servers[1].wait_for_sync_with(&group.servers[0]);

        if is_old_primary_running {
            group.fail_over();
        } else {
            group.servers[0].kill();
        }
        let promoted = &group.servers[1];
        for node in &nodes {
            wait_until("a node to count on the new primary", || {
                let initial_key_count = promoted.list_keys("*:api:*").len();
                get_source(&node.send(&build_keyed_request(fastrand::u64(..)))) == "redis"
                    && promoted.list_keys("*:api:*").len() > initial_key_count
                    && promoted
                        .query::<String>("CLIENT LIST")
                        .matches("cmd=eval")
                        .count()
                        == nodes.len()
            });
            wait_for_source(node, "redis");
        }
        assert_eq!(count_admitted(&nodes, &build_keyed_request("a"), 20), 6);
    }
}

#[test]
fn skips_unresponsive_sentinels_and_unneeded_password() {
    let group = Sentinel::start();
    group
        .primary()
        .run_command(&format!("CONFIG SET requirepass {PASSWORD}"));
    let unresponsive_listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let addresses = unresponsive_listeners
        .iter()
        .map(|socket| socket.local_addr().unwrap());
    let urls = addresses.chain([group.sentinel.addr()]);
    let urls = String::from_iter(urls.map(|addr| format!("redis://:{PASSWORD}@{addr} ")));
    // An unresponsive sentinel blocks for the whole request timeout, so sequential queries would
    // fail this test.
    assert_shared(&format!("{urls} sentinel={}", Sentinel::MASTER));
}

#[test]
fn logs_sentinel_misconfiguration() {
    let group = Sentinel::start();
    for (arguments, message) in [
        ("sentinel=other", "knows no primary \"other\""),
        ("", "add sentinel=MASTER"),
    ] {
        let nginx = build_api_config(
            &format!("{} {arguments}", group.sentinel.url()),
            "quota=10r/h",
        )
        .start();
        nginx.wait_for_log(message);
    }
}
