//! Samples the decisions that one process adds to `TopKeys`.
//!
//! At a low request rate every decision is sampled. At a high rate 1 in 64 is sampled, with weight
//! 64, so that most decisions only decrement a counter.

use std::cell::Cell;

use crate::limiter::key::GOLDEN_RATIO;
use crate::limiter::time::{Millis, SECOND};

/// `weight = min(1 + decision_count / DECISIONS_PER_STEP, MAX_WEIGHT)`.
const DECISIONS_PER_STEP: u32 = 512;
const MAX_WEIGHT: u32 = 64;

#[derive(Clone, Copy, Debug)]
pub struct Sample {
    /// The number of decisions that this sample represents.
    pub(super) weight: u32,
    pub(super) random: u32,
}

/// The sampling state of one process.
#[derive(Default)]
pub struct Sampler {
    skip_count: Cell<u32>,
    second_end: Cell<Millis>,
    weight: Cell<u32>,
    /// The estimated number of decisions in the current second.
    decision_count: Cell<u32>,
    rng_state: Cell<u64>,
}

impl Sampler {
    #[inline(always)]
    pub fn sample(&self, now: Millis) -> Option<Sample> {
        let skip_count = self.skip_count.get();
        if skip_count > 0 && now < self.second_end.get() {
            self.skip_count.set(skip_count - 1);
            return None;
        }
        Some(self.take_sample(now))
    }

    #[inline(never)]
    fn take_sample(&self, now: Millis) -> Sample {
        if now >= self.second_end.get() {
            self.second_end.set(now + SECOND);
            self.decision_count.set(0);
            self.weight.set(1);
        }
        self.decision_count
            .set(self.decision_count.get().saturating_add(self.weight.get()));
        let next_weight = (1 + self.decision_count.get() / DECISIONS_PER_STEP).min(MAX_WEIGHT);
        let random = self.next_random(now);
        // A fixed interval would always sample the same one of several round-robin clients.
        self.skip_count
            .set((random >> 32) as u32 % (2 * next_weight - 1));
        Sample {
            weight: self.weight.replace(next_weight),
            random: random as u32,
        }
    }

    /// Returns a pseudorandom number: a counter and `now`, mixed by a folded multiplication.
    fn next_random(&self, now: Millis) -> u64 {
        let state = self.rng_state.get().wrapping_add(GOLDEN_RATIO);
        self.rng_state.set(state);
        let product = u128::from(state) * u128::from(state.rotate_left(32) ^ now ^ GOLDEN_RATIO);
        product as u64 ^ (product >> 64) as u64
    }
}
