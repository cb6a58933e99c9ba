//! The lease script, and the encoding of its arguments and replies.

use std::sync::LazyLock;

use crate::fleet::client::wire::define_script;
use crate::fleet::message::Script;
use crate::limiter::{Millis, Permits, saturate_to_u32};

pub(super) static SCRIPT: LazyLock<Script> = define_script!(
    include_str!("../scripts/set_value.lua"),
    include_str!("../scripts/leases.lua"),
    include_str!("../scripts/dispatch.lua"),
);

/// A worker's slot state for one key.
pub(super) struct Update {
    pub worker_id: u64,
    pub node: u64,
    /// Redis ignores an update unless this exceeds the lease's stored sequence number.
    pub sequence: u64,
    /// The slots released since the previous update.
    pub released: Permits,
    pub held: Permits,
    /// The slots that in-flight updates have requested.
    pub pending_slots: Permits,
    pub round_trip: Millis,
}

pub(super) struct Reply<'r> {
    pub is_stale: bool,
    /// The fleet's slots in use before this update's requests.
    pub in_flight: Permits,
    pub has_wait_queue: bool,
    /// The delay before a queued request should retry.
    pub retry_ms: Millis,
    grants: &'r [u8],
}

impl Update {
    pub fn encode(&self, bytes: &mut Vec<u8>) {
        bytes.extend(self.worker_id.to_le_bytes());
        bytes.extend(self.node.to_le_bytes());
        let max_held = self.held + self.pending_slots;
        for number in [self.sequence, self.released, self.held, max_held] {
            bytes.extend(&number.to_le_bytes()[..6]);
        }
        bytes.extend((self.round_trip.min(1000) as u16).to_le_bytes());
    }
}

/// Appends a request to an encoded [`Update`].
pub(super) fn encode_request(cost: Permits, limit: Permits, is_queued: bool, bytes: &mut Vec<u8>) {
    bytes.extend(saturate_to_u32(cost).to_le_bytes());
    bytes.extend(saturate_to_u32(limit).to_le_bytes());
    bytes.push(is_queued.into());
}

impl<'r> Reply<'r> {
    pub fn decode(reply: &'r [u8]) -> Option<Self> {
        let (&[is_stale, a, b, c, d, e, f, has_wait_queue, retry_ms], grants) =
            reply.split_first_chunk()?;
        Some(Self {
            is_stale: is_stale != 0,
            in_flight: u64::from_le_bytes([a, b, c, d, e, f, 0, 0]),
            has_wait_queue: has_wait_queue != 0,
            retry_ms: retry_ms.into(),
            grants,
        })
    }

    /// Returns whether each request was granted, in order.
    pub fn granted(&self) -> impl ExactSizeIterator<Item = bool> + use<'r> {
        self.grants.iter().map(|&grant| grant == b'1')
    }
}
