//! Random faults at any step of random traffic. Once Redis has been reachable for 5 s, each key's
//! usage must equal an independent count.
//!
//! `ORIGIN_LIMIT_TEST_SEEDS=0..10000` selects other seeds.

mod history;

use std::panic::{AssertUnwindSafe, catch_unwind};

use jiff::tz::TimeZone;
use origin_limit::fleet::{Digest, RowCommand, Source, UsageResult};
use origin_limit::limiter::{
    Bucket, Calendar, CalendarUnit, DAY, HOUR, Millis, Permits, Rule, SECOND, Schedule, Window,
};
use testbed::redis::Redis;

use self::history::{Charge, KeyHistory};
use super::simulator::{Fault, FaultInjector, Network, Node, Simulator, Snapshot, get_seeds};

const STEP_COUNT: usize = 36;
const KEY_COUNT: usize = 2;
/// The last node may leave for good. One more only looks keys up.
const NODE_COUNT: usize = 3;
const LEAVING_NODE: usize = NODE_COUNT - 1;

/// The simulation starts at 08:00.
const MIDNIGHT: Millis = 16 * HOUR;
/// Exceeds the error of a node's estimate of Redis's clock.
const CLOCK_TOLERANCE: Millis = 60;
const MAX_FAULT_DELAY: Millis = 700;

struct Reservation {
    key: usize,
    charge_index: usize,
    result: UsageResult,
}

#[derive(Debug, Default)]
struct Totals {
    by_redis: usize,
    by_fallback: usize,
    refused: usize,
    refunds: usize,
    exact_sums: usize,
    bounded_sums: usize,
}

struct Model<'m> {
    simulator: Simulator<'m>,
    random: fastrand::Rng,
    rule: Rule,
    digests: Vec<Digest>,
    histories: [KeyHistory; KEY_COUNT],
    reservations: Vec<Reservation>,
    snapshot: Option<Snapshot>,
    has_node_left: bool,
    has_evicted: bool,
    /// If false, an eviction is a `DEL`, which `INFO` does not count.
    counts_evictions: bool,
    totals: &'m mut Totals,
    trace: Vec<String>,
}

