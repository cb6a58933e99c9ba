//! Directives that modify a limit, and the variables that report its decision.

use super::*;

/// Starts nginx with a quota of 1r/h per URI in `tier`, and with `settings` in the `http` block.
fn start_with_settings(settings: &str, tier: &str) -> Nginx {
    build_server_config(
        &format!("origin_limit_zone $uri zone=z:1m quota=1r/h tier={tier}; {settings}"),
        "location / { origin_limit zone=z; empty_gif; }",
    )
    .start()
}

#[test]
fn bypasses_limits_when_any_argument_is_set() {
    for tier in ["edge", "origin"] {
        let nginx = start_with_settings("origin_limit_bypass $arg_a $arg_b;", tier);
        for query in ["a=1", "b=yes", "a=0&b=00"] {
            let response = nginx.get(&format!("/?{query}"));
            assert_eq!(response.status, 200);
            assert_no_quota_headers(&response);
        }
        assert_eq!(
            collect_statuses(&nginx, "/?a=0&b=", 2),
            [200, 429],
            "{tier}"
        );
        assert_eq!(nginx.get("/?a=1").status, 200);
    }
}

#[test]
fn sends_configured_status_with_retry_after() {
    for (setting, status) in [
        ("", 429),
        ("origin_limit_status 503;", 503),
        ("origin_limit_status 418;", 418),
    ] {
        let nginx = start_with_settings(setting, "edge");
        nginx.get("/");
        let rejection = nginx.get("/");
        assert_eq!(rejection.status, status);
        assert_eq!(
            rejection.json()["retry_after"],
            rejection.parse_integer_header(RETRY_AFTER_HEADER)
        );
    }
}

#[test]
fn closes_connection_for_status_444() {
    let nginx = start_with_settings("origin_limit_status 444;", "edge");
    nginx.get("/");
    assert!(nginx.connect().try_send(&Request::get("/")).is_err());
}

#[test]
fn counts_and_logs_in_dry_run_without_rejecting_or_adding_headers() {
    for (tier, log_message) in [("edge", "limiting requests"), ("origin", "quota exceeded")] {
        let nginx = start_with_settings(
            "origin_limit_dry_run on; log_format s $origin_limit_status; access_log logs/access.log s;",
            tier,
        );
        for response in nginx.connect().send_pipelined([&Request::get("/"); 2]) {
            assert_eq!(response.status, 200);
            assert_no_quota_headers(&response);
            assert_eq!(
                (
                    response.header(TIER_HEADER),
                    response.header(RETRY_AFTER_HEADER)
                ),
                (None, None)
            );
        }
        assert_eq!(
            wait_for_access_log(&nginx, 2),
            ["PASSED", "REJECTED_DRY_RUN"],
            "{tier}"
        );
        assert_eq!(
            nginx
                .find_log_lines(&format!("{log_message}, dry run"))
                .len(),
            1
        );
    }
}

#[test]
fn inherits_settings_unless_overridden() {
    let nginx = build_server_config(
        "origin_limit_zone $uri zone=z:1m quota=1r/h;
         origin_limit zone=z;
         origin_limit_status 503;
         origin_limit_bypass $arg_outer;",
        "origin_limit_log_level warn;
         location / { empty_gif; }
         location /own { origin_limit_status 420; origin_limit_bypass $arg_inner; empty_gif; }
         location /dry {
             origin_limit_dry_run on;
             location /dry/inherited { empty_gif; }
             location /dry/off { origin_limit_dry_run off; empty_gif; }
         }",
    )
    .start();
    for (target, expected_second_status) in [
        ("/", 503),
        ("/?outer=1", 200),
        ("/own?outer=1", 420),
        ("/own?inner=1", 200),
        ("/dry/inherited", 200),
        ("/dry/off", 503),
    ] {
        assert_eq!(
            collect_statuses(&nginx, target, 2),
            [200, expected_second_status],
            "{target}"
        );
    }
    assert!(
        nginx
            .find_log_lines("limiting requests")
            .iter()
            .all(|line| line.contains("[warn]"))
    );
}

#[test]
fn exposes_decision_in_variables() {
    let (_clock, nginx) = start_with_frozen_clock(build_server_config(
        "origin_limit_zone all zone=per_ip:1m quota=3r/m;
         origin_limit_zone all zone=api:1m quota=2r/m tier=origin;
         origin_limit_jitter 0;
         log_format all '$origin_limit_status $origin_limit_tier $origin_limit_zone '
                        '$origin_limit_remaining $origin_limit_retry_after $origin_limit_source';
         access_log logs/access.log all;",
        "location / { origin_limit zone=per_ip; origin_limit zone=api; empty_gif; }
         location /unlimited { empty_gif; }",
    ));
    count_admitted(&nginx, "/", 4);
    nginx.get("/unlimited");
    assert_eq!(
        wait_for_access_log(&nginx, 5),
        [
            "PASSED origin api 1 - local",
            "PASSED origin api 0 - local",
            "REJECTED origin api 0 60 local",
            "REJECTED edge per_ip 0 60 local",
            "- - - - - -",
        ]
    );
}

#[test]
fn updates_variable_that_was_read_before_decision() {
    let nginx = build_server_config(
        "origin_limit_zone all zone=z:1m quota=1r/h;",
        "location / {
             set $early $origin_limit_status;
             origin_limit zone=z;
             add_header X-Status $origin_limit_status always;
             empty_gif;
         }",
    )
    .start();
    assert_eq!(nginx.get("/").header("X-Status"), Some("PASSED"));
    assert_eq!(nginx.get("/").header("X-Status"), Some("REJECTED"));
}

#[test]
fn does_not_round_low_rates() {
    for (rate, interval) in [
        ("1r/m", from_secs(60)),
        ("1r/h", from_secs(3600)),
        ("2r/d", from_secs(43_200)),
    ] {
        let (clock, nginx) =
            start_with_frozen_clock(build_single_zone_config(&format!("rate={rate}"), ""));
        assert_eq!(collect_statuses(&nginx, "/?key=a", 2), [200, 429]);
        clock.advance(interval - from_millis(1));
        assert_eq!(nginx.get("/?key=a").status, 429, "{rate}");
        clock.advance(from_millis(1));
        assert_eq!(nginx.get("/?key=a").status, 200, "{rate}");
    }
}
