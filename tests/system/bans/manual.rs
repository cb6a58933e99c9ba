//! Bans and overrides through the API and Lua.

use testbed::{Backend, project_root};

use super::*;

#[test]
fn enforces_ban_until_expiry_or_unban_and_logs_each_write() {
    let clock = FakeClock::create_frozen();
    let nginx = build_site_config("quota=3r/d tier=origin")
        .workers(2)
        .clock(&clock)
        .start();
    send_requests(&nginx, "s3cret", 2);
    let ban_response = call_api(&nginx, "ban", json!({"key": "s3cret", "for": "10m"}));
    assert_eq!(
        ban_response["ban"],
        json!({"expires_ms": 600_000, "automatic": false})
    );
    assert_eq!(
        (
            get_retry_after(&nginx, "s3cret"),
            send_requests(&nginx, "other", 1)
        ),
        (600, vec![200])
    );
    let id = &ban_response["id"];
    assert_eq!(
        list_bans(&nginx),
        [json!({"id": id, "label": null, "expires_ms": 600_000, "automatic": false})]
    );
    let lookup_response = call_api(&nginx, "lookup", json!({"id": id}));
    assert_eq!(
        (&lookup_response["used"], &lookup_response["ban"]),
        (&json!(2), &ban_response["ban"])
    );
    assert_eq!(get_metric(&nginx, "bans"), 1.0);

    clock.advance(600 * SECOND);
    assert_eq!(send_requests(&nginx, "s3cret", 2), [200, 429]);
    assert!(list_bans(&nginx).is_empty());

    call_api(&nginx, "ban", json!({"id": id, "for": "1d"}));
    let unban_response = call_api(&nginx, "unban", json!({"id": id}));
    assert_eq!(
        (&unban_response["lifted"], &unban_response["cleared"]),
        (&json!(true), &json!(3))
    );
    assert_eq!(send_requests(&nginx, "s3cret", 4), [200, 200, 200, 429]);
    assert_eq!(
        call_api(&nginx, "unban", json!({"id": id}))["lifted"],
        false
    );
    call_api(
        &nginx,
        "override",
        json!({"id": id, "limit": 9, "for": "1h"}),
    );
    call_api(&nginx, "override", json!({"id": id, "limit": null}));
    call_api(&nginx, "reset", json!({"id": id}));

    let lines = nginx.find_log_lines(&format!("id {}", id.as_str().unwrap()));
    assert_eq!(lines.len(), 7, "{lines:#?}");
    assert!(
        lines
            .iter()
            .all(|line| line.contains("zone \"api\"") && !line.contains("s3cret"))
    );
    // nginx's default `error_log` level suppresses messages below `error`.
    assert!(lines.iter().all(|line| line.contains("[error]")));
}

#[test]
fn overrides_every_limit_type_until_expiry() {
    for limit in ["quota=2r/d", "quota=$arg_plan default=2 window=1d"] {
        let clock = FakeClock::create_frozen();
        let nginx = build_site_config(&format!("{limit} tier=origin"))
            .clock(&clock)
            .start();
        assert_eq!(send_requests(&nginx, "a", 3), [200, 200, 429]);
        call_api(
            &nginx,
            "override",
            json!({"key": "a", "limit": 5, "for": "1h"}),
        );
        assert_eq!(
            nginx
                .get("/?key=a&plan=1")
                .parse_integer_header("X-RateLimit-Limit"),
            5
        );
        assert_eq!(
            nginx
                .get("/?key=a&plan=unlimited")
                .parse_integer_header("X-RateLimit-Limit"),
            5
        );
        assert_eq!(
            nginx
                .get("/?key=b")
                .parse_integer_header("X-RateLimit-Limit"),
            2
        );
        let lookup_response = call_api(&nginx, "lookup", json!({"key": "a"}));
        assert_eq!(
            [&lookup_response["limit"], &lookup_response["remaining"]],
            [5, 1]
        );
        assert_eq!(lookup_response["unknown"], json!([]));
        assert_eq!(
            call_api(&nginx, "bans", json!({}))["overrides"][0]["limit"],
            5
        );
        assert_eq!(get_metric(&nginx, "overrides"), 1.0);
        clock.advance(3_600 * SECOND);
        assert_eq!(send_requests(&nginx, "a", 1), [429]);

        call_api(
            &nginx,
            "override",
            json!({"key": "b", "limit": 0, "for": "1h"}),
        );
        assert_eq!(get_retry_after(&nginx, "b"), 3_600);
        assert_eq!(
            call_api(&nginx, "override", json!({"key": "b", "limit": null}))["ended"],
            true
        );
        assert_eq!(send_requests(&nginx, "b", 2), [200, 429]);
    }

    let clock = FakeClock::create_frozen();
    let nginx = build_site_config("rate=1r/m tier=origin")
        .clock(&clock)
        .start();
    call_api(
        &nginx,
        "override",
        json!({"key": "a", "limit": 6, "for": "1h"}),
    );
    assert_eq!(
        (send_requests(&nginx, "a", 1), get_retry_after(&nginx, "a")),
        (vec![200], 10)
    );

    let nginx = build_site_config("concurrency=1 tier=origin").start();
    call_api(
        &nginx,
        "override",
        json!({"key": "a", "limit": 6, "for": "1h"}),
    );
    assert_eq!(
        nginx
            .get("/?key=a")
            .parse_integer_header("X-RateLimit-Limit"),
        6
    );
}

