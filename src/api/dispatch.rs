//! Executes a validated query.

use serde_json::Value;

use super::billing;
use super::error::HttpError;
use super::key_call::write_key;
use super::lists::{build_bans_response, build_top_response};
use super::lookup::look_up_key;
use super::query::{Command, Query};
use super::target::TargetZone;
use crate::admission::{EventLoop, Requester};

/// Returns the status and the body of the response. Dropping the future cancels its wakeup.
pub async fn execute_query(
    target: &TargetZone,
    query: &Query,
    requester: &dyn Requester,
    events: &dyn EventLoop,
) -> Result<(u16, Value), HttpError> {
    let command = query.to_command()?;
    let is_write = command.is_write();
    let body = match command {
        Command::Top => build_top_response(target, events),
        Command::Bans(page) => build_bans_response(target.zone, page, events)?,
        Command::Lookup => look_up_key(target, query, events).await?,
        Command::Write(change) => write_key(target, query, change, requester, events).await?,
        Command::Usage(period, page) => billing::list_usage(target, period, page, events).await?,
        Command::Credit {
            amount,
            idempotency_key,
        } => billing::add_credit(target, query, amount, idempotency_key, requester, events).await?,
        Command::SetUsage(update) => billing::set_usage(target, &update, requester, events).await?,
        Command::SetUsageBatch {
            updates,
            is_dry_run,
        } => billing::set_usage_batch(target, updates, is_dry_run, requester, events).await?,
    };
    Ok((
        if is_write && body["pending"] == true {
            202
        } else {
            200
        },
        body,
    ))
}
