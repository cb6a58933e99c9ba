//! The fast path of concurrency slots: one compare-and-swap per acquire or release, on an array
//! small enough to stay in the CPU cache.
//!
//! Few keys have a request in flight at once, so a key first tries one of a few hundred direct
//! words. If another key owns that word, the slots overflow into the table and are also added to
//! the word's `overflow` count. No key becomes the owner while `overflow > 0`, so a key's slots are
//! never split between its word and the table.

use super::decision::{Limiter, Probe, UsageLocation};
use super::entry::{Entry, Header, Status};
use super::key::Fingerprint;
use super::permits::{Decision, Permits, saturate_to_u32};
use super::rule::Rule;
use super::slots::{EpochCounts, Slots};
use super::time::Millis;

/// An overflow count that reaches this value is not decremented; it expires with its epoch.
const SATURATED_OVERFLOW: u32 = u8::MAX as u32;

/// An unpacked direct word, relative to one holder's epoch.
#[derive(Clone, Copy)]
struct DirectWord {
    /// The low 32 bits of the owning key's signature. The high bits select the word.
    owner: u32,
    held: EpochCounts,
    overflow: EpochCounts,
}

impl DirectWord {
    #[inline(always)]
    fn empty(epoch: Millis) -> Self {
        let zero_counts = EpochCounts::at_epoch(epoch as u32, [0, 0], epoch as u32);
        Self {
            owner: 0,
            held: zero_counts,
            overflow: zero_counts,
        }
    }

    #[inline(always)]
    fn unpack(entry: &Entry, epoch: Millis) -> Self {
        let (counts, owner_and_epoch) = (entry.header.0 as u64, (entry.header.0 >> 64) as u64);
        let stored_epoch = if counts == 0 { epoch } else { owner_and_epoch } as u32;
        let [.., latest, previous] = counts.to_le_bytes();
        Self {
            owner: (owner_and_epoch >> 32) as u32,
            held: EpochCounts::at_epoch(
                stored_epoch,
                EpochCounts::unpack_counts(counts),
                epoch as u32,
            ),
            overflow: EpochCounts::at_epoch(
                stored_epoch,
                [latest.into(), previous.into()],
                epoch as u32,
            ),
        }
    }

    #[inline(always)]
    fn pack(self) -> Header {
        let overflow = u64::from(self.overflow.latest | self.overflow.previous << 8);
        let owner_and_epoch = u64::from(self.owner) << 32 | u64::from(self.held.latest_epoch);
        Header(
            u128::from(owner_and_epoch) << 64
                | u128::from(overflow << 48 | self.held.pack_counts()),
        )
    }

    #[inline(always)]
    fn is_held_by(self, key: Fingerprint) -> bool {
        self.owner == key.signature() as u32 && self.held.total() > 0
    }

    #[inline(always)]
    fn is_available_to(self, key: Fingerprint) -> bool {
        (self.held.total() | self.overflow.total() == 0) | self.is_held_by(key)
    }

    #[inline(always)]
    fn try_add(self, key: Fingerprint, slots: Slots, cost: u32) -> (Decision, Header) {
        let ((decision, held), owner) = (slots.try_add(self.held, cost), key.signature() as u32);
        let next_state = Self {
            owner,
            held,
            ..self
        };
        (decision, next_state.pack())
    }
}

fn add_overflow(count: u32, cost: u32) -> u32 {
    count.saturating_add(cost).min(SATURATED_OVERFLOW)
}

fn subtract_overflow(count: u32, cost: u32) -> u32 {
    match count {
        SATURATED_OVERFLOW => SATURATED_OVERFLOW,
        count => count.saturating_sub(cost),
    }
}

impl<'m> Limiter<'m> {
    #[inline(always)]
    pub(super) fn acquire_slots(
        &self,
        key: Fingerprint,
        slots: Slots,
        cost: Permits,
        epoch: Millis,
    ) -> Decision {
        #[inline(always)]
        fn try_acquire_word(
            entry: Entry,
            word: DirectWord,
            key: Fingerprint,
            slots: Slots,
            cost: Permits,
        ) -> Option<Decision> {
            let (decision, next_state) = word.try_add(key, slots, saturate_to_u32(cost));
            let is_decided = word.is_available_to(key)
                && (!decision.allowed || entry.replace(next_state).is_some());
            is_decided.then_some(decision)
        }
        let decision = match self.read_direct_word(key) {
            // Fast path: all counts are 0, so most of `try_add` is constant-folded.
            Some(entry) if entry.header.0 as u64 == 0 => {
                try_acquire_word(entry, DirectWord::empty(epoch), key, slots, cost)
            }
            Some(entry) => {
                try_acquire_word(entry, DirectWord::unpack(&entry, epoch), key, slots, cost)
            }
            None => None,
        };
        decision
            .unwrap_or_else(|| self.acquire_slots_slow_path(key, &Rule::Slots(slots), cost, epoch))
    }

    #[inline(never)]
    fn acquire_slots_slow_path(
        &self,
        key: Fingerprint,
        rule: &Rule,
        cost: Permits,
        epoch: Millis,
    ) -> Decision {
        let mut probe = Probe::default();
        loop {
            self.probe_key(&mut probe, key, rule, cost, epoch);
            self.mark_refused(&probe);
            if !probe.decision.allowed || self.commit_probe(&probe, key, rule, epoch) {
                return probe.decision;
            }
        }
    }

