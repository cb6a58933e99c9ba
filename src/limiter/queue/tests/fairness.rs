//! Tests of priorities, round-robin scheduling and displacement.

use std::collections::VecDeque;

use super::*;

#[test]
fn serves_by_priority_then_fifo() {
    let memory = Memory::new();
    let mut node = Node::new(&memory, 3);
    for (index, priority) in [0, 0, 5, 0, 9, 5, 0, 9].into_iter().enumerate() {
        node.enqueue_with(index % 3, &[1], priority, None);
    }
    node.release_slots(8);
    assert_eq!(node.served, [4, 7, 2, 5, 0, 1, 3, 6]);
}

#[test]
fn alternates_tenants_regardless_of_worker_count() {
    let memory = Memory::new();
    let mut node = Node::new(&memory, 4);
    let multi_worker_ids =
        [0, 0, 0, 1, 2, 3, 1, 0].map(|worker| node.enqueue_with(worker, &[1], 0, Some(1)));
    let single_worker_ids = [2; 8].map(|worker| node.enqueue_with(worker, &[1], 0, Some(2)));
    node.release_slots(16);
    let interleaved_ids: Vec<usize> = multi_worker_ids
        .into_iter()
        .zip(single_worker_ids)
        .flat_map(<[_; 2]>::from)
        .collect();
    assert_eq!(node.served, interleaved_ids);
    assert!(node.is_empty());
}

#[test]
fn keeps_fair_share_when_tenant_uses_many_keys() {
    let memory = Memory::new();
    let mut node = Node::new(&memory, 2);
    for user in 10..30 {
        node.add_permits(0, user, 1);
        node.enqueue_with(user as usize % 2, &[1, user], 0, Some(1));
    }
    node.add_permits(0, 2, 20);
    (0..20).for_each(|_| _ = node.enqueue_with(0, &[1, 2], 0, Some(2)));
    node.release_slots(20);
    assert_eq!(node.served.iter().filter(|id| **id >= 20).count(), 10);
}

#[test]
fn displaces_latest_lowest_priority_waiter_in_any_worker() {
    let memory = Memory::new();
    let mut node = Node::new(&memory, 3);
    node.capacity = 4;
    for (worker, priority) in [(0, 1), (1, 0), (2, 0), (0, 1)] {
        node.enqueue_with(worker, &[1], priority, None);
    }
    let [low_priority_id, _, _, equal_priority_id, _] =
        [0, 1, 1, 1, 2].map(|priority| node.enqueue_with(0, &[1], priority, None));
    assert_eq!(node.refused_ids, [low_priority_id, equal_priority_id]);
    assert_eq!((&node.displaced[..], node.depth()), (&[2, 1, 6][..], 4));
}

#[test]
fn displaces_largest_tenant_until_counts_are_equal() {
    let memory = Memory::new();
    let mut node = Node::new(&memory, 4);
    node.capacity = 8;
    (0..10).for_each(|index| _ = node.enqueue_with(index % 4, &[1], 0, Some(1)));
    (0..6).for_each(|_| _ = node.enqueue_with(0, &[1], 0, Some(2)));
    assert_eq!(node.displaced, [7, 6, 5, 4]);
    assert_eq!(node.refused_ids, [8, 9, 14, 15]);
}

#[test]
fn bounds_overflow_from_stalled_worker_and_resets_it_on_restart() {
    let memory = Memory::new();
    let mut node = Node::new(&memory, 2);
    node.capacity = 10;
    (0..10).for_each(|_| _ = node.enqueue_with(0, &[1], 0, Some(1)));
    node.stalled_workers.insert(0);
    (0..100).for_each(|_| _ = node.enqueue_with(1, &[1], 9, Some(2)));
    assert_eq!(node.depth(), 28);

    node.workers[0] = memory.make_queue(0);
    node.stalled_workers.clear();
    node.capacity = 100;
    let id_after_restart = node.enqueue_with(0, &[1], 0, Some(1));
    assert_eq!(node.depth(), 19);
    node.release_slots(19);
    assert_eq!(node.served.last(), Some(&id_after_restart));
    assert!(node.is_empty());
}

#[test]
fn bounds_memory_by_waiter_count_with_unique_keys() {
    let memory = Memory::new();
    let mut node = Node::new(&memory, 1);
    node.capacity = 6000;
    (0..10_000).for_each(|key| _ = node.enqueue_with(0, &[1], 0, Some(key)));
    assert_eq!(
        (node.workers[0].flows.len(), node.displaced.len()),
        (6000, 0)
    );
    node.release_slots(6000);
    assert!(node.served.iter().copied().eq(0..6000));
    assert!(node.is_empty());
}

