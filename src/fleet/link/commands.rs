//! Routes each command to the server that owns its keys, and handles its reply.
//!
//! A command is retried only after a reply that proves that it was not executed.

use std::time::Instant;

use redis::{ServerError, Value};

use super::Link;
use super::connection::Command;
use super::discovery::compute_hash_slot;
use super::errors::{PeerKind, RecoveryAction, choose_recovery_action, format_redis_error};
use super::servers::format_reply_timeout;
use super::state::{Routes, ServerState};
use crate::fleet::message::{Event, Scope};

/// Allows two redirects during a slot migration, and one `NOSCRIPT` from each server.
const MAX_RETRIES: u8 = 5;

impl Link {
    pub(super) fn dispatch_command(&mut self, mut command: Command, now: Instant) {
        while self.is_cluster
            && let Some(first_key_command) = command.split_first_key()
        {
            self.route_command(first_key_command, now);
        }
        self.route_command(command, now);
    }

    /// Reads and handles all available replies on the connection `token`.
    pub(super) fn receive_replies(&mut self, token: usize) {
        while let Some(connection) = self.connections.get_mut(token) {
            let (command, sent_at, reply) = match connection.read_reply() {
                Ok(Some(completed)) => completed,
                Ok(None) => return,
                Err(error) => {
                    return self.close_connection(token, &format_redis_error(&error, None));
                }
            };
            let (server, is_idle) = (connection.server, connection.is_idle());
            match reply {
                Value::BulkString(reply) => self.events.push_back(Event::Reply {
                    id: command.call.id,
                    ops: command.ops,
                    reply,
                    latency: sent_at.elapsed(),
                }),
                Value::ServerError(error) => self.handle_error(token, command, error),
                _ => self.fail_on_server(server, command, "the reply is not a bulk string"),
            }
            // No reply is pending, so skip the read that would return `WouldBlock`.
            if is_idle {
                return;
            }
        }
    }

    /// Fails `command` because `server` is unavailable. The scope is one shard if another cluster
    /// node is available.
    pub(super) fn fail_on_server(&mut self, server: usize, command: Command, reason: &str) {
        let now = Instant::now();
        let is_other_available = |other| other != server && !self.is_unavailable(other, now);
        let scope = match self.is_cluster && self.routes.iter_servers().any(is_other_available) {
            true => Scope::Shard,
            false => Scope::All,
        };
        self.fail_command(command, scope, self.format_server_error(server, reason));
    }

    /// Whether the cluster connection `token` has a command in flight for longer than `timeout=`.
    pub(super) fn has_overdue_reply(&self, token: usize, now: Instant) -> bool {
        self.is_cluster
            && self.connections[token].get_oldest_command_age(now) > self.endpoint.timeout
    }

    fn is_unavailable(&self, server: usize, now: Instant) -> bool {
        match self.servers[server].state {
            ServerState::Connecting(_) => false,
            ServerState::Open(token) => self.has_overdue_reply(token, now),
            ServerState::Down(_) => true,
        }
    }

    fn route_command(&mut self, mut command: Command, now: Instant) {
        let server = match (&self.routes, command.redirect) {
            (_, Some((server, _))) => server,
            (Routes::Pending(_), None) => return self.pending_commands.push(command),
            (Routes::Failed(reason), None) => {
                return self.fail_command(command, Scope::All, reason.clone());
            }
            (Routes::Resolved(routes), None) if !self.is_cluster => routes[0].1,
            (Routes::Resolved(routes), None) => {
                let slot = compute_hash_slot(command.first_key());
                // An unassigned slot goes to the next or last node, which replies with an error or
                // a redirect.
                let index = routes.partition_point(|(slots, _)| *slots.end() < slot);
                routes[index.min(routes.len() - 1)].1
            }
        };
        let reason = match &self.servers[server].state {
            ServerState::Connecting(_) => return self.pending_commands.push(command),
            ServerState::Down(reason) => reason.clone(),
            &ServerState::Open(token) if self.has_overdue_reply(token, now) => {
                format_reply_timeout(self.endpoint.timeout)
            }
            &ServerState::Open(token) => {
                let connection = &mut self.connections[token];
                while connection.is_sharded
                    && let Some(first_key_command) = command.split_first_key()
                {
                    connection.enqueue_command(first_key_command, now);
                }
                return connection.enqueue_command(command, now);
            }
        };
        self.fail_on_server(server, command, &reason);
    }

    fn handle_error(&mut self, token: usize, mut command: Command, error: ServerError) {
        let (connection, now) = (&mut self.connections[token], Instant::now());
        let server = connection.server;
        let peer = match (self.is_cluster, connection.is_sharded) {
            (true, _) => PeerKind::ClusterNode,
            (false, true) => PeerKind::Proxy,
            (false, false) => PeerKind::Server,
        };
        let action = match choose_recovery_action(&error, peer, &self.servers[server].node.address)
        {
            action @ RecoveryAction::Fail { .. } => action,
            action if command.retry_count < MAX_RETRIES => action,
            _ => RecoveryAction::Fail {
                scope: if peer == PeerKind::Server {
                    Scope::All
                } else {
                    Scope::Shard
                },
                reconnect: false,
            },
        };
        match action {
            RecoveryAction::SendScriptSource => command.needs_script_source = true,
            RecoveryAction::SplitByKey => connection.is_sharded = true,
            RecoveryAction::Redirect { to, asking } => {
                let target = self.get_or_add_server(to.into());
                self.servers[target].redirected_at = Some(now);
                command.redirect = Some((target, asking));
                if !asking {
                    self.refresh_routes();
                }
            }
            RecoveryAction::Fail { scope, reconnect } => {
                if reconnect {
                    self.replace_connection(token, ServerState::Connecting(now));
                }
                self.refresh_routes();
                let reason =
                    self.format_server_error(server, &format_redis_error(&error.into(), None));
                return self.fail_command(command, scope, reason);
            }
        }
        command.retry_count += 1;
        self.dispatch_command(command, now);
    }

    fn format_server_error(&self, server: usize, reason: &str) -> String {
        match self.is_cluster {
            true => format!("{}: {reason}", self.servers[server].node.address),
            false => reason.to_owned(),
        }
    }

    fn fail_command(&mut self, command: Command, scope: Scope, reason: String) {
        if scope == Scope::Shard && self.health.record_shard_failure() {
            self.shard_warning = Some(reason.clone());
        }
        self.events.push_back(Event::Failed {
            id: command.call.id,
            ops: command.ops,
            scope,
            reason,
        });
    }
}
