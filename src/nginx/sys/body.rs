//! Reads and edits the request body before the content phase, in memory or in a temporary file.

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::os::fd::FromRawFd;
use std::os::unix::fs::FileExt;
use std::ptr::NonNull;

use nginx_sys::*;

use super::request::{Request, to_ngx_str};
use super::status::DONE;

unsafe extern "C" {
    fn ol_has_unread_body(r: *mut ngx_http_request_t) -> bool;
    fn ol_is_body_streamed(r: *mut ngx_http_request_t) -> bool;
}

/// The size of one read from a temporary file.
const FILE_CHUNK_SIZE: usize = 32 * 1024;

/// Whether the main request has a body that nothing has started to read.
pub fn is_unread(request: Request) -> bool {
    // SAFETY: the request is live.
    unsafe { ol_has_unread_body(request.as_ptr()) }
}

/// Whether [`for_each_chunk`] would see the whole body.
pub fn is_available(request: Request) -> bool {
    // SAFETY: the request is live.
    !is_unread(request) && !unsafe { ol_is_body_streamed(request.as_ptr()) }
}

/// Reads the body, and then runs the current phase handler again. Returns that handler's result.
///
/// # Safety
///
/// The request may be freed, so it is not used afterwards.
pub unsafe fn read_and_resume(request: Request) -> ngx_int_t {
    unsafe extern "C" fn resume_phases(r: *mut ngx_http_request_t) {
        // SAFETY: nginx passes a live request.
        unsafe {
            (*r).write_event_handler = Some(ngx_http_core_run_phases);
            ngx_http_core_run_phases(r);
        }
    }
    // SAFETY: the request is live. Reading increments its reference count unless it fails.
    unsafe {
        let code = ngx_http_read_client_request_body(request.as_ptr(), Some(resume_phases));
        if code >= NGX_HTTP_SPECIAL_RESPONSE as ngx_int_t {
            return code;
        }
        request.finalize(DONE);
    }
    DONE
}

fn iter_links(request: Request) -> impl Iterator<Item = NonNull<ngx_chain_t>> {
    // SAFETY: the request is live, and its body is null or has a valid chain.
    unsafe {
        let body = (*request.as_ptr()).request_body.as_ref();
        let first = body.and_then(|body| NonNull::new(body.bufs));
        std::iter::successors(first, |link| NonNull::new(link.as_ref().next))
    }
}

/// The content of one buffer.
enum Content<'b> {
    Memory(&'b mut [u8]),
    File(ManuallyDrop<File>, Range<u64>),
}

impl Content<'_> {
    fn len(&self) -> usize {
        match self {
            Self::Memory(bytes) => bytes.len(),
            Self::File(_, range) => (range.end - range.start) as usize,
        }
    }
}

/// # Safety
///
/// `buffer` belongs to a live request's body, and its bytes are not aliased.
unsafe fn get_content<'b>(buffer: *mut ngx_buf_t) -> io::Result<Content<'b>> {
    // SAFETY: a buffer's pointers delimit its bytes, and its file is open unless `fd` is -1.
    unsafe {
        let buffer = &*buffer;
        if buffer.in_file() == 0 {
            let length = buffer.last.addr() - buffer.pos.addr();
            let start = NonNull::new(buffer.pos).unwrap_or(NonNull::dangling());
            return Ok(Content::Memory(
                NonNull::slice_from_raw_parts(start, length).as_mut(),
            ));
        }
        // nginx closes the file when the backend's response starts.
        match (*buffer.file).fd {
            -1 => Err(io::ErrorKind::NotFound.into()),
            fd => Ok(Content::File(
                ManuallyDrop::new(File::from_raw_fd(fd)),
                buffer.file_pos as u64..buffer.file_last as u64,
            )),
        }
    }
}

/// Passes the body to `visit` in order. A request without a body has no chunks.
pub fn for_each_chunk(request: Request, mut visit: impl FnMut(&[u8])) -> io::Result<()> {
    for link in iter_links(request) {
        // SAFETY: the link is part of the request's body, which nginx does not use meanwhile.
        match unsafe { get_content(link.as_ref().buf)? } {
            Content::Memory(bytes) => visit(bytes),
            Content::File(file, mut range) => {
                let mut chunk = [0; FILE_CHUNK_SIZE];
                while !range.is_empty() {
                    let length = FILE_CHUNK_SIZE.min((range.end - range.start) as usize);
                    file.read_exact_at(&mut chunk[..length], range.start)?;
                    visit(&chunk[..length]);
                    range.start += length as u64;
                }
            }
        }
    }
    Ok(())
}

/// Reads a body that [`is_available`] from its start, without consuming it.
pub struct BodyReader<'r> {
    link: Option<NonNull<ngx_chain_t>>,
    /// The number of bytes that have been read from the buffer of `link`.
    offset: usize,
    request: PhantomData<&'r Request>,
}

impl<'r> BodyReader<'r> {
    pub fn new(request: &'r Request) -> Self {
        Self {
            link: iter_links(*request).next(),
            offset: 0,
            request: PhantomData,
        }
    }
}

