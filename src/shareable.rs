//! The marker trait for types that can be stored in shared memory.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU32, AtomicU64};

use portable_atomic::AtomicU128;

/// A type that may be accessed by reference in shared memory.
///
/// # Safety
///
/// The type must consist of lock-free atomics and padding only, so that any bytes are a valid value and
/// other processes may change them at any time.
pub unsafe trait Shareable {}

// SAFETY: a native atomic.
unsafe impl Shareable for AtomicU32 {}
// SAFETY: a native atomic.
unsafe impl Shareable for AtomicU64 {}
// SAFETY: `Mapping::new` fails unless this atomic is lock-free.
unsafe impl Shareable for AtomicU128 {}
// SAFETY: an array contains only its `Shareable` elements.
unsafe impl<T: Shareable, const N: usize> Shareable for [T; N] {}

/// Defines a `#[repr(C)]` struct that is [`Shareable`]. It compiles only if every field is.
#[macro_export]
macro_rules! shared_struct {
    (
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident {
            $($(#[$field_attribute:meta])* $field_visibility:vis $field:ident: $type:ty),* $(,)?
        }
    ) => {
        $(#[$attribute])*
        #[repr(C)]
        $visibility struct $name {
            $($(#[$field_attribute])* $field_visibility $field: $type),*
        }

        #[allow(unsafe_code)]
        // SAFETY: the `where` clause requires every field to be `Shareable`.
        unsafe impl $crate::shareable::Shareable for $name
        where $($type: $crate::shareable::Shareable),* {}
    };
}
