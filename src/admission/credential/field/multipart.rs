//! `multipart/form-data`, in the form that browsers and HTTP libraries send.
//!
//! A preamble, an epilogue, a bare line feed in a part's headers, and a boundary anywhere but on a
//! line of its own are errors, because backends split such bodies differently.

use std::io::Read;

use memchr::memmem;

use super::headers::{
    BodyFormat, CHARSET_FIELD, count_matches, parse_charset, parse_part_name, require,
};
use super::segments::{Segment, for_each_segment};
use super::{Collector, UnparsableBody};
use crate::admission::credential::parameter::matches_name;

const MAX_PART_HEADER_COUNT: usize = 16;

enum State {
    BeforeFirstPart,
    InParts,
    Closed,
}

pub(super) fn read_fields(
    body: impl Read,
    boundary: &[u8],
    collector: &mut Collector,
) -> Result<(), UnparsableBody> {
    let delimiter = [b"--", boundary].concat();
    let (finder, mut state) = (memmem::Finder::new(&delimiter), State::BeforeFirstPart);
    let is_blank = |text: &[u8]| text.iter().all(|byte| b"\r\n".contains(byte));
    for_each_segment(
        body,
        delimiter.len(),
        |bytes| finder.find(bytes),
        |segment| {
            match (&state, &segment.prefix[..]) {
                (State::BeforeFirstPart, b"" | b"\r\n") => state = State::InParts,
                (State::InParts, [b'\r', b'\n', part @ ..]) => read_part(part, segment, collector)?,
                (State::InParts, [b'-', b'-', rest @ ..])
                    if is_blank(rest) && !segment.is_truncated =>
                {
                    state = State::Closed;
                }
                _ => return Err(UnparsableBody),
            }
            Ok(())
        },
    )?;
    require(matches!(state, State::Closed))
}

/// `part` is the prefix of `segment`, after the line break that ends the delimiter.
fn read_part(
    part: &[u8],
    segment: &Segment,
    collector: &mut Collector,
) -> Result<(), UnparsableBody> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_PART_HEADER_COUNT];
    let Ok(httparse::Status::Complete((length, headers))) =
        httparse::parse_headers(part, &mut headers)
    else {
        return Err(UnparsableBody);
    };
    let (head, content) = part.split_at(length);
    require(
        segment.last_bytes == *b"\r\n"
            && count_matches(head, "\r\n") == headers.len() + 1
            && count_matches(head, "content-disposition") == 1,
    )?;
    let disposition =
        (headers.iter()).find(|header| header.name.eq_ignore_ascii_case("content-disposition"));
    let name = parse_part_name(disposition.ok_or(UnparsableBody)?.value)?;
    let value = content.strip_suffix(b"\r\n").unwrap_or(content);
    if matches_name(name, collector.field.path.as_bytes()) {
        let format = BodyFormat::from_headers(
            headers
                .iter()
                .map(|header| (header.name.as_bytes(), header.value)),
        )?;
        require(!segment.is_truncated && format.boundary.is_none())?;
        collector.is_latin1 |= format.is_latin1;
        collector.add_value(value)?;
    } else if name == CHARSET_FIELD {
        collector.is_latin1 |= parse_charset(value)?;
    }
    Ok(())
}
