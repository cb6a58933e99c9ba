use fastrand::Rng;
use serde_json::{Value, json};

use super::generator::*;
use super::*;

fn summarize(path: &str, body: impl ToString) -> RequestSummary {
    summarize_chunks(path, [body.to_string().as_bytes()])
}

fn generate_request(rng: &mut Rng) -> Value {
    let mut request = json!({"messages": generate_value(rng, 3), "tools": generate_value(rng, 3)});
    let options = [
        json!(null),
        json!({}),
        json!({"include_obfuscation": false}),
        json!({"include_usage": null}),
        json!({"include_usage": false, "include_obfuscation": false}),
        json!({"include_usage": true}),
    ];
    let members = [
        ("model", json!(rng.choice(["a", "org/\"b\"", "é"]))),
        ("stream", json!(rng.u32(0..4) > 0)),
        ("max_tokens", json!(rng.u32(1..5000))),
        ("n", json!(rng.u32(1..4))),
        ("stream_options", json!(rng.choice(options))),
    ];
    for (key, value) in members.into_iter().filter(|_| rng.u32(0..4) > 0) {
        request[key] = value;
    }
    request
}

#[test]
fn matches_serde_json_on_every_split() {
    for seed in 0..30 {
        let rng = &mut Rng::with_seed(seed);
        let request = generate_request(rng);
        let text = serialize_randomly(rng, &request);
        let summary = summarize(CHAT_PATH, &text);

        let is_stream = request["stream"] == true;
        let max_output = request["max_tokens"].as_u64().unwrap_or(1024);
        let output = max_output.min(if is_stream { 1024 } else { u64::MAX });
        let choice_count = request["n"].as_u64().unwrap_or(1);
        assert_eq!(summary.model, request["model"].as_str().unwrap_or(""));
        assert_eq!(summary.is_stream, is_stream);
        assert_eq!(summary.reservation.output, output * choice_count);
        assert!(summary.reservation.input <= text.len() as u64 / 4);

        let (mut expected, mut edited) = (request.clone(), text.clone());
        if is_stream {
            expected["stream_options"]["include_usage"] = true.into();
        }
        assert_eq!(summary.usage_edit.is_some(), expected != request, "{text}");
        if let Some(edit) = summary.usage_edit {
            assert!(edit.text.len() >= edit.removed_length);
            let start = edit.offset as usize;
            edited.replace_range(start..start + edit.removed_length, edit.text);
        }
        assert_eq!(serde_json::from_str::<Value>(&edited).unwrap(), expected);

        for chunks in iter_splits(text.as_bytes()) {
            assert_eq!(summarize_chunks(CHAT_PATH, chunks), summary, "{text}");
        }
    }
}

#[test]
fn reads_corrupted_requests_independently_of_splits() {
    for seed in 0..1500 {
        let rng = &mut Rng::with_seed(seed);
        let request = generate_request(rng);
        let mut bytes = serialize_randomly(rng, &request).into_bytes();
        mutate_bytes(rng, &mut bytes);
        let summary = summarize_chunks(CHAT_PATH, [&bytes[..]]);
        let chunks = split_randomly(rng, &bytes);
        assert_eq!(summarize_chunks(CHAT_PATH, chunks), summary, "seed {seed}");
        assert!(summary.reservation.input > 0);
    }
}

#[test]
fn estimates_input_from_values_without_their_syntax() {
    let message = json!({"role": "user", "content": [{"type": "text", "text": "x".repeat(392)}]});
    let body = json!({"model": "m", "stream": true, "messages": [message]});
    assert_eq!(
        summarize(CHAT_PATH, format!("{body:#}")).reservation.input,
        392 / 4 + 4 + 3
    );
}

#[test]
fn estimates_tools_and_ignores_short_metadata() {
    let estimate_input = |body: Value| summarize(CHAT_PATH, body).reservation.input;
    let parameters = json!({"description": "x".repeat(989)});
    let function = json!({"name": "name", "description": "x".repeat(40), "parameters": parameters});
    let tools = json!([{"type": "function", "function": function}]);
    assert_eq!(
        estimate_input(json!({"tools": tools, "tool_choice": "auto"})),
        44 / 4 + 1000 / 10 + 20
    );
    let message = json!({"role": "tool", "tool_call_id": "x".repeat(64)});
    assert_eq!(estimate_input(json!({"messages": [message]})), 4 + 3);
}

