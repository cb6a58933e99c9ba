//! Configuration strings that may contain variables.

use std::ptr::NonNull;

use nginx_sys::*;

use super::accessors::{
    STREAM_MODULE_TYPE, ol_stream_compile_script, ol_stream_get_variable_index,
};
use super::accessors::{ol_read_without_side_effects, ol_set_variable};
use super::client::Client;
use super::request::{Request, to_ngx_str};
use super::status::OK;

#[derive(Clone, Copy)]
pub enum ComplexValue {
    /// A single variable, read by index to avoid running a script and copying its result.
    Variable(ngx_uint_t),
    /// In the `stream` block it points to an `ngx_stream_complex_value_t`.
    Script(NonNull<ngx_http_complex_value_t>),
}

impl ComplexValue {
    /// Returns `None` if `text` is invalid. nginx has then logged the error.
    ///
    /// # Safety
    ///
    /// `cf` is the active parser, inside the `http` or the `stream` block.
    pub unsafe fn compile(cf: *mut ngx_conf_t, text: &[u8]) -> Option<Self> {
        let is_variable_name = |name: &&[u8]| {
            name.first().is_some_and(|first| !first.is_ascii_digit())
                && name
                    .iter()
                    .all(|&byte| byte.is_ascii_alphanumeric() || byte == b'_')
        };
        // SAFETY: every allocation is in the configuration's pool, which outlives the result.
        unsafe {
            let is_in_stream = (*cf).module_type == STREAM_MODULE_TYPE;
            if let Some(name) = text.strip_prefix(b"$").filter(is_variable_name) {
                let mut name = ngx_str_t::from_bytes((*cf).pool, name)?;
                let index = match is_in_stream {
                    true => ol_stream_get_variable_index(cf, &mut name),
                    false => ngx_http_get_variable_index(cf, &mut name),
                };
                return index.try_into().ok().map(Self::Variable);
            }
            let mut text = ngx_str_t::from_bytes((*cf).pool, text)?;
            if is_in_stream {
                return NonNull::new(ol_stream_compile_script(cf, &mut text).cast())
                    .map(Self::Script);
            }
            let script = ngx_pcalloc((*cf).pool, size_of::<ngx_http_complex_value_t>());
            let script = NonNull::new(script.cast())?;
            let mut compiler = ngx_http_compile_complex_value_t {
                cf,
                value: &mut text,
                complex_value: script.as_ptr(),
                ..std::mem::zeroed()
            };
            (ngx_http_compile_complex_value(&mut compiler) == OK).then_some(Self::Script(script))
        }
    }

    /// Evaluates the value for `client`. The result is empty if allocation fails.
    #[inline]
    pub fn evaluate<'c>(&self, client: &'c impl Client) -> &'c [u8] {
        // SAFETY: the value was compiled for the client's configuration, and nginx keeps the result
        // for as long as the client.
        unsafe {
            let text = client.evaluate_raw(*self);
            match text.data.is_null() {
                true => &[],
                false => std::slice::from_raw_parts(text.data, text.len),
            }
        }
    }

    /// Like [`Self::evaluate`], but restores the request's cached variables and regex captures,
    /// except the variable at `preserved_index`, which must be a valid variable index.
    pub fn evaluate_without_side_effects<'r>(
        &self,
        request: &'r Request,
        preserved_index: usize,
    ) -> &'r [u8] {
        type EvaluationContext<'r> = (ComplexValue, &'r Request, &'r [u8]);
        unsafe extern "C" fn evaluate_callback(data: *mut std::ffi::c_void) {
            // SAFETY: `data` points to `context` below, which is not aliased.
            let (value, request, text) = unsafe { &mut *data.cast::<EvaluationContext>() };
            *text = value.evaluate(*request);
        }
        let mut context: EvaluationContext = (*self, request, &[]);
        // SAFETY: the request is live and has variables, and `context` outlives the call.
        unsafe {
            ol_read_without_side_effects(
                request.as_ptr(),
                preserved_index,
                evaluate_callback,
                (&raw mut context).cast(),
            )
        };
        context.2
    }

    /// Whether the value is true as an nginx condition: neither empty nor `0`.
    pub fn is_truthy(&self, client: impl Client) -> bool {
        !matches!(self.evaluate(&client), b"" | b"0")
    }
}

/// Runs `action` with the variable at `index` set to `default` if it is empty, then restores it.
/// `index` must be a valid variable index.
pub fn run_with_variable_default<T>(
    request: &Request,
    index: usize,
    default: &'static [u8],
    action: impl FnOnce() -> T,
) -> T {
    if !ComplexValue::Variable(index).evaluate(request).is_empty() {
        return action();
    }
    // SAFETY: the request is live, and nginx has just evaluated the variable at `index`.
    unsafe {
        let variable = (*request.as_ptr()).variables.add(index);
        let saved = variable.read();
        ol_set_variable(variable, to_ngx_str(default), true);
        let result = action();
        variable.write(saved);
        result
    }
}
