//! The header filter: sends this module's headers, and removes those that would contradict them.

mod added;
mod draft;
pub mod retention;

use nginx_sys::*;

use self::added::AddedHeaders;
use self::draft::{DRAFT_POLICY, DRAFT_STATUS, add_draft_fields, get_reset_seconds};
use super::settle::resolve_origin_refund;
use super::state::Context;
use super::{gate, meter, refusal};
use crate::admission::{Refusal, RequestState, Status};
use crate::config::{HeaderStyle, Tier};
use crate::nginx::conf::scope::Scope;
use crate::nginx::sys::accessors::ol_is_from_cache;
use crate::nginx::sys::log::catch_panic;
use crate::nginx::sys::request::{Request, has_header_name};
use crate::nginx::sys::status::ERROR;

const LIMIT: &str = "X-RateLimit-Limit";
const REMAINING: &str = "X-RateLimit-Remaining";
const RESET: &str = "X-RateLimit-Reset";
const TIER: &str = "X-RateLimit-Tier";
const GATE: &str = "X-Origin-Limiter";
const RETRY_AFTER: &str = "Retry-After";
const SHOULD_RETRY: &str = "x-should-retry";

/// Some SDKs sleep for any `Retry-After`, even of weeks, unless [`SHOULD_RETRY`] is false.
const MAX_RETRY_SECONDS: u64 = 120;

/// The last three are those of the draft's earlier versions, which backends still send.
const QUOTA_HEADERS: [&str; 10] = [
    LIMIT,
    REMAINING,
    RESET,
    TIER,
    DRAFT_STATUS,
    DRAFT_POLICY,
    "RateLimit-Partition",
    "RateLimit-Limit",
    "RateLimit-Remaining",
    "RateLimit-Reset",
];

static mut NEXT_FILTER: ngx_http_output_header_filter_pt = None;

/// Call it from `postconfiguration`.
pub fn install() {
    // SAFETY: this is how filters join the chain, on the main thread.
    unsafe {
        NEXT_FILTER = ngx_http_top_header_filter;
        ngx_http_top_header_filter = Some(filter_headers);
    }
}

unsafe extern "C" fn filter_headers(r: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: nginx passes a live request, and `install` has run.
    unsafe {
        let request = Request::from_raw(r);
        let is_proxied = !(*r).upstream.is_null();
        let has_header_style = |context: &Context| context.header_style.get().is_some();
        let needs_edit = is_proxied || Context::find(&request).is_some_and(has_header_style);
        match (
            !needs_edit || try_edit_headers(request, is_proxied),
            NEXT_FILTER,
        ) {
            (true, Some(next_filter)) => next_filter(r),
            _ => ERROR,
        }
    }
}

/// Returns false if an allocation fails.
#[inline(never)]
fn try_edit_headers(request: Request, is_proxied: bool) -> bool {
    catch_panic(true, || {
        if is_proxied {
            edit_proxied_headers(request);
        }
        Context::find(&request)
            .filter(|_| request.is_main())
            .is_none_or(|context| {
                if context.state.borrow().refusal.is_some() {
                    // The client's next request must find the refund, whichever worker it reaches.
                    resolve_origin_refund(request, context);
                }
                add_headers(request, &context.state.borrow(), context.header_style.get()).is_some()
            })
    })
}

#[inline(never)]
fn edit_proxied_headers(request: Request) {
    gate::handle_response_header(request);
    // SAFETY: the request is live.
    if request.is_main() && unsafe { ol_is_from_cache(request.as_ptr()) } {
        // They describe the client whose request filled the cache. Headers that nginx adds itself have hash 1.
        request.remove_headers(|header| {
            header.hash != 1 && (is_quota_header(header) || has_header_name(header, GATE))
        });
    }
}

fn is_quota_header(header: &ngx_table_elt_t) -> bool {
    QUOTA_HEADERS
        .iter()
        .any(|name| has_header_name(header, name))
}

#[inline(always)]
fn add_headers(request: Request, state: &RequestState, style: Option<HeaderStyle>) -> Option<()> {
    let mut headers = AddedHeaders::new(request);
    if let Some(status) = state
        .get_fetch_status()
        .filter(|_| Scope::from_request(request).settings.headers().tier)
    {
        request.remove_headers(|header| has_header_name(header, GATE));
        headers.add_static(GATE, format_fetch_status(status))?;
    }
    let (refusal, style) = (state.refusal, style.unwrap_or(HeaderStyle::OFF));
    let tightest = state
        .find_tightest_quota()
        .filter(|_| style != HeaderStyle::OFF);
    if refusal.is_some() || tightest.is_some() {
        request.remove_headers(|header| {
            is_quota_header(header) || refusal.is_some() && has_header_name(header, RETRY_AFTER)
        });
        if let Some(seconds) = refusal.and_then(|refusal| refusal.retry_after) {
            headers.add_number(RETRY_AFTER, seconds)?;
        }
        if let Some(Refusal { retry_after, .. }) = refusal
            && retry_after.is_none_or(|seconds| seconds > MAX_RETRY_SECONDS)
        {
            headers.add_static(SHOULD_RETRY, "false")?;
        }
        if Scope::from_request(request).has_meter || refusal.is_some() {
            let add_header = |name, value: &[u8]| headers.add(name, &[value]);
            meter::add_api_headers(request, state, tightest.is_some(), add_header)?;
        }
        if let Some(check) = tightest.filter(|_| style.x_ratelimit) {
            headers.add_number(LIMIT, check.decision.limit)?;
            headers.add_number(REMAINING, check.get_remaining())?;
            if let Some(seconds) = get_reset_seconds(check, refusal) {
                headers.add_number(RESET, seconds)?;
            }
        }
        if let Some(draft) = style.draft.filter(|_| tightest.is_some()) {
            add_draft_fields(&mut headers, state, draft)?;
        }
        if style.tier {
            let tier = refusal.map_or(Tier::Origin, |refusal| refusal.tier);
            headers.add_static(TIER, tier.name())?;
        }
    }
    if refusal.is_some() && refusal::get_grpc_content_type(&request).is_some() {
        refusal::GRPC_HEADERS
            .iter()
            .for_each(|name| headers.expose(name));
    }
    headers.finish()
}

fn format_fetch_status(status: Status) -> &'static str {
    match status {
        Status::Passed | Status::DelayedDryRun | Status::RejectedDryRun => "passed",
        Status::Delayed => "delayed",
        Status::Stale => "stale",
        Status::Rejected => "exhausted",
    }
}
