//! Replaces the handlers of the `$http_` variables on which keys may depend.
//!
//! nginx joins the lines of a repeated header, which would give a client a new key for each
//! request. Here equal lines are variable, and lines that differ mark the request. Intercepting the
//! variable, and not the key, covers `map`, `set` and Lua as well.

use std::collections::HashMap;

use nginx_sys::*;

use super::state;
use crate::admission::credential::{self, HeaderLines};
use crate::config::{KeySource, ParameterKind, iter_variable_names};
use crate::nginx::conf::key::{HeaderSet, KeyHeader, ZoneKey};
use crate::nginx::conf::main_conf::MainConf;
use crate::nginx::sys::accessors::ol_set_variable;
use crate::nginx::sys::log::catch_panic;
use crate::nginx::sys::request::{Request, to_ngx_str};
use crate::nginx::sys::status::{ERROR, OK};
use crate::nginx::sys::value::ComplexValue;

const PREFIX: &str = "http_";
const AUTHORIZATION: &str = "authorization";

/// nginx's own variables that a configuration may set. They come from no header.
const SETTABLE: [&str; 4] = ["args", "limit_rate", "proxy_host", "proxy_port"];

/// # Safety
///
/// `core` belongs to the same configuration as `main`, which is accepted and serves no request yet.
pub unsafe fn install_header_handlers(
    main: &'static MainConf,
    core: &mut ngx_http_core_main_conf_t,
) {
    // SAFETY: both are arrays of variables.
    let (variables, prefixes) = unsafe {
        (
            core.variables.as_slice_mut::<ngx_http_variable_t>(),
            core.prefix_variables.as_slice_mut::<ngx_http_variable_t>(),
        )
    };
    let indexes: HashMap<String, usize> =
        (variables.iter().map(|variable| variable.name.to_string()))
            .zip(0..)
            .collect();
    let is_changeable =
        |&index: &usize| variables[index].flags & NGX_HTTP_VAR_CHANGEABLE as ngx_uint_t != 0;
    // A `map` or a `geo` may define a variable with such a name, which no header must replace.
    let find_header = |variable: &str| {
        let name = variable
            .strip_prefix(PREFIX)
            .filter(|name| !credential::is_list_header(name))?;
        let index = indexes
            .get(variable)
            .filter(|index| !is_changeable(index))?;
        Some((name.to_owned(), *index))
    };
    let mut all_headers = Vec::from_iter(indexes.keys().filter_map(|name| find_header(name)));
    all_headers.sort();

    let find_headers = |name: String| {
        if let Some(key) = main.keys.iter().find(|key| key.spec.variable == name) {
            return Vec::from_iter(
                key.spec
                    .header_variable()
                    .and_then(|name| find_header(&name)),
            );
        }
        // An `if` or Lua may derive it from any header.
        match indexes.get(&name).is_some_and(is_changeable) && !SETTABLE.contains(&&*name) {
            true => all_headers.clone(),
            false => Vec::from_iter(find_header(&name)),
        }
    };
    let mut intercepted: Vec<usize> = Vec::new();
    let zone_keys = (main.zones.as_slice().iter()).map(|zone| (&zone.core.spec.key, &zone.key));
    let tenant_keys = main.iter_upstreams().filter_map(|upstream| {
        let text = upstream.gate.queue.as_ref()?.spec.fair.as_ref();
        text.zip(upstream.fair_key.as_ref())
    });
    let keys = Vec::from_iter(zone_keys.chain(tenant_keys));
    for &(text, key) in &keys {
        for (name, index) in iter_variable_names(text).flat_map(find_headers) {
            let bit_index = intercepted
                .iter()
                .position(|&other| other == index)
                .unwrap_or_else(|| {
                    intercepted.push(index);
                    intercepted.len() - 1
                });
            key.headers.update(|headers| headers | get_bit(bit_index));
            if name == AUTHORIZATION {
                key.authorization.set(Some(ComplexValue::Variable(index)));
            }
        }
    }

    let is_derived =
        |name: &str| indexes.get(name).is_some_and(is_changeable) && !SETTABLE.contains(&name);
    assign_argument_bits(main, &keys, intercepted.len(), is_derived);

    let describe = |(bit_index, &index): (usize, &usize)| KeyHeader {
        name: variables[index].name.to_string().split_off(PREFIX.len()),
        bit: get_bit(bit_index),
        nginx_handler: variables[index].get_handler,
        nginx_data: variables[index].data,
    };
    let headers = main
        .key_headers
        .get_or_init(|| intercepted.iter().enumerate().map(describe).collect());
    for (header, index) in headers.iter().zip(intercepted) {
        variables[index].get_handler = Some(get_indexed_header);
        variables[index].data = std::ptr::from_ref(header) as usize;
    }
    let any = prefixes
        .iter_mut()
        .find(|prefix| prefix.name.as_bytes() == PREFIX.as_bytes());
    if let Some(any) = any.filter(|_| !headers.is_empty()) {
        main.any_header_handler
            .set(any.get_handler.replace(get_header_by_name));
    }
}

