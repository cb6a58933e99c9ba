//! Local decisions while Redis is unavailable.

use super::limit::Limit;
use super::state::{FallbackUsage, KeyState};
use crate::fleet::membership::NodeRank;
use crate::limiter::{Bucket, DAY, Decision, Millis, Permits, SECOND, saturate_to_u32};

/// The maximum retry time of a rejection by the node's share, which ends with the outage.
const MAX_SHARE_WAIT: Millis = 5 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fallback {
    /// This node's share of the limit.
    Auto,
    /// A per-node rate. `requests` is its numerator in the configuration.
    Rate {
        rate: Bucket,
        requests: u32,
        burst: Option<u32>,
    },
    Allow,
    Deny,
}

#[derive(Clone, Copy)]
pub(super) struct FallbackDecision {
    pub decision: Decision,
    /// True if the node's share rejected the request, although the key may be below its limit.
    pub is_share: bool,
    /// The permits that were added to the key's usage. A full bucket takes less than the cost.
    pub charged_permits: Permits,
    /// The level of the fallback bucket after an admission.
    level: u64,
}

impl Fallback {
    /// Decides a request, and adds `cost` to `entry` if it is allowed.
    pub(super) fn take(
        &self,
        entry: &mut dyn KeyState,
        node_rank: NodeRank,
        cost: Permits,
        now: Millis,
    ) -> FallbackDecision {
        let mut result = self.peek(entry, node_rank, cost, now);
        if result.decision.allowed && cost > 0 {
            let permits = match entry.limit() {
                Limit::Window(_) | Limit::Calendar(_) => cost,
                // Capped at the bucket's capacity, so that the key is not blocked after the outage.
                limit @ Limit::Bucket(_) => {
                    let level = entry.get_local_batches(now).level(&limit, now);
                    cost.min(
                        limit
                            .capacity()
                            .saturating_sub(level.div_ceil(limit.unit())),
                    )
                }
            };
            entry.add_unsent(permits, 0, now);
            result.charged_permits = permits;
            let usage = entry.fallback_mut();
            usage.permits = usage.permits.saturating_add(permits);
            (usage.level, usage.at) = (result.level, now);
        }
        result
    }

    /// Like [`Self::take`], but charges nothing. With a `cost` of 0, it reports the known usage.
    pub(super) fn peek(
        &self,
        entry: &mut dyn KeyState,
        node_rank: NodeRank,
        cost: Permits,
        now: Millis,
    ) -> FallbackDecision {
        let (limit, known) = (entry.limit(), entry.decide_by_known_usage(cost, now));
        let from_usage = |decision| FallbackDecision {
            decision,
            is_share: false,
            charged_permits: 0,
            level: 0,
        };
        let (share, level) = match *self {
            _ if cost == 0 => return from_usage(known),
            Self::Allow => {
                return from_usage(Decision {
                    allowed: true,
                    remaining: known.remaining * u64::from(known.allowed),
                    reset_ms: SECOND,
                    limit: known.limit,
                    ..Decision::default()
                });
            }
            Self::Deny => (Decision::refuse(0, 0, cost, SECOND), 0),
            Self::Auto if !known.allowed => return from_usage(known),
            Self::Auto => decide_by_share(entry, node_rank, cost, now),
            // With an explicit rate, only usage that Redis has confirmed can reject earlier.
            Self::Rate { .. } if entry.is_exhausted(cost, now) => return from_usage(known),
            Self::Rate {
                rate,
                requests,
                burst,
            } => decide_by_bucket(
                entry.fallback_mut(),
                build_fallback_bucket(&limit, rate, requests, burst),
                cost,
                now,
            ),
        };
        let max_wait_ms = if share.allowed {
            Millis::MAX
        } else {
            MAX_SHARE_WAIT
        };
        let known_remaining = (*self == Self::Auto).then_some(known.remaining);
        // Report the configured limit, and the permits remaining on this node.
        let decision = Decision {
            limit: known.limit,
            remaining: share.remaining.min(known_remaining.unwrap_or(known.limit)),
            reset_ms: share.reset_ms.min(max_wait_ms),
            wait_ms: share.wait_ms.min(max_wait_ms),
            ..share
        };
        FallbackDecision {
            decision,
            is_share: !share.allowed,
            charged_permits: 0,
            level,
        }
    }
}

