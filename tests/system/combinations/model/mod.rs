//! Predicts each step's result. It follows the manual, and uses nothing of the module's source.
//!
//! Its time advances only in `Step::AdvanceClock`, so the driver subtracts the real elapsed time
//! from each predicted wait.

mod account;
mod cost;
mod exchange;
mod operations;
mod transaction;

use std::collections::{BTreeMap, BTreeSet};

pub use account::Account;
pub use exchange::{ExpectedResponse, Quota, Refusal};

use super::scenario::*;
use exchange::Exchange;

/// A zone's index and a key.
pub type AccountId = (usize, String);

/// The step does not apply in the current state, or the manual allows several results for it.
pub struct Skipped(pub &'static str);

fn skip_if(condition: bool, reason: &'static str) -> Result<(), Skipped> {
    if condition {
        Err(Skipped(reason))
    } else {
        Ok(())
    }
}

/// What a step does to one request.
#[derive(Clone, Debug)]
pub enum Event {
    ReachesBackend,
    Queued,
    Released,
    Aborted,
    /// Its worker was killed.
    Lost,
    Ends(Box<ExpectedResponse>),
}

/// The prediction for one step.
#[derive(Clone, Debug, Default)]
pub struct Effects {
    /// Each event has the id of its request.
    pub events: Vec<(usize, Event)>,
    /// The accounts that may change shortly after the step has ended.
    pub converging_accounts: BTreeSet<AccountId>,
    /// The key of a `Step::CallApi`, and fields of the answer.
    pub api_call: Option<(AccountId, serde_json::Value)>,
    /// Whether the step must wait until the workers have forgotten Redis's refusals.
    pub needs_refusal_expiry: bool,
}

#[derive(Clone)]
pub struct Model {
    pub configuration: Configuration,
    pub accounts: BTreeMap<AccountId, Account>,
    /// Unix seconds.
    pub now: u64,
    pub outage: Option<Outage>,
    /// The requests that the backend holds or a gate has queued, in order of arrival.
    pending: Vec<Exchange>,
    /// Whether a restart has erased usage that only Redis still has.
    has_lost_ledger: bool,
    has_flushed_redis: bool,
    /// Whether old workers have had requests open while a resize moved a ledger.
    has_retired_ledger: bool,
    /// The zones that were resized while requests were open.
    merging_zones: BTreeSet<usize>,
    effects: Effects,
}

impl Model {
    pub fn new(configuration: Configuration, now: u64) -> Self {
        Self {
            configuration,
            accounts: BTreeMap::new(),
            now,
            outage: None,
            pending: Vec::new(),
            has_lost_ledger: false,
            has_flushed_redis: false,
            has_retired_ledger: false,
            merging_zones: BTreeSet::new(),
            effects: Effects::default(),
        }
    }

    /// Leaves the model unchanged if the step is skipped.
    pub fn apply_step(&mut self, step: &Step) -> Result<Effects, Skipped> {
        let mut next = self.clone();
        match *step {
            Step::Send(ref request) => next.start_request(request.clone()),
            Step::Release { selector } => next.release_request(selector),
            Step::Abort { selector } => next.abort_request(selector),
            Step::CallApi { selector, action } => next.call_api(selector, action),
            Step::Reload(edit) => next.reload(edit),
            Step::Restart(_) => next.restart(),
            Step::KillWorkers => next.kill_workers(),
            Step::StartOutage(outage) => next.set_outage(Some(outage)),
            Step::EndOutage => next.set_outage(None),
            Step::FlushRedis => next.flush_redis(),
            Step::AdvanceClock { seconds } => next.advance_clock(seconds),
        }?;
        // A late report raises a bucket in Redis only up to its burst.
        let overfills_bucket = |((index, _), account): (&AccountId, &Account)| {
            let zone = next.get_zone(*index);
            next.is_unreachable(*index) && zone.kind == Kind::Rate && account.used > zone.limit
        };
        skip_if(
            next.accounts.iter().any(overfills_bucket),
            "a rate above its burst in an outage",
        )?;
        if next.effects.needs_refusal_expiry {
            // The driver waits before the step, so only the step's own refusals remain.
            for (id, account) in &mut next.accounts {
                account.refusal_count -= self
                    .accounts
                    .get(id)
                    .map_or(0, |old| old.refusal_count.min(account.refusal_count));
            }
        }
        *self = next;
        Ok(std::mem::take(&mut self.effects))
    }

    pub fn count_queued_requests(&self) -> usize {
        self.pending
            .iter()
            .filter(|exchange| exchange.is_queued)
            .count()
    }

    pub fn has_pending_requests(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Whether the zone at `index` is decided by its fallback.
    pub fn is_unreachable(&self, index: usize) -> bool {
        self.outage.is_some() && self.get_zone(index).is_in_redis()
    }

    fn get_zone(&self, index: usize) -> &Zone {
        &self.configuration.zones[index]
    }

    fn get_account(&mut self, id: &AccountId) -> &mut Account {
        self.accounts.entry(id.clone()).or_default()
    }

    fn mark_converging(&mut self, id: &AccountId) {
        self.effects.converging_accounts.insert(id.clone());
    }

    fn mark_all_converging(&mut self) {
        self.effects
            .converging_accounts
            .extend(self.accounts.keys().cloned());
    }
}
