//! Tests calendar quotas on a fake wall clock.

use jiff::Timestamp;
use jiff::tz::TimeZone;
use origin_limit::limiter::CalendarUnit::{self, Day, Month, Week};
use origin_limit::limiter::{Calendar, HOUR, Millis, Permits, Rule, Schedule};
use proptest::prelude::*;

use super::{Client, seeded_config};

pub fn calendar_rule(limit: Permits, unit: CalendarUnit, time_zone: &str) -> Rule {
    let schedule = Schedule::intern(unit, TimeZone::get(time_zone).unwrap());
    Rule::Calendar(Calendar::new(limit, schedule))
}

/// Parses a time such as `2027-01-31T00:00Z`.
fn parse_time(text: &str) -> Millis {
    text.parse::<Timestamp>().unwrap().as_millisecond() as Millis
}

fn make_client_at(rule: Rule, time: &str) -> Client {
    Client {
        now: parse_time(time),
        ..Client::new(rule)
    }
}

#[test]
fn ends_periods_at_calendar_boundaries() {
    #[rustfmt::skip]
    let cases: [(_, _, _, _, &[&str]); 13] = [
        (Month, "UTC", 1, "2027-11-30T23:59:59.999Z", &["2027-12-01T00:00Z", "2028-01-01T00:00Z"]),
        (Month, "UTC", 31, "2027-01-30T12:00Z", &["2027-01-31T00:00Z", "2027-02-28T00:00Z", "2027-03-31T00:00Z", "2027-04-30T00:00Z"]),
        (Month, "UTC", 30, "2028-01-30T00:00Z", &["2028-02-29T00:00Z", "2028-03-30T00:00Z"]),
        (Month, "UTC", 29, "2028-02-01T00:00Z", &["2028-02-29T00:00Z", "2028-03-29T00:00Z"]),
        (Month, "UTC", 29, "2100-02-01T00:00Z", &["2100-02-28T00:00Z", "2100-03-29T00:00Z"]),
        (Month, "Asia/Kathmandu", 1, "2027-01-31T18:14Z", &["2027-01-31T18:15Z", "2027-02-28T18:15Z"]),
        (Week, "UTC", 1, "2027-01-03T23:00Z", &["2027-01-04T00:00Z", "2027-01-11T00:00Z"]),
        (Week, "America/New_York", 7, "2027-03-10T00:00Z", &["2027-03-14T05:00Z", "2027-03-21T04:00Z"]),
        // Days of 23 and 25 hours.
        (Day, "Europe/Berlin", 1, "2027-03-27T12:00Z", &["2027-03-27T23:00Z", "2027-03-28T22:00Z"]),
        (Day, "Europe/Berlin", 1, "2027-10-30T12:00Z", &["2027-10-30T22:00Z", "2027-10-31T23:00Z"]),
        // A skipped midnight, a repeated midnight, and a skipped day.
        (Day, "America/Havana", 1, "2024-03-09T12:00Z", &["2024-03-10T05:00Z", "2024-03-11T04:00Z"]),
        (Day, "America/Havana", 1, "2024-11-02T12:00Z", &["2024-11-03T04:00Z", "2024-11-04T05:00Z"]),
        (Day, "Pacific/Apia", 1, "2011-12-29T12:00Z", &["2011-12-30T10:00Z", "2011-12-31T10:00Z"]),
    ];
    for (unit, time_zone, anchor, start, period_ends) in cases {
        let mut client =
            make_client_at(calendar_rule(3, unit, time_zone).with_anchor(anchor), start);
        for end in period_ends {
            let remaining_ms = parse_time(end) - client.now;
            assert_eq!(
                client.acquire(1).reset_ms,
                remaining_ms,
                "{time_zone} {end}"
            );
            assert_eq!(client.acquire_until_refused(), 2);
            assert_eq!(client.acquire(1).wait_ms, remaining_ms);
            client.assert_wait_is_exact(client.acquire(1), 1);
            client.now += remaining_ms;
        }
    }
}

#[test]
fn admits_exactly_max_limit_and_stores_hundred_times_it() {
    let client = Client::new(calendar_rule(Calendar::MAX_LIMIT, Month, "UTC"));
    assert!(client.reserve(Calendar::MAX_LIMIT + 1).is_none());
    assert!(client.reserve(Permits::MAX).is_none());
    let reservation = client.reserve(Calendar::MAX_LIMIT - 1).unwrap();
    assert_eq!(client.acquire_until_refused(), 1);
    client.settle(reservation, 100 * Calendar::MAX_LIMIT);
    assert_eq!(client.get_usage(), 100 * Calendar::MAX_LIMIT + 1);
    client.force_charge(Permits::MAX);
    client.assert_wait_is_exact(client.acquire(1), 1);
}

