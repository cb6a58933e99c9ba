//! A push scanner that reports the JSON values at the paths of a schema, and skips all others.
//!
//! Its memory is constant: strings are reported in parts, and a skipped value needs only a depth
//! counter. It reads valid JSON exactly, and does not validate the values that it skips.

use std::borrow::Cow;
use std::ptr;

use wide::u8x16;

/// The maximum nesting of containers that are matched against the schema.
const MAX_DEPTH: usize = 12;
/// Holds the longest key of any schema with every character escaped as `\uXXXX`.
const MAX_TOKEN_LENGTH: usize = 192;

/// A value in a schema. The elements of an array have the node of the array.
pub struct Node<F: 'static> {
    pub key: &'static str,
    pub ignores_case: bool,
    /// The value's tokens are reported with this tag.
    pub field: Option<F>,
    pub children: &'static [Self],
}

impl<F> Node<F> {
    pub const fn new(key: &'static str, field: Option<F>, children: &'static [Self]) -> Self {
        Self {
            key,
            ignores_case: false,
            field,
            children,
        }
    }

    pub const fn leaf(key: &'static str, field: F) -> Self {
        Self::new(key, Some(field), &[])
    }

    pub const fn parent(key: &'static str, children: &'static [Self]) -> Self {
        Self::new(key, None, children)
    }

