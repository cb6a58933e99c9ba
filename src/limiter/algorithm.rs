//! The interface that the algorithms of all rule kinds implement.

use super::entry::{Entry, State};
use super::permits::{Decision, Permits};
use super::time::Millis;

/// The algorithm of one kind of rule.
pub trait Algorithm {
    /// Returns the decision for `cost` permits, and the state to store when it is committed.
    /// Returns `None` if `entry` changed while it was read.
    fn decide(
        &self,
        entry: Option<&Entry>,
        cost: Permits,
        now: Millis,
    ) -> Option<(Decision, State)>;

    /// The common admission case of [`Self::decide`], without calls that would spill registers. It
    /// may return `None` for any request, and must for a refusal.
    #[inline(always)]
    fn try_fast_path(
        &self,
        entry: &Entry,
        cost: Permits,
        now: Millis,
    ) -> Option<(Decision, State)> {
        self.decide(Some(entry), cost, now)
            .filter(|(decision, _)| decision.allowed)
    }

    /// Returns the time and the position of the charge that produced `state`, for a [`Reservation`].
    #[inline(always)]
    fn locate_charge(&self, _state: State, now: Millis) -> (Millis, u64) {
        (now, 0)
    }

    /// Builds the reservation for `permits`, whose charge produced `state`.
    #[inline(always)]
    fn build_reservation(
        &self,
        state: State,
        permits: Permits,
        reset_count: u64,
        now: Millis,
    ) -> Reservation {
        let (charged_at, position) = self.locate_charge(state, now);
        Reservation {
            permits,
            charged_at,
            position,
            reset_count,
        }
    }

    /// Ranks `state` for eviction. The key that owns `state` may have a different plan than `self`.
    fn compute_weight(&self, state: State, now: Millis, generation: u64) -> EvictionWeight;

    /// Returns the state to store for a key that is inserted in the table's current generation.
    fn prepare_insertion(&self, state: State, _generation: u64) -> State {
        state
    }
}

/// The eviction weight of a key: the usage that evicting it would discard, and its age.
#[derive(Clone, Copy)]
pub struct EvictionWeight {
    /// `None` if the key has expired. A key with `Some(0)` is kept while free ways remain.
    pub usage: Option<Permits>,
    /// Increases with the time since the key's last use. All keys of a zone use the same unit.
    pub age: u64,
}

impl EvictionWeight {
    #[inline]
    pub fn new(usage: Permits, age: u64) -> Self {
        Self {
            usage: (usage > 0).then_some(usage),
            age,
        }
    }

    #[inline]
    pub fn is_live(self) -> bool {
        self.usage.is_some_and(|usage| usage > 0)
    }
}

/// Charged permits, with the data that a refund needs to distinguish them from other requests'
/// permits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reservation {
    pub permits: Permits,
    pub(super) charged_at: Millis,
    /// The bucket level after the charge, or the end of the calendar period. 0 if unknown.
    pub(super) position: u64,
    /// The zone's reset count at the time of the charge. `u64::MAX` if unknown.
    pub(super) reset_count: u64,
}

impl Reservation {
    /// Creates a reservation for which only `charged_at` is known.
    pub fn from_charge_time(permits: Permits, charged_at: Millis) -> Self {
        Self {
            permits,
            charged_at,
            position: 0,
            reset_count: u64::MAX,
        }
    }
}
