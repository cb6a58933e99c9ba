//! Connects a [`Relay`] and a [`MessageMeter`] to an upgraded connection.
//!
//! It wraps `send` and `recv` of the backend's connection. A paused message stays in nginx's own
//! buffer, and nginx stops reading from the client when that is full.

use std::borrow::Cow;
use std::fmt::Arguments;

use nginx_sys::*;

use crate::admission::{MessageLimit, MessageMeter, Requester, Status};
use crate::limiter::{Millis, SECOND};
use crate::nginx::adapter::log;
use crate::nginx::conf::scope::Scope;
use crate::nginx::http::state::Context;
use crate::nginx::runtime::Worker;
use crate::nginx::sys::accessors::ol_enable_lingering_close;
use crate::nginx::sys::log::catch_panic;
use crate::nginx::sys::process;
use crate::nginx::sys::request::Request;
use crate::nginx::sys::status::{AGAIN, ERROR};
use crate::nginx::sys::timer::set_timer;
use crate::nginx::sys::waker::{Wake, create_waker};
use crate::websocket::{CloseStatus, FrameError, Relay, ServerRead};

/// A paused connection runs at least this often, which restarts `proxy_read_timeout`.
const MAX_PAUSE: Millis = SECOND / 2;

/// After the Close frames, the backend's output is discarded until it closes its connection or one
/// of these limits is reached. Closing earlier would reset the connection, with messages in flight.
const DRAIN_TIMEOUT: Millis = SECOND;
const MAX_DRAINED_BYTES: usize = 1 << 20;

type TransferFunction = unsafe extern "C" fn(*mut ngx_connection_t, *mut u8, usize) -> isize;

/// It is dropped with its request, which may outlive the backend's connection.
#[repr(C)]
struct Tunnel {
    /// A timer or a posted event, which reruns nginx's handlers of the backend's connection.
    event: ngx_event_t,
    request: Request,
    upstream: *mut ngx_http_upstream_t,
    original_send: TransferFunction,
    original_recv: TransferFunction,
    relay: Relay,
    meter: MessageMeter,
    logged_status: Status,
    drain_deadline: Option<Millis>,
    drained_bytes: usize,
}

/// Unlike a [`Request`], it stores nothing per decision to await a response: that has been sent.
struct UpgradedRequest(Request);

impl Requester for UpgradedRequest {
    fn get_label(&self, zone_name: &str) -> Cow<'_, [u8]> {
        self.0.get_label(zone_name)
    }

    fn log_change(&self, message: Arguments) {
        self.0.log_change(message);
    }
}

/// Returns `None` if allocation fails.
///
/// # Safety
///
/// The upstream of `request` has received a 101 response, and has relayed nothing yet.
pub unsafe fn start(request: Request, limits: Vec<MessageLimit>) -> Option<()> {
    // SAFETY: guaranteed by the caller. The tunnel does not move, and outlives the connection.
    unsafe {
        let upstream = (*request.as_ptr()).upstream;
        let connection = (*upstream).peer.connection.as_mut()?;
        let tunnel = request.store_in_pool(Tunnel {
            event: ngx_event_t {
                // nginx's debug log casts it to a connection.
                data: request.connection().cast(),
                handler: Some(handle_event),
                log: request.log().as_ptr(),
                ..std::mem::zeroed()
            },
            request,
            upstream,
            original_send: connection.send?,
            original_recv: connection.recv?,
            relay: Relay::default(),
            meter: MessageMeter::new(limits),
            logged_status: Status::Passed,
            drain_deadline: None,
            drained_bytes: 0,
        })?;
        // An upgraded connection has no input filter, and is never reused.
        (*upstream).input_filter_ctx = tunnel.cast();
        connection.send = Some(send_to_backend);
        connection.recv = Some(receive_from_backend);
        // These arrived together with the response header.
        let buffer = &(*upstream).buffer;
        let bytes =
            std::slice::from_raw_parts(buffer.pos, buffer.last.offset_from_unsigned(buffer.pos));
        let result = (*tunnel).relay.scan_server_bytes(bytes);
        (*tunnel).handle_scan_result("backend", result);
    }
    Some(())
}

