//! nginx's result codes, in the type that its callbacks return.

use nginx_sys::{self as ffi, ngx_int_t};

pub const OK: ngx_int_t = ffi::NGX_OK as ngx_int_t;
pub const ERROR: ngx_int_t = ffi::NGX_ERROR as ngx_int_t;
pub const AGAIN: ngx_int_t = ffi::NGX_AGAIN as ngx_int_t;
pub const DONE: ngx_int_t = ffi::NGX_DONE as ngx_int_t;
pub const DECLINED: ngx_int_t = ffi::NGX_DECLINED as ngx_int_t;
pub const INTERNAL_SERVER_ERROR: ngx_int_t = ffi::NGX_HTTP_INTERNAL_SERVER_ERROR as ngx_int_t;
pub const CLIENT_CLOSED_REQUEST: ngx_int_t = ffi::NGX_HTTP_CLIENT_CLOSED_REQUEST as ngx_int_t;
