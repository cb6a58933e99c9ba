use fastrand::Rng;
use serde_json::{Value, json};

use super::generator::*;
use super::*;

const GEMINI_PATH: &str = "/models/m:streamGenerateContent";
const PATHS: [&str; 5] = [
    CHAT_PATH,
    "/v1/responses",
    "/v1/messages",
    GEMINI_PATH,
    "/api/chat",
];
const REQUEST: &[u8] = br#"{"stream":true,"prompt":"0123456789ab"}"#;
const ESTIMATED_INPUT: u64 = 3;
const ERROR: ApiError = ApiError {
    status: 429,
    zone: "tokens",
    reason: "over_limit",
    retry_after_seconds: Some(7),
};

/// Returns the final usage and the client's bytes. The stream is cut above `max_output`.
fn filter_chunks(path: &str, chunks: &[&[u8]], max_output: u64) -> (Usage, Vec<u8>) {
    let request = summarize_chunks(path, [REQUEST]);
    let mut filter = ResponseFilter::new(&request, request.usage_edit.is_some()).unwrap();
    let mut body = Vec::new();
    let mut append = |chunk: &[u8], segment: Segment| match segment {
        Segment::Input(range) => body.extend(&chunk[range]),
        Segment::Inserted(bytes) => body.extend(bytes),
    };
    for chunk in chunks {
        let check_usage = |usage: &Usage| (usage.output > max_output).then_some(ERROR);
        filter.process(chunk, check_usage, |segment| append(chunk, segment));
    }
    filter.finish(|segment| append(b"", segment));
    (filter.get_usage(), body)
}

fn measure_usage(path: &str, body: impl ToString) -> Usage {
    filter_chunks(path, &[body.to_string().as_bytes()], u64::MAX).0
}

fn build_text_event(path: &str, text: &str) -> Value {
    match path {
        CHAT_PATH => json!({"choices": [{"delta": {"content": text}}], "usage": null}),
        "/v1/responses" => json!({"delta": text, "sequence_number": 4}),
        "/v1/messages" => json!({"delta": {"text": text}}),
        GEMINI_PATH => json!({"candidates": [{"content": {"parts": [{"text": text}]}}]}),
        _ => json!({"message": {"content": text}, "done": false}),
    }
}

/// Returns the last event of a response with `usage`, as the API's reference defines it.
fn build_usage_event(path: &str, usage: &Usage) -> Value {
    let (input, output, total) = (usage.input, usage.output, usage.input + usage.output);
    let details = json!({"cached_tokens": usage.cached_input});
    match path {
        CHAT_PATH => json!({"choices": [], "usage": {
            "prompt_tokens": input, "completion_tokens": output, "total_tokens": total,
            "prompt_tokens_details": details,
        }}),
        "/v1/responses" => json!({"response": {
            "usage": {
                "input_tokens": input, "output_tokens": output, "total_tokens": total,
                "input_tokens_details": details,
            },
            "tool_usage": {"image_gen": {"input_tokens": 0, "total_tokens": 0}},
        }}),
        "/v1/messages" => json!({"delta": {"stop_reason": "end_turn"}, "usage": {
            "input_tokens": input - usage.cached_input, "output_tokens": output,
            "cache_read_input_tokens": usage.cached_input, "cache_creation_input_tokens": null,
        }}),
        GEMINI_PATH => json!({"candidates": [{"finishReason": "STOP"}], "usageMetadata": {
            "promptTokenCount": input - 1, "toolUsePromptTokenCount": 1, "totalTokenCount": total,
            "candidatesTokenCount": output - 1, "thoughtsTokenCount": 1,
            "cachedContentTokenCount": usage.cached_input,
        }}),
        _ => json!({"done": true, "prompt_eval_count": input, "eval_count": output}),
    }
}

/// Returns the framed events of a stream with two text events, and its usage.
fn generate_stream(rng: &mut Rng, path: &str) -> (Vec<String>, Usage) {
    let usage = Usage {
        input: rng.u64(100..100_000),
        cached_input: rng.u64(0..100) * u64::from(path != "/api/chat"),
        cache_write: 0,
        output: rng.u64(1..100_000),
    };
    let line_end = ["\n", "\r\n", "\r"][rng.usize(0..3)];
    let is_array = path == GEMINI_PATH && rng.bool();
    let text_event = build_text_event(path, "12345678");
    let events = [
        text_event.clone(),
        text_event,
        build_usage_event(path, &usage),
    ];
    let events = events.into_iter().enumerate().map(|(index, mut event)| {
        event["metadata"] = generate_value(rng, 2);
        let json = serialize_randomly(rng, &event);
        let prefix = ["", "event: data", ": data: {\"usage\"", "d"][rng.usize(0..4)];
        let prefix = format!("{prefix}{}", if prefix.is_empty() { "" } else { line_end });
        match path {
            "/api/chat" => format!("{json}\n"),
            _ if is_array => [
                format!("[{json}"),
                format!(",\r\n{json}"),
                format!(",{json}]"),
            ][index]
                .clone(),
            _ => format!("{prefix}data:{json}{line_end}{line_end}"),
        }
    });
    (events.collect(), usage)
}

