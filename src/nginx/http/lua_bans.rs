//! The ban functions of the Lua binding's C interface. All calls complete synchronously.

use std::ffi::c_int;

use nginx_sys::ngx_http_request_t;

use super::keys;
use super::lua::wrap_nullable_request;
use super::requester::LuaRequester;
use crate::admission::Change;
use crate::limiter::bans::Ban;
use crate::limiter::{Millis, SECOND};
use crate::nginx::conf::main_conf::MainConf;
use crate::nginx::runtime::Worker;
use crate::nginx::sys::log::catch_panic;

const BAN_FAILED: f64 = -1.0;

/// Bans `key` for `seconds`. Zero removes the ban, and a negative value only queries it. Returns
/// the ban's remaining seconds, or [`BAN_FAILED`] if the ban table is full.
#[unsafe(no_mangle)]
unsafe extern "C" fn origin_limit_ban(
    zone: c_int,
    request: *mut ngx_http_request_t,
    key: *const u8,
    key_length: usize,
    seconds: f64,
) -> f64 {
    // SAFETY: `key` points to `key_length` bytes, and `request` is live or null.
    let (key, request) = unsafe {
        (
            std::slice::from_raw_parts(key, key_length),
            wrap_nullable_request(request),
        )
    };
    let change = match (seconds * SECOND as f64).ceil() {
        ..0.0 => None,
        0.0 => Some(Change::Unban),
        duration_ms => Some(Change::Ban(Ban::manual(duration_ms as Millis))),
    };
    let update_ban = || {
        let zone = &MainConf::current()?.zones.as_slice()[zone as usize];
        let request_with_variables = request.as_ref().filter(|request| request.has_variables());
        let key = request_with_variables.map_or(key, |request| {
            keys::normalize_lua_key(&zone.key, key, false, request)
        });
        let requester = LuaRequester { key, request };
        let (address, zone, key_id) = (
            requester.get_address(zone),
            &zone.core,
            zone.core.identify_key(key).1,
        );
        if let Some(change) = change {
            let key_name = &zone.find_key_name(key_id, address);
            zone.apply_change(change, key_name, &Worker).ok()?;
            zone.log_change(change, key_name, &requester);
        }
        let ban = zone.get_restrictions(key_id, &Worker).ban;
        Some(ban.map_or(0, |ban| ban.ttl_ms.div_ceil(SECOND)) as f64)
    };
    catch_panic(None, update_ban).unwrap_or(BAN_FAILED)
}
