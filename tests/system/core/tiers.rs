//! The request phase of each tier, and the charges of a rejected request.

use testbed::{Backend, BackendResponse, run_concurrently};

use super::*;

const HTPASSWD: &str = "alice:{PLAIN}a\nbob:{PLAIN}b\n";
const ALICE_CREDENTIALS: &str = "Basic YWxpY2U6YQ==";
const ALICE_INVALID_CREDENTIALS: &str = "Basic YWxpY2U6eA==";
const BOB_CREDENTIALS: &str = "Basic Ym9iOmI=";

fn build_authorized_request(credentials: &str) -> Request {
    Request::get("/").header("Authorization", credentials)
}

#[test]
fn reads_origin_key_and_plan_from_auth_request() {
    let auth_backend = Backend::start(|request| match request.headers.get("Authorization") {
        Some("alice" | "alice-again") => BackendResponse::ok().header("X-User", "alice"),
        Some("bob") => BackendResponse::ok().header("X-User", "bob"),
        Some("carol") => BackendResponse::ok()
            .header("X-User", "carol")
            .header("X-Plan", 3),
        _ => BackendResponse::status(403).header("X-User", "bob"),
    });
    let nginx = build_server_config(
        "origin_limit_zone $user zone=api:1m quota=$plan default=2 window=1m tier=origin;",
        "origin_limit zone=api;
         location / {
             auth_request /auth;
             auth_request_set $user $upstream_http_x_user;
             auth_request_set $plan $upstream_http_x_plan;
             empty_gif;
         }
         location = /auth { internal; proxy_pass http://@ACCOUNTS@; }",
    )
    .set("ACCOUNTS", auth_backend.addr());
    let (_clock, nginx) = start_with_frozen_clock(nginx);
    assert_eq!(
        nginx.collect_statuses(&build_authorized_request("unknown"), 3),
        [403; 3]
    );
    assert_eq!(
        nginx.collect_statuses(&build_authorized_request("alice"), 3),
        [200, 200, 429]
    );
    assert_eq!(
        nginx.collect_statuses(&build_authorized_request("alice-again"), 1),
        [429]
    );
    assert_eq!(
        nginx.collect_statuses(&build_authorized_request("bob"), 3),
        [200, 200, 429]
    );
    assert_eq!(
        nginx.collect_statuses(&build_authorized_request("carol"), 4),
        [200, 200, 200, 429]
    );
}

#[test]
fn skips_inherited_origin_zone_in_auth_subrequest() {
    let auth_backend = Backend::start(|request| match request.headers.get("Authorization") {
        Some("alice") => BackendResponse::ok().header("X-Plan", 3),
        _ => BackendResponse::status(403),
    });
    let nginx = build_server_config(
        "origin_limit_zone all zone=api:1m quota=$plan default=1 window=1h tier=origin;",
        "origin_limit zone=api;
         location / {
             auth_request /auth; auth_request_set $plan $upstream_http_x_plan; empty_gif;
         }
         location = /auth { internal; proxy_pass http://@ACCOUNTS@; }",
    )
    .set("ACCOUNTS", auth_backend.addr())
    .start();
    assert_eq!(
        nginx.collect_statuses(&build_authorized_request("unknown"), 3),
        [403; 3]
    );
    assert_eq!(
        nginx
            .send(&build_authorized_request("alice"))
            .header(REMAINING_HEADER),
        Some("2")
    );
    assert_eq!(
        nginx.collect_statuses(&build_authorized_request("alice"), 3),
        [200, 200, 429]
    );
}

#[test]
fn applies_origin_zone_to_content_subrequest() {
    let nginx = build_server_config(
        "origin_limit_zone all zone=api:1m quota=1r/h tier=origin;",
        "location /page { ssi on; ssi_types *; }
         location /part { origin_limit zone=api; empty_gif; }",
    )
    .file("html/page", "<!--# include virtual='/part' -->")
    .start();
    let includes_subrequest_body = || nginx.get("/page").text().contains("GIF89a");
    assert_eq!(
        [includes_subrequest_body(), includes_subrequest_body()],
        [true, false]
    );
}

#[test]
fn counts_failed_logins_in_edge_tier_only() {
    let nginx = build_server_config(
        "origin_limit_zone all zone=edge:1m quota=6r/h;
         origin_limit_zone $remote_user zone=api:1m quota=1r/h tier=origin;",
        "location / {
             origin_limit zone=api; origin_limit zone=edge;
             auth_basic api; auth_basic_user_file users;
             empty_gif;
         }",
    )
    .file("users", HTPASSWD)
    .start();
    assert_eq!(
        nginx.collect_statuses(&build_authorized_request(ALICE_INVALID_CREDENTIALS), 3),
        [401; 3]
    );
    assert_eq!(
        nginx.collect_statuses(&build_authorized_request(ALICE_CREDENTIALS), 2),
        [200, 429]
    );
    assert_eq!(
        nginx.collect_statuses(&build_authorized_request(BOB_CREDENTIALS), 1),
        [200]
    );
    assert_eq!(
        nginx
            .send(&build_authorized_request(ALICE_INVALID_CREDENTIALS))
            .header(TIER_HEADER),
        Some("edge")
    );
}

#[test]
fn applies_origin_zone_without_granting_access_under_satisfy_any() {
    for access_rule in ["deny all", "allow all"] {
        let nginx = build_server_config(
            "origin_limit_zone all zone=api:1m quota=1r/h tier=origin;",
            "location / {
                 origin_limit zone=api;
                 satisfy any; @RULE@; auth_basic api; auth_basic_user_file users;
                 empty_gif;
             }",
        )
        .set("RULE", access_rule)
        .file("users", HTPASSWD)
        .start();
        if access_rule == "deny all" {
            assert_eq!(
                nginx.collect_statuses(&build_authorized_request(ALICE_INVALID_CREDENTIALS), 2),
                [401; 2]
            );
        }
        assert_eq!(
            nginx.collect_statuses(&build_authorized_request(ALICE_CREDENTIALS), 2),
            [200, 429],
            "{access_rule}"
        );
    }
}

