//! Parsing of plan and cost values.

use super::*;

/// `/local` and `/shared` take a plan and a cost from the query, where `_` stands for a space.
fn start_metered_site(redis: &Redis) -> Nginx {
    build_site_config(
        &format!(
            r#"{}
             map $arg_plan $plan {{ ~^_(.*)_$ " $1 "; default $arg_plan; }}
             map $arg_cost $cost {{ ~^_(.*)_$ " $1 "; default $arg_cost; }}
             origin_limit_zone $args zone=local:64k  quota=$plan default=50 window=1h tier=origin;
             origin_limit_zone $args zone=shared:64k quota=$plan default=50 window=1h tier=origin redis=main;
             origin_limit_zone $args zone=rate:64k   rate=1r/h tier=origin;"#,
            format_redis_directive(redis)
        ),
        "location /local  { origin_limit zone=local cost=$cost; empty_gif; }
         location /shared { origin_limit zone=shared cost=$cost; empty_gif; }
         location /rate   { origin_limit zone=rate burst=49 nodelay cost=$cost; empty_gif; }",
    )
    .workers(2)
    .start()
}

/// The count in the metrics, which must equal that in the status JSON.
fn get_invalid_value_count(nginx: &Nginx, zone: &str) -> u64 {
    let metrics = send_to_api(nginx, &Request::get("/metrics")).text();
    let series = format!("origin_limiter_invalid_values_total{{zone=\"{zone}\"}} ");
    let count = metrics.lines().find_map(|line| line.strip_prefix(&series));
    let count = count.expect(&metrics).parse().unwrap();

    let status = send_to_api(nginx, &Request::get("/status?format=json")).json();
    let mut zones = status["zones"].as_array().unwrap().iter();
    let listed = zones.find(|listed| listed["name"] == zone).unwrap();
    assert_eq!(listed["invalid_values"], count);
    count
}

#[test]
fn parses_plan_formats_and_rounds_down() {
    let redis = Redis::start();
    let nginx = start_metered_site(&redis);
    for zone in ["local", "shared"] {
        for (plan, limit) in [
            ("1000.0", Some("1000")),
            ("1e3", Some("1000")),
            ("1.5E+3", Some("1500")),
            ("+5", Some("5")),
            ("007", Some("7")),
            ("_7_", Some("7")),
            ("2.9", Some("2")),
            ("", Some("50")),
            ("Unlimited", None),
            ("_UNLIMITED_", None),
        ] {
            let response = nginx.get(&format!("/{zone}?plan={plan}"));
            assert_eq!(
                (response.status, response.header(LIMIT)),
                (200, limit),
                "{plan}"
            );
        }
        assert_eq!(nginx.get(&format!("/{zone}?plan=0.9")).status, 429);
        assert_eq!(get_invalid_value_count(&nginx, zone), 0);
    }
    assert_eq!(nginx.find_log_lines("unusable"), [""; 0]);
}

#[test]
fn parses_cost_formats_and_rounds_up() {
    let redis = Redis::start();
    let nginx = start_metered_site(&redis);
    for zone in ["local", "shared", "rate"] {
        for (cost, charged) in [
            ("2.5", 3),
            ("2.0", 2),
            ("0.001", 1),
            ("1e-9", 1),
            ("0.0", 0),
            ("1e1", 10),
            ("+5", 5),
            ("_4_", 4),
            ("", 1),
        ] {
            let response = nginx.get(&format!("/{zone}?cost={cost}"));
            assert_eq!(
                response.parse_integer_header(REMAINING),
                50 - charged,
                "{zone} {cost}"
            );
        }
        assert_eq!(get_invalid_value_count(&nginx, zone), 0);
    }
}

#[test]
fn invalid_value_uses_default_and_is_counted_and_logged_once() {
    const INVALID_VALUES: [&str; 7] = ["gold", "-5", "NaN", "inf", "1,000", "0x10", "5r/m"];
    let redis = Redis::start();
    let nginx = start_metered_site(&redis);
    for (zone, names) in [
        ("local", &["plan", "cost"][..]),
        ("shared", &["plan", "cost"]),
        ("rate", &["cost"]),
    ] {
        for name in names {
            for value in INVALID_VALUES {
                let response = nginx.get(&format!("/{zone}?{name}={value}"));
                let usage = [LIMIT, REMAINING].map(|header| response.parse_integer_header(header));
                assert_eq!(usage, [50, 49], "{zone} {name}={value}");
            }
        }
        let sent = (names.len() * INVALID_VALUES.len()) as u64;
        assert_eq!(get_invalid_value_count(&nginx, zone), sent, "{zone}");
        let mut lines = nginx.find_log_lines("unusable");
        lines.retain(|line| line.contains(&format!("zone \"{zone}\"")));
        assert_eq!(lines.len(), 1, "{lines:?}");
    }
}

#[test]
fn value_above_maximum_is_counted_and_does_not_overflow() {
    let redis = Redis::start();
    let nginx = start_metered_site(&redis);
    for zone in ["local", "shared"] {
        for huge in ["18446744073709551617", "1e30"] {
            let plan = nginx.get(&format!("/{zone}?plan={huge}"));
            assert_eq!(plan.parse_integer_header(LIMIT), 100_000_000, "{huge}");
            assert_eq!(nginx.get(&format!("/{zone}?cost={huge}")).status, 429);
        }
        assert_eq!(get_invalid_value_count(&nginx, zone), 4);
    }
}

#[test]
fn logs_invalid_value_again_after_a_minute() {
    let clock = testbed::FakeClock::create_frozen();
    let nginx = build_site_config(
        "origin_limit_zone all zone=z:64k quota=100r/h;",
        "location / { origin_limit zone=z cost=$arg_cost; empty_gif; }",
    )
    .clock(&clock)
    .start();
    let lines_after = |seconds| {
        clock.advance(std::time::Duration::from_secs(seconds));
        nginx.get("/?cost=many");
        nginx.find_log_lines("unusable").len()
    };
    assert_eq!([0, 58, 3, 1].map(lines_after), [1, 1, 2, 2]);
}

#[test]
fn warns_of_variable_set_after_admission() {
    let warns = |zone: &str, limit: &str| {
        let check = build_site_config(
            &format!("origin_limit_zone {zone} zone=z:64k tier=origin;"),
            &format!(
                "location / {{
                     auth_request /auth;
                     auth_request_set $granted $upstream_http_x_granted;
                     origin_limit zone=z {limit};
                     empty_gif;
                 }}"
            ),
        )
        .check();
        assert!(check.ok, "{}", check.output);
        let is_warning = |line: &str| line.contains("[warn]") && line.contains("has no value yet");
        check.output.lines().any(is_warning)
    };
    for (variable, is_late) in [
        ("$upstream_http_x_tokens", true),
        ("$upstream_trailer_x_tokens", true),
        ("$upstream_response_length", true),
        ("$sent_http_content_length", true),
        ("$body_bytes_sent", true),
        ("$granted", false),
        ("$http_x_tokens", false),
        ("$content_length", false),
    ] {
        let warnings = [
            warns("all quota=9r/m", &format!("cost={variable}")),
            warns(&format!("all quota={variable} default=9 window=1m"), ""),
            warns(&format!("id:{variable} quota=9r/m"), ""),
        ];
        assert_eq!(warnings, [is_late; 3], "{variable}");
    }
}
