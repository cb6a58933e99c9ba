//! Limits on TCP connections and on WebSocket messages during the soak test.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use fastrand::Rng;

use super::Rule;
use super::deployment::{NODE_COUNT, NodeAddresses, SECRET_KEY_PREFIX};
use super::history::{History, TimeSpan, sleep_seconds};
use super::traffic::{CLOCK_TOLERANCE, REQUEST_TIMEOUT};
use crate::Config;
use crate::websocket::{CLOSE, PROXY_DIRECTIVES, TEXT, build_handshake, encode_frame};

/// Per node and second.
const CONNECTION_QUOTA: usize = 5;
/// Per key and hour. Each connection has its own key.
const MESSAGE_QUOTA: usize = 5;

/// The zones in Redis make sessions and messages wait, so that faults hit them while suspended.
const STREAM_CONFIG: &str = "
    origin_limit_redis main @SENTINEL@ sentinel=@MASTER@ timeout=@TIMEOUT@ms;
    origin_limit_zone all zone=sessions:64k quota=@CONNECTION_QUOTA@r/s tier=origin state=sessions.state;
    origin_limit_zone all zone=session_rate:64k rate=100r/s redis=main;
    origin_limit_zone all zone=open_sessions:64k concurrency=100;
    origin_limit_zone all zone=session_bytes:64k bandwidth=100 state=session_bytes.state redis=main;
    server {
        listen 127.0.0.2:@PORT@;
        error_log logs/requests.log info;
        origin_limit zone=sessions;
        origin_limit zone=session_rate burst=20;
        origin_limit zone=open_sessions;
        origin_limit zone=session_bytes;
        return hello;
    }";

const HTTP_CONFIG: &str = "
    origin_limit_zone $http_x_key zone=messages:64k quota=@MESSAGE_QUOTA@r/h state=messages.state;
    origin_limit_zone all zone=message_rate:64k rate=200r/s redis=main;
    server {
        listen 127.0.0.3:@PORT@;
        error_log logs/requests.log info;
        origin_limit zone=messages meter=messages;
        origin_limit zone=message_rate meter=messages;
        location / { @SOCKET_PROXY@ }
    }";

pub struct ConnectionTraffic {
    backend_address: SocketAddr,
    refusal_count: AtomicUsize,
    /// The WebSockets whose backend got exactly the quota, and a Close frame.
    closed_socket_count: Arc<AtomicUsize>,
}

