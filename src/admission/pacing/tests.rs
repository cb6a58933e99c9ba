//! Tests of flows on several workers and one local zone, on a fake clock.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Poll, Wake, Waker};

use super::*;
use crate::admission::test_zone::create_test_zone;
use crate::admission::{Change, EventLoop, Process, Zone};
use crate::limiter::bans::Override;
use crate::limiter::pacing::Bandwidth;
use crate::limiter::queue::Lane;
use crate::limiter::{KeyName, Millis, SECOND};

const KEY: &[u8] = b"client";
const UNLIMITED: u64 = u64::MAX / 2;

struct Clock(Cell<Millis>);

impl EventLoop for Clock {
    fn now(&self) -> Millis {
        self.0.get()
    }
    fn wall_time(&self) -> Millis {
        self.0.get()
    }
    fn refresh_clock(&self) -> bool {
        false
    }
    fn process(&self) -> Process {
        Process { id: 1, slot: 0 }
    }
    fn schedule_fleets(&self) {}
    fn schedule_waiters(&self) {}
    fn notify_slot_released(&self, _: Lane) {}
}

#[derive(Default)]
struct WakeFlag(AtomicBool);

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

#[derive(Clone, Copy)]
struct Traffic {
    /// The rate at which the client reads, in bytes per second.
    read_rate: u64,
    /// The largest write.
    buffer_size: u64,
    /// After this many bytes, the client starts a new request.
    response_size: u64,
    /// Whether a write cannot be split, and whether it is discarded without credit.
    is_datagram: bool,
    is_lossy: bool,
}

const DOWNLOAD: Traffic = Traffic {
    read_rate: UNLIMITED,
    buffer_size: 2 << 20,
    response_size: UNLIMITED,
    is_datagram: false,
    is_lossy: false,
};

struct Client {
    traffic: Traffic,
    worker_index: usize,
    flow: Option<Flow>,
    is_runnable: Arc<WakeFlag>,
    /// The free space in the socket's buffer, in thousandths of a byte.
    socket_space: u64,
    unsent_bytes: u64,
    sent_bytes: u64,
}

struct Worker {
    scheduler: Scheduler,
    is_woken: Arc<WakeFlag>,
    deadline: Option<Millis>,
}

struct Node {
    clock: Clock,
    zone: &'static Zone,
    plan: Bandwidth,
    workers: Vec<Worker>,
    clients: Vec<Client>,
}

impl Node {
    fn new(worker_count: usize, bytes_per_second: u64, burst_bytes: Option<u64>) -> Self {
        let create_worker = |_| {
            let is_woken = Arc::<WakeFlag>::default();
            Worker {
                scheduler: Scheduler::new(Arc::clone(&is_woken).into()),
                is_woken,
                deadline: None,
            }
        };
        Self {
            clock: Clock(Cell::new(SECOND)),
            zone: Box::leak(Box::new(create_test_zone("bandwidth=1"))),
            plan: Bandwidth::new(bytes_per_second, burst_bytes),
            workers: (0..worker_count).map(create_worker).collect(),
            clients: Vec::new(),
        }
    }

    fn add_client(&mut self, worker_index: usize, traffic: Traffic) {
        self.clients.push(Client {
            traffic,
            worker_index,
            flow: None,
            is_runnable: Arc::new(WakeFlag(AtomicBool::new(true))),
            socket_space: 0,
            unsent_bytes: 0,
            sent_bytes: 0,
        });
    }

    fn remove_clients(&mut self) {
        for client in self.clients.drain(..) {
            let scheduler = &self.workers[client.worker_index].scheduler;
            (client.flow.into_iter()).for_each(|flow| flow.finish(scheduler, &self.clock));
        }
    }

    /// Returns the bytes that each client transferred in the next `duration`.
    fn run_for(&mut self, duration: Millis) -> Vec<u64> {
        for _ in 0..duration {
            self.clock.0.update(|now| now + 1);
            for client in &mut self.clients {
                let Traffic { read_rate, .. } = client.traffic;
                let max_space = (client.traffic.buffer_size * 1000).max(read_rate);
                client.socket_space = (client.socket_space + read_rate).min(max_space);
            }
            while self.run_event_loop() {}
        }
        let take_count = |client: &mut Client| std::mem::take(&mut client.sent_bytes);
        self.clients.iter_mut().map(take_count).collect()
    }

    /// Returns whether a scheduler has run.
    fn run_event_loop(&mut self) -> bool {
        for client in &mut self.clients {
            let scheduler = &self.workers[client.worker_index].scheduler;
            let create_flow = || Flow::new(self.zone, KEY, self.plan, false);
            while client.try_send(create_flow, scheduler, &self.clock) {}
        }
        let mut has_run = false;
        for worker in &mut self.workers {
            let is_due = (worker.deadline).is_some_and(|deadline| deadline <= self.clock.now());
            if worker.is_woken.0.swap(false, Relaxed) || is_due {
                (worker.deadline, has_run) = (worker.scheduler.run_groups(&self.clock), true);
            }
        }
        has_run
    }
}

