//! Parses and validates the JSON body of an API request.

use jiff::Timestamp;
use serde::{Deserialize, Deserializer};

use super::error::HttpError;
use super::key_selector::KeySelector;
use crate::admission::Change;
use crate::config::Param;
use crate::limiter::bans::{Ban, MAX_TTL, Override};
use crate::limiter::{Millis, Permits};

const MAX_PAGE_SIZE: usize = 1_000;
const MAX_IDEMPOTENCY_KEY_BYTES: usize = 255;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Lookup,
    Reset,
    Ban,
    Unban,
    Override,
    Top,
    Bans,
    Usage,
    Credit,
    SetUsage,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PeriodName {
    #[default]
    Current,
    Previous,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged)]
pub enum NumberOrText {
    Number(Permits),
    Text(String),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Query {
    pub action: Action,
    pub zone: String,
    key: Option<String>,
    key_hex: Option<String>,
    id: Option<String>,
    /// The key's plan: a number in the zone's unit, or the text of the plan's variable. Like
    /// the next four fields, it is otherwise known only from the key's own requests.
    pub quota: Option<NumberOrText>,
    pub anchor: Option<u64>,
    pub burst: Option<u32>,
    pub cost: Option<Permits>,
    pub overage: Option<u64>,
    #[serde(rename = "for")]
    time: Option<String>,
    /// `Some(None)` represents JSON `null`, which removes an override.
    #[serde(default, deserialize_with = "deserialize_nullable")]
    limit: Option<Option<NumberOrText>>,
    cursor: Option<String>,
    page_size: Option<usize>,
    search: Option<String>,
    period: Option<PeriodName>,
    amount: Option<Permits>,
    idempotency_key: Option<String>,
    used: Option<Permits>,
    label: Option<String>,
    rows: Option<Vec<UsageUpdate>>,
    dry_run: Option<bool>,
}

fn deserialize_nullable<'de, D: Deserializer<'de>>(
    json: D,
) -> Result<Option<Option<NumberOrText>>, D::Error> {
    Deserialize::deserialize(json).map(Some)
}

/// The usage that `set_usage` stores for one key.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UsageUpdate {
    key: Option<String>,
    key_hex: Option<String>,
    id: Option<String>,
    pub used: Permits,
    pub label: Option<String>,
    pub quota: Option<NumberOrText>,
    pub anchor: Option<u64>,
    /// The key's credit is raised to this value.
    pub credit: Option<Permits>,
    /// The end of the period in which `used` was counted.
    pub end: Option<Timestamp>,
}

impl UsageUpdate {
    pub fn select_key(&self) -> Result<KeySelector<'_>, HttpError> {
        KeySelector::new([&self.key, &self.key_hex, &self.id])
    }
}

/// The validated operation that a query requests.
#[derive(Clone, Debug)]
pub enum Command<'q> {
    Lookup,
    Write(Change),
    Top,
    Bans(PageRequest<'q>),
    Usage(PeriodName, PageRequest<'q>),
    Credit {
        amount: Permits,
        idempotency_key: &'q str,
    },
    SetUsage(Box<UsageUpdate>),
    SetUsageBatch {
        updates: &'q [UsageUpdate],
        is_dry_run: bool,
    },
}

impl Command<'_> {
    pub fn is_write(&self) -> bool {
        !matches!(
            self,
            Self::Lookup | Self::Top | Self::Bans(_) | Self::Usage(..)
        )
    }
}

#[derive(Clone, Copy, Debug)]
pub struct PageRequest<'q> {
    pub cursor: Option<&'q str>,
    pub size: usize,
    pub search: Option<&'q str>,
}

pub(super) const INVALID_CURSOR: HttpError =
    HttpError::bad_request("cursor must be the value of next in an earlier answer");

const MALFORMED_QUERY: HttpError = HttpError::bad_request(
    "send an object with action (lookup, reset, ban, unban, override, top, bans, usage, credit or set_usage) and zone. \
     It may also have the strings key, key_hex, id, for, cursor, search, label and idempotency_key, \
     the whole numbers quota, anchor, burst, cost, overage, limit, page_size, amount and used, \
     period (current or previous), rows and dry_run",
);

impl Query {
    pub fn parse(body: &[u8]) -> Result<Self, HttpError> {
        serde_json::from_slice(body).map_err(|_| MALFORMED_QUERY)
    }

