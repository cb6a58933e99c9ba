//! Generated reloads and restarts of a billing zone, against an independent count.

use std::collections::HashMap;

use origin_limit::limiter::billing::{Request, RowKey};
use origin_limit::limiter::{CalendarUnit, DAY, Decision, Millis, Reservation, Rule};
use origin_limit::store::{Clocks, IdPrefix, StateFileAccess, Storage, StorageOpener, StorageSpec};
use tempfile::TempDir;

use super::calendar::calendar_rule;
use super::{CountedKey, START};

const KEY_COUNT: u8 = 12;

/// One loaded configuration, and the requests that its workers have not settled yet.
struct Generation {
    storage: Storage,
    reservations: Vec<(u8, Reservation, Millis)>,
}

struct Simulation {
    rng: fastrand::Rng,
    directory: TempDir,
    rule: Rule,
    now: Millis,
    /// The last one is current. Workers of the others still admit and settle requests.
    generations: Vec<Generation>,
    /// The usage of each key and day.
    expected_usage: HashMap<(u8, Millis), u64>,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        Self {
            rng: fastrand::Rng::with_seed(seed),
            directory: TempDir::new().unwrap(),
            rule: calendar_rule(1 << 30, CalendarUnit::Day, "UTC"),
            now: START,
            generations: Vec::new(),
            expected_usage: HashMap::new(),
        }
    }

    fn clocks(&self) -> Clocks {
        Clocks {
            monotonic: self.now - START + DAY,
            wall: self.now,
        }
    }

    /// Loads a configuration with a random key text, size and id prefix.
    fn load_configuration(&mut self, file_name: Option<String>) {
        let previous = self
            .generations
            .last()
            .map(|generation| &generation.storage);
        let opener = StorageOpener {
            access: StateFileAccess::Own,
            owner: "nginx.conf".as_ref(),
            clocks: self.clocks(),
            open_files: previous.into_iter().collect(),
            new_secret: Default::default(),
        };
        let path = file_name.map(|name| self.directory.path().join(name));
        let spec = StorageSpec {
            key: if self.rng.bool() { "$key" } else { "$renamed" },
            kind: self.rule.kind(),
            size_bytes: self.rng.usize(1..3) << 15,
            path: path.as_deref(),
            id_prefix: Some(IdPrefix {
                redis_prefix: self.rng.u8(..2).to_string(),
                zone_name: "zone".to_owned(),
            }),
        };
        let storage = opener.open(&spec, previous).unwrap();
        storage
            .activate(&self.rule, self.clocks().monotonic)
            .unwrap();
        storage.run_maintenance(self.clocks(), |_| true);
        let reservations = Vec::new();
        self.generations.push(Generation {
            storage,
            reservations,
        });
    }

    fn send_or_settle_request(&mut self) {
        let generation_index = self.rng.usize(..self.generations.len());
        let Generation {
            storage,
            reservations,
        } = &mut self.generations[generation_index];
        let get_key = |key: u8| CountedKey::new(storage.memory(), [key], &self.rule);
        if let Some((key, reservation, day)) = reservations.pop_if(|_| self.rng.bool()) {
            let final_cost = self.rng.u64(..=reservation.permits);
            get_key(key).settle(reservation, final_cost, self.now);
            *self.expected_usage.entry((key, day)).or_default() -= reservation.permits - final_cost;
        } else {
            let (key, cost, day) = (
                self.rng.u8(..KEY_COUNT),
                self.rng.u64(1..100),
                self.now / DAY,
            );
            reservations.push((key, get_key(key).reserve(cost, self.now).unwrap(), day));
            *self.expected_usage.entry((key, day)).or_default() += cost;
        }
    }

    fn assert_usage_is_exact(&self, seed: u64) {
        let storage = &self.generations.last().unwrap().storage;
        storage.run_maintenance(self.clocks(), |_| true);
        let rows = storage.memory().rows().unwrap();
        for key in 0..KEY_COUNT {
            let id = CountedKey::new(storage.memory(), [key], &self.rule)
                .row_key()
                .id;
            let row = (rows.get(id, self.rule.expect_calendar(), self.now)).unwrap_or_default();
            let expected = [1, 0].map(|age| {
                *self
                    .expected_usage
                    .get(&(key, self.now / DAY - age))
                    .unwrap_or(&0)
            });
            assert_eq!(
                [row.previous.used(), row.current.used()],
                expected,
                "seed {seed}, key {key}"
            );
        }
    }
}

#[test]
fn counts_every_charge_and_refund_once_through_generated_edits() {
    for seed in 0..30 {
        let mut simulation = Simulation::new(seed);
        let mut file_name = Some("0".to_owned());
        simulation.load_configuration(file_name.clone());
        for step in 1..12 {
            (0..20).for_each(|_| simulation.send_or_settle_request());
            match simulation.rng.u8(..6) {
                0 => simulation.now += DAY * 2 / 3,
                1 => file_name = simulation.rng.bool().then(|| step.to_string()),
                2 if file_name.is_some() => {
                    simulation.assert_usage_is_exact(seed);
                    simulation.generations.clear();
                }
                _ => {}
            }
            simulation.load_configuration(file_name.clone());
            (0..20).for_each(|_| simulation.send_or_settle_request());
            simulation.assert_usage_is_exact(seed);
        }
    }
}

/// The old and the new workers of a reload both serve a key whose id has changed.
#[test]
fn merges_old_workers_usage_into_a_transferred_row_once() {
    const NEW_ID: u128 = 7 << 64;
    for (seed, is_transferred_by_old_worker) in [(1, false), (2, true)] {
        let mut simulation = Simulation::new(seed);
        simulation.load_configuration(None);
        simulation.load_configuration(Some("new".to_owned()));
        let (now, rule) = (simulation.now, &simulation.rule);
        let calendar = rule.expect_calendar();
        let [old_storage, new_storage] = [0, 1].map(|index| &simulation.generations[index].storage);
        let [old_rows, new_rows] =
            [old_storage, new_storage].map(|storage| storage.memory().rows().unwrap());
        let old_key = CountedKey::new(old_storage.memory(), "key", rule);
        let former_id = old_key.row_key().id;
        old_rows.set_usage(former_id, 100, calendar, now);
        let reservation = old_key.reserve(10, now).unwrap();
        new_storage.run_maintenance(simulation.clocks(), |_| true);

        assert!(new_rows.transfer_row(former_id, NEW_ID, now));
        let key = RowKey {
            id: NEW_ID,
            ..old_key.row_key()
        };
        let request = Request {
            key,
            calendar,
            plan: calendar.into(),
            cost: 1,
        };
        new_rows.acquire(&request, now, &mut Decision::default());
        old_key.settle(reservation, 15, now);
        if is_transferred_by_old_worker {
            old_rows.transfer_row(former_id, NEW_ID, now);
        }
        new_storage.run_maintenance(simulation.clocks(), |_| true);
        assert_eq!(
            new_rows.get(NEW_ID, calendar, now).unwrap().current.used(),
            116
        );
    }
}
