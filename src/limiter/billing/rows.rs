//! `Rows`: the memory of a billing zone, and the operations on a row by its id.

use std::hash::Hasher;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use siphasher::sip128::{Hasher128, SipHasher13};

use super::charging::RowKey;
use super::encoding::{ColdRow, HotRow, ReplicationRow};
use super::hints::compute_table_len;
use super::journal::{Stripe, encode_label};
use super::retention::RetentionCounts;
use super::row::{MAX_CREDIT, PeriodUsage, Row};
use crate::limiter::atomics::{AtomicU32, AtomicU64};
use crate::limiter::calendar::{Calendar, CalendarUnit};
use crate::limiter::key::Secret;
use crate::limiter::lock::{Lock, LockHost};
use crate::limiter::permits::Permits;
use crate::limiter::time::Millis;

/// The services of the operating system that the rows need.
pub trait Host: Sync {
    fn lock_host(&self) -> &dyn LockHost;

    /// Makes the row at `index` writable. Rows are requested in order. Returns false if there is
    /// no space.
    fn allocate_row(&self, index: usize) -> bool;

    /// Reports that `row`, which has had a successful response, was evicted.
    fn report_loss(&self, row: &Row, label: &str);
}

/// The lengths of the arrays of a zone that holds at least `capacity` keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowsLayout {
    pub capacity: usize,
}

impl RowsLayout {
    /// Returns `capacity + ceil(capacity / 16)`.
    pub fn row_count(self) -> usize {
        (self.capacity + self.capacity.div_ceil(16)).min(u32::MAX as usize - 1)
    }

    /// Two thirds of the rows can be retained. The rest keep limiting new keys in a full zone.
    pub fn max_retained_count(self) -> usize {
        2 * self.row_count() / 3
    }

    pub fn bucket_count(self) -> usize {
        self.capacity.div_ceil(2)
    }

    pub fn hint_count(self) -> usize {
        2 * compute_table_len(self.row_count())
    }
}

#[derive(Default)]
#[repr(C)]
pub struct RowsHeader {
    /// The rows below this index are in use, or once were. Every request reads this cache line.
    pub(super) row_count: AtomicU64,
    pub(super) store_id: AtomicU64,
    read_mostly_padding: [AtomicU64; 6],
    /// Protects the id index, `row_count` and the three words below. Acquire it before a stripe.
    pub(super) index_lock: Lock,
    pub(super) creation_count: AtomicU64,
    pub(super) expiry_cursor: AtomicU64,
    pub(super) eviction_cursor: AtomicU64,
    pub(super) live_evictions: AtomicU64,
    pub(super) loss_count: AtomicU64,
    /// The time of the last warning that the zone is filling up.
    pub(super) warned_at: AtomicU64,
    /// Nonzero once a reload has copied these rows into other memory.
    pub(super) has_successor: AtomicU64,
    pub(super) stripes: [Stripe; 16],
    pub(super) retention_counts: RetentionCounts,
}

/// The memory of a zone's rows, with the lengths that `layout` gives. All-zero memory is empty.
pub struct RowsParts<'m> {
    pub layout: RowsLayout,
    pub unit: CalendarUnit,
    pub secret: Secret,
    pub header: &'m RowsHeader,
    pub buckets: &'m [AtomicU32],
    pub hints: &'m [AtomicU32],
    pub hot: &'m [HotRow],
    pub cold: &'m [ColdRow],
    pub replication: &'m [ReplicationRow],
    pub host: &'m dyn Host,
}

/// Any number of processes may use the rows concurrently. A method that takes a `calendar` first
/// advances the row to `now`, with the row's own anchor if `calendar` has none.
#[derive(Clone, Copy)]
pub struct Rows<'m> {
    pub(super) header: &'m RowsHeader,
    pub(super) hints: &'m [AtomicU32],
    pub(super) hot: &'m [HotRow],
    pub(super) hint_index_mask: u32,
    pub(super) cold: &'m [ColdRow],
    pub(super) replication: &'m [ReplicationRow],
    pub(super) lock_host: &'m dyn LockHost,
    pub(super) buckets: &'m [AtomicU32],
    pub(super) host: &'m dyn Host,
    pub(super) secret: Secret,
    pub(super) unit: CalendarUnit,
    capacity: usize,
}

