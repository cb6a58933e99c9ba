//! Random fleets with random faults, in virtual time. Every result is checked against a reference
//! history.
//!
//! `ORIGIN_LIMIT_TEST_SEEDS=100..200` selects other seeds.

mod checks;

use jiff::tz::TimeZone;
use origin_limit::fleet::{Source, UsageResult};
use origin_limit::limiter::{
    Calendar, CalendarUnit, DAY, HOUR, MINUTE, Millis, Permits, Rule, SECOND, Schedule, Window,
};
use testbed::redis::Redis;

use super::simulator::{Network, Simulator, create_nodes, get_seeds};

const STEPS: usize = 40;

/// The maximum delay between a node's admission and Redis's timestamp for it.
const JITTER: Millis = 5;

/// The time within which usage converges after a fault.
const RECOVERY: Millis = 2 * SECOND;

struct Admission {
    at: Millis,
    permits: Permits,
    node: usize,
    /// Redis lost it while its node was stopped.
    may_be_lost: bool,
    /// `None` after settlement, and for a forced charge.
    reservation: Option<UsageResult>,
    is_charge: bool,
    /// Refunded permits, which other nodes cannot observe during an outage.
    refunded: Permits,
    /// The ledger may have expired its batch early, in which case the node sends no refund.
    may_miss_refund: bool,
}

/// The reference history of one key.
#[derive(Default)]
struct KeyHistory {
    plan: Permits,
    largest_plan: Permits,
    admitted: Vec<Admission>,
    /// Before this time, Redis may contain restored permits, whose timestamps are coarser.
    restored_until: Millis,
}

#[derive(Debug, Default)]
struct Totals {
    admitted: usize,
    refused: usize,
    by_fallback: usize,
    exact_lookups: usize,
}

struct FaultModel<'m> {
    simulator: Simulator<'m>,
    random: fastrand::Rng,
    node_count: usize,
    rule: Rule,
    /// For a calendar quota, about the length of its periods.
    window: Millis,
    /// In basis points.
    slack: Permits,
    largest_cost: Permits,
    histories: [KeyHistory; 2],
    key: usize,
    /// An end time, and the delay by which permits may expire late until then, after a backward
    /// clock step or a freeze.
    late_expiry: (Millis, Millis),
    /// Before this time, permits may have expired early, after a forward clock step.
    early_expiry_until: Millis,
    totals: &'m mut Totals,
    trace: Vec<String>,
}

impl Drop for FaultModel<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let (now, network) = (self.simulator.now, self.simulator.network);
            println!("{}\n{now} ms: {network:?}", self.trace.join("\n"));
        }
    }
}

