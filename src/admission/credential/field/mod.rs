//! Reads the key of `field=` from a request body, so that one account is one key.
//!
//! Backends disagree on how to read a body, and many ignore its `Content-Type`. The format is
//! therefore taken from the first bytes, and every name that some backend may accept is matched.
//! If a backend could still read another value than this module does, the body has no key.
//!
//! The form parsers use constant memory. The JSON parser buffers one member name or matching
//! value, and one byte per level of nesting.

mod form;
mod headers;
mod json;
mod multipart;
mod segments;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::io::{self, Read};

pub use headers::BodyFormat;

use super::parameter::Parameter;
use crate::config::Normalization;

/// A body with a longer value of the field has no key.
const MAX_VALUE_LENGTH: usize = 4096;
/// The number of leading bytes in which the first token must start.
const SNIFFED_LENGTH: u64 = 1024;
const UTF8_BOM: &[u8] = b"\xEF\xBB\xBF";

/// The occurrences of a field in one request.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum FieldValue {
    #[default]
    Absent,
    /// The normalized value of every occurrence.
    Unique(Vec<u8>),
    Conflicting,
}

/// The body is malformed or unreadable, or backends may disagree on its content.
#[derive(Debug, PartialEq, Eq)]
pub struct UnparsableBody;

impl From<io::Error> for UnparsableBody {
    fn from(_: io::Error) -> Self {
        Self
    }
}

#[derive(Clone, Copy)]
pub struct Field<'p> {
    /// In lower case, with `.` between the names of a nested field.
    pub path: &'p str,
    pub normalization: Normalization,
}

impl Field<'_> {
    /// `open_body` returns a reader at the start of the body. `argument` is the query argument of
    /// the same name, which many frameworks merge with the body's fields.
    pub fn read_value<R: Read>(
        self,
        format: &BodyFormat,
        open_body: impl Fn() -> R,
        argument: Option<Parameter>,
    ) -> Result<FieldValue, UnparsableBody> {
        let (mut collector, mut start) = (Collector::new(self, format), Vec::new());
        open_body().take(SNIFFED_LENGTH).read_to_end(&mut start)?;
        let text = start.strip_prefix(UTF8_BOM).unwrap_or(&start);
        let open_text = || {
            let mut body = open_body();
            body.read_exact(&mut [0; UTF8_BOM.len()][..start.len() - text.len()])
                .map(|()| body)
        };
        let is_form = match (&format.boundary, text.trim_ascii_start().first()) {
            _ if start.is_empty() => true,
            (Some(boundary), _) => {
                multipart::read_fields(open_body(), boundary, &mut collector)?;
                false
            }
            (None, Some(b'{' | b'[')) => {
                json::read_fields(open_text()?, &mut collector)?;
                false
            }
            (None, Some(byte)) if byte.is_ascii_alphanumeric() || b"_%+&$*".contains(byte) => true,
            // A lenient JSON parser may skip a comment, or detect UTF-16.
            (None, _) => return Err(UnparsableBody),
        };
        // Some backends read every body as a form, so its text must not contain another value.
        let structured_value = (!is_form).then(|| collector.value.clone());
        if structured_value != Some(FieldValue::Conflicting) {
            form::read_fields(open_text()?, &mut collector)?;
            if structured_value.is_some_and(|value| value != collector.value) {
                return Err(UnparsableBody);
            }
        }
        match argument {
            Some(argument) if argument.has_conflict => return Ok(FieldValue::Conflicting),
            Some(argument) => collector.add_value(&argument.key)?,
            None => {}
        }
        Ok(collector.value)
    }
}

/// Merges the values that the parsers find.
struct Collector<'p> {
    field: Field<'p>,
    is_latin1: bool,
    value: FieldValue,
}

impl<'p> Collector<'p> {
    fn new(field: Field<'p>, format: &BodyFormat) -> Self {
        Self {
            field,
            is_latin1: format.is_latin1,
            value: FieldValue::Absent,
        }
    }

    fn add_value(&mut self, decoded_value: &[u8]) -> Result<(), UnparsableBody> {
        // C strings end at a NUL.
        let value = truncate_at_nul(decoded_value);
        let text: Cow<str> = match str::from_utf8(value) {
            _ if value.len() > MAX_VALUE_LENGTH => return Err(UnparsableBody),
            Ok(text) => text.into(),
            Err(_) if self.is_latin1 => value.iter().copied().map(char::from).collect(),
            // Backends drop or replace invalid bytes, which would give one account many keys.
            Err(_) => return Err(UnparsableBody),
        };
        let key = self.field.normalization.apply(text.as_bytes());
        match &self.value {
            FieldValue::Absent => self.value = FieldValue::Unique(key.into()),
            FieldValue::Unique(first_key) if *first_key == *key => {}
            FieldValue::Unique(_) | FieldValue::Conflicting => self.value = FieldValue::Conflicting,
        }
        Ok(())
    }
}

fn truncate_at_nul(text: &[u8]) -> &[u8] {
    &text[..memchr::memchr(0, text).unwrap_or(text.len())]
}
