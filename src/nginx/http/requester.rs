//! Provides the label of a request's key, and the log for its bans.

use std::borrow::Cow;
use std::fmt::Arguments;

use nginx_sys::NGX_LOG_ERR;

use super::headers::retention::await_response;
use super::keys;
use crate::admission::{EventLoop, PendingRetention, Requester};
use crate::config::KeyFormat;
use crate::nginx::conf::main_conf::MainConf;
use crate::nginx::conf::scope::Scope;
use crate::nginx::conf::zone::Zone;
use crate::nginx::sys::log::Log;
use crate::nginx::sys::request::Request;

impl Requester for Request {
    fn get_label(&self, zone_name: &str) -> Cow<'_, [u8]> {
        let zone = find_zone(zone_name);
        let get_address = || {
            zone.key
                .format
                .extract_address(keys::evaluate_zone_key(&zone.key, self))
        };
        evaluate_label(zone, Some(self), get_address)
    }

    fn await_response(&self, retention: PendingRetention, _: &dyn EventLoop) {
        await_response(*self, retention);
    }

    fn log_change(&self, message: Arguments) {
        let level = Scope::from_request(*self).settings.log_level();
        self.log().write(level as u32, message);
    }
}

/// A call from Lua, which passes its key explicitly and may have no request.
pub struct LuaRequester<'a> {
    pub key: &'a [u8],
    pub request: Option<Request>,
}

impl Requester for LuaRequester<'_> {
    fn get_label(&self, zone_name: &str) -> Cow<'_, [u8]> {
        let zone = find_zone(zone_name);
        evaluate_label(zone, self.get_http_request(), || self.get_address(zone))
    }

    fn await_response(&self, retention: PendingRetention, events: &dyn EventLoop) {
        match self.get_http_request() {
            Some(&request) => await_response(request, retention),
            None => retention.retain(events),
        }
    }

    fn log_change(&self, message: Arguments) {
        match self.get_http_request() {
            Some(request) => request.log_change(message),
            None => Log::from_cycle().write(NGX_LOG_ERR, message),
        }
    }
}

impl LuaRequester<'_> {
    /// Any 4 or 16 bytes are a valid binary address, so only the request's own key is decoded as one.
    pub fn get_address(&self, zone: &Zone) -> Option<String> {
        let is_request_key = |request| keys::evaluate_zone_key(&zone.key, request) == self.key;
        let is_decodable = zone.key.format != KeyFormat::BinaryAddress
            || self.get_http_request().is_some_and(is_request_key);
        zone.key
            .format
            .extract_address(self.key)
            .filter(|_| is_decodable)
    }

    fn get_http_request(&self) -> Option<&Request> {
        self.request
            .as_ref()
            .filter(|request| request.has_variables())
    }
}

fn find_zone(name: &str) -> &'static Zone {
    let zone = MainConf::current().and_then(|main| main.zones.find(name));
    zone.expect("a worker decides only in the zones of its configuration")
}

/// Returns the value of `label=`, or else the result of `get_address`.
fn evaluate_label<'r>(
    zone: &Zone,
    request: Option<&'r Request>,
    get_address: impl FnOnce() -> Option<String>,
) -> Cow<'r, [u8]> {
    // Only sampled requests evaluate the label, and they must behave like all others.
    let evaluate = || {
        Some(
            (zone.label?)
                .evaluate_without_side_effects(request?, MainConf::current()?.state_index.get()),
        )
    };
    match evaluate() {
        Some(text @ [_, ..]) => text.into(),
        _ => get_address().unwrap_or_default().into_bytes().into(),
    }
}