/// # Safety
///
/// `connection` was wrapped by [`start`], and no other reference to its tunnel is in use.
#[inline]
unsafe fn get_tunnel<'a>(connection: *mut ngx_connection_t) -> &'a mut Tunnel {
    // SAFETY: the data of a backend's connection is its request.
    unsafe {
        let upstream = (*(*connection).data.cast::<ngx_http_request_t>()).upstream;
        &mut *(*upstream).input_filter_ctx.cast()
    }
}

unsafe extern "C" fn send_to_backend(
    connection: *mut ngx_connection_t,
    buffer: *mut u8,
    size: usize,
) -> isize {
    // SAFETY: nginx passes the wrapped connection, and all unsent bytes of the client.
    catch_panic(ERROR, || unsafe {
        let tunnel = get_tunnel(connection);
        tunnel.approve_bytes(std::slice::from_raw_parts(buffer, size));
        let mut result = AGAIN;
        if let length @ 1.. = tunnel.relay.approved_length() {
            result = (tunnel.original_send)(connection, buffer, length);
            tunnel.relay.record_sent_bytes(result.max(0) as usize);
        }
        if result != ERROR && tunnel.is_closing_backend() {
            tunnel.send_close_frame(connection);
            tunnel.post_event();
            // The rest is discarded.
            return size as isize;
        }
        result
    })
}

unsafe extern "C" fn receive_from_backend(
    connection: *mut ngx_connection_t,
    buffer: *mut u8,
    size: usize,
) -> isize {
    // SAFETY: nginx passes the wrapped connection, and `size` writable bytes.
    catch_panic(ERROR, || unsafe {
        let tunnel = get_tunnel(connection);
        tunnel.enforce_bans();
        if tunnel.is_closing_backend() {
            // It may be uninitialized, and the relay takes a slice.
            buffer.write_bytes(0, size);
            tunnel.send_close_frame(connection);
        }
        let max_length = match tunnel.is_closing_backend() {
            false => size,
            true => match tunnel
                .relay
                .plan_server_read(std::slice::from_raw_parts_mut(buffer, size))
            {
                ServerRead::Forward(max_length) => max_length,
                ServerRead::Injected(length) => return length as isize,
                ServerRead::EndOfStream => return tunnel.drain_backend(connection, buffer, size),
            },
        };
        let result = (tunnel.original_recv)(connection, buffer, max_length);
        if result > 0 {
            let bytes = std::slice::from_raw_parts(buffer, result as usize);
            let scan_result = tunnel.relay.scan_server_bytes(bytes);
            tunnel.handle_scan_result("backend", scan_result);
            // The Close frame may be next, even if the backend sends nothing more.
            if tunnel.is_closing_backend() {
                (*(*connection).read).set_ready(1);
            }
        }
        result
    })
}

unsafe extern "C" fn handle_event(event: *mut ngx_event_t) {
    // SAFETY: the event is the first field of a live tunnel. nginx's handlers may free the tunnel,
    // so nothing is used after they are called.
    unsafe {
        let tunnel = &*event.cast::<Tunnel>();
        let Some(connection) = (*tunnel.upstream).peer.connection.as_ref() else {
            return;
        };
        let backend_event = match tunnel.is_closing_backend() {
            true => {
                (*connection.read).set_ready(1);
                connection.read
            }
            false => connection.write,
        };
        ngx_post_event(backend_event, &raw mut ngx_posted_events);
    }
}

impl Tunnel {
    /// Whether the connection is closing, and the backend has got all admitted messages.
    #[inline]
    fn is_closing_backend(&self) -> bool {
        self.relay.is_closing() && self.relay.approved_length() == 0
    }

    #[inline]
    fn approve_bytes(&mut self, unsent_bytes: &[u8]) {
        self.enforce_bans();
        // SAFETY: `drop` finishes the meter, which then calls no waker.
        let waker = unsafe { create_waker::<Self>(&raw const self.event) };
        let (meter, request) = (&mut self.meter, &UpgradedRequest(self.request));
        let admit = |message_count| meter.admit(message_count, &waker, request, &Worker);
        let result = self.relay.approve_client_bytes(unsent_bytes, admit);
        self.handle_scan_result("client", result);
        self.apply_outcome();
        if let Some(resume_time) = self
            .meter
            .get_resume_time()
            .filter(|_| !self.relay.is_closing())
        {
            self.set_deadline(resume_time.min(process::now() + MAX_PAUSE));
        }
    }

