//! Reserves, extends and settles the charges of a metered request.

use super::state::{Charges, MeteredLimit, Metering};
use crate::admission::{Check, Increments};
use crate::config::{MeterSpec, Tier};
use crate::limiter::Millis;
use crate::meter::{ApiError, Usage};
use crate::nginx::conf::main_conf::MainConf;
use crate::nginx::conf::scope::Scope;
use crate::nginx::http::state::Context;
use crate::nginx::runtime::Worker;
use crate::nginx::sys::process;
use crate::nginx::sys::request::Request;

/// A stream is charged and checked after this many tokens, or at its first event after this time.
const CHECK_INTERVAL_TOKENS: u64 = 8;
const CHECK_INTERVAL_MS: Millis = 250;

/// Returns `check` with its reservation as the cost, or `None` for a subrequest.
#[inline(never)]
pub fn reserve(spec: MeterSpec, mut check: Check, request: &Request) -> Option<Check> {
    let Metering {
        exchange, charges, ..
    } = &mut *Metering::find(request)?.borrow_mut();
    check.cost = spec
        .meter
        .get_cost(&exchange.request.reservation, &charges.price);
    let increments = Increments::new(&mut check, &Worker);
    // A gate builds its checks again for each try.
    (charges.limits).retain(|limit| limit.increments.template().settle != check.settle);
    charges.limits.reserve_exact(1);
    charges.limits.push(MeteredLimit { spec, increments });
    Some(check)
}

/// Refunds the metered reservations of failed tries that `retry_checks` would repeat.
pub fn refund_earlier_tries(request: &Request, retry_checks: &[Check]) {
    let Some((metering, context)) = Metering::find(request).zip(Context::find(request)) else {
        return;
    };
    let is_metered = |check: &Check| {
        let limits = &metering.borrow().charges.limits;
        limits
            .iter()
            .any(|limit| limit.increments.template().settle == check.settle)
    };
    for retry_check in retry_checks.iter().filter(|check| is_metered(check)) {
        let mut state = context.state.borrow_mut();
        if let Some(check) = state.find_reservation_by_id(retry_check.settle) {
            check.settle(Some(0), &Worker);
        }
    }
}

impl Charges {
    /// Charges a stream up to `usage`. Returns the error that ends it, if a `cutoff` applies.
    #[inline]
    pub(super) fn extend(&mut self, usage: &Usage, request: Request) -> Option<ApiError<'static>> {
        let (token_count, now) = (usage.input + usage.output, process::now());
        if token_count < self.next_check.0 && now < self.next_check.1 {
            return None;
        }
        self.next_check = (token_count + CHECK_INTERVAL_TOKENS, now + CHECK_INTERVAL_MS);
        self.limits
            .iter_mut()
            .find_map(|MeteredLimit { spec, increments }| {
                let zone = increments.template().zone.name();
                if increments.template().is_dry_run() {
                    return None;
                }
                let cost = spec.meter.get_cost(usage, &self.price);
                let reason = increments.extend_to(cost, spec.has_cutoff, &Worker).err()?;
                let (settings, reason) = (&Scope::from_request(request).settings, reason.name());
                let message = format_args!("cutting off a stream ({reason}) by zone \"{zone}\"");
                request.log().write(settings.log_level() as u32, message);
                Some(ApiError {
                    status: settings.get_status(Tier::Origin),
                    zone,
                    reason,
                    retry_after_seconds: None,
                })
            })
    }
}

/// Settles every metered limit of the request, and counts its usage. Later calls do nothing.
#[inline]
pub fn settle(request: Request, context: &Context) {
    if let Some(metering) = Metering::find(&request) {
        settle_charges(&mut metering.borrow_mut(), request, context);
    }
}

#[inline(never)]
fn settle_charges(metering: &mut Metering, request: Request, context: &Context) {
    if !metering.is_active || std::mem::replace(&mut metering.charges.is_settled, true) {
        return;
    }
    let Metering {
        exchange, charges, ..
    } = metering;
    let final_usage = exchange.get_final_usage(request.has_sent_to_upstream());
    for MeteredLimit { spec, increments } in &mut charges.limits {
        let (template, mut state) = (increments.template(), context.state.borrow_mut());
        let cost = final_usage.map_or(template.cost, |usage| {
            spec.meter.get_cost(&usage, &charges.price)
        });
        let check = state.find_reservation_by_id(template.settle);
        increments.settle(check, cost, &Worker);
    }
    let usage = final_usage.unwrap_or(exchange.request.reservation);
    let counters = MainConf::current().and_then(|main_conf| main_conf.zones.meters.get_counters());
    if let Some(counters) = counters.filter(|_| usage != Usage::default()) {
        let is_cut = exchange.get_filter().is_some_and(|filter| filter.is_cut());
        let (model, cost) = (&exchange.request.model, charges.price.get_cost(&usage));
        counters.add(model, exchange.is_successful(), &usage, cost, is_cut);
    }
}
