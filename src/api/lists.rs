//! Builds the responses to the `top` and `bans` actions.

use serde_json::{Value, json};

use super::error::HttpError;
use super::query::{INVALID_CURSOR, PageRequest};
use super::target::TargetZone;
use crate::admission::{EventLoop, KeyId, Source, Zone};
use crate::limiter::KeyName;
use crate::limiter::bans::{Ban, BanCause, ListedEntry, Override};

const MAX_TOP_KEYS: usize = 20;
/// A page of a search ends after this many entries, so that it cannot stall the worker.
const MAX_SCANNED_ENTRY_COUNT: usize = 2_000;

pub(super) fn build_top_response(target: &TargetZone, events: &dyn EventLoop) -> Value {
    let zone = target.zone;
    let round_rate = |per_second: f64| (per_second * 1000.0).round() / 1000.0;
    let [admitted, refused] = [false, true].map(|is_refused| {
        let keys =
            (zone.counters.top_keys(is_refused)).list_heavy_hitters(MAX_TOP_KEYS, events.now());
        let rows = keys.iter().map(|key| {
            let fields = json!({
                "per_second": round_rate(key.per_second),
                "average_per_second": round_rate(key.average_per_second),
                "banned": zone.get_restrictions(KeyId(key.name.id), events).ban.is_some(),
            });
            add_key_fields(&key.name, fields)
        });
        rows.collect::<Value>()
    });
    json!({"refused": refused, "admitted": admitted, "dry_runs": target.describe_dry_runs()})
}

pub(super) fn build_bans_response(
    zone: &Zone,
    page: PageRequest,
    events: &dyn EventLoop,
) -> Result<Value, HttpError> {
    let (table, now) = (zone.bans(), zone.get_ban_time(events));
    let [bans, overrides] = page
        .cursor
        .map_or(Some([0; 2]), parse_cursor)
        .ok_or(INVALID_CURSOR)?;
    let (bans, next_ban) = build_page(zone, table.list_bans(bans, now), page, ban_to_json);
    let (overrides, next_override) = build_page(
        zone,
        table.list_overrides(overrides, now),
        page,
        override_to_json,
    );
    let next = [next_ban, next_override];
    let [next_ban, next_override] = next.map(|position| position.unwrap_or(u32::MAX as usize));
    Ok(json!({
        "bans": bans,
        "overrides": overrides,
        "total_bans": table.count_bans(now),
        "total_overrides": table.count_overrides(now),
        "next": (next != [None; 2]).then(|| format!("{next_ban:x}.{next_override:x}")),
    }))
}

/// Returns the start positions in the bans and in the overrides.
fn parse_cursor(cursor: &str) -> Option<[usize; 2]> {
    let (bans, overrides) = cursor.split_once('.')?;
    let parse_position = |text| usize::from_str_radix(text, 16).ok();
    Some([parse_position(bans)?, parse_position(overrides)?])
}

/// Returns up to `page.size` rows as JSON, and the position at which the next page starts.
fn build_page<T>(
    zone: &Zone,
    entries: impl Iterator<Item = ListedEntry<T>>,
    page: PageRequest,
    to_json: fn(T) -> Value,
) -> (Value, Option<usize>) {
    let mut entries = entries.filter(|entry| zone.is_valid_id(KeyId(entry.name.id)));
    let search = SearchText::new(page.search);
    let rows = (entries.by_ref().take(MAX_SCANNED_ENTRY_COUNT))
        .map(|entry| (zone.add_label(entry.name), entry.item))
        .filter(|(name, _)| search.matches(KeyId(name.id), name.label()))
        .take(page.size)
        .map(|(name, item)| add_key_fields(&name, to_json(item)));
    (rows.collect(), entries.next().map(|entry| entry.position))
}

/// The `search` field of a query, in lower case.
pub(super) struct SearchText(String);

impl SearchText {
    pub fn new(text: Option<&str>) -> Self {
        Self(text.unwrap_or_default().trim().to_lowercase())
    }

    /// Whether `label` contains the text, or `id` starts with it. A text that is shorter than the
    /// 8 digits that the status page shows would match ids by accident.
    pub fn matches(&self, id: KeyId, label: &str) -> bool {
        self.0.is_empty()
            || label.to_lowercase().contains(&self.0)
            || self.0.len() >= 8 && id.to_string().starts_with(&self.0)
    }
}

/// Adds the fields that every response about one key has to `object`.
pub(super) fn describe_key(
    zone: &Zone,
    name: &KeyName,
    source: Source,
    mut object: Value,
    events: &dyn EventLoop,
) -> Value {
    let restrictions = zone.get_restrictions(KeyId(name.id), events);
    object["zone"] = json!(zone.name());
    object["source"] = json!(source.name());
    object["ban"] = json!(restrictions.ban.map(ban_to_json));
    object["override"] = json!(restrictions.limit.map(override_to_json));
    add_key_fields(name, object)
}

/// Adds the `id` and `label` of `name` to the JSON `object`.
pub(super) fn add_key_fields(name: &KeyName, mut object: Value) -> Value {
    object["id"] = json!(KeyId(name.id).to_string());
    object["label"] = json!(Some(name.label()).filter(|label| !label.is_empty()));
    object
}

fn ban_to_json(ban: Ban) -> Value {
    json!({"expires_ms": ban.ttl_ms, "automatic": ban.cause != BanCause::Manual})
}

fn override_to_json(Override { ttl_ms, limit }: Override) -> Value {
    json!({"expires_ms": ttl_ms, "limit": limit})
}
