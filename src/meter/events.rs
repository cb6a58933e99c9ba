//! Splits a response body into events: server-sent events, lines of JSON, or array elements.

use super::json::{Scanner, Visitor};
use super::report::{Field, Report, Schema};
use super::template::{MAX_TEMPLATE_LENGTH, Template, TemplateBuilder};

const DATA_PREFIX: &[u8] = b"data:";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    ServerSentEvents,
    /// One JSON object, or several in sequence.
    Objects,
    /// The elements of a JSON array.
    Array,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// Only white space has been read, so the framing is unknown.
    Start,
    Json,
    /// This many bytes of the line have been read, and they match [`DATA_PREFIX`].
    LinePrefix(u8),
    DataLine,
    OtherLine,
}

/// Scans the events that do not match the template of an earlier one.
pub struct EventReader {
    scanner: EventScanner,
    /// The template, and `scanner.uses_crlf` before and after its event.
    template: Option<(Template, bool)>,
    is_at_boundary: bool,
    /// The number of events that were scanned and could have become the template.
    miss_count: u32,
}

impl EventReader {
    pub fn new(schema: &'static Schema) -> Self {
        Self {
            scanner: EventScanner::new(schema),
            template: None,
            is_at_boundary: false,
            miss_count: 0,
        }
    }

    pub fn get_framing(&self) -> Framing {
        self.scanner.get_framing()
    }

    /// Reads `bytes` up to the end of the next event, and returns the index after it. Returns
    /// `None` if all bytes are consumed first.
    #[inline]
    pub fn read_event(&mut self, bytes: &[u8], report: &mut Report) -> Option<usize> {
        let may_use_template = self.is_at_boundary && self.get_framing() != Framing::Array;
        if may_use_template
            && let Some((template, uses_crlf)) = &self.template
            && *uses_crlf == self.scanner.uses_crlf
            && let Some(length) = template.match_event(bytes, report)
        {
            return Some(length);
        }
        let length = self.scanner.scan(bytes, report);
        self.is_at_boundary = length.is_some();
        if may_use_template {
            self.update_template(&bytes[..length?], report);
        }
        length
    }

    /// Building a template doubles the work, so a stream of irregular events does it rarely.
    #[inline(never)]
    fn update_template(&mut self, bytes: &[u8], report: &Report) {
        let event = &report.event;
        if event.text_length == 0
            || event.markup_tokens > 0
            || event.has_counts
            || event.has_finish
            || bytes.len() > MAX_TEMPLATE_LENGTH
        {
            return;
        }
        self.miss_count = self.miss_count.wrapping_add(1);
        if self.miss_count > 4 && !self.miss_count.is_multiple_of(16) {
            return;
        }
        let (mut scanner, mut builder) = (self.scanner.clone(), TemplateBuilder::new(bytes));
        let is_repeatable = scanner.scan(bytes, &mut builder) == Some(bytes.len())
            && scanner.uses_crlf == self.scanner.uses_crlf
            && scanner.get_framing() != Framing::Array;
        self.template = (builder.build(event).filter(|_| is_repeatable))
            .map(|template| (template, scanner.uses_crlf));
    }
}

/// The framing is detected from the first byte, because some backends omit `Content-Type`.
#[derive(Clone)]
struct EventScanner {
    state: State,
    /// The previous line ended with CR, so an LF that follows belongs to it.
    follows_carriage_return: bool,
    /// The lines of this stream end with CRLF, so an event ends after the LF.
    uses_crlf: bool,
    json: Scanner<Field>,
}

impl EventScanner {
    fn new(schema: &'static Schema) -> Self {
        Self {
            state: State::Start,
            follows_carriage_return: false,
            uses_crlf: false,
            json: Scanner::new(schema),
        }
    }

    fn get_framing(&self) -> Framing {
        match self.state {
            State::Json if self.json.is_in_array() => Framing::Array,
            State::Start | State::Json => Framing::Objects,
            _ => Framing::ServerSentEvents,
        }
    }

    /// The result is that of [`EventReader::read_event`].
    fn scan(&mut self, bytes: &[u8], visitor: &mut impl Visitor<Field>) -> Option<usize> {
        let mut index = 0;
        loop {
            let rest = &bytes[index..];
            let &byte = rest.first()?;
            match self.state {
                State::Start if byte.is_ascii_whitespace() || !byte.is_ascii() => index += 1,
                State::Start if matches!(byte, b'{' | b'[') => self.state = State::Json,
                State::Start => self.state = State::LinePrefix(0),
                State::Json => return self.json.scan(rest, visitor).map(|end| index + end),
                State::LinePrefix(0) if matches!(byte, b'\r' | b'\n') => {
                    index += 1;
                    if self.read_line_break(byte) {
                        self.json.reset();
                        return Some(index);
                    }
                }
                State::LinePrefix(length) => {
                    self.follows_carriage_return = false;
                    let expected = &DATA_PREFIX[length.into()..];
                    let match_length = (expected.iter().zip(rest))
                        .take_while(|(expected_byte, byte)| expected_byte == byte)
                        .count();
                    index += match_length;
                    self.state = match match_length {
                        0 => State::OtherLine,
                        _ if match_length == expected.len() => State::DataLine,
                        _ => State::LinePrefix(length + match_length as u8),
                    };
                }
                State::DataLine | State::OtherLine => {
                    let length = memchr::memchr2(b'\n', b'\r', rest);
                    let line = &rest[..length.unwrap_or(rest.len())];
                    // An event has one JSON value, so anything after it is ignored.
                    if self.state == State::DataLine && self.json.scan(line, visitor).is_some() {
                        self.state = State::OtherLine;
                    }
                    index += length? + 1;
                    self.follows_carriage_return = bytes[index - 1] == b'\r';
                    (self.state, self.uses_crlf) = (State::LinePrefix(0), false);
                }
            }
        }
    }

    /// Reads a CR or an LF at the start of a line. Returns true if it ends an event.
    fn read_line_break(&mut self, byte: u8) -> bool {
        match (byte, std::mem::take(&mut self.follows_carriage_return)) {
            (b'\n', true) => {
                self.uses_crlf = true;
                false
            }
            (b'\r', _) => !self.uses_crlf,
            _ => true,
        }
    }
}
