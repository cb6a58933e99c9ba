//! Reads the model, the size and the options of a request from its body.

use super::endpoint::{Api, Endpoint, parse_gemini_path};
use super::json::{self, Scanner, Token, Visitor};
use super::prompt::{MAX_MEDIA_LENGTH, PromptEstimate};
use super::request_schema::{Field, GEMINI, OLLAMA, OPENAI_OR_ANTHROPIC};
use super::usage::{BYTES_PER_TOKEN, Usage};

/// The output tokens reserved per choice for a stream, or for a request without a maximum.
const DEFAULT_OUTPUT_RESERVATION: u64 = 1024;
const MAX_MODEL_LENGTH: usize = 256;

/// Replaces `removed_length` bytes at `offset` with `text`, which is never shorter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BodyEdit {
    pub offset: u64,
    pub removed_length: usize,
    pub text: &'static str,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RequestSummary {
    pub endpoint: Endpoint,
    /// Empty if it is missing, invalid, too long, or repeated with different values.
    pub model: String,
    pub is_stream: bool,
    /// The job continues after its response has ended.
    pub is_background: bool,
    /// The body could not be scanned, so the input is estimated from its length alone.
    pub is_unreadable: bool,
    /// The estimated input, and the output to reserve.
    pub reservation: Usage,
    /// The edit that makes an OpenAI stream report its usage, unless it already does.
    pub usage_edit: Option<BodyEdit>,
}

pub struct RequestScanner {
    scanner: Scanner<Field>,
    fields: Fields,
    endpoint: Endpoint,
    /// The root object has ended. Backends ignore or reject whatever follows it.
    is_complete: bool,
}

#[derive(Default)]
struct Fields {
    /// The number of bytes before the current chunk.
    offset: u64,
    model: Option<String>,
    undecoded_model: Vec<u8>,
    is_stream: bool,
    is_background: bool,
    is_unreadable: bool,
    max_output: Option<u64>,
    choice_count: u64,
    prompt: PromptEstimate,
    has_stream_options: bool,
    has_include_usage: bool,
    has_other_options: bool,
    usage_edit: Option<BodyEdit>,
}

impl RequestScanner {
    pub fn new(endpoint: Endpoint, path: &[u8]) -> Self {
        let mut fields = Fields::default();
        let schema = match endpoint.api() {
            Some(Api::Gemini) => {
                let (model, is_stream) = parse_gemini_path(path);
                fields.set_model(str::from_utf8(model).ok());
                fields.is_stream = is_stream;
                &GEMINI
            }
            Some(Api::Ollama) => {
                fields.is_stream = matches!(endpoint, Endpoint::Generation(_));
                &OLLAMA
            }
            _ => &OPENAI_OR_ANTHROPIC,
        };
        Self {
            scanner: Scanner::new(schema),
            fields,
            endpoint,
            is_complete: false,
        }
    }

    pub fn scan(&mut self, chunk: &[u8]) {
        self.is_complete = self.is_complete || self.scanner.scan(chunk, &mut self.fields).is_some();
        self.fields.offset += chunk.len() as u64;
    }

    pub fn scanned_length(&self) -> u64 {
        self.fields.offset
    }

    /// Estimates the input from the body's `length`, because its bytes cannot be read.
    pub fn set_unreadable(&mut self, length: u64) {
        (
            self.fields.offset,
            self.fields.is_unreadable,
            self.is_complete,
        ) = (length, true, false);
    }

    pub fn finish(self) -> RequestSummary {
        let (fields, endpoint) = (self.fields, self.endpoint);
        let input = match endpoint {
            // For example, a multipart upload of audio.
            Endpoint::Unknown if !self.is_complete => {
                (fields.offset.min(MAX_MEDIA_LENGTH)).div_ceil(BYTES_PER_TOKEN)
            }
            _ if !self.is_complete => fields.offset.div_ceil(BYTES_PER_TOKEN),
            Endpoint::Generation(Api::Responses) => fields.prompt.count_tokens(1),
            _ => fields.prompt.count_tokens(0),
        };
        let input = input.max(1);
        let output_per_choice = match fields.max_output {
            Some(max_output) if fields.is_stream => max_output.min(DEFAULT_OUTPUT_RESERVATION),
            max_output => max_output.unwrap_or(DEFAULT_OUTPUT_RESERVATION),
        };
        let output = output_per_choice.saturating_mul(fields.choice_count.max(1));
        let (input, output) = match endpoint {
            Endpoint::Generation(_) | Endpoint::Unknown => (input, output.min(u32::MAX.into())),
            Endpoint::Embedding(_) => (input, 0),
            Endpoint::Free(_) => (0, 0),
        };
        let omits_usage = endpoint == Endpoint::Generation(Api::Completions) && fields.is_stream;
        RequestSummary {
            endpoint,
            model: fields.model.unwrap_or_default(),
            is_stream: fields.is_stream,
            is_background: fields.is_background,
            is_unreadable: fields.is_unreadable,
            reservation: Usage {
                input,
                output,
                ..Usage::default()
            },
            usage_edit: (fields.usage_edit).filter(|_| omits_usage && self.is_complete),
        }
    }
}

