//! Decides the limits that are charged together.

use super::account::{Account, Denial, get_period_end, get_plan};
use super::cost::{Key, estimate_permits, get_key, get_reservation};
use super::exchange::{Charge, Exchange, Quota};
use super::{AccountId, Model, Skipped, skip_if};
use crate::combinations::scenario::*;

/// One request against one zone.
#[derive(Clone, Debug)]
pub struct Check {
    pub limit: Limit,
    pub account_id: AccountId,
    pub plan: Option<u64>,
    pub cost: u64,
    pub denial: Option<Denial>,
    /// Whether Redis would refuse the request, which the fallback decides instead.
    is_spent_in_outage: bool,
}

impl Model {
    /// Returns `None` if the request skips the zone.
    fn prepare_check(
        &mut self,
        limit: Limit,
        request: &ClientRequest,
    ) -> Result<Option<Check>, Skipped> {
        let (zone, now) = (self.get_zone(limit.zone).clone(), self.now);
        let plan = get_plan(&zone, request.plan);
        let deny_key = |reason| {
            let denial = Some(Denial { reason, wait: None });
            Ok(Some(Check {
                limit,
                account_id: (limit.zone, String::new()),
                plan,
                cost: 0,
                denial,
                is_spent_in_outage: false,
            }))
        };
        let account_id = match get_key(&zone, request) {
            _ if !zone.is_counted() => return Ok(None),
            Key::Value(key) => (limit.zone, key),
            Key::Ambiguous => return deny_key("ambiguous_key"),
            Key::Empty if zone.rejects_empty_key => return deny_key("missing_key"),
            Key::Empty => return Ok(None),
        };
        let account = self.get_account(&account_id).clone();
        let key_limit = account.get_limit(&zone, plan, now);
        let cost = get_reservation(
            limit,
            request,
            account.get_max_reservation(&zone, plan, now),
        );
        // Under a limit of 0, a reservation of 1 permit tests the key's credit.
        let is_reserving = limit.has_settle || matches!(limit.cost, Cost::Metered { .. });
        let needs_credit = account.get_capacity_in_force(&zone, plan, now) == Some(0);
        let cost = cost.max((is_reserving && needs_credit && zone.is_billing()).into());
        let mut denial = account.find_denial(&zone, plan, cost, now);
        if key_limit.is_none() && denial.is_none() && !zone.is_billing() {
            return Ok(None);
        }
        let is_metered = matches!(limit.cost, Cost::Metered { .. });
        let fits_override = account.get_override(now).is_some()
            && account.get_capacity_in_force(&zone, plan, now) >= Some(cost.max(1));
        skip_if(
            fits_override && denial.is_some_and(|denial| is_metered || denial.wait.is_none()),
            "a cost that only an override can admit",
        )?;
        // The refund would be off by the difference between the two leaks, a fraction of a permit.
        let mut pending_checks =
            (self.pending.iter()).flat_map(|exchange| &exchange.enforced_checks);
        skip_if(
            zone.kind == Kind::Rate
                && pending_checks.any(|check| check.account_id == account_id && check.plan != plan),
            "a new rate for a key with a pending request",
        )?;
        if let Some(key_limit) = key_limit {
            let is_free = cost == 0 && (key_limit > 0 || !limit.has_settle);
            skip_if(
                is_free && account.used >= key_limit,
                "a cost of 0 on a spent key",
            )?;
            if let (
                Cost::Metered {
                    meter,
                    has_cutoff: true,
                },
                Some(completion),
                None,
            ) = (
                limit.cost,
                request.completion,
                denial.filter(|_| !self.is_unreachable(limit.zone)),
            ) {
                let estimate = estimate_permits(meter, completion, 2 * completion.output_tokens);
                let may_cut_off = account.used + estimate > key_limit || request.is_held;
                skip_if(completion.is_stream && may_cut_off, "a cutoff")?;
            }
        }
        let mut is_spent_in_outage = false;
        if self.is_unreachable(limit.zone) && !account.is_banned(now) && key_limit.is_some() {
            let is_too_large = key_limit.is_some_and(|key_limit| cost.max(1) > key_limit);
            skip_if(
                cost == 0 && zone.fallback == Some(Fallback::Deny),
                "a cost of 0 in an outage",
            )?;
            skip_if(is_too_large, "a cost above the limit in an outage")?;
            skip_if(
                zone.kind == Kind::Rate && denial.is_some(),
                "a rate above its burst in an outage",
            )?;
            skip_if(
                zone.kind == Kind::Rate
                    && plan != Some(DEFAULT_RATE)
                    && self.outage == Some(Outage::LostReplies),
                "a debit that is reverted under another rate",
            )?;
            is_spent_in_outage = denial.is_some();
            denial = (zone.fallback == Some(Fallback::Deny)).then_some(Denial {
                reason: "fallback_share",
                wait: Some(1),
            });
        } else if zone.is_in_redis() {
            let is_within_slack = |limit: u64| 10 * (account.used + cost) <= 13 * limit;
            let capacity = account.get_capacity_in_force(&zone, plan, now);
            let may_be_unknown = self.has_lost_ledger || capacity.is_some_and(is_within_slack);
            skip_if(
                zone.has_slack && denial.is_some() && !account.is_banned(now) && may_be_unknown,
                "a refusal that slack may admit",
            )?;
            let remembered_count = if zone.has_slack { 1 } else { 4 };
            self.effects.needs_refusal_expiry |= (denial.is_none()
                || zone.ban_seconds.is_some() && !account.is_banned(now))
                && account.refusal_count >= remembered_count;
            // A refused batch of messages is halved and asked again.
            let call_count = if limit.cost == Cost::Messages { 4 } else { 1 };
            self.get_account(&account_id).refusal_count +=
                call_count * usize::from(denial.is_some());
        }
        Ok(Some(Check {
            limit,
            account_id,
            plan,
            cost,
            denial,
            is_spent_in_outage,
        }))
    }

