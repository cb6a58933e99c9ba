//! Tests of fetches at a gate with `concurrency=1`, on a fake clock.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Wake, Waker};

use super::*;
use crate::admission::test_zone::create_test_zone;
use crate::admission::{Check, EventLoop, Process, Requester, Zone};
use crate::config::{QueueSpec, StalePolicy, Tier};
use crate::limiter::queue::Lane;
use crate::limiter::queue::{Priority, QueueHeads, QueueRefusal, Service, Weight};
use crate::limiter::{Millis, SECOND};
use crate::store::Shared;

const KEY: &[u8] = b"backend";
const PROCESS: Process = Process { id: 1, slot: 0 };

thread_local! {
    static FETCHES: RefCell<Vec<&'static TestFetch>> = const { RefCell::new(Vec::new()) };
}

struct Node {
    now: Cell<Millis>,
    zone: &'static Zone,
    gate: Gate,
    waiters: Waiters,
}

/// The state of a fetch that a test can observe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum FetchStatus {
    Waiting,
    Sent,
    Stale,
    Refused { retry_after_ms: Millis },
}

#[derive(Clone, Copy)]
struct FetchOptions {
    priority: u64,
    is_continuation: bool,
    has_stale_entry: bool,
}

struct TestFetch {
    node: &'static Node,
    index: usize,
    options: FetchOptions,
    fetch: RefCell<Fetch>,
    step: Cell<Step>,
}

impl Node {
    fn new(queue_arguments: &[&str]) -> &'static Self {
        let zone = create_test_zone("concurrency=1");
        zone.enable_backoffs(None).unwrap();

        let queue_heads = Box::leak(Box::new(Rc::new(Shared::<QueueHeads>::new().unwrap())));
        let queue = GateQueue::new(
            QueueSpec::parse(queue_arguments).unwrap(),
            Rc::clone(queue_heads),
            None,
        );
        Box::leak(Box::new(Self {
            now: Cell::new(SECOND),
            zone: Box::leak(Box::new(zone)),
            gate: Gate {
                stale: StalePolicy::FollowProxyCacheUseStale,
                queue: Some(queue.unwrap()),
                adaptive_limits: Vec::new(),
                cost_zone: None,
            },
            waiters: Waiters::new(queue_heads, PROCESS),
        }))
    }

    fn start_fetch(&'static self, options: FetchOptions) -> &'static TestFetch {
        let test_fetch: &TestFetch = Box::leak(Box::new(TestFetch {
            node: self,
            index: FETCHES.with_borrow(Vec::len),
            options,
            fetch: RefCell::new(Fetch::new(&self.gate)),
            step: Cell::new(Step::Send),
        }));
        FETCHES.with_borrow_mut(|fetches| fetches.push(test_fetch));
        test_fetch
            .step
            .set(test_fetch.fetch.borrow_mut().begin(test_fetch));
        self.run_event_loop();
        test_fetch
    }

    /// Runs one iteration of the event loop: dispatches the waiters, then advances each waiting
    /// fetch.
    fn run_event_loop(&self) {
        self.waiters
            .dispatch(self, |_| panic!("unexpected wake-up of another worker"));
        for test_fetch in FETCHES.with_borrow(Vec::clone) {
            if test_fetch.get_status() == FetchStatus::Waiting {
                test_fetch
                    .step
                    .set(test_fetch.fetch.borrow_mut().advance(test_fetch));
            }
        }
    }

    fn advance_time(&self, duration_ms: Millis) {
        for _ in 0..duration_ms {
            self.now.set(self.now.get() + 1);
            self.run_event_loop();
        }
    }

    fn count_refusals(&self) -> [u64; 3] {
        let queue = self.gate.queue.as_ref().unwrap().get_shared_queue();
        QueueRefusal::ALL.map(|reason| {
            Priority::all()
                .map(|priority| queue.refusal_count(priority, reason))
                .sum()
        })
    }
}

