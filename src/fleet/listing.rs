//! Lists the rows of a billing zone in Redis, with `SCAN` on one shard after another.
//!
//! A script runs on the shard of its key, so each shard is addressed by a probe key that need not
//! exist. All state is in the cursor, so any worker of any node can fetch the next page.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use super::client::wire::define_script;
use super::key::{Digest, KeyPrefix};
use super::link::compute_hash_slot;
use super::message::Script;
use super::queries::{QueryResult, ScriptQuery};
use super::usage::StoredRow;

static SCRIPT: LazyLock<Script> = define_script!(
    include_str!("scripts/set_value.lua"),
    include_str!("scripts/listing.lua"),
    include_str!("scripts/dispatch.lua"),
);

/// A proxy does not list its shards. This many probes miss one of 20 with a probability of 10^-10.
const PROXY_PROBE_COUNT: u128 = 512;
/// The range of `SCAN`'s `COUNT`, which bounds the time for which the script blocks Redis.
const MIN_SCAN_COUNT: usize = 100;
const MAX_SCAN_COUNT: usize = 1_000;

/// The action codes of `listing.lua`.
#[derive(Clone, Copy)]
enum Action {
    ListSlotRanges,
    IdentifyShard,
    Scan,
}

#[derive(Debug, thiserror::Error)]
pub enum ListingError {
    #[error("the cursor is invalid")]
    InvalidCursor,
    #[error("Redis did not list the rows: {0}")]
    Failed(String),
    #[error("Redis restarted, failed over or moved slots during the listing: start again")]
    ShardChanged,
}

#[derive(Clone, Copy)]
struct Shard {
    probe: Digest,
    id: u64,
}

/// The position of a listing.
#[derive(Default)]
pub struct ScanCursor {
    /// The shards that are not finished. The last one is being scanned. Empty at the start.
    shards: Vec<Shard>,
    position: u64,
    /// If the `SCAN` at `position` had more rows than fit a page: its next position, and the first
    /// digest that was not returned.
    remainder: (u64, Digest),
}

impl ScanCursor {
    pub fn to_numbers(&self) -> Vec<u128> {
        let header = [
            self.position.into(),
            self.remainder.0.into(),
            self.remainder.1,
        ];
        let shards = self
            .shards
            .iter()
            .flat_map(|shard| [shard.probe, shard.id.into()]);
        header.into_iter().chain(shards).collect()
    }

    pub fn from_numbers(numbers: &[u128]) -> Option<Self> {
        let (&[position, remainder_position, first_digest], shards) =
            numbers.split_first_chunk()?;
        let (shards @ [_, ..], []) = shards.as_chunks() else {
            return None;
        };
        Some(Self {
            shards: Vec::from_iter(shards.iter().map(|&[probe, id]| Shard {
                probe,
                id: id as u64,
            })),
            position: position as u64,
            remainder: (remainder_position as u64, first_digest),
        })
    }
}

/// `run_query` sends a query to the zone's Redis.
pub struct Listing<F> {
    pub prefix: KeyPrefix,
    pub run_query: F,
}

impl<F: AsyncFn(ScriptQuery) -> QueryResult> Listing<F> {
    /// Returns up to `page_size` rows, and the cursor of the next page. A page can be empty, and a
    /// key can be on several pages.
    pub async fn fetch_page(
        &self,
        mut cursor: ScanCursor,
        page_size: usize,
    ) -> Result<(Vec<(Digest, StoredRow)>, Option<ScanCursor>), ListingError> {
        if cursor.shards.is_empty() {
            cursor.shards = self.discover_shards().await?;
        }
        let shard = cursor.shards[cursor.shards.len() - 1];
        let count = page_size.clamp(MIN_SCAN_COUNT, MAX_SCAN_COUNT) as u16;
        let reply = self
            .run_action(Action::Scan, &[shard.probe], count, cursor.position)
            .await?;
        let (shard_id, next_position, mut rows) =
            decode_page(&reply[0]).ok_or_else(create_malformed_error)?;
        if shard_id != shard.id {
            return Err(ListingError::ShardChanged);
        }
        rows.sort_unstable_by_key(|&(digest, _)| digest);
        // A repeated `SCAN` that ends elsewhere may have new rows before the remainder.
        if cursor.remainder.0 == next_position {
            rows.retain(|&(digest, _)| digest >= cursor.remainder.1);
        }
        if let Some(&(first_omitted_digest, _)) = rows.get(page_size) {
            rows.truncate(page_size);
            cursor.remainder = (next_position, first_omitted_digest);
        } else {
            (cursor.position, cursor.remainder) = (next_position, (0, 0));
            cursor.shards.pop_if(|_| next_position == 0);
        }
        Ok((
            rows,
            Some(cursor).filter(|cursor| !cursor.shards.is_empty()),
        ))
    }

