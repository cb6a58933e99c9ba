//! Maintains one connection to each data node.

use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::address::Node;
use super::connection::Connection;
use super::discovery::SlotMap;
use super::handshake::{self, HandshakeResult};
use super::state::{Routes, Server, ServerState};
use super::{BackgroundMessage, Link};
use crate::background;
use crate::fleet::message::Event;

/// How long a replaced connection waits for late replies. A suspended Redis executes its buffered
/// commands when it resumes, and the replies determine the refunds.
const LATE_REPLY_TIMEOUT: Duration = Duration::from_secs(60);

/// The minimum interval between connections to a server that closes them immediately.
const MIN_RECONNECT_INTERVAL: Duration = Duration::from_millis(20);

/// How long a server that owns no slots is retained after the last redirect to it.
const REDIRECT_TARGET_TTL: Duration = Duration::from_secs(30);

impl Link {
    /// Returns the index of the server for `node`. Adds it and starts to connect if it is new.
    pub(super) fn get_or_add_server(&mut self, node: Node) -> usize {
        let mut servers = self.servers.iter_mut();
        if let Some((index, server)) =
            servers.find(|(_, server)| server.node.address == node.address)
        {
            server.node.host_name = node.host_name.or(server.node.host_name.take());
            return index;
        }
        let index = self.servers.insert(Server {
            node,
            state: ServerState::Connecting(Instant::now()),
            redirected_at: None,
            is_connect_pending: false,
        });
        self.start_connecting(index, Duration::ZERO);
        index
    }

    pub(super) fn set_routes(&mut self, map: Result<SlotMap, String>) {
        match map {
            Ok(map) => {
                let previous = Vec::from_iter(self.routes.iter_servers());
                let routes = map
                    .into_iter()
                    .map(|(slots, node)| (slots, self.get_or_add_server(node)));
                self.routes = Routes::Resolved(routes.collect());
                // A promoted replica may lack the last writes of the previous primary.
                if previous
                    .into_iter()
                    .any(|server| !self.routes.contains_server(server))
                {
                    self.events.push_back(Event::Disconnected);
                }
            }
            Err(_) if matches!(self.routes, Routes::Resolved(_)) => {}
            Err(reason) => self.routes = Routes::Failed(format!("cannot connect: {reason}")),
        }
    }

    pub(super) fn handle_connect_result(
        &mut self,
        server: usize,
        handshake_result: Result<HandshakeResult, String>,
    ) {
        let token = self.connections.vacant_key();
        let connection = handshake_result.and_then(|handshake_result| {
            Connection::new(handshake_result, server, &self.epoll, token)
                .map_err(|error| error.to_string())
        });
        let state = match connection {
            Ok(connection) => ServerState::Open(self.connections.insert(connection)),
            Err(reason) => ServerState::Down(format!("cannot connect: {reason}")),
        };
        let server = &mut self.servers[server];
        server.is_connect_pending = false;
        let previous = std::mem::replace(&mut server.state, state);
        if self.is_cluster
            && matches!(
                (previous, &server.state),
                (ServerState::Down(_), ServerState::Open(_))
            )
        {
            self.events.push_back(Event::Disconnected);
        }
    }

    /// Sets the server of connection `token` to `state` and reconnects. The old connection only
    /// receives its pending replies.
    pub(super) fn replace_connection(&mut self, token: usize, state: ServerState) {
        if !self.is_current(token) {
            return;
        }
        let connection = &self.connections[token];
        let (server, age) = (connection.server, connection.opened_at.elapsed());
        self.servers[server].state = state;
        if self.routes.contains_server(server) {
            self.events.push_back(Event::Disconnected);
        }
        self.start_connecting(server, MIN_RECONNECT_INTERVAL.saturating_sub(age));
    }