    pub(super) fn prepare_checks(
        &mut self,
        limits: impl IntoIterator<Item = Limit>,
        request: &ClientRequest,
    ) -> Result<Vec<Check>, Skipped> {
        (limits.into_iter())
            .filter_map(|limit| self.prepare_check(limit, request).transpose())
            .collect()
    }

    fn charge(&mut self, check: &Check, tier: Tier, exchange: &mut Exchange) {
        self.get_account(&check.account_id).used += check.cost;
        if self.get_zone(check.limit.zone).has_slack {
            self.mark_converging(&check.account_id);
        }
        exchange.charges.push(Charge {
            limit: check.limit,
            account_id: check.account_id.clone(),
            amount: check.cost,
            tier,
            is_superseded: false,
            is_erased: false,
        });
    }

    /// Starts the automatic ban that a refused `check` causes.
    fn apply_automatic_ban(
        &mut self,
        check: &mut Check,
        exchange: &Exchange,
    ) -> Result<(), Skipped> {
        let (zone, now) = (self.get_zone(check.limit.zone).clone(), self.now);
        let (
            Some(duration),
            Some(Denial {
                reason: "over_limit" | "over_override",
                ..
            }),
        ) = (zone.ban_seconds, &check.denial)
        else {
            return Ok(());
        };
        skip_if(
            zone.is_in_redis() && exchange.has_dry_run_refusal,
            "a ban after a dry run's refusal, which the worker may remember",
        )?;
        skip_if(
            self.merging_zones.contains(&check.limit.zone),
            "a ban for final costs that may not be merged yet",
        )?;
        let mut confirmed = self.get_account(&check.account_id).clone();
        let capacity = confirmed.get_capacity_in_force(&zone, check.plan, now);
        if capacity.is_some_and(|capacity| check.cost.max(1) > capacity) {
            return Ok(());
        }
        skip_if(
            confirmed.has_unconfirmed_usage,
            "a ban for usage that no request has settled",
        )?;
        let charges =
            (self.pending.iter().chain([exchange])).flat_map(|exchange| &exchange.charges);
        let open_charges = Vec::from_iter(charges.filter(|charge| {
            charge.account_id == check.account_id
                && !charge.is_erased
                && zone.kind != Kind::Concurrency
        }));
        confirmed.used -= open_charges.iter().map(|charge| charge.amount).sum::<u64>();
        if confirmed
            .find_denial(&zone, check.plan, check.cost, now)
            .is_none()
        {
            let can_be_refunded =
                |charge: &&Charge| charge.limit.has_settle && !charge.is_superseded;
            return skip_if(
                !open_charges.iter().all(can_be_refunded),
                "a ban for requests in flight",
            );
        }
        let account = self.get_account(&check.account_id);
        account.start_automatic_ban(duration, now);
        check.denial = account.find_denial(&zone, check.plan, check.cost, now);
        Ok(())
    }

