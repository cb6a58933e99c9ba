//! Charges a quota or a rate and returns a `Reservation`, in one step or in two.
//!
//! `decision` is an out parameter, because copying it would cost a tenth of the operation.

use std::sync::atomic::Ordering::SeqCst;

use super::algorithm::{Algorithm, Reservation};
use super::atomics::AtomicU128;
use super::decision::{Limiter, Probe};
use super::entry::{Entry, Header, REBATCH, State, Status};
use super::key::Fingerprint;
use super::permits::{Decision, Permits};
use super::rule::{Rule, with_algorithm};
use super::time::Millis;

/// An admission that is computed but not stored, so that other zones can be checked first.
pub struct PreparedUpdate<'m> {
    pub(super) word: &'m AtomicU128,
    pub(super) expected: u128,
    pub(super) replacement: u128,
    pub(super) reservation: Reservation,
}

impl<'m> PreparedUpdate<'m> {
    #[inline(always)]
    fn from_entry(entry: &Entry<'m>, next_state: State, reservation: Reservation) -> Self {
        Self {
            word: entry.word,
            expected: entry.header.0,
            replacement: Header::new(entry.header.signature(), Status::Admitted, next_state).0,
            reservation,
        }
    }

    /// Stores the admission. Returns `None` if another process has modified the key's usage.
    #[inline(always)]
    pub fn commit(&self) -> Option<Reservation> {
        (self.word)
            .compare_exchange(self.expected, self.replacement, SeqCst, SeqCst)
            .ok()?;
        Some(self.reservation)
    }
}

/// A key's entry as it was loaded. An operation that finds it out of date looks the key up again.
#[derive(Clone, Copy)]
pub struct Lookup<'m> {
    entry: Option<Entry<'m>>,
    reset_count: u64,
}

impl<'m> Lookup<'m> {
    /// Computes the common admission: an existing key whose state changes with one
    /// compare-and-swap. Returns `None`, and leaves `decision` unchanged, in every other case.
    #[inline(always)]
    pub fn try_fast_path(
        &self,
        algorithm: &impl Algorithm,
        cost: Permits,
        now: Millis,
        decision: &mut Decision,
    ) -> Option<PreparedUpdate<'m>> {
        let entry = (self.entry).filter(|entry| entry.header.status() == Status::Admitted)?;
        let next_state;
        (*decision, next_state) = algorithm.try_fast_path(&entry, cost, now)?;
        let reservation = algorithm.build_reservation(next_state, cost, self.reset_count, now);
        Some(PreparedUpdate::from_entry(&entry, next_state, reservation))
    }
}

impl<'m> Limiter<'m> {
    #[inline(always)]
    pub fn look_up(&self, key: Fingerprint) -> Lookup<'m> {
        Lookup {
            reset_count: self.table.counters.resets.count(),
            entry: self.table.find(key),
        }
    }

    /// Decides a request without charging it. Returns `None` for a refusal, and for an admission
    /// that needs more than one compare-and-swap, which `reserve_permits` must then charge.
    #[inline(always)]
    pub fn prepare_update(
        &self,
        (key, lookup): (Fingerprint, &Lookup<'m>),
        algorithm: &impl Algorithm,
        cost: Permits,
        now: Millis,
        decision: &mut Decision,
    ) -> Option<PreparedUpdate<'m>> {
        let mut probe = Probe {
            entry: lookup.entry,
            ..Probe::default()
        };
        self.decide_probe(&mut probe, key, algorithm, cost, now);
        self.mark_refused(&probe);
        *decision = probe.decision;
        let next_state = probe.next_state;
        let entry = (probe.entry).filter(|_| decision.allowed && next_state < REBATCH)?;
        let reservation = algorithm.build_reservation(next_state, cost, lookup.reset_count, now);
        Some(PreparedUpdate::from_entry(&entry, next_state, reservation))
    }

    /// Decides a request and charges it. Returns `None` for a refusal.
    #[inline]
    pub fn reserve_permits(
        &self,
        key: Fingerprint,
        rule: &Rule,
        cost: Permits,
        now: Millis,
        decision: &mut Decision,
    ) -> Option<Reservation> {
        let key = (key, &self.look_up(key));
        with_algorithm!(rule, algorithm => {
            self.reserve_after_lookup(key, (rule, algorithm), cost, now, decision)
        })
    }

    /// Like [`Self::reserve_permits`], for the result of [`Self::look_up`]. It retries after a lost
    /// race.
    #[inline(always)]
    pub fn reserve_after_lookup(
        &self,
        (key, lookup): (Fingerprint, &Lookup<'m>),
        (rule, algorithm): (&Rule, &impl Algorithm),
        cost: Permits,
        now: Millis,
        decision: &mut Decision,
    ) -> Option<Reservation> {
        let mut entry = lookup.entry;
        loop {
            if let Some((new_decision, state)) = algorithm.decide(entry.as_ref(), cost, now) {
                *decision = new_decision;
                if !new_decision.allowed {
                    entry.inspect(|entry| entry.mark_refused(state));
                    return None;
                }
                if self.store_state(entry.as_ref(), state, key, rule, now) {
                    return Some(algorithm.build_reservation(state, cost, lookup.reset_count, now));
                }
            }
            entry = self.table.find_again(key);
        }
    }
}
