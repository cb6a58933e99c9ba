//! A persistent ledger, in a file next to the zone's state file.
//!
//! It uses the state file's lock and clock. Redis also stores the usage, so a file of another zone,
//! format or clock is replaced without an error.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;

use nix::fcntl::posix_fallocate;
use nix::libc;

use super::{Ledger, LegacyLedger, ReconcileScope, SETS_OFFSET};
use crate::fleet::key::KeyPrefix;
use crate::limiter::Secret;
use crate::store::Mapping;

/// Part of the identity. It changes with the layout of a set or an entry.
const FORMAT: u32 = 2;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LedgerFile {
    path: PathBuf,
    identity: u64,
    legacy_identity: u64,
}

impl LedgerFile {
    /// `secret` is that of the state file, and changes whenever that file's clock is reinitialized.
    pub fn for_state_file(state: &Path, secret: Secret, prefix: &KeyPrefix) -> Self {
        let compute_identity = |format: u32| {
            prefix.digest(format!("ledger {format} {:?}", secret.0).as_bytes()) as u64
        };
        Self {
            path: append_suffix(state, ".fleet"),
            identity: compute_identity(FORMAT),
            legacy_identity: compute_identity(1),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Maps the file at its current size. Returns `None` if it is missing or has another identity.
    pub fn open(&self) -> io::Result<Option<Ledger>> {
        let ledger = self
            .map_existing()?
            .map(Ledger::from_mapping)
            .filter(|ledger| {
                ledger.header().identity.load(Relaxed) == self.identity
                    && ledger.sets > 0
                    && ledger.memory.size_bytes() == Ledger::compute_size_for_sets(ledger.sets)
            });
        Ok(ledger.inspect(|ledger| ledger.request_reconcile(ReconcileScope::All)))
    }

    /// Like [`Self::open`], for a file of format 1.
    pub fn open_legacy(&self) -> io::Result<Option<LegacyLedger>> {
        let memory = self.map_existing()?;
        Ok(memory.and_then(|memory| LegacyLedger::from_mapping(memory, self.legacy_identity)))
    }

    fn map_existing(&self) -> io::Result<Option<Mapping>> {
        let file = match open_options().open(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            file => file?,
        };
        let bytes = file.metadata()?.len() as usize;
        (bytes > SETS_OFFSET).then(|| map(&file, bytes)).transpose()
    }

    /// Creates an empty ledger in a temporary file.
    pub fn create(&self, zone_bytes: usize) -> io::Result<(Ledger, LedgerDraft)> {
        let draft = LedgerDraft {
            draft: append_suffix(&self.path, ".new"),
            path: self.path.clone(),
        };
        let _ = fs::remove_file(&draft.draft);
        let file = open_options()
            .create_new(true)
            .mode(0o600)
            .open(&draft.draft)?;
        let ledger = Ledger::empty(map(&file, Ledger::compute_size(zone_bytes))?)?;
        ledger.header().identity.store(self.identity, Relaxed);
        Ok((ledger, draft))
    }
}

/// A new file, which is removed unless it is published.
pub struct LedgerDraft {
    draft: PathBuf,
    path: PathBuf,
}

impl LedgerDraft {
    pub fn publish(self) -> io::Result<()> {
        fs::rename(&self.draft, &self.path)
    }
}

impl Drop for LedgerDraft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.draft);
    }
}

fn open_options() -> OpenOptions {
    let mut open_options = OpenOptions::new();
    // Without O_NONBLOCK, a FIFO at the path would hang nginx.
    let flags = libc::O_NONBLOCK | libc::O_NOFOLLOW;
    open_options.read(true).write(true).custom_flags(flags);
    open_options
}

/// Preallocates the file, because a write to a mapped hole on a full disk raises SIGBUS.
fn map(file: &File, bytes: usize) -> io::Result<Mapping> {
    posix_fallocate(file, 0, bytes as libc::off_t)?;
    Mapping::map_file(file)
}

fn append_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}
