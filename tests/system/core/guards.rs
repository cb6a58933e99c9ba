//! `guards=`: derives the edge limit from the published limit, or validates it against that limit.

use testbed::ConfigCheckResult;

use super::*;

fn build_guard_config(edge_parameters: &str, limit: &str) -> Config {
    // The edge zone precedes the zone that it references, to test that declaration order is
    // irrelevant.
    Config::new(format!(
        "origin_limit_zone $origin_limit_addr zone=edge:1m {edge_parameters};
         origin_limit_zone $arg_key zone=api:1m quota=100r/m tier=origin;
         server {{
             listen @ADDR@;
             keepalive_requests 9000;
             origin_limit zone=edge {limit};
             location / {{ origin_limit zone=api; empty_gif; }}
         }}"
    ))
}

#[track_caller]
fn assert_check_output(check: &ConfigCheckResult, expected_ok: bool, expected_substrings: &[&str]) {
    assert_eq!(check.ok, expected_ok, "{}", check.output);
    for substring in expected_substrings {
        assert!(
            check.output.contains(substring),
            "no {substring:?} in {}",
            check.output
        );
    }
}

#[test]
fn derives_edge_limit_from_quota_key_count_and_burst_factor() {
    for (edge_parameters, limit, window_seconds) in [
        ("guards=api keys_per_ip=3", 600, 60),
        ("guards=api keys_per_ip=1 burst_factor=1.5", 150, 60),
        ("guards=10r/s keys_per_ip=20 burst_factor=1", 200, 1),
    ] {
        let (clock, nginx) = start_with_frozen_clock(build_guard_config(edge_parameters, ""));
        assert_eq!(
            count_admitted(&nginx, "/", limit + 9),
            limit,
            "{edge_parameters}"
        );
        clock.advance(from_secs(window_seconds) - from_millis(1));
        assert_eq!(nginx.get("/").header(TIER_HEADER), Some("edge"));
        clock.advance(from_millis(1));
        assert_eq!(
            count_admitted(&nginx, "/", limit + 9),
            limit,
            "{edge_parameters}"
        );
    }
}

#[test]
fn admits_all_compliant_keys_behind_one_address() {
    let (_clock, nginx) = start_with_frozen_clock(build_guard_config(
        "guards=api keys_per_ip=20 burst_factor=1",
        "",
    ));
    assert_eq!(
        count_admitted_targets(
            &nginx,
            (0..2000).map(|index| format!("/?key={}", index % 20))
        ),
        2000
    );
}

#[test]
fn accepts_sufficient_edge_limit_without_warning() {
    for (edge_parameters, limit) in [
        ("rate=67r/s", "burst=200"),
        ("rate=34r/s", "burst=99 nodelay"),
        ("quota=2000r/m", ""),
    ] {
        let check = build_guard_config(
            &format!("{edge_parameters} guards=100r/m keys_per_ip=20"),
            limit,
        )
        .check();
        assert!(
            check.ok && !check.output.contains("[warn]"),
            "{edge_parameters}: {}",
            check.output
        );
    }
}

#[test]
fn rejects_insufficient_edge_limit_with_calculation_and_suggestion() {
    for (edge_parameters, limit, suggested_value) in [
        ("rate=33r/s", "burst=200", "rate=67r/s"),
        ("quota=1999r/m", "", "quota=4000r/m"),
    ] {
        let check = build_guard_config(
            &format!("{edge_parameters} guards=api keys_per_ip=20"),
            limit,
        )
        .check();
        assert_check_output(
            &check,
            false,
            &[edge_parameters, "100r/m", "20", "2000", suggested_value],
        );
    }
}

#[test]
fn rejects_edge_burst_below_published_quota() {
    for (edge_parameters, limit, suggested_value) in [
        ("rate=67r/s", "burst=98", "burst=200"),
        ("rate=67r/s", "", "burst=200"),
        ("quota=67r/s", "", "quota=200r/s"),
    ] {
        let check = build_guard_config(
            &format!("{edge_parameters} guards=api keys_per_ip=20"),
            limit,
        )
        .check();
        assert_check_output(&check, false, &["100", suggested_value]);
    }
}

#[test]
fn warns_about_excessive_edge_limit() {
    let check_quota =
        |quota| build_guard_config(&format!("quota={quota} guards=api keys_per_ip=20"), "").check();
    assert_check_output(
        &check_quota("40001r/m"),
        true,
        &["[warn]", "40001r/m", "4000r/m"],
    );
    assert!(!check_quota("40000r/m").output.contains("[warn]"));
}
