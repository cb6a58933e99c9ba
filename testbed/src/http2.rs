//! Cleartext HTTP/2 through curl and nghttp, for a server with `listen ... http2`.

use std::ffi::OsString;
use std::io::{Read, Write};
use std::net::SocketAddr;
use std::os::unix::ffi::OsStringExt;
use std::process::{Child, Command, Stdio};

use crate::{Connection, Headers, Request, Response, TEST_TIMEOUT};

const HEADERS_FRAME_TYPE: u8 = 1;

/// Sends `request`, without its body, on a new connection.
pub fn send(server_address: SocketAddr, request: &Request) -> Response {
    let mut curl = Command::new("curl");
    curl.args([
        "--disable",
        "--silent",
        "--show-error",
        "--include",
        "--noproxy",
        "*",
    ])
    .args([
        "--http2-prior-knowledge",
        "--request",
        &request.method,
        "--max-time",
    ]);
    let output = run_client(&mut curl, server_address, request);
    Response::read(&mut output.as_slice(), false).expect("failed to parse curl's output")
}

/// Sends `count` copies of `request` as concurrent streams of one connection, and returns the
/// statuses in arrival order.
pub fn collect_statuses(server_address: SocketAddr, request: &Request, count: usize) -> Vec<u16> {
    let mut nghttp = Command::new("nghttp");
    nghttp.args([
        "--verbose",
        "--null-out",
        "--multiply",
        &count.to_string(),
        "--timeout",
    ]);
    String::from_utf8_lossy(&run_client(&mut nghttp, server_address, request))
        .lines()
        .filter_map(|line| line.split_once(" :status: ")?.1.parse().ok())
        .collect()
}

/// The last argument of `client` must be its timeout option; the value in seconds is appended.
fn append_request(client: &mut Command, server_address: SocketAddr, request: &Request) {
    client.arg(TEST_TIMEOUT.as_secs().to_string());
    for (name, value) in &request.headers {
        let field = [name.as_bytes(), b": ", value].concat();
        client.arg("--header").arg(OsString::from_vec(field));
    }
    client.arg(format!("http://{server_address}{}", request.target));
}

fn run_client(client: &mut Command, server_address: SocketAddr, request: &Request) -> Vec<u8> {
    append_request(client, server_address, request);
    let output = client.output().expect("failed to run curl or nghttp");
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{client:?}: {stderr}");
    output.stdout
}

/// The connection preface and an empty SETTINGS frame, for a client that writes raw frames.
pub fn encode_preface() -> Vec<u8> {
    [
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        &encode_frame(4, 0, 0, b"")[..],
    ]
    .concat()
}

/// A HEADERS frame with a complete GET request. `target` must be shorter than 127 bytes.
pub fn encode_get_frame(stream_id: u8, target: &str) -> Vec<u8> {
    encode_get_frame_with_headers(stream_id, target, &[])
}

/// Like [`encode_get_frame`], with `fields` as unvalidated HPACK literals of under 127 bytes each.
pub fn encode_get_frame_with_headers(
    stream_id: u8,
    target: &str,
    fields: &[(&str, &str)],
) -> Vec<u8> {
    let encode_literal = |text: &str| [&[text.len() as u8], text.as_bytes()].concat();
    // HPACK: indexed `:method: GET` and `:scheme: http`, then literal `:path` and `:authority`.
    let mut header_block = [b"\x82\x86\x04", &encode_literal(target)[..], b"\x01\x01a"].concat();
    for (name, value) in fields {
        header_block.extend([vec![0], encode_literal(name), encode_literal(value)].concat());
    }
    encode_frame(HEADERS_FRAME_TYPE, 5, stream_id, &header_block)
}

/// Sends the frame `request` on a new connection, and waits for the response's HEADERS frame.
pub fn send_frame(server_address: SocketAddr, request: &[u8]) {
    let mut connection = Connection::open(server_address);
    let socket = connection.stream();
    let request_bytes = [&encode_preface(), request].concat();
    socket
        .get_mut()
        .write_all(&request_bytes)
        .expect("failed to write the request");
    let mut frame_header = [0; 9];
    while frame_header[3] != HEADERS_FRAME_TYPE {
        socket
            .read_exact(&mut frame_header)
            .expect("failed to read the response");
        let mut payload = vec![
            0;
            u32::from_be_bytes([0, frame_header[0], frame_header[1], frame_header[2]])
                as usize
        ];
        socket
            .read_exact(&mut payload)
            .expect("failed to read the frame's payload");
    }
}

/// An RST_STREAM frame with the error code CANCEL.
pub fn encode_reset_frame(stream_id: u8) -> Vec<u8> {
    encode_frame(3, 0, stream_id, &[0, 0, 0, 8])
}

fn encode_frame(frame_type: u8, flags: u8, stream_id: u8, payload: &[u8]) -> Vec<u8> {
    let frame_header = [
        0,
        0,
        payload.len() as u8,
        frame_type,
        flags,
        0,
        0,
        0,
        stream_id,
    ];
    [&frame_header, payload].concat()
}

/// A request in flight. Dropping it closes its connection.
pub struct PendingResponse(Child);

/// Sends `request` with its body on a new connection. Unlike curl, nghttp accepts a response that
/// precedes the end of the upload.
pub fn start_request(server_address: SocketAddr, request: &Request) -> PendingResponse {
    let mut nghttp = Command::new("nghttp");
    nghttp.args(request.body.as_ref().map(|_| "--data=-"));
    nghttp.args(["--verbose", "--null-out", "--timeout"]);
    append_request(&mut nghttp, server_address, request);
    let child = nghttp.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
    let mut child = child.expect("failed to run nghttp");
    let mut stdin = child.stdin.take().expect("stdin is a pipe");
    (stdin.write_all(request.body.as_deref().unwrap_or_default()))
        .expect("failed to write the body");
    PendingResponse(child)
}

impl PendingResponse {
    /// Waits for the response, and discards its body. Returns `None` if there is no response.
    pub fn read(mut self) -> Option<Response> {
        let stdout = self.0.stdout.take().expect("stdout is a pipe");
        let log = std::io::read_to_string(stdout).expect("failed to read nghttp's output");
        let parse_line = |line: &str| {
            let field = line.split_once("] recv (stream_id=")?.1.split_once(") ")?.1;
            let (name, value) = field.split_once(": ")?;
            Some((name.to_owned(), value.to_owned()))
        };
        let headers = Headers(log.lines().filter_map(parse_line).collect());
        Some(Response {
            status: headers.get(":status")?.parse().ok()?,
            headers,
            body: Vec::new(),
        })
    }
}

impl Drop for PendingResponse {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