    #[inline]
    fn enforce_bans(&mut self) {
        (self.meter).enforce_bans(&UpgradedRequest(self.request), &Worker);
        self.apply_outcome();
    }

    /// Logs each new status once, and closes the connection after a rejection.
    #[inline]
    fn apply_outcome(&mut self) {
        if let Some(outcome) = self
            .meter
            .outcome()
            .filter(|outcome| outcome.status > self.logged_status)
        {
            self.logged_status = outcome.status;
            let settings = &Scope::from_request(self.request).settings;
            log::log_message_outcome(self.request, outcome, settings);
            if let Some(context) = Context::find_or_create(&self.request) {
                context.state.borrow_mut().add_fetch_outcome(*outcome, 0);
            }
        }
        if self.meter.is_rejected() {
            self.relay.close(CloseStatus::PolicyViolation);
        }
    }

    #[inline]
    fn handle_scan_result(&mut self, sender: &str, result: Result<(), FrameError>) {
        if let Err(error) = result {
            let message =
                format_args!("closing WebSocket, the {sender} sent a malformed frame: {error}");
            self.request.log().write(NGX_LOG_INFO, message);
            self.post_event();
        }
    }

    /// Sends the Close frame once, unless the socket's buffer is full.
    ///
    /// # Safety
    ///
    /// `connection` is the backend's.
    unsafe fn send_close_frame(&mut self, connection: *mut ngx_connection_t) {
        // SAFETY: the request and the connection are live.
        unsafe {
            // Closing with unread input would reset the client's connection, before its Close frame.
            ol_enable_lingering_close(self.request.as_ptr());
            if let Some(mut frame) = self.relay.take_close_frame_for_server() {
                (self.original_send)(connection, frame.as_mut_ptr(), frame.len());
            }
        }
    }

    /// Discards the backend's output, and returns the result for nginx's `recv` call.
    ///
    /// # Safety
    ///
    /// `connection` is the backend's, and `buffer` has `size` writable bytes.
    unsafe fn drain_backend(
        &mut self,
        connection: *mut ngx_connection_t,
        buffer: *mut u8,
        size: usize,
    ) -> isize {
        let deadline = *self
            .drain_deadline
            .get_or_insert(process::now() + DRAIN_TIMEOUT);
        // SAFETY: guaranteed by the caller.
        unsafe {
            while process::now() < deadline && self.drained_bytes < MAX_DRAINED_BYTES {
                match (self.original_recv)(connection, buffer, size) {
                    AGAIN => {
                        self.set_deadline(deadline);
                        return AGAIN;
                    }
                    length @ 1.. => self.drained_bytes += length as usize,
                    _ => break,
                }
            }
            (*(*connection).read).set_ready(0);
            (*(*connection).read).set_eof(1);
        }
        0
    }

    fn set_deadline(&mut self, deadline: Millis) {
        // SAFETY: the event has a handler, and `drop` cancels its timer.
        unsafe { set_timer(&raw mut self.event, Some(deadline)) }
    }

    fn post_event(&mut self) {
        // SAFETY: the event has a handler, and `drop` removes it from the queue.
        unsafe { ngx_post_event(&raw mut self.event, &raw mut ngx_posted_events) }
    }
}

impl Wake for Tunnel {
    type Target = ngx_event_t;

    unsafe fn wake(event: *mut ngx_event_t) {
        // SAFETY: the event's tunnel is live.
        unsafe { ngx_post_event(event, &raw mut ngx_posted_events) }
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        self.meter.finish(&Worker);
        // SAFETY: the event is initialized.
        unsafe {
            set_timer(&raw mut self.event, None);
            if self.event.posted() != 0 {
                ngx_delete_posted_event(&raw mut self.event);
            }
        }
    }
}
