//! Handles a `POST` request to the API after its body has been read.

use std::task::{Context, Poll};

use nginx_sys::*;

use super::{body, caller, reply};
use crate::api::{self, HttpError, Query, TargetZone};
use crate::nginx::conf::scope::Scope;
use crate::nginx::conf::server::ServerConf;
use crate::nginx::http::pending_response;
use crate::nginx::registry::Registry;
use crate::nginx::runtime::Worker;
use crate::nginx::sys::log::catch_panic;
use crate::nginx::sys::request::Request;
use crate::nginx::sys::status::INTERNAL_SERVER_ERROR;

pub unsafe extern "C" fn handle_request_body(raw_request: *mut ngx_http_request_t) {
    // SAFETY: nginx passes a live request.
    let request = unsafe { Request::from_raw(raw_request) };
    let handle_request = || {
        start_command(request)
            .unwrap_or_else(|error| Poll::Ready(reply::send_error(request, error)))
    };
    if let Poll::Ready(code) = catch_panic(Poll::Ready(INTERNAL_SERVER_ERROR), handle_request) {
        // SAFETY: the request is not used again.
        unsafe { request.finalize(code) };
    }
}

pub fn check_write_access(request: Request) -> Result<(), HttpError> {
    let has_dedicated_server = ServerConf::from_request(request).is_only_monitoring();
    (Scope::from_request(request).get_api_access())
        .check_write(&caller::describe_caller(&request), has_dedicated_server)
}

fn start_command(request: Request) -> Result<Poll<ngx_int_t>, HttpError> {
    let query = Query::parse(&body::collect_bytes(request)?)?;
    if query.to_command()?.is_write() {
        check_write_access(request)?;
    }
    let zone = Registry::current().and_then(|registry| registry.find_zone(&query.zone));
    let zone = zone.ok_or(HttpError::new(404, "there is no such zone"))?;
    let target = TargetZone {
        zone: &zone.core,
        rule: zone.get_lookup_rule(),
        format: zone.key_format,
        limits: zone.applied_limits.borrow().clone(),
    };
    let mut response = Box::pin(async move {
        match api::execute_query(&target, &query, &request, &Worker).await {
            Ok((status, body)) => reply::send_json(request, status, &body),
            Err(error) => reply::send_error(request, error),
        }
    });
    Ok(pending_response::respond_when_ready(
        request,
        move |waker| response.as_mut().poll(&mut Context::from_waker(waker)),
    ))
}