    async fn discover_shards(&self) -> Result<Vec<Shard>, ListingError> {
        let slot_ranges = self.run_action(Action::ListSlotRanges, &[0], 0, 0).await?;
        let find_probe = |&[first_low, first_high, last_low, last_high]: &[u8; 4]| {
            let slots = u16::from_le_bytes([first_low, first_high])
                ..=u16::from_le_bytes([last_low, last_high]);
            (0..1 << 20).find(|&probe| slots.contains(&compute_hash_slot(&self.format_name(probe))))
        };
        let probes = match slot_ranges[0].as_chunks().0 {
            [] => Some(Vec::from_iter(0..PROXY_PROBE_COUNT)),
            ranges => ranges.iter().map(find_probe).collect(),
        };
        let probes = probes.ok_or_else(create_malformed_error)?;
        let replies = self
            .run_action(Action::IdentifyShard, &probes, 0, 0)
            .await?;
        let mut shard_by_id = BTreeMap::new();
        for (probe, reply) in probes.into_iter().zip(replies) {
            let id = u64::from_le_bytes(*reply.as_array().ok_or_else(create_malformed_error)?);
            shard_by_id.entry(id).or_insert(Shard { probe, id });
        }
        Ok(shard_by_id.into_values().collect())
    }

    async fn run_action(
        &self,
        action: Action,
        probes: &[Digest],
        count: u16,
        position: u64,
    ) -> Result<Vec<Vec<u8>>, ListingError> {
        let mut payload = [&[action as u8][..], &count.to_le_bytes()].concat();
        let [name_prefix, companion_prefix] = self.prefix.as_parts();
        for text in [&position.to_string(), name_prefix, companion_prefix] {
            payload.extend(text.bytes().chain([0]));
        }
        let keys = Vec::from_iter(probes.iter().map(|&probe| self.format_name(probe)));
        let query = ScriptQuery {
            script: &SCRIPT,
            keys,
            payload,
        };
        (self.run_query)(query).await.map_err(ListingError::Failed)
    }

    fn format_name(&self, digest: Digest) -> Vec<u8> {
        let mut name = Vec::new();
        self.prefix.write_name(digest, &mut name);
        name
    }
}

fn create_malformed_error() -> ListingError {
    ListingError::Failed("the script's reply is malformed".to_owned())
}

type Page = (u64, u64, Vec<(Digest, StoredRow)>);

/// Returns the shard's id, the next position and the rows.
fn decode_page(reply: &[u8]) -> Option<Page> {
    let (shard_id, reply) = reply.split_first_chunk()?;
    let (position, mut reply) = reply.split_at(reply.iter().position(|&byte| byte == 0)?);
    reply.split_off_first();
    let mut rows = Vec::new();
    while !reply.is_empty() {
        let digest = str::from_utf8(reply.split_off(..32)?).ok()?;
        let mut read_length =
            || Some(u32::from_le_bytes(*reply.split_off(..4)?.as_array()?) as usize);
        let [sum_length, row_length] = [read_length()?, read_length()?];
        let values = [
            reply.split_off(..sum_length)?,
            reply.split_off(..row_length)?,
        ];
        let [sum, row] = values.map(|value| Some(value).filter(|value| !value.is_empty()));
        rows.extend((Digest::from_str_radix(digest, 16).ok()).zip(StoredRow::decode(sum, row)));
    }
    Some((
        u64::from_le_bytes(*shard_id),
        str::from_utf8(position).ok()?.parse().ok()?,
        rows,
    ))
}
