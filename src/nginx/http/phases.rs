//! The phase handlers that apply a location's limits: the edge before authentication, and the
//! origin after it.

use std::task::Poll;

use nginx_sys::*;

use super::state::Context;
use super::{bandwidth, body_limits, deferred_return, limits, log, refusal};
use crate::admission::{Outcome, RequestPart, Status};
use crate::config::Tier;
use crate::nginx::conf::limit::Limit;
use crate::nginx::conf::scope::Scope;
use crate::nginx::conf::zones::Zones;
use crate::nginx::runtime::Worker;
use crate::nginx::sys::log::catch_panic;
use crate::nginx::sys::parser::{ConfigFailure, Parser};
use crate::nginx::sys::pause;
use crate::nginx::sys::request::Request;
use crate::nginx::sys::status::{DECLINED, DONE, INTERNAL_SERVER_ERROR};

pub fn install(parser: &Parser, zones: &Zones) -> Result<(), ConfigFailure> {
    let has_origin = (zones.as_slice().iter()).any(|zone| zone.core.spec.tier == Tier::Origin);
    if !zones.as_slice().is_empty() {
        parser.add_phase_handler(ngx_http_phases_NGX_HTTP_PREACCESS_PHASE, Some(handle_edge))?;
    }
    // In the access phase, `satisfy any` would treat an admission as a grant of access.
    if has_origin {
        parser.add_phase_handler(
            ngx_http_phases_NGX_HTTP_PRECONTENT_PHASE,
            Some(handle_origin),
        )?;
    }
    Ok(())
}

unsafe extern "C" fn handle_edge(r: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: nginx passes a live request. It may be freed after any result but DECLINED.
    let request = unsafe { Request::from_raw(r) };
    let scope = Scope::from_request(request);
    let code = run_tier(request, scope, Tier::Edge);
    if code != DECLINED || !scope.defers_return || !deferred_return::is_pending(request) {
        return code;
    }
    // `return` skips the access phase, so the origin follows the edge immediately.
    match run_tier(request, scope, Tier::Origin) {
        // SAFETY: the request is not used again.
        DECLINED => unsafe { deferred_return::resume_return(request) },
        code => code,
    }
}

unsafe extern "C" fn handle_origin(r: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: nginx passes a live request.
    let request = unsafe { Request::from_raw(r) };
    run_tier(request, Scope::from_request(request), Tier::Origin)
}

#[inline(always)]
fn run_tier(request: Request, scope: &'static Scope, tier: Tier) -> ngx_int_t {
    if !scope.bandwidth_limits.is_empty() {
        let code = run_bandwidth_limits(request, scope, tier);
        if code != DECLINED {
            return code;
        }
    }
    let code = match scope.get_limits(tier) {
        [] => DECLINED,
        limits => catch_panic(DECLINED, || enforce_limits(request, scope, limits, tier)),
    };
    match code {
        DECLINED if scope.has_body_limits => run_body_limits(request, scope, tier),
        code => code,
    }
}

#[inline(never)]
fn run_bandwidth_limits(request: Request, scope: &Scope, tier: Tier) -> ngx_int_t {
    let enforce = |limits: &[Limit]| enforce_limits(request, scope, limits, Tier::Edge);
    catch_panic(DECLINED, || {
        bandwidth::apply_limits(request, scope, tier, enforce)
    })
}

#[inline(never)]
fn run_body_limits(request: Request, scope: &Scope, tier: Tier) -> ngx_int_t {
    match scope.get_body_limits(tier) {
        [] => DECLINED,
        limits => catch_panic(DECLINED, || {
            body_limits::prepare_body(request, scope, limits)
                .unwrap_or_else(|| enforce_limits(request, scope, limits, tier))
        }),
    }
}

/// Returns the phase handler's result. nginx runs the handler again after a pause, and it then
/// skips the zones that have decided.
#[inline(never)]
pub(super) fn enforce_limits(
    request: Request,
    scope: &Scope,
    limits: &[Limit],
    tier: Tier,
) -> ngx_int_t {
    let Some(context) = Context::find_or_create(&request) else {
        return INTERNAL_SERVER_ERROR;
    };
    // On the request's first visit to a tier, none of that tier's zones can have decided.
    let is_first_visit = context.state.borrow_mut().visit_tier(tier);
    if !is_first_visit || !request.is_main() || scope.defers_return || scope.settings.has_bypass() {
        return enforce_conditionally(request, scope, context, limits, (tier, is_first_visit));
    }
    run_limits(request, scope, context, RequestPart::Main, limits, |_| {
        false
    })
}

