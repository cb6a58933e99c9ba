//! Both ends of a WebSocket through a proxy, as raw frames.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

use crate::{Connection, Request, TEST_TIMEOUT};

/// The first byte of a frame with the FIN bit set.
pub const TEXT: u8 = 0x81;
pub const CLOSE: u8 = 0x88;
pub const PING: u8 = 0x89;

/// The `location` directives that proxy an upgrade to `@BACKEND@`.
pub const PROXY_DIRECTIVES: &str = "proxy_pass http://@BACKEND@; proxy_http_version 1.1;
    proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection upgrade;";

const MASKING_KEY: [u8; 4] = [0x81, 0x82, 0x88, 0xFF];

/// A client must set `is_masked`, and a server must not.
pub fn encode_frame(first_byte: u8, payload: &[u8], is_masked: bool) -> Vec<u8> {
    let (mask_bit, mut frame) = (u8::from(is_masked) << 7, vec![first_byte]);
    match payload.len() {
        length @ ..126 => frame.push(mask_bit | length as u8),
        length @ ..65_536 => frame.extend([mask_bit | 126, (length >> 8) as u8, length as u8]),
        length => frame.extend(
            [mask_bit | 127]
                .into_iter()
                .chain((length as u64).to_be_bytes()),
        ),
    }
    let key = if is_masked { MASKING_KEY } else { [0; 4] };
    frame.extend(key.iter().filter(|_| is_masked));
    frame.extend((payload.iter().zip(key.iter().cycle())).map(|(byte, mask)| byte ^ mask));
    frame
}

pub fn build_handshake(target: &str) -> Request {
    (Request::get(target).header("Upgrade", "websocket")).header("Connection", "Upgrade")
}

pub struct Peer {
    pub stream: BufReader<TcpStream>,
    is_client: bool,
}

impl Peer {
    fn new(stream: TcpStream, is_client: bool) -> Self {
        stream.set_nodelay(true).expect("failed to set TCP_NODELAY");
        (stream.set_read_timeout(Some(TEST_TIMEOUT))).expect("failed to set a timeout");
        (stream.set_write_timeout(Some(TEST_TIMEOUT))).expect("failed to set a timeout");
        let stream = BufReader::new(stream);
        Self { stream, is_client }
    }

    /// Reads an HTTP header, and returns its first line.
    fn read_header(&mut self) -> String {
        let lines = (&mut self.stream)
            .lines()
            .map(|line| line.expect("failed to read a header"));
        Vec::from_iter(lines.take_while(|line| !line.is_empty())).remove(0)
    }

    pub fn write_bytes(&mut self, bytes: &[u8]) {
        (self.stream.get_mut().write_all(bytes)).expect("failed to write to the proxy");
    }

    pub fn send_frame(&mut self, first_byte: u8, payload: &[u8]) {
        self.write_bytes(&encode_frame(first_byte, payload, self.is_client));
    }

    /// Returns a frame's first byte and its unmasked payload.
    pub fn read_frame(&mut self) -> (u8, Vec<u8>) {
        let mut read_bytes = |length: usize| {
            let mut bytes = vec![0; length];
            (self.stream.read_exact(&mut bytes)).expect("failed to read a frame");
            bytes
        };
        let header = read_bytes(2);
        let length_field = match header[1] & 0x7F {
            126 => read_bytes(2),
            127 => read_bytes(8),
            length => vec![length],
        };
        let key = if header[1] >= 0x80 {
            read_bytes(4)
        } else {
            vec![0]
        };
        let payload = read_bytes(
            length_field
                .iter()
                .fold(0, |sum, &byte| sum << 8 | usize::from(byte)),
        );
        let unmasked = (payload.iter().zip(key.iter().cycle())).map(|(byte, mask)| byte ^ mask);
        (header[0], unmasked.collect())
    }

    /// Reads up to a Close frame, and returns the number of frames before it and its status code.
    pub fn read_until_close(&mut self) -> (usize, u16) {
        let mut frame_count = 0;
        loop {
            match self.read_frame() {
                (CLOSE, payload) => {
                    return (frame_count, u16::from_be_bytes([payload[0], payload[1]]));
                }
                _ => frame_count += 1,
            }
        }
    }
}

/// A backend whose connections the test drives itself.
pub struct Listener(TcpListener);

impl Listener {
    pub fn bind() -> Self {
        Self(TcpListener::bind("127.0.0.1:0").expect("failed to bind a loopback port"))
    }

    pub fn addr(&self) -> SocketAddr {
        self.0.local_addr().expect("the listener has no address")
    }

    /// Connects through `proxy`, and returns the client's end and the server's.
    pub fn open(&self, proxy: SocketAddr, target: &str) -> (Peer, Peer) {
        self.open_with_early_data(proxy, target, "websocket", [&[], &[]])
    }

    /// Like [`Self::open`], but the server switches to `protocol`, and the client and the server
    /// each send their `early_data` together with their header.
    pub fn open_with_early_data(
        &self,
        proxy: SocketAddr,
        target: &str,
        protocol: &str,
        early_data: [&[u8]; 2],
    ) -> (Peer, Peer) {
        let stream = Connection::open(proxy).stream().get_ref().try_clone();
        let mut client = Peer::new(stream.expect("failed to duplicate a socket"), true);
        client.write_bytes(&[&build_handshake(target).to_bytes(), early_data[0]].concat());
        // On Linux, the receive timeout also bounds `accept`.
        (socket2::SockRef::from(&self.0).set_read_timeout(Some(TEST_TIMEOUT)))
            .expect("failed to set a timeout");
        let mut server = Peer::new(self.0.accept().expect("the proxy did not connect").0, false);
        server.read_header();
        let header = format!("HTTP/1.1 101 Switching Protocols\r\nUpgrade: {protocol}\r\n\r\n");
        server.write_bytes(&[header.as_bytes(), early_data[1]].concat());
        assert!(client.read_header().contains(" 101 "));
        (client, server)
    }
}