impl Fields {
    /// Backends disagree on which of several values applies, so a conflict clears the model.
    fn set_model(&mut self, model: Option<&str>) {
        let is_valid = |model: &&str| {
            model.len() <= MAX_MODEL_LENGTH
                && !model.contains(char::is_control)
                && self.model.as_ref().is_none_or(|other| other == model)
        };
        self.model = Some(model.filter(is_valid).unwrap_or_default().to_owned());
    }

    fn set_usage_edit(&mut self, end_offset: u64, removed: &[u8], text: &'static str) {
        self.usage_edit = Some(BodyEdit {
            offset: end_offset - removed.len() as u64,
            removed_length: removed.len(),
            text,
        });
    }

    /// The last occurrence of a repeated key decides, as in the backends' parsers.
    fn update_usage_edit(&mut self, field: Field, token: Token, end_offset: u64) {
        match (field, token) {
            (Field::Root, Token::ObjectEnd) if !self.has_stream_options => {
                let text = r#","stream_options":{"include_usage":true}"#;
                self.set_usage_edit(end_offset - 1, b"", text);
            }
            (Field::StreamOptions, Token::Literal(null @ b"null")) => {
                self.set_usage_edit(end_offset, null, r#"{"include_usage":true}"#);
            }
            (Field::StreamOptions, Token::ObjectStart) => {
                (self.has_include_usage, self.has_other_options) = (false, false);
            }
            (Field::StreamOptions, Token::Colon) => self.has_other_options = true,
            (Field::StreamOptions, Token::ObjectEnd) if self.has_include_usage => {}
            (Field::StreamOptions, Token::ObjectEnd) => {
                let text = match self.has_other_options {
                    true => r#","include_usage":true"#,
                    false => r#""include_usage":true"#,
                };
                self.set_usage_edit(end_offset - 1, b"", text);
            }
            (Field::IncludeUsage, Token::Literal(value @ (b"false" | b"null"))) => {
                self.set_usage_edit(end_offset, value, "true ");
            }
            (Field::StreamOptions | Field::IncludeUsage, _) => self.usage_edit = None,
            _ => {}
        }
        self.has_stream_options |= matches!(field, Field::StreamOptions);
        self.has_include_usage |= matches!(field, Field::IncludeUsage);
    }
}

impl Visitor<Field> for Fields {
    fn visit_skipped(&mut self, token: Token) {
        if let Token::StringPart(bytes) | Token::Literal(bytes) = token {
            self.count_skipped(bytes.len());
        }
    }

    fn count_skipped(&mut self, length: usize) {
        self.prompt.add_text(length);
    }

    fn visit(&mut self, field: Field, token: Token, end_index: usize) {
        match (field, token) {
            (Field::Model, Token::StringPart(part)) => {
                // Each byte may be escaped as `\u00XX`. One more keeps a longer name too long.
                let capacity = 6 * MAX_MODEL_LENGTH + 1 - self.undecoded_model.len();
                (self.undecoded_model).extend_from_slice(&part[..part.len().min(capacity)]);
            }
            (Field::Model, _) => {
                let content = std::mem::take(&mut self.undecoded_model);
                self.set_model(json::decode_string(&content).as_deref());
            }
            (Field::Stream, Token::Literal(b"null")) => {}
            (Field::Stream, _) => self.is_stream = token == Token::Literal(b"true"),
            // Any value that a backend may coerce to true counts, because the job outlives the client.
            (Field::Background, _) => {
                self.is_background |= !matches!(token, Token::Literal(b"false" | b"null"));
            }
            (Field::MaxOutput, Token::Literal(number)) => {
                let max_output = json::parse_count(number).filter(|&count| count > 0);
                self.max_output = self.max_output.max(max_output);
            }
            (Field::ChoiceCount, Token::Literal(number)) => {
                self.choice_count = (self.choice_count).max(json::parse_count(number).unwrap_or(1));
            }
            (Field::Prompt(part), _) => self.prompt.add_part(part, token),
            _ => self.update_usage_edit(field, token, self.offset + end_index as u64),
        }
    }
}
