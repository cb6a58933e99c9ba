//! The three tiers at which a limit can apply.

/// The tier of a limit, which a response reports in `X-RateLimit-Tier`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Tier {
    #[default]
    Edge,
    Origin,
    /// The tier of any zone that is applied in an `upstream` block.
    Upstream,
}

impl Tier {
    pub const ALL: [Self; 3] = [Self::Edge, Self::Origin, Self::Upstream];

    pub fn name(self) -> &'static str {
        match self {
            Self::Edge => "edge",
            Self::Origin => "origin",
            Self::Upstream => "upstream",
        }
    }
}
