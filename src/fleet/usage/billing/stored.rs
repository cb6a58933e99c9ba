//! Decodes a customer's row as Redis stores it. `billing_row.lua` describes the layout.

use crate::limiter::billing::Plan;
use crate::limiter::{MINUTE, Millis, Permits};

pub const HEADER_SIZE: usize = 52;
const SUM_SIZE: usize = 24;
const WRITER_SIZE: usize = 26;
const CREDIT_ID_SIZE: usize = 6;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StoredPeriod {
    /// 0 if only release 0.2 has written the key.
    pub start: Millis,
    pub end: Millis,
    pub plan: Plan,
    pub credit: Permits,
    pub used: Permits,
    /// The anchor of the key's last request, or 0.
    pub anchor: u8,
    pub is_hidden: bool,
    pub(in crate::fleet) created_at: Millis,
    pub(in crate::fleet) generation: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredRow {
    pub label: String,
    /// The newest period, which may have ended, and the one before it.
    pub periods: [Option<StoredPeriod>; 2],
}

/// Reads a little-endian integer of `size` bytes at `offset`. Bytes past the end are 0.
#[inline(always)]
fn read_integer(bytes: &[u8], offset: usize, size: usize) -> u64 {
    let mut word = [0; 8];
    if let Some(field) = bytes.get(offset..offset + size) {
        word[..size].copy_from_slice(field);
    }
    u64::from_le_bytes(word)
}

impl StoredPeriod {
    /// `header` may also be the value of a sum key, which has only the first fields.
    #[inline]
    pub(super) fn decode(header: &[u8]) -> Self {
        let read = |offset, size| read_integer(header, offset, size);
        Self {
            created_at: read(0, 6),
            end: read(6, 6).next_multiple_of(MINUTE),
            used: read(12, 6),
            generation: read(18, 6) << 16 | read(24, 2),
            credit: read(26, 6),
            plan: Plan::decode(read(32, 6)),
            anchor: read(38, 1) as u8,
            is_hidden: read(39, 1) != 0,
            start: read(42, 4) * MINUTE,
        }
    }
}

/// Removes a period from the start of `row`, and returns it with its label.
fn split_period<'r>(row: &mut &'r [u8]) -> Option<(StoredPeriod, &'r [u8])> {
    let header = row.split_off(..HEADER_SIZE)?;
    let read_size = |offset, size| read_integer(header, offset, size) as usize;
    row.split_off(..read_size(40, 2) * WRITER_SIZE + read_size(49, 2) * CREDIT_ID_SIZE)?;
    Some((
        StoredPeriod::decode(header),
        row.split_off(..read_size(51, 1))?,
    ))
}

impl StoredRow {
    /// Decodes the values of a customer's sum key and row key, of which either may be missing.
    pub fn decode(sum: Option<&[u8]>, row: Option<&[u8]>) -> Option<Self> {
        let mut row = row.unwrap_or_default();
        let (newest, label) = split_period(&mut row).unzip();
        let previous = newest.and_then(|_| split_period(&mut row)).unzip().0;
        let sum = sum
            .filter(|sum| sum.len() == SUM_SIZE)
            .map(StoredPeriod::decode);
        // Release 0.2 changes only the sum.
        let periods = match (sum, newest) {
            (Some(sum), Some(newest)) if sum.end > newest.end + MINUTE => {
                let start = newest.end;
                [Some(StoredPeriod { start, ..sum }), Some(newest)]
            }
            (Some(StoredPeriod { used, .. }), Some(newest)) => {
                [Some(StoredPeriod { used, ..newest }), previous]
            }
            _ => [Some(newest.or(sum)?), previous],
        };
        let label = String::from_utf8_lossy(label.unwrap_or_default()).into_owned();
        Some(Self { label, periods })
    }
}
