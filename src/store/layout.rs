//! The offset and size of each section of a zone's memory. A state file has the same layout.

use std::marker::PhantomData;
use std::mem::offset_of;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, AtomicU64};

use portable_atomic::AtomicU128;

use super::mapping::Mapping;
use super::persistent_clock::PersistentClock;
use crate::limiter::bans::BanLayout;
use crate::limiter::billing::{ColdRow, HotRow, ReplicationRow, RowsHeader, RowsLayout};
use crate::limiter::{HolderRegistry, Ring, RuleKind, SetTags, TableCounters, WAYS};
use crate::shareable::Shareable;

/// 8,192 keys, whose headers occupy 128 KB.
const MAX_DENSE_SETS: usize = 512;
/// Main sets per dense set. The dense region is kept small because no key is evicted from it.
const SETS_PER_DENSE_SET: usize = 16;
const DIRECT_WORDS: usize = 512;
const ID_PREFIX_WORDS: usize = 256;

crate::shared_struct! {
    /// The first 512 bytes of a zone's memory.
    pub(super) struct MemoryPrefix {
        file_header: [AtomicU64; 16],
        pub clock: PersistentClock,
        padding: [AtomicU64; 12],
        pub counters: TableCounters,
    }
}

// These offsets and sizes are part of the state file format.
const _: () =
    assert!(offset_of!(MemoryPrefix, clock) == 128 && offset_of!(MemoryPrefix, counters) == 256);
const _: () = assert!(size_of::<MemoryPrefix>() == 512);
const _: () = assert!(size_of::<HotRow>() == 64 && size_of::<ColdRow>() == 208);
const _: () = assert!(size_of::<ReplicationRow>() == 240 && size_of::<RowsHeader>() == 8320);

/// The parameters that determine a zone's memory layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub kind: RuleKind,
    pub set_count: usize,
    pub(super) format: Format,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Format {
    /// Has no dense region, direct words or ban tables.
    V1,
    V2(Regions),
    /// Adds the id prefixes and the rows of a billing zone.
    V3(Regions),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Regions {
    pub dense_set_count: usize,
    pub bans: BanLayout,
}

impl Format {
    pub fn regions(self) -> Option<Regions> {
        match self {
            Self::V1 => None,
            Self::V2(regions) | Self::V3(regions) => Some(regions),
        }
    }
}

/// The sections of a zone, in address order.
pub(super) struct Sections {
    pub prefix: Section<MemoryPrefix>,
    pub holders: Section<HolderRegistry>,
    pub headers: Section<AtomicU128>,
    pub rings: Section<Ring>,
    pub tags: Section<SetTags>,
    pub direct_words: Section<AtomicU128>,
    pub bans: Option<BanSections>,
    pub id_prefixes: Section<AtomicU64>,
    pub rows: Option<RowSections>,
    end: usize,
}

pub(super) struct RowSections {
    pub layout: RowsLayout,
    pub header: Section<RowsHeader>,
    pub buckets: Section<AtomicU32>,
    pub hot: Section<HotRow>,
    pub cold: Section<ColdRow>,
    pub replication: Section<ReplicationRow>,
}

pub(super) struct BanSections {
    pub layout: BanLayout,
    pub entries: Section<AtomicU128>,
    pub words: Section<AtomicU64>,
}

/// The offset and length of an array in a mapping.
pub(super) struct Section<T> {
    offset: usize,
    count: usize,
    element: PhantomData<T>,
}

impl<T: Shareable> Section<T> {
    /// Allocates `count` elements at the first multiple of `alignment` at or after `end`, and
    /// advances `end` past them.
    fn allocate(end: &mut usize, alignment: usize, count: usize) -> Self {
        let offset = end.next_multiple_of(if count > 0 {
            alignment
        } else {
            align_of::<T>()
        });
        *end = offset + count * size_of::<T>();
        Self {
            offset,
            count,
            element: PhantomData,
        }
    }

    /// Returns the byte offsets of the elements at `indices`, clamped to `self.count`.
    pub fn get_byte_range(&self, indices: Range<usize>) -> Range<usize> {
        let to_offset = |index: usize| self.offset + index.min(self.count) * size_of::<T>();
        to_offset(indices.start)..to_offset(indices.end)
    }

    pub fn get_slice<'m>(&self, mapping: &'m Mapping) -> &'m [T] {
        mapping.get_slice(self.offset, self.count)
    }
}

