//! Maps Redis errors to recovery actions and log messages.

use redis::{ErrorKind, RedisError, ServerError};

use super::address::Address;
use super::endpoint::Endpoint;
use crate::fleet::message::Scope;

/// Limits a log message, because a script error may quote the entire script.
const MAX_MESSAGE_CHARS: usize = 300;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum RecoveryAction {
    SendScriptSource,
    SplitByKey,
    Redirect { to: Address, asking: bool },
    Fail { scope: Scope, reconnect: bool },
}

/// The kind of server that sent an error reply.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PeerKind {
    Server,
    ClusterNode,
    /// A single endpoint that proxies to several shards.
    Proxy,
}

pub(super) fn choose_recovery_action(
    error: &ServerError,
    peer: PeerKind,
    address: &Address,
) -> RecoveryAction {
    let (code, details) = (error.code(), error.details().unwrap_or_default());
    // Redis 6.2 wraps the error of a command inside a script in ERR.
    let error_matches = |pattern: &str| code == pattern || details.contains(pattern);
    if code == "NOSCRIPT" {
        return RecoveryAction::SendScriptSource;
    }
    if error_matches("CROSSSLOT") || error_matches("same slot") {
        return RecoveryAction::SplitByKey;
    }
    if peer == PeerKind::ClusterNode
        && matches!(code, "MOVED" | "ASK")
        && let Some((_slot, target)) = details.split_once(' ')
        && let Some((host, port)) = target.rsplit_once(':')
        && let Ok(port) = port.parse()
    {
        return RecoveryAction::Redirect {
            to: address.resolve_peer(host, port),
            asking: code == "ASK",
        };
    }
    let affects_all_shards =
        error_matches("NOAUTH") || error_matches("NOPERM") || error_matches("The cluster is down");
    let is_demoted = error_matches("READONLY") || error_matches("MASTERDOWN");
    RecoveryAction::Fail {
        scope: match peer == PeerKind::Server || affects_all_shards {
            true => Scope::All,
            false => Scope::Shard,
        },
        // Reconnecting repeats the DNS lookup and rereads the password file.
        reconnect: error_matches("NOAUTH") || (is_demoted && peer == PeerKind::Server),
    }
}

/// Formats `error` for the log. Redacts `password` and the arguments that Redis echoes for an
/// unknown command.
pub(super) fn format_redis_error(error: &RedisError, password: Option<&str>) -> String {
    let mut text = match (error.code(), error.detail()) {
        (Some(code), detail) => format!("{code} {}", detail.unwrap_or_default()),
        (None, _) if error.is_timeout() => "timed out".to_owned(),
        (None, _) => error
            .to_string()
            .replace("unexpected end of file", "the connection was closed"),
    };
    if let Some(password) = password {
        text = text.replace(password, "...");
    }
    let hint = match error.code() {
        Some("MOVED") => "; if the URL is a node of a cluster, add \"cluster\"",
        _ => "",
    };
    let text = text.split(", with args").next().unwrap_or_default();
    let replace_control = |character: char| {
        if character.is_control() {
            ' '
        } else {
            character
        }
    };
    String::from_iter(text.chars().take(MAX_MESSAGE_CHARS).map(replace_control)) + hint
}

/// Like [`format_redis_error`], for an error before the first script. Adds a remedy if TLS may be the cause.
pub(super) fn format_connect_error(
    error: &RedisError,
    endpoint: &Endpoint,
    password: Option<&str>,
) -> String {
    let message = format_redis_error(error, password);
    let was_rejected = error.kind() == ErrorKind::Parse
        || ["was closed", "reset by peer"]
            .iter()
            .any(|text| message.contains(text));
    match (&endpoint.tls, endpoint.addresses[0].host()) {
        (None, Some(_)) if was_rejected => message + "; if the server requires TLS, use rediss://",
        _ => message,
    }
}

#[cfg(test)]
mod tests {
    use redis::Value;

    use super::*;

    fn create_address(host: &str, port: u16) -> Address {
        let host = host.to_owned();
        Address::Tcp { host, port }
    }

    fn parse_recovery_action(line: &str, peer: PeerKind) -> RecoveryAction {
        match redis::parse_redis_value(format!("-{line}\r\n").as_bytes()) {
            Ok(Value::ServerError(error)) => {
                choose_recovery_action(&error, peer, &create_address("here", 1))
            }
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn parses_redirect_with_ipv6_or_empty_host() {
        for (target, host) in [("::1:7", "::1"), ("[::1]:7", "::1"), (":7", "here")] {
            let to = create_address(host, 7);
            assert_eq!(
                parse_recovery_action(&format!("ASK 5 {target}"), PeerKind::ClusterNode),
                RecoveryAction::Redirect { to, asking: true }
            );
        }
    }

    #[test]
    fn reconnects_on_readonly_error_of_each_redis_version() {
        for line in [
            "READONLY You can't write against a read only replica.",
            "ERR Error running script (call to f_0): @user_script:9: -READONLY You can't write",
        ] {
            let action = parse_recovery_action(line, PeerKind::Server);
            assert!(matches!(
                action,
                RecoveryAction::Fail {
                    reconnect: true,
                    ..
                }
            ));
        }
    }
}
