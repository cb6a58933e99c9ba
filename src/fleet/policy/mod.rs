//! Replicates bans, overrides and back-offs between the nodes' tables, through a log in Redis.
//!
//! A call writes entries as the table has them at that time, and reads the next page of the log.
//! Both directions merge by version, so any call may be lost, delayed or repeated. Only a reply
//! that advances the node's cursor clears dirty flags, because the next call then verifies that
//! Redis still has all that the reply contained.

mod update;
mod zone;

use std::collections::{BTreeSet, VecDeque};
use std::rc::Rc;
use std::sync::LazyLock;

use self::update::PolicyUpdate;
pub use self::update::Topic;
pub use self::zone::PolicyZone;
use super::client::wire::{define_script, read_numbers, write_numbers};
use super::client::{Client, InFlightCalls, Notice, Source};
use super::key::{Digest, ZoneId, format_fleet_key};
use super::message::{Event, Script};
use super::policy_cursor::{PolicyCursor, PolicyPosition};
use crate::limiter::{Millis, SECOND};

static SCRIPT: LazyLock<Script> = define_script!(
    include_str!("../scripts/info.lua"),
    include_str!("../scripts/policy.lua"),
);

const IDLE_INTERVAL: Millis = SECOND;
const BUSY_INTERVAL: Millis = 5;

const MAX_UPDATES_PER_CALL: usize = 128;
const MAX_CHANGED_KEYS: usize = 4096;

/// One ban, override or back-off.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct PolicyKey {
    pub topic: Topic,
    pub zone: ZoneId,
    pub digest: Digest,
}

/// The work that the worker with the node's latest reply continues. Reading comes first, because it
/// clears the dirty flags of the entries that Redis has.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Backlog {
    UnreadPages,
    DirtyEntries,
}

struct Waiter<T> {
    key: PolicyKey,
    /// The call that contains the change, once it is sent.
    call_id: Option<u64>,
    deadline: Millis,
    ticket: T,
}

struct SyncCall {
    position: PolicyPosition,
    changed_keys: Vec<PolicyKey>,
    /// The version of each update in the call.
    versions: Vec<u64>,
}

pub(super) struct Policy<'m, T> {
    client: Rc<Client<'m>>,
    cursor: &'m PolicyCursor,
    redis_key: String,
    zone_tags: Vec<u64>,
    /// Empty until [`Self::start`].
    zones: Vec<PolicyZone<'m>>,
    tables_hash: u64,
    /// This worker's unsent changes, which precede any backlog. If they are lost or exceed
    /// `MAX_CHANGED_KEYS`, their dirty flags remain.
    changed_keys: BTreeSet<PolicyKey>,
    backlog: Option<Backlog>,
    in_flight: InFlightCalls<SyncCall>,
    last_polled_at: Option<Millis>,
    has_failed: bool,
    has_reported_error: bool,
    waiters: Vec<Waiter<T>>,
    confirmations: VecDeque<(T, Source)>,
}

impl<'m, T> Policy<'m, T> {
    pub fn new(client: Rc<Client<'m>>, prefix: &str, zone_tags: Vec<u64>) -> Self {
        Self {
            cursor: client.membership.policy_cursor(),
            client,
            redis_key: format_fleet_key(prefix, "announcements"),
            zone_tags,
            zones: Vec::new(),
            tables_hash: 0,
            changed_keys: BTreeSet::new(),
            backlog: None,
            in_flight: InFlightCalls::default(),
            last_polled_at: None,
            has_failed: false,
            has_reported_error: false,
            waiters: Vec::new(),
            confirmations: VecDeque::new(),
        }
    }

    pub fn start(&mut self, zones: Vec<PolicyZone<'m>>) {
        let hash_zone = |(zone, tag): (&PolicyZone, &u64)| tag ^ zone.tables.get_address() as u64;
        let hashes = zones.iter().zip(&self.zone_tags).map(hash_zone);
        self.tables_hash = hashes.fold(0, u64::wrapping_add);
        self.cursor.rewind(self.tables_hash);
        self.zones = zones;
    }

    pub fn publish(&mut self, key: PolicyKey) {
        if self.changed_keys.len() < MAX_CHANGED_KEYS {
            self.changed_keys.insert(key);
        }
    }

