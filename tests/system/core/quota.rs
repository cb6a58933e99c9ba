//! Sliding windows, plans and costs.

use testbed::{Request, run_concurrently, wait_until};

use super::*;

#[test]
fn admits_quota_and_decrements_remaining_header() {
    let (_clock, nginx) =
        start_with_frozen_clock(build_single_zone_config("quota=5r/s tier=origin", ""));
    let actual: Vec<_> = (0..6)
        .map(|_| nginx.get("/?key=a"))
        .map(|response| {
            (
                response.status,
                response.parse_integer_header(REMAINING_HEADER),
            )
        })
        .collect();
    assert_eq!(
        actual,
        [(200, 4), (200, 3), (200, 2), (200, 1), (200, 0), (429, 0)]
    );
    assert_eq!(
        nginx.get("/?key=b").parse_integer_header(REMAINING_HEADER),
        4
    );
}

#[test]
fn parses_every_window_syntax() {
    for (quota, limit, window) in [
        ("1 window=10s", 1, from_secs(10)),
        ("2 window=100ms", 2, from_millis(100)),
        ("3r/s", 3, from_secs(1)),
        ("3r/m", 3, from_secs(60)),
        ("3r/h", 3, from_secs(3600)),
        ("3r/d", 3, from_secs(86_400)),
        ("3 window=31d", 3, from_secs(31 * 86_400)),
    ] {
        let (clock, nginx) =
            start_with_frozen_clock(build_single_zone_config(&format!("quota={quota}"), ""));
        assert_eq!(
            count_admitted(&nginx, "/?key=a", limit + 1),
            limit,
            "{quota}"
        );
        clock.advance(window - from_millis(1));
        assert_eq!(count_admitted(&nginx, "/?key=a", 1), 0, "{quota}");
        clock.advance(from_millis(1));
        assert_eq!(
            count_admitted(&nginx, "/?key=a", limit + 1),
            limit,
            "{quota}"
        );
    }
}

#[test]
fn slides_window_on_real_clock() {
    let nginx = build_single_zone_config("quota=1 window=300ms", "").start();
    wait_until("a 429 response", || nginx.get("/?key=a").status == 429);
    wait_until("the window to expire", || {
        nginx.get("/?key=a").status == 200
    });
}

#[test]
fn admits_exact_quota_with_eight_workers() {
    let nginx = Config::new(
        "origin_limit_zone all zone=z:1m quota=100r/h tier=origin;
         server { listen @ADDR@ reuseport; location / { origin_limit zone=z; empty_gif; } }",
    )
    .workers(8)
    .start();
    let responses = run_concurrently(100, |_| {
        nginx.connect().send_pipelined([&Request::get("/"); 10])
    });
    let (admitted, rejected): (Vec<_>, Vec<_>) = responses
        .iter()
        .flatten()
        .partition(|response| response.status == 200);
    let mut remaining: Vec<_> = admitted
        .iter()
        .map(|response| response.parse_integer_header(REMAINING_HEADER))
        .collect();
    remaining.sort_unstable();
    assert_eq!(remaining, Vec::from_iter(0..100));
    assert!(rejected.iter().all(|response| response.status == 429));
}

/// Sends random bursts for 5 windows. `get_burst_size` receives the current window's usage. Returns
/// the rejected request count and the peak usage of any window.
fn send_random_bursts(
    limit: usize,
    window_ms: u64,
    get_burst_size: impl Fn(usize, &mut fastrand::Rng) -> usize,
) -> (usize, usize) {
    let (clock, nginx) = start_with_frozen_clock(build_single_zone_config(
        &format!("quota={limit} window={window_ms}ms"),
        "",
    ));
    let mut random = fastrand::Rng::with_seed(window_ms);
    let (mut now_ms, mut admission_times, mut rejected_count, mut peak_usage) =
        (0, Vec::new(), 0, 0);
    while now_ms < 5 * window_ms {
        admission_times.retain(|&admitted_at| now_ms - admitted_at < window_ms);
        let burst_size = get_burst_size(admission_times.len(), &mut random);
        let admitted_count = count_admitted(&nginx, "/?key=a", burst_size);
        rejected_count += burst_size - admitted_count;
        admission_times.extend(vec![now_ms; admitted_count]);
        peak_usage = peak_usage.max(admission_times.len());
        let delay_ms = random.u64(..window_ms / 12);
        clock.advance(from_millis(delay_ms));
        now_ms += delay_ms;
    }
    (rejected_count, peak_usage)
}

