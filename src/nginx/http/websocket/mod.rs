//! `meter=messages`: evaluates a location's message limits at the handshake, and starts a
//! [`tunnel`] when the backend switches protocols.

mod tunnel;

use std::ffi::c_void;

use nginx_sys::*;

use super::phases;
use crate::admission::{Check, MessageLimit, Zone};
use crate::limiter::Permits;
use crate::nginx::adapter::{LimitedClient, limits};
use crate::nginx::conf::limit::Limit;
use crate::nginx::conf::scope::Scope;
use crate::nginx::runtime::Worker;
use crate::nginx::sys::accessors::ol_is_upgraded;
use crate::nginx::sys::body;
use crate::nginx::sys::log::catch_panic;
use crate::nginx::sys::parser::{ConfigFailure, Parser};
use crate::nginx::sys::request::{Request, has_header_name, iter_headers};
use crate::nginx::sys::status::{DECLINED, ERROR, INTERNAL_SERVER_ERROR};

/// The message limits of a handshake, one per zone. They are the data of a cleanup of the
/// request's pool, so they survive internal redirects.
type MessageLimits = Vec<MessageLimit>;

/// It is a static because it is compared by address, and a function may have several addresses.
static LIMITS_CLEANUP: ngx_pool_cleanup_pt = Some(drop_limits);

static mut NEXT_HEADER_FILTER: ngx_http_output_header_filter_pt = None;

/// Call it before the origin tier's handler is installed, so that this one runs after it.
pub fn install_phase_handler(parser: &Parser) -> Result<(), ConfigFailure> {
    parser.add_phase_handler(
        ngx_http_phases_NGX_HTTP_PRECONTENT_PHASE,
        Some(handle_handshake),
    )
}

/// # Safety
///
/// nginx is building its filter chain.
pub unsafe fn install_header_filter() {
    // SAFETY: only the main thread accesses both globals.
    unsafe {
        NEXT_HEADER_FILTER = (&raw mut ngx_http_top_header_filter).replace(Some(filter_header))
    };
}

unsafe extern "C" fn handle_handshake(raw_request: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: nginx passes a live request. It may be freed after any result but DECLINED.
    let request = unsafe { Request::from_raw(raw_request) };
    let scope = Scope::from_request(request);
    if scope.message_limits.is_empty() || !request.is_main() || scope.settings.is_bypassed(request)
    {
        return DECLINED;
    }
    if has_handshake_body(request) && !scope.message_limits.iter().all(Limit::is_dry_run) {
        let message = format_args!("origin_limit refused a WebSocket handshake that has a body");
        request.log().write(NGX_LOG_INFO, message);
        return NGX_HTTP_BAD_REQUEST as ngx_int_t;
    }
    let mut codes = (scope.message_limits.iter())
        .map(|limit| catch_panic(DECLINED, || apply_limit(request, scope, limit)));
    codes.find(|&code| code != DECLINED).unwrap_or(DECLINED)
}

/// nginx forwards a body before the upgrade. A backend that ignores its length reads it as frames,
/// which are not counted, and then disagrees with the tunnel on every later frame boundary.
fn has_handshake_body(request: Request) -> bool {
    // SAFETY: the request is live.
    let content_length = unsafe { (*request.as_ptr()).headers_in.content_length_n };
    (content_length > 0 || body::is_unread(request))
        && request.method() == NGX_HTTP_GET
        && request.find_header("Upgrade").is_some()
}

/// Returns the phase handler's result.
fn apply_limit(request: Request, scope: &Scope, limit: &Limit) -> ngx_int_t {
    let Some(check) =
        limits::build_check(limit, &request).or_else(|| build_unlimited_check(limit, &request))
    else {
        return DECLINED;
    };
    // A handshake is not counted, so it is decided only if its key is certain to be refused.
    if check.is_refused() || check.is_banned(&Worker) {
        let limit = Limit {
            ends_transaction: true,
            ..*limit
        };
        let code = phases::enforce_limits(request, scope, &[limit], limit.template.tier);
        if code != DECLINED {
            return code;
        }
    }
    let is_unlimited = limits::has_unlimited_plan(limit, &request);
    let Some(stored_limits) = find_limits(&request).or_else(|| create_limits(&request)) else {
        return INTERNAL_SERVER_ERROR;
    };
    // SAFETY: the limits live as long as the request, and are not aliased.
    let stored_limits = unsafe { &mut *stored_limits };
    // After an internal redirect, a zone's first enforced limit applies.
    let is_same_zone = |other: &MessageLimit| std::ptr::eq(other.template.zone, check.zone);
    stored_limits.retain(|other| !is_same_zone(other) || !other.template.is_dry_run());
    if !stored_limits.iter().any(is_same_zone) {
        stored_limits.push(MessageLimit {
            template: check,
            is_unlimited,
            charged_cost: Default::default(),
        });
    }
    DECLINED
}

