use origin_limit::limiter::{Fingerprint, Rule, RuleKind, SlotHandle, SlotHolder, Slots};
use origin_limit::store::{
    Clocks, StateFileAccess, Storage, StorageOpener, StorageSpec, ZoneMemory,
};
use proptest::prelude::*;

use super::{make_key, make_memory, seeded_config};

const LIMIT: usize = 5;

struct Worker {
    process_id: u32,
    holder: SlotHolder,
    handles: Vec<(Fingerprint, SlotHandle)>,
}

/// Returns keys that map to the same direct word, so that all but one overflow into the table.
fn colliding_key(key_index: u64) -> Fingerprint {
    Fingerprint::from_hash(key_index << 30 | 7)
}

/// Workers that share a zone.
struct Node {
    memory: ZoneMemory,
    rule: Rule,
    workers: Vec<Worker>,
    last_process_id: u32,
}

impl Node {
    fn new(workers: usize) -> Self {
        let rule = Rule::Slots(Slots::new(LIMIT as u32));
        let mut node = Self {
            memory: make_memory(&rule, 32 << 10),
            rule,
            workers: vec![],
            last_process_id: 0,
        };
        node.workers = (0..workers).map(|_| node.spawn()).collect();
        node
    }

    fn spawn(&mut self) -> Worker {
        self.last_process_id += 1;
        let holder =
            SlotHolder::register(self.memory.holders().unwrap(), self.last_process_id, 0).unwrap();
        Worker {
            process_id: self.last_process_id,
            holder,
            handles: vec![],
        }
    }

    fn acquire(&mut self, worker_index: usize, key: Fingerprint) -> bool {
        let (zone, worker) = (self.memory.limiter(), &mut self.workers[worker_index]);
        let allowed = zone
            .acquire_permits(key, &self.rule, 1, worker.holder.epoch())
            .allowed;
        worker
            .handles
            .extend(allowed.then(|| (key, worker.holder.track_slots(key, 1))));
        allowed
    }

    fn release(&mut self, worker_index: usize) {
        let (zone, worker) = (self.memory.limiter(), &mut self.workers[worker_index]);
        if !worker.handles.is_empty() {
            let (key, handle) = worker.handles.remove(0);
            assert_eq!(worker.holder.release_slots(zone, handle), key);
        }
    }

    fn tick(&mut self, worker_index: usize) {
        let live_process_ids: Vec<_> = self
            .workers
            .iter()
            .map(|worker| worker.process_id)
            .collect();
        let (zone, holders) = (self.memory.limiter(), self.memory.holders().unwrap());
        self.workers[worker_index]
            .holder
            .run_maintenance(zone, holders, |process_id| {
                live_process_ids.contains(&process_id)
            });
    }

    fn count_held(&self, key: Fingerprint) -> usize {
        let handles = self.workers.iter().flat_map(|worker| &worker.handles);
        handles.filter(|(held_key, _)| *held_key == key).count()
    }
}

proptest! {
    #![proptest_config(seeded_config(60))]

    #[test]
    fn enforces_limit_and_reclaims_slots_of_dead_workers(
        key_count in 1..4u64,
        steps in proptest::collection::vec((0..3usize, 0..30u8, 0..6u64), 300),
    ) {
        let (mut node, mut has_unreclaimed) = (Node::new(3), false);
        for (worker, action, key_index) in steps {
            match action {
                0 => {
                    node.workers[worker] = node.spawn();
                    has_unreclaimed = true;
                }
                1 => {
                    (0..9).for_each(|tick_index| node.tick(tick_index % 3));
                    has_unreclaimed = false;
                    let held = node.workers.iter().map(|worker| worker.handles.len() as u64);
                    let epoch = node.workers[0].holder.epoch();
                    prop_assert_eq!(node.memory.limiter().count_held_slots(epoch), held.sum::<u64>());
                }
                2..10 => node.tick(worker),
                10..19 => node.release(worker),
                _ => {
                    let is_below_limit = node.count_held(colliding_key(key_index % key_count)) < LIMIT;
                    let allowed = node.acquire(worker, colliding_key(key_index % key_count));
                    prop_assert!(allowed == is_below_limit || has_unreclaimed && !allowed);
                }
            }
        }
    }
}

#[test]
fn keeps_slots_of_stalled_worker() {
    let mut node = Node::new(2);
    assert!((0..LIMIT).all(|_| node.acquire(0, colliding_key(0))));
    (0..100).for_each(|_| node.tick(1));
    assert!(!node.acquire(1, colliding_key(0)));
    node.release(0);
    assert!(node.acquire(1, colliding_key(0)));
}

#[test]
fn enforces_limit_when_overflow_count_saturates() {
    let mut node = Node::new(1);
    node.rule = Rule::Slots(Slots::new(600));
    assert!(node.acquire(0, colliding_key(0)));
    assert!((0..600).all(|_| node.acquire(0, colliding_key(1))));
    for iteration in 0..5 {
        // The first iteration also releases the slot of the key that owns the direct word.
        (0..400 + usize::from(iteration == 0)).for_each(|_| node.release(0));
        node.tick(0);
        assert_eq!(
            (0..600)
                .filter(|_| node.acquire(0, colliding_key(1)))
                .count(),
            400
        );
    }
}

fn open_storage(bytes: usize, previous: Option<&Storage>) -> Storage {
    let opener = StorageOpener {
        access: StateFileAccess::Own,
        owner: "nginx.conf".as_ref(),
        clocks: Clocks {
            monotonic: 0,
            wall: 0,
        },
        open_files: previous.into_iter().collect(),
        new_secret: Default::default(),
    };
    let spec = StorageSpec {
        key: "$key",
        kind: RuleKind::Slots,
        size_bytes: bytes,
        path: None,
        id_prefix: None,
    };
    opener.open(&spec, previous).unwrap()
}

#[test]
fn counts_slots_from_before_resize_until_released() {
    let rule = Rule::Slots(Slots::new(100));
    let acquire_slots = |storage: &Storage, cost| {
        let (zone, holders) = (
            storage.memory().limiter(),
            storage.memory().holders().unwrap(),
        );
        let mut holder = SlotHolder::register(holders, 1, 0).unwrap();
        (0..5).for_each(|_| holder.run_maintenance(zone, holders, |_| true));
        assert!(
            zone.acquire_permits(make_key(zone, 0), &rule, cost, holder.epoch())
                .allowed
        );
        (holder.track_slots(make_key(zone, 0), cost), holder)
    };
    let first = open_storage(32 << 10, None);
    let (handle, mut holder) = acquire_slots(&first, 60);
    let second = open_storage(64 << 10, Some(&first));
    acquire_slots(&second, 7);
    let third = open_storage(128 << 10, Some(&second));
    assert_eq!(third.count_held_slots(0), 67);
    holder.release_slots(first.memory().limiter(), handle);
    assert_eq!(third.count_held_slots(0), 7);
}
