//! Builds the output of a body filter that removes or inserts bytes.

use std::ops::Range;
use std::ptr::null_mut;

use nginx_sys::*;

use super::request::Request;

unsafe extern "C" {
    pub fn ol_detach_accept_encoding(r: *mut ngx_http_request_t) -> ngx_int_t;
    pub fn ol_require_response_in_memory(r: *mut ngx_http_request_t);
    pub fn ol_prepare_response_stream(r: *mut ngx_http_request_t);
    pub fn ol_end_upstream_response(r: *mut ngx_http_request_t);
    pub fn ol_has_buffered_output(r: *mut ngx_http_request_t) -> bool;
}

/// Its address marks the buffers that an [`OutputChain`] recycles.
static TAG: u8 = 0;
/// Inserted bytes are copied into buffers of this size.
const BUFFER_SIZE: usize = 512;

/// One request's output chain. Its buffers are recycled, so a long response needs no more memory.
pub struct OutputChain {
    request: Request,
    first: *mut ngx_chain_t,
    last: *mut ngx_chain_t,
    free: *mut ngx_chain_t,
    busy: *mut ngx_chain_t,
}

impl OutputChain {
    pub fn new(request: Request) -> Self {
        Self {
            request,
            first: null_mut(),
            last: null_mut(),
            free: null_mut(),
            busy: null_mut(),
        }
    }

    /// Appends `buffer` itself, so its owner cannot reuse it until all earlier output is sent.
    /// Returns `None` if allocation fails, like the other methods.
    ///
    /// # Safety
    ///
    /// `buffer` is an input buffer of the current filter call.
    #[inline]
    pub unsafe fn push_input(&mut self, buffer: *mut ngx_buf_t) -> Option<()> {
        // SAFETY: the pool is live, and the new link is not aliased.
        unsafe {
            let link = ngx_alloc_chain_link(self.request.pool()).as_mut()?;
            link.buf = buffer;
            self.append_link(link);
        }
        Some(())
    }

    /// Like [`Self::push_input`], for `range` of the buffer's bytes.
    ///
    /// # Safety
    ///
    /// `buffer` is an input buffer of the current filter call, in memory, and contains `range`.
    pub unsafe fn push_input_range(
        &mut self,
        buffer: *mut ngx_buf_t,
        range: Range<usize>,
    ) -> Option<()> {
        // SAFETY: the caller guarantees it.
        unsafe {
            let input = &mut *buffer;
            (input.pos, input.last) = (input.pos.add(range.start), input.pos.add(range.end));
            input.set_in_file(0);
            self.push_input(buffer)
        }
    }

    pub fn push_copy(&mut self, bytes: &[u8]) -> Option<()> {
        for chunk in bytes.chunks(BUFFER_SIZE) {
            // SAFETY: the pool is live, and a free buffer is new or has `BUFFER_SIZE` unused bytes.
            unsafe {
                let link = ngx_chain_get_free_buf(self.request.pool(), &mut self.free).as_mut()?;
                let buffer = &mut *link.buf;
                if buffer.start.is_null() {
                    buffer.start = ngx_pnalloc(self.request.pool(), BUFFER_SIZE).cast();
                    buffer.end = std::ptr::NonNull::new(buffer.start)?
                        .as_ptr()
                        .add(BUFFER_SIZE);
                    buffer.tag = (&raw const TAG).cast_mut().cast();
                    buffer.set_temporary(1);
                }
                (buffer.start).copy_from_nonoverlapping(chunk.as_ptr(), chunk.len());
                (buffer.pos, buffer.last) = (buffer.start, buffer.start.add(chunk.len()));
                buffer.set_flush(0);
                self.append_link(link);
            }
        }
        Some(())
    }

    /// Makes nginx send the output so far without waiting for more.
    pub fn request_flush(&mut self) {
        // SAFETY: `last` is null or a link of the pending output.
        if let Some(link) = unsafe { self.last.as_ref() } {
            // SAFETY: each link has a buffer.
            unsafe { (*link.buf).set_flush(1) };
        }
    }

    /// Appends the marker of the end of the response.
    pub fn push_end(&mut self) -> Option<()> {
        // SAFETY: the pool is live, and a zeroed buffer is empty.
        unsafe {
            let buffer = ngx_pcalloc(self.request.pool(), size_of::<ngx_buf_t>());
            buffer.cast::<ngx_buf_t>().as_mut()?.set_last_buf(1);
            self.push_input(buffer.cast())
        }
    }

    /// Removes the pending output. Pass it to the next filter, and then to [`Self::recycle`].
    #[inline]
    pub fn take_pending(&mut self) -> *mut ngx_chain_t {
        self.last = null_mut();
        std::mem::take(&mut self.first)
    }

    /// # Safety
    ///
    /// `sent` is the result of [`Self::take_pending`].
    #[inline]
    pub unsafe fn recycle(&mut self, mut sent: *mut ngx_chain_t) {
        let (pool, tag) = (self.request.pool(), (&raw const TAG).cast_mut().cast());
        // SAFETY: all three chains have links from this pool.
        unsafe { ngx_chain_update_chains(pool, &mut self.free, &mut self.busy, &mut sent, tag) };
    }

    #[inline]
    fn append_link(&mut self, link: &mut ngx_chain_t) {
        link.next = null_mut();
        // SAFETY: `last` is null or a link of the pending output.
        match unsafe { self.last.as_mut() } {
            Some(last) => last.next = link,
            None => self.first = link,
        }
        self.last = link;
    }
}
