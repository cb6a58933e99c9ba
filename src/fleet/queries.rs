//! Read-only script calls for the API. They do not affect the circuit breaker.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, Waker};

use super::client::wire::split_frames;
use super::client::{CallError, Client, InFlightCalls};
use super::message::{Event, Script};
use crate::limiter::{Millis, SECOND};

/// No request waits for a query, so it may take longer than `timeout=`.
const MIN_TIMEOUT: Millis = 5 * SECOND;

/// Runs `script` for each of `keys`, with the same payload.
pub struct ScriptQuery {
    pub(super) script: &'static Script,
    pub(super) keys: Vec<Vec<u8>>,
    pub(super) payload: Vec<u8>,
}

/// One reply for each key, or an error message.
pub type QueryResult = Result<Vec<Vec<u8>>, String>;

struct QueryState {
    result: QueryResult,
    pending_count: usize,
    waker: Option<Waker>,
}

/// Resolves when every key has a reply, or any has failed. Dropping it cancels the wakeup.
pub struct PendingQuery(Rc<RefCell<QueryState>>);

impl Future for PendingQuery {
    type Output = QueryResult;

    fn poll(self: Pin<&mut Self>, context: &mut Context) -> Poll<QueryResult> {
        let mut state = self.0.borrow_mut();
        state.waker = (state.pending_count > 0).then(|| context.waker().clone());
        match state.pending_count {
            0 => Poll::Ready(std::mem::replace(&mut state.result, Err(String::new()))),
            _ => Poll::Pending,
        }
    }
}

/// A query, and the index of one of its keys.
type QueryOp = (Weak<RefCell<QueryState>>, usize);

#[derive(Default)]
pub struct Queries {
    in_flight: InFlightCalls<QueryOp>,
    completed: VecDeque<Weak<RefCell<QueryState>>>,
}

impl Queries {
    pub fn send(&mut self, client: &Client, query: ScriptQuery, now: Millis) -> PendingQuery {
        let key_count = query.keys.len();
        let state = Rc::new(RefCell::new(QueryState {
            result: Ok(vec![Vec::new(); key_count]),
            pending_count: key_count,
            waker: None,
        }));
        let (mut call, mut argument) = (client.create_call(query.script), Vec::new());
        client.write_argument_header(now, &mut argument);
        argument.extend(query.payload);
        query.keys.iter().for_each(|key| call.push(key, &argument));
        let ops = Vec::from_iter((0..key_count).map(|index| (Rc::downgrade(&state), index)));
        (self.in_flight).insert(
            call.id,
            ops,
            now,
            Some(now + client.timeout.max(MIN_TIMEOUT)),
        );
        client.send(call);
        PendingQuery(state)
    }

    pub fn handle_event(&mut self, event: &Event) {
        let Some(response) = self.in_flight.take_response(event) else {
            return;
        };
        let mut frames = response.result.map(split_frames);
        for op in response.ops {
            let frame = (frames.as_mut().map_err(|error| *error))
                .and_then(|frames| frames.next().ok_or(CallError::MALFORMED_REPLY));
            self.resolve_op(
                op,
                frame
                    .map(|frame| frame.payload)
                    .map_err(|error| error.reason),
            );
        }
    }

    /// Fails the queries whose deadline has passed.
    pub fn poll(&mut self, now: Millis) {
        while let Some(call) = self.in_flight.pop_expired(now) {
            (call.ops.into_iter().flatten())
                .for_each(|op| self.resolve_op(op, Err("no reply in time")));
        }
    }

    pub fn next_deadline(&self) -> Option<Millis> {
        self.in_flight.next_deadline()
    }

    pub fn pop_waker(&mut self) -> Option<Waker> {
        std::iter::from_fn(|| self.completed.pop_front())
            .find_map(|state| state.upgrade()?.borrow_mut().waker.take())
    }

    fn resolve_op(&mut self, (weak_state, index): QueryOp, reply: Result<&[u8], &str>) {
        let Some(state) = weak_state.upgrade() else {
            return;
        };
        let state = &mut *state.borrow_mut();
        match (&mut state.result, reply) {
            (Err(_), _) => return,
            (Ok(replies), Ok(reply)) => {
                replies[index] = reply.to_vec();
                state.pending_count -= 1;
            }
            (Ok(_), Err(reason)) => {
                (state.result, state.pending_count) = (Err(reason.to_owned()), 0)
            }
        }
        self.completed
            .extend((state.pending_count == 0).then_some(weak_state));
    }
}
