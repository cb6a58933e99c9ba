//! A gRPC server and client, from gRPC's own Python library.

use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};

use serde_json::Value;

use crate::{Connection, Headers, Port, project_root, wait_until};

fn build_peer_command() -> Command {
    // Another Python on PATH would not find Debian's python3-grpcio.
    let mut python = Command::new("/usr/bin/python3");
    python.arg(project_root().join("testbed/src/grpc_peer.py"));
    python
}

/// Echoes the request message for every method. It stops when dropped.
#[derive(Debug)]
pub struct EchoServer {
    process: Child,
    port: Port,
}

impl EchoServer {
    pub fn start() -> Self {
        let port = Port::reserve();
        let process = build_peer_command()
            .args(["serve", &port.addr().to_string()])
            .stdin(Stdio::piped())
            .spawn()
            .expect("failed to run /usr/bin/python3");
        wait_until("the gRPC server", || {
            Connection::try_open(port.addr()).is_ok()
        });
        Self { process, port }
    }

    pub fn addr(&self) -> SocketAddr {
        self.port.addr()
    }
}

impl Drop for EchoServer {
    fn drop(&mut self) {
        // `wait` closes the child's stdin, and the child exits on end of file.
        let _ = self.process.wait();
    }
}

/// The result of a call, as the client library reports it.
#[derive(Clone, Debug)]
pub struct CallResult {
    /// The status code's name, such as `OK` or `UNAVAILABLE`.
    pub code: String,
    pub details: String,
    pub message: String,
    pub metadata: Headers,
    pub seconds: f64,
}

/// Calls `method` with the message `hello`. If `attempts` exceeds 1, the client retries with
/// minimal backoff.
pub fn call(
    server: SocketAddr,
    method: &str,
    attempts: u8,
    metadata: &[(&str, &str)],
) -> CallResult {
    let output = build_peer_command()
        .args(["call", &server.to_string(), method, &attempts.to_string()])
        .args(
            metadata
                .iter()
                .map(|(name, value)| format!("{name}={value}")),
        )
        .output()
        .expect("failed to run /usr/bin/python3");
    let stderr = String::from_utf8_lossy(&output.stderr);
    let mut result_json: Value = serde_json::from_slice(&output.stdout).expect(&stderr);
    let metadata_pairs = serde_json::from_value(result_json["metadata"].take());
    let get_string = |name: &str| result_json[name].as_str().expect(name).to_owned();
    CallResult {
        code: get_string("code"),
        details: get_string("details"),
        message: get_string("message"),
        metadata: Headers(metadata_pairs.expect("metadata is not a list of string pairs")),
        seconds: result_json["seconds"]
            .as_f64()
            .expect("seconds is not a number"),
    }
}
