//! The two directives, and the routing of their requests.

use std::rc::Rc;

use nginx_sys::*;

use super::{body, call, caller, reply, snapshot};
use crate::api::{self, HttpError, MAX_BODY_BYTES};
use crate::config::ApiSpec;
use crate::metrics::ExpositionFormat;
use crate::nginx::conf::api::Api;
use crate::nginx::conf::scope::Scope;
use crate::nginx::sys::log::catch_panic;
use crate::nginx::sys::parser::{ConfigFailure, Parser};
use crate::nginx::sys::request::Request;
use crate::nginx::sys::status::INTERNAL_SERVER_ERROR;

/// `origin_limit_metrics`.
pub fn parse_metrics(scope: &mut Scope, parser: &Parser, _: &[&str]) -> Result<(), ConfigFailure> {
    set_handler(scope, parser, Some(serve_metrics))
}

/// `origin_limit_api`.
pub fn parse_api(scope: &mut Scope, parser: &Parser, words: &[&str]) -> Result<(), ConfigFailure> {
    let api = Api::new(parser, ApiSpec::parse(words)?)?;
    parser.set_once(&mut scope.api, Rc::new(api))?;
    set_handler(scope, parser, Some(serve_api))
}

/// Keeps the API's request bodies, which hold keys, out of temporary files.
pub fn keep_bodies_in_memory(parser: &Parser, scope: &Scope) {
    if scope.api.is_some() {
        // SAFETY: it is the current block's, and nothing else refers to it now.
        let core = unsafe { &mut *parser.core_location_conf() };
        core.client_body_buffer_size = core.client_body_buffer_size.max(2 * MAX_BODY_BYTES);
        core.client_body_in_file_only = 0;
    }
}

fn set_handler(
    scope: &mut Scope,
    parser: &Parser,
    handler: ngx_http_handler_pt,
) -> Result<(), ConfigFailure> {
    scope.is_monitoring = true;
    parser.set_content_handler(handler)
}

unsafe extern "C" fn serve_metrics(r: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: nginx passes a live request.
    let request = unsafe { Request::from_raw(r) };
    catch_panic(INTERNAL_SERVER_ERROR, || match request.method() {
        NGX_HTTP_GET | NGX_HTTP_HEAD => {
            let accept_lines = (request.headers())
                .filter_map(|(name, line)| name.eq_ignore_ascii_case(b"Accept").then_some(line));
            let format = ExpositionFormat::negotiate(accept_lines);
            let text = snapshot::collect_snapshot().into_exposition(format);
            let added = request.add_header("Vary", &[b"Accept"]);
            added.map_or(INTERNAL_SERVER_ERROR, |()| {
                reply::send_response(request, 200, format.content_type(), &text)
            })
        }
        _ => reply::send_method_not_allowed(request, "GET, HEAD"),
    })
}

unsafe extern "C" fn serve_api(r: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: nginx passes a live request.
    let request = unsafe { Request::from_raw(r) };
    catch_panic(INTERNAL_SERVER_ERROR, || {
        route(request).unwrap_or_else(|denial| reply::send_error(request, denial))
    })
}

fn route(request: Request) -> Result<ngx_int_t, HttpError> {
    let (caller, access) = (
        caller::describe_caller(&request),
        Scope::from_request(request).get_api_access(),
    );
    access.check_page(&caller)?;
    // SAFETY: the request is live.
    let arguments = unsafe { (*request.as_ptr()).args.as_bytes() };
    let is_json_requested =
        (arguments.split(|&byte| byte == b'&')).any(|argument| argument == b"format=json");
    match request.method() {
        NGX_HTTP_GET | NGX_HTTP_HEAD if is_json_requested => {
            access.check_read(&caller)?;
            let mut state = serde_json::json!(snapshot::collect_snapshot());
            state["writes"] = match call::check_write_access(request) {
                Ok(()) => "allowed",
                Err(HttpError { status: 401, .. }) => "needs_token",
                Err(_) => "off",
            }
            .into();
            Ok(reply::send_json(request, 200, &state))
        }
        // Any site may link to the page: it holds no data, and cannot be framed.
        NGX_HTTP_GET | NGX_HTTP_HEAD => Ok(serve_page(request).unwrap_or(INTERNAL_SERVER_ERROR)),
        NGX_HTTP_POST => {
            access.check_read(&caller)?;
            caller.check_json_content_type()?;
            body::start_reading_body(request, Some(call::handle_request_body))
        }
        _ => Ok(reply::send_method_not_allowed(request, "GET, HEAD, POST")),
    }
}

fn serve_page(request: Request) -> Option<ngx_int_t> {
    let nonce = format!(
        "{:016x}{:016x}",
        getrandom::u64().ok()?,
        getrandom::u64().ok()?
    );
    request.add_header(
        "Content-Security-Policy",
        &[api::build_content_security_policy(&nonce).as_bytes()],
    )?;
    Some(reply::send_response(
        request,
        200,
        "text/html",
        &api::render_page(&nonce),
    ))
}
