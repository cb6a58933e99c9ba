//! The stream module's definition, and its configuration callbacks.
//!
//! If this library is loaded before nginx's dynamic stream module, these callbacks run before those
//! of nginx's stream core. None of them depends on that order.
#![allow(non_upper_case_globals)]

use std::ffi::{c_char, c_void};

use nginx_sys::{NGX_LOG_EMERG, ngx_conf_t, ngx_cycle_t, ngx_int_t, ngx_module_t};

use super::conf::{ServerConf, StreamConf};
use super::{directives, phases};
use crate::nginx::adapter::variables;
use crate::nginx::sys::accessors::STREAM_MODULE_TYPE;
use crate::nginx::sys::commands::{create_conf, run_hook};
use crate::nginx::sys::parser::{ConfigFailure, Parser};
use crate::nginx::sys::status::OK;
use crate::nginx::sys::stream::{self, Session, StreamParser};

/// The layout of `ngx_stream_module_t`.
#[repr(C)]
struct StreamContext {
    preconfiguration: unsafe extern "C" fn(*mut ngx_conf_t) -> ngx_int_t,
    postconfiguration: unsafe extern "C" fn(*mut ngx_conf_t) -> ngx_int_t,
    create_main_conf: unsafe extern "C" fn(*mut ngx_conf_t) -> *mut c_void,
    init_main_conf: unsafe extern "C" fn(*mut ngx_conf_t, *mut c_void) -> *mut c_char,
    create_srv_conf: unsafe extern "C" fn(*mut ngx_conf_t) -> *mut c_void,
    merge_srv_conf: unsafe extern "C" fn(*mut ngx_conf_t, *mut c_void, *mut c_void) -> *mut c_char,
}

static CONTEXT: StreamContext = StreamContext {
    preconfiguration,
    postconfiguration,
    create_main_conf: create_conf::<StreamConf>,
    init_main_conf,
    create_srv_conf: create_conf::<ServerConf>,
    merge_srv_conf,
};

/// An nginx without `stream` calls only its `init_module`.
#[unsafe(no_mangle)]
pub static mut ngx_stream_origin_limit_module: ngx_module_t = ngx_module_t {
    ctx: (&raw const CONTEXT).cast_mut().cast(),
    commands: (&raw mut directives::COMMANDS).cast(),
    type_: STREAM_MODULE_TYPE,
    init_module: Some(init_module),
    ..ngx_module_t::default()
};

unsafe extern "C" fn preconfiguration(cf: *mut ngx_conf_t) -> ngx_int_t {
    // SAFETY: nginx has assigned the module indices, and passes its parser.
    unsafe {
        run_hook(cf, |parser| {
            if stream::initialize(ngx_stream_origin_limit_module.ctx_index) {
                return Ok(());
            }
            let message = format_args!("origin_limit cannot find the symbols of the stream module");
            parser.log().write(NGX_LOG_EMERG, message);
            Err(ConfigFailure::AlreadyLogged)
        })
    }
}

/// Angie finishes the `stream` block after it is parsed, when `cf` no longer has its module type.
///
/// # Safety
///
/// `cf` is the parser that the stream module has passed to a callback.
unsafe fn copy_stream_parser(cf: *mut ngx_conf_t) -> ngx_conf_t {
    ngx_conf_t {
        module_type: STREAM_MODULE_TYPE,
        // SAFETY: guaranteed by the caller.
        ..unsafe { *cf }
    }
}

unsafe extern "C" fn init_main_conf(cf: *mut ngx_conf_t, conf: *mut c_void) -> *mut c_char {
    // SAFETY: nginx passes its parser and a `StreamConf`, and the block has a `ServerConf`.
    unsafe {
        Parser::run_callback(&mut copy_stream_parser(cf), |parser| {
            // In `preconfiguration`, the stream core may not have created its variables yet.
            variables::register_variables::<Session>(parser)?;
            let StreamConf { zones, keys } = &mut *conf.cast();
            zones.open(parser, keys)?;
            let server_conf = &mut *StreamParser::new(parser).server_conf().cast::<ServerConf>();
            server_conf.inherit(parser, &ServerConf::default(), zones)
        })
    }
}

unsafe extern "C" fn merge_srv_conf(
    cf: *mut ngx_conf_t,
    parent: *mut c_void,
    child: *mut c_void,
) -> *mut c_char {
    // SAFETY: nginx passes its parser and two different `ServerConf`s, after `init_main_conf`.
    unsafe {
        let (parent, child) = (
            &*parent.cast::<ServerConf>(),
            &mut *child.cast::<ServerConf>(),
        );
        Parser::run_callback(&mut copy_stream_parser(cf), |parser| {
            child.inherit(parser, parent, parent.zones())?;
            phases::wrap_content_handler(StreamParser::new(parser), child);
            Ok(())
        })
    }
}

unsafe extern "C" fn postconfiguration(cf: *mut ngx_conf_t) -> ngx_int_t {
    // SAFETY: nginx passes its parser, after `init_main_conf`.
    unsafe {
        run_hook(&mut copy_stream_parser(cf), |parser| {
            let parser = StreamParser::new(parser);
            phases::install(parser, &(*parser.main_conf().cast::<StreamConf>()).zones)
        })
    }
}

unsafe extern "C" fn init_module(cycle: *mut ngx_cycle_t) -> ngx_int_t {
    // SAFETY: nginx passes the new cycle, which has no session yet.
    unsafe { phases::order_handlers(cycle) };
    OK
}
