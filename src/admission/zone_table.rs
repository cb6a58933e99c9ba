//! A zone's table in this node's shared memory, and the slots that this process holds in it.

use std::cell::{Cell, RefCell, RefMut};

use siphasher::sip::SipHasher13;

use super::event_loop::EventLoop;
use crate::limiter::billing::Rows;
use crate::limiter::queue::Lane;
use crate::limiter::{
    Fingerprint, HolderRegistry, Limiter, Millis, Permits, Rule, SlotHandle, SlotHolder,
};
use crate::store::{Clocks, Storage, request_maintenance};

/// The initial capacity for held slots. Beyond it, each doubling costs one allocation.
const INITIAL_SLOT_CAPACITY: usize = 1024;

/// For a zone in Redis, the table counts only this node's concurrency slots.
pub struct ZoneTable {
    pub storage: Storage,
    /// A hash of the zone's name. Zones may have the same secret, and so the same fingerprints.
    lane_salt: u64,
    holder: RefCell<Option<SlotHolder>>,
    /// The holder while it is unregistered, which keeps its allocation.
    idle_holder: Cell<Option<SlotHolder>>,
}

impl ZoneTable {
    pub(super) fn new(storage: Storage, zone_name: &str) -> Self {
        Self {
            storage,
            lane_salt: SipHasher13::new().hash(zone_name.as_bytes()),
            holder: RefCell::default(),
            idle_holder: Cell::default(),
        }
    }

    #[inline]
    pub fn limiter(&self) -> &Limiter<'_> {
        self.storage.memory().limiter()
    }

    /// Panics unless this is a billing zone.
    #[inline(always)]
    pub fn billing_rows(&self) -> &Rows<'_> {
        (self.storage.memory().rows()).expect("a billing zone has rows")
    }

    /// Returns the lane in which fetches wait for `key` of this zone.
    #[inline]
    pub(super) fn get_lane(&self, key: Fingerprint) -> Lane {
        Lane::new(key.bits() ^ self.lane_salt)
    }

    /// Returns the limiter's `now` argument for `rule`.
    #[inline(always)]
    pub fn get_time(&self, rule: &Rule, events: &dyn EventLoop) -> Millis {
        match rule {
            Rule::Window(_) | Rule::Bucket(_) => self.storage.to_zone_time(events.now()),
            Rule::Calendar(_) => events.wall_time(),
            Rule::Slots(_) => self.get_epoch(events),
        }
    }

    /// Keeps slots that were just taken counted for as long as this process runs.
    #[inline(always)]
    pub(super) fn hold_slots(
        &self,
        key: Fingerprint,
        slot_count: Permits,
        events: &dyn EventLoop,
    ) -> Option<SlotHandle> {
        Some(self.borrow_holder(events)?.track_slots(key, slot_count))
    }

    #[inline]
    pub(super) fn release_slots(&self, slots: SlotHandle, events: &dyn EventLoop) {
        let release = |mut holder: RefMut<SlotHolder>| holder.release_slots(self.limiter(), slots);
        if let Some(key) = self.borrow_holder(events).map(release) {
            events.notify_slot_released(self.get_lane(key));
        }
    }

    /// Advances the slot epoch and merges resized tables. Call it several times a second.
    pub fn tick(&self, clocks: Clocks, is_alive: impl Fn(u32) -> bool) {
        self.storage.run_maintenance(clocks, &is_alive);
        let (Some(holders), mut holder) = (self.holders(), self.holder.borrow_mut()) else {
            return;
        };
        if let Some(idle_holder) = holder.take_if(|holder| holder.try_leave(holders)) {
            self.idle_holder.set(Some(idle_holder));
        }
        match holder.as_mut() {
            Some(holder) => {
                holder.run_maintenance(self.limiter(), holders, is_alive);
                request_maintenance();
            }
            None => holders.advance_epoch(is_alive),
        }
    }

    #[inline(always)]
    pub(super) fn get_epoch(&self, events: &dyn EventLoop) -> Millis {
        let holder_epoch = self.borrow_holder(events).map(|holder| holder.epoch());
        (holder_epoch.or_else(|| self.holders().map(HolderRegistry::epoch))).unwrap_or_default()
    }

    fn holders(&self) -> Option<&HolderRegistry> {
        self.storage.memory().holders()
    }

    #[inline(always)]
    fn borrow_holder(&self, events: &dyn EventLoop) -> Option<RefMut<'_, SlotHolder>> {
        let mut holder = self.holder.borrow_mut();
        if holder.is_none() {
            *holder = self.register_holder(events);
        }
        RefMut::filter_map(holder, Option::as_mut).ok()
    }

    #[cold]
    fn register_holder(&self, events: &dyn EventLoop) -> Option<SlotHolder> {
        request_maintenance();
        match self.idle_holder.take() {
            Some(holder) => holder.join(self.holders()?),
            None => {
                SlotHolder::register(self.holders()?, events.process().id, INITIAL_SLOT_CAPACITY)
            }
        }
    }
}
