//! The connection state of each server, and the routing table.

use std::ops::RangeInclusive;
use std::time::Instant;

use super::address::Node;

pub(super) struct Server {
    pub node: Node,
    pub state: ServerState,
    pub redirected_at: Option<Instant>,
    /// Whether a background thread is connecting to this server.
    pub is_connect_pending: bool,
}

pub(super) enum ServerState {
    /// The first connection attempt started at this time. Commands are queued.
    Connecting(Instant),
    /// The index of the connection in `Link::connections`.
    Open(usize),
    /// Commands fail immediately with this message. Each tick retries the connection.
    Down(String),
}

pub(super) enum Routes {
    /// The first topology query started at this time.
    Pending(Instant),
    Failed(String),
    /// The server index of each slot range, sorted by slot. Never empty.
    Resolved(Vec<(RangeInclusive<u16>, usize)>),
}

impl Routes {
    /// Yields the server index of each slot range, so an index may repeat.
    pub fn iter_servers(&self) -> impl Iterator<Item = usize> {
        let routes = match self {
            Self::Resolved(routes) => &routes[..],
            Self::Pending(_) | Self::Failed(_) => &[],
        };
        routes.iter().map(|&(_, server)| server)
    }

    pub fn contains_server(&self, server: usize) -> bool {
        self.iter_servers().any(|other| other == server)
    }
}
