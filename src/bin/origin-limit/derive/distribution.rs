//! The distribution of keys per address.

use serde::Serialize;

use super::clients::Address;

/// Percentiles and a histogram of keys per address, over addresses with at least one key.
#[derive(Serialize)]
pub struct Distribution {
    pub p50: u32,
    pub p99: u32,
    pub max: u32,
    pub histogram: Vec<HistogramBin>,
}

#[derive(Serialize)]
pub struct HistogramBin {
    pub from: u32,
    pub to: u32,
    pub addresses: usize,
}

impl Distribution {
    /// Returns `None` if no address sent a key.
    pub fn from_addresses(addresses: &[Address]) -> Option<Self> {
        let keys = addresses.iter().map(|address| address.keys);
        let mut counts: Vec<_> = keys.filter(|&keys| keys > 0).collect();
        counts.sort_unstable();
        let max = *counts.last()?;
        let get_percentile = |percent: usize| counts[(counts.len() * percent).div_ceil(100) - 1];
        let count_at_most = |keys| counts.partition_point(|&count| count <= keys);
        let bins = (0..=max.next_power_of_two().ilog2()).map(|power| {
            let to = 1 << power;
            HistogramBin {
                from: to / 2 + 1,
                to,
                addresses: count_at_most(to) - count_at_most(to / 2),
            }
        });
        Some(Self {
            p50: get_percentile(50),
            p99: get_percentile(99),
            max,
            histogram: bins.collect(),
        })
    }
}
