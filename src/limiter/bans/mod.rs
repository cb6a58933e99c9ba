//! A zone's bans and overrides. They are stored separately from its usage table, so that a flood of
//! keys cannot evict them.

mod entry;
mod expiring_table;
mod packed_entry;
#[cfg(test)]
mod tests;

use std::sync::atomic::AtomicU64;

use portable_atomic::AtomicU128;

pub use entry::{BanEntry, MAX_TTL, TOMBSTONE_TTL, WriteContext};
pub use expiring_table::{ExpiringTable, TableFull};

use super::key::Fingerprint;
use super::key_name::KeyName;
use super::lock::LockHost;
use super::permits::Permits;
use super::tags::WAYS;
use super::time::Millis;

/// The sizes of the ban table and the override table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BanLayout {
    /// The number of sets in the ban table.
    pub set_counts: usize,
    /// False in a state file of format 2, which stores no versions.
    pub has_revisions: bool,
}

impl BanLayout {
    const MIN_SETS: usize = 64;
    /// At this average load, one of a key's two candidate sets practically always has a free way.
    const ENTRIES_PER_SET: usize = WAYS * 3 / 4;

    pub fn new(zone_bytes: usize) -> Self {
        Self {
            set_counts: (zone_bytes / 1024).max(Self::MIN_SETS),
            has_revisions: true,
        }
    }

    /// The number of bans that fit without eviction.
    pub fn ban_capacity(self) -> usize {
        self.set_counts * Self::ENTRIES_PER_SET
    }

    pub fn override_capacity(self) -> usize {
        self.override_set_count() * Self::ENTRIES_PER_SET
    }

    /// The length of the `entries` argument of [`BanTables::new`].
    pub fn entry_count(self) -> usize {
        (self.set_counts + self.override_set_count()) * WAYS
    }

    /// The length of the `words` argument of [`BanTables::new`].
    pub fn word_count(self) -> usize {
        ExpiringTable::word_count(self.set_counts, self.has_revisions)
            + ExpiringTable::word_count(self.override_set_count(), self.has_revisions)
    }

    pub fn size_bytes(self) -> usize {
        self.entry_count() * size_of::<AtomicU128>() + self.word_count() * size_of::<AtomicU64>()
    }

    fn override_set_count(self) -> usize {
        (self.set_counts / 8).max(Self::MIN_SETS)
    }
}

/// The `ban=` and `ban_max=` parameters. A ban lasts `min(first * 2^repeats, max)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BanPolicy {
    pub initial_duration: Millis,
    pub max_duration: Millis,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ban {
    pub ttl_ms: Millis,
    pub cause: BanCause,
    /// The time after the ban's expiry during which the key's usage still exceeds its limit. 0 if
    /// unknown.
    pub wait_after_ms: Millis,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BanCause {
    /// Created through the API. It is never evicted.
    Manual,
    /// Created by `ban=`. `repeats` is the number of consecutive bans before this one.
    Automatic { repeats: u8 },
}

impl Ban {
    /// The encoded value is `wait_after_ms / WAIT_UNIT_MS << WAIT_SHIFT | MANUAL_FLAG | repeats`.
    const MANUAL_FLAG: u64 = 1 << u8::BITS;
    const WAIT_SHIFT: u32 = u8::BITS + 1;
    const WAIT_UNIT_MS: Millis = 20;

    pub fn manual(ttl_ms: Millis) -> Self {
        Self {
            ttl_ms,
            cause: BanCause::Manual,
            wait_after_ms: 0,
        }
    }

    /// Packs `cause` and `wait_after_ms` into the value of a [`BanEntry`].
    pub fn to_bits(self) -> u64 {
        let cause_bits = match self.cause {
            BanCause::Manual => Self::MANUAL_FLAG,
            BanCause::Automatic { repeats } => repeats.into(),
        };
        let wait_units = self.wait_after_ms.min(MAX_TTL).div_ceil(Self::WAIT_UNIT_MS);
        wait_units << Self::WAIT_SHIFT | cause_bits
    }

    #[inline]
    pub fn from_bits(bits: u64, ttl_ms: Millis) -> Self {
        Self {
            ttl_ms,
            cause: match bits & Self::MANUAL_FLAG {
                0 => BanCause::Automatic {
                    repeats: bits as u8,
                },
                _ => BanCause::Manual,
            },
            wait_after_ms: (bits >> Self::WAIT_SHIFT) * Self::WAIT_UNIT_MS,
        }
    }
}

/// A limit that replaces a key's configured limit until it expires.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Override {
    pub ttl_ms: Millis,
    pub limit: Permits,
}

