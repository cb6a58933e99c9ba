//! A handle to an nginx request.

use core::fmt::NumBuffer;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};

use nginx_sys::*;

use super::accessors::ol_get_variable;
use super::client::{Client, VariableHandler};
use super::log::Log;
use super::parser::{ConfigFailure, Parser};
use super::pool;
use super::process::module_index;
use super::status::INTERNAL_SERVER_ERROR;
use super::value::ComplexValue;

/// nginx's function that runs the handlers of one kind of phase.
type PhaseChecker =
    unsafe extern "C" fn(*mut ngx_http_request_t, *mut ngx_http_phase_handler_t) -> ngx_int_t;

/// A request that nginx has not freed. Finalizing it may free it, which invalidates all copies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Request(NonNull<ngx_http_request_t>);

impl Request {
    /// # Safety
    ///
    /// `r` is a live request for as long as the result, or anything borrowed from it, is used.
    #[inline]
    pub unsafe fn from_raw(r: *mut ngx_http_request_t) -> Self {
        // SAFETY: a live request is not null.
        Self(unsafe { NonNull::new_unchecked(r) })
    }

    #[inline]
    pub fn as_ptr(self) -> *mut ngx_http_request_t {
        self.0.as_ptr()
    }

    #[inline]
    pub fn main(self) -> Self {
        // SAFETY: the main request outlives its subrequests.
        unsafe { Self::from_raw((*self.as_ptr()).main) }
    }

    #[inline]
    pub fn is_main(self) -> bool {
        self.main() == self
    }

    /// Returns the pointer value of a subrequest as its ID, or `None` for the main request.
    #[inline]
    pub fn subrequest_id(self) -> Option<usize> {
        (!self.is_main()).then_some(self.as_ptr() as usize)
    }

    #[inline]
    pub fn connection(self) -> *mut ngx_connection_t {
        // SAFETY: the request is live.
        unsafe { (*self.as_ptr()).connection }
    }

    #[inline]
    pub fn pool(self) -> *mut ngx_pool_t {
        // SAFETY: the request is live.
        unsafe { (*self.as_ptr()).pool }
    }

    pub fn log(self) -> Log {
        Client::log(&self)
    }

    /// Returns this module's configuration for the request's current location.
    #[inline]
    pub fn location_conf(self) -> *mut c_void {
        // SAFETY: the array has an element at every HTTP module's index.
        unsafe { *(*self.as_ptr()).loc_conf.add(module_index()) }
    }

    pub fn server_conf(self) -> *mut c_void {
        // SAFETY: the array has an element at every HTTP module's index.
        unsafe { *(*self.as_ptr()).srv_conf.add(module_index()) }
    }

    /// Returns this module's element of `r->ctx`. An internal redirect clears it.
    #[inline]
    pub fn module_context(self) -> *mut *mut c_void {
        // SAFETY: the array has an element at every HTTP module's index.
        unsafe { (*self.as_ptr()).ctx.add(module_index()) }
    }

    /// Returns the method as an nginx constant, such as `NGX_HTTP_GET`.
    pub fn method(self) -> u32 {
        // SAFETY: the request is live.
        unsafe { (*self.as_ptr()).method as u32 }
    }

    /// The names and values of the request's headers.
    #[inline]
    pub fn headers(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        // SAFETY: a header list is initialized or zeroed, and its strings live as long as the
        // request.
        let headers = unsafe { iter_headers(&raw mut (*self.as_ptr()).headers_in.headers) };
        headers.map(|header| (header.key.as_bytes(), header.value.as_bytes()))
    }

    #[inline]
    pub fn find_header(&self, name: &str) -> Option<&[u8]> {
        let mut headers = self.headers();
        let (_, value) =
            headers.find(|(header_name, _)| header_name.eq_ignore_ascii_case(name.as_bytes()))?;
        Some(value)
    }

    /// Whether the request's current phase handler is run by `checker`.
    pub fn is_in_phase(self, checker: PhaseChecker) -> bool {
        // SAFETY: the request is live, and `phase_handler` is an index into the phase handlers.
        unsafe {
            let r = &*self.as_ptr();
            let core = *r.main_conf.add(ngx_http_core_module.ctx_index);
            let phase_handlers = (*core.cast::<ngx_http_core_main_conf_t>())
                .phase_engine
                .handlers;
            let current_checker = (*phase_handlers.offset(r.phase_handler)).checker;
            current_checker
                .is_some_and(|current_checker| std::ptr::fn_addr_eq(current_checker, checker))
        }
    }

