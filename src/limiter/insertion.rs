//! Key insertion and eviction.
//!
//! To insert a key, a process claims a way, publishes the tag, checks for a duplicate and commits.
//! If two processes race, at least one observes the other and cancels a claim. A key is therefore
//! never stored in two ways, and no process waits for another, which may have been killed.
//!
//! When a key's sets are full, evicting by lowest usage would make new keys evict each other while
//! the keys of an old flood remain. Evicting by age would let a flood evict the keys with the
//! highest usage. So the victim is the key with the lowest usage among the older 16 of the 32 ways.

use std::hint::select_unpredictable;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::algorithm::EvictionWeight;
use super::entry::{Entry, Header, State, Status};
use super::key::Fingerprint;
use super::table::Table;
use super::tags::WAYS;
use super::time::{Millis, SECOND, TIMESTAMP_BITS, TIMESTAMP_MASK, elapsed_since};

/// A claim older than this is assumed to belong to a dead process.
const CLAIM_TIMEOUT: Millis = SECOND;

impl<'m> Table<'m> {
    /// Inserts `key` after a failed lookup. Returns `None` after a lost race; the caller must then
    /// repeat the lookup.
    pub(super) fn insert(
        &self,
        key: Fingerprint,
        (status, state): (Status, State),
        now: Millis,
        compute_weight: impl Fn(State) -> EvictionWeight,
    ) -> Option<Entry<'m>> {
        let victim = choose_victim(self, key, now, compute_weight);
        let nonce = State::from(self.counters.claim_count.fetch_add(1, Relaxed) as u32);
        let claim = nonce << TIMESTAMP_BITS | State::from(now & TIMESTAMP_MASK);
        let claim = victim
            .entry
            .replace(Header::new(key.signature(), Status::Claimed, claim))?;
        if victim.is_live {
            self.counters.live_evictions.fetch_add(1, Relaxed);
        }

        // Load the tag, validate the claim, then swap: a process that stalls here must not retag a
        // way that another process has claimed since.
        let old_tag = self.tags.get(victim.way);
        if old_tag != key.tag() && claim.is_unchanged() {
            self.tags.replace(victim.way, old_tag, key.tag());
        }

        if self.cancel_other_claims(key, victim.way) {
            claim.update(status, state)
        } else {
            claim.replace(Header::EMPTY);
            None
        }
    }

    /// Stores `key` in `way`, an unused way of its candidate sets. The table must not be shared
    /// yet.
    pub(super) fn insert_at_way(
        &self,
        key: Fingerprint,
        way: usize,
        header: Header,
    ) -> Option<Entry<'m>> {
        if self.find(key).is_some() {
            return None;
        }
        self.tags.replace(way, 0, key.tag());
        self.read(way).replace(header)
    }

    /// Cancels other claims for `key`. Returns whether `claimed_way` is now the only way with that
    /// key.
    fn cancel_other_claims(&self, key: Fingerprint, claimed_way: usize) -> bool {
        let dense_ways = self.tags.find_in_set(self.dense_set_index(key), key.tag());
        dense_ways
            .chain(
                self.tags
                    .find_in_sets(self.main_set_indices(key), key.tag()),
            )
            .filter(|&way| way != claimed_way)
            .all(|way| {
                let other = self.read(way);
                match other.header.status() {
                    _ if other.header.signature() != key.signature() => true,
                    Status::Empty => true,
                    Status::Claimed => other.replace(Header::EMPTY).is_some(),
                    Status::Admitted | Status::Refused => false,
                }
            })
    }
}

struct EvictionCandidate<'m> {
    way: usize,
    entry: Entry<'m>,
    /// Whether the entry has unexpired usage.
    is_live: bool,
}

/// Ways are evicted in ascending rank. Ranks up to `ZERO_USAGE_RANK` have no usage.
const FREE_RANK: u64 = 0;
const ZERO_USAGE_RANK: u64 = 3;

/// The ways in one cache line of a dense set. If none of them is free, few in the set are.
const DENSE_SAMPLE_SIZE: usize = 4;

/// A snapshot of `N` ways, with their eviction ranks and ages.
struct WaySample<const N: usize> {
    headers: [Header; N],
    ranks: [u64; N],
    ages: [i32; N],
}

impl<const N: usize> WaySample<N> {
    #[inline(always)]
    fn read(
        table: &Table,
        way_at: impl Fn(usize) -> usize,
        now: Millis,
        compute_weight: impl Fn(State) -> EvictionWeight,
    ) -> Self {
        let mut ways = Self {
            headers: std::array::from_fn(|index| table.read(way_at(index)).header),
            ranks: [FREE_RANK; N],
            ages: [i32::MAX; N],
        };
        for (index, header) in ways.headers.iter().enumerate() {
            match header.status() {
                status @ (Status::Admitted | Status::Refused) => {
                    let EvictionWeight { usage, age } = compute_weight(header.state());
                    let is_refused = u64::from(status == Status::Refused);
                    ways.ranks[index] =
                        usage.map_or(FREE_RANK, |usage| 2 * (usage + 1) + is_refused);
                    ways.ages[index] = age.try_into().unwrap_or(i32::MAX);
                }
                Status::Claimed if elapsed_since(header.state() as Millis, now) < CLAIM_TIMEOUT => {
                    (ways.ranks[index], ways.ages[index]) = (u64::MAX, 0);
                }
                Status::Empty | Status::Claimed => {}
            }
        }
        ways
    }

