//! Declarations for the C files. Access request bitfields only through these.

use nginx_sys::*;

/// `NGX_STREAM_MODULE`, which the bindings lack if nginx is configured without `--with-stream`.
pub const STREAM_MODULE_TYPE: ngx_uint_t = 0x4d52_5453;

unsafe extern "C" {
    pub fn ol_stream_get_variable_index(cf: *mut ngx_conf_t, name: *mut ngx_str_t) -> ngx_int_t;
    pub fn ol_stream_compile_script(
        cf: *mut ngx_conf_t,
        text: *mut ngx_str_t,
    ) -> *mut std::ffi::c_void;
    pub fn ol_stream_get_variable_names(cf: *mut ngx_conf_t) -> *const ngx_array_t;

    pub fn ol_write_log(level: ngx_uint_t, log: *mut ngx_log_t, text: *const u8, length: usize);
    pub fn ol_is_from_cache(r: *mut ngx_http_request_t) -> bool;
    pub fn ol_may_use_error_page(r: *mut ngx_http_request_t) -> bool;
    pub fn ol_skip_expect(r: *mut ngx_http_request_t);
    pub fn ol_read_without_side_effects(
        r: *mut ngx_http_request_t,
        preserved_index: ngx_uint_t,
        read: unsafe extern "C" fn(*mut std::ffi::c_void),
        data: *mut std::ffi::c_void,
    );
    pub fn ol_increment_request_count(r: *mut ngx_http_request_t);
    pub fn ol_omit_body(r: *mut ngx_http_request_t);
    pub fn ol_is_location(conf: *mut ngx_http_core_loc_conf_t) -> bool;
    pub fn ol_get_variable(r: *mut ngx_http_request_t, index: ngx_uint_t) -> ngx_str_t;
    pub fn ol_set_variable(v: *mut ngx_http_variable_value_t, value: ngx_str_t, is_cacheable: bool);
    pub fn ol_add_read_event(fd: ngx_fd_t, on_readable: ngx_event_handler_pt) -> ngx_int_t;

    pub fn ol_is_background(r: *mut ngx_http_request_t) -> bool;
    pub fn ol_has_response_begun(r: *mut ngx_http_request_t) -> bool;
    pub fn ol_has_client_disconnected(r: *mut ngx_http_request_t) -> bool;
    pub fn ol_is_upgraded(r: *mut ngx_http_request_t) -> bool;
    pub fn ol_enable_lingering_close(r: *mut ngx_http_request_t);
    pub fn ol_was_request_sent(u: *mut ngx_http_upstream_t) -> bool;
    pub fn ol_was_closed_while_idle(u: *mut ngx_http_upstream_t) -> bool;
    pub fn ol_get_stale_seconds(r: *mut ngx_http_request_t, is_served_on_error: *mut bool) -> i64;
    pub fn ol_force_stale_response(r: *mut ngx_http_request_t);
    pub fn ol_clean_up_upstream(r: *mut ngx_http_request_t);
}
