//! The request and decision types of quotas and rates.

use super::entry::Batch;
use super::op::Key;
use super::receipt::Receipt;
use super::state::KeyState;
use crate::fleet::client::Source;
use crate::fleet::key::Digest;
use crate::fleet::key::ZoneId;
use crate::limiter::{Decision, Fingerprint, Millis, Permits, Rule};

#[derive(Clone, Copy)]
pub struct KeyRequest<'a> {
    pub zone: ZoneId,
    pub digest: Digest,
    /// Indexes the worker's rejection cache. A peek or a reset ignores it.
    pub fingerprint: Fingerprint,
    pub rule: &'a Rule,
    pub cost: Permits,
}

impl KeyRequest<'_> {
    #[inline]
    pub(super) fn key(&self) -> Key {
        Key::new(self.zone, self.digest, self.rule)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct UsageResult {
    pub decision: Decision,
    pub source: Source,
    /// `Some` if permits were charged.
    pub receipt: Option<Receipt>,
    /// After an admission, the milliseconds until a request of the same cost is allowed.
    pub next_admission_ms: Millis,
    /// True if the rejection is due to this node's fallback share, and not to the key's usage.
    pub is_share_exhausted: bool,
    /// True if the rejection is from the cache. A reset on another node may have invalidated it.
    pub is_cached: bool,
    /// 1 if a `RowCommand::Credit` was added, or the bits that a `RowCommand::Notify` was first to
    /// set.
    pub changes: u8,
}

impl UsageResult {
    /// Returns a decision without a receipt.
    pub(in crate::fleet) fn uncharged(decision: Decision, source: Source) -> Self {
        Self {
            decision,
            source,
            receipt: None,
            next_admission_ms: 0,
            is_share_exhausted: false,
            is_cached: false,
            changes: 0,
        }
    }
}

/// Returns `decision.wait_ms` for a rejection, and 0 for an admission, even a delayed one.
pub(super) fn get_retry_after_ms(decision: Decision) -> Millis {
    if decision.allowed {
        0
    } else {
        decision.wait_ms
    }
}

impl Receipt {
    /// Creates the receipt for `batch`, which the node has just added to `entry`.
    #[inline]
    pub(super) fn new(
        key: Key,
        fingerprint: Fingerprint,
        entry: &dyn KeyState,
        batch: Batch,
    ) -> Self {
        let mut receipt = Self {
            key,
            fingerprint,
            batch,
            timestamp: 0,
            level: 0,
            by_fallback: false,
            created_at: 0,
            reset_mark: 0,
        };
        entry.complete_receipt(&mut receipt);
        receipt
    }
}

#[derive(Debug)]
#[must_use]
pub enum Submission {
    Ready(UsageResult),
    /// [`Member::pop_decision`](crate::fleet::Member::pop_decision) returns the decision within
    /// `timeout=`.
    Pending,
}
