//! The module definitions that nginx loads, and their configuration callbacks.
#![allow(non_upper_case_globals)]

use std::ffi::{c_char, c_void};
use std::ptr::null;

use nginx_sys::*;

use super::conf::main_conf::MainConf;
use super::conf::scope::{Scope, check_edge_variables};
use super::conf::server::ServerConf;
use super::http::{
    api, bandwidth, deferred_return, gate, headers, key_headers, meter, phases, settle, state,
    variables, websocket,
};
use super::registry::Registry;
use super::stream::module::ngx_stream_origin_limit_module;
use super::sys::commands::{create_conf, run_hook};
use super::sys::log::{Log, catch_panic};
use super::sys::parser::{ConfigFailure, Parser};
use super::sys::process;
use super::sys::request::to_ngx_str;
use super::sys::status::OK;
use super::{directives, runtime};

const EMPTY_HTTP_CONTEXT: ngx_http_module_t = ngx_http_module_t {
    preconfiguration: None,
    postconfiguration: None,
    create_main_conf: None,
    init_main_conf: None,
    create_srv_conf: None,
    merge_srv_conf: None,
    create_loc_conf: None,
    merge_loc_conf: None,
};

static HTTP_CONTEXT: ngx_http_module_t = ngx_http_module_t {
    preconfiguration: Some(preconfiguration),
    create_main_conf: Some(create_conf::<MainConf>),
    create_srv_conf: Some(create_conf::<ServerConf>),
    create_loc_conf: Some(create_conf::<Scope>),
    init_main_conf: Some(init_main_conf),
    merge_loc_conf: Some(merge_loc_conf),
    postconfiguration: Some(postconfiguration),
    ..EMPTY_HTTP_CONTEXT
};

static FILTER_CONTEXT: ngx_http_module_t = ngx_http_module_t {
    postconfiguration: Some(install_filter),
    ..EMPTY_HTTP_CONTEXT
};

static PACING_CONTEXT: ngx_http_module_t = ngx_http_module_t {
    postconfiguration: Some(install_pacing_filters),
    ..EMPTY_HTTP_CONTEXT
};

static mut CORE_CONTEXT: ngx_core_module_t = ngx_core_module_t {
    name: to_ngx_str(b"origin_limit"),
    create_conf: Some(create_registry),
    init_conf: None,
};

/// Owns the [`Registry`] and the worker's runtime, which need no `http` block.
#[unsafe(no_mangle)]
static mut ngx_origin_limit_core_module: ngx_module_t = ngx_module_t {
    ctx: (&raw mut CORE_CONTEXT).cast(),
    type_: NGX_CORE_MODULE as ngx_uint_t,
    init_module: Some(commit_registry),
    init_process: Some(init_process),
    exit_process: Some(exit_process),
    ..ngx_module_t::default()
};

#[unsafe(no_mangle)]
static mut ngx_http_origin_limit_module: ngx_module_t = ngx_module_t {
    ctx: (&raw const HTTP_CONTEXT).cast_mut().cast(),
    commands: (&raw mut directives::COMMANDS).cast(),
    type_: NGX_HTTP_MODULE as ngx_uint_t,
    init_module: Some(commit_main_conf),
    ..ngx_module_t::default()
};

/// A separate module, because the filter and the phase handlers need different positions in the
/// module order.
#[unsafe(no_mangle)]
static mut ngx_http_origin_limit_filter_module: ngx_module_t = ngx_module_t {
    ctx: (&raw const FILTER_CONTEXT).cast_mut().cast(),
    type_: NGX_HTTP_MODULE as ngx_uint_t,
    ..ngx_module_t::default()
};

/// Its body filter runs last before nginx's write filter.
#[unsafe(no_mangle)]
static mut ngx_http_origin_limit_pacing_module: ngx_module_t = ngx_module_t {
    ctx: (&raw const PACING_CONTEXT).cast_mut().cast(),
    type_: NGX_HTTP_MODULE as ngx_uint_t,
    ..ngx_module_t::default()
};