    /// Whether any backend has received bytes of this request. `upstream_states` has the tries that
    /// have ended. It persists across internal redirects, and includes upstreams without a gate.
    pub fn has_sent_to_upstream(&self) -> bool {
        // SAFETY: the request is live. Each pointer is null or valid, and the array has this type.
        unsafe {
            let request = &*self.as_ptr();
            let open_connection =
                (request.upstream.as_ref()).and_then(|upstream| upstream.peer.connection.as_ref());
            let ended_tries = (request.upstream_states.as_ref()).map_or(&[][..], |states| {
                states.as_slice::<ngx_http_upstream_state_t>()
            });
            open_connection.is_some_and(|connection| connection.sent > 0)
                || ended_tries.iter().any(|state| state.bytes_sent > 0)
        }
    }

    /// Returns the core module's configuration for the current location.
    pub fn core_location_conf(&self) -> &ngx_http_core_loc_conf_t {
        // SAFETY: the request is live, and every location has this configuration.
        unsafe {
            &*(*(*self.as_ptr())
                .loc_conf
                .add(ngx_http_core_module.ctx_index))
            .cast()
        }
    }

    /// Concatenates `parts` in the request's pool. Returns `None` if allocation fails.
    #[inline]
    pub fn concat_in_pool(&self, parts: &[&[u8]]) -> Option<&[u8]> {
        Client::concat_in_pool(self, parts)
    }

    /// Boxes `value`, to be dropped with the request. Returns `None` if allocation fails.
    pub fn store_in_pool<T>(self, value: T) -> Option<*mut T> {
        // SAFETY: the pool is the live request's.
        unsafe { pool::store_in_pool(self.pool(), value) }
    }

    /// Whether `r->variables` is allocated. It is null in the fake request of a Lua timer.
    #[inline]
    pub fn has_variables(self) -> bool {
        // SAFETY: the request is live.
        unsafe { !(*self.as_ptr()).variables.is_null() }
    }

    /// Adds the response header `name`, whose value is `parts` concatenated. Returns `None` if
    /// allocation fails.
    pub fn add_header(self, name: &'static str, parts: &[&[u8]]) -> Option<()> {
        self.push_header(name, to_ngx_str(self.concat_in_pool(parts)?))
    }

    /// Like [`Self::add_header`], without copying `value`.
    #[inline]
    pub fn add_static_header(self, name: &'static str, value: &'static str) -> Option<()> {
        self.push_header(name, to_ngx_str(value.as_bytes()))
    }

    /// Formats `number` directly in the request's pool. Returns `None` if the allocation fails.
    #[inline]
    pub fn format_number(&self, number: u64) -> Option<&[u8]> {
        const { assert!(align_of::<NumBuffer<u64>>() <= align_of::<usize>()) };
        // SAFETY: the pool is live, and returns aligned memory that lives as long as the request.
        let buffer = unsafe {
            let buffer = ngx_palloc(self.pool(), size_of::<NumBuffer<u64>>());
            buffer.cast::<MaybeUninit<NumBuffer<u64>>>().as_mut()?
        };
        Some(
            number
                .format_into(buffer.write(NumBuffer::new()))
                .as_bytes(),
        )
    }

    /// Like [`Self::add_header`], for a decimal value.
    pub fn add_number_header(self, name: &'static str, number: u64) -> Option<()> {
        self.push_header(name, to_ngx_str(self.format_number(number)?))
    }

    #[inline]
    fn push_header(self, name: &'static str, value: ngx_str_t) -> Option<()> {
        // SAFETY: the list is initialized with the request, and the pushed element is not aliased.
        unsafe {
            let headers = &raw mut (*self.as_ptr()).headers_out.headers;
            let header = NonNull::new(ngx_list_push(headers).cast::<ngx_table_elt_t>())?;
            // The fields differ between versions of nginx.
            let empty = std::mem::zeroed();
            header.write(ngx_table_elt_t {
                hash: 1,
                key: to_ngx_str(name.as_bytes()),
                value,
                ..empty
            });
        }
        Some(())
    }

