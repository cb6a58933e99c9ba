//! Collects the logged requests, and distinguishes valid keys from guessed ones.

use std::io;

use origin_limit::config::{AddressKey, to_address_key};
use siphasher::sip128::SipHasher13;

use super::clients::{Clients, KeyHash};
use super::pending::{PendingRequest, PendingRequests};
use super::timeline::{Request, Timeline};
use crate::error::CommandError;
use crate::log::Entry;

/// Lookups in a large hash table cause CPU cache misses. Batching lets the CPU overlap them.
const BATCH_SIZE: usize = 256;

pub struct Traffic {
    pub clients: Clients,
    pub timeline: Timeline,
    pub requests_without_key: u64,
    /// The number of requests whose key never received a status that validates it.
    pub requests_with_unaccepted_key: u64,
}

pub struct TrafficBuilder<'a> {
    traffic: Traffic,
    accepted_statuses: &'a [u16],
    hasher: SipHasher13,
    batch: Vec<HashedEntry>,
    pending: PendingRequests,
}

/// A log entry that does not borrow from its line.
struct HashedEntry {
    unix_millis: u64,
    address: AddressKey,
    key: Option<KeyHash>,
    status: Option<u16>,
}

impl<'a> TrafficBuilder<'a> {
    /// `accepted_statuses` validate a key, in addition to 101, 2xx and 304.
    pub fn new(accepted_statuses: &'a [u16]) -> Result<Self, CommandError> {
        // A secret seed prevents recovering a key from the hashes in the temporary file.
        let mut seed = [0; 16];
        getrandom::fill(&mut seed).map_err(|error| format!("no random numbers: {error}"))?;
        Ok(Self {
            traffic: Traffic {
                clients: Clients::default(),
                timeline: Timeline::new().map_err(format_temporary_file_error)?,
                requests_without_key: 0,
                requests_with_unaccepted_key: 0,
            },
            accepted_statuses,
            hasher: SipHasher13::new_with_key(&seed),
            batch: Vec::with_capacity(BATCH_SIZE),
            pending: PendingRequests::new().map_err(format_temporary_file_error)?,
        })
    }

    pub fn add_entry(&mut self, entry: &Entry) -> Result<(), CommandError> {
        self.batch.push(HashedEntry {
            unix_millis: entry.unix_millis,
            address: to_address_key(entry.address),
            key: entry.key.map(|key| self.hasher.hash(key).as_u128()),
            status: entry.status,
        });
        if self.batch.len() == BATCH_SIZE {
            self.flush_batch().map_err(format_temporary_file_error)?;
        }
        Ok(())
    }

    fn flush_batch(&mut self) -> io::Result<()> {
        let traffic = &mut self.traffic;
        for entry in self.batch.drain(..) {
            // Any other status can be sent before authentication: a refusal, a redirect to HTTPS, a
            // 404 or a 502. If the log has no status, every key is treated as valid.
            let is_valid = entry.status.is_none_or(|status| {
                matches!(status, 101 | 200..300 | 304) || self.accepted_statuses.contains(&status)
            });
            let (address_id, key_id) =
                traffic
                    .clients
                    .assign_ids(entry.address, entry.key, is_valid);
            let is_refusal = matches!(entry.status, Some(429 | 503));
            traffic.clients.count_request(address_id, is_refusal);
            match (entry.key, key_id) {
                (Some(key), None) => self.pending.push(PendingRequest {
                    unix_millis: entry.unix_millis,
                    address_id,
                    key,
                })?,
                _ => traffic.push(entry.unix_millis, address_id, key_id)?,
            }
        }
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<Traffic> {
        self.flush_batch()?;
        let mut traffic = self.traffic;
        for request in self.pending.into_requests()? {
            let request = request?;
            let address = traffic.clients.addresses()[request.address_id as usize].address;
            let (_, key_id) = traffic
                .clients
                .assign_ids(address, Some(request.key), false);
            traffic.requests_with_unaccepted_key += u64::from(key_id.is_none());
            traffic.push(request.unix_millis, request.address_id, key_id)?;
        }
        Ok(traffic)
    }
}

impl Traffic {
    fn push(&mut self, unix_millis: u64, address: u32, key: Option<u32>) -> io::Result<()> {
        self.requests_without_key += u64::from(key.is_none());
        self.timeline.push(Request {
            unix_millis,
            address,
            key,
        })
    }
}

pub fn format_temporary_file_error(error: io::Error) -> String {
    format!("cannot write a temporary file: {error}; point TMPDIR at a directory with free space")
}
