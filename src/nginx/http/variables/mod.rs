//! `origin_limit_key` and the module's variables in the `http` block.

pub(super) mod charged;

use nginx_sys::*;

use super::{keys, meter};
use crate::config::KeySpec;
use crate::nginx::adapter::variables::{self, format_number, set_variable};
use crate::nginx::conf::main_conf::MainConf;
use crate::nginx::sys::client::Client;
use crate::nginx::sys::parser::{ConfigFailure, Parser};
use crate::nginx::sys::request::Request;

/// Returns `None` to leave the variable unset.
type VariableGetter = fn(&Request) -> Option<&[u8]>;

/// The variables that the `stream` block does not have.
const HTTP_VARIABLES: &[(&str, VariableGetter)] = &[
    ("origin_limit_model", meter::get_model),
    ("origin_limit_input_tokens", |request| {
        format_number(request, meter::get_usage(request)?.input)
    }),
    ("origin_limit_output_tokens", |request| {
        format_number(request, meter::get_usage(request)?.output)
    }),
];

pub fn register_variables(parser: &Parser) -> Result<(), ConfigFailure> {
    for (index, (name, _)) in HTTP_VARIABLES.iter().enumerate() {
        Request::add_variable(parser, name, get_http_variable, index)?;
    }
    charged::register(parser)?;
    variables::register_variables::<Request>(parser)
}

/// Raises `variables_hash_bucket_size` to at least 128. A bucket of the default 64 bytes holds only
/// one of this module's names, so beside other modules nginx would warn that it cannot build the hash.
/// Call it after the core module has applied its defaults.
pub fn raise_hash_bucket_size(parser: &Parser) {
    const MIN_BUCKET_SIZE: ngx_uint_t = 128;
    // SAFETY: the core configuration is valid, and only this thread uses it during parsing.
    let bucket_size = unsafe { &mut (*parser.core_main_conf()).variables_hash_bucket_size };
    *bucket_size = MIN_BUCKET_SIZE.max(*bucket_size);
}

pub fn parse_key_directive(
    main_conf: &mut MainConf,
    parser: &Parser,
    arguments: &[&str],
) -> Result<(), ConfigFailure> {
    let key = variables::define_key::<Request>(parser, KeySpec::parse(arguments)?)?;
    keys::add_field_variable(parser, &key)?;
    main_conf.keys.push(key);
    Ok(())
}

unsafe extern "C" fn get_http_variable(
    raw_request: *mut ngx_http_request_t,
    variable: *mut ngx_http_variable_value_t,
    index: usize,
) -> ngx_int_t {
    // SAFETY: nginx passes a live request and a writable `variable`.
    unsafe { set_variable(raw_request, variable, HTTP_VARIABLES[index].1) }
}