#[test]
fn executes_limited_return_before_access_rules() {
    // nginx executes `return` before the access phase, and a limit must preserve that order.
    let nginx = build_server_config(
        "origin_limit_zone all zone=z:1m quota=1r/h;",
        "deny all; location / { origin_limit zone=z; return 200; }",
    )
    .start();
    assert_eq!(collect_statuses(&nginx, "/", 2), [200, 429]);
}

#[testbed::requires(lua)]
#[test]
fn reads_origin_key_from_access_by_lua() {
    let nginx = build_server_config(
        "origin_limit_zone $user zone=api:1m quota=1r/h tier=origin;",
        "location / {
             set $user '';
             access_by_lua_block { ngx.sleep(0.001) ngx.var.user = ngx.var.arg_name:lower() }
             origin_limit zone=api;
             content_by_lua_block { ngx.say('hello') }
         }",
    )
    .start();
    let get_status = |name| nginx.get(&format!("/?name={name}")).status;
    assert_eq!(["ann", "ANN", "ben"].map(get_status), [200, 429, 200]);
}

#[test]
fn charges_no_zone_of_tier_on_rejection_in_any_order() {
    for tier in ["edge", "origin"] {
        for order in [
            ["tight", "window", "bucket"],
            ["window", "tight", "bucket"],
            ["bucket", "window", "tight"],
        ] {
            let format_limit = |zone| match zone {
                "bucket" => "origin_limit zone=bucket burst=4 nodelay;".to_owned(),
                _ => format!("origin_limit zone={zone};"),
            };
            let nginx = build_server_config(
                "origin_limit_zone all zone=tight:1m quota=2r/h tier=@TIER@;
                 origin_limit_zone all zone=window:1m quota=5r/h tier=@TIER@;
                 origin_limit_zone all zone=bucket:1m rate=1r/h tier=@TIER@;",
                &format!(
                    "location /all {{ {} empty_gif; }}
                     location /window {{ {} empty_gif; }}
                     location /bucket {{ {} empty_gif; }}",
                    order.map(format_limit).concat(),
                    format_limit("window"),
                    format_limit("bucket")
                ),
            )
            .set("TIER", tier)
            .start();
            let admitted_counts =
                ["/all", "/window", "/bucket"].map(|target| count_admitted(&nginx, target, 9));
            assert_eq!(admitted_counts, [2, 3, 3], "{tier} {order:?}");
        }
    }
}

#[test]
fn charges_zones_atomically_across_concurrent_workers() {
    let nginx = Config::new(
        "origin_limit_zone all zone=wide:1m quota=1000r/h;
         origin_limit_zone $arg_key zone=tight:1m quota=3r/h;
         server {
             listen @ADDR@ reuseport;
             location /both { origin_limit zone=wide; origin_limit zone=tight; empty_gif; }
             location /wide { origin_limit zone=wide; empty_gif; }
         }",
    )
    .workers(4)
    .start();
    let admitted_counts = run_concurrently(8, |_| {
        count_admitted_targets(&nginx, (0..300).map(|key| format!("/both?key={key}")))
    });
    assert_eq!(admitted_counts.iter().sum::<usize>(), 900);
    assert_eq!(count_admitted(&nginx, "/wide", 200), 100);
}

#[test]
fn keeps_edge_charge_when_origin_rejects() {
    let nginx = build_server_config(
        "origin_limit_zone all zone=edge:1m quota=3r/h;
         origin_limit_zone all zone=api:1m quota=1r/h tier=origin;",
        "location / { origin_limit zone=api; origin_limit zone=edge; empty_gif; }",
    )
    .start();
    let responses = nginx.connect().send_pipelined([&Request::get("/"); 4]);
    let actual: Vec<_> = responses
        .iter()
        .map(|response| (response.status, response.header(TIER_HEADER).unwrap()))
        .collect();
    assert_eq!(
        actual,
        [
            (200, "origin"),
            (429, "origin"),
            (429, "origin"),
            (429, "edge")
        ]
    );
}

#[test]
fn refunds_other_zones_after_losing_race_for_last_zone() {
    const KEY_COUNT: usize = 150;
    // 200 zones widen the race window between checking and charging the last zone.
    let repeat_per_zone = |template: &str| {
        (0..200)
            .map(|index| template.replace('#', &index.to_string()))
            .collect::<String>()
    };
    let zones = repeat_per_zone("origin_limit_zone all zone=wide#:32k quota=10000r/h tier=origin;")
        + "origin_limit_zone $arg_key zone=last:1m quota=1r/h tier=origin;";
    let server = format!(
        "location / {{ {} origin_limit zone=last; empty_gif; }}
         location /first {{ origin_limit zone=wide0; empty_gif; }}",
        repeat_per_zone("origin_limit zone=wide#;")
    );
    let nginx = build_server_config(&zones, &server).workers(4).start();
    let requests: Vec<_> = (0..KEY_COUNT)
        .map(|key| Request::get(format!("/?key={key}")))
        .collect();
    let admitted_counts = testbed::run_concurrently(16, |_| {
        let responses = nginx.connect().send_pipelined(&requests);
        responses
            .iter()
            .filter(|response| response.status == 200)
            .count()
    });
    assert_eq!(admitted_counts.iter().sum::<usize>(), KEY_COUNT);
    assert_eq!(
        nginx.get("/first").parse_integer_header(REMAINING_HEADER),
        10_000 - KEY_COUNT as u64 - 1
    );
}
