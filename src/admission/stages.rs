//! The optional stages of a check's lifecycle.

use std::ops::BitOr;

/// The stages that a zone's backend and hooks need. A decision skips all others with one test.
#[derive(Clone, Copy, Default)]
pub struct Stages(u8);

impl Stages {
    pub const NONE: Self = Self(0);
    /// `Backend::request` and `Backend::poll`.
    pub const ROUND_TRIP: Self = Self(1);
    /// `Backend::release`.
    pub const RELEASE: Self = Self(1 << 1);
    /// `Hook::adjust_rule`.
    pub const ADJUST_RULE: Self = Self(1 << 2);
    /// `Hook::on_admission`.
    pub const ADMISSION: Self = Self(1 << 3);
    /// `Hook::get_refusal_probe` and `Hook::on_refusal`.
    pub const REFUSAL: Self = Self(1 << 4);
    /// `Hook::on_final_cost` and `Hook::on_reset`.
    pub const FINAL_COST: Self = Self(1 << 5);

    #[inline(always)]
    pub fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

impl BitOr for Stages {
    type Output = Self;

    #[inline(always)]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}
