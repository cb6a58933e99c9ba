//! Finds a query argument or a cookie under every name and encoding that a backend may accept.

use std::borrow::Cow;

use percent_encoding::percent_decode;

use crate::config::Normalization;

/// All the occurrences of one name.
#[derive(Debug, PartialEq, Eq)]
pub struct Parameter<'r> {
    /// The first value, as sent.
    pub raw: &'r [u8],
    /// The first value, decoded and normalized.
    pub key: Cow<'r, [u8]>,
    /// Another occurrence has a different value.
    pub has_conflict: bool,
}

/// `query` is the text after `?`.
#[inline]
pub fn find_argument<'r>(query: &'r [u8], name: &[u8]) -> Option<Parameter<'r>> {
    let pairs = query.split(|&byte| byte == b'&').map(split_pair);
    merge_occurrences(pairs, name, decode)
}

/// `lines` are the values of the `Cookie` headers, of which HTTP/2 may have one per cookie.
pub fn find_cookie<'r>(
    lines: impl Iterator<Item = &'r [u8]>,
    name: &[u8],
) -> Option<Parameter<'r>> {
    let pairs = (lines.flat_map(|line| line.split(|&byte| byte == b';')))
        .map(split_pair)
        .map(|(name, value)| (name.trim_ascii(), value.trim_ascii()));
    merge_occurrences(pairs, name, decode_cookie)
}

/// The query of a request target.
pub fn extract_query(target: &[u8]) -> &[u8] {
    let target = &target[..memchr::memchr(b'#', target).unwrap_or(target.len())];
    memchr::memchr(b'?', target).map_or(&[], |index| &target[index + 1..])
}

#[inline]
fn merge_occurrences<'r>(
    pairs: impl Iterator<Item = (&'r [u8], &'r [u8])>,
    name: &[u8],
    decode_value: impl Fn(&'r [u8]) -> Cow<'r, [u8]>,
) -> Option<Parameter<'r>> {
    let mut values = pairs.filter_map(|(sent, value)| matches_name(sent, name).then_some(value));
    let raw = values.next()?;
    let key = decode_value(raw);
    let has_conflict = values.any(|other| decode_value(other) != key);
    Some(Parameter {
        raw,
        key,
        has_conflict,
    })
}

/// A name without `=` has an empty value.
#[inline]
pub(super) fn split_pair(pair: &[u8]) -> (&[u8], &[u8]) {
    match pair.iter().position(|&byte| byte == b'=') {
        Some(index) => (&pair[..index], &pair[index + 1..]),
        None => (pair, &[]),
    }
}

/// Ignores letter case, as nginx does. PHP also skips leading spaces and reads `.`, `[` and a
/// space as `_`. Many frameworks read `name[]`, `name[0]` or `[name]` as `name`, and `a[b]` as `a.b`.
#[inline]
pub(super) fn matches_name(sent: &[u8], name: &[u8]) -> bool {
    if sent.len() <= name.len() && sent.iter().all(u8::is_ascii_alphanumeric) {
        return sent.eq_ignore_ascii_case(name);
    }
    let mut decoded = decode_name(sent);
    let mut expected_bytes = name.iter().filter(|&&byte| byte != b']');
    expected_bytes
        .all(|&expected| decoded.next().map(fold_name_byte) == Some(fold_name_byte(expected)))
        && match decoded.next() {
            None | Some(0) => true,
            Some(b'[') => percent_decode(sent).last() == Some(b']'),
            Some(_) => false,
        }
}

/// Whether a name that starts with `prefix` may match `name`.
pub(super) fn may_start_name(prefix: &[u8], name: &[u8]) -> bool {
    // The end of `prefix` may be an incomplete escape.
    decode_name(prefix).nth(name.len() + 2).is_none()
        || matches_name(&[prefix, b"]"].concat(), name)
}

#[inline]
fn decode_name(sent: &[u8]) -> impl Iterator<Item = u8> {
    let decoded = percent_decode(sent).filter(|&byte| byte != b']');
    decoded.skip_while(|byte| b" +[".contains(byte))
}

#[inline]
fn fold_name_byte(byte: u8) -> u8 {
    match byte {
        b'.' | b'[' | b' ' | b'+' => b'_',
        _ => byte.to_ascii_lowercase(),
    }
}

#[inline]
fn decode(value: &[u8]) -> Cow<'_, [u8]> {
    match memchr::memchr2(b'%', b' ', value) {
        None => value.into(),
        Some(_) => {
            let decoded = Vec::from_iter(percent_decode(value));
            Normalization::URL_ENCODED.apply(&decoded).to_vec().into()
        }
    }
}

/// Also removes double quotes, and resolves the backslash escapes that Python reads inside them.
pub fn decode_cookie(value: &[u8]) -> Cow<'_, [u8]> {
    let [b'"', quoted @ .., b'"'] = value else {
        return decode(value);
    };
    let (mut remaining, mut unescaped) = (quoted, Vec::new());
    loop {
        let byte;
        (byte, remaining) = match remaining {
            [
                b'\\',
                high @ b'0'..=b'3',
                middle @ b'0'..=b'7',
                low @ b'0'..=b'7',
                tail @ ..,
            ] => ((high & 7) << 6 | (middle & 7) << 3 | low & 7, tail),
            [b'\\', byte, tail @ ..] | [byte, tail @ ..] => (*byte, tail),
            [] => return decode(&unescaped).to_vec().into(),
        };
        unescaped.push(byte);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The key, or `conflict`, or `absent`.
    fn describe(parameter: Option<Parameter>) -> String {
        match parameter {
            Some(parameter) if parameter.has_conflict => "conflict".into(),
            Some(parameter) => String::from_utf8_lossy(&parameter.key).into(),
            None => "absent".into(),
        }
    }

    #[test]
    fn finds_argument_in_any_encoding() {
        for (query, expected) in [
            ("x=1&API_KEY=%61b%63", "abc"),
            ("api%5fkey=abc&api_key=%61bc", "abc"),
            ("+api.key=abc", "abc"),
            ("api_key%5B%5D=abc", "abc"),
            ("api_key=a+b&api_key=a%20b&api_key=a%2Bb", "a+b"),
            ("api_key=%2561%zz%", "%61%zz%"),
            ("api_key=a=b", "a=b"),
            ("api_key", ""),
            ("api_key=x&Api_Key=abc", "conflict"),
            ("api_key=&api_key=abc", "conflict"),
            ("api_key=x&api[key=abc", "conflict"),
            ("my_api_key=1&api_keys=2&api_ke=3&x=api_key=4", "absent"),
        ] {
            let parameter = find_argument(query.as_bytes(), b"api_key");
            assert_eq!(describe(parameter), expected, "{query}");
        }
    }

    #[test]
    fn finds_cookie_across_header_lines() {
        for (lines, expected) in [
            (&["a=1;sid = abc ; b=2"][..], "abc"),
            (&["sid=\"abc\"", "SID=%61bc"], "abc"),
            (&[r#"sid="\141\bc""#], "abc"),
            (&["sid=x", "a=1; sid=abc"], "conflict"),
            (&["xsid=1; a=sid=2"], "absent"),
        ] {
            let parameter = find_cookie(lines.iter().map(|line| line.as_bytes()), b"sid");
            assert_eq!(describe(parameter), expected, "{lines:?}");
        }
    }
}
