//! Reads the lines of a plain or gzipped stream in bounded memory.

use std::io::{self, BufRead, BufReader, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

use super::container::ContainerLog;

/// Lines are truncated to `MAX_LINE_BYTES + 1`, which bounds memory for input without newlines.
pub const MAX_LINE_BYTES: usize = 1 << 20;
const BUFFER_BYTES: usize = 1 << 16;
const GZIP_MAGIC: u8 = 0x1f;
const UTF8_BOM: &[u8] = b"\xef\xbb\xbf";

pub struct Lines<'a> {
    reader: BufReader<Box<dyn Read + 'a>>,
    line: Vec<u8>,
    line_feed_count: u64,
    container: ContainerLog,
}

impl<'a> Lines<'a> {
    pub fn new(stream: impl Read + 'a) -> io::Result<Self> {
        let mut stream = BufReader::with_capacity(BUFFER_BYTES, stream);
        let bytes: Box<dyn Read> = match stream.fill_buf()? {
            [GZIP_MAGIC, ..] => Box::new(MultiGzDecoder::new(stream)),
            _ => Box::new(stream),
        };
        let reader = DecodeReaderBytesBuilder::new()
            .utf8_passthru(true)
            .build(bytes);
        Ok(Self {
            reader: BufReader::with_capacity(BUFFER_BYTES, Box::new(reader)),
            line: Vec::new(),
            line_feed_count: 0,
            container: ContainerLog::default(),
        })
    }

    /// Returns the next non-blank line and its line number.
    pub fn next_line(&mut self) -> io::Result<Option<(u64, &[u8])>> {
        loop {
            let line_number = self.line_feed_count + 1;
            let has_more = self.read_line()?;
            // Concatenated files can have a byte order mark at the start of any line.
            if self.line.len() <= MAX_LINE_BYTES && self.line.starts_with(UTF8_BOM) {
                self.line.drain(..UTF8_BOM.len());
            }
            self.container
                .decode_record(&mut self.line, MAX_LINE_BYTES + 1);
            if !trim_line(&self.line).is_empty() {
                return Ok(Some((line_number, trim_line(&self.line))));
            }
            if !has_more {
                return Ok(None);
            }
        }
    }

    fn read_line(&mut self) -> io::Result<bool> {
        self.line.clear();
        loop {
            let buffer = self.reader.fill_buf()?;
            if buffer.is_empty() {
                return Ok(false);
            }
            let end = memchr::memchr2(b'\n', b'\r', buffer);
            let length = end.unwrap_or(buffer.len());
            let remaining_capacity = MAX_LINE_BYTES + 1 - self.line.len();
            self.line
                .extend_from_slice(&buffer[..length.min(remaining_capacity)]);
            if let Some(end) = end {
                self.line_feed_count += u64::from(buffer[end] == b'\n');
                self.reader.consume(end + 1);
                return Ok(true);
            }
            self.reader.consume(length);
        }
    }
}

/// Trims whitespace, except from a truncated `line`, whose length marks it as too long.
fn trim_line(line: &[u8]) -> &[u8] {
    if line.len() > MAX_LINE_BYTES {
        return line;
    }
    line.trim_ascii()
}
