//! An invalid directive fails `nginx -t`, and the error message quotes the invalid value.

use super::*;

#[track_caller]
fn assert_config_rejected(config: Config, case: &str, expected_substring: &str) {
    let check = config.check();
    let message = check
        .output
        .lines()
        .find(|line| line.contains("[emerg]"))
        .unwrap_or("");
    assert!(!check.ok, "accepted: {case}");
    assert!(
        message.contains(expected_substring),
        "{case}: no {expected_substring:?} in {message:?}"
    );
    assert!(
        message.contains("nginx.conf:"),
        "{case}: no source location in {message:?}"
    );
}

#[test]
fn rejects_invalid_zone_parameters() {
    let plan_zone = "origin_limit_zone $uri zone=plans:1m quota=$arg_plan default=1 window=1m;";
    for (parameters, expected_substring) in [
        ("zone=z:1m quota=1r/s", "key"),
        ("$uri quota=1r/s tier=edge", "zone="),
        ("$uri zone=z quota=1r/s", "zone=z"),
        ("$uri zone=:1m quota=1r/s", "zone=:1m"),
        ("$uri zone=z:1k quota=1r/s", "zone=z:1k"),
        ("$uri zone=z:big quota=1r/s", "zone=z:big"),
        ("$uri zone=plans:1m quota=1r/s", "plans"),
        ("$uri zone=z:1m tier=edge", "quota="),
        ("$uri zone=z:1m qouta=1r/s", "qouta=1r/s"),
        ("$uri zone=z:1m quota=100", "window="),
        ("$uri zone=z:1m quota=0r/s", "quota=0r/s"),
        ("$uri zone=z:1m quota=-1 window=1s", "quota=-1"),
        (
            "$uri zone=z:1m quota=100000001 window=1s",
            "quota=100000001",
        ),
        ("$uri zone=z:1m quota=1r/w", "quota=1r/w"),
        ("$uri zone=z:1m quota=1r/s window=1m", "window=1m"),
        ("$uri zone=z:1m quota=1 window=99ms", "window=99ms"),
        ("$uri zone=z:1m quota=1 window=32d", "window=32d"),
        ("$uri zone=z:1m quota=1 window=soon", "window=soon"),
        ("$uri zone=z:1m quota=1r/s quota=2r/s", "quota=2r/s"),
        ("$uri zone=z:1m quota=1r/s rate=2r/s", "rate=2r/s"),
        ("$uri zone=z:1m quota=$arg_plan window=1s", "default="),
        ("$uri zone=z:1m quota=1r/s default=5", "default=5"),
        ("$uri zone=z:1m rate=0r/s", "rate=0r/s"),
        ("$uri zone=z:1m rate=1.5r/s", "rate=1.5r/s"),
        ("$uri zone=z:1m rate=1r/s window=1s", "window=1s"),
        ("$uri zone=z:1m concurrency=0", "concurrency=0"),
        ("$uri zone=z:1m concurrency=many", "concurrency=many"),
        ("$uri zone=z:1m quota=1r/s tier=middle", "tier=middle"),
        ("$uri zone=z:1m guards=1r/s", "keys_per_ip="),
        ("$uri zone=z:1m guards=1r/s keys_per_ip=0", "keys_per_ip=0"),
        (
            "$uri zone=z:1m guards=1r/s keys_per_ip=1 burst_factor=0.5",
            "burst_factor=0.5",
        ),
        (
            "$uri zone=z:1m guards=1r/s keys_per_ip=1 burst_factor=NaN",
            "burst_factor=NaN",
        ),
        (
            "$uri zone=z:1m guards=1r/s keys_per_ip=1 tier=origin",
            "tier=origin",
        ),
        (
            "$uri zone=z:1m guards=100000000r/s keys_per_ip=9",
            "100000000r/s",
        ),
        ("$uri zone=z:1m guards=nonesuch keys_per_ip=1", "nonesuch"),
        ("$uri zone=z:1m guards=plans keys_per_ip=1", "plans"),
        ("$uri zone=z:1m guards=z keys_per_ip=1", "guards=z"),
        ("$uri zone=z:1m quota=1r/s keys_per_ip=5", "keys_per_ip=5"),
        ("$uri zone=z:1m quota=%s%n%V", "quota=%s%n%V"),
    ] {
        let config = Config::new(format!("{plan_zone} origin_limit_zone {parameters};"));
        assert_config_rejected(config, parameters, expected_substring);
    }
}

#[test]
fn rejects_invalid_limit_and_setting_directives() {
    let zones = "origin_limit_zone $uri zone=quota:1m quota=5r/s;
                 origin_limit_zone $uri zone=rate:1m rate=5r/s;
                 origin_limit_zone $uri zone=slots:1m concurrency=5;";
    for (directives, expected_substring) in [
        ("origin_limit zone=nonesuch", "nonesuch"),
        ("origin_limit burst=5", "zone="),
        ("origin_limit on", "on"),
        ("origin_limit zone=quota burst=5", "burst=5"),
        ("origin_limit zone=slots nodelay", "nodelay"),
        ("origin_limit zone=rate burst=-1", "burst=-1"),
        ("origin_limit zone=rate burst=5 delay=x", "delay=x"),
        ("origin_limit zone=rate brust=5", "brust=5"),
        ("origin_limit zone=quota cost=free", "cost=free"),
        ("origin_limit zone=quota cost=6", "cost=6"),
        ("origin_limit zone=quota; origin_limit zone=quota", "quota"),
        ("origin_limit_status 200", "200"),
        ("origin_limit_status 600", "600"),
        (
            "origin_limit_status 429; origin_limit_status 503",
            "origin_limit_status",
        ),
        ("origin_limit_log_level loud", "loud"),
        ("origin_limit_dry_run maybe", "maybe"),
        ("origin_limit_jitter lots", "lots"),
        ("origin_limit_headers draft-99", "draft-99"),
        ("origin_limit_headers tier off", "off"),
        (
            "origin_limit_zone $uri zone=z:1m rate=1r/s",
            "not allowed here",
        ),
    ] {
        assert_config_rejected(
            build_server_config(zones, &format!("location / {{ {directives}; }}")),
            directives,
            expected_substring,
        );
    }
}

#[test]
fn accepts_zone_declared_after_use() {
    let nginx = Config::new(
        "server { listen @ADDR@; location / { origin_limit zone=z; empty_gif; } }
         origin_limit_zone all zone=z:1m quota=1r/h;",
    )
    .start();
    assert_eq!(collect_statuses(&nginx, "/", 2), [200, 429]);
}

#[test]
fn rejects_unknown_variable() {
    for (zone, limit) in [
        ("quota=$nonesuch default=1 window=1s", ""),
        ("quota=1r/s", "cost=$nonesuch"),
    ] {
        let check = build_single_zone_config(zone, limit).check();
        assert!(!check.ok && check.output.contains("nonesuch"), "{check:?}");
    }
}
