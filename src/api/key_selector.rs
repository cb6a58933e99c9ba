//! Converts the key that an operator types to the key that a zone counts.

use std::net::IpAddr;

use super::error::HttpError;
use crate::admission::credential::normalize_authorization;
use crate::config::{ADDRESS_KEY_PREFIX, KeyFormat, Normalization, PrefixLengths};

const INVALID_ADDRESS_ERROR: HttpError =
    HttpError::bad_request("this zone's keys are IP addresses");

#[derive(Clone, Copy, Debug)]
pub enum KeySelector<'q> {
    Text(&'q str),
    Hex(&'q str),
    Id(&'q str),
}

impl<'q> KeySelector<'q> {
    /// Takes the fields `key`, `key_hex` and `id`.
    pub(super) fn new(fields: [&'q Option<String>; 3]) -> Result<Self, HttpError> {
        match fields.map(Option::as_deref) {
            [Some(text), None, None] => Ok(Self::Text(text)),
            [None, Some(hex), None] => Ok(Self::Hex(hex)),
            [None, None, Some(id)] => Ok(Self::Id(id)),
            _ => Err(HttpError::bad_request(
                "give exactly one of key, key_hex and id",
            )),
        }
    }

    /// Returns the bytes that a zone with this `format` counts, or `None` for an id.
    pub fn encode_key(self, format: KeyFormat) -> Result<Option<Vec<u8>>, HttpError> {
        let key = match self {
            Self::Id(_) => return Ok(None),
            Self::Text(text) => parse_text_key(text, format)?,
            Self::Hex(hex) => decode_hex(hex).ok_or(HttpError::bad_request(
                "key_hex takes pairs of hexadecimal digits",
            ))?,
        };
        match key.is_empty() {
            true => Err(HttpError::bad_request("an empty key is never counted")),
            false => Ok(Some(key)),
        }
    }
}

fn parse_text_key(text: &str, format: KeyFormat) -> Result<Vec<u8>, HttpError> {
    let parse_host = || {
        let (address, prefix_length) = parse_network(text).ok_or(INVALID_ADDRESS_ERROR)?;
        let host_prefixes = PrefixLengths {
            ipv4: 32,
            ipv6: 128,
        };
        check_prefix_length(address, prefix_length, host_prefixes).map(|()| address)
    };
    let format_network = |(address, prefix_length), prefixes: PrefixLengths| {
        check_prefix_length(address, prefix_length, prefixes)?;
        Ok(prefixes.mask_address(address).to_string().into_bytes())
    };
    Ok(match format {
        KeyFormat::Text | KeyFormat::Authorization | KeyFormat::Argument if text.trim() != text => {
            return Err(HttpError::bad_request(
                "key starts or ends with white space: remove it, or send key_hex if it is part of the key",
            ));
        }
        KeyFormat::Text => text.into(),
        KeyFormat::Authorization => {
            normalize_authorization(text.as_bytes()).unwrap_or_else(|| text.into())
        }
        KeyFormat::Argument => Normalization::URL_ENCODED.apply(text.as_bytes()).into(),
        KeyFormat::Address => parse_host()?.to_string().into(),
        KeyFormat::BinaryAddress => match parse_host()? {
            IpAddr::V4(address) => address.octets().into(),
            IpAddr::V6(address) => address.octets().into(),
        },
        KeyFormat::Network(prefixes) => {
            format_network(parse_network(text).ok_or(INVALID_ADDRESS_ERROR)?, prefixes)?
        }
        KeyFormat::Credential(prefixes, normalization) => match parse_network(text) {
            Some(network) => [ADDRESS_KEY_PREFIX, &format_network(network, prefixes)?].concat(),
            None => normalization.apply(text.trim().as_bytes()).into(),
        },
    })
}

/// Parses `ADDRESS` or `ADDRESS/LENGTH`.
fn parse_network(text: &str) -> Option<(IpAddr, Option<u8>)> {
    let (address, prefix_length) = match text.trim().split_once('/') {
        Some((address, prefix_length)) => (address, Some(prefix_length.parse().ok()?)),
        None => (text.trim(), None),
    };
    let address = address.trim_matches(['[', ']']).parse().ok()?;
    Some((address, prefix_length))
}

/// A write with a different prefix length would apply to a different set of addresses.
fn check_prefix_length(
    address: IpAddr,
    prefix_length: Option<u8>,
    PrefixLengths { ipv4, ipv6 }: PrefixLengths,
) -> Result<(), HttpError> {
    let zone_length = if address.is_ipv4() { ipv4 } else { ipv6 };
    match prefix_length.filter(|&length| length != zone_length) {
        None => Ok(()),
        Some(length) => Err(HttpError::from_message(
            400,
            format!(
                "a /{length} is not one key of this zone, which counts IPv4 by /{ipv4} and IPv6 by /{ipv6}: \
                 give one address, or block the network with nginx's deny"
            ),
        )),
    }
}

fn decode_hex(hex: &str) -> Option<Vec<u8>> {
    let parse_digit = |byte: &u8| char::from(*byte).to_digit(16);
    let parse_byte =
        |pair: &[u8]| Some((parse_digit(pair.first()?)? << 4 | parse_digit(pair.get(1)?)?) as u8);
    hex.as_bytes().chunks(2).map(parse_byte).collect()
}
