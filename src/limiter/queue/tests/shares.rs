//! Tests of weighted shares, against a fluid model in which backlogged tenants divide the slots in
//! proportion to their weights.

use std::ops::Range;

use super::*;
use crate::limiter::SECOND;
use crate::limiter::queue::shares::MAX_VIRTUAL_TIME;

/// A tenant whose clients each send their next request when the last one has ended.
#[derive(Clone, Debug)]
struct TenantLoad {
    weight: u64,
    client_count: usize,
    duration_ms: Range<Millis>,
    /// The final cost of a request is its duration times this factor.
    cost_per_ms: u64,
}

impl TenantLoad {
    fn new(weight: u64, duration_ms: Millis) -> Self {
        Self {
            weight,
            client_count: 20,
            duration_ms: duration_ms..duration_ms + 1,
            cost_per_ms: 1,
        }
    }
}

struct RunningFetch {
    tenant: usize,
    worker: usize,
    duration_ms: Millis,
    timer: Option<ServiceId>,
}

/// A gate with `concurrency=slot_count`.
struct Simulation<'a> {
    node: Node<'a>,
    fair_by: FairBy,
    slot_count: u64,
    rng: fastrand::Rng,
    timed_services: TimedServices<'a>,
    /// `(tenant, worker)` of each request.
    requests: Vec<(usize, usize)>,
    /// The requests of each tenant that are waiting or running.
    open_counts: Vec<usize>,
    /// Keyed by `(end time, request)`.
    running: BTreeMap<(Millis, usize), RunningFetch>,
}

impl<'a> Simulation<'a> {
    fn new(memory: &'a Memory, fair_by: FairBy, worker_count: usize, slot_count: u64) -> Self {
        let mut node = Node::new(memory, worker_count);
        node.add_permits(0, 1, slot_count);
        Self {
            node,
            fair_by,
            slot_count,
            rng: fastrand::Rng::with_seed(slot_count),
            timed_services: TimedServices::default(),
            requests: Vec::new(),
            open_counts: vec![0; 8],
            running: BTreeMap::new(),
        }
    }

    /// Returns each tenant's fraction of the usage within the next `duration_ms`.
    fn run(&mut self, loads: &[TenantLoad], duration_ms: Millis) -> Vec<f64> {
        let (end, mut usages) = (self.node.now + duration_ms, vec![0.0; loads.len()]);
        while self.node.now < end {
            self.send_requests(loads);
            assert!(
                self.node.waiting.is_empty() || self.running.len() as u64 == self.slot_count,
                "a slot is idle while a request waits"
            );
            let next_time = (self.node.workers.iter().filter_map(Queue::next_deadline))
                .chain(self.timed_services.next_deadline())
                .chain(self.running.keys().next().map(|(end, _)| *end))
                .fold(end, Millis::min);
            for fetch in self.running.values() {
                usages[fetch.tenant] += (next_time - self.node.now) as f64
                    * match self.fair_by {
                        FairBy::Requests => 1.0 / fetch.duration_ms as f64,
                        FairBy::Time => 1.0,
                        FairBy::Cost => loads[fetch.tenant].cost_per_ms as f64,
                    };
            }
            self.node.now = next_time;
            self.timed_services.charge_due_services(next_time);
            self.end_fetches(loads);
        }
        let total: f64 = usages.iter().sum();
        usages.iter().map(|usage| usage / total).collect()
    }

    fn send_requests(&mut self, loads: &[TenantLoad]) {
        for (tenant, load) in loads.iter().enumerate() {
            while self.open_counts[tenant] < load.client_count {
                let (worker, fair_by) = (self.rng.usize(..self.node.workers.len()), self.fair_by);
                let weight = Weight::new(load.weight);
                self.node.share = Some(Share { fair_by, weight });
                self.node.enqueue_with(worker, &[1], 0, Some(tenant as u64));
                self.requests.push((tenant, worker));
                self.open_counts[tenant] += 1;
            }
        }
        self.node.run_until_idle();
        for id in self.node.served.drain(..) {
            let ((tenant, worker), now) = (self.requests[id], self.node.now);
            let duration_ms = self.rng.u64(loads[tenant].duration_ms.clone());
            let timer = (self.fair_by == FairBy::Time)
                .then(|| (self.timed_services).start(self.node.services.remove(&id).unwrap(), now));
            let fetch = RunningFetch {
                tenant,
                worker,
                duration_ms,
                timer,
            };
            self.running.insert((now + duration_ms, id), fetch);
        }
    }

