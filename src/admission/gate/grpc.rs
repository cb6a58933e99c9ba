//! Interprets the `grpc-status` of a backend's response.

use crate::limiter::Millis;

const DEADLINE_EXCEEDED: u32 = 4;
const RESOURCE_EXHAUSTED: u32 = 8;
const INTERNAL: u32 = 13;
const UNAVAILABLE: u32 = 14;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GrpcStatus {
    /// Whether `errors=` counts the response, as it does a 5xx.
    pub is_failure: bool,
    /// The back-off that the backend requested with `grpc-retry-pushback-ms`.
    pub pushback_ms: Option<Millis>,
}

impl GrpcStatus {
    /// `get_field` looks up a name in the response's headers or in its trailers.
    pub fn parse<'v>(get_field: impl Fn(&str) -> Option<&'v [u8]>) -> Self {
        let parse_field = |name: &str| -> Option<u32> {
            str::from_utf8(get_field(name)?).ok()?.trim().parse().ok()
        };
        let code = parse_field("grpc-status");
        // A negative or malformed pushback means "do not retry this call", and has no duration.
        let pushback_ms = matches!(code, Some(RESOURCE_EXHAUSTED | UNAVAILABLE))
            .then(|| parse_field("grpc-retry-pushback-ms"))
            .flatten()
            .filter(|&pushback_ms| pushback_ms > 0);
        Self {
            is_failure: matches!(code, Some(DEADLINE_EXCEEDED | INTERNAL | UNAVAILABLE)),
            pushback_ms: pushback_ms.map(Millis::from),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_status(code: &str, pushback: &str) -> GrpcStatus {
        GrpcStatus::parse(|name| match name {
            "grpc-status" => Some(code.as_bytes()),
            _ => Some(pushback.as_bytes()),
        })
    }

    fn select_codes(predicate: impl Fn(GrpcStatus) -> bool) -> Vec<u32> {
        let is_selected = |code: &u32| predicate(parse_status(&code.to_string(), "1500"));
        (0..=16).filter(is_selected).collect()
    }

    #[test]
    fn counts_only_codes_4_13_and_14_as_failures() {
        assert_eq!(select_codes(|status| status.is_failure), [4, 13, 14]);
    }

    #[test]
    fn reads_pushback_only_with_codes_8_and_14() {
        let codes = select_codes(|status| status.pushback_ms == Some(1500));
        assert_eq!(codes, [8, 14]);
    }

    #[test]
    fn ignores_missing_malformed_and_non_positive_values() {
        for pushback in ["", "0", "-1", "1.5", "soon", "99999999999"] {
            assert_eq!(parse_status("14", pushback).pushback_ms, None, "{pushback}");
        }
        assert_eq!(parse_status("x", "5"), GrpcStatus::default());
        assert_eq!(GrpcStatus::parse(|_| None), GrpcStatus::default());
    }
}
