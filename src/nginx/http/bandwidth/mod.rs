//! Applies `bandwidth=` zones to HTTP requests.

mod download;
mod limits;
mod upload;

pub use limits::apply_limits;

use nginx_sys::{ngx_http_top_body_filter, ngx_http_top_request_body_filter};

/// For the `postconfiguration` of the module that directly precedes nginx's write filter.
pub fn install_filters() {
    // SAFETY: this is how filters join their chains, on the main thread.
    unsafe {
        download::NEXT_FILTER = ngx_http_top_body_filter;
        ngx_http_top_body_filter = Some(download::filter_response_body);
        upload::NEXT_FILTER = ngx_http_top_request_body_filter;
        ngx_http_top_request_body_filter = Some(upload::filter_request_body);
    }
}
