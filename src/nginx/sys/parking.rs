//! Suspends ("parks") a request between the cache lookup and the upstream connect. All code that
//! depends on the control flow of `ngx_http_upstream.c` is in this module.
//!
//! The balancer's `get` returns a placeholder connection without a socket, whose connect never
//! completes. Resuming fails that connect: nginx calls `free`, then calls `get` again or serves the
//! stale cache entry.

use std::ffi::c_void;
use std::ptr::{NonNull, null_mut};

use nginx_sys::*;

use super::accessors::{ol_clean_up_upstream, ol_force_stale_response};
use super::process;
use super::request::Request;
use super::status::AGAIN;
use super::timer::set_timer;
use crate::limiter::Millis;

/// The settings that `resume` overrides temporarily to force a retry under any configuration.
#[derive(Clone, Copy)]
struct RetrySettings {
    next_upstream: ngx_uint_t,
    tries: ngx_uint_t,
    start_time: ngx_msec_t,
}

/// The state of a parked request. Zero-initialized, except for the fields that `ParkedRequest::new` sets.
#[repr(C)]
struct ParkedState {
    /// Must be the first field: an event's `data` points both to this struct and to the connection
    /// that nginx's debug log expects.
    placeholder: ngx_connection_t,
    read: ngx_event_t,
    write: ngx_event_t,
    wakeup_event: ngx_event_t,
    /// Has log level 0, which suppresses the error line for the failed connect.
    null_log: ngx_log_t,
    address: sockaddr,
    dummy_upstream_state: ngx_http_upstream_state_t,
    request: *mut ngx_http_request_t,
    owner: *const c_void,
    parked_at: Millis,
    is_detached: bool,
    client_handler: ngx_http_event_handler_pt,
    is_resuming: bool,
    retry_settings: RetrySettings,
}

/// A handle to a parked request. Its state is allocated in the request's pool.
#[derive(Clone, Copy)]
pub struct ParkedRequest(NonNull<ParkedState>);

impl ParkedRequest {
    /// Parks `request` from the balancer's `get`, which must then return [`Self::GET_PEER_CODE`].
    /// `on_wakeup` runs after control returns to the event loop. Returns `None` if allocation
    /// fails.
    pub fn new(
        request: Request,
        owner: *const c_void,
        on_wakeup: ngx_event_handler_pt,
    ) -> Option<Self> {
        // SAFETY: the request is live and in `get`, so it has an upstream. The state is zeroed.
        unsafe {
            let parked = Self(NonNull::new(
                ngx_pcalloc(request.pool(), size_of::<ParkedState>()).cast(),
            )?);
            let (parked_state, u) = (parked.0.as_ptr(), (*request.as_ptr()).upstream);
            ((*parked_state).request, (*parked_state).owner) = (request.as_ptr(), owner);
            (*parked_state).parked_at = process::now();
            (*parked_state).placeholder.fd = -1;
            (*parked_state).placeholder.read = &raw mut (*parked_state).read;
            (*parked_state).placeholder.write = &raw mut (*parked_state).write;
            for event in [
                &raw mut (*parked_state).read,
                &raw mut (*parked_state).write,
                &raw mut (*parked_state).wakeup_event,
            ] {
                (*event).data = parked_state.cast();
                (*event).log = request.log().as_ptr();
            }
            (*parked_state).write.set_write(1);
            (*parked_state).wakeup_event.handler = on_wakeup;

            (*u).peer.connection = &raw mut (*parked_state).placeholder;
            // nginx calls `free` only for a peer with an address.
            (*u).peer.sockaddr = &raw mut (*parked_state).address;
            (*u).peer.name = &raw mut (*(*u).upstream).host;
            parked.wake();
            Some(parked)
        }
    }

    pub const GET_PEER_CODE: ngx_int_t = AGAIN;

    /// Handles `wakeup_event`, and returns the parked request and its `owner`. The first call
    /// detaches the request from nginx, and replaces its read handler with `on_client_event`.
    ///
    /// # Safety
    ///
    /// `wakeup_event` is the argument that nginx passed to `on_wakeup`.
    pub unsafe fn handle_wakeup_event(
        wakeup_event: *mut ngx_event_t,
        on_client_event: ngx_http_event_handler_pt,
    ) -> (Self, *const c_void) {
        // SAFETY: the event's `data` is its `ParkedState`, and the event is cancelled before its
        // request is freed.
        unsafe {
            let parked_state = (*wakeup_event).data.cast::<ParkedState>();
            let r = (*parked_state).request;
            (*(*(*(*r).connection).log).data.cast::<ngx_http_log_ctx_t>()).current_request = r;
            if !std::mem::replace(&mut (*parked_state).is_detached, true) {
                set_timer(&raw mut (*parked_state).write, None);
                // With a null `peer.connection`, nginx stops a cacheable fetch when the client
                // disconnects.
                (*(*r).upstream).peer.connection = null_mut();
                (*parked_state).client_handler =
                    std::mem::replace(&mut (*r).read_event_handler, on_client_event);
            }
            (
                Self(NonNull::new_unchecked(parked_state)),
                (*parked_state).owner,
            )
        }
    }

    /// Returns the read handler that `on_client_event` replaced.
    pub fn original_read_handler(self) -> ngx_http_event_handler_pt {
        // SAFETY: the state lives as long as the request.
        unsafe { (*self.0.as_ptr()).client_handler }
    }

