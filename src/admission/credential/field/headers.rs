//! The headers that describe a body or one of its parts.
//!
//! Backends find parameters with substring searches and regular expressions. Only headers on which
//! those agree with a conforming parser are accepted.

use super::UnparsableBody;
use crate::admission::credential::parameter::split_pair;

/// The form field in which a browser names the form's charset.
pub(super) const CHARSET_FIELD: &[u8] = b"_charset_";
/// The limit of RFC 2046.
const MAX_BOUNDARY_LENGTH: usize = 70;

#[derive(Debug, Default)]
pub struct BodyFormat {
    /// Set for `multipart/form-data`.
    pub(super) boundary: Option<Vec<u8>>,
    pub(super) is_latin1: bool,
}

impl BodyFormat {
    /// Fails for a compressed body, a charset that is neither UTF-8 nor Latin-1, and a
    /// `Content-Type` that is ambiguous.
    pub fn from_headers<'h>(
        headers: impl Iterator<Item = (&'h [u8], &'h [u8])>,
    ) -> Result<Self, UnparsableBody> {
        let mut content_type = None;
        for (name, value) in headers {
            let is_valid = if name.eq_ignore_ascii_case(b"content-type") {
                *content_type.get_or_insert(value) == value
            } else if name.eq_ignore_ascii_case(b"content-encoding") {
                is_one_of(value.trim_ascii(), &["", "identity"])
            } else if name.eq_ignore_ascii_case(b"content-transfer-encoding") {
                is_one_of(value.trim_ascii(), &["7bit", "8bit", "binary"])
            } else {
                true
            };
            require(is_valid)?;
        }
        Self::from_content_type(content_type.unwrap_or_default())
    }

    fn from_content_type(content_type: &[u8]) -> Result<Self, UnparsableBody> {
        let (media_type, parameters) = split_parameters(content_type);
        let (mut format, mut charset_count) = (Self::default(), 0);
        let is_multipart = media_type.eq_ignore_ascii_case(b"multipart/form-data");
        for (name, value) in parameters {
            if name.eq_ignore_ascii_case(b"charset") {
                (format.is_latin1, charset_count) = (parse_charset(value)?, charset_count + 1);
            } else if is_multipart {
                let boundary = unquote(value);
                let is_boundary_byte =
                    |byte: &u8| byte.is_ascii_alphanumeric() || b"'()+_-./:=?".contains(byte);
                require(
                    name.eq_ignore_ascii_case(b"boundary")
                        && (1..=MAX_BOUNDARY_LENGTH).contains(&boundary.len())
                        && boundary.iter().all(is_boundary_byte)
                        && format.boundary.replace(boundary.into()).is_none(),
                )?;
            }
        }
        require(match is_multipart {
            true => format.boundary.is_some() && count_matches(content_type, "boundary=") == 1,
            false => count_matches(content_type, "multipart") == 0,
        })?;
        require(count_matches(content_type, "charset") == charset_count)?;
        Ok(format)
    }
}

/// Returns whether `value` names Latin-1. Fails unless it names that or UTF-8.
pub(super) fn parse_charset(value: &[u8]) -> Result<bool, UnparsableBody> {
    let is_latin1 = is_one_of(unquote(value), &["iso-8859-1", "latin1", "windows-1252"]);
    require(is_latin1 || is_one_of(unquote(value), &["", "utf-8", "utf8", "us-ascii"]))?;
    Ok(is_latin1)
}

/// Returns the field name in a part's `Content-Disposition`.
pub(super) fn parse_part_name(disposition: &[u8]) -> Result<&[u8], UnparsableBody> {
    let (disposition_type, parameters) = split_parameters(disposition);
    let mut names = parameters.filter(|(name, _)| {
        (name.get(..4)).is_some_and(|start| start.eq_ignore_ascii_case(b"name"))
    });
    let (Some((parameter, value)), None) = (names.next(), names.next()) else {
        return Err(UnparsableBody);
    };
    let name = unquote(value);
    let is_plain_byte = |byte: &u8| match name.len() < value.len() {
        true => !b"\"\\".contains(byte),
        false => byte.is_ascii_alphanumeric() || b"_-.[]".contains(byte),
    };
    require(
        disposition_type.eq_ignore_ascii_case(b"form-data")
            && parameter.len() == 4
            && name.iter().all(is_plain_byte)
            // An encoded word of RFC 2047.
            && count_matches(name, "=?") == 0,
    )?;
    Ok(name)
}

/// Splits at every `;`, even inside quotes, as the simplest parsers do.
fn split_parameters(header: &[u8]) -> (&[u8], impl Iterator<Item = (&[u8], &[u8])>) {
    let mut items = header.split(|&byte| byte == b';').map(<[u8]>::trim_ascii);
    let first_item = items.next().unwrap_or_default();
    let parameters = items.filter(|item| !item.is_empty());
    (first_item, parameters.map(split_pair))
}

fn unquote(value: &[u8]) -> &[u8] {
    match value {
        [b'"', content @ .., b'"'] => content,
        _ => value,
    }
}

fn is_one_of(value: &[u8], choices: &[&str]) -> bool {
    (choices.iter()).any(|choice| value.eq_ignore_ascii_case(choice.as_bytes()))
}

/// Ignores letter case.
pub(super) fn count_matches(text: &[u8], pattern: &str) -> usize {
    let windows = text.windows(pattern.len());
    windows
        .filter(|window| window.eq_ignore_ascii_case(pattern.as_bytes()))
        .count()
}

pub(super) fn require(condition: bool) -> Result<(), UnparsableBody> {
    condition.then_some(()).ok_or(UnparsableBody)
}
