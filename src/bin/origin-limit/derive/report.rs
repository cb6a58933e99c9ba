//! The result of `derive`. The field names are its JSON output.

use std::cmp::Reverse;

use serde::Serialize;

use super::clients::Address;
use super::distribution::Distribution;
use super::replay::Refusals;
use crate::log::LineCounts;

pub const MAX_LISTED_ADDRESSES: usize = 10;

#[derive(Serialize)]
pub struct Report {
    pub from: String,
    pub to: String,
    #[serde(flatten)]
    pub lines: LineCounts,
    pub requests_without_key: u64,
    pub keys: usize,
    pub keys_over_limit: usize,
    pub compliant_requests: u64,
    pub addresses: usize,
    pub keys_per_address: Distribution,
    #[serde(rename = "busiest_addresses")]
    pub most_keys: Vec<AddressRow>,
    pub most_requests: Vec<AddressRow>,
    pub most_refused: Vec<AddressRow>,
    pub published_limit: String,
    pub keys_per_ip: u32,
    pub burst_factor: f64,
    pub directive: String,
    /// The derived edge limit, followed by those from `--edge`.
    pub edges: Vec<Edge>,
    pub warnings: Vec<&'static str>,
}

#[derive(Serialize)]
pub struct AddressRow {
    pub address: String,
    pub keys: u32,
    pub requests: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refused: Option<u64>,
}

#[derive(Serialize)]
pub struct Edge {
    pub limit: String,
    pub refused: u64,
    pub compliant_refused: u64,
    /// Every address with a refused compliant request, in descending order of refusals.
    pub addresses: Vec<AffectedAddress>,
    /// Includes both compliant and non-compliant clients.
    pub most_refused: Vec<AddressRow>,
}

#[derive(Serialize)]
pub struct AffectedAddress {
    pub address: String,
    pub keys: u32,
    pub compliant_refused: u64,
}

impl Edge {
    pub fn new(limit: String, refusals: &Refusals, addresses: &[Address]) -> Self {
        let mut affected: Vec<_> = (addresses.iter().zip(&refusals.compliant))
            .filter(|&(_, &count)| count > 0)
            .collect();
        affected.sort_by_key(|&(client, &count)| (Reverse(count), client.address));
        let affected = affected
            .into_iter()
            .map(|(client, &compliant_refused)| AffectedAddress {
                address: client.address.to_string(),
                keys: client.keys,
                compliant_refused,
            });
        Self {
            limit,
            refused: refusals.all.iter().sum(),
            compliant_refused: refusals.compliant.iter().sum(),
            addresses: affected.collect(),
            most_refused: rank_by_refusals(addresses.iter().zip(refusals.all.iter().copied())),
        }
    }
}

/// Pairs each address with its number of logged refusals.
pub fn iter_logged_refusals(addresses: &[Address]) -> impl Iterator<Item = (&Address, u64)> {
    addresses.iter().map(|client| (client, client.refused))
}

pub fn rank_by_keys(addresses: &[Address]) -> Vec<AddressRow> {
    let rows = select_top_rows(iter_logged_refusals(addresses), |client, _| {
        (client.keys, client.requests)
    });
    rows.into_iter()
        .map(|row| AddressRow {
            refused: None,
            ..row
        })
        .collect()
}

pub fn rank_by_requests(addresses: &[Address]) -> Vec<AddressRow> {
    select_top_rows(iter_logged_refusals(addresses), |client, _| client.requests)
}

pub fn rank_by_refusals<'a>(refusals: impl Iterator<Item = (&'a Address, u64)>) -> Vec<AddressRow> {
    select_top_rows(
        refusals.filter(|&(_, refused)| refused > 0),
        |_, refused| refused,
    )
}

/// Returns the `MAX_LISTED_ADDRESSES` addresses with the highest `sort_key(address, refused)`.
fn select_top_rows<'a, R: Ord>(
    refusals: impl Iterator<Item = (&'a Address, u64)>,
    sort_key: impl Fn(&Address, u64) -> R,
) -> Vec<AddressRow> {
    let mut rows: Vec<_> = refusals.collect();
    rows.sort_unstable_by_key(|&(client, refused)| {
        (Reverse(sort_key(client, refused)), client.address)
    });
    (rows.into_iter().take(MAX_LISTED_ADDRESSES))
        .map(|(client, refused)| AddressRow {
            address: client.address.to_string(),
            keys: client.keys,
            requests: client.requests,
            refused: Some(refused),
        })
        .collect()
}
