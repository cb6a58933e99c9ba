//! Charges the slot time of one worker's fetches while they run.
//!
//! A fetch that outlasts its prepayment is charged at growing intervals, so its tenant cannot take
//! further slots in the meantime. Shared memory holds no count of running fetches, which a killed
//! worker would leak.

use std::collections::BTreeSet;

use slab::Slab;

use super::shares::Service;
use crate::limiter::{Millis, SECOND};

/// The bounds of the interval between two charges, which is half of the fetch's duration so far.
const MIN_INTERVAL_MS: Millis = 20;
const MAX_INTERVAL_MS: Millis = SECOND;

/// Identifies a running fetch until [`TimedServices::stop`].
pub struct ServiceId(usize);

struct TimedService<'a> {
    service: Service<'a>,
    started_at: Millis,
    next_charge_at: Millis,
}

#[derive(Default)]
pub struct TimedServices<'a> {
    services: Slab<TimedService<'a>>,
    /// `(next_charge_at, index in services)`.
    timers: BTreeSet<(Millis, usize)>,
}

impl<'a> TimedServices<'a> {
    pub fn start(&mut self, service: Service<'a>, now: Millis) -> ServiceId {
        let next_charge_at = now + service.get_accounted_amount() + MIN_INTERVAL_MS;
        let index = self.services.insert(TimedService {
            service,
            started_at: now,
            next_charge_at,
        });
        self.timers.insert((next_charge_at, index));
        ServiceId(index)
    }

    /// Settles the fetch's duration.
    pub fn stop(&mut self, ServiceId(index): ServiceId, now: Millis) {
        let timed = self.services.remove(index);
        self.timers.remove(&(timed.next_charge_at, index));
        timed.service.settle(now - timed.started_at, now);
    }

    /// Charges each fetch whose timer has expired at `now` for its duration so far.
    pub fn charge_due_services(&mut self, now: Millis) {
        while let Some(&(_, index)) = self.timers.first().filter(|(deadline, _)| *deadline <= now) {
            let timed = &mut self.services[index];
            let duration_ms = now - timed.started_at;
            timed.service.charge_up_to(duration_ms, now);
            timed.next_charge_at = now + (duration_ms / 2).clamp(MIN_INTERVAL_MS, MAX_INTERVAL_MS);
            self.timers.pop_first();
            self.timers.insert((timed.next_charge_at, index));
        }
    }

    /// The deadline for the next call of [`Self::charge_due_services`].
    pub fn next_deadline(&self) -> Option<Millis> {
        self.timers.first().map(|(deadline, _)| *deadline)
    }
}