impl FaultModel<'_> {
    fn step(&mut self) {
        let key = self.random.usize(..2);
        self.choose_key(key);
        let action = self.random.u32(..28);
        self.trace.push(format!(
            "{} ms: action {action} on key {key}",
            self.simulator.now
        ));
        match action {
            0..=7 => self.send_traffic(),
            8..=10 => self
                .simulator
                .jump_clock(self.random.u64(..self.window / 2)),
            11 => self.simulator.jump_clock(self.window),
            12 => self.retry_after_refusal(),
            13 => self.change_plan(),
            14 => self.reset(),
            15 | 16 => self.inject_data_loss(|simulator| simulator.evict_key()),
            17 => self.inject_data_loss(|simulator| simulator.redis.flush_all()),
            18..=20 => self.inject_outage(),
            21 => self.step_clock(),
            22..=25 => {
                self.settle_reservations();
                self.simulator.run_for(SECOND);
            }
            _ => self.toggle_node(),
        }
        self.check_lookup();
    }

    fn choose_key(&mut self, key: usize) {
        (self.key, self.simulator.key) = (key, format!("key {key}"));
    }

    fn log(&mut self) -> &mut KeyHistory {
        &mut self.histories[self.key]
    }

    fn rule(&self) -> Rule {
        self.rule.with_plan(Some(self.histories[self.key].plan))
    }

    fn choose_node(&mut self) -> usize {
        self.random.choice(self.simulator.running_nodes()).unwrap()
    }

    /// Sends bursts of requests to one node, or to random nodes.
    fn send_traffic(&mut self) {
        let (rule, sticky_node) = (self.rule(), self.random.bool().then(|| self.choose_node()));
        let running = self.simulator.running_nodes();
        for _ in 0..self.random.u32(1..6) {
            for _ in 0..self.random.u32(1..12) {
                let node = sticky_node.unwrap_or(running[self.random.usize(..running.len())]);
                let cost = 1 + self.random.u64(..self.largest_cost) * self.random.u64(..2);
                self.simulator.send_request(node, &rule, cost);
            }
            self.check_decisions();
            self.simulator.run_for(self.random.u64(..20));
        }
    }

    /// Checks that `Retry-After` is sufficient and, in an exact zone, minimal.
    fn retry_after_refusal(&mut self) {
        let (node, rule) = (self.choose_node(), self.rule());
        let cost = self.random.u64(1..=rule.capacity());
        let request = |this: &mut Self| {
            this.simulator.send_request(node, &rule, cost);
            this.check_decisions()[0].result.decision
        };
        self.simulator.run_for(SECOND);
        let decision = request(self);
        if !decision.allowed && self.slack == 0 && self.simulator.now >= self.early_expiry_until {
            if decision.wait_ms > 2 * JITTER {
                self.simulator.jump_clock(decision.wait_ms - 2 * JITTER);
                let (node, now) = (self.choose_node(), self.simulator.now);
                assert!(self.simulator.get_usage(node, &rule) + cost > rule.capacity());
                self.simulator
                    .jump_clock(now + 2 * JITTER - self.simulator.now);
            } else {
                self.simulator.jump_clock(decision.wait_ms);
            }
            assert!(
                request(self).allowed,
                "waiting was not enough: {decision:?}"
            );
        }
    }

    /// Settles random reservations at a random cost, and sometimes adds a forced charge.
    fn settle_reservations(&mut self) {
        let (running, rule) = (self.simulator.running_nodes(), self.rule());
        let mut charges = Vec::new();
        let all = |item: &Admission| item.permits + item.refunded;
        let may_miss_refund = self.usage(2 * self.window, all)
            > self.usage(self.window - JITTER, all)
            || self.simulator.now < self.early_expiry_until;
        for item in &mut self.histories[self.key].admitted {
            let is_due = |_: &mut _| running.contains(&item.node) && self.random.u32(..3) == 0;
            if let Some(decision) = item.reservation.take_if(is_due) {
                let cost = self.random.u64(..=2 * item.permits) * self.random.u64(..2);
                self.simulator.settle(item.node, decision, cost);
                charges.push((item.node, cost.saturating_sub(item.permits)));
                item.refunded = item.permits.saturating_sub(cost);
                item.permits -= item.refunded;
                item.may_miss_refund = may_miss_refund;
            }
        }
        if self.random.u32(..4) == 0 {
            let (node, permits) = (self.choose_node(), self.random.u64(..=rule.capacity()));
            self.simulator.charge(node, &rule, permits);
            charges.push((node, permits));
        }
        let at = self.simulator.now;
        (self.log().admitted).extend(charges.into_iter().map(|(node, permits)| Admission {
            at,
            permits,
            node,
            may_be_lost: false,
            reservation: None,
            is_charge: true,
            refunded: 0,
            may_miss_refund: false,
        }));
    }

    fn change_plan(&mut self) {
        let (lower_bound, upper_bound) = (self.largest_cost, self.log().largest_plan);
        self.log().plan = self
            .random
            .u64(lower_bound.max(upper_bound / 2)..=upper_bound);
    }

    fn reset(&mut self) {
        let (node, rule) = (self.choose_node(), self.rule());
        assert_eq!(self.simulator.reset(node, &rule).source, Source::Redis);
        self.log().admitted.clear();
        self.simulator.run_for(RECOVERY);
    }

    fn inject_data_loss(&mut self, fault: impl FnOnce(&mut Simulator)) {
        fault(&mut self.simulator);
        self.record_data_loss();
        self.recover();
    }

    fn record_data_loss(&mut self) {
        let running = self.simulator.running_nodes();
        for item in self.histories.iter_mut().flat_map(|log| &mut log.admitted) {
            item.may_be_lost |= !running.contains(&item.node);
        }
    }

    /// Reads each key on one node, and waits until all nodes have restored it.
    fn recover(&mut self) {
        let chosen = self.key;
        for key in 0..self.histories.len() {
            self.choose_key(key);
            let (node, rule) = (self.choose_node(), self.rule());
            self.simulator.peek(node, &rule);
            self.log().restored_until = self.simulator.now + RECOVERY + 2 * self.window;
        }
        self.choose_key(chosen);
        self.simulator.run_for(RECOVERY);
    }

    /// Stops or freezes Redis one to three times. A stopped Redis may lose its data.
    fn inject_outage(&mut self) {
        for flap in (0..self.random.u32(1..4)).rev() {
            let (is_frozen, since) = (self.random.bool(), self.simulator.now);
            self.simulator.network = if is_frozen {
                Network::Frozen
            } else {
                Network::Down
            };
            for _ in 0..self.random.u32(1..4) {
                self.send_traffic();
                self.check_lookup();
                if self.random.bool() {
                    self.settle_reservations();
                }
                self.simulator.run_for(self.random.u64(..400));
            }
            if is_frozen {
                self.extend_retention(self.simulator.now - since);
            } else {
                self.simulator.disconnect();
                if self.random.bool() {
                    self.simulator.redis.flush_all();
                    self.record_data_loss();
                }
            }
            self.simulator.network = Network::Up;
            self.simulator.run_for(if flap > 0 {
                self.random.u64(..700)
            } else {
                RECOVERY
            });
        }
        self.recover();
    }

    fn extend_retention(&mut self, time: Millis) {
        let time = time + self.max_retention() - self.window;
        self.late_expiry = (
            self.simulator.now + 2 * self.window + RECOVERY,
            time + self.window,
        );
    }

    fn step_clock(&mut self) {
        // The history does not model periods across clock steps. `metering.rs` tests those.
        if let Rule::Calendar(_) = self.rule {
            return;
        }
        let step = self.random.choice([SECOND, HOUR, 40 * DAY]).unwrap();
        if self.random.bool() {
            self.simulator.redis_epoch -= step;
            self.extend_retention(step);
        } else {
            self.simulator.redis_epoch += step;
            self.early_expiry_until = self.simulator.now + self.window + RECOVERY;
        }
        self.recover();
    }

    fn toggle_node(&mut self) {
        let (node, running) = (
            self.random.usize(..self.node_count),
            self.simulator.running_nodes(),
        );
        if !running.contains(&node) {
            self.simulator.start_node(node);
            self.simulator.run_for(RECOVERY);
        } else if running.len() > 1 {
            self.simulator.stop_node(node);
        }
    }
}

