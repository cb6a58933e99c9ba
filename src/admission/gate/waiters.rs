//! One worker's waiters in the node's queue.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::task::Waker;

use crate::admission::event_loop::{EventLoop, Process};
use crate::limiter::Millis;
use crate::limiter::queue::{
    EnqueueParams, Lane, Queue, QueueHeads, Service, ServiceId, Ticket, TimedServices, WaiterAction,
};

pub struct Waiters {
    heads: &'static QueueHeads,
    queue: RefCell<Queue<'static, ()>>,
    timed_services: RefCell<TimedServices<'static>>,
    wakers: RefCell<HashMap<Ticket, Waker>>,
    /// The waiter that is being woken because it was displaced from the queue.
    displaced_ticket: Cell<Option<Ticket>>,
}

impl Waiters {
    pub fn new(heads: &'static QueueHeads, process: Process) -> Self {
        Self {
            heads,
            queue: RefCell::new(Queue::new(heads, process.slot, process.id.into())),
            timed_services: RefCell::default(),
            wakers: RefCell::default(),
            displaced_ticket: Cell::new(None),
        }
    }

    /// Notifies the waiters for a slot in `lane`, whether a location or a gate has released it.
    #[inline]
    pub fn notify_slot_released(&self, lane: Lane, events: &dyn EventLoop) {
        if !self.is_empty() {
            self.update_queue(events, |queue, now| queue.notify_lane(lane, now));
        }
    }

    /// Wakes each waiter that may retry, and calls `wake_process` for the other workers that have
    /// such waiters. Returns the deadline for the next call.
    pub fn dispatch(&self, events: &dyn EventLoop, wake_process: impl Fn(u64)) -> Option<Millis> {
        self.timed_services
            .borrow_mut()
            .charge_due_services(events.now());
        let pop_waker = || {
            let ticket = match self.queue.borrow_mut().poll_action(events.now())? {
                WaiterAction::TryAcquire(ticket, ()) => ticket,
                WaiterAction::Displaced(ticket, ()) => {
                    self.displaced_ticket.set(Some(ticket));
                    ticket
                }
            };
            Some(self.wakers.borrow()[&ticket].clone())
        };
        while let Some(waker) = pop_waker() {
            waker.wake();
        }
        let mut queue = self.queue.borrow_mut();
        queue.drain_wakeups().for_each(wake_process);
        let next_charge_at = self.timed_services.borrow().next_deadline();
        queue
            .next_deadline()
            .into_iter()
            .chain(next_charge_at)
            .min()
    }

    /// Whether no worker of this node has a waiter.
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.heads.is_idle()
    }

    /// Returns one of `lanes` in which a new fetch would overtake a waiter.
    pub(super) fn find_contended_lane(&self, lanes: &[Lane], now: Millis) -> Option<Lane> {
        self.queue.borrow().find_contended_lane(lanes, now)
    }

    pub(super) fn is_displaced(&self, ticket: Ticket) -> bool {
        self.displaced_ticket.get() == Some(ticket)
    }

    /// Returns `None` if the queue is full.
    pub(super) fn enqueue(
        &self,
        waker: Waker,
        arrival: EnqueueParams<'static>,
        lane: Lane,
        events: &dyn EventLoop,
    ) -> Option<Ticket> {
        let ticket = (self.queue.borrow_mut()).enqueue_waiter((), arrival, lane, events.now())?;
        events.schedule_waiters();
        self.wakers.borrow_mut().insert(ticket, waker);
        Some(ticket)
    }

    /// Returns the service of an admitted waiter that has a share.
    pub(super) fn remove(
        &self,
        ticket: Ticket,
        is_admitted: bool,
        events: &dyn EventLoop,
    ) -> Option<Service<'static>> {
        self.wakers.borrow_mut().remove(&ticket);
        self.update_queue(events, |queue, now| {
            if is_admitted {
                return queue.handle_admission(ticket, now);
            }
            queue.cancel_waiter(ticket, now);
            None
        })
    }

    /// Charges the time from now until [`Self::stop_service`] to the tenant of `service`.
    pub(super) fn start_service(
        &self,
        service: Service<'static>,
        events: &dyn EventLoop,
    ) -> ServiceId {
        events.schedule_waiters();
        (self.timed_services.borrow_mut()).start(service, events.now())
    }

    pub(super) fn stop_service(&self, id: ServiceId, events: &dyn EventLoop) {
        events.schedule_waiters();
        self.timed_services.borrow_mut().stop(id, events.now());
    }

    /// Waiters are dispatched after the current event. So no request runs inside another, and a
    /// retry can reacquire the slot that it has just released.
    pub(super) fn update_queue<T>(
        &self,
        events: &dyn EventLoop,
        update: impl FnOnce(&mut Queue<'static, ()>, Millis) -> T,
    ) -> T {
        events.schedule_waiters();
        update(&mut self.queue.borrow_mut(), events.now())
    }
}
