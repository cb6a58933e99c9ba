//! The module's state of a session.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;

use nginx_sys::ngx_pool_cleanup_add;

use super::conf::ServerConf;
use crate::admission::RequestState;
use crate::nginx::runtime::Worker;
use crate::nginx::sys::client::Client;
use crate::nginx::sys::log::catch_panic;
use crate::nginx::sys::stream::Session;

thread_local! {
    /// The unused contexts. Only a new peak of open sessions allocates one, and none is freed.
    static FREE_LIST: Cell<Option<&'static Context>> = const { Cell::new(None) };
}

#[derive(Default)]
pub struct Context {
    next_free: Cell<Option<&'static Context>>,
    /// The server that accepted the session, if it has limits.
    pub accepting_server: Cell<*const ServerConf>,
    /// The zones that have counted this session's empty key, by `Zone::bit`.
    pub empty_key_zones: Cell<u32>,
    /// It must not be borrowed across a call to nginx, which may evaluate the module's variables.
    pub state: RefCell<RequestState>,
}

impl Context {
    /// Returns `None` if no limit has applied to the session.
    #[inline]
    pub fn find(session: &Session) -> Option<&Self> {
        // SAFETY: the element is null or a context, and contexts are never freed.
        unsafe { (*session.module_context()).cast::<Self>().as_ref() }
    }

    /// Returns `None` if allocation fails.
    #[inline]
    pub fn find_or_create(session: &Session) -> Option<&Self> {
        if let Some(context) = Self::find(session) {
            return Some(context);
        }
        // SAFETY: the pool is live, and neither the new cleanup nor the element is aliased.
        unsafe {
            let cleanup = ngx_pool_cleanup_add(session.pool(), 0).as_mut()?;
            let context = FREE_LIST.get().unwrap_or_else(|| Box::leak(Box::default()));
            FREE_LIST.set(context.next_free.take());
            cleanup.handler = Some(recycle_context);
            cleanup.data = std::ptr::from_ref(context).cast_mut().cast();
            *session.module_context() = cleanup.data;
            Some(context)
        }
    }
}

unsafe extern "C" fn recycle_context(data: *mut c_void) {
    // SAFETY: nginx runs the cleanup once, with the context as its data.
    let context = unsafe { &*data.cast::<Context>() };
    // After a panic the context is leaked, so that no other session inherits its state.
    catch_panic((), || {
        context.state.borrow_mut().finish(&Worker);
        context.accepting_server.set(std::ptr::null());
        context.empty_key_zones.set(0);
        context.next_free.set(FREE_LIST.replace(Some(context)));
    });
}
