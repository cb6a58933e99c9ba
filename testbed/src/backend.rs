//! An HTTP/1.1 backend with one thread per connection and a closure as its request handler.

use std::io::{self, BufReader, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

use crate::TEST_TIMEOUT;
use crate::message::{Headers, read_body, read_head};

/// A request that the backend received.
#[derive(Clone, Debug)]
pub struct ReceivedRequest {
    pub method: String,
    pub target: String,
    pub headers: Headers,
    pub body: Vec<u8>,
}

#[derive(Clone, Debug)]
pub struct BackendResponse {
    /// `None` closes the connection without sending a response.
    status: Option<u16>,
    header_lines: String,
    body: Vec<u8>,
}

impl BackendResponse {
    /// 200, with the body `ok`.
    pub fn ok() -> Self {
        Self::status(200).body("ok")
    }

    pub fn status(status: u16) -> Self {
        Self {
            status: Some(status),
            ..Self::close_connection()
        }
    }

    pub fn close_connection() -> Self {
        Self {
            status: None,
            header_lines: String::new(),
            body: Vec::new(),
        }
    }

    pub fn header(mut self, name: &str, value: impl std::fmt::Display) -> Self {
        self.header_lines += &format!("{name}: {value}\r\n");
        self
    }

    pub fn body(mut self, body: impl Into<Vec<u8>>) -> Self {
        self.body = body.into();
        self
    }
}

#[derive(Debug, Default)]
struct BackendState {
    received: Vec<ReceivedRequest>,
    in_flight: usize,
    peak_in_flight: usize,
    is_stopped: bool,
}

/// Stops accepting connections when dropped.
#[derive(Debug)]
pub struct Backend {
    addr: SocketAddr,
    state: Arc<Mutex<BackendState>>,
}

impl Backend {
    /// Responds to every request with [`BackendResponse::ok`].
    pub fn start_ok() -> Self {
        Self::start(|_| BackendResponse::ok())
    }

    /// Responds with [`BackendResponse::ok`]. A request whose target contains `hold` blocks until the
    /// returned latch is opened.
    pub fn start_blocking() -> (Self, Latch) {
        let latch = Latch::default();
        let handler_latch = latch.clone();
        let backend = Self::start(move |request| {
            if request.target.contains("hold") {
                handler_latch.wait();
            }
            BackendResponse::ok()
        });
        (backend, latch)
    }

    /// `handler` may sleep or wait on a [`Latch`]. The request counts as in flight until it
    /// returns.
    pub fn start(
        handler: impl Fn(&ReceivedRequest) -> BackendResponse + Send + Sync + 'static,
    ) -> Self {
        let listener =
            TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("failed to bind a loopback port");
        socket2::SockRef::from(&listener)
            .listen(4096)
            .expect("failed to set the listen backlog");
        let backend = Self {
            addr: listener
                .local_addr()
                .expect("failed to get the listener's address"),
            state: Arc::default(),
        };
        let (state, handler) = (backend.state.clone(), Arc::new(handler));
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                if state.lock().unwrap().is_stopped {
                    return;
                }
                let (state, handler) = (state.clone(), handler.clone());
                thread::spawn(move || serve_connection(stream, &state, &*handler));
            }
        });
        backend
    }

    pub fn addr(&self) -> SocketAddr {
        self.addr
    }

    /// All received requests, in arrival order.
    pub fn get_received_requests(&self) -> Vec<ReceivedRequest> {
        self.state.lock().unwrap().received.clone()
    }

    pub fn request_count(&self) -> usize {
        self.state.lock().unwrap().received.len()
    }

    pub fn in_flight_count(&self) -> usize {
        self.state.lock().unwrap().in_flight
    }

    /// The maximum number of concurrent in-flight requests.
    pub fn peak_in_flight(&self) -> usize {
        self.state.lock().unwrap().peak_in_flight
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        self.state.lock().unwrap().is_stopped = true;
        // Unblocks `accept` so that the listener thread reads `is_stopped`.
        let _ = TcpStream::connect(self.addr);
    }
}

fn serve_connection(
    stream: TcpStream,
    state: &Mutex<BackendState>,
    handler: &impl Fn(&ReceivedRequest) -> BackendResponse,
) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    loop {
        let (start_line, headers) = read_head(&mut stream)?;
        let Ok([method, target, version]) = <[String; 3]>::try_from(start_line) else {
            return Ok(());
        };
        let body = read_body(&mut stream, &headers)?.unwrap_or_default();
        let should_close = version == "HTTP/1.0" || headers.get("Connection") == Some("close");
        let request = ReceivedRequest {
            method,
            target,
            headers,
            body,
        };
        {
            let mut state = state.lock().unwrap();
            state.received.push(request.clone());
            state.in_flight += 1;
            state.peak_in_flight = state.peak_in_flight.max(state.in_flight);
        }
        let BackendResponse {
            status,
            header_lines,
            body,
        } = handler(&request);
        state.lock().unwrap().in_flight -= 1;

        let Some(status) = status else { return Ok(()) };
        let length = body.len();
        let mut response_bytes =
            format!("HTTP/1.1 {status} \r\n{header_lines}Content-Length: {length}\r\n\r\n")
                .into_bytes();
        if request.method != "HEAD" {
            response_bytes.extend(body);
        }
        stream.get_mut().write_all(&response_bytes)?;
        if should_close {
            return Ok(());
        }
    }
}

/// Blocks threads until it is opened. It is initially closed, and clones share its state.
#[derive(Clone, Debug, Default)]
pub struct Latch(Arc<(Mutex<bool>, Condvar)>);

impl Latch {
    pub fn open(&self) {
        *self.0.0.lock().unwrap() = true;
        self.0.1.notify_all();
    }

    pub fn close(&self) {
        *self.0.0.lock().unwrap() = false;
    }

    /// Blocks until the latch is open, or for twice the test timeout.
    pub fn wait(&self) {
        let (is_open, condition) = &*self.0;
        drop(
            condition.wait_timeout_while(is_open.lock().unwrap(), 2 * TEST_TIMEOUT, |is_open| {
                !*is_open
            }),
        );
    }
}