#[test]
fn counts_long_metadata_and_unknown_keys_as_text() {
    let text = "x".repeat(40_000);
    for (body, min_input) in [
        (json!({"messages": [{"role": text}]}), 9900),
        (json!({"tools": [{"function": {&text: 1}}]}), 10_000),
        (json!({"tools": [{"parameters": {&text: 1}}]}), 4000),
        (json!({"tools": [{"parameters": text}]}), 10_000),
        (json!({"tools": [{"parameters": {}}], "user": text}), 10_000),
    ] {
        assert!(summarize(CHAT_PATH, body).reservation.input >= min_input);
    }
}

#[test]
fn excludes_media_from_the_input_estimate() {
    let bytes = "A".repeat(400_000);
    let wrap_block = |block| json!({"messages": [{"content": [block]}]});
    let image = json!({"source": {"data": bytes}});
    let media_requests = [
        (CHAT_PATH, wrap_block(json!({"image_url": {"url": bytes}}))),
        (
            CHAT_PATH,
            wrap_block(json!({"input_audio": {"data": bytes}})),
        ),
        (CHAT_PATH, wrap_block(json!({"file": {"file_data": bytes}}))),
        ("/v1/messages", wrap_block(json!({"content": [image]}))),
        (
            "/v1/responses",
            json!({"input": [{"content": [{"image_url": bytes}]}]}),
        ),
        ("/api/chat", json!({"messages": [{"images": [bytes]}]})),
        (
            "/m:generateContent",
            json!({"contents": [{"parts": [{"inlineData": {"data": bytes}}]}]}),
        ),
        ("/v1/audio/transcriptions", json!(bytes)),
    ];
    for (path, body) in media_requests {
        let input = summarize(path, body).reservation.input;
        assert!((256..300).contains(&input), "{path}: {input}");
    }
    // A backend renders a tool's schema into the prompt, whatever its keys are.
    let tools = json!({"tools": [{"source": {"data": bytes}}]});
    assert!(summarize(CHAT_PATH, tools).reservation.input > 100_000);
}

#[test]
fn reads_the_options_of_gemini_and_ollama() {
    let config = json!({"generationConfig": {"maxOutputTokens": 5000, "candidateCount": 2}});
    let summary = summarize("/v1beta/models/flash-3:generateContent", &config);
    assert_eq!(
        (&*summary.model, summary.reservation.output),
        ("flash-3", 10_000)
    );
    let summary = summarize("/v1beta/models/flash-3:streamGenerateContent", &config);
    assert_eq!(
        (summary.is_stream, summary.reservation.output),
        (true, 2048)
    );

    let summary = summarize(
        "/api/chat",
        json!({"Model": "m", "options": {"num_predict": -1}}),
    );
    assert_eq!((&*summary.model, summary.reservation.output), ("m", 1024));
    assert!(summary.is_stream && summary.usage_edit.is_none());
    assert!(!summarize("/api/chat", json!({"stream": false})).is_stream);
    assert_eq!(summarize("/v1/embeddings", "{}").reservation.output, 0);
}

#[test]
fn clears_an_ambiguous_or_invalid_model() {
    let long_model = json!({"model": "m".repeat(100_000)}).to_string();
    for body in [
        r#"{"model":"a","model":"b"}"#,
        r#"{"model":"a","MODEL":"b","model":"a"}"#,
        r#"{"model":"a","model":null}"#,
        r#"{"model":"a\nb"}"#,
        "{\0\"model\":\"a\"}",
        &long_model,
    ] {
        assert_eq!(summarize(CHAT_PATH, body).model, "");
    }
    let body = r#"{"model":"a","model":"\u0061"} {"model":"b"}"#;
    assert_eq!(summarize(CHAT_PATH, body).model, "a");
}

#[test]
fn reads_fields_after_deep_nesting() {
    let nesting = r#"[{"content":"#.repeat(100_000) + "1" + &"}]".repeat(100_000);
    let body = format!(r#"{{"messages":{nesting},"model":"m"}}"#);
    assert_eq!(summarize(CHAT_PATH, body).model, "m");
}

#[test]
fn finds_the_end_of_strings_with_many_escapes() {
    for seed in 0..500 {
        let rng = &mut Rng::with_seed(seed);
        let characters =
            (0..rng.usize(..300)).map(|_| ['\\', '"', '"', 'a'][rng.usize(seed as usize % 2..4)]);
        let prompt = json!(String::from_iter(characters)).to_string();
        let summary = summarize(CHAT_PATH, format!(r#"{{"prompt":{prompt},"model":"m"}}"#));
        let expected_input = (prompt.len() - 2).div_ceil(4).max(1) as u64;
        assert_eq!(
            (&*summary.model, summary.reservation.input),
            ("m", expected_input)
        );
    }
}
