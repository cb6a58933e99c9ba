//! Reads and changes single rows.

use std::pin::Pin;
use std::task::{Context, Poll};

use siphasher::sip::SipHasher13;

use super::peek::peek_checks;
use crate::admission::check::Check;
use crate::admission::check_state::Source;
use crate::admission::event_loop::EventLoop;
use crate::admission::fleet::{Fleet, Ticket};
use crate::admission::key_id::KeyId;
use crate::admission::zone::Zone;
use crate::fleet::{KeyRequest, RowCommand};
use crate::limiter::billing::{Plan, Row, compute_credit_id};
use crate::limiter::{Calendar, Millis, Permits};

/// The row fields that a key's first request would store.
pub struct RowTerms<'a> {
    pub plan: Plan,
    pub anchor: Option<u8>,
    pub label: &'a str,
}

#[derive(Clone, Copy)]
pub enum RowUpdate<'a> {
    SetUsage(Permits),
    Credit {
        amount: Permits,
        idempotency_key: &'a str,
    },
}

/// Yields the source of an update's result, and its effect: 1 for a credit that was added, or the
/// bits that were newly set.
pub struct PendingUpdate {
    local_effect: u8,
    call: Option<(&'static Fleet, Ticket)>,
    credit: Option<SentCredit>,
}

/// The node also stores the ids of its credits in Redis, so a repeat adds nothing after data loss.
#[derive(Clone, Copy)]
struct SentCredit {
    zone: &'static Zone,
    id: KeyId,
    credit_id: u64,
    is_repeat: bool,
    sent_at: Millis,
}

impl SentCredit {
    /// Returns the effect of the credit, given that which Redis has reported.
    fn confirm(self, effect: u8) -> u8 {
        if self.is_repeat {
            return 0;
        }
        let (rows, calendar) = (
            self.zone.table.billing_rows(),
            self.zone.rule.expect_calendar(),
        );
        rows.store_credit_id(self.id.0, self.credit_id, calendar, self.sent_at);
        effect
    }
}

impl Future for PendingUpdate {
    type Output = (Source, u8);

    fn poll(self: Pin<&mut Self>, context: &mut Context) -> Poll<(Source, u8)> {
        match &self.call {
            Some((fleet, ticket)) => (fleet.poll(ticket, context.waker())).map(|result| {
                match (result.source.into(), self.credit) {
                    (Source::Redis, Some(credit)) => {
                        (Source::Redis, credit.confirm(result.changes))
                    }
                    (source, _) => (source, result.changes),
                }
            }),
            None => Poll::Ready((Source::Local, self.local_effect)),
        }
    }
}

impl Drop for PendingUpdate {
    fn drop(&mut self) {
        if let Some((fleet, ticket)) = self.call.take() {
            fleet.commit(ticket);
        }
    }
}

/// Returns an anchor under which a period ends at `end`.
pub fn find_anchor(calendar: &Calendar, end: Millis) -> Option<u8> {
    let get_end = |day| {
        calendar
            .with_anchor(day)
            .get_period(end.saturating_sub(1))
            .end
    };
    (1..=calendar.unit().max_anchor()).find(|&day| get_end(day) == end)
}

impl Zone {
    /// Returns this node's copy of the row of `id`.
    pub fn get_row(&self, id: KeyId, events: &dyn EventLoop) -> Option<Row> {
        (self.table.billing_rows()).get(id.0, self.rule.expect_calendar(), events.wall_time())
    }

    /// Like [`Self::get_row`], but first updates the copies from Redis.
    pub async fn fetch_rows(
        &'static self,
        ids: &[KeyId],
        events: &dyn EventLoop,
    ) -> (Vec<Option<Row>>, Source) {
        let remote_ids = ids.iter().filter(|_| self.redis().is_some());
        let checks = Vec::from_iter(remote_ids.map(|&id| Check::from_id(self, id, self.rule)));
        let checks = peek_checks(checks, events).await;
        let source = checks
            .iter()
            .map(|check| check.source)
            .fold(Source::Local, Ord::max);
        (
            Vec::from_iter(ids.iter().map(|&id| self.get_row(id, events))),
            source,
        )
    }

