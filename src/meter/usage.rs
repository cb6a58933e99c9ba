//! Token counts, and their cost under each meter.

use super::price::Price;

/// The average length of a token in UTF-8 text, for estimates.
pub(super) const BYTES_PER_TOKEN: u64 = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// All input tokens, including `cached_input` and `cache_write`.
    pub input: u64,
    pub cached_input: u64,
    pub cache_write: u64,
    /// All output tokens, including reasoning.
    pub output: u64,
}

/// The unit in which a limit counts a [`Usage`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Meter {
    Tokens,
    InputTokens,
    OutputTokens,
    /// Millionths of the currency.
    Price,
}

impl Meter {
    pub const NAMES: [(&str, Self); 4] = [
        ("tokens", Self::Tokens),
        ("input_tokens", Self::InputTokens),
        ("output_tokens", Self::OutputTokens),
        ("price", Self::Price),
    ];

    #[inline]
    pub fn get_cost(self, usage: &Usage, price: &Price) -> u64 {
        match self {
            Self::Tokens => usage.input + usage.output,
            Self::InputTokens => usage.input,
            Self::OutputTokens => usage.output,
            Self::Price => price.get_cost(usage),
        }
    }
}
