//! Tests the rows of a billing zone on a fake clock.

use origin_limit::limiter::billing::{Plan, Row, Rows};
use origin_limit::limiter::{Calendar, CalendarUnit, DAY, Millis, Rule};
use origin_limit::store::ZoneMemory;

use super::calendar::calendar_rule;
use super::{CountedKey, START, make_memory};

/// A zone with `quota=10 period=day`. [`START`] is at 08:00.
struct TestZone {
    memory: ZoneMemory,
    rule: Rule,
    now: Millis,
}

impl TestZone {
    fn new(rule: Rule) -> Self {
        Self {
            memory: make_memory(&rule, 32 << 10),
            rule,
            now: START,
        }
    }

    fn create_daily() -> Self {
        Self::new(calendar_rule(10, CalendarUnit::Day, "UTC"))
    }

    fn rows(&self) -> &Rows<'_> {
        self.memory.rows().unwrap()
    }

    fn calendar(&self) -> &Calendar {
        self.rule.expect_calendar()
    }

    fn get_key(&self, key_index: usize) -> CountedKey<'_> {
        CountedKey::new(&self.memory, key_index.to_le_bytes(), &self.rule)
    }

    fn get_id(&self, key_index: usize) -> u128 {
        self.get_key(key_index).row_key().id
    }

    fn get_row(&self, key_index: usize) -> Option<Row> {
        (self.rows()).get(self.get_id(key_index), self.calendar(), self.now)
    }

    /// Returns the usage of the previous and the current period.
    fn get_usage(&self, key_index: usize) -> [u64; 2] {
        let row = self.get_row(key_index).unwrap_or_default();
        [row.previous.used(), row.current.used()]
    }

    fn send_successful_request(&self, key_index: usize) {
        assert!(self.get_key(key_index).acquire(1, self.now).allowed);
        (self.rows()).retain(self.get_id(key_index), self.calendar(), self.now);
    }

    /// Charges three times the capacity in new keys, each more than a customer.
    fn send_flood(&self, flood_index: usize) {
        for key_index in 0..3 * self.rows().capacity() {
            let key = self.get_key(flood_index << 32 | key_index);
            assert!(key.acquire(5, self.now).allowed);
        }
    }

    fn add_credit(&self, key_index: usize, amount: u64, idempotency_key: &str) -> bool {
        let (id, token) = (self.get_id(key_index), idempotency_key.as_bytes());
        (self.rows()).add_credit(id, amount, token, self.calendar(), self.now)
    }
}

#[test]
fn retains_full_capacity_for_two_periods_through_floods() {
    let mut zone = TestZone::create_daily();
    let customers = 0..zone.rows().capacity();
    customers
        .clone()
        .for_each(|key_index| zone.send_successful_request(key_index));
    for (flood_index, expected_usage) in [(1, [0, 1]), (2, [1, 0])] {
        zone.send_flood(flood_index);
        assert!(
            customers
                .clone()
                .all(|key_index| zone.get_usage(key_index) == expected_usage)
        );
        assert_eq!(zone.rows().count_retained_keys(zone.now), customers.len());
        zone.now += DAY;
    }
    assert_eq!(zone.rows().count_retained_keys(zone.now), 0);
    zone.send_flood(3);
    assert!(
        customers
            .filter_map(|key_index| zone.get_row(key_index))
            .count()
            < 20
    );
    assert_eq!(zone.rows().loss_count(), 0);
}

#[test]
fn limits_new_keys_in_full_zone_and_reports_each_loss() {
    let zone = TestZone::create_daily();
    let (capacity, key_count) = (zone.rows().capacity(), 3000);
    for key_index in 0..key_count {
        zone.send_successful_request(key_index);
        zone.rows()
            .set_label(zone.get_id(key_index), key_index.to_string());
        assert!(!zone.get_key(key_index).acquire(10, zone.now).allowed);
    }
    let lost_keys =
        Vec::from_iter((0..key_count).filter(|&key_index| zone.get_row(key_index).is_none()));
    assert!(lost_keys.len() > 800 && lost_keys[0] >= capacity);
    let losses = zone.memory.take_losses();
    let mut reported_keys = Vec::from_iter(
        losses
            .iter()
            .map(|loss| loss.label.parse::<usize>().unwrap()),
    );
    reported_keys.sort();
    assert_eq!(reported_keys, lost_keys);
    assert_eq!(zone.rows().loss_count(), lost_keys.len() as u64);
}

#[test]
fn warns_at_80_percent_once_an_hour() {
    let zone = TestZone::create_daily();
    let threshold = (4 * zone.rows().capacity()).div_ceil(5);
    zone.send_flood(1);
    (1..threshold).for_each(|key_index| zone.send_successful_request(key_index));
    assert_eq!(zone.rows().claim_capacity_warning(zone.now), None);
    zone.send_successful_request(0);
    let warnings =
        [0, 3_599_999, 3_600_000].map(|delay| zone.rows().claim_capacity_warning(zone.now + delay));
    assert_eq!(warnings, [Some(threshold), None, Some(threshold)]);
}