    /// Returns how many more keys the zone can retain, or `None` if Redis stores them.
    pub fn count_free_rows(&self, events: &dyn EventLoop) -> Option<usize> {
        let rows = self.table.billing_rows();
        (self.redis().is_none()).then(|| {
            rows.capacity()
                .saturating_sub(rows.count_retained_keys(events.wall_time()))
        })
    }

    /// Creates the row of `id`, and stores those `terms` that it lacks. Returns whether it lacked any.
    pub fn fill_row(&self, id: KeyId, terms: RowTerms, events: &dyn EventLoop) -> bool {
        let (rows, zone_calendar) = (self.table.billing_rows(), self.rule.expect_calendar());
        let row = self.get_row(id, events).unwrap_or_default();
        let new_anchor = terms.anchor.filter(|_| row.anchor == 0);
        let has_new_plan = terms.plan != Plan::Unknown && row.current.plan == Plan::Unknown;
        let calendar = new_anchor.map_or(*zone_calendar, |day| zone_calendar.with_anchor(day));
        rows.update(id.0, &calendar, events.wall_time(), |row| {
            if row.current.plan == Plan::Unknown {
                row.current.plan = terms.plan;
            }
        });
        let has_new_label = rows.get_label(id.0).is_empty() && rows.set_label(id.0, terms.label);
        let has_new_terms = new_anchor.is_some() || has_new_plan || has_new_label;
        if has_new_terms {
            self.backend().publish_row(id, events);
        }
        has_new_terms
    }

    /// Starts `update`, which completes even if the result is dropped.
    pub fn update_row(
        &'static self,
        id: KeyId,
        update: RowUpdate,
        events: &dyn EventLoop,
    ) -> PendingUpdate {
        let (rows, calendar) = (self.table.billing_rows(), self.rule.expect_calendar());
        let now = events.wall_time();
        let complete_locally = |is_applied: bool| PendingUpdate {
            local_effect: is_applied.into(),
            call: None,
            credit: None,
        };
        match update {
            RowUpdate::SetUsage(used) => {
                (self.send_row_command(id, RowCommand::SetUsage(used), events)).unwrap_or_else(
                    || {
                        rows.set_usage(id.0, used, calendar, now);
                        complete_locally(true)
                    },
                )
            }
            RowUpdate::Credit {
                amount,
                idempotency_key,
            } => {
                let key = idempotency_key.as_bytes();
                let credit_id = compute_credit_id(key);
                let is_repeat = rows.has_credit(id.0, credit_id, calendar, now);
                let command = RowCommand::Credit {
                    amount: if is_repeat { 0 } else { amount },
                    id: SipHasher13::new().hash(key),
                };
                let Some(mut update) = self.send_row_command(id, command, events) else {
                    return complete_locally(rows.add_credit(id.0, amount, key, calendar, now));
                };
                update.credit = Some(SentCredit {
                    zone: self,
                    id,
                    credit_id,
                    is_repeat,
                    sent_at: now,
                });
                update
            }
        }
    }

    /// Returns `None` in a local zone.
    pub(super) fn send_row_command(
        &self,
        id: KeyId,
        command: RowCommand,
        events: &dyn EventLoop,
    ) -> Option<PendingUpdate> {
        let redis = self.redis()?;
        let request = KeyRequest {
            zone: redis.id,
            digest: id.0,
            fingerprint: id.to_fingerprint(),
            rule: &self.rule,
            cost: 0,
        };
        let ticket = (redis.fleet)
            .open_ticket(|member, index| member.update_row(request, command, index, events.now()));
        events.schedule_fleets();
        Some(PendingUpdate {
            local_effect: 0,
            call: Some((redis.fleet, ticket)),
            credit: None,
        })
    }
}
