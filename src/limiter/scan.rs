//! Operations that scan all keys of a zone: statistics, validation and copying.

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::algorithm::Algorithm;
use super::decision::Limiter;
use super::entry::{Entry, Header, Ring, State, Status};
use super::key::Fingerprint;
use super::permits::Permits;
use super::rule::{Rule, RuleKind, with_algorithm};
use super::slots::EpochCounts;
use super::tags::WAYS;
use super::time::{Millis, SECOND};
use super::window::Window;

/// A sum over all keys is extrapolated from a sample of this size, with an error of about 1%.
const SAMPLE_SIZE: usize = 1 << 16;

impl Limiter<'_> {
    /// The maximum number of keys.
    pub fn capacity(&self) -> usize {
        self.table.capacity()
    }

    pub fn set_count(&self) -> usize {
        self.capacity() / WAYS
    }

    /// Returns whether any key is stored, even an expired one.
    pub fn has_keys(&self) -> bool {
        self.table
            .iter_entries(0..self.set_count())
            .next()
            .is_some()
    }

    /// The number of keys that were evicted with unexpired usage.
    pub fn live_evictions(&self) -> u64 {
        self.table.live_evictions().load(Relaxed)
    }

    /// Counts the keys with unexpired usage. The result is an estimate above `SAMPLE_SIZE` keys.
    pub fn count_live_keys(&self, rule: &Rule, now: Millis) -> usize {
        let table_count = with_algorithm!(rule, algorithm => {
            self.estimate_sum(|state| algorithm.compute_weight(state, now, 0).is_live().into())
        });
        let direct_count = match rule {
            Rule::Slots(_) => self
                .iter_direct_slot_counts(now)
                .filter(|&held| held > 0)
                .count(),
            Rule::Window(_) | Rule::Bucket(_) | Rule::Calendar(_) => 0,
        };
        table_count as usize + direct_count
    }

    /// Counts the slots held by all keys of a concurrency zone. The result is an estimate above
    /// `SAMPLE_SIZE` keys.
    pub fn count_held_slots(&self, epoch: Millis) -> u64 {
        self.estimate_sum(|state| EpochCounts::unpack(state, epoch).total().into())
            + self.iter_direct_slot_counts(epoch).sum::<u64>()
    }

    fn estimate_sum(&self, value_of: impl Fn(State) -> u64) -> u64 {
        // The dense region has a higher load factor, so it is summed exactly and excluded from the
        // sample.
        let dense_way_count = self.table.dense_way_count();
        let dense_entries = self.table.iter_entries(0..dense_way_count / WAYS);
        let dense_sum: u64 = dense_entries
            .map(|(.., entry)| value_of(entry.header.state()))
            .sum();
        let mut main_sum = 0;
        let entries = self
            .table
            .iter_entries(dense_way_count / WAYS..self.set_count());
        for (sampled_count, (way, _, entry)) in entries.enumerate() {
            if sampled_count == SAMPLE_SIZE {
                let (total_ways, scanned_ways) =
                    (self.capacity() - dense_way_count, way - dense_way_count);
                return dense_sum
                    + (u128::from(main_sum) * total_ways as u128 / scanned_ways as u128) as u64;
            }
            main_sum += value_of(entry.header.state());
        }
        dense_sum + main_sum
    }

    /// Returns whether every way contains a header that a limiter of this `kind` could have
    /// written.
    pub fn is_consistent(&self, kind: RuleKind) -> bool {
        self.table
            .is_consistent(|state| is_valid_state(kind, state))
    }

    /// Fills this zone, which must not be shared yet, from `source`, which has the same secret and
    /// may differ in size.
    ///
    /// If other processes still charge `source`, `baseline` is an empty zone of the same size as
    /// `source`. It receives a copy of each entry, for `merge_changes`.
    pub fn copy_from(
        &self,
        source: &Limiter,
        baseline: Option<&Limiter>,
        rule: &Rule,
        now: Millis,
    ) {
        debug_assert!(self.secret() == source.secret());
        self.table
            .live_evictions()
            .store(source.live_evictions(), Relaxed);
        // If the main regions have equal sizes, each key keeps its way, so even a full table loses
        // no key.
        let added_ways = self
            .table
            .dense_way_count()
            .wrapping_sub(source.table.dense_way_count());
        let has_same_ways = self.capacity() == source.capacity().wrapping_add(added_ways)
            && (added_ways == 0 || source.table.dense_way_count() == 0);
        for (way, key, entry) in source.table.iter_entries(0..source.set_count()) {
            let Some(snapshot) =
                Snapshot::capture(entry).filter(|snapshot| snapshot.matches_key(key, rule))
            else {
                continue;
            };
            let Snapshot { header, ring } = &snapshot;
            let copied_entry = match has_same_ways {
                true => self.table.insert_at_way(key, way + added_ways, *header),
                false => (self.insert_key(key, (header.status(), header.state()), rule, now))
                    .unwrap_or(None),
            };
            copy_ring(
                ring,
                copied_entry.and_then(|copied_entry| copied_entry.ring),
            );
            baseline.inspect(|baseline| _ = snapshot.overwrite(&baseline.table.read(way)));
        }
    }

    /// Adds the usage charged in `sets` of `source` since `baseline` was updated. Any number of
    /// processes may call it concurrently, and each change is added once. Returns early if
    /// `is_cancelled()`.
    pub fn merge_changes(
        &self,
        (source, baseline): (&Limiter, &Limiter),
        sets: Range<usize>,
        rule: &Rule,
        now: Millis,
        is_cancelled: impl Fn() -> bool,
    ) {
        for (way, key, entry) in source.table.iter_entries(sets) {
            let baseline_entry = baseline.table.read(way);
            if baseline_entry.header == entry.header {
                continue;
            }
            let Some((before, after)) =
                Snapshot::capture(baseline_entry).zip(Snapshot::capture(entry.reload()))
            else {
                continue;
            };
            if before.header != baseline_entry.header
                || !after.matches_key(key, rule)
                || !after.overwrite(&baseline_entry)
            {
                continue;
            }
            if is_cancelled() {
                return;
            }
            let before = Some(before).filter(|before| before.matches_key(key, rule));
            let [before, after] = [before.as_ref(), Some(&after)]
                .map(|snapshot| snapshot.map(|snapshot| snapshot.as_entry(baseline_entry)));
            self.add_difference(key, rule, [before, after], now);
        }
    }

    /// Applies the usage difference between two `entries` to `key`. `rule` is the zone's default,
    /// because the key's own plan is unknown here.
    fn add_difference(
        &self,
        key: Fingerprint,
        rule: &Rule,
        entries: [Option<Entry>; 2],
        now: Millis,
    ) {
        let after = entries[1].map_or(0, |entry| entry.header.state());
        let (rule, age_ms) = match rule {
            // Backdate the charge by `age_ms`, or the permits of a short window would expire
            // noticeably late.
            Rule::Window(window) => (*rule, window.compute_weight(after, now, 0).age.min(SECOND)),
            Rule::Bucket(bucket) => (Rule::Bucket(bucket.with_stored_rate(after)), 0),
            Rule::Slots(_) | Rule::Calendar(_) => return,
        };
        let [before, after]: [Permits; 2] = entries.map(|entry| {
            let usage = entry.iter().flat_map(|entry| rule.list_usage(entry, now));
            usage.map(|batch| batch.permits).sum()
        });
        if after >= before {
            self.force_charge(key, &rule, after - before, now.wrapping_sub(age_ms));
        } else {
            self.refund_permits(key, &rule, before - after, now);
        }
    }
}

