//! Peeks for a caller that is an `async` function.

use std::future::poll_fn;

use crate::admission::check::Check;
use crate::admission::event_loop::EventLoop;
use crate::admission::fleet::Operation;
use crate::admission::transaction::Admission;

/// Cancels an unanswered call if its future is dropped.
struct AdmissionGuard<'e>(Admission, &'e dyn EventLoop);

impl Drop for AdmissionGuard<'_> {
    fn drop(&mut self) {
        self.0.finish(self.1);
    }
}

/// Returns `checks` with their decisions, which charge nothing.
pub async fn peek_checks(checks: Vec<Check>, events: &dyn EventLoop) -> Vec<Check> {
    // In one transaction, a refusal of one check would leave the others undecided.
    let start_peek = |check| {
        let mut guard = AdmissionGuard(Admission::default(), events);
        guard.0.start(Operation::Peek, [check], events);
        guard
    };
    let mut decided_checks = Vec::new();
    for mut guard in Vec::from_iter(checks.into_iter().map(start_peek)) {
        poll_fn(|context| guard.0.poll(context.waker(), events)).await;
        decided_checks.extend_from_slice(guard.0.last_transaction());
    }
    decided_checks
}
