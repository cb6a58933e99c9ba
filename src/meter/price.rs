//! Prices per model.

use super::usage::Usage;

/// Each field is the price of a million tokens, in units of 1 / [`Price::SCALE`] of the currency.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Price {
    pub input: u64,
    pub cached_input: u64,
    pub cache_write: u64,
    pub output: u64,
}

impl Price {
    pub const SCALE: u64 = 1_000_000;

    /// Returns the cost of `usage` in millionths of the currency, rounded up.
    pub fn get_cost(&self, usage: &Usage) -> u64 {
        let uncached_input = (usage.input).saturating_sub(usage.cached_input + usage.cache_write);
        let terms = [
            (uncached_input, self.input),
            (usage.cached_input, self.cached_input),
            (usage.cache_write, self.cache_write),
            (usage.output, self.output),
        ];
        let products = terms.map(|(tokens, price)| u128::from(tokens) * u128::from(price));
        let cost = products.iter().sum::<u128>().div_ceil(Self::SCALE.into());
        cost.try_into().unwrap_or(u64::MAX)
    }
}

#[derive(Debug, Default)]
pub struct PriceTable {
    /// Each pattern is a model's name, or a prefix followed by `*`.
    entries: Vec<(String, Price)>,
    highest: Price,
}

impl PriceTable {
    /// Returns false if `pattern` already has a price.
    pub fn insert(&mut self, pattern: &str, price: Price) -> bool {
        if self.entries.iter().any(|(other, _)| other == pattern) {
            return false;
        }
        self.entries.push((pattern.to_owned(), price));
        self.highest = Price {
            input: self.highest.input.max(price.input),
            cached_input: self.highest.cached_input.max(price.cached_input),
            cache_write: self.highest.cache_write.max(price.cache_write),
            output: self.highest.output.max(price.output),
        };
        true
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Returns the price of the exact name, or else of the longest prefix. An empty `model` is
    /// unknown, so it matches nothing, not even `*`.
    pub fn find(&self, model: &str) -> Option<Price> {
        let matches = self.entries.iter().filter_map(|(pattern, price)| {
            let length = match pattern.strip_suffix('*') {
                Some(prefix) => model.starts_with(prefix).then_some(prefix.len()),
                None => (pattern == model).then_some(usize::MAX),
            };
            length.map(|length| (length, *price))
        });
        let best_match = matches.max_by_key(|&(length, _)| length);
        (best_match.filter(|_| !model.is_empty())).map(|(_, price)| price)
    }

    /// Returns the maximum of each field over all entries.
    pub fn highest(&self) -> Price {
        self.highest
    }
}
