//! Concurrency slots that a fleet shares, as leases in Redis.
//!
//! For each key, Redis stores one lease per worker with its slot count. A worker renews its lease
//! every second, so only the slots of a dead worker expire. Nodes with queued requests enter a FIFO
//! wait queue, and a freed slot is reserved for its head.
//!
//! After any other method of [`SharedSlots`], and at [`SharedSlots::next_deadline`], call
//! [`SharedSlots::poll`] and drain [`SharedSlots::pop_waker`]. The node also counts the slots in
//! its local table, which enforces [`SlotDecision::node_limit`] across its workers.

mod calls;
mod script;
mod share;

use std::task::{Poll, Waker};

use slab::Slab;
use smallvec::SmallVec;

use self::share::FallbackShare;
use super::client::{InFlightCalls, Tickets};
use super::health::Health;
use super::key::{Digest, KeyMap, KeyPrefix};
use super::membership::Membership;
use crate::limiter::{Decision, Fingerprint, Millis, Permits, SECOND, Slots};

/// The retry delay of a queued request, unless Redis returns one.
const DEFAULT_RETRY_MS: Millis = 16;

/// A zone with `redis=`. Only those with `concurrency=` get requests.
pub struct SlotZone {
    pub prefix: KeyPrefix,
    pub fallback: SlotFallback,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SlotFallback {
    Share,
    Allow,
    Deny,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Intent {
    Take,
    /// `Take` for a queued request. On rejection, its node enters the key's wait queue.
    TakeQueued,
    Peek,
}

#[derive(Clone, Copy)]
pub struct SlotRequest {
    /// An index into the `zones` of [`SharedSlots::new`].
    pub zone: usize,
    pub digest: Digest,
    pub fingerprint: Fingerprint,
    pub limit: Permits,
    pub cost: Permits,
    pub intent: Intent,
}

#[derive(Clone, Copy, Debug)]
pub struct SlotDecision {
    pub decision: Decision,
    pub is_fallback: bool,
    /// The number of slots granted.
    pub slots: Permits,
    /// An admission is valid only if the node's local table then has at most this many slots in
    /// use.
    pub node_limit: Permits,
    /// The delay before a queued request should retry.
    pub retry_ms: Millis,
}

/// A handle for a request and its granted slots. It must be passed to [`SharedSlots::release`].
#[must_use]
#[derive(Debug)]
pub struct Claim(usize);

struct ClaimState {
    key: usize,
    limit: Permits,
    cost: Permits,
    intent: Intent,
    node_in_flight: Permits,
}

type Claims = SmallVec<usize, 2>;

/// The state of a key for which this worker holds or requests slots.
struct KeyState {
    zone: usize,
    fingerprint: Fingerprint,
    name: Vec<u8>,
    /// The number of claims that refer to this key.
    claims: usize,
    held: Permits,
    /// The slots released since the last update was sent.
    released: Permits,
    unsent: Claims,
    /// The call ID and the claims of each in-flight update.
    sent: SmallVec<(u64, Claims), 1>,
    is_dirty: bool,
    sent_at: Millis,
    share: FallbackShare,
}

/// One worker's slots in one Redis.
pub struct SharedSlots<'m> {
    zones: Vec<(SlotZone, KeyMap<usize>)>,
    health: &'m Health,
    membership: &'m Membership,
    worker_id: u64,
    timeout: Millis,
    round_trip: Millis,
    keys: Slab<KeyState>,
    claims: Tickets<ClaimState, SlotDecision>,
    /// The indices of keys with changes to send.
    dirty: Vec<usize>,
    /// The number of claims without a decision.
    waiter_count: usize,
    was_up: bool,
    next_renewal: Millis,
    /// An operation is an index into `keys`.
    in_flight: InFlightCalls<usize>,
}

impl<'m> SharedSlots<'m> {
    /// `worker_id` must be random, as it identifies this worker's leases in the whole fleet.
    pub fn new(
        zones: Vec<SlotZone>,
        health: &'m Health,
        membership: &'m Membership,
        worker_id: u64,
        timeout: Millis,
    ) -> Self {
        Self {
            zones: Vec::from_iter(zones.into_iter().map(|zone| (zone, KeyMap::default()))),
            health,
            membership,
            worker_id,
            timeout,
            round_trip: 0,
            keys: Slab::new(),
            claims: Tickets::default(),
            dirty: Vec::new(),
            waiter_count: 0,
            was_up: health.is_up(),
            next_renewal: 0,
            in_flight: InFlightCalls::default(),
        }
    }

    /// Requests slots. `node_in_flight` is the key's count in the node's local table.
    pub fn claim(&mut self, request: SlotRequest, node_in_flight: Permits, now: Millis) -> Claim {
        let key = self.get_or_insert_key(&request);
        // A larger cost is also rejected, and would overflow the sums.
        let cost = request.cost.min(Permits::from(Slots::MAX_LIMIT) + 1);
        let claim = self.claims.insert(
            ClaimState {
                key,
                limit: request.limit,
                cost,
                intent: request.intent,
                node_in_flight,
            },
            None,
        );
        self.keys[key].claims += 1;
        self.waiter_count += 1;
        if !self.health.is_up() {
            self.keys[key].share.record_failure(now);
            self.decide_with_fallback(claim, now);
        } else if request.intent != Intent::Peek && node_in_flight + cost > request.limit {
            // This node alone has reached the limit, so no call is needed.
            let decision =
                self.claims
                    .state(claim)
                    .create_decision(false, node_in_flight, request.limit);
            self.resolve_claim(claim, decision);
        } else {
            self.keys[key].share.record_baseline(node_in_flight);
            self.keys[key].unsent.push(claim);
            self.mark_dirty(key);
        }
        Claim(claim)
    }

