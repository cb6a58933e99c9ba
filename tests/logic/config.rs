use origin_limit::config::{
    ConfigError, KeySpec, LimitSpec, Param, ResolvedZone, ZoneSpec, extract_secret,
    iter_variable_names, parse_anchor, parse_cost, parse_plan,
};
use origin_limit::limiter::{CalendarUnit, DAY, MINUTE, Rule, Window};

use super::calendar::calendar_rule;

fn split_words(text: &str) -> Vec<&str> {
    text.split(' ').collect()
}

/// Resolves a zone with the parameters `limit`, in a configuration that also defines the zones
/// `api`, `plans` and `month`.
fn resolve_zone(limit: &str) -> Result<ResolvedZone, ConfigError> {
    let other_zones = [
        "$k zone=api:1m quota=100r/m",
        "$k zone=plans:1m quota=$p default=1 window=1m",
        "$k zone=month:1m quota=1000 period=month",
    ]
    .map(|other| ZoneSpec::parse(&split_words(other)).unwrap());
    let spec = ZoneSpec::parse(&split_words(&format!("$k zone=z:1m {limit}")))?;
    spec.resolve(|name| other_zones.iter().find(|other| other.name == name))
}

fn resolve_rule(limit: &str, parameters: &str) -> Result<Rule, ConfigError> {
    LimitSpec::parse(&split_words(&format!("zone=z {parameters}")))?
        .build_rule(&resolve_zone(limit)?, false)
}

#[track_caller]
fn assert_error_contains<T: std::fmt::Debug>(result: Result<T, ConfigError>, fragments: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(
        fragments.iter().all(|fragment| message.contains(fragment)),
        "{message}"
    );
}

#[test]
fn parses_nginx_time_syntax() {
    let parse_time = |text| Param::positional(text).parse_duration(0..=u64::MAX).ok();
    assert_eq!(parse_time("90"), Some(90_000));
    assert_eq!(parse_time("100ms"), Some(100));
    assert_eq!(parse_time("1m30s"), Some(90_000));
    assert_eq!(parse_time("1h 1ms"), Some(3_600_001));
    assert_eq!(parse_time("1M"), Some(30 * DAY));
    for invalid_text in [
        "",
        "m",
        "1.5s",
        "-1s",
        "1x",
        "1sec",
        "99999999999999999999d",
    ] {
        assert_eq!(parse_time(invalid_text), None, "{invalid_text}");
    }
}

#[test]
fn parses_plans_and_costs_in_common_number_formats() {
    let default = Rule::Window(Window::new(7, MINUTE));
    let max_limit = u64::from(Window::MAX_LIMIT);
    for (text, plan, cost, is_usable) in [
        ("0", 0, 0, true),
        ("1000.0", 1000, 1000, true),
        ("1e3", 1000, 1000, true),
        (" +5\t", 5, 5, true),
        ("2.5", 2, 3, true),
        ("0.001", 0, 1, true),
        ("", 7, 1, true),
        ("4294967297", max_limit, 4_294_967_297, false),
        ("-1", 7, 1, false),
        ("1,000", 7, 1, false),
        ("NaN", 7, 1, false),
        ("inf", 7, 1, false),
        ("5, 7", 7, 1, false),
    ] {
        let (plan_reading, cost_reading) = (
            parse_plan(&default, text.as_bytes()),
            parse_cost(&default, text.as_bytes()),
        );
        assert_eq!(
            (plan_reading.value.unwrap().capacity(), cost_reading.value),
            (plan, cost),
            "{text}"
        );
        assert_eq!(
            [plan_reading.is_valid, cost_reading.is_valid],
            [is_usable; 2],
            "{text}"
        );
    }
    assert_eq!(parse_plan(&default, b" UnLimited ").value, None);
    assert!(!parse_cost(&default, b"unlimited").is_valid);
}

