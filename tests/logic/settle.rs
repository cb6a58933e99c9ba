//! Tests settlement of reservations, and usage above the limit.

use std::collections::VecDeque;

use origin_limit::limiter::{
    Bucket, DAY, HOUR, MINUTE, Millis, Permits, Reservation, Rule, SECOND, Slots, Window,
};
use proptest::prelude::*;

use super::{Client, START, seeded_config};

fn create_window_client(limit: u32, length: Millis) -> Client {
    Client::new(Rule::Window(Window::new(limit, length)))
}

fn create_bucket_client(request_count: u64, period: Millis, capacity: u32) -> Client {
    Client::new(Rule::Bucket(
        Bucket::new(request_count, period).with_burst(capacity - 1, None),
    ))
}

/// The reference model: the time and cost of every charge.
#[derive(Default)]
struct ExactLog(Vec<(Millis, Permits)>);

impl ExactLog {
    fn add(&mut self, now: Millis, cost: Permits) -> usize {
        self.0.push((now, cost));
        self.0.len() - 1
    }

    fn settle(&mut self, index: usize, cost: Permits, now: Millis) {
        let reserved = self.0[index].1;
        self.0[index].1 = reserved.min(cost);
        self.add(now, cost.saturating_sub(reserved));
    }

    fn sum_usage_within(&self, length: Millis, now: Millis) -> Permits {
        let recent = self.0.iter().filter(|(time, _)| time + length > now);
        recent.map(|(_, cost)| cost).sum()
    }

    /// Returns the time until a bucket that leaks one permit per `interval` is empty.
    fn compute_level(&self, interval: Millis, now: Millis) -> Millis {
        let advance_empty_time = |empty_time: Millis, &(time, cost): &(_, Permits)| {
            empty_time.max(time) + cost * interval
        };
        self.0
            .iter()
            .fold(0, advance_empty_time)
            .saturating_sub(now)
    }
}

/// `(gap, reserved_cost, final_cost, ending_index)`. `gap` is a fraction of the window, and the
/// costs are fractions of the limit. The request in flight at `ending_index` ends, if there is one.
type Step = (f64, f64, f64, usize);

fn generate_traffic(final_cost: impl Strategy<Value = f64>) -> impl Strategy<Value = Vec<Step>> {
    let gap = prop_oneof![10 => Just(0.0), 40 => 0.0..0.03, 2 => 0.0..0.6];
    let cost = prop_oneof![10 => Just(0.0), 30 => 0.0..0.05, 4 => 0.0..0.4];
    proptest::collection::vec((gap, cost, final_cost, 0..8usize), 250)
}

fn generate_lengths() -> impl Strategy<Value = Millis> {
    proptest::sample::select(&[SECOND, MINUTE, HOUR, Window::MAX_LENGTH][..])
}

/// A client with overlapping requests, and the exact log of those requests.
struct Simulation {
    client: Client,
    log: ExactLog,
    in_flight: VecDeque<(Reservation, usize)>,
}

impl Simulation {
    fn new(client: Client) -> Self {
        Self {
            client,
            log: ExactLog::default(),
            in_flight: VecDeque::new(),
        }
    }

    fn scale_cost(&self, fraction: f64) -> Permits {
        (self.client.rule.capacity() as f64 * fraction) as Permits
    }

    fn start_request(&mut self, cost: Permits) -> bool {
        let reservation = self.client.reserve(cost);
        let log_entry =
            reservation.map(|reservation| (reservation, self.log.add(self.client.now, cost)));
        self.in_flight.extend(log_entry);
        log_entry.is_some()
    }

    /// Settles the request in flight at `index`, and returns its reservation's time and permits.
    fn end_request(
        &mut self,
        index: usize,
        cost: impl Fn(Permits) -> Permits,
    ) -> Option<(Millis, Permits)> {
        let (reservation, log_entry) = self.in_flight.remove(index)?;
        let reserved = self.log.0[log_entry];
        self.client.settle(reservation, cost(reservation.permits));
        self.log
            .settle(log_entry, cost(reservation.permits), self.client.now);
        Some(reserved)
    }
}

