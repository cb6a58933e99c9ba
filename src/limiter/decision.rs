//! `Limiter`: looks up a key in a zone's table, and decides and charges a request under a rule.

use super::algorithm::Algorithm;
use super::atomics::AtomicU128;
use super::entry::{Entry, Header, REBATCH, State, Status};
use super::key::{Fingerprint, Secret};
use super::permits::{Decision, Permits, saturate_to_u32};
use super::rule::{Rule, with_algorithm};
use super::table::Table;
use super::time::Millis;

/// The per-key usage of one zone. Any number of processes may use it concurrently, provided that
/// all their rules have the same `Kind`.
///
/// `now` is the holder's epoch for `Rule::Slots`, and any monotonic
/// clock otherwise.
#[derive(Clone, Copy)]
pub struct Limiter<'m> {
    secret: Secret,
    pub(super) table: Table<'m>,
    /// A small array, possibly empty, that is indexed directly by fingerprint. Concurrency zones
    /// store slot counts in it (see `direct`), and windows store partial refunds (see
    /// `window::settle`).
    pub(super) direct_words: &'m [AtomicU128],
}

/// An uncommitted decision, so that a transaction can check several zones before it charges any.
#[derive(Clone, Copy, Default)]
pub struct Probe<'m> {
    pub decision: Decision,
    pub(super) entry: Option<Entry<'m>>,
    pub(super) next_state: State,
    pub(super) location: UsageLocation,
}

/// Where the usage of a probed key is stored.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum UsageLocation {
    #[default]
    Table,
    /// In the key's direct word. `Probe::next_state` is then the word's entire new value.
    Direct,
    /// In the table. `cost` is also added to the overflow count of the key's direct word.
    Overflow { cost: u32 },
}

impl<'m> Limiter<'m> {
    pub fn new(secret: Secret, table: Table<'m>, direct_words: &'m [AtomicU128]) -> Self {
        Self {
            secret,
            table,
            direct_words,
        }
    }

    pub fn secret(&self) -> Secret {
        self.secret
    }

    #[inline]
    pub fn compute_fingerprint(&self, key: &[u8]) -> Fingerprint {
        self.secret.compute_fingerprint(key)
    }

    /// Decides a request of `cost` permits for `key`, and charges `cost` if it is allowed.
    #[inline(always)]
    pub fn acquire_permits(
        &self,
        key: Fingerprint,
        rule: &Rule,
        cost: Permits,
        now: Millis,
    ) -> Decision {
        match rule {
            Rule::Slots(slots) => self.acquire_slots(key, *slots, cost, now),
            Rule::Window(_) | Rule::Bucket(_) | Rule::Calendar(_) => {
                let mut decision = Decision::default();
                self.reserve_permits(key, rule, cost, now, &mut decision);
                decision
            }
        }
    }

    /// Returns the decision of `acquire_permits` without charging. A `cost` of 0 reports the key's
    /// current quota.
    pub fn peek_decision(
        &self,
        key: Fingerprint,
        rule: &Rule,
        cost: Permits,
        now: Millis,
    ) -> Decision {
        let mut probe = Probe::default();
        self.probe_key(&mut probe, key, rule, cost, now);
        probe.decision
    }

    /// Prefetches the cache lines of `key`. This helps only if other work precedes the decision.
    #[inline(always)]
    pub fn prefetch(&self, key: Fingerprint) {
        self.table.prefetch(key);
    }

    /// Writes an uncommitted decision to `probe`. It is an out parameter because copying a `Probe`
    /// costs 10% of a decision.
    #[inline(always)]
    pub fn probe_key(
        &self,
        probe: &mut Probe<'m>,
        key: Fingerprint,
        rule: &Rule,
        cost: Permits,
        now: Millis,
    ) {
        probe.location = UsageLocation::Table;
        if let Rule::Slots(slots) = rule
            && self.probe_direct(probe, key, *slots, saturate_to_u32(cost), now)
        {
            return;
        }
        with_algorithm!(rule, algorithm => self.probe_table(probe, key, algorithm, cost, now));
    }

    #[inline(never)]
    fn probe_table(
        &self,
        probe: &mut Probe<'m>,
        key: Fingerprint,
        algorithm: &impl Algorithm,
        cost: Permits,
        now: Millis,
    ) {
        probe.entry = self.table.find(key);
        self.decide_probe(probe, key, algorithm, cost, now);
    }