#[test]
fn parses_plans_for_every_zone_kind() {
    let parse_plan = |limit: &str, text: &str| {
        let reading = parse_plan(&resolve_zone(limit).unwrap().rule, text.as_bytes());
        (reading.value.unwrap(), reading.is_valid)
    };
    for (text, per_day, capacity, is_usable) in [
        ("100r/m", 144_000, 1, true),
        (" 1r/d ", 1, 1, true),
        ("5", 432_000, 1, true),
        ("0.5r/s", 43_200, 1, true),
        ("0", 48, 0, true),
        ("0r/s", 48, 0, true),
        ("", 48, 1, true),
        ("10r/y", 48, 1, false),
        ("r/s", 48, 1, false),
        ("1e12r/d", 100_000_000, 1, false),
    ] {
        let (rule @ Rule::Bucket(bucket), actual_is_usable) =
            parse_plan("rate=$p default=2r/h", text)
        else {
            panic!("rate= makes a bucket");
        };
        assert_eq!(
            (bucket.daily_rate(), rule.capacity(), actual_is_usable),
            (per_day, capacity, is_usable),
            "{text}"
        );
    }
    for (limit, text, capacity, is_usable) in [
        ("concurrency=$p default=2", "", 2, true),
        ("concurrency=$p default=2", "40", 40, true),
        ("concurrency=$p default=2", "1e8", 10_000_000, false),
        ("rate=$p default=0", "", 0, true),
        ("rate=$p default=0", "1r/s", 1, true),
        (
            "quota=$p default=0 period=day",
            "1e12",
            1_000_000_000_000,
            true,
        ),
        (
            "quota=$p default=0 period=day",
            "2e12",
            1_000_000_000_000,
            false,
        ),
    ] {
        let (rule, actual_is_usable) = parse_plan(limit, text);
        assert_eq!(
            (rule.capacity(), actual_is_usable),
            (capacity, is_usable),
            "{limit} {text}"
        );
    }
    assert_error_contains(resolve_zone("rate=$p"), &["rate=$p", "default=RATE"]);
    assert_error_contains(
        resolve_zone("concurrency=$p"),
        &["concurrency=$p", "default=N"],
    );
    assert_error_contains(
        resolve_zone("rate=1r/s default=1r/s"),
        &["default=1r/s", "$variable"],
    );
}

#[test]
fn parses_calendar_period_time_zone_and_anchor() {
    let weekly = calendar_rule(5, CalendarUnit::Week, "Asia/Tokyo");
    let parse_rule = |limit| resolve_zone(limit).unwrap().rule;
    let per_key_rule = parse_rule("quota=5 period=week timezone=Asia/Tokyo anchor=$a");
    assert!(matches!(per_key_rule, Rule::Calendar(calendar) if !calendar.has_anchor()));
    assert_eq!(per_key_rule.with_anchor(1), weekly);
    assert_eq!(
        parse_rule("quota=5 period=week timezone=Asia/Tokyo anchor=7"),
        weekly.with_anchor(7)
    );
    assert!(resolve_rule("quota=1000000000000 period=month", "cost=1000000000000").is_ok());
    for (text, day, is_usable) in [
        ("07", 7, true),
        ("", 1, true),
        ("0", 1, false),
        ("8", 1, false),
    ] {
        let reading = parse_anchor(&weekly, text.as_bytes());
        assert_eq!(
            (reading.value, reading.is_valid),
            (weekly.with_anchor(day), is_usable)
        );
    }

    for (limit, fragments) in [
        ("quota=5 period=year", ["period=year", "day, week, month"]),
        (
            "quota=5r/d period=day",
            ["quota=5r/d", "1 to 1000000000000"],
        ),
        ("quota=5 period=day window=1d", ["window=1d", "period=day"]),
        ("rate=5r/s period=day", ["period=day", "quota="]),
        ("quota=5r/d timezone=UTC", ["timezone=UTC", "period="]),
        ("quota=5 period=day anchor=1", ["anchor=1", "period=month"]),
        ("quota=5 period=week anchor=8", ["anchor=8", "1 to 7"]),
        (
            "quota=5 period=day timezone=Mars/Olympus",
            ["Mars/Olympus", "IANA"],
        ),
        (
            "quota=5 period=day timezone=../../../etc/hosts",
            ["etc/hosts", "IANA"],
        ),
        ("guards=month keys_per_ip=2", ["guards=month", "at once"]),
    ] {
        assert_error_contains(resolve_zone(limit), &fragments);
    }
}