    /// Returns the index with the lowest rank among `indices` with `age > min_age`. The oldest wins
    /// a tie.
    #[inline(always)]
    fn find_lowest_rank(&self, indices: Range<usize>, min_age: i32) -> usize {
        let sort_key = |index: usize| {
            let rank =
                select_unpredictable(self.ages[index] > min_age, self.ranks[index], u64::MAX);
            let inverted_age = (i32::MAX - self.ages[index]) as u64;
            u128::from(rank) << 64 | u128::from(inverted_age << 8 | index as u64)
        };
        usize::from(indices.map(sort_key).fold(u128::MAX, u128::min) as u8)
    }

    /// Returns the index with the lowest rank among the older `N / 2` ways.
    fn find_lowest_in_older_half(&self) -> usize {
        let mut lowest_index = self.find_lowest_rank(0..N, -1);
        loop {
            let age = self.ages[lowest_index];
            let older_count: u32 = self.ages.iter().map(|&other| u32::from(other > age)).sum();
            if older_count < N as u32 / 2 {
                return lowest_index;
            }
            lowest_index = self.find_lowest_rank(0..N, age);
        }
    }

    fn to_victim<'m>(&self, table: &Table<'m>, way: usize, index: usize) -> EvictionCandidate<'m> {
        let mut entry = table.read(way);
        // The swap must fail if the header has changed since its rank was computed.
        entry.header = self.headers[index];
        EvictionCandidate {
            way,
            entry,
            is_live: self.ranks[index] > ZERO_USAGE_RANK,
        }
    }
}

/// Chooses a way for `key`: a free way of its dense set, else one of the emptier main set, else a
/// key to evict. Among free ways it takes the oldest, because the keys of newer ones may return.
///
/// Keys in the dense region are never evicted. A zone's first keys are all stored there, so keys
/// with high usage could fill an entire dense set, which would be half of the candidate ways.
fn choose_victim<'m>(
    table: &Table<'m>,
    key: Fingerprint,
    now: Millis,
    compute_weight: impl Fn(State) -> EvictionWeight,
) -> EvictionCandidate<'m> {
    let tags = table.tags;
    // Until a set has been full once, its tags alone identify the free ways.
    let victim_if_empty = |way: Option<usize>| {
        let (way, entry) = way.map(|way| (way, table.read(way)))?;
        (entry.header == Header::EMPTY).then_some(EvictionCandidate {
            way,
            entry,
            is_live: false,
        })
    };
    if table.dense_way_count() > 0 {
        let set = table.dense_set_index(key);
        if let Some(victim) = victim_if_empty(tags.iter_unused_ways(set).next()) {
            return victim;
        }
        let first = set * WAYS + usize::from(key.tag()) * DENSE_SAMPLE_SIZE % WAYS;
        let ways = WaySample::<DENSE_SAMPLE_SIZE>::read(
            table,
            |index| first + index,
            now,
            &compute_weight,
        );
        let lowest_index = ways.find_lowest_rank(0..DENSE_SAMPLE_SIZE, -1);
        if ways.ranks[lowest_index] == FREE_RANK {
            return ways.to_victim(table, first + lowest_index, lowest_index);
        }
    }

    let sets = table.main_set_indices(key);
    let [first, second] = sets.map(|set| tags.iter_unused_ways(set));
    let mut emptier_set_ways = std::cmp::max_by_key(second, first, |unused_ways| unused_ways.len());
    if let Some(victim) = victim_if_empty(emptier_set_ways.next()) {
        return victim;
    }
    let way_at = |index: usize| sets[index / WAYS] * WAYS + index % WAYS;
    let ways = WaySample::<{ 2 * WAYS }>::read(table, way_at, now, &compute_weight);
    let count_reusable = |set: &[u64]| set.iter().filter(|&&rank| rank <= ZERO_USAGE_RANK).count();
    let lowest_index = match [
        count_reusable(&ways.ranks[..WAYS]),
        count_reusable(&ways.ranks[WAYS..]),
    ] {
        [0, 0] => ways.find_lowest_in_older_half(),
        [first, second] if first >= second => ways.find_lowest_rank(0..WAYS, -1),
        _ => ways.find_lowest_rank(WAYS..2 * WAYS, -1),
    };
    ways.to_victim(table, way_at(lowest_index), lowest_index)
}
