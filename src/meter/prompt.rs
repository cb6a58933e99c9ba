//! Estimates a request's input tokens from the lengths of its JSON values.

use super::json::Token;
use super::usage::BYTES_PER_TOKEN;

/// An image, an audio clip or a file counts as at most this many bytes of text.
pub const MAX_MEDIA_LENGTH: u64 = 1024;
/// Metadata beyond this length counts as text, because a backend may put it into the prompt.
const MAX_METADATA_LENGTH: u64 = 64;

// The tokens that a chat template adds.
const TOKENS_PER_CONVERSATION: u64 = 3;
const TOKENS_PER_MESSAGE: u64 = 4;
const TOKENS_PER_TOOL_LIST: u64 = 20;
/// A JSON Schema is rendered without most of its syntax and keywords.
const SCHEMA_BYTES_PER_TOKEN: u64 = 10;

/// A value that does not count as plain text.
#[derive(Clone, Copy)]
pub enum PromptPart {
    /// Encoded bytes, whose length does not predict a token count.
    Media,
    /// A type, an ID or an option, which the model does not read.
    Metadata,
    /// Metadata that each message has once.
    Role,
    ToolSchema,
}

#[derive(Default)]
pub struct PromptEstimate {
    text_length: u64,
    schema_length: u64,
    /// The length of the unfinished string of a [`PromptPart`].
    string_length: u64,
    message_count: u64,
    has_tools: bool,
    is_in_schema: bool,
}

impl PromptEstimate {
    #[inline]
    pub fn add_text(&mut self, length: usize) {
        match self.is_in_schema {
            true => self.schema_length += length as u64,
            false => self.text_length += length as u64,
        }
    }

    pub fn add_part(&mut self, part: PromptPart, token: Token) {
        match (part, token) {
            (_, Token::StringPart(bytes)) => self.string_length += bytes.len() as u64,
            (_, Token::StringEnd) => {
                let length = std::mem::take(&mut self.string_length);
                self.message_count += u64::from(matches!(part, PromptPart::Role));
                self.text_length += match part {
                    PromptPart::Media => length.min(MAX_MEDIA_LENGTH),
                    PromptPart::ToolSchema => length,
                    _ => length.saturating_sub(MAX_METADATA_LENGTH),
                };
            }
            (PromptPart::ToolSchema, Token::ObjectStart) => {
                (self.is_in_schema, self.has_tools) = (true, true);
            }
            (PromptPart::ToolSchema, Token::ObjectEnd) => self.is_in_schema = false,
            _ => {}
        }
    }

    /// `min_message_count` is 1 for an API that wraps a plain string in a message.
    pub fn count_tokens(&self, min_message_count: u64) -> u64 {
        let message_count = self.message_count.max(min_message_count);
        self.text_length.div_ceil(BYTES_PER_TOKEN)
            + self.schema_length / SCHEMA_BYTES_PER_TOKEN
            + message_count.min(1) * TOKENS_PER_CONVERSATION
            + message_count * TOKENS_PER_MESSAGE
            + u64::from(self.has_tools) * TOKENS_PER_TOOL_LIST
    }
}
