//! Quotas and rates in Redis: decides requests, and synchronizes this node's ledgers.

mod billing;
mod calls;
mod decision;
mod entry;
mod fallback;
mod feed;
mod ledger;
mod limit;
mod metering;
mod op;
mod queue;
mod receipt;
mod reconcile;
mod reconcile_schedule;
mod rejections;
mod replies;
mod requests;
mod script;
mod slack;
mod state;
mod writer;
mod zone;

use std::collections::VecDeque;
use std::rc::Rc;

pub use self::billing::{StoredPeriod, StoredRow};
pub use self::decision::{KeyRequest, Submission, UsageResult};
pub use self::fallback::Fallback;
pub(super) use self::feed::{Feed, Outbox};
pub use self::ledger::{Ledger, LedgerDraft, LedgerFile, LegacyLedger, ReconcileScope};
use self::limit::Limit;
use self::op::Key;
pub use self::op::RowCommand;
use self::queue::{Op, OpQueue};
pub use self::receipt::Receipt;
use self::reconcile_schedule::ReconcileSchedule;
use self::slack::SlackBudget;
use self::state::KeyState;
pub use self::zone::SharedZone;
use self::zone::ZoneState;
use super::client::{Client, InFlightCalls};
use super::key::{DigestCache, ZoneId};
use crate::limiter::Millis;

/// After an outage, every node reconnects and starts to synchronize within this time.
const RECOVERY_PERIOD: Millis = 600;

/// One worker's quota and rate state. `T` is the caller's ticket for a request.
pub struct Usage<'m, T> {
    client: Rc<Client<'m>>,
    zones: Vec<ZoneState<'m>>,
    /// The node's invalidation count when the rejection caches were last cleared.
    invalidation_count: u64,
    /// Before this time, Redis may lack usage that other nodes admitted in the last outage.
    recovering_until: Millis,
    queue: OpQueue<T>,
    in_flight: InFlightCalls<Op<T>>,
    /// The number of tickets in `in_flight`.
    in_flight_waiter_count: usize,
    /// Random at first, and advanced for every operation.
    writer_id_source: u64,
    digests: DigestCache,
    outboxes: [Outbox; 2],
    has_unpublished_reset: bool,
    reconcile: ReconcileSchedule,
    decisions: VecDeque<(T, UsageResult)>,
}

impl<'m, T> Usage<'m, T> {
    pub(super) fn new(client: Rc<Client<'m>>, zones: Vec<SharedZone<'m>>) -> Self {
        // This worker may replace one that was killed with reports in flight.
        (zones.iter()).for_each(|zone| zone.ledger.request_reconcile(ReconcileScope::Unsynced));
        let node_id = client.membership.id();
        Self {
            digests: DigestCache::new(zones.len()),
            zones: zones.into_iter().map(ZoneState::new).collect(),
            invalidation_count: client.membership.invalidation_count(),
            client,
            recovering_until: 0,
            queue: OpQueue::default(),
            in_flight: InFlightCalls::default(),
            in_flight_waiter_count: 0,
            writer_id_source: getrandom::u64().unwrap_or(node_id ^ u64::from(std::process::id())),
            outboxes: Default::default(),
            has_unpublished_reset: false,
            reconcile: ReconcileSchedule::default(),
            decisions: VecDeque::new(),
        }
    }

    pub fn get_key_prefix(&self, zone: super::ZoneId) -> super::KeyPrefix {
        self.zones[zone].shared.prefix.clone()
    }

    pub(super) fn next_deadline(&self) -> Option<Millis> {
        let deadlines = [
            self.in_flight.next_deadline(),
            self.queue.opened_at().map(|opened_at| opened_at + 1),
            self.next_reconcile_at(),
        ];
        deadlines.into_iter().flatten().min()
    }

    #[inline]
    pub(super) fn has_queued_ops(&self) -> bool {
        self.queue.op_count() > 0
    }

    pub(super) fn pop_decision(&mut self) -> Option<(T, UsageResult)> {
        self.decisions.pop_front()
    }

    pub(super) fn waiter_count(&self) -> usize {
        self.in_flight_waiter_count + self.queue.waiter_count()
    }

    /// Updates the client's clock offset, and that of calendar zones, which follow Redis's clock.
    pub(super) fn set_redis_time(&mut self, redis_time: Millis, sent_at: Millis) {
        self.client.set_redis_time(redis_time, sent_at);
        for zone in &mut self.zones {
            if let Some(Limit::Calendar(_)) = zone.limit() {
                zone.shared.clock_offset = redis_time.wrapping_sub(sent_at);
            }
        }
    }

    /// Runs after each heartbeat: persists the node count, and prunes the rejection caches.
    pub(super) fn handle_node_count(&mut self, previous_node_count: u64, now: Millis) {
        let node_count = self.client.membership.node_count();
        for zone in &mut self.zones {
            zone.rejections.remove_expired(now);
            zone.shared.ledger.set_node_count(node_count);
            zone.refresh_rows_if_due(now);
            // The slack budget has shrunk, so buffered permits may exceed it.
            if node_count > previous_node_count && zone.shared.slack > 0 {
                zone.shared
                    .ledger
                    .request_reconcile(ReconcileScope::Unsynced);
            }
        }
    }

    pub(super) fn handle_recovery(&mut self, now: Millis) {
        self.reconcile.restart();
        if self.client.membership.node_count() > 1 {
            self.recovering_until = now + RECOVERY_PERIOD;
        }
    }

    fn request_reconcile(&self, key: &Key, scope: ReconcileScope) {
        let zone = &self.zones[key.zone];
        zone.shared.ledger.request_reconcile(scope);
        if !zone.is_owner() {
            zone.shared.ledger.expect_merged_rows();
        }
    }

    #[inline]
    fn get_slack_budget(&self, key: &Key) -> SlackBudget {
        let slack = self.zones[key.zone].shared.slack;
        let divisor = self.client.membership.slack_divisor().filter(|_| slack > 0);
        divisor.map_or_else(SlackBudget::default, |divisor| {
            SlackBudget::new(&key.limit, slack, divisor)
        })
    }

    /// Returns whether this worker may send operations for `zone`.
    #[inline]
    fn is_up(&self, zone: ZoneId) -> bool {
        self.client.is_up() && self.zones[zone].is_owner()
    }

    /// Calls `modify` with the locked state of `key`, and `now` on the zone's clock.
    #[inline(always)]
    fn update_entry<R>(
        &self,
        key: &Key,
        now: Millis,
        modify: impl FnOnce(&mut dyn KeyState, Millis) -> R,
    ) -> R {
        self.zones[key.zone].update_entry(key, now, modify)
    }
}
