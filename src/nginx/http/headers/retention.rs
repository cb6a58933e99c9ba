//! Passes the status of a response to the billing zones that wait for it.
//!
//! A key waits only until its first successful response in a period, so most requests find
//! `WAITING_REQUESTS` empty.

use std::cell::RefCell;
use std::collections::HashMap;

use nginx_sys::{
    ngx_http_output_header_filter_pt, ngx_http_request_t, ngx_http_top_header_filter, ngx_int_t,
};
use smallvec::SmallVec;

use crate::admission::PendingRetention;
use crate::nginx::runtime::Worker;
use crate::nginx::sys::log::catch_panic;
use crate::nginx::sys::request::Request;
use crate::nginx::sys::status::ERROR;

type Retentions = SmallVec<PendingRetention, 1>;

static mut NEXT_FILTER: ngx_http_output_header_filter_pt = None;

thread_local! {
    static WAITING_REQUESTS: RefCell<HashMap<*mut ngx_http_request_t, Retentions>> = RefCell::default();
}

/// Stored in a request's pool. It removes the entry of a request that ends without a response.
struct Registration(*mut ngx_http_request_t);

impl Drop for Registration {
    fn drop(&mut self) {
        take_retentions(self.0);
    }
}

/// Call it only if the configuration has a billing zone.
pub fn install() {
    // SAFETY: this is how filters join the chain, on the main thread.
    unsafe {
        NEXT_FILTER = ngx_http_top_header_filter;
        ngx_http_top_header_filter = Some(filter_headers);
    }
}

/// Resolves `retention` with the status of the main request of `request`.
pub fn await_response(request: Request, retention: PendingRetention) {
    let request = request.main();
    // In Lua's later phases the header may have been sent already.
    if let status @ 1.. = get_status(request) {
        retention.resolve(status, &request, &Worker);
    }
    if request
        .store_in_pool(Registration(request.as_ptr()))
        .is_some()
    {
        WAITING_REQUESTS.with_borrow_mut(|requests| {
            requests
                .entry(request.as_ptr())
                .or_default()
                .push(retention)
        });
    }
}

fn get_status(request: Request) -> u32 {
    // SAFETY: the request is live.
    unsafe { (*request.as_ptr()).headers_out.status as u32 }
}

fn take_retentions(raw_request: *mut ngx_http_request_t) -> Option<Retentions> {
    WAITING_REQUESTS.with_borrow_mut(|requests| match requests.is_empty() {
        true => None,
        false => requests.remove(&raw_request),
    })
}

unsafe extern "C" fn filter_headers(raw_request: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: nginx passes a live request, and `install` has run.
    unsafe {
        let request = Request::from_raw(raw_request);
        for retention in take_retentions(raw_request).into_iter().flatten() {
            catch_panic((), || {
                retention.resolve(get_status(request), &request, &Worker)
            });
        }
        NEXT_FILTER.map_or(ERROR, |next_filter| next_filter(raw_request))
    }
}
