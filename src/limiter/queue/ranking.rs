//! Assigns ranks to one worker's waiters, and updates those of weighted tenants.
//!
//! Any worker may change a tenant's tag. A rank that has become too low is corrected before its
//! waiter is served, and one that has become too high within [`RECHECK_INTERVAL_MS`].

use super::rank::Rank;
use super::{Lane, Position, Queue, RECHECK_INTERVAL_MS, Ticket};
use crate::limiter::Millis;

impl<T: Copy> Queue<'_, T> {
    pub(super) fn assign_rank(
        &mut self,
        ticket: Ticket,
        inherited_round: Option<u64>,
        lane: Lane,
        now: Millis,
    ) {
        let waiter = &self.waiters[&ticket];
        if let Position::Unranked { expected_round } = waiter.position {
            let tenant = waiter.tenant;
            let round = match waiter.get_weighted_tenant() {
                Some(weighted_tenant) => weighted_tenant.get_round(),
                None => (self.tenants).reserve_round(tenant, expected_round, inherited_round, now),
            };
            self.enqueue_ranked(Rank::new(tenant.priority, round, ticket), lane, now);
        }
    }

    pub(super) fn enqueue_ranked(&mut self, rank: Rank, lane: Lane, now: Millis) {
        let waiter = (self.waiters.get_mut(&rank.ticket())).expect("a waiting ticket");
        waiter.position = Position::Ranked(rank);
        if waiter.is_fair {
            self.flows
                .entry(waiter.flow_key())
                .or_default()
                .ranked_count += 1;
        }
        self.lane_queues.insert(rank, &waiter.lanes, lane, now);
    }

    /// Ranks the flow's next waiter before it removes `rank`, so that other workers never observe
    /// an empty lane.
    pub(super) fn dequeue_ranked(&mut self, rank: Rank, unused_round: Option<u64>, now: Millis) {
        let flow_key = self.waiters[&rank.ticket()].flow_key();
        if let Some(flow) = self.flows.get_mut(&flow_key) {
            flow.ranked_count -= 1;
            if flow.ranked_count == 0 {
                match flow.unranked.pop_first() {
                    Some(next_ticket) => self.assign_rank(
                        next_ticket,
                        unused_round,
                        self.lane_queues.get_group_lane(&flow_key.1),
                        now,
                    ),
                    None => drop(self.flows.remove(&flow_key)),
                }
            }
        }
        self.lane_queues.remove(rank, &flow_key.1, now);
    }

    /// Raises `rank` if its tenant has been charged since it was assigned. Returns whether it did.
    pub(super) fn raise_outdated_rank(&mut self, rank: Rank, now: Millis) -> bool {
        let Some(tenant) = self.waiters[&rank.ticket()].get_weighted_tenant() else {
            return false;
        };
        tenant.discard_skipped_rounds(rank.round());
        let round = tenant.get_round();
        if round > rank.round() {
            self.replace_round(rank, round, now);
        }
        round > rank.round()
    }

    /// Lowers the ranks of the tenants that have received a refund, if that is due at `now`.
    pub(super) fn lower_outdated_ranks(&mut self, now: Millis) {
        if (self.next_rerank_at.take_if(|deadline| *deadline <= now)).is_none() {
            return;
        }
        let mut outdated_ranks = Vec::new();
        for waiter in self.waiters.values() {
            if let Some(tenant) = waiter.get_weighted_tenant() {
                self.next_rerank_at = Some(now + RECHECK_INTERVAL_MS);
                if let Position::Ranked(rank) = waiter.position
                    && let round = tenant.get_round()
                    && round < rank.round()
                {
                    outdated_ranks.push((rank, round));
                }
            }
        }
        for (rank, round) in outdated_ranks {
            self.replace_round(rank, round, now);
        }
    }

    fn replace_round(&mut self, old_rank: Rank, round: u64, now: Millis) {
        let waiter = (self.waiters.get_mut(&old_rank.ticket())).expect("a waiting ticket");
        let rank = Rank::new(old_rank.priority(), round, old_rank.ticket());
        let lane = self.lane_queues.get_group_lane(&waiter.lanes);
        waiter.position = Position::Ranked(rank);
        self.lane_queues.insert(rank, &waiter.lanes, lane, now);
        self.lane_queues.remove(old_rank, &waiter.lanes, now);
    }
}