impl Client {
    fn try_send(
        &mut self,
        create: impl Fn() -> Flow,
        scheduler: &Scheduler,
        clock: &Clock,
    ) -> bool {
        let Traffic {
            buffer_size,
            is_datagram,
            is_lossy,
            ..
        } = self.traffic;
        let min_space = if is_datagram { buffer_size } else { 1 };
        if self.socket_space < min_space * 1000 || !(is_lossy || self.is_runnable.0.load(Relaxed)) {
            return false;
        }
        if self.unsent_bytes == 0 {
            self.unsent_bytes = self.traffic.response_size;
        }
        let (flow, waker) = (
            self.flow.get_or_insert_with(create),
            Waker::from(Arc::clone(&self.is_runnable)),
        );
        let ready_bytes = buffer_size.min(self.unsent_bytes);
        let demand = if is_datagram { 1 } else { ready_bytes };
        let Poll::Ready(credit) = flow.poll_credit(demand, is_lossy, &waker, scheduler, clock)
        else {
            self.is_runnable.0.store(false, Relaxed);
            self.socket_space -= u64::from(is_lossy) * buffer_size * 1000;
            return false;
        };
        let credit = if is_datagram {
            UNLIMITED
        } else {
            credit.unwrap()
        };
        let byte_count = ready_bytes.min(credit).min(self.socket_space / 1000);
        flow.spend_credit(byte_count, scheduler, clock);
        self.socket_space -= byte_count * 1000;
        self.sent_bytes += byte_count;
        self.unsent_bytes -= byte_count;
        if let Some(flow) = self.flow.take_if(|_| self.unsent_bytes == 0) {
            flow.finish(scheduler, clock);
        }
        true
    }
}

/// Returns the max-min fair allocation of `bytes_per_second` to clients with `read_rates`.
fn compute_fair_rates(bytes_per_second: u64, read_rates: &[u64]) -> Vec<u64> {
    let mut sorted_rates = read_rates.to_vec();
    sorted_rates.sort();
    let (mut unallocated, mut share) = (bytes_per_second, 0);
    for (index, &read_rate) in sorted_rates.iter().enumerate() {
        share = unallocated / (sorted_rates.len() - index) as u64;
        unallocated -= share.min(read_rate);
    }
    read_rates.iter().map(|&rate| rate.min(share)).collect()
}

#[track_caller]
fn assert_near(actual: u64, expected: u64, percent: u64, context: impl std::fmt::Debug) {
    let is_near = actual.abs_diff(expected) * 100 <= expected * percent;
    assert!(is_near, "{actual} instead of {expected}: {context:?}");
}

#[test]
fn generated_clients_get_their_max_min_fair_rates() {
    for seed in 0..24 {
        let mut random = fastrand::Rng::with_seed(seed);
        let bytes_per_second = 100_000 * 10_u64.pow(random.u32(0..5));
        let client_count = [1, 2, 3, 8, 30, 200][seed as usize % 6];
        let (worker_count, slow_percent) = (random.usize(1..=4), random.u32(0..2) * 40);
        let mut node = Node::new(worker_count, bytes_per_second, None);
        for index in 0..client_count {
            let mut traffic = DOWNLOAD;
            traffic.buffer_size = (bytes_per_second / random.u64(20..2000)).max(4096);
            if index > 0 && random.u32(0..100) < slow_percent {
                traffic.read_rate = bytes_per_second / client_count / random.u64(2..10);
                traffic.buffer_size = traffic.read_rate / 4;
            }
            // Most clients are on the first worker.
            let worker_index = random.usize(0..worker_count) * usize::from(random.bool());
            node.add_client(worker_index, traffic);
            node.run_for(random.u64(0..3));
        }
        node.run_for(2 * SECOND);
        let byte_counts = node.run_for(5 * SECOND);
        assert_near(byte_counts.iter().sum(), 5 * bytes_per_second, 3, seed);
        let read_rates = Vec::from_iter(node.clients.iter().map(|client| client.traffic.read_rate));
        let fair_rates = compute_fair_rates(bytes_per_second, &read_rates);
        for (index, (&byte_count, rate)) in byte_counts.iter().zip(fair_rates).enumerate() {
            assert_near(byte_count, 5 * rate, 15, (seed, index, read_rates[index]));
        }
    }
}