impl Model<'_> {
    fn run_step(&mut self) {
        let (key, action) = (self.random.usize(..KEY_COUNT), self.random.u32(..32));
        let node = self.random.choice(self.simulator.running_nodes()).unwrap();
        (self.simulator.key, self.simulator.worker_offset) =
            (key.to_string(), self.random.usize(..2));
        let now = self.simulator.now;
        self.trace
            .push(format!("{now} ms: action {action}, key {key}, node {node}"));
        match action {
            0..=12 => self.send_requests(node),
            13..=17 => self.settle_reservations(),
            18 | 19 => self.change_network(node),
            20 | 21 => self.repair_network(),
            22 => self.simulator.disconnect(),
            23 => self.simulator.reload_node(node, self.random.u64(..100)),
            24 | 25 => self.stop_or_start_node(),
            // A window or a rate is exact only while Redis keeps its data.
            _ if !self.is_billing_zone() => self.simulator.run_for(300),
            26 | 27 => self.snapshot = Some(self.simulator.redis.take_snapshot()),
            28 | 29 => self.lose_data(key),
            30 => self.set_usage(key, node),
            _ => self.remove_node(),
        }
        let duration = self.random.choice([0, 0, 1, 3, 20, 60, 300]).unwrap();
        self.run_for(duration);
    }

    fn is_billing_zone(&self) -> bool {
        matches!(self.rule, Rule::Calendar(_))
    }

    fn get_period_end(&self, time: Millis) -> Millis {
        let end = (self.simulator.redis_epoch + time + 1).next_multiple_of(DAY);
        end * Millis::from(self.is_billing_zone())
    }

    /// Runs the simulator, and counts the requests that it has completed.
    fn run_for(&mut self, duration: Millis) {
        self.simulator.run_for(duration);
        for completed in std::mem::take(&mut self.simulator.completed) {
            let (request, result) = (completed.request, completed.result);
            *match (result.decision.allowed, result.source) {
                (false, _) => &mut self.totals.refused,
                (true, Source::Redis) => &mut self.totals.by_redis,
                (true, Source::Fallback) => &mut self.totals.by_fallback,
            } += 1;
            if !result.decision.allowed {
                continue;
            }
            let period_end = self.get_period_end(completed.at + result.decision.reset_ms - SECOND);
            let earliest = self.get_period_end(request.at - CLOCK_TOLERANCE);
            let latest = self.get_period_end(completed.at + CLOCK_TOLERANCE);
            assert!((earliest..=latest).contains(&period_end), "{completed:?}");
            let key = self
                .digests
                .iter()
                .position(|&digest| digest == request.digest)
                .unwrap();
            let charges = &mut self.histories[key].charges;
            let charge_index = charges.len();
            charges.push(Charge {
                at: completed.at,
                node: request.node,
                period_end,
                permits: request.cost,
            });
            self.reservations.push(Reservation {
                key,
                charge_index,
                result,
            });
        }
    }

    /// Waits until all requests are complete, and no clock error can change the period.
    fn wait_for_unambiguous_time(&mut self) {
        self.simulator.finish_requests();
        let is_near_midnight = self.simulator.now.abs_diff(MIDNIGHT) <= 2 * CLOCK_TOLERANCE;
        self.run_for(4 * CLOCK_TOLERANCE * Millis::from(is_near_midnight));
    }

    fn send_requests(&mut self, node: usize) {
        for _ in 0..self.random.u32(1..4) {
            self.simulator.worker_offset += self.random.usize(..2);
            self.simulator
                .send_request(node, &self.rule, self.random.u64(1..100));
            let duration = self.random.u64(..2);
            self.run_for(duration);
        }
    }

    fn settle_reservations(&mut self) {
        let (running, now) = (self.simulator.running_nodes(), self.simulator.now);
        let period_end = self.get_period_end(now);
        for _ in 0..self.reservations.len().min(5) {
            let index = self.random.usize(..self.reservations.len());
            let Reservation {
                key,
                charge_index,
                result,
            } = self.reservations.swap_remove(index);
            let charges = &mut self.histories[key].charges;
            let Charge { node, permits, .. } = charges[charge_index];
            // A surplus goes to the current period.
            let can_exceed = now.abs_diff(MIDNIGHT) > CLOCK_TOLERANCE;
            let cost = self.random.u64(..=permits + 30 * Permits::from(can_exceed));
            if running.contains(&node) {
                self.trace.push(format!(
                    "  key {key}, node {node}: {permits} settles at {cost}"
                ));
                self.simulator.settle(node, result, cost);
                self.totals.refunds += usize::from(cost < permits);
                charges[charge_index].permits = permits.min(cost);
                let surplus = cost.checked_sub(permits).filter(|&surplus| surplus > 0);
                charges.extend(surplus.map(|permits| Charge {
                    at: now,
                    node,
                    period_end,
                    permits,
                }));
            }
        }
    }

    fn change_network(&mut self, node: usize) {
        match self.random.u32(..6) {
            0 => self.simulator.partitioned_nodes.push(node),
            1 => (self.simulator.failed_shards).push(self.random.u64(..self.simulator.shard_count)),
            index => {
                let states = [
                    Network::Down,
                    Network::Frozen,
                    Network::LosesReplies,
                    Network::DropsReplies,
                ];
                self.simulator.network = states[index as usize - 2];
            }
        }
    }

    fn repair_network(&mut self) {
        let simulator = &mut self.simulator;
        let was_cut = simulator.network == Network::Down
            || simulator.partitioned_nodes.len() + simulator.failed_shards.len() > 0;
        (simulator.partitioned_nodes, simulator.failed_shards) = Default::default();
        simulator.network = Network::Up;
        if was_cut {
            simulator.disconnect();
        }
    }

    fn stop_or_start_node(&mut self) {
        let node = self
            .random
            .usize(..NODE_COUNT - usize::from(self.has_node_left));
        let running = self.simulator.running_nodes();
        if !running.contains(&node) {
            self.simulator.start_node(node);
        } else if running.len() == 1 || self.random.bool() {
            self.simulator.restart_node(node);
        } else if self.random.bool() {
            self.simulator.stop_node(node);
        } else {
            // A request that waits in a killed worker keeps its reservation.
            self.simulator.finish_requests();
            self.simulator.kill_node(node);
        }
    }

    /// Lets `LEAVING_NODE` report its usage, and then discards it with its state file.
    fn remove_node(&mut self) {
        let running = self.simulator.running_nodes();
        if running.contains(&LEAVING_NODE) && running.len() > 1 && !self.has_evicted {
            let fault_injector = self.stop_faults();
            self.run_for(1500);
            self.simulator.stop_node(LEAVING_NODE);
            self.simulator.fault_injector = fault_injector;
            (self.has_node_left, self.snapshot) = (true, None);
        }
    }

    fn lose_data(&mut self, key: usize) {
        let mut lost_keys = key..key + 1;
        match (self.random.u32(..6), &self.snapshot) {
            (0, _) => {
                self.simulator.redis.flush_all();
                self.simulator.disconnect();
                (lost_keys, self.snapshot) = (
                    0..KEY_COUNT,
                    self.snapshot.take().filter(|_| !self.has_node_left),
                );
            }
            (1..=3, Some(snapshot)) => {
                self.simulator.redis.roll_back(snapshot);
                return self.simulator.disconnect();
            }
            _ => {
                if !self.counts_evictions {
                    self.wait_for_repeated_commands();
                }
                let names = self.simulator.get_key_names();
                let range = self.random.choice([0..1, 1..2, 0..2]).unwrap();
                (self.simulator.redis)
                    .query::<()>(&format!("DEL {}", names[range.clone()].join(" ")));
                // The row has all that the sum has.
                lost_keys.end = key + range.end - 1;
                self.has_evicted = true;
                self.simulator.redis.evicted_key_count += u64::from(self.counts_evictions);
                self.snapshot.take_if(|_| self.has_node_left);
            }
        }
        for key in lost_keys.filter(|_| self.has_node_left) {
            self.histories[key].forget_node(LEAVING_NODE);
        }
    }

    /// If a repeated command recreates a row after a `DEL`, no node gets a reply, and a lookup finds
    /// the row. Only a write or the scan after 6 hours then restores it.
    fn wait_for_repeated_commands(&mut self) {
        let fault_injector =
            std::mem::replace(&mut self.simulator.fault_injector, Box::new(|_, _| None));
        self.run_for(MAX_FAULT_DELAY);
        self.simulator.fault_injector = fault_injector;
    }

    fn set_usage(&mut self, key: usize, node: usize) {
        if node == LEAVING_NODE {
            return;
        }
        self.wait_for_unambiguous_time();
        self.run_for(CLOCK_TOLERANCE);
        let (at, permits) = (
            self.simulator.now,
            self.random.u64(..2) * self.random.u64(..500),
        );
        self.simulator
            .update_row(node, &self.rule, RowCommand::SetUsage(permits));
        let period_end = self.get_period_end(at);
        self.histories[key].resets.push(Charge {
            at,
            node,
            period_end,
            permits,
        });
        self.run_for(CLOCK_TOLERANCE);
    }

    /// Returns the fault injector.
    fn stop_faults(&mut self) -> FaultInjector {
        self.repair_network();
        std::mem::replace(&mut self.simulator.fault_injector, Box::new(|_, _| None))
    }

    fn check_final_usage(&mut self) {
        drop(self.stop_faults());
        let running = self.simulator.running_nodes();
        let nodes = 0..NODE_COUNT - usize::from(self.has_node_left);
        (nodes.filter(|node| !running.contains(node)))
            .for_each(|node| self.simulator.start_node(node));
        // A deleted key is noticed only when a node accesses it.
        let has_deleted = self.has_evicted && !self.counts_evictions;
        if has_deleted {
            self.simulator.start_node(NODE_COUNT);
            self.run_for(SECOND);
            for key in 0..KEY_COUNT {
                self.simulator.key = key.to_string();
                self.simulator.peek(NODE_COUNT, &self.rule);
            }
        }
        self.run_for((5 - Millis::from(has_deleted)) * SECOND);
        for key in 0..KEY_COUNT {
            self.simulator.key = key.to_string();
            let mut period_ends = [MIDNIGHT - 1, MIDNIGHT]
                .map(|time| self.get_period_end(time))
                .to_vec();
            period_ends.dedup();
            for period_end in period_ends {
                let (used, history) = (self.get_usage(period_end), &self.histories[key]);
                let expected = history.get_expected_usage(period_end);
                let trace = self.trace.join("\n");
                assert!(
                    expected.contains(&used),
                    "{trace}\nkey {key}: {used} is not {expected:?} until {period_end}\n{history:?}"
                );
                self.totals.exact_sums +=
                    usize::from(expected.start() == expected.end() && used > 0);
                self.totals.bounded_sums += usize::from(expected.start() < expected.end());
            }
        }
    }

    fn get_usage(&mut self, period_end: Millis) -> Permits {
        if !self.is_billing_zone() {
            return self.simulator.get_usage(0, &self.rule);
        }
        let periods = self.simulator.get_stored_row().map(|row| row.periods);
        let mut periods = periods.into_iter().flatten().flatten();
        periods
            .find(|period| period.end == period_end)
            .map_or(0, |period| period.used)
    }
}

