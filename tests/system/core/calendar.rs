//! Calendar quotas, and per-key plans for rate and concurrency zones.

use super::*;

const SECONDS_PER_DAY: u64 = 86_400;

#[test]
fn resets_daily_quota_at_midnight_in_configured_time_zone() {
    // The clock starts at 17:46:40 UTC, and Tokyo is nine hours ahead.
    for (timezone, seconds_to_midnight) in [("", 22_400), ("timezone=Asia/Tokyo", 76_400)] {
        let zone = format!("quota=3 period=day {timezone} tier=origin state=day.state");
        let (clock, mut nginx) = start_with_frozen_clock(build_single_zone_config(&zone, ""));
        assert_eq!(
            nginx.get("/?key=a").parse_integer_header(RESET_HEADER),
            seconds_to_midnight
        );

        nginx.restart();
        assert_eq!(collect_statuses(&nginx, "/?key=a", 3), [200, 200, 429]);
        assert_eq!(
            nginx
                .get("/?key=a")
                .parse_integer_header(RETRY_AFTER_HEADER),
            seconds_to_midnight
        );
        clock.advance(from_secs(seconds_to_midnight - 1));
        assert_eq!(nginx.get("/?key=a").status, 429);
        clock.advance(from_secs(1));
        let next_day_response = nginx.get("/?key=a");
        assert_eq!(
            (
                next_day_response.parse_integer_header(REMAINING_HEADER),
                next_day_response.parse_integer_header(RESET_HEADER)
            ),
            (2, SECONDS_PER_DAY)
        );
    }
}

#[test]
fn applies_per_key_rate_from_plan() {
    let zone = "rate=$arg_plan default=1r/m tier=origin";
    let (_clock, nginx) =
        start_with_frozen_clock(build_single_zone_config(zone, "burst=1 nodelay"));
    for (plan, expected_retry_after) in [("", 60), ("10r/m", 6), ("1r/h", 3600)] {
        let target = format!("/?key=k{plan}&plan={plan}");
        assert_eq!(count_admitted(&nginx, &target, 3), 2);
        assert_eq!(
            nginx.get(&target).parse_integer_header(RETRY_AFTER_HEADER),
            expected_retry_after,
            "{plan}"
        );
    }
    assert_eq!(count_admitted(&nginx, "/?key=a&plan=0", 3), 0);
    assert_eq!(count_admitted(&nginx, "/?key=a&plan=unlimited", 9), 9);
}

#[test]
fn applies_per_key_concurrency_from_plan() {
    let nginx =
        build_single_zone_config("concurrency=$arg_plan default=2", "cost=$arg_cost").start();
    for (query, expected_status) in [
        ("cost=2", 200),
        ("cost=3", 429),
        ("cost=3&plan=3", 200),
        ("plan=0", 429),
    ] {
        assert_eq!(
            nginx.get(&format!("/?key=a&{query}")).status,
            expected_status,
            "{query}"
        );
    }
}