#[test]
fn admits_every_burst_within_quota() {
    for window_ms in [1000, 60_000, 3_600_000] {
        let get_burst_size =
            |usage, random: &mut fastrand::Rng| random.usize(..150).min(100 - usage);
        assert_eq!(
            send_random_bursts(100, window_ms, get_burst_size),
            (0, 100),
            "{window_ms} ms"
        );
    }
}

#[test]
fn bounds_quota_overshoot_in_any_window() {
    for (limit, window_ms, max_usage) in
        [(10, 60_000, 10), (100, 60_000, 105), (100, 3_600_000, 110)]
    {
        let (rejected_count, peak_usage) =
            send_random_bursts(limit, window_ms, |_, random| random.usize(..limit / 4 + 1));
        assert!(
            rejected_count > 0 && (limit..=max_usage).contains(&peak_usage),
            "{peak_usage} of {limit} in {window_ms} ms"
        );
    }
}

#[test]
fn does_not_charge_rejected_requests() {
    let (clock, nginx) = start_with_frozen_clock(build_single_zone_config("quota=5r/m", ""));
    assert_eq!(count_admitted(&nginx, "/?key=a", 5), 5);
    clock.advance(from_secs(59));
    assert_eq!(count_admitted(&nginx, "/?key=a", 50), 0);
    clock.advance(from_secs(1));
    assert_eq!(count_admitted(&nginx, "/?key=a", 6), 5);
}

#[test]
fn parses_plan_as_number_or_unlimited_with_default_fallback() {
    let nginx =
        build_single_zone_config("quota=$arg_plan default=3 window=1h tier=origin", "").start();
    for (plan, expected) in [
        ("7", 7),
        ("0", 0),
        ("unlimited", 20),
        ("", 3),
        ("gold", 3),
        ("-1", 3),
        ("1.5", 1),
    ] {
        assert_eq!(
            count_admitted(&nginx, &format!("/?key=k{plan}&plan={plan}"), 20),
            expected,
            "{plan}"
        );
    }
    assert_no_quota_headers(&nginx.get("/?key=a&plan=unlimited"));
    assert_eq!(nginx.get("/?key=a&plan=0").header(RETRY_AFTER_HEADER), None);
    assert_eq!(
        nginx.get("/?key=a&plan=99999999999999999999999").status,
        200
    );
}

#[test]
fn applies_plan_change_immediately_and_keeps_usage() {
    let nginx =
        build_single_zone_config("quota=$arg_plan default=3 window=1h tier=origin", "").start();
    assert_eq!(count_admitted(&nginx, "/?key=a&plan=5", 9), 5);
    assert_eq!(count_admitted(&nginx, "/?key=a&plan=8", 9), 3);
    assert_eq!(count_admitted(&nginx, "/?key=a&plan=6", 9), 0);
    let upgraded_response = nginx.get("/?key=a&plan=1000");
    assert_eq!(
        (
            upgraded_response.parse_integer_header(LIMIT_HEADER),
            upgraded_response.parse_integer_header(REMAINING_HEADER)
        ),
        (1000, 991)
    );
    assert_eq!(count_admitted(&nginx, "/?key=a&plan=10", 9), 1);
}

#[test]
fn charges_full_cost_or_nothing() {
    let nginx = build_single_zone_config("quota=10r/h tier=origin", "cost=$arg_cost").start();
    for (cost, status, remaining) in [
        ("4", 200, 6),
        ("7", 429, 6),
        ("99999999999999999999999", 429, 6),
        ("4294967297", 429, 6),
        ("", 200, 5),
        ("-3", 200, 4),
        ("lots", 200, 3),
        ("3", 200, 0),
    ] {
        let response = nginx.get(&format!("/?key=a&cost={cost}"));
        assert_eq!(
            (
                response.status,
                response.parse_integer_header(REMAINING_HEADER)
            ),
            (status, remaining),
            "{cost}"
        );
    }
}

#[test]
fn applies_constant_cost_to_quota_and_rate_zones() {
    for (zone, limit) in [
        ("quota=10r/h", "cost=3"),
        ("rate=1r/h", "cost=3 burst=9 nodelay"),
    ] {
        assert_eq!(
            count_admitted(&build_single_zone_config(zone, limit).start(), "/?key=a", 9),
            3,
            "{zone}"
        );
    }
}

#[test]
fn counts_maximum_quota_exactly() {
    let nginx =
        build_single_zone_config("quota=100000000 window=31d tier=origin", "cost=$arg_cost")
            .start();
    assert_eq!(
        nginx
            .get("/?key=a&cost=99999999")
            .parse_integer_header(REMAINING_HEADER),
        1
    );
    assert_eq!(collect_statuses(&nginx, "/?key=a", 2), [200, 429]);
}
