//! Measures buffer chains, and sends an exact number of their bytes.

use std::iter::successors;

use nginx_sys::*;

/// # Safety
///
/// `chain` is null or a valid chain, for as long as the iterator is used.
unsafe fn iter_buffers(chain: *mut ngx_chain_t) -> impl Iterator<Item = *mut ngx_buf_t> {
    // SAFETY: the caller guarantees it.
    unsafe { successors(chain.as_ref(), |link| link.next.as_ref()).map(|link| link.buf) }
}

fn is_in_memory(buffer: &ngx_buf_t) -> bool {
    buffer.temporary() | buffer.memory() | buffer.mmap() != 0
}

/// nginx's `ngx_buf_size`.
fn get_size(buffer: &ngx_buf_t) -> u64 {
    match is_in_memory(buffer) {
        true => (buffer.last.addr() - buffer.pos.addr()) as u64,
        false => (buffer.file_last - buffer.file_pos) as u64,
    }
}

/// # Safety
///
/// `chain` is null or a valid chain.
#[inline]
pub unsafe fn count_bytes(chain: *mut ngx_chain_t) -> u64 {
    // SAFETY: the caller guarantees it.
    unsafe { iter_buffers(chain).map(|buffer| get_size(&*buffer)).sum() }
}

/// Calls `send`, which passes `limit` to a socket's `send_chain`.
///
/// nginx rounds a limit within a file up to a page boundary, unless the buffer ends before that
/// boundary. A page can be many seconds of a flow's share, so the buffer is shortened during the
/// call. It keeps one byte beyond `limit`, so that nginx does not remove it from the chain.
///
/// # Safety
///
/// `chain` is a valid chain, and `send` keeps no copy of its buffers.
pub unsafe fn send_exactly<T>(chain: *mut ngx_chain_t, limit: u64, send: impl FnOnce() -> T) -> T {
    // SAFETY: the caller guarantees it. `ngx_pagesize` is constant.
    unsafe {
        let mut offset = limit;
        let is_last = |&buffer: &*mut ngx_buf_t| {
            let rest = offset.checked_sub(get_size(&*buffer));
            rest.map(|rest| offset = rest).is_none()
        };
        let last_buffer = iter_buffers(chain).find(is_last);
        let Some(buffer) = last_buffer.filter(|&buffer| !is_in_memory(&*buffer)) else {
            return send();
        };
        let (file_last, end) = (
            (*buffer).file_last,
            (*buffer).file_pos + offset as off_t + 1,
        );
        if end % ngx_pagesize as off_t != 0 {
            (*buffer).file_last = end;
        }
        let result = send();
        (*buffer).file_last = file_last;
        result
    }
}