    /// Returns true only if `key` holds no slot. It reads one word.
    #[inline(always)]
    pub fn is_known_idle(&self, key: Fingerprint) -> bool {
        (self.read_direct_word(key)).is_some_and(|entry| entry.header.0 as u64 == 0)
    }

    /// Probes the direct word of `key`. Returns false if the caller must probe the table instead.
    #[inline]
    pub(super) fn probe_direct(
        &self,
        probe: &mut Probe<'m>,
        key: Fingerprint,
        slots: Slots,
        cost: u32,
        epoch: Millis,
    ) -> bool {
        let Some(entry) = self.read_direct_word(key) else {
            return false;
        };
        let word = DirectWord::unpack(&entry, epoch);
        if !word.is_available_to(key) {
            probe.location = UsageLocation::Overflow { cost };
            return false;
        }
        (probe.decision, Header(probe.next_state)) = word.try_add(key, slots, cost);
        (probe.entry, probe.location) = (Some(entry), UsageLocation::Direct);
        true
    }

    /// Adds `cost` to the overflow count of the key's direct word, then calls `store_in_table`.
    /// Returns false, with nothing charged, if either step loses a race.
    #[inline(never)]
    pub(super) fn commit_overflow(
        &self,
        key: Fingerprint,
        cost: u32,
        epoch: Millis,
        store_in_table: impl FnOnce() -> bool,
    ) -> bool {
        let is_overflow_counted = self.modify_direct_word(key, epoch, |word| {
            let overflow = word
                .overflow
                .map_holder_count(|count| add_overflow(count, cost));
            (!word.is_available_to(key)).then_some(DirectWord { overflow, ..word })
        });
        let is_stored = is_overflow_counted && store_in_table();
        if is_overflow_counted && !is_stored {
            self.decrement_overflow(key, cost, epoch);
        }
        is_stored
    }

    /// Releases `cost` slots of a holder whose epoch is `epoch`.
    #[inline]
    pub(super) fn release_slots(&self, key: Fingerprint, cost: u32, epoch: Millis) {
        // The word usually contains exactly these slots, so try the swap without loading it first.
        let (_, expected_header) =
            DirectWord::empty(epoch).try_add(key, Slots::new(Slots::MAX_LIMIT), cost);
        let try_clear = |word| {
            Entry::with_expected(word, expected_header)
                .replace(Header::EMPTY)
                .is_some()
        };
        if !self.get_direct_word(key).is_some_and(try_clear) {
            self.release_slow_path(key, cost, epoch);
        }
    }

    #[inline(never)]
    fn release_slow_path(&self, key: Fingerprint, cost: u32, epoch: Millis) {
        let is_direct = self.modify_direct_word(key, epoch, |word| {
            let held = word.held.with_released(cost);
            word.is_held_by(key).then_some(DirectWord { held, ..word })
        });
        if is_direct {
            return;
        }
        self.modify_entry(key, |entry| {
            let counts = EpochCounts::unpack(entry.header.state(), epoch);
            entry.update(Status::Admitted, counts.with_released(cost).pack())
        });
        self.decrement_overflow(key, cost, epoch);
    }

    fn decrement_overflow(&self, key: Fingerprint, cost: u32, epoch: Millis) {
        self.modify_direct_word(key, epoch, |word| {
            let overflow = word
                .overflow
                .map_holder_count(|count| subtract_overflow(count, cost));
            Some(DirectWord { overflow, ..word })
        });
    }

    /// Moves `cost` slots of `key` from `epoch - 1` to `epoch`.
    pub(super) fn renew_slots(&self, key: Fingerprint, cost: u32, epoch: Millis) {
        let mut is_direct = false;
        self.modify_direct_word(key, epoch, |mut word| {
            is_direct = word.is_held_by(key);
            if is_direct {
                word.held = word.held.with_renewed(cost);
            } else {
                word.overflow.latest = add_overflow(word.overflow.latest, cost);
                word.overflow.previous = subtract_overflow(word.overflow.previous, cost);
            }
            Some(word)
        });
        if !is_direct {
            self.modify_entry(key, |entry| {
                let counts = EpochCounts::unpack(entry.header.state(), epoch);
                entry.update(entry.header.status(), counts.with_renewed(cost).pack())
            });
        }
    }

    /// Yields the number of slots held in each direct word.
    pub(super) fn iter_direct_slot_counts(&self, epoch: Millis) -> impl Iterator<Item = Permits> {
        let count_held = move |word| {
            DirectWord::unpack(&Entry::read(word, None), epoch)
                .held
                .total()
        };
        self.direct_words
            .iter()
            .map(move |word| count_held(word).into())
    }

    /// Retries `modify` until its result is stored. Returns false if `modify` returns `None`, or if
    /// the zone has no direct words.
    #[inline(always)]
    fn modify_direct_word(
        &self,
        key: Fingerprint,
        epoch: Millis,
        mut modify: impl FnMut(DirectWord) -> Option<DirectWord>,
    ) -> bool {
        while let Some(entry) = self.read_direct_word(key)
            && let Some(next_state) = modify(DirectWord::unpack(&entry, epoch))
        {
            if entry.replace(next_state.pack()).is_some() {
                return true;
            }
        }
        false
    }
}
