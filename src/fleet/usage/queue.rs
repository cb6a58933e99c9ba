//! The operations of the next call, with the tickets that wait for them.

use smallvec::SmallVec;

use super::op::{Action, Key, Report};
use crate::fleet::key::{KeyMap, truncate_digest};
use crate::limiter::{Fingerprint, Millis};

pub(super) struct Op<T> {
    pub key: Key,
    pub action: Action,
    /// `Some` if the operation is a request's debit.
    pub fingerprint: Option<Fingerprint>,
    /// The waiting requests, in arrival order.
    pub tickets: SmallVec<T, 1>,
    /// The number of retries after a reply that applied nothing.
    pub retries: u8,
    /// Set when the operation is sent.
    pub report: Report,
}

impl<T> Op<T> {
    pub fn new(key: Key, action: Action) -> Self {
        Self {
            key,
            action,
            fingerprint: None,
            tickets: SmallVec::new(),
            retries: 0,
            report: Report::default(),
        }
    }
}

pub(super) struct OpQueue<T> {
    ops: Vec<Op<T>>,
    /// Maps each key to the index of its last operation in `ops`.
    latest: KeyMap<usize>,
    waiter_count: usize,
    opened_at: Millis,
}

impl<T> Default for OpQueue<T> {
    fn default() -> Self {
        Self {
            ops: Vec::new(),
            latest: KeyMap::default(),
            waiter_count: 0,
            opened_at: 0,
        }
    }
}

impl<T> OpQueue<T> {
    pub fn op_count(&self) -> usize {
        self.ops.len()
    }

    pub fn waiter_count(&self) -> usize {
        self.waiter_count
    }

    pub fn opened_at(&self) -> Option<Millis> {
        (!self.ops.is_empty()).then_some(self.opened_at)
    }

    /// Appends `op`, or merges it into the key's last operation if that is equivalent.
    pub fn push(&mut self, op: Op<T>, now: Millis) {
        if self.ops.is_empty() {
            self.opened_at = now;
        }
        self.waiter_count += op.tickets.len();
        let fingerprint = Fingerprint::from_hash(truncate_digest(op.key.digest));
        let latest = self
            .latest
            .get(&fingerprint)
            .map(|&index| &mut self.ops[index]);
        if let Some(latest) = latest.filter(|latest| latest.key.digest == op.key.digest) {
            match (&mut latest.action, op.action) {
                (_, Action::Sync) | (Action::Reconcile, Action::Reconcile) => return,
                (
                    Action::Debit {
                        cost,
                        requests: request_count @ 1..,
                    },
                    Action::Debit {
                        cost: other_cost,
                        requests: added_count @ 1..,
                    },
                ) if *cost == other_cost && latest.key == op.key => {
                    *request_count += added_count;
                    return latest.tickets.extend(op.tickets);
                }
                _ => {}
            }
        }
        self.latest.insert(fingerprint, self.ops.len());
        self.ops.push(op);
    }

    pub fn drain(&mut self) -> impl ExactSizeIterator<Item = Op<T>> {
        self.latest.clear();
        self.waiter_count = 0;
        self.ops.drain(..)
    }
}