fn is_valid_state(kind: RuleKind, state: State) -> bool {
    match kind {
        RuleKind::Window { length } => Window::new(0, length).is_valid_state(state),
        RuleKind::Bucket | RuleKind::Slots | RuleKind::Calendar { .. } => true,
    }
}

/// A consistent copy of a header and its ring.
struct Snapshot {
    header: Header,
    ring: Ring,
}

impl Snapshot {
    /// Returns `None` if `entry` is claimed, or changes during each of `MAX_ATTEMPTS` reads.
    fn capture(mut entry: Entry) -> Option<Self> {
        const MAX_ATTEMPTS: usize = 10_000;
        let ring = Ring::default();
        for _ in 0..MAX_ATTEMPTS {
            entry
                .ring
                .inspect(|source_ring| copy_ring(source_ring, Some(&ring)));
            if entry.is_unchanged() {
                let header = entry.header;
                return (header.status() != Status::Claimed).then_some(Self { header, ring });
            }
            entry = entry.reload();
        }
        None
    }

    /// Also validates the state, because the master process reads memory that workers can write.
    fn matches_key(&self, key: Fingerprint, rule: &Rule) -> bool {
        self.header.matches_key(key) && is_valid_state(rule.kind(), self.header.state())
    }

    /// Writes this snapshot to `entry`. Returns false if `entry` has changed since it was loaded.
    fn overwrite(&self, entry: &Entry) -> bool {
        let claim = entry.replace(Header::new(0, Status::Claimed, 0));
        claim.inspect(|claim| copy_ring(&self.ring, claim.ring));
        claim.and_then(|claim| claim.replace(self.header)).is_some()
    }

    fn as_entry<'a>(&'a self, mut entry: Entry<'a>) -> Entry<'a> {
        (entry.header, entry.ring) = (self.header, Some(&self.ring));
        entry
    }
}

fn copy_ring(source_ring: &Ring, target_ring: Option<&Ring>) {
    for (target_ring, source_ring) in target_ring.into_iter().flatten().zip(source_ring) {
        target_ring.store(source_ring.load(SeqCst), Relaxed);
    }
}
