//! Polls each shard's count of evicted keys, because Redis reports no eviction to a client.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use super::client::wire::{define_script, read_numbers, split_frames};
use super::client::{Client, InFlightCalls};
use super::key::format_fleet_key;
use super::message::{Event, Script};
use crate::limiter::{MINUTE, Millis, SECOND};

static SCRIPT: LazyLock<Script> = define_script!(
    include_str!("scripts/set_value.lua"),
    include_str!("scripts/info.lua"),
    include_str!("scripts/evictions.lua"),
    include_str!("scripts/dispatch.lua"),
);

/// A discovery sends this many keys. Later probes send one key for each server that it has found.
const DISCOVERY_KEY_COUNT: usize = 64;
const DISCOVERY_INTERVAL: Millis = MINUTE;

struct Shard {
    key_index: usize,
    evicted_key_count: u64,
}

pub(super) struct EvictionMonitor {
    prefix: String,
    /// An operation is the index of its key.
    in_flight: InFlightCalls<usize>,
    /// The servers that have answered since the last discovery, by their ID.
    shards: BTreeMap<u64, Shard>,
    discovery_due_at: Millis,
}

impl EvictionMonitor {
    pub fn new(prefix: &str) -> Self {
        Self {
            prefix: prefix.to_owned(),
            in_flight: InFlightCalls::default(),
            shards: BTreeMap::new(),
            discovery_due_at: 0,
        }
    }

    /// Sends a probe if one is due. Returns true if the caller must restore the billing rows. The
    /// heartbeat's deadline makes the calls frequent enough.
    pub fn poll(&mut self, client: &Client, now: Millis) -> bool {
        let schedule = client.membership.restore_schedule();
        while self.in_flight.pop_expired(now).is_some() {}
        if client.is_up() && self.in_flight.is_empty() && schedule.try_claim_probe(now) {
            self.send_probe(client, now);
        }
        schedule.try_start_restore(now)
    }

    pub fn handle_event(&mut self, client: &Client, event: &Event) {
        if matches!(event, Event::Disconnected) {
            self.discovery_due_at = 0;
        }
        let Some(response) = self.in_flight.take_response(event) else {
            return;
        };
        let frames = split_frames(response.result.unwrap_or_default());
        for (key_index, frame) in response.ops.into_iter().zip(frames) {
            if let Some(([server_id, evicted_key_count], _)) = read_numbers(frame.payload) {
                let shard = Shard {
                    key_index,
                    evicted_key_count,
                };
                self.shards.insert(server_id, shard);
            }
        }
        if response.is_last && !self.shards.is_empty() {
            let counts = self.shards.values().map(|shard| shard.evicted_key_count);
            (client.membership.restore_schedule()).record_evicted_key_count(counts.sum());
        }
    }

    fn send_probe(&mut self, client: &Client, now: Millis) {
        let mut key_indices = Vec::from_iter(self.shards.values().map(|shard| shard.key_index));
        if now >= self.discovery_due_at || key_indices.is_empty() {
            (self.shards, self.discovery_due_at) = (BTreeMap::new(), now + DISCOVERY_INTERVAL);
            key_indices = Vec::from_iter(0..DISCOVERY_KEY_COUNT);
        }
        let (mut call, mut argument) = (client.create_call(&SCRIPT), Vec::new());
        client.write_argument_header(now, &mut argument);
        for index in &key_indices {
            let key = format_fleet_key(&self.prefix, &format!("probe{index}"));
            call.push(key.as_bytes(), &argument);
        }
        let deadline = now + client.timeout.max(SECOND);
        (self.in_flight).insert(call.id, key_indices, now, Some(deadline));
        client.send(call);
    }
}
