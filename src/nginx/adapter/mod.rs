//! The parts of the adapter that the `http` and `stream` blocks share.

pub mod bandwidth;
pub mod limits;
pub mod log;
pub mod settle;
pub mod variables;

use std::cell::RefCell;

use super::conf::key::{DefinedKey, ZoneKey};
use super::conf::zone::Zone;
use super::sys::client::Client;
use crate::admission::{Check, RequestState, Requester};
use crate::config::{AddressKey, MeterSpec, PrefixLengths};

/// A request or a session to which limits apply.
pub trait LimitedClient: Client + Requester {
    /// Whether the log calls it a connection instead of a request.
    const IS_CONNECTION: bool;

    /// Returns `None` if no limit has applied yet.
    fn find_state(&self) -> Option<&RefCell<RequestState>>;

    /// The result is empty if the client has no key.
    fn evaluate_zone_key(&self, key: &ZoneKey) -> &[u8];

    /// Returns the value of an `origin_limit_key`.
    fn evaluate_defined_key(&self, key: &DefinedKey) -> &[u8];

    /// Whether `key`, which has just been evaluated, read conflicting values.
    fn is_key_ambiguous(&self, key: &ZoneKey) -> bool;

    /// Whether it is a CORS preflight, which cannot carry a credential.
    fn is_preflight(&self) -> bool;

    /// Counts an empty key, at most once per client and zone.
    fn count_empty_key(&self, zone: &'static Zone);

    /// Sets the cost of `check` for `meter=`. Returns `None` if the client skips the zone.
    fn reserve_metered_cost(&self, spec: MeterSpec, check: Check) -> Option<Check>;
}

/// Returns the client's network as text.
#[inline(always)]
pub fn format_client_network(prefixes: PrefixLengths, client: &impl Client) -> &[u8] {
    #[inline(never)]
    fn format_network(prefixes: PrefixLengths, client: &impl Client) -> Option<&[u8]> {
        let network = prefixes.mask_address(client.client_address()?);
        client.concat_in_pool(&[network.format_into(&mut { AddressKey::EMPTY_BUFFER })])
    }
    let formatted = match prefixes.ipv4 == 32 && client.ipv4_bytes().is_some() {
        true => None,
        false => format_network(prefixes, client),
    };
    formatted.unwrap_or(client.client_address_text())
}