#[test]
fn keeps_end_of_running_period_and_moves_next_end_to_nearest_boundary() {
    let [utc, berlin, new_york] =
        ["UTC", "Europe/Berlin", "America/New_York"].map(|name| calendar_rule(3, Month, name));
    #[rustfmt::skip]
    let cases = [
        (utc, berlin, ["2027-02-01T00:00Z", "2027-02-28T23:00Z", "2027-03-31T22:00Z"]),
        (utc, new_york, ["2027-02-01T00:00Z", "2027-03-01T05:00Z", "2027-04-01T04:00Z"]),
        (utc.with_anchor(20), utc.with_anchor(19), ["2027-01-20T00:00Z", "2027-02-19T00:00Z", "2027-03-19T00:00Z"]),
        (utc, utc.with_anchor(2), ["2027-02-01T00:00Z", "2027-03-02T00:00Z", "2027-04-02T00:00Z"]),
        (utc, utc.with_anchor(14), ["2027-02-01T00:00Z", "2027-03-14T00:00Z", "2027-04-14T00:00Z"]),
        (utc, utc.with_anchor(17), ["2027-02-01T00:00Z", "2027-02-17T00:00Z", "2027-03-17T00:00Z"]),
        (utc, utc.with_anchor(31), ["2027-02-01T00:00Z", "2027-02-28T00:00Z", "2027-03-31T00:00Z"]),
    ];
    for (old_rule, new_rule, period_ends) in cases {
        let mut client = make_client_at(old_rule, "2027-01-10T00:00Z");
        assert_eq!(client.acquire_until_refused(), 3);
        client.rule = new_rule;
        for end in period_ends {
            client.assert_wait_is_exact(client.acquire(1), 1);
            client.now += client.acquire(1).wait_ms;
            assert_eq!(client.now, parse_time(end), "{end}");
            assert_eq!(client.acquire_until_refused(), 3);
        }
    }
}

#[test]
fn grants_one_quota_per_day_when_clock_crosses_midnight_twice() {
    let mut client = make_client_at(calendar_rule(3, Day, "UTC"), "2027-01-10T23:59Z");
    let mut count_admitted_at = |time| {
        client.now = parse_time(time);
        client.acquire_until_refused()
    };
    assert_eq!(count_admitted_at("2027-01-10T23:59Z"), 3);
    assert_eq!(count_admitted_at("2027-01-11T00:01Z"), 3);
    assert_eq!(count_admitted_at("2027-01-10T23:58Z"), 0);
    assert_eq!(count_admitted_at("1970-01-01T00:00Z"), 0);
    assert_eq!(count_admitted_at("2027-01-11T00:02Z"), 0);
    assert_eq!(count_admitted_at("2027-01-12T00:00Z"), 3);
}

#[test]
fn expires_usage_from_future_clock_in_next_period() {
    for (unit, next_period) in [(Day, "2027-03-28T22:00Z"), (Month, "2027-03-31T22:00Z")] {
        for initial_cost in [1, 3] {
            let mut client =
                make_client_at(calendar_rule(3, unit, "Europe/Berlin"), "2031-06-01T12:00Z");
            assert!(client.acquire(initial_cost).allowed && !client.acquire(3).allowed);
            client.now = parse_time("2027-03-28T12:00Z");
            assert_eq!(client.acquire_until_refused() as u32, 3 - initial_cost);
            assert_eq!(
                client.now + client.acquire(1).wait_ms,
                parse_time(next_period)
            );
            client.assert_wait_is_exact(client.acquire(1), 1);
            client.now = parse_time(next_period);
            assert_eq!(client.acquire_until_refused(), 3);
        }
    }
}

#[test]
fn charges_surplus_but_not_refund_to_next_period() {
    let mut client = make_client_at(calendar_rule(10, Day, "UTC"), "2027-01-10T23:59Z");
    let [overestimated, underestimated] = [4, 4].map(|cost| client.reserve(cost).unwrap());
    client.settle(client.reserve(2).unwrap(), 1);
    assert_eq!(client.get_usage(), 9);
    client.now += HOUR;
    assert!(client.acquire(5).allowed);
    client.settle(overestimated, 0);
    assert_eq!(client.get_usage(), 5);
    client.settle(underestimated, 7);
    assert_eq!(client.get_usage(), 8);
}