/// Returns the sum of the charges for the messages of `request` in the zones that `is_selected`
/// accepts.
pub fn sum_charges(request: &Request, is_selected: impl Fn(&Zone) -> bool) -> Permits {
    // SAFETY: the limits live as long as the request, and only `apply_limit` changes the list.
    let stored_limits = find_limits(request).map_or(&[][..], |limits| unsafe { &*limits });
    (stored_limits.iter())
        .filter(|limit| is_selected(limit.template.zone))
        .fold(0, |sum, limit| sum.saturating_add(limit.charged_cost.get()))
}

/// Returns `None` for an empty key. A key with an unlimited plan still needs a check, because it
/// may be banned while its connection is open.
fn build_unlimited_check(limit: &Limit, request: &Request) -> Option<Check> {
    let (zone, key) = (&limit.zone.core, request.evaluate_zone_key(&limit.zone.key));
    (!key.is_empty()).then(|| {
        let mut check = Check::new(
            zone,
            key,
            zone.replace_limit(&limit.rule, zone.get_max_limit()),
            1,
        );
        limit.template.apply_parameters(&mut check);
        check
    })
}

fn find_limits(request: &Request) -> Option<*mut MessageLimits> {
    let to_address = |handler: ngx_pool_cleanup_pt| handler.map(|handler| handler as usize);
    // SAFETY: the pool is live or null, and its cleanups are a linked list.
    let mut cleanups = unsafe {
        std::iter::successors(request.pool().as_ref()?.cleanup.as_ref(), |cleanup| {
            cleanup.next.as_ref()
        })
    };
    let cleanup =
        cleanups.find(|cleanup| to_address(cleanup.handler) == to_address(LIMITS_CLEANUP))?;
    Some(cleanup.data.cast())
}

fn create_limits(request: &Request) -> Option<*mut MessageLimits> {
    // SAFETY: the pool is live, and the new cleanup is not aliased.
    let cleanup = unsafe { ngx_pool_cleanup_add(request.pool(), 0).as_mut()? };
    let stored_limits = Box::into_raw(Box::<MessageLimits>::default());
    (cleanup.handler, cleanup.data) = (LIMITS_CLEANUP, stored_limits.cast());
    Some(stored_limits)
}

unsafe extern "C" fn drop_limits(stored_limits: *mut c_void) {
    // SAFETY: nginx runs a cleanup once, with the box from `create_limits`.
    drop(unsafe { Box::from_raw(stored_limits.cast::<MessageLimits>()) });
}

unsafe extern "C" fn filter_header(raw_request: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: nginx passes a live request. An upgraded one has an upstream with a connection.
    unsafe {
        let request = Request::from_raw(raw_request);
        if ol_is_upgraded(raw_request)
            && request.is_main()
            && let Some(stored_limits) = find_limits(&request)
            && !is_other_protocol((*raw_request).upstream)
            && catch_panic(None, || tunnel::start(request, (*stored_limits).clone())).is_none()
        {
            return ERROR;
        }
        NEXT_HEADER_FILTER.map_or(ERROR, |filter| filter(raw_request))
    }
}

/// The backend's `Upgrade` header decides, because a client could lie in its own.
///
/// # Safety
///
/// `upstream` has received its response header.
unsafe fn is_other_protocol(upstream: *mut ngx_http_upstream_t) -> bool {
    // SAFETY: guaranteed by the caller.
    let mut headers = unsafe { iter_headers(&raw mut (*upstream).headers_in.headers) };
    headers
        .find(|header| has_header_name(header, "Upgrade"))
        .is_some_and(|header| {
            let protocols = header.value.as_bytes().to_ascii_lowercase();
            memchr::memmem::find(&protocols, b"websocket").is_none()
        })
}
