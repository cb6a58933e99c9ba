//! Large batches of pipelined requests, sent with minimal CPU overhead in the worker.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::linux::net::TcpStreamExt;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::process::Pid;
use crate::{Nginx, Request, TEST_TIMEOUT, wait_for};

/// The directives that [`WorkerConnections`] requires in the `http` block, after the default server on
/// `@ADDR@`.
pub const HTTP_DIRECTIVES: &str = "
    keepalive_requests 1000000000; keepalive_timeout 1h; client_header_buffer_size 64k;
    tcp_nodelay off;
    server { listen @ADDR@ reuseport; server_name sentinel; return 200 '$pid is done'; }";

const SENTINEL_REQUEST: &[u8] = b"GET / HTTP/1.1\r\nHost: sentinel\r\n\r\n";
/// The suffix of the response to a batch's sentinel request.
pub const SENTINEL_SUFFIX: &str = " is done";

/// Serialized requests, followed by a sentinel request whose response marks the end of the batch.
pub struct Batch(Vec<u8>);

impl Batch {
    /// Requests that differ only in their query string.
    pub fn new(method: &str, path: &str, queries: impl IntoIterator<Item: AsRef<[u8]>>) -> Self {
        let (prefix, suffix) = (format!("{method} {path}?"), b" HTTP/1.1\r\nHost: a\r\n\r\n");
        Self::from_requests(
            queries
                .into_iter()
                .map(|query| [prefix.as_bytes(), query.as_ref(), suffix].concat()),
        )
    }

    /// Concatenates `requests`, which are already serialized.
    pub fn from_requests(requests: impl IntoIterator<Item: AsRef<[u8]>>) -> Self {
        let mut request_bytes = Vec::new();
        requests
            .into_iter()
            .for_each(|request| request_bytes.extend(request.as_ref()));
        request_bytes.extend(SENTINEL_REQUEST);
        Self(request_bytes)
    }
}

/// One connection to each worker of an nginx.
pub struct WorkerConnections(Vec<WorkerConnection>);

struct WorkerConnection {
    worker: Pid,
    socket: TcpStream,
    sent_length: usize,
    response_bytes: Vec<u8>,
}

impl WorkerConnections {
    pub fn connect(nginx: &Nginx) -> Self {
        let connect_to_worker = |worker: Pid| {
            let socket = wait_for("a connection to each worker", || {
                let mut connection = nginx.connect();
                let response_body = connection.send(&Request::get("http://sentinel/")).text();
                let socket = connection.stream().get_ref().try_clone();
                socket
                    .ok()
                    .filter(|_| response_body == format!("{worker} is done"))
            });
            WorkerConnection::new(socket, worker)
        };
        Self(
            nginx
                .worker_pids()
                .into_iter()
                .map(connect_to_worker)
                .collect(),
        )
    }

    /// Uses `socket`, connected to a server whose response to a `GET` ends with [`SENTINEL_SUFFIX`].
    pub fn from_socket(socket: TcpStream, worker: Pid) -> Self {
        Self(vec![WorkerConnection::new(socket, worker)])
    }

    pub fn workers(&self) -> impl Iterator<Item = Pid> {
        self.0.iter().map(|connection| connection.worker)
    }

    /// Sends `batch` to all workers concurrently, and returns the number of responses with
    /// `status`.
    ///
    /// It polls because waking a blocked reader adds a large, variable cost to the worker's CPU
    /// time. The final sleep lets the workers become idle, so that the kernel updates their CPU
    /// times.
    pub fn send_and_count(&mut self, batch: &Batch, status: u16) -> usize {
        for connection in &mut self.0 {
            connection.sent_length = 0;
            connection.response_bytes.clear();
        }
        let deadline = Instant::now() + TEST_TIMEOUT;
        while !self.0.iter().all(|connection| {
            connection
                .response_bytes
                .ends_with(SENTINEL_SUFFIX.as_bytes())
        }) {
            assert!(
                Instant::now() < deadline,
                "timed out waiting for the sentinel response"
            );
            self.0
                .iter_mut()
                .for_each(|connection| connection.transfer_bytes(&batch.0));
            sleep(Duration::from_micros(500));
        }
        let status_line = format!("HTTP/1.1 {status} ");
        let count_responses = |connection: &WorkerConnection| {
            String::from_utf8_lossy(&connection.response_bytes)
                .matches(&status_line)
                .count()
        };
        let sentinel_count = usize::from(status == 200);
        self.0
            .iter()
            .map(|connection| count_responses(connection) - sentinel_count)
            .sum()
    }
}

impl WorkerConnection {
    fn new(socket: TcpStream, worker: Pid) -> Self {
        socket
            .set_nonblocking(true)
            .expect("failed to make the socket nonblocking");
        Self {
            worker,
            socket,
            sent_length: 0,
            response_bytes: Vec::new(),
        }
    }

    fn transfer_bytes(&mut self, request_bytes: &[u8]) {
        if self.sent_length < request_bytes.len() {
            self.sent_length += self
                .socket
                .write(&request_bytes[self.sent_length..])
                .unwrap_or(0);
        }
        let read_result = self.socket.read_to_end(&mut self.response_bytes);
        // With `tcp_nodelay off` the kernel coalesces responses, which halves the worker's time per
        // request. It holds the last segment until this ACK, which would otherwise be delayed.
        self.socket.set_quickack(true).expect("the socket is open");
        assert!(
            read_result.is_err_and(|error| error.kind() == ErrorKind::WouldBlock),
            "the server closed the connection during a batch"
        );
    }
}
