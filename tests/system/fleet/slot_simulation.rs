//! The guarantees of shared slots, checked against an independent count of running jobs.

use testbed::redis::Redis;

use super::simulator::{Fault, Network};
use super::slot_workload::{Job, NodeLoad, Workload, create_slot_nodes};
use origin_limit::limiter::{HOUR, Millis, Permits, SECOND};

const STREAM: Job = Job {
    cost: 1,
    duration: HOUR,
};

fn do_nothing(_: &mut Workload) {}

/// Keeps every node's queue non-empty, with jobs of about 100 ms.
fn saturate(workload: &mut Workload) {
    for node in workload
        .nodes
        .iter_mut()
        .filter(|node| node.queue.is_empty())
    {
        node.queue.push_back(Job {
            cost: 1,
            duration: workload.random.u64(90..=110),
        });
    }
}

fn get_peak(in_flight: &[Permits]) -> Permits {
    in_flight.iter().copied().max().unwrap()
}

fn get_utilization(in_flight: &[Permits], limit: Permits) -> f64 {
    in_flight.iter().sum::<Permits>() as f64 / (limit as f64 * in_flight.len() as f64)
}

/// Queues `job` on `node`, and returns the time until its admission.
fn measure_queue_wait(workload: &mut Workload, node: usize, job: Job) -> Millis {
    let (started, admitted) = (workload.now(), workload.nodes[node].admitted_at.len());
    workload.nodes[node].queue.push_back(job);
    while workload.nodes[node].admitted_at.len() == admitted {
        assert!(
            workload.now() < started + 10 * SECOND,
            "it never gets a slot"
        );
        workload.run_for(1, do_nothing);
    }
    workload.now() - started
}

#[test]
fn never_exceeds_limit_or_leaks_slots() {
    let redis = Redis::start();
    for seed in 0..8 {
        let (nodes, limit) = ([1, 3, 7][seed % 3], [1, 8, 50, 3][seed % 4]);
        let fleet = create_slot_nodes(nodes, limit);
        let mut workload = Workload::new(&redis, &fleet, seed as u64);
        workload.simulator.one_way_latency = [0, 1, 15, 4, 20][seed % 5];
        let in_flight = workload.run_for(2 * SECOND, |workload| {
            let (node, cost) = (
                workload.random.usize(..nodes as usize),
                workload.random.u64(1..=limit.div_ceil(3)),
            );
            let job = Job {
                cost,
                duration: workload.random.u64(1..200),
            };
            match workload.random.u32(..100) {
                0 => workload.cancel_pending(node),
                1 if workload.nodes[node].queue.is_empty() => {
                    workload.nodes[node].queue.push_back(job)
                }
                2..50 => workload.send_request(node, job),
                _ => {}
            }
        });
        assert_eq!(get_peak(&in_flight), limit, "seed {seed}");

        // All slots must be released well before their leases expire.
        workload
            .nodes
            .iter_mut()
            .for_each(|node| node.queue.clear());
        workload.run_for(400, do_nothing);
        workload.send_request(
            0,
            Job {
                cost: limit,
                duration: 100,
            },
        );
        assert_eq!(
            get_peak(&workload.run_for(100, do_nothing)),
            limit,
            "seed {seed}"
        );
        workload.run_for(3 * SECOND, do_nothing);
        assert!(workload.count_tracked_keys() == 0, "seed {seed}");
    }
}

#[test]
fn distributes_slots_fairly_with_high_utilization() {
    let redis = Redis::start();
    for (nodes, limit, min_utilization) in [(3, 8, 0.92), (12, 8, 0.88), (5, 1, 0.9)] {
        let fleet = create_slot_nodes(nodes, limit);
        let mut workload = Workload::new(&redis, &fleet, 1);
        let in_flight = workload.run_for(4 * SECOND, saturate);
        assert_eq!(get_peak(&in_flight), limit);
        assert!(
            get_utilization(&in_flight, limit) > min_utilization,
            "{}",
            get_utilization(&in_flight, limit)
        );
        let served = Vec::from_iter(workload.nodes.iter().map(|node| node.admitted_at.len()));
        let (min_served, max_served) = (served.iter().min().unwrap(), served.iter().max().unwrap());
        assert!(max_served - min_served <= 1 + max_served / 10, "{served:?}");
    }
}

