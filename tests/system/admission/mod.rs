//! Simulates admission without nginx, on a fake clock, and compares it with a log of every permit.
//!
//! Requests enter several locations, wait for delayed replies from a real Redis, are refused by a
//! gate, settle, or are aborted at any step.

mod model;
mod node;

use std::task::Waker;

use origin_limit::admission::{
    Cause, Check, DryRun, Operation, Outcome, RequestPart, RequestState, Status,
};
use origin_limit::config::Tier;
use origin_limit::limiter::SECOND;
use origin_limit::metrics::Counter;
use testbed::redis::Redis;

use self::model::{Limit, Model};
use self::node::{Node, REDIS_ZONE_INDEX, ZONE_DEFINITIONS};

const KEY_COUNT: usize = 6;

#[derive(Default)]
struct Request {
    id: usize,
    key: usize,
    state: RequestState,
    /// The limits of the transaction that is waiting for a Redis reply.
    pending_limits: Vec<Limit>,
    /// Each limit that was checked for this request, and whether it was charged.
    decided_limits: Vec<(Limit, bool)>,
}

struct Simulation {
    node: Node,
    model: Model,
    rng: fastrand::Rng,
    open_requests: Vec<Request>,
    /// The counts of waits for Redis, of aborted waits, and of refunds by a gate.
    event_counts: [usize; 3],
}

impl Simulation {
    fn run_step(&mut self, id: usize) {
        match self.rng.usize(..10) {
            0 => self.node.deliver_calls(),
            1 => self.node.advance_time(self.rng.u64(..2 * SECOND)),
            2 | 3 => self.open_requests.push(Request {
                id,
                key: self.rng.usize(..KEY_COUNT),
                ..Request::default()
            }),
            _ if self.open_requests.is_empty() => {}
            action => {
                let mut request = self
                    .open_requests
                    .swap_remove(self.rng.usize(..self.open_requests.len()));
                match action {
                    4 | 5 => return self.end_request(request),
                    _ if !request.pending_limits.is_empty() => self.poll_request(&mut request),
                    6 => self.refuse_at_gate(&mut request),
                    _ => self.enter_location(&mut request),
                }
                self.open_requests.push(request);
            }
        }
    }

    fn enter_location(&mut self, request: &mut Request) {
        if request.state.select_part(None).is_none() {
            return;
        }
        let tier = [Tier::Edge, Tier::Origin][self.rng.usize(..2)];
        let is_dry_run = self.rng.usize(..5) == 0;
        for (zone_index, zone) in self.node.zones.into_iter().enumerate() {
            let mut previous_decisions = request
                .decided_limits
                .iter()
                .filter(|(limit, _)| limit.zone_index == zone_index);
            let needs_check = previous_decisions
                .all(|(limit, is_charged)| limit.is_dry_run && !is_charged && !is_dry_run);
            assert_eq!(request.state.needs_check(zone, is_dry_run), needs_check);
            // The model does not track the permits that Redis has reserved for a pending request.
            let is_pending_on_key = |other_request: &Request| {
                other_request.key == request.key && !other_request.pending_limits.is_empty()
            };
            let has_pending_conflict =
                zone_index == REDIS_ZONE_INDEX && self.open_requests.iter().any(is_pending_on_key);
            if needs_check
                && zone.spec.tier == tier
                && !has_pending_conflict
                && self.rng.usize(..4) > 0
            {
                request.pending_limits.push(Limit {
                    zone_index,
                    key: request.key,
                    cost: [1, 1, 1, 2, 3, 11][self.rng.usize(..6)],
                    is_dry_run,
                    has_settle: zone_index != REDIS_ZONE_INDEX
                        && !zone.is_concurrency_limit()
                        && self.rng.bool(),
                });
            }
        }
        if request.pending_limits.is_empty() {
            return;
        }
        if request
            .pending_limits
            .iter()
            .any(|limit| limit.zone_index == REDIS_ZONE_INDEX)
        {
            self.node.deliver_calls();
        }
        let key = [request.key as u8];
        let checks = request.pending_limits.iter().map(|limit| {
            let zone = self.node.zones[limit.zone_index];
            let mut check = Check::new(zone, &key, zone.rule, limit.cost);
            check.dry_run = [DryRun::Off, DryRun::Block][usize::from(is_dry_run)];
            check.settle = limit.has_settle.then_some(limit.zone_index as u32);
            check
        });
        (request.state.admission_mut(RequestPart::Main)).start(Operation::Take, checks, &self.node);
        self.poll_request(request);
        self.event_counts[0] += usize::from(!request.pending_limits.is_empty());
    }

