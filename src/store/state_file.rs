//! State files: their header, locking, creation and atomic replacement.
//!
//! docs/state-files.md describes the formats.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl, posix_fallocate};
use nix::libc;
use siphasher::sip::SipHasher13;

use super::layout::{Format, Layout, Regions};
use crate::limiter::bans::BanLayout;
use crate::limiter::{CalendarUnit, RuleKind, Secret, Window};

const MAGIC: u64 = u64::from_le_bytes(*b"OLSTATE\n");
const FORMAT: u64 = 3;
pub const ROWS_PER_ALLOCATION: usize = 1024;
/// The maximum length of a header in words, including its checksum.
const HEADER_WORDS: usize = 11;

#[derive(Debug, thiserror::Error)]
pub enum StateFileError {
    #[error("is not a state file: choose another path")]
    NotStateFile,
    #[error("is damaged ({0}): move it away to start with no counts")]
    Corrupt(&'static str),
    #[error(
        "has format {0}, from a later release (this one reads up to {FORMAT}): run that release, or \
         move the file away to start with no counts"
    )]
    UnsupportedFormat(u64),
    #[error("is in use by another nginx: stop that one, or choose another path")]
    InUse,
    #[error("cannot be used: {0}")]
    Io(#[from] io::Error),
}

/// The immutable part of a state file's header.
#[derive(Clone, Copy)]
pub struct Header {
    pub layout: Layout,
    /// The digest of the zone's key expression as written in the configuration, such as
    /// `$http_x_api_key`.
    pub key_digest: u64,
    pub secret: Secret,
}

/// Returns an unkeyed hash of `bytes`. It detects changes, and provides no secrecy.
pub fn compute_digest(bytes: &[u8]) -> u64 {
    SipHasher13::new().hash(bytes)
}

impl Header {
    pub fn read(file: &File) -> Result<Self, StateFileError> {
        let mut bytes = [[0; 8]; HEADER_WORDS];
        let length = file.metadata()?.len();
        let readable_len = bytes.as_flattened().len().min(length as usize);
        file.read_exact_at(&mut bytes.as_flattened_mut()[..readable_len], 0)?;

        let [
            magic,
            format,
            kind,
            period,
            set_count,
            key_digest,
            secret_low,
            secret_high,
            dense_sets,
            ban_set_count,
            _,
        ] = bytes.map(u64::from_le_bytes);
        match (magic, format) {
            _ if length == 0 => return Err(StateFileError::Corrupt("it is empty")),
            (MAGIC, ..=FORMAT) => {}
            (MAGIC, version) => return Err(StateFileError::UnsupportedFormat(version)),
            _ => return Err(StateFileError::NotStateFile),
        }
        let unit = CalendarUnit::ALL
            .into_iter()
            .find(|&unit| get_max_day_count(unit) == period);
        let kind = match (kind, period, unit) {
            (1, length @ Window::MIN_LENGTH..=Window::MAX_LENGTH, _) => RuleKind::Window { length },
            (2, ..) => RuleKind::Bucket,
            (4, _, Some(unit)) => RuleKind::Calendar { unit },
            _ => RuleKind::Slots,
        };
        let regions = Regions {
            dense_set_count: dense_sets as usize,
            bans: BanLayout {
                set_counts: ban_set_count as usize,
                has_revisions: format >= 3,
            },
        };
        let is_in_range =
            format == 1 || dense_sets < set_count && (1..length).contains(&ban_set_count);
        let format = match format {
            1 => Format::V1,
            2 => Format::V2(regions),
            _ => Format::V3(regions),
        };
        let layout = Layout {
            kind,
            set_count: set_count as usize,
            format,
        };
        let header = Self {
            layout,
            key_digest,
            secret: Secret([secret_low, secret_high]),
        };
        if !bytes.as_flattened().starts_with(&header.to_bytes()) {
            return Err(StateFileError::Corrupt("its header fails the checksum"));
        }
        if !is_in_range || !(1..length).contains(&set_count) || layout.size_bytes() as u64 != length
        {
            return Err(StateFileError::Corrupt("its length is wrong"));
        }
        Ok(header)
    }

    fn to_bytes(self) -> Vec<u8> {
        let (kind, period) = match self.layout.kind {
            RuleKind::Window { length } => (1, length),
            RuleKind::Bucket => (2, 0),
            RuleKind::Slots => (3, 0),
            RuleKind::Calendar { unit } => (4, get_max_day_count(unit)),
        };
        let format = match self.layout.format {
            Format::V1 => 1,
            Format::V2(_) => 2,
            Format::V3(_) => 3,
        };
        let extra_words = (self.layout.format.regions().into_iter()).flat_map(|regions| {
            [
                regions.dense_set_count as u64,
                regions.bans.set_counts as u64,
            ]
        });
        let set_count = self.layout.set_count as u64;
        let words = [MAGIC, format, kind, period, set_count, self.key_digest];
        let words = words.into_iter().chain(self.secret.0).chain(extra_words);
        let mut bytes: Vec<_> = words.flat_map(u64::to_le_bytes).collect();
        bytes.extend(compute_digest(&bytes).to_le_bytes());
        bytes
    }
}

fn get_max_day_count(unit: CalendarUnit) -> u64 {
    unit.max_anchor().into()
}

/// Opens `path`, or returns `None` if it does not exist.
pub fn open_if_exists(path: &Path, writable: bool) -> io::Result<Option<File>> {
    // Without O_NONBLOCK, a FIFO at the path would hang nginx.
    match OpenOptions::new()
        .read(true)
        .write(writable)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)
    {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        file => file.map(Some),
    }
}

