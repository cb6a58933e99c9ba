//! Error logging, and the wrapper that stops a panic from unwinding into nginx.

use std::fmt::Arguments;
use std::io::{Cursor, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;

use nginx_sys::{NGX_LOG_ALERT, NGX_MAX_ERROR_STR, ngx_cycle, ngx_log_t};

use super::accessors::ol_write_log;

/// A handle to an open error log.
#[derive(Clone, Copy)]
pub struct Log(NonNull<ngx_log_t>);

impl Log {
    /// Returns the log of the current cycle.
    pub fn from_cycle() -> Self {
        // SAFETY: nginx has a cycle with a log before it loads any module.
        unsafe { Self::from_raw((*ngx_cycle).log) }
    }

    /// # Safety
    ///
    /// `log` is valid for as long as the result is used.
    pub unsafe fn from_raw(log: *mut ngx_log_t) -> Self {
        // SAFETY: a valid pointer is not null.
        Self(unsafe { NonNull::new_unchecked(log) })
    }

    pub fn as_ptr(self) -> *mut ngx_log_t {
        self.0.as_ptr()
    }

    #[inline]
    pub fn is_level_enabled(self, level: u32) -> bool {
        // SAFETY: the log is open.
        level as usize <= unsafe { self.0.as_ref() }.log_level
    }

    #[inline(never)]
    pub fn write(self, level: u32, message: Arguments) {
        if !self.is_level_enabled(level) {
            return;
        }
        let mut line = Cursor::new([0; NGX_MAX_ERROR_STR as usize]);
        // `write_fmt` fails only by truncating `message` at `NGX_MAX_ERROR_STR`, as nginx does.
        let _ = line.write_fmt(message);
        let (text, length) = (line.get_ref().as_ptr(), line.position() as usize);
        // SAFETY: the log is open, and `text` points to `length` initialized bytes.
        unsafe { ol_write_log(level as usize, self.as_ptr(), text, length) };
    }
}

/// Runs `callback` on behalf of nginx. If it panics, logs the message and returns `on_panic`.
#[inline(always)]
pub fn catch_panic<T>(on_panic: T, callback: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(callback)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text
            .or(panic.downcast_ref::<&str>().copied())
            .unwrap_or_default();
        Log::from_cycle().write(NGX_LOG_ALERT, format_args!("origin_limit panicked: {text}"));
        on_panic
    })
}
