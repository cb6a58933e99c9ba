//! Normalizes credentials, so that every encoding or repetition of one yields the same key.

pub mod field;
mod normalize;
pub mod parameter;

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use smallvec::SmallVec;

/// Headers that are lists by definition, so that several lines are one value.
#[rustfmt::skip]
const LIST_HEADERS: &[&str] = &[
    "accept", "accept_charset", "accept_encoding", "accept_language",
    "access_control_request_headers", "baggage", "cache_control", "cdn_loop", "connection",
    "content_encoding", "content_language", "cookie", "expect", "forwarded", "grpc_accept_encoding",
    "if_match", "if_none_match", "link", "pragma", "prefer", "priority", "sec_websocket_extensions",
    "sec_websocket_protocol", "te", "tracestate", "trailer", "upgrade", "via", "x_forwarded_for",
    "x_forwarded_host", "x_forwarded_port", "x_forwarded_proto", "x_forwarded_server",
];

/// Schemes whose canonical form is not title case.
const IRREGULAR_SCHEMES: [&str; 10] = [
    "ApiKey",
    "Api-Key",
    "AWS",
    "AWS4-HMAC-SHA256",
    "DPoP",
    "HMAC",
    "JWT",
    "NTLM",
    "OAuth",
    "SSWS",
];

/// `name` is in the form of a variable: in lower case, with `_` for `-`.
pub fn is_list_header(name: &str) -> bool {
    LIST_HEADERS.contains(&name)
}

/// Whether a request's header is `name`, which is in the form of a variable.
#[inline]
pub fn has_name(header: &[u8], name: &[u8]) -> bool {
    const NORMALIZED_BYTES: [u8; 256] = {
        let (mut table, mut index) = ([0; 256], 0);
        while index < table.len() {
            table[index] = (index as u8).to_ascii_lowercase();
            index += 1;
        }
        table[b'-' as usize] = b'_';
        table
    };
    let is_equal = |(&byte, &expected)| NORMALIZED_BYTES[usize::from(byte)] == expected;
    header.len() == name.len() && std::iter::zip(header, name).all(is_equal)
}

/// The result of merging the lines of one header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeaderLines<'v> {
    None,
    /// Without white space around it.
    One(&'v [u8]),
    /// The lines have different values.
    Conflicting,
}

impl<'v> HeaderLines<'v> {
    #[inline]
    pub fn merge(self, line: &'v [u8]) -> Self {
        match self {
            Self::None => Self::One(line.trim_ascii()),
            Self::One(first) if first != line.trim_ascii() => Self::Conflicting,
            Self::One(_) | Self::Conflicting => self,
        }
    }
}

/// An `Authorization` value's scheme and credentials. `None` if it is one word.
#[inline]
fn split_scheme(value: &[u8]) -> Option<(&[u8], &[u8])> {
    let (scheme, rest) = value.split_at(value.iter().position(u8::is_ascii_whitespace)?);
    Some((scheme, rest.trim_ascii_start()))
}

#[inline]
pub fn parse_bearer_token(value: &[u8]) -> Option<&[u8]> {
    let (scheme, token) = split_scheme(value)?;
    scheme.eq_ignore_ascii_case(b"Bearer").then_some(token)
}

/// The user name of `Authorization: Basic`. As lenient backends do, it skips characters outside
/// the base64 alphabets, and needs no padding.
pub fn decode_basic_user(value: &[u8]) -> Option<SmallVec<u8, 192>> {
    const CONFIG: GeneralPurposeConfig = GeneralPurposeConfig::new()
        .with_decode_padding_mode(DecodePaddingMode::Indifferent)
        .with_decode_allow_trailing_bits(true);
    const BASE64: GeneralPurpose = GeneralPurpose::new(&base64::alphabet::STANDARD, CONFIG);
    let (_, token) =
        split_scheme(value).filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"Basic"))?;
    let mut digits: SmallVec<u8, 192> = (token.iter().take_while(|&&byte| byte != b'='))
        .filter_map(|&byte| match byte {
            b'-' | b'+' => Some(b'+'),
            b'_' | b'/' => Some(b'/'),
            _ => byte.is_ascii_alphanumeric().then_some(byte),
        })
        .collect();
    if digits.len() % 4 == 1 {
        digits.pop();
    }
    let mut user = digits.clone();
    let length = BASE64.decode_slice(&digits[..], &mut user).ok()?;
    user.truncate(memchr::memchr(b':', &user[..length]).unwrap_or(length));
    Some(user)
}

