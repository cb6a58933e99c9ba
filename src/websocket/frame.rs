//! Finds the frame and message boundaries in one direction of a connection.

const FIN_BIT: u8 = 0x80;
pub const MASK_BIT: u8 = 0x80;
pub const MASKING_KEY_LENGTH: u8 = 4;
const MAX_CONTROL_PAYLOAD_LENGTH: u8 = 125;
/// In bytes. Two cache lines cover the longest frame of the fast path.
const PREFETCH_DISTANCES: [usize; 2] = [512, 576];

const CONTINUATION: u8 = 0x0;
const TEXT: u8 = 0x1;
const BINARY: u8 = 0x2;
const CLOSE: u8 = 0x8;
const PING: u8 = 0x9;
const PONG: u8 = 0xA;

/// The first byte of a Close frame.
pub const CLOSE_FRAME_START: u8 = FIN_BIT | CLOSE;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sender {
    Client,
    Server,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error("its opcode is reserved")]
    ReservedOpcode,
    #[error("it is a control frame that is fragmented or longer than 125 bytes")]
    InvalidControlFrame,
    #[error("it continues no message, or starts one inside a fragmented message")]
    InvalidFragmentation,
    #[error("its mask bit is wrong for its sender")]
    InvalidMaskBit,
    #[error("its payload length has the most significant bit set")]
    InvalidLength,
}

/// The part of a frame that the next byte belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Position {
    Opcode,
    Length {
        is_control_frame: bool,
    },
    ExtendedLength {
        remaining_bytes: u8,
        value: u64,
    },
    /// The masking key and the payload.
    Body {
        remaining_bytes: u64,
    },
}

/// The result of [`FrameParser::scan`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Scan {
    /// The number of bytes consumed.
    pub length: usize,
    /// The number of data messages that start in those bytes.
    pub message_count: u64,
    /// Set if the byte at index `length` is invalid.
    pub error: Option<FrameError>,
}

/// The reserved bits are ignored, because extensions such as compression define them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameParser {
    sender: Sender,
    position: Position,
    is_in_fragmented_message: bool,
    has_seen_close: bool,
}

impl FrameParser {
    pub fn new(sender: Sender) -> Self {
        Self {
            sender,
            position: Position::Opcode,
            is_in_fragmented_message: false,
            has_seen_close: false,
        }
    }

    /// Consumes `bytes` up to the first invalid byte, or up to the first byte of message number
    /// `max_messages + 1`. The next call continues there.
    pub fn scan(&mut self, bytes: &[u8], max_messages: u64) -> Scan {
        let mut scan = Scan::default();
        loop {
            if self.position == Position::Opcode && !self.is_in_fragmented_message {
                self.skip_short_messages(bytes, max_messages, &mut scan);
            }
            let Some(&byte) = bytes.get(scan.length) else {
                break;
            };
            let result = match self.position {
                Position::Body { remaining_bytes } => {
                    let length = remaining_bytes.min((bytes.len() - scan.length) as u64);
                    self.position = locate_body(remaining_bytes - length);
                    scan.length += length as usize;
                    continue;
                }
                Position::Opcode => {
                    let starts_message =
                        matches!(byte & 0x0F, TEXT | BINARY) && !self.is_in_fragmented_message;
                    if starts_message && scan.message_count == max_messages {
                        break;
                    }
                    scan.message_count += u64::from(starts_message);
                    self.parse_opcode(byte)
                }
                Position::Length { is_control_frame } => self.parse_length(byte, is_control_frame),
                Position::ExtendedLength {
                    remaining_bytes,
                    value,
                } => match (remaining_bytes, value << 8 | u64::from(byte)) {
                    (8, 0x80..) => Err(FrameError::InvalidLength),
                    (1, payload_length) => Ok(self.start_body(payload_length)),
                    (_, value) => Ok(Position::ExtendedLength {
                        remaining_bytes: remaining_bytes - 1,
                        value,
                    }),
                },
            };
            match result {
                Ok(position) => (self.position, scan.length) = (position, scan.length + 1),
                Err(error) => {
                    scan.error = Some(error);
                    break;
                }
            }
        }
        scan
    }