#[test]
fn total_never_exceeds_burst_plus_bandwidth() {
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (bytes_per_second, burst_bytes) = (1_000_000, random.u64(10_000..3_000_000));
        let mut node = Node::new(3, bytes_per_second, Some(burst_bytes));
        let (mut total_bytes, mut elapsed_ms) = (0, 0);
        for _ in 0..40 {
            if random.u8(0..8) == 0 {
                node.remove_clients();
            }
            let traffic = Traffic {
                response_size: 100 << random.u32(0..16),
                ..DOWNLOAD
            };
            node.add_client(random.usize(0..3), traffic);
            let duration = random.u64(1..100);
            total_bytes += node.run_for(duration).iter().sum::<u64>();
            elapsed_ms += duration;
            // A millisecond of tolerance covers the rounding of waits.
            let max_bytes = burst_bytes + bytes_per_second * (elapsed_ms + 1) / SECOND;
            assert!(total_bytes <= max_bytes, "{total_bytes}, seed {seed}");
        }
        assert!(total_bytes > bytes_per_second * elapsed_ms / SECOND / 2);
    }
}

#[test]
fn idle_key_sends_its_burst_at_once() {
    for (burst_bytes, expected_bytes) in [(None, 100_000), (Some(5_000_000), 5_000_000)] {
        let mut node = Node::new(1, 1_000_000, burst_bytes);
        node.add_client(0, DOWNLOAD);
        let sent_bytes = node.run_for(1)[0];
        assert!((expected_bytes - 30_000..=expected_bytes).contains(&sent_bytes));
    }
}

#[test]
fn grants_are_released_in_batches_within_the_burst() {
    for (burst_bytes, max_batch_count) in [(100_000, 15), (20_000, 50)] {
        let mut node = Node::new(1, 1_000_000, Some(burst_bytes));
        (0..50).for_each(|_| node.add_client(0, DOWNLOAD));
        node.run_for(2 * SECOND);
        let byte_counts = (0..4 * SECOND).map(|_| node.run_for(1).iter().sum::<u64>());
        let batch_sizes = Vec::from_iter(byte_counts.filter(|&size| size > 0));
        assert!(batch_sizes.len() <= 4 * max_batch_count, "{batch_sizes:?}");
        // A batch may exceed its duration by one quantum.
        assert!(batch_sizes.iter().all(|&size| size <= burst_bytes + 5000));
        assert_near(batch_sizes.iter().sum(), 4_000_000, 3, burst_bytes);
    }
}

#[test]
fn consecutive_small_responses_use_the_whole_bandwidth() {
    for (client_count, response_size) in [(1, 300), (1, 70_000), (16, 1000), (16, 20_000)] {
        let mut node = Node::new(2, 1_000_000, None);
        let traffic = Traffic {
            response_size,
            ..DOWNLOAD
        };
        (0..client_count).for_each(|index| node.add_client(index % 2, traffic));
        node.run_for(SECOND);
        let total_bytes = node.run_for(5 * SECOND).iter().sum();
        assert_near(total_bytes, 5_000_000, 3, (client_count, response_size));
    }
}

#[test]
fn datagrams_are_limited_without_being_split() {
    for (is_lossy, response_size) in [(false, UNLIMITED), (true, UNLIMITED), (true, 1400)] {
        let mut node = Node::new(2, 100_000, None);
        let traffic = Traffic {
            read_rate: 200_000,
            buffer_size: 1400,
            response_size,
            is_datagram: true,
            is_lossy,
        };
        (0..10).for_each(|index| node.add_client(index % 2, traffic));
        node.run_for(2 * SECOND);
        let total_bytes = node.run_for(10 * SECOND).iter().sum();
        assert_near(total_bytes, 1_000_000, 3, (is_lossy, response_size));
    }
}

#[test]
fn override_changes_a_running_transfer_without_a_stall() {
    let mut node = Node::new(1, 100_000_000, None);
    node.add_client(0, DOWNLOAD);
    node.run_for(SECOND);
    let name = KeyName::new(node.zone.identify_key(KEY).1.0, b"");
    let (limit, ttl_ms) = (10_000, 3 * SECOND);
    let change = Change::Override(Override { limit, ttl_ms });
    node.zone.apply_change(change, &name, &node.clock).unwrap();
    node.run_for(100);
    assert_near(node.run_for(2 * SECOND)[0], 20_000, 3, "under the override");
    node.run_for(2 * SECOND);
    assert_near(node.run_for(2 * SECOND)[0], 200_000_000, 3, "after it");
}

#[test]
fn group_is_freed_after_its_last_flow() {
    let mut node = Node::new(1, 100_000, None);
    (0..5).for_each(|_| node.add_client(0, DOWNLOAD));
    node.run_for(500);
    node.remove_clients();
    assert_eq!(node.workers[0].scheduler.count_groups(), 1);
    node.run_for(2 * SECOND);
    let worker = &node.workers[0];
    assert_eq!(
        (worker.scheduler.count_groups(), worker.deadline),
        (0, None)
    );
}
