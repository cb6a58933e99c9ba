//! Suspends a stream session between phases without blocking the worker.
//!
//! A suspended TCP session is not read, so a client that has half-closed its connection is served.

use std::ffi::c_void;
use std::task::Waker;

use nginx_sys::*;

use super::client::Client;
use super::log::catch_panic;
use super::request::to_ngx_str;
use super::status::{AGAIN, INTERNAL_SERVER_ERROR, OK};
use super::stream::{STREAM_OK, Session, ol_stream_run_phases};
use super::timer::set_timer;
use super::waker::{self, Wake};
use crate::limiter::Millis;

/// The limits on the datagrams that one suspended UDP session queues. Further ones are dropped.
const MAX_QUEUED_DATAGRAMS: usize = 256;
const MAX_QUEUED_BYTES: usize = 64 << 10;

unsafe extern "C" {
    fn ol_udp_get_datagram(connection: *mut ngx_connection_t) -> ngx_str_t;
    fn ol_udp_resume_and_replay(
        connection: *mut ngx_connection_t,
        resume: unsafe extern "C" fn(*mut c_void),
        session: *mut c_void,
        datagrams: *const ngx_str_t,
        datagram_count: usize,
    );
}

/// The `data` of a suspended session's connection, which is otherwise the session.
struct Suspension {
    session: Session,
    read_handler: ngx_event_handler_pt,
    write_handler: ngx_event_handler_pt,
    datagrams: Vec<Vec<u8>>,
}

/// Suspends `session` and returns the phase handler's code. The handler reruns at `deadline`, or
/// without one when the waker from [`create_resume_waker`] is woken.
pub fn suspend(session: Session, deadline: Option<Millis>) -> ngx_int_t {
    // SAFETY: a live session's connection has a pool, a read event and a write event.
    unsafe {
        let (read, write) = ((*session.connection()).read, (*session.connection()).write);
        let suspension = Suspension {
            session,
            read_handler: (*read).handler,
            write_handler: (*write).handler,
            datagrams: Vec::new(),
        };
        let Some(suspension) = super::pool::store_in_pool(session.pool(), suspension) else {
            return INTERNAL_SERVER_ERROR;
        };
        (*session.connection()).data = suspension.cast();
        (*read).handler = Some(handle_read);
        (*write).handler = Some(handle_write);
        set_timer(write, deadline);
    }
    AGAIN
}

/// # Safety
///
/// The waker is woken only while `session` is live and suspended.
#[inline]
pub unsafe fn create_resume_waker(session: &Session) -> Waker {
    // SAFETY: the caller guarantees that the session, and so its connection, outlives the wakeup.
    unsafe { waker::create_waker::<ResumeWaker>(session.connection()) }
}

struct ResumeWaker;

impl Wake for ResumeWaker {
    type Target = ngx_connection_t;

    unsafe fn wake(connection: *mut ngx_connection_t) {
        // SAFETY: the connection is live. nginx removes a posted event when it closes it.
        unsafe { ngx_post_event((*connection).write, &raw mut ngx_posted_events) }
    }
}

/// # Safety
///
/// `event` belongs to a suspended session.
unsafe fn get_suspension<'a>(event: *mut ngx_event_t) -> (Session, &'a mut Suspension) {
    // SAFETY: an event's data is its connection.
    let suspension: &mut Suspension =
        unsafe { &mut *(*(*event).data.cast::<ngx_connection_t>()).data.cast() };
    (suspension.session, suspension)
}

/// # Safety
///
/// `session` is suspended, and is not used afterwards.
unsafe fn finalize(session: Session, status: ngx_int_t) {
    // SAFETY: guaranteed by the caller.
    unsafe {
        (*session.connection()).data = session.as_ptr();
        session.finalize(status);
    }
}

unsafe extern "C" fn handle_read(event: *mut ngx_event_t) {
    // SAFETY: this is the handler of a suspended session, which is not used after `finalize`.
    catch_panic((), || unsafe {
        let (session, suspension) = get_suspension(event);
        let datagram = ol_udp_get_datagram(session.connection());
        if (*session.connection()).close() != 0 {
            // `worker_shutdown_timeout` has expired.
            finalize(session, STREAM_OK);
        } else if !datagram.data.is_null() {
            let queue = &mut suspension.datagrams;
            let queued_bytes = queue.iter().map(Vec::len).sum::<usize>();
            if queue.len() < MAX_QUEUED_DATAGRAMS && queued_bytes + datagram.len <= MAX_QUEUED_BYTES
            {
                queue.push(datagram.as_bytes().to_vec());
            }
        } else if ngx_handle_read_event(event, 0) != OK {
            finalize(session, INTERNAL_SERVER_ERROR);
        }
    });
}

unsafe extern "C" fn handle_write(event: *mut ngx_event_t) {
    // SAFETY: this is the handler of a suspended session, which is not used after it resumes.
    catch_panic((), || unsafe {
        let (session, suspension) = get_suspension(event);
        if (*event).timer_set() != 0 {
            if ngx_handle_write_event(event, 0) != OK {
                finalize(session, INTERNAL_SERVER_ERROR);
            }
            return;
        }
        let connection = session.connection();
        (*event).set_timedout(0);
        (*event).handler = suspension.write_handler;
        (*(*connection).read).handler = suspension.read_handler;
        (*connection).data = session.as_ptr();
        let queue = std::mem::take(&mut suspension.datagrams);
        if queue.is_empty() {
            return ol_stream_run_phases(session.as_ptr());
        }
        let datagrams = Vec::from_iter(queue.iter().map(|datagram| to_ngx_str(datagram)));
        let (first, count) = (datagrams.as_ptr(), datagrams.len());
        ol_udp_resume_and_replay(
            connection,
            ol_stream_run_phases,
            session.as_ptr(),
            first,
            count,
        );
    });
}
