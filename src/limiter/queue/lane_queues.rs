//! One worker's ranked waiters, grouped by lane, and the recheck timer of each lane.
//!
//! A request needs permits in several lanes, and waits in the lane that refused it. It delays only
//! requests that need that lane, so a client that has exhausted its own limit delays no other
//! client. Requests that need the same lanes form a group, which changes lane as a unit.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use smallvec::SmallVec;

use super::heads::{Lane, QueueHeads};
use super::rank::Rank;
use crate::limiter::Millis;

/// The maximum interval between checks of a lane. The recheck detects changes that send no
/// notification: a raised limit, or the expired slots and waiters of a killed worker.
pub const RECHECK_INTERVAL_MS: Millis = 250;
/// A lane may overtake other workers only with more `credit` than this.
const CREDIT_THRESHOLD: u64 = 2;

/// The lanes that one request needs.
pub type Lanes = SmallVec<Lane, 4>;

struct WaiterGroup {
    lane: Lane,
    ranks: BTreeSet<Rank>,
}

/// This worker's waiters in one lane.
#[derive(Default)]
struct LaneQueue {
    /// The first waiter of each group in this lane.
    heads: BTreeSet<Rank>,
    deadline: Option<Millis>,
    /// Incremented by each admission and halved by each refusal. A high value means that permits
    /// become available faster than workers wake each other, or than Redis replies. Strict ordering
    /// would waste them, so the lane may overtake other workers in proportion to `credit`.
    credit: u64,
    /// The waiters whose reply from Redis is pending. They still block other workers' waiters.
    pending: BTreeSet<Rank>,
}

pub(super) struct LaneQueues<'a> {
    heads: &'a QueueHeads,
    worker: usize,
    groups: HashMap<Lanes, WaiterGroup>,
    lane_queues: BTreeMap<Lane, LaneQueue>,
    timers: BTreeSet<(Millis, Lane)>,
    /// The ids of the processes to wake.
    pub pending_wakeups: Vec<u64>,
}

impl<'a> LaneQueues<'a> {
    pub fn new(heads: &'a QueueHeads, worker: usize) -> Self {
        Self {
            heads,
            worker,
            groups: HashMap::new(),
            lane_queues: BTreeMap::new(),
            timers: BTreeSet::new(),
            pending_wakeups: Vec::new(),
        }
    }

    /// Returns the lane in which the group for `required_lanes` waits.
    pub fn get_group_lane(&self, required_lanes: &Lanes) -> Lane {
        self.groups[required_lanes].lane
    }

    /// Adds `rank` to the group for `required_lanes`. A new group waits in `lane`.
    pub fn insert(&mut self, rank: Rank, required_lanes: &Lanes, lane: Lane, now: Millis) {
        let ranks = BTreeSet::new();
        let group =
            (self.groups.entry(required_lanes.clone())).or_insert(WaiterGroup { lane, ranks });
        let old_head = group.ranks.first().copied();
        group.ranks.insert(rank);
        let (lane, new_head) = (group.lane, group.ranks.first().copied());
        self.replace_head(lane, old_head, new_head, now);
    }

    pub fn remove(&mut self, rank: Rank, required_lanes: &Lanes, now: Millis) {
        let group = self
            .groups
            .get_mut(required_lanes)
            .expect("a waiter's group");
        let old_head = group.ranks.first().copied();
        group.ranks.remove(&rank);
        let (lane, new_head) = (group.lane, group.ranks.first().copied());
        if new_head.is_none() {
            self.groups.remove(required_lanes);
        }
        self.replace_head(lane, old_head, new_head, now);
    }

    pub fn add_pending(&mut self, rank: Rank, lane: Lane) {
        self.get_or_insert_queue(lane).pending.insert(rank);
    }

    pub fn remove_pending(&mut self, rank: Rank, lane: Lane, now: Millis) {
        self.get_or_insert_queue(lane).pending.remove(&rank);
        self.publish(lane, now);
    }

    pub fn record_admission(&mut self, lane: Lane) {
        self.get_or_insert_queue(lane).credit += 1;
    }

    pub fn record_refusal(&mut self, lane: Lane) {
        self.get_or_insert_queue(lane).credit /= 2;
    }

    pub fn change_lane(&mut self, required_lanes: &Lanes, target_lane: Lane, now: Millis) {
        let group = self
            .groups
            .get_mut(required_lanes)
            .expect("a waiter's group");
        let head = group.ranks.first().copied();
        let source_lane = std::mem::replace(&mut group.lane, target_lane);
        let credit = self.lane_queues[&source_lane].credit;
        self.lane_queues
            .entry(target_lane)
            .or_insert_with(|| LaneQueue {
                credit,
                ..LaneQueue::default()
            });
        self.replace_head(target_lane, None, head, now);
        self.replace_head(source_lane, head, None, now);
    }

