//! The connection handshake: authentication and detection of the server type.
//!
//! These functions block, and run on a background thread.

use std::collections::HashMap;

use redis::{RedisError, RedisResult, Value, cmd, from_redis_value, from_redis_value_ref};

use super::address::{Address, Node};
use super::endpoint::Endpoint;
use super::errors::format_connect_error;
use super::socket::Socket;
use crate::config::Topology;

pub(super) struct HandshakeResult {
    /// In non-blocking mode.
    pub socket: Socket,
    /// Whether the endpoint may distribute keys over several shards.
    pub is_sharded: bool,
}

/// Opens a script connection to `node`. The error message contains no password.
pub(super) fn open_connection(endpoint: &Endpoint, node: &Node) -> Result<HandshakeResult, String> {
    let password = endpoint.read_password();
    let format_error =
        |error: RedisError| format_connect_error(&error, endpoint, password.as_deref());
    let (socket, hello) = send_hello(endpoint, node, password.as_deref()).map_err(format_error)?;
    let get_field = |name| {
        let text = hello.get(name).map(from_redis_value_ref::<String>);
        text.and_then(Result::ok).unwrap_or_default()
    };
    if get_field("mode") == "sentinel" {
        return Err("the server is a sentinel; add sentinel=MASTER".into());
    }
    if matches!(endpoint.topology, Topology::Sentinel(_)) && get_field("role") == "replica" {
        return Err("the server that the sentinel names is a replica".into());
    }
    // A proxy routes a script by its first key and reports no error for the other keys, so
    // multi-key commands require a verified standalone server. A proxy that forwards `HELLO` to its
    // shards returns no connection `id`.
    let is_standalone = ["redis", "valkey"].contains(&&*get_field("server"))
        && get_field("mode") == "standalone"
        && matches!(hello.get("id"), Some(Value::Int(1..)));
    socket
        .set_nonblocking()
        .map_err(|error| format_error(error.into()))?;
    Ok(HandshakeResult {
        socket,
        is_sharded: !is_standalone,
    })
}

/// Connects to `node`, and returns the fields of the `HELLO` reply. They are empty for a proxy.
///
/// A proxy rejects an unknown command or closes the connection. `HELLO` is tried twice, so that one
/// transient disconnect does not classify a server as a proxy.
fn send_hello(
    endpoint: &Endpoint,
    node: &Node,
    password: Option<&str>,
) -> RedisResult<(Socket, HashMap<String, Value>)> {
    for _ in 0..2 {
        let mut socket = connect_to_data_node(endpoint, node, password)?;
        match socket.query(cmd("HELLO").arg(2)) {
            Ok(reply) => return Ok((socket, from_redis_value(reply).unwrap_or_default())),
            Err(error) if error.is_timeout() => return Err(error),
            Err(error) if error.code().is_some() => break,
            Err(_) => {}
        }
    }
    let mut socket = connect_to_data_node(endpoint, node, password)?;
    send_ping(&mut socket)?;
    Ok((socket, HashMap::new()))
}

/// Connects to `node`, authenticates with `password`, and selects the database.
pub(super) fn connect_to_data_node(
    endpoint: &Endpoint,
    node: &Node,
    password: Option<&str>,
) -> RedisResult<Socket> {
    let mut socket = Socket::open(endpoint, &node.address, node.host_name.as_deref())?;
    let is_password_not_required = |error: &RedisError| {
        let detail = error.detail().unwrap_or_default();
        detail.contains("without any password configured") || detail.contains("no password is set")
    };
    match authenticate(&mut socket, endpoint.user.as_deref(), password) {
        Err(error) if !is_password_not_required(&error) => return Err(error),
        _ => {}
    }
    if endpoint.database != 0 {
        socket.query(cmd("SELECT").arg(endpoint.database))?;
    }
    Ok(socket)
}

/// Connects to a sentinel, and authenticates as the first user that accepts `password`.
///
/// The URL's credentials may be valid only on the primary, so a sentinel that requires no
/// authentication is used even if it rejects them.
pub(super) fn connect_to_sentinel(
    endpoint: &Endpoint,
    address: &Address,
    password: Option<&str>,
) -> RedisResult<Socket> {
    let mut socket = Socket::open(endpoint, address, None)?;
    let mut result = Ok(());
    for user in endpoint.list_sentinel_users() {
        result = authenticate(&mut socket, user, password);
        if !result.as_ref().is_err_and(|error| error.code().is_some()) {
            break;
        }
    }
    match result {
        Err(error) if error.code().is_none() || send_ping(&mut socket).is_err() => Err(error),
        _ => Ok(socket),
    }
}

fn authenticate(
    socket: &mut Socket,
    user: Option<&str>,
    password: Option<&str>,
) -> RedisResult<()> {
    if let Some(password) = password {
        socket.query(cmd("AUTH").arg(user).arg(password))?;
    }
    Ok(())
}

fn send_ping(socket: &mut Socket) -> RedisResult<()> {
    match socket.query(&cmd("PING")) {
        Err(error) if error.code() != Some("NOPERM") => Err(error),
        _ => Ok(()),
    }
}
