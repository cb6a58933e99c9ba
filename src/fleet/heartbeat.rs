//! A worker's periodic call. It checks Redis's health, registers the node, and synchronizes the
//! invalidation feeds.

use std::rc::Rc;
use std::sync::LazyLock;
use std::time::Duration;

use super::client::wire::{Frame, define_script, read_numbers, split_frames, write_numbers};
use super::client::{CallError, Client, InFlightCalls};
use super::key::format_fleet_key;
use super::message::{Event, Scope, Script};
use super::usage::{Feed, Outbox, Usage};
use crate::limiter::{Millis, SECOND};

static SCRIPT: LazyLock<Script> = define_script!(
    include_str!("scripts/set_value.lua"),
    include_str!("scripts/heartbeat.lua"),
    include_str!("scripts/dispatch.lua"),
);

const INTERVAL: Millis = SECOND;
/// The interval during an outage, and while feed entries are queued.
const SHORT_INTERVAL: Millis = 250;

/// The number of keys that sample the shards when the census key's shard fails.
const PROBE_KEY_COUNT: usize = 64;

/// Each reply can cause more feed entries, so an exiting worker limits its calls.
const MAX_SHUTDOWN_CALLS: usize = 3;

pub(super) struct Heartbeat<'m> {
    client: Rc<Client<'m>>,
    prefix: String,
    config_hash: u64,
    last_sent_at: Option<Millis>,
    /// Contains at most one call.
    in_flight: InFlightCalls<HeartbeatOp>,
    results: HeartbeatResults,
    shutdown_call_count: usize,
}

/// The results of the latest heartbeat's operations.
#[derive(Default)]
struct HeartbeatResults {
    has_failure: bool,
    /// The reason of the last failure with `Scope::Shard`.
    shard_error: Option<String>,
    has_registered: bool,
    has_probes: bool,
    has_probe_success: bool,
}

enum HeartbeatOp {
    Membership,
    Feed(Feed, Outbox),
    Probe,
}

impl HeartbeatOp {
    /// Returns the index into `handlers` in `heartbeat.lua`.
    fn opcode(&self) -> u8 {
        match self {
            Self::Membership => 1,
            Self::Feed(..) => 2,
            Self::Probe => 3,
        }
    }
}

impl<'m> Heartbeat<'m> {
    pub fn new(client: Rc<Client<'m>>, prefix: &str, config_hash: u64) -> Self {
        Self {
            client,
            prefix: prefix.to_owned(),
            config_hash,
            last_sent_at: None,
            in_flight: InFlightCalls::default(),
            results: HeartbeatResults::default(),
            shutdown_call_count: 0,
        }
    }

    pub fn next_deadline<T>(&self, usage: &Usage<T>) -> Millis {
        if let Some(deadline) = self.in_flight.next_deadline() {
            return deadline;
        }
        let is_healthy = self.client.is_up() && !self.results.has_failure;
        let interval = match () {
            () if is_healthy && usage.has_unpublished_reset() => 0,
            () if usage.has_feed_entries() || !self.client.is_up() => SHORT_INTERVAL,
            () if self.needs_probes() && !self.results.has_probes => SHORT_INTERVAL,
            () => INTERVAL,
        };
        self.last_sent_at.map_or(0, |sent_at| sent_at + interval)
    }

    pub fn poll<T>(&mut self, usage: &mut Usage<T>, now: Millis) {
        if now < self.next_deadline(usage) {
            return;
        }
        if let Some(call) = self.in_flight.pop_expired(now) {
            requeue_feed_entries(call.ops.into_iter().flatten(), usage);
            // In a cluster, the link reports timeouts per shard.
            if !self.client.health.is_sharded() {
                let reason = format!("no reply within {} ms", self.timeout());
                self.client.begin_outage(reason, now);
            }
        }
        self.send(usage, now);
    }

    /// Sends the unsent feed entries. With `must_read`, it also reads the feeds, because another
    /// node's reset may have removed usage that only this node can report again.
    pub fn flush_for_shutdown<T>(&mut self, usage: &mut Usage<T>, must_read: bool, now: Millis) {
        if must_read {
            self.client.membership.make_feeds_due();
        }
        if must_read || usage.has_feed_entries() {
            while let Some(call) = self.in_flight.pop_expired(Millis::MAX) {
                requeue_feed_entries(call.ops.into_iter().flatten(), usage);
            }
            self.send(usage, now);
        }
    }

    /// Sends the feed entries of an exiting worker's last replies. Returns whether a call is in
    /// flight.
    pub fn continue_shutdown<T>(&mut self, usage: &mut Usage<T>, now: Millis) -> bool {
        if self.in_flight.is_empty() && self.shutdown_call_count < MAX_SHUTDOWN_CALLS {
            self.shutdown_call_count += usize::from(usage.has_feed_entries());
            self.flush_for_shutdown(usage, false, now);
        }
        !self.in_flight.is_empty() && self.client.is_up()
    }

