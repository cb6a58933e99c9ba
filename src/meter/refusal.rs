//! Errors and rate limit headers in each API's own format.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::endpoint::Api;
use super::events::Framing;
use super::usage::Meter;

/// A refusal, or the cutoff of a stream.
#[derive(Clone, Copy, Debug)]
pub struct ApiError<'a> {
    pub status: u16,
    pub zone: &'a str,
    /// A value of `$origin_limit_reason`.
    pub reason: &'a str,
    /// `None` if a retry cannot succeed.
    pub retry_after_seconds: Option<u64>,
}

impl ApiError<'_> {
    pub fn format_body(&self, api: Api) -> String {
        self.build_json(api).to_string()
    }

    /// Returns the bytes that end a stream after a complete event.
    pub(super) fn format_event(&self, api: Api, framing: Framing, sequence_number: u64) -> String {
        let mut event = self.build_json(api);
        if api == Api::Responses {
            // The API defines these fields, but its SDKs raise an exception only for `error`.
            for name in ["code", "message", "param"] {
                event[name] = event["error"][name].clone();
            }
            (event["type"], event["sequence_number"]) = ("error".into(), sequence_number.into());
        }
        match (framing, api) {
            (Framing::ServerSentEvents, Api::Responses | Api::Anthropic) => {
                format!("event: error\ndata: {event}\n\n")
            }
            (Framing::ServerSentEvents, _) => format!("data: {event}\n\n"),
            (Framing::Objects, _) => format!("\n{event}\n"),
            (Framing::Array, _) => format!(",\n{event}\n]"),
        }
    }

    fn build_json(&self, api: Api) -> Value {
        let Self { zone, reason, .. } = *self;
        let mut message = format!("Limited by zone {zone}: {reason}.");
        if let Some(seconds) = self.retry_after_seconds {
            message += &format!(" Retry in {seconds} s.");
        }
        let (error_type, grpc_status) = match self.status {
            400 => ("invalid_request_error", "INVALID_ARGUMENT"),
            403 => ("permission_error", "PERMISSION_DENIED"),
            500.. => ("overloaded_error", "UNAVAILABLE"),
            _ => ("rate_limit_error", "RESOURCE_EXHAUSTED"),
        };
        let mut error =
            json!({"type": error_type, "message": message, "zone": zone, "reason": reason});
        match api {
            Api::Completions | Api::Responses => {
                (error["code"], error["param"]) = (reason.into(), Value::Null);
                json!({"error": error})
            }
            Api::Anthropic => json!({"type": "error", "error": error}),
            Api::Gemini => json!({"error": {
                "code": self.status,
                "message": message,
                "status": grpc_status,
                "details": [{
                    "@type": "type.googleapis.com/google.rpc.ErrorInfo",
                    "domain": "origin_limit",
                    "reason": reason,
                    "metadata": {"zone": zone},
                }],
            }}),
            Api::Ollama => json!({"error": message, "zone": zone, "reason": reason}),
        }
    }
}

/// Returns the names of the API's headers for a zone's limit, remaining tokens and reset, and the
/// value of the last. Returns `None` if the API has no such headers for `meter`.
pub fn format_rate_limit_headers(
    api: Api,
    meter: Meter,
    reset_ms: u64,
    unix_time_ms: u64,
) -> Option<([&'static str; 3], String)> {
    macro_rules! anthropic_names {
        ($unit:literal) => {
            [
                concat!("anthropic-ratelimit-", $unit, "-limit"),
                concat!("anthropic-ratelimit-", $unit, "-remaining"),
                concat!("anthropic-ratelimit-", $unit, "-reset"),
            ]
        };
    }
    let names = match (api, meter) {
        (Api::Gemini | Api::Ollama, _) | (_, Meter::Price) => return None,
        (Api::Completions | Api::Responses, _) => {
            let names = [
                "x-ratelimit-limit-tokens",
                "x-ratelimit-remaining-tokens",
                "x-ratelimit-reset-tokens",
            ];
            return Some((names, format_go_duration(reset_ms.div_ceil(1000))));
        }
        (Api::Anthropic, Meter::Tokens) => anthropic_names!("tokens"),
        (Api::Anthropic, Meter::InputTokens) => anthropic_names!("input-tokens"),
        (Api::Anthropic, Meter::OutputTokens) => anthropic_names!("output-tokens"),
    };
    let reset_time = Timestamp::from_second((unix_time_ms + reset_ms).div_ceil(1000) as i64);
    Some((names, reset_time.ok()?.to_string()))
}

/// Formats a duration as OpenAI does: `1s`, `6m0s` or `2h0m5s`.
fn format_go_duration(seconds: u64) -> String {
    match (seconds / 3600, seconds / 60 % 60, seconds % 60) {
        (0, 0, seconds) => format!("{seconds}s"),
        (0, minutes, seconds) => format!("{minutes}m{seconds}s"),
        (hours, minutes, seconds) => format!("{hours}h{minutes}m{seconds}s"),
    }
}
