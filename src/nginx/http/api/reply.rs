//! Sends complete responses, with headers that forbid caching and embedding.

use nginx_sys::ngx_int_t;
use serde::Serialize;
use serde_json::json;

use crate::api::HttpError;
use crate::nginx::sys::accessors::ol_skip_expect;
use crate::nginx::sys::request::Request;
use crate::nginx::sys::status::INTERNAL_SERVER_ERROR;

const HEADERS: [(&str, &str); 3] = [
    ("Cache-Control", "no-store"),
    ("Cross-Origin-Resource-Policy", "same-origin"),
    ("X-Content-Type-Options", "nosniff"),
];

/// Returns the code to finalize the request with.
pub fn send_response(
    request: Request,
    status: u16,
    content_type: &'static str,
    body: &str,
) -> ngx_int_t {
    let added = HEADERS
        .iter()
        .try_for_each(|&(name, value)| request.add_header(name, &[value.as_bytes()]));
    added.map_or(INTERNAL_SERVER_ERROR, |()| {
        request.send_response(status, content_type, &[body.as_bytes()])
    })
}

pub fn send_json(request: Request, status: u16, body: &impl Serialize) -> ngx_int_t {
    serde_json::to_string(body).map_or(INTERNAL_SERVER_ERROR, |body| {
        send_response(request, status, "application/json", &(body + "\n"))
    })
}

pub fn send_error(request: Request, HttpError { status, message }: HttpError) -> ngx_int_t {
    // SAFETY: the request is live.
    unsafe { ol_skip_expect(request.as_ptr()) };
    if status == 401
        && request
            .add_header("WWW-Authenticate", &[b"Bearer"])
            .is_none()
    {
        return INTERNAL_SERVER_ERROR;
    }
    send_json(request, status, &json!({ "error": message }))
}

pub fn send_method_not_allowed(request: Request, allowed: &'static str) -> ngx_int_t {
    let added = request.add_header("Allow", &[allowed.as_bytes()]);
    added.map_or(INTERNAL_SERVER_ERROR, |()| {
        send_error(request, HttpError::new(405, "the method is not allowed"))
    })
}