    /// Decides on `probe.entry`, which it loads again if it has changed meanwhile.
    #[inline(always)]
    pub(super) fn decide_probe(
        &self,
        probe: &mut Probe<'m>,
        key: Fingerprint,
        algorithm: &impl Algorithm,
        cost: Permits,
        now: Millis,
    ) {
        (probe.decision, probe.next_state) = loop {
            match algorithm.decide(probe.entry.as_ref(), cost, now) {
                Some(decision) => break decision,
                None => probe.entry = self.table.find_again(key),
            }
        };
    }

    /// Charges an allowed `probe`. Returns false if another process modified the entry first; the
    /// caller must then probe `key` again.
    #[inline(always)]
    pub fn commit_probe(
        &self,
        probe: &Probe<'m>,
        key: Fingerprint,
        rule: &Rule,
        now: Millis,
    ) -> bool {
        match (probe.location, &probe.entry) {
            (UsageLocation::Direct, Some(word)) => word.replace(Header(probe.next_state)).is_some(),
            (UsageLocation::Overflow { cost }, entry) => {
                self.commit_overflow(key, cost, now, || {
                    self.store_state(entry.as_ref(), probe.next_state, key, rule, now)
                })
            }
            (UsageLocation::Table | UsageLocation::Direct, entry) => {
                self.store_state(entry.as_ref(), probe.next_state, key, rule, now)
            }
        }
    }

    /// Stores `next_state` for `key`. Returns false if `entry` has changed since it was read, or if
    /// `next_state` is a rebatch request.
    #[inline(always)]
    pub(super) fn store_state(
        &self,
        entry: Option<&Entry<'m>>,
        next_state: State,
        key: Fingerprint,
        rule: &Rule,
        now: Millis,
    ) -> bool {
        match entry {
            Some(entry) if next_state >= REBATCH => {
                if let Rule::Window(window) = rule {
                    window.rebatch(entry, next_state, now);
                }
                false
            }
            Some(entry) => entry.update(Status::Admitted, next_state).is_some(),
            None => self
                .insert_key(key, (Status::Admitted, next_state), rule, now)
                .is_ok(),
        }
    }

    /// Inserts `key` into the table. Returns `Ok(None)` without inserting if `state` has no usage.
    #[inline(never)]
    pub(super) fn insert_key(
        &self,
        key: Fingerprint,
        (status, state): (Status, State),
        rule: &Rule,
        now: Millis,
    ) -> Result<Option<Entry<'m>>, ConcurrentModification> {
        let generation = self.table.generation();
        with_algorithm!(rule, algorithm => {
            let compute_weight = |state| algorithm.compute_weight(state, now, generation);
            if compute_weight(state).usage.is_none() {
                return Ok(None);
            }
            let state = algorithm.prepare_insertion(state, generation);
            self.table.insert(key, (status, state), now, compute_weight).map(Some).ok_or(ConcurrentModification)
        })
    }

    /// Sets `Status::Refused` on the entry of a refused `probe`, so that other keys with equal
    /// usage are evicted first.
    pub fn mark_refused(&self, probe: &Probe<'m>) {
        if let Some(entry) = probe.entry
            && !probe.decision.allowed
            && probe.location != UsageLocation::Direct
        {
            entry.mark_refused(probe.next_state);
        }
    }

    /// Deletes the usage of `key` in a quota or rate zone.
    pub fn reset_usage(&self, key: Fingerprint) {
        self.modify_entry(key, |entry| entry.replace(Header::EMPTY));
        self.table.counters.resets.add(key);
    }

    /// Retries `try_swap` until it succeeds or `key` is no longer in the table.
    #[inline]
    pub(super) fn modify_entry(
        &self,
        key: Fingerprint,
        mut try_swap: impl FnMut(&Entry<'m>) -> Option<Entry<'m>>,
    ) {
        while self
            .table
            .find(key)
            .is_some_and(|entry| try_swap(&entry).is_none())
        {}
    }

    #[inline(always)]
    pub(super) fn read_direct_word(&self, key: Fingerprint) -> Option<Entry<'m>> {
        Some(Entry::read(self.get_direct_word(key)?, None))
    }

    #[inline(always)]
    pub(super) fn get_direct_word(&self, key: Fingerprint) -> Option<&'m AtomicU128> {
        self.direct_words.get(key.to_index(self.direct_words.len()))
    }
}

/// Another process modified the table between the lookup and the insertion.
pub(super) struct ConcurrentModification;
