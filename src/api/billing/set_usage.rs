//! The `set_usage` action, for one key or for a batch of an import.

use serde_json::{Value, json};

use super::rows::{describe_written_key, require_calendar};
use crate::admission::billing::{PendingUpdate, RowTerms, RowUpdate, find_anchor};
use crate::admission::{EventLoop, Requester, Source, Zone};
use crate::api::HttpError;
use crate::api::query::UsageUpdate;
use crate::api::target::{TargetKey, TargetZone};
use crate::limiter::Millis;
use crate::limiter::billing::{MAX_USAGE, Plan, Row};

/// Bounds the time for which a batch occupies the worker and Redis.
const MAX_BATCH_ROW_COUNT: usize = 200;

struct ValidUpdate<'q> {
    key: TargetKey,
    plan: Plan,
    anchor: Option<u8>,
    update: &'q UsageUpdate,
}

impl<'q> ValidUpdate<'q> {
    fn new(
        target: &TargetZone,
        update: &'q UsageUpdate,
        events: &dyn EventLoop,
    ) -> Result<Self, HttpError> {
        let (spec, calendar, now) = (
            &target.zone.spec,
            require_calendar(target.zone)?,
            events.wall_time(),
        );
        if update.used.max(update.credit.unwrap_or(0)) > MAX_USAGE {
            return Err(HttpError::from_message(
                400,
                format!("used and credit must be at most {MAX_USAGE}"),
            ));
        }
        let end = update.end.map(|end| end.as_millisecond().max(0) as Millis);
        if end.is_some_and(|end| end <= now) {
            return Err(HttpError::bad_request(
                "the period in end is over, and set_usage sets the current one: omit the row, or end",
            ));
        }
        // An export has a `limit` column even if the zone has no plans.
        let quota = update
            .quota
            .as_ref()
            .filter(|_| spec.plan_variable().is_some());
        let derived_anchor = end
            .filter(|_| spec.anchor_variable().is_some())
            .and_then(|end| find_anchor(calendar, end));
        Ok(Self {
            key: target.resolve_key(update.select_key()?, events)?,
            plan: target.resolve_terms(quota, update.anchor)?.plan,
            anchor: update.anchor.map(|day| day as u8).or(derived_anchor),
            update,
        })
    }

    fn get_missing_credit(&self, row: &Row) -> u64 {
        self.update
            .credit
            .unwrap_or(0)
            .saturating_sub(row.current.credit)
    }

    fn changes_row(&self, row: &Row) -> bool {
        row.current.used() != self.update.used || self.get_missing_credit(row) > 0
    }

    /// `is_forced` starts a new generation even if the usage in `row` is already right.
    fn start_writes(
        &self,
        zone: &'static Zone,
        row: &Row,
        is_forced: bool,
        events: &dyn EventLoop,
    ) -> Vec<PendingUpdate> {
        let (id, UsageUpdate { used, label, .. }) = (self.key.id(), self.update);
        let label = label.as_deref().unwrap_or(self.key.name.label());
        let has_new_terms = zone.fill_row(
            id,
            RowTerms {
                plan: self.plan,
                anchor: self.anchor,
                label,
            },
            events,
        );
        // Concurrent imports of one file derive the same key, so they add the credit once.
        let idempotency_key = &format!(
            "\0set_usage {} {}",
            zone.get_row(id, events).unwrap_or_default().current.end,
            row.current.credit
        );
        let amount = self.get_missing_credit(row);
        let updates = [
            (is_forced || has_new_terms || row.current.used() != *used)
                .then_some(RowUpdate::SetUsage(*used)),
            (amount > 0).then_some(RowUpdate::Credit {
                amount,
                idempotency_key,
            }),
        ];
        Vec::from_iter(
            (updates.into_iter().flatten()).map(|update| zone.update_row(id, update, events)),
        )
    }
}

async fn await_writes(writes: Vec<PendingUpdate>) -> Source {
    let mut source = Source::Local;
    for write in writes {
        source = source.max(write.await.0);
    }
    source
}

