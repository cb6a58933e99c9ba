//! Decides which bytes a proxy forwards in each direction, and how it closes the connection.
//!
//! For the client's bytes, call [`Relay::approve_client_bytes`], send the approved prefix, and
//! report the result to [`Relay::record_sent_bytes`]. For the server's bytes, act on
//! [`Relay::plan_server_read`], and pass what was read to [`Relay::scan_server_bytes`].

use super::frame::{
    CLOSE_FRAME_START, FrameError, FrameParser, MASK_BIT, MASKING_KEY_LENGTH, Sender,
};

/// The status codes of RFC 6455, section 7.4.1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CloseStatus {
    ProtocolError = 1002,
    PolicyViolation = 1008,
}

const SERVER_CLOSE_FRAME_LENGTH: usize = 4;
const CLIENT_CLOSE_FRAME_LENGTH: usize = SERVER_CLOSE_FRAME_LENGTH + MASKING_KEY_LENGTH as usize;

/// The proxy's action for its next read from the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServerRead {
    /// Reads at most this many bytes.
    Forward(usize),
    /// The relay has written this many bytes of its Close frame to the buffer.
    Injected(usize),
    EndOfStream,
}

pub struct Relay {
    /// Its position is `approved_length` bytes after the last byte that was sent to the server.
    client_parser: FrameParser,
    approved_length: usize,
    /// `None` after a malformed frame from the server, when its frame boundaries are unknown.
    server_parser: Option<FrameParser>,
    close_status: Option<CloseStatus>,
    injected_length: usize,
}

impl Default for Relay {
    fn default() -> Self {
        Self {
            client_parser: FrameParser::new(Sender::Client),
            approved_length: 0,
            server_parser: Some(FrameParser::new(Sender::Server)),
            close_status: None,
            injected_length: 0,
        }
    }
}

impl Relay {
    /// Extends the approved prefix of `unsent_bytes`, the client's bytes that the server has not
    /// got yet. `admit` takes the number of messages that start after that prefix, and returns how
    /// many of them may be sent. An error closes the relay.
    pub fn approve_client_bytes(
        &mut self,
        unsent_bytes: &[u8],
        admit: impl FnOnce(u64) -> u64,
    ) -> Result<(), FrameError> {
        if self.is_closing() {
            return Ok(());
        }
        let new_bytes = &unsent_bytes[self.approved_length..];
        let mut parser = self.client_parser;
        let mut scan = parser.scan(new_bytes, u64::MAX);
        let admitted_count = admit(scan.message_count);
        if admitted_count < scan.message_count {
            parser = self.client_parser;
            scan = parser.scan(new_bytes, admitted_count);
        }
        self.client_parser = parser;
        self.approved_length += scan.length;
        self.close_on_error(scan.error)
    }

    /// The length of the prefix of the unsent bytes that may be sent.
    pub fn approved_length(&self) -> usize {
        self.approved_length
    }

    pub fn record_sent_bytes(&mut self, length: usize) {
        self.approved_length -= length;
    }

    /// Stops approving the client's bytes, and ends the server's stream after its current frame.
    /// Only the first call has an effect.
    pub fn close(&mut self, status: CloseStatus) {
        self.close_status.get_or_insert(status);
    }

    pub fn is_closing(&self) -> bool {
        self.close_status.is_some()
    }

    /// Returns the Close frame for the server, once all approved bytes are sent. Returns `None` if
    /// the client's stream is inside a frame, or has a Close frame already.
    pub fn take_close_frame_for_server(&mut self) -> Option<[u8; CLIENT_CLOSE_FRAME_LENGTH]> {
        let [high, low] = (self.close_status? as u16).to_be_bytes();
        let parser = &mut self.client_parser;
        if self.approved_length > 0
            || parser.get_min_remaining_bytes() > 0
            || parser.has_seen_close()
        {
            return None;
        }
        // Masking hides client-chosen bytes from intermediaries. These are constant, so the key is 0.
        let frame = [CLOSE_FRAME_START, MASK_BIT | 2, 0, 0, 0, 0, high, low];
        parser.scan(&frame, 0);
        Some(frame)
    }

    /// `buffer` is the free space for the client, and is not empty.
    #[inline]
    pub fn plan_server_read(&mut self, buffer: &mut [u8]) -> ServerRead {
        // An approved message has been charged, so the server gets it before the connection ends.
        let Some(status) = self.close_status.filter(|_| self.approved_length == 0) else {
            return ServerRead::Forward(buffer.len());
        };
        let Some(parser) = &self.server_parser else {
            return ServerRead::EndOfStream;
        };
        if let remaining_bytes @ 1.. = parser.get_min_remaining_bytes() {
            return ServerRead::Forward(remaining_bytes.min(buffer.len() as u64) as usize);
        }
        if parser.has_seen_close() || self.injected_length == SERVER_CLOSE_FRAME_LENGTH {
            return ServerRead::EndOfStream;
        }
        let [high, low] = (status as u16).to_be_bytes();
        let frame_suffix = &[CLOSE_FRAME_START, 2, high, low][self.injected_length..];
        let length = frame_suffix.len().min(buffer.len());
        buffer[..length].copy_from_slice(&frame_suffix[..length]);
        self.injected_length += length;
        ServerRead::Injected(length)
    }

    /// Tracks the frame boundaries in `bytes`, which the client gets. An error closes the relay.
    pub fn scan_server_bytes(&mut self, bytes: &[u8]) -> Result<(), FrameError> {
        let error =
            (self.server_parser.as_mut()).and_then(|parser| parser.scan(bytes, u64::MAX).error);
        self.server_parser.take_if(|_| error.is_some());
        self.close_on_error(error)
    }

    fn close_on_error(&mut self, error: Option<FrameError>) -> Result<(), FrameError> {
        error.map_or(Ok(()), |error| {
            self.close(CloseStatus::ProtocolError);
            Err(error)
        })
    }
}
