//! Topology discovery: a background thread queries the cluster or the sentinels for the primaries.

use std::io;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread::sleep;
use std::time::{Duration, SystemTime};

use redis::{RedisResult, Value, cmd, from_redis_value_ref};

use super::address::{Address, Node};
use super::endpoint::Endpoint;
use super::errors::format_connect_error;
use super::handshake::{connect_to_data_node, connect_to_sentinel};
use super::race::race_attempts;
use super::socket::Socket;
use crate::background;
use crate::config::Topology;

const SLOT_COUNT: u16 = 16_384;
pub(super) const ALL_SLOTS: RangeInclusive<u16> = 0..=SLOT_COUNT - 1;

/// The minimum interval between two topology queries.
const MIN_QUERY_INTERVAL: Duration = Duration::from_millis(200);

const SENTINEL_POLL_INTERVAL: Duration = Duration::from_millis(500);

/// After this many refreshes with an unchanged map, another server is queried, because the current
/// one may be partitioned.
const MAX_STALE_REPLIES: u32 = 4;

/// The primary of each slot range, sorted by slot.
pub(super) type SlotMap = Vec<(RangeInclusive<u16>, Node)>;

/// The handle of the discovery thread, which exits when the handle is dropped.
pub(super) struct Discovery(SyncSender<()>);

/// A connection to a cluster node or sentinel that answers topology queries.
struct TopologySource {
    node: Node,
    socket: Socket,
}

impl Discovery {
    /// Starts the thread, which calls `on_result` with each changed slot map and each query error.
    pub fn start(
        endpoint: Arc<Endpoint>,
        on_result: impl Fn(Result<SlotMap, String>) + Send + 'static,
    ) -> io::Result<Self> {
        let (sender, refresh_requests) = mpsc::sync_channel(1);
        background::spawn_thread(move || run_discovery(&endpoint, &refresh_requests, on_result))?;
        Ok(Self(sender))
    }

    /// Requests another topology query. Does not block.
    pub fn refresh(&self) {
        let _ = self.0.try_send(());
    }
}

pub fn compute_hash_slot(key: &[u8]) -> u16 {
    // Keys contain no hash tags: `prefix=` cannot contain braces, and zone names are escaped.
    crc16::State::<crc16::XMODEM>::calculate(key) % SLOT_COUNT
}