/// The device and inode numbers, which are equal for all paths to one file.
pub type FileId = (u64, u64);

pub fn get_file_id(metadata: io::Result<fs::Metadata>) -> Option<FileId> {
    metadata
        .ok()
        .map(|metadata| (metadata.dev(), metadata.ino()))
}

/// Acquires the shared lock that every nginx using `file` holds. Returns whether no other nginx
/// holds it. Forked workers inherit the lock, and the kernel releases it when the last of them
/// exits.
pub fn acquire_lock(file: &File) -> Result<bool, StateFileError> {
    let try_lock = |mode| match fcntl(file, FcntlArg::F_OFD_SETLK(&build_whole_file_lock(mode))) {
        Err(Errno::EAGAIN | Errno::EACCES) => Ok(false),
        result => result.map(|_| true).map_err(io::Error::from),
    };
    let is_exclusive = try_lock(libc::F_WRLCK)?;
    if try_lock(libc::F_RDLCK)? {
        Ok(is_exclusive)
    } else {
        Err(StateFileError::InUse)
    }
}

/// Returns whether `file` is locked through another open file description, as in a binary upgrade.
pub fn is_locked_by_other_nginx(file: &File) -> bool {
    let mut lock = build_whole_file_lock(libc::F_WRLCK);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock)).is_ok() && i32::from(lock.l_type) != libc::F_UNLCK
}

fn build_whole_file_lock(mode: libc::c_int) -> libc::flock {
    libc::flock {
        l_type: mode as _,
        l_whence: 0,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    }
}

/// Allocates the blocks of `file`, except those of unused rows. On a full disk, a write to a mapped
/// hole would kill a worker with SIGBUS.
pub fn preallocate(file: &File, layout: Layout) -> io::Result<()> {
    let Some(rows) = layout.compute_sections().rows else {
        return allocate_bytes(file, 0..layout.size_bytes());
    };
    let mut row_count = [0; 8];
    file.read_exact_at(
        &mut row_count,
        rows.header.get_byte_range(0..1).start as u64,
    )?;
    allocate_bytes(file, 0..rows.hot.get_byte_range(0..0).start)?;
    let row_count = (u64::from_le_bytes(row_count) as usize).clamp(1, rows.layout.row_count());
    preallocate_rows(file, layout, 0..row_count)
}

/// Allocates the blocks of the rows at `indices`, up to a multiple of `ROWS_PER_ALLOCATION`.
pub fn preallocate_rows(file: &File, layout: Layout, indices: Range<usize>) -> io::Result<()> {
    let indices = indices.start..indices.end.next_multiple_of(ROWS_PER_ALLOCATION);
    layout.compute_sections().rows.map_or(Ok(()), |rows| {
        allocate_bytes(file, rows.hot.get_byte_range(indices.clone()))?;
        allocate_bytes(file, rows.cold.get_byte_range(indices.clone()))?;
        allocate_bytes(file, rows.replication.get_byte_range(indices))
    })
}

/// A page fault needs the blocks of the whole page, so `bytes` is extended to whole pages.
fn allocate_bytes(file: &File, bytes: Range<usize>) -> io::Result<()> {
    const MAX_PAGE_SIZE: usize = 64 << 10;
    let start = bytes.start - bytes.start % MAX_PAGE_SIZE;
    let end = (bytes.end.next_multiple_of(MAX_PAGE_SIZE)).min(file.metadata()?.len() as usize);
    Ok(posix_fallocate(
        file,
        start as libc::off_t,
        (end - start) as libc::off_t,
    )?)
}

/// A temporary file next to `path`. `publish` renames it to `path`; otherwise it is deleted on
/// drop.
pub struct TempFile {
    temp_path: PathBuf,
    path: PathBuf,
}

impl TempFile {
    pub fn create(path: &Path, header: Header) -> Result<(Self, File), StateFileError> {
        let temp_path = with_suffix(path, ".new");
        if let Some(stale_file) = open_if_exists(&temp_path, true)? {
            if !acquire_lock(&stale_file)? {
                return Err(StateFileError::InUse);
            }
            fs::remove_file(&temp_path)?;
        }
        let file = OpenOptions::new()
            .read(true)
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&temp_path)?;
        let temp_file = Self {
            temp_path,
            path: path.to_owned(),
        };
        acquire_lock(&file)?;
        file.set_len(header.layout.size_bytes() as u64)?;
        preallocate(&file, header.layout)?;
        file.write_all_at(&header.to_bytes(), 0)?;
        Ok((temp_file, file))
    }

    /// Syncs `file` and renames it to `path`. With `should_back_up`, the existing file is first
    /// renamed to the returned path.
    pub fn publish(&self, file: &File, should_back_up: bool) -> io::Result<Option<PathBuf>> {
        file.sync_all()?;
        let backup_path = should_back_up.then(|| self.find_unused_backup_path());
        if let Some(backup_path) = &backup_path {
            fs::rename(&self.path, backup_path)?;
        }
        fs::rename(&self.temp_path, &self.path)?;
        Ok(backup_path)
    }

    /// Returns the first of `PATH.old`, `PATH.old.2` and so on that does not exist.
    fn find_unused_backup_path(&self) -> PathBuf {
        let numbered_suffixes = (2..).map(|number| format!(".old.{number}"));
        let mut paths = (std::iter::once(".old".to_owned()).chain(numbered_suffixes))
            .map(|suffix| with_suffix(&self.path, &suffix));
        (paths.find(|path| path.symlink_metadata().is_err())).expect("the suffixes are endless")
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for TempFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.temp_path);
    }
}

pub fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}
