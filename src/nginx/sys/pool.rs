//! Rust values that live as long as one of nginx's pools.

use std::ffi::c_void;
use std::ptr::NonNull;

use nginx_sys::{ngx_pnalloc, ngx_pool_cleanup_add, ngx_pool_t};

use super::log::catch_panic;

/// Boxes `value`, and drops it when `pool` is destroyed. Returns `None` if allocation fails.
///
/// # Safety
///
/// `pool` is a live pool.
pub unsafe fn store_in_pool<T>(pool: *mut ngx_pool_t, value: T) -> Option<*mut T> {
    unsafe extern "C" fn drop_value<T>(value: *mut c_void) {
        // SAFETY: nginx runs a cleanup once, passing the box stored in `cleanup.data` below.
        catch_panic((), || drop(unsafe { Box::from_raw(value.cast::<T>()) }));
    }
    // SAFETY: the pool is live, and the new cleanup entry is not aliased.
    let cleanup = unsafe { ngx_pool_cleanup_add(pool, 0).as_mut()? };
    let value = Box::into_raw(Box::new(value));
    cleanup.handler = Some(drop_value::<T>);
    cleanup.data = value.cast();
    Some(value)
}

/// Concatenates `parts` in `pool`. Returns `None` if allocation fails.
///
/// # Safety
///
/// `pool` is live for `'pool`.
#[inline]
pub unsafe fn concat<'pool>(pool: *mut ngx_pool_t, parts: &[&[u8]]) -> Option<&'pool [u8]> {
    let length = parts.iter().map(|part| part.len()).sum();
    // SAFETY: the pool is live, and `parts` fill exactly the `length` allocated bytes.
    unsafe {
        let data = NonNull::new(ngx_pnalloc(pool, length).cast::<u8>())?.as_ptr();
        let mut end = data;
        for part in parts {
            end.copy_from_nonoverlapping(part.as_ptr(), part.len());
            end = end.add(part.len());
        }
        Some(std::slice::from_raw_parts(data, length))
    }
}