#[test]
fn reads_reported_usage_and_hides_its_chunk_on_every_split() {
    for seed in 0..20 {
        let (rng, path) = (&mut Rng::with_seed(seed), PATHS[seed as usize % 5]);
        let (mut events, usage) = generate_stream(rng, path);
        if path == CHAT_PATH {
            events.push("data: [DONE]\n\n".to_owned());
        }
        let stream = events.concat();
        if path == CHAT_PATH {
            events.remove(2);
        }
        let expected = (usage, events.concat().into_bytes());
        for chunks in iter_splits(stream.as_bytes()) {
            assert_eq!(filter_chunks(path, &chunks, u64::MAX), expected, "{stream}");
        }
    }
}

#[test]
fn outputs_each_event_with_its_last_byte() {
    let (events, _) = generate_stream(&mut Rng::with_seed(1), CHAT_PATH);
    let mut filter = ResponseFilter::new(&summarize_chunks(CHAT_PATH, [REQUEST]), true).unwrap();
    for event in [": ping\n\n", "data: {\"choices\":[]}\n\n", &events[0]] {
        let mut output_length = 0;
        for byte in event.as_bytes().chunks(1) {
            filter.process(
                byte,
                |_| None,
                |segment| match segment {
                    Segment::Input(range) => output_length += range.len(),
                    Segment::Inserted(bytes) => output_length += bytes.len(),
                },
            );
        }
        assert_eq!(output_length, event.len());
    }
}

#[test]
fn cuts_between_events_with_a_parsable_error_on_every_split() {
    for seed in 0..20 {
        let (rng, path) = (&mut Rng::with_seed(seed), PATHS[seed as usize % 5]);
        let stream = generate_stream(rng, path).0.concat();
        let (usage, body) = filter_chunks(path, &[stream.as_bytes()], 2);
        let estimated_input = summarize_chunks(path, [REQUEST]).reservation.input;
        assert_eq!((usage.input, usage.output), (estimated_input, 4));
        let text = str::from_utf8(&body).unwrap().replace('\r', "\n");
        let events: Vec<Value> = match text.starts_with('[') {
            true => serde_json::from_str(&text).unwrap(),
            false => (text.lines())
                .filter_map(|line| {
                    line.strip_prefix("data:")
                        .or((path == "/api/chat").then_some(line))
                })
                .map(|line| serde_json::from_str(line).unwrap())
                .collect(),
        };
        assert_eq!(events.len(), 3, "{text}");
        assert!(
            events[2]["error"]
                .to_string()
                .contains("zone tokens: over_limit")
        );
        assert!(path != "/v1/responses" || events[2]["sequence_number"] == 5);
        for chunks in iter_splits(stream.as_bytes()) {
            assert_eq!(
                filter_chunks(path, &chunks, 2),
                (usage, body.clone()),
                "{stream}"
            );
        }
    }
}

#[test]
fn does_not_cut_a_stream_that_has_finished() {
    for path in PATHS {
        let (events, usage) = generate_stream(&mut Rng::with_seed(2), path);
        let mut stream = events.concat();
        if path == CHAT_PATH {
            let finish = "data: {\"choices\":[{\"finish_reason\":\"stop\"}]}\n\n";
            stream = [&events[0], finish, &events[2]].concat();
        }
        let (final_usage, body) = filter_chunks(path, &[stream.as_bytes()], 4);
        assert_eq!(final_usage, usage);
        assert!(
            !str::from_utf8(&body).unwrap().contains("over_limit"),
            "{path}"
        );
    }
}

#[test]
fn reads_corrupted_responses_independently_of_splits() {
    for seed in 0..1500 {
        let (rng, path) = (&mut Rng::with_seed(seed), PATHS[seed as usize % 5]);
        let mut bytes = generate_stream(rng, path).0.concat().into_bytes();
        mutate_bytes(rng, &mut bytes);
        let expected = filter_chunks(path, &[&bytes], u64::MAX);
        let chunks = split_randomly(rng, &bytes);
        assert_eq!(
            filter_chunks(path, &chunks, u64::MAX),
            expected,
            "seed {seed}"
        );
        assert!(path == CHAT_PATH || expected.1 == bytes, "seed {seed}");
    }
}

