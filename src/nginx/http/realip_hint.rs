//! Detects a zone that counts a proxy's address instead of its clients' addresses.

use std::net::IpAddr;

use nginx_sys::NGX_LOG_ERR;

use super::keys;
use crate::admission;
use crate::nginx::conf::main_conf::MainConf;
use crate::nginx::sys::client::Client;
use crate::nginx::sys::process;
use crate::nginx::sys::request::Request;

/// For a request that `zone` refuses. Logs at most one line a minute for each zone.
#[inline(never)]
pub fn on_refusal(request: Request, zone: &admission::Zone) {
    let now = process::now();
    if zone.counters.is_realip_hint_due(now)
        && is_from_proxy(&request)
        && has_address_key(&request, zone)
        && zone.counters.try_add_realip_hint(now)
    {
        let message = format_args!(
            "origin_limit zone \"{}\" refuses a private address that forwards requests, so the \
             clients of that proxy share one limit: configure the realip module with \
             set_real_ip_from and real_ip_header",
            zone.name()
        );
        request.log().write(NGX_LOG_ERR, message);
    }
}

/// An address that the headers list was taken from them: realip is at work, for a private client.
fn is_from_proxy(request: &Request) -> bool {
    let address = request
        .client_address()
        .map(|address| address.to_canonical());
    let is_forwarding_header = |name: &[u8]| {
        name.eq_ignore_ascii_case(b"X-Forwarded-For") || name.eq_ignore_ascii_case(b"Forwarded")
    };
    let lines = || {
        request
            .headers()
            .filter(|(name, _)| is_forwarding_header(name))
    };
    address.is_none_or(is_private)
        && lines().next().is_some()
        && !address.is_some_and(|address| lines().any(|(_, line)| contains_address(line, address)))
}

fn is_private(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => {
            let is_carrier_grade_nat = matches!(address.octets(), [100, 64..=127, ..]);
            address.is_private()
                || address.is_loopback()
                || address.is_link_local()
                || is_carrier_grade_nat
        }
        IpAddr::V6(address) => {
            address.is_loopback() || address.is_unique_local() || address.is_unicast_link_local()
        }
    }
}

fn contains_address(line: &[u8], address: IpAddr) -> bool {
    let mut words = str::from_utf8(line)
        .unwrap_or_default()
        .split([',', ';', ' ', '=', '"', '[', ']']);
    words.any(|word| {
        word.parse()
            .is_ok_and(|listed: IpAddr| listed.to_canonical() == address)
    })
}

fn has_address_key(request: &Request, zone: &admission::Zone) -> bool {
    let configured = MainConf::current().and_then(|main| main.zones.find(zone.name()));
    configured.is_some_and(|zone| {
        (zone
            .key
            .format
            .extract_address(keys::evaluate_zone_key(&zone.key, request)))
        .is_some()
    })
}
