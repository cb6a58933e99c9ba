//! One worker's tenants: the waiters of each, and the rounds that it has reserved.
//!
//! Tenants are served round-robin: at most once per round, across all workers. A tenant's state is
//! dropped with its last waiter. That gives it no advantage, because a new waiter is never
//! scheduled in the current round.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use smallvec::SmallVec;

use super::rank::{Priority, Ticket};
use super::tenant_table::{TenantEntry, TenantId};
use super::upstream::{DisplacementCandidate, UpstreamQueue};
use crate::limiter::Millis;

/// The number of future rounds that `reserve_round` searches for one that the tenant has not
/// reserved.
const LOOKAHEAD_ROUNDS: u64 = 4;

/// A tenant's id, with its upstream and priority.
#[derive(Clone, Copy)]
pub(super) struct TenantRef<'a> {
    pub id: TenantId,
    pub upstream: UpstreamQueue<'a>,
    pub priority: Priority,
}

#[derive(Default)]
struct Tenant {
    tickets: BTreeSet<Ticket>,
    rounds: BTreeSet<u64>,
}

impl Tenant {
    fn to_candidate(&self, tenant: TenantRef) -> Option<DisplacementCandidate> {
        Some(DisplacementCandidate {
            priority: Reverse(tenant.priority),
            waiter_count: self.tickets.len() as u64,
            latest_ticket: *self.tickets.last()?,
            tenant: tenant.id,
        })
    }
}

pub(super) struct Tenants {
    worker: usize,
    tenants: HashMap<TenantId, Tenant>,
    /// The tenants of each upstream. The greatest is displaced first.
    candidates: BTreeMap<u64, BTreeSet<DisplacementCandidate>>,
}

impl Tenants {
    pub fn new(worker: usize) -> Self {
        Self {
            worker,
            tenants: HashMap::new(),
            candidates: BTreeMap::new(),
        }
    }

    pub fn add(&mut self, tenant: TenantRef, ticket: Ticket) {
        self.modify_tenant(tenant, |local_tenant| local_tenant.tickets.insert(ticket));
    }

    /// Removes the waiter with `ticket`, and releases its reserved `round`.
    pub fn remove(&mut self, tenant: TenantRef, ticket: Ticket, round: Option<u64>) {
        self.modify_tenant(tenant, |local_tenant| {
            round.map(|round| local_tenant.rounds.remove(&round));
            local_tenant.tickets.remove(&ticket)
        });
    }

    /// Whether `tenant` has a waiter in any worker.
    pub fn has_waiters(&self, tenant: TenantRef, now: Millis) -> bool {
        self.tenants.contains_key(&tenant.id) || !self.load_remote_entries(tenant, now).is_empty()
    }

    /// Returns the round of a new waiter that is served after all existing waiters of `tenant`.
    pub fn compute_tail_round(&self, tenant: TenantRef, now: Millis) -> u64 {
        let current_round = tenant.upstream.current_round(tenant.priority);
        let (local_tenant, remote_entries) = (
            self.tenants.get(&tenant.id),
            self.load_remote_entries(tenant, now),
        );
        let waiter_count = local_tenant.map_or(0, |local_tenant| local_tenant.tickets.len() as u64)
            + remote_entries
                .iter()
                .map(|entry| entry.waiter_count)
                .sum::<u64>();
        current_round + 1 + waiter_count
            - u64::from(is_reserved(local_tenant, &remote_entries, current_round))
    }

    /// Reserves a round for a waiter that has become the first of its flow. The result is
    /// `expected_round`, which preserves FIFO order within the tenant, unless removed waiters have
    /// left an earlier round free. It is at most `inherited_round`, the round of a removed waiter.
    pub fn reserve_round(
        &mut self,
        tenant: TenantRef,
        expected_round: u64,
        inherited_round: Option<u64>,
        now: Millis,
    ) -> u64 {
        let current_round = tenant.upstream.current_round(tenant.priority);
        let (local_tenant, remote_entries) = (
            self.tenants.get(&tenant.id),
            self.load_remote_entries(tenant, now),
        );
        let is_round_reserved = |round: u64| is_reserved(local_tenant, &remote_entries, round);
        // An unranked waiter will take the round after that of its flow's first waiter.
        let is_unavailable = |round: u64| {
            let has_unranked_waiters =
                |entry: &TenantEntry| entry.waiter_count > 1 && entry.round != 0;
            is_round_reserved(round)
                || (remote_entries.iter())
                    .any(|entry| has_unranked_waiters(entry) && entry.round < round)
        };
        let free_round = (current_round + 1..=current_round + LOOKAHEAD_ROUNDS)
            .find(|round| !is_unavailable(*round));
        let mut round = free_round.unwrap_or(expected_round.max(current_round + 1));
        while is_round_reserved(round) {
            round += 1;
        }
        let round = inherited_round.map_or(round, |inherited_round| inherited_round.min(round));
        let local_tenant = self.tenants.get_mut(&tenant.id).expect("a waiter's tenant");
        local_tenant.rounds.insert(round);
        publish_tenant(local_tenant, tenant, self.worker);
        round
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.tenants.is_empty() && self.candidates.values().all(BTreeSet::is_empty)
    }

    fn load_remote_entries(&self, tenant: TenantRef, now: Millis) -> SmallVec<TenantEntry, 8> {
        let heads = tenant.upstream.heads;
        (heads.iter_busy_workers(now))
            .filter(|&worker| worker != self.worker)
            .filter_map(|worker| heads.get_tenant_table(worker).get(tenant.id))
            .collect()
    }

    fn modify_tenant<R>(&mut self, tenant: TenantRef, modify: impl FnOnce(&mut Tenant) -> R) {
        let local_tenant = self.tenants.entry(tenant.id).or_default();
        let candidates = self.candidates.entry(tenant.upstream.id).or_default();
        if let Some(previous_candidate) = local_tenant.to_candidate(tenant) {
            candidates.remove(&previous_candidate);
        }
        modify(local_tenant);
        candidates.extend(local_tenant.to_candidate(tenant));
        publish_tenant(local_tenant, tenant, self.worker);
        if local_tenant.tickets.is_empty() {
            self.tenants.remove(&tenant.id);
        }
        (tenant.upstream).publish_candidate(self.worker, candidates.last().copied());
    }
}

fn is_reserved(local_tenant: Option<&Tenant>, remote_entries: &[TenantEntry], round: u64) -> bool {
    round != 0
        && (local_tenant.is_some_and(|local_tenant| local_tenant.rounds.contains(&round))
            || remote_entries.iter().any(|entry| entry.round == round))
}

fn publish_tenant(local_tenant: &Tenant, tenant: TenantRef, worker: usize) {
    let table = tenant.upstream.heads.get_tenant_table(worker);
    let Some(&latest_ticket) = local_tenant.tickets.last() else {
        return table.remove(tenant.id);
    };
    // A round before `current_round` belongs to a waiter that another limit blocks.
    let current_round = tenant.upstream.current_round(tenant.priority);
    let entry = TenantEntry {
        waiter_count: local_tenant.tickets.len() as u64,
        round: local_tenant
            .rounds
            .range(current_round..)
            .next()
            .copied()
            .unwrap_or(0),
        latest_ticket,
    };
    table.set(tenant.id, entry);
}
