//! The layout of a row in shared memory. It is part of the state file format.

use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};

use super::row::{MAX_CREDIT, PeriodUsage, Plan, Row};
use crate::limiter::atomics::{AtomicU64, AtomicU128};
use crate::limiter::calendar::Calendar;
use crate::limiter::permits::Permits;
use crate::limiter::time::{MINUTE, Millis};

const BODY_WORDS: usize = 17;
pub(super) const LABEL_WORDS: usize = 8;
/// The id, and the body.
pub const IMAGE_WORDS: usize = 2 + BODY_WORDS;
pub(super) type RowImage = [u64; IMAGE_WORDS];

const MINUTE_BITS: u32 = 27;
const PLAN_BITS: u32 = 41;
const ANCHOR_BITS: u32 = 5;
const PERMIT_BITS: u32 = 48;
pub(super) const TRANSFER_ID_BITS: u32 = 28;

/// The cache line that a request reads. `summary` is derived from the `ColdRow`.
#[derive(Default)]
#[repr(C)]
pub struct HotRow {
    pub(super) counters: AtomicU128,
    id: [AtomicU64; 2],
    /// The key's fingerprint, or 0 if it is unknown. It is 0 whenever `id` changes.
    pub(super) fingerprint: AtomicU64,
    summary: [AtomicU64; 3],
}

#[derive(Default)]
#[repr(C)]
pub struct ColdRow {
    /// 1 + the index of the next row in the same bucket of the id index, or 0.
    pub(super) next: AtomicU64,
    body: [AtomicU64; BODY_WORDS],
    /// UTF-8, padded with zeros.
    pub(super) label: [AtomicU64; LABEL_WORDS],
}

/// `Row::replication` and each `PeriodUsage::sync`. While they are all 0, as in a local zone, this
/// memory is not accessed.
#[derive(Default)]
#[repr(C)]
pub struct ReplicationRow {
    row: [AtomicU64; 14],
    periods: [[AtomicU64; 8]; 2],
}

pub(super) struct RowMemory<'m> {
    pub hot: &'m HotRow,
    pub cold: &'m ColdRow,
    pub replication: &'m ReplicationRow,
}

fn store_words(words: &[AtomicU64], values: &[u64]) {
    (words.iter().zip(values)).for_each(|(word, &value)| word.store(value, Release));
}

fn load_words<const N: usize>(words: &[AtomicU64; N]) -> [u64; N] {
    words.each_ref().map(|word| word.load(Acquire))
}

fn has_replication(image: &RowImage) -> bool {
    image[3] >> 63 != 0
}

impl ColdRow {
    /// Returns `Row::serial` and `Row::retained_until`. It needs no lock.
    pub(super) fn load_serial_and_retention(&self) -> (u32, Millis) {
        let [serial, retained_until] = unpack(self.body[0].load(Acquire), [32, 32]);
        (serial as u32, retained_until * MINUTE)
    }
}

impl ReplicationRow {
    pub(super) fn store(&self, row: &Row, image: &RowImage) {
        if has_replication(image) {
            store_words(&self.row, &row.replication);
            store_words(&self.periods[0], &row.current.sync);
            store_words(&self.periods[1], &row.previous.sync);
        }
    }
}

/// Appends bit fields to a word, from the low bits up. A value is truncated to its width.
fn pack<const N: usize>(fields: [(u64, u32); N]) -> u64 {
    let append = |word: u64, &(value, bits): &(u64, u32)| word << bits | value & ((1 << bits) - 1);
    fields.iter().rev().fold(0, append)
}

#[inline(always)]
fn unpack<const N: usize>(mut word: u64, widths: [u32; N]) -> [u64; N] {
    widths.map(|bits| {
        let value = word & ((1 << bits) - 1);
        word >>= bits;
        value
    })
}

/// The word that commits every change of a row.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Counters {
    /// Each locked write increments it.
    pub version: u64,
    /// A locked write is in progress, so no charge may be added to this word.
    pub is_frozen: bool,
    pub end_minutes: u64,
    /// Additions to `current.charged` and `current.refunded` since the last locked write.
    pub charged: Permits,
    pub refunded: Permits,
}

impl Counters {
    const DELTA_BITS: u32 = 36;
    const VERSION_BITS: u32 = 28;
    pub const MAX_DELTA: Permits = (1 << Self::DELTA_BITS) - 1;
    pub const FROZEN_FLAG: u128 = 1 << 127;
    pub const ONE_CHARGED: u128 = 1;
    pub const ONE_REFUNDED: u128 = 1 << 64;

