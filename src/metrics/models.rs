//! Token and cost counters by model, in shared memory that survives reloads.

use std::hash::{DefaultHasher, Hasher};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use serde::Serialize;

use crate::meter::Usage;
use crate::shared_struct;

/// The number of models with a label of their own.
const MAX_MODEL_COUNT: usize = 100;
const NAME_WORDS: usize = 16;
/// The label of all other models, and of requests that name none.
const OTHER_LABEL: &str = "other";

shared_struct! {
    struct Entry {
        /// The hash of the name, or 0 while the entry is unused.
        hash: AtomicU64,
        /// 0 until `name` is written.
        name_length: AtomicU64,
        name: [AtomicU64; NAME_WORDS],
        /// The fields of [`ModelMetrics`], in their order.
        counts: [AtomicU64; 5],
    }
}

shared_struct! {
    pub struct ModelCounters {
        entries: [Entry; MAX_MODEL_COUNT],
        other: Entry,
    }
}

#[derive(Debug, Serialize)]
pub struct ModelMetrics {
    pub model: String,
    pub input_tokens: u64,
    pub cached_input_tokens: u64,
    pub output_tokens: u64,
    /// In millionths of the currency.
    pub cost: u64,
    pub cutoffs: u64,
}

impl ModelCounters {
    /// A new `model` gets a label only if `is_accepted`, so that names which no backend serves
    /// cannot fill the table.
    pub fn add(&self, model: &str, is_accepted: bool, usage: &Usage, cost: u64, is_cut: bool) {
        let entry = self.find_entry(model, is_accepted).unwrap_or(&self.other);
        let amounts = [
            usage.input,
            usage.cached_input,
            usage.output,
            cost,
            is_cut.into(),
        ];
        for (count, amount) in entry
            .counts
            .iter()
            .zip(amounts)
            .filter(|(_, amount)| *amount > 0)
        {
            count.fetch_add(amount, Relaxed);
        }
    }

    fn find_entry(&self, model: &str, may_insert: bool) -> Option<&Entry> {
        if !(1..=NAME_WORDS * 8).contains(&model.len()) || model == OTHER_LABEL {
            return None;
        }
        let mut hasher = DefaultHasher::new();
        hasher.write(model.as_bytes());
        let hash = hasher.finish().max(1);
        // Entries are claimed in order and never released, so no name is inserted twice.
        self.entries
            .iter()
            .find(|entry| match entry.hash.load(Relaxed) {
                0 if may_insert => match entry.hash.compare_exchange(0, hash, Relaxed, Relaxed) {
                    Ok(_) => {
                        entry.write_name(model);
                        true
                    }
                    Err(other_hash) => other_hash == hash,
                },
                other_hash => other_hash == hash,
            })
    }

    pub fn collect_metrics(&self) -> Vec<ModelMetrics> {
        let named = self
            .entries
            .iter()
            .filter_map(|entry| Some((entry.read_name()?, entry)));
        let entries = named.chain([(OTHER_LABEL.to_owned(), &self.other)]);
        let metrics = entries.map(|(model, entry)| {
            let [
                input_tokens,
                cached_input_tokens,
                output_tokens,
                cost,
                cutoffs,
            ] = entry.counts.each_ref().map(|count| count.load(Relaxed));
            ModelMetrics {
                model,
                input_tokens,
                cached_input_tokens,
                output_tokens,
                cost,
                cutoffs,
            }
        });
        metrics.collect()
    }
}

impl Entry {
    fn write_name(&self, name: &str) {
        let mut words = [[0; 8]; NAME_WORDS];
        words.as_flattened_mut()[..name.len()].copy_from_slice(name.as_bytes());
        for (word, bytes) in self.name.iter().zip(words) {
            word.store(u64::from_le_bytes(bytes), Relaxed);
        }
        self.name_length.store(name.len() as u64, Release);
    }

    fn read_name(&self) -> Option<String> {
        let length = self.name_length.load(Acquire) as usize;
        let words = self
            .name
            .each_ref()
            .map(|word| word.load(Relaxed).to_le_bytes());
        (length > 0).then(|| String::from_utf8_lossy(&words.as_flattened()[..length]).into_owned())
    }
}
