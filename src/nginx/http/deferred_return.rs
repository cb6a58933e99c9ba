//! Applies limits to a location that responds with `return`.
//!
//! `return` finalizes a request in the rewrite phase, before any limit runs. In a location that
//! declares a limit, its script instruction is replaced with one that runs the limits first.

use nginx_sys::*;

use crate::config::Tier;
use crate::nginx::conf::auth_request;
use crate::nginx::conf::scope::Scope;
use crate::nginx::sys::parser::{ConfigFailure, Parser};
use crate::nginx::sys::request::Request;
use crate::nginx::sys::status::{DECLINED, DONE};

type Instruction = unsafe extern "C" fn(*mut ngx_http_script_engine_t);

pub fn install_return_hook(parser: &Parser, scope: &mut Scope) -> Result<(), ConfigFailure> {
    let Some(source_location) = scope.find_first_limit_location() else {
        return Ok(());
    };
    let Some(instruction) = find_return_instruction(parser) else {
        return Ok(());
    };

    let mut origin_limits = scope.get_limits(Tier::Origin).iter();
    let first_limit = origin_limits.find(|limit| scope.runs_before_return(limit));
    if let Some(limit) = first_limit.filter(|_| auth_request::is_enabled(parser)) {
        return Err(source_location.attach_to_error(format_args!(
            "\"return\" answers before auth_request runs, so origin zone \"{}\" would never see \
             its result: move \"return\" to a named location behind try_files",
            limit.zone.name()
        )));
    }
    // SAFETY: `instruction` points into a script that is not yet being executed.
    unsafe { instruction.write(defer_return as Instruction as usize) };
    scope.defers_return = true;
    Ok(())
}

/// Returns a pointer to the location's first `return` instruction outside any `if` block.
fn find_return_instruction(parser: &Parser) -> Option<*mut usize> {
    let rewrite_conf = parser.find_location_conf("ngx_http_rewrite_module")?;
    // SAFETY: the first field of `rewrite_conf` is the script, an array of word-aligned
    // instructions. Each starts with a function pointer, and none contains such a pointer as data.
    unsafe {
        let script = (*rewrite_conf.cast::<*const ngx_array_t>()).as_ref()?;
        let mut cursor = script.elts.cast::<usize>();
        let script_end = cursor.byte_add(script.nelts);
        while cursor < script_end {
            if *cursor == ngx_http_script_return_code as Instruction as usize {
                return Some(cursor);
            } else if *cursor == ngx_http_script_if_code as Instruction as usize {
                cursor = cursor.byte_add((*cursor.cast::<ngx_http_script_if_code_t>()).next);
            } else {
                cursor = cursor.add(1);
            }
        }
    }
    None
}

/// Terminates the script, and advances the request to the phase of the edge limits.
unsafe extern "C" fn defer_return(engine: *mut ngx_http_script_engine_t) {
    static END_INSTRUCTION: usize = 0;
    // SAFETY: the rewrite module passes its engine, whose request is live. The list of phase
    // handlers has a post-rewrite step whenever a location has a script.
    unsafe {
        let request = Request::from_raw((*engine).request);
        *request.module_context() = (*engine).ip.cast();
        (*engine).ip = (&raw const END_INSTRUCTION).cast_mut().cast();
        (*engine).status = DECLINED;

        // Stops at the post-rewrite handler: nginx increments `phase_handler` after the script
        // ends.
        while !request.is_in_phase(ngx_http_core_post_rewrite_phase) {
            (*request.as_ptr()).phase_handler += 1;
        }
    }
}

/// Whether `request` has a deferred `return` that has not run yet.
#[inline]
pub fn is_pending(request: Request) -> bool {
    // SAFETY: the request is live, and only this file uses its module context.
    unsafe { !(*request.module_context()).is_null() }
}

/// Executes the deferred `return`, and returns the phase handler's result code.
///
/// # Safety
///
/// [`is_pending`] is true for `request`, which is not used afterwards.
pub unsafe fn resume_return(request: Request) -> ngx_int_t {
    // SAFETY: a `return` instruction uses only these fields of the engine.
    unsafe {
        let instruction_pointer = request
            .module_context()
            .replace(std::ptr::null_mut())
            .cast();
        let raw_request = request.as_ptr();
        let mut engine = ngx_http_script_engine_t {
            ip: instruction_pointer,
            request: raw_request,
            ..std::mem::zeroed()
        };
        ngx_http_script_return_code(&mut engine);
        request.finalize(engine.status);
    }
    DONE
}
