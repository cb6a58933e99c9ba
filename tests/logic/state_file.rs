use std::fs;
use std::path::{Path, PathBuf};

use origin_limit::limiter::billing::Plan;
use origin_limit::limiter::{Bucket, CalendarUnit, DAY, HOUR, Millis, Rule, Window};
use origin_limit::store::{
    Clocks, StateFileAccess, Storage, StorageError, StorageOpener, StorageSpec,
};
use proptest::prelude::*;
use tempfile::TempDir;

use super::calendar::calendar_rule;
use super::{CountedKey, START, seeded_config};

const ZONE_BYTES: usize = 32 << 10;

fn daily_rule() -> Rule {
    Rule::Window(Window::new(10, DAY))
}

/// A state file, and the fake clocks of its host.
struct TestHost {
    directory: TempDir,
    clocks: Clocks,
}

impl TestHost {
    fn new() -> Self {
        Self {
            directory: TempDir::new().unwrap(),
            clocks: Clocks {
                monotonic: 9 * DAY,
                wall: START,
            },
        }
    }

    fn with_file(bytes: &[u8]) -> Self {
        let host = Self::new();
        fs::write(host.path(), bytes).unwrap();
        host
    }

    fn path(&self) -> PathBuf {
        self.directory.path().join("zone")
    }

    fn advance_time(&mut self, duration_ms: Millis) {
        self.clocks = Clocks {
            monotonic: self.clocks.monotonic + duration_ms,
            wall: self.clocks.wall + duration_ms,
        };
    }

    fn open(&self, access: StateFileAccess, rule: &Rule) -> Result<Storage, StorageError> {
        let opener = StorageOpener {
            access,
            owner: Path::new("a"),
            clocks: self.clocks,
            open_files: [].into_iter().collect(),
            new_secret: Default::default(),
        };
        let path = self.path();
        let spec = StorageSpec {
            key: "$key",
            kind: rule.kind(),
            size_bytes: ZONE_BYTES,
            path: Some(&path),
            id_prefix: None,
        };
        let storage = opener.open(&spec, None)?;
        storage.activate(rule, self.clocks.monotonic)?;
        Ok(storage)
    }

    /// Acquires `cost` permits for `key`, and returns `remaining`.
    fn acquire(&self, storage: &Storage, rule: &Rule, key: &str, cost: u64) -> u64 {
        let key = CountedKey::new(storage.memory(), key, rule);
        key.acquire(cost, storage.now(self.clocks)).remaining
    }

    /// Like [`Self::acquire`], but opens and closes the file, as an nginx restart does.
    fn acquire_after_restart(&self, rule: &Rule, key: &str, cost: u64) -> u64 {
        self.acquire(
            &self.open(StateFileAccess::Own, rule).unwrap(),
            rule,
            key,
            cost,
        )
    }
}

#[test]
fn advances_time_during_downtime_and_reboot() {
    let mut host = TestHost::new();
    assert_eq!(host.acquire_after_restart(&daily_rule(), "a", 4), 6);
    host.advance_time(DAY - 1);
    host.clocks.monotonic = 5000;
    assert_eq!(host.acquire_after_restart(&daily_rule(), "a", 0), 6);
    host.advance_time(1);
    assert_eq!(host.acquire_after_restart(&daily_rule(), "a", 0), 10);
}

#[test]
fn ignores_wall_clock_jumps_for_window_quota() {
    let mut host = TestHost::new();
    let storage = host.open(StateFileAccess::Own, &daily_rule()).unwrap();
    host.acquire(&storage, &daily_rule(), "a", 4);
    host.clocks.wall += 400 * DAY;
    storage.run_maintenance(host.clocks, |_| true);
    drop(storage);
    assert_eq!(host.acquire_after_restart(&daily_rule(), "a", 0), 6);

    host.clocks = Clocks {
        monotonic: 1,
        wall: 0,
    };
    assert_eq!(host.acquire_after_restart(&daily_rule(), "a", 0), 6);
    host.advance_time(DAY);
    assert_eq!(host.acquire_after_restart(&daily_rule(), "a", 0), 10);
}