/// What `$http_authorization` holds, if that differs from the header: one space after the scheme,
/// and the canonical form of `Bearer`, `Basic` and `Digest`. A `map` or a backend may expect its
/// own convert_case case for any other scheme.
pub fn normalize_authorization_variable(value: &[u8]) -> Option<Vec<u8>> {
    let (scheme, rest) = split_scheme(value)?;
    let standard = ["Bearer", "Basic", "Digest"].map(str::as_bytes);
    let canonical = standard
        .into_iter()
        .find(|name| scheme.eq_ignore_ascii_case(name));
    let pieces = [canonical.unwrap_or(scheme), b" ", rest];
    let is_unchanged = value
        .strip_prefix(pieces[0])
        .and_then(|after| after.strip_prefix(b" "))
        == Some(rest);
    (!is_unchanged).then(|| pieces.concat())
}

/// An `Authorization` value with its scheme in canonical form, and one space after it.
/// `None` if `value` is canonical already.
pub fn normalize_authorization(value: &[u8]) -> Option<Vec<u8>> {
    let (scheme, rest) = split_scheme(value)?;
    let known =
        (IRREGULAR_SCHEMES.iter()).find(|name| scheme.eq_ignore_ascii_case(name.as_bytes()));
    let convert_case = |(index, byte): (usize, &u8)| match known {
        Some(name) => name.as_bytes()[index],
        None if index == 0 => byte.to_ascii_uppercase(),
        None => byte.to_ascii_lowercase(),
    };
    let start = scheme.iter().enumerate().map(convert_case).chain(*b" ");
    let original = &value[..value.len() - rest.len()];
    (!start.clone().eq(original.iter().copied()))
        .then(|| start.chain(rest.iter().copied()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merges_equal_lines_and_detects_conflicts() {
        let merge_lines = |all: &[&'static str]| {
            (all.iter()).fold(HeaderLines::None, |lines, line| {
                lines.merge(line.as_bytes())
            })
        };
        assert_eq!(merge_lines(&["a", "\ta ", "a"]), HeaderLines::One(b"a"));
        assert_eq!(merge_lines(&["a", "b", "a"]), HeaderLines::Conflicting);
        assert_eq!(merge_lines(&["", "a"]), HeaderLines::Conflicting);
    }

    #[test]
    fn decodes_basic_user_leniently() {
        for token in [
            "ZGFuYTp4",
            "ZGFuYTp4eQ==",
            "ZGFuYTp4eR",
            "ZG*Fu YTp4e",
            "ZGFuYQ",
        ] {
            let user = decode_basic_user(format!("bASIC  {token}").as_bytes());
            assert_eq!(user.as_deref(), Some(&b"dana"[..]), "{token}");
        }
        assert_eq!(decode_basic_user(b"Bearer ZGFuYTp4"), None);
    }

    #[test]
    fn normalizes_authorization_scheme() {
        let normalize = |value: &str| {
            normalize_authorization(value.as_bytes()).map(|v| String::from_utf8(v).unwrap())
        };
        for (original, canonical) in [
            ("bEARER t", "Bearer t"),
            ("Bearer \t T x", "Bearer T x"),
            ("apikey k", "ApiKey k"),
            ("TOKEN k", "Token k"),
        ] {
            assert_eq!(normalize(original).as_deref(), Some(canonical));
            assert_eq!(normalize(canonical), None);
        }
        assert_eq!(normalize("rawKeyWithoutScheme"), None);
    }
}
