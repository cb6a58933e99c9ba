//! The per-request state of an upstream that has a gate.

use std::cell::Cell;
use std::ffi::c_void;
use std::mem::offset_of;
use std::time::SystemTime;

use nginx_sys::*;

use super::client::GateClient;
use crate::admission::gate::GrpcStatus;
use crate::config::LoadFormat;
use crate::limiter::Millis;
use crate::limiter::adaptive::FetchResult;
use crate::limiter::backoff::parse_retry_after;
use crate::nginx::runtime::step_adaptive_limits;
use crate::nginx::sys::log::catch_panic;
use crate::nginx::sys::parking::ParkedRequest;
use crate::nginx::sys::process;
use crate::nginx::sys::request::{has_header_name, iter_headers};

/// Identifies a pool cleanup entry as a [`Peer`]. A static has a unique address; a function may
/// not.
static CLEANUP_HANDLER: ngx_pool_cleanup_pt = Some(drop_peer);

/// The balancer's original callbacks, which the gate's hooks replace.
#[derive(Clone, Copy)]
pub struct Balancer {
    pub get: ngx_event_get_peer_pt,
    pub free: ngx_event_free_peer_pt,
}

/// The part of the current attempt's response that is not yet reported to the adaptive limits and
/// the back-off.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReportState {
    AwaitingHeader,
    /// The header was reported as a success, which a `grpc-status` trailer can override.
    AwaitingTrailers,
    Done,
}

/// The state that the gate's hooks share, stored in the request's pool.
pub struct Peer {
    pub client: GateClient,
    pub upstream: *mut ngx_http_upstream_t,
    /// `None` until the first fetch is admitted.
    pub balancer: Cell<Option<Balancer>>,
    pub reinit_request: Option<unsafe extern "C" fn(*mut ngx_http_request_t) -> ngx_int_t>,
    pub finalize_request: Option<unsafe extern "C" fn(*mut ngx_http_request_t, ngx_int_t)>,
    /// Set by `free_peer`, and consumed by the next `get_peer`.
    pub resuming_request: Cell<Option<ParkedRequest>>,
    pub report_state: Cell<ReportState>,
}

impl Peer {
    /// Moves `self` into its request's pool. Returns `None` if the allocation fails.
    pub fn store_in_pool(self) -> Option<()> {
        // SAFETY: the pool belongs to the live request, and `cleanup.data` is a new allocation of
        // the size of `Self`.
        unsafe {
            let cleanup =
                ngx_pool_cleanup_add(self.client.request.pool(), size_of::<Self>()).as_mut()?;
            cleanup.data.cast::<Self>().write(self);
            cleanup.handler = CLEANUP_HANDLER;
        }
        Some(())
    }

    /// # Safety
    ///
    /// `upstream` belongs to a live request, and the result is not used after that request is
    /// freed.
    pub unsafe fn find<'r>(upstream: *mut ngx_http_upstream_t) -> Option<&'r Self> {
        // SAFETY: `writer.pool` is the request's pool, whose cleanup entries form a linked list.
        unsafe {
            let mut cleanup = (*upstream).writer.pool.as_ref()?.cleanup;
            while let Some(entry) = cleanup.as_ref() {
                let peer = entry.data.cast::<Self>();
                let is_peer = entry.handler.map(|handler| handler as usize)
                    == CLEANUP_HANDLER.map(|handler| handler as usize);
                if is_peer && (*peer).upstream == upstream {
                    return Some(&*peer);
                }
                cleanup = entry.next;
            }
            None
        }
    }

