//! Bounds that the reference history places on lookups and decisions.

use origin_limit::fleet::Source;
use origin_limit::limiter::{Millis, Permits, Rule, SECOND};

use super::{Admission, FaultModel, JITTER};
use crate::fleet::simulator::{CompletedRequest, Network};

impl FaultModel<'_> {
    /// Sums `permits` over the admissions of the last `time` milliseconds, or of the calendar
    /// period.
    pub(super) fn usage(&self, time: Millis, permits: impl Fn(&Admission) -> Permits) -> Permits {
        let (now, epoch) = (self.simulator.now, self.simulator.redis_epoch);
        let since = match self.rule {
            Rule::Calendar(calendar) => {
                calendar.get_period(epoch + now).start.saturating_sub(epoch)
            }
            _ => (now + 1).saturating_sub(time),
        };
        let admitted = self.histories[self.key].admitted.iter();
        admitted.filter(|item| item.at >= since).map(permits).sum()
    }

    /// Returns the usage that Redis or a running node must still store.
    fn get_durable_usage(&self, time: Millis) -> Permits {
        self.usage(time, |item| if item.may_be_lost { 0 } else { item.permits })
    }

    pub(super) fn max_retention(&self) -> Millis {
        let (until, time) = self.late_expiry;
        self.window + JITTER + if self.simulator.now < until { time } else { 0 }
    }

    /// Returns the maximum usage that Redis may report.
    fn upper_bound(&self, since: Millis) -> Permits {
        let is_exact =
            self.simulator.network == Network::Up && self.simulator.now >= self.late_expiry.0;
        self.usage(self.max_retention() + self.simulator.now - since, |item| {
            item.permits
                + if is_exact && !item.may_miss_refund {
                    0
                } else {
                    item.refunded
                }
        })
    }

    /// Returns the minimum usage that Redis must report.
    fn lower_bound(&self) -> Permits {
        if self.simulator.now < self.early_expiry_until {
            return 0;
        }
        let log = &self.histories[self.key];
        let window = self.window - JITTER;
        let live = self.get_durable_usage(window);
        let recent = self.usage(3 * self.window, |item| item.permits + item.refunded);
        // Permits expire early only together with an older permit of their batch.
        let early = match recent > self.usage(window, |item| item.permits + item.refunded) {
            false => 0,
            true if self.simulator.now < log.restored_until => log.largest_plan / 10 + recent / 5,
            true => log.largest_plan / if self.slack > 0 { 50 } else { 20 },
        };
        live.saturating_sub(early + log.largest_plan * self.slack / 10_000)
    }

    pub(super) fn check_lookup(&mut self) {
        let (node, rule, since) = (self.choose_node(), self.rule(), self.simulator.now);
        let used = self.simulator.get_usage(node, &rule);
        let is_up = self.simulator.network == Network::Up;
        let (lower_bound, upper_bound) = (
            self.lower_bound() * Permits::from(is_up),
            self.upper_bound(since),
        );
        assert!(
            (lower_bound..=upper_bound).contains(&used),
            "{used} is not in {lower_bound}..={upper_bound}"
        );
        self.totals.exact_lookups += usize::from(lower_bound == upper_bound && used > 0);
    }

    pub(super) fn check_decisions(&mut self) -> Vec<CompletedRequest> {
        self.simulator.finish_requests();
        let completed = std::mem::take(&mut self.simulator.completed);
        let admitted = || completed.iter().filter(|item| item.result.decision.allowed);
        self.log().admitted.extend(admitted().map(|item| Admission {
            at: item.at,
            permits: item.request.cost,
            node: item.request.node,
            may_be_lost: false,
            reservation: Some(item.result),
            is_charge: false,
            refunded: 0,
            may_miss_refund: false,
        }));
        let (plan, largest_plan) = (self.log().plan, self.log().largest_plan);
        let charged = self.usage(2 * self.window, |item| {
            item.permits * Permits::from(item.is_charge)
        });
        let by_fallback = admitted().filter(|item| item.result.source == Source::Fallback);
        let by_fallback = by_fallback.count();
        if self.simulator.now < self.early_expiry_until {
            // No bound applies after a forward clock step has expired permits.
        } else if self.simulator.network != Network::Up && admitted().next().is_some() {
            let min_fleet_bound = largest_plan + self.node_count as Permits * self.largest_cost;
            let bound =
                (largest_plan * 5 / 2).max(min_fleet_bound) + largest_plan * self.slack / 10_000;
            let usage = self.get_durable_usage(self.window);
            assert!(
                usage <= bound + 2 * charged,
                "the fallback admitted {usage} of {plan}"
            );
        } else if admitted().next().is_some() {
            // A node keeps its slack budget until it reads a smaller plan or another node's charge.
            let bound = if self.slack > 0 && (plan < largest_plan || charged > 0) {
                Permits::MAX
            } else {
                plan
            };
            let lower_bound = self.lower_bound();
            let may_exceed_plan = self.slack > 0 && self.simulator.now < self.log().restored_until;
            assert!(
                lower_bound <= bound || may_exceed_plan,
                "{lower_bound} of {plan} admitted"
            );
        }
        for item in completed
            .iter()
            .filter(|item| !item.result.decision.allowed)
        {
            let (decision, cost) = (item.result, item.request.cost);
            let max_wait_ms = if decision.is_share_exhausted {
                5 * SECOND
            } else {
                self.window
            };
            assert!(
                (1..=max_wait_ms).contains(&decision.decision.wait_ms),
                "{item:?}"
            );
            let is_over = self.upper_bound(item.request.at) + cost > plan;
            assert!(
                is_over || decision.is_share_exhausted,
                "a compliant client: {item:?}"
            );
            self.totals.refused += 1;
        }
        self.totals.admitted += admitted().count();
        self.totals.by_fallback += by_fallback;
        completed
    }
}
