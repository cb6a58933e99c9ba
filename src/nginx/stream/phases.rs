//! The handlers that apply a server's limits to a new session.
//!
//! The order is: the PROXY protocol, realip, `set`, the edge, `allow` and `deny`, the origin, and
//! the TLS handshake. A server that is selected by SNI applies its limits after that.

use std::ffi::c_void;
use std::task::Poll;

use nginx_sys::{ngx_cycle_t, ngx_int_t};

use super::bandwidth::run_paced_content;
use super::conf::{ServerConf, TIERS};
use super::state::Context;
use crate::admission::{Outcome, RequestPart, Status};
use crate::config::Tier;
use crate::nginx::adapter::{bandwidth, limits, log, settle};
use crate::nginx::conf::limit::Limit;
use crate::nginx::conf::scope::Scope;
use crate::nginx::conf::settings::Settings;
use crate::nginx::conf::zones::Zones;
use crate::nginx::runtime::Worker;
use crate::nginx::sys::client::Client;
use crate::nginx::sys::log::catch_panic;
use crate::nginx::sys::parser::ConfigFailure;
use crate::nginx::sys::status::{AGAIN, DECLINED, INTERNAL_SERVER_ERROR, OK};
use crate::nginx::sys::stream::{
    self, Phase, PhaseHandler, STREAM_SERVICE_UNAVAILABLE, Session, StreamParser,
};
use crate::nginx::sys::{process, session_pause};

/// The handlers are in a static because they are compared by address, and a function may have
/// several addresses.
static TIER_HANDLERS: [PhaseHandler; 2] = [handle_edge, handle_origin];

pub fn install(parser: StreamParser, zones: &Zones) -> Result<(), ConfigFailure> {
    for ((tier, phase), &handler) in
        (TIERS.into_iter().zip([Phase::Access, Phase::Ssl])).zip(&TIER_HANDLERS)
    {
        if (zones.as_slice().iter()).any(|zone| zone.core.spec.tier == tier) {
            parser.add_phase_handler(phase, handler)?;
        }
    }
    if zones.has_settle_values() {
        parser.add_phase_handler(Phase::Log, handle_log_phase)?;
    }
    Ok(())
}

/// `server_conf` is that of the current, merged server.
pub fn wrap_content_handler(parser: StreamParser, server_conf: &mut ServerConf) {
    if server_conf.has_limits() {
        server_conf.content_handler = parser.wrap_content_handler(handle_content);
    }
}

/// # Safety
///
/// `cycle` is fully configured, and has no session yet.
pub unsafe fn order_handlers(cycle: *mut ngx_cycle_t) {
    for &handler in &TIER_HANDLERS {
        // SAFETY: guaranteed by the caller.
        unsafe { stream::move_handler_first(cycle, handler) };
    }
}

unsafe extern "C" fn handle_edge(raw_session: *mut c_void) -> ngx_int_t {
    // SAFETY: nginx passes a live session.
    run_accepting_server(&unsafe { Session::from_raw(raw_session) }, Tier::Edge)
}

unsafe extern "C" fn handle_origin(raw_session: *mut c_void) -> ngx_int_t {
    // SAFETY: nginx passes a live session.
    run_accepting_server(&unsafe { Session::from_raw(raw_session) }, Tier::Origin)
}

#[inline(always)]
fn run_accepting_server(session: &Session, tier: Tier) -> ngx_int_t {
    let server_conf = ServerConf::from_session(session);
    let scope = &server_conf.scope;
    if scope.get_limits(tier).is_empty() && scope.bandwidth_limits.is_empty() {
        return DECLINED;
    }
    let Some(context) = Context::find_or_create(session) else {
        return INTERNAL_SERVER_ERROR;
    };
    context.accepting_server.set(server_conf);
    run_tier(session, context, scope, tier)
}

#[inline(always)]
fn run_tier(session: &Session, context: &Context, scope: &Scope, tier: Tier) -> ngx_int_t {
    let enforce =
        |limits: &[Limit], tier| enforce_limits(session, context, &scope.settings, limits, tier);
    let add_flows =
        || bandwidth::add_flows(session, scope, tier, |limits| enforce(limits, Tier::Edge));
    match scope.bandwidth_limits.is_empty() {
        true => enforce(scope.get_limits(tier), tier),
        false => match catch_panic(DECLINED, add_flows) {
            DECLINED => enforce(scope.get_limits(tier), tier),
            code => code,
        },
    }
}

