//! Digests, and the names of keys in Redis.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

use ring::digest::{Context, SHA256};

use crate::limiter::{Fingerprint, RuleKind};

/// The index of a zone among those that use one Redis.
pub type ZoneId = usize;

/// Must change with any incompatible change to a key's name or value.
const LAYOUT_VERSION: &str = "v1";
const COMPANION_LAYOUT_VERSION: &str = "v2";

/// A key's identifier on every node: the first 128 bits of a SHA-256.
pub type Digest = u128;

/// Returns the high 64 bits of `digest`, which index the ledger.
pub(super) fn truncate_digest(digest: Digest) -> u64 {
    (digest >> 64) as u64
}

/// The common prefix of one zone's key names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyPrefix {
    name: String,
    companion: String,
}

impl KeyPrefix {
    pub fn new(prefix: &str, zone: &str, kind: RuleKind) -> Self {
        // An unescaped brace would start a hash tag, and map all keys to one cluster slot.
        let zone = zone
            .replace('%', "%25")
            .replace('{', "%7B")
            .replace(':', "%3A");
        let name = match kind {
            RuleKind::Window { length } => format!("{prefix}:{LAYOUT_VERSION}:{zone}:w{length}:"),
            RuleKind::Calendar { unit } => {
                format!("{prefix}:{LAYOUT_VERSION}:{zone}:{}:", unit.name())
            }
            RuleKind::Bucket => format!("{prefix}:{LAYOUT_VERSION}:{zone}:r:"),
            RuleKind::Slots => format!("{prefix}:{LAYOUT_VERSION}:{zone}:c:"),
        };
        let companion = format!("{prefix}:{COMPANION_LAYOUT_VERSION}:{{");
        Self { name, companion }
    }

    /// Returns the text before the digest in a key's name, and before that name in its companion's.
    pub(super) fn as_parts(&self) -> [&str; 2] {
        [&self.name, &self.companion]
    }

    pub fn digest(&self, key: &[u8]) -> Digest {
        let mut hash = Context::new(&SHA256);
        hash.update(self.name.as_bytes());
        hash.update(key);
        Digest::from_be_bytes(
            *hash
                .finish()
                .as_ref()
                .first_chunk()
                .expect("SHA-256 is longer"),
        )
    }

    pub fn write_name(&self, digest: Digest, name: &mut Vec<u8>) {
        const HEX: &[u8; 16] = b"0123456789abcdef";
        name.extend_from_slice(self.name.as_bytes());
        for byte in digest.to_be_bytes() {
            name.extend([HEX[usize::from(byte >> 4)], HEX[usize::from(byte & 15)]]);
        }
    }

    /// Writes the name of the key that holds what layout v1 has no room for. Its hash tag is the
    /// whole name of the first key, so both are in one cluster slot.
    pub fn write_companion_name(&self, digest: Digest, name: &mut Vec<u8>) {
        name.extend_from_slice(self.companion.as_bytes());
        self.write_name(digest, name);
        name.push(b'}');
    }
}

/// Returns the name of a key that belongs to no zone.
pub(super) fn format_fleet_key(prefix: &str, name: &str) -> String {
    format!("{prefix}:{LAYOUT_VERSION}:{name}")
}

/// A direct-mapped cache of digests, because SHA-256 would dominate the cost of a decision.
pub(super) struct DigestCache(Box<[Option<CachedDigest>]>);

/// A byte array avoids the alignment padding of `u128`.
type CachedDigest = (Fingerprint, u32, [u8; 16]);

impl DigestCache {
    /// The zones of one Redis share the cache.
    pub fn new(zone_count: usize) -> Self {
        Self(vec![None; 4096 * zone_count.clamp(1, 8)].into())
    }

    #[inline]
    pub fn get(
        &mut self,
        zone: ZoneId,
        key: Fingerprint,
        compute: impl FnOnce() -> Digest,
    ) -> Digest {
        // Zones with the same key and secret have the same fingerprints.
        let (index, zone) = (
            (key.to_index(self.0.len()) + zone) % self.0.len(),
            zone as u32,
        );
        let cache_entry = &mut self.0[index];
        if cache_entry
            .is_some_and(|(other_key, other_zone, _)| (other_key, other_zone) != (key, zone))
        {
            *cache_entry = None;
        }
        let (.., digest) = cache_entry.get_or_insert_with(|| (key, zone, compute().to_ne_bytes()));
        Digest::from_ne_bytes(*digest)
    }
}

pub type KeyMap<V> = HashMap<Fingerprint, V, BuildHasherDefault<FingerprintHasher>>;

/// A fingerprint is already a keyed hash, so this hasher only folds its bits.
#[derive(Default)]
pub struct FingerprintHasher(u64);

impl Hasher for FingerprintHasher {
    fn write(&mut self, _: &[u8]) {
        unreachable!("a fingerprint hashes as one u64");
    }

    fn write_u64(&mut self, bits: u64) {
        self.0 = bits ^ bits >> 32;
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(zone: &str, kind: RuleKind) -> String {
        let (prefix, mut name) = (KeyPrefix::new("origin_limit", zone, kind), Vec::new());
        prefix.write_name(prefix.digest(b"alice"), &mut name);
        String::from_utf8(name).unwrap()
    }

    /// Stored keys use these names. A change requires a new `LAYOUT_VERSION`.
    #[test]
    fn generates_layout_v1_key_names() {
        let minute = RuleKind::Window { length: 60_000 };
        assert_eq!(
            name("api", minute),
            "origin_limit:v1:api:w60000:6cf2388a2672b94cbafda95c3ced1e61"
        );
        assert_eq!(
            name("{a}:", RuleKind::Bucket),
            "origin_limit:v1:%7Ba}%3A:r:20b54de21966882470b9042848eb9f86"
        );
    }
}