/// Applies share = limit / nodes + baseline, where baseline is this node's usage before the outage.
/// Each term sums to about one limit over the fleet. The first serves load-balanced clients, and
/// the second serves sticky clients.
fn decide_by_share(
    entry: &mut dyn KeyState,
    node_rank: NodeRank,
    cost: Permits,
    now: Millis,
) -> (Decision, u64) {
    let (limit, local) = (entry.limit(), entry.get_local_batches(now));
    let (capacity, usage) = (entry.get_capacity(), entry.fallback_mut());
    if usage.baseline.is_none() {
        // The baseline excludes permits that the fallback admitted, in any outage.
        usage.baseline = Some(local.total().saturating_sub(usage.permits));
        (usage.level, usage.at) = match limit {
            Limit::Window(_) | Limit::Calendar(_) => (0, usage.at),
            Limit::Bucket(_) if usage.permits > 0 => (usage.level, usage.at),
            Limit::Bucket(_) => (local.level(&limit, now), now),
        };
    }
    let (usage, baseline) = (*usage, usage.baseline.unwrap_or(0));
    match limit {
        Limit::Window(_) | Limit::Calendar(_) => {
            let mut share = compute_equal_share(capacity, node_rank) + baseline;
            let used = local.total();
            if usage.permits == 0 {
                share = share.max(used + cost);
            }
            let at = local.get_admission_time((used + cost).saturating_sub(share).max(1));
            let expiry_ms = entry.get_expiry_time(at.unwrap_or(now)).saturating_sub(now);
            match used + cost <= share {
                true => (Decision::allow(share, used + cost, expiry_ms), 0),
                false => (Decision::refuse(share, used, cost, expiry_ms), 0),
            }
        }
        Limit::Bucket(bucket) => {
            let full_rate_permits =
                bucket.daily_rate() as f64 * limit.retention() as f64 / DAY as f64;
            let fraction = 1.0 / node_rank.nodes as f64 + baseline as f64 / full_rate_permits;
            let mut share = scale_bucket(&bucket, fraction.min(1.0));
            if usage.permits == 0 && u64::from(share.burst()) + 1 < cost {
                share = share.with_burst(saturate_to_u32(cost - 1), None);
            }
            decide_by_bucket(&usage, share, cost, now)
        }
    }
}

fn compute_equal_share(limit: Permits, NodeRank { nodes, rank }: NodeRank) -> Permits {
    let rounded_up = limit.div_ceil(nodes);
    let can_round_up = rounded_up * nodes <= (limit * 13).div_ceil(10);
    match can_round_up {
        true => rounded_up,
        false => (limit + rank % nodes) / nodes,
    }
}

fn decide_by_bucket(
    usage: &FallbackUsage,
    bucket: Bucket,
    cost: Permits,
    now: Millis,
) -> (Decision, u64) {
    let leaked = Limit::Bucket(bucket).leak(now.saturating_sub(usage.at));
    let level = usage.level.saturating_sub(leaked);
    let after = level + u64::from(saturate_to_u32(cost)) * Bucket::UNITS_PER_REQUEST;
    (bucket.decide_at_level(level, saturate_to_u32(cost)), after)
}

/// Returns the bucket for `fallback=RATE`, with a default burst if `burst` is `None`.
fn build_fallback_bucket(limit: &Limit, rate: Bucket, requests: u32, burst: Option<u32>) -> Bucket {
    match limit {
        Limit::Window(_) | Limit::Calendar(_) => {
            rate.with_burst(burst.unwrap_or(requests.saturating_sub(1)), None)
        }
        Limit::Bucket(full) => {
            let scaled = scale_bucket(
                full,
                (rate.daily_rate() as f64 / full.daily_rate() as f64).min(1.0),
            );
            let delay_after =
                (full.delay_threshold() < full.burst()).then_some(scaled.delay_threshold());
            rate.with_burst(burst.unwrap_or(scaled.burst()), delay_after)
        }
    }
}

fn scale_bucket(bucket: &Bucket, fraction: f64) -> Bucket {
    let scale = |burst: u32| ((f64::from(burst + 1) * fraction).round() as u32).saturating_sub(1);
    bucket
        .with_daily_rate(((bucket.daily_rate() as f64 * fraction) as u64).max(1))
        .with_burst(scale(bucket.burst()), Some(scale(bucket.delay_threshold())))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fleet::usage::entry::{Batch, LedgerEntry};
    use crate::limiter::{MINUTE, Window};

    #[test]
    fn equal_shares_sum_to_at_most_130_percent() {
        for limit in [1_u64, 2, 7, 10, 100, 1000, 99_999] {
            for nodes in 1..=300 {
                let shares =
                    (0..nodes).map(|rank| compute_equal_share(limit, NodeRank { nodes, rank }));
                let total: Permits = shares.sum();
                let bounds = limit..=(limit * 13).div_ceil(10);
                assert!(bounds.contains(&total), "{total} of {limit} on {nodes}");
            }
        }
    }

    #[test]
    fn adds_baseline_to_share_up_to_limit() {
        for (prior_usage, expected_admitted) in [(0, 34), (50, 34), (90, 10)] {
            let mut entry = LedgerEntry::new(Limit::Window(Window::new(100, MINUTE)));
            let (at, permits) = (DAY, prior_usage);
            entry.confirmed.add(Batch { at, permits });
            let node_rank = NodeRank { nodes: 3, rank: 0 };
            let mut take = || Fallback::Auto.take(&mut entry, node_rank, 1, DAY + 1);
            assert_eq!(
                (0..200).filter(|_| take().decision.allowed).count(),
                expected_admitted
            );
            let rejection = take();
            let wait_ms = if prior_usage < 90 {
                5 * SECOND
            } else {
                MINUTE - 1
            };
            assert_eq!(
                (rejection.is_share, rejection.decision.wait_ms),
                (prior_usage < 90, wait_ms)
            );
        }
    }
}
