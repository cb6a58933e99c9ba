//! Permit counts, and a zone's decision for one request.

use super::time::Millis;

/// A number of permits: a cost, a limit or a usage.
pub type Permits = u64;

/// One zone's decision for one request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Decision {
    pub allowed: bool,
    /// The number of permits that a key with no usage may acquire at once.
    pub limit: Permits,
    /// The number of permits still available after this request.
    pub remaining: Permits,
    /// The time until `remaining` next increases. Equal to `wait_ms` for a refusal.
    pub reset_ms: Millis,
    /// For a refusal, the time until the same request would be allowed. Otherwise, the delay to
    /// apply.
    pub wait_ms: Millis,
    /// The excess that `limit_req` logs, in thousandths of a request.
    pub excess: u64,
}

/// Permits of one key that expire at the same time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    pub permits: Permits,
    /// The time until these permits expire in a quota zone. 0 in a rate zone.
    pub ttl_ms: Millis,
}

impl Decision {
    /// Creates a refusal for a request with `usage + cost > limit`.
    #[inline]
    pub fn refuse(limit: Permits, usage: Permits, cost: Permits, wait_ms: Millis) -> Self {
        Self {
            allowed: false,
            limit,
            remaining: limit.saturating_sub(usage),
            reset_ms: wait_ms,
            wait_ms,
            excess: (usage.saturating_add(cost) - limit).saturating_mul(1000),
        }
    }

    /// Creates an admission without delay. `usage` includes the request's cost.
    #[inline]
    pub fn allow(limit: Permits, usage: Permits, reset_ms: Millis) -> Self {
        Self {
            allowed: true,
            limit,
            remaining: limit - usage,
            reset_ms,
            wait_ms: 0,
            excess: 0,
        }
    }
}

/// Converts `permits` to the `u32` that windows, buckets and slots use. It saturates at `u32::MAX`,
/// which exceeds all their limits.
#[inline(always)]
pub fn saturate_to_u32(permits: Permits) -> u32 {
    permits.try_into().unwrap_or(u32::MAX)
}
