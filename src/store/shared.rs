//! Owned values in anonymous shared memory.

use std::io;
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::atomic::AtomicU64;

use super::mapping::Mapping;
use crate::shareable::Shareable;

/// One zero-initialized, page-aligned value in anonymous shared memory.
pub struct Shared<T>(Mapping, PhantomData<T>);

impl<T: Shareable> Shared<T> {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Mapping::map_anonymous(size_of::<T>())?, PhantomData))
    }
}

impl<T: Shareable> Deref for Shared<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.0.get_ref(0)
    }
}

/// Zeroed 64-bit words in anonymous shared memory, starting on a page boundary.
pub struct SharedWords(Mapping);

impl SharedWords {
    pub fn new(count: usize) -> io::Result<Self> {
        Mapping::map_anonymous(count * size_of::<AtomicU64>()).map(Self)
    }

    /// Zeroes the words for every process, and frees their pages.
    pub(super) fn discard(&self) {
        self.0.discard();
    }
}

impl Deref for SharedWords {
    type Target = [AtomicU64];

    #[inline]
    fn deref(&self) -> &[AtomicU64] {
        self.0
            .get_slice(0, self.0.size_bytes() / size_of::<AtomicU64>())
    }
}