impl BanSections {
    pub fn allocate(end: &mut usize, layout: BanLayout) -> Self {
        Self {
            layout,
            entries: Section::allocate(end, 64, layout.entry_count()),
            words: Section::allocate(end, 64, layout.word_count()),
        }
    }
}

impl RowSections {
    fn allocate(end: &mut usize, layout: RowsLayout) -> Self {
        Self {
            layout,
            header: Section::allocate(end, 64, 1),
            buckets: Section::allocate(end, 64, layout.bucket_count()),
            hot: Section::allocate(end, 64, layout.row_count()),
            cold: Section::allocate(end, 64, layout.row_count()),
            replication: Section::allocate(end, 64, layout.row_count()),
        }
    }
}

impl Layout {
    /// Creates a layout whose main region has as many sets as fit in `size_bytes`.
    pub fn new(kind: RuleKind, size_bytes: usize) -> Self {
        let set_bytes = WAYS * size_of::<AtomicU128>()
            + rings_per_set(kind) * size_of::<Ring>()
            + size_of::<SetTags>();
        let main_set_count = (size_bytes / set_bytes).max(1);
        let dense_sets = (main_set_count / SETS_PER_DENSE_SET).min(MAX_DENSE_SETS);
        let format = Format::V3(Regions {
            dense_set_count: dense_sets,
            bans: BanLayout::new(size_bytes),
        });
        Self {
            kind,
            set_count: dense_sets + main_set_count,
            format,
        }
    }

    pub fn size_bytes(&self) -> usize {
        self.compute_sections().end
    }

    /// The number of dense sets in the table.
    pub(super) fn dense_set_count(&self) -> usize {
        let regions = self
            .format
            .regions()
            .filter(|_| self.rows_layout().is_none());
        regions.map_or(0, |regions| regions.dense_set_count)
    }

    /// A billing zone retains as many keys as its table had ways in format 2.
    pub(super) fn rows_layout(&self) -> Option<RowsLayout> {
        let capacity = self.set_count * WAYS;
        matches!(
            (self.format, self.kind),
            (Format::V3(_), RuleKind::Calendar { .. })
        )
        .then_some(RowsLayout { capacity })
    }

    pub(super) fn compute_sections(&self) -> Sections {
        let bans = self.format.regions().map(|regions| regions.bans);
        let direct_word_count = match self.kind {
            RuleKind::Slots | RuleKind::Window { .. } if bans.is_some() => DIRECT_WORDS,
            _ => 0,
        };
        let id_prefix_word_count = match self.format {
            Format::V1 | Format::V2(_) => 0,
            Format::V3(_) => ID_PREFIX_WORDS,
        };
        // A zone with rows uses its table only to compute fingerprints.
        let set_count = self.rows_layout().map_or(self.set_count, |_| 1);
        let end = &mut 0;
        Sections {
            prefix: Section::allocate(end, 8, 1),
            holders: Section::allocate(end, 8, usize::from(self.kind == RuleKind::Slots)),
            headers: Section::allocate(end, 256, set_count * WAYS),
            rings: Section::allocate(end, 16, set_count * rings_per_set(self.kind)),
            tags: Section::allocate(end, 16, set_count),
            direct_words: Section::allocate(end, 64, direct_word_count),
            bans: bans.map(|layout| BanSections::allocate(end, layout)),
            id_prefixes: Section::allocate(end, 8, id_prefix_word_count),
            rows: (self.rows_layout()).map(|layout| RowSections::allocate(end, layout)),
            end: *end,
        }
    }
}

fn rings_per_set(kind: RuleKind) -> usize {
    match kind {
        RuleKind::Window { .. } => WAYS,
        RuleKind::Bucket | RuleKind::Slots | RuleKind::Calendar { .. } => 0,
    }
}
