//! Tests resizing a zone while old workers still charge its previous memory.

use origin_limit::limiter::{
    Bucket, CalendarUnit, DAY, Millis, Permits, Reservation, Rule, SECOND, Window,
};
use origin_limit::store::{Clocks, StateFileAccess, Storage, StorageOpener, StorageSpec};

use super::calendar::calendar_rule;
use super::{CountedKey, START};

fn make_rules() -> [Rule; 3] {
    [
        Rule::Window(Window::new(100, DAY)),
        Rule::Bucket(Bucket::new(1, DAY).with_burst(99, None)),
        calendar_rule(100, CalendarUnit::Month, "UTC"),
    ]
}

fn clocks_at(elapsed_ms: Millis) -> Clocks {
    Clocks {
        monotonic: DAY + elapsed_ms,
        wall: START + elapsed_ms,
    }
}

/// The zone of one loaded configuration.
struct LoadedZone {
    storage: Storage,
    rule: Rule,
}

impl LoadedZone {
    fn new(rule: Rule, kilobytes: usize, previous: Option<&Self>) -> Self {
        let previous = previous.map(|previous| &previous.storage);
        let opener = StorageOpener {
            access: StateFileAccess::Own,
            owner: "nginx.conf".as_ref(),
            clocks: clocks_at(0),
            open_files: previous.into_iter().collect(),
            new_secret: Default::default(),
        };
        let spec = StorageSpec {
            key: "$key",
            kind: rule.kind(),
            size_bytes: kilobytes << 10,
            path: None,
            id_prefix: None,
        };
        let storage = opener.open(&spec, previous).unwrap();
        storage.activate(&rule, clocks_at(0).monotonic).unwrap();
        Self { storage, rule }
    }

    fn get_key(&self, key_index: u64) -> CountedKey<'_> {
        CountedKey::new(self.storage.memory(), key_index.to_le_bytes(), &self.rule)
    }

    fn now(&self) -> Millis {
        self.storage.now(clocks_at(0))
    }

    fn acquire(&self, key_index: u64, cost: Permits) -> Reservation {
        self.get_key(key_index).reserve(cost, self.now()).unwrap()
    }

    /// Returns the usage of keys 0 to 3.
    fn get_usage(&self) -> [Permits; 4] {
        [0, 1, 2, 3].map(|key_index| self.get_key(key_index).get_usage(self.now()))
    }
}

#[test]
fn merges_usage_of_old_workers_exactly_once() {
    for rule in make_rules() {
        let old = LoadedZone::new(rule, 64, None);
        old.storage.run_maintenance(clocks_at(0), |_| true);
        let reservations = [0, 1, 2].map(|key_index| old.acquire(key_index, 30));
        let new = LoadedZone::new(rule, 128, Some(&old));
        new.acquire(0, 1);
        old.acquire(0, 20);
        old.get_key(1).settle(reservations[1], 20, old.now());
        old.acquire(3, 5);
        for _ in 0..3 {
            new.storage.run_maintenance(clocks_at(0), |_| true);
            assert_eq!(new.get_usage(), [51, 20, 30, 5], "{rule:?}");
        }

        // A request that ends one minute after the reload.
        new.storage
            .run_maintenance(clocks_at(60 * SECOND), |_| true);
        old.acquire(3, 2);
        new.storage
            .run_maintenance(clocks_at(60 * SECOND), |_| false);
        assert_eq!(new.get_usage(), [51, 20, 30, 7], "{rule:?}");
        assert_eq!(old.get_usage(), [0; 4], "the old memory is freed");
    }
}

#[test]
fn keeps_usage_across_two_reloads_before_first_tick() {
    for rule in make_rules() {
        let first = LoadedZone::new(rule, 64, None);
        first.storage.run_maintenance(clocks_at(0), |_| true);
        first.acquire(0, 30);
        let second = LoadedZone::new(rule, 128, Some(&first));
        first.acquire(0, 1);
        second.acquire(0, 2);
        let third = LoadedZone::new(rule, 32, Some(&second));
        first.acquire(0, 4);
        second.acquire(0, 8);
        third.acquire(0, 16);
        for zone in [&third, &second, &third] {
            zone.storage.run_maintenance(clocks_at(0), |_| true);
        }
        assert_eq!(third.get_usage(), [61, 0, 0, 0], "{rule:?}");
    }
}

#[test]
fn merges_usage_with_per_key_anchor_and_rate() {
    let monthly = calendar_rule(100, CalendarUnit::Month, "UTC");
    let fast_rule = Rule::Bucket(
        Bucket::new(100, SECOND)
            .with_burst(99, None)
            .with_plan(8_640_000),
    );
    // With anchor 15, the current period began 8 hours before `START`.
    for (rule, key_rule, age_ms, expected_usage) in [
        (monthly, monthly.with_anchor(15), DAY, 6),
        (fast_rule, fast_rule.with_plan(Some(1)), SECOND, 96),
    ] {
        let acquire_at = |zone: &LoadedZone, cost, age_ms: Millis| {
            let key = CountedKey::new(zone.storage.memory(), 0u64.to_le_bytes(), &key_rule);
            assert!(key.acquire(cost, zone.now() - age_ms).allowed);
        };
        let old = LoadedZone::new(rule, 64, None);
        acquire_at(&old, 90, age_ms);
        let mut new = LoadedZone::new(rule, 128, Some(&old));
        acquire_at(&old, 1, age_ms / 4);
        acquire_at(&new, 5, age_ms / 5);
        new.storage.run_maintenance(clocks_at(0), |_| true);
        new.rule = key_rule;
        assert_eq!(new.get_usage()[0], expected_usage, "{key_rule:?}");
    }
}
