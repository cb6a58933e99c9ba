//! A quota or a rate in this node's shared memory.

use std::marker::PhantomData;

use super::interface::{Backend, Table};
use crate::admission::check_state::{Charge, CheckState};
use crate::admission::event_loop::EventLoop;
use crate::limiter::{
    Algorithm, Bucket, Decision, Lookup, Millis, Permits, PreparedUpdate, Rule, SECOND, Window,
};

/// The algorithm that all rules of a zone have.
pub trait UsageAlgorithm: Algorithm {
    fn from_rule(rule: &Rule) -> &Self;
}

impl UsageAlgorithm for Window {
    #[inline(always)]
    fn from_rule(rule: &Rule) -> &Self {
        match rule {
            Rule::Window(window) => window,
            _ => unreachable!("a sliding window zone has a window rule"),
        }
    }
}

impl UsageAlgorithm for Bucket {
    #[inline(always)]
    fn from_rule(rule: &Rule) -> &Self {
        match rule {
            Rule::Bucket(bucket) => bucket,
            _ => unreachable!("a rate zone has a bucket rule"),
        }
    }
}

pub struct LocalUsage<A>(pub PhantomData<A>);

/// Stores the current time in `check`, and returns the limiter's `now` argument.
#[inline(always)]
pub(super) fn read_time(table: Table, check: &mut CheckState, events: &dyn EventLoop) -> Millis {
    check.decided_at = Some(events.now());
    table.get_time(&check.rule, events)
}

/// The cached clock lags, which must not cause the refusal of a compliant client. So a quota that
/// refuses by up to 1 s must decide again, if this function has advanced the clock.
#[inline(always)]
fn refresh_clock_for_refusal(check: &CheckState, events: &dyn EventLoop) -> bool {
    check.is_refused()
        && check.decision.wait_ms <= SECOND
        && !matches!(check.rule, Rule::Bucket(_))
        && events.refresh_clock()
}

/// Runs `decide`, and runs it again if [`refresh_clock_for_refusal`] requires it.
#[inline(always)]
pub(super) fn decide_at_current_time(
    table: Table,
    check: &mut CheckState,
    mut now: Millis,
    events: &dyn EventLoop,
    decide: impl Fn(&mut CheckState, Millis),
) {
    for may_refresh in [true, false] {
        decide(check, now);
        if !(may_refresh && refresh_clock_for_refusal(check, events)) {
            return;
        }
        now = read_time(table, check, events);
    }
}

impl<A: UsageAlgorithm> LocalUsage<A> {
    #[inline(always)]
    fn try_fast_path(
        table: Table,
        check: &mut CheckState,
        lookup: &Lookup<'static>,
        now: Millis,
    ) -> Option<PreparedUpdate<'static>> {
        let (algorithm, now) = (A::from_rule(&check.rule), table.storage.to_zone_time(now));
        lookup.try_fast_path(algorithm, check.cost, now, &mut check.decision)
    }

    #[inline(never)]
    fn prepare_slow_path(
        table: Table,
        check: &mut CheckState,
        lookup: Lookup<'static>,
        events: &dyn EventLoop,
    ) {
        let now = table.storage.to_zone_time(check.decided_at.unwrap_or(0));
        decide_at_current_time(table, check, now, events, |check, now| {
            let (key, algorithm) = ((check.fingerprint, &lookup), A::from_rule(&check.rule));
            let decision = &mut check.decision;
            let update =
                (table.limiter()).prepare_update(key, algorithm, check.cost, now, decision);
            check.charge = update.map_or(Charge::None, Charge::Prepared);
        });
    }

    #[inline(never)]
    fn acquire_slow_path(
        table: Table,
        check: &mut CheckState,
        lookup: Lookup<'static>,
        events: &dyn EventLoop,
    ) {
        let now = table.storage.to_zone_time(check.decided_at.unwrap_or(0));
        decide_at_current_time(table, check, now, events, |check, now| {
            let (key, decision) = ((check.fingerprint, &lookup), &mut check.decision);
            let rule = (&check.rule, A::from_rule(&check.rule));
            let reservation =
                (table.limiter()).reserve_after_lookup(key, rule, check.cost, now, decision);
            check.charge = reservation.map_or(Charge::None, Charge::Permits);
        });
    }
}

impl<A: UsageAlgorithm> Backend for LocalUsage<A> {
    fn prepare(&self, table: Table, check: &mut CheckState, now: Millis, events: &dyn EventLoop) {
        check.decided_at = Some(now);
        let lookup = table.limiter().look_up(check.fingerprint);
        match Self::try_fast_path(table, check, &lookup, now) {
            Some(update) => check.charge = Charge::Prepared(update),
            None => Self::prepare_slow_path(table, check, lookup, events),
        }
    }

    fn acquire(&self, table: Table, check: &mut CheckState, now: Millis, events: &dyn EventLoop) {
        check.decided_at = Some(now);
        let lookup = table.limiter().look_up(check.fingerprint);
        match Self::try_fast_path(table, check, &lookup, now).and_then(|update| update.commit()) {
            Some(reservation) => check.charge = Charge::Permits(reservation),
            None => Self::acquire_slow_path(table, check, lookup, events),
        }
    }

    fn settle(&self, table: Table, check: &mut CheckState, cost: Permits, events: &dyn EventLoop) {
        if let Charge::Permits(reservation) = check.take_charge()
            && cost != check.cost
        {
            let now = table.get_time(&check.rule, events);
            (table.limiter()).settle_reservation(
                check.fingerprint,
                &check.rule,
                reservation,
                cost,
                now,
            );
        }
    }

    fn refund(&self, table: Table, check: &mut CheckState, events: &dyn EventLoop) {
        self.settle(table, check, 0, events);
    }

    fn peek(&self, table: Table, check: &mut CheckState, events: &dyn EventLoop) {
        let now = read_time(table, check, events);
        decide_at_current_time(table, check, now, events, |check, now| {
            check.decision =
                (table.limiter()).peek_decision(check.fingerprint, &check.rule, check.cost, now);
        });
    }

    fn reset(&self, table: Table, check: &mut CheckState, events: &dyn EventLoop) {
        table.limiter().reset_usage(check.fingerprint);
        self.peek(table, check, events);
    }

    fn force_charge(&self, table: Table, check: &mut CheckState, events: &dyn EventLoop) {
        let now = table.get_time(&check.rule, events);
        let reservation =
            (table.limiter()).force_charge(check.fingerprint, &check.rule, check.cost, now);
        (check.charge, check.decided_at) = (Charge::Permits(reservation), Some(events.now()));
    }

    fn find_refusal(
        &self,
        table: Table,
        check: &CheckState,
        rule: &Rule,
        events: &dyn EventLoop,
    ) -> Option<Decision> {
        let now = table.get_time(rule, events);
        let decision = (table.limiter()).peek_decision(check.fingerprint, rule, check.cost, now);
        (!decision.allowed).then_some(decision)
    }
}