    pub fn select_key(&self) -> Result<KeySelector<'_>, HttpError> {
        KeySelector::new([&self.key, &self.key_hex, &self.id])
    }

    pub fn to_command(&self) -> Result<Command<'_>, HttpError> {
        self.check_fields()?;
        Ok(match self.action {
            Action::Lookup => Command::Lookup,
            Action::Top => Command::Top,
            Action::Bans => Command::Bans(self.parse_page()?),
            Action::Usage => Command::Usage(self.period.unwrap_or_default(), self.parse_page()?),
            Action::Reset => Command::Write(Change::Reset),
            Action::Ban => Command::Write(Change::Ban(Ban::manual(self.parse_duration()?))),
            Action::Unban => Command::Write(Change::Unban),
            Action::Override => Command::Write(self.parse_override()?),
            Action::Credit => self.parse_credit()?,
            Action::SetUsage => self.parse_usage_updates()?,
        })
    }

    /// Rejects fields that `action` does not use, since ignoring them would hide a caller's
    /// mistake.
    fn check_fields(&self) -> Result<(), HttpError> {
        use Action::*;
        let is_batch = self.action == SetUsage && self.rows.is_some();
        let has_key = !is_batch && !matches!(self.action, Top | Bans | Usage);
        let is_action = |actions: &[Action]| !is_batch && actions.contains(&self.action);
        let fields = [
            ("key", self.key.is_some(), has_key),
            ("key_hex", self.key_hex.is_some(), has_key),
            ("id", self.id.is_some(), has_key),
            ("quota", self.quota.is_some(), has_key),
            ("anchor", self.anchor.is_some(), has_key),
            ("burst", self.burst.is_some(), is_action(&[Lookup])),
            ("cost", self.cost.is_some(), is_action(&[Lookup])),
            ("overage", self.overage.is_some(), is_action(&[Lookup])),
            ("for", self.time.is_some(), is_action(&[Ban, Override])),
            ("limit", self.limit.is_some(), is_action(&[Override])),
            ("cursor", self.cursor.is_some(), is_action(&[Bans, Usage])),
            (
                "page_size",
                self.page_size.is_some(),
                is_action(&[Bans, Usage]),
            ),
            ("search", self.search.is_some(), is_action(&[Bans, Usage])),
            ("period", self.period.is_some(), is_action(&[Usage])),
            ("amount", self.amount.is_some(), is_action(&[Credit])),
            (
                "idempotency_key",
                self.idempotency_key.is_some(),
                is_action(&[Credit]),
            ),
            ("used", self.used.is_some(), is_action(&[SetUsage])),
            ("label", self.label.is_some(), is_action(&[SetUsage])),
            ("rows", self.rows.is_some(), is_batch),
            ("dry_run", self.dry_run.is_some(), is_batch),
        ];
        match fields
            .iter()
            .find(|&&(_, is_set, is_allowed)| is_set && !is_allowed)
        {
            Some((name, ..)) => {
                let scope = if is_batch {
                    "beside rows"
                } else {
                    "with this action"
                };
                Err(HttpError::from_message(
                    400,
                    format!("{name} is not allowed {scope}"),
                ))
            }
            None if has_key => self.select_key().map(drop),
            None => Ok(()),
        }
    }

    fn parse_duration(&self) -> Result<Millis, HttpError> {
        let time =
            Param::positional(self.time.as_deref().unwrap_or_default()).parse_duration(1..=MAX_TTL);
        time.map_err(|_| {
            HttpError::bad_request("for must be a time up to 366d, such as 30s, 10m or 1d")
        })
    }

    fn parse_override(&self) -> Result<Change, HttpError> {
        match self.limit {
            Some(None) => Ok(Change::EndOverride),
            Some(Some(NumberOrText::Number(limit))) => {
                let ttl_ms = self.parse_duration()?;
                Ok(Change::Override(Override { limit, ttl_ms }))
            }
            Some(Some(NumberOrText::Text(_))) | None => Err(HttpError::bad_request(
                "override needs limit: the whole new limit as a number, or null to end it. \
                 To add to a plan, use credit",
            )),
        }
    }

    fn parse_credit(&self) -> Result<Command<'_>, HttpError> {
        let has_valid_length = |key: &&str| (1..=MAX_IDEMPOTENCY_KEY_BYTES).contains(&key.len());
        Ok(Command::Credit {
            amount: (self.amount.filter(|&amount| amount > 0))
                .ok_or(HttpError::bad_request("credit needs amount: a whole number above 0"))?,
            idempotency_key: (self.idempotency_key.as_deref().filter(has_valid_length)).ok_or(
                HttpError::bad_request(
                    "credit needs idempotency_key: 1 to 255 bytes that identify this credit, such as a ticket number",
                ),
            )?,
        })
    }

    fn parse_usage_updates(&self) -> Result<Command<'_>, HttpError> {
        if let Some(updates) = &self.rows {
            let is_dry_run = self.dry_run.unwrap_or(false);
            return Ok(Command::SetUsageBatch {
                updates,
                is_dry_run,
            });
        }
        Ok(Command::SetUsage(Box::new(UsageUpdate {
            key: self.key.clone(),
            key_hex: self.key_hex.clone(),
            id: self.id.clone(),
            used: (self.used).ok_or(HttpError::bad_request("set_usage needs used, or rows"))?,
            label: self.label.clone(),
            quota: self.quota.clone(),
            anchor: self.anchor,
            credit: None,
            end: None,
        })))
    }

    fn parse_page(&self) -> Result<PageRequest<'_>, HttpError> {
        let size = Some(self.page_size.unwrap_or(MAX_PAGE_SIZE))
            .filter(|size| (1..=MAX_PAGE_SIZE).contains(size));
        Ok(PageRequest {
            cursor: self.cursor.as_deref(),
            size: size.ok_or(HttpError::bad_request("page_size must be from 1 to 1000"))?,
            search: self.search.as_deref(),
        })
    }
}
