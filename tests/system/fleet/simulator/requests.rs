//! Quota and rate requests on `Simulator::key`.

use origin_limit::fleet::{
    Digest, KeyRequest, Member, RowCommand, StoredRow, Submission, Usage, UsageResult,
};
use origin_limit::limiter::{Millis, Permits, Rule};

use super::{SECRET, Simulator};

#[derive(Clone, Copy, Debug)]
pub struct RequestInfo {
    pub node: usize,
    pub digest: Digest,
    pub cost: Permits,
    pub at: Millis,
}

#[derive(Clone, Copy, Debug)]
pub struct CompletedRequest {
    pub request: RequestInfo,
    /// The time of the decision.
    pub at: Millis,
    pub result: UsageResult,
}

impl<'m> Simulator<'m> {
    pub fn with_member<R>(
        &mut self,
        node: usize,
        action: impl FnOnce(&mut Member<'m, RequestInfo>, Millis) -> R,
    ) -> R {
        let workers = self.worker_indices(node);
        self.with_worker(
            workers.start + self.worker_offset % workers.len(),
            |worker, now| action(&mut worker.member, now),
        )
    }

    /// Submits a request without waiting. Its decision is appended to `completed`.
    pub fn send_request(&mut self, node: usize, rule: &Rule, cost: Permits) {
        self.submit(node, rule, cost, Usage::take);
    }

    pub fn decide(&mut self, node: usize, rule: &Rule, cost: Permits) -> UsageResult {
        self.submit_and_wait(node, rule, cost, Usage::take)
    }

    pub fn peek(&mut self, node: usize, rule: &Rule) -> UsageResult {
        self.submit_and_wait(node, rule, 0, Usage::peek)
    }

    /// Returns the usage that a lookup on `node` reports.
    pub fn get_usage(&mut self, node: usize, rule: &Rule) -> Permits {
        let decision = self.peek(node, rule).decision;
        decision.limit - decision.remaining + decision.excess / 1000 * u64::from(!decision.allowed)
    }

    pub fn reset(&mut self, node: usize, rule: &Rule) -> UsageResult {
        self.submit_and_wait(node, rule, 0, Usage::reset)
    }

    pub fn settle(&mut self, node: usize, result: UsageResult, cost: Permits) {
        let receipt = result.receipt.expect("the result has a charge");
        self.with_member(node, |member, now| member.settle(receipt, cost, now));
    }

    pub fn charge(&mut self, node: usize, rule: &Rule, cost: Permits) {
        self.submit(node, rule, cost, |usage, request, _, now| {
            usage.charge(request, now);
            Submission::Pending
        });
    }

    pub fn update_row(&mut self, node: usize, rule: &Rule, command: RowCommand) -> UsageResult {
        self.submit_and_wait(node, rule, 0, |usage, request, info, now| {
            usage.update_row(request, command, info, now)
        })
    }

    pub fn get_digest(&self) -> Digest {
        self.prefix.digest(self.key.as_bytes())
    }

    /// Returns the names of the key and its companion in Redis.
    pub fn get_key_names(&self) -> [String; 2] {
        let [mut name, mut companion] = [Vec::new(), Vec::new()];
        self.prefix.write_name(self.get_digest(), &mut name);
        self.prefix
            .write_companion_name(self.get_digest(), &mut companion);
        [name, companion].map(|name| String::from_utf8(name).unwrap())
    }

    pub fn get_stored_row(&mut self) -> Option<StoredRow> {
        let [sum, row] = self.get_key_names().map(|name| self.redis.get_value(&name));
        StoredRow::decode(sum.as_deref(), row.as_deref())
    }

    pub fn evict_key(&mut self) {
        let command = format!("DEL {}", self.get_key_names().join(" "));
        self.redis.query::<()>(&command);
    }

    /// Runs until every request has a decision.
    pub fn finish_requests(&mut self) {
        self.run_until(self.now);
        while (self.workers.iter().flatten()).any(|worker| worker.member.waiter_count() > 0) {
            self.run_for(1);
        }
    }

    pub fn admission_times(&self) -> Vec<Millis> {
        let admitted = self
            .completed
            .iter()
            .filter(|completed| completed.result.decision.allowed);
        admitted.map(|completed| completed.at).collect()
    }

    pub(super) fn complete_request(&mut self, request: RequestInfo, result: UsageResult) {
        let at = self.now;
        self.completed.push(CompletedRequest {
            request,
            at,
            result,
        });
    }

    fn submit(
        &mut self,
        node: usize,
        rule: &Rule,
        cost: Permits,
        operation: impl FnOnce(
            &mut Usage<'m, RequestInfo>,
            KeyRequest,
            RequestInfo,
            Millis,
        ) -> Submission,
    ) {
        let (key, at) = (self.key.as_bytes(), self.now);
        let (digest, fingerprint) = (self.prefix.digest(key), SECRET.compute_fingerprint(key));
        let request = KeyRequest {
            zone: 0,
            digest,
            fingerprint,
            rule,
            cost,
        };
        let info = RequestInfo {
            node,
            digest,
            cost,
            at,
        };
        let answer = self.with_member(node, |member, now| operation(member, request, info, now));
        if let Submission::Ready(decision) = answer {
            self.complete_request(info, decision);
        }
    }

    fn submit_and_wait(
        &mut self,
        node: usize,
        rule: &Rule,
        cost: Permits,
        operation: impl FnOnce(
            &mut Usage<'m, RequestInfo>,
            KeyRequest,
            RequestInfo,
            Millis,
        ) -> Submission,
    ) -> UsageResult {
        self.submit(node, rule, cost, operation);
        self.finish_requests();
        self.completed
            .pop()
            .expect("the request has completed")
            .result
    }
}
