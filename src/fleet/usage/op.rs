//! The operations on one key in Redis, and their results.

use super::billing::RowResult;
use super::limit::Limit;
use super::writer::OpId;
use crate::fleet::key::{Digest, ZoneId};
use crate::limiter::{Decision, Millis, Permits, Rule};

/// A key, and the limit that applies to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Key {
    pub zone: ZoneId,
    pub digest: Digest,
    pub limit: Limit,
}

impl Key {
    pub fn new(zone: ZoneId, digest: Digest, rule: &Rule) -> Self {
        let limit = rule.into();
        Self {
            zone,
            digest,
            limit,
        }
    }

    /// Returns the key for an operation that must keep the anchor of the row's last request.
    pub fn without_anchor(mut self) -> Self {
        if let Limit::Calendar(calendar) = &mut self.limit {
            *calendar = calendar.without_anchor();
        }
        self
    }
}

/// A change of a key's row in a billing zone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowCommand {
    /// Starts a new generation with this usage. With 0, it resets a key of any zone.
    SetUsage(Permits),
    /// Adds `amount` to the period's credit, unless a credit had the same low 48 bits of `id`.
    Credit { amount: Permits, id: u64 },
    /// Sets bits in the period's mask of reported thresholds.
    Notify(u8),
}

/// The action that the script performs after it has applied the node's changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    /// Admits up to `requests` requests of `cost` each. With 0 requests, it only reads.
    Debit {
        cost: Permits,
        requests: Permits,
    },
    Command(RowCommand),
    /// Applies only the changes. If the key is absent, it is published in `Feed::Absent`.
    Sync,
    /// Verifies all that the node stores about the key, and publishes nothing in `Feed::Absent`.
    Reconcile,
}

impl Action {
    /// Returns the cost and the number of requests.
    pub fn get_debit(self) -> (Permits, Permits) {
        match self {
            Self::Debit { cost, requests } => (cost, requests),
            Self::Command(_) | Self::Sync | Self::Reconcile => (0, 0),
        }
    }

    pub fn is_reset(self) -> bool {
        matches!(self, Self::Command(RowCommand::SetUsage(_)))
    }
}

/// What an operation has carried to Redis.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Report {
    pub op: OpId,
    /// The node's version of the key. In a billing zone, `reset_mark` is the generation.
    pub created_at: Millis,
    pub reset_mark: u64,
    /// The running totals that a reply confirms.
    pub totals: [u64; 2],
    /// In a billing zone, the end of the period.
    pub period_end: Millis,
    pub is_reset: bool,
    pub has_label: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Status {
    Applied,
    /// Applied to a key that did not exist.
    Absent,
    /// Not applied: the key was lost or reset since the node's last operation.
    VersionMismatch,
    /// Not applied: Redis has no memory for another key.
    OutOfMemory,
    /// Not applied: the deadline has passed, or the period is not the current one.
    Expired,
    /// Not applied: Redis has seen this sequence number, or a fence after it.
    Duplicate,
}

impl Status {
    pub fn from_code(code: u64) -> Self {
        match code {
            0 => Self::Applied,
            1 => Self::Absent,
            2 => Self::VersionMismatch,
            3 => Self::OutOfMemory,
            4 => Self::Expired,
            _ => Self::Duplicate,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct OpResult {
    pub status: Status,
    /// The key's creation time on Redis's clock, or 0 if it does not exist.
    pub created_at: Millis,
    /// Identifies the last reset, until all earlier usage has expired. Otherwise 0.
    pub reset_mark: u64,
    /// The number of admitted requests. For `Status::VersionMismatch`, 1 if the key has a record of
    /// this writer.
    pub admitted: Permits,
    /// The timestamp of their batch. In a billing zone, and for `Status::Expired`, Redis's time.
    /// For `Status::Duplicate`, how far Redis's sequence number is ahead.
    pub timestamp: Millis,
    /// A quota's usage or a bucket's level after the operation.
    pub level: u64,
    /// The time until a quota's usage decreases. For `Status::VersionMismatch`, the age of the
    /// reset.
    pub reset_ms: Millis,
    /// The time until a quota can admit another request.
    pub wait_ms: Millis,
    /// All 0 outside a billing zone.
    pub row: RowResult,
}

impl OpResult {
    /// Returns the level after the first `index` requests of a debit.
    pub fn level_after(&self, limit: &Limit, cost: Permits, index: Permits) -> u64 {
        let later = self.admitted.saturating_sub(index).saturating_mul(cost);
        self.level
            .saturating_sub(later.saturating_mul(limit.unit()))
    }

    /// Returns the decision of the request at `index`, as if the requests had been sent separately.
    pub fn build_decision(&self, limit: &Limit, cost: Permits, index: Permits) -> Decision {
        let before = self.level_after(limit, cost, index);
        match limit {
            Limit::Calendar(calendar) => {
                calendar.decide_usage(before, self.row.period.credit, cost, self.reset_ms)
            }
            _ => limit.build_decision(before, cost, self.reset_ms, self.wait_ms),
        }
    }
}