fn choose_fault(random: &mut fastrand::Rng) -> Fault {
    let delay = random.choice([1, 3, 30, 100, MAX_FAULT_DELAY]).unwrap();
    let faults = [
        Fault::DropCommand,
        Fault::DropReply,
        Fault::DelayCommand(delay),
        Fault::DelayReply(delay),
        Fault::RepeatCommand(delay),
        Fault::RepeatReply(delay),
    ];
    random.choice(faults).unwrap()
}

fn simulate(redis: &Redis, seed: u64, rule: impl Fn(u32) -> Rule, totals: &mut Totals) {
    let mut random = fastrand::Rng::with_seed(seed);
    let rule = rule(random.choice([600, 1_000_000]).unwrap());
    let nodes = Vec::from_iter((0..=NODE_COUNT).map(|node| {
        let mut node = Node::new(rule, 32 << 10, 1 + usize::from(node == 0), None);
        node.has_exact_zone_clock = true;
        node
    }));
    // A window keeps part of its slack unreported.
    let slack = random
        .choice([0, 0, 1000])
        .filter(|_| !matches!(rule, Rule::Window(_)));
    let mut simulator = Simulator::new(redis, &nodes, slack.unwrap_or(0));
    (simulator.one_way_latency, simulator.shard_count) = (1, random.choice([1, 1, 3]).unwrap());
    (LEAVING_NODE + random.usize(..2)..=NODE_COUNT).for_each(|node| simulator.kill_node(node));
    simulator.now = MIDNIGHT - random.u64(200..4000);
    simulator.run_for(10);
    let (mut fault_random, fault_percent) = (random.fork(), random.choice([3, 10, 30]).unwrap());
    simulator.fault_injector = Box::new(move |_, _| {
        (fault_random.u32(..100) < fault_percent).then(|| choose_fault(&mut fault_random))
    });
    let digests = Vec::from_iter((0..KEY_COUNT).map(|key| {
        simulator.key = key.to_string();
        simulator.get_digest()
    }));
    let mut model = Model {
        simulator,
        random,
        rule,
        digests,
        histories: Default::default(),
        reservations: Vec::new(),
        snapshot: None,
        has_node_left: false,
        has_evicted: false,
        counts_evictions: seed.is_multiple_of(2),
        totals,
        trace: vec![format!("seed {seed}")],
    };
    (0..STEP_COUNT).for_each(|_| model.run_step());
    model.check_final_usage();
}

