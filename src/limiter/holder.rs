//! Keeps the concurrency slots of running processes counted, and expires those of dead processes.
//!
//! The epoch advances once every running holder has renewed its slots into the current epoch. A
//! slow holder therefore loses no slot, and the slots of a dead holder expire within two epochs.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

use slab::Slab;

use super::decision::Limiter;
use super::key::Fingerprint;
use super::permits::{Permits, saturate_to_u32};
use super::time::Millis;

/// Twice nginx's maximum process count, because two masters run during a binary upgrade.
const MAX_HOLDERS: usize = 2048;

/// The registry of processes that hold slots in a zone. All-zero memory is an empty registry.
#[repr(C)]
pub struct HolderRegistry {
    epoch: AtomicU32,
    /// No entry at or above this index was ever used. 0 if unknown, as in state file format 2.
    entry_bound: AtomicU32,
    /// `process_id << 32 | epoch` for each holder, or 0 for a free entry.
    entries: [AtomicU64; MAX_HOLDERS],
}

impl HolderRegistry {
    pub fn epoch(&self) -> Millis {
        self.epoch.load(SeqCst).into()
    }

    /// Limits later scans to the entries in use. No process of an earlier release may share them.
    pub fn enable_entry_bound(&self) {
        self.entry_bound.fetch_max(1, SeqCst);
    }

    fn used_entries(&self) -> &[AtomicU64] {
        match self.entry_bound.load(SeqCst) as usize {
            0 => &self.entries,
            bound => &self.entries[..bound.min(MAX_HOLDERS)],
        }
    }

    /// Increments the epoch, unless a holder for which `is_alive` is true is still in an older
    /// epoch.
    pub fn advance_epoch(&self, is_alive: impl Fn(u32) -> bool) {
        let epoch = self.epoch.load(SeqCst);
        for entry in self.used_entries() {
            let entry_value = entry.load(SeqCst);
            if entry_value != 0 && entry_value as u32 != epoch {
                if is_alive((entry_value >> 32) as u32) {
                    return;
                }
                let _ = entry.compare_exchange(entry_value, 0, SeqCst, SeqCst);
            }
        }
        let _ = self
            .epoch
            .compare_exchange(epoch, epoch.wrapping_add(1), SeqCst, SeqCst);
    }

    pub fn is_empty(&self) -> bool {
        self.entries.iter().all(|entry| entry.load(SeqCst) == 0)
    }

    /// Releases every slot. Call it only when no process that held a slot can still be running.
    pub fn release_all_slots(&self) {
        self.entries.iter().for_each(|entry| entry.store(0, SeqCst));
        self.epoch.fetch_add(2, SeqCst);
    }
}

/// A handle to slots that a [`SlotHolder`] renews until they are released.
#[derive(Debug)]
pub struct SlotHandle(usize);

/// The slots that one process holds in one zone.
pub struct SlotHolder {
    process_id: u32,
    index: usize,
    epoch: u32,
    slots: Slab<(Fingerprint, Permits)>,
}

impl SlotHolder {
    /// Registers `process_id` and preallocates `slot_capacity` handles. Returns `None` if
    /// `MAX_HOLDERS` processes are already registered.
    pub fn register(
        holders: &HolderRegistry,
        process_id: u32,
        slot_capacity: usize,
    ) -> Option<Self> {
        let holder = Self {
            process_id,
            index: 0,
            epoch: 0,
            slots: Slab::with_capacity(slot_capacity),
        };
        holder.join(holders)
    }

    /// Registers a holder again after [`Self::try_leave`].
    pub fn join(mut self, holders: &HolderRegistry) -> Option<Self> {
        let entry_value = self.pack_entry();
        let try_claim = |(entry, bound): (&AtomicU64, u32)| {
            holders.entry_bound.fetch_max(bound, SeqCst);
            (entry.compare_exchange(0, entry_value, SeqCst, SeqCst)).is_ok()
        };
        self.index = holders.entries.iter().zip(1..).position(try_claim)?;
        // Load the epoch after registering, because from then on this holder's entry blocks
        // `advance_epoch`.
        self.publish_epoch(holders, holders.epoch.load(SeqCst));
        Some(self)
    }

    /// Unregisters this holder if it has no slots, so that it needs no maintenance.
    pub fn try_leave(&self, holders: &HolderRegistry) -> bool {
        if self.slots.is_empty() {
            holders.entries[self.index].store(0, SeqCst);
        }
        self.slots.is_empty()
    }

    /// The value that this holder passes to the `Limiter` as `now`.
    #[inline]
    pub fn epoch(&self) -> Millis {
        self.epoch.into()
    }

    /// Tracks `cost` slots that were just acquired for `key`, so that `tick` renews them.
    #[inline(always)]
    pub fn track_slots(&mut self, key: Fingerprint, cost: Permits) -> SlotHandle {
        SlotHandle(self.slots.insert((key, cost)))
    }

    /// Releases the slots of `handle` in `limiter`, and returns their key.
    #[inline]
    pub fn release_slots(&mut self, limiter: &Limiter, handle: SlotHandle) -> Fingerprint {
        let (key, cost) = self.slots.remove(handle.0);
        limiter.release_slots(key, saturate_to_u32(cost), self.epoch());
        key
    }

    /// Renews this holder's slots and tries to advance the epoch. Call it a few times per second.
    pub fn run_maintenance(
        &mut self,
        limiter: &Limiter,
        holders: &HolderRegistry,
        is_alive: impl Fn(u32) -> bool,
    ) {
        self.renew_slots(limiter, holders);
        holders.advance_epoch(is_alive);
        self.renew_slots(limiter, holders);
    }

    fn renew_slots(&mut self, limiter: &Limiter, holders: &HolderRegistry) {
        let epoch = holders.epoch.load(SeqCst);
        if epoch != self.epoch {
            for (_, &(key, cost)) in &self.slots {
                limiter.renew_slots(key, saturate_to_u32(cost), epoch.into());
            }
            self.publish_epoch(holders, epoch);
        }
    }

    fn publish_epoch(&mut self, holders: &HolderRegistry, epoch: u32) {
        self.epoch = epoch;
        holders.entries[self.index].store(self.pack_entry(), SeqCst);
    }

    fn pack_entry(&self) -> u64 {
        u64::from(self.process_id) << 32 | u64::from(self.epoch)
    }
}
