//! Paces an HTTP/2 request body by holding its buffers until they are paid for. nginx extends the
//! stream's flow control window only once they have been passed on.

use std::ptr::null_mut;
use std::task::Poll;

use nginx_sys::*;

use crate::config::Direction;
use crate::nginx::pacing::{Pacer, count_bytes};
use crate::nginx::sys::log::catch_panic;
use crate::nginx::sys::status::{ERROR, INTERNAL_SERVER_ERROR, OK};

pub static mut NEXT_FILTER: ngx_http_request_body_filter_pt = None;

pub unsafe extern "C" fn filter_request_body(
    r: *mut ngx_http_request_t,
    chain: *mut ngx_chain_t,
) -> ngx_int_t {
    // SAFETY: nginx passes a live request that is reading its body, and `install_filters` has run.
    unsafe {
        let Some(next) = NEXT_FILTER else {
            return ERROR;
        };
        let connection = (*r).connection;
        let Some(pacer) = Pacer::find(connection).filter(|pacer| {
            (*r).http_version == NGX_HTTP_VERSION_20 as usize
                && !pacer.get_lane(Direction::Upload).is_empty()
        }) else {
            return next(r, chain);
        };
        let (lane, held) = (pacer.get_lane(Direction::Upload), &pacer.held_body);
        (*(*r).request_body).set_filter_need_buffering(1);
        lane.bind_event((*connection).read);
        if ngx_chain_add_copy((*r).pool, held.chain.as_ptr(), chain) != OK {
            return INTERNAL_SERVER_ERROR;
        }
        held.uncharged_bytes
            .update(|uncharged_bytes| uncharged_bytes + count_bytes(chain));
        let pay = || {
            while let uncharged_bytes @ 1.. = held.uncharged_bytes.get() {
                let credit = std::task::ready!(lane.poll_credit(uncharged_bytes, false))?;
                lane.spend_credit(credit);
                held.uncharged_bytes.set(uncharged_bytes - credit);
            }
            Poll::Ready(Ok(()))
        };
        match catch_panic(Poll::Ready(Ok(())), pay) {
            Poll::Pending => {
                lane.delay_event();
                OK
            }
            Poll::Ready(Err(crate::admission::pacing::Banned)) => NGX_HTTP_CLOSE as ngx_int_t,
            Poll::Ready(Ok(())) => {
                let paid_chain = held.chain.replace(null_mut());
                let code = next(r, paid_chain);
                free_links((*r).pool, paid_chain);
                code
            }
        }
    }
}

/// nginx's `ngx_free_chain`, for each link of `chain`.
unsafe fn free_links(pool: *mut ngx_pool_t, mut chain: *mut ngx_chain_t) {
    // SAFETY: the links are from `pool`, and nothing else refers to them.
    unsafe {
        while let Some(link) = chain.as_mut() {
            chain = std::mem::replace(&mut link.next, (*pool).chain);
            (*pool).chain = link;
        }
    }
}
