//! The id of a key in the API and in the log.

use std::fmt;

use crate::limiter::{Fingerprint, KeyName};

/// The key's fingerprint in a local zone. In a zone in Redis, its digest, which all nodes share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyId(pub u128);

impl KeyId {
    /// Returns the hash under which the key's ban, override and back-off are stored.
    #[inline]
    pub fn to_fingerprint(self) -> Fingerprint {
        Fingerprint::from_hash(self.0 as u64)
    }

    pub(super) fn is_local(self) -> bool {
        Self::from(self.to_fingerprint()) == self
    }
}

impl From<Fingerprint> for KeyId {
    #[inline]
    fn from(fingerprint: Fingerprint) -> Self {
        Self(fingerprint.bits().into())
    }
}

impl fmt::Display for KeyId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let digit_count = if self.is_local() { 16 } else { 32 };
        write!(formatter, "{:0digit_count$x}", self.0)
    }
}

/// The form in which the error log names a key.
impl fmt::Display for KeyName {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "id {}", KeyId(self.id))?;
        match self.label() {
            "" => Ok(()),
            // The debug format escapes quotes and control characters, which a client could inject.
            label => write!(formatter, ", label {label:?}"),
        }
    }
}
