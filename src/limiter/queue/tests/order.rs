//! Tests of FIFO order across workers and lanes.

use proptest::prelude::*;

use super::*;

#[test]
fn wakes_oldest_waiter_on_release_in_any_worker() {
    let memory = Memory::new();
    let mut node = Node::new(&memory, 4);
    let ids = [2, 0, 0, 1, 2, 1, 0, 2, 2, 1].map(|worker| node.enqueue(worker, &[1]));
    for served in 1..=ids.len() {
        node.add_permits(3, 1, 1);
        node.run_until_idle();
        assert_eq!(node.served, ids[..served]);
    }
    assert!(node.is_empty());
}

#[test]
fn does_not_block_others_behind_exhausted_client() {
    let memory = Memory::new();
    let mut node = Node::new(&memory, 2);
    let (shared_lane, exhausted_lane, available_lane) = (1, 2, 3);
    node.add_permits(0, available_lane, 1);
    let first = node.enqueue(0, &[shared_lane, exhausted_lane]);
    let second = node.enqueue(1, &[shared_lane, available_lane]);
    node.add_permits(0, shared_lane, 2);
    node.run_until_idle();
    assert_eq!(node.served, [second]);

    let find_contended = |client| {
        node.workers[1].find_contended_lane(&[make_lane(shared_lane), make_lane(client)], node.now)
    };
    assert_eq!(find_contended(available_lane), None);
    assert_eq!(
        find_contended(exhausted_lane),
        Some(make_lane(exhausted_lane))
    );
    node.add_permits(1, exhausted_lane, 1);
    node.run_until_idle();
    assert_eq!(node.served, [second, first]);
}

#[test]
fn ignores_waiters_of_dead_worker() {
    let memory = Memory::new();
    let mut node = Node::new(&memory, 2);
    node.capacity = 2;
    let [_, live_waiter_id, refused_id] = [0, 1, 1].map(|worker| node.enqueue(worker, &[1]));
    assert_eq!(node.refused_ids, [refused_id]);

    node.stalled_workers.insert(0);
    node.add_permits(1, 1, 1);
    node.advance_time(HEARTBEAT_TIMEOUT_MS - 1);
    assert_eq!((node.served.len(), node.depth()), (0, 2));
    node.advance_time(RECHECK_INTERVAL_MS);
    assert_eq!((&node.served[..], node.depth()), (&[live_waiter_id][..], 0));
}

#[test]
fn bounds_attempt_rate_regardless_of_depth() {
    let memory = Memory::new();
    let mut node = Node::new(&memory, 4);
    for request in 0..2000 {
        node.enqueue(request % 4, &[1]);
    }
    node.attempt_count = 0;
    node.advance_time(1000);
    assert_eq!(node.attempt_count as u64, 1000 / RECHECK_INTERVAL_MS);
}

#[test]
fn bounds_attempts_per_request_with_alternating_limits() {
    let memory = Memory::new();
    let mut node = Node::new(&memory, 4);
    let ids: Vec<usize> = (0..2000)
        .map(|index| node.enqueue(index % 4, &[1, 2]))
        .collect();
    for lane_id in (0..ids.len()).flat_map(|_| [1, 2]) {
        node.add_permits(0, lane_id, 1);
        node.run_until_idle();
    }
    assert_eq!(node.served, ids);
    assert!(
        node.attempt_count < 12 * ids.len(),
        "{} attempts",
        node.attempt_count
    );
}

#[test]
fn keeps_high_utilization_when_wakeups_are_slow() {
    // 40 permits become available per wakeup between workers, and at most 160 accumulate.
    let memory = Memory::new();
    let mut node = Node::new(&memory, 4);
    for request in 0..20_000 {
        node.enqueue(request % 4, &[1]);
    }
    for _ in 0..400 {
        let available = node.permits.get(&make_lane(1)).copied().unwrap_or(0);
        node.add_permits(0, 1, 40.min(160 - available));
        node.run_ready_workers();
    }
    assert!(node.served.len() > 400 * 38, "{} served", node.served.len());
    let reorder_distance = |(index, id): (usize, &usize)| index.abs_diff(*id);
    let max_distance = node.served.iter().enumerate().map(reorder_distance).max();
    assert!(max_distance < Some(1000), "overtaken by {max_distance:?}");
}