unsafe extern "C" fn handle_content(raw_session: *mut c_void) {
    // SAFETY: nginx passes a live session.
    let session = unsafe { Session::from_raw(raw_session) };
    let server_conf = ServerConf::from_session(&session);
    let code = match Context::find_or_create(&session) {
        Some(context) if std::ptr::eq(context.accepting_server.get(), server_conf) => DECLINED,
        Some(context) => run_selected_server(&session, context, server_conf),
        None => INTERNAL_SERVER_ERROR,
    };
    // SAFETY: the session is not used after either call.
    unsafe {
        match (code, server_conf.content_handler) {
            (AGAIN, _) => {}
            (DECLINED, Some(content_handler)) => run_paced_content(session, content_handler),
            _ => session.finalize(code),
        }
    }
}

/// Applies the limits of a server that SNI has selected, except for zones that have decided.
#[inline(never)]
fn run_selected_server(
    session: &Session,
    context: &Context,
    server_conf: &ServerConf,
) -> ngx_int_t {
    (TIERS
        .into_iter()
        .map(|tier| run_tier(session, context, &server_conf.scope, tier))
        .find(|&code| code != DECLINED))
    .unwrap_or(DECLINED)
}

/// Returns the phase handler's result. nginx runs the handler again after a pause, and it then
/// skips the zones that have decided.
fn enforce_limits(
    session: &Session,
    context: &Context,
    settings: &Settings,
    limits: &[Limit],
    tier: Tier,
) -> ngx_int_t {
    catch_panic(DECLINED, || {
        let mut state = context.state.borrow_mut();
        let pending_tier = state.admission_mut(RequestPart::Main).get_pending_tier();
        drop(state);
        match pending_tier {
            Some(pending_tier) if pending_tier != tier => return DECLINED,
            None if settings.is_bypassed(*session) => return DECLINED,
            _ => {}
        }
        let decide = || decide_transaction(session, context, settings);
        let run_limit = |limit: &Limit| {
            if (context.state.borrow()).needs_check(&limit.zone.core, limit.is_dry_run()) {
                limits::add_check(limit, session, &context.state, RequestPart::Main);
            }
            limit.ends_transaction.then(decide)?
        };
        (pending_tier.and_then(|_| decide()))
            .or_else(|| limits.iter().find_map(run_limit))
            .unwrap_or(DECLINED)
    })
}

/// Decides the open or submitted transaction, if there is one. Returns the handler's result if the
/// session must wait or is refused.
#[inline(never)]
fn decide_transaction(
    session: &Session,
    context: &Context,
    settings: &Settings,
) -> Option<ngx_int_t> {
    let mut state = context.state.borrow_mut();
    let admission = state.admission_mut(RequestPart::Main);
    // SAFETY: a pending admission suspends the session, and is finished with it.
    let create_waker = || unsafe { session_pause::create_resume_waker(session) };
    match admission.decide(create_waker, session, &Worker)? {
        Poll::Pending => return Some(session_pause::suspend(*session, None)),
        Poll::Ready(Status::Passed) => return None,
        Poll::Ready(_) => {}
    }
    let outcome = Outcome::from_checks(admission.last_transaction());
    drop(state);
    log::log_outcome(*session, &outcome, settings);
    match outcome.status {
        Status::Delayed => {
            let deadline = process::now() + outcome.wait_ms;
            Some(session_pause::suspend(*session, Some(deadline)))
        }
        Status::Rejected => {
            context.state.borrow_mut().refuse(&outcome, 0, &Worker);
            Some(STREAM_SERVICE_UNAVAILABLE)
        }
        _ => None,
    }
}

unsafe extern "C" fn handle_log_phase(raw_session: *mut c_void) -> ngx_int_t {
    // SAFETY: nginx passes a live session.
    let session = unsafe { Session::from_raw(raw_session) };
    if let Some(context) = Context::find(&session) {
        let zones = ServerConf::from_session(&session).zones();
        catch_panic((), || {
            settle::settle_reservations(&context.state, zones, |_| session)
        });
    }
    OK
}
