//! A simulated worker with a fake clock. The test delivers its Redis calls explicitly.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::task::Waker;
use std::time::Duration;

use origin_limit::admission::{
    Admission, Check, EventLoop, Fleet, Operation, Process, Requester, Zone,
};
use origin_limit::config::ZoneSpec;
use origin_limit::fleet::leases::SharedSlots;
use origin_limit::fleet::{
    Event, Fallback, Health, KeyPrefix, Ledger, Member, Membership, SharedZone,
};
use origin_limit::limiter::queue::Lane;
use origin_limit::limiter::{MINUTE, Millis, Permits};
use origin_limit::metrics::Counters;
use origin_limit::store::{Clocks, StateFileAccess, StorageOpener, StorageSpec};
use testbed::redis::Redis;

/// The arguments of each zone's directive. A window with a quota of at most 10 is exact.
pub const ZONE_DEFINITIONS: [&str; 5] = [
    "$k zone=burst:64k quota=6 window=10s",
    "$k zone=connections:64k concurrency=3",
    "$k zone=quota:64k quota=8 window=20s tier=origin",
    "$k zone=slots:64k concurrency=4 tier=origin",
    "$k zone=shared:64k quota=10r/d tier=origin redis=main",
];
pub const REDIS_ZONE_INDEX: usize = 4;

pub struct Node {
    pub now: Cell<Millis>,
    pub zones: [&'static Zone; 5],
    fleet: &'static Fleet,
    redis: RefCell<redis::Connection>,
}

fn leak_value<T>(value: T) -> &'static T {
    Box::leak(Box::new(value))
}

fn open_zone(definition: &str) -> &'static Zone {
    let spec = Rc::new(ZoneSpec::parse(&Vec::from_iter(definition.split(' '))).unwrap());
    let rule = spec.resolve(|_| None).unwrap().rule;
    let opener = StorageOpener {
        access: StateFileAccess::Own,
        owner: "nginx.conf".as_ref(),
        clocks: Clocks {
            monotonic: 0,
            wall: 0,
        },
        open_files: [].into_iter().collect(),
        new_secret: Default::default(),
    };
    let storage_spec = StorageSpec {
        key: &spec.key,
        kind: rule.kind(),
        size_bytes: spec.bytes,
        path: None,
        id_prefix: None,
    };
    let storage = opener.open(&storage_spec, None).unwrap();
    leak_value(Zone::new(
        spec,
        rule,
        storage,
        Rc::new(Counters::new().unwrap()),
    ))
}

impl Node {
    /// Creates a node, after deleting all keys in `redis`.
    pub fn new(redis: &Redis) -> Self {
        redis.run_command("FLUSHALL");
        let zones = ZONE_DEFINITIONS.map(open_zone);
        let kind = zones[REDIS_ZONE_INDEX].rule.kind();
        let shared_zone = SharedZone {
            prefix: KeyPrefix::new("test", "shared", kind),
            secret: zones[REDIS_ZONE_INDEX].table.limiter().secret(),
            rule: zones[REDIS_ZONE_INDEX].rule,
            ledger: leak_value(Ledger::new(64 << 10).unwrap()),
            rows: None,
            owner: 0,
            clock_offset: 0,
            slack: 0,
            fallback: Fallback::Auto,
        };
        let (health, membership) = (
            leak_value(Health::new().unwrap()),
            leak_value(Membership::new(None).unwrap()),
        );
        let member = Member::new(vec![shared_zone], health, membership, "test", MINUTE);
        let slots = SharedSlots::new(Vec::new(), health, membership, 1, MINUTE);
        let fleet = leak_value(Fleet::new(member, slots));
        zones[REDIS_ZONE_INDEX].connect_fleet(fleet, 0);
        let node = Self {
            now: Cell::new(MINUTE),
            zones,
            fleet,
            redis: RefCell::new(redis.connect()),
        };
        node.deliver_calls();
        node
    }

    /// Advances the clock by `duration_ms`, then delivers the pending Redis calls before they time
    /// out.
    pub fn advance_time(&self, duration_ms: Millis) {
        self.now.set(self.now.get() + duration_ms);
        self.deliver_calls();
    }

    /// Sends each pending call to Redis and handles its reply, until no call is pending.
    pub fn deliver_calls(&self) {
        loop {
            self.fleet.poll_state_machines(self.now());
            while self.fleet.pop_waker().is_some() {}
            let Some(call) = self.fleet.pop_call() else {
                return;
            };
            let (id, ops) = (call.id, 0..call.op_count());
            let reply = call
                .build_command(ops.clone(), false)
                .query(&mut *self.redis.borrow_mut());
            let event = Event::Reply {
                id,
                ops,
                reply: reply.unwrap(),
                latency: Duration::ZERO,
            };
            self.fleet.handle_event(event, self.now());
        }
    }

    pub fn get_usage(&self, zone_index: usize, key: usize) -> Permits {
        let (zone, key, mut lookup) = (self.zones[zone_index], [key as u8], Admission::default());
        let is_shared = zone.spec.sharing.is_some();
        is_shared.then(|| self.advance_time(1));
        lookup.start(
            Operation::Peek,
            [Check::new(zone, &key, zone.rule, 0)],
            self,
        );
        is_shared.then(|| self.deliver_calls());
        assert!(lookup.poll(Waker::noop(), self).is_ready());
        let usage = lookup.last_transaction()[0].get_usage();
        lookup.finish(self);
        usage
    }
}

impl Requester for Node {
    fn get_label(&self, _: &str) -> Cow<'_, [u8]> {
        Cow::default()
    }

    fn log_change(&self, _: std::fmt::Arguments) {}
}

impl EventLoop for Node {
    fn now(&self) -> Millis {
        self.now.get()
    }

    fn wall_time(&self) -> Millis {
        self.now.get()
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