    /// The fast path of [`Self::scan`] between messages. It consumes unfragmented messages whose
    /// length fits in the second byte, and leaves every other frame to the state machine.
    #[inline]
    fn skip_short_messages(&mut self, bytes: &[u8], max_messages: u64, scan: &mut Scan) {
        let (mask_bit, header_length) = match self.sender {
            Sender::Client => (MASK_BIT, 2 + usize::from(MASKING_KEY_LENGTH)),
            Sender::Server => (0, 2),
        };
        let (mut index, mut message_count) = (scan.length, scan.message_count);
        while let Some(&[first_byte, second_byte, ..]) = bytes.get(index..)
            && matches!((first_byte ^ FIN_BIT) & (FIN_BIT | 0x0F), TEXT | BINARY)
            && let payload_length @ ..=MAX_CONTROL_PAYLOAD_LENGTH = second_byte ^ mask_bit
            && message_count < max_messages
        {
            // Each header's address depends on the previous header, which defeats the CPU's prefetcher.
            for distance in PREFETCH_DISTANCES {
                branches::prefetch_read_data::<_, 0>(bytes.as_ptr().wrapping_add(index + distance));
            }
            index += header_length + usize::from(payload_length);
            message_count += 1;
        }
        (scan.length, scan.message_count) = (index.min(bytes.len()), message_count);
        self.position = locate_body((index - scan.length) as u64);
    }

    /// Returns a number of bytes that all belong to the current frame, or 0 between frames.
    pub fn get_min_remaining_bytes(&self) -> u64 {
        match self.position {
            Position::Opcode => 0,
            Position::Length { .. } => 1,
            Position::ExtendedLength {
                remaining_bytes, ..
            } => remaining_bytes.into(),
            Position::Body { remaining_bytes } => remaining_bytes,
        }
    }

    /// Whether the first byte of a Close frame has been consumed.
    pub fn has_seen_close(&self) -> bool {
        self.has_seen_close
    }

    #[inline]
    fn parse_opcode(&mut self, byte: u8) -> Result<Position, FrameError> {
        let (opcode, is_final) = (byte & 0x0F, byte & FIN_BIT != 0);
        match opcode {
            CONTINUATION | TEXT | BINARY => {
                if (opcode == CONTINUATION) != self.is_in_fragmented_message {
                    return Err(FrameError::InvalidFragmentation);
                }
                self.is_in_fragmented_message = !is_final;
            }
            CLOSE | PING | PONG if is_final => self.has_seen_close |= opcode == CLOSE,
            CLOSE | PING | PONG => return Err(FrameError::InvalidControlFrame),
            _ => return Err(FrameError::ReservedOpcode),
        }
        let is_control_frame = opcode >= CLOSE;
        Ok(Position::Length { is_control_frame })
    }

    #[inline]
    fn parse_length(&self, byte: u8, is_control_frame: bool) -> Result<Position, FrameError> {
        if (byte & MASK_BIT != 0) != (self.sender == Sender::Client) {
            return Err(FrameError::InvalidMaskBit);
        }
        match byte & !MASK_BIT {
            length @ ..=MAX_CONTROL_PAYLOAD_LENGTH => Ok(self.start_body(length.into())),
            _ if is_control_frame => Err(FrameError::InvalidControlFrame),
            length_code => Ok(Position::ExtendedLength {
                remaining_bytes: if length_code == 126 { 2 } else { 8 },
                value: 0,
            }),
        }
    }

    #[inline]
    fn start_body(&self, payload_length: u64) -> Position {
        locate_body(match self.sender {
            Sender::Client => payload_length + u64::from(MASKING_KEY_LENGTH),
            Sender::Server => payload_length,
        })
    }
}

#[inline]
fn locate_body(remaining_bytes: u64) -> Position {
    match remaining_bytes {
        0 => Position::Opcode,
        _ => Position::Body { remaining_bytes },
    }
}
