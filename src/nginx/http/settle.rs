//! Decides a gate's refund, and evaluates `settle=`, when a request ends.
//!
//! nginx runs the log phase exactly once per request, in the order Lua, this handler, `access_log`.
//! A pool cleanup would be too late, because it cannot read variables.

use nginx_sys::*;

use super::meter;
use super::state::Context;
use crate::config::Tier;
use crate::nginx::adapter::settle::settle_reservations;
use crate::nginx::conf::main_conf::MainConf;
use crate::nginx::conf::zones::Zones;
use crate::nginx::runtime::Worker;
use crate::nginx::sys::log::catch_panic;
use crate::nginx::sys::parser::{ConfigFailure, Parser};
use crate::nginx::sys::request::Request;
use crate::nginx::sys::status::OK;

/// Call it after all limits are resolved.
pub fn install(parser: &Parser, zones: &Zones) -> Result<(), ConfigFailure> {
    super::variables::charged::resolve_references(parser, zones)?;
    let is_tier_used = |tier| {
        let mut rules = zones
            .as_slice()
            .iter()
            .map(|zone| zone.applied_rules.borrow());
        rules.any(|rules| rules.iter().any(|&(other_tier, _)| other_tier == tier))
    };
    match zones.has_settle_values() || is_tier_used(Tier::Origin) && is_tier_used(Tier::Upstream) {
        true => parser.prepend_log_handler(Some(handle_log_phase)),
        false => Ok(()),
    }
}

/// Makes the refund that a gate has scheduled, unless a backend has got `request` since.
#[inline(never)]
pub(super) fn resolve_origin_refund(request: Request, context: &Context) {
    (context.state.borrow_mut()).resolve_origin_refund(|| request.has_sent_to_upstream(), &Worker);
}

unsafe extern "C" fn handle_log_phase(r: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: nginx passes a live request.
    let request = unsafe { Request::from_raw(r) };
    if let Some(context) = Context::find(&request).filter(|_| request.is_main()) {
        catch_panic((), || {
            resolve_origin_refund(request, context);
            meter::settle(request, context);
            let main_conf = MainConf::current().expect("a worker has a configuration");
            settle_reservations(&context.state, &main_conf.zones, |subrequest_id| {
                // SAFETY: a subrequest's id is its address, and it lives in its main request's pool.
                subrequest_id.map_or(request, |id| unsafe { Request::from_raw(id as *mut _) })
            });
        });
    }
    OK
}
