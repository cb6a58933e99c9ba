//! `$origin_limit_charged_ZONE`: a request's final cost in one zone.
//!
//! It is one prefix variable, because a variable per zone could overflow `variables_hash_max_size`
//! and `variables_hash_bucket_size`.

use core::fmt::NumBuffer;

use nginx_sys::*;

use crate::admission::Zone;
use crate::admission::billing::LoggedCharges;
use crate::nginx::adapter::variables::set_variable;
use crate::nginx::conf::zones::Zones;
use crate::nginx::http::state::Context;
use crate::nginx::http::websocket;
use crate::nginx::sys::parser::{ConfigFailure, Parser};
use crate::nginx::sys::request::Request;

const PREFIX: &str = "origin_limit_charged_";

pub fn register(parser: &Parser) -> Result<(), ConfigFailure> {
    let flags = NGX_HTTP_VAR_NOCACHEABLE | NGX_HTTP_VAR_PREFIX;
    parser.add_variable(PREFIX, flags, Some(get_charged_variable), 0)
}

/// Checks that each such variable in the configuration names exactly one zone with costs.
pub fn resolve_references(parser: &Parser, zones: &Zones) -> Result<(), ConfigFailure> {
    for variable in parser.list_referenced_variables() {
        let Some(suffix) = variable.strip_prefix(PREFIX) else {
            continue;
        };
        let zones = zones.as_slice().iter();
        let zones =
            Vec::from_iter(zones.filter(|zone| is_suffix_of(suffix.as_bytes(), zone.name())));
        let problem = match zones[..] {
            [] => {
                "names no zone: write the zone's name, with _ for each character that is not a letter or a digit"
            }
            [zone] if zone.core.is_concurrency_limit() => {
                "names a concurrency= zone, whose slots have no final cost: remove it"
            }
            [zone] => {
                zone.core.add_hook(LoggedCharges);
                continue;
            }
            _ => "matches several zones: rename one of them",
        };
        return Err(ConfigFailure::WithLocation(format!(
            "${variable} {problem}"
        )));
    }
    Ok(())
}

/// Whether `suffix` is `zone_name` in lower case, with `_` for each byte that a variable's name
/// cannot contain.
fn is_suffix_of(suffix: &[u8], zone_name: &str) -> bool {
    let convert_byte = |byte: u8| match byte.is_ascii_alphanumeric() {
        true => byte.to_ascii_lowercase(),
        false => b'_',
    };
    (zone_name.bytes().map(convert_byte)).eq(suffix.iter().copied().map(convert_byte))
}

unsafe extern "C" fn get_charged_variable(
    raw_request: *mut ngx_http_request_t,
    variable: *mut ngx_http_variable_value_t,
    name_address: usize,
) -> ngx_int_t {
    // SAFETY: nginx passes a live request, a writable `variable`, and for a prefix variable a
    // pointer to the whole name.
    unsafe {
        let suffix = &(*(name_address as *const ngx_str_t)).as_bytes()[PREFIX.len()..];
        set_variable(raw_request, variable, |request: &Request| {
            let is_selected = |zone: &Zone| is_suffix_of(suffix, zone.name());
            let request_cost = match Context::find(request) {
                Some(context) => context.state.try_borrow().ok()?.sum_charges(is_selected),
                None => 0,
            };
            let cost = request_cost.saturating_add(websocket::sum_charges(request, is_selected));
            request.concat_in_pool(&[cost.format_into(&mut NumBuffer::new()).as_bytes()])
        })
    }
}
