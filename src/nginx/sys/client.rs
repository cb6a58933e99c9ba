//! The operations that an HTTP request and a stream session have in common.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use nginx_sys::{
    AF_INET, AF_INET6, ngx_connection_t, ngx_int_t, ngx_pool_t, ngx_str_t, ngx_variable_value_t,
};
use nix::libc::{sockaddr_in, sockaddr_in6};

use super::log::Log;
use super::parser::{ConfigFailure, Parser};
use super::pool;
use super::value::ComplexValue;

pub type VariableHandler<Raw> =
    unsafe extern "C" fn(*mut Raw, *mut ngx_variable_value_t, usize) -> ngx_int_t;

/// A live request or session.
pub trait Client: Copy + 'static {
    /// The type that nginx passes to handlers.
    type Raw;

    /// # Safety
    ///
    /// `raw` is live for as long as the result, or anything borrowed from it, is used.
    unsafe fn from_raw(raw: *mut Self::Raw) -> Self;

    /// Defines a variable in this client's top-level block. nginx does not cache its value, and
    /// passes `data` to `handler`.
    fn add_variable(
        parser: &Parser,
        name: &str,
        handler: VariableHandler<Self::Raw>,
        data: usize,
    ) -> Result<(), ConfigFailure>;

    fn connection(&self) -> *mut ngx_connection_t;

    fn pool(&self) -> *mut ngx_pool_t;

    /// Returns a null string if the variable is unset or allocation fails.
    ///
    /// # Safety
    ///
    /// `value` was compiled in this client's top-level block.
    unsafe fn evaluate_raw(&self, value: ComplexValue) -> ngx_str_t;

    #[inline]
    fn log(&self) -> Log {
        // SAFETY: a live client has a connection, and that has a log.
        unsafe { Log::from_raw((*self.connection()).log) }
    }

    /// Concatenates `parts` in the client's pool. Returns `None` if allocation fails.
    #[inline]
    fn concat_in_pool(&self, parts: &[&[u8]]) -> Option<&[u8]> {
        // SAFETY: the pool lives as long as the client.
        unsafe { pool::concat(self.pool(), parts) }
    }

    /// The four bytes of an IPv4 client's address.
    #[inline]
    fn ipv4_bytes(&self) -> Option<&[u8; 4]> {
        // SAFETY: a live connection has an address whose type matches `sa_family`.
        unsafe {
            let address = (*self.connection()).sockaddr;
            (u32::from((*address).sa_family) == AF_INET)
                .then(|| &*(&raw const (*address.cast::<sockaddr_in>()).sin_addr).cast())
        }
    }

    /// Returns the client's address after realip processing, or `None` on a Unix socket.
    fn client_address(&self) -> Option<IpAddr> {
        if let Some(&bytes) = self.ipv4_bytes() {
            return Some(Ipv4Addr::from(bytes).into());
        }
        // SAFETY: a live connection has an address whose type matches `sa_family`.
        unsafe {
            let address = (*self.connection()).sockaddr;
            (u32::from((*address).sa_family) == AF_INET6)
                .then(|| Ipv6Addr::from((*address.cast::<sockaddr_in6>()).sin6_addr.s6_addr).into())
        }
    }

    /// Returns the value of `$remote_addr`.
    #[inline]
    fn client_address_text(&self) -> &[u8] {
        // SAFETY: the text lives at least as long as the client.
        unsafe { (*self.connection()).addr_text.as_bytes() }
    }
}