const PACING_NAME: *const c_char = c"ngx_http_origin_limit_pacing_module".as_ptr();
const CORE_NAME: *const c_char = c"ngx_origin_limit_core_module".as_ptr();
const HTTP_NAME: *const c_char = c"ngx_http_origin_limit_module".as_ptr();
const STREAM_NAME: *const c_char = c"ngx_stream_origin_limit_module".as_ptr();
const FILTER_NAME: *const c_char = c"ngx_http_origin_limit_filter_module".as_ptr();

#[unsafe(no_mangle)]
static mut ngx_modules: [*const ngx_module_t; 6] = [
    &raw const ngx_origin_limit_core_module,
    &raw const ngx_http_origin_limit_module,
    &raw const ngx_http_origin_limit_filter_module,
    &raw const ngx_http_origin_limit_pacing_module,
    &raw const ngx_stream_origin_limit_module,
    null(),
];

#[unsafe(no_mangle)]
static mut ngx_module_names: [*const c_char; 6] = [
    CORE_NAME,
    HTTP_NAME,
    FILTER_NAME,
    PACING_NAME,
    STREAM_NAME,
    null(),
];

/// nginx inserts a module before the names that follow it here, and runs handlers in reverse order.
/// So the edge runs after realip, next to `limit_req`, and the filter runs after `add_header`.
#[unsafe(no_mangle)]
static mut ngx_module_order: [*const c_char; 9] = [
    HTTP_NAME,
    c"ngx_http_limit_req_module".as_ptr(),
    c"ngx_http_realip_module".as_ptr(),
    c"ngx_http_write_filter_module".as_ptr(),
    PACING_NAME,
    c"ngx_http_header_filter_module".as_ptr(),
    FILTER_NAME,
    c"ngx_http_headers_filter_module".as_ptr(),
    null(),
];

/// # Safety
///
/// `init_main_conf` has opened the zones. After that nothing borrows the configuration as `&mut`.
unsafe fn get_main_conf(parser: &Parser) -> &'static MainConf {
    // SAFETY: `create_main_conf` stored it at this index.
    unsafe { &*parser.module_confs()[0].cast() }
}

unsafe extern "C" fn preconfiguration(cf: *mut ngx_conf_t) -> ngx_int_t {
    // SAFETY: nginx has assigned the module indices, and passes its parser.
    unsafe {
        process::set_module_index(ngx_http_origin_limit_module.ctx_index);
        run_hook(cf, |parser| {
            let main_conf = &mut *parser.module_confs()[0].cast::<MainConf>();
            (main_conf.directive_observer.start(parser)).ok_or(ConfigFailure::AlreadyLogged)?;
            variables::register_variables(parser)
        })
    }
}

unsafe extern "C" fn init_main_conf(cf: *mut ngx_conf_t, main_conf: *mut c_void) -> *mut c_char {
    // SAFETY: nginx passes its parser and our configuration, and the `http` block has a scope.
    unsafe {
        Parser::run_callback(cf, |parser| {
            (*main_conf.cast::<MainConf>()).open_zones(parser)?;
            let (main_conf, scope) = (
                get_main_conf(parser),
                &mut *parser.module_confs()[2].cast::<Scope>(),
            );
            state::add_variable(parser, main_conf)?;
            variables::raise_hash_bucket_size(parser);
            scope.inherit(parser, &Scope::default(), &main_conf.zones)
        })
    }
}

unsafe extern "C" fn merge_loc_conf(
    cf: *mut ngx_conf_t,
    parent: *mut c_void,
    child: *mut c_void,
) -> *mut c_char {
    // SAFETY: nginx passes its parser and two different scopes, after `init_main_conf`. It has
    // made the child's block the current one.
    unsafe {
        let (parent, child) = (&*parent.cast::<Scope>(), &mut *child.cast::<Scope>());
        Parser::run_callback(cf, |parser| {
            child.inherit(parser, parent, &get_main_conf(parser).zones)?;
            (*parser.module_confs()[1].cast::<ServerConf>()).add_block(parser, child);
            if parser.is_in_location() {
                check_edge_variables(parser, child);
            }
            api::keep_bodies_in_memory(parser, child);
            deferred_return::install_return_hook(parser, child)
        })
    }
}