fn generate_units() -> impl Strategy<Value = CalendarUnit> {
    proptest::sample::select(&CalendarUnit::ALL[..])
}

fn generate_time_zones() -> impl Strategy<Value = &'static str> {
    let names = &[
        "UTC",
        "America/Santiago",
        "Australia/Lord_Howe",
        "Pacific/Kiritimati",
    ];
    proptest::sample::select(&names[..])
}

proptest! {
    #![proptest_config(seeded_config(60))]

    /// The model identifies a period by its local start date, which it finds by stepping back one
    /// day at a time.
    #[test]
    fn matches_exact_log(
        unit in generate_units(), time_zone in generate_time_zones(), anchor in 1..=31u8,
        limit in prop_oneof![1..50u64, 50..=Calendar::MAX_LIMIT],
        traffic in proptest::collection::vec((0.0..0.2, 0.0..0.4, 0.0..0.5), 150),
    ) {
        let anchor = anchor.min(unit.max_anchor());
        let local_zone = TimeZone::get(time_zone).unwrap();
        let find_period_start = |now: Millis| {
            let mut day = local_zone.to_datetime(Timestamp::from_millisecond(now as i64).unwrap()).date();
            while match unit {
                Day => false,
                Week => day.weekday().to_monday_one_offset() != anchor as i8,
                Month => day.day() != day.days_in_month().min(anchor as i8),
            } {
                day = day.yesterday().unwrap();
            }
            day
        };
        let mut client = Client::new(calendar_rule(limit, unit, time_zone).with_anchor(anchor));
        let mut usage_by_period = std::collections::HashMap::<_, Permits>::new();
        let mut pending = None;
        for (gap, cost, final_cost) in traffic {
            client.now += (unit.max_length() as f64 * gap) as Millis;
            let [cost, final_cost] = [cost, final_cost].map(|fraction: f64| (limit as f64 * fraction) as Permits);
            let period = find_period_start(client.now);
            let is_within_limit = *usage_by_period.entry(period).or_default() + cost <= limit;
            let reservation = client.reserve(cost);
            prop_assert_eq!(reservation.is_some(), is_within_limit);
            *usage_by_period.entry(period).or_default() += if is_within_limit { cost } else { 0 };

            let end = client.now + client.peek_at(client.now, 0).reset_ms;
            prop_assert!(find_period_start(end - 1) == period && find_period_start(end) != period);
            if let Some((previous_reservation, reserved_period)) = std::mem::replace(&mut pending, reservation.zip(Some(period))) {
                client.settle(previous_reservation, final_cost);
                *usage_by_period.entry(reserved_period).or_default() -= previous_reservation.permits.saturating_sub(final_cost);
                *usage_by_period.entry(period).or_default() += final_cost.saturating_sub(previous_reservation.permits);
            }
            prop_assert_eq!(client.get_usage(), usage_by_period[&period]);
        }
    }

    #[test]
    fn never_overlaps_periods_under_anchor_and_clock_changes(
        unit in generate_units(), time_zone in generate_time_zones(),
        steps in proptest::collection::vec((-0.6..1.0, 1..=31u8), 100),
    ) {
        let rule = calendar_rule(3, unit, time_zone);
        let (mut client, mut last_end) = (Client::new(rule), 0);
        for (step, anchor) in steps {
            client.now = client.now.wrapping_add_signed((unit.max_length() as f64 * step) as i64);
            client.now = client.now.max(Millis::saturating_sub(last_end, 2 * unit.max_length()));
            client.rule = rule.with_anchor(anchor);
            prop_assert_eq!(client.acquire_until_refused(), if client.now >= last_end { 3 } else { 0 });
            let end = client.now + client.acquire(1).wait_ms;
            if client.now < last_end {
                prop_assert_eq!(end, last_end);
            } else {
                prop_assert_eq!(client.rule.expect_calendar().get_period(end).start, end);
                prop_assert!(end - last_end >= unit.max_length() * 4 / 10);
            }
            last_end = end;
            client.assert_wait_is_exact(client.acquire(1), 1);
        }
    }
}
