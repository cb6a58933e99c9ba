//! Accumulates the usage that a response reports, and estimates the output that it does not.

use super::endpoint::{Api, Endpoint};
use super::json::{self, Node, Token, Visitor};
use super::usage::{BYTES_PER_TOKEN, Usage};

#[derive(Clone, Copy)]
pub enum Count {
    Input,
    /// Input that `Input` excludes: Gemini's tool results.
    ToolInput,
    CachedInput,
    CacheWrite,
    Output,
    /// Output that `Output` excludes: Gemini's thoughts.
    Thoughts,
    Total,
}

type Counts = [Option<u32>; Count::Total as usize + 1];

#[derive(Clone, Copy)]
pub enum Field {
    Count(Count),
    /// Generated text: content, reasoning or a tool call's arguments.
    Text,
    /// An object or a string that implies this many output tokens which no text shows.
    Markup(u8),
    Choice,
    /// Generation has ended if this is a string or `true`.
    Finish,
    SequenceNumber,
}

pub type Schema = Node<Field>;

const fn count(key: &'static str, count: Count) -> Schema {
    Node::leaf(key, Field::Count(count))
}

const fn text(key: &'static str) -> Schema {
    Node::leaf(key, Field::Text)
}

/// The tokens that delimit an output item of Responses, and a tool call.
const TOKENS_PER_ITEM: u8 = 4;
const TOKENS_PER_TOOL_CALL: u8 = 8;

const INPUT_DETAILS: &[Schema] = &[
    count("cached_tokens", Count::CachedInput),
    count("cache_write_tokens", Count::CacheWrite),
];
const COMPLETIONS_USAGE: &[Schema] = &[
    count("prompt_tokens", Count::Input),
    count("completion_tokens", Count::Output),
    count("total_tokens", Count::Total),
    Node::parent("prompt_tokens_details", INPUT_DETAILS),
];
const FUNCTION: &[Schema] = &[text("name"), text("arguments")];
const COMPLETIONS_MESSAGE: &[Schema] = &[
    text("content"),
    text("reasoning"),
    text("reasoning_content"),
    text("refusal"),
    Node::parent(
        "tool_calls",
        &[
            Node::leaf("id", Field::Markup(TOKENS_PER_TOOL_CALL)),
            Node::parent("function", FUNCTION),
        ],
    ),
    Node::parent("function_call", FUNCTION),
    Node::parent("audio", &[text("transcript")]),
];
static COMPLETIONS: Schema = Node::parent(
    "",
    &[
        Node::new(
            "choices",
            Some(Field::Choice),
            &[
                Node::parent("delta", COMPLETIONS_MESSAGE),
                Node::parent("message", COMPLETIONS_MESSAGE),
                text("text"),
                Node::leaf("finish_reason", Field::Finish),
            ],
        ),
        Node::parent("usage", COMPLETIONS_USAGE),
        Node::parent("x_groq", &[Node::parent("usage", COMPLETIONS_USAGE)]),
    ],
);

const RESPONSES_USAGE: &[Schema] = &[
    count("input_tokens", Count::Input),
    count("output_tokens", Count::Output),
    count("total_tokens", Count::Total),
    Node::parent("input_tokens_details", INPUT_DETAILS),
];
static RESPONSES: Schema = Node::parent(
    "",
    &[
        text("delta"),
        // Each item is in two events: one when it is added, and one when it is done.
        Node::new(
            "item",
            Some(Field::Markup(TOKENS_PER_ITEM / 2)),
            &[Node::leaf(
                "call_id",
                Field::Markup(TOKENS_PER_TOOL_CALL / 2),
            )],
        ),
        Node::leaf("sequence_number", Field::SequenceNumber),
        Node::parent("response", &[Node::parent("usage", RESPONSES_USAGE)]),
        Node::parent("usage", RESPONSES_USAGE),
        Node::parent(
            "output",
            &[Node::parent("content", &[text("text")]), text("arguments")],
        ),
    ],
);

const ANTHROPIC_USAGE: &[Schema] = &[
    count("input_tokens", Count::Input),
    count("cache_read_input_tokens", Count::CachedInput),
    count("cache_creation_input_tokens", Count::CacheWrite),
    count("output_tokens", Count::Output),
];
const ANTHROPIC_BLOCK: &[Schema] = &[
    text("text"),
    text("thinking"),
    text("partial_json"),
    Node::leaf("stop_reason", Field::Finish),
];
static ANTHROPIC: Schema = Node::parent(
    "",
    &[
        Node::parent("delta", ANTHROPIC_BLOCK),
        Node::parent("content", ANTHROPIC_BLOCK),
        Node::parent("message", &[Node::parent("usage", ANTHROPIC_USAGE)]),
        Node::parent("usage", ANTHROPIC_USAGE),
    ],
);

static GEMINI: Schema = Node::parent(
    "",
    &[
        Node::parent(
            "candidates",
            &[
                Node::parent("content", &[Node::parent("parts", &[text("text")])]),
                Node::leaf("finishReason", Field::Finish),
            ],
        ),
        Node::parent(
            "usageMetadata",
            &[
                count("promptTokenCount", Count::Input),
                count("toolUsePromptTokenCount", Count::ToolInput),
                count("cachedContentTokenCount", Count::CachedInput),
                count("candidatesTokenCount", Count::Output),
                count("thoughtsTokenCount", Count::Thoughts),
                count("totalTokenCount", Count::Total),
            ],
        ),
    ],
);