    fn end_fetches(&mut self, loads: &[TenantLoad]) {
        let now = self.node.now;
        while let Some(entry) = (self.running.first_entry()).filter(|entry| entry.key().0 <= now) {
            let ((_, id), fetch) = entry.remove_entry();
            if let Some(timer) = fetch.timer {
                self.timed_services.stop(timer, now);
            } else if let (FairBy::Cost, Some(service)) =
                (self.fair_by, self.node.services.remove(&id))
            {
                service.settle(fetch.duration_ms * loads[fetch.tenant].cost_per_ms, now);
            }
            self.open_counts[fetch.tenant] -= 1;
            self.node.add_permits(fetch.worker, 1, 1);
        }
    }
}

#[track_caller]
fn assert_matches_model(fractions: &[f64], loads: &[TenantLoad], tolerance: f64) {
    let get_weight = |load: &TenantLoad| (load.weight * u64::from(load.client_count > 0)) as f64;
    let total_weight: f64 = loads.iter().map(get_weight).sum();
    for (fraction, load) in fractions.iter().zip(loads) {
        let expected = get_weight(load) / total_weight;
        assert!(
            (fraction - expected).abs() <= tolerance * expected,
            "expected {expected:.3} for {load:?}, got {fractions:.3?}"
        );
    }
}

#[test]
fn shares_slot_time_with_tenant_whose_requests_are_twenty_times_as_long() {
    let memory = Memory::new();
    let mut simulation = Simulation::new(&memory, FairBy::Time, 4, 8);
    let loads = [2000, 100, 100, 100].map(|duration_ms| TenantLoad::new(1, duration_ms));
    // The first tenant starts alone, and takes all slots.
    simulation.run(&loads[..1], SECOND);
    assert_eq!(simulation.running.len(), 8);
    simulation.run(&loads, 10 * SECOND);
    assert_matches_model(&simulation.run(&loads, 20 * SECOND), &loads, 0.1);
}

/// Tenants become idle and return between the phases, so any saved credit would show.
#[test]
fn matches_model_on_generated_traffic() {
    for seed in 0..6 {
        let (memory, mut rng) = (Memory::new(), fastrand::Rng::with_seed(seed));
        let fair_by = [FairBy::Time, FairBy::Cost, FairBy::Requests][seed as usize % 3];
        let slot_count = rng.u64(1..=12);
        let mut simulation = Simulation::new(&memory, fair_by, rng.usize(1..=6), slot_count);
        let weight_unit = [1, 250][rng.usize(..2)];
        let mut loads = Vec::from_iter((0..rng.usize(2..=5)).map(|_| TenantLoad {
            weight: weight_unit * rng.u64(1..=4),
            client_count: 0,
            duration_ms: 20..rng.u64(100..=600),
            cost_per_ms: rng.u64(1..=3),
        }));
        for _ in 0..2 {
            let busy_tenant = rng.usize(..loads.len());
            for (tenant, load) in loads.iter_mut().enumerate() {
                let is_busy = tenant == busy_tenant || rng.u8(..3) > 0;
                load.client_count = usize::from(is_busy) * (slot_count as usize + 4);
            }
            while (loads.iter().zip(&simulation.open_counts))
                .any(|(load, &open_count)| open_count > load.client_count)
            {
                simulation.run(&loads, 100);
            }
            let fractions = simulation.run(&loads, 120 * SECOND / slot_count);
            assert_matches_model(&fractions, &loads, 0.15);
        }
    }
}

#[test]
fn charges_long_fetches_before_they_end() {
    let memory = Memory::new();
    let mut simulation = Simulation::new(&memory, FairBy::Time, 2, 8);
    let mut loads = [100; 4].map(|duration_ms| TenantLoad::new(1, duration_ms));
    simulation.run(&loads, SECOND);
    loads[0] = TenantLoad::new(1, 3600 * SECOND);
    let fractions = simulation.run(&loads, 10 * SECOND);
    assert!(fractions[0] <= 4.0 / 8.0, "{fractions:?}");
}

