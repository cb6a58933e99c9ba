//! Hashes a key, which may be a secret, to the fingerprint that identifies it in a zone.

use std::hash::Hasher;

use siphasher::sip::SipHasher13;

/// The SipHash key of a zone. It prevents clients from crafting keys whose fingerprints collide.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Secret(pub [u64; 2]);

impl Secret {
    #[inline(always)]
    pub fn compute_fingerprint(&self, key: &[u8]) -> Fingerprint {
        Fingerprint::from_hash(match key.try_into() {
            Ok(ipv4_bytes) => self.hash_ipv4(ipv4_bytes),
            Err(_) => self.hash_bytes(key),
        })
    }

    #[inline(never)]
    fn hash_bytes(&self, key: &[u8]) -> u64 {
        SipHasher13::new_with_keys(self.0[0], self.0[1]).hash(key)
    }

    /// The result is that of `hash_bytes`. A constant length saves a quarter of the instructions.
    #[inline(never)]
    fn hash_ipv4(&self, key: [u8; 4]) -> u64 {
        let mut hasher = SipHasher13::new_with_keys(self.0[0], self.0[1]);
        hasher.write_u32(u32::from_ne_bytes(key));
        hasher.finish()
    }
}

pub(super) const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

/// 50 bits of a key's hash: a 42-bit signature, stored with the key's state, and an 8-bit tag,
/// stored in the tag index. They determine the key's sets in a table of any size, so a zone can be
/// resized.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fingerprint(u64);

impl Fingerprint {
    pub(super) const SIGNATURE_BITS: u32 = 42;
    const SIGNATURE_SHIFT: u32 = u64::BITS - Self::SIGNATURE_BITS;

    /// Truncates a uniformly distributed `hash`. `from_hash(fingerprint.bits()) == fingerprint`.
    #[inline]
    pub fn from_hash(hash: u64) -> Self {
        Self::from_parts(hash >> Self::SIGNATURE_SHIFT, hash as u8)
    }

    #[inline]
    pub(super) fn from_parts(signature: u64, tag: u8) -> Self {
        // Tag 0 is reserved for ways that were never used.
        Self(signature << Self::SIGNATURE_SHIFT | u64::from(tag.max(1)))
    }

    #[inline]
    pub fn bits(self) -> u64 {
        self.0
    }

    #[inline]
    pub(super) fn signature(self) -> u64 {
        self.0 >> Self::SIGNATURE_SHIFT
    }

    #[inline]
    pub(super) fn tag(self) -> u8 {
        self.0 as u8
    }

    /// Maps the fingerprint to a uniformly distributed index in `0..bound`.
    #[inline]
    pub fn to_index(self, bound: usize) -> usize {
        reduce_to_range(self.signature() << Self::SIGNATURE_SHIFT, bound)
    }

    /// Like `to_index`, but uses the signature's low 16 bits, so that the two indices are
    /// independent.
    #[inline]
    pub(super) fn low_bits_index(self, bound: usize) -> usize {
        (((self.signature() & 0xffff) * bound as u64) >> 16) as usize
    }

    /// Returns the indices, in `0..set_count`, of the two sets that may store this key.
    #[inline]
    pub(super) fn candidate_set_indices(self, set_count: usize) -> [usize; 2] {
        let remixed = self.signature().wrapping_mul(GOLDEN_RATIO);
        [
            self.to_index(set_count),
            reduce_to_range(remixed, set_count),
        ]
    }
}

#[inline]
fn reduce_to_range(hash: u64, bound: usize) -> usize {
    ((u128::from(hash) * bound as u128) >> u64::BITS) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fingerprint_is_siphash_for_every_key_length() {
        let (secret, bytes) = (Secret([3, 5]), Vec::from_iter(1..=20));
        for key in (0..bytes.len()).map(|length| &bytes[..length]) {
            let expected = Fingerprint::from_hash(SipHasher13::new_with_keys(3, 5).hash(key));
            assert_eq!(secret.compute_fingerprint(key), expected, "{key:?}");
        }
    }
}
