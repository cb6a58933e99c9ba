//! The Lua scripts reimplement the limiter's algorithms, so both are tested for the same
//! properties.

use origin_limit::limiter::{Bucket, DAY, Decision, HOUR, MINUTE, Millis, Rule, SECOND, Window};
use origin_limit::store::ZoneMemory;
use testbed::redis::Redis;

use super::simulator::{Simulator, create_nodes};

const SEEDS: u64 = 12;
const REQUESTS: usize = 300;

/// Runs `check` on a local zone and on three nodes with Redis. Its argument decides a request from
/// the elapsed time, the rule and the cost.
fn check_local_and_redis(
    redis: &Redis,
    rule: Rule,
    check: impl Fn(&mut dyn FnMut(Millis, &Rule, u32) -> Decision),
) {
    let (memory, mut now) = (ZoneMemory::new(rule.kind(), 32 << 10).unwrap(), DAY);
    check(&mut |elapsed, rule, cost| {
        now += elapsed;
        memory.limiter().acquire_permits(
            memory.limiter().compute_fingerprint(b"key"),
            rule,
            cost.into(),
            now,
        )
    });

    let (nodes, mut request_count) = (create_nodes(3, rule), 0);
    let mut simulator = Simulator::new(redis, &nodes, 0);
    check(&mut |elapsed, rule, cost| {
        simulator.jump_clock(elapsed);
        request_count += 1;
        simulator
            .decide(request_count % 3, rule, cost.into())
            .decision
    });
}

#[test]
fn window_matches_reference_log() {
    let redis = Redis::start();
    for seed in 0..SEEDS {
        let limit = [1, 7, 10, 21, 100, 1000][seed as usize % 6];
        let length = [100, SECOND, MINUTE, HOUR, 31 * DAY][seed as usize % 5];
        let rule = Rule::Window(Window::new(limit, length));
        let upper_bound = if limit <= 10 {
            limit
        } else {
            limit + limit / if length > MINUTE { 10 } else { 20 }
        };
        check_local_and_redis(&redis, rule, |take| {
            let (mut random, mut now) = (fastrand::Rng::with_seed(seed), 0);
            let mut log: Vec<(Millis, u32)> = Vec::new();
            let mut refused: Option<(u32, Millis)> = None;
            for _ in 0..REQUESTS {
                let fresh = (
                    random.u32(1..=limit.div_ceil(8)),
                    random.u64(..length / 5) * random.u64(..5).saturating_sub(3),
                );
                let retry = refused.take().filter(|_| random.bool());
                let early = random.u64(..2);
                let (cost, elapsed) = retry.map_or(fresh, |(cost, wait)| (cost, wait - early));
                now += elapsed;
                let decision = take(elapsed, &rule, cost);
                let usage_with_request = cost
                    + log
                        .iter()
                        .filter(|(at, _)| at + length > now)
                        .map(|(_, cost)| cost)
                        .sum::<u32>();
                assert!(
                    retry.is_none() || decision.allowed == (early == 0),
                    "seed {seed}: the wait is not exact"
                );
                if decision.allowed {
                    assert!(
                        usage_with_request <= upper_bound,
                        "seed {seed}: {usage_with_request} of {limit} admitted"
                    );
                    assert!(
                        decision.remaining >= limit.saturating_sub(usage_with_request).into(),
                        "seed {seed}"
                    );
                    log.push((now, cost));
                } else {
                    assert!(
                        usage_with_request > limit,
                        "seed {seed}: a compliant client was refused"
                    );
                    refused = Some((cost, decision.wait_ms));
                }
            }
            assert!(
                (REQUESTS / 10..REQUESTS).contains(&log.len()),
                "seed {seed} tests little"
            );
        });
    }
}

#[test]
fn applies_new_plan_to_existing_usage() {
    let plan = |limit| Rule::Window(Window::new(limit, MINUTE));
    check_local_and_redis(&Redis::start(), plan(1), |take| {
        assert_eq!(take(0, &plan(1000), 90).remaining, 910);
        assert!(!take(SECOND, &plan(50), 1).allowed);
        assert_eq!(take(SECOND, &plan(100), 10).remaining, 0);
        assert_eq!(take(0, &plan(100), 1).wait_ms, 58 * SECOND);
        assert!(!take(0, &plan(0), 1).allowed);
        assert_eq!(take(MINUTE, &plan(100), 101).wait_ms, MINUTE);
        assert_eq!(take(0, &plan(100_000_000), 99_999_999).remaining, 1);
    });
}