    /// Returns false, without registering `ticket`, if Redis is down.
    pub fn publish_and_wait(&mut self, key: PolicyKey, ticket: T, now: Millis) -> bool {
        self.changed_keys.insert(key);
        self.has_failed = false;
        let can_wait = self.client.is_up();
        self.waiters.extend(can_wait.then_some(Waiter {
            key,
            call_id: None,
            // One timeout for a call that is already in flight, and one for the next.
            deadline: now + 2 * self.client.timeout + BUSY_INTERVAL,
            ticket,
        }));
        can_wait
    }

    pub fn waiter_count(&self) -> usize {
        self.waiters.len()
    }

    pub fn pop_confirmation(&mut self) -> Option<(T, Source)> {
        self.confirmations.pop_front()
    }

    pub fn next_deadline(&self) -> Option<Millis> {
        let call_deadline = self.in_flight.next_deadline().or(self.get_send_time());
        let waiter_deadline = self.waiters.first().map(|waiter| waiter.deadline);
        call_deadline.into_iter().chain(waiter_deadline).min()
    }

    /// Expires the waiters and the call whose deadline has passed, and sends the next call if due.
    pub fn poll(&mut self, now: Millis) {
        if self.next_deadline().is_none_or(|deadline| now < deadline) {
            return;
        }
        self.resolve_waiters(Source::Fallback, |waiter| waiter.deadline <= now);
        if let Some(call) = self.in_flight.pop_expired(now) {
            (call.ops.into_iter().flatten()).for_each(|sync| self.fail_call(call.id, sync));
        }
        if self.in_flight.is_empty() && self.get_send_time().is_some_and(|time| time <= now) {
            self.last_polled_at = Some(now);
            let is_current = self.cursor.has_tables(self.tables_hash);
            if self.has_work() || is_current && self.cursor.is_read_due(now) {
                self.send_call(now);
            }
        }
    }

    /// Sends this worker's unsent changes without waiting for replies.
    pub fn flush_for_shutdown(&mut self, now: Millis) {
        while !self.changed_keys.is_empty() {
            self.send_call(now);
        }
    }

    pub fn handle_event(&mut self, event: &Event, now: Millis) {
        let Some(response) = self.in_flight.take_response(event) else {
            return;
        };
        for sync in response.ops {
            let merge = |reply| self.merge_reply(&sync, reply, response.sent_at, now);
            if response.result.ok().and_then(merge).is_some() {
                (self.has_failed, self.has_reported_error) = (false, false);
                self.resolve_waiters(Source::Redis, |waiter| {
                    waiter.call_id == Some(response.call_id)
                });
            } else {
                self.fail_call(response.call_id, sync);
            }
        }
    }

    fn has_work(&self) -> bool {
        self.backlog.is_some() || !self.changed_keys.is_empty()
    }

    fn get_send_time(&self) -> Option<Millis> {
        let interval = match self.has_work() && !self.has_failed {
            true => BUSY_INTERVAL,
            false => IDLE_INTERVAL,
        };
        let can_send = self.client.is_up() && !self.zones.is_empty();
        can_send.then(|| self.last_polled_at.map_or(0, |time| time + interval))
    }

    fn iter_dirty_keys(&self) -> impl Iterator<Item = PolicyKey> {
        self.zones.iter().enumerate().flat_map(|(zone, tables)| {
            (tables.iter_dirty()).map(move |(topic, digest)| PolicyKey {
                topic,
                zone,
                digest,
            })
        })
    }

    fn read_update(&self, key: PolicyKey, now: Millis) -> Option<PolicyUpdate> {
        let (name, entry) = (self.zones.get(key.zone)?).read_entry(key.topic, key.digest, now)?;
        Some(PolicyUpdate {
            zone_tag: self.zone_tags[key.zone],
            topic: key.topic,
            name,
            entry,
        })
    }