#[test]
fn reuses_rows_of_expired_keys() {
    let mut zone = TestZone::create_daily();
    for day in 0..20 {
        (0..100).for_each(|key_index| zone.send_successful_request(100 * day + key_index));
        zone.now += DAY;
    }
    assert!((200..=500).contains(&zone.rows().row_count()));
}

#[test]
fn refunds_reservation_to_its_own_period_and_generation() {
    let mut zone = TestZone::create_daily();
    let before_reset = zone.get_key(0).reserve(4, zone.now).unwrap();
    (zone.rows()).set_usage(zone.get_id(0), 3, zone.calendar(), zone.now);
    let after_reset = zone.get_key(0).reserve(6, zone.now).unwrap();
    zone.get_key(0).settle(before_reset, 0, zone.now);
    assert_eq!(zone.get_usage(0), [0, 9]);
    zone.now += DAY;
    zone.send_successful_request(0);
    zone.get_key(0).settle(after_reset, 2, zone.now);
    assert_eq!(zone.get_usage(0), [5, 1]);
    let period = zone.get_row(0).unwrap().previous;
    assert_eq!((period.charged, period.refunded), (9, 4));
}

#[test]
fn adds_each_credit_once_for_one_period() {
    let mut zone = TestZone::create_daily();
    let results = ["a", "a", "b", "c", "a", "b", "c"].map(|token| zone.add_credit(0, 5, token));
    assert_eq!(results, [true, false, true, true, false, false, false]);
    assert!(zone.add_credit(1, 5, "a"));
    zone.send_flood(1);
    assert!(!zone.add_credit(0, 5, "a"));
    assert_eq!(zone.get_key(0).acquire(20, zone.now).remaining, 5);
    zone.now += DAY;
    assert!(!zone.add_credit(0, 5, "b"));
    assert_eq!(zone.get_key(0).acquire(0, zone.now).remaining, 10);
}

#[test]
fn stores_plan_and_anchor_of_last_request() {
    let monthly = calendar_rule(10, CalendarUnit::Month, "UTC");
    let zone = TestZone::new(Rule::Calendar(monthly.expect_calendar().without_anchor()));
    // The usage is imported before the first request, whose anchor then determines the period.
    (zone.rows()).set_usage(zone.get_id(0), 3, zone.calendar(), zone.now);
    let unlimited = Rule::Calendar(monthly.expect_calendar().without_limit());
    for (rule, expected_plan) in [
        (monthly.with_plan(Some(0)), Plan::Limit(0)),
        (unlimited, Plan::Unlimited),
    ] {
        let rule = rule.with_anchor(20);
        CountedKey::new(&zone.memory, 0usize.to_le_bytes(), &rule).acquire(1 << 40, zone.now);
        let Row {
            anchor, current, ..
        } = zone.get_row(0).unwrap();
        assert_eq!((anchor, current.plan), (20, expected_plan));
        assert_eq!(
            current.start..current.end,
            rule.expect_calendar().get_period(zone.now)
        );
    }
    assert_eq!(zone.get_usage(0), [0, 3 + (1 << 40)]);
}

#[test]
fn transfers_usage_and_credit_between_ids_once() {
    let mut zone = TestZone::create_daily();
    zone.send_successful_request(0);
    zone.now += DAY;
    zone.get_key(0).acquire(4, zone.now);
    zone.add_credit(0, 7, "a");
    zone.send_successful_request(1);
    for (from, to) in [(0, 1), (1, 0)] {
        let transfer = || (zone.rows()).transfer_row(zone.get_id(from), zone.get_id(to), zone.now);
        assert_eq!([transfer(), transfer()], [true, false]);
        assert_eq!([zone.get_usage(from), zone.get_usage(to)], [[0, 0], [1, 5]]);
        let [former_row, row] = [from, to].map(|key_index| zone.get_row(key_index).unwrap());
        assert!(former_row.is_hidden && !row.is_hidden);
        assert_eq!([former_row.current.credit, row.current.credit], [0, 7]);
        assert_eq!(zone.rows().count_retained_keys(zone.now), 1);
    }
}

#[test]
fn truncates_label_at_character_boundary() {
    let zone = TestZone::create_daily();
    zone.send_successful_request(0);
    let key = zone.get_key(0).row_key();
    let label = format!("a{}", "😀".repeat(20));
    let results =
        [&label, &label, ""].map(|label| zone.rows().refresh_label(key, label.as_bytes()));
    assert_eq!(results, [true, false, false]);
    assert_eq!(
        zone.rows().get_label(key.id),
        format!("a{}", "😀".repeat(15))
    );
}
