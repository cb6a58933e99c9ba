use origin_limit::limiter::{DAY, HOUR, MINUTE, Millis, Rule, SECOND, Window};
use proptest::prelude::*;

use super::{Client, seeded_config};

fn build_window_rule(limit: u32, length: Millis) -> Rule {
    Rule::Window(Window::new(limit, length))
}

fn compute_max_admitted(limit: u32, length: Millis) -> u32 {
    match limit {
        ..=10 => limit,
        _ => limit + limit / if length > MINUTE { 10 } else { 20 },
    }
}

/// The reference model: the time and cost of every admission.
#[derive(Default)]
struct ExactLog(Vec<(Millis, u32)>);

impl ExactLog {
    fn sum_usage_within(&self, length: Millis, now: Millis) -> u32 {
        self.0
            .iter()
            .rev()
            .take_while(|(time, _)| time + length > now)
            .map(|(_, cost)| cost)
            .sum()
    }
}

fn generate_limits() -> impl Strategy<Value = u32> {
    prop_oneof![
        1..=30u32,
        30..3000u32,
        3000..=Window::MAX_LIMIT,
        Just(Window::MAX_LIMIT)
    ]
}

fn generate_lengths() -> impl Strategy<Value = Millis> {
    let boundary_lengths = [
        100,
        SECOND,
        MINUTE,
        MINUTE + 1,
        65_536,
        HOUR,
        DAY,
        Window::MAX_LENGTH,
    ];
    prop_oneof![
        proptest::sample::select(boundary_lengths.to_vec()),
        100..2 * MINUTE
    ]
}

/// Generates `(gap, cost)` pairs, as fractions of the window length and of the limit.
fn generate_traffic() -> impl Strategy<Value = Vec<(f64, f64)>> {
    let gap = prop_oneof![20 => Just(0.0), 40 => 0.0..0.02, 4 => 0.0..0.5, 1 => 0.95..1.05];
    let cost = prop_oneof![10 => Just(0.0), 30 => 0.0..0.04, 2 => 0.0..0.5, 1 => Just(1.0)];
    proptest::collection::vec((gap, cost), 400)
}

fn scale_cost(limit: u32, fraction: f64) -> u32 {
    ((f64::from(limit) * fraction) as u32).max(1)
}

proptest! {
    #![proptest_config(seeded_config(200))]

    #[test]
    fn stays_within_bounds_of_exact_log(
        limit in generate_limits(), length in generate_lengths(), traffic in generate_traffic(),
    ) {
        let (mut client, mut log) = (Client::new(build_window_rule(limit, length)), ExactLog::default());
        for (gap, cost) in traffic {
            client.now += (length as f64 * gap) as Millis;
            let cost = scale_cost(limit, cost);
            let usage_with_request = log.sum_usage_within(length, client.now) + cost;
            let decision = client.acquire(cost);
            if decision.allowed {
                log.0.push((client.now, cost));
                prop_assert!(usage_with_request <= compute_max_admitted(limit, length));
                prop_assert!(decision.remaining >= limit.saturating_sub(usage_with_request).into());
                let remaining_after = |delay_ms| client.peek_at(client.now + delay_ms, 0).remaining;
                prop_assert_eq!(remaining_after(decision.reset_ms - 1), decision.remaining);
                prop_assert!(remaining_after(decision.reset_ms) > decision.remaining);
            } else {
                prop_assert!(usage_with_request > limit, "a compliant client was refused");
                client.assert_wait_is_exact(decision, cost);
            }
        }
        prop_assert!(client.memory.limiter().is_consistent(client.rule.kind()));
    }

    #[test]
    fn restores_state_after_refund(
        limit in generate_limits(), length in generate_lengths(), traffic in generate_traffic(), refunded_fraction in 0.0..0.6,
    ) {
        let [mut control, mut refunded] = [(); 2].map(|()| Client::new(build_window_rule(limit, length)));
        for (gap, cost) in traffic {
            if refunded.acquire(scale_cost(limit, refunded_fraction)).allowed {
                refunded.refund(scale_cost(limit, refunded_fraction));
            }
            control.now += (length as f64 * gap) as Millis;
            refunded.now = control.now;
            prop_assert_eq!(refunded.acquire(scale_cost(limit, cost)), control.acquire(scale_cost(limit, cost)));
        }
    }

    #[test]
    fn keeps_usage_and_admits_compliant_client_across_plan_changes(
        plans in proptest::collection::vec(generate_limits(), 10), length in generate_lengths(), traffic in generate_traffic(),
    ) {
        let (mut client, mut log) = (Client::new(build_window_rule(1, length)), ExactLog::default());
        for (limit, traffic) in plans.into_iter().zip(traffic.chunks(40)) {
            let measure_usage = |client: &Client| client.peek_at(client.now, u32::MAX).excess
                + 1000 * client.peek_at(client.now, 0).limit;
            let usage_before = measure_usage(&client);
            client.rule = build_window_rule(limit, length);
            if client.acquire(1).allowed {
                client.refund(1);
            }
            prop_assert_eq!(measure_usage(&client), usage_before);

            for &(gap, cost) in traffic {
                client.now += (length as f64 * gap) as Millis;
                let cost = scale_cost(limit, cost);
                let usage_with_request = log.sum_usage_within(length, client.now) + cost;
                if client.acquire(cost).allowed {
                    log.0.push((client.now, cost));
                } else {
                    prop_assert!(usage_with_request > limit, "a compliant client was refused");
                }
            }
        }
        prop_assert!(client.memory.limiter().is_consistent(client.rule.kind()));
    }
}

