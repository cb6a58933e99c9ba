//! A request's path through locations, tiers, the gate and the backend.

use std::cmp::Reverse;

use super::cost::{Generation, get_final_cost};
use super::transaction::Check;
use super::{AccountId, Event, Model, Skipped, skip_if};
use crate::combinations::scenario::*;

const MAX_PENDING_REQUESTS: usize = 6;

#[derive(Clone, Debug)]
pub struct Charge {
    pub limit: Limit,
    pub account_id: AccountId,
    pub amount: u64,
    pub tier: Tier,
    /// Whether a later try was charged to the zone, so that this charge is not settled.
    pub is_superseded: bool,
    /// Whether a reset has removed the charge from the usage.
    pub is_erased: bool,
}

/// What the headers say about one origin zone.
#[derive(Clone, Debug)]
pub struct Quota {
    pub zone: usize,
    pub limit: u64,
    pub used: u64,
    pub has_credit: bool,
    pub reset: Option<u64>,
    pub is_concurrency: bool,
    pub is_refusing: bool,
    /// Whether the node may not know `used`.
    pub is_estimate: bool,
}

#[derive(Clone, Debug)]
pub struct Refusal {
    pub tier: Tier,
    /// The log has one of these.
    pub reasons: Vec<&'static str>,
    /// The bounds of `Retry-After` without jitter, or `None` if no wait helps.
    pub wait: Option<(u64, u64)>,
}

#[derive(Clone, Debug)]
pub struct ExpectedResponse {
    pub status: u16,
    pub refusal: Option<Refusal>,
    pub has_dry_run_refusal: bool,
    pub header_style: HeaderStyle,
    /// `None` if the manual does not define the quota headers.
    pub quotas: Option<Vec<Quota>>,
    /// `$origin_limit_charged_ZONE` for each zone whose value is defined.
    pub final_costs: Vec<(usize, u64)>,
    pub fetch_count: usize,
    /// The WebSocket messages that reach the backend.
    pub message_count: usize,
}

#[derive(Clone, Debug)]
pub struct Exchange {
    pub request: ClientRequest,
    pub charges: Vec<Charge>,
    pub enforced_checks: Vec<Check>,
    pub quotas: Vec<Quota>,
    pub has_dry_run_refusal: bool,
    /// That of the last location that enforced an origin zone or refused the request.
    header_style: HeaderStyle,
    pub is_queued: bool,
    pub is_on_old_worker: bool,
    /// The index of the current location.
    location: usize,
    /// The zones of all locations so far.
    visited_zones: Vec<usize>,
    fetch_count: usize,
    try_count: usize,
    message_count: usize,
    generation: Generation,
    refusal: Option<Refusal>,
}

/// The limits that are inherited together.
fn get_class(zone: &Zone, limit: &Limit) -> &'static str {
    match (zone.kind, zone.tier) {
        _ if limit.cost == Cost::Messages => "message",
        (Kind::Bandwidth { is_upload: true }, _) => "upload",
        (Kind::Bandwidth { .. }, _) => "download",
        (Kind::Concurrency, _) => "concurrency",
        (_, Tier::Origin) => "origin",
        _ => "edge",
    }
}

impl Model {
    fn get_location(&self, exchange: &Exchange) -> Location {
        self.configuration.locations[exchange.location].clone()
    }

    fn get_effective_limits(&self, location: &Location) -> Vec<Limit> {
        let own_limits = &location.block.limits;
        let returns_early =
            location.content == Content::Return && own_limits.iter().all(|limit| limit.is_dry_run);
        if returns_early || location.is_off || location.content == Content::Stream {
            return own_limits.clone();
        }
        let classify = |limit: &Limit| get_class(self.get_zone(limit.zone), limit);
        let is_replaced = |inherited: &Limit| {
            own_limits.iter().any(|own| {
                (own.zone == inherited.zone && own.cost != Cost::Messages)
                    || (!own.is_dry_run && classify(own) == classify(inherited))
            })
        };
        let inherited_limits = self
            .configuration
            .server_limits
            .iter()
            .filter(|limit| !is_replaced(limit));
        own_limits.iter().chain(inherited_limits).copied().collect()
    }

