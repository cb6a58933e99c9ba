//! The API's writes, and faults.

use serde_json::json;

use super::account::Ban;
use super::{AccountId, Event, Model, Skipped, skip_if};
use crate::combinations::scenario::*;

impl Model {
    /// Whether a gate with a queue uses the zone, whose limit must then not change.
    fn is_queue_zone(&self, index: usize) -> bool {
        let gates = self
            .configuration
            .locations
            .iter()
            .filter_map(|location| location.gate.as_ref());
        (gates.filter(|gate| gate.queue.is_some()))
            .any(|gate| gate.block.limits.iter().any(|limit| limit.zone == index))
    }

    fn erase_usage(&mut self, id: &AccountId, used: u64) {
        let account = self.get_account(id);
        (account.used, account.has_unconfirmed_usage) = (used, used > 0);
        for charge in self
            .pending
            .iter_mut()
            .flat_map(|exchange| &mut exchange.charges)
        {
            charge.is_erased |= charge.account_id == *id;
        }
    }

    pub(super) fn call_api(&mut self, selector: usize, action: Action) -> Result<(), Skipped> {
        let now = self.now;
        let mut ids = Vec::from_iter(self.accounts.keys().cloned());
        ids.retain(|id| {
            let zone = self.get_zone(id.0);
            let is_applicable = match action {
                Action::Reset => zone.kind != Kind::Concurrency,
                Action::Unban => self.accounts[id].ban.is_some(),
                Action::Override(None) => self.accounts[id].limit_override.is_some(),
                Action::Credit { .. } => zone.is_billing() && !self.is_unreachable(id.0),
                Action::SetUsage(_) => zone.is_billing(),
                Action::Ban | Action::Override(_) => true,
            };
            is_applicable && !self.is_queue_zone(id.0)
        });
        skip_if(ids.is_empty(), "no key fits the action")?;
        let id = ids.swap_remove(selector % ids.len());
        let zone = self.get_zone(id.0).clone();
        let mut old_charges = (self.pending.iter())
            .filter(|exchange| exchange.is_on_old_worker)
            .flat_map(|exchange| &exchange.charges);
        skip_if(
            matches!(action, Action::Reset | Action::Unban | Action::SetUsage(_))
                && old_charges.any(|charge| {
                    charge.account_id == id
                        && (charge.limit.has_settle
                            || matches!(charge.limit.cost, Cost::Metered { .. }))
                }),
            "a reset of an old worker's reservation",
        )?;
        let account = self.get_account(&id);
        let (used, is_banned) = (account.used, account.is_banned(now));
        let mut answer = json!({});
        match action {
            Action::Ban => {
                account.ban = Some(Ban {
                    end: now + MANUAL_BAN_DURATION,
                    automatic_duration: None,
                })
            }
            Action::Unban => {
                (account.ban, answer) = (None, json!({"lifted": is_banned}));
                if !zone.is_billing() && zone.kind != Kind::Concurrency {
                    self.erase_usage(&id, 0);
                }
            }
            Action::Reset => {
                self.erase_usage(&id, 0);
                answer = json!({"cleared": used});
            }
            Action::Override(limit) => {
                let convert = |limit| {
                    if zone.kind == Kind::Rate && limit > 0 {
                        RAISED_RATE
                    } else {
                        limit
                    }
                };
                account.limit_override =
                    limit.map(|limit| (convert(limit), now + OVERRIDE_DURATION));
            }
            Action::Credit {
                amount,
                idempotency_key,
            } => {
                let entry = account
                    .idempotency_keys
                    .iter()
                    .find(|(key, _)| *key == idempotency_key);
                skip_if(
                    entry.is_some_and(|&(_, age)| age > 1),
                    "an expired idempotency key",
                )?;
                let added = if entry.is_some() { 0 } else { amount };
                account.idempotency_keys.push((idempotency_key, 0));
                account.credit += added;
                answer = json!({"added": added, "used": used, "credit": account.credit});
            }
            Action::SetUsage(new_used) => {
                self.erase_usage(&id, new_used);
                answer = json!({"previously_used": used, "used": new_used});
            }
        }
        if self.is_unreachable(id.0) {
            answer = json!({});
        }
        self.mark_converging(&id);
        self.effects.api_call = Some((id, answer));
        Ok(())
    }

