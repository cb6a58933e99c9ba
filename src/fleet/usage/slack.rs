//! Local admission without a round trip, within the node's share of `slack=`.

use super::limit::Limit;
use super::state::KeyState;
use crate::limiter::{Decision, Millis, Permits};

/// The permits per key that one node may admit without confirmation from Redis.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct SlackBudget {
    /// The maximum number of unconfirmed permits.
    pub unconfirmed: Permits,
    /// The maximum number of unconfirmed permits that remain unsent.
    pub max_buffered: Permits,
}

impl SlackBudget {
    /// The node's share is `slack`, in basis points of `limit`, divided by `divisor`.
    #[inline]
    pub fn new(limit: &Limit, slack: u32, divisor: u64) -> Self {
        let node_slack = limit.capacity() * u64::from(slack) / (10_000 * divisor);
        match limit {
            _ if node_slack == 0 => Self::default(),
            // Buffered permits get the timestamp of the first one, so later ones expire early. One
            // third of the share covers that error.
            Limit::Window(_) => {
                let max_buffered = node_slack.div_ceil(3);
                let unconfirmed = node_slack + 1 - max_buffered;
                Self {
                    unconfirmed,
                    max_buffered,
                }
            }
            // A bucket cannot backdate permits, and a bill must be complete, so none are buffered.
            Limit::Bucket(_) | Limit::Calendar(_) => Self {
                unconfirmed: node_slack,
                max_buffered: 0,
            },
        }
    }

    /// Admits `cost` and adds it to `entry`, or returns `None` if Redis must decide.
    #[inline]
    pub fn admit(&self, entry: &mut dyn KeyState, cost: Permits, now: Millis) -> Option<Decision> {
        if entry.count_unconfirmed().saturating_add(cost) > self.unconfirmed {
            return None;
        }
        let decision = entry.decide_by_last_reply(cost, now);
        if !decision.allowed || decision.wait_ms > 0 {
            return None;
        }
        entry.add_unsent(cost, self.max_buffered, now);
        Some(decision)
    }
}