    pub(super) fn start_request(&mut self, request: ClientRequest) -> Result<(), Skipped> {
        self.enter_location(Exchange {
            location: request.location,
            header_style: self.configuration.locations[request.location].header_style,
            request,
            charges: Vec::new(),
            enforced_checks: Vec::new(),
            quotas: Vec::new(),
            has_dry_run_refusal: false,
            is_queued: false,
            is_on_old_worker: false,
            visited_zones: Vec::new(),
            fetch_count: 0,
            try_count: 0,
            message_count: 0,
            generation: Generation::Nothing,
            refusal: None,
        })?;
        skip_if(
            self.pending.len() > MAX_PENDING_REQUESTS,
            "too many pending requests",
        )
    }

    fn enter_location(&mut self, mut exchange: Exchange) -> Result<(), Skipped> {
        let location = self.get_location(&exchange);
        let mut limits = self.get_effective_limits(&location);
        if location.block.has_bypass && exchange.request.is_bypassing {
            limits.clear();
        }
        let (message_limits, mut limits): (Vec<_>, Vec<_>) = limits
            .into_iter()
            .partition(|limit| limit.cost == Cost::Messages);
        limits.retain(|limit| {
            !(exchange.charges.iter())
                .any(|charge| charge.limit.zone == limit.zone && charge.tier != Tier::Upstream)
        });
        // A zone that a dry run has not charged applies again only if it is enforced.
        limits.retain(|limit| {
            !((limit.is_dry_run || location.block.is_dry_run)
                && exchange.visited_zones.contains(&limit.zone))
        });
        (exchange.visited_zones).extend(limits.iter().map(|limit| limit.zone));
        for tier in [Tier::Edge, Tier::Origin] {
            if tier == Tier::Origin && location.has_auth_request && !exchange.request.is_authorized
            {
                return self.finish_request(exchange, 403);
            }
            for needs_body in [false, true] {
                let transaction = Vec::from_iter(limits.iter().copied().filter(|limit| {
                    let zone = self.get_zone(limit.zone);
                    let reads_body =
                        zone.key == KeySource::Field || matches!(limit.cost, Cost::Metered { .. });
                    zone.tier == tier && reads_body == needs_body
                }));
                let check_count = exchange.enforced_checks.len();
                let refusing_checks = self.run_transaction(
                    &transaction,
                    tier,
                    location.block.is_dry_run,
                    &mut exchange,
                )?;
                if tier == Tier::Origin && exchange.enforced_checks.len() > check_count {
                    exchange.header_style = location.header_style;
                }
                if !refusing_checks.is_empty() {
                    let has_body_limits = (self.get_effective_limits(&location).iter())
                        .any(|limit| self.get_zone(limit.zone).key == KeySource::Field);
                    let is_redirected = exchange.location != exchange.request.location;
                    skip_if(
                        has_body_limits
                            && is_redirected
                            && tier == Tier::Origin
                            && exchange.fetch_count == 0,
                        "a refund across a redirect",
                    )?;
                    if needs_body && tier == Tier::Origin {
                        self.refund_origin_zones(&mut exchange);
                    }
                    return self.refuse(exchange, &refusing_checks, tier);
                }
            }
        }
        match location.content {
            _ if location.redirect == Some(Redirect::TryFiles) => self.redirect(exchange),
            Content::Return => self.finish_request(exchange, 200),
            Content::WebSocket => self.send_messages(exchange, &message_limits),
            _ => self.start_try(exchange),
        }
    }

    fn redirect(&mut self, mut exchange: Exchange) -> Result<(), Skipped> {
        self.release_gate_slots(&mut exchange);
        skip_if(exchange.is_on_old_worker, "a decision of an old worker")?;
        (exchange.location, exchange.try_count) = (0, 0);
        self.enter_location(exchange)
    }

    fn send_messages(&mut self, mut exchange: Exchange, limits: &[Limit]) -> Result<(), Skipped> {
        let is_dry_run = self.get_location(&exchange).block.is_dry_run;
        for check in self.prepare_checks(limits.iter().copied(), &exchange.request)? {
            let reason = check.denial.map(|denial| denial.reason);
            let may_refuse_handshake = matches!(
                reason,
                Some("banned" | "ambiguous_key" | "missing_key" | "fallback_share")
            );
            skip_if(
                may_refuse_handshake,
                "a message limit that refuses the handshake",
            )?;
        }
        while exchange.message_count < exchange.request.message_count {
            let refusing_checks =
                self.run_transaction(limits, Tier::Edge, is_dry_run, &mut exchange)?;
            if !refusing_checks.is_empty() {
                break;
            }
            exchange.message_count += 1;
        }
        self.finish_request(exchange, 101)
    }