    /// Closes the connection `token`, and fails its in-flight commands.
    pub(super) fn close_connection(&mut self, token: usize, reason: &str) {
        self.replace_connection(token, ServerState::Connecting(Instant::now()));
        let connection = self.connections.remove(token);
        let server = connection.server;
        for command in connection.close(&self.epoll) {
            self.fail_on_server(server, command, reason);
        }
    }

    /// Replaces timed-out connections, reconnects to servers that are down, and removes unused
    /// ones.
    pub(super) fn handle_tick(&mut self) {
        let (now, idle_timeout) = (Instant::now(), self.endpoint.idle_timeout());
        for token in Vec::from_iter(self.connections.iter().map(|(token, _)| token)) {
            let oldest_command_age = self.connections[token].get_oldest_command_age(now);
            if oldest_command_age > idle_timeout {
                self.replace_connection(
                    token,
                    ServerState::Down(format_reply_timeout(idle_timeout)),
                );
            }
            if oldest_command_age > self.endpoint.timeout {
                self.refresh_routes();
            }
            let is_drained = self.connections[token].is_idle() && !self.is_current(token);
            if is_drained || oldest_command_age > idle_timeout + LATE_REPLY_TIMEOUT {
                self.close_connection(token, &format_reply_timeout(idle_timeout));
            }
        }
        for server in Vec::from_iter(self.servers.iter().map(|(server, _)| server)) {
            self.update_server_state(server, now);
        }
        if matches!(self.routes, Routes::Pending(started_at) if self.has_connect_timed_out(started_at, now))
        {
            self.set_routes(Err("timed out".into()));
        }
    }

    fn update_server_state(&mut self, index: usize, now: Instant) {
        let server = &self.servers[index];
        let is_redirected_to = server
            .redirected_at
            .is_some_and(|redirected_at| now - redirected_at < REDIRECT_TARGET_TTL);
        let is_needed = is_redirected_to || self.routes.contains_server(index);
        match server.state {
            ServerState::Connecting(started_at) if self.has_connect_timed_out(started_at, now) => {
                self.servers[index].state = ServerState::Down("cannot connect: timed out".into());
            }
            ServerState::Open(_) if !is_needed => {
                self.servers[index].state = ServerState::Down("the server owns no slots".into());
            }
            ServerState::Down(_) if is_needed => {
                self.refresh_routes();
                self.start_connecting(index, Duration::ZERO);
            }
            ServerState::Down(_) => {
                let mut connections = self.connections.iter();
                let is_in_use = connections.any(|(_, connection)| connection.server == index);
                if !is_in_use && !server.is_connect_pending && self.pending_commands.is_empty() {
                    self.servers.remove(index);
                }
            }
            ServerState::Connecting(_) | ServerState::Open(_) => {}
        }
    }

    /// Bounds a whole connection attempt, because a DNS lookup has no timeout and cannot be
    /// cancelled.
    fn has_connect_timed_out(&self, started_at: Instant, now: Instant) -> bool {
        now - started_at > 3 * self.endpoint.idle_timeout()
    }

    fn is_current(&self, token: usize) -> bool {
        let server = &self.servers[self.connections[token].server];
        matches!(server.state, ServerState::Open(open) if open == token)
    }

    /// Starts a connection attempt to server `index` after `delay`, unless one is pending.
    fn start_connecting(&mut self, index: usize, delay: Duration) {
        let server = &mut self.servers[index];
        if server.is_connect_pending {
            return;
        }
        let (endpoint, node) = (Arc::clone(&self.endpoint), server.node.clone());
        let worker_sender = self.worker_sender.clone();
        let thread = background::spawn_thread(move || {
            sleep(delay);
            worker_sender.send(BackgroundMessage::Connected(
                index,
                handshake::open_connection(&endpoint, &node),
            ));
        });
        match thread {
            Ok(_) => server.is_connect_pending = true,
            Err(error) => {
                server.state = ServerState::Down(format!("cannot start a thread: {error}"))
            }
        }
    }
}

pub(super) fn format_reply_timeout(timeout: Duration) -> String {
    format!("no reply within {} ms", timeout.as_millis())
}
