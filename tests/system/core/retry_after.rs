//! A request that is sent after `Retry-After` seconds is admitted.

use std::collections::BTreeSet;

use super::*;

#[test]
fn sends_origin_retry_after_accurate_to_one_second() {
    for (zone, limit) in [
        ("quota=100r/m", ""),
        ("quota=7 window=10s", ""),
        ("quota=30r/h", ""),
        ("rate=7r/m", "burst=3 nodelay"),
    ] {
        let (clock, nginx) = start_with_frozen_clock(build_single_zone_config(
            &format!("{zone} tier=origin"),
            limit,
        ));
        let mut random = fastrand::Rng::with_seed(1);
        for iteration in 0..15 {
            let target = format!("/?key={iteration}");
            count_admitted(&nginx, &target, random.usize(..5));
            clock.advance(from_millis(random.u64(..3000)));
            count_admitted(&nginx, &target, 101);
            clock.advance(from_millis(random.u64(..3000)));

            let rejection = nginx.get(&target);
            let retry_after = rejection.parse_integer_header(RETRY_AFTER_HEADER);
            assert_eq!(
                (
                    rejection.status,
                    rejection.parse_integer_header(RESET_HEADER)
                ),
                (429, retry_after),
                "{zone}"
            );
            clock.advance(from_secs(retry_after - 1));
            assert_eq!(
                nginx.get(&target).parse_integer_header(RETRY_AFTER_HEADER),
                1,
                "{zone}"
            );
            clock.advance(from_secs(1));
            assert_eq!(nginx.get(&target).status, 200, "{zone}");
        }
    }
}

#[test]
fn rounds_subsecond_retry_after_up_to_one() {
    let (_clock, nginx) =
        start_with_frozen_clock(build_single_zone_config("rate=1000r/s tier=origin", ""));
    nginx.get("/?key=a");
    assert_eq!(
        nginx
            .get("/?key=a")
            .parse_integer_header(RETRY_AFTER_HEADER),
        1
    );
}

#[test]
fn includes_cost_in_retry_after() {
    let (clock, nginx) = start_with_frozen_clock(build_single_zone_config(
        "quota=4r/m tier=origin",
        "cost=$arg_cost",
    ));
    for _ in 0..4 {
        nginx.get("/?key=a");
        clock.advance(from_secs(10));
    }
    assert_eq!(
        nginx
            .get("/?key=a")
            .parse_integer_header(RETRY_AFTER_HEADER),
        20
    );
    assert_eq!(
        nginx
            .get("/?key=a&cost=3")
            .parse_integer_header(RETRY_AFTER_HEADER),
        40
    );
}

#[test]
fn sends_longest_retry_after_regardless_of_zone_order() {
    for tier in ["edge", "origin"] {
        let (clock, nginx) = start_with_frozen_clock(build_server_config(
            &format!(
                "origin_limit_zone $uri zone=short:1m rate=1r/s tier={tier};
                 origin_limit_zone $uri zone=long:1m quota=1r/m tier={tier};
                 origin_limit_jitter 0;"
            ),
            "location /a { origin_limit zone=short; origin_limit zone=long; empty_gif; }
             location /b { origin_limit zone=long; origin_limit zone=short; empty_gif; }",
        ));
        for target in ["/a", "/b"] {
            nginx.get(target);
            assert_eq!(
                nginx.get(target).parse_integer_header(RETRY_AFTER_HEADER),
                60,
                "{tier} {target}"
            );
            clock.advance(from_secs(60));
            assert_eq!(nginx.get(target).status, 200);
        }
    }
}

#[test]
fn includes_edge_charge_in_origin_retry_after() {
    let (clock, nginx) = start_with_frozen_clock(build_server_config(
        "origin_limit_zone all zone=edge:1m quota=2r/m;
         origin_limit_zone all zone=api:1m quota=1 window=10s tier=origin;",
        "location / { origin_limit zone=edge; origin_limit zone=api; empty_gif; }",
    ));
    nginx.get("/");
    let rejection = nginx.get("/");
    assert_eq!(rejection.header(TIER_HEADER), Some("origin"));
    assert_eq!(
        rejection.parse_integer_header(RESET_HEADER),
        rejection.parse_integer_header(RETRY_AFTER_HEADER)
    );
    clock.advance(from_secs(
        rejection.parse_integer_header(RETRY_AFTER_HEADER),
    ));
    assert_eq!(nginx.get("/").status, 200);
}

#[test]
fn applies_deterministic_per_key_jitter_at_edge() {
    for (setting, max_jitter) in [
        ("", 3),
        ("origin_limit_jitter 1s;", 1),
        ("origin_limit_jitter 0;", 0),
    ] {
        let (_clock, nginx) = start_with_frozen_clock(
            build_server_config(
                &format!("origin_limit_zone $arg_key zone=z:1m quota=1r/m; {setting}"),
                "location / { origin_limit zone=z; empty_gif; }",
            )
            .workers(2),
        );
        let retry_after_values: BTreeSet<_> = (0..150)
            .map(|key| {
                let target = format!("/?key={key}");
                nginx.get(&target);
                let retry_after = nginx.get(&target).parse_integer_header(RETRY_AFTER_HEADER);
                assert_eq!(
                    nginx.get(&target).parse_integer_header(RETRY_AFTER_HEADER),
                    retry_after
                );
                retry_after
            })
            .collect();
        assert_eq!(
            retry_after_values,
            (60..=60 + max_jitter).collect(),
            "{setting}"
        );
    }
}

#[test]
fn reports_seconds_until_next_permit_in_reset_header() {
    let (clock, nginx) =
        start_with_frozen_clock(build_single_zone_config("quota=5r/m tier=origin", ""));
    assert_eq!(nginx.get("/?key=a").parse_integer_header(RESET_HEADER), 60);
    clock.advance(from_millis(24_500));
    assert_eq!(nginx.get("/?key=a").parse_integer_header(RESET_HEADER), 36);
    clock.advance(from_secs(36));
    let response = nginx.get("/?key=a");
    assert_eq!(
        (
            response.parse_integer_header(REMAINING_HEADER),
            response.parse_integer_header(RESET_HEADER)
        ),
        (3, 24)
    );
}
