//! A table entry, and its 128-bit header. One compare-and-swap on the header commits any change.

use std::sync::atomic::Ordering::SeqCst;

use super::atomics::{AtomicU32, AtomicU128};
use super::key::Fingerprint;

/// The batch timestamps of one sliding window key, each truncated to its low bits, in milliseconds.
pub type Ring = [AtomicU32; 12];

/// An algorithm's per-key data, in the low [`STATE_BITS`] bits. 0 means no usage.
pub(super) type State = u128;

/// A sentinel for a window's next state: the key must be rebatched and then probed again.
pub(super) const REBATCH: State = State::MAX << 64;

pub(super) const STATE_BITS: u32 = u128::BITS - Fingerprint::SIGNATURE_BITS - 2;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Status {
    Empty = 0,
    /// A process is inserting this key. The state holds a timestamp and a nonce that makes the
    /// claim unique.
    Claimed = 1,
    Admitted = 2,
    /// The key's last request was refused. Other keys with equal usage are evicted first.
    Refused = 3,
}

/// A key's signature, status and state, packed into one word.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Header(pub u128);

impl Header {
    pub const EMPTY: Self = Self(0);

    #[inline]
    pub fn new(signature: u64, status: Status, state: State) -> Self {
        debug_assert_eq!(state >> STATE_BITS, 0);
        Self(u128::from(signature << 2 | status as u64) << STATE_BITS | state)
    }

    #[inline]
    pub fn signature(self) -> u64 {
        (self.0 >> (STATE_BITS + 2)) as u64
    }

    #[inline]
    pub fn status(self) -> Status {
        match (self.0 >> STATE_BITS) & 3 {
            0 => Status::Empty,
            1 => Status::Claimed,
            2 => Status::Admitted,
            _ => Status::Refused,
        }
    }

    #[inline]
    pub fn state(self) -> State {
        self.0 & ((1 << STATE_BITS) - 1)
    }

    #[inline]
    pub fn matches_key(self, key: Fingerprint) -> bool {
        // The high status bit is set for `Admitted` and `Refused`, the two statuses of a stored
        // key.
        (self.0 >> (STATE_BITS + 1)) as u64 == key.signature() << 1 | 1
    }
}

/// One way of the table, with the header that was last loaded from it.
#[derive(Clone, Copy)]
pub struct Entry<'m> {
    pub(super) word: &'m AtomicU128,
    /// `Some` only in sliding window zones.
    pub(super) ring: Option<&'m Ring>,
    pub(super) header: Header,
}

impl<'m> Entry<'m> {
    #[inline]
    pub(super) fn read(word: &'m AtomicU128, ring: Option<&'m Ring>) -> Self {
        Self {
            word,
            ring,
            header: Header(word.load(SeqCst)),
        }
    }

    /// Creates an entry without loading `word`. A swap succeeds only if `word` equals `header`.
    #[inline]
    pub(super) fn with_expected(word: &'m AtomicU128, header: Header) -> Self {
        Self {
            word,
            ring: None,
            header,
        }
    }

    #[inline]
    pub(super) fn reload(&self) -> Self {
        Self::read(self.word, self.ring)
    }

    /// Stores `state` with `Status::Refused`. It skips the write if both are unchanged, so repeated
    /// refusals of one key are read-only.
    #[inline]
    pub(super) fn mark_refused(&self, state: State) {
        if self.header.status() != Status::Refused || self.header.state() != state {
            self.update(Status::Refused, state);
        }
    }

    /// Returns whether the header is unchanged, in which case all reads through this entry are
    /// consistent.
    #[inline]
    pub(super) fn is_unchanged(&self) -> bool {
        self.word.load(SeqCst) == self.header.0
    }

    /// Stores `header`. Returns `None` if the entry has changed since it was loaded.
    #[inline]
    pub(super) fn replace(&self, header: Header) -> Option<Self> {
        self.word
            .compare_exchange(self.header.0, header.0, SeqCst, SeqCst)
            .ok()?;
        Some(Self { header, ..*self })
    }

    /// Like [`Self::replace`], but keeps the signature.
    #[inline]
    pub(super) fn update(&self, status: Status, state: State) -> Option<Self> {
        self.replace(Header::new(self.header.signature(), status, state))
    }
}