/// One tenant's requests per second and priority.
type Traffic = (f64, u64);

#[derive(Clone, Debug, Default)]
struct TenantStats {
    sent_count: usize,
    refused_count: usize,
    waits: Vec<Millis>,
}

const DURATION_SECONDS: u64 = 20;
const SLOTS: u64 = 8;
const SERVICE_MS: Millis = 100;

/// Simulates random arrivals, with one tenant per element of `traffic`, at a backend that serves 80
/// requests per second.
fn simulate_traffic(
    workers: usize,
    capacity: u64,
    timeout: Millis,
    traffic: &[Traffic],
) -> Vec<TenantStats> {
    let (memory, mut rng) = (Memory::new(), fastrand::Rng::with_seed(7));
    let mut node = Node::new(&memory, workers);
    node.capacity = capacity;
    node.add_permits(0, 1, SLOTS);
    let mut tenant_stats = vec![TenantStats::default(); traffic.len()];
    let (mut requests, mut completion_times) = (Vec::<(usize, Millis)>::new(), VecDeque::new());
    for _ in 0..DURATION_SECONDS * 1000 {
        node.advance_time(1);
        while completion_times.front().is_some_and(|end| *end <= node.now) {
            completion_times.pop_front();
            node.add_permits(rng.usize(..workers), 1, 1);
            node.run_until_idle();
        }
        for (tenant, &(rate, priority)) in traffic.iter().enumerate() {
            if rng.f64() < rate / 1000.0 {
                requests.push((tenant, node.now));
                tenant_stats[tenant].sent_count += 1;
                node.enqueue_with(rng.usize(..workers), &[1], priority, Some(tenant as u64));
            }
        }
        while let Some((&oldest, _)) = node.waiting.first_key_value()
            && requests[oldest].1 + timeout <= node.now
        {
            node.cancel(oldest);
            node.refused_ids.push(oldest);
        }
        for id in node.served.drain(..) {
            tenant_stats[requests[id].0]
                .waits
                .push(node.now - requests[id].1);
            completion_times.push_back(node.now + SERVICE_MS);
        }
    }
    for &id in node.refused_ids.iter().chain(&node.displaced) {
        tenant_stats[requests[id].0].refused_count += 1;
    }
    tenant_stats
}

fn compute_throughput(stats: &TenantStats) -> f64 {
    stats.waits.len() as f64 / DURATION_SECONDS as f64
}

#[test]
fn isolates_low_rate_tenants_from_flooding_tenant() {
    let mut traffic = [(5.0, 0); 10];
    traffic[0].0 = 500.0;
    let tenant_stats = simulate_traffic(6, 200, 2000, &traffic);
    let mut waits: Vec<Millis> = tenant_stats[1..]
        .iter()
        .flat_map(|outcome| outcome.waits.clone())
        .collect();
    waits.sort();
    assert!(
        tenant_stats[1..]
            .iter()
            .all(|stats| stats.refused_count == 0)
    );
    let p99 = waits[waits.len() * 99 / 100];
    assert!(p99 <= 3 * SERVICE_MS, "{p99} ms");
    assert!(tenant_stats.iter().map(compute_throughput).sum::<f64>() > 79.5);
}

#[test]
fn shares_spare_capacity_equally_under_displacement_or_timeout() {
    let traffic = [(8.0, 0), (60.0, 0), (200.0, 0), (600.0, 0)];
    for (workers, capacity, timeout) in [(4, 60, 60_000), (4, 5000, 500), (16, 5000, 200)] {
        let tenant_stats = simulate_traffic(workers, capacity, timeout, &traffic);
        let rates: Vec<f64> = tenant_stats.iter().map(compute_throughput).collect();
        assert!(
            tenant_stats[0].refused_count * 20 <= tenant_stats[0].sent_count,
            "{rates:?}"
        );
        let fair_share = (80.0 - rates[0]) / 3.0;
        let is_equal = |rate: &f64| (rate / fair_share - 1.0).abs() < 0.08;
        assert!(
            rates[1..].iter().all(is_equal),
            "{workers} workers, capacity {capacity}: {rates:?}"
        );
    }
}

#[test]
fn serves_all_high_priority_requests_at_tenfold_overload() {
    let tenant_stats = simulate_traffic(6, 100, 2000, &[(60.0, 9), (740.0, 0)]);
    assert_eq!(tenant_stats[0].refused_count, 0);
    assert!(tenant_stats.iter().map(compute_throughput).sum::<f64>() > 79.5);
}
