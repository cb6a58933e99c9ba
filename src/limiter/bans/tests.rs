use std::collections::{HashMap, HashSet};
use std::sync::Barrier;
use std::sync::atomic::Ordering::Relaxed;

use super::*;
use crate::limiter::{DAY, HOUR, MINUTE, SECOND};

const START: Millis = 1_000 * DAY;
const POLICY: BanPolicy = BanPolicy {
    initial_duration: HOUR,
    max_duration: 5 * HOUR,
};

struct Memory(Vec<AtomicU128>, Vec<AtomicU64>, BanLayout);

impl Memory {
    fn new(zone_bytes: usize) -> Self {
        let layout = BanLayout::new(zone_bytes);
        let entries = (0..layout.entry_count()).map(|_| AtomicU128::new(0));
        let words = (0..layout.word_count()).map(|_| AtomicU64::new(0));
        Self(entries.collect(), words.collect(), layout)
    }

    fn bans(&self) -> BanTables<'_> {
        BanTables::new(&self.0, &self.1, self.2, &crate::store::SystemLockHost)
    }
}

fn make_key(key_index: u64) -> Fingerprint {
    Fingerprint::from_hash(fastrand::Rng::with_seed(key_index).u64(..))
}

fn make_name(key_index: u64) -> KeyName {
    KeyName::new(key_index.into(), format!("client {key_index}").as_bytes())
}

fn at(now: Millis) -> WriteContext {
    WriteContext {
        now,
        timestamp: 1_800_000_000_000 + now,
        is_replicated: false,
        manual_retention_ms: 0,
    }
}

fn ban_automatically(bans: &BanTables, key_index: u64, now: Millis) -> Option<Millis> {
    bans.ban_after_refusal(
        make_key(key_index),
        POLICY,
        0,
        &make_name(key_index),
        at(now),
    )
    .map(|ban| ban.ttl_ms)
}

#[test]
fn doubles_ban_up_to_max_and_resets_after_idle_period() {
    let memory = Memory::new(0);
    let (bans, mut now) = (memory.bans(), START);
    for hours in [1, 2, 4].into_iter().chain([5; 300]) {
        assert_eq!(ban_automatically(&bans, 1, now), Some(hours * HOUR));
        now += hours * HOUR;
        assert_eq!(ban_automatically(&bans, 1, now - 1), None);
        assert_eq!(bans.get_ban(make_key(1), now - 1).unwrap().ttl_ms, 1);
        assert!(bans.get_ban(make_key(1), now).is_none() && !bans.may_apply(now));
        now += POLICY.max_duration;
    }
    assert_eq!(ban_automatically(&bans, 1, now + 1), Some(HOUR));
    assert!(
        bans.set_ban(make_key(1), 0, &make_name(1), at(now + 1))
            .unwrap()
    );
    assert_eq!(ban_automatically(&bans, 1, now + 2), Some(HOUR));
}

#[test]
fn does_not_shorten_ban_on_automatic_update() {
    let memory = Memory::new(0);
    let (bans, name) = (memory.bans(), KeyName::new(make_key(1).bits().into(), b""));
    let make_automatic_ban = |ttl_ms| Ban {
        ttl_ms,
        cause: BanCause::Automatic { repeats: 2 },
        wait_after_ms: MAX_TTL,
    };
    for (new_ban, expected) in [
        (make_automatic_ban(HOUR), make_automatic_ban(HOUR)),
        (make_automatic_ban(MINUTE), make_automatic_ban(HOUR)),
        (make_automatic_ban(DAY), make_automatic_ban(DAY)),
        (Ban::manual(MINUTE), Ban::manual(MINUTE)),
        (make_automatic_ban(DAY), Ban::manual(MINUTE)),
        (Ban::manual(Millis::MAX), Ban::manual(MAX_TTL)),
    ] {
        if new_ban.cause == BanCause::Manual {
            bans.set_ban(make_key(1), new_ban.ttl_ms, &name, at(START))
                .unwrap();
        } else {
            let entry = BanEntry {
                value: new_ban.to_bits(),
                ttl_ms: new_ban.ttl_ms as i64,
                is_automatic: true,
                ..BanEntry::default()
            };
            bans.bans
                .merge(&name, entry.supersede(None, at(START)), None, START)
                .unwrap();
        }
        assert_eq!(bans.get_ban(make_key(1), START), Some(expected));
    }
    assert_eq!(bans.get_ban(make_key(1), START + 3 * MAX_TTL), None);
}