#[test]
fn reads_repeated_events_equally_with_and_without_a_template() {
    for seed in 0..400 {
        let (rng, path) = (&mut Rng::with_seed(seed), PATHS[seed as usize % 5]);
        let line_end = ["\n", "\r\n"][rng.usize(0..2)];
        let events = (0..8).map(|_| {
            let mut event = build_text_event(path, &generate_value(rng, 0).to_string());
            (event["id"], event["sequence_number"]) =
                (rng.u16(..).to_string().into(), rng.u16(..).into());
            match path {
                "/api/chat" => format!("{event}\n"),
                _ => format!("data: {event}{line_end}{line_end}"),
            }
        });
        let mut bytes = events.collect::<String>().into_bytes();
        if seed % 4 > 0 {
            mutate_bytes(rng, &mut bytes);
        }
        // No event is complete within one of these chunks, so each is scanned.
        let (small_chunks, max_output) = (Vec::from_iter(bytes.chunks(16)), rng.u64(10..40));
        let expected = filter_chunks(path, &small_chunks, max_output);
        assert_eq!(
            filter_chunks(path, &[&bytes], max_output),
            expected,
            "seed {seed}"
        );
    }
}

#[test]
fn ignores_usage_at_other_paths() {
    let body = r#"{"usage":{"total_tokens":9000},"metadata":{"total_tokens":1,"usage":{"total_tokens":1}}}"#;
    for path in [CHAT_PATH, "/v1/responses", "/v1/embeddings"] {
        let usage = measure_usage(path, body);
        assert_eq!(usage.input + usage.output, 9000);
    }
}

#[test]
fn merges_anthropic_deltas_and_estimates_output_after_them() {
    let start = json!({"message": {"usage": {
        "input_tokens": 100, "cache_read_input_tokens": 29_000,
        "cache_creation_input_tokens": 900, "output_tokens": 1,
    }}});
    let text = build_text_event("/v1/messages", &"x".repeat(40));
    let stream = format!("data: {start}\n\ndata: {text}\n\n");
    let mut expected = Usage {
        input: 30_000,
        cached_input: 29_000,
        cache_write: 900,
        output: 11,
    };
    assert_eq!(measure_usage("/v1/messages", &stream), expected);
    expected.output = 900;
    let stream = stream + "data: {\"usage\":{\"output_tokens\":900}}";
    assert_eq!(measure_usage("/v1/messages", stream), expected);
}

#[test]
fn estimates_the_markup_of_tool_calls_until_usage_is_reported() {
    let call = json!({"id": "call_1", "function": {"name": "find", "arguments": "{  }"}});
    let chunk = json!({"choices": [{"delta": {"tool_calls": [call]}}]});
    let item = json!({"item": {"type": "function_call", "call_id": "call_1"}});
    for (path, event, expected) in [(CHAT_PATH, chunk, 8 + 2), ("/v1/responses", item, 2 + 4)] {
        let stream = format!("data: {event}\n\n").repeat(5);
        assert_eq!(measure_usage(path, &stream).output, 5 * expected);
        let usage = Usage {
            input: 9,
            output: 3,
            ..Usage::default()
        };
        let stream = format!("{stream}data: {}\n\n", build_usage_event(path, &usage));
        assert_eq!(measure_usage(path, stream), usage);
    }
}

#[test]
fn prefers_the_last_gemini_report_even_if_it_is_lower() {
    let build_event = |input, output| {
        build_usage_event(
            GEMINI_PATH,
            &Usage {
                input,
                output,
                ..Usage::default()
            },
        )
    };
    let usage = measure_usage(
        GEMINI_PATH,
        json!([build_event(50, 20), build_event(40, 10)]),
    );
    assert_eq!((usage.input, usage.output), (40, 10));
}

#[test]
fn estimates_usage_that_is_reported_as_zero() {
    let mut body = build_usage_event(CHAT_PATH, &Usage::default());
    body["choices"] = json!([{"message": {"content": "12345678"}}]);
    let usage = measure_usage(CHAT_PATH, body);
    assert_eq!((usage.input, usage.output), (ESTIMATED_INPUT, 2));
}

#[test]
fn reads_usage_after_deep_nesting_and_a_malformed_event() {
    let nesting = "[".repeat(1_000_000) + &"]".repeat(1_000_000);
    let event = format!(r#"{{"choices":{nesting},"usage":{{"total_tokens":77}}}}"#);
    let usage = measure_usage(
        CHAT_PATH,
        format!("data: {{\"a\":[\"\\\n\ndata: {event}\n\n"),
    );
    assert_eq!(usage.input + usage.output, 77);
}

#[test]
fn charges_and_cuts_an_endless_event() {
    let text = [b'x'; 4096];
    let mut chunks = vec![&br#"data: {"choices":[{"delta":{"content":""#[..]];
    chunks.extend([&text[..]; 1000]);
    let (usage, body) = filter_chunks(CHAT_PATH, &chunks, 50_000);
    assert!((50_000..52_000).contains(&usage.output), "{usage:?}");
    assert!(body.len() < 210_000 && body.ends_with(b"}}\n\n"));
}

#[test]
fn keeps_the_state_of_a_stream_under_one_kilobyte() {
    assert!(size_of::<ResponseFilter>() < 1024);
}