impl TestFetch {
    fn get_status(&self) -> FetchStatus {
        match self.step.get() {
            Step::Wait { .. } => FetchStatus::Waiting,
            Step::Send => FetchStatus::Sent,
            Step::ServeStale => FetchStatus::Stale,
            Step::Refuse(outcome) => FetchStatus::Refused {
                retry_after_ms: outcome.wait_ms,
            },
        }
    }

    fn end_fetch(&self) {
        self.fetch.borrow_mut().end(true, self);
        self.node.run_event_loop();
    }
}

impl EventLoop for Node {
    fn wall_time(&self) -> Millis {
        self.now()
    }

    fn now(&self) -> Millis {
        self.now.get()
    }

    fn refresh_clock(&self) -> bool {
        false
    }

    fn process(&self) -> Process {
        PROCESS
    }

    fn schedule_fleets(&self) {}

    fn schedule_waiters(&self) {}

    fn notify_slot_released(&self, lane: Lane) {
        self.waiters.notify_slot_released(lane, self);
    }
}

struct QueueHeadWaker(usize);

impl Wake for QueueHeadWaker {
    fn wake(self: Arc<Self>) {
        let test_fetch = FETCHES.with_borrow(|fetches| fetches[self.0]);
        test_fetch.fetch.borrow_mut().take_turn(test_fetch);
    }
}

impl Requester for TestFetch {
    fn get_label(&self, _: &str) -> Cow<'_, [u8]> {
        Cow::default()
    }

    fn log_change(&self, _: std::fmt::Arguments) {}
}

impl Client for TestFetch {
    fn events(&self) -> &impl EventLoop {
        self.node
    }

    fn waiters(&self) -> Option<&Waiters> {
        Some(&self.node.waiters)
    }

    fn append_checks(&self, _: bool, checks: &mut Vec<Check>) {
        checks.extend(self.build_all_checks());
    }

    fn build_all_checks(&self) -> Vec<Check> {
        let zone = self.node.zone;
        let mut check = Check::new(zone, KEY, zone.rule, 1);
        check.tier = Tier::Upstream;
        vec![check]
    }

    fn has_backoffs(&self, now: Millis) -> bool {
        self.node.zone.has_backoffs(now)
    }

    fn get_priority(&self) -> Priority {
        Priority::new(self.options.priority)
    }

    fn get_tenant(&self) -> Option<u64> {
        None
    }

    fn get_weight(&self) -> Weight {
        Weight::new(1)
    }

    fn is_hedged(&self) -> bool {
        false
    }

    fn is_background(&self) -> bool {
        false
    }

    fn is_continuation(&self) -> bool {
        self.options.is_continuation
    }

    fn find_expired_copy(&self) -> Option<ExpiredCopy> {
        self.options.has_stale_entry.then_some(ExpiredCopy {
            expired_for_ms: SECOND,
            is_served_on_error: true,
        })
    }

    fn create_waker(&self) -> Waker {
        Waker::noop().clone()
    }

    fn create_turn_waker(&self) -> Waker {
        Arc::new(QueueHeadWaker(self.index)).into()
    }

    fn handle_event(&self, _: FetchEvent) {}

    fn store_reservation(&self, mut check: Check, _: Option<Service<'static>>) {
        check.finish(self.node);
    }
}

const DEFAULT_OPTIONS: FetchOptions = FetchOptions {
    priority: 0,
    is_continuation: false,
    has_stale_entry: false,
};
const HIGH_PRIORITY_OPTIONS: FetchOptions = FetchOptions {
    priority: 9,
    ..DEFAULT_OPTIONS
};
const REFUSED_STATUS: FetchStatus = FetchStatus::Refused {
    retry_after_ms: SECOND,
};

