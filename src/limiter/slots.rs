//! The concurrency limit: counts requests in flight.
//!
//! A slot is counted in its holder's epoch, which is passed as `now`, and only the latest two
//! epochs are counted. Running holders renew their slots into each new epoch (see
//! [`super::Holder`]), so the slots of a killed holder expire.

use super::algorithm::{Algorithm, EvictionWeight};
use super::entry::{Entry, State};
use super::permits::{Decision, Permits, saturate_to_u32};
use super::time::{Millis, SECOND};

/// The end of a request in flight is unknown, so a refusal reports the minimum `Retry-After`.
const RETRY_AFTER: Millis = SECOND;

const COUNT_BITS: u32 = 24;
const COUNT_MASK: u32 = (1 << COUNT_BITS) - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slots {
    limit: u32,
}

/// Slot counts per epoch, relative to one holder's epoch.
#[derive(Clone, Copy)]
pub(super) struct EpochCounts {
    pub latest_epoch: u32,
    /// The slots in `latest_epoch`. `previous` counts those in `latest_epoch - 1`.
    pub latest: u32,
    pub previous: u32,
    /// Whether the holder's epoch is older than `latest_epoch`.
    is_behind: bool,
}

impl EpochCounts {
    /// Converts counts from `stored_epoch` to `epoch`, dropping those older than `epoch - 1`.
    #[inline(always)]
    pub fn at_epoch(stored_epoch: u32, [latest, previous]: [u32; 2], epoch: u32) -> Self {
        let (latest_epoch, latest, previous, is_behind) =
            match epoch.wrapping_sub(stored_epoch) as i32 {
                0 => (stored_epoch, latest, previous, false),
                ..0 => (stored_epoch, latest, previous, true),
                1 => (epoch, 0, latest, false),
                2.. => (epoch, 0, 0, false),
            };
        Self {
            latest_epoch,
            latest,
            previous,
            is_behind,
        }
    }

    #[inline]
    pub fn unpack(state: State, epoch: Millis) -> Self {
        let counts = Self::unpack_counts((state >> 32) as u64);
        let stored_epoch = if counts == [0, 0] { epoch } else { state as _ };
        Self::at_epoch(stored_epoch as u32, counts, epoch as u32)
    }

    #[inline]
    pub fn pack(self) -> State {
        State::from(self.latest_epoch) | State::from(self.pack_counts()) << 32
    }

    /// Extracts `[latest, previous]` from the low 48 bits of `word`.
    #[inline(always)]
    pub fn unpack_counts(word: u64) -> [u32; 2] {
        [
            word as u32 & COUNT_MASK,
            (word >> COUNT_BITS) as u32 & COUNT_MASK,
        ]
    }

    #[inline(always)]
    pub fn pack_counts(self) -> u64 {
        u64::from(self.latest) | u64::from(self.previous) << COUNT_BITS
    }

    #[inline(always)]
    pub fn total(self) -> u32 {
        self.latest + self.previous
    }

    /// Applies `update_count` to the count of the holder's epoch.
    #[inline(always)]
    pub fn map_holder_count(mut self, update_count: impl FnOnce(u32) -> u32) -> Self {
        match self.is_behind {
            true => self.previous = update_count(self.previous),
            false => self.latest = update_count(self.latest),
        }
        self
    }

    #[inline(always)]
    pub fn with_released(self, cost: u32) -> Self {
        self.map_holder_count(|count| count.saturating_sub(cost))
    }

    /// Moves up to `cost` slots from `previous` to `latest`.
    pub fn with_renewed(self, cost: u32) -> Self {
        let renewed_count = cost.min(self.previous);
        Self {
            latest: self.latest + renewed_count,
            previous: self.previous - renewed_count,
            ..self
        }
    }
}

impl Slots {
    pub const MAX_LIMIT: u32 = 10_000_000;

    #[inline]
    pub fn new(limit: u32) -> Self {
        Self {
            limit: limit.min(Self::MAX_LIMIT),
        }
    }

    #[inline]
    pub fn limit(&self) -> u32 {
        self.limit
    }

    /// Returns the decision for a key that holds no slot.
    #[inline(always)]
    pub fn decide_when_idle(self, cost: Permits) -> Decision {
        (self.try_add(EpochCounts::unpack(0, 0), saturate_to_u32(cost))).0
    }

    #[inline(always)]
    pub(super) fn try_add(self, counts: EpochCounts, cost: u32) -> (Decision, EpochCounts) {
        let (limit, held) = (self.limit.into(), Permits::from(counts.total()));
        let usage = held + Permits::from(cost);
        if usage > limit {
            return (
                Decision::refuse(limit, held, cost.into(), RETRY_AFTER),
                counts,
            );
        }
        let decision = Decision::allow(limit, usage, RETRY_AFTER);
        (decision, counts.map_holder_count(|count| count + cost))
    }
}

impl Algorithm for Slots {
    #[inline(always)]
    fn decide(
        &self,
        entry: Option<&Entry>,
        cost: Permits,
        epoch: Millis,
    ) -> Option<(Decision, State)> {
        let state = entry.map_or(0, |entry| entry.header.state());
        let (decision, counts) =
            self.try_add(EpochCounts::unpack(state, epoch), saturate_to_u32(cost));
        Some((decision, counts.pack()))
    }

    /// Every key has age 0, because slots have no timestamp.
    #[inline]
    fn compute_weight(&self, state: State, epoch: Millis, _: u64) -> EvictionWeight {
        EvictionWeight::new(EpochCounts::unpack(state, epoch).total().into(), 0)
    }
}
