//! The filters that scan the bodies. A response reaches them after the copy filter and before `gzip`.

use std::cell::RefCell;
use std::ops::Range;

use nginx_sys::*;

use super::state::Metering;
use crate::meter::Segment;
use crate::nginx::sys::log::catch_panic;
use crate::nginx::sys::output::{
    ol_end_upstream_response, ol_has_buffered_output, ol_prepare_response_stream,
    ol_require_response_in_memory,
};
use crate::nginx::sys::request::Request;
use crate::nginx::sys::status::{ERROR, OK};

const STREAM_TYPES: [&[u8]; 2] = [b"text/event-stream", b"application/x-ndjson"];

static mut NEXT_REQUEST_FILTER: ngx_http_request_body_filter_pt = None;
static mut NEXT_HEADER_FILTER: ngx_http_output_header_filter_pt = None;
static mut NEXT_BODY_FILTER: ngx_http_output_body_filter_pt = None;

/// For `postconfiguration`, if any limit has `meter=`.
pub fn install_filters() {
    // SAFETY: this is how filters join the chains, on the main thread.
    unsafe {
        NEXT_REQUEST_FILTER =
            (&raw mut ngx_http_top_request_body_filter).replace(Some(filter_request_body));
        NEXT_HEADER_FILTER = (&raw mut ngx_http_top_header_filter).replace(Some(filter_header));
        NEXT_BODY_FILTER = (&raw mut ngx_http_top_body_filter).replace(Some(filter_body));
    }
}

/// # Safety
///
/// `buffer` is live, and its bytes are in memory and are not changed while the result is used.
#[inline]
unsafe fn get_bytes<'b>(buffer: *const ngx_buf_t) -> &'b [u8] {
    // SAFETY: the caller guarantees it. An empty buffer may have null pointers.
    unsafe {
        match (*buffer).last.addr() - (*buffer).pos.addr() {
            0 => &[],
            length => std::slice::from_raw_parts((*buffer).pos, length),
        }
    }
}

unsafe extern "C" fn filter_request_body(
    r: *mut ngx_http_request_t,
    input: *mut ngx_chain_t,
) -> ngx_int_t {
    // SAFETY: nginx passes a live request and buffers in memory, and `install_filters` has run.
    unsafe {
        if let Some(metering) = Metering::find(&Request::from_raw(r))
            && let Some(scanner) = &mut metering.borrow_mut().upload
        {
            let links = std::iter::successors(input.as_ref(), |link| link.next.as_ref());
            catch_panic((), || {
                links.for_each(|link| scanner.scan(get_bytes(link.buf)))
            });
        }
        NEXT_REQUEST_FILTER.map_or(ERROR, |next_filter| next_filter(r, input))
    }
}

unsafe extern "C" fn filter_header(r: *mut ngx_http_request_t) -> ngx_int_t {
    // SAFETY: nginx passes a live request, and `install_filters` has run.
    unsafe {
        let request = Request::from_raw(r);
        if let Some(metering) = Metering::find(&request) {
            catch_panic((), || start_response(request, &mut metering.borrow_mut()));
        }
        NEXT_HEADER_FILTER.map_or(ERROR, |next_filter| next_filter(r))
    }
}

fn start_response(request: Request, metering: &mut Metering) {
    if !metering.is_active {
        return;
    }
    // SAFETY: the request is live, and its `Content-Encoding` is null or one of its headers.
    let (headers, encoding) = unsafe {
        let headers = &(*request.as_ptr()).headers_out;
        (headers, headers.content_encoding.as_ref())
    };
    let is_compressed = encoding.is_some_and(|header| {
        !header.value.is_empty() && !header.value.as_bytes().eq_ignore_ascii_case(b"identity")
    });
    let exchange = &mut metering.exchange;
    // SAFETY: the request is live.
    exchange.set_received_length(unsafe { (*request.as_ptr()).request_length } as u64);
    exchange.start_response(headers.status as u16, is_compressed, metering.hides_usage);
    let content_type = headers.content_type.as_bytes();
    let is_stream = exchange.request.is_stream
        || STREAM_TYPES
            .iter()
            .any(|name| content_type.starts_with(name));
    if exchange.get_filter().is_some() {
        // SAFETY: the request is live, and its header has not been sent.
        unsafe {
            ol_require_response_in_memory(request.as_ptr());
            if is_stream {
                ol_prepare_response_stream(request.as_ptr());
            }
        }
    } else if is_compressed && exchange.is_successful() && exchange.request.reservation.input > 0 {
        let message = format_args!(
            "origin_limit cannot read the usage of a compressed response, so its reservation is charged"
        );
        request.log().write(NGX_LOG_WARN, message);
    }
}