#[test]
fn rejects_banned_fetch_without_queueing() {
    let backend = Backend::start_ok();
    let upstream = format!(
        "upstream gated {{ server {}; origin_limit zone=api; origin_limit_queue 9 timeout=1h; }}",
        backend.addr()
    );
    let nginx = build_custom_site_config(
        &upstream,
        "quota=9r/s",
        "location /fetch { proxy_pass http://gated; }",
    )
    .start();
    call_api(&nginx, "ban", json!({"key": "a", "for": "10m"}));
    assert!(
        (590..=600).contains(
            &nginx
                .get("/fetch?key=a")
                .parse_integer_header("Retry-After")
        )
    );
    assert_eq!(
        (nginx.get("/fetch?key=b").status, backend.request_count()),
        (200, 1)
    );
}

#[test]
fn rejects_invalid_api_request_without_side_effects() {
    let nginx = build_site_config("quota=3r/h").start();
    for (action, query, expected_message) in [
        ("ban", json!({"key": "a"}), "for"),
        ("ban", json!({"key": "a", "for": "soon"}), "for"),
        ("ban", json!({"key": "a", "for": "0"}), "for"),
        ("ban", json!({"key": "a", "for": "400d"}), "for"),
        ("ban", json!({"for": "1m"}), "key"),
        ("ban", json!({"key": "a", "id": "00", "for": "1m"}), "key"),
        ("ban", json!({"id": "abc", "for": "1m"}), "id"),
        ("ban", json!({"id": "f".repeat(32), "for": "1m"}), "id"),
        ("ban", json!({"key": "a", "for": "1m", "limit": 5}), "limit"),
        ("override", json!({"key": "a", "for": "1m"}), "limit"),
        ("override", json!({"key": "a", "limit": 5}), "for"),
        (
            "override",
            json!({"key": "a", "limit": -1, "for": "1m"}),
            "limit",
        ),
        (
            "override",
            json!({"key": "a", "limit": 1u64 << 50, "for": "1m"}),
            "limit",
        ),
        ("top", json!({"key": "a"}), "key"),
        ("bans", json!({"cursor": "x"}), "cursor"),
        ("bans", json!({"page_size": 0}), "page_size"),
    ] {
        let response = try_call_api(&nginx, action, query.clone());
        assert!(
            response.status == 400 && response.text().contains(expected_message),
            "{query}: {}",
            response.text()
        );
    }
    assert_eq!(send_requests(&nginx, "a", 4), [200, 200, 200, 429]);
    assert!(list_bans(&nginx).is_empty());
}

#[test]
fn requires_write_on_for_writes_only() {
    let nginx =
        build_custom_site_config("", "quota=3r/h", "location = /status { origin_limit_api; }")
            .start();
    for (query, expected_status) in [
        (json!({"action": "ban", "key": "a", "for": "1m"}), 403),
        (json!({"action": "unban", "key": "a"}), 403),
        (
            json!({"action": "override", "key": "a", "limit": 1, "for": "1m"}),
            403,
        ),
        (
            json!({"action": "override", "key": "a", "limit": null}),
            403,
        ),
        (json!({"action": "top"}), 200),
        (json!({"action": "bans"}), 200),
    ] {
        let body = query.to_string().replacen('{', r#"{"zone":"api","#, 1);
        let request = Request::post("/status", body).header("Content-Type", "application/json");
        assert_eq!(nginx.send(&request).status, expected_status, "{query}");
    }
}

#[testbed::requires(lua)]
#[test]
fn creates_and_enforces_bans_from_lua() {
    let nginx = build_custom_site_config(
        &format!("lua_package_path '{}/lua/?.lua;;';", project_root().display()),
        "quota=2r/m ban=1h label=$arg_name",
        r#"location /lua { content_by_lua_block {
             local limits, key = require "resty.origin_limit", ngx.var.arg_key
             local function print_decision(allowed, remaining, reset) ngx.say(allowed, " ", remaining, " ", math.ceil(reset / 600)) end
             for _ = 1, 3 do print_decision(limits.incoming("api", key)) end
             ngx.say(limits.unban("api", key), " ", (limits.banned("api", key)))
             ngx.say(limits.ban("api", key, 1200), " ", math.ceil(limits.banned("api", key) / 600))
             print_decision(limits.peek("api", key))
             ngx.say(select(2, limits.ban("api", key, -1)))
           } }"#,
    )
    .start();
    let expected = "true 1 1\ntrue 0 1\nfalse 0 6\ntrue false\ntrue 2\nfalse 0 2\nseconds must be";
    let text = nginx.get("/lua?key=a").text();
    assert!(text.starts_with(expected), "{text}");
    assert_eq!(send_requests(&nginx, "a", 1), [429]);
}