#[test]
fn requires_one_key_source_and_matches_variable_identity() {
    let parse_key = |text| KeySpec::parse(&split_words(text));
    assert_eq!(
        parse_key("$c header=X-Api-Key").unwrap().storage_identity(),
        "$http_x_api_key"
    );
    assert_eq!(
        parse_key("$c address").unwrap().storage_identity(),
        "$origin_limit_addr"
    );
    assert_ne!(
        parse_key("$c address ipv6=48").unwrap().storage_identity(),
        "$origin_limit_addr"
    );
    assert_error_contains(parse_key("$c bearer address"), &["one source"]);
    assert_error_contains(parse_key("$c"), &["header=NAME"]);
    assert_error_contains(parse_key("c bearer"), &["$client"]);
    assert_error_contains(parse_key("$c address ipv4=33"), &["ipv4=33", "0 to 32"]);
    assert_error_contains(parse_key("$c header=a:b"), &["header=a:b"]);
    assert_eq!(
        Vec::from_iter(iter_variable_names("a${Host}b$1$http_x:$")),
        ["host", "http_x"]
    );
}

#[test]
fn strips_bom_and_line_endings_from_secret() {
    for contents in ["s 3", "s 3\n", "\u{feff}s 3 \r\n# note\r\n", "s 3\r"] {
        assert_eq!(extract_secret(contents.as_bytes()), Some("s 3"));
    }
    assert_eq!(
        [&b""[..], b"\ns", b"\xff\xfes\0"].map(extract_secret),
        [None; 3]
    );
}

#[test]
fn derives_edge_limit_from_guarded_limit() {
    for (limit, expected_limit) in [
        ("guards=api keys_per_ip=20", 4000),
        ("guards=1000r/m keys_per_ip=20 burst_factor=2", 40_000),
        ("guards=api keys_per_ip=1 burst_factor=1.1", 110),
    ] {
        assert_eq!(
            resolve_zone(limit).unwrap().rule,
            Rule::Window(Window::new(expected_limit, MINUTE))
        );
    }
    assert_error_contains(
        resolve_zone("guards=plans keys_per_ip=2"),
        &["plans", "largest plan"],
    );
    assert_error_contains(
        resolve_zone("guards=nobody keys_per_ip=2"),
        &["nobody", "unknown"],
    );
    assert_error_contains(
        resolve_zone("guards=api keys_per_ip=9000000"),
        &["1800000000"],
    );
}

#[test]
fn validates_explicit_edge_limit() {
    let with_guards = |limit: &str| format!("{limit} guards=api keys_per_ip=20");
    assert!(resolve_rule(&with_guards("rate=67r/s"), "burst=200").is_ok());
    assert!(resolve_rule(&with_guards("rate=34r/s"), "burst=99").is_ok());
    assert_error_contains(
        resolve_zone(&with_guards("rate=33r/s")),
        &["100r/m x 20 keys = 2000r/m", "rate=67r/s"],
    );
    assert_error_contains(
        resolve_rule(&with_guards("rate=67r/s"), "burst=98"),
        &["99", "burst=200"],
    );
    assert_error_contains(
        resolve_zone(&with_guards("quota=1999r/m")),
        &["quota=4000r/m"],
    );
    assert_error_contains(
        resolve_zone(&with_guards("quota=67r/s")),
        &["at once", "quota=200r/s"],
    );
    assert_eq!(
        resolve_zone(&with_guards("quota=40000r/m"))
            .unwrap()
            .warning,
        None
    );
    assert!(
        resolve_zone(&with_guards("quota=40001r/m"))
            .unwrap()
            .warning
            .unwrap()
            .contains("never engages")
    );
}

#[test]
fn quotes_invalid_parameter_and_suggests_fix() {
    assert_error_contains(resolve_zone("quota=10"), &["quota=10", "window="]);
    assert_error_contains(
        resolve_zone("quota=10 window=50ms"),
        &["window=50ms", "100ms to 31d"],
    );
    assert_error_contains(resolve_zone("quota=10 windw=1s"), &["windw=1s", "window="]);
    assert_error_contains(
        resolve_zone("quota=$p window=1s"),
        &["quota=$p", "default="],
    );
    assert_error_contains(resolve_zone("rate=10/s"), &["rate=10/s", "10r/s"]);
    assert_error_contains(
        resolve_zone("rate=1r/s quota=1r/s"),
        &["rate=1r/s", "quota=1r/s"],
    );
    assert_error_contains(
        resolve_zone("rate=1r/s rate=2r/s"),
        &["duplicate", "rate=2r/s"],
    );
    assert_error_contains(resolve_rule("quota=5r/s", "burst=3"), &["burst=3", "rate="]);
    assert_error_contains(resolve_rule("quota=5r/s", "cost=6"), &["cost=6", "5"]);
    assert_error_contains(
        resolve_rule("rate=5r/s", "nodelay delay=2"),
        &["nodelay", "delay=2"],
    );
}
