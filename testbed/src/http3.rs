//! HTTP/3 through ngtcp2's client.

use std::collections::BTreeMap;
use std::process::Command;

use crate::{Certificates, Headers, Nginx, Response, TEST_TIMEOUT};

/// The `server` directives that [`get`] requires. [`Port`](crate::Port) binds the UDP port on
/// 127.0.0.1 as a lock, so QUIC listens on 127.0.0.2.
pub fn format_listen_directives(Certificates { cert, key, .. }: &Certificates) -> String {
    format!(
        "listen 127.0.0.2:@PORT@ quic reuseport; ssl_protocols TLSv1.3; ssl_certificate {}; ssl_certificate_key {};",
        cert.display(),
        key.display()
    )
}

/// Requests `targets` as concurrent streams of one connection. Response bodies are discarded.
pub fn get(nginx: &Nginx, targets: &[&str]) -> Vec<Response> {
    send_with_options(nginx, targets, &[])
}

/// Like [`get`], with further `options` for `gtlsclient`, such as `--http-method` and `--data`.
pub fn send_with_options(nginx: &Nginx, targets: &[&str], options: &[&str]) -> Vec<Response> {
    let timeout_seconds = TEST_TIMEOUT.as_secs();
    let output = Command::new("gtlsclient")
        .args([
            "--no-quic-dump",
            "--no-http-dump",
            "--exit-on-all-streams-close",
        ])
        .args(["timeout", "handshake-timeout"].map(|name| format!("--{name}={timeout_seconds}s")))
        .args(options)
        .args(["127.0.0.2", &nginx.addr().port().to_string()])
        .args(
            targets
                .iter()
                .map(|target| format!("https://localhost{target}")),
        )
        .output()
        .expect("failed to run gtlsclient, of the package ngtcp2-client");
    let log = String::from_utf8_lossy(&output.stderr);

    let mut streams = BTreeMap::<u64, Headers>::new();
    for (stream_id, name, value) in log.lines().filter_map(parse_header_line) {
        let fields = &mut streams.entry(stream_id).or_default().0;
        fields.push((name.to_owned(), value.to_owned()));
    }
    assert_eq!(streams.len(), targets.len(), "{log}");
    let build_response = |headers: Headers| Response {
        status: headers
            .get(":status")
            .and_then(|code| code.parse().ok())
            .expect("the response has no valid :status"),
        headers,
        body: Vec::new(),
    };
    streams.into_values().map(build_response).collect()
}

/// Parses a line such as `http: stream 0x4 [retry-after: 60]`.
fn parse_header_line(line: &str) -> Option<(u64, &str, &str)> {
    let (stream_id, field) = line.strip_prefix("http: stream 0x")?.split_once(" [")?;
    let (name, value) = field.strip_suffix(']')?.split_once(": ")?;
    Some((u64::from_str_radix(stream_id, 16).ok()?, name, value))
}