    /// # Safety
    ///
    /// The requirements of [`Self::find`] apply to the upstream that contains `peer_connection`.
    pub unsafe fn from_connection<'r>(
        peer_connection: *mut ngx_peer_connection_t,
    ) -> Option<&'r Self> {
        // SAFETY: guaranteed by the caller.
        unsafe {
            Self::find(
                peer_connection
                    .byte_sub(offset_of!(ngx_http_upstream_t, peer))
                    .cast(),
            )
        }
    }

    /// Reports the current attempt to the adaptive limits and the back-off, once: when its response
    /// header arrives, or when it ends without one. `has_failed` is `None` while the attempt is in
    /// progress, and otherwise whether the backend caused it to end.
    pub fn report_attempt(&self, has_failed: Option<bool>) {
        if self.report_state.get() != ReportState::AwaitingHeader {
            return;
        }
        // SAFETY: the request is live, and `state` is non-null during an attempt.
        let (upstream, header_time) =
            unsafe { (&*self.upstream, (*(*self.upstream).state).header_time) };
        let (started_at, has_header) = (
            upstream.start_time as Millis,
            header_time != ngx_msec_t::MAX,
        );
        let (elapsed_ms, is_failure) = match has_failed {
            _ if has_header => (
                header_time as Millis,
                Some(upstream.headers_in.status_n >= 500),
            ),
            Some(has_failed) => (process::now() - started_at, has_failed.then_some(true)),
            None => return,
        };
        let find_response_header = |name: &str| {
            // SAFETY: `headers_in.headers` is initialized if `has_header` is true.
            has_header.then(|| unsafe {
                find_field(&raw mut (*self.upstream).headers_in.headers, name)
            })?
        };
        let grpc_status = GrpcStatus::parse(find_response_header);
        let result = FetchResult {
            started_at,
            elapsed_ms,
            failed: is_failure.map(|is_failure| is_failure || grpc_status.is_failure),
        };
        self.report_state.set(match result.failed {
            Some(false) => ReportState::AwaitingTrailers,
            Some(true) | None => ReportState::Done,
        });
        if matches!(upstream.headers_in.status_n, 429 | 503)
            && self.client.upstream.backoff.is_some()
        {
            let parse_backoff_ms =
                |value| parse_retry_after(value, find_response_header("Date"), SystemTime::now());
            if let Some(backoff_ms) = find_response_header("Retry-After").and_then(parse_backoff_ms)
            {
                self.client.start_backoff(backoff_ms);
            }
        }
        if let Some(pushback_ms) = grpc_status.pushback_ms {
            self.client.start_backoff(pushback_ms);
        }
        for adaptive in self.client.upstream.iter_adaptive_limits() {
            let controller = adaptive.controller();
            if controller.record_result(result) {
                step_adaptive_limits();
            }
            let load = adaptive.load_header().and_then(find_response_header);
            if let Some(load) = load.and_then(|load| LoadFormat::Text.parse_load(load)) {
                controller.record_load(load);
            }
        }
    }

    /// Reports the `grpc-status` trailer of a completed attempt.
    pub fn report_trailers(&self) {
        if self.report_state.replace(ReportState::Done) != ReportState::AwaitingTrailers {
            return;
        }
        let upstream = self.upstream;
        // SAFETY: the request is live, and nginx initializes the list together with the headers.
        let (grpc_status, started_at) = unsafe {
            let get_trailer =
                |name: &str| find_field(&raw mut (*upstream).headers_in.trailers, name);
            (
                GrpcStatus::parse(get_trailer),
                (*upstream).start_time as Millis,
            )
        };
        if let Some(pushback_ms) = grpc_status.pushback_ms {
            self.client.start_backoff(pushback_ms);
        }
        for adaptive in self.client.upstream.iter_adaptive_limits() {
            if grpc_status.is_failure && adaptive.controller().record_late_failure(started_at) {
                step_adaptive_limits();
            }
        }
    }
}

/// # Safety
///
/// `fields` is an initialized list of headers or trailers that outlives the result.
unsafe fn find_field<'r>(fields: *mut ngx_list_t, name: &str) -> Option<&'r [u8]> {
    // SAFETY: guaranteed by the caller.
    let field = unsafe { iter_headers(fields) }.find(|field| has_header_name(field, name))?;
    Some(field.value.as_bytes())
}

unsafe extern "C" fn drop_peer(peer: *mut c_void) {
    // SAFETY: nginx runs the cleanup once, with the `Peer` that `store_in_pool` wrote.
    catch_panic((), || unsafe { peer.cast::<Peer>().drop_in_place() });
}
