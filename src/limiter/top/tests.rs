use super::*;
use crate::limiter::{DAY, MINUTE};
use crate::store::Shared;

const START: Millis = 9 * DAY + 7 * SECOND;

/// A node with two workers.
struct Node {
    top: Shared<TopKeys>,
    samplers: [Sampler; 2],
    decision_count: u64,
    sample_count: u64,
}

impl Node {
    fn new() -> Self {
        Self {
            top: Shared::new().unwrap(),
            samplers: Default::default(),
            decision_count: 0,
            sample_count: 0,
        }
    }

    fn decide(&mut self, key: u64, now: Millis) {
        self.decision_count += 1;
        if let Some(sample) = self.samplers[self.decision_count as usize / 100 % 2].sample(now) {
            self.sample_count += 1;
            let fingerprint = Fingerprint::from_hash(fastrand::Rng::with_seed(key).u64(..));
            (self.top).add_sample(fingerprint, sample, now, || KeyName::new(key.into(), b""));
        }
    }

    fn get_rates(&self, now: Millis) -> Vec<(u64, f64)> {
        let keys = self.top.list_heavy_hitters(usize::MAX, now);
        keys.iter()
            .map(|key| (key.name.id as u64, key.average_per_second))
            .collect()
    }

    #[track_caller]
    fn assert_rate(&self, key: u64, expected: f64, now: Millis) {
        let rates = self.get_rates(now);
        let key_rate = rates.iter().find(|&&(id, _)| id == key);
        assert!(
            key_rate.is_some_and(|&(_, rate)| (rate / expected - 1.0).abs() <= 0.2),
            "{key} at {expected} in {rates:?}"
        );
    }
}

#[test]
fn counts_low_rate_exactly_and_expires_it_after_three_periods() {
    let mut node = Node::new();
    assert_eq!(node.get_rates(START), []);
    for key in [1, 2, 1, 1, 3, 2, 1] {
        node.decide(key, START);
    }
    assert_eq!(
        node.get_rates(START + 10 * SECOND),
        [(1, 0.4), (2, 0.2), (3, 0.1)]
    );
    assert_eq!(node.get_rates(START + 50 * SECOND).len(), 3);
    assert_eq!(node.get_rates(START + 75 * SECOND), []);
    node.decide(2, START + 75 * SECOND);
    assert_eq!(node.get_rates(START + 75 * SECOND), [(2, 1.0)]);
}

#[test]
fn reports_top_ten_of_a_million_zipf_keys() {
    let mut total_weight = 0.0;
    let cumulative_weights: Vec<f64> = (1..=1_000_000)
        .map(|rank| {
            total_weight += 1.0 / f64::from(rank);
            total_weight
        })
        .collect();
    // A long run at a low rate, then a short run at a high rate.
    for (per_second, seconds) in [(1_000, 150), (100_000, 10)] {
        let (mut node, mut rng) = (Node::new(), fastrand::Rng::with_seed(per_second));
        for request_index in 0..per_second * seconds {
            let sampled_weight = rng.f64() * total_weight;
            let rank = 1 + cumulative_weights.partition_point(|&sum| sum < sampled_weight) as u64;
            node.decide(rank, START + request_index * SECOND / per_second);
        }
        for rank in 1..=10 {
            let expected = per_second as f64 / rank as f64 / total_weight;
            node.assert_rate(rank, expected, START + seconds * SECOND);
        }
        assert!(per_second < 100_000 || node.sample_count * 9 < node.decision_count);
    }
}

#[test]
fn detects_key_above_two_percent_for_any_arrival_pattern() {
    // The heavy key occurs at a fixed index in a cycle, only at the start, only at the end, or only
    // at the end of each second.
    let patterns: [fn(u64, u64) -> bool; 4] = [
        |request_index, _| request_index % 48 == 7,
        |request_index, request_count| request_index < request_count / 48,
        |request_index, request_count| request_index >= request_count - request_count / 48,
        |request_index, request_count| {
            request_index % (request_count / 40) >= request_count / 40 * 47 / 48
        },
    ];
    for request_count in [4_000, 60_000, 400_000] {
        for is_heavy in patterns {
            let mut node = Node::new();
            for request_index in 0..request_count {
                // The background traffic is 2,000 recurring keys, and a flood of single-use keys.
                let background_key = if request_index % 2 == 0 {
                    10 + request_index / 2 % 2_000
                } else {
                    MINUTE + request_index
                };
                let key = if is_heavy(request_index, request_count) {
                    1
                } else {
                    background_key
                };
                node.decide(key, START + request_index * 40 * SECOND / request_count);
            }
            let heavy_count = (0..request_count)
                .filter(|&request_index| is_heavy(request_index, request_count))
                .count();
            node.assert_rate(1, heavy_count as f64 / 40.0, START + 40 * SECOND);
        }
    }
}

#[test]
fn reports_equal_rates_for_round_robin_clients() {
    let mut node = Node::new();
    for request_index in 0..320_000 {
        node.decide(request_index % 16, START + request_index / 160);
    }
    (0..16).for_each(|key| node.assert_rate(key, 10_000.0, START + 2 * SECOND));
}

#[test]
fn counts_every_decision_after_flood_ends() {
    let mut node = Node::new();
    (0..100_000).for_each(|request_index| node.decide(request_index, START));
    (0..3).for_each(|_| node.decide(7, START + 2 * MINUTE));
    assert_eq!(node.get_rates(START + 2 * MINUTE), [(7, 3.0)]);
}

#[test]
fn ranks_current_flood_above_heavier_client_that_stopped() {
    for start_offset in (0..25).map(|seconds| seconds * SECOND) {
        let (mut node, start) = (Node::new(), START + start_offset);
        (0..4_000).for_each(|index| node.decide(1, start + index * 5));
        (0..150).for_each(|index| node.decide(2, start + 20 * SECOND + index * 100));
        let keys = node.top.list_heavy_hitters(20, start + 35 * SECOND);
        let [flood, stopped] = &keys[..] else {
            panic!("{keys:?}")
        };
        assert_eq!(
            (flood.name.id, stopped.name.id, stopped.per_second),
            (2, 1, 0.0)
        );
        assert!((flood.per_second - 10.0).abs() < 0.5, "{keys:?}");
    }
}