/// Gives a bit, from index `first_index` on, to each `query=` and `field=` key, and to each key that
/// reads `$arg_`. A key with a variable that `is_derived` may depend on any of the former.
fn assign_argument_bits(
    main: &MainConf,
    keys: &[(&String, &ZoneKey)],
    first_index: usize,
    is_derived: impl Fn(&str) -> bool,
) {
    let mut bits = (first_index..).map(get_bit);
    let query_keys = (main.keys.iter()).filter(|key| {
        matches!(
            key.spec.source,
            KeySource::Parameter(ParameterKind::Argument, _) | KeySource::Field(_)
        )
    });
    for (query_key, bit) in query_keys.zip(&mut bits) {
        query_key.argument_bit.set(bit);
        for (text, key) in keys {
            if iter_variable_names(text)
                .any(|name| name == query_key.spec.variable || is_derived(&name))
            {
                key.headers.update(|headers| headers | bit);
            }
        }
    }
    let keys_with_inputs = keys.iter().filter(|(_, key)| key.inputs.get().is_some());
    for ((_, key), bit) in keys_with_inputs.zip(bits) {
        key.argument_bit.set(bit);
        key.headers.update(|headers| headers | bit);
    }
}

/// Indexes past the last bit share it.
fn get_bit(bit_index: usize) -> HeaderSet {
    1 << bit_index.min(HeaderSet::BITS as usize - 1)
}

/// `None` defers to nginx's handler: the header is missing, or its lines conflict.
#[inline]
fn read_header<'r>(request: &'r Request, header: &KeyHeader) -> Option<&'r [u8]> {
    let mut lines = HeaderLines::None;
    for (name, line) in request.headers() {
        if credential::has_name(name, header.name.as_bytes()) {
            lines = lines.merge(line);
        }
    }
    let value = match lines {
        HeaderLines::None => return None,
        HeaderLines::One(value) => value,
        HeaderLines::Conflicting => {
            state::add_ambiguous_header(request, header.bit);
            return None;
        }
    };
    if header.name == AUTHORIZATION
        && let Some(canonical) = credential::normalize_authorization_variable(value)
    {
        return request.concat_in_pool(&[&canonical]);
    }
    Some(value)
}

unsafe extern "C" fn get_indexed_header(
    r: *mut ngx_http_request_t,
    variable: *mut ngx_http_variable_value_t,
    header: usize,
) -> ngx_int_t {
    // SAFETY: nginx passes a live request, the value to fill, and the data that `install` set.
    unsafe {
        let (request, header) = (Request::from_raw(r), &*(header as *const KeyHeader));
        let Some(value) = catch_panic(None, || read_header(&request, header)) else {
            return (header.nginx_handler).map_or(ERROR, |get| get(r, variable, header.nginx_data));
        };
        ol_set_variable(variable, to_ngx_str(value), true);
    }
    OK
}

/// For variables that are looked up by name, as Lua does.
unsafe extern "C" fn get_header_by_name(
    r: *mut ngx_http_request_t,
    variable: *mut ngx_http_variable_value_t,
    name: usize,
) -> ngx_int_t {
    let Some(main) = MainConf::current() else {
        return ERROR;
    };
    // SAFETY: nginx passes a live request, the value to fill, and the variable's whole name.
    unsafe {
        let header_name = (*(name as *const ngx_str_t))
            .as_bytes()
            .strip_prefix(PREFIX.as_bytes());
        let mut headers = main.key_headers.get().into_iter().flatten();
        match headers.find(|header| Some(header.name.as_bytes()) == header_name) {
            Some(header) => get_indexed_header(r, variable, std::ptr::from_ref(header) as usize),
            None => (main.any_header_handler.get()).map_or(ERROR, |get| get(r, variable, name)),
        }
    }
}
