//! Shared memory mappings, and the only conversion from their bytes to atomics.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;

use memmap2::{Advice, MmapOptions, MmapRaw, UncheckedAdvice};
use nix::sys::memfd::{MFdFlags, memfd_create};
use portable_atomic::AtomicU128;

use crate::shareable::Shareable;

/// Memory that is shared with every process forked after it was mapped.
pub struct Mapping(MmapRaw);

impl Mapping {
    /// Maps `size_bytes` of zeroed memory. Pages are allocated on first access.
    pub fn map_anonymous(size_bytes: usize) -> io::Result<Self> {
        let file = File::from(memfd_create(c"origin_limit", MFdFlags::MFD_CLOEXEC)?);
        file.set_len(size_bytes.max(1) as u64)?;
        let mapping = Self::map_file(&file)?;
        // This hint takes effect only if the kernel's `shmem_enabled` is `advise`.
        let _ = mapping.0.advise(Advice::HugePage);
        Ok(mapping)
    }

    pub fn map_file(file: &File) -> io::Result<Self> {
        Self::new(MmapRaw::map_raw(file)?)
    }

    /// Maps `file` copy-on-write, so that writes never reach it.
    pub fn map_file_private(file: &File) -> io::Result<Self> {
        // SAFETY: the file may change concurrently, but the memory is accessed only as atomics.
        Self::new(unsafe { MmapOptions::new().no_reserve_swap().map_copy(file) }?.into())
    }

    fn new(memory: MmapRaw) -> io::Result<Self> {
        // The fallback implementation uses process-private locks, which do not protect shared
        // memory.
        if !AtomicU128::is_lock_free() {
            return Err(io::Error::other(
                "this processor has no 128-bit compare-and-swap",
            ));
        }
        Ok(Self(memory))
    }

    #[inline]
    pub fn size_bytes(&self) -> usize {
        self.0.len()
    }

    /// Zeroes the memory for every process, and releases its pages to the kernel.
    pub fn discard(&self) {
        // SAFETY: the memory is accessed only as atomics, which may change at any time.
        let _ = unsafe { self.0.unchecked_advise(UncheckedAdvice::Remove) };
    }

    /// Returns `count` values at byte `offset`. Panics if they are misaligned or out of bounds.
    pub fn get_slice<T: Shareable>(&self, offset: usize, count: usize) -> &[T] {
        let end = count
            .checked_mul(size_of::<T>())
            .and_then(|bytes| bytes.checked_add(offset));
        assert!(end.is_some_and(|end| end <= self.0.len()));
        let pointer = self.0.as_ptr().wrapping_add(offset).cast::<T>();
        assert!(pointer.is_aligned());
        // SAFETY: in bounds and aligned, mapped for as long as `self` lives, and valid as `T`.
        unsafe { std::slice::from_raw_parts(pointer, count) }
    }

    pub fn get_ref<T: Shareable>(&self, offset: usize) -> &T {
        &self.get_slice(offset, 1)[0]
    }
}
