//! Splits a stream at a delimiter, in constant memory.

use std::io::Read;

use super::{MAX_VALUE_LENGTH, UnparsableBody};

/// Holds a name or a part's headers, and a value in which every byte is percent-encoded.
const MAX_PREFIX_LENGTH: usize = 4 * MAX_VALUE_LENGTH;
const READ_SIZE: usize = 16 * 1024;

/// The bytes between two delimiters.
#[derive(Default)]
pub(super) struct Segment {
    /// The first [`MAX_PREFIX_LENGTH`] bytes.
    pub prefix: Vec<u8>,
    pub is_truncated: bool,
    pub last_bytes: [u8; 2],
}

impl Segment {
    fn append(&mut self, bytes: &[u8]) {
        let length = bytes.len().min(MAX_PREFIX_LENGTH - self.prefix.len());
        self.prefix.extend_from_slice(&bytes[..length]);
        self.is_truncated |= length < bytes.len();
        for &byte in &bytes[bytes.len().saturating_sub(2)..] {
            self.last_bytes = [self.last_bytes[1], byte];
        }
    }

    fn clear(&mut self) {
        self.prefix.clear();
        (self.is_truncated, self.last_bytes) = (false, [0; 2]);
    }
}

/// Passes each segment of `reader` to `visit`, including the empty ones. `find_delimiter` returns
/// the index of the first delimiter, which has `delimiter_length` bytes.
pub(super) fn for_each_segment(
    mut reader: impl Read,
    delimiter_length: usize,
    find_delimiter: impl Fn(&[u8]) -> Option<usize>,
    mut visit: impl FnMut(&Segment) -> Result<(), UnparsableBody>,
) -> Result<(), UnparsableBody> {
    let (mut buffer, mut kept_length) = ([0; READ_SIZE], 0);
    let mut segment = Segment::default();
    loop {
        let read_length = reader.read(&mut buffer[kept_length..])?;
        let end = kept_length + read_length;
        let mut rest = &buffer[..end];
        while let Some(index) = find_delimiter(rest) {
            segment.append(&rest[..index]);
            visit(&segment)?;
            segment.clear();
            rest = &rest[index + delimiter_length..];
        }
        if read_length == 0 {
            segment.append(rest);
            return visit(&segment);
        }
        // These bytes may be the start of a delimiter.
        kept_length = rest.len().min(delimiter_length - 1);
        segment.append(&rest[..rest.len() - kept_length]);
        buffer.copy_within(end - kept_length..end, 0);
    }
}