    #[inline]
    fn find_child(&self, key: &[u8]) -> Option<&'static Self> {
        self.children.iter().find(|child| {
            let name = child.key.as_bytes();
            name == key || child.ignores_case && name.eq_ignore_ascii_case(key)
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token<'a> {
    ObjectStart,
    /// The colon of one of the object's members.
    Colon,
    ObjectEnd,
    /// Part of a string, with its escapes undecoded.
    StringPart(&'a [u8]),
    StringEnd,
    /// A number, `true`, `false` or `null`.
    Literal(&'a [u8]),
}

pub trait Visitor<F> {
    /// `end_index` is the index after the token, in the chunk that is being scanned.
    fn visit(&mut self, field: F, token: Token, end_index: usize);

    /// Receives each part of a string or a literal that has no field.
    fn visit_skipped(&mut self, _: Token) {}

    /// Receives the length of each key that has no node, and of each run of other bytes in a
    /// container that has none.
    fn count_skipped(&mut self, _length: usize) {}
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    BeforeValue,
    BeforeKey,
    Key,
    BeforeColon,
    String,
    Literal,
    /// Inside `skip_depth` containers that the schema does not describe.
    Skipping,
    Invalid,
}

#[derive(Clone)]
pub struct Scanner<F: 'static> {
    state: State,
    /// The previous chunk ended inside a string, with an unpaired backslash.
    is_escaped: bool,
    /// The node of the current or next value.
    node: Option<&'static Node<F>>,
    root: &'static Node<F>,
    skip_depth: u64,
    depth: usize,
    /// Bit `n` is set if the container at depth `n` is an array.
    array_bits: u16,
    /// The length of a key or literal that spans chunks. It may exceed `token`.
    token_length: usize,
    stack: [&'static Node<F>; MAX_DEPTH],
    token: [u8; MAX_TOKEN_LENGTH],
}

impl<F: Copy> Scanner<F> {
    pub fn new(root: &'static Node<F>) -> Self {
        Self {
            state: State::BeforeValue,
            is_escaped: false,
            node: Some(root),
            root,
            skip_depth: 0,
            depth: 0,
            array_bits: 0,
            token_length: 0,
            stack: [root; MAX_DEPTH],
            token: [0; MAX_TOKEN_LENGTH],
        }
    }

    /// Discards an unfinished document.
    pub fn reset(&mut self) {
        (self.state, self.node, self.is_escaped) = (State::BeforeValue, Some(self.root), false);
        (self.skip_depth, self.depth, self.token_length) = (0, 0, 0);
    }

    /// Whether the scanner is inside a top-level array.
    pub fn is_in_array(&self) -> bool {
        self.depth > 0 && self.array_bits & 1 != 0
    }

    /// Scans `bytes` up to the end of the next root object, and returns the index after it.
    /// Returns `None` if all bytes are consumed first. Root objects may follow each other, or be
    /// the elements of an array.
    pub fn scan(&mut self, bytes: &[u8], visitor: &mut impl Visitor<F>) -> Option<usize> {
        let mut index = 0;
        while let Some(&byte) = bytes.get(index) {
            match self.state {
                State::Key => index = self.scan_key(bytes, index, visitor)?,
                State::String => index = self.scan_string(bytes, index, visitor)?,
                State::Literal => index = self.scan_literal(bytes, index, visitor)?,
                State::Skipping => {
                    let end = self.skip_containers(bytes, index);
                    visitor.count_skipped(end.unwrap_or(bytes.len()) - index);
                    index = end?;
                }
                State::Invalid => return None,
                state => {
                    index += 1;
                    match (state, byte) {
                        (_, b' ' | b'\t' | b'\r' | b'\n' | b',') => {}
                        (State::BeforeKey, b'"') => self.state = State::Key,
                        (State::BeforeColon, b':') => {
                            self.state = State::BeforeValue;
                            if let Some(field) = self.stack[self.depth - 1].field {
                                visitor.visit(field, Token::Colon, index);
                            }
                        }
                        (State::BeforeValue, b'"') => self.state = State::String,
                        (State::BeforeValue, b'{' | b'[') => self.open(byte, index, visitor),
                        (State::BeforeKey, b'}') => {
                            let node = self.stack[self.depth - 1];
                            if let Some(field) = node.field {
                                visitor.visit(field, Token::ObjectEnd, index);
                            }
                            self.close();
                            if ptr::eq(node, self.root) {
                                return Some(index);
                            }
                        }
                        (State::BeforeValue, b']') if self.is_array_element() => self.close(),
                        (State::BeforeValue, _) if is_literal_byte(byte) => {
                            (self.state, index) = (State::Literal, index - 1);
                        }
                        _ => self.state = State::Invalid,
                    }
                }
            }
        }
        None
    }

    #[inline]
    fn is_array_element(&self) -> bool {
        self.depth > 0 && self.array_bits >> (self.depth - 1) & 1 != 0
    }

    #[inline]
    fn open(&mut self, bracket: u8, end_index: usize, visitor: &mut impl Visitor<F>) {
        let Some(node) = self.node.filter(|_| self.depth < MAX_DEPTH) else {
            (self.state, self.skip_depth, self.node) = (State::Skipping, 1, None);
            return;
        };
        let is_array = bracket == b'[';
        self.stack[self.depth] = node;
        self.array_bits = self.array_bits & !(1 << self.depth) | u16::from(is_array) << self.depth;
        self.depth += 1;
        if !is_array {
            self.state = State::BeforeKey;
            if let Some(field) = node.field {
                visitor.visit(field, Token::ObjectStart, end_index);
            }
        }
    }

    #[inline]
    fn close(&mut self) {
        self.depth -= 1;
        self.end_value();
    }

    #[inline]
    fn end_value(&mut self) {
        (self.state, self.node) = match self.depth {
            _ if self.skip_depth > 0 => (State::Skipping, None),
            0 => (State::BeforeValue, Some(self.root)),
            depth if self.is_array_element() => (State::BeforeValue, Some(self.stack[depth - 1])),
            _ => (State::BeforeKey, None),
        };
    }

    #[inline]
    fn scan_key(
        &mut self,
        bytes: &[u8],
        start: usize,
        visitor: &mut impl Visitor<F>,
    ) -> Option<usize> {
        let (parent, rest) = (self.stack[self.depth - 1], &bytes[start..]);
        self.state = State::BeforeColon;
        // The usual key has no escapes, and is within one chunk.
        if self.token_length == 0
            && let Some(length) = find_in_blocks(rest, |block| {
                block.simd_eq(u8x16::splat(b'"')) | block.simd_eq(u8x16::splat(b'\\'))
            })
            && rest[length] == b'"'
        {
            self.node = parent.find_child(&rest[..length]);
            visitor.count_skipped(self.node.map_or(length, |_| 0));
            return Some(start + length + 1);
        }
        let length = find_string_end(rest, &mut self.is_escaped);
        self.append_to_token(&rest[..length.unwrap_or(rest.len())]);
        if length.is_none() {
            self.state = State::Key;
            return None;
        }
        let key_length = std::mem::take(&mut self.token_length);
        let key = self.token.get(..key_length);
        self.node = (key.and_then(decode_string)).and_then(|key| parent.find_child(key.as_bytes()));
        visitor.count_skipped(self.node.map_or(key_length, |_| 0));
        length.map(|length| start + length + 1)
    }

    #[inline]
    fn scan_string(
        &mut self,
        bytes: &[u8],
        start: usize,
        visitor: &mut impl Visitor<F>,
    ) -> Option<usize> {
        let length = find_string_end(&bytes[start..], &mut self.is_escaped);
        let end = length.map_or(bytes.len(), |length| start + length);
        if let Some(field) = self.node.and_then(|node| node.field) {
            visitor.visit(field, Token::StringPart(&bytes[start..end]), end);
            if length.is_some() {
                visitor.visit(field, Token::StringEnd, end + 1);
            }
        } else {
            visitor.visit_skipped(Token::StringPart(&bytes[start..end]));
        }
        length?;
        self.end_value();
        Some(end + 1)
    }

    #[inline]
    fn scan_literal(
        &mut self,
        bytes: &[u8],
        start: usize,
        visitor: &mut impl Visitor<F>,
    ) -> Option<usize> {
        let length = (bytes[start..].iter()).position(|&byte| !is_literal_byte(byte));
        let end = length.map_or(bytes.len(), |length| start + length);
        if let Some(field) = self.node.and_then(|node| node.field) {
            self.append_to_token(&bytes[start..end]);
            length?;
            // A literal that does not fit is reported as empty.
            let literal = match std::mem::take(&mut self.token_length) {
                length if length == end - start && length <= MAX_TOKEN_LENGTH => {
                    bytes.get(start..end)
                }
                length => self.token.get(..length),
            };
            visitor.visit(field, Token::Literal(literal.unwrap_or_default()), end);
        } else {
            visitor.visit_skipped(Token::Literal(&bytes[start..end]));
        }
        length?;
        self.end_value();
        Some(end)
    }

    /// Advances to the next string, or past the end of the skipped container.
    #[inline]
    fn skip_containers(&mut self, bytes: &[u8], mut index: usize) -> Option<usize> {
        loop {
            index += 1 + find_in_blocks(&bytes[index..], |block| {
                // Setting bit 5 maps square brackets to braces.
                let folded = block | u8x16::splat(0x20);
                block.simd_eq(u8x16::splat(b'"'))
                    | folded.simd_eq(u8x16::splat(b'{'))
                    | folded.simd_eq(u8x16::splat(b'}'))
            })?;
            match bytes[index - 1] {
                b'"' => {
                    self.state = State::String;
                    return Some(index);
                }
                b'{' | b'[' => self.skip_depth += 1,
                _ => self.skip_depth -= 1,
            }
            if self.skip_depth == 0 {
                self.end_value();
                return Some(index);
            }
        }
    }

    fn append_to_token(&mut self, part: &[u8]) {
        let end = self.token_length.saturating_add(part.len());
        if let Some(destination) = self.token.get_mut(self.token_length..end) {
            destination.copy_from_slice(part);
        }
        self.token_length = end;
    }
}

/// Decodes the content of a JSON string. Returns `None` if it is invalid.
pub fn decode_string(content: &[u8]) -> Option<Cow<'_, str>> {
    match content.contains(&b'\\') {
        true => serde_json::from_slice(&[b"\"", content, b"\""].concat()).ok(),
        false => str::from_utf8(content).ok().map(Cow::Borrowed),
    }
}

/// Parses a non-negative number. A fraction is rounded up, and the result saturates at `u32::MAX`.
pub fn parse_count(literal: &[u8]) -> Option<u64> {
    let number: f64 = str::from_utf8(literal).ok()?.parse().ok()?;
    (number >= 0.0).then(|| u64::from(number.ceil() as u32))
}

#[inline]
fn is_literal_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'+' | b'.')
}

/// Returns the index of the first byte that `select` marks. `select` must not mark a zero byte.
#[inline(always)]
fn find_in_blocks(bytes: &[u8], select: impl Fn(u8x16) -> u8x16) -> Option<usize> {
    let find_in_block = |block: [u8; 16]| {
        let mask = select(u8x16::from_array(block)).to_bitmask();
        (mask != 0).then(|| mask.trailing_zeros() as usize)
    };
    let (blocks, remainder) = bytes.as_chunks();
    for (block_index, &block) in blocks.iter().enumerate() {
        if let Some(index) = find_in_block(block) {
            return Some(block_index * 16 + index);
        }
    }
    let mut block = [0; 16];
    block[..remainder.len()].copy_from_slice(remainder);
    find_in_block(block).map(|index| blocks.len() * 16 + index)
}

/// Returns the length of the string content at the start of `bytes`, or `None` if it has no closing
/// quote before a line break.
#[inline]
pub fn measure_single_line_string(bytes: &[u8]) -> Option<usize> {
    let mut index = 0;
    loop {
        index += find_in_blocks(&bytes[index..], |block| {
            let [quote, backslash, cr, lf] =
                b"\"\\\r\n".map(|byte| block.simd_eq(u8x16::splat(byte)));
            quote | backslash | cr | lf
        })?;
        match bytes[index..] {
            [b'"', ..] => return Some(index),
            [b'\\', b' '..=0xff, ..] => index += 2,
            _ => return None,
        }
    }
}

/// Returns the index in `bytes[2..]` of a quote, before which every quote is escaped. It needs no
/// branch per escaped quote, of which a prompt may have thousands.
fn find_possibly_unescaped_quote(bytes: &[u8]) -> Option<usize> {
    const STEP: usize = 64;
    let find_candidates = |window: &[u8; STEP + 2], offset: usize| {
        let is_equal = |distance: usize, byte| {
            let block = window[offset + 2 - distance..].first_chunk();
            u8x16::from_array(*block.expect("offset is below STEP")).simd_eq(u8x16::splat(byte))
        };
        is_equal(0, b'"') & (is_equal(2, b'\\') | !is_equal(1, b'\\'))
    };
    let mut index = 0;
    while let Some(window) = bytes[index..].first_chunk() {
        let candidates = [0, 16, 32, 48].map(|offset| find_candidates(window, offset));
        if (candidates[0] | candidates[1] | candidates[2] | candidates[3]).any() {
            let masks = candidates.iter().rev().map(|block| block.to_bitmask());
            let mask = masks.fold(0, |high, low| high << 16 | u64::from(low));
            return Some(index + mask.trailing_zeros() as usize);
        }
        index += STEP;
    }
    memchr::memchr(b'"', &bytes[2 + index..]).map(|length| index + length)
}

/// Returns the index of the closing quote in `bytes`, which is not empty. `is_escaped` carries an
/// unpaired backslash from one chunk to the next.
#[inline]
fn find_string_end(bytes: &[u8], is_escaped: &mut bool) -> Option<usize> {
    let mut start = usize::from(std::mem::take(is_escaped));
    loop {
        let rest = &bytes[start..];
        let length = match start {
            0 | 1 => memchr::memchr(b'"', rest),
            _ => find_possibly_unescaped_quote(&bytes[start - 2..]),
        };
        let content = rest[..length.unwrap_or(rest.len())].iter().rev();
        let has_unpaired_backslash = content.take_while(|&&byte| byte == b'\\').count() % 2 == 1;
        match length {
            Some(length) if has_unpaired_backslash => start += length + 1,
            Some(length) => return Some(start + length),
            None => {
                *is_escaped = has_unpaired_backslash;
                return None;
            }
        }
    }
}
