//! Refusal bodies and rate limit headers in the format of the client's API.

use super::request::{classify_request, infer_api};
use super::state::Metering;
use crate::admission::{Refusal, RequestState};
use crate::limiter::SECOND;
use crate::meter::{Api, ApiError, format_rate_limit_headers};
use crate::nginx::conf::scope::Scope;
use crate::nginx::sys::process;
use crate::nginx::sys::request::{Request, has_header_name};

/// Returns `None` unless the request's location or gate has a meter.
fn find_client_api(request: &Request) -> Option<Api> {
    let endpoint = match Metering::find(request).map(|metering| metering.borrow()) {
        Some(metering) if metering.is_active => metering.exchange.request.endpoint,
        _ if Scope::from_request(*request).has_meter => classify_request(request),
        _ => return None,
    };
    Some(endpoint.api().unwrap_or_else(|| infer_api(request)))
}

/// Returns the body of a refusal, or `None` if the request has no meter.
pub fn format_refusal(
    request: &Request,
    status: u16,
    zone: &str,
    refusal: &Refusal,
) -> Option<String> {
    let (reason, retry_after_seconds) = (refusal.reason.name(), refusal.retry_after);
    let error = ApiError {
        status,
        zone,
        reason,
        retry_after_seconds,
    };
    Some(error.format_body(find_client_api(request)?))
}

/// Passes the API's headers to `add_header`, and removes a backend's headers of the same names.
/// Returns `None` if `add_header` does.
#[inline(never)]
pub fn add_api_headers(
    request: Request,
    state: &RequestState,
    includes_quotas: bool,
    mut add_header: impl FnMut(&'static str, &[u8]) -> Option<()>,
) -> Option<()> {
    let Some(api) = find_client_api(&request) else {
        return Some(());
    };
    let mut set_header = |name, value: &str| {
        request.remove_headers(|header| has_header_name(header, name));
        add_header(name, value.as_bytes())
    };
    if let Some(seconds) = state.refusal.and_then(|refusal| refusal.retry_after) {
        set_header("retry-after-ms", &(seconds * SECOND).to_string())?;
    }
    let Some(metering) = Metering::find(&request).filter(|_| includes_quotas) else {
        return Some(());
    };
    let (metering, clocks) = (metering.borrow(), process::clocks());
    let mut quotas = Vec::from_iter(state.iter_quotas().filter_map(|check| {
        let mut limits = metering.charges.limits.iter();
        let limit = limits.find(|limit| limit.increments.template().settle == check.settle)?;
        let reset_ms = match check.is_refused() {
            true => check.decision.wait_ms,
            false => check.get_reset_ms(clocks.monotonic),
        };
        let (names, reset) =
            format_rate_limit_headers(api, limit.spec.meter, reset_ms, clocks.wall)?;
        check.decided_at.map(|_| (names, reset, check))
    }));
    // Of several zones with the same headers, the tightest is described.
    quotas.sort_by_key(|(names, _, check)| (names[0], !check.is_refused(), check.get_remaining()));
    quotas.dedup_by_key(|(names, ..)| names[0]);
    for ([limit_name, remaining_name, reset_name], reset, check) in quotas {
        set_header(limit_name, &check.decision.limit.to_string())?;
        set_header(remaining_name, &check.get_remaining().to_string())?;
        set_header(reset_name, &reset)?;
    }
    Some(())
}