impl Override {
    #[inline]
    fn from_bits(limit: u64, ttl_ms: Millis) -> Self {
        Self { ttl_ms, limit }
    }
}

/// One row of a paginated listing.
#[derive(Debug, PartialEq, Eq)]
pub struct ListedEntry<T> {
    /// The pagination cursor: a listing from this position starts with this row.
    pub position: usize,
    pub name: KeyName,
    pub item: T,
}

/// The ban and override tables, which any number of processes may use concurrently. All-zero memory
/// is empty, and corrupt memory causes no panic or infinite loop.
#[derive(Clone, Copy)]
pub struct BanTables<'m> {
    pub bans: ExpiringTable<'m>,
    pub overrides: ExpiringTable<'m>,
}

impl<'m> BanTables<'m> {
    pub fn new(
        entries: &'m [AtomicU128],
        words: &'m [AtomicU64],
        layout: BanLayout,
        lock_host: &'m (dyn LockHost + Sync),
    ) -> Self {
        let entries = entries.split_at(layout.set_counts * WAYS);
        let words = words.split_at(ExpiringTable::word_count(
            layout.set_counts,
            layout.has_revisions,
        ));
        Self {
            bans: ExpiringTable::new(entries.0, words.0, lock_host, |value| {
                value & Ban::MANUAL_FLAG == 0
            }),
            overrides: ExpiringTable::new(entries.1, words.1, lock_host, |_| false),
        }
    }

    /// Returns false only if no key has an active ban or override at `now`.
    #[inline(always)]
    pub fn may_apply(&self, now: Millis) -> bool {
        self.bans.may_have_active(now) | self.overrides.may_have_active(now)
    }

    #[inline(always)]
    pub fn get_ban(&self, key: Fingerprint, now: Millis) -> Option<Ban> {
        let (bits, ttl_ms) = self.bans.get_active(key, now)?;
        Some(Ban::from_bits(bits, ttl_ms))
    }

    #[inline(always)]
    pub fn get_override(&self, key: Fingerprint, now: Millis) -> Option<Override> {
        let (bits, ttl_ms) = self.overrides.get_active(key, now)?;
        Some(Override::from_bits(bits, ttl_ms))
    }

    /// Bans `key` after a refusal with `wait_ms`. Returns `None` if `key` is already banned or the
    /// table is full.
    pub fn ban_after_refusal(
        &self,
        key: Fingerprint,
        policy: BanPolicy,
        wait_ms: Millis,
        name: &KeyName,
        context: WriteContext,
    ) -> Option<Ban> {
        let compute_next_ban = |previous: Option<BanEntry>| {
            let is_recent = |entry: &BanEntry| entry.ttl_ms >= -(policy.max_duration as i64);
            let repeats = match previous.filter(is_recent) {
                Some(entry) if entry.is_active() => return None,
                Some(entry) if entry.is_automatic => (entry.value as u8).saturating_add(1),
                _ => 0,
            };
            let factor = 2u64.saturating_pow(repeats.into());
            let ttl_ms = (policy.initial_duration.saturating_mul(factor))
                .min(policy.max_duration)
                .min(MAX_TTL);
            let ban = Ban {
                ttl_ms,
                wait_after_ms: wait_ms.saturating_sub(ttl_ms),
                cause: BanCause::Automatic { repeats },
            };
            // A node that starts later needs the expired ban to double the duration of the next.
            let can_grow = policy.max_duration > policy.initial_duration;
            let entry = BanEntry {
                value: ban.to_bits(),
                ttl_ms: ttl_ms as i64,
                is_automatic: true,
                retention_ms: ttl_ms + if can_grow { policy.max_duration } else { 0 },
                ..BanEntry::default()
            };
            Some(entry.supersede(previous, context))
        };
        let entry = (self.bans.update(key, name, context.now, compute_next_ban)).ok()??;
        Some(Ban::from_bits(entry.value, entry.ttl_ms as Millis))
    }

    /// Replaces any ban of `key` by a manual one. A `ttl_ms` of 0 lifts the ban, and resets
    /// `repeats`. Returns whether a ban was active.
    pub fn set_ban(
        &self,
        key: Fingerprint,
        ttl_ms: Millis,
        name: &KeyName,
        context: WriteContext,
    ) -> Result<bool, TableFull> {
        write_manual_entry(&self.bans, key, (Ban::MANUAL_FLAG, ttl_ms), name, context)
    }

