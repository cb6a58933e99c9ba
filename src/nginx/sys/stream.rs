//! Handles to a session of nginx's stream module and to its configuration. See `stream.c`.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use nginx_sys::{
    ngx_conf_t, ngx_connection_t, ngx_cycle_t, ngx_int_t, ngx_pool_t, ngx_str_t, ngx_uint_t,
};

use super::client::{Client, VariableHandler};
use super::parser::{ConfigFailure, Parser};
use super::request::to_ngx_str;
use super::value::ComplexValue;

/// These are absent from the bindings of an nginx that is configured without `--with-stream`.
pub const STREAM_MAIN_CONF: u32 = 0x0200_0000;
pub const STREAM_SERVER_CONF: u32 = 0x0400_0000;

/// The values of a session's `$status`.
pub const STREAM_OK: ngx_int_t = 200;
pub const STREAM_SERVICE_UNAVAILABLE: ngx_int_t = 503;

static MODULE_INDEX: AtomicUsize = AtomicUsize::new(0);

pub type PhaseHandler = unsafe extern "C" fn(*mut c_void) -> ngx_int_t;
pub type ContentHandler = unsafe extern "C" fn(*mut c_void);

#[repr(usize)]
pub enum Phase {
    Access,
    Ssl,
    Log,
}

unsafe extern "C" {
    fn ol_stream_resolve_imports() -> bool;
    fn ol_stream_get_main_conf(cf: *mut ngx_conf_t, module_index: usize) -> *mut c_void;
    fn ol_stream_get_server_conf(cf: *mut ngx_conf_t, module_index: usize) -> *mut c_void;
    fn ol_stream_add_variable(
        cf: *mut ngx_conf_t,
        name: *mut ngx_str_t,
        handler: VariableHandler<c_void>,
        data: usize,
    ) -> bool;
    fn ol_stream_add_phase_handler(
        cf: *mut ngx_conf_t,
        phase: Phase,
        handler: PhaseHandler,
    ) -> bool;
    fn ol_stream_move_handler_first(cycle: *mut ngx_cycle_t, handler: PhaseHandler);
    fn ol_stream_get_content_handler(cf: *mut ngx_conf_t) -> *mut Option<ContentHandler>;
    fn ol_stream_describe_session(session: *mut c_void, module_index: usize) -> Session;
    fn ol_stream_get_variable(session: *mut c_void, index: ngx_uint_t) -> ngx_str_t;
    fn ol_stream_run_script(session: *mut c_void, script: *mut c_void) -> ngx_str_t;
    fn ol_stream_read_without_side_effects(
        session: *mut c_void,
        read: unsafe extern "C" fn(*mut c_void),
        data: *mut c_void,
    );
    pub(super) fn ol_stream_run_phases(session: *mut c_void);
    fn ol_stream_finalize_session(session: *mut c_void, status: ngx_uint_t);
}

/// Resolves the stream module's symbols, and returns false if one is missing.
///
/// # Safety
///
/// `module_index` is the `ctx_index` that nginx assigned to this module in the `stream` block.
pub unsafe fn initialize(module_index: usize) -> bool {
    MODULE_INDEX.store(module_index, Relaxed);
    // SAFETY: only the main thread accesses the imports.
    unsafe { ol_stream_resolve_imports() }
}

/// Makes `handler` the first of its phase, which otherwise depends on the order of `load_module`.
///
/// # Safety
///
/// `cycle` is fully configured, and has no session yet.
pub unsafe fn move_handler_first(cycle: *mut ngx_cycle_t, handler: PhaseHandler) {
    // SAFETY: guaranteed by the caller.
    unsafe { ol_stream_move_handler_first(cycle, handler) }
}

/// The parser, inside the `stream` block.
#[derive(Clone, Copy)]
pub struct StreamParser<'a>(&'a Parser);

impl<'a> StreamParser<'a> {
    pub fn new(parser: &'a Parser) -> Self {
        assert!(
            parser.is_in_stream(),
            "the parser is outside the stream block"
        );
        Self(parser)
    }

    pub fn main_conf(self) -> *mut c_void {
        // SAFETY: the parser is inside `stream`.
        unsafe { ol_stream_get_main_conf(self.0.as_ptr(), MODULE_INDEX.load(Relaxed)) }
    }

