//! `origin-limit bans`.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::node::ZoneOptions;
use crate::error::CommandError;
use crate::output::{escape_for_terminal, format_duration};

/// List a zone's bans and overrides
#[derive(clap::Args)]
#[command(after_help = "Example:\n  origin-limit bans http://127.0.0.1:8081/status --zone api")]
pub struct Options {
    #[command(flatten)]
    zone_options: ZoneOptions,

    /// List only keys whose label contains this text, or whose id starts with it
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
}

#[derive(Deserialize, Serialize)]
pub struct BanPage {
    bans: Vec<BanRow>,
    overrides: Vec<BanRow>,
    #[serde(skip_serializing)]
    next: Option<String>,
}

#[derive(Deserialize, Serialize)]
struct BanRow {
    id: String,
    label: Option<String>,
    expires_ms: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    automatic: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    limit: Option<u64>,
}

/// Fetches every page of the zone's bans and overrides, and merges them into one.
pub fn run(options: &Options) -> Result<BanPage, CommandError> {
    let client = options.zone_options.create_client()?;
    let fetch_page = |cursor| {
        client.call::<BanPage>(&json!({"action": "bans", "zone": options.zone_options.zone, "search": options.search, "cursor": cursor}))
    };
    let mut merged = fetch_page(None)?;
    while let Some(cursor) = merged.next {
        let mut next_page = fetch_page(Some(cursor))?;
        merged.bans.append(&mut next_page.bans);
        merged.overrides.append(&mut next_page.overrides);
        merged.next = next_page.next;
    }
    Ok(merged)
}

impl fmt::Display for BanPage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (title, rows) in [("Bans", &self.bans), ("Overrides", &self.overrides)] {
            writeln!(f, "{title}: {}", rows.len())?;
            for row in rows {
                let kind = match (row.limit, row.automatic) {
                    (Some(limit), _) => format!("limit {limit}"),
                    (None, Some(true)) => "automatic".to_owned(),
                    (None, _) => "manual".to_owned(),
                };
                let label = row.label.as_deref().unwrap_or_default();
                let line = format!(
                    "  {}  {kind:12} {:>11} left  {label}",
                    row.id,
                    format_duration(row.expires_ms)
                );
                writeln!(f, "{}", escape_for_terminal(line.trim_end()))?;
            }
        }
        Ok(())
    }
}
