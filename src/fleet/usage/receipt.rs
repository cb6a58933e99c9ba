//! What a settlement must know about its reservation.

use super::entry::Batch;
use super::op::Key;
use crate::limiter::{Fingerprint, Millis};

/// Identifies a charge for [`Usage::settle`](super::Usage::settle).
#[derive(Clone, Copy, Debug)]
pub struct Receipt {
    pub(super) key: Key,
    pub(super) fingerprint: Fingerprint,
    pub(super) batch: Batch,
    /// The timestamp of the batch in Redis. In a billing zone, the end of the period.
    pub(super) timestamp: Millis,
    /// The key's level including these permits.
    pub(super) level: u64,
    pub(super) by_fallback: bool,
    /// The creation time of the key in Redis, or 0 if the node admitted the request locally.
    pub(super) created_at: Millis,
    pub(super) reset_mark: u64,
}
