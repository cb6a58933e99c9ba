//! Tests the limiter, its storage and its configuration on a fake clock, without nginx.

#[cfg(feature = "server")]
mod api;
mod billing_edits;
mod billing_rows;
mod bucket;
mod calendar;
mod config;
mod counting;
mod full_zone;
mod reload;
mod settle;
mod slots;
mod state_file;
mod table;
mod window;

use counting::CountedKey;
use origin_limit::limiter::{
    Decision, Fingerprint, Limiter, Millis, Permits, Reservation, Rule, Secret,
};
use origin_limit::store::{Layout, ZoneMemory};
use proptest::test_runner::{Config, RngSeed};

/// The initial time. It is nonzero, so that an unset timestamp fails the tests.
const START: Millis = 1_800_000_000_000;

fn seeded_config(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..Config::default()
    }
}

fn make_memory(rule: &Rule, bytes: usize) -> ZoneMemory {
    ZoneMemory::with_secret(Layout::new(rule.kind(), bytes), Secret([3, 5])).unwrap()
}

fn make_key(zone: &Limiter, key_index: u64) -> Fingerprint {
    zone.compute_fingerprint(&key_index.to_le_bytes())
}

/// One key in its own zone, with a fake clock.
struct Client {
    memory: ZoneMemory,
    rule: Rule,
    now: Millis,
}

impl Client {
    fn new(rule: Rule) -> Self {
        Self {
            memory: make_memory(&rule, 32 << 10),
            rule,
            now: START,
        }
    }

    fn get_counted_key(&self) -> CountedKey<'_> {
        CountedKey::new(&self.memory, 0u64.to_le_bytes(), &self.rule)
    }

    fn acquire(&self, cost: u32) -> Decision {
        self.get_counted_key().acquire(cost.into(), self.now)
    }

    fn peek_at(&self, now: Millis, cost: u32) -> Decision {
        self.get_counted_key().peek(cost.into(), now)
    }

    fn refund(&self, cost: u32) {
        self.memory
            .limiter()
            .refund_permits(self.key(), &self.rule, cost.into(), self.now);
    }

    /// Returns `None` if the request is refused.
    fn reserve(&self, cost: Permits) -> Option<Reservation> {
        self.get_counted_key().reserve(cost, self.now)
    }

    fn settle(&self, reservation: Reservation, cost: Permits) {
        self.get_counted_key().settle(reservation, cost, self.now);
    }

    fn force_charge(&self, cost: Permits) {
        self.get_counted_key().force_charge(cost, self.now);
    }

    fn get_usage_at(&self, now: Millis) -> Permits {
        self.get_counted_key().get_usage(now)
    }

    fn get_usage(&self) -> Permits {
        self.get_usage_at(self.now)
    }

    /// Sends requests of cost 1 until one is refused, and returns the number admitted.
    fn acquire_until_refused(&self) -> usize {
        (0..1_000_000)
            .take_while(|_| self.acquire(1).allowed)
            .count()
    }

    /// Asserts that a request of `cost` is allowed after `refusal.wait_ms`, and not 1 ms earlier.
    #[track_caller]
    fn assert_wait_is_exact(&self, refusal: Decision, cost: u32) {
        assert!(self.peek_at(self.now + refusal.wait_ms, cost).allowed);
        assert!(!self.peek_at(self.now + refusal.wait_ms - 1, cost).allowed);
    }

    fn key(&self) -> Fingerprint {
        make_key(self.memory.limiter(), 0)
    }
}
