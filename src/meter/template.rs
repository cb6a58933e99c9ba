//! A fast path for the events of a stream, which mostly repeat each other apart from a few values.
//!
//! Comparing an event with a template takes about a tenth of the instructions of scanning it.

use wide::u8x16;

use super::json::{self, Token, Visitor};
use super::report::{Event, Field, Report};

/// A longer event is always scanned.
pub const MAX_TEMPLATE_LENGTH: usize = 512;

#[derive(Clone, Copy, PartialEq, Eq)]
enum ValueKind {
    Text,
    SkippedString,
    SequenceNumber,
    SkippedNumber,
}

/// The content of a value that may differ between events.
#[derive(Clone, Copy)]
struct Placeholder {
    start: u16,
    end: u16,
    kind: ValueKind,
}

/// An event that has no usage and no finish reason.
pub struct Template {
    bytes: Box<[u8]>,
    placeholders: Vec<Placeholder>,
    has_choice: bool,
}

/// Builds the template of `event` while it is scanned as one chunk.
pub struct TemplateBuilder<'e> {
    event: &'e [u8],
    placeholders: Vec<Placeholder>,
}

impl<'e> TemplateBuilder<'e> {
    pub fn new(event: &'e [u8]) -> Self {
        let placeholders = Vec::new();
        Self {
            event,
            placeholders,
        }
    }

    /// Returns `None` if the placeholders do not cover all text of `scanned`, the same event.
    pub fn build(mut self, scanned: &Event) -> Option<Template> {
        self.placeholders.shrink_to_fit();
        let texts = self
            .placeholders
            .iter()
            .filter(|placeholder| placeholder.kind == ValueKind::Text);
        let text_length: u64 = texts.map(|text| u64::from(text.end - text.start)).sum();
        (text_length == scanned.text_length).then(|| Template {
            bytes: self.event.into(),
            placeholders: self.placeholders,
            has_choice: scanned.has_choice,
        })
    }

    /// `content` is part of `event`, unless the value spans several lines.
    fn add_placeholder(&mut self, content: &[u8], kind: ValueKind) -> Option<()> {
        let start = content
            .as_ptr()
            .addr()
            .checked_sub(self.event.as_ptr().addr())?;
        let (prefix, rest) = self.event.split_at_checked(start)?;
        let is_string = matches!(kind, ValueKind::Text | ValueKind::SkippedString);
        let is_whole =
            (!is_string || prefix.ends_with(b"\"")) && measure_value(rest, kind)? == content.len();
        let (start, end) = (start as u16, (start + content.len()) as u16);
        is_whole.then(|| self.placeholders.push(Placeholder { start, end, kind }))
    }
}

impl Visitor<Field> for TemplateBuilder<'_> {
    fn visit(&mut self, field: Field, token: Token, _: usize) {
        match (field, token) {
            (Field::Text, Token::StringPart(content)) => {
                self.add_placeholder(content, ValueKind::Text)
            }
            (Field::SequenceNumber, Token::Literal(digits)) => {
                self.add_placeholder(digits, ValueKind::SequenceNumber)
            }
            _ => None,
        };
    }

    fn visit_skipped(&mut self, token: Token) {
        match token {
            Token::StringPart(content) => self.add_placeholder(content, ValueKind::SkippedString),
            Token::Literal(digits) => self.add_placeholder(digits, ValueKind::SkippedNumber),
            _ => None,
        };
    }
}

impl Template {
    /// If `bytes` starts with a complete event that differs from the template only in its
    /// placeholders, stores it in `report` and returns its length.
    #[inline]
    pub fn match_event(&self, bytes: &[u8], report: &mut Report) -> Option<usize> {
        // `bytes[index + shift]` equals `self.bytes[index]`, from the last differing value to `equal_end`.
        let (mut equal_end, mut shift) = (measure_common_prefix(bytes, &self.bytes), 0);
        let (mut text_length, mut sequence_number) = (0, None);
        for &Placeholder { start, end, kind } in &self.placeholders {
            let (start, end) = (usize::from(start), usize::from(end));
            let (value_start, mut length) = (start.wrapping_add_signed(shift), end - start);
            if equal_end <= end {
                let rest = bytes.get(value_start..).filter(|_| start <= equal_end)?;
                length = measure_value(rest, kind)?;
                equal_end = end + measure_common_prefix(&rest[length..], &self.bytes[end..]);
                shift = (value_start + length) as isize - end as isize;
            }
            match kind {
                ValueKind::Text => text_length += length as u64,
                ValueKind::SequenceNumber => {
                    sequence_number = Some(&bytes[value_start..][..length]);
                }
                ValueKind::SkippedString | ValueKind::SkippedNumber => {}
            }
        }
        if equal_end < self.bytes.len() {
            return None;
        }
        (report.event.text_length, report.event.has_choice) = (text_length, self.has_choice);
        if let Some(digits) = sequence_number {
            report.visit(Field::SequenceNumber, Token::Literal(digits), 0);
        }
        Some(equal_end.wrapping_add_signed(shift))
    }
}

#[inline]
fn measure_common_prefix(first: &[u8], second: &[u8]) -> usize {
    let mut length = 0;
    for (&first_block, &second_block) in first.as_chunks().0.iter().zip(second.as_chunks().0) {
        let is_equal = u8x16::from_array(first_block).simd_eq(u8x16::from_array(second_block));
        if let mask @ ..0xFFFF = is_equal.to_bitmask() {
            return length + mask.trailing_ones() as usize;
        }
        length += 16;
    }
    let pairs = first[length..].iter().zip(&second[length..]);
    length + pairs.take_while(|(left, right)| left == right).count()
}

/// Returns the length of the string content or the digits at the start of `bytes`.
#[inline]
fn measure_value(bytes: &[u8], kind: ValueKind) -> Option<usize> {
    match kind {
        ValueKind::Text | ValueKind::SkippedString => json::measure_single_line_string(bytes),
        ValueKind::SequenceNumber | ValueKind::SkippedNumber => {
            (bytes.iter().position(|byte| !byte.is_ascii_digit())).filter(|&length| length > 0)
        }
    }
}
