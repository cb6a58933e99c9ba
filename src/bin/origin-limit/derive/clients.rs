//! Tracks which keys were sent from which client addresses.

use std::collections::{HashMap, HashSet};

use origin_limit::config::AddressKey;

/// A key's hash, which has a fixed size and does not reveal the key.
pub type KeyHash = u128;

/// Assigns IDs to addresses and valid keys. Memory use does not depend on the request count.
#[derive(Default)]
pub struct Clients {
    keys: HashMap<KeyHash, KeyEntry>,
    address_ids: HashMap<AddressKey, u32>,
    addresses: Vec<Address>,
    /// Every distinct `(address_id, key_id)` pair.
    address_key_pairs: HashSet<(u32, u32)>,
}

struct KeyEntry {
    id: u32,
    /// Caches the address and its ID. Most keys use one address, so this saves two hash lookups.
    last_address: (AddressKey, u32),
}

pub struct Address {
    pub address: AddressKey,
    pub keys: u32,
    pub requests: u64,
    /// The number of requests logged with status 429 or 503.
    pub refused: u64,
}

impl Clients {
    /// Returns `(address_id, key_id)`. A new `key` is assigned an ID only if `is_valid` is true.
    pub fn assign_ids(
        &mut self,
        address: AddressKey,
        key: Option<KeyHash>,
        is_valid: bool,
    ) -> (u32, Option<u32>) {
        let next_key_id = self.keys.len() as u32;
        let existing_key = key.and_then(|hash| self.keys.get_mut(&hash));
        if let Some(existing_key) = existing_key
            .as_deref()
            .filter(|key| key.last_address.0 == address)
        {
            return (existing_key.last_address.1, Some(existing_key.id));
        }
        let address_id = *self.address_ids.entry(address).or_insert_with(|| {
            self.addresses.push(Address {
                address,
                keys: 0,
                requests: 0,
                refused: 0,
            });
            self.addresses.len() as u32 - 1
        });
        let last_address = (address, address_id);
        let id = match (existing_key, key) {
            (Some(existing_key), _) => {
                existing_key.last_address = last_address;
                existing_key.id
            }
            (None, Some(hash)) if is_valid => {
                let id = next_key_id;
                self.keys.insert(hash, KeyEntry { id, last_address });
                id
            }
            (None, _) => return (address_id, None),
        };
        self.addresses[address_id as usize].keys +=
            u32::from(self.address_key_pairs.insert((address_id, id)));
        (address_id, Some(id))
    }

    pub fn count_request(&mut self, address_id: u32, is_refused: bool) {
        let address = &mut self.addresses[address_id as usize];
        address.requests += 1;
        address.refused += u64::from(is_refused);
    }

    pub fn key_count(&self) -> usize {
        self.keys.len()
    }

    /// Returns all addresses, indexed by address ID.
    pub fn addresses(&self) -> &[Address] {
        &self.addresses
    }
}
