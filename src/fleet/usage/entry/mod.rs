//! A node's state for one key of a window or a rate: its permits, and the last result from Redis.

mod batches;
mod encoding;
mod refunds;
mod report;
mod usage;

pub(super) use self::batches::{Batch, Batches};
pub(super) use self::encoding::WORDS;
use self::refunds::Refunds;
use super::limit::Limit;
use super::state::FallbackUsage;
use super::writer::Writer;
use crate::limiter::{Millis, Permits};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct LedgerEntry {
    pub limit: Limit,
    /// This node's permits that Redis has counted.
    pub confirmed: Batches,
    /// Permits that were reported without a reply. Every operation reports them again.
    pub in_flight: Batches,
    pub unsent: Batches,
    /// A refund's permits stay in their batch until Redis confirms it.
    refunds: Refunds,
    /// The running total of the permits that were reported before `in_flight`.
    reported_base: Permits,
    /// The running total of the permits that Redis debited, and the node confirmed.
    debited: Permits,
    writer: Writer,
    /// The time of the writer's last operation or fence.
    sent_at: Millis,
    /// The creation time, on Redis's clock, of the key that contains `confirmed`. Otherwise 0.
    pub created_at: Millis,
    /// The mark of the last reset known to this node, or 0.
    pub reset_mark: u64,
    /// This node chose `reset_mark`, and Redis has not confirmed it.
    is_reset_deferred: bool,
    pub fleet: FleetUsage,
    pub fallback: FallbackUsage,
}

/// The key's usage in the last reply from Redis.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct FleetUsage {
    pub level: u64,
    /// The send time of the call.
    pub at: Millis,
    /// The time after `at` during which a quota's usage cannot decrease.
    pub stable_ms: Millis,
}

impl LedgerEntry {
    pub fn new(limit: Limit) -> Self {
        Self {
            limit,
            confirmed: Batches::default(),
            in_flight: Batches::default(),
            unsent: Batches::default(),
            refunds: Refunds::default(),
            reported_base: 0,
            debited: 0,
            writer: Writer::default(),
            sent_at: 0,
            created_at: 0,
            reset_mark: 0,
            is_reset_deferred: false,
            fleet: FleetUsage::default(),
            fallback: FallbackUsage::default(),
        }
    }

    /// Removes usage that has expired at `now`.
    #[inline]
    pub fn expire(&mut self, now: Millis) {
        let (limit, retention) = (self.limit, self.limit.retention());
        self.confirmed.expire(&limit, now);
        self.reported_base += self.in_flight.expire(&limit, now);
        self.unsent.expire(&limit, now);
        self.refunds.skip_while(|refund| match limit {
            Limit::Bucket(_) => refund.position <= now,
            _ => refund.at + retention <= now,
        });
        if self.fleet.at + retention <= now {
            self.fleet.level = 0;
        }
        if self.fallback.at + retention <= now {
            self.fallback.permits = 0;
        }
    }

    /// Returns the time at which all state in the entry has expired.
    pub fn expires_at(&self) -> Millis {
        let has_remote_state = self.fleet.level > 0 || self.reset_mark != 0;
        let times = [
            self.confirmed.newest(),
            self.in_flight.newest(),
            self.unsent.newest(),
            self.refunds.items.iter().map(|refund| refund.at).max(),
            (self.writer != Writer::default()).then_some(self.sent_at),
            has_remote_state.then_some(self.fleet.at),
        ];
        let latest = times.into_iter().flatten().max();
        latest.map_or(0, |latest| latest + self.limit.retention())
    }

    /// Returns the eviction weight: the permits that evicting this entry would lose.
    pub fn weight(&self) -> Permits {
        // An entry with a reset mark is needed to replay the reset after data loss.
        let reset = self.limit.capacity() * Permits::from(self.reset_mark != 0);
        let local = self.confirmed.total() + self.in_flight.total() + self.unsent.total();
        local.max(self.fleet.level / self.limit.unit()).max(reset)
    }

    /// Returns a copy that takes over this entry's writer and all its unconfirmed changes. This
    /// entry continues with a new writer.
    pub fn hand_over(&mut self) -> Self {
        let copy = self.clone();
        *self = Self {
            confirmed: self.merge_batches(),
            created_at: self.created_at,
            reset_mark: self.reset_mark,
            fleet: self.fleet,
            fallback: self.fallback,
            ..Self::new(self.limit)
        };
        copy
    }

    /// Returns the permits of all three lists, without the refunded ones.
    fn merge_batches(&self) -> Batches {
        let mut all = self.confirmed.clone();
        all.add_all(&self.in_flight);
        all.add_all(&self.unsent);
        for refund in &self.refunds.items {
            let (at, permits) = (refund.at, refund.permits);
            all.remove(Batch { at, permits });
        }
        all
    }

    /// Returns `fleet.level` minus the amount that has leaked until `now`.
    fn get_fleet_level(&self, now: Millis) -> u64 {
        let leaked = self.limit.leak(now.saturating_sub(self.fleet.at));
        self.fleet.level.saturating_sub(leaked)
    }

    /// Removes all permits and refunds, and sets a fence.
    fn clear_permits(&mut self, now: Millis) {
        self.reported_base += std::mem::take(&mut self.in_flight).total();
        self.refunds.skip_while(|_| true);
        (self.confirmed, self.unsent) = Default::default();
        self.created_at = 0;
        self.set_fence(now);
    }

    fn set_fence(&mut self, now: Millis) {
        self.writer.set_fence();
        self.sent_at = now;
    }
}