    pub(super) fn reload(&mut self, edit: Edit) -> Result<(), Skipped> {
        match edit {
            Edit::None => {}
            Edit::Resize {
                zone,
                size_kilobytes,
            } => {
                skip_if(self.is_unreachable(zone), "a resize in an outage")?;
                let moves_ledger =
                    self.get_zone(zone).is_in_redis() && !self.get_zone(zone).is_billing();
                if self.has_pending_requests() {
                    self.has_retired_ledger |= moves_ledger;
                    self.merging_zones.insert(zone);
                }
                self.configuration.zones[zone].size_kilobytes = size_kilobytes;
            }
            Edit::Limit { zone, limit } => {
                skip_if(self.is_queue_zone(zone), "a new limit for waiters")?;
                self.configuration.zones[zone].limit = limit;
            }
        }
        self.pending
            .iter_mut()
            .for_each(|exchange| exchange.is_on_old_worker = true);
        self.mark_all_converging();
        Ok(())
    }

    pub(super) fn restart(&mut self) -> Result<(), Skipped> {
        skip_if(
            self.has_pending_requests(),
            "a restart with pending requests",
        )?;
        let zones = self.configuration.zones.clone();
        let loses_ledger = zones
            .iter()
            .any(|zone| zone.is_in_redis() && !zone.has_state_file);
        skip_if(
            loses_ledger && self.outage.is_some(),
            "a restart without state= in an outage",
        )?;
        skip_if(
            loses_ledger && self.has_flushed_redis,
            "data that both Redis and the node have lost",
        )?;
        self.has_lost_ledger |= loses_ledger;
        for ((index, _), account) in &mut self.accounts {
            if !zones[*index].has_state_file && !zones[*index].is_in_redis() {
                *account = Default::default();
            }
        }
        self.mark_all_converging();
        Ok(())
    }

    /// Kills the workers of the current configuration. Their requests keep their reservations.
    pub(super) fn kill_workers(&mut self) -> Result<(), Skipped> {
        skip_if(
            self.has_waiters_for_redis(),
            "a kill during a waiter's call to Redis",
        )?;
        let lost = Vec::from_iter(
            self.pending
                .extract_if(.., |exchange| !exchange.is_on_old_worker),
        );
        for exchange in lost {
            for mut charge in exchange.charges {
                match self.get_zone(charge.limit.zone).kind {
                    Kind::Concurrency => self.set_charge_amount(&mut charge, 0),
                    _ => self.get_account(&charge.account_id).has_unconfirmed_usage = true,
                }
            }
            self.effects.events.push((exchange.request.id, Event::Lost));
        }
        self.mark_all_converging();
        self.admit_waiters()
    }

    pub(super) fn set_outage(&mut self, outage: Option<Outage>) -> Result<(), Skipped> {
        skip_if(
            outage.is_some() == self.outage.is_some(),
            "Redis is already in that state",
        )?;
        skip_if(
            outage.is_some() && self.count_queued_requests() > 0,
            "an outage with waiters",
        )?;
        skip_if(
            !self.configuration.zones.iter().any(Zone::is_in_redis),
            "no zone is in Redis",
        )?;
        let has_rate = (self.configuration.zones.iter())
            .any(|zone| zone.kind == Kind::Rate && zone.is_in_redis());
        skip_if(
            outage.is_some() && self.has_retired_ledger && has_rate,
            "a fallback that lacks an old worker's refunds",
        )?;
        self.outage = outage;
        self.effects.needs_refusal_expiry = self
            .accounts
            .values()
            .any(|account| account.refusal_count >= 4);
        self.mark_all_converging();
        Ok(())
    }

    pub(super) fn flush_redis(&mut self) -> Result<(), Skipped> {
        skip_if(
            !self.configuration.zones.iter().any(Zone::is_in_redis),
            "no zone is in Redis",
        )?;
        skip_if(
            self.has_lost_ledger || self.has_flushed_redis,
            "data that both Redis and the node have lost",
        )?;
        skip_if(
            self.has_retired_ledger,
            "a restore without an old worker's changes",
        )?;
        skip_if(self.count_queued_requests() > 0, "lost slots with waiters")?;
        // A node stops restoring keys in the background after a second loss within a minute.
        self.has_flushed_redis = true;
        self.mark_all_converging();
        Ok(())
    }

    pub(super) fn advance_clock(&mut self, seconds: u64) -> Result<(), Skipped> {
        skip_if(
            self.has_pending_requests(),
            "a clock step would time out pending requests",
        )?;
        for ((index, _), account) in &mut self.accounts {
            account.expire_usage(
                &self.configuration.zones[*index],
                self.now,
                self.now + seconds,
            );
        }
        self.now += seconds;
        self.mark_all_converging();
        Ok(())
    }
}
