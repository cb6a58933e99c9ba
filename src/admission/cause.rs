//! The causes of a refusal.

/// If several causes apply, the greatest is reported to the client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    /// The request would be admitted after a wait.
    OverLimit,
    Banned,
    /// The cost is greater than the whole limit.
    ExceedsLimit,
    /// The key is empty, and the zone has `empty_key=reject`.
    MissingKey,
    /// The request has several credentials, so the backend may read a different one than the key.
    AmbiguousKey,
}

impl Cause {
    /// Whether the request has no usable key, so that no usage was read.
    pub fn is_invalid_key(self) -> bool {
        matches!(self, Self::MissingKey | Self::AmbiguousKey)
    }

    /// Whether a retry can succeed after a wait.
    pub fn is_temporary(self) -> bool {
        matches!(self, Self::OverLimit | Self::Banned)
    }
}