    /// Posts the wakeup event, to run after the current event.
    pub fn wake(self) {
        // SAFETY: `unpark` cancels the wakeup event before the state is freed.
        unsafe {
            ngx_post_event(
                &raw mut (*self.0.as_ptr()).wakeup_event,
                &raw mut ngx_posted_events,
            )
        }
    }

    /// Schedules the wakeup event for `deadline`. The timer also delays a graceful worker shutdown.
    pub fn wake_at(self, deadline: Millis) {
        // SAFETY: `unpark` cancels the wakeup event before the state is freed.
        unsafe { set_timer(&raw mut (*self.0.as_ptr()).wakeup_event, Some(deadline)) }
    }

    /// Whether [`Self::resume`] is in progress.
    pub fn is_resuming(self) -> bool {
        // SAFETY: the state lives as long as the request.
        unsafe { (*self.0.as_ptr()).is_resuming }
    }

    /// Makes nginx call `free` and then `get`, which must call [`Self::restore_retry_settings`].
    ///
    /// # Safety
    ///
    /// The request is detached and its client is connected. It may be freed on return.
    pub unsafe fn resume(self) {
        // SAFETY: the request is live until `fail_connect`.
        unsafe {
            let parked_state = self.0.as_ptr();
            let u = (*(*parked_state).request).upstream;
            let parked_duration = (process::now() - (*parked_state).parked_at) as ngx_msec_t;
            (*parked_state).is_resuming = true;
            (*parked_state).retry_settings = RetrySettings {
                next_upstream: (*(*u).conf).next_upstream,
                tries: (*u).peer.tries,
                start_time: (*u).peer.start_time + parked_duration,
            };
            (*(*u).conf).next_upstream |= NGX_HTTP_UPSTREAM_FT_ERROR as ngx_uint_t;
            ((*u).peer.tries, (*u).peer.start_time) = (1, ngx_current_msec);
            self.fail_connect();
        }
    }

    /// Restores the `RetrySettings` that [`Self::resume`] overrode.
    pub fn restore_retry_settings(self) {
        // SAFETY: the request is live, and in `get`.
        unsafe {
            let (u, saved) = (
                (*(*self.0.as_ptr()).request).upstream,
                (*self.0.as_ptr()).retry_settings,
            );
            (*(*u).conf).next_upstream = saved.next_upstream;
            ((*u).peer.tries, (*u).peer.start_time) = (saved.tries, saved.start_time);
        }
    }

    /// # Safety
    ///
    /// The request is detached and has a stale cache entry. It may be freed on return.
    pub unsafe fn serve_stale(self) {
        // SAFETY: the caller guarantees a detached request with a stale cache entry.
        unsafe {
            ol_force_stale_response((*self.0.as_ptr()).request);
            self.fail_connect();
        }
    }

    /// Cleans up the upstream, then finalizes the request with the code that `respond` returns.
    ///
    /// # Safety
    ///
    /// The request may be freed on return.
    pub unsafe fn finalize_request(self, respond: impl FnOnce() -> ngx_int_t) {
        // SAFETY: the request is live until it is finalized, and the connection struct outlives it.
        unsafe {
            let r = (*self.0.as_ptr()).request;
            let connection = (*r).connection;
            ol_clean_up_upstream(r);
            ngx_http_finalize_request(r, respond());
            ngx_http_run_posted_requests(connection);
        }
    }

    /// Replaces the balancer's `free` for a parked request, whether it resumes or terminates.
    pub fn unpark(self) {
        // SAFETY: the request is live, and nginx has pushed a state for the placeholder.
        unsafe {
            let parked_state = self.0.as_ptr();
            let (r, wakeup_event) = (
                (*parked_state).request,
                &raw mut (*parked_state).wakeup_event,
            );
            set_timer(&raw mut (*parked_state).write, None);
            set_timer(wakeup_event, None);
            if (*wakeup_event).posted() != 0 {
                ngx_delete_posted_event(wakeup_event);
            }
            if (*parked_state).is_detached {
                (*r).read_event_handler = (*parked_state).client_handler;
            }
            if !(*parked_state).placeholder.pool.is_null() {
                ngx_destroy_pool((*parked_state).placeholder.pool);
            }
            (*(*r).upstream).peer.connection = null_mut();

            // Parking is not an upstream attempt, so remove its entry from the `$upstream_*`
            // variables.
            (*(*r).upstream).state = &raw mut (*parked_state).dummy_upstream_state;
            (*(*r).upstream_states).nelts -= 1;
            if (*(*r).upstream_states).nelts == 0 && !(*parked_state).is_resuming {
                (*r).upstream_states = null_mut();
            }
        }
    }

    /// Runs nginx's connect handler, whose `getsockopt` fails because the placeholder has no
    /// socket.
    unsafe fn fail_connect(self) {
        // SAFETY: the request is live, and nginx has set its handler on the write event.
        unsafe {
            let parked_state = self.0.as_ptr();
            (*(*(*parked_state).request).upstream).peer.connection =
                &raw mut (*parked_state).placeholder;
            (*parked_state).placeholder.log = &raw mut (*parked_state).null_log;
            if let Some(on_connected) = (*parked_state).write.handler {
                on_connected(&raw mut (*parked_state).write);
            }
        }
    }
}
