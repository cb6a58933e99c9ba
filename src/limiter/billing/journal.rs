//! Locked reads and writes of a whole row.
//!
//! A writer freezes the row's counters, writes the new row to its stripe's journal, marks the
//! journal with the frozen version, and copies it into the row. The next owner of the lock repeats
//! the copy if the row is still frozen at that version. A row that is frozen with no marked journal
//! is intact, and its next write unfreezes it.

use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};

use super::encoding::{Counters, IMAGE_WORDS, LABEL_WORDS, ReplicationRow, RowMemory};
use super::row::Row;
use super::rows::Rows;
use crate::limiter::atomics::AtomicU64;
use crate::limiter::lock::{Lock, LockGuard};

/// The lock and the journal of every row whose index has one remainder.
#[derive(Default)]
#[repr(C)]
pub(super) struct Stripe {
    pub lock: Lock,
    /// `version << 32 | (1 + index)` while `image` is being copied into a row. Otherwise 0.
    target: AtomicU64,
    image: [AtomicU64; IMAGE_WORDS],
    replication_image: ReplicationRow,
    padding: [AtomicU64; 5],
}

pub(super) struct LockedRow<'r> {
    rows: &'r Rows<'r>,
    stripe: &'r Stripe,
    guard: LockGuard<'r>,
    pub index: usize,
    memory: RowMemory<'r>,
}

pub(super) type LabelWords = [u64; LABEL_WORDS];

/// Truncates `label` to 64 bytes. It ends at its first zero byte.
pub(super) fn encode_label(label: &[u8]) -> LabelWords {
    let mut bytes = [[0; 8]; LABEL_WORDS];
    let length = label.len().min(8 * LABEL_WORDS);
    bytes.as_flattened_mut()[..length].copy_from_slice(&label[..length]);
    bytes.map(u64::from_le_bytes)
}

impl Rows<'_> {
    pub(super) fn lock_row(&self, index: usize) -> LockedRow<'_> {
        let stripe = &self.header.stripes[index % self.header.stripes.len()];
        let guard = stripe.lock.acquire(self.lock_host);
        if stripe.target.load(Acquire) != 0 {
            self.replay_journal(stripe);
        }
        LockedRow {
            rows: self,
            stripe,
            guard,
            index,
            memory: self.get_row_memory(index),
        }
    }

    fn get_row_memory(&self, index: usize) -> RowMemory<'_> {
        RowMemory {
            hot: &self.hot[index],
            cold: &self.cold[index],
            replication: &self.replication[index],
        }
    }

    #[cold]
    fn replay_journal(&self, stripe: &Stripe) {
        let target = stripe.target.load(Acquire);
        let (version, index) = (target >> 32, (target as u32).wrapping_sub(1) as usize);
        if index < self.row_count() {
            let counters = Counters::decode(self.hot[index].counters.load(SeqCst));
            if counters.is_frozen && counters.version == version {
                let image = stripe.image.each_ref().map(|word| word.load(Acquire));
                let row = Row::decode(&image, &stripe.replication_image);
                self.get_row_memory(index).store_row(&row, &image, version);
            }
        }
        stripe.target.store(0, Release);
    }
}

impl LockedRow<'_> {
    pub fn has_id(&self, id: u128) -> bool {
        self.memory.hot.is_occupied() && self.memory.hot.load_id() == id
    }

    pub fn read(&self) -> Row {
        let counters = Counters::decode(self.memory.hot.counters.load(SeqCst));
        self.memory.load_row(counters)
    }

    /// Calls `modify` on the row, and stores the result atomically.
    pub fn write<R>(&self, modify: impl FnOnce(&mut Row) -> R) -> R {
        let counters = Counters::decode(
            self.memory
                .hot
                .counters
                .fetch_or(Counters::FROZEN_FLAG, SeqCst),
        );
        let mut row = self.memory.load_row(counters);
        let was_retained_until = row.retained_until;
        let result = modify(&mut row);
        if self.guard.is_held() {
            let (stripe, image) = (self.stripe, row.encode());
            (stripe.image.iter().zip(image)).for_each(|(word, value)| word.store(value, Release));
            stripe.replication_image.store(&row, &image);
            (stripe.target).store(counters.version << 32 | (self.index as u64 + 1), Release);
            self.memory.store_row(&row, &image, counters.version);
            stripe.target.store(0, Release);
            (self.rows).count_retention(was_retained_until, row.retained_until);
        }
        result
    }

    /// Returns the label as UTF-8 of at most 64 bytes.
    pub fn read_label(&self) -> String {
        let words =
            (self.memory.cold.label.each_ref()).map(|word| word.load(Acquire).to_le_bytes());
        let bytes = words.as_flattened();
        let length = bytes.iter().take_while(|&&byte| byte != 0).count();
        let mut label = String::from_utf8_lossy(&bytes[..length]).into_owned();
        if length == bytes.len() {
            // A character that was cut at the limit is dropped.
            label.truncate(label.strip_suffix('\u{fffd}').unwrap_or(&label).len());
        }
        label.truncate(label.floor_char_boundary(bytes.len()));
        label
    }

    /// The first word is 0 until the others are written, so a killed writer leaves no label.
    /// Returns whether the label has changed.
    pub fn write_label(&self, label: LabelWords) -> bool {
        let words = &self.memory.cold.label;
        let is_changed = words.each_ref().map(|word| word.load(Acquire)) != label;
        if is_changed {
            words[0].store(0, Release);
            (words.iter().zip(label).rev()).for_each(|(word, value)| word.store(value, Release));
        }
        is_changed
    }
}
