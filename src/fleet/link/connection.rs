//! A non-blocking, pipelined connection. Replies arrive in the order of the commands.

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, Instant};

use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use redis::{RedisResult, Value};

use super::handshake::HandshakeResult;
use super::socket::Socket;
use crate::fleet::message::{Call, Script};

/// A range of a call's operations, executed as one script invocation.
#[derive(Clone)]
pub(super) struct Command {
    pub call: Rc<Call>,
    pub ops: Range<usize>,
    /// The index of the server in a cluster redirect, and whether the redirect was `ASK`.
    pub redirect: Option<(usize, bool)>,
    /// The number of retries after redirects, `NOSCRIPT` or `CROSSSLOT`.
    pub retry_count: u8,
    pub needs_script_source: bool,
}

pub(super) struct Connection {
    /// The index of its server in `Link::servers`.
    pub server: usize,
    pub is_sharded: bool,
    pub opened_at: Instant,
    socket: Socket,
    write_buffer: Vec<u8>,
    is_write_blocked: bool,
    /// Commands that await a reply, with their send times, oldest first. `None` is an `ASKING`.
    in_flight: VecDeque<(Option<Command>, Instant)>,
    /// Scripts already sent with `EVAL`. The first use avoids `EVALSHA`, because a retry after
    /// `NOSCRIPT` would reorder commands.
    loaded_scripts: Vec<&'static Script>,
}

impl Command {
    pub fn new(call: Call) -> Self {
        Self {
            ops: 0..call.op_count(),
            call: Rc::new(call),
            redirect: None,
            retry_count: 0,
            needs_script_source: false,
        }
    }

    pub fn first_key(&self) -> &[u8] {
        self.call.key(self.ops.start)
    }

    /// Splits off the leading operations on the first key. Returns `None` if there is no other key.
    pub fn split_first_key(&mut self) -> Option<Self> {
        let first_key_bytes = self.first_key();
        let split_index = self
            .ops
            .clone()
            .find(|&op| self.call.key(op) != first_key_bytes)?;
        let ops = std::mem::replace(&mut self.ops.start, split_index)..split_index;
        Some(Self {
            ops,
            ..self.clone()
        })
    }
}

impl Connection {
    /// Registers the socket with `epoll` under `token`.
    pub fn new(
        handshake_result: HandshakeResult,
        server: usize,
        epoll: &Epoll,
        token: usize,
    ) -> nix::Result<Self> {
        let readable = EpollEvent::new(EpollFlags::EPOLLIN, token as u64);
        epoll.add(&handshake_result.socket, readable)?;
        Ok(Self {
            server,
            is_sharded: handshake_result.is_sharded,
            opened_at: Instant::now(),
            socket: handshake_result.socket,
            write_buffer: Vec::new(),
            is_write_blocked: false,
            in_flight: VecDeque::new(),
            loaded_scripts: Vec::new(),
        })
    }

    pub fn enqueue_command(&mut self, command: Command, now: Instant) {
        if let Some((_, true)) = command.redirect {
            redis::cmd("ASKING").write_packed_command(&mut self.write_buffer);
            self.in_flight.push_back((None, now));
        }
        let script = command.call.script;
        let is_loaded = self
            .loaded_scripts
            .iter()
            .any(|&other| std::ptr::eq(other, script));
        if !is_loaded {
            self.loaded_scripts.push(script);
        }
        let use_evalsha = is_loaded && !command.needs_script_source;
        let redis_command = command.call.build_command(command.ops.clone(), use_evalsha);
        redis_command.write_packed_command(&mut self.write_buffer);
        self.in_flight.push_back((Some(command), now));
    }

    /// Writes `write_buffer` until the socket would block, and polls for `EPOLLOUT` if data
    /// remains.
    pub fn flush(&mut self, epoll: &Epoll, token: usize) -> std::io::Result<()> {
        if self.write_buffer.is_empty() && !self.is_write_blocked {
            return Ok(());
        }
        let is_write_blocked = !self.socket.write(&mut self.write_buffer)?;
        if std::mem::replace(&mut self.is_write_blocked, is_write_blocked) != is_write_blocked {
            let mut interest = EpollFlags::EPOLLIN;
            interest.set(EpollFlags::EPOLLOUT, is_write_blocked);
            epoll.modify(&self.socket, &mut EpollEvent::new(interest, token as u64))?;
        }
        Ok(())
    }

    /// Returns the next completed command with its send time and reply, or `None` if no reply is
    /// complete.
    pub fn read_reply(&mut self) -> RedisResult<Option<(Command, Instant, Value)>> {
        while let Some(reply) = self.socket.read()? {
            match self.in_flight.pop_front() {
                Some((Some(command), sent_at)) => return Ok(Some((command, sent_at, reply))),
                Some((None, _)) => {}
                None => {
                    reply.extract_error()?;
                    return Err(std::io::Error::other(
                        "received a reply with no command in flight",
                    )
                    .into());
                }
            }
        }
        Ok(None)
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight.is_empty()
    }

    /// Returns the time since the oldest in-flight command was sent, or zero if there is none.
    pub fn get_oldest_command_age(&self, now: Instant) -> Duration {
        let oldest_command = self.in_flight.front();
        oldest_command.map_or(Duration::ZERO, |&(_, sent_at)| now - sent_at)
    }

    /// Deregisters and closes the socket. Returns the commands that were still in flight.
    pub fn close(self, epoll: &Epoll) -> impl Iterator<Item = Command> + use<> {
        // `close` does not deregister a descriptor that a process forked by Lua has inherited.
        let _ = epoll.delete(&self.socket);
        self.in_flight
            .into_iter()
            .filter_map(|(command, _)| command)
    }
}