fn simulate_seeds(default_count: u64, rule: impl Fn(u32) -> Rule) {
    let (redis, mut totals) = (Redis::start(), Totals::default());
    let failed_seeds = Vec::from_iter(get_seeds(0..default_count).filter(|&seed| {
        catch_unwind(AssertUnwindSafe(|| {
            simulate(&redis, seed, &rule, &mut totals)
        }))
        .is_err()
    }));
    assert!(failed_seeds.is_empty(), "failed seeds: {failed_seeds:?}");
    println!("{totals:?}");
    let counts = [
        totals.by_redis,
        totals.by_fallback,
        totals.refunds,
        totals.exact_sums,
    ];
    assert!(counts.into_iter().all(|count| count > 20), "{totals:?}");
}

#[test]
fn billing_usage_equals_independent_count() {
    let schedule = Schedule::intern(CalendarUnit::Day, TimeZone::UTC);
    simulate_seeds(100, |limit| {
        Rule::Calendar(Calendar::new(limit.into(), schedule))
    });
}

#[test]
fn window_usage_equals_independent_count() {
    simulate_seeds(30, |limit| Rule::Window(Window::new(limit, DAY)));
}

#[test]
fn bucket_level_equals_independent_count() {
    // After an outage, a bucket is filled at most to its capacity.
    simulate_seeds(30, |_| {
        Rule::Bucket(Bucket::new(1, DAY).with_burst(1_000_000, None))
    });
}
