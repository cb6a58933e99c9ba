//! Matches a fleet's decisions with the requests that wait for them.

use std::cell::{RefCell, RefMut};
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use crate::fleet::leases::SharedSlots;
use crate::fleet::{
    Call, Event, KeyRequest, Member, PendingQuery, Queries, ScriptQuery, Submission, Tickets,
    UsageResult,
};
use crate::limiter::{Millis, Permits};

pub type FleetMember = Member<'static, usize>;

/// An operation on a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Decide, and charge if allowed.
    Take,
    /// Decide, and charge nothing. With a cost of 0, this reads the key's usage.
    Peek,
    /// Reset the key's usage to 0.
    Reset,
}

/// A handle for one operation. It must be passed to [`Fleet::commit`], [`Fleet::settle`] or
/// [`Fleet::cancel`].
#[must_use]
pub(super) struct Ticket(usize);

/// One worker's state for one `origin_limit_redis`.
pub struct Fleet {
    member: RefCell<FleetMember>,
    slots: RefCell<SharedSlots<'static>>,
    tickets: RefCell<Tickets<(), UsageResult>>,
    queries: RefCell<Queries>,
    tasks: RefCell<Vec<Pin<Box<dyn Future<Output = ()>>>>>,
}

impl Fleet {
    pub fn new(member: FleetMember, slots: SharedSlots<'static>) -> Self {
        Self {
            member: RefCell::new(member),
            slots: RefCell::new(slots),
            tickets: RefCell::default(),
            queries: RefCell::default(),
            tasks: RefCell::default(),
        }
    }

    pub fn member(&self) -> RefMut<'_, FleetMember> {
        self.member.borrow_mut()
    }

    pub(super) fn slots(&self) -> RefMut<'_, SharedSlots<'static>> {
        self.slots.borrow_mut()
    }

    pub fn pop_call(&self) -> Option<Call> {
        self.member().client().pop_call()
    }

    pub fn handle_event(&self, event: Event, now: Millis) {
        let mut member = self.member();
        self.slots().handle_event(member.client(), &event, now);
        self.queries.borrow_mut().handle_event(&event);
        member.handle_event(&event, now);
    }

    /// Returns the latest time at which [`Self::poll_state_machines`] must run.
    pub fn next_deadline(&self) -> Millis {
        let slots_deadline = self.slots().next_deadline().unwrap_or(Millis::MAX);
        let queries_deadline = self.queries.borrow().next_deadline().unwrap_or(Millis::MAX);
        self.member()
            .next_deadline()
            .min(slots_deadline)
            .min(queries_deadline)
    }

    pub fn has_waiting_requests(&self) -> bool {
        self.member().waiter_count() + self.slots().waiter_count() > 0
            || self.queries.borrow().next_deadline().is_some()
    }

    /// Queues the final calls of an exiting worker.
    pub fn shut_down(&self, now: Millis) {
        let mut member = self.member();
        self.slots().poll(member.client(), now);
        member.shut_down(now);
    }

    /// Polls the state machines and resolves tickets. Drain [`Self::pop_waker`] afterwards.
    pub fn poll_state_machines(&self, now: Millis) {
        let (mut member, mut tickets) = (self.member(), self.tickets.borrow_mut());
        self.slots().poll(member.client(), now);
        member.poll(now);
        while let Some((index, decision)) = member.pop_decision() {
            if let Some(((), decision)) = tickets.resolve(index, decision)
                && let Some(receipt) = decision.receipt
            {
                member.refund(receipt, now);
            }
        }
        drop((member, tickets));
        self.queries.borrow_mut().poll(now);
        self.poll_tasks();
    }

    /// Runs `task`, which belongs to no request. It may await only this fleet's tickets.
    pub(super) fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.tasks.borrow_mut().push(Box::pin(task));
        self.poll_tasks();
    }

    fn poll_tasks(&self) {
        let context = &mut Context::from_waker(Waker::noop());
        (self.tasks.borrow_mut()).retain_mut(|task| task.as_mut().poll(context).is_pending());
    }

    pub(super) fn send_query(&self, query: ScriptQuery, now: Millis) -> PendingQuery {
        (self.queries.borrow_mut()).send(self.member().client(), query, now)
    }

    pub fn pop_waker(&self) -> Option<Waker> {
        (self.slots().pop_waker())
            .or_else(|| self.tickets.borrow_mut().pop_waker())
            .or_else(|| self.queries.borrow_mut().pop_waker())
    }

    pub(super) fn send(&self, operation: Operation, request: KeyRequest, now: Millis) -> Ticket {
        self.open_ticket(|member, index| match operation {
            Operation::Take => member.take(request, index, now),
            Operation::Peek => member.peek(request, index, now),
            Operation::Reset => member.reset(request, index, now),
        })
    }

    #[inline]
    pub(super) fn open_ticket(
        &self,
        submit: impl FnOnce(&mut FleetMember, usize) -> Submission,
    ) -> Ticket {
        let (mut member, mut tickets) = (self.member(), self.tickets.borrow_mut());
        let decision = match submit(&mut member, tickets.next_index()) {
            Submission::Ready(decision) => Some(decision),
            Submission::Pending => None,
        };
        Ticket(tickets.insert((), decision))
    }

    /// Returns the decision, or registers `waker`, which is woken within `timeout=`.
    pub(super) fn poll(&self, ticket: &Ticket, waker: &Waker) -> Poll<UsageResult> {
        self.tickets.borrow_mut().poll(ticket.0, waker)
    }

    pub(super) fn decision(&self, ticket: &Ticket) -> Option<UsageResult> {
        self.tickets.borrow().decision(ticket.0)
    }

    /// Closes `ticket`, and adjusts its charge to `cost`.
    pub(super) fn settle(&self, ticket: Ticket, cost: Permits, now: Millis) {
        let removed = self.tickets.borrow_mut().remove(ticket.0);
        if let Some(receipt) = removed.and_then(|((), decision)| decision.receipt) {
            self.member().settle(receipt, cost, now);
        }
    }

    /// Adds `request.cost` to the key's usage without a decision.
    pub(super) fn charge(&self, request: KeyRequest, now: Millis) {
        self.member().charge(request, now);
    }

    /// Closes a resolved `ticket` without changing its charge.
    pub(super) fn commit(&self, ticket: Ticket) {
        self.tickets.borrow_mut().remove(ticket.0);
    }

    /// Closes `ticket` and refunds its charge, even if the reply is pending. The waker is not
    /// woken.
    pub(super) fn cancel(&self, ticket: Ticket, now: Millis) {
        self.settle(ticket, 0, now);
    }
}
