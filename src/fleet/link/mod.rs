//! A worker's client for one `origin_limit_redis`. It accepts `Call`s and produces `Event`s.
//!
//! The worker writes commands and reads replies on non-blocking sockets. Blocking operations run on
//! background threads: DNS lookups, password file reads, handshakes and topology discovery.

mod address;
mod commands;
mod connection;
mod discovery;
mod endpoint;
mod errors;
mod files;
mod handshake;
mod race;
mod servers;
mod socket;
mod state;
mod tls;

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use slab::Slab;

use self::connection::{Command, Connection};
pub(super) use self::discovery::compute_hash_slot;
use self::discovery::{ALL_SLOTS, Discovery, SlotMap};
pub use self::endpoint::Endpoint;
use self::handshake::HandshakeResult;
use self::state::{Routes, Server};
use super::health::Health;
use super::message::{Call, Event};
use crate::config::Topology;

/// The interval of timeout checks and reconnection attempts.
const TICK_INTERVAL: Duration = Duration::from_millis(200);

/// The maximum time that an exiting worker waits for its pending calls.
const EXIT_TIMEOUT: Duration = Duration::from_millis(100);

/// `epoll` tokens outside the range of connection indices.
const WAKEUP_TOKEN: u64 = u64::MAX;
const TIMER_TOKEN: u64 = u64::MAX - 1;

/// After [`Link::send_call`] and [`Link::poll`], the caller must drain [`Link::next_event`].
pub struct Link {
    endpoint: Arc<Endpoint>,
    is_cluster: bool,
    health: Rc<Health>,
    epoll: Epoll,
    timer: TimerFd,
    worker_sender: WorkerSender,
    messages: mpsc::Receiver<BackgroundMessage>,
    /// `None` for `Topology::Single`.
    discovery: Option<Discovery>,
    routes: Routes,
    servers: Slab<Server>,
    /// Current connections, and replaced ones that still have commands in flight.
    connections: Slab<Connection>,
    /// Commands that wait for the slot map or for a connection, oldest first.
    pending_commands: Vec<Command>,
    events: VecDeque<Event>,
    shard_warning: Option<String>,
}

/// A result that a background thread sends to the worker.
enum BackgroundMessage {
    Connected(usize, Result<HandshakeResult, String>),
    Routes(Result<SlotMap, String>),
}

#[derive(Clone)]
struct WorkerSender {
    messages: mpsc::Sender<BackgroundMessage>,
    wakeup: Arc<EventFd>,
}

