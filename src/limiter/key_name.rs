//! `KeyName`: an id and a label that identify a key in listings without revealing the key.

use std::hash::Hasher;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use siphasher::sip::SipHasher13;

use super::key::Fingerprint;

pub const MAX_LABEL_LEN: usize = 64;

/// The size of the id and the label, in 64-bit words.
const BODY_WORDS: usize = (size_of::<u128>() + MAX_LABEL_LEN) / 8;
pub(super) const NAME_WORDS: usize = BODY_WORDS + 1;

/// A name and its checksum in shared memory. It needs no lock: a partially written name, or the
/// name of another key, fails the checksum.
pub(super) type NameCell = [AtomicU64; NAME_WORDS];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KeyName {
    /// The hash by which the zone can look up the key.
    pub id: u128,
    label: String,
}

impl KeyName {
    /// Converts `label`, which may be any bytes, to UTF-8 and truncates it to `MAX_LABEL_LEN` bytes
    /// at a character boundary.
    pub fn new(id: u128, label: &[u8]) -> Self {
        // Decode 3 extra bytes, so that a character that crosses the limit stays valid.
        let text = String::from_utf8_lossy(&label[..label.len().min(MAX_LABEL_LEN + 3)]);
        let end = (0..=MAX_LABEL_LEN).rfind(|&index| text.is_char_boundary(index));
        let label = text[..end.unwrap_or(0)].trim_end_matches('\0').to_owned();
        Self { id, label }
    }

    /// Returns the label, which is empty if the key has none.
    pub fn label(&self) -> &str {
        &self.label
    }

    /// Returns the hash under which the ban, override and back-off of `id` are stored.
    pub fn to_fingerprint(&self) -> Fingerprint {
        Fingerprint::from_hash(self.id as u64)
    }

    pub(super) fn write(&self, cell: &NameCell, key: Fingerprint) {
        let mut body = [[0; 8]; BODY_WORDS];
        let (id, label) = body.as_flattened_mut().split_at_mut(size_of::<u128>());
        id.copy_from_slice(&self.id.to_le_bytes());
        label[..self.label.len()].copy_from_slice(self.label.as_bytes());
        for (word, bytes) in cell.iter().zip(body) {
            word.store(u64::from_le_bytes(bytes), Relaxed);
        }
        cell[BODY_WORDS].store(compute_checksum(body.as_flattened(), key), Relaxed);
    }

    /// Compares only the low 64 bits of `id`, which is much faster than [`Self::read`].
    pub(super) fn may_have_id(cell: &NameCell, id: u128) -> bool {
        cell[0].load(Relaxed) == id as u64
    }

    pub(super) fn read(cell: &NameCell, key: Fingerprint) -> Option<Self> {
        let body: [_; BODY_WORDS] =
            std::array::from_fn(|index| cell[index].load(Relaxed).to_le_bytes());
        let (id, label) = body.as_flattened().split_first_chunk()?;
        (cell[BODY_WORDS].load(Relaxed) == compute_checksum(body.as_flattened(), key))
            .then(|| Self::new(u128::from_le_bytes(*id), label))
    }
}

fn compute_checksum(body: &[u8], key: Fingerprint) -> u64 {
    let mut hasher = SipHasher13::new_with_keys(key.bits(), 0);
    hasher.write(body);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn truncates_label_to_valid_utf8() {
        let make_label = |bytes: &[u8]| KeyName::new(0, bytes).label;
        assert_eq!(make_label(&[b'a'; 5_000]), "a".repeat(64));
        assert_eq!(
            make_label(format!("a{}", "😀".repeat(20)).as_bytes()),
            format!("a{}", "😀".repeat(15))
        );
        assert_eq!(make_label(&[0xff; 64]), "\u{fffd}".repeat(21));
        assert_eq!(make_label(b""), "");
    }

    #[test]
    fn rejects_corrupt_name_and_name_of_other_key() {
        let [owner_key, other_key] = [1 << 40, 2 << 40].map(Fingerprint::from_hash);
        let (cell, name) = (
            NameCell::default(),
            KeyName::new(u128::MAX - 5, "Zoë".as_bytes()),
        );
        assert_eq!(KeyName::read(&cell, owner_key), None);
        name.write(&cell, owner_key);
        assert_eq!(KeyName::read(&cell, owner_key), Some(name));
        assert_eq!(KeyName::read(&cell, other_key), None);
        cell[4].store(7, Relaxed);
        assert_eq!(KeyName::read(&cell, owner_key), None);
    }
}
