use origin_limit::limiter::{Bucket, DAY, HOUR, MINUTE, Millis, Rule, SECOND};
use proptest::prelude::*;

use super::{Client, seeded_config};

fn build_bucket_rule(requests: u64, period: Millis, burst: u32, delay_after: Option<u32>) -> Rule {
    Rule::Bucket(Bucket::new(requests, period).with_burst(burst, delay_after))
}

/// A reference model of `limit_req`, in thousandths of a request.
struct LimitReqModel {
    per_second: i64,
    burst: i64,
    delay_after: i64,
    last_admission: Option<(Millis, i64)>,
}

impl LimitReqModel {
    /// Returns the excess, and the delay if the request is admitted.
    fn handle_request(&mut self, now: Millis) -> (u64, Option<Millis>) {
        let excess = self.last_admission.map_or(0, |(last_time, excess)| {
            (excess + 1000 - self.per_second * (now - last_time) as i64).max(0)
        });
        let delay = (excess <= self.burst * 1000).then(|| {
            self.last_admission = Some((now, excess));
            (excess - self.delay_after * 1000).max(0) / self.per_second
        });
        (excess as u64, delay.map(|delay| delay as Millis))
    }
}

/// Generates gaps between requests, in multiples of `1 / rate`.
fn generate_gaps() -> impl Strategy<Value = Vec<f64>> {
    let gap = prop_oneof![8 => Just(0.0), 8 => 0.0..2.0, 2 => Just(1.0), 1 => 0.0..40.0];
    proptest::collection::vec(gap, 300)
}

proptest! {
    #![proptest_config(seeded_config(200))]

    #[test]
    fn matches_limit_req_decisions_delays_and_excess(
        per_second in prop_oneof![1..20u32, 20..5000u32],
        burst in 0..40u32,
        delay_after in proptest::option::of(0..50u32),
        gaps in generate_gaps(),
    ) {
        let mut client = Client::new(build_bucket_rule(per_second.into(), SECOND, burst, delay_after));
        let mut model = LimitReqModel {
            per_second: per_second.into(),
            burst: burst.into(),
            delay_after: delay_after.unwrap_or(u32::MAX).into(),
            last_admission: None,
        };
        for gap in gaps {
            client.now += (gap * 1000.0 / f64::from(per_second)).round() as Millis;
            let decision = client.acquire(1);
            let delay = decision.allowed.then_some(decision.wait_ms);
            prop_assert_eq!((decision.excess, delay), model.handle_request(client.now));
        }
    }

    #[test]
    fn reports_exact_wait_for_any_rate_and_cost(
        requests in 1..500u64,
        period in proptest::sample::select(vec![SECOND, MINUTE, HOUR, DAY]),
        cost in 1..4u32,
        burst in 3..20u32,
        gaps in generate_gaps(),
    ) {
        let mut client = Client::new(build_bucket_rule(requests, period, burst, None));
        for gap in gaps {
            client.now += (gap * period as f64 / requests as f64) as Millis;
            let decision = client.acquire(cost);
            if decision.allowed {
                let remaining_after = |delay_ms| client.peek_at(client.now + delay_ms, 0).remaining;
                prop_assert_eq!(remaining_after(decision.reset_ms - 1), decision.remaining);
                prop_assert!(remaining_after(decision.reset_ms) > decision.remaining);
            } else {
                client.assert_wait_is_exact(decision, cost);
            }
        }
    }
}

#[test]
fn waits_full_period_at_one_request_per_period() {
    for period in [SECOND, MINUTE, HOUR, DAY] {
        let client = Client::new(build_bucket_rule(1, period, 0, Some(0)));
        assert!(client.acquire(1).allowed);
        assert_eq!(client.acquire(1).wait_ms, period);
    }
}

#[test]
fn keeps_leaking_under_zero_cost_requests() {
    let mut client = Client::new(build_bucket_rule(1, HOUR, 0, None));
    assert!(client.acquire(1).allowed);
    for _ in 0..HOUR / 50 {
        client.now += 50;
        assert!(client.acquire(0).allowed);
    }
    assert!(client.acquire(1).allowed);
}

#[test]
fn keeps_level_after_rate_change() {
    let mut client = Client::new(build_bucket_rule(1, MINUTE, 9, None));
    assert!(client.acquire(7).allowed);
    client.rule = build_bucket_rule(1000, SECOND, 9, None);
    assert_eq!(client.acquire_until_refused(), 3);
}

#[test]
fn does_not_leak_twice_after_clock_steps_back() {
    let mut client = Client::new(build_bucket_rule(10, SECOND, 4, None));
    assert!(client.acquire(4).allowed);
    client.now -= 500;
    assert_eq!(client.acquire_until_refused(), 1);
    client.now += 500;
    assert_eq!(client.acquire_until_refused(), 0);
}

#[test]
fn refunds_cost_and_clamps_level_at_zero() {
    let client = Client::new(build_bucket_rule(1, HOUR, 9, None));
    assert!(client.acquire(10).allowed);
    client.refund(3);
    assert_eq!(client.acquire_until_refused(), 3);
    client.refund(1000);
    assert_eq!(client.acquire_until_refused(), 10);
}

#[test]
fn does_not_overflow_at_maximum_values() {
    let mut client = Client::new(build_bucket_rule(1, DAY, Bucket::MAX_BURST, Some(0)));
    assert_eq!(
        client.acquire(Bucket::MAX_BURST + 1).wait_ms,
        Millis::from(Bucket::MAX_BURST) * DAY
    );
    assert!(!client.acquire(u32::MAX).allowed);
    client.rule = build_bucket_rule(100_000_000, SECOND, 0, None);
    client.now += 3650 * DAY;
    assert_eq!(client.acquire_until_refused(), 1);
}
