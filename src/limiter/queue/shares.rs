//! Weighted shares of requests, slot time or cost: start-time fair queueing.
//!
//! A tenant's tag grows by `usage / weight`, and the waiter with the lowest tag is served first. The
//! virtual time takes the role of the current round. It follows the tags of the admitted tenants
//! without their prepayments, so an estimate that is too high does not advance it.
//!
//! - Usage is unknown at admission. The tenant prepays its mean usage, and the difference is
//!   settled when the fetch ends.
//! - A tenant without waiters, or one that another limit blocks, is advanced to the virtual time,
//!   so it accumulates no credit.
//! - Usage is charged only while some request waits for one of the fetch's lanes, so the use of
//!   idle capacity causes no debt.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::accounts::{Account, AccountTable};
use super::lane_queues::Lanes;
use super::tenants::TenantRef;
use crate::limiter::Millis;
use crate::shared_struct;

/// The usage of one millisecond or one permit. It keeps `usage / weight` precise.
const USAGE_SCALE: u64 = 1 << 14;
/// The usage of each fetch with [`FairBy::Requests`].
const REQUEST_USAGE: u64 = 64 * USAGE_SCALE;
const MAX_USAGE: u64 = 1 << 48;
/// The virtual time restarts at 0 when it exceeds this value, so that a tag fits in a rank.
pub(super) const MAX_VIRTUAL_TIME: u64 = 1 << 52;
/// A tag that is further ahead of the virtual time was stored before such a restart.
const MAX_DEBT: u64 = MAX_VIRTUAL_TIME / 2;

/// The `fair_by=` value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FairBy {
    Requests,
    Time,
    Cost,
}

/// The `weight=` value, from 1 to 1,000.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Weight(u16);

impl Weight {
    /// Clamps `value` to the valid range.
    pub fn new(value: u64) -> Self {
        Self(value.clamp(1, 1000) as u16)
    }
}

/// The parameters of one request in a weighted queue.
#[derive(Clone, Copy, Debug)]
pub struct Share {
    pub fair_by: FairBy,
    pub weight: Weight,
}

shared_struct! {
    pub(super) struct ShareState {
        accounts: AccountTable,
        /// The usage of a short fetch, or 0 before the first has ended. It is the estimate for a
        /// tenant that has no mean usage yet.
        mean_usage_estimate: AtomicU64,
    }
}

#[derive(Clone, Copy)]
pub(super) struct WeightedTenant<'a> {
    pub tenant: TenantRef<'a>,
    pub share: Share,
}

impl<'a> WeightedTenant<'a> {
    /// Returns the round of the tenant's next waiter.
    pub fn get_round(&self) -> u64 {
        let virtual_time = self.get_virtual_time();
        let tag = (self.get_state().accounts.find(self.tenant.id))
            .map_or(0, |account| account.tag.load(Relaxed));
        discard_outdated_tag(tag, virtual_time).max(virtual_time)
    }

    /// Returns the virtual time that one typical fetch takes, but at most one of this tenant's.
    pub fn get_quantum(&self) -> u64 {
        let usage = match self.get_state().mean_usage_estimate.load(Relaxed) {
            0 => self.estimate_usage(),
            mean_usage_estimate => self.estimate_usage().min(mean_usage_estimate),
        };
        self.divide_by_weight(usage)
    }

    /// For the tenant's first waiter on the node. It starts one quantum after the virtual time,
    /// which would otherwise never advance under a flood of new tenants.
    pub fn activate(&self) {
        let earliest_tag = self.get_virtual_time() + self.get_quantum();
        if self.get_round() < earliest_tag {
            self.update_tag(|_| earliest_tag);
            // This also drops what a killed worker's fetches have prepaid.
            self.get_account().prepayment.store(0, Relaxed);
        }
    }

    /// For a waiter that releases `round`. The virtual time has passed that round only if another
    /// limit blocked the waiter, and the tenant accrues no credit for that interval.
    pub fn discard_skipped_rounds(&self, round: u64) {
        let virtual_time = self.get_virtual_time();
        if round < virtual_time {
            self.update_tag(|tag| tag.max(virtual_time));
        }
    }

