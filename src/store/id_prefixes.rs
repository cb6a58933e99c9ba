//! The prefixes from which a zone's ids are and were computed.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Each former prefix costs a new key one more hash and lookup.
const MAX_FORMER_COUNT: usize = 4;

/// With the kind of limit, it determines the prefix from which a key's digest is computed.
#[derive(Clone, Debug, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
pub struct IdPrefix {
    pub redis_prefix: String,
    pub zone_name: String,
}

/// A prefix of `None` stands for ids that are fingerprints.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
pub struct IdPrefixes {
    pub current: Option<IdPrefix>,
    /// The latest first. Usage, bans and overrides may still be stored under ids of these.
    pub former: Vec<Option<IdPrefix>>,
}

impl IdPrefixes {
    /// Returns the prefixes after a change to `current`.
    pub(super) fn with_current(&self, current: Option<IdPrefix>) -> Self {
        let former = [&self.current].into_iter().chain(&self.former);
        let former = former.filter(|&prefix| *prefix != current);
        Self {
            former: former.take(MAX_FORMER_COUNT).cloned().collect(),
            current,
        }
    }

    /// `words` hold JSON, padded with zeros. Formats 1 and 2 have no words, which gives the default.
    pub(super) fn read(words: &[AtomicU64]) -> Self {
        let bytes = words
            .iter()
            .flat_map(|word| word.load(Relaxed).to_le_bytes());
        let text: Vec<u8> = bytes.take_while(|&byte| byte != 0).collect();
        serde_json::from_slice(&text).unwrap_or_default()
    }

    /// Writes to `words`, which are 0. The oldest prefixes are dropped if they do not fit.
    pub(super) fn write(mut self, words: &[AtomicU64]) {
        let mut text = loop {
            let text = serde_json::to_vec(&self).expect("strings can be serialized");
            if text.len() <= size_of_val(words) || self.former.pop().is_none() {
                break text;
            }
        };
        text.resize(size_of_val(words), 0);
        for (word, &bytes) in words.iter().zip(text.as_chunks().0) {
            word.store(u64::from_le_bytes(bytes), Relaxed);
        }
    }
}
