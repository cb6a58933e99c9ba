//! The data of one check: its inputs, the zone's decision, and the resulting charge.

use super::cause::Cause;
use super::fleet::Ticket;
use super::key_id::KeyId;
use crate::config::Tier;
use crate::fleet::leases::Claim;
use crate::limiter::{
    Decision, Fingerprint, Millis, Permits, PreparedUpdate, Reservation, Rule, SlotHandle,
};
use crate::reason::Reason;

/// The caller's index of the value that holds a final cost.
pub type SettleId = u32;

/// The origin of a decision. If several apply, the greatest is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Local,
    Redis,
    Fallback,
}

impl Source {
    pub fn name(self) -> &'static str {
        match self {
            Self::Local => "local",
            Self::Redis => "redis",
            Self::Fallback => "fallback",
        }
    }
}

/// Whether a limit is enforced. A block's limits are decided in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DryRun {
    Off,
    /// `origin_limit_dry_run on`: the block's limits form one transaction, as if enforced.
    Block,
    /// The limit's own `dry_run` parameter: it forms a transaction by itself.
    Explicit,
}

/// The resources that a check holds in its zone's backend.
pub(super) enum Charge {
    None,
    /// A local admission that is computed but not yet stored.
    Prepared(PreparedUpdate<'static>),
    /// Permits of a local quota or rate.
    Permits(Reservation),
    /// Slots of a local zone.
    Slots(SlotHandle),
    /// A call to Redis. It is refunded unless its transaction commits.
    Requested(Ticket),
    /// Permits of a quota or rate in Redis.
    RedisPermits(Ticket),
    /// Slots in Redis from the time of the call, and their copy in the node's table once granted.
    RedisSlots(Claim, Option<SlotHandle>),
    /// A charge that can no longer change.
    Final,
}

// With an integer on each side of `rule`, the compiler copies it directly into a new check.
#[repr(C)]
pub struct CheckState {
    pub id: KeyId,
    pub fingerprint: Fingerprint,
    /// The zone's rule with the key's plan and the limit's burst, and later with its override.
    pub rule: Rule,
    /// The reserved cost until [`Check::settle`](super::Check::settle), then the final cost.
    pub cost: Permits,
    /// An admission until the zone has decided.
    pub decision: Decision,
    /// Set if `cost` is a reservation.
    pub settle: Option<SettleId>,
    pub tier: Tier,
    pub dry_run: DryRun,
    /// The fetch is in the gate's queue, so the fleet reserves released slots for its node.
    pub is_queued: bool,
    pub source: Source,
    /// The cause, if `decision` is a refusal.
    pub cause: Cause,
    /// The refusal does not prove that the key is over its limit, so it starts no ban.
    pub is_provisional: bool,
    /// The charge is refunded before the response, unless a backend gets the request.
    pub(super) is_refund_due: bool,
    pub(super) is_transaction_start: bool,
    /// The monotonic time of `decision`. `None` if the key's usage was not read.
    pub decided_at: Option<Millis>,
    /// The polling interval for slots in Redis, which sends no notification of a release.
    pub(super) retry_ms: Option<Millis>,
    /// The key's rule without its override, if it has one.
    pub(super) rule_after_override: Option<Rule>,
    pub(super) charge: Charge,
}

impl CheckState {
    #[inline(always)]
    pub(super) fn new(key: (Fingerprint, KeyId), rule: Rule, cost: Permits, tier: Tier) -> Self {
        Self {
            fingerprint: key.0,
            id: key.1,
            rule,
            cost,
            settle: None,
            tier,
            dry_run: DryRun::Off,
            is_queued: false,
            decision: Decision {
                allowed: true,
                ..Decision::default()
            },
            decided_at: None,
            source: Source::Local,
            cause: Cause::OverLimit,
            is_provisional: false,
            retry_ms: None,
            rule_after_override: None,
            is_transaction_start: false,
            is_refund_due: false,
            charge: Charge::None,
        }
    }

