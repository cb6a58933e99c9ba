//! Replaces the connection's send function just before the response body is first written. HTTP/2
//! sets that function when it sends the header, so any earlier replacement would be overwritten.

use nginx_sys::*;

use crate::nginx::http::state::Context;
use crate::nginx::pacing::Pacer;
use crate::nginx::sys::request::Request;
use crate::nginx::sys::status::ERROR;

pub static mut NEXT_FILTER: ngx_http_output_body_filter_pt = None;

pub unsafe extern "C" fn filter_response_body(
    r: *mut ngx_http_request_t,
    chain: *mut ngx_chain_t,
) -> ngx_int_t {
    // SAFETY: nginx passes a live request, and `install_filters` has run.
    unsafe {
        let request = Request::from_raw(r).main();
        let status = (*request.as_ptr()).headers_out.status;
        // An `error_page` may answer a refusal with a file, and that is paced.
        let is_refusal = |context: &Context| {
            (context.state.try_borrow()).is_ok_and(|state| state.refusal.is_some())
        };
        if let Some(pacer) = Pacer::find(request.connection())
            && !(status >= NGX_HTTP_BAD_REQUEST as usize
                && Context::find(&request).is_some_and(is_refusal))
        {
            // nginx writes the header of an upgrade only once, so it must not be delayed.
            match status == NGX_HTTP_SWITCHING_PROTOCOLS as usize {
                true => pacer.wrap_send(),
                false => pacer.wrap_send_chain(),
            }
        }
        NEXT_FILTER.map_or(ERROR, |next| next(r, chain))
    }
}
