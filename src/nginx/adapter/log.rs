//! Logs refusals and delays.
//!
//! The edge uses the messages of `limit_req` and `limit_conn`, which fail2ban matches. The origin
//! and the gate do not, because a customer at a quota or at a busy backend must not be banned.
//! Their refusals also have the reason, and the key's id and label.

use std::fmt::{self, Arguments};

use super::LimitedClient;
use crate::admission::{Cause, Check, Outcome, Status, Zone};
use crate::config::{LogLevel, Tier};
use crate::limiter::{Millis, SECOND};
use crate::nginx::conf::settings::Settings;

#[inline(always)]
fn get_level(status: Status, settings: &Settings) -> Option<LogLevel> {
    match status {
        Status::Passed => None,
        Status::Delayed | Status::DelayedDryRun | Status::Stale => {
            Some(settings.log_level().to_delay_level())
        }
        Status::Rejected | Status::RejectedDryRun => Some(settings.log_level()),
    }
}

/// Whether the client's error log accepts an outcome with `status`.
#[inline(always)]
pub fn is_enabled(client: impl LimitedClient, status: Status, settings: &Settings) -> bool {
    get_level(status, settings).is_some_and(|level| client.log().is_level_enabled(level as u32))
}

#[inline]
pub fn log_outcome(client: impl LimitedClient, outcome: &Outcome, settings: &Settings) {
    // A wait in the queue was logged when it started.
    let is_logged = outcome.status == Status::Delayed && outcome.wait_ms == 0;
    if let Some(level) = get_level(outcome.status, settings)
        && !is_logged
        && client.log().is_level_enabled(level as u32)
    {
        write_outcome(client, outcome, level);
    }
}

/// Logs the outcome of a WebSocket message. It matches no pattern of fail2ban.
pub fn log_message_outcome(client: impl LimitedClient, outcome: &Outcome, settings: &Settings) {
    let action = match outcome.status {
        Status::Rejected if outcome.cause == Cause::Banned => {
            "closing WebSocket, refusing a banned key"
        }
        Status::Rejected => "closing WebSocket, limiting messages",
        Status::RejectedDryRun => "limiting messages, dry run,",
        Status::DelayedDryRun => "delaying messages, dry run,",
        Status::Delayed | Status::Passed | Status::Stale => "delaying messages",
    };
    if let Some(level) = get_level(outcome.status, settings) {
        write_line(client, level, format_args!("{action}"), outcome.zone);
    }
}

pub fn log_queueing(client: impl LimitedClient, zone: &Zone, settings: &Settings) {
    let level = settings.log_level().to_delay_level();
    write_line(client, level, format_args!("queueing fetch"), zone);
}

pub fn log_backoff(
    client: impl LimitedClient,
    check: &Check,
    duration_ms: Millis,
    settings: &Settings,
) {
    let dry_run = if check.is_dry_run() { ", dry run," } else { "" };
    let seconds = duration_ms.div_ceil(SECOND);
    let action = format_args!("pausing fetches{dry_run} for {seconds}s as the backend asks,");
    write_line(client, settings.log_level(), action, check.zone);
}

#[inline(never)]
fn write_outcome<C: LimitedClient>(client: C, outcome: &Outcome, level: LogLevel) {
    let is_delay = matches!(outcome.status, Status::Delayed | Status::DelayedDryRun);
    let action = match (outcome.tier, is_delay) {
        _ if outcome.cause == Cause::AmbiguousKey => "refusing a repeated key",
        _ if outcome.cause == Cause::MissingKey => "refusing an empty key",
        (_, true) if C::IS_CONNECTION => "delaying connection",
        (Tier::Edge, false) if C::IS_CONNECTION || outcome.zone.is_concurrency_limit() => {
            "limiting connections"
        }
        (Tier::Edge, _) => return write_limit_req_line(client, outcome, level, is_delay),
        _ if outcome.cause == Cause::Banned => "refusing a banned key",
        (Tier::Origin, true) => "pacing request",
        (Tier::Origin, false) => "quota exceeded",
        (Tier::Upstream, true) => "delaying fetch",
        (Tier::Upstream, false) if outcome.status == Status::Stale => {
            "serving stale, limiting fetches"
        }
        (Tier::Upstream, false) => "limiting fetches",
    };
    let dry_run = if outcome.is_dry_run { ", dry run," } else { "" };
    let action = format_args!("{action}{dry_run}");
    if outcome.tier != Tier::Edge
        && let Some(reason) = outcome.reason
        && let Some(name) = outcome.get_key_name(&client)
    {
        let (zone, reason, id) = (outcome.zone.name(), reason.name(), outcome.id);
        let label = fmt::from_fn(|formatter| write_label(formatter, name.label()));
        let message =
            format_args!("{action} by zone \"{zone}\", reason: {reason}, id: {id}{label}");
        return client.log().write(level as u32, message);
    }
    write_line(client, level, action, outcome.zone);
}

/// Escapes as `access_log` does, and commas too, so that a label cannot imitate `, client:`.
fn write_label(formatter: &mut fmt::Formatter, label: &str) -> fmt::Result {
    if label.is_empty() {
        return Ok(());
    }
    formatter.write_str(", label: \"")?;
    label.bytes().try_for_each(|byte| match byte {
        b' '..=b'~' if !b"\"\\,".contains(&byte) => write!(formatter, "{}", char::from(byte)),
        _ => write!(formatter, "\\x{byte:02X}"),
    })?;
    formatter.write_str("\"")
}

fn write_limit_req_line(
    client: impl LimitedClient,
    outcome: &Outcome,
    level: LogLevel,
    is_delay: bool,
) {
    let (action, separator) = match is_delay {
        true => ("delaying request", ","),
        false => ("limiting requests", ""),
    };
    let dry_run = if outcome.is_dry_run { ", dry run" } else { "" };
    let (integer, fraction) = (outcome.excess / 1000, outcome.excess % 1000);
    let action = format_args!("{action}{dry_run}, excess: {integer}.{fraction:03}{separator}");
    write_line(client, level, action, outcome.zone);
}

fn write_line(client: impl LimitedClient, level: LogLevel, action: Arguments, zone: &Zone) {
    let message = format_args!("{action} by zone \"{}\"", zone.name());
    client.log().write(level as u32, message);
}
