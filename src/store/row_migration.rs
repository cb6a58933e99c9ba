//! Copies a billing zone into new memory, and then adds what old workers charge to the old memory.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::shared::{Shared, SharedWords};
use super::system_host::SystemLockHost;
use super::zone_memory::ZoneMemory;
use crate::limiter::billing::{IMAGE_WORDS, Row, Rows};
use crate::limiter::{Calendar, Fingerprint, Lock, Millis, Rule};

/// The rows of a zone's memory, or its usage table if it has state file format 2.
pub(super) struct RowSource<'m> {
    memory: &'m ZoneMemory,
    calendar: &'m Calendar,
}

/// The state of each source row when it was last merged.
pub(super) struct RowBaseline {
    /// The change token of each row, and then the image of each.
    words: SharedWords,
    max_row_count: usize,
    /// Makes each change be merged by one process, in order.
    lock: Shared<Lock>,
}

impl RowBaseline {
    pub fn new(source: &ZoneMemory) -> io::Result<Self> {
        let max_row_count = (source.layout().rows_layout())
            .map_or_else(|| source.limiter().capacity(), |layout| layout.row_count());
        Ok(Self {
            words: SharedWords::new(max_row_count * (1 + IMAGE_WORDS))?,
            max_row_count,
            lock: Shared::new()?,
        })
    }

    pub fn discard(&self) {
        self.words.discard();
    }

    fn get_image(&self, index: usize) -> &[AtomicU64; IMAGE_WORDS] {
        &self.words[self.max_row_count..].as_chunks().0[index]
    }
}

pub(super) fn count_source_rows(memory: &ZoneMemory) -> usize {
    (memory.rows()).map_or_else(|| memory.limiter().capacity(), Rows::row_count)
}

impl<'m> RowSource<'m> {
    pub fn new(memory: &'m ZoneMemory, rule: &'m Rule) -> Self {
        let calendar = rule.expect_calendar();
        Self { memory, calendar }
    }

    /// Copies all rows into the unused `target`. `baseline` is needed if the source is in use.
    pub fn copy_into(&self, target: &Rows, baseline: Option<&RowBaseline>, now: Millis) {
        self.memory
            .rows()
            .inspect(|source| target.copy_header(source));
        match baseline {
            Some(baseline) => {
                self.memory.rows().inspect(|source| source.stop_transfers());
                let indices = 0..count_source_rows(self.memory);
                self.merge_changes(target, baseline, indices, now, || false);
            }
            None => {
                let indices = 0..count_source_rows(self.memory);
                (indices.filter_map(|index| self.read_row(index))).for_each(|(row, _, label)| {
                    target.merge_row(row.id, [&Row::default(), &row], &label, now);
                })
            }
        }
    }

    /// Adds to `target` what the rows at `indices` have gained since `baseline` was updated.
    /// Returns early if `is_cancelled()`.
    pub fn merge_changes(
        &self,
        target: &Rows,
        baseline: &RowBaseline,
        indices: Range<usize>,
        now: Millis,
        is_cancelled: impl Fn() -> bool,
    ) {
        let is_changed =
            |&index: &usize| baseline.words[index].load(Relaxed) != self.get_change_token(index);
        for index in indices.filter(is_changed) {
            let _guard = baseline.lock.acquire(&SystemLockHost);
            let (token, image) = (self.get_change_token(index), baseline.get_image(index));
            let before = Row::from_image(&image.each_ref().map(|word| word.load(Relaxed)));
            let source_row = self.read_row(index);
            if is_cancelled() {
                return;
            }
            if let Some((after, fingerprint, label)) = source_row {
                (image.iter().zip(after.encode()))
                    .for_each(|(word, value)| word.store(value, Relaxed));
                let is_same_row = (before.id, before.serial) == (after.id, after.serial);
                let before = if is_same_row { before } else { Row::default() };
                // The key's usage may already have been transferred to another id.
                let id = fingerprint.and_then(|fingerprint| target.find_id(fingerprint));
                target.merge_row(id.unwrap_or(after.id), [&before, &after], &label, now);
            }
            baseline.words[index].store(token, Relaxed);
        }
    }

    fn get_change_token(&self, index: usize) -> u64 {
        match self.memory.rows() {
            Some(rows) => rows.get_change_token(index),
            None => self.memory.limiter().get_change_token(index),
        }
    }

    fn read_row(&self, index: usize) -> Option<(Row, Option<Fingerprint>, String)> {
        if let Some(rows) = self.memory.rows() {
            return rows.read_stored(index);
        }
        let (row, fingerprint) = self
            .memory
            .limiter()
            .read_calendar_row(index, self.calendar)?;
        Some((row, Some(fingerprint), String::new()))
    }
}