#[test]
fn caps_retry_after_at_override_expiry_unless_base_limit_is_exhausted() {
    let clock = FakeClock::create_frozen();
    let nginx = build_site_config("quota=3r/d tier=origin")
        .clock(&clock)
        .start();
    for (key, request_count) in [("exhausted", 3), ("available", 2)] {
        send_requests(&nginx, key, request_count);
        call_api(
            &nginx,
            "override",
            json!({"key": key, "limit": 1, "for": "1h"}),
        );
    }
    assert_eq!(get_retry_after(&nginx, "exhausted"), 86_400);
    assert_eq!(get_retry_after(&nginx, "available"), 3_600);
    clock.advance(3_600 * SECOND);
    assert_eq!(send_requests(&nginx, "available", 2), [200, 429]);
}

#[test]
fn reports_accurate_retry_after_for_ban_with_override() {
    let clock = FakeClock::create_frozen();
    let nginx = build_site_config("quota=3r/d tier=origin")
        .clock(&clock)
        .start();
    for (key, limit, override_duration, request_count, ban_duration, expected_seconds) in [
        ("suspended", 0, "1h", 0, "2h", 7_200),
        ("raised", 50, "10m", 9, "1h", 86_400),
        ("lowered", 1, "1h", 1, "1m", 3_600),
        ("below_limit", 50, "2h", 9, "1h", 3_600),
    ] {
        call_api(
            &nginx,
            "override",
            json!({"key": key, "limit": limit, "for": override_duration}),
        );
        send_requests(&nginx, key, request_count);
        call_api(&nginx, "ban", json!({"key": key, "for": ban_duration}));
        assert_eq!(get_retry_after(&nginx, key), expected_seconds, "{key}");
    }
}

#[test]
fn reports_ban_expiry_as_retry_after_for_unlimited_key() {
    let clock = FakeClock::create_frozen();
    let plan_location = "location /plan { origin_limit zone=api cost=$arg_cost; empty_gif; }";
    let nginx = build_custom_site_config(
        "",
        "quota=$arg_plan default=2 window=1d tier=origin",
        plan_location,
    )
    .clock(&clock)
    .start();
    send_requests(&nginx, "a", 2);
    call_api(&nginx, "ban", json!({"key": "a", "for": "1m"}));
    for cost in [1, 50] {
        let rejection = nginx.get(&format!("/plan?key=a&plan=unlimited&cost={cost}"));
        assert_eq!(rejection.parse_integer_header("Retry-After"), 60);
    }
}

#[test]
fn normalizes_authorization_value_in_api_key() {
    let zone = "origin_limit_zone $http_authorization zone=tokens:1m quota=9r/d;";
    let location = "location /token { origin_limit zone=tokens; empty_gif; }";
    let nginx = build_custom_site_config(zone, "quota=9r/d", location).start();
    for value in ["bearer  one", "TOKEN two", "three"] {
        let request = Request::get("/token").header("Authorization", value);
        assert_eq!(nginx.collect_statuses(&request, 1), [200]);
        call_api(
            &nginx,
            "ban",
            json!({"zone": "tokens", "key": value, "for": "1h"}),
        );
        assert_eq!(nginx.collect_statuses(&request, 1), [429], "{value}");
    }
}

#[test]
fn ignores_refund_of_reservation_made_before_reset() {
    for limit in ["quota=2r/d", "quota=2 period=month", "rate=1r/h burst=1"] {
        let (backend, latch) = Backend::start_blocking();
        let (limit_parameters, zone) = match limit.split_once(" burst") {
            Some((rate, _)) => ("burst=1 nodelay", rate),
            None => ("", limit),
        };
        let locations = format!(
            "location /hold {{ origin_limit zone=api {limit_parameters} settle=$arg_cost; proxy_pass http://{}; }}
             location /paid {{ origin_limit zone=api {limit_parameters}; empty_gif; }}",
            backend.addr()
        );
        let clock = FakeClock::create_frozen();
        let config = build_custom_site_config("", &format!("{zone} tier=origin"), &locations);
        let nginx = config.clock(&clock).start();
        let mut slow_client = nginx.connect();
        slow_client.write(&Request::get("/hold?key=a&cost=0"));
        testbed::wait_until("the fetch", || backend.request_count() == 1);
        call_api(&nginx, "reset", json!({"key": "a"}));
        let charged_request = Request::get("/paid?key=a");
        assert_eq!(
            nginx.collect_statuses(&charged_request, 2),
            [200; 2],
            "{limit}"
        );
        latch.open();
        assert_eq!(slow_client.read().status, 200);
        assert_eq!(slow_client.send(&charged_request).status, 429, "{limit}");
    }
}
