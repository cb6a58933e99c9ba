//! The index from an id to its row, and the allocation and eviction of rows.
//!
//! The index is a chained hash table. Each step of an insertion is one atomic write, in an order
//! that leaves at most an empty row behind if the process is killed: vacate the victim, unlink it,
//! write the new row, link it.

use std::cmp::Reverse;
use std::iter::successors;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::journal::{LabelWords, LockedRow};
use super::row::Row;
use super::rows::Rows;
use crate::limiter::atomics::{AtomicU32, AtomicU64};
use crate::limiter::key::{Fingerprint, GOLDEN_RATIO};
use crate::limiter::time::Millis;

/// Bounds the walk of a corrupt chain. The mean length is at most about 2.
const MAX_CHAIN_LEN: usize = 256;
/// The number of rows that an insertion checks for expiry. The scan must outrun the zone's growth.
const EXPIRY_SCAN_LEN: usize = 4;
/// The victim is one of this many rows that are not retained.
const CANDIDATE_COUNT: usize = 32;
/// Where most rows are retained, a sample of this size suffices once it has two candidates.
const SAMPLE_SIZE: usize = 128;
/// In a full zone 1 row in 3 is not retained, so this many contain one with certainty.
const MAX_SAMPLE_SIZE: usize = 2048;

/// Rows are evicted in ascending order.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct EvictionRank {
    is_retained: bool,
    /// The key had a successful response, but the zone was too full to retain it.
    has_success: bool,
    used: u64,
    has_refusal: bool,
}

#[derive(Clone, Copy, Default)]
struct Candidate {
    index: usize,
    /// The number of rows that were created after it.
    age: Reverse<u32>,
    rank: EvictionRank,
}

/// Adds 1 to a `counter` that only the owner of the index lock writes. Returns its old value.
fn increment(counter: &AtomicU64) -> u64 {
    let value = counter.load(Relaxed);
    counter.store(value.wrapping_add(1), Relaxed);
    value
}