unsafe extern "C" fn filter_body(r: *mut ngx_http_request_t, input: *mut ngx_chain_t) -> ngx_int_t {
    // SAFETY: nginx passes a live request and its output, and `install_filters` has run.
    unsafe {
        let (request, Some(next_filter)) = (Request::from_raw(r), NEXT_BODY_FILTER) else {
            return ERROR;
        };
        let is_scanned =
            |metering: &&RefCell<Metering>| metering.borrow_mut().exchange.get_filter().is_some();
        let Some(metering) = Metering::find(&request).filter(is_scanned) else {
            return next_filter(r, input);
        };
        let output = catch_panic(None, || {
            let metering = &mut *metering.borrow_mut();
            let mut links = std::iter::successors(input.as_ref(), |link| link.next.as_ref());
            links.try_for_each(|link| filter_buffer(request, metering, link.buf))?;
            Some(metering.output.take_pending())
        });
        let Some(output) = output else {
            return ERROR;
        };
        let has_work = !output.is_null() || input.is_null() || ol_has_buffered_output(r);
        let code = if has_work { next_filter(r, output) } else { OK };
        metering.borrow_mut().output.recycle(output);
        code
    }
}

/// Appends the client's part of `buffer` to the output. Returns `None` if allocation fails.
///
/// # Safety
///
/// `buffer` is an input buffer of the current filter call.
#[inline]
unsafe fn filter_buffer(
    request: Request,
    metering: &mut Metering,
    buffer: *mut ngx_buf_t,
) -> Option<()> {
    let Metering {
        exchange,
        charges,
        output,
        ..
    } = metering;
    let filter = exchange.get_filter()?;
    // SAFETY: the caller passes a live buffer. The copy filter has read it into memory.
    unsafe {
        let (chunk, is_last) = (get_bytes(buffer), (*buffer).last_buf() != 0);
        if chunk.is_empty() && !is_last {
            return output.push_input(buffer);
        }
        // The last range is output as `buffer` itself, which keeps nginx's flow control. Earlier
        // ranges are copied. Only an error event can follow it.
        let (mut last_range, mut trailer) = (None::<Range<usize>>, Vec::new());
        let mut result = Some(());
        let mut append_segment = |segment: Segment| match (segment, &last_range) {
            (Segment::Inserted(bytes), None) => result = result.and(output.push_copy(bytes)),
            (Segment::Inserted(bytes), Some(_)) => trailer.extend_from_slice(bytes),
            (Segment::Input(range), _) => {
                if let Some(earlier_range) = last_range.replace(range) {
                    result = result.and(output.push_copy(&chunk[earlier_range]));
                }
            }
        };
        filter.process(
            chunk,
            |usage| charges.extend(usage, request),
            &mut append_segment,
        );
        if is_last {
            filter.finish(&mut append_segment);
        }
        result?;
        if filter.is_cut() {
            ol_end_upstream_response(request.as_ptr());
        } else if last_range == Some(0..chunk.len()) {
            return output.push_input(buffer);
        }
        (*buffer).set_last_buf(0);
        match last_range {
            Some(range) => output.push_input_range(buffer, range)?,
            None => ((*buffer).pos, (*buffer).file_pos) = ((*buffer).last, (*buffer).file_last),
        }
        output.push_copy(&trailer)?;
        match is_last {
            true => output.push_end()?,
            false => output.request_flush(),
        }
    }
    Some(())
}
