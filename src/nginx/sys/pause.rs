//! Suspends a request between phases without blocking the worker, and detects client disconnects.

use std::task::Waker;

use nginx_sys::*;

use super::request::Request;
use super::status::{AGAIN, INTERNAL_SERVER_ERROR, OK};
use super::waker::{self, Wake};
use crate::limiter::Millis;

/// The write handler of a request that waits for its waker. It is a static because it is compared
/// by address, and a function may have several addresses.
static PAUSED_HANDLER: ngx_http_event_handler_pt = Some(handle_write_while_paused);

/// Suspends `request` and returns the phase handler's code. The handler reruns after `delay` ms.
pub fn suspend_for(request: Request, delay: Millis) -> ngx_int_t {
    let code = suspend_request(request, Some(resume_if_delay_elapsed));
    if code == AGAIN {
        // SAFETY: a live request's connection has a write event.
        unsafe {
            let write = (*request.connection()).write;
            (*write).set_delayed(1);
            ngx_add_timer(write, delay as ngx_msec_t);
        }
    }
    code
}

/// Suspends `request` and returns the phase handler's code. The handler reruns when the waker from
/// [`create_resume_waker`] is woken.
pub fn suspend_until_woken(request: Request) -> ngx_int_t {
    suspend_request(request, PAUSED_HANDLER)
}

/// # Safety
///
/// The waker must not be woken after `request` is freed.
#[inline]
pub unsafe fn create_resume_waker(request: Request) -> Waker {
    // SAFETY: the caller guarantees that the request outlives every wakeup.
    unsafe { waker::create_waker::<ResumeWaker>(request.as_ptr()) }
}

fn suspend_request(request: Request, on_write: ngx_http_event_handler_pt) -> ngx_int_t {
    // SAFETY: a live request's connection has a read event.
    unsafe {
        let (r, read) = (request.as_ptr(), (*request.connection()).read);
        // An edge-triggered event does not fire again for a client that has already disconnected.
        if (*read).ready() != 0 {
            ngx_post_event(read, &raw mut ngx_posted_events);
        } else if ngx_handle_read_event(read, 0) != OK {
            return INTERNAL_SERVER_ERROR;
        }
        (*r).read_event_handler = Some(ngx_http_test_reading);
        (*r).write_event_handler = on_write;
    }
    AGAIN
}

struct ResumeWaker;

impl Wake for ResumeWaker {
    type Target = ngx_http_request_t;

    unsafe fn wake(r: *mut ngx_http_request_t) {
        // SAFETY: the request is live, and its connection outlives `resume_request`.
        unsafe {
            // A request that is being closed has another handler.
            if (*r).write_event_handler.map(|f| f as usize) == PAUSED_HANDLER.map(|f| f as usize) {
                let connection = (*r).connection;
                (*(*(*connection).log).data.cast::<ngx_http_log_ctx_t>()).current_request = r;
                resume_request(r);
                ngx_http_run_posted_requests(connection);
            }
        }
    }
}

unsafe extern "C" fn handle_write_while_paused(r: *mut ngx_http_request_t) {
    // SAFETY: nginx passes a live request.
    unsafe {
        if ngx_handle_write_event((*(*r).connection).write, 0) != OK {
            ngx_http_finalize_request(r, INTERNAL_SERVER_ERROR);
        }
    }
}

unsafe extern "C" fn resume_if_delay_elapsed(r: *mut ngx_http_request_t) {
    // SAFETY: nginx passes a live request, and clears `delayed` when the timer fires.
    unsafe {
        if (*(*(*r).connection).write).delayed() != 0 {
            handle_write_while_paused(r)
        } else {
            resume_request(r)
        }
    }
}

unsafe fn resume_request(r: *mut ngx_http_request_t) {
    // SAFETY: the caller passes a live request.
    unsafe {
        if ngx_handle_read_event((*(*r).connection).read, 0) != OK {
            return ngx_http_finalize_request(r, INTERNAL_SERVER_ERROR);
        }
        (*r).read_event_handler = Some(ngx_http_block_reading);
        (*r).write_event_handler = Some(ngx_http_core_run_phases);
        ngx_http_core_run_phases(r);
    }
}
