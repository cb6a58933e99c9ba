//! The I/O functions that replace a paced connection's own.

use std::task::Poll;

use nginx_sys::*;

use super::chain::{count_bytes, send_exactly};
use super::lane::Lane;
use super::pacer::{Pacer, UpstreamGetter};
use crate::admission::pacing::Banned;
use crate::config::Direction;
use crate::nginx::sys::log::{Log, catch_panic};
use crate::nginx::sys::status::{AGAIN, ERROR};

/// nginx's `NGX_CHAIN_ERROR`.
const CHAIN_ERROR: *mut ngx_chain_t = std::ptr::without_provenance_mut(usize::MAX);

/// Each method is idempotent, and does nothing if its direction has no flow.
impl Pacer {
    /// Paces both directions of a `stream` session. nginx cannot hold back output on a client's UDP
    /// socket, so those downloads are paced where they are read from the upstream.
    ///
    /// # Safety
    ///
    /// `get_upstream` is valid for the client, whose upstream is closed before the pacer is dropped.
    pub unsafe fn wrap_session(&self, get_upstream: UpstreamGetter) {
        // SAFETY: the client's connection outlives the pacer.
        unsafe {
            self.wrap_recv(self.client(), Direction::Upload);
            let client = &mut *self.client();
            if !is_datagram_socket(client) {
                self.wrap_send_chain();
            } else if !self.get_lane(Direction::Download).is_empty()
                && self.get_upstream.replace(Some(get_upstream)).is_none()
            {
                (self.original.send_chain).set(client.send_chain.replace(send_datagrams));
            }
        }
    }

    /// Paces the current upstream of a UDP session. Returns whether it was not paced before.
    pub fn wrap_datagram_upstream(&self) -> bool {
        // SAFETY: see `wrap_session`.
        unsafe {
            let upstream = self.get_upstream.get().map(|get| get(self.client()));
            let is_new = |upstream: &*mut ngx_connection_t| {
                let lane = self.get_lane(Direction::Download);
                (upstream.as_ref()).is_some_and(|upstream| lane.get_event() != upstream.read)
            };
            let wrap = |upstream| self.wrap_recv(upstream, Direction::Download);
            upstream.filter(is_new).map(wrap).is_some()
        }
    }

    /// Paces the client's `send_chain`.
    pub fn wrap_send_chain(&self) {
        if let Some(client) = self.bind_download(self.original.send_chain.get().is_some()) {
            (self.original.send_chain).set(client.send_chain.replace(send_paced_chain));
        }
    }

    /// Paces the client's `send`, which an upgraded connection uses.
    pub fn wrap_send(&self) {
        if let Some(client) = self.bind_download(self.original.send.get().is_some()) {
            self.original.send.set(client.send.replace(send_paced));
        }
    }

    /// Paces the `recv` of `source`: the client for uploads, or the upstream for UDP downloads.
    ///
    /// # Safety
    ///
    /// `source` is a live connection. An upstream is closed before the pacer is dropped.
    pub unsafe fn wrap_recv(&self, source: *mut ngx_connection_t, direction: Direction) {
        let lane = self.get_lane(direction);
        // SAFETY: the caller guarantees it.
        unsafe {
            if !lane.is_empty() && lane.get_event() != (*source).read {
                lane.bind_event((*source).read);
                self.original.recv[direction as usize].set((*source).recv.replace(recv_paced));
                if source != self.client() {
                    self.register_upstream(source);
                }
            }
        }
    }

    #[expect(clippy::mut_from_ref)]
    fn bind_download(&self, is_wrapped: bool) -> Option<&mut ngx_connection_t> {
        let lane = self.get_lane(Direction::Download);
        // SAFETY: the client's connection outlives the pacer, and the reference is used at once.
        (!is_wrapped && !lane.is_empty()).then(|| unsafe {
            lane.bind_event((*self.client()).write);
            &mut *self.client()
        })
    }
}

/// Returns the number of bytes to transfer now, or else the result for nginx: `AGAIN` or `ERROR`.
#[inline]
fn acquire_credit(lane: &Lane, connection: &ngx_connection_t, demand: u64) -> Result<u64, isize> {
    // nginx discards a client's datagram unless it is read in the event that received it.
    let is_lossy = connection.shared() != 0 && is_datagram_socket(connection);
    match catch_panic(Poll::Ready(Ok(demand)), || {
        lane.poll_credit(demand, is_lossy)
    }) {
        Poll::Ready(Ok(byte_count)) => Ok(byte_count),
        Poll::Ready(Err(Banned)) => {
            let message = format_args!("origin_limit ended a transfer, because its key is banned");
            // SAFETY: a live connection has a log.
            unsafe { Log::from_raw(connection.log) }.write(NGX_LOG_INFO, message);
            Err(ERROR)
        }
        Poll::Pending => {
            if !is_lossy {
                lane.delay_event();
            }
            Err(AGAIN)
        }
    }
}

fn is_datagram_socket(connection: &ngx_connection_t) -> bool {
    connection.type_ == nix::libc::SOCK_DGRAM
}