impl<'m> Rows<'m> {
    pub fn new(parts: RowsParts<'m>) -> Self {
        let row_count = parts.layout.row_count();
        assert!(parts.hot.len() == row_count && parts.cold.len() == row_count);
        assert!(parts.hints.len() == parts.layout.hint_count() && !parts.buckets.is_empty());
        Self {
            header: parts.header,
            hints: parts.hints,
            hot: parts.hot,
            hint_index_mask: u32::MAX >> (row_count as u32 + 1).leading_zeros(),
            cold: parts.cold,
            replication: parts.replication,
            lock_host: parts.host.lock_host(),
            buckets: parts.buckets,
            host: parts.host,
            secret: parts.secret,
            unit: parts.unit,
            capacity: parts.layout.max_retained_count(),
        }
    }

    /// The number of keys that can be retained.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// The bound of the row indices. It never decreases, and a key keeps its index until evicted.
    #[inline(always)]
    pub fn row_count(&self) -> usize {
        (self.header.row_count.load(Acquire) as usize).min(self.hot.len())
    }

    /// A random number that is kept exactly as long as the rows are.
    pub fn store_id(&self) -> u64 {
        self.header.store_id.load(Relaxed)
    }

    pub fn set_store_id(&self, store_id: u64) {
        self.header.store_id.store(store_id, Relaxed);
    }

    /// Returns a copy of the row. Its `previous` is empty unless it directly precedes `current`.
    pub fn get(&self, id: u128, calendar: &Calendar, now: Millis) -> Option<Row> {
        prepare_snapshot(self.lock_by_id(id)?.read(), calendar, now)
    }

    /// Like [`Self::get`], for an `index` below [`Self::row_count`].
    pub fn get_at(&self, index: usize, calendar: &Calendar, now: Millis) -> Option<Row> {
        let row = (index < self.row_count()).then(|| self.lock_row(index).read())?;
        prepare_snapshot(row, calendar, now)
    }

    /// Calls `modify` on the row of `id`, which is created if necessary. The change is atomic.
    /// `modify` runs under a lock, so it must not use the rows.
    pub fn update<R>(
        &self,
        id: u128,
        calendar: &Calendar,
        now: Millis,
        modify: impl FnOnce(&mut Row) -> R,
    ) -> R {
        self.lock_or_create(id, now).write(|row| {
            row.advance(calendar, now);
            modify(row)
        })
    }

    /// Caches `key.id` for [`Self::find_id`], if the key has a row.
    pub fn cache_id(&self, key: RowKey) {
        if let Some(locked) = self.try_lock_by_id(key.id) {
            self.insert_hint(key.fingerprint, locked.index);
        }
    }

    pub fn get_label(&self, id: u128) -> String {
        (self.lock_by_id(id)).map_or_else(String::new, |locked| locked.read_label())
    }

    pub fn get_label_at(&self, index: usize) -> String {
        match index < self.row_count() {
            true => self.lock_row(index).read_label(),
            false => String::new(),
        }
    }

    /// Stores the first 64 bytes of `label`, if it is not empty and `id` has a row. Returns whether
    /// the label has changed.
    pub fn set_label(&self, id: u128, label: impl AsRef<[u8]>) -> bool {
        let label = Some(encode_label(label.as_ref())).filter(|words| words[0] != 0);
        (label.and_then(|label| Some(self.lock_by_id(id)?.write_label(label)))).unwrap_or(false)
    }