proptest! {
    #![proptest_config(seeded_config(100))]

    #[test]
    fn settles_small_quota_exactly(
        limit in 1..=10u32, length in generate_lengths(), traffic in generate_traffic(0.0..1.5),
    ) {
        let mut simulation = Simulation::new(create_window_client(limit, length));
        for (gap, cost, final_fraction, ending_index) in traffic {
            simulation.client.now += (length as f64 * gap) as Millis;
            let cost = 1 + simulation.scale_cost(2.0 * cost);
            let is_within_limit = simulation.log.sum_usage_within(length, simulation.client.now) + cost <= limit.into();
            prop_assert_eq!(simulation.start_request(cost), is_within_limit);
            simulation.end_request(ending_index, |reserved| reserved.min((reserved as f64 * final_fraction) as Permits));
            prop_assert_eq!(simulation.client.get_usage(), simulation.log.sum_usage_within(length, simulation.client.now));
        }
    }

    /// Permits may expire early only because of reservations that were open at the start of the
    /// window and refunded later.
    #[test]
    fn admits_compliant_client_and_bounds_early_expiry_after_refunds(
        limit in prop_oneof![11..3000u32, 3000..=Window::MAX_LIMIT],
        length in generate_lengths(),
        traffic in generate_traffic(prop_oneof![Just(0.0), 0.0..1.0]),
    ) {
        let mut simulation = Simulation::new(create_window_client(limit, length));
        let batch_size = Permits::from(limit.div_ceil(if length > MINUTE { 10 } else { 20 }));
        let mut completed = Vec::new();
        for (gap, cost, final_fraction, ending_index) in traffic {
            simulation.client.now += (length as f64 * gap) as Millis;
            let (now, cost) = (simulation.client.now, simulation.scale_cost(cost).max(1));
            let is_within_limit = simulation.log.sum_usage_within(length, now) + cost <= limit.into();
            prop_assert!(simulation.start_request(cost) || !is_within_limit, "a compliant client was refused");
            completed.extend(simulation.end_request(ending_index, |reserved| (reserved as f64 * final_fraction) as Permits).zip(Some(now)));

            let spanning_requests = completed.iter().filter(|((start_time, _), end_time)| (*start_time..*end_time).contains(&(now - length)));
            let early_expiry_bound: Permits = spanning_requests.map(|((_, reserved), _)| batch_size.min(*reserved)).sum();
            let exact_usage = simulation.log.sum_usage_within(length, now);
            let usage = simulation.client.get_usage();
            prop_assert!(usage <= exact_usage && exact_usage - usage <= 2 * batch_size + early_expiry_bound, "{usage} of {exact_usage}");
        }
        prop_assert!(simulation.client.memory.limiter().is_consistent(simulation.client.rule.kind()));
    }

    #[test]
    fn reports_exact_wait_when_usage_exceeds_limit(
        limit in prop_oneof![1..30u32, 30..3000u32, 3000..=100_000u32],
        length in generate_lengths(),
        traffic in generate_traffic(prop_oneof![20 => 0.0..0.1, 4 => 0.0..2.0, 1 => 0.0..100.0]),
    ) {
        let mut simulation = Simulation::new(create_window_client(limit, length));
        for (gap, cost, final_cost, ending_index) in traffic {
            simulation.client.now += (length as f64 * gap) as Millis;
            let (now, cost) = (simulation.client.now, simulation.scale_cost(cost).max(1));
            let is_within_limit = simulation.log.sum_usage_within(length, now) + cost <= limit.into();
            if !simulation.start_request(cost) {
                prop_assert!(!is_within_limit, "a compliant client was refused");
                simulation.client.assert_wait_is_exact(simulation.client.acquire(cost as u32), cost as u32);
            }
            let (final_cost, usage_before) = (simulation.scale_cost(final_cost), simulation.client.get_usage());
            if let Some((_, reserved)) = simulation.end_request(ending_index, |reserved| reserved.max(final_cost)) {
                prop_assert_eq!(simulation.client.get_usage(), usage_before + final_cost.saturating_sub(reserved));
            }
        }
        prop_assert!(simulation.client.memory.limiter().is_consistent(simulation.client.rule.kind()));
    }

    /// Each request ends when the next one starts.
    #[test]
    fn refunds_only_unleaked_permits_to_bucket(
        capacity in 1..5000u32, traffic in generate_traffic(prop_oneof![4 => 0.0..0.1, 1 => 0.0..3.0]),
    ) {
        let (mut simulation, interval) = (Simulation::new(create_bucket_client(100, SECOND, capacity)), 10);
        for (gap, cost, final_cost, _) in traffic {
            simulation.client.now += (f64::from(capacity) * interval as f64 * gap) as Millis;
            let final_cost = simulation.scale_cost(final_cost);
            simulation.end_request(0, |_| final_cost);
            let exact_usage = simulation.log.compute_level(interval, simulation.client.now);
            prop_assert_eq!(simulation.client.get_usage(), exact_usage.div_ceil(interval));
            let cost = simulation.scale_cost(cost).max(1);
            let is_within_limit = exact_usage + cost * interval <= Millis::from(capacity) * interval;
            prop_assert_eq!(simulation.start_request(cost), is_within_limit);
        }
    }
}

#[test]
fn keeps_later_timestamps_after_late_refund() {
    for (request_count, cost) in [(1, 500), (500, 1), (50, 10)] {
        let mut client = create_window_client(1000, MINUTE);
        let early_reservations: Vec<_> = (0..request_count)
            .map(|_| client.reserve(cost).unwrap())
            .collect();
        client.now += 30 * SECOND;
        assert!(client.acquire(500).allowed);
        client.now += 10 * SECOND;
        early_reservations
            .into_iter()
            .for_each(|reservation| client.settle(reservation, 0));
        assert_eq!(client.get_usage(), 500);
        // The early requests opened one batch of 44 permits, which the later request shares.
        let late_usage = client.get_usage_at(START + 90 * SECOND - 1);
        assert!(
            late_usage >= 500 - 44,
            "{late_usage} after {request_count} refunds"
        );
        assert_eq!(client.get_usage_at(START + 90 * SECOND), 0);
    }
}

