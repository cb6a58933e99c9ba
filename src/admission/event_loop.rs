//! The interfaces through which admission reaches its worker and the current request.

use std::borrow::Cow;
use std::fmt::Arguments;

use crate::limiter::Millis;
use crate::limiter::billing::RowKey;
use crate::limiter::queue::Lane;

#[derive(Clone, Copy)]
pub struct Process {
    pub id: u32,
    /// An index that is unique among the running processes of this nginx.
    pub slot: usize,
}

/// No method may re-enter admission: work is scheduled to run after the current event.
pub trait EventLoop {
    /// The monotonic time, which may be cached.
    fn now(&self) -> Millis;

    /// The Unix time, cached together with [`Self::now`].
    fn wall_time(&self) -> Millis;

    /// Updates the cached time, and returns whether it changed.
    fn refresh_clock(&self) -> bool;

    fn process(&self) -> Process;

    /// Schedules sending the fleets' queued calls.
    fn schedule_fleets(&self);

    /// Schedules dispatching the waiters of the gate's queue.
    fn schedule_waiters(&self);

    /// Notifies the waiters for `key` that one of its concurrency slots was released.
    fn notify_slot_released(&self, lane: Lane);
}

/// The request that is being decided. Only sampled decisions and new bans call it.
pub trait Requester {
    /// Returns the label of the request's key in the zone `zone_name`. It may be empty.
    fn get_label(&self, zone_name: &str) -> Cow<'_, [u8]>;

    /// Resolves `retention` when the status of the response is known. The default is for a caller
    /// that has no HTTP response.
    fn await_response(&self, retention: PendingRetention, events: &dyn EventLoop) {
        retention.retain(events);
    }

    /// Logs a change of a ban or an override.
    fn log_change(&self, message: Arguments);
}

/// The operations of a billing zone that depend on a response.
pub(super) trait RowOwner {
    fn retain_row(&self, key: RowKey, events: &dyn EventLoop);

    fn refresh_label(&self, key: RowKey, requester: &dyn Requester, events: &dyn EventLoop);
}

/// A key whose row is retained if the response to its request is successful.
#[derive(Clone, Copy)]
pub struct PendingRetention {
    pub(super) zone: &'static dyn RowOwner,
    pub(super) key: RowKey,
}

impl PendingRetention {
    /// Reports the `status` of the response.
    pub fn resolve(self, status: u32, requester: &dyn Requester, events: &dyn EventLoop) {
        if matches!(status, 101 | 200..=299 | 304) {
            self.retain(events);
        }
        // The label of an edge zone may be set after its admission.
        self.zone.refresh_label(self.key, requester, events);
    }

    /// Retains the row, for a caller that has no response.
    pub fn retain(self, events: &dyn EventLoop) {
        self.zone.retain_row(self.key, events);
    }
}