#[test]
fn stores_ban_capacity_and_lists_each_ban_once() {
    let memory = Memory::new(10 << 20);
    let (bans, capacity) = (memory.bans(), memory.2.ban_capacity());
    assert_eq!(capacity, 122_880);
    for key_index in 0..capacity as u64 {
        bans.set_ban(
            make_key(key_index),
            HOUR,
            &KeyName::new(key_index.into(), b""),
            at(START),
        )
        .unwrap();
    }
    assert_eq!(bans.count_bans(START), capacity);
    let (mut listed_ids, mut position) = (HashSet::new(), Some(0));
    while let Some(cursor) = position {
        let mut rows = bans.list_bans(cursor, START);
        assert!(
            rows.by_ref()
                .take(999)
                .all(|row| listed_ids.insert(row.name.id))
        );
        position = rows.next().map(|row| row.position);
    }
    assert_eq!(listed_ids.len(), capacity);
}

#[test]
fn evicts_earliest_expiring_automatic_bans() {
    let memory = Memory::new(0);
    let bans = memory.bans();
    let long_policy = BanPolicy {
        initial_duration: DAY,
        max_duration: DAY,
    };
    for key_index in 0..100 {
        bans.set_ban(
            make_key(key_index),
            10 * MINUTE,
            &make_name(key_index),
            at(START),
        )
        .unwrap();
        bans.ban_after_refusal(
            make_key(100 + key_index),
            long_policy,
            0,
            &make_name(key_index),
            at(START),
        )
        .unwrap();
    }
    for key_index in 1_000..21_000 {
        assert_eq!(
            ban_automatically(&bans, key_index, START + key_index),
            Some(HOUR)
        );
    }
    let is_banned = |key_index| bans.get_ban(make_key(key_index), START + MINUTE).is_some();
    assert!((0..200).chain(20_700..21_000).all(is_banned));
    assert!(!(1_000..15_000).any(is_banned));
}

#[test]
fn reports_full_table_of_manual_bans_and_overrides() {
    let memory = Memory::new(0);
    let bans = memory.bans();
    let raised_limit = Override {
        ttl_ms: HOUR,
        limit: 1_000_000_000_000,
    };
    let try_insert = |key_index: &u64| {
        let ban_result = bans.set_ban(
            make_key(*key_index),
            HOUR,
            &make_name(*key_index),
            at(START),
        );
        assert_eq!(
            ban_result,
            bans.set_override(
                make_key(*key_index),
                raised_limit,
                &make_name(*key_index),
                at(START)
            )
        );
        ban_result.is_ok()
    };
    let inserted_keys: Vec<_> = (0..3_000).filter(try_insert).collect();
    assert!((memory.2.override_capacity()..3_000).contains(&inserted_keys.len()));
    assert_eq!(ban_automatically(&bans, 5_000, START), None);
    for key_index in inserted_keys {
        assert_eq!(
            bans.get_ban(make_key(key_index), START),
            Some(Ban::manual(HOUR))
        );
        assert_eq!(
            bans.get_override(make_key(key_index), START),
            Some(raised_limit)
        );
    }
    assert_eq!(ban_automatically(&bans, 5_000, START + HOUR), Some(HOUR));
}

#[test]
fn copies_names_and_repeats_and_prioritizes_manual_bans() {
    let [source, same_size, smaller] = [1 << 20, 1 << 20, 0].map(Memory::new);
    let now = START + 2 * HOUR;
    ban_automatically(&source.bans(), 0, START);
    for key_index in 1..5_000 {
        ban_automatically(&source.bans(), key_index, now);
    }
    for key_index in 5_000..5_500 {
        source
            .bans()
            .set_ban(make_key(key_index), SECOND, &make_name(key_index), at(now))
            .unwrap();
    }
    assert_eq!(
        [&same_size, &smaller].map(|target| target.bans().copy_from(&source.bans(), now)),
        [0, 0]
    );
    assert_eq!(same_size.bans().count_bans(now), 5_499);
    assert_eq!(ban_automatically(&same_size.bans(), 0, now), Some(2 * HOUR));
    let copied_bans = smaller.bans();
    let copied_bans: Vec<_> = copied_bans
        .list_bans(0, now)
        .filter(|row| row.item == Ban::manual(SECOND))
        .collect();
    assert!(
        copied_bans.len() == 500
            && copied_bans
                .iter()
                .all(|row| row.name == make_name(row.name.id as u64))
    );
}

