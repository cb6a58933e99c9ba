//! `BanEntry`: the state of one key's ban or override, as a last-writer-wins register.
//!
//! An entry that has ended is a tombstone. It keeps its version, so an older copy cannot return.

use crate::limiter::time::{DAY, HOUR, MINUTE, Millis, SECOND};

/// The maximum time to live of an entry.
pub const MAX_TTL: Millis = 366 * DAY;

/// The `ttl_ms` of a removal. It has also ended for a process whose cached clock lags.
pub const TOMBSTONE_TTL: i64 = -(HOUR as i64);

/// The version of a manual entry that was stored without one. It is below every time in
/// milliseconds, and above every time in seconds. `policy.lua` has the same constant.
pub(super) const MIN_MANUAL_VERSION: u64 = 1 << 32;

pub(super) const UNCERTAINTY_BITS: u32 = 20;

const MIN_RETENTION: Millis = MINUTE;

/// The clocks of a local write.
#[derive(Clone, Copy)]
pub struct WriteContext {
    /// The zone's monotonic time.
    pub now: Millis,
    /// An upper bound of the Unix time on the fleet's clock.
    pub timestamp: Millis,
    /// False in a local zone, whose entries are never dirty and need no tombstones.
    pub is_replicated: bool,
    /// A manual change is retained this long, so that it outlasts the entries of unreachable nodes.
    pub manual_retention_ms: Millis,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BanEntry {
    /// An override's limit, or the result of `Ban::to_bits`.
    pub value: u64,
    /// The time until expiry: 0 or negative once expired.
    pub ttl_ms: i64,
    pub is_automatic: bool,
    /// The greater version wins. On a tie, the copy in Redis wins.
    pub version: u64,
    /// The amount by which Redis may lower `version` to its own time. It is nonzero exactly for a
    /// manual change that Redis has not confirmed.
    pub uncertainty_ms: Millis,
    /// The time until every older version of the key has ended, and this one is not needed either.
    pub retention_ms: Millis,
    /// Redis may lack this version.
    pub is_dirty: bool,
}

impl BanEntry {
    #[inline]
    pub fn is_active(&self) -> bool {
        self.ttl_ms > 0
    }

    pub fn is_pending(&self) -> bool {
        self.uncertainty_ms > 0
    }

    pub(super) fn is_retained(&self) -> bool {
        self.retention_ms > 0 || self.is_pending()
    }

    /// Returns `self` as the local successor of `previous`.
    ///
    /// A manual change has its time in milliseconds as its version. An automatic ban has its end in
    /// seconds, so it loses to every manual change that `previous` does not include.
    pub(super) fn supersede(mut self, previous: Option<Self>, context: WriteContext) -> Self {
        let previous = previous.unwrap_or_default();
        let min_version = previous.version + 1;
        self.version = match self.is_automatic {
            true => min_version.max(context.timestamp.saturating_add_signed(self.ttl_ms) / SECOND),
            false => context
                .timestamp
                .max(min_version.max(MIN_MANUAL_VERSION) + 1),
        };
        if context.is_replicated {
            self.is_dirty = true;
            self.retention_ms = (self.retention_ms.max(previous.retention_ms)).max(MIN_RETENTION);
            if !self.is_automatic {
                self.retention_ms = self.retention_ms.max(context.manual_retention_ms);
                self.uncertainty_ms = (self.version - min_version).min((1 << UNCERTAINTY_BITS) - 1);
            }
        }
        self
    }

    /// Returns the winner of `self` and the copy in Redis. `sent_version` is set if `remote` is the
    /// reply to a write of that version.
    pub(super) fn merge(self, remote: Self, sent_version: Option<u64>) -> Self {
        let is_superseded = remote.version >= self.version || sent_version == Some(self.version);
        let winner = if is_superseded {
            remote
        } else if remote.is_automatic && !self.is_retained() {
            // Redis had dropped `self`, so the node that created `remote` could not supersede it.
            let version = self.version + 1;
            Self { version, ..remote }
        } else {
            self
        };
        Self {
            retention_ms: self.retention_ms.max(remote.retention_ms),
            is_dirty: remote.is_dirty || !is_superseded,
            ..winner
        }
    }
}
