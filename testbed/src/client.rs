//! A blocking HTTP/1.1 client with no retries, redirects or header normalization.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::thread;
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, Type};

use crate::TEST_TIMEOUT;
use crate::message::{Headers, build_parse_error, read_body, read_head};

#[derive(Clone, Debug)]
pub struct Request {
    pub(crate) method: String,
    pub(crate) target: String,
    pub(crate) headers: Vec<(String, Vec<u8>)>,
    pub(crate) body: Option<Vec<u8>>,
}

impl Request {
    pub fn new(method: &str, target: impl Into<String>) -> Self {
        Self {
            method: method.to_owned(),
            target: target.into(),
            headers: Vec::new(),
            body: None,
        }
    }

    pub fn get(target: impl Into<String>) -> Self {
        Self::new("GET", target)
    }

    pub fn post(target: impl Into<String>, body: impl Into<Vec<u8>>) -> Self {
        Self {
            body: Some(body.into()),
            ..Self::new("POST", target)
        }
    }

    /// Appends a header without validating `name` or `value`. `Host` defaults to `localhost`.
    pub fn header(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.headers
            .push((name.to_owned(), value.as_ref().to_vec()));
        self
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut request_bytes =
            format!("{} {} HTTP/1.1\r\n", self.method, self.target).into_bytes();
        if !self
            .headers
            .iter()
            .any(|(name, _)| name.eq_ignore_ascii_case("Host"))
        {
            request_bytes.extend(b"Host: localhost\r\n");
        }
        for (name, value) in &self.headers {
            request_bytes.extend([name.as_bytes(), b": ", value, b"\r\n"].concat());
        }
        if let Some(body) = &self.body {
            request_bytes.extend(format!("Content-Length: {}\r\n", body.len()).as_bytes());
        }
        request_bytes.extend(b"\r\n");
        request_bytes.extend(self.body.iter().flatten());
        request_bytes
    }
}

#[derive(Clone, Debug)]
pub struct Response {
    pub status: u16,
    pub headers: Headers,
    pub body: Vec<u8>,
}

impl Response {
    pub(crate) fn read(input: &mut impl BufRead, is_head_request: bool) -> io::Result<Self> {
        let (start_line, headers) = read_head(input)?;
        let status = start_line.get(1).and_then(|code| code.parse().ok());
        let status = status.ok_or_else(|| build_parse_error(&start_line.join(" ")))?;
        let mut body = Vec::new();
        if !is_head_request && !matches!(status, 100..200 | 204 | 304) {
            match read_body(input, &headers)? {
                Some(framed_body) => body = framed_body,
                None => drop(input.read_to_end(&mut body)?),
            }
        }
        Ok(Self {
            status,
            headers,
            body,
        })
    }

    /// The value of the header `name`. Panics if it is repeated.
    #[track_caller]
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)
    }

    /// Parses the header `name` as an integer. Panics if it is missing, repeated or invalid.
    #[track_caller]
    pub fn parse_integer_header(&self, name: &str) -> u64 {
        match self.header(name).map(str::parse) {
            Some(Ok(number)) => number,
            _ => panic!(
                "{name} is missing or not an integer in {} {:?}",
                self.status, self.headers
            ),
        }
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        match serde_json::from_slice(&self.body) {
            Ok(value) => value,
            Err(error) => panic!("{error} in {:?}", self.text()),
        }
    }
}

/// One keepalive connection. Dropping it closes it.
#[derive(Debug)]
pub struct Connection {
    stream: BufReader<TcpStream>,
    /// For each pending request, whether its method is HEAD.
    pending_is_head: VecDeque<bool>,
}

impl Connection {
    #[track_caller]
    pub fn open(server_address: SocketAddr) -> Self {
        Self::try_open(server_address).expect("failed to connect to the server")
    }

    pub fn try_open(server_address: SocketAddr) -> io::Result<Self> {
        Self::from_stream(TcpStream::connect(server_address)?)
    }

    /// Connects from the address `source`, such as `[127, 0, 0, 2]`.
    #[track_caller]
    pub fn open_from(source: impl Into<IpAddr>, server_address: SocketAddr) -> Self {
        let source = SocketAddr::new(source.into(), 0);
        let connect = || {
            let socket = Socket::new(Domain::for_address(server_address), Type::STREAM, None)?;
            socket.bind(&source.into())?;
            socket.connect(&server_address.into())?;
            Self::from_stream(socket.into())
        };
        connect().expect("failed to connect to the server")
    }

    fn from_stream(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(TEST_TIMEOUT))?;
        stream.set_write_timeout(Some(TEST_TIMEOUT))?;
        Ok(Self {
            stream: BufReader::new(stream),
            pending_is_head: VecDeque::new(),
        })
    }

    /// Sends a request and waits for the response.
    #[track_caller]
    pub fn send(&mut self, request: &Request) -> Response {
        self.try_send(request).expect("failed to read the response")
    }

    pub fn try_send(&mut self, request: &Request) -> io::Result<Response> {
        self.try_write([request])?;
        self.try_read()
    }

    /// Sends a request without waiting; [`read`](Self::read) gets the response.
    #[track_caller]
    pub fn write(&mut self, request: &Request) {
        self.try_write([request])
            .expect("failed to write the request");
    }

    #[track_caller]
    pub fn read(&mut self) -> Response {
        self.try_read().expect("failed to read the response")
    }

    pub fn try_read(&mut self) -> io::Result<Response> {
        let is_head_request = self.pending_is_head.pop_front().unwrap_or(false);
        Response::read(&mut self.stream, is_head_request)
    }

    /// Sends `requests` in one write, then reads the responses. Each direction must fit in the
    /// socket's buffer.
    #[track_caller]
    pub fn send_pipelined<'a>(
        &mut self,
        requests: impl IntoIterator<Item = &'a Request>,
    ) -> Vec<Response> {
        self.try_write(requests)
            .expect("failed to write the request");
        (0..self.pending_is_head.len())
            .map(|_| self.read())
            .collect()
    }

    fn try_write<'a>(&mut self, requests: impl IntoIterator<Item = &'a Request>) -> io::Result<()> {
        let mut request_bytes = Vec::new();
        for request in requests {
            request_bytes.extend(request.to_bytes());
            self.pending_is_head.push_back(request.method == "HEAD");
        }
        self.stream.get_mut().write_all(&request_bytes)
    }

    /// Closes the connection with a TCP reset.
    pub fn abort(self) {
        let socket = SockRef::from(self.stream.get_ref());
        socket
            .set_linger(Some(Duration::ZERO))
            .expect("failed to set SO_LINGER");
    }

    /// The underlying stream, for malformed requests and upgraded protocols.
    pub fn stream(&mut self) -> &mut BufReader<TcpStream> {
        &mut self.stream
    }
}

/// Calls `client(index)` on `count` concurrent threads, and returns the results in index order.
pub fn run_concurrently<T: Send>(count: usize, client: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let client = &client;
    thread::scope(|scope| {
        let threads: Vec<_> = (0..count)
            .map(|index| scope.spawn(move || client(index)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().expect("a client thread failed"))
            .collect()
    })
}
