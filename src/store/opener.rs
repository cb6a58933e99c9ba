//! Reuses, opens or creates the memory of each zone in a configuration.

use std::cell::OnceCell;
use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

use super::backing::Backing;
use super::id_prefixes::IdPrefix;
use super::layout::{Format, Layout};
use super::mapping::Mapping;
use super::migration::Migration;
use super::persistent_clock::Clocks;
use super::state_file::{
    self, FileId, Header, StateFileError, TempFile, compute_digest, get_file_id, with_suffix,
};
use super::storage::{DestructiveEdit, PendingActivation, Storage, StorageError};
use super::zone_memory::ZoneMemory;
use crate::limiter::billing::RowsLayout;
use crate::limiter::{HolderRegistry, Millis, RuleKind, Secret};

/// Every state file that this process has opened. Its old workers may still hold a lock on one.
static USED_FILES: Mutex<BTreeSet<FileId>> = Mutex::new(BTreeSet::new());

/// The access that a process has to state files.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StateFileAccess {
    /// Do not open them, as for `nginx -s`.
    Ignore,
    /// Validate them without writing, as for `nginx -t`.
    Inspect,
    /// Open them for reading and writing.
    Own,
    /// Like `Own`, but share them with the parent nginx of a binary upgrade.
    Inherit,
}

/// The storage parameters of one configured zone.
pub struct StorageSpec<'source> {
    /// The key expression as written in the configuration, such as `$http_x_api_key`.
    pub key: &'source str,
    pub kind: RuleKind,
    pub size_bytes: usize,
    pub path: Option<&'source Path>,
    /// `None` if the zone's ids are fingerprints, or if its usage is not long-lived.
    pub id_prefix: Option<IdPrefix>,
}

impl StorageSpec<'_> {
    fn is_compatible_with(&self, backing: &Backing) -> bool {
        // A renamed variable usually has the same values, so long-lived usage is kept.
        let has_same_key = backing.key_digest == compute_digest(self.key.as_bytes());
        backing.memory.layout().kind == self.kind && (has_same_key || self.kind.is_long_lived())
    }

    /// Fails if the long-lived usage in the state file `backing` would be lost.
    fn check_no_loss(&self, backing: &Backing, now: Millis) -> Result<(), DestructiveEdit> {
        let (memory, layout) = (&backing.memory, backing.memory.layout());
        let new_rows = Layout::new(self.kind, self.size_bytes).rows_layout();
        if !layout.kind.is_long_lived() {
            return Ok(());
        } else if layout.kind != self.kind {
            return Err(DestructiveEdit::Kind(layout.kind));
        }
        match (memory.rows(), new_rows.map(RowsLayout::max_retained_count)) {
            (Some(rows), Some(capacity)) if capacity < rows.capacity() => {
                let key_count = rows.count_retained_keys(now);
                (key_count <= capacity)
                    .then_some(())
                    .ok_or(DestructiveEdit::Size {
                        key_count,
                        capacity,
                    })
            }
            (_, None) if self.changes_window_ids(memory) => Err(DestructiveEdit::Redis),
            _ => Ok(()),
        }
    }

    /// Without `redis=`, a window's usage is stored in the table. With `redis=`, it is stored in
    /// Redis under the key's digest.
    fn changes_window_ids(&self, memory: &ZoneMemory) -> bool {
        let has_ledger_file =
            || (self.path).is_some_and(|path| with_suffix(path, ".fleet").exists());
        match memory.layout().format {
            Format::V3(_) => memory.read_id_prefixes().current != self.id_prefix,
            Format::V1 | Format::V2(_) => {
                self.id_prefix.is_some() && memory.limiter().has_keys() && !has_ledger_file()
            }
        }
    }

    fn has_same_layout(&self, backing: &Backing) -> bool {
        Layout::new(self.kind, self.size_bytes) == backing.memory.layout()
            && backing.memory.read_id_prefixes().current == self.id_prefix
    }
}

/// Opens the zones of one configuration.
pub struct StorageOpener<'source> {
    pub access: StateFileAccess,
    /// The path of the configuration file, which identifies this nginx instance.
    pub owner: &'source Path,
    pub clocks: Clocks,
    pub open_files: OpenStateFiles,
    /// The secret of every new zone. Zones that share it hash a common key only once.
    pub new_secret: OnceCell<Secret>,
}

