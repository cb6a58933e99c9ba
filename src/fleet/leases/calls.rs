//! Sends slot updates, and resolves their claims on a reply, failure or timeout.

use super::script::{Reply, SCRIPT, Update, encode_request};
use super::{Claims, Intent, SharedSlots};
use crate::fleet::client::Client;
use crate::fleet::client::wire::split_frames;
use crate::fleet::message::{Event, Scope};
use crate::limiter::{Millis, SECOND};

/// Bounds the time for which one script blocks Redis.
const MAX_OPS: usize = 128;

/// Must be well below `LEASE_TTL` in `leases.lua`.
const RENEWAL_INTERVAL: Millis = 750;
const RENEWAL_SCAN_INTERVAL: Millis = 250;

/// A grant in an older reply could expire before its first renewal.
const MAX_GRANT_AGE: Millis = 2 * SECOND;

impl SharedSlots<'_> {
    /// Fails calls whose deadline has passed, and sends renewals and pending updates.
    pub fn poll(&mut self, client: &Client, now: Millis) {
        while let Some(call) = self.in_flight.pop_expired(now) {
            if self.fail_updates(call.id, call.ops.into_iter().flatten(), now) {
                client.record_timeout(now);
            }
        }
        let is_up = self.health.is_up();
        if std::mem::replace(&mut self.was_up, is_up) != is_up && is_up {
            self.resync_all_keys(now);
        }
        if now >= self.next_renewal {
            self.next_renewal = now + RENEWAL_SCAN_INTERVAL;
            self.renew_leases(now);
        }
        while !self.dirty.is_empty() {
            let keys = self
                .dirty
                .split_off(self.dirty.len().saturating_sub(MAX_OPS));
            self.send(client, keys, now);
        }
    }

    pub fn next_deadline(&self) -> Option<Millis> {
        let timeout = self.in_flight.next_deadline();
        let renewal = (!self.keys.is_empty()).then_some(self.next_renewal);
        timeout.into_iter().chain(renewal).min()
    }

    pub fn handle_event(&mut self, client: &Client, event: &Event, now: Millis) {
        if let Event::Disconnected = event {
            self.resync_all_keys(now);
        }
        let Some(response) = self.in_flight.take_response(event) else {
            return;
        };
        match response.result {
            Ok(reply) => {
                self.health.record_success();
                self.round_trip = now - response.sent_at;
                let mut frames = split_frames(reply);
                for key in response.ops {
                    let reply = frames.next().and_then(|frame| Reply::decode(frame.payload));
                    self.handle_reply(response.call_id, key, reply, self.round_trip, now);
                }
            }
            Err(error) => {
                if self.fail_updates(response.call_id, response.ops, now)
                    && error.scope == Scope::All
                {
                    client.record_failure(error.reason.into(), now);
                }
            }
        }
    }

    fn send(&mut self, client: &Client, keys: Vec<usize>, now: Millis) {
        let (mut call, mut argument) = (client.create_call(&SCRIPT), Vec::new());
        for &key in &keys {
            let key = &mut self.keys[key];
            let pending_slots = key.sent.iter().flat_map(|(_, claims)| claims);
            let update = Update {
                worker_id: self.worker_id,
                node: self.membership.id(),
                sequence: call.id,
                released: std::mem::take(&mut key.released),
                held: key.held,
                pending_slots: pending_slots
                    .map(|&claim| self.claims.state(claim).requested_slots())
                    .sum(),
                round_trip: self.round_trip,
            };
            argument.clear();
            client.write_argument_header(now, &mut argument);
            update.encode(&mut argument);
            for claim in key.unsent.iter().map(|&claim| self.claims.state(claim)) {
                let is_queued = claim.intent == Intent::TakeQueued && claim.cost > 0;
                encode_request(
                    claim.requested_slots(),
                    claim.limit,
                    is_queued,
                    &mut argument,
                );
            }
            call.push(&key.name, &argument);
            key.sent.push((call.id, std::mem::take(&mut key.unsent)));
            (key.is_dirty, key.sent_at) = (false, now);
        }
        (self.in_flight).insert(call.id, keys, now, Some(now + self.timeout));
        client.send(call);
    }

    /// Returns the index of call `id` in the key's `sent`, or `None` if it was completed or
    /// abandoned.
    fn find_update(&self, id: u64, key: usize) -> Option<usize> {
        self.keys
            .get(key)?
            .sent
            .iter()
            .position(|(other, _)| *other == id)
    }

    fn handle_reply(
        &mut self,
        id: u64,
        key: usize,
        reply: Option<Reply>,
        age: Millis,
        now: Millis,
    ) {
        let Some(index) = self.find_update(id, key) else {
            return;
        };
        let requests = self.keys[key].sent[index].1.len();
        let Some(reply) = reply.filter(|reply| reply.granted().len() == requests) else {
            self.fail_updates(id, [key], now);
            return;
        };
        if reply.is_stale || age > MAX_GRANT_AGE {
            self.keys[key].unsent = self.abandon_updates(key);
            return self.mark_dirty(key);
        }
        let (_, claims) = self.keys[key].sent.remove(index);
        // During an outage, Redis's count excludes most slots that the fallback granted.
        if self.health.is_up() {
            let is_contended = reply.has_wait_queue || reply.granted().any(|granted| !granted);
            self.keys[key].share.record_reply(is_contended, now);
        }
        let mut in_flight = reply.in_flight;
        for (claim, granted) in claims.into_iter().zip(reply.granted()) {
            let state = self.claims.state(claim);
            let is_allowed = match state.intent {
                Intent::Take | Intent::TakeQueued => granted,
                Intent::Peek => in_flight + state.cost <= state.limit,
            };
            let node_limit = self.keys[key].share.get_online_limit(
                state.limit,
                self.membership.node_count(),
                now,
            );
            let mut decision = state.create_decision(is_allowed, in_flight, node_limit);
            if reply.retry_ms > 0 {
                decision.retry_ms = reply.retry_ms;
            }
            in_flight += decision.slots;
            self.resolve_claim(claim, decision);
        }
    }

    /// Decides the claims of `keys` in call `id` with the fallback. Returns whether there were any.
    fn fail_updates(
        &mut self,
        id: u64,
        keys: impl IntoIterator<Item = usize>,
        now: Millis,
    ) -> bool {
        let waiter_count = self.waiter_count;
        for key in keys {
            if self.find_update(id, key).is_some() {
                self.keys[key].share.record_failure(now);
                for claim in self.abandon_updates(key) {
                    self.decide_with_fallback(claim, now);
                }
            }
        }
        self.waiter_count < waiter_count
    }

    /// Abandons all in-flight updates of `key`, since each depends on its predecessors. The next
    /// update then sets the exact count. Returns their claims in order.
    fn abandon_updates(&mut self, key: usize) -> Claims {
        let key = &mut self.keys[key];
        let sent = key.sent.drain(..).flat_map(|(_, claims)| claims);
        sent.chain(key.unsent.drain(..)).collect()
    }

    /// Marks every key dirty, because Redis may have lost it or expired its leases.
    fn resync_all_keys(&mut self, now: Millis) {
        for key in Vec::from_iter(self.keys.iter().map(|(key, _)| key)) {
            self.keys[key].share.record_failure(now);
            self.mark_dirty(key);
        }
    }

    /// Marks keys dirty whose lease is due for renewal, and removes unused keys.
    fn renew_leases(&mut self, now: Millis) {
        let mut due = Vec::new();
        self.keys.retain(|index, key| {
            let needs_renewal = key.held > 0 || key.released > 0;
            if needs_renewal && now >= key.sent_at + RENEWAL_INTERVAL {
                due.push(index);
            }
            let is_in_use = key.claims > 0 || key.is_dirty || !key.sent.is_empty();
            let should_retain = needs_renewal || is_in_use || key.share.has_state(now);
            if !should_retain {
                self.zones[key.zone].1.remove(&key.fingerprint);
            }
            should_retain
        });
        due.into_iter().for_each(|key| self.mark_dirty(key));
    }
}