    fn poll_request(&mut self, request: &mut Request) {
        let admission = request.state.admission_mut(RequestPart::Main);
        if admission.poll(Waker::noop(), &self.node).is_pending() {
            assert!(
                request
                    .pending_limits
                    .iter()
                    .any(|limit| limit.zone_index == REDIS_ZONE_INDEX)
            );
            return;
        }
        let status = admission.count(false, &self.node, &self.node);
        let outcome = Outcome::from_checks(admission.last_transaction());
        assert_eq!(outcome.status, status);
        let (transaction, now) = (
            std::mem::take(&mut request.pending_limits),
            self.node.now.get(),
        );
        let is_allowed = transaction
            .iter()
            .all(|limit| self.model.get_wait_ms(limit, now) == Some(0));
        let expected = match (is_allowed, transaction[0].is_dry_run) {
            (true, _) => Status::Passed,
            (false, true) => Status::RejectedDryRun,
            (false, false) => Status::Rejected,
        };
        assert_eq!(outcome.status, expected, "{transaction:?}");
        for limit in transaction.iter().filter(|_| is_allowed) {
            self.model.charge(request.id, limit, now);
        }
        request
            .decided_limits
            .extend(transaction.iter().map(|&limit| (limit, is_allowed)));
        if expected == Status::Rejected {
            self.check_refusal(request, &outcome, &transaction);
        }
    }

    /// `Retry-After` must cover the refused transaction and every limit that stays charged.
    fn check_refusal(&self, request: &mut Request, outcome: &Outcome, transaction: &[Limit]) {
        let refusal = request.state.refuse(outcome, 0, &self.node);
        let charged_limits = (request.decided_limits.iter()).filter(|(limit, is_charged)| {
            *is_charged
                && !limit.is_dry_run
                && !self.node.zones[limit.zone_index].is_concurrency_limit()
        });
        let limits = Vec::from_iter(
            transaction
                .iter()
                .chain(charged_limits.map(|(limit, _)| limit)),
        );
        // Redis uses the real clock, and is not queried when a local zone refuses.
        if limits
            .iter()
            .all(|limit| limit.zone_index != REDIS_ZONE_INDEX)
        {
            let wait_times_ms = limits
                .iter()
                .map(|limit| self.model.get_wait_ms(limit, self.node.now.get()));
            let max_wait_ms = wait_times_ms
                .collect::<Option<Vec<_>>>()
                .and_then(|wait_times_ms| wait_times_ms.into_iter().max());
            assert_eq!(
                refusal.retry_after,
                max_wait_ms.map(|wait_ms| wait_ms.div_ceil(SECOND)),
                "{limits:?}"
            );
            assert_eq!(refusal.cause == Cause::ExceedsLimit, max_wait_ms.is_none());
        }
    }

    fn refuse_at_gate(&mut self, request: &mut Request) {
        let is_pending_on_key = |other_request: &Request| {
            other_request.key == request.key && !other_request.pending_limits.is_empty()
        };
        let Some(previous_outcome) = request
            .state
            .get_outcome()
            .filter(|_| !self.open_requests.iter().any(is_pending_on_key))
        else {
            return;
        };
        let outcome = Outcome {
            tier: Tier::Upstream,
            ..previous_outcome
        };
        request.state.schedule_origin_refund();
        request.state.refuse(&outcome, 0, &self.node);
        request.state.resolve_origin_refund(|| false, &self.node);
        for (limit, is_charged) in &mut request.decided_limits {
            if self.node.zones[limit.zone_index].spec.tier == Tier::Origin
                && std::mem::take(is_charged)
            {
                self.model.refund(request.id, limit.zone_index, limit.cost);
                self.event_counts[2] += 1;
            }
        }
    }