    /// Returns `(first_rank, lane, credit)` for a lane whose timer has expired at `now`.
    pub fn pop_due(&mut self, now: Millis) -> Option<(Rank, Lane, u64)> {
        let heads = self.heads;
        for notified_range in heads.take_notified_lanes(self.worker) {
            let lanes: Lanes = self
                .lane_queues
                .range(notified_range)
                .map(|(lane, _)| *lane)
                .collect();
            lanes.into_iter().for_each(|lane| self.schedule(lane, now));
        }
        while let Some(&(_, lane)) = self.timers.first().filter(|(deadline, _)| *deadline <= now) {
            self.schedule(lane, now + RECHECK_INTERVAL_MS);
            let lane_queue = &self.lane_queues[&lane];
            let may_attempt = lane_queue.pending.len() as u64 <= lane_queue.credit;
            if let Some(&head) = lane_queue.heads.first().filter(|_| may_attempt) {
                return Some((head, lane, lane_queue.credit));
            }
        }
        None
    }

    /// Returns whether the waiter with `rank` must yield to an earlier waiter in `lane`.
    /// `round_length` is the number of rounds that one turn takes, or `None` without `fair=`.
    pub fn must_yield(
        &self,
        rank: Rank,
        round_length: Option<u64>,
        credit: u64,
        lane: Lane,
        now: Millis,
    ) -> bool {
        let local_head = self
            .lane_queues
            .get(&lane)
            .and_then(|lane_queue| lane_queue.heads.first());
        if local_head.is_some_and(|head| *head < rank) {
            return true;
        }
        let remote_heads =
            (self.heads.iter_lane_heads(lane, now)).filter(|(_, worker)| *worker != self.worker);
        let (first_rank, worker_count) = remote_heads
            .fold((rank, 1), |(first_rank, worker_count), (head, _)| {
                (first_rank.min(head), worker_count + 1)
            });
        if first_rank == rank || first_rank.priority() != rank.priority() {
            return first_rank != rank;
        }
        let distance = match round_length {
            Some(length) => (rank.round() - first_rank.round()) / length + 1,
            None => rank.ticket().0.abs_diff(first_rank.ticket().0),
        };
        distance > credit.saturating_sub(CREDIT_THRESHOLD) * worker_count
    }

    /// Notifies the first waiter of `lane`, in any worker, that permits may be available.
    pub fn notify(&mut self, lane: Lane, now: Millis) {
        match self.heads.iter_lane_heads(lane, now).min() {
            Some((_, worker)) if worker != self.worker => {
                self.pending_wakeups
                    .extend(self.heads.notify_lane(worker, lane));
            }
            _ => self.schedule(lane, now),
        }
    }

    pub fn schedule(&mut self, lane: Lane, deadline: Millis) {
        if let Some(lane_queue) = self.lane_queues.get_mut(&lane) {
            if let Some(old_deadline) = lane_queue.deadline.replace(deadline) {
                self.timers.remove(&(old_deadline, lane));
            }
            self.timers.insert((deadline, lane));
        }
    }

    pub fn next_deadline(&self) -> Option<Millis> {
        self.timers.first().map(|(deadline, _)| *deadline)
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.lane_queues.is_empty() && self.groups.is_empty() && self.timers.is_empty()
    }

    fn get_or_insert_queue(&mut self, lane: Lane) -> &mut LaneQueue {
        self.lane_queues.entry(lane).or_default()
    }

    fn replace_head(
        &mut self,
        lane: Lane,
        old_head: Option<Rank>,
        new_head: Option<Rank>,
        now: Millis,
    ) {
        if old_head == new_head {
            return;
        }
        let heads = &mut self.get_or_insert_queue(lane).heads;
        let first_rank = heads.first().copied();
        if let Some(old_head) = old_head {
            heads.remove(&old_head);
        }
        heads.extend(new_head);
        if heads.first().copied() != first_rank {
            self.publish(lane, now);
        }
    }

    /// Publishes the new head of `lane`, and notifies the waiter that is now first across all
    /// workers.
    fn publish(&mut self, lane: Lane, now: Millis) {
        let lane_queue = &self.lane_queues[&lane];
        let candidates = lane_queue
            .heads
            .first()
            .into_iter()
            .chain(lane_queue.pending.first());
        let head = candidates.min().copied();
        self.heads.publish(self.worker, lane, head);
        if head.is_none() {
            if let Some(deadline) = lane_queue.deadline {
                self.timers.remove(&(deadline, lane));
            }
            self.lane_queues.remove(&lane);
        }
        self.schedule(lane, now);
        self.notify(lane, now);
    }
}
