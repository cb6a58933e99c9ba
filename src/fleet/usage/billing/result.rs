//! The part of an operation's result that is specific to a billing zone.

use super::stored::StoredPeriod;

/// The flags of `billing_row.lua`.
pub const NEW_GENERATION: u64 = 1;
pub const NEW_WRITER: u64 = 2;
pub const WAS_FOLDED: u64 = 4;
pub const REMOVED_WRITERS: u64 = 8;

/// The fields of a reply that only a billing zone has.
#[derive(Clone, Copy, Debug, Default)]
pub struct RowResult {
    pub period: StoredPeriod,
    /// The usage of all other writers.
    pub(super) remote: u64,
    pub(super) interval: u16,
    pub(super) flags: u64,
    pub(super) has_label: bool,
}

impl RowResult {
    /// Returns what a `RowCommand` has changed.
    pub fn get_changes(&self) -> u8 {
        (self.flags >> 8) as u8
    }

    /// Returns whether Redis may have lost the row's label, or never had it.
    pub fn may_lack_label(&self) -> bool {
        self.flags & NEW_WRITER != 0 && !self.has_label
    }
}