    fn end_request(&mut self, mut request: Request) {
        let reserved_limits = request
            .decided_limits
            .iter()
            .filter(|(limit, is_charged)| *is_charged && limit.has_settle);
        for (limit, _) in reserved_limits {
            let (_, check) = request.state.find_reservation().unwrap();
            assert_eq!(check.settle, Some(limit.zone_index as u32));
            // The model's log is exact only up to the limit.
            let cost = self.rng.bool().then(|| self.rng.u64(..=limit.cost));
            self.model.refund(
                request.id,
                limit.zone_index,
                limit.cost - cost.unwrap_or(limit.cost),
            );
            check.settle(cost, &self.node);
        }
        assert!(request.state.find_reservation().is_none());
        request.state.finish(&self.node);
        self.model.release_slots(request.id);
        self.event_counts[1] += usize::from(!request.pending_limits.is_empty());
    }

    fn assert_usage(&mut self, zone_indices: impl Iterator<Item = usize>) {
        for zone_index in zone_indices {
            for key in 0..KEY_COUNT {
                let expected = self.model.get_usage(zone_index, key, self.node.now.get());
                assert_eq!(
                    self.node.get_usage(zone_index, key),
                    expected,
                    "{} {key}",
                    ZONE_DEFINITIONS[zone_index]
                );
            }
        }
    }
}

#[test]
fn matches_exact_log_in_decisions_waits_and_counts() {
    let redis = Redis::start();
    let mut event_counts = [0; 3];
    for seed in 0..30 {
        println!("seed {seed}");
        let mut simulation = Simulation {
            node: Node::new(&redis),
            model: Model::default(),
            rng: fastrand::Rng::with_seed(seed),
            open_requests: Vec::new(),
            event_counts,
        };
        for id in 0..600 {
            simulation.run_step(id);
            simulation.assert_usage(
                (0..ZONE_DEFINITIONS.len()).filter(|&index| index != REDIS_ZONE_INDEX),
            );
        }
        while let Some(request) = simulation.open_requests.pop() {
            simulation.end_request(request);
        }
        simulation.assert_usage(0..ZONE_DEFINITIONS.len());
        for (zone_index, zone) in simulation.node.zones.into_iter().enumerate() {
            let allowed_count = zone.counters.sum_counter(zone.spec.tier, Counter::Allowed);
            assert_eq!(allowed_count, simulation.model.count_admissions(zone_index));
        }
        event_counts = simulation.event_counts;
    }
    assert!(
        event_counts.iter().all(|&count| count > 100),
        "{event_counts:?}"
    );
}

#[test]
fn refunds_own_permits_when_worker_clock_lags() {
    let redis = Redis::start();
    let node = Node::new(&redis);
    let acquire_permits = |cost| {
        let (zone, mut state) = (node.zones[2], RequestState::default());
        // With a plan of 10,000, both requests are recorded in the same batch.
        let check = Check::new(zone, &[0], zone.rule.with_plan(Some(10_000)), cost);
        let admission = state.admission_mut(RequestPart::Main);
        admission.start(Operation::Take, [check], &node);
        assert!(admission.poll(Waker::noop(), &node).is_ready());
        state
    };
    acquire_permits(1).finish(&node);
    node.now.set(node.now.get() - 1);
    let mut refused_state = acquire_permits(5);
    let outcome = Outcome {
        tier: Tier::Upstream,
        ..refused_state.get_outcome().unwrap()
    };
    refused_state.schedule_origin_refund();
    refused_state.refuse(&outcome, 0, &node);
    refused_state.resolve_origin_refund(|| false, &node);
    assert_eq!(node.get_usage(2, 0), 1);
}
