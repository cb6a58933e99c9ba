//! `KeyState`: what a node stores about one key, in a ledger entry or in a billing row.

use super::entry::{Batch, Batches};
use super::limit::Limit;
use super::op::{Action, OpResult, Report};
use super::receipt::Receipt;
use crate::limiter::{Decision, Millis, Permits};

/// The permits that the fallback admitted. They persist, so a second outage grants no new share.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct FallbackUsage {
    pub permits: Permits,
    /// The level of the fallback bucket, if there is one.
    pub level: u64,
    pub at: Millis,
    /// The node's usage at the start of the outage.
    pub baseline: Option<Permits>,
}

/// The inputs of a script argument that the key's state does not have.
pub(super) struct OpContext<'a> {
    pub action: Action,
    /// The time on Redis's clock after which the script returns `Status::Expired`.
    pub deadline: Millis,
    /// An upper bound of the current time on Redis's clock, if it is known.
    pub redis_time: Option<Millis>,
    pub has_slack: bool,
    /// The source of a new writer's ID.
    pub random: u64,
    /// Changes when the node restarts.
    pub boot_id: u8,
    pub label: &'a str,
}

/// What other nodes, and the caller, must learn from a reply.
#[derive(Clone, Copy, Default)]
pub(super) struct ReplyEffects {
    /// Redis had lost usage of this node.
    pub is_lost: bool,
    /// The operation has brought a reset to Redis.
    pub is_reset: bool,
    /// Redis has this node's reset, and the node has not yet read the key in `Feed::Changed`.
    pub has_unannounced_reset: bool,
    /// The key in Redis is not the one that this node knew, so other nodes may not know it either.
    pub is_new_version: bool,
    /// The operation was fenced, so its debit became unsent permits.
    pub is_fenced: bool,
}

/// Times are on the zone's clock. Every method runs under the key's lock.
pub(super) trait KeyState {
    fn limit(&self) -> Limit;

    /// Returns the usage at which requests are refused.
    fn get_capacity(&self) -> Permits;

    /// Returns the permits that this node has admitted and not refunded.
    fn get_local_batches(&self, now: Millis) -> Batches;

    /// Returns the expiry time of a permit that was admitted at `at`.
    fn get_expiry_time(&self, at: Millis) -> Millis;

    fn fallback_mut(&mut self) -> &mut FallbackUsage;

    /// Returns the decision for a lower bound of the key's usage.
    fn decide_by_known_usage(&self, cost: Permits, now: Millis) -> Decision;

    /// Returns whether the usage that Redis has confirmed is enough to refuse `cost`.
    fn is_exhausted(&self, cost: Permits, now: Millis) -> bool;

    /// Returns the permits that Redis's last reply may not include.
    fn count_unconfirmed(&self) -> Permits;

    /// Returns the decision for the usage in Redis's last reply plus the unconfirmed permits.
    fn decide_by_last_reply(&self, cost: Permits, now: Millis) -> Decision;

    /// Adds `permits` that Redis has not counted. Up to `max_buffered` may share a timestamp.
    fn add_unsent(&mut self, permits: Permits, max_buffered: Permits, now: Millis);

    /// Fills in the fields of `receipt` that locate permits which were just added.
    fn complete_receipt(&self, receipt: &mut Receipt);

    /// Refunds up to `permits` unexpired permits of `receipt`. Returns how many.
    fn refund(&mut self, receipt: &Receipt, permits: Permits, now: Millis) -> Permits;

    /// Replaces the key's usage on this node. Only a billing row accepts a nonzero `used`.
    fn set_usage(&mut self, used: Permits, now: Millis);

    /// Makes every later operation carry a reset at `redis_time`, which Redis has not confirmed.
    fn defer_reset(&mut self, _redis_time: Millis, _now: Millis) {}

    /// Returns whether this node has reset the key, and Redis has not confirmed it.
    fn has_pending_reset(&self) -> bool;

    /// Records that the node has read the key in `Feed::Changed`, as all others will.
    fn confirm_announcement(&mut self) {}

    /// Returns whether a change that must not stay buffered has not been sent.
    fn needs_sync(&self, max_buffered: Permits) -> bool;

    /// Returns whether a change was sent, and Redis has not confirmed it.
    fn awaits_confirmation(&self) -> bool;

    /// Returns the key's last known creation time in Redis, or `None` if Redis need not have it.
    fn get_expected_version(&self) -> Option<Millis>;

    /// Appends the argument of an operation, which includes all unconfirmed changes.
    fn encode_op(&mut self, context: &OpContext, now: Millis, bytes: &mut Vec<u8>) -> Report;

    /// Handles an operation that Redis may or may not have applied.
    fn handle_failure(&mut self, report: &Report, now: Millis);

    /// Handles a reply with `Status::Applied` or `Status::Absent`. `debited` is what Redis admitted,
    /// at the time of the call.
    fn handle_success(
        &mut self,
        report: &Report,
        result: &OpResult,
        debited: Batch,
    ) -> ReplyEffects;

    /// Keeps the confirmed usage from being restored after data loss.
    fn discard_confirmed(&mut self) {}

    /// Adopts Redis's version of the key, after `Status::VersionMismatch`.
    fn handle_mismatch(&mut self, report: &Report, result: &OpResult, now: Millis) -> ReplyEffects;

    /// Handles `Status::Duplicate`. Redis's sequence number is `lead` ahead of the operation's.
    fn handle_duplicate(&mut self, report: &Report, lead: u64, now: Millis);
}