#[test]
fn bounds_overshoot_under_worst_case_timing() {
    for length in [SECOND, HOUR] {
        for limit in (1..=600).chain([1000, 4097]) {
            // One request opens a batch, and the rest of the quota arrives 1 ms before that batch
            // expires.
            let mut client = Client::new(build_window_rule(limit, length));
            assert!(client.acquire(1).allowed);
            client.now += length - 1;
            let late_count = client.acquire_until_refused();
            assert_eq!(late_count as u32, limit - 1);
            client.now += 1;
            assert!(
                (late_count + client.acquire_until_refused()) as u32
                    <= compute_max_admitted(limit, length),
                "{limit}"
            );
        }
    }
}

#[test]
fn applies_smaller_plan_at_full_precision() {
    let mut client = Client::new(build_window_rule(100_000, MINUTE));
    assert!(client.acquire(1).allowed);
    client.rule = build_window_rule(100, MINUTE);
    client.now += MINUTE - 1;
    assert_eq!(client.acquire_until_refused(), 99);
    client.now += 1;
    assert!(client.acquire_until_refused() <= 5);
}

#[test]
fn keeps_expiry_times_after_plan_change() {
    let mut client = Client::new(build_window_rule(100, MINUTE));
    assert!(client.acquire(50).allowed);
    client.now += 30 * SECOND;
    assert!(client.acquire(50).allowed);
    client.rule = build_window_rule(240, MINUTE);
    assert_eq!(client.acquire(30).remaining, 110);
    let remaining_after = |delay_ms| client.peek_at(client.now + delay_ms, 0).remaining;
    assert_eq!(
        (
            remaining_after(30 * SECOND - 1),
            remaining_after(30 * SECOND)
        ),
        (110, 160)
    );
}

/// Acquires 1 permit, and `MINUTE - 1` later all remaining permits but `unused_count`, then calls
/// `interleave`. Returns the number admitted in the window that ends when the first permit expires,
/// excluding those of `interleave`.
fn count_admitted_across_boundary(
    limit: u32,
    unused_count: u32,
    interleave: impl Fn(&mut Client),
) -> u32 {
    let mut client = Client::new(build_window_rule(limit, MINUTE));
    assert!(client.acquire(1).allowed);
    client.now += MINUTE - 1;
    assert!(client.acquire(limit - 1 - unused_count).allowed);
    interleave(&mut client);
    client.now += 1;
    limit - 1 + client.acquire_until_refused() as u32 - unused_count
}

#[test]
fn does_not_modify_state_on_peek_with_other_plan() {
    let admitted = count_admitted_across_boundary(100, 0, |client| {
        let large_rule = build_window_rule(10_000, MINUTE);
        assert!(
            client
                .memory
                .limiter()
                .peek_decision(client.key(), &large_rule, 5000, client.now)
                .allowed
        );
    });
    assert_eq!(admitted, 104);
}

#[test]
fn expires_nothing_early_under_alternating_plans() {
    let admitted = count_admitted_across_boundary(1000, 100, |client| {
        for limit in [1250, 1000].repeat(40) {
            client.rule = build_window_rule(limit, MINUTE);
            assert!(client.acquire(1).allowed);
        }
    });
    assert!(admitted + 80 <= 1050, "{admitted}");
}

#[test]
fn does_not_revive_wrapped_timestamps_after_long_idle() {
    for length in [MINUTE, Window::MAX_LENGTH] {
        for idle_ms in [1 << 16, 1 << 17, 1 << 32, 1 << 33, 3650 * DAY] {
            let mut client = Client::new(build_window_rule(100, length));
            (0..100).for_each(|_| client.now += Millis::from(client.acquire(1).allowed));
            client.now += idle_ms;
            assert_eq!(
                client.acquire_until_refused(),
                if idle_ms < length { 0 } else { 100 }
            );
        }
    }
}

#[test]
fn keeps_usage_when_worker_clock_lags() {
    let mut client = Client::new(build_window_rule(10, SECOND));
    assert!(client.acquire(6).allowed);
    client.now -= 50;
    assert_eq!(client.acquire_until_refused(), 4);
}

#[test]
fn refuses_zero_limit_and_cost_above_limit() {
    assert!(!Client::new(build_window_rule(0, MINUTE)).acquire(1).allowed);
    let client = Client::new(build_window_rule(10, MINUTE));
    assert!(client.acquire(1).allowed);
    assert!(!client.acquire(11).allowed && !client.acquire(u32::MAX).allowed);
    assert_eq!(client.acquire_until_refused(), 9);
}

#[test]
fn keeps_expiry_times_when_batch_size_doubles() {
    // The batch size changes from 5 to 10, although 9 would also fit.
    let mut client = Client::new(build_window_rule(100, MINUTE));
    for second in 0..20 {
        assert!(client.acquire(5).allowed);
        client.now += SECOND * (second % 2);
    }
    client.rule = build_window_rule(200, MINUTE);
    assert!(client.acquire(100).allowed);
    for second in 0..10 {
        let expiry_time = super::START + MINUTE + second * SECOND;
        assert_eq!(client.get_usage_at(expiry_time - 1), 200 - 10 * second);
    }
}
