//! Identifies an API from the end of a request's path.

/// A wire format of requests, usage and errors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    /// OpenAI's chat completions and text completions.
    Completions,
    /// OpenAI's Responses.
    Responses,
    Anthropic,
    Gemini,
    Ollama,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Endpoint {
    Generation(Api),
    /// It has input tokens only.
    Embedding(Api),
    /// It generates nothing, so it costs 0.
    Free(Api),
    /// A POST whose usage cannot be read.
    Unknown,
}

const GEMINI_STREAM_SUFFIX: &str = ":streamGenerateContent";

/// The first matching suffix applies.
const SUFFIXES: &[(&str, Endpoint)] = {
    use {Api::*, Endpoint::*};
    &[
        ("/completions", Generation(Completions)),
        ("/responses", Generation(Responses)),
        ("/responses/compact", Generation(Responses)),
        ("/messages", Generation(Anthropic)),
        (":generateContent", Generation(Gemini)),
        (GEMINI_STREAM_SUFFIX, Generation(Gemini)),
        ("/api/chat", Generation(Ollama)),
        ("/api/generate", Generation(Ollama)),
        ("/api/embed", Embedding(Ollama)),
        ("/api/embeddings", Embedding(Ollama)),
        ("/embeddings", Embedding(Completions)),
        (":embedContent", Embedding(Gemini)),
        (":batchEmbedContents", Embedding(Gemini)),
        ("/responses/input_tokens", Free(Responses)),
        ("/cancel", Free(Responses)),
        ("/tokenize", Free(Completions)),
        ("/detokenize", Free(Completions)),
        ("/count_tokens", Free(Anthropic)),
        (":countTokens", Free(Gemini)),
        ("/api/show", Free(Ollama)),
        ("/api/tags", Free(Ollama)),
        ("/api/ps", Free(Ollama)),
    ]
};

impl Endpoint {
    /// `default_api` is the API of a request other than POST whose path is not recognized.
    pub fn classify(is_post: bool, path: &[u8], default_api: impl FnOnce() -> Api) -> Self {
        let endpoint = Self::match_suffix(path);
        if !is_post {
            return Self::Free(endpoint.api().unwrap_or_else(default_api));
        }
        // A backend may end the path at one of these, and then serve another endpoint.
        let Some(delimiter_index) = memchr::memchr3(b'?', b'#', b';', path) else {
            return endpoint;
        };
        match (endpoint, Self::match_suffix(&path[..delimiter_index])) {
            (Self::Free(_), _) | (Self::Unknown, Self::Free(_)) => Self::Unknown,
            (Self::Unknown, truncated_endpoint) => truncated_endpoint,
            _ => endpoint,
        }
    }

    /// Ignores letter case, as the routers of Express and ASP.NET do.
    fn match_suffix(path: &[u8]) -> Self {
        let path = path.strip_suffix(b"/").unwrap_or(path);
        let has_suffix = |suffix: &str| {
            path[path.len().saturating_sub(suffix.len())..].eq_ignore_ascii_case(suffix.as_bytes())
        };
        (SUFFIXES.iter())
            .find(|(suffix, _)| has_suffix(suffix))
            .map_or(Self::Unknown, |&(_, endpoint)| endpoint)
    }

    pub fn api(self) -> Option<Api> {
        match self {
            Self::Generation(api) | Self::Embedding(api) | Self::Free(api) => Some(api),
            Self::Unknown => None,
        }
    }
}

/// Returns the model in a path such as `/v1beta/models/MODEL:generateContent`, and whether the
/// method is a stream.
pub(super) fn parse_gemini_path(path: &[u8]) -> (&[u8], bool) {
    let path = path.strip_suffix(b"/").unwrap_or(path);
    let (resource, method) = path.split_at(memchr::memrchr(b':', path).unwrap_or(0));
    let model_start = memchr::memrchr(b'/', resource).map_or(0, |index| index + 1);
    (
        &resource[model_start..],
        method.eq_ignore_ascii_case(GEMINI_STREAM_SUFFIX.as_bytes()),
    )
}
