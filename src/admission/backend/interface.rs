//! The operations of a zone's backend.

use std::task::{Poll, Waker};

use crate::admission::check_state::CheckState;
use crate::admission::event_loop::EventLoop;
use crate::admission::key_id::KeyId;
use crate::admission::zone_table::ZoneTable;
use crate::limiter::{Decision, Millis, Permits, Rule};

pub type Table = &'static ZoneTable;

/// To charge a check, a transaction calls `prepare` (optional), `request`, `poll` until it is
/// ready, `prepare` (optional) and `acquire`. Then follow `refund`, or `settle` and `release`.
/// The defaults suit a backend that needs no round trip and has no adjustable charge.
pub trait Backend {
    /// Decides `check` from this node's memory if that is possible. It charges nothing. `now` is
    /// `events.now()`, which would be a virtual call.
    fn prepare(&self, table: Table, check: &mut CheckState, now: Millis, events: &dyn EventLoop);

    /// Starts the round trip that charges `check`.
    fn request(&self, _: Table, _: &mut CheckState, _: &dyn EventLoop) {}

    /// Stores the reply in `check`, or has `waker` called when the reply or its timeout arrives.
    fn poll(&self, _: Table, _: &mut CheckState, _: &Waker, _: &dyn EventLoop) -> Poll<()> {
        Poll::Ready(())
    }

    /// Makes the charge effective, unless it is a `Charge::Prepared` that is still valid.
    /// It refuses `check` instead if the limit has been reached.
    fn acquire(&self, table: Table, check: &mut CheckState, now: Millis, events: &dyn EventLoop);

    /// Changes the reservation of `check` to `final_cost`.
    fn settle(&self, _: Table, _: &mut CheckState, _final_cost: Permits, _: &dyn EventLoop) {}

    /// Reverts the charge, and cancels an unanswered call.
    fn refund(&self, table: Table, check: &mut CheckState, events: &dyn EventLoop) {
        self.release(table, check, events);
    }

    /// Ends `check`: releases slots and cancels an unanswered call. Committed permits stay charged.
    fn release(&self, _: Table, _: &mut CheckState, _: &dyn EventLoop) {}

    /// Decides `check` without charging it. `poll` completes the operation.
    fn peek(&self, table: Table, check: &mut CheckState, events: &dyn EventLoop);

    /// Clears the key's usage, and then acts as `peek`.
    fn reset(&self, table: Table, check: &mut CheckState, events: &dyn EventLoop) {
        self.peek(table, check, events);
    }

    /// Charges `check` regardless of the limit, without waiting.
    fn force_charge(&self, _: Table, _: &mut CheckState, _: &dyn EventLoop) {}

    /// Like `force_charge`, but the charge must then be passed to `settle` or `release`.
    fn force_reserve(&self, table: Table, check: &mut CheckState, events: &dyn EventLoop) {
        self.force_charge(table, check, events);
    }

    /// Replicates a change that was made directly to the billing row of `id`.
    fn publish_row(&self, _: KeyId, _: &dyn EventLoop) {}

    /// Returns the refusal of `check` under `rule` that follows from the usage known to this node.
    fn find_refusal(
        &self,
        _: Table,
        _: &CheckState,
        _: &Rule,
        _: &dyn EventLoop,
    ) -> Option<Decision> {
        None
    }

    /// For a charged `check`, returns the time until an identical one would be admitted.
    fn get_next_wait_ms(&self, table: Table, check: &CheckState, events: &dyn EventLoop) -> Millis {
        let refusal = self.find_refusal(table, check, &check.rule, events);
        refusal.map_or(0, |refusal| refusal.wait_ms)
    }
}