fn simulate(redis: &Redis, seed: u64, totals: &mut Totals) {
    let mut random = fastrand::Rng::with_seed(seed);
    let node_count = if seed % 32 == 31 {
        300
    } else {
        random.choice([1, 2, 3, 5, 12]).unwrap()
    };
    let window = random
        .choice([SECOND, MINUTE, HOUR, DAY, 31 * DAY])
        .unwrap();
    let plan: Permits = random.choice([3, 10, 90, 1000, 100_000]).unwrap();
    let unit = CalendarUnit::ALL.into_iter().nth(random.usize(..9));
    let (rule, window) = match unit {
        Some(unit) => {
            let calendar = Calendar::new(plan, Schedule::intern(unit, TimeZone::UTC));
            (
                Rule::Calendar(calendar.with_anchor(random.u8(1..=31))),
                unit.max_length(),
            )
        }
        None => (Rule::Window(Window::new(1, window)), window),
    };
    let slack = random.choice([0, 0, 300, 800, 5000]).unwrap();
    println!("seed {seed}: {node_count} nodes, {plan} in {window} ms, {unit:?}, slack {slack}");
    let nodes = create_nodes(node_count, rule);
    let mut simulator = Simulator::new(redis, &nodes, slack);
    simulator.one_way_latency = 1;
    simulator.run_until_joined();
    let mut model = FaultModel {
        simulator,
        largest_cost: plan.div_ceil(random.choice([5, 20, 100]).unwrap()),
        random,
        node_count,
        rule,
        window,
        slack: slack.into(),
        histories: [plan, 2 * plan].map(|plan| KeyHistory {
            plan,
            largest_plan: plan,
            ..KeyHistory::default()
        }),
        key: 0,
        late_expiry: (0, 0),
        early_expiry_until: 0,
        totals,
        trace: Vec::new(),
    };
    (0..STEPS).for_each(|_| model.step());
}

#[test]
fn matches_reference_history_under_random_faults() {
    let (redis, mut totals) = (Redis::start(), Totals::default());
    for seed in get_seeds(0..48) {
        simulate(&redis, seed, &mut totals);
    }
    println!("{totals:?}");
    let Totals {
        admitted,
        refused,
        by_fallback,
        exact_lookups,
    } = totals;
    assert!(admitted.min(refused).min(by_fallback).min(exact_lookups) > 100);
}
