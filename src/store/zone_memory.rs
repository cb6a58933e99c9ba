//! `ZoneMemory`: a zone's limiter and ban tables, together with the mapping that they borrow.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use super::id_prefixes::{IdPrefix, IdPrefixes};
use super::layout::{BanSections, Format, Layout, MemoryPrefix};
use super::mapping::Mapping;
use super::persistent_clock::PersistentClock;
use super::system_host::{LostRow, RowsHost};
use crate::limiter::RuleKind;
use crate::limiter::bans::{BanLayout, BanTables};
use crate::limiter::billing::{Rows, RowsLayout, RowsParts};
use crate::limiter::{HolderRegistry, Limiter, Secret, Table, TableParts};

pub struct ZoneMemory {
    /// Borrows from the mappings. Accessors limit the lifetime to that of `&self`.
    views: MemoryViews<'static>,
    layout: Layout,
    mapping: Mapping,
    /// Holds the ban tables of a format 1 state file, which has no section for them.
    _bans_mapping: Option<Mapping>,
    /// The rows' cache of fingerprints, which is not worth storing in a state file.
    hints_mapping: Option<Mapping>,
    rows_host: Arc<RowsHost>,
}

struct MemoryViews<'m> {
    limiter: Limiter<'m>,
    holders: Option<&'m HolderRegistry>,
    bans: BanTables<'m>,
    rows: Option<Rows<'m>>,
    prefix: &'m MemoryPrefix,
}

impl ZoneMemory {
    /// Creates an empty zone of about `size_bytes` in anonymous memory, with a random secret.
    pub fn new(kind: RuleKind, size_bytes: usize) -> io::Result<Self> {
        Self::with_secret(Layout::new(kind, size_bytes), Self::generate_secret()?)
    }

    pub fn with_secret(layout: Layout, secret: Secret) -> io::Result<Self> {
        Self::from_mapping(
            Mapping::map_anonymous(layout.size_bytes())?,
            layout,
            secret,
            None,
        )
    }

    pub fn generate_secret() -> io::Result<Secret> {
        let random_word = || getrandom::u64().map_err(|error| io::Error::other(error.to_string()));
        Ok(Secret([random_word()?, random_word()?]))
    }

    /// `file` is the state file that `mapping` writes to, if any.
    pub(super) fn from_mapping(
        mapping: Mapping,
        layout: Layout,
        secret: Secret,
        file: Option<&File>,
    ) -> io::Result<Self> {
        let sections = layout.compute_sections();
        let (bans, separate_bans_mapping) = match sections.bans {
            Some(bans) => (bans, None),
            None => {
                let mut size_bytes = 0;
                let bans =
                    BanSections::allocate(&mut size_bytes, BanLayout::new(layout.size_bytes()));
                (bans, Some(Mapping::map_anonymous(size_bytes)?))
            }
        };
        let bans_mapping = separate_bans_mapping.as_ref().unwrap_or(&mapping);
        let prefix = &sections.prefix.get_slice(&mapping)[0];
        let table = Table::new(TableParts {
            tags: sections.tags.get_slice(&mapping),
            headers: sections.headers.get_slice(&mapping),
            rings: sections.rings.get_slice(&mapping),
            counters: &prefix.counters,
            dense_set_count: layout.dense_set_count(),
        });
        let rows_host = Arc::new(RowsHost {
            layout,
            file: (file
                .filter(|_| sections.rows.is_some())
                .map(File::try_clone))
            .transpose()?,
            losses: Mutex::default(),
        });
        let map_hints =
            |rows: RowsLayout| Mapping::map_anonymous(rows.hint_count() * size_of::<u32>());
        let hints_mapping = layout.rows_layout().map(map_hints).transpose()?;
        let rows = match (&sections.rows, &hints_mapping, layout.kind) {
            (Some(rows), Some(hints), RuleKind::Calendar { unit }) => Some(Rows::new(RowsParts {
                layout: rows.layout,
                unit,
                secret,
                header: &rows.header.get_slice(&mapping)[0],
                buckets: rows.buckets.get_slice(&mapping),
                hints: hints.get_slice(0, rows.layout.hint_count()),
                hot: rows.hot.get_slice(&mapping),
                cold: rows.cold.get_slice(&mapping),
                replication: rows.replication.get_slice(&mapping),
                host: &*rows_host,
            })),
            _ => None,
        };
        if let Some(rows) = rows.filter(|rows| rows.store_id() == 0) {
            rows.set_store_id(Self::generate_secret()?.0[0].max(1));
        }
        let holders = sections.holders.get_slice(&mapping).first();
        if matches!(layout.format, Format::V3(_)) {
            holders.inspect(|holders| holders.enable_entry_bound());
        }
        let views = MemoryViews {
            rows,
            limiter: Limiter::new(secret, table, sections.direct_words.get_slice(&mapping)),
            holders,
            bans: BanTables::new(
                bans.entries.get_slice(bans_mapping),
                bans.words.get_slice(bans_mapping),
                bans.layout,
                &super::SystemLockHost,
            ),
            prefix,
        };
        Ok(Self {
            // SAFETY: the views point into mapped pages and `rows_host`, which do not move and
            // stay until `self` is dropped. Each accessor shortens the lifetime again.
            views: unsafe { std::mem::transmute::<MemoryViews<'_>, MemoryViews<'static>>(views) },
            layout,
            mapping,
            _bans_mapping: separate_bans_mapping,
            hints_mapping,
            rows_host,
        })
    }

    #[inline]
    pub fn limiter(&self) -> &Limiter<'_> {
        &self.views.limiter
    }

    /// Returns the holder registry. Only concurrency zones have one.
    #[inline]
    pub fn holders(&self) -> Option<&HolderRegistry> {
        self.views.holders
    }

    #[inline]
    pub fn bans(&self) -> &BanTables<'_> {
        &self.views.bans
    }

    /// Returns the rows. Only billing zones have them.
    #[inline]
    pub fn rows(&self) -> Option<&Rows<'_>> {
        self.views.rows.as_ref()
    }

    /// Returns the protected rows that this process has evicted since the last call.
    pub fn take_losses(&self) -> Vec<LostRow> {
        (self.rows_host.losses.lock()).map_or(Vec::new(), |mut losses| std::mem::take(&mut losses))
    }

    #[inline]
    pub fn layout(&self) -> Layout {
        self.layout
    }

    pub fn read_id_prefixes(&self) -> IdPrefixes {
        IdPrefixes::read(self.get_id_prefix_words())
    }

    /// Initializes the id prefixes of new memory, which is copied from `source` if there is one.
    pub(super) fn write_id_prefixes(&self, current: Option<IdPrefix>, source: Option<&Self>) {
        let prefixes = match source {
            Some(source) => source.read_id_prefixes().with_current(current),
            None => IdPrefixes {
                current,
                former: Vec::new(),
            },
        };
        if prefixes != IdPrefixes::default() {
            prefixes.write(self.get_id_prefix_words());
        }
    }

    fn get_id_prefix_words(&self) -> &[AtomicU64] {
        (self.layout.compute_sections().id_prefixes).get_slice(&self.mapping)
    }

    pub(super) fn clock(&self) -> &PersistentClock {
        &self.views.prefix.clock
    }

    /// Zeroes the zone for every process, and frees its pages.
    pub(super) fn discard(&self) {
        self.mapping.discard();
        self.hints_mapping.iter().for_each(Mapping::discard);
    }
}