#[test]
fn bucket_matches_local_bucket() {
    let redis = Redis::start();
    for seed in 0..SEEDS {
        let mut random = fastrand::Rng::with_seed(seed);
        let (requests, period) = [
            (1, SECOND),
            (500, SECOND),
            (7, MINUTE),
            (100, HOUR),
            (3, DAY),
        ][seed as usize % 5];
        let (burst, delay_after) = (random.u32(..4) * 7, random.bool().then(|| random.u32(..10)));
        let rule = Rule::Bucket(Bucket::new(requests, period).with_burst(burst, delay_after));
        let (memory, nodes) = (
            ZoneMemory::new(rule.kind(), 32 << 10).unwrap(),
            create_nodes(2, rule),
        );
        let mut simulator = Simulator::new(&redis, &nodes, 0);
        for index in 0..REQUESTS {
            simulator.jump_clock(random.u64(..=period / requests * 2) * random.u64(..2));
            let cost = random.u32(1..=burst / 7 + 1);
            let local = memory.limiter().acquire_permits(
                memory.limiter().compute_fingerprint(b"key"),
                &rule,
                cost.into(),
                DAY + simulator.now,
            );
            let shared = simulator.decide(index % 2, &rule, cost.into()).decision;
            if local.allowed {
                assert_eq!(shared, local, "seed {seed}");
            } else {
                // A cached rejection does not track the level, which decreases in discrete steps.
                let rounding = 1 + period / requests / Bucket::UNITS_PER_REQUEST;
                assert!(
                    !shared.allowed && shared.wait_ms <= local.wait_ms + rounding,
                    "seed {seed}: {shared:?} {local:?}"
                );
            }
        }
    }
}

#[test]
fn batched_requests_match_sequential_verdicts() {
    let redis = Redis::start();
    let bucket = Bucket::new(10, SECOND).with_burst(24, Some(5));
    for rule in [Rule::Window(Window::new(25, MINUTE)), Rule::Bucket(bucket)] {
        let (memory, nodes) = (
            ZoneMemory::new(rule.kind(), 32 << 10).unwrap(),
            create_nodes(1, rule),
        );
        let mut simulator = Simulator::new(&redis, &nodes, 0);
        (0..20).for_each(|_| simulator.send_request(0, &rule, 2));
        simulator.run_until(0);
        let expected_verdicts = Vec::from_iter((0..20).map(|_| {
            memory.limiter().acquire_permits(
                memory.limiter().compute_fingerprint(b"key"),
                &rule,
                2,
                DAY,
            )
        }));
        assert_eq!(
            Vec::from_iter(simulator.completed.iter().map(|item| item.result.decision)),
            expected_verdicts
        );
        assert_eq!(simulator.call_count, 1);
    }
}

#[test]
fn refunds_only_permits_of_receipt() {
    let (redis, rule) = (Redis::start(), Rule::Window(Window::new(2, MINUTE)));
    let nodes = create_nodes(1, rule);
    let mut simulator = Simulator::new(&redis, &nodes, 0);
    let first = simulator.decide(0, &rule, 1);
    simulator.jump_clock(10 * SECOND);
    let second = simulator.decide(0, &rule, 1);
    simulator.settle(0, first, 0);
    assert_eq!(simulator.decide(0, &rule, 1).decision.reset_ms, MINUTE);

    simulator.jump_clock(MINUTE);
    assert!(simulator.decide(0, &rule, 2).decision.allowed);
    simulator.settle(0, second, 0);
    assert!(!simulator.decide(0, &rule, 1).decision.allowed);
}

#[test]
fn peek_charges_nothing_and_reset_propagates() {
    let redis = Redis::start();
    let bucket = Bucket::new(1, HOUR).with_burst(1, None);
    for rule in [Rule::Window(Window::new(2, HOUR)), Rule::Bucket(bucket)] {
        let nodes = create_nodes(2, rule);
        let mut simulator = Simulator::new(&redis, &nodes, 0);
        assert_eq!(simulator.peek(0, &rule).decision.remaining, 2);
        simulator.decide(1, &rule, 2);
        assert!((0..9).all(|_| !simulator.decide(1, &rule, 1).decision.allowed));
        assert_eq!(simulator.peek(0, &rule).decision.remaining, 0);

        assert_eq!(simulator.reset(0, &rule).decision.remaining, 2);
        simulator.disconnect();
        simulator.run_until(simulator.now + SECOND);
        assert_eq!(simulator.decide(1, &rule, 1).decision.remaining, 1);
    }
}