    /// Returns the decision, or registers `waker`, which is woken within `timeout=`.
    pub fn poll_decision(&mut self, claim: &Claim, waker: &Waker) -> Poll<SlotDecision> {
        self.claims.poll(claim.0, waker)
    }

    /// Releases the slots of `claim`, even if its reply is pending. `node_in_flight` is the key's
    /// count in the node's local table before the release.
    pub fn release(&mut self, claim: Claim, node_in_flight: Permits, now: Millis) {
        let share = &mut self.keys[self.claims.state(claim.0).key].share;
        if self
            .claims
            .decision(claim.0)
            .is_some_and(|decision| decision.slots > 0)
        {
            share.record_baseline(node_in_flight);
        }
        if !self.health.is_up() {
            share.record_failure(now);
        }
        if let Some((state, decision)) = self.claims.remove(claim.0) {
            self.free_slots(state.key, decision.slots);
        }
    }

    pub fn pop_waker(&mut self) -> Option<Waker> {
        self.claims.pop_waker()
    }

    /// Returns the number of keys for which the worker keeps state.
    pub fn key_count(&self) -> usize {
        self.keys.len()
    }

    /// Returns the number of claims without a decision.
    pub fn waiter_count(&self) -> usize {
        self.waiter_count
    }

    fn get_or_insert_key(&mut self, request: &SlotRequest) -> usize {
        let (zone, key_indices) = &mut self.zones[request.zone];
        *key_indices.entry(request.fingerprint).or_insert_with(|| {
            let mut name = Vec::new();
            zone.prefix.write_name(request.digest, &mut name);
            self.keys.insert(KeyState {
                zone: request.zone,
                fingerprint: request.fingerprint,
                name,
                held: 0,
                released: 0,
                unsent: Claims::new(),
                sent: SmallVec::new(),
                is_dirty: false,
                sent_at: 0,
                share: FallbackShare::default(),
                claims: 0,
            })
        })
    }

    fn mark_dirty(&mut self, key: usize) {
        if !std::mem::replace(&mut self.keys[key].is_dirty, true) {
            self.dirty.push(key);
        }
    }

    fn decide_with_fallback(&mut self, claim: usize, now: Millis) {
        let state = self.claims.state(claim);
        let key = &mut self.keys[state.key];
        key.share.record_baseline(state.node_in_flight);
        let node_limit = match self.zones[key.zone].0.fallback {
            SlotFallback::Share => {
                key.share
                    .get_offline_limit(state.limit, self.membership.node_count(), now)
            }
            SlotFallback::Allow => Slots::MAX_LIMIT.into(),
            SlotFallback::Deny => 0,
        };
        // A lookup is compared with the full limit, so that it reports the actual usage.
        let effective_limit = if state.cost == 0 {
            state.limit.max(node_limit)
        } else {
            node_limit
        };
        let is_allowed = state.node_in_flight + state.cost <= effective_limit;
        let decision = SlotDecision {
            is_fallback: true,
            ..state.create_decision(is_allowed, state.node_in_flight, node_limit)
        };
        self.resolve_claim(claim, decision);
    }

    fn resolve_claim(&mut self, claim: usize, decision: SlotDecision) {
        self.keys[self.claims.state(claim).key].held += decision.slots;
        self.waiter_count -= 1;
        if let Some((state, decision)) = self.claims.resolve(claim, decision) {
            self.free_slots(state.key, decision.slots);
        }
    }

    fn free_slots(&mut self, key_index: usize, slots: Permits) {
        let key = &mut self.keys[key_index];
        key.claims -= 1;
        key.held -= slots;
        key.released += slots;
        if slots > 0 && self.health.is_up() {
            self.mark_dirty(key_index);
        }
    }
}

impl ClaimState {
    fn requested_slots(&self) -> Permits {
        match self.intent {
            Intent::Take | Intent::TakeQueued => self.cost,
            Intent::Peek => 0,
        }
    }

    fn create_decision(
        &self,
        is_allowed: bool,
        in_flight: Permits,
        node_limit: Permits,
    ) -> SlotDecision {
        let (limit, cost) = (self.limit, self.cost);
        // A rejection reports too few remaining slots for `cost`, even if some are reserved for
        // others.
        let reported_in_flight = in_flight.max((limit + 1).saturating_sub(cost));
        SlotDecision {
            decision: match is_allowed {
                true => Decision::allow(limit, (in_flight + cost).min(limit), SECOND),
                false => Decision::refuse(limit, reported_in_flight, cost, SECOND),
            },
            is_fallback: false,
            slots: if is_allowed {
                self.requested_slots()
            } else {
                0
            },
            node_limit,
            retry_ms: DEFAULT_RETRY_MS,
        }
    }
}