    /// Removes the response headers for which `should_remove` returns true.
    pub fn remove_headers(self, should_remove: impl Fn(&ngx_table_elt_t) -> bool) {
        // SAFETY: the list is initialized with the request, and nothing else refers to it now.
        let headers = unsafe { iter_headers(&raw mut (*self.as_ptr()).headers_out.headers) };
        for header in headers.filter(|header| should_remove(header)) {
            header.hash = 0;
        }
    }

    /// Sends a complete response, and returns the code to pass to `finalize`.
    pub fn send_response(
        self,
        status: u16,
        content_type: &'static str,
        body: &[&[u8]],
    ) -> ngx_int_t {
        let Some(body) = self.concat_in_pool(body).map(to_ngx_str) else {
            return INTERNAL_SERVER_ERROR;
        };
        // SAFETY: the request is live, and a complex value with no codes is a literal.
        unsafe {
            (*self.as_ptr()).headers_out.content_type_lowcase = ptr::null_mut();
            let mut body = ngx_http_complex_value_t {
                value: body,
                ..std::mem::zeroed()
            };
            let mut content_type = to_ngx_str(content_type.as_bytes());
            ngx_http_send_response(self.as_ptr(), status.into(), &mut content_type, &mut body)
        }
    }

    /// # Safety
    ///
    /// Neither the request nor any reference borrowed from it is used afterwards.
    pub unsafe fn finalize(self, code: ngx_int_t) {
        // SAFETY: the request is live until here.
        unsafe { ngx_http_finalize_request(self.as_ptr(), code) }
    }
}

impl Client for Request {
    type Raw = ngx_http_request_t;

    #[inline]
    unsafe fn from_raw(r: *mut ngx_http_request_t) -> Self {
        // SAFETY: guaranteed by the caller.
        unsafe { Self::from_raw(r) }
    }

    fn add_variable(
        parser: &Parser,
        name: &str,
        handler: VariableHandler<Self::Raw>,
        data: usize,
    ) -> Result<(), ConfigFailure> {
        parser.add_variable(name, NGX_HTTP_VAR_NOCACHEABLE, Some(handler), data)
    }

    #[inline]
    fn connection(&self) -> *mut ngx_connection_t {
        Self::connection(*self)
    }

    #[inline]
    fn pool(&self) -> *mut ngx_pool_t {
        Self::pool(*self)
    }

    #[inline]
    unsafe fn evaluate_raw(&self, value: ComplexValue) -> ngx_str_t {
        // SAFETY: the request is live, and the value was compiled in its `http` block.
        unsafe {
            match value {
                ComplexValue::Variable(index) => ol_get_variable(self.as_ptr(), index),
                ComplexValue::Script(script) => {
                    let mut text = ngx_str_t::empty();
                    ngx_http_complex_value(self.as_ptr(), script.as_ptr(), &mut text);
                    text
                }
            }
        }
    }
}

/// Iterates over the headers in `list`, skipping removed ones (`hash == 0`).
///
/// # Safety
///
/// `list` is an initialized list of headers, to which nothing else refers while the result is used.
#[inline]
pub unsafe fn iter_headers<'l>(
    list: *mut ngx_list_t,
) -> impl Iterator<Item = &'l mut ngx_table_elt_t> {
    // SAFETY: the list is initialized.
    let (mut part, mut index) = (unsafe { &raw const (*list).part }, 0);
    // `flat_map` over the parts would cost more than the few headers of a typical list.
    std::iter::from_fn(move || {
        // SAFETY: each part of the list holds `nelts` headers, and each is yielded once.
        unsafe {
            while let Some(current_part) = part.as_ref() {
                if index >= current_part.nelts {
                    (part, index) = (current_part.next, 0);
                    continue;
                }
                let header = &mut *current_part.elts.cast::<ngx_table_elt_t>().add(index);
                index += 1;
                if header.hash != 0 {
                    return Some(header);
                }
            }
        }
        None
    })
}

#[inline]
pub fn has_header_name(header: &ngx_table_elt_t, name: &str) -> bool {
    header.key.as_bytes().eq_ignore_ascii_case(name.as_bytes())
}

/// Borrows `text` as an `ngx_str_t`. The caller must keep `text` alive while nginx uses the result.
#[inline]
pub const fn to_ngx_str(text: &[u8]) -> ngx_str_t {
    ngx_str_t {
        len: text.len(),
        data: text.as_ptr().cast_mut(),
    }
}