unsafe extern "C" fn postconfiguration(cf: *mut ngx_conf_t) -> ngx_int_t {
    // SAFETY: nginx passes its parser, after `init_main_conf`.
    unsafe {
        run_hook(cf, |parser| {
            let main_conf = get_main_conf(parser);
            if main_conf.zones.meters.has_message_limits.get() {
                websocket::install_phase_handler(parser)?;
            }
            phases::install(parser, &main_conf.zones)?;
            main_conf.open_gates(parser, Some(gate::init_peer))?;
            settle::install(parser, &main_conf.zones)
        })
    }
}

unsafe extern "C" fn install_filter(cf: *mut ngx_conf_t) -> ngx_int_t {
    // SAFETY: nginx passes its parser, after `init_main_conf`.
    unsafe {
        run_hook(cf, |parser| {
            if !get_main_conf(parser).zones.as_slice().is_empty() {
                headers::install();
            }
            let mut zones = get_main_conf(parser).zones.as_slice().iter();
            if zones.any(|zone| zone.core.table.storage.memory().rows().is_some()) {
                headers::retention::install();
            }
            if get_main_conf(parser).zones.meters.get_counters().is_some() {
                meter::install_filters();
            }
            if get_main_conf(parser).zones.meters.has_message_limits.get() {
                websocket::install_header_filter();
            }
            Ok(())
        })
    }
}

unsafe extern "C" fn install_pacing_filters(cf: *mut ngx_conf_t) -> ngx_int_t {
    // SAFETY: nginx passes its parser, after `init_main_conf`.
    unsafe {
        run_hook(cf, |parser| {
            let mut zones = get_main_conf(parser).zones.as_slice().iter();
            if zones.any(|zone| zone.resolved.bandwidth.is_some()) {
                bandwidth::install_filters();
            }
            Ok(())
        })
    }
}

unsafe extern "C" fn create_registry(cycle: *mut ngx_cycle_t) -> *mut c_void {
    // SAFETY: nginx passes the new cycle, after it has assigned the module's index.
    unsafe { Registry::create(&*cycle, ngx_origin_limit_core_module.index).cast() }
}

/// Runs once the configuration is accepted. It always succeeds, because a failure terminates nginx.
unsafe extern "C" fn commit_registry(cycle: *mut ngx_cycle_t) -> ngx_int_t {
    // SAFETY: nginx passes the new cycle, which is fully parsed.
    catch_panic((), || unsafe {
        Registry::from_cycle(&*cycle).commit(Log::from_raw((*cycle).log));
    });
    OK
}

/// The `http` block's counterpart of [`commit_registry`].
unsafe extern "C" fn commit_main_conf(cycle: *mut ngx_cycle_t) -> ngx_int_t {
    // SAFETY: nginx passes the new cycle, which serves no request yet. It has no HTTP context
    // without an `http` block.
    catch_panic((), || unsafe {
        let http = (*(*cycle).conf_ctx.add(ngx_http_module.index)).cast::<ngx_http_conf_ctx_t>();
        let Some(http) = http.as_ref() else {
            return;
        };
        let main_conf = &*(*http.main_conf.add(process::module_index())).cast::<MainConf>();
        let core_conf = &mut *(*http.main_conf.add(ngx_http_core_module.ctx_index))
            .cast::<ngx_http_core_main_conf_t>();
        let mut variables = core_conf.variables.as_slice::<ngx_http_variable_t>().iter();
        main_conf
            .proxy_host_index
            .set(variables.position(|variable| variable.name.as_bytes() == b"proxy_host"));
        key_headers::install_header_handlers(main_conf, core_conf);
        state::activate(main_conf);
        main_conf.commit();
    });
    OK
}

unsafe extern "C" fn init_process(_: *mut ngx_cycle_t) -> ngx_int_t {
    // The cache manager and the cache loader serve no requests.
    if !process::has_role(NGX_PROCESS_HELPER) {
        catch_panic((), runtime::start_worker);
    }
    OK
}

unsafe extern "C" fn exit_process(_: *mut ngx_cycle_t) {
    catch_panic((), runtime::stop_worker);
}