    #[inline(always)]
    pub fn decode(word: u128) -> Self {
        let [charged, version] = unpack(word as u64, [Self::DELTA_BITS, Self::VERSION_BITS]);
        let [refunded, end_minutes] = unpack((word >> 64) as u64, [Self::DELTA_BITS, MINUTE_BITS]);
        Self {
            version,
            is_frozen: word >= Self::FROZEN_FLAG,
            end_minutes,
            charged,
            refunded,
        }
    }

    /// Returns an unfrozen word with no additions.
    pub fn encode(version: u64, end: Millis) -> u128 {
        let low = pack([(0, Self::DELTA_BITS), (version, Self::VERSION_BITS)]);
        let high = pack([(0, Self::DELTA_BITS), (end / MINUTE, MINUTE_BITS)]);
        u128::from(high) << 64 | u128::from(low)
    }
}

impl Plan {
    #[inline(always)]
    pub fn encode(self) -> u64 {
        match self {
            Self::Unknown => 0,
            Self::Unlimited => 1,
            Self::Limit(limit) => limit.min(Calendar::MAX_LIMIT) + 2,
        }
    }

    #[inline(always)]
    pub fn decode(code: u64) -> Self {
        match code {
            0 => Self::Unknown,
            1 => Self::Unlimited,
            code => Self::Limit(code - 2),
        }
    }
}

/// The part of a row's current period that can be read without a lock. The period may have ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Summary {
    pub end: Millis,
    pub used: Permits,
    pub credit: Permits,
    pub notified: u8,
    pub anchor: u8,
    pub(super) plan_code: u64,
    pub(super) has_success: bool,
    pub(super) has_refusal: bool,
    pub(super) serial: u16,
    pub(super) reset_count: u16,
}

impl Summary {
    pub fn plan(&self) -> Plan {
        Plan::decode(self.plan_code)
    }
}

impl HotRow {
    const OCCUPIED: u64 = 1 << 63;

    #[inline(always)]
    pub(super) fn load_id(&self) -> u128 {
        u128::from(self.id[1].load(Acquire)) << 64 | u128::from(self.id[0].load(Acquire))
    }

    pub(super) fn is_occupied(&self) -> bool {
        self.summary[0].load(Acquire) >= Self::OCCUPIED
    }

    /// The result is consistent only if the row still has the version of `counters` afterwards.
    #[inline(always)]
    pub(super) fn load_summary(&self, counters: Counters) -> Summary {
        let [terms, usage, credit] = load_words(&self.summary);
        let [plan_code, anchor, notified, has_success, has_refusal] =
            unpack(terms, [PLAN_BITS, ANCHOR_BITS, 8, 1, 1]);
        let [used, serial] = unpack(usage, [PERMIT_BITS, 16]);
        let [credit, reset_count] = unpack(credit, [PERMIT_BITS, 16]);
        Summary {
            end: counters.end_minutes * MINUTE,
            used: (used + counters.charged).saturating_sub(counters.refunded),
            credit,
            notified: notified as u8,
            anchor: anchor as u8,
            plan_code,
            has_success: has_success != 0,
            has_refusal: has_refusal != 0,
            serial: serial as u16,
            reset_count: reset_count as u16,
        }
    }
}

impl RowMemory<'_> {
    /// Reads the whole row. The caller must hold its lock.
    pub fn load_row(&self, counters: Counters) -> Row {
        let mut image = [0; IMAGE_WORDS];
        image[..2].copy_from_slice(&load_words(&self.hot.id));
        image[2..].copy_from_slice(&load_words(&self.cold.body));
        let mut row = Row::decode(&image, self.replication);
        row.current.charged = row.current.charged.saturating_add(counters.charged);
        row.current.refunded = row.current.refunded.saturating_add(counters.refunded);
        row
    }

    /// Overwrites the frozen row with `row`, which `image` encodes, and unfreezes it.
    pub fn store_row(&self, row: &Row, image: &RowImage, version: u64) {
        let period = &row.current;
        let terms = pack([
            (period.plan.encode(), PLAN_BITS),
            (row.anchor.into(), ANCHOR_BITS),
            (period.notified.into(), 8),
            (period.has_success.into(), 1),
            (period.has_refusal.into(), 1),
        ]);
        let credit = period.credit.min(MAX_CREDIT);
        let summary = [
            terms | (u64::from(row.is_occupied) * HotRow::OCCUPIED),
            pack([(period.used(), PERMIT_BITS), (row.serial.into(), 16)]),
            pack([(credit, PERMIT_BITS), (period.reset_count.into(), 16)]),
        ];
        store_words(&self.hot.id, &image[..2]);
        store_words(&self.cold.body, &image[2..]);
        self.replication.store(row, image);
        store_words(&self.hot.summary, &summary);
        (self.hot.counters).store(Counters::encode(version + 1, period.end), SeqCst);
    }
}

