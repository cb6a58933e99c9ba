//! Parses the addresses, numbers and timestamps in log fields.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use jiff::Timestamp;

/// Parses an address with an optional port. For an `X-Forwarded-For` list, returns the last
/// element, the only one that the client cannot forge.
pub fn parse_address(text: &[u8]) -> Option<IpAddr> {
    let last_address = text.rsplit(|&byte| byte == b',').next()?.trim_ascii();
    let last_address = str::from_utf8(last_address).ok()?;
    (last_address.parse().ok()).or_else(|| Some(last_address.parse::<SocketAddr>().ok()?.ip()))
}

fn parse_number<T: FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text.trim_ascii()).ok()?.parse().ok()
}

/// Parses a status code. Accepts `200.0`, which some JSON processors emit for `200`.
pub fn parse_status(text: &[u8]) -> Option<u16> {
    parse_number(text.strip_suffix(b".0").unwrap_or(text))
}

/// Parses seconds into milliseconds. Rejects values over a year, which cannot be a request
/// duration.
pub fn parse_duration_millis(text: &[u8]) -> Option<u64> {
    let seconds = parse_number::<f64>(text).filter(|seconds| (0.0..3.2e7).contains(seconds))?;
    Some((seconds * 1000.0).round() as u64)
}

#[derive(Clone, Copy)]
pub struct Time {
    pub unix_millis: u64,
    /// False if the timestamp has only one-second precision.
    pub has_millis: bool,
}

/// Parses timestamps, and caches the last result because consecutive lines often share it.
#[derive(Default)]
pub struct TimeParser {
    text: Vec<u8>,
    unix_millis: Option<u64>,
    has_millis: bool,
}

impl TimeParser {
    pub fn parse(&mut self, text: &[u8]) -> Option<Time> {
        if text != self.text {
            text.clone_into(&mut self.text);
            self.unix_millis = parse_time(text.trim_ascii());
            let is_epoch_millis = text.len() == 13;
            self.has_millis = is_epoch_millis || text.contains(&b'.');
        }
        Some(Time {
            unix_millis: self.unix_millis?,
            has_millis: self.has_millis,
        })
    }
}

fn parse_time(text: &[u8]) -> Option<u64> {
    let time = match text {
        [_, _, b'/', ..] => Timestamp::strptime("%d/%b/%Y:%H:%M:%S %z", text).ok()?,
        [_, _, _, _, b'-', ..] => str::from_utf8(text).ok()?.parse().ok()?,
        _ => return convert_to_unix_millis(parse_number(text)?),
    };
    time.as_millisecond().try_into().ok()
}

/// Converts a Unix time in seconds or milliseconds to milliseconds. For the years 2001 to 2286 the
/// two ranges are disjoint. Returns `None` for a `number` outside both.
fn convert_to_unix_millis(number: f64) -> Option<u64> {
    match number {
        1e9..1e10 => Some((number * 1000.0).round() as u64),
        1e12..1e13 => Some(number as u64),
        _ => None,
    }
}
