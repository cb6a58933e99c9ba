//! Asynchronous responses of content handlers that may wait for a Redis reply.

use std::task::{Poll, Waker};

use nginx_sys::{ngx_http_run_posted_requests, ngx_int_t};

use crate::admission::{Check, Operation};
use crate::nginx::runtime::{OwnedAdmission, Worker};
use crate::nginx::sys::log::catch_panic;
use crate::nginx::sys::request::Request;
use crate::nginx::sys::status::INTERNAL_SERVER_ERROR;
use crate::nginx::sys::waker::{Wake, create_waker};

type PollResponse = Box<dyn FnMut(&Waker) -> Poll<ngx_int_t>>;

/// Stored in the pool of `request`, and dropped with it.
struct PendingResponse {
    request: Request,
    poll_response: PollResponse,
}

/// Calls `poll_response` until it has sent the response, and returns the code to finalize `request`
/// with. Dropping `poll_response` must cancel its wake-up. If the result is `Pending`, `request` is
/// finalized later, and the caller must hold a reference to it until then.
pub fn respond_when_ready(
    request: Request,
    poll_response: impl FnMut(&Waker) -> Poll<ngx_int_t> + 'static,
) -> Poll<ngx_int_t> {
    let poll_response = Box::new(poll_response);
    match request.store_in_pool(PendingResponse {
        request,
        poll_response,
    }) {
        // SAFETY: `pending_response` was just stored in the pool of the live request.
        Some(pending_response) => unsafe { poll_pending_response(pending_response) },
        None => Poll::Ready(INTERNAL_SERVER_ERROR),
    }
}

/// Runs [`Operation::Peek`] on `checks`, then calls `send_response`. The return value is that of
/// [`respond_when_ready`].
pub fn respond_after_peek(
    request: Request,
    checks: Vec<Check>,
    send_response: fn(Request, &[Check]) -> ngx_int_t,
) -> Poll<ngx_int_t> {
    let mut admission = OwnedAdmission::default();
    admission.start(Operation::Peek, checks, &Worker);
    respond_when_ready(request, move |waker| {
        let poll_result = admission.poll(waker, &Worker);
        poll_result.map(|()| send_response(request, admission.last_transaction()))
    })
}

/// # Safety
///
/// `pending_response.request` is live, and no other reference to `pending_response` exists.
unsafe fn poll_pending_response(pending_response: *mut PendingResponse) -> Poll<ngx_int_t> {
    // SAFETY: guaranteed by the caller. The waker is not called after `pending_response` is
    // dropped.
    let (waker, pending_response) = unsafe {
        (
            create_waker::<FinalizeWaker>(pending_response),
            &mut *pending_response,
        )
    };
    (pending_response.poll_response)(&waker)
}

struct FinalizeWaker;

impl Wake for FinalizeWaker {
    type Target = PendingResponse;

    unsafe fn wake(pending_response: *mut PendingResponse) {
        // SAFETY: `request` is live until it is finalized, and the memory of `connection` outlives
        // it.
        unsafe {
            let (request, connection) = (
                (*pending_response).request,
                (*pending_response).request.connection(),
            );
            if let Poll::Ready(code) = catch_panic(Poll::Ready(INTERNAL_SERVER_ERROR), || {
                poll_pending_response(pending_response)
            }) {
                request.finalize(code);
                ngx_http_run_posted_requests(connection);
            }
        }
    }
}