    /// Refuses the check without reading the key's usage.
    #[inline]
    pub fn refuse(&mut self, cause: Cause) {
        (self.decision.allowed, self.cause) = (false, self.cause.max(cause));
    }

    #[inline]
    pub fn is_refused(&self) -> bool {
        !self.decision.allowed
    }

    /// Returns `None` unless the check is refused.
    pub fn get_reason(&self) -> Option<Reason> {
        self.is_refused().then_some(match self.cause {
            Cause::OverLimit if self.source == Source::Fallback && self.is_provisional => {
                Reason::FallbackShare
            }
            Cause::OverLimit if self.rule_after_override.is_some() => Reason::OverOverride,
            Cause::OverLimit => Reason::OverLimit,
            Cause::Banned => Reason::Banned,
            Cause::ExceedsLimit => Reason::ExceedsLimit,
            Cause::MissingKey => Reason::MissingKey,
            Cause::AmbiguousKey => Reason::AmbiguousKey,
        })
    }

    #[inline]
    pub fn is_dry_run(&self) -> bool {
        self.dry_run != DryRun::Off
    }

    #[inline]
    pub fn is_charged(&self) -> bool {
        match self.charge {
            Charge::Permits(_) | Charge::Slots(_) | Charge::RedisPermits(_) | Charge::Final => true,
            Charge::RedisSlots(_, ref local_slots) => local_slots.is_some(),
            Charge::None | Charge::Prepared(_) | Charge::Requested(_) => false,
        }
    }

    /// Whether the charge can change after admission: by `settle=`, or by a refund at the gate.
    #[inline]
    pub(super) fn is_refundable(&self) -> bool {
        self.settle.is_some() || self.tier != Tier::Edge
    }

    /// Returns `settle` if the check holds a reservation that is not settled yet.
    #[inline]
    pub fn get_pending_settlement(&self) -> Option<SettleId> {
        (self.settle)
            .filter(|_| matches!(self.charge, Charge::Permits(_) | Charge::RedisPermits(_)))
    }

    /// Returns the key's remaining permits. `decision.remaining` assumes that `cost` was charged.
    #[inline]
    pub fn get_remaining(&self) -> Permits {
        match self.decision.allowed && (!self.is_charged() || self.is_refund_due) {
            true => (self.decision.remaining.saturating_add(self.cost))
                .saturating_sub(self.get_admitted_overage())
                .min(self.decision.limit),
            false => self.decision.remaining,
        }
    }

    /// Returns the key's usage after the decision. It may be above the limit.
    pub fn get_usage(&self) -> Permits {
        if let overage @ 1.. = self.get_admitted_overage() {
            return self.decision.limit + overage - if self.is_charged() { 0 } else { self.cost };
        }
        let overdraft = match self.rule {
            _ if !self.is_refused() => 0,
            Rule::Window(_) | Rule::Slots(_) | Rule::Calendar(_) => self.decision.excess / 1000,
            // A bucket's excess excludes its first request.
            Rule::Bucket(_) => {
                (self.decision.excess.div_ceil(1000) + 1).saturating_sub(self.decision.limit)
            }
        };
        self.decision.limit - self.get_remaining() + overdraft.saturating_sub(self.cost)
    }

    /// For an admission by `overage=`, returns how far the usage with `cost` is above the limit.
    #[inline]
    fn get_admitted_overage(&self) -> Permits {
        match self.rule {
            Rule::Calendar(_) if self.decision.allowed => self.decision.excess / 1000,
            _ => 0,
        }
    }

    /// Returns the time from `now` until more of the key's limit is available.
    pub fn get_reset_ms(&self, now: Millis) -> Millis {
        (self.decided_at.unwrap_or(now))
            .saturating_add(self.decision.reset_ms)
            .saturating_sub(now)
    }

    #[inline]
    pub(super) fn take_charge(&mut self) -> Charge {
        std::mem::replace(&mut self.charge, Charge::None)
    }
}