#[test]
fn does_not_starve_high_cost_waiter() {
    let redis = Redis::start();
    let fleet = create_slot_nodes(3, 8);
    let mut workload = Workload::new(&redis, &fleet, 1);
    let flood = |workload: &mut Workload| {
        workload.send_request(
            workload.now() as usize % 2,
            Job {
                cost: 1,
                duration: 50,
            },
        )
    };
    workload.run_for(200, flood);
    workload.nodes[2].queue.push_back(Job {
        cost: 8,
        duration: 10,
    });
    workload.run_for(100, flood);
    assert_eq!(workload.nodes[2].admitted_at.len(), 1);
}

#[test]
fn transfers_freed_slot_within_50_ms_despite_cancelled_waiters() {
    let redis = Redis::start();
    for cancelled_count in [0, 1, 10] {
        let fleet = create_slot_nodes(12, 1);
        let mut workload = Workload::new(&redis, &fleet, 1);
        workload.send_request(
            0,
            Job {
                cost: 1,
                duration: 300,
            },
        );
        for node in (1..=cancelled_count).chain([11]) {
            workload.run_for(5, do_nothing);
            workload.nodes[node].queue.push_back(STREAM);
        }
        workload.run_for(299 - workload.now(), do_nothing);
        (1..=cancelled_count).for_each(|node| workload.nodes[node].queue.clear());
        workload.run_for(100, do_nothing);
        let waited = workload.nodes[11].admitted_at[0] - 300;
        assert!(waited <= 50, "{waited} ms behind {cancelled_count}");
    }
}

#[test]
fn renews_live_lease_and_expires_dead_one_within_5_s() {
    let redis = Redis::start();
    for clock_step in [0, HOUR as i64, -(HOUR as i64)] {
        let fleet = create_slot_nodes(3, 2);
        let mut workload = Workload::new(&redis, &fleet, 1);
        (0..2).for_each(|node| workload.send_request(node, STREAM));
        workload.run_for(30 * SECOND, |workload| {
            if workload.now().is_multiple_of(100) && workload.now() > 0 {
                workload.send_request(2, STREAM);
            }
        });
        assert_eq!(workload.nodes[2].in_flight(), 0);

        workload.kill_workers(0);
        workload.simulator.redis_epoch = workload
            .simulator
            .redis_epoch
            .wrapping_add_signed(clock_step);
        workload.run_for(SECOND, do_nothing);
        assert!(measure_queue_wait(&mut workload, 2, STREAM) < 4 * SECOND);
        workload.nodes[2].queue.push_back(STREAM);
        assert_eq!(get_peak(&workload.run_for(SECOND, do_nothing)), 2);
    }
}

#[test]
fn keeps_limit_and_utilization_during_failover() {
    let redis = Redis::start();
    for (seed, duration) in (0..8).zip([0, 30, 300, 3 * SECOND].into_iter().cycle()) {
        for network in [Network::Down, Network::DropsReplies] {
            let fleet = create_slot_nodes(3, 8);
            let mut workload = Workload::new(&redis, &fleet, seed);
            workload.run_for(SECOND, saturate);
            if duration > 0 {
                workload.set_network(network);
                let in_flight = workload.run_for(duration, saturate);
                assert!(
                    get_utilization(&in_flight, 8) > 0.5,
                    "{duration} ms: {}",
                    get_utilization(&in_flight, 8)
                );
            }
            workload.set_network(Network::Up);
            if seed % 2 == 1 {
                workload.simulator.redis.flush_all();
            }
            workload.run_for(2 * SECOND, saturate);
            assert!(
                get_utilization(&workload.run_for(SECOND, saturate), 8) > 0.9,
                "{duration} ms"
            );
            let over = workload.in_flight.iter().position(|&slots| slots > 8);
            assert_eq!(over, None, "{duration} ms of {network:?}");
        }
    }
}

