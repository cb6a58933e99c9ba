//! Applies a location's bandwidth limits to a request.

use nginx_sys::{NGX_HTTP_VERSION_20, ngx_int_t};

use crate::config::{Direction, Tier};
use crate::nginx::adapter::bandwidth::add_flows;
use crate::nginx::conf::limit::Limit;
use crate::nginx::conf::scope::Scope;
use crate::nginx::pacing::Pacer;
use crate::nginx::sys::request::Request;
use crate::nginx::sys::status::DECLINED;

/// See [`add_flows`]. A subrequest's output is paced as part of the main request's.
pub fn apply_limits(
    request: Request,
    scope: &Scope,
    tier: Tier,
    enforce: impl Fn(&[Limit]) -> ngx_int_t,
) -> ngx_int_t {
    if !request.is_main() {
        return DECLINED;
    }
    let code = add_flows(&request, scope, tier, enforce);
    let mut limits = scope.bandwidth_limits.iter();
    // SAFETY: the request is live unless it was refused.
    unsafe {
        // An HTTP/2 stream has no `recv`, so its body is paced by a filter.
        if code == DECLINED
            && limits.any(|limit| limit.spec.direction == Direction::Upload)
            && (*request.as_ptr()).http_version != NGX_HTTP_VERSION_20 as usize
            && let Some(pacer) = Pacer::find(request.connection())
        {
            pacer.wrap_recv(request.connection(), Direction::Upload);
        }
    }
    code
}
