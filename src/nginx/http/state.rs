//! The module's state of a request.
//!
//! It is stored in a variable that no configuration can name. Unlike a module context, a variable
//! survives internal redirects and is shared with subrequests.

use std::cell::{Cell, RefCell, UnsafeCell};
use std::ffi::c_void;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering::Relaxed};

use nginx_sys::*;

use crate::admission::RequestState;
use crate::config::HeaderStyle;
use crate::nginx::conf::key::HeaderSet;
use crate::nginx::conf::main_conf::MainConf;
use crate::nginx::runtime::Worker;
use crate::nginx::sys::log::catch_panic;
use crate::nginx::sys::parser::{ConfigFailure, Parser};
use crate::nginx::sys::request::Request;
use crate::nginx::sys::status::ERROR;

/// The [`MainConf::state_index`] of the running configuration.
static VARIABLE_INDEX: AtomicUsize = AtomicUsize::new(0);

/// The head of the list of unused contexts. Only a new peak of open requests allocates one.
static FREE_LIST: AtomicPtr<Context> = AtomicPtr::new(null_mut());

/// Overlays the variable's value, which starts zeroed and which nginx never reads.
#[repr(C)]
struct StateVariable {
    /// The key headers that were read, and that had conflicting values.
    ambiguous_headers: Cell<HeaderSet>,
    /// The zones that have counted this request's empty key, by `Zone::bit`.
    empty_key_zones: Cell<u32>,
    context: Cell<*const Context>,
}

const _: () = assert!(size_of::<StateVariable>() == size_of::<ngx_http_variable_value_t>());

/// A context is never freed: the cleanup of its request returns it to [`FREE_LIST`].
#[repr(C)]
pub struct Context {
    /// It is linked into the request's pool directly, which saves an allocation.
    cleanup: UnsafeCell<ngx_pool_cleanup_t>,
    /// The variable that points to this context, while it is in use.
    variable: Cell<*const StateVariable>,
    next_free: Cell<*mut Context>,
    /// The setting of the location that decided the last origin transaction or the refusal. It is
    /// `None` if the response needs no headers.
    pub header_style: Cell<Option<HeaderStyle>>,
    /// The state of `meter=`, or null. That state sets and clears the pointer itself.
    pub metering: Cell<*const ()>,
    /// It must not be borrowed across a call to nginx, which may evaluate the module's variables.
    pub state: RefCell<RequestState>,
}

pub fn add_variable(parser: &Parser, main: &MainConf) -> Result<(), ConfigFailure> {
    unsafe extern "C" fn return_error(
        _: *mut ngx_http_request_t,
        _: *mut ngx_http_variable_value_t,
        _: usize,
    ) -> ngx_int_t {
        ERROR
    }
    const NAME: &str = "origin_limit state";
    parser.add_variable(NAME, NGX_HTTP_VAR_NOHASH, Some(return_error), 0)?;
    main.state_index.set(parser.get_variable_index(NAME)?);
    Ok(())
}

/// Call it when `main` becomes the running configuration.
pub fn activate(main: &MainConf) {
    VARIABLE_INDEX.store(main.state_index.get(), Relaxed);
}

/// Returns `None` for the request of a Lua timer, which has no variables.
#[inline(always)]
fn get_variable(request: &Request) -> Option<&StateVariable> {
    // SAFETY: a request has all variables of its configuration or none, and this one is ours.
    unsafe {
        let variables = (*request.main().as_ptr()).variables;
        (!variables.is_null()).then(|| &*variables.add(VARIABLE_INDEX.load(Relaxed)).cast())
    }
}

#[inline(always)]
pub fn ambiguous_headers(request: &Request) -> HeaderSet {
    get_variable(request).map_or(0, |variable| variable.ambiguous_headers.get())
}

pub fn add_ambiguous_header(request: &Request, header: HeaderSet) {
    if let Some(variable) = get_variable(request) {
        variable
            .ambiguous_headers
            .update(|headers| headers | header);
    }
}

/// Returns false if `zone_bit` was marked before.
pub fn mark_empty_key(request: &Request, zone_bit: u32) -> bool {
    get_variable(request).is_none_or(|variable| {
        let zones = &variable.empty_key_zones;
        zones.replace(zones.get() | zone_bit) & zone_bit == 0
    })
}

impl Context {
    /// Returns `None` if no limit has applied to the request.
    #[inline(always)]
    pub fn find(request: &Request) -> Option<&Self> {
        // SAFETY: the pointer is null or a context, and contexts are never freed.
        unsafe { get_variable(request)?.context.get().as_ref() }
    }

    /// Returns `None` if the request has no variables, or if nginx is destroying its pool.
    #[inline(always)]
    pub fn find_or_create(request: &Request) -> Option<&Self> {
        if let Some(context) = Self::find(request) {
            return Some(context);
        }
        let (variable, pool) = (get_variable(request)?, NonNull::new(request.main().pool())?);
        // SAFETY: the list holds only unused contexts, and only the main thread accesses it. The
        // pool is live, and its cleanups are a singly linked list whose nodes nginx never frees.
        unsafe {
            let context = (FREE_LIST.load(Relaxed).as_ref()).unwrap_or_else(Self::allocate);
            FREE_LIST.store(context.next_free.get(), Relaxed);
            let cleanup = context.cleanup.get();
            (*cleanup).next = (&raw mut (*pool.as_ptr()).cleanup).replace(cleanup);
            context.variable.set(variable);
            variable.context.set(context);
            Some(context)
        }
    }

    #[cold]
    fn allocate() -> &'static Self {
        let context = &*Box::leak(Box::new(Self {
            cleanup: UnsafeCell::new(ngx_pool_cleanup_t {
                handler: Some(recycle_context),
                data: null_mut(),
                next: null_mut(),
            }),
            variable: Cell::new(std::ptr::null()),
            next_free: Cell::new(null_mut()),
            header_style: Cell::new(None),
            metering: Cell::new(std::ptr::null()),
            state: RefCell::default(),
        }));
        // SAFETY: nothing else refers to the new cleanup.
        unsafe { (*context.cleanup.get()).data = std::ptr::from_ref(context).cast_mut().cast() };
        context
    }
}

unsafe extern "C" fn recycle_context(data: *mut c_void) {
    // SAFETY: nginx runs the cleanup once, before it frees the pool that holds the variable.
    let context = unsafe {
        let context = &*data.cast::<Context>();
        (*context.variable.get()).context.set(std::ptr::null());
        context
    };
    // After a panic the context is leaked, so that no other request inherits its state.
    catch_panic((), || {
        context.state.borrow_mut().finish(&Worker);
        context.header_style.set(None);
        context.next_free.set(FREE_LIST.load(Relaxed));
        FREE_LIST.store(data.cast(), Relaxed);
    });
}
