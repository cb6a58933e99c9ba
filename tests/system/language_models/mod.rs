//! `meter=` in front of a mock model server.

mod charges;
mod cutoff;
mod directives;
mod gate;
mod recipe;
mod refusals;
mod sdks;
mod transport;

use std::io::BufRead;

use serde_json::{Value, json};
use testbed::redis::Redis;
use testbed::{Config, Connection, ModelServer, Nginx, Request, wait_for, wait_until};

const CHAT_PATH: &str = "/v1/chat/completions";
/// The streaming endpoint of each API.
const STREAM_PATHS: [&str; 5] = [
    CHAT_PATH,
    "/v1/responses",
    "/v1/messages",
    "/v1beta/models/large-1:streamGenerateContent",
    "/api/chat",
];
const MONTHLY_QUOTA: &str = "quota=$http_x_plan default=10000000 period=month";

/// Returns a configuration with the origin zone `z`, which has `zone_parameters`, and with
/// `directives` in the location that proxies to `server`. `/usage` reports `z`.
fn build_config(
    server: &ModelServer,
    redis: Option<&Redis>,
    zone_parameters: &str,
    directives: &str,
) -> Config {
    let (redis_directive, redis_parameter) = match redis {
        Some(redis) => (
            format!("origin_limit_redis main {} timeout=10s;", redis.url()),
            "redis=main",
        ),
        None => (String::new(), ""),
    };
    Config::new(format!(
        "{redis_directive}
         origin_limit_zone $http_x_key zone=z:1m tier=origin {zone_parameters} {redis_parameter};
         upstream model {{ server @MODEL@; keepalive 4; }}
         log_format tokens '$status $origin_limit_model $origin_limit_input_tokens $origin_limit_output_tokens';
         server {{
             listen @ADDR@; listen @ADDR2@ http2;
             proxy_http_version 1.1; proxy_set_header Connection '';
             location / {{ access_log @DIR@/tokens.log tokens; {directives} proxy_pass http://model; }}
             location = /usage {{ origin_limit_usage zone=z; }}
             location = /metrics {{ origin_limit_metrics; }}
         }}
         server {{ listen @ADDR3@; location = /status {{ origin_limit_api write=on; }} }}"
    ))
    .set("MODEL", server.addr())
}

/// Adds `directives` to the `http` block of a configuration from [`build_config`].
fn add_http_directives(config: Config, directives: &str) -> Config {
    config.replace(
        "log_format tokens",
        &format!("{directives} log_format tokens"),
    )
}

/// Its input estimate is 100 tokens.
fn build_body(is_stream: bool) -> Value {
    json!({"model": "large-1", "stream": is_stream, "messages": [{"content": "x".repeat(400)}]})
}

/// Returns the tokens before the first output token of a stream for [`build_body`], until it reports
/// its usage. Responses always has a message, and Anthropic's first event reports one output token.
fn get_initial_usage(path: &str) -> u64 {
    match path {
        "/v1/responses" => 107,
        "/v1/messages" => 101,
        _ => 100,
    }
}

fn build_request(path: &str, key: &str, body: &Value) -> Request {
    Request::post(path, body.to_string()).header("X-Key", key)
}

fn build_stream_request(path: &str, key: &str, output_tokens: u64) -> Request {
    let body = match path.contains(":stream") {
        true => json!({"contents": build_body(true)["messages"]}),
        false => build_body(true),
    };
    build_request(path, key, &body).header("X-Output-Tokens", output_tokens.to_string())
}

fn get_usage(nginx: &Nginx, key: &str) -> u64 {
    let response = nginx.send(&Request::get("/usage").header("X-Key", key));
    response.json()["z"]["used"].as_u64().unwrap()
}

/// A request is settled after its response has been sent.
#[track_caller]
fn wait_for_usage(nginx: &Nginx, key: &str, expected: u64) {
    let mut last_usage = None;
    wait_until(&format!("the usage of {key} to be {expected}"), || {
        let usage = get_usage(nginx, key);
        if last_usage.replace(usage) != Some(usage) {
            eprintln!("the usage of {key} is {usage}");
        }
        usage == expected
    });
}

/// Returns the lines of the access log once there are `count`.
fn wait_for_log_lines(nginx: &Nginx, count: usize) -> Vec<String> {
    wait_for("the access log", || {
        let lines = Vec::from_iter(nginx.read_file("tokens.log").lines().map(str::to_owned));
        (lines.len() >= count).then_some(lines)
    })
}

/// Sends `request`, and reads `token_count` tokens of its stream, after which the server pauses.
fn open_paused_stream(nginx: &Nginx, request: Request, token_count: usize) -> Connection {
    let mut connection = nginx.connect();
    let request = request.header("X-Token", "~abc");
    connection.write(&request.header("X-Pause-After", token_count.to_string()));
    let (mut text, mut received_count) = (Vec::new(), 0);
    while received_count < token_count {
        text.clear();
        assert!(connection.stream().read_until(b'\n', &mut text).unwrap() > 0);
        // The chunked encoding may split a token, so only its first character is counted.
        received_count += text.iter().filter(|&&byte| byte == b'~').count();
    }
    connection
}

fn call_api(nginx: &Nginx, call: Value) {
    let request = Request::post("/status", call.to_string());
    let response =
        Connection::open(nginx.addr3()).send(&request.header("Content-Type", "application/json"));
    assert_eq!(response.status, 200, "{}", response.text());
}
