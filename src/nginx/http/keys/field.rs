//! Keys that are read from the request body. Each has a hidden variable, which caches its value.

use nginx_sys::*;

use super::parameters::find_parameter;
use crate::admission::credential::field::{BodyFormat, Field, FieldValue};
use crate::config::{KeySource, ParameterKind};
use crate::nginx::conf::key::DefinedKey;
use crate::nginx::http::state;
use crate::nginx::sys::accessors::ol_set_variable;
use crate::nginx::sys::body::{self, BodyReader};
use crate::nginx::sys::log::catch_panic;
use crate::nginx::sys::parser::{ConfigFailure, Parser};
use crate::nginx::sys::request::{Request, to_ngx_str};
use crate::nginx::sys::status::OK;

/// Does nothing unless `key` has `field=`. The configuration must keep `key` at its address.
pub fn add_field_variable(parser: &Parser, key: &DefinedKey) -> Result<(), ConfigFailure> {
    let key_address = std::ptr::from_ref(key) as usize;
    key.spec.field_variable().map_or(Ok(()), |name| {
        parser.add_variable(
            &name,
            NGX_HTTP_VAR_NOHASH,
            Some(get_field_variable),
            key_address,
        )
    })
}

/// The variable is empty, and is not cached, until the whole body has been read.
unsafe extern "C" fn get_field_variable(
    raw_request: *mut ngx_http_request_t,
    variable: *mut ngx_http_variable_value_t,
    key_address: usize,
) -> ngx_int_t {
    // SAFETY: nginx passes a live request and a writable `variable`. `key_address` points to a key
    // that the configuration owns, and the value is in the request's pool.
    unsafe {
        let request = Request::from_raw(raw_request).main();
        let (key, is_available) = (
            &*(key_address as *const DefinedKey),
            body::is_available(request),
        );
        let value = catch_panic(None, || is_available.then(|| read_field(key, &request))?);
        ol_set_variable(
            variable,
            to_ngx_str(value.unwrap_or_default()),
            is_available,
        );
    }
    OK
}

/// Returns `None` if the request has no usable value. A conflict also marks it as ambiguous.
fn read_field<'r>(key: &DefinedKey, request: &'r Request) -> Option<&'r [u8]> {
    let KeySource::Field(path) = &key.spec.source else {
        return None;
    };
    let field = Field {
        path,
        normalization: key.spec.normalization,
    };
    let format = BodyFormat::from_headers(request.headers()).ok()?;
    let argument = find_parameter(ParameterKind::Argument, path, true, request);
    match (field.read_value(&format, || BodyReader::new(request), argument)).ok()? {
        FieldValue::Unique(value) => request.concat_in_pool(&[&value]),
        FieldValue::Absent => None,
        FieldValue::Conflicting => {
            state::add_ambiguous_header(request, key.argument_bit.get());
            None
        }
    }
}
