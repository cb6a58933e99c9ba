//! `origin-limit lookup`, `reset`, `ban`, `unban`, `override` and `credit`.

use std::num::ParseIntError;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::key_report::Report;
use super::node::ZoneOptions;
use super::secret;
use crate::error::CommandError;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show a key's usage, and whether its next request would pass
    #[command(
        after_help = "Example:\n  origin-limit lookup http://127.0.0.1:8081/status --zone api < key.txt"
    )]
    Lookup {
        #[command(flatten)]
        key_options: KeyOptions,

        /// The key's plan, in a zone with plans: a number in the zone's unit, 2r/m or unlimited
        #[arg(long)]
        plan: Option<String>,

        /// The burst of the key's next request, in a rate= zone
        #[arg(long, value_name = "N")]
        burst: Option<u32>,

        /// The cost of the key's next request
        #[arg(long, value_name = "N")]
        cost: Option<u64>,

        /// The key's overage, in a zone with overage=$variable
        #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
        overage: Option<u64>,

        /// The day on which the key's period starts, in a zone with anchor=$variable
        #[arg(long, value_name = "DAY")]
        anchor: Option<u8>,
    },

    /// Erase a key's usage
    #[command(
        after_help = "Example:\n  origin-limit reset http://127.0.0.1:8081/status --zone api < key.txt"
    )]
    Reset(KeyOptions),

    /// Refuse a key for a time
    #[command(
        after_help = "Example:\n  origin-limit ban http://127.0.0.1:8081/status --zone api --for 10m < key.txt"
    )]
    Ban {
        #[command(flatten)]
        key_options: KeyOptions,

        /// How long: 30s, 10m, 2h or 1d
        #[arg(long = "for", value_name = "TIME")]
        time: String,
    },

    /// Lift a key's ban, and erase its usage unless the zone has period=
    #[command(
        after_help = "Example:\n  origin-limit unban http://127.0.0.1:8081/status --zone api < key.txt"
    )]
    Unban(KeyOptions),

    /// Replace a key's limit for a time
    #[command(
        after_help = "Example:\n  origin-limit override http://127.0.0.1:8081/status --zone api --limit 5000 --for 1d < key.txt"
    )]
    Override {
        #[command(flatten)]
        key_options: KeyOptions,

        /// The new limit, in the zone's own unit
        #[arg(long, value_name = "N", required_unless_present = "end", allow_negative_numbers = true, value_parser = parse_limit)]
        limit: Option<u64>,

        /// How long: 30s, 10m, 2h or 1d
        #[arg(long = "for", value_name = "TIME", required_unless_present = "end")]
        time: Option<String>,

        /// End the key's override now
        #[arg(long, conflicts_with_all = ["limit", "time"])]
        end: bool,
    },

    /// Add to a key's allowance for its current period, in a zone with period=
    #[command(
        after_help = "Example:\n  origin-limit credit http://127.0.0.1:8081/status --zone month --amount 5000 --idempotency-key ticket-4711 < key.txt"
    )]
    Credit {
        #[command(flatten)]
        key_options: KeyOptions,

        /// The number of permits to add
        #[arg(long, value_name = "N")]
        amount: u64,

        /// Identifies this credit, such as a ticket number. A repeat adds nothing
        #[arg(long, value_name = "TEXT")]
        idempotency_key: String,
    },
}

/// `str::parse` accepts `+5000`, which would replace a plan that the operator meant to raise.
fn parse_limit(text: &str) -> Result<u64, String> {
    match text.trim_start().starts_with(['+', '-']) {
        true => Err(
            "an override replaces the limit, so give the whole new limit without a sign. \
            To add to a plan, use origin-limit credit"
                .to_owned(),
        ),
        false => text.parse().map_err(|error| format!("{error}")),
    }
}

/// Accepts `20%` and `20`, as `overage=$variable` does.
fn parse_percent(text: &str) -> Result<u64, ParseIntError> {
    text.strip_suffix('%').unwrap_or(text).parse()
}

/// The options that select one key in one zone.
#[derive(clap::Args)]
pub struct KeyOptions {
    #[command(flatten)]
    zone_options: ZoneOptions,

    /// Read the key from this file; - is standard input
    #[arg(long, value_name = "PATH", default_value = "-")]
    key_file: PathBuf,

    /// In place of a key, its id as top, bans or export show it
    #[arg(long, conflicts_with = "key_file")]
    id: Option<String>,
}

impl KeyOptions {
    /// Returns the name and value of the query field that identifies the key.
    fn read_key_selector(&self) -> Result<(&'static str, String), CommandError> {
        if let Some(id) = &self.id {
            return Ok(("id", id.clone()));
        }
        self.zone_options
            .check_single_stdin_reader(&self.key_file, "the key")?;
        Ok(
            match String::from_utf8(secret::read_secret(&self.key_file, "key")?) {
                Ok(text) => ("key", text),
                Err(error) => (
                    "key_hex",
                    error
                        .as_bytes()
                        .iter()
                        .map(|byte| format!("{byte:02x}"))
                        .collect(),
                ),
            },
        )
    }
}

pub fn run(command: &Command) -> Result<Report, CommandError> {
    let (key_options, mut query) = match command {
        Command::Lookup {
            key_options,
            plan,
            burst,
            cost,
            overage,
            anchor,
        } => {
            let plan =
                (plan.as_deref()).map(|plan| plan.parse::<u64>().map_or(json!(plan), Value::from));
            (
                key_options,
                json!({"action": "lookup", "quota": plan, "burst": burst, "cost": cost, "overage": overage, "anchor": anchor}),
            )
        }
        Command::Reset(key_options) => (key_options, json!({"action": "reset"})),
        Command::Ban { key_options, time } => (key_options, json!({"action": "ban", "for": time})),
        Command::Unban(key_options) => (key_options, json!({"action": "unban"})),
        Command::Override {
            key_options,
            limit,
            time,
            ..
        } => (
            key_options,
            json!({"action": "override", "limit": limit, "for": time}),
        ),
        Command::Credit {
            key_options,
            amount,
            idempotency_key,
        } => (
            key_options,
            json!({"action": "credit", "amount": amount, "idempotency_key": idempotency_key}),
        ),
    };
    let (field, key) = key_options.read_key_selector()?;
    (query["zone"], query[field]) = (json!(key_options.zone_options.zone), json!(key));
    match key_options
        .zone_options
        .create_client()?
        .call::<Value>(&query)
    {
        Ok(response) if response["id"].is_string() => Ok(Report(response)),
        Ok(_) => Err("the answer is not one of origin_limit_api: check the URL".into()),
        Err(error) if error.may_have_applied && !matches!(command, Command::Lookup { .. }) => Err(
            format!("the outcome is unknown, and it is safe to repeat the command: {error}").into(),
        ),
        Err(error) => Err(error.into()),
    }
}
