//! The JSON paths of each API's requests that affect a charge.

use super::json::Node;
use super::prompt::PromptPart;

#[derive(Clone, Copy)]
pub enum Field {
    Root,
    Model,
    Stream,
    Background,
    MaxOutput,
    ChoiceCount,
    StreamOptions,
    IncludeUsage,
    Prompt(PromptPart),
}

type Schema = Node<Field>;

const fn build_media_node(key: &'static str) -> Schema {
    Node::leaf(key, MEDIA)
}

const fn build_metadata_node(key: &'static str) -> Schema {
    Node::leaf(key, Field::Prompt(PromptPart::Metadata))
}

const fn build_tool_schema_node(key: &'static str) -> Schema {
    Node::leaf(key, Field::Prompt(PromptPart::ToolSchema))
}

/// Its value counts as text. Unlike an unknown key, the key itself does not.
const fn build_text_node(key: &'static str) -> Schema {
    Node::parent(key, &[])
}

const MEDIA: Field = Field::Prompt(PromptPart::Media);
const ROLE: Schema = Node::leaf("role", Field::Prompt(PromptPart::Role));
const MODEL: Schema = Node {
    // Go's decoder, and therefore Ollama, accepts keys in any letter case.
    ignores_case: true,
    ..Node::leaf("model", Field::Model)
};
const REASONING_OPTIONS: &[Schema] = &[
    build_metadata_node("effort"),
    build_metadata_node("summary"),
    build_metadata_node("context"),
];
const DATA: &[Schema] = &[build_media_node("data")];
const URL: &[Schema] = &[build_media_node("url")];

/// A message or a content block of OpenAI or Anthropic. Blocks nest in tool results.
static BLOCK: [Schema; 25] = [
    ROLE,
    build_metadata_node("type"),
    build_text_node("text"),
    Node::parent("content", &BLOCK),
    Node::parent("output", &BLOCK),
    Node::parent("tool_calls", &BLOCK),
    Node::parent("function", &BLOCK),
    build_text_node("name"),
    build_text_node("arguments"),
    build_metadata_node("id"),
    build_metadata_node("call_id"),
    build_metadata_node("tool_call_id"),
    build_metadata_node("tool_use_id"),
    build_metadata_node("status"),
    Node::parent("file", &BLOCK),
    Node::new("image_url", Some(MEDIA), URL),
    Node::new("audio_url", Some(MEDIA), URL),
    Node::new("video_url", Some(MEDIA), URL),
    Node::parent("input_audio", DATA),
    Node::parent("source", DATA),
    build_media_node("file_data"),
    build_media_node("document_url"),
    build_media_node("encrypted_content"),
    build_media_node("signature"),
    build_media_node("result"),
];

/// A tool of any API, or a wrapper around one.
static TOOL: [Schema; 10] = [
    build_metadata_node("type"),
    build_text_node("name"),
    build_text_node("description"),
    Node::parent("function", &TOOL),
    Node::parent("functionDeclarations", &TOOL),
    build_tool_schema_node("parameters"),
    build_tool_schema_node("input_schema"),
    build_tool_schema_node("parametersJsonSchema"),
    build_tool_schema_node("parameters_json_schema"),
    build_metadata_node("strict"),
];
const TOOLS: Schema = Node::parent("tools", &TOOL);

pub static OPENAI_OR_ANTHROPIC: Schema = Node::new(
    "",
    Some(Field::Root),
    &[
        MODEL,
        Node::parent("messages", &BLOCK),
        Node::parent("input", &BLOCK),
        Node::parent("system", &BLOCK),
        build_text_node("instructions"),
        build_text_node("prompt"),
        TOOLS,
        Node::leaf("stream", Field::Stream),
        Node::leaf("background", Field::Background),
        Node::leaf("max_tokens", Field::MaxOutput),
        Node::leaf("max_completion_tokens", Field::MaxOutput),
        Node::leaf("max_output_tokens", Field::MaxOutput),
        Node::leaf("n", Field::ChoiceCount),
        Node::new(
            "stream_options",
            Some(Field::StreamOptions),
            &[Node::leaf("include_usage", Field::IncludeUsage)],
        ),
        build_metadata_node("tool_choice"),
        build_metadata_node("include"),
        build_metadata_node("store"),
        build_metadata_node("parallel_tool_calls"),
        build_metadata_node("reasoning_effort"),
        Node::parent("reasoning", REASONING_OPTIONS),
        build_metadata_node("temperature"),
        build_metadata_node("previous_response_id"),
        build_metadata_node("prompt_cache_key"),
    ],
);

/// Gemini accepts each key in camel case and in snake case.
static GEMINI_CONTENT: [Schema; 10] = [
    build_metadata_node("role"),
    build_text_node("text"),
    Node::parent("parts", &GEMINI_CONTENT),
    Node::parent("content", &GEMINI_CONTENT),
    Node::parent("inlineData", DATA),
    Node::parent("inline_data", DATA),
    Node::parent("functionResponse", &GEMINI_CONTENT),
    Node::parent("function_response", &GEMINI_CONTENT),
    build_media_node("thoughtSignature"),
    build_media_node("thought_signature"),
];
const GEMINI_CONFIG: &[Schema] = &[
    Node::leaf("maxOutputTokens", Field::MaxOutput),
    Node::leaf("max_output_tokens", Field::MaxOutput),
    Node::leaf("candidateCount", Field::ChoiceCount),
    Node::leaf("candidate_count", Field::ChoiceCount),
];
pub static GEMINI: Schema = Node::parent(
    "",
    &[
        Node::parent("contents", &GEMINI_CONTENT),
        Node::parent("content", &GEMINI_CONTENT),
        Node::parent("requests", &GEMINI_CONTENT),
        Node::parent("systemInstruction", &GEMINI_CONTENT),
        TOOLS,
        Node::parent("generationConfig", GEMINI_CONFIG),
        Node::parent("generation_config", GEMINI_CONFIG),
    ],
);

pub static OLLAMA: Schema = Node::parent(
    "",
    &[
        MODEL,
        Node::leaf("stream", Field::Stream),
        build_media_node("images"),
        Node::parent(
            "messages",
            &[ROLE, build_text_node("content"), build_media_node("images")],
        ),
        build_text_node("prompt"),
        build_text_node("input"),
        TOOLS,
        Node::parent("options", &[Node::leaf("num_predict", Field::MaxOutput)]),
    ],
);
