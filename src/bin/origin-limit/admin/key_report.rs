//! Formats the API's response about one key.

use std::fmt;

use indicatif::HumanCount;
use serde::Serialize;
use serde_json::Value;

use crate::output::{escape_for_terminal, format_duration};

/// The response, which `--json` prints unchanged.
#[derive(Serialize)]
pub struct Report(pub Value);

impl Report {
    fn get_count(&self, field: &str) -> Option<HumanCount> {
        self.0[field].as_u64().map(HumanCount)
    }

    fn get_text(&self, field: &str) -> String {
        escape_for_terminal(self.0[field].as_str().unwrap_or_default())
    }

    fn list_unknown_parameters(&self) -> Vec<String> {
        let names = self.0["unknown"].as_array().into_iter().flatten();
        (names.filter_map(Value::as_str).map(escape_for_terminal)).collect()
    }

    fn describe_change(&self) -> Option<String> {
        let select_text = |field: &str, if_true: &'static str, if_false: &'static str| {
            (self.0[field].as_bool()).map(|value| if value { if_true } else { if_false }.to_owned())
        };
        let cleared = self.get_count("cleared").and_then(|cleared| match cleared {
            HumanCount(0) => {
                (self.0["reset"] == true).then(|| "Nothing was counted for this key.".to_owned())
            }
            cleared => Some(format!("Cleared a usage of {cleared}.")),
        });
        let added = self.get_count("added").map(|added| match added {
            HumanCount(0) => {
                "Nothing was added: this idempotency key has been used before.".to_owned()
            }
            added => format!("Added a credit of {added}."),
        });
        let sentences = [
            select_text("lifted", "The ban is lifted.", "It had no ban."),
            select_text("ended", "The override has ended.", "It had no override."),
            cleared,
            added,
        ];
        (sentences.into_iter().flatten()).reduce(|text, sentence| format!("{text} {sentence}"))
    }

    fn describe_usage(&self) -> Option<String> {
        let used = self.get_count("used")?;
        let is_limit_known = self
            .list_unknown_parameters()
            .iter()
            .all(|name| name == "cost" || name == "overage");
        let mut text = match (self.get_count("limit"), self.get_count("remaining")) {
            (Some(limit), Some(remaining)) if is_limit_known => {
                format!("{used} of {limit} used, {remaining} left.")
            }
            _ => format!("{used} used."),
        };
        if let Some(credit @ HumanCount(1..)) = self.get_count("credit") {
            text += &format!(" Its credit in this period is {credit}.");
        }
        match (used.0, self.0["reset_ms"].as_u64()) {
            (0, _) => text += " Nothing is counted for this key.",
            (_, Some(reset_ms @ 1..)) if is_limit_known => {
                text += &format!(" More is free in {}.", format_duration(reset_ms))
            }
            _ => {}
        }
        Some(text)
    }

    fn describe_next_request(&self) -> Option<String> {
        let text = match self.0.get("passes")?.as_bool() {
            Some(true) => "Its next request would pass.".to_owned(),
            Some(false) => {
                let retry = self.0["retry_ms"]
                    .as_u64()
                    .map(|retry_ms| format!(", for {}", format_duration(retry_ms)));
                format!(
                    "Its next request would be refused: {}{}.",
                    self.get_text("reason"),
                    retry.unwrap_or_default()
                )
            }
            None => {
                let options = self.list_unknown_parameters().join(" and --");
                format!("Give --{options} to see whether its next request would pass.")
            }
        };
        let is_dry_run = self.0["dry_runs"] == "all";
        Some(
            text + if is_dry_run {
                " The zone is a dry run, and refuses nothing."
            } else {
                ""
            },
        )
    }
}

impl fmt::Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let response = &self.0;
        let scope = match response["source"].as_str() {
            Some("redis") => "across the fleet",
            Some("fallback") => "on this node, while Redis is down",
            _ => "on this node",
        };
        let [id, label, zone] = ["id", "label", "zone"].map(|field| self.get_text(field));
        let label = if label.is_empty() {
            label
        } else {
            format!(" ({label})")
        };
        writeln!(formatter, "Key {id}{label} in zone {zone}, {scope}:")?;

        let format_expiry =
            |field: &str| response[field]["expires_ms"].as_u64().map(format_duration);
        let limit = HumanCount(response["override"]["limit"].as_u64().unwrap_or_default());
        let lines = [
            self.describe_change(),
            self.describe_usage(),
            self.describe_next_request(),
            format_expiry("ban").map(|duration| format!("It is banned for {duration}.")),
            format_expiry("override")
                .map(|duration| format!("An override sets its limit to {limit} for {duration}.")),
            (response["pending"] == true).then(|| {
                "A change is pending: the other nodes get it when Redis is back.".to_owned()
            }),
        ];
        (lines.into_iter().flatten()).try_for_each(|line| writeln!(formatter, "  {line}"))
    }
}
