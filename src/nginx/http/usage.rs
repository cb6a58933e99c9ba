//! `origin_limit_usage`: the content handler that responds with the client's own usage.

use std::rc::Rc;
use std::task::Poll;

use nginx_sys::*;
use serde_json::{Map, json};

use super::{limits, pending_response, refusal};
use crate::admission::{Check, Outcome};
use crate::config::UsageSpec;
use crate::limiter::SECOND;
use crate::nginx::conf::scope::Scope;
use crate::nginx::conf::usage::Usage;
use crate::nginx::sys::accessors::ol_increment_request_count;
use crate::nginx::sys::log::catch_panic;
use crate::nginx::sys::parser::{ConfigFailure, Parser};
use crate::nginx::sys::request::Request;
use crate::nginx::sys::status::{DONE, INTERNAL_SERVER_ERROR};

pub fn parse_usage_directive(
    scope: &mut Scope,
    parser: &Parser,
    arguments: &[&str],
) -> Result<(), ConfigFailure> {
    let usage = Usage::new(UsageSpec::parse(arguments)?, parser.source_location());
    parser.set_once(&mut scope.usage, Rc::new(usage))?;
    parser.set_content_handler(Some(handle_usage_request))
}

unsafe extern "C" fn handle_usage_request(raw_request: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: nginx passes a live request.
    let request = unsafe { Request::from_raw(raw_request) };
    if !matches!(request.method(), NGX_HTTP_GET | NGX_HTTP_HEAD) {
        let header_result = request.add_header("Allow", &[b"GET, HEAD"]);
        return header_result.map_or(INTERNAL_SERVER_ERROR, |()| {
            NGX_HTTP_NOT_ALLOWED as ngx_int_t
        });
    }
    catch_panic(INTERNAL_SERVER_ERROR, || {
        let zones = Scope::from_request(request).usage_zones().iter();
        let checks = Vec::from_iter(zones.filter_map(|zone| limits::build_lookup(zone, &request)));
        if checks.is_empty() {
            return send_usage_response(request, &[]);
        }
        match pending_response::respond_after_peek(request, checks, send_usage_response) {
            Poll::Ready(code) => code,
            Poll::Pending => {
                // SAFETY: the request is live, and is finalized again when the Redis reply arrives.
                unsafe { ol_increment_request_count(request.as_ptr()) };
                DONE
            }
        }
    })
}

fn send_usage_response(request: Request, checks: &[Check]) -> ngx_int_t {
    let scope = Scope::from_request(request);
    if checks.iter().any(|check| check.decided_at.is_none()) {
        return refusal::send_refusal(request, &Outcome::from_checks(checks), &scope.settings);
    }
    let check_to_json = |check: &Check| {
        json!({
            "limit": check.decision.limit,
            "used": check.get_usage(),
            "remaining": check.get_remaining(),
            "reset": if check.zone.is_concurrency_limit() { 0 } else { check.decision.reset_ms.div_ceil(SECOND) },
        })
    };
    let zones = scope.usage_zones().iter().map(|zone| {
        let check = checks
            .iter()
            .find(|check| std::ptr::eq(check.zone, &zone.core) && !check.rule.is_unlimited());
        (
            zone.name().to_owned(),
            check.map(check_to_json).unwrap_or_default(),
        )
    });
    let body = json!(Map::from_iter(zones)).to_string();
    let header_result = request.add_header("Cache-Control", &[b"no-store"]);
    header_result.map_or(INTERNAL_SERVER_ERROR, |()| {
        request.send_response(200, "application/json", &[body.as_bytes(), b"\n"])
    })
}
