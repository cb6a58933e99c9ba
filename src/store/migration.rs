//! Merges the usage that old workers charge to a zone's previous memory after a reload has copied
//! it.
//!
//! Old workers admit requests briefly after the reload, and settle them until they end. New workers
//! compare `source` with `baseline`, the values already copied, and add the difference.

use std::cell::Cell;
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use super::backing::Backing;
use super::persistent_clock::Clocks;
use super::row_migration::{RowBaseline, RowSource, count_source_rows};
use super::shared::Shared;
use super::zone_memory::ZoneMemory;
use crate::limiter::{Millis, Rule, RuleKind, SECOND};

/// About 1 ms of work, which covers an entire 16m quota zone.
const SETS_PER_TICK: usize = 1 << 14;

/// The time within which every old worker has run a tick, which registers its process id.
const REGISTRATION_GRACE_MS: Millis = 2 * SECOND;

/// About 1 ms of work.
const ROWS_PER_TICK: usize = 1 << 16;

/// The values of the source that are already merged.
enum Baseline {
    Table(Box<ZoneMemory>),
    Rows(RowBaseline),
}

pub(super) struct Migration {
    source: Rc<Backing>,
    baseline: Baseline,
    created_at: Millis,
    /// Nonzero once `source` can no longer change.
    is_finished: Shared<AtomicU32>,
    /// This process's position in its scan of `source`: `(next_set, is_final_scan)`.
    scan_cursor: Cell<(usize, bool)>,
}

impl Migration {
    pub fn new(source: Rc<Backing>, clocks: Clocks) -> io::Result<Self> {
        let (layout, secret) = (source.memory.layout(), source.memory.limiter().secret());
        Ok(Self {
            baseline: match layout.kind {
                RuleKind::Calendar { .. } => Baseline::Rows(RowBaseline::new(&source.memory)?),
                _ => Baseline::Table(ZoneMemory::with_secret(layout, secret)?.into()),
            },
            source,
            created_at: clocks.monotonic,
            is_finished: Shared::new()?,
            scan_cursor: Cell::default(),
        })
    }

    /// Fills the unused `target` from `source`. `migration` is needed if `source` is still in use.
    pub fn copy_usage(
        migration: Option<&Self>,
        [source, target]: [&ZoneMemory; 2],
        rule: &Rule,
        now: Millis,
    ) {
        let (table_baseline, row_baseline) = match migration.map(|migration| &migration.baseline) {
            Some(Baseline::Table(memory)) => (Some(memory.limiter()), None),
            Some(Baseline::Rows(baseline)) => (None, Some(baseline)),
            None => (None, None),
        };
        if let Some(rows) = target.rows() {
            RowSource::new(source, rule).copy_into(rows, row_baseline, now);
        } else if target.holders().is_none() {
            (target.limiter()).copy_from(source.limiter(), table_baseline, rule, now);
        }
    }

    /// Returns the number of sets or rows in the source, and how many of them one tick merges.
    fn get_scan_bounds(&self) -> (usize, usize) {
        match &self.baseline {
            Baseline::Table(memory) => (memory.limiter().set_count(), SETS_PER_TICK),
            Baseline::Rows(_) => (count_source_rows(&self.source.memory), ROWS_PER_TICK),
        }
    }

    /// Merges the next `SETS_PER_TICK` sets or `ROWS_PER_TICK` rows into `target`. Frees `source` after a complete scan
    /// that started with no live process using it.
    pub fn merge_next_sets(
        &self,
        target: &Backing,
        rule: &Rule,
        clocks: Clocks,
        is_alive: impl Fn(u32) -> bool,
    ) {
        if self.is_finished() {
            return;
        }
        let (first_set, mut is_final_scan) = self.scan_cursor.get();
        if first_set == 0 {
            is_final_scan = clocks.monotonic >= self.created_at + REGISTRATION_GRACE_MS
                && !self.source.has_live_processes(is_alive);
        }
        let (set_count, step) = self.get_scan_bounds();
        let end_set = set_count.min(first_set + step);
        self.merge_sets(target, first_set..end_set, rule, clocks);
        self.scan_cursor
            .set((end_set % set_count.max(1), is_final_scan));
        if is_final_scan && end_set == set_count {
            // The master keeps its mappings until the next reload, so the pages must be freed
            // explicitly.
            self.is_finished.store(1, SeqCst);
            match &self.baseline {
                Baseline::Table(memory) => memory.discard(),
                Baseline::Rows(baseline) => baseline.discard(),
            }
            if self.source.is_unlinked() {
                self.source.memory.discard();
            }
        }
    }

    /// Merges all sets into `target`. Returns whether `source` may still change.
    pub fn merge_all(
        &self,
        target: &Backing,
        rule: &Rule,
        clocks: Clocks,
        is_alive: impl Fn(u32) -> bool,
    ) -> bool {
        if self.is_finished() {
            return false;
        }
        let has_live_processes = self.source.has_live_processes(is_alive);
        self.merge_sets(target, 0..self.get_scan_bounds().0, rule, clocks);
        has_live_processes
    }

    fn merge_sets(&self, target: &Backing, sets: Range<usize>, rule: &Rule, clocks: Clocks) {
        let (source, now) = (&self.source.memory, target.now(clocks));
        let is_cancelled = || self.is_finished();
        match (&self.baseline, target.memory.rows()) {
            (Baseline::Rows(baseline), Some(rows)) => {
                RowSource::new(source, rule).merge_changes(rows, baseline, sets, now, is_cancelled);
            }
            (Baseline::Table(baseline), _) => {
                let tables = (source.limiter(), baseline.limiter());
                (target.memory.limiter()).merge_changes(tables, sets, rule, now, is_cancelled);
            }
            (Baseline::Rows(_), None) => unreachable!("the new memory of a billing zone has rows"),
        }
    }

    pub fn is_finished(&self) -> bool {
        self.is_finished.load(SeqCst) != 0
    }
}
