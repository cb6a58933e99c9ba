//! One upstream's settings, and the shared memory of its queue.

use std::cell::OnceCell;
use std::io;
use std::rc::Rc;

use crate::admission::hooks::AdaptiveLimit;
use crate::admission::zone::Zone;
use crate::config::{QueueSpec, StalePolicy};
use crate::limiter::queue::{QueueHeads, QueueState, UpstreamQueue};
use crate::store::Shared;

/// An upstream's policy for a fetch that is over a limit.
pub struct Gate {
    pub stale: StalePolicy,
    pub queue: Option<GateQueue>,
    /// The limits that this upstream's responses control, each with its zone.
    pub adaptive_limits: Vec<(&'static Zone, &'static AdaptiveLimit)>,
    /// The zone whose final costs `fair_by=cost` shares.
    pub cost_zone: Option<&'static Zone>,
}

impl Gate {
    pub(super) fn is_cost_zone(&self, zone: &Zone) -> bool {
        (self.cost_zone).is_some_and(|cost_zone| std::ptr::eq(cost_zone, zone))
    }
}

/// One upstream's queue.
pub struct GateQueue {
    pub spec: QueueSpec,
    id: u64,
    heads: Rc<Shared<QueueHeads>>,
    state: Rc<Shared<QueueState>>,
    /// The state that holds the round-robin counters, if it is that of another queue.
    round_robin_state: OnceCell<Rc<Shared<QueueState>>>,
}

impl GateQueue {
    /// All queues of a node share `heads`, because upstreams may share a zone. `previous` is the
    /// same upstream's queue before a reload.
    pub fn new(
        spec: QueueSpec,
        heads: Rc<Shared<QueueHeads>>,
        previous: Option<&Self>,
    ) -> io::Result<Self> {
        let (id, state) = match previous {
            Some(previous) => (previous.id, Rc::clone(&previous.state)),
            None => (
                getrandom::u64().map_err(io::Error::other)?,
                Rc::new(Shared::new()?),
            ),
        };
        Ok(Self {
            spec,
            id,
            heads,
            state,
            round_robin_state: OnceCell::new(),
        })
    }

    /// For queues whose waiters compete for a zone: uses the round-robin counters of `other`.
    pub fn share_round_robin_with(&self, other: &Self) {
        self.round_robin_state
            .get_or_init(|| Rc::clone(&other.state));
    }

    /// Returns the queue across all workers of the node.
    pub fn get_shared_queue(&self) -> UpstreamQueue<'_> {
        UpstreamQueue {
            id: self.id,
            capacity: self.spec.capacity.into(),
            heads: &self.heads,
            state: &self.state,
            round_state: self.round_robin_state.get().unwrap_or(&self.state),
        }
    }
}
