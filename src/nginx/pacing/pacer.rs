//! The pacing state of one request or session, and the index from connections to it.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;

use nginx_sys::*;
use rustc_hash::FxHashMap;

use super::lane::Lane;
use crate::config::Direction;
use crate::nginx::sys::pool;

thread_local! {
    /// nginx passes only the connection to an I/O function.
    static PACERS: ManuallyDrop<RefCell<FxHashMap<*mut ngx_connection_t, *const Pacer>>> =
        ManuallyDrop::default();
}

/// Returns the current upstream connection of a client's connection, or null.
pub type UpstreamGetter = unsafe extern "C" fn(*mut ngx_connection_t) -> *mut ngx_connection_t;

/// A connection's own I/O functions. Each is set once it has been replaced.
#[derive(Default)]
pub(super) struct OriginalFunctions {
    pub send_chain: Cell<ngx_send_chain_pt>,
    pub send: Cell<ngx_send_pt>,
    /// Indexed by [`Direction`].
    pub recv: [Cell<ngx_recv_pt>; 2],
}

/// Input that has been received, and is passed on once it is paid for.
#[derive(Default)]
pub struct HeldInput {
    pub chain: Cell<*mut ngx_chain_t>,
    pub uncharged_bytes: Cell<u64>,
}

pub struct Pacer {
    client: *mut ngx_connection_t,
    /// The upstream connection, if downloads are paced by reading from it.
    upstream: Cell<*mut ngx_connection_t>,
    /// Indexed by [`Direction`].
    lanes: [Lane; 2],
    pub(super) original: OriginalFunctions,
    pub held_body: HeldInput,
    pub(super) get_upstream: Cell<Option<UpstreamGetter>>,
}

impl Pacer {
    /// # Safety
    ///
    /// The result is not used after the pacer's pool has been destroyed.
    #[inline]
    pub unsafe fn find<'p>(client: *mut ngx_connection_t) -> Option<&'p Self> {
        // A closed upstream may still be in the index when nginx reuses it for a client.
        // SAFETY: the caller guarantees it.
        unsafe { Self::find_by_source(client) }.filter(|pacer| pacer.client == client)
    }

    /// Like [`Self::find`], for a client or an upstream whose `recv` is wrapped.
    #[inline]
    pub(super) unsafe fn find_by_source<'p>(connection: *mut ngx_connection_t) -> Option<&'p Self> {
        // SAFETY: `drop` removes a pacer from the index.
        PACERS.with(|pacers| Some(unsafe { &**pacers.borrow().get(&connection)? }))
    }

    /// Creates the pacer of `client`, which has none. Returns `None` if allocation fails.
    ///
    /// # Safety
    ///
    /// `pool` is live, and is destroyed before `client` is reused. See also [`Self::find`].
    #[inline]
    pub unsafe fn create<'p>(
        client: *mut ngx_connection_t,
        pool: *mut ngx_pool_t,
    ) -> Option<&'p Self> {
        let pacer = Self {
            client,
            upstream: Cell::default(),
            lanes: Default::default(),
            original: OriginalFunctions::default(),
            held_body: HeldInput::default(),
            get_upstream: Cell::default(),
        };
        // SAFETY: the caller guarantees that the pool is live.
        let pacer = unsafe { &*pool::store_in_pool(pool, pacer)? };
        PACERS.with(|pacers| pacers.borrow_mut().insert(client, pacer));
        Some(pacer)
    }

    #[inline]
    pub fn get_lane(&self, direction: Direction) -> &Lane {
        &self.lanes[direction as usize]
    }

    pub(super) fn client(&self) -> *mut ngx_connection_t {
        self.client
    }

    /// Makes [`Self::find_by_source`] return this pacer for `upstream`, and no longer for an earlier one.
    pub(super) fn register_upstream(&self, upstream: *mut ngx_connection_t) {
        self.unregister(self.upstream.replace(upstream));
        PACERS.with(|pacers| pacers.borrow_mut().insert(upstream, self));
    }

    fn unregister(&self, connection: *mut ngx_connection_t) {
        PACERS.with(|pacers| {
            let mut pacers = pacers.borrow_mut();
            if pacers.get(&connection) == Some(&std::ptr::from_ref(self)) {
                pacers.remove(&connection);
            }
        });
    }
}

impl Drop for Pacer {
    fn drop(&mut self) {
        PACERS.with(|pacers| pacers.borrow_mut().remove(&self.client));
        if !self.upstream.get().is_null() {
            self.unregister(self.upstream.get());
        }
        // SAFETY: the client's connection has not been reused yet. The upstream's is closed.
        let client = unsafe { &mut *self.client };
        client.send_chain = self.original.send_chain.get().or(client.send_chain);
        client.send = self.original.send.get().or(client.send);
        client.recv = (self.original.recv[Direction::Upload as usize].get()).or(client.recv);
    }
}
