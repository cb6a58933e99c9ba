//! A per-worker cache of rejections, which keeps a flood from reaching Redis.
//!
//! An admission, refund or reset on another node makes an entry stale. The TTL therefore starts at
//! 0, and increases only with consecutive rejections.

use smallvec::SmallVec;

use super::limit::Limit;
use crate::fleet::key::KeyMap;
use crate::limiter::{Decision, Fingerprint, Millis, Permits};

const MAX_KEYS: usize = 100_000;
const MAX_COSTS_PER_KEY: usize = 4;

/// The TTL of a rejection, indexed by the number of consecutive rejections before it.
const REJECTION_CACHE_TTLS: [Millis; 5] = [0, 0, 0, 250, 1000];

/// A streak of rejections ends this long after its last entry has expired.
const STREAK_TIMEOUT: Millis = 250;

#[derive(Clone, Copy)]
pub(super) struct Rejection {
    pub limit: Limit,
    pub cost: Permits,
    pub decision: Decision,
    /// Redis decided between `sent_at` and `answered_at`.
    pub sent_at: Millis,
    pub answered_at: Millis,
}

struct CacheEntry {
    rejection: Rejection,
    streak_index: usize,
    expires_at: Millis,
}

pub(super) struct RejectionCache {
    keys: KeyMap<SmallVec<CacheEntry, 1>>,
    first_streak_index: usize,
}

impl RejectionCache {
    /// If `is_exact` is false, a key's first rejection is cached too.
    pub fn new(is_exact: bool) -> Self {
        Self {
            keys: KeyMap::default(),
            first_streak_index: if is_exact {
                0
            } else {
                REJECTION_CACHE_TTLS.len() - 2
            },
        }
    }

    #[inline]
    pub fn get(
        &self,
        key: Fingerprint,
        limit: &Limit,
        cost: Permits,
        now: Millis,
    ) -> Option<Decision> {
        let is_match = |cached: &&CacheEntry| {
            cached.rejection.cost == cost
                && cached.rejection.limit == *limit
                && now < cached.expires_at
        };
        let rejection = &self.keys.get(&key)?.iter().find(is_match)?.rejection;
        let retry_at = rejection.answered_at + rejection.decision.wait_ms;
        let wait_ms = retry_at.saturating_sub(now).max(1);
        Some(Decision {
            wait_ms,
            reset_ms: wait_ms,
            ..rejection.decision
        })
    }

    /// The TTL starts at `sent_at`, and the retry time at `answered_at`. An entry thus never
    /// outlasts the rejection, and a client that waits for the retry time is admitted.
    pub fn insert(&mut self, key: Fingerprint, rejection: Rejection) {
        if self.keys.len() >= MAX_KEYS && !self.keys.contains_key(&key) {
            return;
        }
        let cached = self.keys.entry(key).or_default();
        let same_cost = (cached.iter()).position(|cached| cached.rejection.cost == rejection.cost);
        let streak_index = same_cost
            .map(|index| cached.remove(index))
            .filter(|previous| rejection.sent_at < previous.expires_at + STREAK_TIMEOUT)
            .map_or(self.first_streak_index, |previous| {
                previous.streak_index + 1
            })
            .min(REJECTION_CACHE_TTLS.len() - 1);
        if cached.len() == MAX_COSTS_PER_KEY {
            cached.remove(0);
        }
        let ttl =
            REJECTION_CACHE_TTLS[streak_index].min(rejection.decision.wait_ms.saturating_sub(1));
        cached.push(CacheEntry {
            rejection,
            streak_index,
            expires_at: rejection.sent_at + ttl,
        });
    }

    pub fn remove(&mut self, key: Fingerprint) {
        self.keys.remove(&key);
    }

    pub fn clear(&mut self) {
        self.keys.clear();
    }

    pub fn remove_expired(&mut self, now: Millis) {
        self.keys.retain(|_, cached| {
            cached
                .iter()
                .any(|item| now < item.expires_at + STREAK_TIMEOUT)
        });
    }
}
