use origin_limit::config::to_address_key;
use origin_limit::limiter::{Bucket, HOUR, Limiter, MINUTE, Millis, Rule, Window};

use super::{START, make_key, make_memory};

const MEGABYTE: usize = 1 << 20;

/// Returns rules that admit one request per hour, each with the number of keys that 1 MB must
/// store.
fn build_hourly_rules() -> [(Rule, u64); 2] {
    [
        (Rule::Window(Window::new(1, HOUR)), 12_000),
        (Rule::Bucket(Bucket::new(1, HOUR)), 32_000),
    ]
}

fn count_admitted(zone: &Limiter, rule: &Rule, keys: std::ops::Range<u64>, now: Millis) -> usize {
    keys.filter(|&key_index| {
        zone.acquire_permits(make_key(zone, key_index), rule, 1, now)
            .allowed
    })
    .count()
}

#[test]
fn stores_expected_keys_per_megabyte_after_expiry() {
    for (rule, key_count) in build_hourly_rules() {
        let memory = make_memory(&rule, MEGABYTE);
        let zone = memory.limiter();
        for generation in 0..4 {
            let (now, first_key) = (START + generation * HOUR, generation * key_count);
            assert_eq!(
                count_admitted(zone, &rule, first_key..first_key + key_count, now),
                key_count as usize
            );
            let evicted_count = count_admitted(zone, &rule, first_key..first_key + key_count, now);
            assert!(
                evicted_count <= key_count as usize / 10_000,
                "{evicted_count} keys evicted"
            );
            assert!(
                zone.count_live_keys(&rule, now)
                    .abs_diff(key_count as usize)
                    <= evicted_count
            );
        }
    }
}

#[test]
fn stores_expected_keys_per_megabyte_under_churn() {
    let (rule, key_count) = build_hourly_rules()[0];
    let memory = make_memory(&rule, MEGABYTE);
    for key_index in 0..10 * key_count {
        count_admitted(
            memory.limiter(),
            &rule,
            key_index..key_index + 1,
            START + key_index * HOUR / key_count,
        );
    }
    assert!(memory.limiter().live_evictions() <= 10 * key_count / 10_000);
}

#[test]
fn returns_same_decisions_after_resize() {
    let rule = Rule::Window(Window::new(20, MINUTE));
    let source = make_memory(&rule, MEGABYTE / 4);
    for second in 0..20 {
        count_admitted(
            source.limiter(),
            &rule,
            second * 50..1500,
            START + second * 1000,
        );
    }
    for bytes in [MEGABYTE / 7, MEGABYTE] {
        let resized = make_memory(&rule, bytes);
        resized
            .limiter()
            .copy_from(source.limiter(), None, &rule, START + 30_000);
        for (key_index, elapsed_ms) in (0..1500).zip([30_000, 65_000, 75_000].into_iter().cycle()) {
            let peek = |zone: &Limiter| {
                zone.peek_decision(make_key(zone, key_index), &rule, 1, START + elapsed_ms)
            };
            assert_eq!(peek(resized.limiter()), peek(source.limiter()));
        }
    }
}

#[test]
fn resets_only_the_given_key() {
    let (rule, _) = build_hourly_rules()[0];
    let memory = make_memory(&rule, 32 << 10);
    count_admitted(memory.limiter(), &rule, 0..10, START);
    memory.limiter().reset_usage(make_key(memory.limiter(), 3));
    assert_eq!(count_admitted(memory.limiter(), &rule, 3..4, START), 1);
    assert_eq!(count_admitted(memory.limiter(), &rule, 0..10, START), 0);
}

#[test]
fn estimates_key_count_within_one_percent() {
    let (rule, _) = build_hourly_rules()[1];
    let memory = make_memory(&rule, 4 * MEGABYTE);
    count_admitted(memory.limiter(), &rule, 0..100_000, START);
    assert!(
        memory
            .limiter()
            .count_live_keys(&rule, START)
            .abs_diff(100_000)
            < 1000
    );
    assert_eq!(memory.limiter().count_live_keys(&rule, START + HOUR), 0);
}

#[test]
fn keys_ipv4_by_address_and_ipv6_by_prefix() {
    let to_key = |address: &str| to_address_key(address.parse().unwrap()).to_string();
    assert_eq!(to_key("192.0.2.7"), "192.0.2.7");
    assert_eq!(to_key("::ffff:192.0.2.7"), "192.0.2.7");
    assert_eq!(to_key("2001:db8:0:1:a:b:c:d"), "2001:db8:0:1::/64");
}
