//! `application/x-www-form-urlencoded`.

use std::borrow::Cow;
use std::io::Read;

use percent_encoding::percent_decode;

use super::headers::{CHARSET_FIELD, parse_charset};
use super::segments::{Segment, for_each_segment};
use super::{Collector, UnparsableBody};
use crate::admission::credential::parameter::{matches_name, may_start_name};

/// Older frameworks also end a field at `;`, which browsers always percent-encode.
pub(super) fn read_fields(
    body: impl Read,
    collector: &mut Collector,
) -> Result<(), UnparsableBody> {
    let find_separator = |bytes: &[u8]| memchr::memchr2(b'&', b';', bytes);
    for_each_segment(body, 1, find_separator, |pair| read_pair(pair, collector))
}

fn read_pair(pair: &Segment, collector: &mut Collector) -> Result<(), UnparsableBody> {
    let path = collector.field.path.as_bytes();
    let Some(index) = memchr::memchr(b'=', &pair.prefix) else {
        return match pair.is_truncated {
            true if may_start_name(&pair.prefix, path) => Err(UnparsableBody),
            false if matches_name(&pair.prefix, path) => collector.add_value(b""),
            _ => Ok(()),
        };
    };
    let (name, value) = (&pair.prefix[..index], &pair.prefix[index + 1..]);
    // ASP.NET decodes `%u0065` as `e`.
    let has_unicode_escape = memchr::memchr_iter(b'%', name)
        .any(|index| matches!(name[index + 1..], [b'u' | b'U', b'0', b'0', ..]));
    if has_unicode_escape {
        Err(UnparsableBody)
    } else if matches_name(name, path) {
        collector.add_value(
            &decode_value(value)
                .filter(|_| !pair.is_truncated)
                .ok_or(UnparsableBody)?,
        )
    } else if name == CHARSET_FIELD {
        parse_charset(value).map(|is_latin1| collector.is_latin1 |= is_latin1)
    } else {
        Ok(())
    }
}

/// Returns `None` for a malformed escape, which backends keep, drop or decode differently.
fn decode_value(value: &[u8]) -> Option<Cow<'_, [u8]>> {
    let decoded: Cow<[u8]> = percent_decode(value).into();
    let escape_count = memchr::memchr_iter(b'%', value).count();
    (decoded.len() + 2 * escape_count == value.len()).then_some(decoded)
}