impl ConnectionTraffic {
    /// Starts the WebSocket backend, whose thread runs until the process exits.
    pub fn start(history: &History) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").expect("failed to bind a loopback port");
        let backend_address = listener.local_addr().expect("the listener has no address");
        let (history, closed_socket_count) = (history.clone(), Arc::<AtomicUsize>::default());
        let backend_count = Arc::clone(&closed_socket_count);
        thread::spawn(move || {
            let close_frame_length = encode_frame(CLOSE, &[0; 2], true).len();
            let max_length = MESSAGE_QUOTA * encode_message().len() + close_frame_length;
            for stream in listener.incoming().flatten() {
                match count_received_bytes(&stream, max_length) {
                    Ok(length) if length > max_length => {
                        let message = "a WebSocket exceeded its message quota".to_owned();
                        history.add_violation(Rule::MessageLimits, message);
                    }
                    Ok(length) if length == max_length => _ = backend_count.fetch_add(1, Relaxed),
                    _ => {}
                }
            }
        });
        Self {
            backend_address,
            refusal_count: AtomicUsize::new(0),
            closed_socket_count,
        }
    }

    /// Fills in the placeholder `@CONNECTIONS@` of the `http` block, and adds a `stream` block.
    pub fn configure(&self, config: Config, injected_violations: &[Rule]) -> Config {
        let triple_if_injected = |rule, limit| match injected_violations.contains(&rule) {
            true => 3 * limit,
            false => limit,
        };
        let backend = self.backend_address.to_string();
        (config
            .replace("@CONNECTIONS@", HTTP_CONFIG)
            .stream(STREAM_CONFIG))
        .set(
            "SOCKET_PROXY",
            PROXY_DIRECTIVES.replace("@BACKEND@", &backend),
        )
        .set(
            "CONNECTION_QUOTA",
            triple_if_injected(Rule::ConnectionLimits, CONNECTION_QUOTA),
        )
        .set(
            "MESSAGE_QUOTA",
            triple_if_injected(Rule::MessageLimits, MESSAGE_QUOTA),
        )
    }

    /// Alternates bursts of TCP connections and WebSockets until `should_stop` is set.
    pub fn send_traffic(
        &self,
        history: &History,
        addresses: &[NodeAddresses; NODE_COUNT],
        seed: u64,
        should_stop: &AtomicBool,
    ) {
        let mut rng = Rng::with_seed(seed);
        let mut admissions: [Vec<TimeSpan>; NODE_COUNT] = Default::default();
        while !should_stop.load(Relaxed) {
            let node = rng.usize(..NODE_COUNT);
            let exchange = |host: u8, request: &[u8]| {
                let address = SocketAddr::from(([127, 0, 0, host], addresses[node][0].port()));
                let result = exchange_bytes(address, request);
                if result
                    .as_ref()
                    .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
                {
                    history.add_violation(
                        Rule::NoHang,
                        format!("a connection to {address} timed out"),
                    );
                }
                result
            };
            for _ in 0..rng.usize(..2 * CONNECTION_QUOTA) {
                let start_time = history.now();
                match exchange(2, b"").as_deref() {
                    Ok(b"hello") => admissions[node].push(start_time..history.now()),
                    _ => _ = self.refusal_count.fetch_add(1, Relaxed),
                }
            }
            let key = format!("{SECRET_KEY_PREFIX}-{}", rng.u64(..));
            let handshake = build_handshake("/").header("X-Key", key).to_bytes();
            // The worker may have been killed.
            let _ = exchange(
                3,
                &[handshake, encode_message().repeat(2 * MESSAGE_QUOTA)].concat(),
            );
            sleep_seconds(rng.f64() * 0.1);
        }
        for (node, spans) in admissions.iter().enumerate() {
            let is_within_window = |spans: &[TimeSpan]| {
                spans[CONNECTION_QUOTA].end - spans[0].start < 1.0 - CLOCK_TOLERANCE
            };
            if spans.windows(CONNECTION_QUOTA + 1).any(is_within_window) {
                history.add_violation(
                    Rule::ConnectionLimits,
                    format!("node {node} exceeded its connection quota"),
                );
            }
        }
    }

    pub fn check_coverage(&self, history: &History) {
        if self.refusal_count.load(Relaxed) == 0 || self.closed_socket_count.load(Relaxed) == 0 {
            let message = "no connection was refused, or no WebSocket was closed".to_owned();
            history.add_violation(Rule::AllExercised, message);
        }
    }
}

fn encode_message() -> Vec<u8> {
    encode_frame(TEXT, b"message", true)
}

/// Sends `request`, and returns everything that the server sends before it closes the connection.
fn exchange_bytes(address: SocketAddr, request: &[u8]) -> io::Result<Vec<u8>> {
    let (mut stream, mut response) = (TcpStream::connect(address)?, Vec::new());
    stream.set_read_timeout(Some(Duration::from_secs_f64(REQUEST_TIMEOUT)))?;
    stream.write_all(request)?;
    stream.read_to_end(&mut response).map(|_| response)
}

/// Accepts a handshake, and reads until the end of the stream or at least `min_length` bytes.
fn count_received_bytes(mut stream: &TcpStream, min_length: usize) -> io::Result<usize> {
    let mut reader = BufReader::new(stream);
    let lines = (&mut reader).lines().map_while(Result::ok);
    lines.take_while(|line| !line.is_empty()).for_each(drop);
    stream.write_all(b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n\r\n")?;
    let mut length = 0;
    while length < min_length
        && let count @ 1.. = reader.read(&mut [0; 1024])?
    {
        length += count;
    }
    Ok(length)
}
