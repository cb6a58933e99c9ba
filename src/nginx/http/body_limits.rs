//! Reads the request body for the limits that need it, after the tier's other limits have passed.

use nginx_sys::ngx_int_t;

use super::meter;
use super::state::Context;
use crate::nginx::conf::limit::Limit;
use crate::nginx::conf::scope::Scope;
use crate::nginx::sys::body;
use crate::nginx::sys::request::Request;

/// Returns the phase handler's result if the body is being read: `request` may then be freed, and
/// the handler runs again. Returns `None` once `limits` can be evaluated.
pub fn prepare_body(request: Request, scope: &Scope, limits: &[Limit]) -> Option<ngx_int_t> {
    let is_refused = |context: &Context| context.state.borrow().refusal.is_some();
    if Context::find(&request).is_some_and(is_refused) || scope.settings.is_bypassed(request) {
        return None;
    }
    let has_meter = limits.iter().any(Limit::has_meter);
    if body::is_unread(request) {
        if has_meter {
            meter::scan_upload(request);
        }
        // SAFETY: the caller returns the result to nginx without using the request.
        return Some(unsafe { body::read_and_resume(request) });
    }
    if has_meter {
        meter::activate(request);
    }
    None
}