#[test]
fn use_of_idle_slots_causes_no_debt() {
    let memory = Memory::new();
    let mut simulation = Simulation::new(&memory, FairBy::Time, 2, 8);
    let mut loads = [60 * SECOND, 100].map(|duration_ms| TenantLoad::new(1, duration_ms));
    (loads[0].client_count, loads[1].client_count) = (8, 0);
    simulation.run(&loads, 59 * SECOND);
    loads = [100; 2].map(|duration_ms| TenantLoad::new(1, duration_ms));
    simulation.run(&loads, 6 * SECOND);
    assert_matches_model(&simulation.run(&loads, 4 * SECOND), &loads, 0.15);
    // The estimates of 60 s have not advanced the virtual time, so a new tenant is not delayed.
    let loads = [100; 3].map(|duration_ms| TenantLoad::new(1, duration_ms));
    assert_matches_model(&simulation.run(&loads, 4 * SECOND), &loads, 0.15);
}

#[test]
fn keeps_shares_when_virtual_time_restarts() {
    let memory = Memory::new();
    let upstream = memory.make_upstream_queue(0);
    upstream.advance_round(Priority::default(), MAX_VIRTUAL_TIME - 50_000_000);
    let mut simulation = Simulation::new(&memory, FairBy::Time, 3, 8);
    let loads = [TenantLoad::new(1, 400), TenantLoad::new(3, 100)];
    assert_matches_model(&simulation.run(&loads, 8 * SECOND), &loads, 0.15);
    assert!(upstream.current_round(Priority::default()) < MAX_VIRTUAL_TIME / 2);
}

fn start_weighted_node(memory: &Memory, fair_by: FairBy) -> Node<'_> {
    let (mut node, weight) = (Node::new(memory, 2), Weight::new(1));
    node.share = Some(Share { fair_by, weight });
    node
}

#[test]
fn tenant_blocked_by_its_own_limit_accrues_no_credit() {
    let memory = Memory::new();
    let mut node = start_weighted_node(&memory, FairBy::Requests);
    (0..10).for_each(|_| _ = node.enqueue_with(0, &[2, 1], 0, Some(1)));
    (0..60).for_each(|_| _ = node.enqueue_with(1, &[1], 0, Some(2)));
    node.release_slots(40);
    node.add_permits(0, 2, 10);
    node.run_until_idle();
    node.release_slots(10);
    let served_count = node.served.iter().filter(|&&id| id < 10).count();
    assert!((5..=6).contains(&served_count), "{:?}", node.served);
}

#[test]
fn refund_advances_waiter_in_another_worker() {
    let memory = Memory::new();
    let mut node = start_weighted_node(&memory, FairBy::Cost);
    let serve_request = |node: &mut Node, tenant, cost| {
        let id = node.enqueue_with(0, &[1], 0, Some(tenant));
        node.release_slots(1);
        node.services.remove(&id).unwrap().settle(cost, node.now);
    };
    serve_request(&mut node, 2, 1);
    serve_request(&mut node, 1, 1_000_000);
    // The second waiter is ranked after the large prepayment of the first.
    let [first_id, second_id] = [0, 1].map(|worker| node.enqueue_with(worker, &[1], 0, Some(1)));
    node.release_slots(1);
    node.services.remove(&first_id).unwrap().settle(1, node.now);
    node.advance_time(2 * RECHECK_INTERVAL_MS);
    (0..100).for_each(|_| _ = node.enqueue_with(0, &[1], 0, Some(2)));
    node.release_slots(20);
    assert!(node.served.contains(&second_id), "{:?}", node.served);
}

#[test]
fn flood_of_new_tenants_does_not_starve_backlogged_tenant() {
    let memory = Memory::new();
    let mut node = start_weighted_node(&memory, FairBy::Requests);
    (0..10).for_each(|_| _ = node.enqueue_with(0, &[1], 0, Some(1)));
    (10..20).for_each(|tenant| _ = node.enqueue_with(1, &[1], 0, Some(tenant)));
    for tenant in 20..200 {
        node.enqueue_with(1, &[1], 0, Some(tenant));
        node.release_slots(1);
    }
    assert!(
        (0..10).all(|id| node.served.contains(&id)),
        "{:?}",
        node.served
    );
}