static OLLAMA: Schema = Node::parent(
    "",
    &[
        Node::parent("message", &[text("content"), text("thinking")]),
        text("response"),
        text("thinking"),
        Node::leaf("done", Field::Finish),
        count("prompt_eval_count", Count::Input),
        count("eval_count", Count::Output),
    ],
);

pub fn get_schema(api: Api) -> &'static Schema {
    match api {
        Api::Completions => &COMPLETIONS,
        Api::Responses => &RESPONSES,
        Api::Anthropic => &ANTHROPIC,
        Api::Gemini => &GEMINI,
        Api::Ollama => &OLLAMA,
    }
}

/// The content of one event, or of a response that is not a stream.
#[derive(Default)]
pub struct Event {
    counts: Counts,
    pub has_counts: bool,
    pub has_choice: bool,
    pub has_finish: bool,
    /// In bytes. An escape sequence such as `\n` counts with its length in the JSON text.
    pub text_length: u64,
    pub markup_tokens: u64,
}

pub struct Report {
    endpoint: Endpoint,
    estimated_input: u64,
    counts: Counts,
    /// The text since the last output count, without that of `event`.
    text_length: u64,
    /// The number of events that contributed to `text_length`. Each has at least one token.
    text_event_count: u64,
    markup_tokens: u64,
    /// The `sequence_number` of the next event of a Responses stream.
    pub next_sequence_number: u64,
    /// The event that is being scanned.
    pub event: Event,
}

impl Report {
    pub fn new(endpoint: Endpoint, estimated_input: u64) -> Self {
        Self {
            endpoint,
            estimated_input,
            counts: Counts::default(),
            text_length: 0,
            text_event_count: 0,
            markup_tokens: 0,
            next_sequence_number: 0,
            event: Event::default(),
        }
    }

    /// Adds the current event to the totals, and returns it.
    #[inline]
    pub fn end_event(&mut self) -> Event {
        let event = std::mem::take(&mut self.event);
        self.text_length += event.text_length;
        self.markup_tokens += event.markup_tokens;
        self.text_event_count += u64::from(event.text_length > 0);
        if event.has_counts {
            // Anthropic's deltas may omit counts. In the other APIs, each report is complete.
            let keeps_omitted = self.endpoint.api() == Some(Api::Anthropic);
            for (count, new_count) in self.counts.iter_mut().zip(event.counts) {
                *count = new_count.or(count.filter(|_| keeps_omitted));
            }
            let has_output = !keeps_omitted || event.counts[Count::Output as usize].is_some();
            if has_output && self.get_reported_usage().output > 0 {
                (self.text_length, self.text_event_count, self.markup_tokens) = (0, 0, 0);
            }
        }
        event
    }

    /// Whether the response has reported a count above 0. Some backends report only zeros.
    pub fn has_counts(&self) -> bool {
        self.counts.iter().flatten().any(|&count| count > 0)
    }

    /// Returns the reported usage, plus an estimate of the output that followed the report.
    #[inline]
    pub fn get_usage(&self) -> Usage {
        let mut usage = self.get_reported_usage();
        let text_length = self.text_length + self.event.text_length;
        usage.output += (text_length.div_ceil(BYTES_PER_TOKEN)).max(self.text_event_count);
        usage.output += self.markup_tokens;
        usage
    }

    fn get_reported_usage(&self) -> Usage {
        let get_count = |count: Count| u64::from(self.counts[count as usize].unwrap_or(0));
        let (cached_input, cache_write) =
            (get_count(Count::CachedInput), get_count(Count::CacheWrite));
        let output = get_count(Count::Output) + get_count(Count::Thoughts);
        let mut input = get_count(Count::Input) + get_count(Count::ToolInput);
        if self.endpoint.api() == Some(Api::Anthropic) {
            input += cached_input + cache_write;
        }
        let total = get_count(Count::Total);
        let input = match self.endpoint {
            Endpoint::Embedding(_) if total > 0 => total,
            _ if input > 0 => input,
            _ if total > 0 && output > 0 => total.saturating_sub(output),
            _ if total > 0 => total.min(self.estimated_input),
            _ if output > 0 && self.counts[Count::Input as usize].is_some() => 0,
            _ => self.estimated_input,
        };
        Usage {
            input,
            cached_input: cached_input.min(input),
            cache_write: cache_write.min(input.saturating_sub(cached_input)),
            // Some backends include reasoning only in the total.
            output: output.max(total.saturating_sub(input)),
        }
    }
}

impl Visitor<Field> for Report {
    #[inline]
    fn visit(&mut self, field: Field, token: Token, _: usize) {
        let event = &mut self.event;
        match (field, token) {
            (Field::Text, Token::StringPart(part)) => event.text_length += part.len() as u64,
            (Field::Markup(tokens), Token::ObjectStart | Token::StringEnd) => {
                event.markup_tokens += u64::from(tokens);
            }
            (Field::Choice, Token::ObjectStart) => event.has_choice = true,
            (Field::Finish, Token::StringPart([_, ..]) | Token::Literal(b"true")) => {
                event.has_finish = true;
            }
            (Field::Count(count), Token::Literal(number)) => {
                if let Some(number) = json::parse_count(number) {
                    (event.counts[count as usize], event.has_counts) = (Some(number as u32), true);
                }
            }
            (Field::SequenceNumber, Token::Literal(number)) => {
                self.next_sequence_number = json::parse_count(number).map_or(0, |last| last + 1);
            }
            _ => {}
        }
    }
}