    fn send_call(&mut self, now: Millis) {
        let unsent_keys = std::iter::from_fn(|| self.changed_keys.pop_first());
        let changed_keys = Vec::from_iter(unsent_keys.take(MAX_UPDATES_PER_CALL));
        let dirty_keys = (self.backlog == Some(Backlog::DirtyEntries)).then(|| {
            (self.iter_dirty_keys()).filter(|key| changed_keys.binary_search(key).is_err())
        });
        let keys = (changed_keys.iter().copied()).chain(dirty_keys.into_iter().flatten());

        let (position, mut argument) = (self.cursor.get_position(), Vec::new());
        self.client.write_argument_header(now, &mut argument);
        write_numbers(
            &mut argument,
            [position.log_id, position.checkpoint, position.read_sequence],
        );
        let versions = (keys.take(MAX_UPDATES_PER_CALL))
            .filter_map(|key| self.read_update(key, now))
            .inspect(|update| update.encode(&mut argument))
            .map(|update| update.entry.version)
            .collect();

        let mut call = self.client.create_call(&SCRIPT);
        call.push(self.redis_key.as_bytes(), &argument);
        for waiter in &mut self.waiters {
            if changed_keys.contains(&waiter.key) {
                waiter.call_id = Some(call.id);
            }
        }
        if self.cursor.has_tables(self.tables_hash) {
            self.cursor.postpone_read(now);
        }
        let sync = SyncCall {
            position,
            changed_keys,
            versions,
        };
        let deadline = now + self.client.timeout.max(IDLE_INTERVAL);
        (self.in_flight).insert(call.id, vec![sync], now, Some(deadline));
        self.client.send(call);
    }

    /// Returns `None` if `reply` is an error message, or is malformed.
    fn merge_reply(
        &mut self,
        sync: &SyncCall,
        reply: &[u8],
        sent_at: Millis,
        now: Millis,
    ) -> Option<()> {
        if let Some(message) = reply.strip_prefix(b"-") {
            if !sync.versions.is_empty() && !std::mem::replace(&mut self.has_reported_error, true) {
                let reason = String::from_utf8_lossy(message).into_owned();
                self.client
                    .push_notice(Notice::PolicyWriteFailed { reason });
            }
            return None;
        }
        let (
            [
                redis_time,
                log_id,
                checkpoint,
                read_sequence,
                is_lost,
                has_next_page,
            ],
            mut updates,
        ) = read_numbers(reply.strip_prefix(b"+")?)?;
        if now <= sent_at + self.client.timeout {
            self.cursor.set_redis_time(redis_time, sent_at);
        }
        let position = PolicyPosition {
            log_id,
            checkpoint,
            read_sequence: read_sequence.max(1),
        };
        let has_advanced = self.cursor.has_tables(self.tables_hash)
            && self.cursor.try_advance(sync.position, position);
        // At the first read, the tables may have entries from a state file or a local zone.
        if has_advanced && (is_lost != 0 || sync.position.read_sequence == 0) {
            self.zones.iter().for_each(|zone| zone.mark_all_dirty(now));
        }

        // The reply has Redis's entry for each sent update, and then entries of the log.
        let log_entries = std::iter::repeat_n(None, if has_advanced { usize::MAX } else { 0 });
        let sent_versions = sync.versions.iter().copied().map(Some).chain(log_entries);
        let updates = std::iter::from_fn(|| PolicyUpdate::decode(&mut updates));
        let mut dropped_count = 0;
        for (sent_version, update) in sent_versions.zip(updates) {
            if let Some(mut update) = update
                && let Some(zone) = self
                    .zone_tags
                    .iter()
                    .position(|&tag| tag == update.zone_tag)
            {
                update.entry.is_dirty = !has_advanced;
                dropped_count += usize::from(!self.zones[zone].merge(&update, sent_version, now));
            }
        }
        if dropped_count > 0 {
            (self.client).push_notice(Notice::PolicyEntriesDropped { dropped_count });
        }
        self.backlog = match has_next_page {
            _ if !has_advanced => None,
            0 => self.iter_dirty_keys().next().map(|_| Backlog::DirtyEntries),
            _ => Some(Backlog::UnreadPages),
        };
        Some(())
    }

    fn fail_call(&mut self, call_id: u64, sync: SyncCall) {
        self.has_failed = true;
        self.changed_keys.extend(sync.changed_keys);
        self.resolve_waiters(Source::Fallback, |waiter| waiter.call_id == Some(call_id));
    }

    fn resolve_waiters(&mut self, source: Source, predicate: impl Fn(&Waiter<T>) -> bool) {
        let resolved = self.waiters.extract_if(.., |waiter| predicate(waiter));
        (self.confirmations).extend(resolved.map(|waiter| (waiter.ticket, source)));
    }
}
