//! A node's slot limit for a key during an outage.
//!
//! An uncontended key gets limit / nodes. For a contended key, that share plus the slots that other
//! nodes hold would exceed the limit. Each node is therefore first limited to its baseline, which
//! preserves the limit through a failover.

use crate::limiter::{Millis, Permits, SECOND};

/// A key is contended for this long after a reply with a rejection or a non-empty wait queue.
const CONTENTION_TTL: Millis = 2 * SECOND;

/// Redis reassigns a partitioned node's slots after `LEASE_TTL`. The node must drop its baseline
/// before the next holder's lease can expire too.
const BASELINE_HOLD_TIME: Millis = 5 * SECOND;

/// The time that other nodes need after an outage to reconnect and resend their slots.
const RECOVERY_PERIOD: Millis = 1500;

#[derive(Default)]
pub(super) struct FallbackShare {
    /// The node's slot count before the first unconfirmed change.
    baseline: Option<Permits>,
    contended_until: Millis,
    outage: Option<Outage>,
}

#[derive(Clone, Copy)]
struct Outage {
    began_at: Millis,
    was_contended: bool,
    ended_at: Option<Millis>,
}

impl FallbackShare {
    /// Must be called before the node acquires or releases a slot.
    pub fn record_baseline(&mut self, node_in_flight: Permits) {
        self.baseline.get_or_insert(node_in_flight);
    }

    /// Starts or extends an outage, after a failed call or possible data loss.
    pub fn record_failure(&mut self, now: Millis) {
        self.end_recovery(now);
        let outage = self.outage.get_or_insert(Outage {
            began_at: now,
            was_contended: now < self.contended_until,
            ended_at: None,
        });
        outage.ended_at = None;
    }

    pub fn record_reply(&mut self, is_contended: bool, now: Millis) {
        if is_contended {
            self.contended_until = now + CONTENTION_TTL;
        }
        self.end_recovery(now);
        match &mut self.outage {
            Some(outage) => _ = outage.ended_at.get_or_insert(now),
            None => self.baseline = None,
        }
    }

    /// Returns the node's limit for a request that Redis has admitted.
    pub fn get_online_limit(&self, limit: Permits, nodes: u64, now: Millis) -> Permits {
        match self.outage {
            Some(outage) if outage.was_contended => self.get_offline_limit(limit, nodes, now),
            _ => limit,
        }
    }

    /// Returns the node's limit without Redis. Summed over all nodes, it is at most 1.5 * `limit`.
    pub fn get_offline_limit(&self, limit: Permits, nodes: u64, now: Millis) -> Permits {
        let baseline = self.baseline.unwrap_or(0);
        let share = match self.baseline_held_until() {
            Some(until) if now < until => baseline,
            _ => baseline
                .clamp(limit / nodes, limit * 3 / (2 * nodes))
                .max(1),
        };
        share.min(limit)
    }

    /// Returns false if the value is equivalent to the default at `now`.
    pub fn has_state(&self, now: Millis) -> bool {
        now < self.contended_until || self.baseline_held_until().is_some_and(|until| now < until)
    }

    fn baseline_held_until(&self) -> Option<Millis> {
        let outage = self.outage.filter(|outage| outage.was_contended)?;
        Some(outage.began_at + BASELINE_HOLD_TIME)
    }

    fn end_recovery(&mut self, now: Millis) {
        let has_recovered = |outage: &mut Outage| {
            outage
                .ended_at
                .is_some_and(|at| now >= at + RECOVERY_PERIOD)
        };
        if self.outage.take_if(has_recovered).is_some() {
            self.baseline = None;
        }
    }
}
