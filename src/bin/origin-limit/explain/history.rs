//! One client's refusals, merged into a bounded number of intervals.

use std::collections::BTreeMap;

use origin_limit::limiter::{MINUTE, Millis};
use origin_limit::reason::Reason;

use crate::log::{DecisionField, LoggedDecision};

/// The maximum number of distinct (zone, reason, status) tuples.
const MAX_CAUSE_COUNT: usize = 256;
/// Above this count, the bucket length of a cause doubles.
const MAX_BUCKET_COUNT: usize = 1024;
const MAX_ZONE_LENGTH: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RefusalEffect {
    Refused,
    Stale,
    DryRun,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cause {
    pub zone: String,
    /// `None` if the log does not have the reason.
    pub reason: Option<Reason>,
    pub effect: RefusalEffect,
}

/// Requests with the same cause. `used` and `limit` are those of the last.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Interval {
    pub first_time: Millis,
    pub last_time: Millis,
    pub request_count: u64,
    pub used: Option<u64>,
    pub limit: Option<u64>,
}

impl Interval {
    fn merge(&mut self, other: Self) {
        let latest = std::cmp::max_by_key(*self, other, |interval| {
            (interval.last_time, interval.used, interval.limit)
        });
        *self = Self {
            first_time: self.first_time.min(other.first_time),
            request_count: self.request_count + other.request_count,
            ..latest
        };
    }
}

/// The requests of one cause, in buckets of equal length. The result does not depend on their order.
struct Timeline {
    bucket_length: Millis,
    /// Keyed by `time / bucket_length`.
    buckets: BTreeMap<u64, Interval>,
}

impl Timeline {
    fn new() -> Self {
        Self {
            bucket_length: MINUTE,
            buckets: BTreeMap::new(),
        }
    }

    fn add(&mut self, interval: Interval) {
        self.insert(interval);
        while self.buckets.len() > MAX_BUCKET_COUNT {
            self.bucket_length *= 2;
            (std::mem::take(&mut self.buckets).into_values())
                .for_each(|bucket| self.insert(bucket));
        }
    }

    fn insert(&mut self, interval: Interval) {
        (self.buckets.entry(interval.first_time / self.bucket_length))
            .and_modify(|bucket| bucket.merge(interval))
            .or_insert(interval);
    }

    /// Joins the buckets that are at most `bucket_length` apart.
    fn into_intervals(self) -> Vec<Interval> {
        let mut intervals: Vec<Interval> = Vec::new();
        for bucket in self.buckets.into_values() {
            match intervals.last_mut() {
                Some(last) if bucket.first_time - last.last_time <= self.bucket_length => {
                    last.merge(bucket)
                }
                _ => intervals.push(bucket),
            }
        }
        intervals
    }
}

#[derive(Default)]
pub struct History {
    pub request_count: u64,
    /// Excludes dry runs and stale copies.
    pub refusal_count: u64,
    /// The requests whose cause is beyond [`MAX_CAUSE_COUNT`].
    pub omitted_count: u64,
    timelines: BTreeMap<Cause, Timeline>,
}

impl History {
    pub fn add_request(&mut self, time: Millis, decision: &LoggedDecision) {
        self.request_count += 1;
        let reason = Reason::from_name(&decision[DecisionField::Reason]);
        let effect = match &decision[DecisionField::Status] {
            b"REJECTED" => RefusalEffect::Refused,
            b"REJECTED_DRY_RUN" => RefusalEffect::DryRun,
            b"STALE" => RefusalEffect::Stale,
            b"" if reason.is_some() => RefusalEffect::Refused,
            _ => return,
        };
        self.refusal_count += u64::from(effect == RefusalEffect::Refused);
        let zone = &decision[DecisionField::Zone];
        let zone = String::from_utf8_lossy(&zone[..zone.len().min(MAX_ZONE_LENGTH)]).into_owned();
        let cause = Cause {
            zone,
            reason,
            effect,
        };
        if self.timelines.len() == MAX_CAUSE_COUNT && !self.timelines.contains_key(&cause) {
            self.omitted_count += 1;
            return;
        }
        let parse_number = |field| str::from_utf8(&decision[field]).ok()?.parse().ok();
        (self.timelines.entry(cause).or_insert_with(Timeline::new)).add(Interval {
            first_time: time,
            last_time: time,
            request_count: 1,
            used: parse_number(DecisionField::Used),
            limit: parse_number(DecisionField::Limit),
        });
    }

    /// Returns the intervals of all causes, in the order of their start.
    pub fn into_intervals(self) -> Vec<(Cause, Interval)> {
        let mut intervals =
            Vec::from_iter(self.timelines.into_iter().flat_map(|(cause, timeline)| {
                (timeline.into_intervals().into_iter())
                    .map(move |interval| (cause.clone(), interval))
            }));
        intervals.sort_by_key(|(_, interval)| interval.first_time);
        intervals
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bounds_buckets_and_ignores_order() {
        let mut rng = fastrand::Rng::with_seed(24);
        let mut times = Vec::from_iter((0..5000).map(|_| rng.u64(..1_000_000 * MINUTE)));
        let build_intervals = |times: &[Millis]| {
            let mut timeline = Timeline::new();
            for &time in times {
                timeline.add(Interval {
                    first_time: time,
                    last_time: time,
                    request_count: 1,
                    used: Some(time),
                    limit: None,
                });
                assert!(timeline.buckets.len() <= MAX_BUCKET_COUNT);
            }
            timeline.into_intervals()
        };
        let intervals = build_intervals(&times);
        times.sort();
        assert_eq!(build_intervals(&times), intervals);
        let mut remaining_times = &times[..];
        for interval in intervals {
            let covered = remaining_times
                .split_off(..interval.request_count as usize)
                .unwrap();
            assert_eq!(
                (covered[0], covered.last().copied()),
                (interval.first_time, interval.used)
            );
        }
        assert!(remaining_times.is_empty());
    }
}
