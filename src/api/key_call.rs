//! Executes a reset, a ban or an override of one key, in the local table or across the fleet.

use std::future::poll_fn;
use std::task::{Poll, Waker, ready};

use serde_json::{Value, json};

use super::lists::describe_key;
use super::target::TargetZone;
use super::{HttpError, Query};
use crate::admission::{
    Admission, Change, Check, EventLoop, Operation, PendingPublication, Requester, Source, Zone,
};
use crate::limiter::bans::TableFull;
use crate::limiter::{KeyName, Rule};

pub(super) async fn write_key(
    target: &TargetZone,
    query: &Query,
    change: Change,
    requester: &dyn Requester,
    events: &dyn EventLoop,
) -> Result<Value, HttpError> {
    let mut write = KeyWrite::start(target, query, change, requester, events)?;
    poll_fn(|context| write.poll(context.waker())).await
}

/// An in-progress write. It is completed even if the client disconnects.
struct KeyWrite<'e> {
    events: &'e dyn EventLoop,
    zone: &'static Zone,
    name: KeyName,
    change: Change,
    /// The ban is removed after the reset, or the old usage could trigger a new ban.
    is_unban_pending: bool,
    has_removed_entry: bool,
    /// Reads the key's usage before the change.
    peek: Admission,
    /// It starts after `peek` has ended, because it clears the node's part of the usage at once.
    pending_reset: Option<Check>,
    reset: Admission,
    publication: Option<PendingPublication>,
}

impl<'e> KeyWrite<'e> {
    fn start(
        target: &TargetZone,
        query: &Query,
        change: Change,
        requester: &dyn Requester,
        events: &'e dyn EventLoop,
    ) -> Result<Self, HttpError> {
        let zone = target.zone;
        check_change(zone, change)?;
        let key = target.resolve_key(query.select_key()?, events)?;
        let terms = target.resolve_terms(query.quota.as_ref(), query.anchor)?;
        let (mut peek, mut pending_reset) = (Admission::default(), None);
        let should_reset = match change {
            Change::Reset => true,
            // The usage of a billing zone is invoiced, and slots are in use.
            Change::Unban => matches!(zone.rule, Rule::Window(_) | Rule::Bucket(_)),
            Change::Ban(_) | Change::Override(_) | Change::EndOverride => false,
        };
        if should_reset {
            let check = key.build_check(zone, terms.rule, 0);
            peek.start(Operation::Peek, [check.clone()], events);
            pending_reset = Some(check);
        }
        let mut write = Self {
            events,
            zone,
            name: key.name,
            change,
            is_unban_pending: change == Change::Unban,
            has_removed_entry: false,
            peek,
            pending_reset,
            reset: Admission::default(),
            publication: None,
        };
        if !write.is_unban_pending {
            write.apply_change(change)?;
        }
        zone.log_change(change, &write.name, requester);
        Ok(write)
    }

    fn apply_change(&mut self, change: Change) -> Result<(), HttpError> {
        let result = self.zone.apply_change(change, &self.name, self.events);
        self.has_removed_entry = result.map_err(|TableFull| {
            HttpError::new(
                507,
                "the zone has no room for more: end some, or raise its size",
            )
        })?;
        self.publication =
            self.zone
                .publish_change_with_confirmation(change, &self.name, self.events);
        Ok(())
    }

    fn start_pending_reset(&mut self) {
        if let Some(check) = self.pending_reset.take() {
            self.reset.start(Operation::Reset, [check], self.events);
        }
    }

    fn apply_pending_unban(&mut self) -> Result<(), HttpError> {
        match std::mem::take(&mut self.is_unban_pending) {
            true => self.apply_change(Change::Unban),
            false => Ok(()),
        }
    }

    /// Returns the response, or registers `waker` to be woken when it is ready. Dropping `self`
    /// cancels the wakeup.
    fn poll(&mut self, waker: &Waker) -> Poll<Result<Value, HttpError>> {
        ready!(self.peek.poll(waker, self.events));
        self.start_pending_reset();
        ready!(self.reset.poll(waker, self.events));
        let checks = [&self.peek, &self.reset]
            .into_iter()
            .flat_map(Admission::last_transaction);
        let mut source = checks
            .map(|check| check.source)
            .fold(Source::Local, Ord::max);
        self.apply_pending_unban()?;
        if let Some(publication) = &self.publication {
            source = source.max(ready!(publication.poll(waker)));
        }
        Poll::Ready(Ok(self.build_response(source)))
    }

    fn build_response(&self, source: Source) -> Value {
        let peek = self.peek.last_transaction().first();
        let used = peek.map_or(0, |check| check.get_usage());
        let used = (self.zone.spec.bandwidth()).map_or(used, |bandwidth| bandwidth.to_bytes(used));
        let mut fields = match self.change {
            Change::Reset => json!({"reset": true, "cleared": used}),
            Change::Unban => json!({"lifted": self.has_removed_entry, "cleared": used}),
            Change::EndOverride => json!({"ended": self.has_removed_entry}),
            Change::Ban(_) | Change::Override(_) => json!({}),
        };
        if source == Source::Fallback {
            fields["pending"] = true.into();
        }
        describe_key(self.zone, &self.name, source, fields, self.events)
    }
}

impl Drop for KeyWrite<'_> {
    fn drop(&mut self) {
        self.start_pending_reset();
        let _ = self.apply_pending_unban();
        self.peek.finish(self.events);
        self.reset.finish(self.events);
        if let Some(publication) = self.publication.take() {
            publication.finish(self.events);
        }
    }
}

fn check_change(zone: &Zone, change: Change) -> Result<(), HttpError> {
    match change {
        Change::Reset if zone.is_concurrency_limit() => Err(HttpError::new(
            409,
            "slots cannot be reset: each is freed when its request ends",
        )),
        Change::Override(new_override) if new_override.limit > zone.get_max_limit() => Err(
            HttpError::bad_request("limit is above the maximum for this kind of zone"),
        ),
        _ => Ok(()),
    }
}
