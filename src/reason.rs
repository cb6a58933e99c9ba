//! The reasons for a refusal, as the variables, the API, error bodies and `explain` name them.

/// A value of `$origin_limit_reason`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Reason {
    OverLimit,
    OverOverride,
    Banned,
    ExceedsLimit,
    FallbackShare,
    QueueFull,
    QueueTimeout,
    Backoff,
    AmbiguousKey,
    MissingKey,
}

impl Reason {
    pub const ALL: [Self; 10] = [
        Self::OverLimit,
        Self::OverOverride,
        Self::Banned,
        Self::ExceedsLimit,
        Self::FallbackShare,
        Self::QueueFull,
        Self::QueueTimeout,
        Self::Backoff,
        Self::AmbiguousKey,
        Self::MissingKey,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::OverLimit => "over_limit",
            Self::OverOverride => "over_override",
            Self::Banned => "banned",
            Self::ExceedsLimit => "exceeds_limit",
            Self::FallbackShare => "fallback_share",
            Self::QueueFull => "queue_full",
            Self::QueueTimeout => "queue_timeout",
            Self::Backoff => "backoff",
            Self::AmbiguousKey => "ambiguous_key",
            Self::MissingKey => "missing_key",
        }
    }

    pub fn from_name(name: &[u8]) -> Option<Self> {
        (Self::ALL.into_iter()).find(|reason| reason.name().as_bytes() == name)
    }

    /// Returns a sentence for operators.
    pub fn description(self) -> &'static str {
        match self {
            Self::OverLimit => "The key had used up its limit.",
            Self::OverOverride => "The key had used up the limit that an override had set.",
            Self::Banned => "The key was banned.",
            Self::ExceedsLimit => "The request's cost was greater than the key's whole limit.",
            Self::FallbackShare => {
                "Redis did not answer, and the key had used up this node's fallback share."
            }
            Self::QueueFull => "The upstream's queue was full.",
            Self::QueueTimeout => "The request timed out in the upstream's queue.",
            Self::Backoff => "The backend had asked for a back-off.",
            Self::AmbiguousKey => "The request repeated its key with different values.",
            Self::MissingKey => "The request had no key, and the zone has empty_key=reject.",
        }
    }
}