fn run_discovery(
    endpoint: &Arc<Endpoint>,
    refresh_requests: &Receiver<()>,
    on_result: impl Fn(Result<SlotMap, String>),
) {
    let is_cluster = endpoint.topology == Topology::Cluster;
    let mut candidates = Vec::from_iter(endpoint.addresses.iter().cloned().map(Node::from));
    let (mut source, mut current_map, mut stale_reply_count) = (None::<TopologySource>, None, 0);
    loop {
        let repeated_query = source.take().and_then(|source| source.query(endpoint).ok());
        let result = repeated_query.map_or_else(|| query_candidates(endpoint, &candidates), Ok);
        let has_failed = result.is_err();
        match result {
            Ok((responder, map)) => {
                if current_map.as_ref() != Some(&map) {
                    // The seed nodes in the URLs may be removed from the cluster before the next
                    // query.
                    if is_cluster {
                        candidates = list_candidates(endpoint, &map);
                    }
                    (current_map, stale_reply_count) = (Some(map.clone()), 0);
                    on_result(Ok(map));
                }
                if stale_reply_count < MAX_STALE_REPLIES {
                    source = Some(responder);
                } else {
                    stale_reply_count = 0;
                    let index = candidates.iter().position(|node| *node == responder.node);
                    candidates.rotate_left(index.map_or(0, |index| index + 1));
                }
            }
            Err(reason) => on_result(Err(reason)),
        }
        sleep(MIN_QUERY_INTERVAL);
        // A cluster signals changes with redirects. Sentinels must be polled, because a replaced
        // primary accepts writes for several seconds and then discards them.
        let refresh_request = match (is_cluster, has_failed) {
            (_, true) => refresh_requests.recv_timeout(Duration::ZERO),
            (true, false) => refresh_requests.recv().map_err(RecvTimeoutError::from),
            (false, false) => refresh_requests.recv_timeout(compute_next_poll_delay()),
        };
        match refresh_request {
            Ok(()) => stale_reply_count += 1,
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

/// Returns the time until the next wall-clock multiple of `SENTINEL_POLL_INTERVAL`. Aligned polls
/// make all workers switch to a new primary at the same time.
fn compute_next_poll_delay() -> Duration {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    SENTINEL_POLL_INTERVAL
        - Duration::from_nanos((now.as_nanos() % SENTINEL_POLL_INTERVAL.as_nanos()) as u64)
}

fn list_candidates(endpoint: &Endpoint, map: &SlotMap) -> Vec<Node> {
    let configured = endpoint.addresses.iter().cloned().map(Node::from);
    let mut nodes: Vec<Node> = Vec::new();
    for node in configured.chain(map.iter().map(|(_, node)| node.clone())) {
        if !nodes.iter().any(|other| other.address == node.address) {
            nodes.push(node);
        }
    }
    nodes
}

fn query_candidates(
    endpoint: &Arc<Endpoint>,
    candidates: &[Node],
) -> Result<(TopologySource, SlotMap), String> {
    let is_cluster = endpoint.topology == Topology::Cluster;
    let password = match is_cluster {
        true => endpoint.read_password(),
        false => endpoint.read_sentinel_password(),
    };
    let attempt = {
        let (endpoint, password) = (endpoint.clone(), password.clone());
        move |node: Node| {
            let socket = match is_cluster {
                true => connect_to_data_node(&endpoint, &node, password.as_deref())?,
                false => connect_to_sentinel(&endpoint, &node.address, password.as_deref())?,
            };
            TopologySource { node, socket }.query(&endpoint)
        }
    };
    race_attempts(candidates.to_vec(), attempt).map_err(|error| {
        let message = format_connect_error(&error, endpoint, password.as_deref());
        match error.code() {
            Some("NOAUTH" | "WRONGPASS") if !is_cluster => {
                message + "; set the sentinels' credentials with sentinel_password_file= and sentinel_user="
            }
            _ => message,
        }
    })
}

impl TopologySource {
    fn query(mut self, endpoint: &Endpoint) -> RedisResult<(Self, SlotMap)> {
        let address = &self.node.address;
        let map = match &endpoint.topology {
            Topology::Sentinel(master) => {
                let mut command = cmd("SENTINEL");
                command.arg("GET-MASTER-ADDR-BY-NAME").arg(master);
                let primary: Option<(String, u16)> =
                    from_redis_value_ref(&self.socket.query(&command)?)?;
                let (host, port) = primary.ok_or_else(|| {
                    io::Error::other(format!("the sentinel knows no primary \"{master}\""))
                })?;
                vec![(ALL_SLOTS, address.resolve_peer(&host, port).into())]
            }
            Topology::Cluster | Topology::Single => {
                let reply = self.socket.query(cmd("CLUSTER").arg("SLOTS"))?;
                let ranges = reply.as_sequence().unwrap_or_default().iter();
                let mut map =
                    Vec::from_iter(ranges.filter_map(|range| parse_slot_range(range, address)));
                map.sort_by_key(|(slots, _)| *slots.start());
                map
            }
        };
        if map.is_empty() {
            return Err(io::Error::other("the cluster has no slots").into());
        }
        Ok((self, map))
    }
}

/// Parses one element of the `CLUSTER SLOTS` reply from the server at `source`.
fn parse_slot_range(range: &Value, source: &Address) -> Option<(RangeInclusive<u16>, Node)> {
    let parse_number = |value| from_redis_value_ref::<u16>(value).ok();
    let parse_string = |value| from_redis_value_ref::<String>(value).ok();
    let [first_slot, last_slot, primary, ..] = range.as_sequence()? else {
        return None;
    };
    let [host, port, rest @ ..] = primary.as_sequence()? else {
        return None;
    };
    let metadata = rest.get(1).and_then(Value::as_map_iter);
    let host_name = metadata
        .into_iter()
        .flatten()
        .find(|(name, _)| parse_string(name).as_deref() == Some("hostname"));
    let node = Node {
        address: source.resolve_peer(&parse_string(host).unwrap_or_default(), parse_number(port)?),
        host_name: host_name.and_then(|(_, name)| parse_string(name)),
    };
    Some((parse_number(first_slot)?..=parse_number(last_slot)?, node))
}
