//! Parses `bandwidth=`, and the parameters of an `origin_limit` on such a zone.

use std::ops::RangeInclusive;

use super::{ConfigError, Param, ParsedValue, values};
use crate::limiter::pacing::Bandwidth;

const BANDWIDTH_RANGE: RangeInclusive<u64> = 1..=Bandwidth::MAX_BYTES_PER_SECOND;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Direction {
    #[default]
    Download,
    Upload,
}

/// The resolved parameters of an `origin_limit` on a `bandwidth=` zone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PacingSpec {
    pub direction: Direction,
    /// In a zone with plans, it has the default plan.
    pub bandwidth: Bandwidth,
}

impl Direction {
    pub(super) fn parse(direction: Param) -> Result<Self, ConfigError> {
        direction.parse_choice(&[("download", Self::Download), ("upload", Self::Upload)])
    }
}

/// Parses `bandwidth=` or its `default=` into bytes per second.
pub(super) fn parse_bytes_per_second(param: Param) -> Result<u64, ConfigError> {
    values::parse_size(param.value)
        .filter(|size| BANDWIDTH_RANGE.contains(size))
        .ok_or_else(|| {
            param.create_invalid_value_error("bytes a second from 1 to 100g, such as 500k")
        })
}

/// Returns `default` with the plan in `text`, or `None` for `unlimited`. Text that is empty or not
/// a bandwidth selects `default`.
pub fn parse_bandwidth_plan(default: Bandwidth, text: &[u8]) -> ParsedValue<Option<Bandwidth>> {
    let text = text.trim_ascii();
    let size = str::from_utf8(text).ok().and_then(values::parse_size);
    let (value, is_valid) = match size.filter(|&size| size > 0) {
        Some(size) => (
            Some(default.with_bytes_per_second(size)),
            BANDWIDTH_RANGE.contains(&size),
        ),
        None if text.eq_ignore_ascii_case(b"unlimited") => (None, true),
        None => (Some(default), text.is_empty()),
    };
    ParsedValue { value, is_valid }
}
