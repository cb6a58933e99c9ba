//! Connects a zone's bans, overrides and back-offs to its fleet, which replicates the tables.

use std::task::{Poll, Waker};

use super::changes::Change;
use crate::admission::check_state::Source;
use crate::admission::event_loop::EventLoop;
use crate::admission::fleet::{Fleet, Ticket};
use crate::admission::key_id::KeyId;
use crate::admission::zone::Zone;
use crate::fleet::{PolicyKey, PolicyZone, Topic};
use crate::limiter::DAY;
use crate::limiter::KeyName;
use crate::limiter::bans::WriteContext;

/// A change that Redis has not confirmed yet. The caller must call [`Self::finish`].
pub struct PendingPublication(&'static Fleet, Ticket);

impl PendingPublication {
    /// Returns `Source::Fallback` after a timeout. The change is then sent later.
    pub fn poll(&self, waker: &Waker) -> Poll<Source> {
        (self.0.poll(&self.1, waker)).map(|reply| reply.source.into())
    }

    pub fn finish(self, events: &dyn EventLoop) {
        self.0.cancel(self.1, events.now());
    }
}

impl Zone {
    pub fn to_policy_zone(&self) -> PolicyZone<'_> {
        PolicyZone {
            tables: self.bans(),
            backoffs: self.backoffs.get().map(|table| &***table),
            clock_offset: self.table.storage.to_zone_time(0),
        }
    }

    /// Whether this node has reset, banned or overridden `id`, and Redis has not confirmed it.
    pub fn has_pending_change(&self, id: KeyId, events: &dyn EventLoop) -> bool {
        self.redis().is_some_and(|redis| {
            (self.bans()).has_pending_change(id.to_fingerprint(), self.get_ban_time(events))
                || (redis.fleet.member()).has_pending_reset(redis.id, id.0, events.now())
        })
    }

    /// Waits for Redis to store an applied `change`. Returns `None` for a reset or a local zone.
    pub fn publish_change_with_confirmation(
        &self,
        change: Change,
        name: &KeyName,
        events: &dyn EventLoop,
    ) -> Option<PendingPublication> {
        let (fleet, key) = self.get_policy_key(change.topic()?, KeyId(name.id))?;
        let ticket =
            fleet.open_ticket(|member, index| member.publish_and_wait(key, index, events.now()));
        events.schedule_fleets();
        Some(PendingPublication(fleet, ticket))
    }

    /// Sends the current entry of `id` without waiting. It does nothing in a local zone.
    pub(in crate::admission) fn publish(&self, topic: Topic, id: KeyId, events: &dyn EventLoop) {
        if let Some((fleet, key)) = self.get_policy_key(topic, id) {
            fleet.member().publish(key);
            events.schedule_fleets();
        }
    }

    pub(in crate::admission) fn create_write_context(
        &self,
        events: &dyn EventLoop,
    ) -> WriteContext {
        let redis = self.redis();
        let redis_time = redis.and_then(|redis| redis.fleet.member().get_policy_time(events.now()));
        WriteContext {
            now: self.get_ban_time(events),
            timestamp: redis_time.unwrap_or_else(|| events.wall_time()),
            is_replicated: redis.is_some(),
            manual_retention_ms: (self.spec.ban).map_or(DAY, |ban| ban.max_duration.max(DAY)),
        }
    }

    fn get_policy_key(&self, topic: Topic, id: KeyId) -> Option<(&'static Fleet, PolicyKey)> {
        let (redis, digest) = (self.redis()?, id.0);
        let zone = redis.id;
        Some((
            redis.fleet,
            PolicyKey {
                topic,
                zone,
                digest,
            },
        ))
    }
}
