//! `Backing`: a zone's memory and state file, which successive configurations share, and the
//! processes that use them.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use super::persistent_clock::Clocks;
use super::shared::Shared;
use super::state_file;
use super::zone_memory::ZoneMemory;
use crate::limiter::{HolderRegistry, Millis, RuleKind};

/// The maximum number of processes of one nginx.
const MAX_PROCESSES: usize = 1024;

pub(super) struct Backing {
    pub memory: ZoneMemory,
    /// The digest of the zone's key expression, as written in the configuration.
    pub key_digest: u64,
    /// The zone's time minus the monotonic clock.
    pub clock_offset: Millis,
    pub file: Option<File>,
    /// The ids of the processes that charge this memory or once did.
    process_ids: Shared<[AtomicU32; MAX_PROCESSES]>,
}

impl Backing {
    pub fn new(
        memory: ZoneMemory,
        key_digest: u64,
        clock_offset: Millis,
        file: Option<File>,
    ) -> io::Result<Self> {
        Ok(Self {
            memory,
            key_digest,
            clock_offset,
            file,
            process_ids: Shared::new()?,
        })
    }

    /// Returns the `now` argument for the `Limiter`, for a process that holds no slots.
    #[inline]
    pub fn now(&self, clocks: Clocks) -> Millis {
        match self.memory.layout().kind {
            RuleKind::Window { .. } | RuleKind::Bucket => {
                clocks.monotonic.wrapping_add(self.clock_offset)
            }
            RuleKind::Calendar { .. } => clocks.wall,
            RuleKind::Slots => self.epoch(),
        }
    }

    pub fn epoch(&self) -> Millis {
        self.memory.holders().map_or(0, HolderRegistry::epoch)
    }

    pub fn register_process(&self, process_id: u32, is_alive: impl Fn(u32) -> bool) {
        let try_claim = |is_free: &dyn Fn(u32) -> bool| {
            let claim = |stored_id| is_free(stored_id).then_some(process_id);
            (self.process_ids.iter()).any(|entry| entry.try_update(SeqCst, SeqCst, claim).is_ok())
        };
        // `is_alive` is a system call, so entries are reused only when none is empty.
        if !try_claim(&|stored_id| stored_id == 0 || stored_id == process_id) {
            try_claim(&|stored_id| !is_alive(stored_id));
        }
    }

    pub fn has_live_processes(&self, is_alive: impl Fn(u32) -> bool) -> bool {
        let mut process_ids = self.process_ids.iter().map(|entry| entry.load(SeqCst));
        process_ids.any(|entry| entry != 0 && is_alive(entry)) || self.is_shared_with_other_nginx()
    }

    pub fn is_shared_with_other_nginx(&self) -> bool {
        self.file
            .as_ref()
            .is_some_and(state_file::is_locked_by_other_nginx)
    }

    /// Returns whether the memory is anonymous or its file is deleted, so that it cannot be
    /// reopened.
    pub fn is_unlinked(&self) -> bool {
        let is_deleted = |file: &File| file.metadata().is_ok_and(|metadata| metadata.nlink() == 0);
        self.file.as_ref().is_none_or(is_deleted)
    }
}
