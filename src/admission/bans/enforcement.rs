//! The effect of a key's ban and override on its check.

use crate::admission::cause::Cause;
use crate::admission::check_state::CheckState;
use crate::admission::event_loop::EventLoop;
use crate::admission::zone::Zone;
use crate::limiter::bans::Ban;
use crate::limiter::{Decision, Millis, Rule};

pub fn refuse_as_banned(check: &mut CheckState, wait_ms: Millis, events: &dyn EventLoop) {
    check.decision = Decision {
        limit: check.rule.capacity(),
        remaining: 0,
        reset_ms: wait_ms,
        wait_ms,
        ..check.decision
    };
    check.refuse(Cause::Banned);
    check.decided_at = Some(events.now());
}

impl Zone {
    /// Applies the key's override to `check.rule`, and returns the key's ban.
    #[inline]
    pub(in crate::admission) fn apply_override(
        &self,
        check: &mut CheckState,
        events: &dyn EventLoop,
    ) -> Option<Ban> {
        let restrictions = self.get_restrictions(check.id, events);
        if let Some(active_override) = restrictions.limit {
            check.rule_after_override = Some(check.rule);
            check.rule = self.replace_limit(&check.rule, active_override.limit);
        }
        restrictions.ban
    }

    /// Refuses `check` until `ban` has ended and the key's usage would admit it.
    #[inline(never)]
    pub(in crate::admission) fn apply_ban(
        &'static self,
        check: &mut CheckState,
        ban: Ban,
        events: &dyn EventLoop,
    ) {
        // A banned key causes no call to Redis, so the ban records how long its usage lasts.
        let mut wait_ms = ban.ttl_ms + self.redis().map_or(0, |_| ban.wait_after_ms);
        if let Some(refusal) =
            (self.backend()).find_refusal(&self.table, check, &check.rule, events)
        {
            (wait_ms, check.decision.excess) = (wait_ms.max(refusal.wait_ms), refusal.excess);
        } else if check.cause == Cause::ExceedsLimit && matches!(check.rule, Rule::Calendar(_)) {
            // The key's credit may admit a cost above its limit.
            check.cause = Cause::OverLimit;
        }
        refuse_as_banned(check, wait_ms, events);
    }

    /// Shortens the wait of a refusal that ends with the key's override.
    pub(in crate::admission) fn limit_wait_to_override(
        &'static self,
        check: &mut CheckState,
        events: &dyn EventLoop,
    ) {
        let wait_ms = match check.cause {
            Cause::OverLimit | Cause::Banned => check.decision.wait_ms,
            Cause::ExceedsLimit => Millis::MAX,
            Cause::MissingKey | Cause::AmbiguousKey => return,
        };
        let Some(wait_ms) = self.find_wait_after_override(check, wait_ms, events) else {
            return;
        };
        let ban = self.get_restrictions(check.id, events).ban;
        let wait_ms = wait_ms.max(ban.map_or(0, |ban| ban.ttl_ms));
        (check.decision.wait_ms, check.decision.reset_ms) = (wait_ms, wait_ms);
        check.is_provisional |= check.cause == Cause::ExceedsLimit;
        check.cause = ban.map_or(Cause::OverLimit, |_| Cause::Banned);
    }

    /// If `wait_ms` outlasts the key's override, and the key's regular rule can admit `check`,
    /// returns `max(rest of the override, wait under that rule)`.
    pub(in crate::admission) fn find_wait_after_override(
        &'static self,
        check: &CheckState,
        wait_ms: Millis,
        events: &dyn EventLoop,
    ) -> Option<Millis> {
        let regular_rule = check.rule_after_override?;
        let active_override = self.get_restrictions(check.id, events).limit;
        let override_ms = active_override.map_or(0, |limit| limit.ttl_ms);
        let min_capacity = check.cost.max(check.settle.is_some().into());
        (wait_ms > override_ms && (1..=regular_rule.ceiling()).contains(&min_capacity)).then(|| {
            let refusal = (self.backend()).find_refusal(&self.table, check, &regular_rule, events);
            override_ms.max(refusal.map_or(0, |refusal| refusal.wait_ms))
        })
    }
}