#[test]
fn prefers_sending_then_stale_entry_then_queue_then_refusal() {
    let node = Node::new(&["1", "timeout=2s"]);
    let stale_entry_options = FetchOptions {
        has_stale_entry: true,
        ..DEFAULT_OPTIONS
    };
    let fetches = [
        stale_entry_options,
        stale_entry_options,
        DEFAULT_OPTIONS,
        DEFAULT_OPTIONS,
    ]
    .map(|options| node.start_fetch(options));
    assert_eq!(
        fetches.map(TestFetch::get_status),
        [
            FetchStatus::Sent,
            FetchStatus::Stale,
            FetchStatus::Waiting,
            REFUSED_STATUS
        ]
    );
    node.advance_time(1999);
    assert_eq!(fetches[2].get_status(), FetchStatus::Waiting);
    node.advance_time(1);
    assert_eq!(
        (fetches[2].get_status(), node.count_refusals()),
        (REFUSED_STATUS, [1, 0, 1])
    );
}

#[test]
fn refuses_displaced_waiter_and_admits_its_replacement() {
    let node = Node::new(&["1"]);
    let [slot_holder, low_priority, high_priority] =
        [DEFAULT_OPTIONS, DEFAULT_OPTIONS, HIGH_PRIORITY_OPTIONS]
            .map(|options| node.start_fetch(options));
    assert_eq!(
        [low_priority, high_priority].map(TestFetch::get_status),
        [REFUSED_STATUS, FetchStatus::Waiting]
    );
    slot_holder.end_fetch();
    assert_eq!(
        (high_priority.get_status(), node.count_refusals()),
        (FetchStatus::Sent, [0, 1, 0])
    );
}

#[test]
fn keeps_continuation_through_displacement_and_timeout() {
    let node = Node::new(&["1", "timeout=1s"]);
    let continuation_options = FetchOptions {
        is_continuation: true,
        ..DEFAULT_OPTIONS
    };
    let [slot_holder, continuation, _] =
        [DEFAULT_OPTIONS, continuation_options, HIGH_PRIORITY_OPTIONS]
            .map(|options| node.start_fetch(options));
    node.advance_time(5000);
    assert_eq!(continuation.get_status(), FetchStatus::Waiting);
    slot_holder.end_fetch();
    assert_eq!(
        (continuation.get_status(), node.count_refusals()),
        (FetchStatus::Sent, [0, 0, 1])
    );
}

#[test]
fn waits_for_short_backoff_and_reports_remaining_time_of_long_backoff() {
    let node = Node::new(&["5", "timeout=10s"]);
    let [slot_holder, first_waiter, second_waiter] =
        [DEFAULT_OPTIONS; 3].map(|options| node.start_fetch(options));
    node.zone
        .start_backoff(node.zone.identify_key(KEY).1, 3000, node);
    slot_holder.end_fetch();
    node.advance_time(2999);
    assert_eq!(first_waiter.get_status(), FetchStatus::Waiting);
    node.advance_time(1);
    assert_eq!(
        [first_waiter, second_waiter].map(TestFetch::get_status),
        [FetchStatus::Sent, FetchStatus::Waiting]
    );

    node.zone
        .start_backoff(node.zone.identify_key(KEY).1, 30_000, node);
    first_waiter.end_fetch();
    assert_eq!(
        second_waiter.get_status(),
        FetchStatus::Refused {
            retry_after_ms: 30_000
        }
    );
    node.advance_time(500);
    assert_eq!(
        node.start_fetch(HIGH_PRIORITY_OPTIONS).get_status(),
        FetchStatus::Refused {
            retry_after_ms: 29_500
        }
    );
}

#[test]
fn grants_one_free_retry_that_keeps_the_slot() {
    let node = Node::new(&["5"]);
    let [slot_holder, waiter] = [DEFAULT_OPTIONS; 2].map(|options| node.start_fetch(options));
    assert!(slot_holder.fetch.borrow_mut().try_grant_free_retry());
    node.advance_time(500);
    assert!(matches!(
        slot_holder.fetch.borrow_mut().begin(slot_holder),
        Step::Send
    ));
    assert!(!slot_holder.fetch.borrow_mut().try_grant_free_retry());
    assert_eq!(waiter.get_status(), FetchStatus::Waiting);
    slot_holder.end_fetch();
    assert_eq!(waiter.get_status(), FetchStatus::Sent);
}