impl io::Read for BodyReader<'_> {
    fn read(&mut self, destination: &mut [u8]) -> io::Result<usize> {
        while let Some(link) = self.link.filter(|_| !destination.is_empty()) {
            // SAFETY: the link is part of the request's body, which nginx does not use meanwhile.
            let (content, next) = unsafe { (get_content(link.as_ref().buf)?, link.as_ref().next) };
            let length = destination.len().min(content.len() - self.offset);
            if length == 0 {
                (self.link, self.offset) = (NonNull::new(next), 0);
                continue;
            }
            let (destination, offset) = (&mut destination[..length], self.offset);
            match content {
                Content::Memory(bytes) => destination.copy_from_slice(&bytes[offset..][..length]),
                Content::File(file, range) => {
                    file.read_exact_at(destination, range.start + offset as u64)?
                }
            }
            self.offset += length;
            return Ok(length);
        }
        Ok(0)
    }
}

/// Replaces `removed_length` bytes at `offset` with `text`, which is at least as long. At least one
/// byte of the body must follow them.
///
/// They are overwritten in place, and only the rest of `text` is inserted, because an upstream
/// retry assumes that the body's file buffers are contiguous.
pub fn replace_range(
    request: Request,
    offset: u64,
    removed_length: usize,
    text: &'static [u8],
) -> io::Result<()> {
    let (mut overwriting, inserted) = text.split_at(removed_length);
    // It is relative to the start of the current buffer.
    let mut offset = offset as usize;
    for link in iter_links(request) {
        // SAFETY: the link is part of the request's body, which nginx does not use meanwhile.
        let content = unsafe { get_content(link.as_ref().buf)? };
        let length = content.len();
        if offset < length {
            let part;
            (part, overwriting) = overwriting.split_at(overwriting.len().min(length - offset));
            match content {
                Content::Memory(bytes) => bytes[offset..][..part.len()].copy_from_slice(part),
                Content::File(file, range) => {
                    file.write_all_at(part, range.start + offset as u64)?
                }
            }
            offset += part.len();
        }
        if offset < length {
            // SAFETY: as above, and `offset` is within the link's buffer.
            let result = unsafe { insert_bytes(request, link.as_ptr(), offset, inserted) };
            return result.ok_or(io::ErrorKind::OutOfMemory.into());
        }
        offset -= length;
    }
    Err(io::ErrorKind::UnexpectedEof.into())
}

/// Splits the buffer of `link` before `index`, and inserts `bytes` there.
unsafe fn insert_bytes(
    request: Request,
    link: *mut ngx_chain_t,
    index: usize,
    bytes: &'static [u8],
) -> Option<()> {
    if bytes.is_empty() {
        return Some(());
    }
    // SAFETY: the caller passes a link of the live request's body.
    unsafe {
        let (head, headers) = (&mut *(*link).buf, &mut (*request.as_ptr()).headers_in);
        let content_length = headers.content_length_n + bytes.len() as i64;
        let length_text = request.concat_in_pool(&[content_length.to_string().as_bytes()])?;
        let mut tail = *head;
        if head.in_file() == 0 {
            tail.pos = tail.pos.add(index);
            tail.start = tail.pos;
        } else {
            tail.file_pos += index as i64;
        }
        let tail_link = allocate_link(request, tail, (*link).next)?;
        let inserted_link = allocate_link(request, wrap_bytes(bytes), tail_link)?;
        if index == 0 {
            *link = *inserted_link;
        } else {
            (head.last, head.file_last, (*link).next) = (tail.pos, tail.file_pos, inserted_link);
            head.set_last_buf(0);
        }
        headers.content_length_n = content_length;
        if let Some(header) = headers.content_length.as_mut() {
            header.value = to_ngx_str(length_text);
        }
    }
    Some(())
}

/// Returns a read-only buffer for `bytes`, which must outlive nginx's use of it.
fn wrap_bytes(bytes: &[u8]) -> ngx_buf_t {
    let range = bytes.as_ptr_range();
    let (start, end) = (range.start.cast_mut(), range.end.cast_mut());
    // SAFETY: a zeroed buffer is empty.
    let mut buffer: ngx_buf_t = unsafe { std::mem::zeroed() };
    (buffer.start, buffer.pos, buffer.last, buffer.end) = (start, start, end, end);
    buffer.set_memory(1);
    buffer
}

fn allocate_link(
    request: Request,
    buffer: ngx_buf_t,
    next: *mut ngx_chain_t,
) -> Option<*mut ngx_chain_t> {
    // SAFETY: the pool is live, and returns null or aligned memory of the requested size.
    unsafe {
        let memory: *mut c_void = ngx_palloc(request.pool(), size_of::<ngx_buf_t>());
        let (buf, link) = (
            memory.cast::<ngx_buf_t>(),
            ngx_alloc_chain_link(request.pool()),
        );
        if buf.is_null() || link.is_null() {
            return None;
        }
        buf.write(buffer);
        link.write(ngx_chain_t { buf, next });
        Some(link)
    }
}