#[test]
fn does_not_refund_expired_or_leaked_reservation() {
    for mut client in [
        create_window_client(100, MINUTE),
        create_bucket_client(100, MINUTE, 100),
    ] {
        let reservation = client.reserve(60).unwrap();
        client.now += MINUTE;
        assert!(client.acquire(70).allowed);
        client.settle(reservation, 0);
        assert_eq!(client.get_usage(), 70);
    }
}

#[test]
fn does_not_refund_reservation_from_before_reset() {
    let mut client = create_window_client(100, MINUTE);
    let reservation = client.reserve(60).unwrap();
    client.memory.limiter().reset_usage(client.key());
    client.now += 1;
    assert!(client.acquire(70).allowed);
    client.settle(reservation, 0);
    assert_eq!(client.get_usage(), 70);
}

#[test]
fn refunds_reservation_when_worker_clock_lags() {
    let mut client = create_window_client(5, 15 * MINUTE);
    assert!(client.acquire(1).allowed);
    client.now -= 200;
    let reservation = client.reserve(1).unwrap();
    client.settle(reservation, 0);
    assert_eq!(client.get_usage(), 1);
}

#[test]
fn stores_hundred_times_window_limit_until_expiry() {
    for limit in [1, 10, 1000, Window::MAX_LIMIT] {
        for length in [MINUTE, DAY] {
            for charge_count in [1, 100] {
                let (mut client, total) = (
                    create_window_client(limit, length),
                    100 * Permits::from(limit),
                );
                for _ in 0..charge_count {
                    client.now += length / 1000;
                    client.force_charge(total / charge_count);
                }
                assert!(
                    (total..=total + total / 100_000).contains(&client.get_usage()),
                    "{limit}"
                );
                let refusal = client.acquire(1);
                assert!(
                    refusal.wait_ms > length - length / 50,
                    "{limit}: {refusal:?}"
                );
                client.assert_wait_is_exact(refusal, 1);
                client.now += length;
                assert_eq!(client.acquire(1).remaining, Permits::from(limit) - 1);
            }
        }
    }
}

#[test]
fn stores_hundred_times_bucket_capacity() {
    for capacity in [1, 1000, Bucket::MAX_BURST] {
        for has_plans in [false, true] {
            let (mut client, total) = (
                create_bucket_client(capacity.into(), MINUTE, capacity),
                100 * Permits::from(capacity),
            );
            client.rule = client
                .rule
                .with_plan(has_plans.then_some(1440 * Permits::from(capacity)));
            client.force_charge(total);
            assert_eq!(client.get_usage(), total);
            let refusal = client.acquire(capacity);
            assert_eq!(refusal.wait_ms, 100 * MINUTE);
            client.assert_wait_is_exact(refusal, capacity);
        }
    }
}

#[test]
fn counts_oversized_charge_for_full_window_after_larger_one() {
    let mut client = create_window_client(1000, MINUTE);
    client.force_charge(100_000);
    client.now += 50 * SECOND;
    client.force_charge(1200);
    assert_eq!(client.acquire(1).wait_ms, MINUTE);
}

#[test]
fn limits_concurrent_requests_by_reservations() {
    for client in [
        create_window_client(1000, MINUTE),
        create_bucket_client(1000, MINUTE, 1000),
    ] {
        let reservations: Vec<_> = (0..10).filter_map(|_| client.reserve(400)).collect();
        assert_eq!(reservations.len(), 2);
        reservations
            .into_iter()
            .for_each(|reservation| client.settle(reservation, 700));
        assert_eq!(
            (client.get_usage(), client.acquire_until_refused()),
            (1400, 0)
        );
    }
}

#[test]
fn force_charges_slots_above_limit() {
    let client = Client::new(Rule::Slots(Slots::new(2)));
    client.force_charge(5);
    assert_eq!((client.get_usage(), client.acquire_until_refused()), (5, 0));
    client.refund(4);
    assert_eq!(client.acquire_until_refused(), 1);
}

#[test]
fn applies_plan_to_every_kind_and_refuses_zero_plan() {
    let slots = Client::new(Rule::Slots(Slots::new(1)));
    for (mut client, expected_count) in [
        (create_window_client(1, HOUR), 7),
        (slots, 7),
        (create_bucket_client(1, HOUR, 3), 3),
    ] {
        let rule = client.rule;
        client.rule = rule.with_plan(Some(0));
        assert_eq!(
            (client.rule.capacity(), client.acquire_until_refused()),
            (0, 0)
        );
        client.rule = rule.with_plan(Some(7));
        assert_eq!(client.acquire_until_refused(), expected_count);
    }
    let mut client = create_bucket_client(1, HOUR, 1);
    client.rule = client.rule.with_plan(Some(4));
    assert!(client.acquire(1).allowed);
    assert_eq!(client.acquire(1).wait_ms, 6 * HOUR);
}
