//! One direction of one transfer, under one zone.

use std::task::{Poll, Waker};

use super::key::{Banned, PacedKey};
use super::scheduler::{FlowHandle, Scheduler};
use crate::admission::check::Check;
use crate::admission::check_state::Source;
use crate::admission::event_loop::{EventLoop, Requester};
use crate::admission::zone::Zone;
use crate::limiter::pacing::{Bandwidth, LOCAL_ROUND_MS};
use crate::metrics::Counter;

pub struct Flow {
    key: PacedKey,
    /// The bandwidth at the last poll.
    bandwidth: Bandwidth,
    /// A dry run only counts its bytes in the metrics.
    is_dry_run: bool,
    /// `None` while a local key stays within its burst. Its bytes are then charged directly.
    handle: Option<FlowHandle>,
}

impl Flow {
    #[inline]
    pub fn new(zone: &'static Zone, key: &[u8], plan: Bandwidth, is_dry_run: bool) -> Self {
        let (fingerprint, id) = zone.identify_key(key);
        Self {
            key: PacedKey {
                zone,
                fingerprint,
                id,
                plan,
            },
            bandwidth: plan,
            is_dry_run,
            handle: None,
        }
    }

    pub fn zone(&self) -> &'static Zone {
        self.key.zone
    }

    pub fn is_dry_run(&self) -> bool {
        self.is_dry_run
    }

    #[inline]
    pub fn is_banned(&self, events: &dyn EventLoop) -> bool {
        self.key.get_bandwidth(events).is_err()
    }

    /// Adds the flow's key to the zone's list of the heaviest keys.
    #[inline]
    pub fn track_top_key(&self, requester: &dyn Requester, events: &dyn EventLoop) {
        let check = self.key.create_check(self.zone().rule, 0);
        self.zone().track_top_key(&check, requester, events);
    }

    /// Returns the number of bytes that may be transferred now, or has `waker` called when there
    /// are some. `demand` is the number of bytes that are ready. `is_lossy` is true if the caller
    /// must discard them on `Pending`.
    #[inline]
    pub fn poll_credit(
        &mut self,
        demand: u64,
        is_lossy: bool,
        waker: &Waker,
        scheduler: &Scheduler,
        events: &dyn EventLoop,
    ) -> Poll<Result<u64, Banned>> {
        if self.is_dry_run {
            return Poll::Ready(Ok(demand));
        }
        self.bandwidth = self.key.get_bandwidth(events)?;
        if self.handle.is_none() && self.zone().redis().is_none() {
            let byte_count = demand.min(self.bandwidth.get_bytes_in(LOCAL_ROUND_MS));
            let Check { zone, state } = self.create_direct_check(byte_count);
            let refusal = (zone.backend()).find_refusal(&zone.table, &state, &state.rule, events);
            if refusal.is_none() {
                return Poll::Ready(Ok(byte_count));
            }
        }
        let add_flow = || scheduler.add_flow(self.key, is_lossy, events);
        let handle = *self.handle.get_or_insert_with(add_flow);
        scheduler.poll_credit(handle, demand, waker).map(Ok)
    }

    /// Charges the bytes that were transferred after [`Self::poll_credit`] was ready.
    #[inline]
    pub fn spend_credit(&self, byte_count: u64, scheduler: &Scheduler, events: &dyn EventLoop) {
        (self.zone().get_counter_row(events)).add(
            self.zone().spec.tier,
            Counter::Bytes,
            byte_count,
        );
        if let Some(handle) = self.handle {
            scheduler.spend_credit(handle, byte_count, events);
        } else if !self.is_dry_run {
            let Check { zone, mut state } = self.create_direct_check(byte_count);
            (zone.backend()).force_charge(&zone.table, &mut state, events);
        }
    }

    /// Counts the transfer as allowed or as delayed. The last waker is not called after this.
    #[inline]
    pub fn finish(self, scheduler: &Scheduler, events: &dyn EventLoop) {
        let counter = match (self.handle).is_some_and(|handle| scheduler.remove_flow(handle)) {
            true => Counter::Delayed,
            false => Counter::Allowed,
        };
        let zone = self.zone();
        zone.increment_counter(zone.spec.tier, counter, Source::Local, events);
    }

    #[inline]
    fn create_direct_check(&self, byte_count: u64) -> Check {
        let cost = self.bandwidth.to_permits(byte_count);
        self.key.create_check(self.bandwidth.to_burst_rule(), cost)
    }
}
