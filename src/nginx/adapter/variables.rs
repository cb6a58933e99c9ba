//! `$origin_limit_addr`, `origin_limit_key`, and the variables that describe a decision.

use core::fmt::NumBuffer;
use std::rc::Rc;

use nginx_sys::*;

use super::{LimitedClient, format_client_network};
use crate::admission::{Outcome, RequestState};
use crate::config::{ConfigError, KeySpec, PrefixLengths};
use crate::limiter::SECOND;
use crate::nginx::conf::key::DefinedKey;
use crate::nginx::sys::accessors::ol_set_variable;
use crate::nginx::sys::client::Client;
use crate::nginx::sys::log::catch_panic;
use crate::nginx::sys::parser::{ConfigFailure, Parser};
use crate::nginx::sys::request::to_ngx_str;
use crate::nginx::sys::status::OK;

/// Returns `None` to leave the variable unset.
type VariableGetter<C> = for<'client> fn(&'client C, &RequestState) -> Option<&'client [u8]>;

const fn get_decision_variables<C: LimitedClient>() -> &'static [(&'static str, VariableGetter<C>)]
{
    &[
        ("origin_limit_status", |_, state| {
            Some(state.get_status()?.name().as_bytes())
        }),
        ("origin_limit_tier", |_, state| {
            Some(state.get_outcome()?.tier.name().as_bytes())
        }),
        ("origin_limit_zone", |_, state| {
            Some(state.get_outcome()?.zone.name().as_bytes())
        }),
        ("origin_limit_source", |_, state| {
            Some(state.get_outcome()?.source.name().as_bytes())
        }),
        ("origin_limit_reason", |_, state| {
            Some(state.get_outcome()?.reason?.name().as_bytes())
        }),
        ("origin_limit_id", |client, state| {
            let outcome = state.get_outcome().filter(Outcome::has_key)?;
            client.concat_in_pool(&[outcome.id.to_string().as_bytes()])
        }),
        ("origin_limit_label", |client, state| {
            let name = state.get_outcome()?.get_key_name(client)?;
            let label = Some(name.label().as_bytes()).filter(|label| !label.is_empty())?;
            client.concat_in_pool(&[label])
        }),
        ("origin_limit_limit", |client, state| {
            let outcome = state.get_outcome().filter(Outcome::has_key)?;
            format_number(client, outcome.limit)
        }),
        ("origin_limit_used", |client, state| {
            format_number(client, state.get_outcome()?.used?)
        }),
        ("origin_limit_remaining", |client, state| {
            let remaining = (state
                .find_tightest_quota()
                .map(|check| check.get_remaining()))
            .or_else(|| Some(state.get_outcome()?.remaining))?;
            format_number(client, remaining)
        }),
        ("origin_limit_retry_after", |client, state| {
            format_number(client, state.refusal?.retry_after?)
        }),
        ("origin_limit_delay", |client, state| {
            state.get_status()?;
            let (delay_ms, mut buffers) = (
                state.get_total_delay_ms(),
                [NumBuffer::new(), NumBuffer::new()],
            );
            let [seconds_buffer, ms_buffer] = &mut buffers;
            // Adding 1000 pads the milliseconds to three digits after a leading "1".
            let padded_ms = (SECOND + delay_ms % SECOND)
                .format_into(ms_buffer)
                .as_bytes();
            client.concat_in_pool(&[
                (delay_ms / SECOND).format_into(seconds_buffer).as_bytes(),
                b".",
                &padded_ms[1..],
            ])
        }),
    ]
}

pub fn format_number(client: &impl Client, number: u64) -> Option<&[u8]> {
    client.concat_in_pool(&[number.format_into(&mut NumBuffer::new()).as_bytes()])
}

pub fn register_variables<C: LimitedClient>(parser: &Parser) -> Result<(), ConfigFailure> {
    for (index, (name, _)) in get_decision_variables::<C>().iter().enumerate() {
        C::add_variable(parser, name, get_decision_variable::<C>, index)?;
    }
    C::add_variable(parser, "origin_limit_addr", get_address_variable::<C>, 0)
}

/// Registers the variable of an `origin_limit_key`. The configuration must keep the result.
pub fn define_key<C: LimitedClient>(
    parser: &Parser,
    spec: KeySpec,
) -> Result<Rc<DefinedKey>, ConfigFailure> {
    let key = Rc::new(DefinedKey::new(parser, spec)?);
    let name = &key.spec.variable;
    if name.starts_with("http_") || parser.has_variable(name) {
        let message = format_args!("the variable ${name} exists already");
        return Err(ConfigError::conflict(message, "give the key a name of its own").into());
    }
    C::add_variable(
        parser,
        name,
        get_key_variable::<C>,
        Rc::as_ptr(&key) as usize,
    )?;
    Ok(key)
}

unsafe extern "C" fn get_decision_variable<C: LimitedClient>(
    raw_client: *mut C::Raw,
    variable: *mut ngx_variable_value_t,
    index: usize,
) -> ngx_int_t {
    // SAFETY: nginx passes a live client and a writable `variable`.
    unsafe {
        set_variable(raw_client, variable, |client: &C| {
            // `try_borrow`: a label is evaluated while `state` is borrowed, and may use these
            // variables.
            let state = client.find_state()?.try_borrow().ok()?;
            get_decision_variables()[index].1(client, &state)
        })
    }
}

unsafe extern "C" fn get_address_variable<C: LimitedClient>(
    raw_client: *mut C::Raw,
    variable: *mut ngx_variable_value_t,
    _: usize,
) -> ngx_int_t {
    // SAFETY: nginx passes a live client and a writable `variable`.
    unsafe {
        set_variable(raw_client, variable, |client: &C| {
            Some(format_client_network(PrefixLengths::DEFAULT, client))
        })
    }
}

unsafe extern "C" fn get_key_variable<C: LimitedClient>(
    raw_client: *mut C::Raw,
    variable: *mut ngx_variable_value_t,
    key_address: usize,
) -> ngx_int_t {
    // SAFETY: nginx passes a live client and a writable `variable`. `key_address` points to a key
    // that the configuration owns.
    unsafe {
        let key = &*(key_address as *const DefinedKey);
        set_variable(raw_client, variable, |client: &C| {
            Some(client.evaluate_defined_key(key))
        })
    }
}

/// # Safety
///
/// `raw_client` and `variable` are the arguments that nginx passed to a variable handler.
pub unsafe fn set_variable<C: Client>(
    raw_client: *mut C::Raw,
    variable: *mut ngx_variable_value_t,
    get_value: impl FnOnce(&C) -> Option<&[u8]>,
) -> ngx_int_t {
    // SAFETY: guaranteed by the caller. Data borrowed from the client has the client's lifetime.
    unsafe {
        let value = catch_panic(None, || get_value(&C::from_raw(raw_client)).map(to_ngx_str));
        ol_set_variable(variable, value.unwrap_or(ngx_str_t::empty()), false);
    }
    OK
}
