//! `period=`. Unit tests cover the date arithmetic.

use std::time::{Duration, SystemTime};

use testbed::FakeClock;

use super::*;

const SECONDS_PER_DAY: u64 = 86_400;
const LIMITED_LOCATION: &str = "location / { origin_limit zone=z cost=$arg_cost; empty_gif; }";

fn format_zone(limit: &str) -> String {
    format!("origin_limit_zone $arg_key zone=z:1m {limit} tier=origin @STORE@;")
}

#[test]
fn admits_exact_quota_of_one_trillion() {
    // A period that starts today cannot end during the test, except shortly before midnight.
    let days_since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() / SECONDS_PER_DAY;
    let weekday = (days_since_epoch + 3) % 7 + 1;
    for store in Store::create_all() {
        let limit = format!("quota=1000000000000 period=week anchor={weekday}");
        let nginx = store
            .build_config(&format_zone(&limit), LIMITED_LOCATION)
            .workers(2)
            .start();
        assert_eq!(
            nginx
                .get("/?key=a&cost=999999999998")
                .parse_integer_header(REMAINING_HEADER),
            2
        );
        assert_eq!(collect_statuses(&nginx, "/?key=a", 3), [200, 200, 429]);
        let rejection = nginx.get("/?key=a");
        assert_eq!(
            rejection.parse_integer_header(RETRY_AFTER_HEADER),
            rejection.parse_integer_header("X-RateLimit-Reset")
        );
        assert!(
            (6 * SECONDS_PER_DAY - 60..=7 * SECONDS_PER_DAY)
                .contains(&rejection.parse_integer_header(RETRY_AFTER_HEADER))
        );
        wait_for_usage(&nginx, "a", 1_000_000_000_000);
    }
}

#[test]
fn resets_usage_exactly_at_period_end() {
    for period in [
        "day",
        "week anchor=$arg_day",
        "month anchor=31 timezone=America/New_York",
    ] {
        let clock = FakeClock::create_frozen();
        let config = Store::File.build_config(
            &format_zone(&format!("quota=3 period={period}")),
            LIMITED_LOCATION,
        );
        let mut nginx = config.clock(&clock).start();
        assert_eq!(
            collect_statuses(&nginx, "/?key=a&day=3", 4),
            [200, 200, 200, 429]
        );
        nginx.restart();
        let retry_after = nginx
            .get("/?key=a&day=3")
            .parse_integer_header(RETRY_AFTER_HEADER);
        clock.advance(Duration::from_secs(retry_after - 1));
        assert_eq!(
            nginx
                .get("/?key=a&day=3")
                .parse_integer_header(RETRY_AFTER_HEADER),
            1,
            "{period}"
        );
        clock.advance(Duration::from_secs(1));
        assert_eq!(
            collect_statuses(&nginx, "/?key=a&day=3", 4),
            [200, 200, 200, 429],
            "{period}"
        );
    }
}

#[test]
fn applies_per_key_anchor_and_keeps_usage_when_anchor_changes() {
    for store in Store::create_all() {
        let nginx = store
            .build_config(
                &format_zone("quota=1 period=week anchor=$arg_day"),
                LIMITED_LOCATION,
            )
            .start();
        let get_reset_seconds = |day| {
            nginx
                .get(&format!("/?key=k{day}&day={day}"))
                .parse_integer_header("X-RateLimit-Reset")
        };
        let mut remaining_days =
            Vec::from_iter((1..=7).map(|day| get_reset_seconds(day).div_ceil(SECONDS_PER_DAY)));
        let latest_anchor = 1 + remaining_days.iter().position(|&days| days == 7).unwrap();
        remaining_days.sort();
        assert_eq!(remaining_days, [1, 2, 3, 4, 5, 6, 7]);
        for day in 1..=7 {
            assert_eq!(
                nginx
                    .get(&format!("/?key=k{latest_anchor}&day={day}"))
                    .status,
                429
            );
        }
    }
}

#[test]
fn rejects_unknown_time_zone() {
    let check = Store::Memory
        .build_config(
            &format_zone("quota=3 period=day timezone=Mars/Olympus"),
            LIMITED_LOCATION,
        )
        .check();
    assert!(
        !check.ok && check.output.contains("Mars/Olympus"),
        "{}",
        check.output
    );
}
