//! Matches asynchronous decisions with the requests that wait for them.

use std::collections::VecDeque;
use std::task::{Poll, Waker};

use slab::Slab;

/// A table of requests by ticket index. `S` is the owner's state per request, and `D` a decision.
pub struct Tickets<S, D> {
    entries: Slab<TicketEntry<S, D>>,
    ready_indices: VecDeque<usize>,
}

struct TicketEntry<S, D> {
    state: S,
    decision: Option<D>,
    waker: Option<Waker>,
    is_cancelled: bool,
}

impl<S, D> Default for Tickets<S, D> {
    fn default() -> Self {
        Self {
            entries: Slab::new(),
            ready_indices: VecDeque::new(),
        }
    }
}

impl<S, D: Copy> Tickets<S, D> {
    /// Returns the index that the next [`Self::insert`] assigns.
    pub fn next_index(&self) -> usize {
        self.entries.vacant_key()
    }

    #[inline]
    pub fn insert(&mut self, state: S, decision: Option<D>) -> usize {
        self.entries.insert(TicketEntry {
            state,
            decision,
            waker: None,
            is_cancelled: false,
        })
    }

    pub fn state(&self, index: usize) -> &S {
        &self.entries[index].state
    }

    pub fn decision(&self, index: usize) -> Option<D> {
        self.entries[index].decision
    }

    /// Returns the decision, or registers `waker` if there is none yet.
    pub fn poll(&mut self, index: usize, waker: &Waker) -> Poll<D> {
        let entry = &mut self.entries[index];
        entry.waker = entry.decision.is_none().then(|| waker.clone());
        entry.decision.map_or(Poll::Pending, Poll::Ready)
    }

    /// Stores `decision`. If the ticket was cancelled, removes and returns it instead, and the
    /// caller must undo the decision's charge.
    pub fn resolve(&mut self, index: usize, decision: D) -> Option<(S, D)> {
        let entry = &mut self.entries[index];
        entry.decision = Some(decision);
        if entry.is_cancelled {
            return self.remove(index);
        }
        self.ready_indices
            .extend(entry.waker.is_some().then_some(index));
        None
    }

    /// Removes and returns a resolved ticket. A pending one is cancelled: its waker is dropped,
    /// and [`Self::resolve`] returns it.
    #[inline]
    pub fn remove(&mut self, index: usize) -> Option<(S, D)> {
        let entry = &mut self.entries[index];
        (entry.is_cancelled, entry.waker) = (true, None);
        let decision = entry.decision?;
        Some((self.entries.remove(index).state, decision))
    }

    /// Returns one waker per call, because waking a request can cancel another.
    pub fn pop_waker(&mut self) -> Option<Waker> {
        std::iter::from_fn(|| self.ready_indices.pop_front()).find_map(|index| {
            let entry = self.entries.get_mut(index)?;
            entry.decision.and_then(|_| entry.waker.take())
        })
    }
}