pub async fn set_usage(
    target: &TargetZone,
    update: &UsageUpdate,
    requester: &dyn Requester,
    events: &dyn EventLoop,
) -> Result<Value, HttpError> {
    let (zone, update) = (target.zone, ValidUpdate::new(target, update, events)?);
    let row = zone.fetch_rows(&[update.key.id()], events).await.0[0];
    check_capacity(zone, row.is_none().into(), events)?;
    let (row, used) = (row.unwrap_or_default(), update.update.used);
    let message = format_args!(
        "set the usage of a key of zone \"{}\" from {} to {used}",
        zone.name(),
        row.current.used()
    );
    requester.log_change(format_args!("{message}, {}", update.key.name));
    let source = await_writes(update.start_writes(zone, &row, true, events)).await;
    let mut response = describe_written_key(zone, update.key, source, events);
    response["previously_used"] = row.current.used().into();
    if source == Source::Fallback {
        response["pending"] = true.into();
    }
    Ok(response)
}

/// Changes nothing if any row is invalid. A dry run reports each invalid row in the response.
pub async fn set_usage_batch(
    target: &TargetZone,
    updates: &[UsageUpdate],
    is_dry_run: bool,
    requester: &dyn Requester,
    events: &dyn EventLoop,
) -> Result<Value, HttpError> {
    const REDIS_ERROR: HttpError =
        HttpError::new(503, "Redis did not answer for every row: repeat the call");
    let zone = target.zone;
    require_calendar(zone)?;
    if updates.len() > MAX_BATCH_ROW_COUNT {
        return Err(HttpError::from_message(
            400,
            format!("rows may have at most {MAX_BATCH_ROW_COUNT} elements"),
        ));
    }
    let updates = Vec::from_iter(
        updates
            .iter()
            .map(|update| ValidUpdate::new(target, update, events)),
    );
    let mut errors = (updates.iter().enumerate())
        .filter_map(|(index, update)| Some((index, update.as_ref().err()?)));
    if let Some((index, error)) = errors.next().filter(|_| !is_dry_run) {
        return Err(HttpError::from_message(
            400,
            format!("rows[{index}]: {}", error.message),
        ));
    }
    let ids = Vec::from_iter(updates.iter().flatten().map(|update| update.key.id()));
    let (rows, source) = zone.fetch_rows(&ids, events).await;
    if source == Source::Fallback {
        return Err(REDIS_ERROR);
    }
    let free_row_count = zone.count_free_rows(events);
    if !is_dry_run {
        check_capacity(
            zone,
            rows.iter().filter(|row| row.is_none()).count(),
            events,
        )?;
    }

    let (mut rows, mut writes, mut changed_count) = (rows.into_iter(), Vec::new(), 0);
    let mut apply_update = |update: &ValidUpdate| {
        let stored_row = rows.next().flatten();
        let row = stored_row.unwrap_or_default();
        let is_changed = update.changes_row(&row);
        if !is_dry_run {
            writes.extend(update.start_writes(zone, &row, false, events));
            changed_count += usize::from(is_changed);
        }
        json!({"id": update.key.id().to_string(), "changed": is_changed, "new": stored_row.is_none()})
    };
    let results = Value::from_iter(updates.iter().map(|update| match update {
        Ok(update) => apply_update(update),
        Err(error) => json!({"error": error.message}),
    }));
    if changed_count > 0 {
        requester.log_change(format_args!(
            "set the usage of {changed_count} keys of zone \"{}\"",
            zone.name()
        ));
    }
    match await_writes(writes).await {
        Source::Fallback => Err(REDIS_ERROR),
        Source::Local | Source::Redis => Ok(json!({"rows": results, "free_rows": free_row_count})),
    }
}

/// A row beyond the zone's capacity could be evicted.
fn check_capacity(
    zone: &Zone,
    new_row_count: usize,
    events: &dyn EventLoop,
) -> Result<(), HttpError> {
    match zone
        .count_free_rows(events)
        .is_some_and(|free_count| new_row_count > free_count)
    {
        true => Err(HttpError::new(
            507,
            "the zone has no room for more keys: raise its size",
        )),
        false => Ok(()),
    }
}