    /// Asks the gate, if there is one, and sends the request to the backend.
    fn start_try(&mut self, mut exchange: Exchange) -> Result<(), Skipped> {
        let gate = self.get_location(&exchange).gate;
        if let Some(gate) =
            gate.filter(|gate| !(gate.block.has_bypass && exchange.request.is_bypassing))
        {
            let mut limits = gate.block.limits.clone();
            let is_slot = |limit: &Limit| self.get_zone(limit.zone).kind == Kind::Concurrency;
            limits.retain(|limit| {
                !(is_slot(limit)
                    && exchange
                        .charges
                        .iter()
                        .any(|charge| charge.limit.zone == limit.zone && charge.amount > 0))
            });
            if let Some(zone) = gate.retry_zone.filter(|_| exchange.try_count > 0) {
                limits.retain(is_slot);
                limits.push(Limit {
                    zone,
                    cost: Cost::Fixed(1),
                    has_settle: false,
                    is_dry_run: false,
                });
            }
            // A meter charges a retried request once.
            let is_metered_again = |charge: &mut Charge| {
                charge.tier == Tier::Upstream
                    && matches!(charge.limit.cost, Cost::Metered { .. })
                    && limits.iter().any(|limit| limit.zone == charge.limit.zone)
            };
            for mut charge in exchange.charges.extract_if(.., is_metered_again) {
                self.set_charge_amount(&mut charge, 0);
            }
            let charge_count = exchange.charges.len();
            let refusing_checks = self.run_transaction(
                &limits,
                Tier::Upstream,
                gate.block.is_dry_run,
                &mut exchange,
            )?;
            let (earlier_charges, new_charges) = exchange.charges.split_at_mut(charge_count);
            for charge in earlier_charges
                .iter_mut()
                .filter(|charge| charge.tier == Tier::Upstream)
            {
                charge.is_superseded |= new_charges
                    .iter()
                    .any(|new| new.limit.zone == charge.limit.zone);
            }
            match gate.queue {
                _ if refusing_checks.is_empty() => {}
                Some(queue) if exchange.try_count == 0 => return self.enqueue(exchange, queue),
                _ => return self.refuse(exchange, &refusing_checks, Tier::Upstream),
            }
        }
        exchange.try_count += 1;
        exchange.fetch_count += 1;
        if exchange.request.is_held && exchange.fetch_count == 1 {
            self.effects
                .events
                .push((exchange.request.id, Event::ReachesBackend));
            self.pending.push(exchange);
            return Ok(());
        }
        self.receive_response(exchange)
    }

    fn receive_response(&mut self, mut exchange: Exchange) -> Result<(), Skipped> {
        let (location, request) = (self.get_location(&exchange), &exchange.request);
        let status = match exchange.try_count <= request.failure_count {
            _ if exchange.location != request.location => 200,
            true => 502,
            false => request.backend_status,
        };
        let has_retries = location.gate.is_some_and(|gate| gate.has_retries);
        match (status, location.redirect) {
            (502, _) if has_retries && exchange.try_count == 1 => {
                skip_if(exchange.is_on_old_worker, "a decision of an old worker")?;
                skip_if(
                    self.has_waiters_for_redis(),
                    "a retry whose slot Redis may keep for a waiter",
                )?;
                let is_over_limit = |check: &Check| {
                    let (zone, account) = (
                        self.get_zone(check.limit.zone),
                        &self.accounts[&check.account_id],
                    );
                    zone.kind == Kind::Concurrency
                        && account.find_denial(zone, check.plan, 0, self.now).is_some()
                };
                skip_if(
                    exchange.enforced_checks.iter().any(is_over_limit),
                    "a retry that cannot take its slots again",
                )?;
                self.start_try(exchange)
            }
            (200, Some(Redirect::Accel)) | (500, Some(Redirect::BackendError)) => {
                self.redirect(exchange)
            }
            _ => {
                if status == 200 {
                    exchange.generation = Generation::Complete;
                }
                self.finish_request(exchange, status)
            }
        }
    }

    /// Whether a waiter polls Redis, which reserves its permits in other zones during each call.
    pub(super) fn has_waiters_for_redis(&self) -> bool {
        let gates = self
            .pending
            .iter()
            .filter(|exchange| exchange.is_queued)
            .filter_map(|exchange| self.get_location(exchange).gate);
        gates
            .flat_map(|gate| {
                (gate.block.limits.into_iter().map(|limit| limit.zone)).chain(gate.retry_zone)
            })
            .any(|zone| self.get_zone(zone).is_in_redis())
    }

