//! A request's key in a zone.

mod field;
mod parameters;

use std::borrow::Cow;

use nginx_sys::NGX_HTTP_OPTIONS;

pub use self::field::add_field_variable;
use super::state;
use crate::admission::credential;
use crate::config::{ADDRESS_KEY_PREFIX, KeyFormat, KeySource, ParameterKind, PrefixLengths};
use crate::nginx::adapter::format_client_network;
use crate::nginx::conf::key::{DefinedKey, KeyFastPath, ZoneKey};
use crate::nginx::conf::zone::Zone;
use crate::nginx::runtime::Worker;
use crate::nginx::sys::client::Client;
use crate::nginx::sys::request::Request;

/// Empty if the request skips the zone.
#[inline(always)]
pub fn evaluate_zone_key<'r>(key: &ZoneKey, request: &'r Request) -> &'r [u8] {
    if let KeyFastPath::BinaryAddress = key.fast_path
        && let Some(bytes) = request.ipv4_bytes()
    {
        return bytes;
    }
    evaluate_text_key(key, request)
}

#[inline(never)]
fn evaluate_text_key<'r>(key: &ZoneKey, request: &'r Request) -> &'r [u8] {
    let text = match &key.fast_path {
        KeyFastPath::Network(prefixes) => return format_client_network(*prefixes, request),
        KeyFastPath::Defined(defined) => evaluate_defined_key(defined, request),
        KeyFastPath::None | KeyFastPath::BinaryAddress => match key.inputs.get() {
            Some(inputs) => parameters::evaluate_key(key, inputs, request),
            None => key.value.evaluate(request),
        },
    };
    normalize_scheme(key, text, key.references_authorization, request)
}

/// Whether the request repeats, with different values, a header or an argument that the key has
/// just read.
#[inline(always)]
pub fn is_ambiguous(key: &ZoneKey, request: &Request) -> bool {
    key.headers.get() != 0 && key.headers.get() & state::ambiguous_headers(request) != 0
}

/// Counts an empty key once per request, however often it is evaluated. Preflights are not counted.
#[inline(never)]
pub fn count_empty_key(zone: &'static Zone, request: Option<&Request>) {
    let is_new = |request| !is_preflight(request) && state::mark_empty_key(request, zone.bit);
    if request.is_none_or(is_new) {
        zone.core.count_empty_key(&Worker);
    }
}

/// Normalizes a key that Lua passes, as far as it is the zone's own key or the `Authorization` header.
#[inline(always)]
pub fn normalize_lua_key<'r>(
    key: &ZoneKey,
    text: &'r [u8],
    is_known_part: bool,
    request: &'r Request,
) -> &'r [u8] {
    let text = match (key.inputs.get(), key.format) {
        (Some(inputs), _) if key.value.evaluate(request) == text => {
            parameters::evaluate_key(key, inputs, request)
        }
        (_, KeyFormat::Credential(_, normalization))
            if normalization.ignores_case && !text.starts_with(ADDRESS_KEY_PREFIX) =>
        {
            return copy_to_pool(normalization.apply(text), request);
        }
        _ => text,
    };
    normalize_scheme(key, text, is_known_part, request)
}

/// `text`, with the `Authorization` header in canonical form. Unless `is_known_part`, the header
/// must be all of the text: a client could otherwise send any part of its key, to change that part.
#[inline(always)]
fn normalize_scheme<'r>(
    key: &ZoneKey,
    text: &'r [u8],
    is_known_part: bool,
    request: &'r Request,
) -> &'r [u8] {
    #[inline(never)]
    fn replace_header<'r>(text: &[u8], header: &[u8], request: &'r Request) -> Option<&'r [u8]> {
        let canonical = credential::normalize_authorization(header)?;
        let start = memchr::memmem::find(text, header)?;
        request.concat_in_pool(&[&text[..start], &canonical, &text[start + header.len()..]])
    }
    let header = key
        .authorization
        .get()
        .map(|header| header.evaluate(request));
    let header = header.filter(|&header| is_known_part || header == text);
    (header.and_then(|header| replace_header(text, header, request))).unwrap_or(text)
}

/// The value of an `origin_limit_key`.
#[inline]
pub fn evaluate_defined_key<'r>(key: &DefinedKey, request: &'r Request) -> &'r [u8] {
    let header = key
        .header
        .map_or(&[][..], |header| header.evaluate(request).trim_ascii());
    let mut credential = match &key.spec.source {
        KeySource::Address => return format_client_network(key.spec.prefixes, request),
        KeySource::Header(_) | KeySource::Field(_) => header,
        KeySource::Bearer => credential::parse_bearer_token(header).unwrap_or_default(),
        KeySource::Basic => read_basic_user(header, request),
        KeySource::Parameter(kind, name) => read_parameter(key, *kind, name, request),
    };
    if key.spec.normalization.ignores_case {
        credential = copy_to_pool(key.spec.normalization.apply(credential), request);
    }
    if !credential.is_empty() || is_preflight(request) {
        return credential;
    }
    get_address_key(key.spec.prefixes, request)
}

#[inline(never)]
fn read_basic_user<'r>(header: &[u8], request: &'r Request) -> &'r [u8] {
    let user = credential::decode_basic_user(header);
    (user.and_then(|user| request.concat_in_pool(&[user.trim_ascii()]))).unwrap_or_default()
}

/// Empty if the parameter is absent or has conflicting values. A conflict in the query also marks
/// the request as ambiguous.
#[inline(never)]
fn read_parameter<'r>(
    key: &DefinedKey,
    kind: ParameterKind,
    name: &str,
    request: &'r Request,
) -> &'r [u8] {
    match parameters::find_parameter(kind, name, true, request) {
        Some(parameter) if !parameter.has_conflict => copy_to_pool(parameter.key, request),
        Some(_) if kind == ParameterKind::Argument => {
            state::add_ambiguous_header(request, key.argument_bit.get());
            &[]
        }
        Some(_) | None => &[],
    }
}

/// The key of a request without a usable credential.
fn get_address_key(prefixes: PrefixLengths, request: &Request) -> &[u8] {
    (request.concat_in_pool(&[ADDRESS_KEY_PREFIX, format_client_network(prefixes, request)]))
        .unwrap_or(ADDRESS_KEY_PREFIX)
}

/// Empty if memory has run out.
#[inline]
fn copy_to_pool<'r>(text: Cow<'r, [u8]>, request: &'r Request) -> &'r [u8] {
    match text {
        Cow::Borrowed(text) => text,
        Cow::Owned(text) => request.concat_in_pool(&[&text]).unwrap_or_default(),
    }
}

/// Whether the request is a CORS preflight, with which browsers send no credential.
pub fn is_preflight(request: &Request) -> bool {
    request.method() == NGX_HTTP_OPTIONS
        && ["Origin", "Access-Control-Request-Method"]
            .iter()
            .all(|name| request.find_header(name).is_some())
}
