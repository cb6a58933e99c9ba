//! A [`Waker`] that calls a function with a pointer.

use std::task::{RawWaker, RawWakerVTable, Waker};

use super::log::catch_panic;

/// The callback of a waker. The implementing type is a marker and holds no data.
pub trait Wake {
    type Target;

    /// # Safety
    ///
    /// `target` is the pointer that was passed to [`create_waker`].
    unsafe fn wake(target: *mut Self::Target);
}

/// # Safety
///
/// The waker and its clones stay on this thread, and are not called once `target` is freed.
#[inline]
pub unsafe fn create_waker<W: Wake>(target: *const W::Target) -> Waker {
    // SAFETY: the caller guarantees the thread and the lifetime of `target`. A waker owns nothing,
    // so cloning and dropping are no-ops.
    unsafe { Waker::new(target.cast(), vtable::<W>()) }
}

#[inline]
fn vtable<W: Wake>() -> &'static RawWakerVTable {
    fn clone<W: Wake>(target: *const ()) -> RawWaker {
        RawWaker::new(target, vtable::<W>())
    }
    unsafe fn wake<W: Wake>(target: *const ()) {
        // SAFETY: `target` is the pointer that was passed to `create_waker`.
        catch_panic((), || unsafe { W::wake(target.cast_mut().cast()) });
    }
    const { &RawWakerVTable::new(clone::<W>, wake::<W>, wake::<W>, drop) }
}