impl Rows<'_> {
    /// Takes no index lock, so it may miss a row while another row of its bucket is evicted.
    pub(super) fn try_lock_by_id(&self, id: u128) -> Option<LockedRow<'_>> {
        let mut chain = self.iter_chain(id);
        let index = chain.find(|&index| {
            let hot_row = &self.hot[index];
            hot_row.load_id() == id && hot_row.is_occupied()
        })?;
        Some(self.lock_row(index)).filter(|locked| locked.has_id(id))
    }

    pub(super) fn lock_by_id(&self, id: u128) -> Option<LockedRow<'_>> {
        self.try_lock_by_id(id).or_else(|| {
            let _guard = self.header.index_lock.acquire(self.lock_host);
            self.try_lock_by_id(id)
        })
    }

    /// Returns the id of a row from its high 64 bits, which must not be 0.
    pub fn find_id_by_prefix(&self, high_bits: u64) -> Option<u128> {
        let _guard = self.header.index_lock.acquire(self.lock_host);
        let rows = (self.iter_chain(u128::from(high_bits) << 64)).map(|index| &self.hot[index]);
        let mut ids = rows
            .filter(|hot_row| hot_row.is_occupied())
            .map(|hot_row| hot_row.load_id());
        ids.find(|id| (id >> 64) as u64 == high_bits)
    }

    pub(super) fn lock_or_create(&self, id: u128, now: Millis) -> LockedRow<'_> {
        self.try_lock_by_id(id).unwrap_or_else(|| {
            let _guard = self.header.index_lock.acquire(self.lock_host);
            (self.try_lock_by_id(id)).unwrap_or_else(|| self.create_row(id, now))
        })
    }

    /// Rebuilds all that is derived from the rows, which a power failure may have left
    /// inconsistent. No other process may be using the memory.
    pub fn recover(&self) {
        let header = self.header;
        header.index_lock.clear();
        header.warned_at.store(0, Relaxed);
        header.has_successor.store(0, Relaxed);
        header.stripes.iter().for_each(|stripe| stripe.lock.clear());
        (header.retention_counts.as_flattened().iter()).for_each(|word| word.store(0, Relaxed));
        for index in 0..self.row_count() {
            self.get_bucket(self.lock_row(index).read().id)
                .store(0, Relaxed);
        }
        for index in 0..self.row_count() {
            let row = self.lock_row(index).read();
            if row.has_period() {
                self.link_row(index, row.id);
                self.count_retention(0, row.retained_until);
            }
        }
    }

    fn get_bucket(&self, id: u128) -> &AtomicU32 {
        // The secret prevents clients from choosing keys that share a bucket.
        let half = Some((id >> 64) as u64)
            .filter(|&high| high != 0)
            .unwrap_or(id as u64);
        let hash = self.secret.compute_fingerprint(&half.to_le_bytes());
        &self.buckets[hash.to_index(self.buckets.len())]
    }

    fn iter_chain(&self, id: u128) -> impl Iterator<Item = usize> {
        let to_index = |link: u64| {
            (link as usize)
                .checked_sub(1)
                .filter(|&index| index < self.row_count())
        };
        let first = to_index(self.get_bucket(id).load(Acquire).into());
        successors(first, move |&index| {
            to_index(self.cold[index].next.load(Acquire))
        })
        .take(MAX_CHAIN_LEN)
    }

    fn link_row(&self, index: usize, id: u128) {
        let bucket = self.get_bucket(id);
        (self.cold[index].next).store(bucket.load(Relaxed).into(), Release);
        bucket.store(index as u32 + 1, Release);
    }

    fn unlink_row(&self, index: usize, id: u128) {
        let (link, next) = (index as u64 + 1, self.cold[index].next.load(Relaxed));
        let bucket = self.get_bucket(id);
        let mut links = self.iter_chain(id).map(|other| &self.cold[other].next);
        if u64::from(bucket.load(Relaxed)) == link {
            bucket.store(next as u32, Release);
        } else if let Some(predecessor) = links.find(|other| other.load(Relaxed) == link) {
            predecessor.store(next, Release);
        }
    }

    /// The caller must hold the index lock.
    fn create_row(&self, id: u128, now: Millis) -> LockedRow<'_> {
        let locked = loop {
            if let Some(locked) = self.try_allocate_row(now) {
                break locked;
            }
        };
        let serial = increment(&self.header.creation_count).wrapping_add(1) as u32;
        locked.write_label(LabelWords::default());
        locked.write(|row| {
            *row = Row {
                serial,
                ..Row::new(id)
            }
        });
        self.link_row(locked.index, id);
        locked
    }

    /// Returns a vacant row that is in no chain, or `None` if the victim has just been retained.
    fn try_allocate_row(&self, now: Millis) -> Option<LockedRow<'_>> {
        let row_count = self.row_count();
        // Reusing an expired row keeps the memory proportional to the keys of two periods.
        for _ in 0..EXPIRY_SCAN_LEN.min(row_count) {
            let index = self.header.expiry_cursor.load(Relaxed) as usize % row_count;
            (self.header.expiry_cursor).store(index as u64 + 1, Relaxed);
            if self.peek_summary(index).end + self.unit.max_length() <= now {
                let locked = self.lock_row(index);
                if self.try_vacate_row(&locked, now, |row| self.is_expired(row, now)) {
                    return Some(locked);
                }
            }
        }
        if row_count < self.hot.len() && self.host.allocate_row(row_count) || row_count == 0 {
            self.header.row_count.store(row_count as u64 + 1, Release);
            return Some(self.lock_row(row_count));
        }
        let victim = self.select_victim(now);
        let may_evict = |row: &Row| row.retained_until <= now || victim.rank.is_retained;
        Some(self.lock_row(victim.index))
            .filter(|locked| self.try_vacate_row(locked, now, may_evict))
    }

    /// As in the usage table, the victim has the lowest usage among the older half of the
    /// candidates. It is retained only if the disk is full, so that the spare rows do not exist.
    fn select_victim(&self, now: Millis) -> Candidate {
        let (mut candidates, mut count) = ([Candidate::default(); CANDIDATE_COUNT], 0);
        for sample_size in 1..=MAX_SAMPLE_SIZE {
            let hash = increment(&self.header.eviction_cursor).wrapping_mul(GOLDEN_RATIO);
            let index = Fingerprint::from_hash(hash).to_index(self.row_count());
            candidates[count] = self.read_candidate(index, now);
            count += usize::from(!candidates[count].rank.is_retained);
            if count == CANDIDATE_COUNT || sample_size >= SAMPLE_SIZE && count >= 2 {
                break;
            }
        }
        let candidates = &mut candidates[..count.max(1)];
        let older_count = candidates.len().div_ceil(2);
        candidates.select_nth_unstable_by_key(older_count - 1, |candidate| candidate.age);
        let older_half = candidates[..older_count].iter();
        let victim = older_half.min_by_key(|candidate| (candidate.rank, candidate.age));
        *victim.expect("there is a candidate")
    }

    fn read_candidate(&self, index: usize, now: Millis) -> Candidate {
        let (serial, retained_until) = self.cold[index].load_serial_and_retention();
        let summary = self.peek_summary(index);
        let is_running = now < summary.end;
        Candidate {
            index,
            age: Reverse((self.header.creation_count.load(Relaxed) as u32).wrapping_sub(serial)),
            rank: EvictionRank {
                is_retained: now < retained_until,
                has_success: summary.has_success,
                used: if is_running { summary.used } else { 0 },
                has_refusal: is_running && summary.has_refusal,
            },
        }
    }

    /// Returns whether `row` has neither a current nor a previous period at `now`.
    fn is_expired(&self, row: &Row, now: Millis) -> bool {
        !row.has_period()
            || row.current.end + self.unit.max_length() <= now && !row.is_protected(now)
    }

    fn try_vacate_row(
        &self,
        locked: &LockedRow,
        now: Millis,
        may_evict: impl Fn(&Row) -> bool,
    ) -> bool {
        if !may_evict(&locked.read()) {
            return false;
        }
        self.remove_hint(locked.index);
        let victim = locked.write(|row| {
            let vacant = Row {
                id: row.id,
                ..Row::default()
            };
            std::mem::replace(row, vacant)
        });
        self.unlink_row(locked.index, victim.id);
        if now < victim.current.end && victim.current.used() > 0 {
            increment(&self.header.live_evictions);
        }
        if victim.is_protected(now) && !victim.is_hidden {
            increment(&self.header.loss_count);
            self.host.report_loss(&victim, &locked.read_label());
        }
        true
    }
}
