//! Reads the body of a request to the API.

use nginx_sys::*;

use crate::api::{HttpError, MAX_BODY_BYTES};
use crate::nginx::sys::request::Request;
use crate::nginx::sys::status::DONE;

/// Starts reading the body, and returns the content handler's result.
pub fn start_reading_body(
    request: Request,
    on_body: ngx_http_client_body_handler_pt,
) -> Result<ngx_int_t, HttpError> {
    // SAFETY: the request is live.
    match usize::try_from(unsafe { (*request.as_ptr()).headers_in.content_length_n }) {
        Err(_) => return Err(HttpError::new(411, "send Content-Length")),
        Ok(length) if length > MAX_BODY_BYTES => {
            return Err(HttpError::new(413, "the body is over 32 KiB"));
        }
        Ok(_) => {}
    }
    // SAFETY: the request is live. It may be finalized inside, and is not used afterwards.
    let code = unsafe { ngx_http_read_client_request_body(request.as_ptr(), on_body) };
    Ok(if code >= NGX_HTTP_SPECIAL_RESPONSE as ngx_int_t {
        code
    } else {
        DONE
    })
}

/// For `on_body`. The body is in a file if nginx has read it before it chose the location, as with
/// `client_body_early_read`.
pub fn collect_bytes(request: Request) -> Result<Vec<u8>, HttpError> {
    let mut bytes = Vec::new();
    // SAFETY: the request is live and its body has been read. A buffer in a file has `pos == last`.
    unsafe {
        let first = (*request.as_ptr())
            .request_body
            .as_ref()
            .and_then(|body| body.bufs.as_ref());
        for link in std::iter::successors(first, |link| link.next.as_ref()) {
            let buffer = &*link.buf;
            if buffer.last > buffer.pos {
                let length = buffer.last.offset_from_unsigned(buffer.pos);
                bytes.extend_from_slice(std::slice::from_raw_parts(buffer.pos, length));
            } else if !buffer.file.is_null() {
                let (start, length) = (bytes.len(), (buffer.file_last - buffer.file_pos) as usize);
                bytes.resize(start + length, 0);
                let target = bytes[start..].as_mut_ptr();
                if ngx_read_file(buffer.file, target, length, buffer.file_pos) != length as isize {
                    return Err(HttpError::new(
                        500,
                        "the body's temporary file could not be read",
                    ));
                }
            }
        }
    }
    Ok(bytes)
}