#[test]
fn doubles_concurrent_redis_attempts_and_keeps_rank_after_refusal() {
    let memory = Memory::new();
    let mut queue = memory.make_queue(0);
    for id in 0..100 {
        queue.enqueue_waiter(id, memory.build_default_request(), make_lane(1), 0);
    }
    let start_attempts = |queue: &mut Queue<u32>, now| -> Vec<(Ticket, u32)> {
        let start_next = || {
            let WaiterAction::TryAcquire(ticket, id) = queue.poll_action(now)? else {
                panic!("the queue has room")
            };
            queue.handle_pending(ticket, now);
            Some((ticket, id))
        };
        std::iter::from_fn(start_next).collect()
    };
    for expected in [1, 2, 4, 8] {
        let pending_attempts = start_attempts(&mut queue, 0);
        assert_eq!(pending_attempts.len(), expected);
        pending_attempts
            .iter()
            .for_each(|attempt| _ = queue.handle_admission(attempt.0, 0));
    }
    for (ticket, _) in start_attempts(&mut queue, 0) {
        queue.handle_refusal(ticket, make_lane(1), Some(30), 0);
    }
    assert_eq!(queue.next_deadline(), Some(30));
    assert!(matches!(start_attempts(&mut queue, 30)[..], [(_, 15)]));
}

#[test]
fn does_not_overtake_pending_waiter_of_other_worker() {
    let memory = Memory::new();
    let [mut first, mut second] = [0, 1].map(|worker| memory.make_queue(worker));
    let [pending_ticket, next_ticket] = [&mut first, &mut second].map(|queue| {
        queue
            .enqueue_waiter((), memory.build_default_request(), make_lane(1), 0)
            .unwrap()
    });
    first.handle_pending(pending_ticket, 0);
    assert_eq!(second.poll_action(0), None);
    first.handle_admission(pending_ticket, 1);
    assert_eq!(
        second.poll_action(1),
        Some(WaiterAction::TryAcquire(next_ticket, ()))
    );
}

#[test]
fn serves_lanes_that_overflow_shared_memory() {
    let memory = Memory::new();
    let mut node = Node::new(&memory, 2);
    for client in 0..3000 {
        node.enqueue(0, &[client]);
    }
    (0..3000).for_each(|client| node.add_permits(1, client, 1));
    node.advance_time(RECHECK_INTERVAL_MS);
    assert_eq!(node.served.len(), 3000);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24,
        rng_seed: proptest::test_runner::RngSeed::Fixed(4),
        ..ProptestConfig::default()
    })]

    /// The clock does not advance, so only wakeups can admit or displace a waiter.
    #[test]
    fn admits_every_admissible_waiter_and_respects_capacity(
        steps in prop::collection::vec((0..6u8, 0..3usize, 0..6u64, 0..3u64, 0..4u64), 0..300),
        is_fair: bool,
        capacity in 1..40u64,
    ) {
        let memory = Memory::new();
        let mut node = Node::new(&memory, 3);
        node.capacity = capacity;
        for (action, worker, lane_id, priority, tenant) in steps {
            let required_lanes = [0, 1, 2 + lane_id % 4];
            match action {
                0..3 => drop(node.enqueue_with(worker, &required_lanes, priority, is_fair.then_some(tenant))),
                3 => node.cancel(node.arrival_count.saturating_sub((lane_id * tenant) as usize)),
                _ => node.add_permits(worker, lane_id, 2),
            }
            node.run_until_idle();
            prop_assert_eq!(node.depth(), node.waiting.len() as u64);
            prop_assert!(node.depth() <= capacity);
            for (id, (.., required_lanes)) in &node.waiting {
                let has_permits = |lane| node.permits.get(lane).is_some_and(|available| *available > 0);
                prop_assert!(!required_lanes.iter().all(has_permits), "{id} waits although its permits are available");
            }
        }
        (0..node.arrival_count).for_each(|id| node.cancel(id));
        prop_assert!(node.is_empty());
    }
}
