//! The memory that a simulated node's workers share.

use std::cell::{Cell, OnceCell};

use origin_limit::fleet::{Health, Ledger, Membership};
use origin_limit::limiter::{Rule, RuleKind};
use origin_limit::store::ZoneMemory;

pub struct Node {
    pub rule: Rule,
    pub worker_count: usize,
    /// The error of the node's wall clock, in milliseconds.
    pub clock_skew: Cell<i64>,
    /// Persists across restarts, as with `state=`.
    pub(super) ledger: Ledger,
    /// The rows of a billing zone.
    pub zone_memory: Option<ZoneMemory>,
    /// If false, the zone's clock is up to 210 s fast until a worker has reached Redis.
    pub has_exact_zone_clock: bool,
    configured_node_count: Option<u32>,
    memory: VolatileMemory,
}

/// The memory that a restart discards. Earlier generations stay allocated, as workers borrow them.
struct VolatileMemory {
    health: Health,
    membership: Membership,
    next_generation: OnceCell<Box<Self>>,
}

impl VolatileMemory {
    fn new(configured_node_count: Option<u32>) -> Self {
        Self {
            health: Health::new().unwrap(),
            membership: Membership::new(configured_node_count).unwrap(),
            next_generation: OnceCell::new(),
        }
    }
}

impl Node {
    /// `configured_node_count` is the `nodes=` parameter.
    pub fn new(
        rule: Rule,
        zone_bytes: usize,
        worker_count: usize,
        configured_node_count: Option<u32>,
    ) -> Self {
        let is_billing_zone = matches!(rule.kind(), RuleKind::Calendar { .. });
        Self {
            rule,
            zone_memory: is_billing_zone.then(|| ZoneMemory::new(rule.kind(), zone_bytes).unwrap()),
            has_exact_zone_clock: false,
            worker_count,
            clock_skew: Cell::new(0),
            ledger: Ledger::new(if is_billing_zone { 0 } else { zone_bytes }).unwrap(),
            configured_node_count,
            memory: VolatileMemory::new(configured_node_count),
        }
    }

    pub fn health(&self) -> &Health {
        &self.current_memory().health
    }

    pub fn membership(&self) -> &Membership {
        &self.current_memory().membership
    }

    pub(super) fn discard_volatile_memory(&self) {
        let create_memory = || Box::new(VolatileMemory::new(self.configured_node_count));
        self.current_memory()
            .next_generation
            .get_or_init(create_memory);
    }

    fn current_memory(&self) -> &VolatileMemory {
        let mut memory = &self.memory;
        while let Some(next) = memory.next_generation.get() {
            memory = next;
        }
        memory
    }
}

/// Returns `count` nodes with one worker and a 32 KiB zone each.
pub fn create_nodes(count: usize, rule: Rule) -> Vec<Node> {
    create_nodes_with_zone_size(count, rule, 32 << 10)
}

pub fn create_nodes_with_zone_size(count: usize, rule: Rule, zone_bytes: usize) -> Vec<Node> {
    Vec::from_iter((0..count).map(|_| Node::new(rule, zone_bytes, 1, None)))
}
