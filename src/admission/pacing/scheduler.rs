//! Runs one worker's flow groups: charges their leases to the zones, and orders their deadlines.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::task::{Poll, Waker};

use slab::Slab;

use super::key::{Banned, PacedKey};
use crate::admission::check_state::Source;
use crate::admission::event_loop::EventLoop;
use crate::admission::fleet::Operation;
use crate::admission::transaction::Admission;
use crate::admission::zone::Zone;
use crate::limiter::pacing::{Bandwidth, FlowGroup, LOCAL_ROUND_MS, REDIS_ROUND_MS};
use crate::limiter::{Fingerprint, Millis};
use crate::metrics::Counter;

#[derive(Clone, Copy)]
pub(super) struct FlowHandle {
    group_index: usize,
    flow_index: usize,
}

type GroupId = (*const Zone, Fingerprint, Bandwidth);

struct Group {
    key: PacedKey,
    flows: FlowGroup,
    lease: Admission,
    /// The group's entry in `State::deadlines`.
    deadline: Option<Millis>,
}

#[derive(Default)]
struct State {
    groups: Slab<Group>,
    index_by_id: HashMap<GroupId, usize>,
    deadlines: BTreeSet<(Millis, usize)>,
    /// The groups whose lease waits for Redis.
    pending_indices: Vec<usize>,
}

pub struct Scheduler {
    state: RefCell<State>,
    waker: Waker,
}

impl Scheduler {
    /// `waker` must schedule [`Self::run_groups`] after the current event. No waker, including that
    /// of a flow, may re-enter the scheduler.
    pub fn new(waker: Waker) -> Self {
        let state = RefCell::default();
        Self { state, waker }
    }

    /// Releases due grants and starts due leases. Returns the time of the next call.
    pub fn run_groups(&self, events: &dyn EventLoop) -> Option<Millis> {
        let (mut state, now) = (self.state.borrow_mut(), events.now());
        let mut indices = std::mem::take(&mut state.pending_indices);
        let due_entries = state.deadlines.range(..=(now, usize::MAX));
        indices.extend(due_entries.map(|&(_, index)| index));
        for index in indices {
            let group = &mut state.groups[index];
            if group.advance(&self.waker, events).is_pending() {
                state.pending_indices.push(index);
            } else if group.flows.is_expired(now) {
                state.remove_group(index);
                continue;
            }
            state.update_deadline(index);
        }
        state.deadlines.first().map(|&(deadline, _)| deadline)
    }

    #[cfg(test)]
    pub(super) fn count_groups(&self) -> usize {
        self.state.borrow().groups.len()
    }

    pub(super) fn add_flow(
        &self,
        key: PacedKey,
        is_lossy: bool,
        events: &dyn EventLoop,
    ) -> FlowHandle {
        let (state, now) = (&mut *self.state.borrow_mut(), events.now());
        let group_index = *(state.index_by_id.entry(get_group_id(&key))).or_insert_with(|| {
            let round_ms = key.zone.redis().map_or(LOCAL_ROUND_MS, |_| REDIS_ROUND_MS);
            let bandwidth = key.get_bandwidth(events).unwrap_or(key.plan);
            state.groups.insert(Group {
                key,
                flows: FlowGroup::new(bandwidth, round_ms, now),
                lease: Admission::default(),
                deadline: None,
            })
        });
        FlowHandle {
            group_index,
            flow_index: state.groups[group_index].flows.add_flow(is_lossy, now),
        }
    }

    pub(super) fn poll_credit(&self, handle: FlowHandle, demand: u64, waker: &Waker) -> Poll<u64> {
        self.update_group(handle, |flows| {
            flows.poll_credit(handle.flow_index, demand, waker)
        })
    }

    pub(super) fn spend_credit(&self, handle: FlowHandle, byte_count: u64, events: &dyn EventLoop) {
        self.update_group(handle, |flows| {
            flows.spend_credit(handle.flow_index, byte_count, events.now());
        });
    }

    /// Returns whether the flow was ever delayed.
    pub(super) fn remove_flow(&self, handle: FlowHandle) -> bool {
        self.update_group(handle, |flows| flows.remove_flow(handle.flow_index))
    }

    fn update_group<T>(&self, handle: FlowHandle, update: impl FnOnce(&mut FlowGroup) -> T) -> T {
        let mut state = self.state.borrow_mut();
        let group = &mut state.groups[handle.group_index];
        let result = update(&mut group.flows);
        // A deadline that has become later is corrected when the earlier one fires.
        let is_earlier = |deadline| group.deadline.is_none_or(|current| deadline < current);
        if group.flows.next_deadline().is_some_and(is_earlier) {
            state.update_deadline(handle.group_index);
            self.waker.wake_by_ref();
        }
        result
    }
}

impl State {
    fn update_deadline(&mut self, index: usize) {
        let group = &mut self.groups[index];
        let deadline = group.flows.next_deadline();
        if let Some(previous) = std::mem::replace(&mut group.deadline, deadline) {
            self.deadlines.remove(&(previous, index));
        }
        (self.deadlines).extend(deadline.map(|deadline| (deadline, index)));
    }

    fn remove_group(&mut self, index: usize) {
        let group = self.groups.remove(index);
        self.index_by_id.remove(&get_group_id(&group.key));
        if let Some(deadline) = group.deadline {
            self.deadlines.remove(&(deadline, index));
        }
    }
}

impl Group {
    /// Runs the group until it has nothing to do at the current time, or waits for Redis.
    fn advance(&mut self, waker: &Waker, events: &dyn EventLoop) -> Poll<()> {
        loop {
            if self.lease.get_pending_tier().is_some() {
                std::task::ready!(self.lease.poll(waker, events));
                self.apply_decision(events);
            }
            let now = events.now();
            self.flows.release_grants(now);
            let bandwidth = self.key.get_bandwidth(events);
            self.flows.bandwidth = *bandwidth.as_ref().unwrap_or(&self.key.plan);
            match (self.flows.start_lease(now), bandwidth) {
                (None, _) => return Poll::Ready(()),
                (Some(_), Err(Banned)) => self.flows.cancel_lease(0, now),
                (Some(0), Ok(_)) => self.flows.complete_lease(0, now),
                (Some(byte_count), Ok(bandwidth)) => {
                    let cost = bandwidth.to_lease_cost(byte_count);
                    let check = self.key.create_check(bandwidth.to_lease_rule(), cost);
                    self.lease.start(Operation::Take, [check], events);
                }
            }
        }
    }

    fn apply_decision(&mut self, events: &dyn EventLoop) {
        let (check, zone) = (&self.lease.last_transaction()[0], self.key.zone);
        match check.is_refused() {
            true => (self.flows).cancel_lease(check.decision.wait_ms, events.now()),
            false => (self.flows).complete_lease(check.decision.wait_ms, events.now()),
        }
        if check.source == Source::Fallback {
            zone.increment_counter(check.tier, Counter::Fallback, Source::Local, events);
        }
        self.lease.finish(events);
    }
}

fn get_group_id(key: &PacedKey) -> GroupId {
    (key.zone, key.fingerprint, key.plan)
}