    fn describe_quota(&mut self, check: &Check) -> Option<Quota> {
        let (zone, now) = (self.get_zone(check.limit.zone).clone(), self.now);
        let account = self.accounts.get(&check.account_id)?;
        Some(Quota {
            zone: check.limit.zone,
            limit: account
                .get_limit(&zone, check.plan, now)
                .or(check.denial.map(|_| u64::MAX))?,
            used: account.used,
            has_credit: account.credit > 0,
            reset: match zone.kind {
                Kind::Window { seconds } if account.used > 0 => Some(seconds),
                Kind::Calendar(calendar) => Some(get_period_end(calendar, now) - now),
                _ => None,
            },
            is_concurrency: zone.kind == Kind::Concurrency,
            is_refusing: check.denial.is_some(),
            is_estimate: self.is_unreachable(check.limit.zone)
                || zone.has_slack
                || account.is_banned(now),
        })
    }

    /// Charges the enforced `limits` together, and then each dry run. Returns the checks that refuse
    /// the request.
    pub(super) fn run_transaction(
        &mut self,
        limits: &[Limit],
        tier: Tier,
        is_dry_run: bool,
        exchange: &mut Exchange,
    ) -> Result<Vec<Check>, Skipped> {
        let checks = self.prepare_checks(limits.iter().copied(), &exchange.request)?;
        let is_refused = checks
            .iter()
            .any(|check| !check.limit.is_dry_run && check.denial.is_some());
        skip_if(
            checks.iter().any(|check| {
                check.is_spent_in_outage
                    && checks
                        .iter()
                        .any(|other| other.denial.is_some() && other.limit.zone != check.limit.zone)
            }),
            "a refusal beside a key that is spent in an outage",
        )?;
        let refusing_zones = Vec::from_iter(
            checks
                .iter()
                .filter(|check| check.denial.is_some() && !check.limit.is_dry_run)
                .map(|check| self.get_zone(check.limit.zone)),
        );
        let refusal_count = refusing_zones.len();
        let may_miss_ban = |zone: &&Zone| {
            zone.ban_seconds.is_some() && (zone.is_in_redis() || tier == Tier::Upstream)
        };
        skip_if(
            !is_dry_run && refusal_count > 1 && refusing_zones.iter().any(may_miss_ban),
            "a ban beside another zone's refusal",
        )?;
        let mut refusing_checks = Vec::new();
        for mut check in checks {
            if check.denial.is_some() || (is_refused && !(is_dry_run && check.limit.is_dry_run)) {
                // Redis may have been charged first, and is refunded in the background.
                self.mark_converging(&check.account_id);
            } else {
                self.charge(&check, tier, exchange);
            }
            if is_dry_run || check.limit.is_dry_run {
                exchange.has_dry_run_refusal |= check.denial.is_some();
                continue;
            }
            self.apply_automatic_ban(&mut check, exchange)?;
            if tier == Tier::Origin && check.limit.cost != Cost::Messages {
                // Redis is not asked if another zone is known to refuse the request.
                let is_unasked = self.get_zone(check.limit.zone).is_in_redis() && refusal_count > 1;
                let quota = self.describe_quota(&check).map(|quota| Quota {
                    is_estimate: quota.is_estimate || is_unasked,
                    ..quota
                });
                exchange.quotas.extend(quota);
            }
            refusing_checks.extend(check.denial.map(|_| check.clone()));
            exchange.enforced_checks.push(check);
        }
        Ok(refusing_checks)
    }

    /// The seconds until the request would pass every quota and rate that it was checked against.
    pub(super) fn get_longest_wait(&self, exchange: &Exchange) -> u64 {
        let get_wait =
            |check: &Check| {
                let zone = self.get_zone(check.limit.zone);
                let account: &Account = self.accounts.get(&check.account_id)?;
                match zone.is_in_redis() && account.is_banned(self.now) {
                    // The node knows the usage and the plan from the start of the ban.
                    true => Some(32 * DAY),
                    // Only credit or an override has admitted the cost, so the end of the period is as good as any time.
                    false => (account.get_wait(zone, check.plan, check.cost, self.now))
                        .or((account.credit > 0 || account.limit_override.is_some())
                            .then_some(32 * DAY)),
                }
            };
        exchange
            .enforced_checks
            .iter()
            .filter_map(get_wait)
            .max()
            .unwrap_or(0)
    }
}