    /// Prepays an admitted fetch. `first_round` is the lowest round of all waiters in its lane.
    pub fn admit(self, first_round: u64, lanes: Lanes) -> Service<'a> {
        let TenantRef {
            upstream, priority, ..
        } = self.tenant;
        let prepayment = &self.get_account().prepayment;
        let settled_tag = self.get_round().saturating_sub(prepayment.load(Relaxed));
        upstream.advance_round(priority, settled_tag.min(first_round));
        if self.get_virtual_time() > MAX_VIRTUAL_TIME {
            upstream.reset_rounds();
            self.get_state().accounts.reset_tags();
        }
        let accounted_usage = self.estimate_usage();
        self.charge(accounted_usage);
        let prepaid_usage = match self.share.fair_by {
            FairBy::Requests => 0,
            FairBy::Time | FairBy::Cost => accounted_usage,
        };
        prepayment.fetch_add(self.divide_by_weight(prepaid_usage), Relaxed);
        Service {
            tenant: self,
            lanes,
            accounted_usage,
            prepaid_usage,
        }
    }

    fn estimate_usage(&self) -> u64 {
        let state = self.get_state();
        let account = state.accounts.find(self.tenant.id);
        match account.map_or(0, |account| account.mean_usage.load(Relaxed)) {
            _ if self.share.fair_by == FairBy::Requests => REQUEST_USAGE,
            0 => state.mean_usage_estimate.load(Relaxed).max(USAGE_SCALE),
            mean_usage => mean_usage,
        }
    }

    fn charge(&self, usage: u64) {
        let increment = self.divide_by_weight(usage);
        self.update_tag(|tag| tag + increment);
    }

    fn update_tag(&self, update: impl Fn(u64) -> u64) {
        let virtual_time = self.get_virtual_time();
        (self.get_account().tag).update(Relaxed, Relaxed, |tag| {
            update(discard_outdated_tag(tag, virtual_time)).min(virtual_time + MAX_DEBT)
        });
    }

    fn divide_by_weight(&self, usage: u64) -> u64 {
        usage.div_ceil(self.share.weight.0.into())
    }

    fn get_account(&self) -> &'a Account {
        (self.get_state().accounts).find_or_insert(self.tenant.id, self.get_virtual_time())
    }

    fn get_state(&self) -> &'a ShareState {
        &self.tenant.upstream.round_state.shares
    }

    fn get_virtual_time(&self) -> u64 {
        self.tenant.upstream.current_round(self.tenant.priority)
    }
}

/// A fetch in flight, whose usage is charged to its tenant. If it is dropped without
/// [`Self::settle`], its prepayment is final.
pub struct Service<'a> {
    tenant: WeightedTenant<'a>,
    lanes: Lanes,
    /// The usage that has been charged, or waived because no request waited.
    accounted_usage: u64,
    /// The usage that is included in the account's `prepayment`.
    prepaid_usage: u64,
}

impl<'a> Service<'a> {
    /// For a fetch that did not wait, and so prepays nothing.
    pub(super) fn without_prepayment(tenant: WeightedTenant<'a>, lanes: Lanes) -> Self {
        Self {
            tenant,
            lanes,
            accounted_usage: 0,
            prepaid_usage: 0,
        }
    }

    pub fn fair_by(&self) -> FairBy {
        self.tenant.share.fair_by
    }

    /// Replaces the prepayment by `amount`, the fetch's duration in milliseconds or its final cost.
    pub fn settle(mut self, amount: u64, now: Millis) {
        let (tenant, usage) = (self.tenant, to_usage(amount));
        let refund = tenant.divide_by_weight(self.accounted_usage.saturating_sub(usage));
        tenant.update_tag(|tag| tag.saturating_sub(refund));
        self.charge_up_to(amount, now);
        add_sample(&tenant.get_account().mean_usage, usage, |mean| {
            (3 * mean + usage) / 4
        });
        // It falls quickly and rises slowly, so that a few long fetches do not delay new tenants.
        add_sample(&tenant.get_state().mean_usage_estimate, usage, |typical| {
            typical.midpoint(usage).min(typical + typical.div_ceil(8))
        });
    }

    /// Charges the part of `amount` that exceeds the accounted usage.
    pub(super) fn charge_up_to(&mut self, amount: u64, now: Millis) {
        let heads = self.tenant.tenant.upstream.heads;
        let is_contended = |&lane| heads.iter_lane_heads(lane, now).next().is_some();
        let excess = to_usage(amount).saturating_sub(self.accounted_usage);
        if excess > 0 && self.lanes.iter().any(is_contended) {
            self.tenant.charge(excess);
        }
        self.accounted_usage += excess;
        self.finalize_prepayment();
    }

    fn finalize_prepayment(&mut self) {
        let amount = (self.tenant).divide_by_weight(std::mem::take(&mut self.prepaid_usage));
        if amount > 0 {
            let prepayment = &self.tenant.get_account().prepayment;
            prepayment.update(Relaxed, Relaxed, |total| total.saturating_sub(amount));
        }
    }

    /// Returns the accounted usage in the unit of [`Self::settle`].
    pub(super) fn get_accounted_amount(&self) -> u64 {
        self.accounted_usage / USAGE_SCALE
    }
}

impl Drop for Service<'_> {
    fn drop(&mut self) {
        self.finalize_prepayment();
    }
}

fn to_usage(amount: u64) -> u64 {
    amount.saturating_mul(USAGE_SCALE).min(MAX_USAGE)
}

fn discard_outdated_tag(tag: u64, virtual_time: u64) -> u64 {
    match tag > virtual_time + MAX_DEBT {
        true => virtual_time,
        false => tag,
    }
}

/// Sets `average` to its first `sample`, and later to the result of `update`. It is never 0 again.
fn add_sample(average: &AtomicU64, sample: u64, update: impl FnOnce(u64) -> u64) {
    let new_average = match average.load(Relaxed) {
        0 => sample,
        old_average => update(old_average),
    };
    average.store(new_average.max(1), Relaxed);
}