#[test]
fn serves_every_node_within_bound_during_long_outage() {
    let redis = Redis::start();
    for (nodes, limit, partitioned_count) in
        [(3, 8, 3), (3, 8, 2), (4, 40, 3), (30, 8, 30), (1, 8, 1)]
    {
        let fleet = create_slot_nodes(nodes, limit);
        let mut workload = Workload::new(&redis, &fleet, 1);
        workload.run_for(300, saturate);
        // Partition the nodes sequentially, so that Redis reassigns the slots of each.
        for node in 0..partitioned_count {
            workload.simulator.partitioned_nodes.push(node);
            workload.run_for(
                if partitioned_count < nodes as usize {
                    2 * SECOND
                } else {
                    1
                },
                saturate,
            );
        }
        workload.run_for(6 * SECOND, saturate);
        assert!(get_peak(&workload.in_flight) <= (limit * 5 / 2).max(nodes.into()));
        let is_served = |node: &NodeLoad| node.admitted_at.last() > Some(&(workload.now() - 200));
        assert!(workload.nodes.iter().all(is_served));
    }
}

#[test]
fn resyncs_held_slots_after_outage() {
    let redis = Redis::start();
    let fleet = create_slot_nodes(3, 6);
    let mut workload = Workload::new(&redis, &fleet, 1);
    (0..3).for_each(|_| workload.send_request(0, STREAM));
    workload.run_for(100, do_nothing);
    workload.set_network(Network::Down);
    workload.run_for(10 * SECOND, do_nothing);
    // For an uncontended key, each node gets its share immediately.
    (0..5).for_each(|_| workload.send_request(1, STREAM));
    workload.run_for(100, do_nothing);
    assert_eq!(workload.nodes[1].in_flight(), 2);

    workload.simulator.redis.flush_all();
    workload.set_network(Network::Up);
    workload.run_for(300, do_nothing);
    (0..5).for_each(|_| workload.send_request(2, STREAM));
    assert_eq!(get_peak(&workload.run_for(100, do_nothing)), 6);
}

#[test]
fn ignores_duplicated_updates() {
    let (redis, fleet) = (Redis::start(), create_slot_nodes(2, 4));
    let mut workload = Workload::new(&redis, &fleet, 1);
    workload.simulator.fault_injector = Box::new(|_, _| Some(Fault::RepeatCommand(3)));
    for node in [0, 1, 0, 1, 0, 1] {
        workload.send_request(node, STREAM);
        workload.run_for(10, do_nothing);
    }
    assert_eq!(workload.in_flight.last(), Some(&4));
}

/// Redis is in the same state after it loses the key as before the key's first request, and the
/// asking node has never seen the key. So no protocol can grant in one case and refuse in the other.
#[test]
fn bounds_excess_after_key_loss_that_looks_like_a_new_key() {
    let (redis, fleet) = (Redis::start(), create_slot_nodes(3, 4));
    let redis_states = [0, 4].map(|held_count| {
        let mut workload = Workload::new(&redis, &fleet, 1);
        (0..held_count).for_each(|_| workload.send_request(0, STREAM));
        workload.run_for(100, do_nothing);
        let list_keys = |workload: &mut Workload| {
            let mut names: Vec<String> = workload.simulator.redis.query("KEYS *");
            names.sort();
            names
        };
        for name in list_keys(&mut workload)
            .iter()
            .filter(|name| name.contains(":zone:"))
        {
            workload.simulator.redis.query::<()>(&format!("DEL {name}"));
        }
        let redis_state = list_keys(&mut workload);

        let job = Job {
            cost: 1,
            duration: 200,
        };
        let in_flight = workload.run_for(2 * SECOND, |workload| {
            if workload.now().is_multiple_of(10) {
                workload.send_request(1 + workload.now() as usize / 10 % 2, job);
            }
        });
        assert_eq!(get_peak(&in_flight), 4 + held_count);
        // The holder reports its slots within a second, and the excess then ends with its jobs.
        assert_eq!(get_peak(&in_flight[1200..]), 4);
        redis_state
    });
    assert_eq!(redis_states[0], redis_states[1]);
}