/// The state files of the running configuration.
pub struct OpenStateFiles(HashMap<FileId, Rc<Backing>>);

impl<'source> FromIterator<&'source Storage> for OpenStateFiles {
    fn from_iter<I: IntoIterator<Item = &'source Storage>>(zones: I) -> Self {
        let to_entry = |Storage { backing, .. }: &Storage| {
            Some((
                get_file_id(backing.file.as_ref()?.metadata())?,
                Rc::clone(backing),
            ))
        };
        Self(zones.into_iter().filter_map(to_entry).collect())
    }
}

impl StorageOpener<'_> {
    /// Opens the storage for `spec`. `previous` is the running configuration's zone of the same
    /// name.
    pub fn open(
        &self,
        spec: &StorageSpec,
        previous: Option<&Storage>,
    ) -> Result<Storage, StorageError> {
        let file_backing = match spec.path {
            Some(path) if self.access != StateFileAccess::Ignore => {
                self.open_file(path).map_err(StorageError::for_file(path))?
            }
            _ => None,
        };
        if let Some((path, backing)) = spec.path.zip(file_backing.as_ref()) {
            let result = spec.check_no_loss(backing, self.clocks.wall);
            result.map_err(|edit| StorageError::WouldLoseUsage {
                path: path.to_owned(),
                edit,
            })?;
        }
        let previous = previous.filter(|previous| spec.is_compatible_with(&previous.backing));
        let source = previous.map(|previous| &previous.backing);
        let source = source
            .or(file_backing
                .as_ref()
                .filter(|backing| spec.is_compatible_with(backing)))
            .cloned();
        let is_source_on_disk = source
            .as_ref()
            .zip(file_backing.as_ref())
            .is_some_and(|(left, right)| Rc::ptr_eq(left, right));

        let is_draining = |predecessor: &&Rc<Backing>| {
            predecessor
                .memory
                .holders()
                .is_some_and(|holders| !holders.is_empty())
        };
        let previous_predecessors = previous.iter().flat_map(|previous| &previous.predecessors);
        let mut predecessors: Vec<_> = previous_predecessors.filter(is_draining).cloned().collect();
        let migrations =
            previous.map_or(Vec::new(), |previous| previous.migrations.borrow().clone());
        let mut activation = PendingActivation {
            opened_at: self.clocks,
            source: None,
            migration: None,
            temp_file: None,
            should_back_up_file: file_backing.is_some() && !is_source_on_disk,
        };

        let is_at_requested_location = |backing: &Backing| match spec.path {
            Some(_) => is_source_on_disk,
            None => backing.file.is_none(),
        };
        if let Some(backing) = &source
            && spec.has_same_layout(backing)
            && is_at_requested_location(backing)
        {
            return Ok(Storage::new(
                Rc::clone(backing),
                predecessors,
                migrations,
                activation,
            ));
        }

        let backing;
        (backing, activation.temp_file) = self.create_backing(spec, source.as_deref())?;
        let source_memory = source.as_ref().map(|source| &source.memory);
        (backing.memory).write_id_prefixes(spec.id_prefix.clone(), source_memory);
        if let Some(source) = source
            .clone()
            .filter(|source| self.may_be_in_use(source, previous))
        {
            if spec.kind == RuleKind::Slots {
                predecessors.push(source);
            } else {
                let migration =
                    Migration::new(source, self.clocks).map_err(StorageError::Memory)?;
                activation.migration = Some(Rc::new(migration));
            }
        }
        activation.source = source;
        Ok(Storage::new(
            Rc::new(backing),
            predecessors,
            migrations,
            activation,
        ))
    }

    fn may_be_in_use(&self, source: &Rc<Backing>, previous: Option<&Storage>) -> bool {
        previous.is_some()
            || self
                .open_files
                .0
                .values()
                .any(|held| Rc::ptr_eq(held, source))
            || source.is_shared_with_other_nginx()
    }

    /// Creates empty memory for `spec`, with the secret and clock offset of `source` if there is
    /// one.
    fn create_backing(
        &self,
        spec: &StorageSpec,
        source: Option<&Backing>,
    ) -> Result<(Backing, Option<TempFile>), StorageError> {
        let (secret, clock_offset) = match source {
            Some(source) => (source.memory.limiter().secret(), source.clock_offset),
            None => {
                let secret = ZoneMemory::generate_secret().map_err(StorageError::Memory)?;
                (*self.new_secret.get_or_init(|| secret), 0)
            }
        };
        let layout = Layout::new(spec.kind, spec.size_bytes);
        let key_digest = compute_digest(spec.key.as_bytes());
        let may_write = matches!(self.access, StateFileAccess::Own | StateFileAccess::Inherit);
        let Some(path) = spec.path.filter(|_| may_write) else {
            let backing = ZoneMemory::with_secret(layout, secret)
                .and_then(|memory| Backing::new(memory, key_digest, clock_offset, None));
            return Ok((backing.map_err(StorageError::Memory)?, None));
        };
        let create_file = || {
            let header = Header {
                layout,
                key_digest,
                secret,
            };
            let (temp_file, file) = TempFile::create(path, header)?;
            let memory =
                ZoneMemory::from_mapping(Mapping::map_file(&file)?, layout, secret, Some(&file))?;
            let backing = Backing::new(memory, key_digest, clock_offset, Some(file))?;
            self.take_ownership(&backing);
            mark_file_used(&backing);
            Ok((backing, Some(temp_file)))
        };
        create_file().map_err(StorageError::for_file(path))
    }

    fn open_file(&self, path: &Path) -> Result<Option<Rc<Backing>>, StateFileError> {
        if let Some(backing) =
            get_file_id(fs::metadata(path)).and_then(|file| self.open_files.0.get(&file))
        {
            return Ok(Some(Rc::clone(backing)));
        }
        let is_inspection = self.access == StateFileAccess::Inspect;
        let Some(file) = state_file::open_if_exists(path, !is_inspection)? else {
            path.parent().map(fs::metadata).transpose()?;
            return Ok(None);
        };
        let Header {
            layout,
            key_digest,
            secret,
        } = Header::read(&file)?;
        let is_exclusive = !is_inspection && state_file::acquire_lock(&file)?;
        let mapping = if is_inspection {
            Mapping::map_file_private(&file)?
        } else {
            state_file::preallocate(&file, layout)?;
            Mapping::map_file(&file)?
        };
        let memory = ZoneMemory::from_mapping(mapping, layout, secret, Some(&file))?;
        if !memory.limiter().is_consistent(layout.kind) {
            return Err(StateFileError::Corrupt(
                "its table holds something other than counts",
            ));
        }

        let mut backing = Backing::new(memory, key_digest, 0, Some(file))?;
        let clock = backing.memory.clock();
        let is_owned_by_self = clock.owner.load(Relaxed) == self.owner_digest()
            && (self.access == StateFileAccess::Inherit || was_file_used(&backing));
        if is_exclusive {
            backing.clock_offset = clock.compute_offset_after_downtime(self.clocks);
            backing
                .memory
                .holders()
                .into_iter()
                .for_each(HolderRegistry::release_all_slots);
            backing.memory.rows().inspect(|rows| rows.recover());
            self.take_ownership(&backing);
        } else if is_owned_by_self || is_inspection {
            backing.clock_offset = clock.offset();
        } else {
            return Err(StateFileError::InUse);
        }
        mark_file_used(&backing);
        Ok(Some(Rc::new(backing)))
    }

    fn take_ownership(&self, backing: &Backing) {
        let clock = backing.memory.clock();
        clock.owner.store(self.owner_digest(), Relaxed);
        clock.set_offset(backing.clock_offset, self.clocks);
    }

    fn owner_digest(&self) -> u64 {
        compute_digest(self.owner.as_os_str().as_bytes())
    }
}

fn mark_file_used(backing: &Backing) {
    if let (Ok(mut files), Some(file)) = (USED_FILES.lock(), backing.file.as_ref()) {
        files.extend(get_file_id(file.metadata()));
    }
}

fn was_file_used(backing: &Backing) -> bool {
    let file = backing
        .file
        .as_ref()
        .and_then(|file| get_file_id(file.metadata()));
    file.is_some_and(|file| USED_FILES.lock().is_ok_and(|files| files.contains(&file)))
}
