//! The network address of a Redis server.

use std::fmt;
use std::path::PathBuf;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Address {
    Tcp { host: String, port: u16 },
    Unix(PathBuf),
}

impl Address {
    pub fn host(&self) -> Option<&str> {
        match self {
            Self::Tcp { host, .. } => Some(host),
            Self::Unix(_) => None,
        }
    }

    /// Returns the address for a `host` and `port` that this server reported. An empty `host` means
    /// this server's host.
    pub fn resolve_peer(&self, host: &str, port: u16) -> Self {
        let host = match host {
            "" => self.host().unwrap_or_default(),
            host => host.trim_matches(['[', ']']),
        };
        Self::Tcp {
            host: host.to_owned(),
            port,
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { host, port } => write!(f, "{}:{port}", host.escape_debug()),
            Self::Unix(path) => path.display().fmt(f),
        }
    }
}

/// A data node: a server that stores keys, as opposed to a sentinel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Node {
    pub address: Address,
    /// The node's `cluster-announce-hostname`, if it has one.
    pub host_name: Option<String>,
}

impl From<Address> for Node {
    fn from(address: Address) -> Self {
        Self {
            address,
            host_name: None,
        }
    }
}
