//! Composes one worker's client and the state machines that use it.

use std::ops::{Deref, DerefMut};
use std::rc::Rc;

use super::client::{Client, Source};
use super::evictions::EvictionMonitor;
use super::health::Health;
use super::heartbeat::Heartbeat;
use super::membership::Membership;
use super::message::Event;
use super::policy::{Policy, PolicyKey, PolicyZone};
use super::usage::{ReconcileScope, SharedZone, Submission, Usage, UsageResult};
use crate::limiter::{Decision, Millis};

/// Dereferences to [`Usage`], which decides requests. `T` is the caller's ticket for a request.
///
/// After any other method, and at [`Self::next_deadline`], call [`Self::poll`]. Then drain
/// [`Self::pop_decision`], [`Client::pop_call`] and [`Client::pop_notice`].
pub struct Member<'m, T> {
    client: Rc<Client<'m>>,
    usage: Usage<'m, T>,
    policy: Policy<'m, T>,
    heartbeat: Heartbeat<'m>,
    eviction_monitor: EvictionMonitor,
    has_billing_zone: bool,
}

impl<'m, T> Member<'m, T> {
    /// `prefix` and `timeout` are the parameters of `origin_limit_redis`.
    pub fn new(
        zones: Vec<SharedZone<'m>>,
        health: &'m Health,
        membership: &'m Membership,
        prefix: &str,
        timeout: Millis,
    ) -> Self {
        for zone in &zones {
            membership.restore_node_count(zone.ledger.node_count());
        }
        let config_hash = zones
            .iter()
            .map(SharedZone::config_hash)
            .fold(0, u64::wrapping_add);
        membership.register_worker(config_hash);
        let zone_tags = zones.iter().map(SharedZone::tag).collect();
        let client = Rc::new(Client::new(health, membership, timeout));
        Self {
            has_billing_zone: zones.iter().any(|zone| zone.rows.is_some()),
            eviction_monitor: EvictionMonitor::new(prefix),
            usage: Usage::new(client.clone(), zones),
            policy: Policy::new(client.clone(), prefix, zone_tags),
            heartbeat: Heartbeat::new(client.clone(), prefix, config_hash),
            client,
        }
    }

    pub fn client(&self) -> &Client<'m> {
        &self.client
    }

    /// Expires deadlines up to `now`, and sends the heartbeat and queued operations if due.
    pub fn poll(&mut self, now: Millis) {
        self.usage.expire_calls(now);
        self.policy.poll(now);
        self.heartbeat.poll(&mut self.usage, now);
        if self.has_billing_zone && self.eviction_monitor.poll(&self.client, now) {
            self.usage.reconcile_billing_zones(ReconcileScope::All);
        }
        self.usage.poll_reconcile(now);
        self.usage.flush_if_due(now);
    }

    pub fn next_deadline(&self) -> Millis {
        let deadlines = [self.usage.next_deadline(), self.policy.next_deadline()];
        let heartbeat_at = self.heartbeat.next_deadline(&self.usage);
        deadlines
            .into_iter()
            .flatten()
            .fold(heartbeat_at, Millis::min)
    }

    /// Must receive every event of the link, including those for other users of the client.
    pub fn handle_event(&mut self, event: &Event, now: Millis) {
        if let Event::Reply { latency, .. } = event {
            self.client.health.record_latency(*latency);
        }
        (self.heartbeat).handle_event(event, &mut self.usage, now);
        self.usage.handle_event(event, now);
        self.policy.handle_event(event, now);
        self.eviction_monitor.handle_event(&self.client, event);
    }

    /// Sends unsynced usage and policy updates before the worker exits. No request may follow.
    pub fn shut_down(&mut self, now: Millis) {
        self.usage.flush_for_shutdown(now);
        self.policy.flush_for_shutdown(now);
        let must_read_feeds = self.has_billing_zone && self.client.is_up();
        (self.heartbeat).flush_for_shutdown(&mut self.usage, must_read_feeds, now);
    }

    /// Sends what the replies since [`Self::shut_down`] have made necessary. Returns false when
    /// nothing is left to send or to wait for.
    pub fn continue_shutdown(&mut self, now: Millis) -> bool {
        self.usage.continue_shutdown(now)
            || (self.heartbeat).continue_shutdown(&mut self.usage, now)
    }

    /// Returns false if [`Self::poll`] has nothing to send, as after most decisions within slack.
    #[inline]
    pub fn has_work(&self) -> bool {
        self.usage.has_queued_ops() || self.client.has_queued_calls()
    }

    /// Returns the number of tickets without a decision.
    pub fn waiter_count(&self) -> usize {
        self.usage.waiter_count() + self.policy.waiter_count()
    }

    pub fn pop_decision(&mut self) -> Option<(T, UsageResult)> {
        self.usage.pop_decision().or_else(|| {
            let (ticket, source) = self.policy.pop_confirmation()?;
            Some((ticket, create_confirmation(source)))
        })
    }

    /// Starts replicating the tables of `zones`, which are in the order of [`Self::new`].
    pub fn start_policy(&mut self, zones: Vec<PolicyZone<'m>>) {
        self.policy.start(zones);
    }

    /// Returns an upper bound of Redis's time, for the version of a change.
    pub fn get_policy_time(&self, now: Millis) -> Option<Millis> {
        self.client.membership.policy_cursor().to_redis_time(now)
    }

    /// Sends the entry of `key`, which has changed in its table, ahead of any backlog.
    pub fn publish(&mut self, key: PolicyKey) {
        self.policy.publish(key);
    }

    /// Like [`Self::publish`]. The decision's `source` tells whether Redis stored the entry in time.
    pub fn publish_and_wait(&mut self, key: PolicyKey, ticket: T, now: Millis) -> Submission {
        match self.policy.publish_and_wait(key, ticket, now) {
            true => Submission::Pending,
            false => Submission::Ready(create_confirmation(Source::Fallback)),
        }
    }
}

fn create_confirmation(source: Source) -> UsageResult {
    UsageResult::uncharged(Decision::allow(0, 0, 0), source)
}

impl<'m, T> Deref for Member<'m, T> {
    type Target = Usage<'m, T>;

    fn deref(&self) -> &Self::Target {
        &self.usage
    }
}

impl<T> DerefMut for Member<'_, T> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.usage
    }
}