#[test]
fn keeps_calendar_usage_across_reboot_until_period_ends() {
    let (mut host, rule) = (TestHost::new(), monthly_rule());
    assert_eq!(host.acquire_after_restart(&rule, "a", 4), 6);
    host.advance_time(16 * DAY + 16 * HOUR - 1);
    host.clocks.monotonic = 5000;
    assert_eq!(host.acquire_after_restart(&rule, "a", 0), 6);
    host.advance_time(1);
    assert_eq!(host.acquire_after_restart(&rule, "a", 0), 10);
}

/// [`START`] is 15 January 2027, 08:00.
fn monthly_rule() -> Rule {
    calendar_rule(10, CalendarUnit::Month, "UTC")
}

/// Returns each file in `tests/fixtures`, its rule, and the expected `remaining` of keys `a` and
/// `b` at `START + DAY`. Key `a` acquired 1 permit at [`START`] and 2 an hour later. Key `b`
/// acquired 10 at [`START`] and, from format 2 on, was banned for two days.
fn list_fixtures() -> [(&'static str, Rule, [u64; 2]); 7] {
    let rate = Rule::Bucket(Bucket::new(1, DAY).with_burst(9, None));
    [
        ("quota-v1.state", daily_rule(), [8, 10]),
        ("rate-v1.state", rate, [8, 1]),
        ("quota-v2.state", daily_rule(), [8, 10]),
        ("rate-plans-v2.state", rate.with_plan(Some(1)), [8, 1]),
        ("calendar-v2.state", monthly_rule(), [7, 0]),
        ("quota-v3.state", daily_rule(), [8, 10]),
        ("calendar-v3.state", monthly_rule(), [7, 0]),
    ]
}

fn read_fixture(name: &str) -> Vec<u8> {
    fs::read(
        Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("tests/fixtures")
            .join(name),
    )
    .unwrap()
}

#[test]
fn opens_every_format_without_data_loss() {
    for (name, rule, expected_next_day) in list_fixtures() {
        let mut host = TestHost::with_file(&read_fixture(name));
        let get_remaining =
            |host: &TestHost| ["a", "b"].map(|key| host.acquire_after_restart(&rule, key, 0));
        host.advance_time(2 * HOUR);
        assert_eq!(get_remaining(&host), [7, 0], "{name}");
        host.advance_time(22 * HOUR);
        assert_eq!(get_remaining(&host), expected_next_day, "{name}");

        let storage = host.open(StateFileAccess::Own, &rule).unwrap();
        let (key, now) = (
            storage.memory().limiter().compute_fingerprint(b"b"),
            storage.to_zone_time(host.clocks.monotonic),
        );
        let ban = storage.memory().bans().get_ban(key, now);
        assert_eq!(
            ban.map(|ban| ban.ttl_ms),
            (!name.contains("v1")).then_some(DAY)
        );
        assert_eq!(fs::read(host.path()).unwrap()[8], 3, "{name}");
    }
}

#[test]
fn reads_every_field_of_row_in_format_3() {
    let (host, rule) = (
        TestHost::with_file(&read_fixture("calendar-v3.state")),
        monthly_rule(),
    );
    let storage = host.open(StateFileAccess::Own, &rule).unwrap();
    let rows = storage.memory().rows().unwrap();
    let row = rows
        .get(u128::MAX - 1, rule.expect_calendar(), START)
        .unwrap();
    let (current, previous) = (row.current, row.previous);
    assert_eq!(
        [
            current.charged,
            current.refunded,
            current.remote,
            current.credit
        ],
        [9, 2, 30, 400]
    );
    assert_eq!(
        (current.plan, current.notified, current.generation),
        (Plan::Limit(5000), 3, 77)
    );
    assert_eq!(
        (previous.used(), previous.plan, previous.end),
        (6, Plan::Unlimited, current.start)
    );
    assert_eq!(
        (
            rows.get_label(row.id).as_str(),
            rows.count_retained_keys(START)
        ),
        ("Zoë", 3)
    );
}

/// The fixture has 494 live keys among "0" to "1999", each with 1 of 10 permits used.
#[test]
fn converts_full_format_1_file_without_losing_keys() {
    let host = TestHost::with_file(&read_fixture("full-quota-v1.state"));
    let storage = host.open(StateFileAccess::Own, &daily_rule()).unwrap();
    let is_live = |key: &u32| host.acquire(&storage, &daily_rule(), &key.to_string(), 0) == 9;
    assert_eq!((0..2000).filter(is_live).count(), 494);
    assert_eq!(fs::read(host.path()).unwrap()[8], 3);
}

/// Opens a file of `bytes` with `StateFileAccess::Inspect` and `StateFileAccess::Own`. Asserts that both give the
/// same result and that an error leaves the file unchanged. Returns the error message.
fn get_open_error(bytes: &[u8]) -> Option<String> {
    let host = TestHost::with_file(bytes);
    let inspect_error = host
        .open(StateFileAccess::Inspect, &daily_rule())
        .err()
        .map(|error| error.to_string());
    assert_eq!(fs::read(host.path()).unwrap(), bytes);
    match host.open(StateFileAccess::Own, &daily_rule()) {
        Ok(storage) => {
            assert_eq!(inspect_error, None);
            for key in ["a", "b", "c"] {
                host.acquire(&storage, &daily_rule(), key, 1);
            }
        }
        Err(error) => {
            assert_eq!(inspect_error, Some(error.to_string()));
            assert_eq!(fs::read(host.path()).unwrap(), bytes);
        }
    }
    inspect_error
}

#[test]
fn reports_cause_for_invalid_file() {
    let valid_bytes = read_fixture("quota-v1.state");
    let fill_range = |range: std::ops::Range<usize>, byte| {
        let mut bytes = valid_bytes.clone();
        bytes[range].fill(byte);
        bytes
    };
    for (bytes, expected_text) in [
        (b"server { listen 80; }\n".to_vec(), "not a state file"),
        (vec![], "empty"),
        (fill_range(8..9, 4), "format 4, from a later release"),
        (fill_range(50..51, 0xaa), "checksum"),
        (valid_bytes[..valid_bytes.len() - 1].to_vec(), "length"),
        (valid_bytes[..30].to_vec(), "checksum"),
        (fill_range(1024..4096, 0xaa), "table"),
    ] {
        let message = get_open_error(&bytes).unwrap();
        assert!(message.contains(expected_text), "{message}");
    }
    assert_eq!(get_open_error(&valid_bytes), None);
}

proptest! {
    #![proptest_config(seeded_config(150))]

    #[test]
    fn detects_any_header_corruption(
        (name, length) in proptest::sample::select(&[("quota-v1.state", 72), ("quota-v2.state", 88)][..]),
        index in any::<prop::sample::Index>(),
        xor_mask in 1..=255u8,
    ) {
        let mut bytes = read_fixture(name);
        bytes[index.index(length)] ^= xor_mask;
        prop_assert!(get_open_error(&bytes).is_some());
    }

    #[test]
    fn does_not_panic_on_corrupt_data(
        name in proptest::sample::select(&["quota-v1.state", "quota-v2.state"][..]),
        corruptions in proptest::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..6),
    ) {
        let mut bytes = read_fixture(name);
        let is_nonzero = |(_, chunk): &(usize, &[u8; 16])| **chunk != [0; 16];
        let chunks = bytes.as_chunks().0.iter().enumerate().skip(8).filter(is_nonzero);
        let used_offsets: Vec<_> = chunks.flat_map(|(chunk, _)| 16 * chunk..16 * (chunk + 1)).collect();
        for (index, byte) in corruptions {
            bytes[*index.get(&used_offsets)] = byte;
        }
        prop_assert!(get_open_error(&bytes).is_none_or(|message| message.contains("damaged")));
    }
}