    /// Returns this module's configuration for the current `server`, or else for `stream`.
    pub fn server_conf(self) -> *mut c_void {
        // SAFETY: the parser is inside `stream`.
        unsafe { ol_stream_get_server_conf(self.0.as_ptr(), MODULE_INDEX.load(Relaxed)) }
    }

    pub fn add_phase_handler(
        self,
        phase: Phase,
        handler: PhaseHandler,
    ) -> Result<(), ConfigFailure> {
        // SAFETY: the parser is inside `stream`.
        let is_added = unsafe { ol_stream_add_phase_handler(self.0.as_ptr(), phase, handler) };
        is_added.ok_or(ConfigFailure::AlreadyLogged)
    }

    /// Replaces the current server's content handler, if it has one, and returns the original.
    pub fn wrap_content_handler(self, wrapper: ContentHandler) -> Option<ContentHandler> {
        // SAFETY: the parser is inside `stream`, and the field is not aliased.
        let handler = unsafe { &mut *ol_stream_get_content_handler(self.0.as_ptr()) };
        (handler.as_mut()).map(|handler| std::mem::replace(handler, wrapper))
    }
}

/// A TCP connection or a UDP session that nginx has not freed. It is valid for one callback,
/// because the TLS handshake may select another server.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Session {
    raw: NonNull<c_void>,
    connection: *mut ngx_connection_t,
    server_conf: *mut c_void,
    module_context: *mut *mut c_void,
}

impl Session {
    #[inline]
    pub fn as_ptr(&self) -> *mut c_void {
        self.raw.as_ptr()
    }

    #[inline]
    pub fn server_conf(&self) -> *mut c_void {
        self.server_conf
    }

    /// Returns this module's element of `s->ctx`.
    #[inline]
    pub fn module_context(&self) -> *mut *mut c_void {
        self.module_context
    }

    /// Evaluates `value` without changing the session's cached variables and regex captures.
    pub fn evaluate_without_side_effects(&self, value: ComplexValue) -> &[u8] {
        let mut text = &[][..];
        let mut evaluate = || text = value.evaluate(self);
        unsafe extern "C" fn call_closure(closure: *mut c_void) {
            // SAFETY: it points to `closure` below, which is not aliased.
            unsafe { (*closure.cast::<&mut dyn FnMut()>())() }
        }
        let mut closure: &mut dyn FnMut() = &mut evaluate;
        // SAFETY: the session is live, and `closure` outlives the call.
        unsafe {
            ol_stream_read_without_side_effects(
                self.as_ptr(),
                call_closure,
                (&raw mut closure).cast(),
            )
        };
        text
    }

    /// # Safety
    ///
    /// Neither the session nor any reference borrowed from it is used afterwards.
    pub unsafe fn finalize(self, status: ngx_int_t) {
        // SAFETY: the session is live until here.
        unsafe { ol_stream_finalize_session(self.as_ptr(), status as ngx_uint_t) }
    }
}

impl Client for Session {
    type Raw = c_void;

    #[inline]
    unsafe fn from_raw(raw: *mut c_void) -> Self {
        // SAFETY: the session is live, and its arrays have an element at every module's index.
        unsafe { ol_stream_describe_session(raw, MODULE_INDEX.load(Relaxed)) }
    }

    fn add_variable(
        parser: &Parser,
        name: &str,
        handler: VariableHandler<c_void>,
        data: usize,
    ) -> Result<(), ConfigFailure> {
        let (cf, mut name) = (
            StreamParser::new(parser).0.as_ptr(),
            to_ngx_str(name.as_bytes()),
        );
        // SAFETY: the parser is inside `stream`, and nginx copies the name.
        unsafe { ol_stream_add_variable(cf, &mut name, handler, data) }
            .ok_or(ConfigFailure::AlreadyLogged)
    }

    #[inline]
    fn connection(&self) -> *mut ngx_connection_t {
        self.connection
    }

    #[inline]
    fn pool(&self) -> *mut ngx_pool_t {
        // SAFETY: a live session has a connection.
        unsafe { (*self.connection).pool }
    }

    #[inline]
    unsafe fn evaluate_raw(&self, value: ComplexValue) -> ngx_str_t {
        // SAFETY: the session is live, and the value was compiled in its `stream` block.
        unsafe {
            match value {
                ComplexValue::Variable(index) => ol_stream_get_variable(self.as_ptr(), index),
                ComplexValue::Script(script) => {
                    ol_stream_run_script(self.as_ptr(), script.as_ptr().cast())
                }
            }
        }
    }
}
