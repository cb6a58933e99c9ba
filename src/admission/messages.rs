//! `meter=messages`: admits the messages of one long-lived connection.
//!
//! The messages that arrive together are decided as one batch. A refused batch is halved until one
//! message is left, so the result equals that of one decision per message.

use std::cell::Cell;
use std::ptr;
use std::rc::Rc;
use std::task::{Poll, Waker, ready};

use super::cause::Cause;
use super::check::Check;
use super::check_state::{DryRun, Source};
use super::event_loop::{EventLoop, Requester};
use super::fleet::Operation;
use super::outcome::{Outcome, Status};
use super::transaction::Admission;
use crate::limiter::{Millis, Permits, Rule};
use crate::metrics::Counter;

/// The permits of a rate that a key's paused connections may reserve beyond its burst. They resume
/// in the order of their reservations. Further connections retry.
const MAX_RESERVED_PERMITS: u32 = 1024;

/// One zone's limit on the messages of a connection.
#[derive(Clone)]
pub struct MessageLimit {
    /// An undecided check with the cost of one message.
    pub template: Check,
    /// The key's plan is `unlimited`, so it skips the zone while it has no ban or override.
    pub is_unlimited: bool,
    /// The sum of the connection's charges, shared by all clones.
    pub charged_cost: Rc<Cell<Permits>>,
}

/// The limits of one transaction. A message passes the stages in order.
struct LimitStage {
    limits: Vec<MessageLimit>,
    admission: Admission,
    /// The messages that have passed this stage, but not yet all stages.
    admitted_count: u64,
    /// The size of the batch that waits for Redis, or 0.
    submitted_count: u64,
    max_batch_size: u64,
    /// The end time of a pause, and the number of messages that are admitted at that time.
    pause: Option<(Millis, u64)>,
    /// A rate has refused the next message before.
    has_waited: bool,
}

pub struct MessageMeter {
    /// Only the first can be enforced. The others are dry runs.
    stages: Vec<LimitStage>,
    /// The outcome with the greatest status so far, unless all messages passed.
    outcome: Option<Outcome>,
}

impl MessageMeter {
    pub fn new(mut limits: Vec<MessageLimit>) -> Self {
        limits.sort_by_key(|limit| limit.template.dry_run);
        let is_same_transaction = |first: &MessageLimit, second: &MessageLimit| {
            let dry_run = first.template.dry_run;
            dry_run == second.template.dry_run && dry_run != DryRun::Explicit
        };
        let stages = limits.chunk_by(is_same_transaction).map(LimitStage::new);
        Self {
            stages: stages.collect(),
            outcome: None,
        }
    }

    /// Returns how many of the `waiting_count` unadmitted messages are admitted now. For the
    /// others, call it again when `waker` is woken or at [`Self::get_resume_time`].
    pub fn admit(
        &mut self,
        waiting_count: u64,
        waker: &Waker,
        requester: &dyn Requester,
        events: &dyn EventLoop,
    ) -> u64 {
        let mut passed_count = if self.is_rejected() { 0 } else { waiting_count };
        for (index, stage) in self.stages.iter_mut().enumerate() {
            while stage.admitted_count < passed_count
                && (index > 0 || !is_rejection(self.outcome))
                && let Poll::Ready(outcome) =
                    stage.poll_batch(passed_count, waker, requester, events)
            {
                if outcome.map(|new| new.status) > self.outcome.map(|old| old.status) {
                    self.outcome = outcome;
                }
            }
            passed_count = stage.admitted_count;
        }
        (self.stages.iter_mut()).for_each(|stage| stage.admitted_count -= passed_count);
        passed_count
    }

    /// Rejects the connection if an enforced zone has banned its key. It charges nothing.
    #[inline]
    pub fn enforce_bans(&mut self, requester: &dyn Requester, events: &dyn EventLoop) {
        let mut templates = self
            .stages
            .iter()
            .take(1)
            .flat_map(|stage| &stage.limits)
            .map(|limit| &limit.template);
        if let Some(template) =
            templates.find(|check| !check.is_dry_run() && check.is_banned(events))
            && !self.is_rejected()
        {
            let mut check = template.clone();
            check.apply_policy(Operation::Take, events);
            if check.is_refused() {
                check.count(Counter::Rejected, requester, events);
                self.outcome = Some(Outcome::from_checks(&[check]));
                self.finish(events);
            }
        }
    }

    /// Whether a quota or a ban has refused a message, and all earlier messages have been returned
    /// by [`Self::admit`]. The connection must then close.
    #[inline]
    pub fn is_rejected(&self) -> bool {
        is_rejection(self.outcome) && self.stages.iter().all(|stage| stage.admitted_count == 0)
    }

    #[inline]
    pub fn outcome(&self) -> Option<&Outcome> {
        self.outcome.as_ref()
    }

    pub fn get_resume_time(&self) -> Option<Millis> {
        (self.stages.iter().filter_map(|stage| Some(stage.pause?.0))).min()
    }

    /// Cancels unanswered calls. The waker is not called afterwards.
    pub fn finish(&mut self, events: &dyn EventLoop) {
        (self.stages.drain(..)).for_each(|mut stage| stage.admission.finish(events));
    }
}

impl Check {
    #[inline]
    pub fn is_banned(&self, events: &dyn EventLoop) -> bool {
        self.zone.may_have_restrictions(events)
            && self.zone.get_restrictions(self.id, events).ban.is_some()
    }
}