    /// Like [`Self::set_label`], but takes no lock if the label is unchanged.
    pub fn refresh_label(&self, key: RowKey, label: &[u8]) -> bool {
        let hot = self.find_hinted_row(key.fingerprint);
        let is_unchanged = |index: usize| {
            let mut words = self.cold[index].label.iter().zip(encode_label(label));
            words.all(|(word, expected)| word.load(Relaxed) == expected)
        };
        !(hot.and_then(|hot| self.hot.element_offset(hot))).is_some_and(is_unchanged)
            && self.set_label(key.id, label)
    }

    /// Sets the usage of the current period in a new generation. Returns the row.
    pub fn set_usage(&self, id: u128, used: Permits, calendar: &Calendar, now: Millis) -> Row {
        self.update(id, calendar, now, |row| {
            row.set_usage(used, now, self.store_id());
            if used > 0 {
                self.retain_row(row, calendar, now);
            }
            *row
        })
    }

    /// Adds `amount` to the credit of the current period. Returns false, and adds nothing, if
    /// `idempotency_key` was used for `id` in this period or the previous one.
    ///
    /// The row stores the hash of its last idempotency key, in the same write as the credit. Before
    /// the next credit replaces that hash, it is saved as a hidden row.
    pub fn add_credit(
        &self,
        id: u128,
        amount: Permits,
        idempotency_key: &[u8],
        calendar: &Calendar,
        now: Millis,
    ) -> bool {
        let credit_id = compute_credit_id(idempotency_key);
        loop {
            let row = self.get(id, calendar, now).unwrap_or_default();
            if self.has_credit(id, credit_id, calendar, now) {
                return false;
            }
            if row.last_credit_id != 0 {
                self.store_credit_id(id, row.last_credit_id, calendar, now);
            }
            let try_add = |latest: &mut Row| {
                let is_unchanged = latest.last_credit_id == row.last_credit_id;
                if is_unchanged {
                    let credit = latest.current.credit.saturating_add(amount).min(MAX_CREDIT);
                    (latest.current.credit, latest.last_credit_id) = (credit, credit_id);
                    self.retain_row(latest, calendar, now);
                }
                is_unchanged
            };
            if self.update(id, calendar, now, try_add) {
                return true;
            }
        }
    }

    /// Whether this node knows that `id` has got the credit with `credit_id`.
    pub fn has_credit(&self, id: u128, credit_id: u64, calendar: &Calendar, now: Millis) -> bool {
        let read_row = |id| self.get(id, calendar, now);
        read_row(id).is_some_and(|row| row.last_credit_id == credit_id)
            || read_row(compute_marker_id(id, credit_id)).is_some_and(|row| row.is_protected(now))
    }

    /// Stores `credit_id` as a hidden row, for the current period of `id` and the next.
    pub fn store_credit_id(&self, id: u128, credit_id: u64, calendar: &Calendar, now: Millis) {
        let row = self.get(id, calendar, now).unwrap_or_default();
        let calendar = &row.resolve_anchor(calendar);
        self.update(compute_marker_id(id, credit_id), calendar, now, |marker| {
            marker.is_hidden = true;
            self.retain_row(marker, calendar, now);
        });
    }
}

/// Never returns 0, which stands for no credit.
pub fn compute_credit_id(idempotency_key: &[u8]) -> u64 {
    SipHasher13::new().hash(idempotency_key).h1.max(1)
}

fn compute_marker_id(id: u128, credit_id: u64) -> u128 {
    let mut hasher = SipHasher13::new();
    hasher.write(&id.to_le_bytes());
    hasher.write(&credit_id.to_le_bytes());
    hasher.finish128().as_u128()
}

fn prepare_snapshot(mut row: Row, calendar: &Calendar, now: Millis) -> Option<Row> {
    if !row.has_period() {
        return None;
    }
    row.advance(calendar, now);
    row.is_hidden |= row.is_transferred && !row.has_balance();
    if row.previous.end != row.current.start {
        row.previous = PeriodUsage::default();
    }
    Some(row)
}
