//! `origin-limit top`.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, IsTerminal};
use std::thread;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::node::{ApiClient, ApiError, ApiOptions};
use crate::error::CommandError;
use crate::output::{escape_for_terminal, print_report};

const REFRESH_INTERVAL: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

/// Show the keys that are refused and admitted most, summed over several nodes
///
/// On a terminal it refreshes until you press Ctrl-C. Otherwise, and with --json, it prints once.
#[derive(clap::Args)]
#[command(
    after_help = "Exit status: 0, 1 if some nodes did not answer, 2 if none did.\n\n\
Example:\n  origin-limit top http://10.0.0.1:8081/status http://10.0.0.2:8081/status --token-file token"
)]
pub struct Options {
    /// The URL of each node's origin_limit_api
    #[arg(required = true, value_name = "URL")]
    urls: Vec<String>,

    /// Show only this zone; may be repeated
    #[arg(long = "zone", value_name = "NAME")]
    zones: Vec<String>,

    /// How many keys each table shows; JSON has all
    #[arg(long, value_name = "N", default_value_t = 10)]
    rows: usize,

    /// Print once, also on a terminal
    #[arg(long)]
    once: bool,

    #[command(flatten)]
    api_options: ApiOptions,
}

#[derive(Deserialize)]
struct Snapshot {
    zones: Vec<Zone>,
}

#[derive(Deserialize)]
struct Zone {
    name: String,
    redis: Option<String>,
}

#[derive(Deserialize)]
struct TopKeyLists {
    refused: Vec<NodeKey>,
    admitted: Vec<NodeKey>,
}

#[derive(Deserialize)]
struct NodeKey {
    id: String,
    label: Option<String>,
    per_second: f64,
}

/// The top-key lists that one node returned for one zone.
struct ZoneLists<'a> {
    node: &'a str,
    zone: Zone,
    lists: TopKeyLists,
}

#[derive(Serialize)]
struct Report<'a> {
    refused: Vec<KeyRow<'a>>,
    admitted: Vec<KeyRow<'a>>,
    errors: Vec<String>,
    #[serde(skip)]
    rows: usize,
}

#[derive(Serialize)]
struct KeyRow<'a> {
    zone: &'a str,
    /// `None` if the key's ID differs between nodes.
    id: Option<&'a str>,
    label: Option<&'a str>,
    per_second: f64,
    nodes: Vec<NodeRate<'a>>,
}

#[derive(Serialize)]
struct NodeRate<'a> {
    node: &'a str,
    id: &'a str,
    per_second: f64,
}

pub fn run(options: &Options, json: bool) -> Result<u8, CommandError> {
    let nodes = options.api_options.create_clients(&options.urls)?;
    let is_live = !json && !options.once && io::stdout().is_terminal();
    let mut is_first_iteration = true;
    loop {
        let (zone_lists, errors) = query_all_nodes(&nodes, &options.zones);
        if std::mem::take(&mut is_first_iteration) && errors.len() == nodes.len() {
            return Err(errors.join("\n").into());
        }
        let report = Report {
            refused: merge_top_keys(&zone_lists, |lists| &lists.refused),
            admitted: merge_top_keys(&zone_lists, |lists| &lists.admitted),
            errors,
            rows: options.rows,
        };
        if !is_live {
            return print_report(&report, json).map(|()| u8::from(!report.errors.is_empty()));
        }
        print_report(&format!("{CLEAR_SCREEN}{report}"), false)?;
        thread::sleep(REFRESH_INTERVAL);
    }
}

fn query_all_nodes<'a>(
    nodes: &'a [ApiClient],
    zones: &[String],
) -> (Vec<ZoneLists<'a>>, Vec<String>) {
    let (mut zone_lists, mut errors) = (Vec::new(), Vec::new());
    thread::scope(|scope| {
        let threads: Vec<_> = nodes
            .iter()
            .map(|node| scope.spawn(|| query_node(node, zones)))
            .collect();
        for thread in threads {
            match thread.join().expect("a call does not panic") {
                Ok(lists) => zone_lists.extend(lists),
                Err(error) => errors.push(error.to_string()),
            }
        }
    });
    (zone_lists, errors)
}

fn query_node<'a>(
    node: &'a ApiClient,
    zone_filter: &[String],
) -> Result<Vec<ZoneLists<'a>>, CommandError> {
    let mut zones = node.fetch_snapshot::<Snapshot>()?.zones;
    zones.retain(|zone| zone_filter.is_empty() || zone_filter.contains(&zone.name));
    if zones.is_empty() && !zone_filter.is_empty() {
        return Err(format!("{}: there is no such zone", node.name).into());
    }
    let query_zone = |zone: Zone| {
        Ok::<_, ApiError>(ZoneLists {
            node: &node.name,
            lists: node.call(&json!({"action": "top", "zone": zone.name}))?,
            zone,
        })
    };
    Ok(zones
        .into_iter()
        .map(query_zone)
        .collect::<Result<_, _>>()?)
}

/// Sums each key's rate over all nodes, in descending order. Keys are matched by ID in a Redis
/// zone. In a local zone, IDs differ between nodes, so keys are matched by label.
fn merge_top_keys<'a>(
    zone_lists: &'a [ZoneLists],
    select_list: fn(&TopKeyLists) -> &Vec<NodeKey>,
) -> Vec<KeyRow<'a>> {
    let mut rows = BTreeMap::new();
    for ZoneLists { node, zone, lists } in zone_lists {
        for key in select_list(lists) {
            let (id, label) = (key.id.as_str(), key.label.as_deref());
            let identity = label.filter(|_| zone.redis.is_none()).ok_or(id);
            let row = rows.entry((&zone.name, identity)).or_insert(KeyRow {
                zone: &zone.name,
                id: Some(id),
                label,
                per_second: 0.0,
                nodes: Vec::new(),
            });
            row.id = row.id.filter(|&first_id| first_id == id);
            row.per_second += key.per_second;
            row.nodes.push(NodeRate {
                node,
                id,
                per_second: key.per_second,
            });
        }
    }
    let mut rows: Vec<_> = rows.into_values().collect();
    rows.sort_by(|left, right| right.per_second.total_cmp(&left.per_second));
    rows
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.errors
            .iter()
            .try_for_each(|error| writeln!(f, "Left out: {error}"))?;
        let tables = [("refused/s", &self.refused), ("admitted/s", &self.admitted)]
            .map(|(title, rows)| (title, &rows[..rows.len().min(self.rows)]));
        let visible_rows = || tables.iter().flat_map(|(_, rows)| *rows);
        let zone_width = visible_rows().map(|row| row.zone.len()).fold(4, usize::max);
        let id_width = visible_rows()
            .map(|row| row.id.map_or(0, str::len))
            .fold(16, usize::max);
        let mut write_row = |rate: &str, zone: &str, id: &str, label: &str| {
            let text = format!("{rate:>10}  {zone:zone_width$}  {id:id_width$}  {label}");
            writeln!(f, "{}", escape_for_terminal(text.trim_end()))
        };
        for (index, (title, rows)) in tables.into_iter().enumerate() {
            if index > 0 {
                write_row("", "", "", "")?;
            }
            write_row(title, "zone", "id", "label")?;
            for row in rows {
                let rate = format!(
                    "{:.*}",
                    if row.per_second < 1.0 { 2 } else { 1 },
                    row.per_second
                );
                write_row(
                    &rate,
                    row.zone,
                    row.id.unwrap_or("several"),
                    row.label.unwrap_or_default(),
                )?;
            }
        }
        Ok(())
    }
}
