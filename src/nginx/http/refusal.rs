//! Sends the response to a refused request: JSON, a gRPC status, or the configured `error_page`.

use core::fmt::NumBuffer;

use nginx_sys::*;

use super::state::Context;
use super::{meter, realip_hint};
use crate::admission::{Cause, Outcome, Refusal};
use crate::config::Tier;
use crate::limiter::SECOND;
use crate::nginx::conf::scope::Scope;
use crate::nginx::conf::settings::Settings;
use crate::nginx::runtime::Worker;
use crate::nginx::sys::accessors::{ol_may_use_error_page, ol_omit_body, ol_skip_expect};
use crate::nginx::sys::request::Request;
use crate::nginx::sys::status::INTERNAL_SERVER_ERROR;

/// The header names of a gRPC refusal.
pub const GRPC_HEADERS: [&str; 3] = ["grpc-status", "grpc-message", "grpc-retry-pushback-ms"];

/// Sends the refusal for `outcome`, and returns the code to finalize `request` with.
pub fn send_refusal(request: Request, outcome: &Outcome, settings: &Settings) -> ngx_int_t {
    realip_hint::on_refusal(request, outcome.zone);
    let status = match outcome.cause {
        Cause::OverLimit | Cause::Banned | Cause::ExceedsLimit => settings.get_status(outcome.tier),
        Cause::MissingKey => 403,
        Cause::AmbiguousKey => 400,
    };
    let Some(context) = Context::find_or_create(&request).filter(|_| request.is_main()) else {
        return status as ngx_int_t;
    };
    if outcome.tier == Tier::Upstream && !request.has_sent_to_upstream() {
        context.state.borrow_mut().schedule_origin_refund();
    }
    let refusal = (context.state.borrow_mut()).refuse(outcome, settings.jitter(), &Worker);
    context
        .header_style
        .set(Some(Scope::from_request(request).settings.headers()));

    // nginx closes the connection on these status codes, or uses them internally.
    if matches!(status, 408 | 444 | 494..=499) || has_error_page(request, status) {
        return status as ngx_int_t;
    }
    // SAFETY: the request is live.
    unsafe { ol_skip_expect(request.as_ptr()) };
    let code = match get_grpc_content_type(&request) {
        Some(content_type) => send_grpc_refusal(request, &refusal, content_type),
        None => send_json_refusal(request, &refusal, status, outcome.zone.name()),
    };
    // The access log records the refusal's `status`, even if the gRPC response had status 200.
    set_status(request, status);
    code
}

fn get_error_name(cause: Cause) -> &'static [u8] {
    match cause {
        Cause::OverLimit | Cause::Banned => b"rate_limited",
        Cause::ExceedsLimit => b"exceeds_limit",
        Cause::MissingKey => b"missing_key",
        Cause::AmbiguousKey => b"ambiguous_key",
    }
}

fn send_json_refusal(request: Request, refusal: &Refusal, status: u16, zone: &str) -> ngx_int_t {
    set_status(request, status);
    if let Some(body) = meter::format_refusal(&request, status, zone, refusal) {
        return request.send_response(status, "application/json", &[body.as_bytes()]);
    }
    let mut digit_buffer = NumBuffer::new();
    let [retry_after_prefix, seconds]: [&[u8]; 2] = match refusal.retry_after {
        Some(seconds) => [
            br#","retry_after":"#,
            seconds.format_into(&mut digit_buffer).as_bytes(),
        ],
        None => [b"", b""],
    };
    let body = [
        br#"{"error":""#,
        get_error_name(refusal.cause),
        b"\"",
        retry_after_prefix,
        seconds,
        b"}",
    ];
    request.send_response(status, "application/json", &body)
}

/// Sends a headers-only response. A negative `grpc-retry-pushback-ms` disables the client's retry.
fn send_grpc_refusal(request: Request, refusal: &Refusal, content_type: &'static str) -> ngx_int_t {
    const INVALID_ARGUMENT: &[u8] = b"3";
    const PERMISSION_DENIED: &[u8] = b"7";
    const RESOURCE_EXHAUSTED: &[u8] = b"8";
    const UNAVAILABLE: &[u8] = b"14";
    let code = match (refusal.cause, refusal.tier) {
        (Cause::MissingKey, _) => PERMISSION_DENIED,
        (Cause::AmbiguousKey, _) => INVALID_ARGUMENT,
        (_, Tier::Edge | Tier::Origin) => RESOURCE_EXHAUSTED,
        (_, Tier::Upstream) => UNAVAILABLE,
    };
    // Clients parse the pushback as an `i32`, and treat an overflow as "do not retry".
    let to_milliseconds = |seconds: u64| i32::try_from(seconds * SECOND).unwrap_or(i32::MAX);
    let mut digit_buffer = NumBuffer::new();
    let pushback_ms =
        (refusal.retry_after.map_or(-1, to_milliseconds)).format_into(&mut digit_buffer);
    let header_values = [code, get_error_name(refusal.cause), pushback_ms.as_bytes()];
    let mut headers = GRPC_HEADERS.into_iter().zip(header_values);
    if headers.any(|(name, value)| request.add_header(name, &[value]).is_none()) {
        return INTERNAL_SERVER_ERROR;
    }
    // SAFETY: the request is live.
    unsafe { ol_omit_body(request.as_ptr()) };
    set_status(request, 200);
    request.send_response(200, content_type, &[])
}

/// Returns the response's content type if `request` is a gRPC call. The method and HTTP version
/// must match too: the response has status 200, which `auth_request` or a downstream cache would
/// treat as a success.
pub fn get_grpc_content_type(request: &Request) -> Option<&'static str> {
    if request.method() != NGX_HTTP_POST {
        return None;
    }
    // SAFETY: the request is live, and `content_type` is null or points to one of its headers.
    let content_type_header = unsafe { (*request.as_ptr()).headers_in.content_type.as_ref()? };
    let media_type = content_type_header
        .value
        .as_bytes()
        .split(|byte| b"+;".contains(byte))
        .next()?;
    let grpc_types = [
        "application/grpc",
        "application/grpc-web",
        "application/grpc-web-text",
    ];
    // SAFETY: the request is live.
    let is_http1 = unsafe { (*request.as_ptr()).http_version } < NGX_HTTP_VERSION_20 as ngx_uint_t;
    // Only gRPC-Web works over HTTP/1.
    (grpc_types.into_iter().skip(is_http1.into())).find(|name| {
        media_type
            .trim_ascii()
            .eq_ignore_ascii_case(name.as_bytes())
    })
}

/// Sets `err_status`, which overrides the response status. In an error page it would otherwise hold
/// the status of the first error.
fn set_status(request: Request, status: u16) {
    // SAFETY: the request is live.
    unsafe { (*request.as_ptr()).err_status = status.into() };
}

fn has_error_page(request: Request, status: u16) -> bool {
    // SAFETY: the request is live, and `error_pages` is null or an array of `ngx_http_err_page_t`.
    unsafe {
        let error_pages = request.core_location_conf().error_pages.as_ref();
        error_pages.is_some_and(|error_pages| {
            let error_pages = error_pages.as_slice::<ngx_http_err_page_t>();
            ol_may_use_error_page(request.as_ptr())
                && error_pages
                    .iter()
                    .any(|page| page.status == status as ngx_int_t)
        })
    }
}
