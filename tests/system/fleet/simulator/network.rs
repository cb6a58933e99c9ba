//! Replaces the link: routes calls to shards, and injects faults into commands and replies.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use origin_limit::fleet::{Call, Event, Scope};
use origin_limit::limiter::{Millis, SECOND};

use super::Simulator;

/// The time after which a command without a reply is reported as in doubt.
const LINK_TIMEOUT: Millis = 10 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Network {
    Up,
    /// Connections are refused.
    Down,
    /// Redis buffers commands, and executes them when the state changes.
    Frozen,
    /// Redis executes each command, and the connection is reset before the reply.
    LosesReplies,
    /// Redis executes each command, and the reply is dropped without an error.
    DropsReplies,
}

/// A fault of one command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    DropCommand,
    DelayCommand(Millis),
    /// The duplicate arrives this many milliseconds later.
    RepeatCommand(Millis),
    DropReply,
    DelayReply(Millis),
    /// The duplicate arrives this many milliseconds later.
    RepeatReply(Millis),
}

/// Selects the fault, if any, for a command of a node.
pub type FaultInjector = Box<dyn FnMut(usize, &Call) -> Option<Fault>>;

/// The operations of a call that go to one shard.
#[derive(Clone)]
pub(super) struct Command {
    worker: usize,
    node: usize,
    call: Rc<Call>,
    ops: Range<usize>,
    sent_at: Millis,
    fault: Option<Fault>,
}

pub(super) enum Message {
    ToRedis(Command),
    ToWorker(usize, Event),
    /// Reports a dropped command or reply. A disconnect delivers it early.
    LinkTimeout(Command),
}

impl Command {
    fn create_failure(&self, scope: Scope) -> Message {
        let (id, ops, reason) = (self.call.id, self.ops.clone(), "unreachable".into());
        Message::ToWorker(
            self.worker,
            Event::Failed {
                id,
                ops,
                scope,
                reason,
            },
        )
    }
}

impl Simulator<'_> {
    /// Resets every connection.
    pub fn disconnect(&mut self) {
        let is_timeout = |message: &mut Message| matches!(message, Message::LinkTimeout(_));
        let timeouts = self
            .in_transit
            .values_mut()
            .flat_map(|messages| messages.extract_if(.., is_timeout));
        for message in Vec::from_iter(timeouts) {
            self.deliver(message);
        }
        for worker in 0..self.workers.len() {
            self.deliver(Message::ToWorker(worker, Event::Disconnected));
        }
    }

    pub(super) fn send_call(&mut self, worker: usize, node: usize, call: Call) {
        if call.key(0).starts_with(b"test:v1:zone:") {
            self.call_count += 1;
            self.op_count += call.op_count();
        }
        let (call, sent_at) = (Rc::new(call), self.now);
        let ops_per_command = if self.shard_count > 1 {
            1
        } else {
            call.op_count()
        };
        for start in (0..call.op_count()).step_by(ops_per_command) {
            let (ops, fault) = (
                start..start + ops_per_command,
                (self.fault_injector)(node, &call),
            );
            let command = Command {
                worker,
                node,
                call: call.clone(),
                ops,
                sent_at,
                fault,
            };
            match fault {
                Some(Fault::DropCommand) => {
                    self.schedule(LINK_TIMEOUT, Message::LinkTimeout(command))
                }
                Some(Fault::DelayCommand(delay)) => self.schedule(delay, Message::ToRedis(command)),
                Some(Fault::RepeatCommand(delay)) => {
                    self.schedule(0, Message::ToRedis(command.clone()));
                    self.schedule(delay, Message::ToRedis(command));
                }
                _ => self.schedule(0, Message::ToRedis(command)),
            }
        }
    }

    pub(super) fn deliver(&mut self, message: Message) {
        match message {
            Message::ToRedis(command) => self.redis_backlog.push(command),
            Message::LinkTimeout(command) => self.deliver(command.create_failure(Scope::All)),
            Message::ToWorker(index, _) if self.workers[index].is_none() => {}
            Message::ToWorker(index, event) => self.with_worker(index, |worker, now| {
                (worker.slots).handle_event(worker.member.client(), &event, now);
                worker.member.handle_event(&event, now);
            }),
        }
    }

    /// Executes the commands that have reached Redis, and schedules their responses.
    pub(super) fn process_redis_backlog(&mut self) {
        if self.network == Network::Frozen {
            return;
        }
        let mut commands = std::mem::take(&mut self.redis_backlog);
        commands.retain(|command| {
            let scope = self.get_failure_scope(command);
            scope
                .inspect(|&scope| self.schedule(0, command.create_failure(scope)))
                .is_none()
        });
        let scripts = commands
            .iter()
            .map(|command| (&*command.call, command.ops.clone()));
        let replies = self.redis.execute(scripts, self.redis_epoch + self.now);
        for (command, reply) in commands.into_iter().zip(replies) {
            self.send_reply(command, &reply);
        }
    }

    /// Returns `None` if the shard of `command` is reachable.
    fn get_failure_scope(&self, command: &Command) -> Option<Scope> {
        if self.network == Network::Down || self.partitioned_nodes.contains(&command.node) {
            return Some(Scope::All);
        }
        let key_hash = BuildHasherDefault::<DefaultHasher>::new()
            .hash_one(command.call.key(command.ops.start));
        (self.failed_shards.contains(&(key_hash % self.shard_count))).then_some(Scope::Shard)
    }

    fn send_reply(&mut self, command: Command, reply: &[u8]) {
        let delays = match (self.network, command.fault) {
            (Network::LosesReplies, _) => {
                return self.schedule(0, command.create_failure(Scope::All));
            }
            (Network::DropsReplies, _) | (_, Some(Fault::DropReply)) => {
                return self.schedule(LINK_TIMEOUT, Message::LinkTimeout(command));
            }
            (_, Some(Fault::DelayReply(delay))) => &[delay][..],
            (_, Some(Fault::RepeatReply(delay))) => &[0, delay],
            _ => &[0],
        };
        for &delay in delays {
            let event = Event::Reply {
                id: command.call.id,
                ops: command.ops.clone(),
                reply: reply.to_vec(),
                latency: Duration::from_millis(
                    self.now + self.one_way_latency + delay - command.sent_at,
                ),
            };
            self.schedule(delay, Message::ToWorker(command.worker, event));
        }
    }

    fn schedule(&mut self, extra_delay: Millis, message: Message) {
        let arrives_at = self.now + self.one_way_latency + extra_delay;
        self.in_transit.entry(arrives_at).or_default().push(message);
    }
}