    pub fn handle_event<T>(&mut self, event: &Event, usage: &mut Usage<T>, now: Millis) {
        if matches!(event, Event::Disconnected) && self.client.is_up() && self.in_flight.is_empty()
        {
            self.last_sent_at = None;
        }
        let Some(response) = self.in_flight.take_response(event) else {
            return;
        };
        match response.result {
            Ok(reply) => {
                let mut frames = split_frames(reply);
                for op in response.ops {
                    self.results.has_registered |= matches!(op, HeartbeatOp::Membership);
                    self.results.has_probe_success |= matches!(op, HeartbeatOp::Probe);
                    let handle_frame = |frame| self.handle_frame(op, frame, usage, now);
                    if frames.next().and_then(handle_frame).is_none() {
                        let reason = CallError::MALFORMED_REPLY.reason;
                        return self.client.begin_outage(reason.into(), now);
                    }
                }
            }
            Err(error) => {
                requeue_feed_entries(response.ops, usage);
                self.results.has_failure = true;
                match error.scope {
                    Scope::All => self.client.begin_outage(error.reason.into(), now),
                    Scope::Shard => self.results.shard_error = Some(error.reason.into()),
                }
            }
        }
        // Only these two operations run every command that the usage script needs.
        let has_working_shard = self.results.has_registered || self.results.has_probe_success;
        let timeout = Duration::from_millis(self.client.timeout);
        if has_working_shard && matches!(event, Event::Reply { latency, .. } if *latency <= timeout)
        {
            if self.client.end_outage() {
                usage.handle_recovery(now);
            }
        } else if !has_working_shard
            && response.is_last
            && self.results.has_probes
            && let Some(reason) = self.results.shard_error.clone()
        {
            self.client.begin_outage(reason, now);
        }
    }

    fn timeout(&self) -> Millis {
        self.client.timeout.max(INTERVAL)
    }

    /// Returns whether the latest heartbeat failed on the shard that stores the census.
    /// Only a probe that succeeds then keeps the circuit breaker closed.
    fn needs_probes(&self) -> bool {
        self.results.shard_error.is_some() && !self.results.has_registered
    }

    fn send<T>(&mut self, usage: &mut Usage<T>, now: Millis) {
        let (client, membership) = (&self.client, self.client.membership);
        let (mut call, mut ops) = (client.create_call(&SCRIPT), Vec::new());
        let mut push_op = |op: HeartbeatOp, name: &str, payload: &[u8]| {
            let mut argument = Vec::new();
            client.write_argument_header(now, &mut argument);
            argument.push(op.opcode());
            argument.extend_from_slice(payload);
            call.push(format_fleet_key(&self.prefix, name).as_bytes(), &argument);
            ops.push(op);
        };
        let mut payload = membership.id().to_le_bytes().to_vec();
        write_numbers(&mut payload, [membership.node_count()]);
        push_op(HeartbeatOp::Membership, "census", &payload);

        let is_reader =
            membership.is_current_config(self.config_hash) && membership.try_claim_feeds(now);
        for feed in Feed::ALL {
            let outbox = usage.take_outbox(feed);
            if is_reader || !outbox.is_empty() {
                let payload = usage.encode_feed_request(feed, &outbox);
                push_op(HeartbeatOp::Feed(feed, outbox), feed.name(), &payload);
            }
        }
        let has_probes = self.needs_probes();
        for index in (0..PROBE_KEY_COUNT).filter(|_| has_probes) {
            push_op(HeartbeatOp::Probe, &format!("probe{index}"), &[]);
        }
        self.results = HeartbeatResults {
            has_probes,
            ..HeartbeatResults::default()
        };
        self.last_sent_at = Some(now);
        (self.in_flight).insert(call.id, ops, now, Some(now + self.timeout()));
        client.send(call);
    }

    /// Returns `None` if `frame` is not a valid reply to `op`.
    fn handle_frame<T>(
        &self,
        op: HeartbeatOp,
        frame: Frame,
        usage: &mut Usage<T>,
        now: Millis,
    ) -> Option<()> {
        let membership = self.client.membership;
        match op {
            HeartbeatOp::Membership => {
                let ([node_count, rank, redis_time], _) = read_numbers(frame.payload)?;
                let previous_node_count = membership.node_count();
                membership.update_node_count(node_count, rank, now);
                if let Some(sent_at) = self.last_sent_at
                    && now <= sent_at + self.client.timeout
                {
                    usage.set_redis_time(redis_time, sent_at);
                }
                usage.handle_node_count(previous_node_count, now);
                if frame.is_out_of_memory {
                    membership.record_out_of_memory();
                }
                Some(())
            }
            HeartbeatOp::Feed(feed, _) => usage.handle_feed_reply(feed, frame.payload, now),
            HeartbeatOp::Probe => Some(()),
        }
    }
}

fn requeue_feed_entries<T>(ops: impl IntoIterator<Item = HeartbeatOp>, usage: &mut Usage<T>) {
    for op in ops {
        if let HeartbeatOp::Feed(feed, outbox) = op {
            usage.requeue_outbox(feed, outbox);
        }
    }
}