    /// The indices in `pending` of a location's waiters, in order of admission.
    fn list_waiters(&self, location: usize, queue: Queue) -> Vec<usize> {
        let mut indices = Vec::from_iter(0..self.pending.len());
        indices.retain(|&index| {
            self.pending[index].is_queued && self.pending[index].location == location
        });
        if queue.has_priorities {
            indices.sort_by_key(|&index| Reverse(self.pending[index].request.priority));
        }
        indices
    }

    fn enqueue(&mut self, mut exchange: Exchange, queue: Queue) -> Result<(), Skipped> {
        // A waiter that ended right after its admission would race with the next one.
        skip_if(
            !exchange.request.is_held,
            "a waiter that the backend does not hold",
        )?;
        let (id, location) = (exchange.request.id, exchange.location);
        exchange.is_queued = true;
        exchange
            .enforced_checks
            .retain(|check| check.denial.is_none());
        self.pending.push(exchange);
        let waiters = self.list_waiters(location, queue);
        let is_ordered_per_worker = queue.fair_by.is_some() && waiters.len() > 1;
        let has_old_worker = waiters
            .iter()
            .any(|&index| self.pending[index].is_on_old_worker);
        skip_if(
            is_ordered_per_worker && (has_old_worker || self.configuration.worker_count > 1),
            "one tenant on several workers",
        )?;
        let displaced = waiters
            .get(queue.capacity)
            .map(|&index| self.pending.remove(index));
        if displaced
            .as_ref()
            .is_none_or(|displaced| displaced.request.id != id)
        {
            self.effects.events.push((id, Event::Queued));
        }
        displaced.map_or(Ok(()), |displaced| {
            self.send_refusal(displaced, Tier::Upstream, vec!["queue_full"], Some(1))
        })
    }

    /// Admits the first waiter of each gate that has a free slot.
    pub(super) fn admit_waiters(&mut self) -> Result<(), Skipped> {
        for (index, location) in self.configuration.locations.clone().into_iter().enumerate() {
            let Some(Gate {
                queue: Some(queue),
                block,
                ..
            }) = location.gate
            else {
                continue;
            };
            let zone = block.limits[0].zone;
            while let Some(&first) = self.list_waiters(index, queue).first()
                && self.accounts[&(zone, "all".into())].used < self.get_zone(zone).limit
            {
                let mut exchange = self.pending.remove(first);
                exchange.is_queued = false;
                self.start_try(exchange)?;
            }
        }
        Ok(())
    }

    pub(super) fn release_request(&mut self, selector: usize) -> Result<(), Skipped> {
        let held =
            Vec::from_iter((0..self.pending.len()).filter(|&index| !self.pending[index].is_queued));
        skip_if(held.is_empty(), "no request is held")?;
        let exchange = self.pending.remove(held[selector % held.len()]);
        self.effects
            .events
            .push((exchange.request.id, Event::Released));
        self.receive_response(exchange)?;
        self.admit_waiters()
    }

    pub(super) fn abort_request(&mut self, selector: usize) -> Result<(), Skipped> {
        skip_if(self.pending.is_empty(), "no request is pending")?;
        let mut exchange = self.pending.remove(selector % self.pending.len());
        self.effects
            .events
            .push((exchange.request.id, Event::Aborted));
        match exchange.is_queued {
            true => self.refund_origin_zones(&mut exchange),
            false => exchange.generation = Generation::Aborted,
        }
        self.finish_request(exchange, 499)?;
        self.admit_waiters()
    }

    fn refuse(&mut self, exchange: Exchange, checks: &[Check], tier: Tier) -> Result<(), Skipped> {
        let denials = Vec::from_iter(checks.iter().filter_map(|check| check.denial));
        let mut reasons = Vec::from_iter(denials.iter().map(|denial| denial.reason));
        reasons.extend(
            denials
                .iter()
                .any(|denial| denial.wait.is_none())
                .then_some("exceeds_limit"),
        );
        let wait = denials
            .iter()
            .try_fold(0, |wait, denial| Some(denial.wait?.max(wait)));
        self.send_refusal(exchange, tier, reasons, wait)
    }