impl MessageLimit {
    fn is_skipped(&self, events: &dyn EventLoop) -> bool {
        self.is_unlimited && !self.template.zone.is_restricted(self.template.id, events)
    }
}

impl LimitStage {
    fn new(limits: &[MessageLimit]) -> Self {
        Self {
            limits: limits.to_vec(),
            admission: Admission::default(),
            admitted_count: 0,
            submitted_count: 0,
            max_batch_size: u64::MAX,
            pause: None,
            has_waited: false,
        }
    }

    /// Decides one batch of the `available_count - admitted_count` waiting messages, or ends a
    /// pause. The outcome is `None` unless a message is delayed or refused.
    fn poll_batch(
        &mut self,
        available_count: u64,
        waker: &Waker,
        requester: &dyn Requester,
        events: &dyn EventLoop,
    ) -> Poll<Option<Outcome>> {
        if let Some((resume_time, reserved_count)) = self.pause {
            if events.now() < resume_time {
                return Poll::Pending;
            }
            (self.pause, self.admitted_count) = (None, self.admitted_count + reserved_count);
            return Poll::Ready(None);
        }
        if self.submitted_count == 0 {
            if self.limits.iter().all(|limit| limit.is_skipped(events)) {
                self.admitted_count = available_count;
                return Poll::Ready(None);
            }
            self.submit_batch(available_count - self.admitted_count, events);
        }
        ready!(self.admission.poll(waker, events));
        let batch_size = std::mem::take(&mut self.submitted_count);
        let outcome = self.apply_decision(batch_size, requester, events);
        self.admission.finish(events);
        Poll::Ready(outcome)
    }

    fn submit_batch(&mut self, waiting_count: u64, events: &dyn EventLoop) {
        let get_max_size = |check: &Check| get_undelayed_permits(&check.rule) / check.cost.max(1);
        let templates = (self.limits.iter())
            .filter(|limit| !limit.is_skipped(events))
            .map(|limit| &limit.template);
        let batch_size = (templates.clone().map(get_max_size))
            .fold(waiting_count.min(self.max_batch_size), Ord::min)
            .max(1);
        for template in templates {
            let mut check = template.clone();
            check.cost *= batch_size;
            if let Rule::Bucket(bucket) = check.rule
                && !check.is_dry_run()
            {
                // Only a single message is delayed, so that messages resume evenly spaced.
                let threshold = bucket.delay_threshold();
                let burst = match batch_size {
                    1 => bucket.burst() + MAX_RESERVED_PERMITS,
                    _ => threshold,
                };
                check.rule = Rule::Bucket(bucket.with_burst(burst, Some(threshold)));
            }
            self.admission.add(check, events);
        }
        self.admission.submit(events);
        self.submitted_count = batch_size;
    }

    fn apply_decision(
        &mut self,
        batch_size: u64,
        requester: &dyn Requester,
        events: &dyn EventLoop,
    ) -> Option<Outcome> {
        let checks = self.admission.last_transaction();
        let mut refused_checks = checks.iter().filter(|check| check.is_refused()).peekable();
        if refused_checks.peek().is_some() {
            self.max_batch_size = (batch_size / 2).max(1);
            if batch_size > 1 {
                return None;
            }
            if refused_checks.all(is_pausing_refusal) {
                let wait_ms = Outcome::from_checks(checks).wait_ms.max(1);
                (self.pause, self.has_waited) = (Some((events.now() + wait_ms, 0)), true);
                return None;
            }
        }
        let has_waited = std::mem::take(&mut self.has_waited);
        let status = self.admission.count(has_waited, requester, events);
        let checks = self.admission.last_transaction();
        for check in checks {
            let is_same_zone = |limit: &&MessageLimit| ptr::eq(limit.template.zone, check.zone);
            if let Some(limit) = self.limits.iter().find(is_same_zone)
                && check.is_charged()
            {
                (limit.charged_cost).update(|cost| cost.saturating_add(check.cost));
            }
            // `count` has counted the batch as one message.
            let row = check.zone.get_counter_row(events);
            row.add(check.tier, Counter::Allowed, batch_size - 1);
            if check.source == Source::Fallback {
                row.add(check.tier, Counter::Fallback, batch_size - 1);
            }
        }
        let outcome = (status != Status::Passed).then(|| Outcome::from_checks(checks));
        match outcome.map(|outcome| (outcome.status, outcome.wait_ms)) {
            None => {
                self.admitted_count += batch_size;
                self.max_batch_size = self.max_batch_size.max(2 * batch_size);
            }
            Some((Status::Delayed, wait_ms)) => {
                self.pause = Some((events.now() + wait_ms, batch_size));
            }
            Some((Status::Rejected, _)) => {}
            Some(_) => self.admitted_count += batch_size,
        }
        outcome
    }
}

fn is_rejection(outcome: Option<Outcome>) -> bool {
    outcome.is_some_and(|outcome| outcome.status == Status::Rejected)
}

fn is_pausing_refusal(check: &Check) -> bool {
    matches!(check.rule, Rule::Bucket(_)) && check.cause == Cause::OverLimit && !check.is_dry_run()
}

/// Returns the maximum cost that `rule` admits at once without a delay.
fn get_undelayed_permits(rule: &Rule) -> u64 {
    match rule {
        Rule::Bucket(bucket) => u64::from(bucket.delay_threshold()) + 1,
        _ => rule.capacity(),
    }
}
