//! Reads a location's configuration of nginx's `auth_request` module.

use nginx_sys::{ngx_array_t, ngx_http_variable_t, ngx_str_t};

use crate::nginx::sys::parser::Parser;

/// The layout of `ngx_http_auth_request_conf_t`.
#[repr(C)]
struct AuthRequestConf {
    uri: ngx_str_t,
    /// One for each `auth_request_set`. Each starts with its variable's index.
    variables: *const ngx_array_t,
}

fn find_conf(parser: &Parser) -> Option<&AuthRequestConf> {
    let conf = parser.find_location_conf("ngx_http_auth_request_module")?;
    // SAFETY: `AuthRequestConf` has the layout of that configuration.
    Some(unsafe { &*conf.cast::<AuthRequestConf>() }).filter(|conf| !conf.uri.is_empty())
}

/// The `auth_request` module must have merged the current block.
pub fn is_enabled(parser: &Parser) -> bool {
    find_conf(parser).is_some()
}

/// Returns the names of the `auth_request_set` variables of the current, merged block.
pub fn get_variable_names(parser: &Parser) -> Vec<String> {
    // SAFETY: a merged block has an array or null, and each index is one of the core's variables.
    unsafe {
        let Some(array) = find_conf(parser).and_then(|conf| conf.variables.as_ref()) else {
            return Vec::new();
        };
        let core_variables = (*parser.core_main_conf())
            .variables
            .as_slice::<ngx_http_variable_t>();
        let get_variable_index =
            |index: usize| *array.elts.byte_add(index * array.size).cast::<usize>();
        (0..array.nelts)
            .map(|index| core_variables[get_variable_index(index)].name.to_string())
            .collect()
    }
}
