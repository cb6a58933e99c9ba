//! The response bodies of each API, in the shape that its vendor sends.

use serde_json::{Value, json};

/// A complete response, as an object and as a stream.
pub struct Generation {
    pub object: Value,
    pub first_events: String,
    /// The event that is repeated for each output token.
    pub token_event: String,
    pub last_events: String,
}

fn format_named(value: Value) -> String {
    format!(
        "event: {}\ndata: {value}\n\n",
        value["type"].as_str().unwrap()
    )
}

/// Returns `None` if `path` is not a generation endpoint. `token` is the text of each output token.
pub fn build_generation(
    path: &str,
    request: &Value,
    (input, output): (u64, u64),
    token: &str,
) -> Option<Generation> {
    let (model, total) = (&request["model"], input + output);
    let text = token.repeat(output as usize);
    Some(match path.rsplit(['/', ':']).next()? {
        "completions" => {
            let usage =
                json!({"prompt_tokens": input, "completion_tokens": output, "total_tokens": total});
            // `json!` sorts keys, but their order affects how much of an event must be scanned.
            let format_chunk = |choices: Value, usage: &Value| {
                format!(
                    "data: {{\"id\":\"chatcmpl-Bx7kq2LmZ0aT4uWv9cRj1HsYp3dNe\",\"object\":\"chat.completion.chunk\",\
                     \"created\":1800000000,\"model\":{model},\"service_tier\":\"default\",\
                     \"system_fingerprint\":\"fp_0123456789\",\"choices\":{choices},\"usage\":{usage}}}\n\n"
                )
            };
            let format_delta = |delta: Value, reason: Option<&str>| {
                let choice =
                    json!({"index": 0, "delta": delta, "logprobs": null, "finish_reason": reason});
                format_chunk(json!([choice]), &Value::Null)
            };
            let mut last_events = format_delta(json!({}), Some("stop"));
            if request["stream_options"]["include_usage"] == true {
                last_events += &format_chunk(json!([]), &usage);
            }
            let message = json!({"role": "assistant", "content": text});
            Generation {
                object: json!({
                    "id": "chatcmpl-1", "object": "chat.completion", "created": 0, "model": model,
                    "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
                    "usage": usage,
                }),
                first_events: format_delta(json!({"role": "assistant", "content": ""}), None),
                token_event: format_delta(json!({"content": token}), None),
                last_events: last_events + "data: [DONE]\n\n",
            }
        }
        "responses" => {
            let tool_usage = json!({"image_gen": {"total_tokens": 0}});
            let initial =
                json!({"id": "resp_1", "output": [], "usage": null, "tool_usage": tool_usage});
            let mut object = initial.clone();
            if request["background"] != true {
                object["output"] = json!([{"type": "message", "content": [{"type": "output_text", "text": text}]}]);
                object["usage"] =
                    json!({"input_tokens": input, "output_tokens": output, "total_tokens": total});
            }
            Generation {
                first_events: format_named(
                    json!({"type": "response.created", "response": initial}),
                ),
                token_event: format_named(
                    json!({"type": "response.output_text.delta", "delta": token}),
                ),
                last_events: format_named(
                    json!({"type": "response.completed", "response": object}),
                ),
                object,
            }
        }
        "messages" => {
            let build_message = |content: Value, output: u64| {
                let usage = json!({
                    "input_tokens": input - input / 2, "cache_read_input_tokens": input / 2,
                    "output_tokens": output,
                });
                json!({"id": "msg_1", "type": "message", "role": "assistant", "model": model, "content": content, "usage": usage})
            };
            let (block, delta) = (
                json!({"type": "text", "text": ""}),
                json!({"type": "text_delta", "text": token}),
            );
            let first_events = [
                json!({"type": "message_start", "message": build_message(json!([]), 1)}),
                json!({"type": "content_block_start", "index": 0, "content_block": block}),
            ];
            let last_events = [
                json!({"type": "content_block_stop", "index": 0}),
                json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": output}}),
                json!({"type": "message_stop"}),
            ];
            Generation {
                object: build_message(json!([{"type": "text", "text": text}]), output),
                first_events: first_events.map(format_named).concat(),
                token_event: format_named(
                    json!({"type": "content_block_delta", "index": 0, "delta": delta}),
                ),
                last_events: last_events.map(format_named).concat(),
            }
        }
        "generateContent" | "streamGenerateContent" => {
            let build_chunk =
                |text: &str| json!({"candidates": [{"content": {"parts": [{"text": text}]}}]});
            let build_last_chunk = |text: &str| {
                let mut chunk = build_chunk(text);
                chunk["candidates"][0]["finishReason"] = "STOP".into();
                chunk["usageMetadata"] = json!({
                    "promptTokenCount": input, "candidatesTokenCount": output, "totalTokenCount": total,
                });
                chunk
            };
            Generation {
                object: build_last_chunk(&text),
                first_events: String::new(),
                token_event: format!("data: {}\r\n\r\n", build_chunk(token)),
                last_events: format!("data: {}\r\n\r\n", build_last_chunk("")),
            }
        }
        "chat" => {
            let build_line = |text: &str| json!({"message": {"role": "assistant", "content": text}, "done": false});
            let build_last_line = |text: &str| {
                let mut line = build_line(text);
                (line["prompt_eval_count"], line["eval_count"]) = (input.into(), output.into());
                line["done"] = true.into();
                line
            };
            Generation {
                object: build_last_line(&text),
                first_events: String::new(),
                token_event: format!("{}\n", build_line(token)),
                last_events: format!("{}\n", build_last_line("")),
            }
        }
        _ => return None,
    })
}
