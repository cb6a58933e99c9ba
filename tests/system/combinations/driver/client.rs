//! Sends a `ClientRequest` over its protocol.

use serde_json::json;
use testbed::websocket::{self, CLOSE, Listener, TEXT};
use testbed::{Connection, Nginx, Request, Response, http2, http3};

use crate::combinations::scenario::*;

/// A request that has been sent. Dropping it closes its connection.
pub enum OpenRequest {
    Http1(Connection),
    Http2(http2::PendingResponse),
    Complete(Response),
}

impl OpenRequest {
    /// Returns `None` if the connection was closed without a response.
    pub fn read_response(self) -> Option<Response> {
        match self {
            Self::Http1(mut connection) => connection.try_read().ok(),
            Self::Http2(pending) => pending.read(),
            Self::Complete(response) => Some(response),
        }
    }
}

pub fn format_target(request: &ClientRequest) -> String {
    let path = request
        .completion
        .map_or("", |completion| match completion.api {
            Api::OpenAi => "chat/completions",
            Api::Responses => "responses",
            Api::Anthropic => "messages",
        });
    let mut target = format!(
        "/{}/{path}?id={}&priority={}",
        request.location, request.id, request.priority
    );
    target.extend(request.user.map(|user| match request.id % 3 {
        0 => format!("&user={}", user.replace('a', "%61")),
        _ => format!("&user={user}"),
    }));
    target.extend(request.is_ambiguous.then_some("&user=other"));
    target.extend(match request.plan {
        Plan::Missing => None,
        Plan::Invalid => Some("&plan=gold".to_owned()),
        Plan::Unlimited => Some("&plan=unlimited".to_owned()),
        Plan::Number(number) => Some(format!("&plan={number}")),
    });
    target.extend(request.cost.map(|cost| format!("&cost={cost}")));
    target.extend(request.final_cost.map(|cost| format!("&settle={cost}")));
    target.extend(request.is_bypassing.then_some("&bypass=1"));
    target
}

fn format_body(request: &ClientRequest) -> String {
    let user = request.user.unwrap_or("");
    let Some(completion) = request.completion else {
        // Some bodies exceed `client_body_buffer_size`, and the burst of a `bandwidth=` zone.
        let padding = "x".repeat(if request.id.is_multiple_of(5) {
            20_000
        } else {
            1
        });
        return match request.id % 2 {
            0 => format!("padding={padding}&account={user}"),
            _ => json!({"padding": padding, "account": user}).to_string(),
        };
    };

    let prompt = "x".repeat(4 * ESTIMATED_INPUT_TOKENS as usize - "account".len() - user.len());
    let maximum_name = if completion.api == Api::Responses {
        "max_output_tokens"
    } else {
        "max_tokens"
    };
    json!({
        "model": completion.model, "account": user, "prompt": prompt,
        "stream": completion.is_stream, maximum_name: completion.max_tokens,
    })
    .to_string()
}

fn build_request(request: &ClientRequest, content: Content) -> Request {
    let target = format_target(request);
    let mut http_request = match request.has_body {
        _ if content == Content::WebSocket => return websocket::build_handshake(&target),
        true => Request::post(target, format_body(request)),
        false => Request::get(target),
    };
    if let Some(user) = request.user {
        http_request = (http_request.header("X-User", user))
            .header("Authorization", format!("Bearer {user}"))
            .header("Cookie", format!("theme=dark; user={user}"));
    }
    http_request.header("X-Real-IP", format!("127.0.0.{}", request.host))
}

/// Returns the request, and its id in the access log.
pub fn send_request(
    nginx: &Nginx,
    request: &ClientRequest,
    content: Content,
) -> (OpenRequest, String) {
    let (http_request, mut log_id) = (build_request(request, content), request.id.to_string());
    let open_request = match request.protocol {
        Protocol::Http1 if content == Content::Stream => {
            let mut connection = Connection::open_from([127, 0, 0, request.host], nginx.addr3());
            let socket = connection.stream().get_mut();
            log_id = socket.local_addr().unwrap().to_string();
            // A refused session may already be closed.
            let _ = std::io::Write::write_all(socket, &http_request.to_bytes());
            OpenRequest::Http1(connection)
        }
        Protocol::Http1 => {
            let mut connection = nginx.connect();
            connection.write(&http_request);
            OpenRequest::Http1(connection)
        }
        Protocol::Http2 => OpenRequest::Http2(http2::start_request(nginx.addr2(), &http_request)),
        Protocol::Http3 => {
            let path = nginx.directory().join("body");
            std::fs::write(&path, format_body(request)).unwrap();
            let body_options = ["--http-method=POST", &format!("--data={}", path.display())];
            let options = if request.has_body {
                &body_options[..]
            } else {
                &[]
            };
            OpenRequest::Complete(
                http3::send_with_options(nginx, &[&format_target(request)], options).remove(0),
            )
        }
    };
    (open_request, log_id)
}

/// Sends the request's messages in one write, and returns the number that the backend receives.
pub fn send_messages(nginx: &Nginx, listener: &Listener, request: &ClientRequest) -> usize {
    let (mut client, mut server) = listener.open(nginx.addr(), &format_target(request));
    let messages = websocket::encode_frame(TEXT, b"hello", true).repeat(request.message_count);
    client.write_bytes(
        &[
            messages,
            websocket::encode_frame(CLOSE, &1000u16.to_be_bytes(), true),
        ]
        .concat(),
    );
    server.read_until_close().0
}