impl Link {
    pub fn start(endpoint: Endpoint, health: Rc<Health>) -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let wakeup = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        epoll.add(&wakeup, EpollEvent::new(EpollFlags::EPOLLIN, WAKEUP_TOKEN))?;
        let flags = TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK;
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, flags)?;
        timer.set(
            Expiration::Interval(TICK_INTERVAL.into()),
            TimerSetTimeFlags::empty(),
        )?;
        epoll.add(&timer, EpollEvent::new(EpollFlags::EPOLLIN, TIMER_TOKEN))?;

        let (sender, messages) = mpsc::channel();
        let mut link = Self {
            is_cluster: endpoint.topology == Topology::Cluster,
            endpoint: Arc::new(endpoint),
            health,
            epoll,
            timer,
            worker_sender: WorkerSender {
                messages: sender,
                wakeup: Arc::new(wakeup),
            },
            messages,
            discovery: None,
            routes: Routes::Pending(Instant::now()),
            servers: Slab::new(),
            connections: Slab::new(),
            pending_commands: Vec::new(),
            events: VecDeque::new(),
            shard_warning: None,
        };
        link.health.set_sharded(link.is_cluster);
        if link.endpoint.topology == Topology::Single {
            let node = link.endpoint.addresses[0].clone().into();
            link.set_routes(Ok(vec![(ALL_SLOTS, node)]));
        } else {
            let worker_sender = link.worker_sender.clone();
            let on_result = move |map| worker_sender.send(BackgroundMessage::Routes(map));
            link.discovery = Some(Discovery::start(link.endpoint.clone(), on_result)?);
        }
        Ok(link)
    }

    /// Returns a file descriptor that is readable when [`Link::poll`] has events to process.
    pub fn poll_fd(&self) -> RawFd {
        self.epoll.0.as_raw_fd()
    }

    pub fn send_call(&mut self, call: Call) {
        self.send_calls([call]);
    }

    /// Sends `calls` with one write per connection.
    pub fn send_calls(&mut self, calls: impl IntoIterator<Item = Call>) {
        let mut calls = calls
            .into_iter()
            .filter(|call| call.op_count() > 0)
            .peekable();
        if calls.peek().is_none() {
            return;
        }
        let now = Instant::now();
        // If the worker was stalled, an overdue reply may already be in the socket buffer.
        if self
            .connections
            .iter()
            .any(|(token, _)| self.has_overdue_reply(token, now))
        {
            self.poll();
        }
        calls.for_each(|call| self.dispatch_command(Command::new(call), now));
        self.flush_connections();
    }

    /// Processes available replies, background results and timer ticks, without blocking.
    pub fn poll(&mut self) {
        self.process_events(EpollTimeout::ZERO);
    }

    pub fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    /// Takes the error message of a failed shard. It is set in one worker per node, at most once a
    /// minute.
    pub fn take_shard_warning(&mut self) -> Option<String> {
        self.shard_warning.take()
    }

    /// Blocks until all calls have completed, for at most `EXIT_TIMEOUT`. Called at worker exit.
    pub fn drain_calls(&mut self) {
        let deadline = Instant::now() + EXIT_TIMEOUT;
        let is_idle = |(_, connection): (usize, &Connection)| connection.is_idle();
        while !(self.pending_commands.is_empty() && self.connections.iter().all(is_idle))
            && let Some(remaining) = deadline.checked_duration_since(Instant::now())
        {
            self.process_events(EpollTimeout::from(remaining.as_millis() as u16 + 1));
        }
    }

    fn process_events(&mut self, timeout: EpollTimeout) {
        let mut ready_events = [EpollEvent::empty(); 64];
        let ready_count = self.epoll.wait(&mut ready_events, timeout).unwrap_or(0);
        let (mut has_messages, mut is_tick) = (false, false);
        for event in &ready_events[..ready_count] {
            match event.data() {
                WAKEUP_TOKEN => has_messages = self.worker_sender.wakeup.read().is_ok(),
                TIMER_TOKEN => is_tick = self.timer.wait().is_ok(),
                token => self.receive_replies(token as usize),
            }
        }
        while has_messages && let Ok(message) = self.messages.try_recv() {
            match message {
                BackgroundMessage::Connected(server, handshake_result) => {
                    self.handle_connect_result(server, handshake_result)
                }
                BackgroundMessage::Routes(map) => self.set_routes(map),
            }
        }
        if is_tick {
            self.handle_tick();
        }
        if has_messages || is_tick {
            let now = Instant::now();
            for command in std::mem::take(&mut self.pending_commands) {
                self.dispatch_command(command, now);
            }
        }
        self.flush_connections();
    }

    fn flush_connections(&mut self) {
        let write_errors = self
            .connections
            .iter_mut()
            .filter_map(|(token, connection)| {
                Some((token, connection.flush(&self.epoll, token).err()?))
            });
        for (token, error) in Vec::from_iter(write_errors) {
            self.close_connection(token, &errors::format_redis_error(&error.into(), None));
        }
    }

    fn refresh_routes(&self) {
        self.discovery.iter().for_each(Discovery::refresh);
    }
}

impl WorkerSender {
    fn send(&self, message: BackgroundMessage) {
        if self.messages.send(message).is_ok() {
            let _ = self.wakeup.write(1);
        }
    }
}
