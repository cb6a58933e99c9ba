//! The combined result of a transaction's decisions.

use std::cmp::Reverse;

use super::cause::Cause;
use super::check::Check;
use super::check_state::Source;
use super::event_loop::Requester;
use super::key_id::KeyId;
use super::zone::Zone;
use crate::config::Tier;
use crate::limiter::{Fingerprint, KeyName, Millis, Permits};
use crate::reason::Reason;

/// The values of `$origin_limit_status`. If several apply, the greatest is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Status {
    Passed,
    DelayedDryRun,
    Delayed,
    RejectedDryRun,
    Stale,
    Rejected,
}

impl Status {
    pub fn name(self) -> &'static str {
        match self {
            Self::Passed => "PASSED",
            Self::DelayedDryRun => "DELAYED_DRY_RUN",
            Self::Delayed => "DELAYED",
            Self::RejectedDryRun => "REJECTED_DRY_RUN",
            Self::Stale => "STALE",
            Self::Rejected => "REJECTED",
        }
    }

    #[inline(always)]
    pub(super) fn from_check(check: &Check) -> Self {
        match (check.is_refused(), check.is_dry_run()) {
            (false, _) if check.decision.wait_ms == 0 => Self::Passed,
            (false, true) => Self::DelayedDryRun,
            (false, false) => Self::Delayed,
            (true, true) => Self::RejectedDryRun,
            (true, false) => Self::Rejected,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Outcome {
    pub status: Status,
    pub tier: Tier,
    pub is_dry_run: bool,
    /// For a refusal, the time until every zone would admit the request. Otherwise its delay.
    pub wait_ms: Millis,
    /// The first zone that refuses, else the one with the longest delay, else the tightest.
    pub zone: &'static Zone,
    pub fingerprint: Fingerprint,
    pub id: KeyId,
    pub source: Source,
    pub cause: Cause,
    /// `None` unless `zone` refuses.
    pub reason: Option<Reason>,
    /// The key's limit in `zone`, with its plan and its override.
    pub limit: Permits,
    /// The key's usage in `zone`, if the decision has read it.
    pub used: Option<Permits>,
    /// The excess that `limit_req` logs, in thousandths of a request.
    pub excess: u64,
    /// The permits left in the refusing zone with the longest wait, or else in the tightest zone.
    pub remaining: Permits,
}

impl Outcome {
    /// Whether `id` and `limit` describe a key. They do not if it is missing or ambiguous.
    pub fn has_key(&self) -> bool {
        !self.cause.is_invalid_key()
    }

    /// Returns the key's id and label, as the API names it.
    pub fn get_key_name(&self, requester: &dyn Requester) -> Option<KeyName> {
        (self.has_key()).then(|| KeyName::new(self.id.0, &requester.get_label(self.zone.name())))
    }

    /// `checks` is a decided transaction, which is never empty.
    pub fn from_checks(checks: &[Check]) -> Self {
        let mut reported_check = &checks[0];
        let (mut slowest, mut tightest) = (reported_check, reported_check);
        for check in &checks[1..] {
            // A refusal takes precedence over every admission.
            if check.is_refused() != reported_check.is_refused() {
                if check.is_refused() {
                    (reported_check, slowest) = (check, check);
                }
                continue;
            }
            // Among equal delays, `limit_req` logs the last.
            if check.decision.wait_ms >= slowest.decision.wait_ms {
                slowest = check;
            }
            if check.is_refused() && check.cause > reported_check.cause {
                reported_check = check;
            }
            if get_tightness(check) < get_tightness(tightest) {
                tightest = check;
            }
        }
        let wait_ms = slowest.decision.wait_ms;
        match reported_check.is_refused() {
            true => tightest = slowest,
            false => reported_check = if wait_ms == 0 { tightest } else { slowest },
        }
        Self {
            status: Status::from_check(slowest),
            tier: reported_check.tier,
            is_dry_run: reported_check.is_dry_run(),
            wait_ms,
            zone: reported_check.zone,
            fingerprint: reported_check.fingerprint,
            source: reported_check.source,
            id: reported_check.id,
            cause: reported_check.cause,
            reason: reported_check.get_reason(),
            limit: match reported_check.decided_at {
                Some(_) => reported_check.decision.limit,
                None => reported_check.rule.capacity(),
            },
            used: (reported_check.decided_at.is_some() && reported_check.cause != Cause::Banned)
                .then(|| reported_check.get_usage()),
            excess: reported_check.decision.excess,
            remaining: tightest.decision.remaining,
        }
    }
}

/// Orders checks by the fewest permits left, and then by the latest reset.
#[inline(always)]
pub(super) fn get_tightness(check: &Check) -> (Permits, Reverse<Millis>) {
    (check.get_remaining(), Reverse(check.decision.reset_ms))
}