    /// Replaces the override of `key`. A `ttl_ms` of 0 ends it. Returns whether one was active.
    pub fn set_override(
        &self,
        key: Fingerprint,
        Override { ttl_ms, limit }: Override,
        name: &KeyName,
        context: WriteContext,
    ) -> Result<bool, TableFull> {
        write_manual_entry(&self.overrides, key, (limit, ttl_ms), name, context)
    }

    /// Returns whether `key` has a manual change that Redis has not confirmed.
    pub fn has_pending_change(&self, key: Fingerprint, now: Millis) -> bool {
        let entries = [&self.bans, &self.overrides].map(|table| table.get(key, now));
        entries.iter().flatten().any(BanEntry::is_pending)
    }

    /// Returns a value that identifies the tables' memory among the processes of one nginx.
    pub fn get_address(&self) -> usize {
        self.bans.get_address()
    }

    /// Sets `name` on the ban and override of `key`. Labels come from requests, so entries created
    /// through the API have none at first.
    pub fn set_name(&self, key: Fingerprint, name: &KeyName) {
        self.bans.set_name(key, name);
        self.overrides.set_name(key, name);
    }

    pub fn get_name(&self, key: Fingerprint) -> Option<KeyName> {
        let names = [&self.bans, &self.overrides].map(|table| table.get_name(key));
        names
            .into_iter()
            .flatten()
            .max_by_key(|name| name.label().len())
    }

    /// Lists the active bans, starting at `position`.
    pub fn list_bans(
        &self,
        position: usize,
        now: Millis,
    ) -> impl Iterator<Item = ListedEntry<Ban>> {
        list_active(&self.bans, position, now, Ban::from_bits)
    }

    /// Lists the active overrides, starting at `position`.
    pub fn list_overrides(
        &self,
        position: usize,
        now: Millis,
    ) -> impl Iterator<Item = ListedEntry<Override>> {
        list_active(&self.overrides, position, now, Override::from_bits)
    }

    pub fn count_bans(&self, now: Millis) -> usize {
        count_active(&self.bans, now)
    }

    pub fn count_overrides(&self, now: Millis) -> usize {
        count_active(&self.overrides, now)
    }

    /// Copies `source` into these empty tables. Returns the number of manual bans and overrides
    /// that did not fit.
    pub fn copy_from(&self, source: &BanTables, now: Millis) -> usize {
        self.bans.copy_from(&source.bans, now) + self.overrides.copy_from(&source.overrides, now)
    }
}

fn write_manual_entry(
    table: &ExpiringTable,
    key: Fingerprint,
    (value, ttl_ms): (u64, Millis),
    name: &KeyName,
    context: WriteContext,
) -> Result<bool, TableFull> {
    let (ttl_ms, mut was_active) = (ttl_ms.min(MAX_TTL), false);
    let entry = BanEntry {
        value,
        ttl_ms: if ttl_ms > 0 {
            ttl_ms as i64
        } else {
            TOMBSTONE_TTL
        },
        retention_ms: ttl_ms,
        ..BanEntry::default()
    };
    table.update(key, name, context.now, |previous| {
        was_active = previous.is_some_and(|previous| previous.is_active());
        // Another node may have an entry that this one lacks.
        let is_needed = entry.is_active() || previous.is_some() || context.is_replicated;
        is_needed.then(|| entry.supersede(previous, context))
    })?;
    Ok(was_active)
}

fn list_active<T>(
    table: &ExpiringTable,
    position: usize,
    now: Millis,
    decode: fn(u64, Millis) -> T,
) -> impl Iterator<Item = ListedEntry<T>> {
    let active_entries = table
        .iter(position, now)
        .filter(|(.., entry)| entry.is_active());
    active_entries.filter_map(move |(position, key, entry)| {
        Some(ListedEntry {
            position,
            name: table.get_name(key)?,
            item: decode(entry.value, entry.ttl_ms as Millis),
        })
    })
}

fn count_active(table: &ExpiringTable, now: Millis) -> usize {
    match table.may_have_active(now) {
        true => table
            .iter(0, now)
            .filter(|(.., entry)| entry.is_active())
            .count(),
        false => 0,
    }
}
