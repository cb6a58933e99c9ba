//! Tests that a full zone of any kind keeps enforcing its limit.

use std::ops::Range;

use origin_limit::limiter::billing::Rows;
use origin_limit::limiter::{Bucket, CalendarUnit, DAY, Millis, Rule, SECOND, Slots, Window};
use origin_limit::store::ZoneMemory;

use super::calendar::calendar_rule;
use super::{CountedKey, START, make_memory};

/// Returns one rule of each time-based kind, each admitting `limit` requests per day.
fn build_daily_rules(limit: u32) -> [Rule; 3] {
    [
        Rule::Window(Window::new(limit, DAY)),
        Rule::Bucket(Bucket::new(1, DAY).with_burst(limit - 1, None)),
        calendar_rule(limit.into(), CalendarUnit::Day, "UTC"),
    ]
}

/// A zone whose clock advances 1 ms per 100 requests.
struct TestZone {
    memory: ZoneMemory,
    rule: Rule,
    request_count: u64,
    key_count: u64,
}

impl TestZone {
    /// Creates a zone with a capacity of about `key_count` keys.
    fn new(rule: Rule, key_count: usize) -> Self {
        let bytes_per_key = if matches!(rule, Rule::Window(_)) {
            65
        } else {
            17
        };
        Self {
            memory: make_memory(&rule, key_count * bytes_per_key),
            rule,
            request_count: 0,
            key_count: 0,
        }
    }

    fn capacity(&self) -> u64 {
        (self.memory.rows()).map_or_else(|| self.memory.limiter().capacity(), Rows::capacity) as u64
    }

    fn live_evictions(&self) -> u64 {
        (self.memory.rows()).map_or_else(
            || self.memory.limiter().live_evictions(),
            Rows::live_evictions,
        )
    }

    fn allocate_keys(&mut self, count: u64) -> Range<u64> {
        self.key_count += count;
        self.key_count - count..self.key_count
    }

    fn now(&self) -> Millis {
        match self.rule {
            Rule::Slots(_) => 0,
            Rule::Window(_) | Rule::Bucket(_) | Rule::Calendar(_) => {
                START + self.request_count / 100
            }
        }
    }

    fn send_request(&mut self, key_index: u64, cost: u64) -> bool {
        self.request_count += 1;
        let key = CountedKey::new(&self.memory, key_index.to_le_bytes(), &self.rule);
        key.acquire(cost, self.now()).allowed
    }

    /// Sends one request per key, `rounds` times. Returns the number admitted.
    fn send_round_robin(&mut self, keys: Range<u64>, rounds: usize) -> u64 {
        let key_indices = std::iter::repeat_n(keys, rounds).flatten();
        key_indices
            .filter(|&key_index| self.send_request(key_index, 1))
            .count() as u64
    }

    /// Charges `cost(key_index)` to each of `key_count` new keys. A key that reaches its limit then
    /// sends one refused request.
    fn send_flood(&mut self, key_count: u64, cost: impl Fn(u64) -> u64) {
        for key_index in self.allocate_keys(key_count) {
            assert!(
                self.send_request(key_index, cost(key_index)),
                "a fresh key was refused"
            );
            if cost(key_index) == self.rule.capacity() {
                self.send_request(key_index, 1);
            }
        }
    }
}

#[test]
fn enforces_exact_limit_after_flood_of_single_requests() {
    for rule in build_daily_rules(5) {
        let mut test_zone = TestZone::new(rule, 16_128);
        test_zone.send_flood(30_000, |_| 1);
        let clients = test_zone.allocate_keys(3000);
        assert_eq!(test_zone.send_round_robin(clients, 7), 15_000, "{rule:?}");
    }
}

#[test]
fn limits_new_keys_at_one_third_capacity_after_any_flood() {
    let cost_functions: [fn(u64) -> u64; 3] = [|_| 1, |_| 5, |key_index| 1 + key_index % 5];
    for rule in build_daily_rules(5) {
        for (flood_index, cost_function) in cost_functions.into_iter().enumerate() {
            let mut test_zone = TestZone::new(rule, 4096);
            test_zone.send_flood(2 * test_zone.capacity(), cost_function);
            let count = test_zone.capacity() / 3;
            let clients = test_zone.allocate_keys(count);
            let admitted_count = test_zone.send_round_robin(clients, 8);
            let bound = 5 * count + 5 * count / 500;
            assert!(
                (5 * count..=bound).contains(&admitted_count),
                "{rule:?} {flood_index}: {admitted_count} of {}",
                5 * count
            );
        }
    }
}

#[test]
fn does_not_evict_keys_with_higher_usage_than_flood() {
    let slots = Rule::Slots(Slots::new(5));
    for rule in build_daily_rules(5).into_iter().chain([slots]) {
        for starts_full in [false, true] {
            let mut test_zone = TestZone::new(rule, 4096);
            test_zone.send_flood(u64::from(starts_full) * 2 * test_zone.capacity(), |_| 2);
            let heavy_keys = test_zone.allocate_keys(test_zone.capacity() / 10);
            assert!(
                heavy_keys
                    .clone()
                    .all(|key_index| test_zone.send_request(key_index, 3))
            );
            test_zone.send_flood(4 * test_zone.capacity(), |key_index| 1 + key_index % 2);
            let admitted_count = test_zone.send_round_robin(heavy_keys.clone(), 3);
            assert_eq!(admitted_count, 2 * heavy_keys.count() as u64, "{rule:?}");
        }
    }
}

#[test]
fn keeps_refused_key_during_flood_with_equal_usage() {
    for rule in build_daily_rules(1) {
        let mut test_zone = TestZone::new(rule, 2048);
        let (refused_keys, flood) = (
            test_zone.allocate_keys(150),
            test_zone.allocate_keys(10_000),
        );
        assert_eq!(test_zone.send_round_robin(refused_keys.clone(), 2), 150);
        test_zone.request_count += 100 * 60 * SECOND;
        assert_eq!(test_zone.send_round_robin(flood, 1), 10_000);
        assert!(test_zone.live_evictions() > 7000);
        assert_eq!(test_zone.send_round_robin(refused_keys, 1), 0, "{rule:?}");
    }
}

#[test]
fn does_not_expire_slow_plan_keys_on_fast_plan_insertion() {
    let bucket = Rule::Bucket(Bucket::new(1, DAY).with_burst(4, None));
    let mut test_zone = TestZone::new(bucket.with_plan(Some(1)), 2048);
    let slow_keys = test_zone.allocate_keys(200);
    assert_eq!(test_zone.send_round_robin(slow_keys.clone(), 5), 1000);
    test_zone.rule = bucket.with_plan(Some(1000 * 86_400));
    test_zone.request_count += 100 * SECOND;
    test_zone.send_flood(10_000, |_| 1);
    test_zone.rule = bucket.with_plan(Some(1));
    assert_eq!(test_zone.send_round_robin(slow_keys, 1), 0);
}