/// Handles a subrequest, a later visit to the tier, a `return` or a bypass.
#[inline(never)]
fn enforce_conditionally(
    request: Request,
    scope: &Scope,
    context: &Context,
    limits: &[Limit],
    (tier, is_first_visit): (Tier, bool),
) -> ngx_int_t {
    let mut state = context.state.borrow_mut();
    let Some(part) = state.select_part(request.subrequest_id()) else {
        return DECLINED;
    };
    let pending_tier = state.admission_mut(part).get_pending_tier();
    drop(state);
    let code = match pending_tier {
        Some(pending_tier) if pending_tier == tier => {
            decide_transaction(request, scope, context, (part, tier))
        }
        Some(_) => Some(DECLINED),
        None if tier == Tier::Origin && precedes_access(request) => Some(DECLINED),
        None => scope.settings.is_bypassed(request).then_some(DECLINED),
    };
    let is_returning = || scope.defers_return && deferred_return::is_pending(request);
    let is_skipped = |limit: &Limit| {
        is_returning() && !scope.runs_before_return(limit)
            || !is_first_visit
                && !(context.state.borrow()).needs_check(&limit.zone.core, limit.is_dry_run())
    };
    code.unwrap_or_else(|| run_limits(request, scope, context, part, limits, is_skipped))
}

#[inline(always)]
fn run_limits(
    request: Request,
    scope: &Scope,
    context: &Context,
    part: RequestPart,
    limits: &[Limit],
    is_skipped: impl Fn(&Limit) -> bool,
) -> ngx_int_t {
    for limit in limits {
        if !is_skipped(limit) {
            limits::add_check(limit, &request, &context.state, part);
        }
        if limit.ends_transaction
            && let Some(code) =
                decide_transaction(request, scope, context, (part, limit.template.tier))
        {
            return code;
        }
    }
    DECLINED
}

/// Decides the open or submitted transaction of `part`, if there is one. Returns the handler's
/// result if the request must wait or is refused, after which it may be freed.
#[inline(always)]
fn decide_transaction(
    request: Request,
    scope: &Scope,
    context: &Context,
    (part, tier): (RequestPart, Tier),
) -> Option<ngx_int_t> {
    let mut state = context.state.borrow_mut();
    let admission = state.admission_mut(part);
    // SAFETY: the admission is finished with the request, and calls no waker after that.
    let create_waker = || unsafe { pause::create_resume_waker(request) };
    let Poll::Ready(status) = admission.decide(create_waker, &request, &Worker)? else {
        drop(state);
        return Some(pause::suspend_until_woken(request));
    };
    if tier == Tier::Origin
        && part == RequestPart::Main
        && !admission.last_transaction()[0].is_dry_run()
    {
        enable_quota_headers(scope, context);
    }
    if status == Status::Passed {
        return None;
    }
    drop(state);
    apply_status(request, scope, context, part, status)
}

#[inline(never)]
fn enable_quota_headers(scope: &Scope, context: &Context) {
    context.header_style.set(Some(scope.settings.headers()));
}

/// Logs the last transaction of `part`, and delays or refuses the request. Returns the handler's
/// result in those two cases.
#[inline(never)]
fn apply_status(
    request: Request,
    scope: &Scope,
    context: &Context,
    part: RequestPart,
    status: Status,
) -> Option<ngx_int_t> {
    let is_enforced = matches!(status, Status::Delayed | Status::Rejected);
    if !is_enforced && !log::is_enabled(request, status, &scope.settings) {
        return None;
    }
    let outcome =
        &Outcome::from_checks((context.state.borrow_mut().admission_mut(part)).last_transaction());
    log::log_outcome(request, outcome, &scope.settings);
    match outcome.status {
        Status::Delayed => Some(pause::suspend_for(request, outcome.wait_ms)),
        Status::Rejected | Status::Stale => {
            // The origin's limits are all or none, although those that need the body decide later.
            if scope.has_body_limits
                && outcome.tier == Tier::Origin
                && !request.has_sent_to_upstream()
                && request.is_main()
            {
                context.state.borrow_mut().refund_origin_zones(&Worker);
            }
            let code = refusal::send_refusal(request, outcome, &scope.settings);
            // SAFETY: nothing that is borrowed from the request is used after this.
            unsafe { request.finalize(code) };
            Some(DONE)
        }
        Status::Passed | Status::DelayedDryRun | Status::RejectedDryRun => None,
    }
}

/// Whether this is a subrequest, such as that of `auth_request`, whose main request has not passed
/// the access phase. Subrequests skip that phase, so this one would reach the origin tier first.
#[inline]
fn precedes_access(request: Request) -> bool {
    !request.is_main() && !request.main().is_in_phase(ngx_http_core_content_phase)
}
