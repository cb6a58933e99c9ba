//! Tracks sent calls: their deadlines, and which of their operations have no response yet.

use std::collections::VecDeque;

use crate::fleet::message::{Event, Scope};
use crate::limiter::Millis;

/// `Op` is the sender's state for one operation.
pub struct InFlightCalls<Op> {
    /// Sorted by ID, and therefore by deadline.
    calls: VecDeque<InFlightCall<Op>>,
}

pub struct InFlightCall<Op> {
    pub id: u64,
    pub sent_at: Millis,
    deadline: Option<Millis>,
    /// An element becomes `None` when its response arrives.
    pub ops: Vec<Option<Op>>,
    pending_op_count: usize,
}

/// The result of a range of a call's operations. A call that spans shards has several.
pub struct Response<'e, Op> {
    pub call_id: u64,
    pub sent_at: Millis,
    pub ops: Vec<Op>,
    /// True if no operation of the call is pending any more.
    pub is_last: bool,
    pub result: Result<&'e [u8], CallError<'e>>,
}

#[derive(Clone, Copy)]
pub struct CallError<'e> {
    pub scope: Scope,
    pub reason: &'e str,
}

impl CallError<'_> {
    pub const MALFORMED_REPLY: Self = Self {
        scope: Scope::All,
        reason: "the script's reply has the wrong length",
    };
}

impl<Op> Default for InFlightCalls<Op> {
    fn default() -> Self {
        let calls = VecDeque::new();
        Self { calls }
    }
}

impl<Op> InFlightCalls<Op> {
    pub fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    pub fn last_id(&self) -> Option<u64> {
        self.calls.back().map(|call| call.id)
    }

    pub fn insert(&mut self, id: u64, ops: Vec<Op>, sent_at: Millis, deadline: Option<Millis>) {
        self.calls.push_back(InFlightCall {
            id,
            sent_at,
            deadline,
            pending_op_count: ops.len(),
            ops: ops.into_iter().map(Some).collect(),
        });
    }

    pub fn next_deadline(&self) -> Option<Millis> {
        self.calls.iter().find_map(|call| call.deadline)
    }

    /// Removes the oldest call whose deadline is at or before `now`.
    pub fn pop_expired(&mut self, now: Millis) -> Option<InFlightCall<Op>> {
        let index = self.calls.iter().position(|call| call.deadline.is_some())?;
        (self.calls[index].deadline <= Some(now)).then(|| self.calls.remove(index))?
    }

    /// Removes the operations that `event` completes. Returns `None` if none of them is tracked
    /// here, as for a duplicate or another sender's call.
    pub fn take_response<'e>(&mut self, event: &'e Event) -> Option<Response<'e, Op>> {
        let (call_id, range, result) = match *event {
            Event::Reply {
                id,
                ref ops,
                ref reply,
                ..
            } => (id, ops, Ok(&reply[..])),
            Event::Failed {
                id,
                ref ops,
                scope,
                ref reason,
            } => (id, ops, Err(CallError { scope, reason })),
            Event::Disconnected => return None,
        };
        let index = (self.calls.binary_search_by_key(&call_id, |call| call.id)).ok()?;
        let call = &mut self.calls[index];
        let ops = call.ops.get_mut(range.clone())?.iter_mut();
        let ops = Vec::from_iter(ops.filter_map(Option::take));
        call.pending_op_count -= ops.len();
        let (sent_at, is_last) = (call.sent_at, call.pending_op_count == 0);
        if is_last {
            self.calls.remove(index);
        }
        (!ops.is_empty()).then_some(Response {
            call_id,
            sent_at,
            ops,
            is_last,
            result,
        })
    }
}