    fn send_refusal(
        &mut self,
        mut exchange: Exchange,
        tier: Tier,
        mut reasons: Vec<&'static str>,
        wait: Option<u64>,
    ) -> Result<(), Skipped> {
        let location = self.get_location(&exchange);
        exchange.header_style = location.header_style;
        if tier == Tier::Edge {
            exchange.quotas.clear();
        }
        let location_status = location.block.status.unwrap_or(429);
        let key_errors = [("ambiguous_key", 400), ("missing_key", 403)];
        let key_errors = Vec::from_iter(
            key_errors
                .into_iter()
                .filter(|(reason, _)| reasons.contains(reason)),
        );
        let status = match (&key_errors[..], &location.gate) {
            (&[(reason, status)], _) if location.content != Content::Stream => {
                reasons = vec![reason];
                exchange.quotas.clear();
                status
            }
            ([_, _], _) => return Err(Skipped("two invalid keys")),
            (_, Some(gate)) if tier == Tier::Upstream => gate.block.status.unwrap_or(503),
            _ => location_status,
        };
        let has_error_page =
            location.redirect == Some(Redirect::Refusal) && status == location_status;
        if has_error_page {
            exchange.location = 0;
            let target = self.get_location(&exchange);
            skip_if(target.has_auth_request, "auth_request for an error page")?;
            exchange.fetch_count += usize::from(target.content == Content::Proxy);
        }
        if tier == Tier::Upstream {
            self.refund_origin_zones(&mut exchange);
        }
        let wait = wait.map(|wait| (wait, wait.max(self.get_longest_wait(&exchange))));
        exchange.refusal = Some(Refusal {
            tier,
            reasons,
            wait,
        });
        self.finish_request(exchange, status)
    }

    pub(super) fn set_charge_amount(&mut self, charge: &mut Charge, amount: u64) {
        let account = self.get_account(&charge.account_id);
        account.used = match charge.is_erased {
            true => account.used + amount.saturating_sub(charge.amount),
            false => account.used + amount - charge.amount,
        };
        charge.amount = amount;
        self.mark_converging(&charge.account_id);
    }

    fn refund_origin_zones(&mut self, exchange: &mut Exchange) {
        let is_refunded =
            |charge: &mut Charge| charge.tier == Tier::Origin && exchange.fetch_count == 0;
        for mut charge in exchange.charges.extract_if(.., is_refunded) {
            for quota in exchange
                .quotas
                .iter_mut()
                .filter(|quota| quota.zone == charge.limit.zone)
            {
                (quota.used, quota.reset) = (quota.used.saturating_sub(charge.amount), None);
            }
            self.set_charge_amount(&mut charge, 0);
        }
    }

    fn release_gate_slots(&mut self, exchange: &mut Exchange) {
        let zones = self.configuration.zones.clone();
        let is_gate_slot = |charge: &mut Charge| {
            charge.tier == Tier::Upstream && zones[charge.limit.zone].kind == Kind::Concurrency
        };
        for mut charge in exchange.charges.extract_if(.., is_gate_slot) {
            self.set_charge_amount(&mut charge, 0);
        }
    }

    fn finish_request(&mut self, mut exchange: Exchange, status: u16) -> Result<(), Skipped> {
        let mut final_costs = vec![0; self.configuration.zones.len()];
        for charge in &mut exchange.charges {
            let final_cost = match self.get_zone(charge.limit.zone).kind {
                Kind::Concurrency => Some(0),
                _ if charge.is_superseded => None,
                _ => get_final_cost(charge.limit, &exchange.request, exchange.generation),
            };
            if let Some(final_cost) = final_cost {
                self.set_charge_amount(charge, final_cost);
            }
            final_costs[charge.limit.zone] += charge.amount;
        }
        let is_defined = |&(index, _): &(usize, u64)| self.get_zone(index).has_final_costs();
        // A refusal does not read the credit of a key that is banned, or of a zone that was not asked.
        let is_refused = exchange.refusal.is_some();
        let is_known = |quota: &Quota| {
            (1..u64::MAX).contains(&quota.limit)
                && !(is_refused && quota.has_credit && (quota.is_estimate || !quota.is_refusing))
        };
        let expected = ExpectedResponse {
            status,
            header_style: exchange.header_style,
            refusal: exchange.refusal,
            has_dry_run_refusal: exchange.has_dry_run_refusal,
            quotas: Some(exchange.quotas).filter(|quotas| quotas.iter().all(is_known)),
            final_costs: final_costs
                .into_iter()
                .enumerate()
                .filter(is_defined)
                .collect(),
            fetch_count: exchange.fetch_count,
            message_count: exchange.message_count,
        };
        self.effects
            .events
            .push((exchange.request.id, Event::Ends(Box::new(expected))));
        Ok(())
    }
}
