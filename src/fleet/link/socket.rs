//! A TCP, TLS or Unix stream to one server, with its RESP parser.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use redis::{Cmd, Parser, RedisResult, Value};
use rustls::{ClientConnection, StreamOwned};
use socket2::SockRef;

use super::address::Address;
use super::endpoint::Endpoint;
use super::race::race_attempts;
use super::tls::TLS_ERROR_HINTS;

pub(super) struct Socket {
    stream: Box<dyn Stream>,
    /// Buffers a partially received reply.
    parser: Parser,
}

trait Stream: Read + Write + AsFd + Send {}

impl<T: Read + Write + AsFd + Send> Stream for T {}

struct TlsStream(StreamOwned<ClientConnection, TcpStream>);

impl Socket {
    /// Resolves `address` and connects, in blocking mode. Reads and writes time out after the
    /// endpoint's idle timeout.
    pub fn open(
        endpoint: &Endpoint,
        address: &Address,
        announced_host: Option<&str>,
    ) -> io::Result<Self> {
        let timeout = endpoint.idle_timeout();
        let stream: Box<dyn Stream> = match (address, &endpoint.tls) {
            (Address::Unix(path), _) => {
                let socket = UnixStream::connect(path)?;
                set_timeouts(&socket, timeout)?;
                Box::new(socket)
            }
            (Address::Tcp { host, port }, None) => Box::new(connect_tcp(host, *port, timeout)?),
            (Address::Tcp { host, port }, Some(tls)) => {
                let mut connection = tls.create_client(host, announced_host)?;
                let mut socket = connect_tcp(host, *port, timeout)?;
                connection
                    .complete_io(&mut socket)
                    .map_err(|error| TLS_ERROR_HINTS.annotate_handshake_error(error))?;
                Box::new(TlsStream(StreamOwned::new(connection, socket)))
            }
        };
        Ok(Self {
            stream,
            parser: Parser::new(),
        })
    }

    /// Sends `command` and waits for its reply, in blocking mode. An error reply is an `Err` with a
    /// code.
    pub fn query(&mut self, command: &Cmd) -> RedisResult<Value> {
        self.stream.write_all(&command.get_packed_command())?;
        self.stream.flush()?;
        self.parser.parse_value(&mut self.stream)?.extract_error()
    }

    pub fn set_nonblocking(&self) -> io::Result<()> {
        SockRef::from(&self.stream).set_nonblocking(true)
    }

    /// Writes and drains `bytes` until the socket would block. Returns whether all data was
    /// flushed.
    pub fn write(&mut self, bytes: &mut Vec<u8>) -> io::Result<bool> {
        let mut write_all = || {
            while !bytes.is_empty() {
                match self.stream.write(bytes)? {
                    0 => return Err(ErrorKind::WouldBlock.into()),
                    written => drop(bytes.drain(..written)),
                }
            }
            self.stream.flush()
        };
        match write_all() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
            written => written.map(|()| true),
        }
    }

    /// Returns the next reply, or `None` if it is incomplete.
    pub fn read(&mut self) -> RedisResult<Option<Value>> {
        let mut reader = TrackingReader {
            stream: &mut *self.stream,
            would_block: false,
        };
        match self.parser.parse_value(&mut reader) {
            Err(_) if reader.would_block => Ok(None),
            reply => reply.map(Some),
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

/// Records whether a read returned `WouldBlock`, which the parser's error does not distinguish from
/// a TCP timeout.
struct TrackingReader<'s> {
    stream: &'s mut dyn Stream,
    would_block: bool,
}

impl Read for TrackingReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let result = self.stream.read(buffer);
        result.inspect_err(|error| self.would_block = error.kind() == ErrorKind::WouldBlock)
    }
}

impl Read for TlsStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0
            .read(buffer)
            .map_err(|error| TLS_ERROR_HINTS.annotate_error(error))
    }
}

impl Write for TlsStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

impl AsFd for TlsStream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.sock.as_fd()
    }
}

fn connect_tcp(host: &str, port: u16, timeout: Duration) -> io::Result<TcpStream> {
    let addresses = (host, port).to_socket_addrs()?.collect();
    let attempt = move |address: SocketAddr| TcpStream::connect_timeout(&address, timeout);
    let stream = race_attempts(addresses, attempt)?;
    stream.set_nodelay(true)?;
    set_timeouts(&stream, timeout)?;
    Ok(stream)
}

fn set_timeouts(socket: &impl AsFd, timeout: Duration) -> io::Result<()> {
    let options = SockRef::from(socket);
    options.set_read_timeout(Some(timeout))?;
    options.set_write_timeout(Some(timeout))
}
