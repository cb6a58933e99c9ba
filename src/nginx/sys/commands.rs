//! The directive table and the configuration callbacks that every module definition needs.

use std::ffi::{CStr, c_char, c_void};

use nginx_sys::{ngx_command_t, ngx_conf_t, ngx_int_t, ngx_uint_t};

use super::parser::{ConfigFailure, Parser};
use super::request::to_ngx_str;
use super::status::{ERROR, OK};

/// Parses a directive's arguments into a part of the configuration.
pub type Parse<T> = fn(&mut T, &Parser, &[&str]) -> Result<(), ConfigFailure>;

type DirectiveHandler =
    unsafe extern "C" fn(*mut ngx_conf_t, *mut ngx_command_t, *mut c_void) -> *mut c_char;

/// Each of `directives` starts with a name and a command type. A command's `offset` is its index,
/// and `LENGTH` includes the terminating empty command.
pub const fn build_commands<T, const LENGTH: usize>(
    directives: &[(&CStr, u32, T)],
    handler: DirectiveHandler,
) -> [ngx_command_t; LENGTH] {
    let mut commands = [ngx_command_t::empty(); LENGTH];
    let mut index = 0;
    while index < directives.len() {
        commands[index].name = to_ngx_str(directives[index].0.to_bytes());
        commands[index].type_ = directives[index].1 as ngx_uint_t;
        commands[index].set = Some(handler);
        commands[index].offset = index;
        index += 1;
    }
    commands
}

/// Calls `parse` with the current directive's arguments, as [`Parser::run_callback`] does.
///
/// # Safety
///
/// `cf` is the argument that nginx passed to a directive's handler.
pub unsafe fn run_directive(
    cf: *mut ngx_conf_t,
    parse: impl FnOnce(&Parser, &[&str]) -> Result<(), ConfigFailure>,
) -> *mut c_char {
    let callback = |parser: &Parser| {
        let raw_arguments = parser.raw_arguments()[1..].iter();
        let arguments = Vec::from_iter(
            raw_arguments.map(|argument| String::from_utf8_lossy(argument.as_bytes())),
        );
        parse(parser, &Vec::from_iter(arguments.iter().map(AsRef::as_ref)))
    };
    // SAFETY: guaranteed by the caller.
    unsafe { Parser::run_callback(cf, callback) }
}

/// [`Parser::run_callback`], for the callbacks that return an `ngx_int_t`.
///
/// # Safety
///
/// `cf` is the argument that nginx passed to the callback.
pub unsafe fn run_hook(
    cf: *mut ngx_conf_t,
    hook: impl FnOnce(&Parser) -> Result<(), ConfigFailure>,
) -> ngx_int_t {
    // SAFETY: the caller forwards nginx's argument.
    match unsafe { Parser::run_callback(cf, hook) }.is_null() {
        true => OK,
        false => ERROR,
    }
}

/// The `create_*_conf` callback for a configuration of type `T`.
pub unsafe extern "C" fn create_conf<T: Default>(cf: *mut ngx_conf_t) -> *mut c_void {
    let mut conf = std::ptr::null_mut();
    let allocate = |parser: &Parser| {
        conf = parser
            .store_in_pool(T::default())
            .ok_or(ConfigFailure::AlreadyLogged)?;
        Ok(())
    };
    // SAFETY: nginx passes its parser.
    unsafe { Parser::run_callback(cf, allocate) };
    conf.cast()
}