impl PeriodUsage {
    fn encode(&self) -> [u64; 7] {
        [
            pack([(self.start / MINUTE, 32), (self.end / MINUTE, MINUTE_BITS)]),
            pack([
                (self.plan.encode(), PLAN_BITS),
                (self.reset_count.into(), 16),
                (self.has_success.into(), 1),
                (self.has_refusal.into(), 1),
            ]),
            pack([
                (self.credit.min(MAX_CREDIT), PERMIT_BITS),
                (self.notified.into(), 8),
            ]),
            self.generation,
            self.charged,
            self.refunded,
            self.remote,
        ]
    }

    fn decode(words: &[u64]) -> Self {
        let [start, end] = unpack(words[0], [32, MINUTE_BITS]);
        let [plan_code, reset_count, has_success, has_refusal] =
            unpack(words[1], [PLAN_BITS, 16, 1, 1]);
        let [credit, notified] = unpack(words[2], [PERMIT_BITS, 8]);
        Self {
            start: start * MINUTE,
            end: end * MINUTE,
            plan: Plan::decode(plan_code),
            generation: words[3],
            charged: words[4],
            refunded: words[5],
            remote: words[6],
            sync: [0; 8],
            credit,
            notified: notified as u8,
            has_success: has_success != 0,
            has_refusal: has_refusal != 0,
            reset_count: reset_count as u16,
        }
    }
}

impl Row {
    /// Encodes all fields except those of a [`ReplicationRow`].
    pub fn encode(&self) -> RowImage {
        let words = [
            &self.replication[..],
            &self.current.sync,
            &self.previous.sync,
        ];
        let has_replication = words.into_iter().flatten().any(|&word| word != 0);
        let mut image = [0; IMAGE_WORDS];
        image[..5].copy_from_slice(&[
            self.id as u64,
            (self.id >> 64) as u64,
            pack([(self.serial.into(), 32), (self.retained_until / MINUTE, 32)]),
            pack([
                (self.early_end / MINUTE, MINUTE_BITS),
                (self.anchor.into(), ANCHOR_BITS),
                (self.is_occupied.into(), 1),
                (self.is_hidden.into(), 1),
                (self.is_transferred.into(), 1),
                (self.last_transfer_id.into(), TRANSFER_ID_BITS),
                (has_replication.into(), 1),
            ]),
            self.last_credit_id,
        ]);
        image[5..12].copy_from_slice(&self.current.encode());
        image[12..].copy_from_slice(&self.previous.encode());
        image
    }

    pub(super) fn decode(image: &RowImage, replication: &ReplicationRow) -> Self {
        let mut row = Self::from_image(image);
        if has_replication(image) {
            row.replication = load_words(&replication.row);
            [row.current.sync, row.previous.sync] = replication.periods.each_ref().map(load_words);
        }
        row
    }

    /// The inverse of [`Self::encode`].
    pub fn from_image(image: &RowImage) -> Self {
        let [serial, retained_until] = unpack(image[2], [32, 32]);
        let [
            early_end,
            anchor,
            is_occupied,
            is_hidden,
            is_transferred,
            last_transfer_id,
        ] = unpack(
            image[3],
            [MINUTE_BITS, ANCHOR_BITS, 1, 1, 1, TRANSFER_ID_BITS],
        );
        Self {
            id: u128::from(image[1]) << 64 | u128::from(image[0]),
            serial: serial as u32,
            anchor: anchor as u8,
            is_hidden: is_hidden != 0,
            current: PeriodUsage::decode(&image[5..12]),
            previous: PeriodUsage::decode(&image[12..]),
            replication: [0; 14],
            is_transferred: is_transferred != 0,
            is_occupied: is_occupied != 0,
            retained_until: retained_until * MINUTE,
            early_end: early_end * MINUTE,
            last_credit_id: image[4],
            last_transfer_id: last_transfer_id as u32,
        }
    }
}
