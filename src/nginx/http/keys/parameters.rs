//! Keys that are read from a query argument or a cookie.
//!
//! `$arg_NAME` and `$cookie_NAME` keep the bytes that the client sent, because a configuration may
//! pass them to a backend. If those are not normalized, the key is evaluated with the normalized
//! values in their stead, and the request's variables are restored afterwards.

use std::borrow::Cow;
use std::ffi::c_void;

use smallvec::SmallVec;

use super::{copy_to_pool, get_address_key};
use crate::admission::credential::parameter::{self, Parameter};
use crate::config::{ParameterKind, PrefixLengths};
use crate::nginx::conf::key::{KeyInputs, ParameterVariable, ZoneKey};
use crate::nginx::conf::main_conf::MainConf;
use crate::nginx::http::state;
use crate::nginx::sys::accessors::{ol_read_without_side_effects, ol_set_variable};
use crate::nginx::sys::request::{Request, to_ngx_str};
use crate::nginx::sys::value::ComplexValue;

/// With `uses_original_query`, an argument that a rewrite has dropped is still found.
#[inline]
pub fn find_parameter<'r>(
    kind: ParameterKind,
    name: &str,
    uses_original_query: bool,
    request: &'r Request,
) -> Option<Parameter<'r>> {
    let name = name.as_bytes();
    if kind == ParameterKind::Cookie {
        let lines = (request.headers())
            .filter_map(|(header, line)| header.eq_ignore_ascii_case(b"cookie").then_some(line));
        return parameter::find_cookie(lines, name);
    }
    // SAFETY: the request is live, and both strings are in its pool.
    let (query, target) = unsafe {
        let raw = &*request.as_ptr();
        (raw.args.as_bytes(), raw.unparsed_uri.as_bytes())
    };
    match parameter::find_argument(query, name) {
        None if uses_original_query => {
            parameter::find_argument(parameter::extract_query(target), name)
        }
        found => found,
    }
}

/// What one variable holds while the key is evaluated.
struct Substitution<'r> {
    index: usize,
    raw: &'r [u8],
    normalized: &'r [u8],
    /// `normalized` is the client's address, because a cookie has conflicting values.
    is_address: bool,
}

#[inline]
fn find_substitution<'r>(
    key: &ZoneKey,
    inputs: &KeyInputs,
    variable: &ParameterVariable,
    request: &'r Request,
) -> Substitution<'r> {
    let ParameterVariable { kind, index, .. } = *variable;
    // A derived variable may have been cached before the rewrite.
    let uses_original_query = !inputs.derived.is_empty();
    let found = find_parameter(kind, &variable.name, uses_original_query, request);
    let has_conflict = found.as_ref().is_some_and(|found| found.has_conflict);
    let is_address = has_conflict && kind == ParameterKind::Cookie;
    if has_conflict && kind == ParameterKind::Argument {
        state::add_ambiguous_header(request, key.argument_bit.get());
    }
    let (raw, normalized) = match found {
        Some(found) if is_address => (
            found.raw,
            get_address_key(PrefixLengths::DEFAULT, request).into(),
        ),
        Some(found) => (found.raw, found.key),
        // Some versions of nginx also find a cookie after a comma.
        None if kind == ParameterKind::Cookie => {
            let raw = ComplexValue::Variable(index).evaluate(request);
            (raw, parameter::decode_cookie(raw))
        }
        None => (&[][..], Cow::default()),
    };
    Substitution {
        index,
        raw,
        normalized: copy_to_pool(normalized, request),
        is_address,
    }
}

/// Evaluates `key` with normalized parameters, and marks the request if an argument conflicts.
#[inline(never)]
pub fn evaluate_key<'r>(key: &ZoneKey, inputs: &KeyInputs, request: &'r Request) -> &'r [u8] {
    if inputs.is_single_parameter {
        return find_substitution(key, inputs, &inputs.parameters[0], request).normalized;
    }
    let substitutions: SmallVec<_, 4> = (inputs.parameters.iter())
        .map(|variable| find_substitution(key, inputs, variable, request))
        .collect();
    let is_unchanged = |substitution: &Substitution| {
        ComplexValue::Variable(substitution.index).evaluate(request) == substitution.normalized
    };
    if substitutions.iter().all(is_unchanged) {
        return key.value.evaluate(request);
    }
    let mut text = &[][..];
    restore_variables_after(request, || {
        substitute_variables(inputs, &substitutions, request);
        text = key.value.evaluate(request);
    });
    // A `map` that does not know the address must not let the request skip the zone.
    match text.is_empty() && substitutions.iter().any(|entry| entry.is_address) {
        true => get_address_key(PrefixLengths::DEFAULT, request),
        false => text,
    }
}

/// Gives the parameters their normalized values, and recomputes what is derived from them.
fn substitute_variables(inputs: &KeyInputs, substitutions: &[Substitution], request: &Request) {
    // The `set` that has run is the one that yields the variable's current value.
    let executed: SmallVec<_, 4> = (inputs.derived.iter())
        .map(|variable| {
            let mut assignments = variable.assignments.iter().peekable();
            assignments.peek()?;
            let current_value = ComplexValue::Variable(variable.index).evaluate(request);
            Some((
                current_value,
                assignments.find(|value| value.evaluate(request) == current_value),
            ))
        })
        .collect();
    for substitution in substitutions {
        set_variable(request, substitution.index, Some(substitution.normalized));
    }
    for (variable, executed) in inputs.derived.iter().zip(executed) {
        let value = executed.map(|(current_value, assignment)| match assignment {
            Some(assignment) => assignment.evaluate(request),
            // Its inputs have changed since, so only the parameters in its text can be replaced.
            None => (substitutions.iter()).fold(current_value, |text, entry| {
                replace_raw(text, entry, request)
            }),
        });
        set_variable(request, variable.index, value);
    }
}

fn replace_raw<'r>(text: &'r [u8], substitution: &Substitution, request: &'r Request) -> &'r [u8] {
    let Substitution {
        raw, normalized, ..
    } = *substitution;
    let start = memchr::memmem::find(text, raw).filter(|_| !raw.is_empty());
    start
        .and_then(|start| {
            request.concat_in_pool(&[&text[..start], normalized, &text[start + raw.len()..]])
        })
        .unwrap_or(text)
}

/// `None` clears the cached value, so that the variable is computed again.
fn set_variable(request: &Request, index: usize, value: Option<&[u8]>) {
    // SAFETY: `index` is one of the request's variables, and `value` lives as long as the request.
    unsafe {
        let variable = (*request.as_ptr()).variables.add(index);
        match value {
            Some(value) => ol_set_variable(variable, to_ngx_str(value), true),
            None => variable.write_bytes(0, 1),
        }
    }
}

fn restore_variables_after<F: FnMut()>(request: &Request, mut action: F) {
    unsafe extern "C" fn call<F: FnMut()>(action: *mut c_void) {
        // SAFETY: it is the closure below, to which nothing else refers now.
        unsafe { (*action.cast::<F>())() }
    }
    let state_index = MainConf::current().map_or(0, |main| main.state_index.get());
    // SAFETY: the request is live and has variables, and `action` outlives the call.
    unsafe {
        ol_read_without_side_effects(
            request.as_ptr(),
            state_index,
            call::<F>,
            (&raw mut action).cast(),
        );
    }
}
