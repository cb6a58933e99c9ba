use super::*;
use crate::fleet::KeyPrefix;
use crate::fleet::usage::entry::{Batch, WORDS};
use crate::fleet::usage::state::KeyState;
use crate::limiter::{Bucket, DAY, Rule, RuleKind, SECOND, Secret, Window};

const KIND: RuleKind = RuleKind::Window { length: DAY };

fn limit() -> Limit {
    Limit::Window(Window::new(5, DAY))
}

fn digest(key: u64) -> Digest {
    fastrand::Rng::with_seed(key).u128(..)
}

/// Admits a request of `key` if it is within the limit.
fn admit(ledger: &Ledger, key: u64, at: Millis) -> bool {
    ledger.update(digest(key), limit(), at, |entry| {
        let permits = u64::from(entry.unsent.total() < 5);
        entry.unsent.add(Batch { at, permits });
        permits > 0
    })
}

#[test]
fn flood_evicts_no_heavier_key_and_new_keys_stay_limited() {
    let ledger = Ledger::new(128 << 10).unwrap();
    let capacity = ledger.capacity() as u64;
    let mut clock = DAY..;
    let mut send = |key| admit(&ledger, key, clock.next().unwrap());
    let customers = 0..capacity / 10;
    assert!(customers.clone().all(|key| send(key) && send(key)));
    (0..10 * capacity).for_each(|index| _ = send(1_000_000 + index));
    assert!(ledger.eviction_count() >= 9 * capacity);

    for key in customers {
        assert_eq!((0..5).filter(|_| send(key)).count(), 3, "key {key}");
    }
    let new_key_count = capacity / 3;
    let requests = (0..20 * new_key_count).map(|index| 2_000_000 + index % new_key_count);
    let admitted_count = requests.filter(|&key| send(key)).count() as u64;
    assert!(
        admitted_count <= 5 * new_key_count * 102 / 100,
        "{admitted_count}"
    );
}

#[test]
fn holds_ten_thousand_keys_per_megabyte() {
    let ledger = Ledger::new(2 << 20).unwrap();
    assert!((0..20_000).all(|key| admit(&ledger, key, DAY)));
    assert_eq!(ledger.eviction_count(), 0);
}

#[test]
fn compaction_preserves_total_and_never_postdates_permits() {
    let ledger = Ledger::new(0).unwrap();
    for at in DAY..DAY + 1000 {
        ledger.update(7, limit(), at, |entry| {
            let list = [&mut entry.confirmed, &mut entry.unsent];
            (list.into_iter().nth(at as usize % 2).unwrap()).add(Batch { at, permits: 1 });
        });
    }
    let local = ledger
        .find(0, limit(), DAY + 1000)
        .unwrap()
        .1
        .get_local_batches(DAY);
    assert_eq!(local.total(), 1000);
    assert!((0..1000).all(|index| local.get_admission_time(index + 1).unwrap() <= DAY + index));
    assert!(local.as_slice().iter().all(|batch| batch.permits < 400));
}

#[test]
fn lagging_clock_does_not_age_permits() {
    let ledger = Ledger::new(0).unwrap();
    assert!(admit(&ledger, 1, DAY) && admit(&ledger, 1, DAY - 30 * SECOND));
    let newest = ledger.update(digest(1), limit(), DAY, |entry| entry.unsent.newest());
    assert_eq!(newest, Some(DAY));
}

#[test]
fn decodes_arbitrary_words() {
    let mut random = fastrand::Rng::with_seed(1);
    let bucket = Limit::Bucket(Bucket::new(1, SECOND));
    for limit in [limit(), bucket].repeat(500) {
        let words: [u64; WORDS] = std::array::from_fn(|_| random.u64(..) >> random.u32(..64));
        let mut entry = LedgerEntry::decode(|index| words[index], limit, true);
        entry.expire(DAY);
        entry.decide_by_known_usage(1, DAY);
        entry.encode(DAY, |index, _| assert!(index < WORDS));
    }
}

#[test]
fn retains_large_bucket_charge_until_leaked() {
    let limit = Limit::Bucket(Bucket::new(1, SECOND));
    let mut entry = LedgerEntry::new(limit);
    let (at, permits) = (DAY, 100);
    entry.confirmed.add(Batch { at, permits });
    entry.expire(DAY + 60 * SECOND);
    assert_eq!(entry.confirmed.total(), 40);
}

#[test]
fn persists_entries_and_node_count_per_zone() {
    let directory = tempfile::tempdir().unwrap();
    let file = |zone, secret| {
        let prefix = KeyPrefix::new("origin_limit", zone, KIND);
        LedgerFile::for_state_file(&directory.path().join("a"), Secret([secret, 0]), &prefix)
    };
    assert!(file("api", 1).open().unwrap().is_none());
    let (ledger, draft) = file("api", 1).create(32 << 10).unwrap();
    draft.publish().unwrap();
    assert!((0..5).all(|_| admit(&ledger, 1, DAY)));
    ledger.set_node_count(12);
    drop(ledger);

    let ledger = file("api", 1).open().unwrap().unwrap();
    let larger = Ledger::new(64 << 10).unwrap();
    larger.migrate_from(&ledger, &Rule::Window(Window::new(5, DAY)), DAY);
    assert_eq!((admit(&larger, 1, DAY), larger.node_count()), (false, 12));
    let unsent =
        |ledger: &Ledger| ledger.update(digest(1), limit(), DAY, |item| item.unsent.total());
    assert_eq!([unsent(&ledger), unsent(&larger)], [0, 5]);
    assert!(file("other", 1).open().unwrap().is_none());
    assert!(file("api", 2).open().unwrap().is_none());
}

#[test]
fn opens_format_1_file() {
    let directory = tempfile::tempdir().unwrap();
    let prefix = KeyPrefix::new("origin_limit", "api", KIND);
    let file = LedgerFile::for_state_file(&directory.path().join("a"), Secret([1, 2]), &prefix);
    let key = |index: u64| prefix.digest(&index.to_le_bytes());
    std::fs::copy("tests/fixtures/ledger-v1.fleet", file.path()).unwrap();
    assert!(file.open().unwrap().is_none());
    let (ledger, rule) = (
        Ledger::new(32 << 10).unwrap(),
        Rule::Window(Window::new(5, DAY)),
    );
    (file.open_legacy().unwrap().unwrap()).migrate_to(&ledger, None, &rule, DAY + 20);
    assert_eq!(
        (ledger.live_key_count(DAY + 20), ledger.node_count()),
        (20, 12)
    );
    for index in 1..=20 {
        let read = |entry: &mut LedgerEntry| {
            (
                entry.confirmed.total(),
                entry.unsent.total(),
                entry.unsent.newest(),
            )
        };
        assert_eq!(
            ledger.update(key(index), limit(), DAY + 20, read),
            (index, 2, Some(DAY + index))
        );
    }
}