#[test]
fn deduplicates_concurrent_bans_of_one_key() {
    let (memory, barrier) = (Memory::new(1 << 20), Barrier::new(4));
    let bans = memory.bans();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                barrier.wait();
                (0..10_000).for_each(|key_index| _ = ban_automatically(&bans, key_index, START));
            });
        }
    });
    let rows: Vec<_> = bans.list_bans(0, START).collect();
    assert_eq!(rows.len(), 10_000);
    assert!(rows.iter().all(|row| row.item.ttl_ms == HOUR));
}

#[test]
fn matches_hash_map_model_under_random_updates() {
    let memory = Memory::new(0);
    let (bans, mut rng) = (memory.bans(), fastrand::Rng::with_seed(1));
    // The stored expiry time wraps during this test.
    let (mut model, mut now) = (HashMap::new(), (1 << 38) - DAY);
    for _ in 0..20_000 {
        now += rng.u64(..20 * SECOND);
        model.retain(|_, &mut (end, _)| end > now);
        let key_index = rng.u64(..600);
        let expected = model.get(&key_index).map(|&(end, limit)| Override {
            ttl_ms: end - now,
            limit,
        });
        assert_eq!(bans.get_override(make_key(key_index), now), expected);
        if rng.u8(..4) == 0 {
            let removal = Override {
                ttl_ms: 0,
                limit: 0,
            };
            let result =
                bans.set_override(make_key(key_index), removal, &make_name(key_index), at(now));
            assert_eq!(result, Ok(expected.is_some()));
            model.remove(&key_index);
        } else {
            let (ttl_ms, limit) = (rng.u64(1..2 * HOUR), rng.u64(..=1_000_000_000_000));
            bans.set_override(
                make_key(key_index),
                Override { ttl_ms, limit },
                &make_name(key_index),
                at(now),
            )
            .unwrap();
            model.insert(key_index, (now + ttl_ms, limit));
        }
    }
    assert_eq!(bans.count_overrides(now), model.len());
}

#[test]
fn keeps_label_set_after_ban() {
    let memory = Memory::new(0);
    let (bans, unlabelled) = (memory.bans(), KeyName::new(1, b""));
    bans.set_ban(make_key(1), HOUR, &unlabelled, at(START))
        .unwrap();
    bans.set_name(make_key(1), &make_name(1));
    bans.set_ban(make_key(1), DAY, &unlabelled, at(START))
        .unwrap();
    assert_eq!(bans.list_bans(0, START).next().unwrap().name, make_name(1));
}

#[test]
fn keeps_tombstones_through_flood_without_reducing_capacity() {
    let policy = BanPolicy {
        initial_duration: HOUR,
        max_duration: HOUR,
    };
    for tombstone_count in [50, 5_000] {
        let memory = Memory::new(0);
        let bans = memory.bans();
        let tombstone = BanEntry {
            value: Ban::MANUAL_FLAG,
            ttl_ms: TOMBSTONE_TTL,
            retention_ms: DAY,
            ..BanEntry::default()
        };
        for key_index in 0..tombstone_count {
            let name = KeyName::new(make_key(key_index).bits().into(), b"");
            bans.bans.merge(&name, tombstone, None, START).unwrap();
        }
        for key_index in 10_000..15_000 {
            bans.ban_after_refusal(
                make_key(key_index),
                policy,
                0,
                &make_name(key_index),
                at(START),
            )
            .unwrap();
        }
        let is_stored = |&key_index: &u64| bans.bans.get(make_key(key_index), START).is_some();
        assert!((0..tombstone_count).filter(is_stored).count() >= 50);
        assert!(bans.count_bans(START) >= memory.2.ban_capacity());
    }
}

#[test]
fn tolerates_corrupt_memory() {
    let (memory, mut rng) = (Memory::new(0), fastrand::Rng::with_seed(2));
    memory
        .0
        .iter()
        .for_each(|entry| entry.store(rng.u128(..), Relaxed));
    memory
        .1
        .iter()
        .for_each(|word| word.store(rng.u64(..), Relaxed));
    let bans = memory.bans();
    for key_index in 0..300 {
        assert_eq!(ban_automatically(&bans, key_index, START), Some(HOUR));
    }
    assert_eq!(bans.list_bans(0, START).count(), 300);
    bans.bans.mark_all_dirty(START);
    assert_eq!(bans.bans.iter_dirty().count(), 0);
    Memory::new(0).bans().copy_from(&bans, START);
}