/// Charges `sent_bytes`. If they used up the `credit`, the write event is posted for the
/// `unsent_bytes`, because the socket is still writable and reports no event itself.
#[inline]
unsafe fn complete_send(lane: &Lane, credit: u64, sent_bytes: u64, unsent_bytes: u64) {
    catch_panic((), || {
        lane.spend_credit(sent_bytes);
        if unsent_bytes > 0
            && sent_bytes >= credit
            && lane.poll_credit(unsent_bytes, false).is_ready()
        {
            // SAFETY: the caller has just written to the lane's connection.
            unsafe { ngx_post_event(lane.get_event(), &raw mut ngx_posted_next_events) };
        }
    });
}

unsafe extern "C" fn send_paced_chain(
    connection: *mut ngx_connection_t,
    chain: *mut ngx_chain_t,
    limit: off_t,
) -> *mut ngx_chain_t {
    // SAFETY: nginx passes a live connection and a valid chain.
    unsafe {
        let Some(pacer) = Pacer::find(connection) else {
            return CHAIN_ERROR;
        };
        let lane = pacer.get_lane(Direction::Download);
        let send_chain = pacer.original.send_chain.get().expect("it was replaced");
        let total_bytes = count_bytes(chain);
        let demand = match limit {
            _ if total_bytes == 0 => return send_chain(connection, chain, limit),
            0 => total_bytes,
            _ => total_bytes.min(limit as u64),
        };
        let credit = match acquire_credit(lane, &*connection, demand) {
            Ok(credit) => credit,
            Err(AGAIN) => return chain,
            Err(_) => return CHAIN_ERROR,
        };
        // A thread may be sending the file, and its result must fit the buffer's real bounds.
        let is_resumed = lane.retry_length.take() > 0;
        let send = || send_chain(connection, chain, credit as off_t);
        let rest = if credit == demand {
            send_chain(connection, chain, limit)
        } else if is_resumed || (*connection).need_last_buf() != 0 {
            // An HTTP/2 stream copies its buffers' bounds, and applies a limit exactly.
            send()
        } else {
            send_exactly(chain, credit, send)
        };
        if rest != CHAIN_ERROR {
            let sent_bytes = total_bytes.saturating_sub(count_bytes(rest));
            lane.retry_length.set(credit.saturating_sub(sent_bytes));
            complete_send(lane, credit, sent_bytes, demand.saturating_sub(sent_bytes));
        }
        rest
    }
}

/// Sends without a delay. It finds an upstream that nginx has connected to in the meantime.
unsafe extern "C" fn send_datagrams(
    connection: *mut ngx_connection_t,
    chain: *mut ngx_chain_t,
    limit: off_t,
) -> *mut ngx_chain_t {
    // SAFETY: nginx passes a live connection and a valid chain.
    unsafe {
        let Some(pacer) = Pacer::find(connection) else {
            return CHAIN_ERROR;
        };
        if pacer.wrap_datagram_upstream() {
            let lane = pacer.get_lane(Direction::Download);
            catch_panic((), || lane.spend_credit(count_bytes(chain)));
        }
        (pacer.original.send_chain.get()).expect("it was replaced")(connection, chain, limit)
    }
}

unsafe extern "C" fn send_paced(
    connection: *mut ngx_connection_t,
    buffer: *mut u_char,
    size: usize,
) -> isize {
    // SAFETY: nginx passes a live connection and `size` bytes.
    unsafe {
        let Some(pacer) = Pacer::find(connection) else {
            return ERROR;
        };
        let lane = pacer.get_lane(Direction::Download);
        let send = pacer.original.send.get().expect("it was replaced");
        let credit = match acquire_credit(lane, &*connection, size as u64) {
            Ok(credit) => credit,
            Err(code) => return code,
        };
        // OpenSSL requires that an incomplete write is repeated with at least its original length.
        let length = credit.max(lane.retry_length.take().min(size as u64));
        let result = send(connection, buffer, length as usize);
        match u64::try_from(result) {
            Ok(sent_bytes) => complete_send(lane, credit, sent_bytes, size as u64 - sent_bytes),
            Err(_) => lane.retry_length.set(length),
        }
        result
    }
}

unsafe extern "C" fn recv_paced(
    connection: *mut ngx_connection_t,
    buffer: *mut u_char,
    size: usize,
) -> isize {
    // SAFETY: nginx passes a live connection and room for `size` bytes.
    unsafe {
        let Some(pacer) = Pacer::find_by_source(connection) else {
            return ERROR;
        };
        let direction = match connection == pacer.client() {
            true => Direction::Upload,
            false => Direction::Download,
        };
        let lane = pacer.get_lane(direction);
        let recv = (pacer.original.recv[direction as usize].get()).expect("it was replaced");
        // A datagram is read whole, and its size is known only then.
        let is_datagram = is_datagram_socket(&*connection);
        let demand = if is_datagram { 1 } else { size as u64 };
        let length = match acquire_credit(lane, &*connection, demand) {
            Ok(_) if is_datagram => size,
            Ok(credit) => credit as usize,
            Err(code) if is_datagram => return code,
            Err(code) => {
                // nginx retries the read of a request body for as long as the event is ready.
                (*(*connection).read).set_ready(0);
                return code;
            }
        };
        let result = recv(connection, buffer, length);
        catch_panic((), || lane.spend_credit(result.try_into().unwrap_or(0)));
        result
    }
}
