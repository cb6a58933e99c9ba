//! The order of `load_module` directives, and configuration errors.

use serde_json::json;

use super::*;
use crate::bans::call_api;

/// The order matters only where nginx's stream module is a dynamic one.
#[testbed::requires(stream)]
#[test]
fn handlers_run_in_the_same_order_in_either_load_order() {
    let config = build_config(
        "origin_limit_zone $shared_key zone=edge:1m quota=100r/h;
         origin_limit_zone $shared_key zone=api:1m quota=2r/h tier=origin;",
        "set $shared_key all; deny 127.0.0.2; allow all; origin_limit zone=edge; origin_limit zone=api;",
    );
    for config in [config.clone(), config.load_module_first()] {
        let nginx = config.start();
        nginx.allow_log_message("access forbidden by rule");
        assert!((0..3).all(|_| !is_admitted_from([127, 0, 0, 2], nginx.addr())));
        nginx.reload();
        assert_eq!(count_admitted(&nginx, 3), 2);
        let lookup = call_api(&nginx, "lookup", json!({"zone": "edge", "key": "all"}));
        assert_eq!(lookup["used"], 6);
    }
}

#[testbed::requires(stream)]
#[test]
fn works_without_an_http_block_across_a_reload_and_a_restart() {
    let zone = "origin_limit_zone $remote_addr zone=api:@SIZE@ quota=3r/h state=api.state;";
    let config = build_config(zone, "origin_limit zone=api;").set("SIZE", "64k");
    let mut nginx = config.without_http().start();
    assert_eq!(count_admitted(&nginx, 1), 1);
    nginx.set("SIZE", "1m").reload();
    assert_eq!(count_admitted(&nginx, 1), 1);
    nginx.restart();
    assert_eq!(count_admitted(&nginx, 3), 1);
}

#[testbed::requires(stream)]
#[test]
fn invalid_directives_name_their_line_and_a_remedy() {
    const ZONE: &str = "origin_limit_zone $remote_addr zone=api:1m quota=1r/h";
    for (declarations, directives, message) in [
        ("", "origin_limit zone=api;", "unknown zone \"api\""),
        ("origin_limit_key $key bearer;", "", "use address"),
        (
            "origin_limit_key $remote_addr address;",
            "",
            "exists already",
        ),
        (&format!("{ZONE}; {ZONE};"), "", "duplicate zone"),
        (
            &format!("{ZONE} redis=main;"),
            "",
            "declare it with origin_limit_redis",
        ),
        (
            &format!("{ZONE};"),
            "origin_limit zone=api meter=tokens;",
            "only in http",
        ),
        ("", "origin_limit_status 429;", "not allowed here"),
    ] {
        let check = build_config(declarations, directives).check();
        let output = check.output;
        assert!(
            !check.ok && output.contains(message) && output.contains("nginx.conf:"),
            "{output}"
        );
    }
    let zone = ZONE.replace("$remote_addr", "$ssl_server_name");
    let check = build_config(&format!("{zone};"), "origin_limit zone=api;").check();
    assert!(
        check.ok && check.output.contains("$ssl_server_name has no value yet"),
        "{}",
        check.output
    );
}
