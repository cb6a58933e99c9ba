use fastrand::Rng;

use super::frame::{FrameError, FrameParser, Scan, Sender};
use super::{CloseStatus, Relay, ServerRead};

const CLOSE_1008: [u8; 4] = [0x88, 2, 0x03, 0xF0];

/// An encoded stream, and the offsets at which its messages and frames start.
#[derive(Default)]
struct Stream {
    bytes: Vec<u8>,
    message_offsets: Vec<usize>,
    frame_offsets: Vec<usize>,
}

impl Stream {
    /// The payloads are random bytes, so they often resemble headers.
    fn generate(rng: &mut Rng, sender: Sender, message_count: usize, lengths: &[usize]) -> Self {
        let mut stream = Self::default();
        for _ in 0..message_count {
            let fragment_count = rng.usize(1..=3);
            for index in 0..fragment_count {
                if rng.bool() {
                    let (first_byte, length) = (rng.u8(0x89..=0x8A), rng.usize(..=125));
                    stream.push_frame(rng, sender, first_byte, length);
                }
                let mut first_byte = if index + 1 == fragment_count { 0x80 } else { 0 };
                if index == 0 {
                    stream.message_offsets.push(stream.bytes.len());
                    first_byte |= rng.u8(1..=2) | rng.u8(..8) << 4;
                }
                let length = lengths[rng.usize(..lengths.len())];
                stream.push_frame(rng, sender, first_byte, length);
            }
        }
        stream
    }

    fn push_frame(&mut self, rng: &mut Rng, sender: Sender, first_byte: u8, length: usize) {
        self.frame_offsets.push(self.bytes.len());
        let (mask_bit, key_length) = if sender == Sender::Client {
            (0x80, 4)
        } else {
            (0, 0)
        };
        let is_oversized_encoding = first_byte & 0x08 == 0 && rng.u8(..8) == 0;
        self.bytes.push(first_byte);
        if length > 65_535 || is_oversized_encoding {
            self.bytes.push(mask_bit | 127);
            self.bytes.extend((length as u64).to_be_bytes());
        } else if length > 125 {
            self.bytes.push(mask_bit | 126);
            self.bytes.extend((length as u16).to_be_bytes());
        } else {
            self.bytes.push(mask_bit | length as u8);
        }
        self.bytes
            .extend((0..key_length + length).map(|_| rng.u8(..)));
    }
}

/// Scans `chunks` in order until the first error, and returns the sum of the scans.
fn scan_chunks<'a>(sender: Sender, chunks: impl IntoIterator<Item = &'a [u8]>) -> Scan {
    let (mut parser, mut total) = (FrameParser::new(sender), Scan::default());
    for chunk in chunks {
        let scan = parser.scan(chunk, u64::MAX);
        total.length += scan.length;
        total.message_count += scan.message_count;
        total.error = scan.error;
        if scan.error.is_some() {
            break;
        }
    }
    total
}

#[test]
fn finds_every_boundary_at_every_split() {
    for (seed, sender) in (0..20).zip([Sender::Client, Sender::Server].into_iter().cycle()) {
        let stream = Stream::generate(&mut Rng::with_seed(seed), sender, 5, &[0, 1, 125, 126, 300]);
        for split_index in 0..stream.bytes.len() {
            let (head, tail) = stream.bytes.split_at(split_index);
            let mut parser = FrameParser::new(sender);
            let head_count = stream
                .message_offsets
                .partition_point(|&offset| offset < split_index);
            assert_eq!(parser.scan(head, u64::MAX).message_count, head_count as u64);

            let mut boundaries = stream.frame_offsets.iter().copied();
            let next_boundary = boundaries.find(|&offset| offset >= split_index);
            let distance = (next_boundary.unwrap_or(stream.bytes.len()) - split_index) as u64;
            assert!((distance.min(1)..=distance).contains(&parser.get_min_remaining_bytes()));

            let expected = Scan {
                length: tail.len(),
                message_count: 5 - head_count as u64,
                error: None,
            };
            assert_eq!(
                parser.scan(tail, u64::MAX),
                expected,
                "seed {seed}, split {split_index}"
            );
        }
    }
}

#[test]
fn stops_before_the_first_message_above_the_maximum() {
    let lengths = [0, 100, 65_535, 65_536];
    let stream = Stream::generate(&mut Rng::with_seed(1), Sender::Client, 20, &lengths);
    for (max_messages, &offset) in (0..).zip(&stream.message_offsets) {
        let scan = FrameParser::new(Sender::Client).scan(&stream.bytes, max_messages);
        assert_eq!((scan.length, scan.message_count), (offset, max_messages));
    }
}

#[test]
fn reports_the_invalid_byte_at_every_split() {
    use FrameError::*;
    let cases: [(Sender, &[u8], FrameError); 9] = [
        (Sender::Client, &[0x83], ReservedOpcode),
        (Sender::Client, &[0x8B], ReservedOpcode),
        (Sender::Client, &[0x09], InvalidControlFrame),
        (Sender::Client, &[0x89, 0xFE], InvalidControlFrame),
        (Sender::Client, &[0x80], InvalidFragmentation),
        (
            Sender::Client,
            &[0x01, 0x80, 1, 2, 3, 4, 0x81],
            InvalidFragmentation,
        ),
        (Sender::Client, &[0x81, 0x00], InvalidMaskBit),
        (Sender::Server, &[0x81, 0x80], InvalidMaskBit),
        (Sender::Client, &[0x82, 0xFF, 0x80], InvalidLength),
    ];
    for (sender, bytes, error) in cases {
        for split_index in 0..=bytes.len() {
            let scan = scan_chunks(sender, [&bytes[..split_index], &bytes[split_index..]]);
            assert_eq!((scan.length, scan.error), (bytes.len() - 1, Some(error)));
        }
    }
}

#[test]
fn accepts_the_maximum_payload_length() {
    let mut parser = FrameParser::new(Sender::Client);
    let header = [[0x82, 0xFF].as_slice(), &i64::MAX.to_be_bytes()].concat();
    assert_eq!(parser.scan(&header, 1).error, None);
    assert_eq!(parser.get_min_remaining_bytes(), i64::MAX as u64 + 4);
}

/// An independent decoder of whole frames. Returns the offset of each message that starts before
/// the first invalid frame, and whether there is such a frame.
fn decode_client_stream(bytes: &[u8]) -> (Vec<usize>, bool) {
    let (mut offset, mut is_fragmented, mut message_offsets) = (0usize, false, Vec::new());
    while let Some(&first_byte) = bytes.get(offset) {
        let (is_final, opcode) = (first_byte >= 0x80, first_byte % 16);
        match (opcode, is_fragmented) {
            (1 | 2, false) => message_offsets.push(offset),
            (0, true) => {}
            (8..=10, _) if is_final => {}
            _ => return (message_offsets, true),
        }
        is_fragmented = if opcode < 8 { !is_final } else { is_fragmented };
        let (field_length, short_length) = match bytes.get(offset + 1) {
            None => break,
            Some(&byte @ 0x80..=0xFD) => (0, usize::from(byte - 0x80)),
            Some(0xFE) if opcode < 8 => (2, 0),
            Some(0xFF) if opcode < 8 && bytes.get(offset + 2) < Some(&0x80) => (8, 0),
            Some(_) => return (message_offsets, true),
        };
        let field = bytes.iter().skip(offset + 2).take(field_length);
        let length = field.fold(short_length, |length, &byte| {
            length * 256 + usize::from(byte)
        });
        offset += 2 + field_length + 4 + length;
    }
    (message_offsets, false)
}

#[test]
fn agrees_with_a_reference_decoder_on_corrupted_streams() {
    let mut invalid_count = 0;
    for seed in 0..3000 {
        let rng = &mut Rng::with_seed(seed);
        let mut stream = Stream::generate(rng, Sender::Client, 3, &[0, 1, 5, 130]);
        for _ in 0..rng.usize(1..3) {
            let offset = stream.frame_offsets[rng.usize(..stream.frame_offsets.len())];
            stream.bytes[offset + rng.usize(..4)] ^= 1 << rng.u8(..8);
        }
        let (message_offsets, is_invalid) = decode_client_stream(&stream.bytes);
        let scan = scan_chunks(Sender::Client, stream.bytes.chunks(rng.usize(1..40)));
        let actual = (scan.message_count as usize, scan.error.is_some());
        assert_eq!(actual, (message_offsets.len(), is_invalid), "seed {seed}");
        assert_eq!(
            scan,
            scan_chunks(Sender::Client, [&*stream.bytes]),
            "seed {seed}"
        );
        invalid_count += usize::from(is_invalid);
    }
    assert!((500..2500).contains(&invalid_count), "{invalid_count}");
}

/// Runs a proxy with random read and write sizes, and returns what the server and the client get.
/// The relay admits `quota` messages, with random pauses, and then closes.
fn run_proxy(rng: &mut Rng, client: &[u8], server: &[u8], mut quota: u64) -> [Vec<u8>; 2] {
    let (mut relay, mut to_server, mut to_client) = (Relay::default(), Vec::new(), Vec::new());
    let (mut received_length, mut sent_length) = (0, 0);
    loop {
        received_length = client.len().min(received_length + rng.usize(..60));
        let mut is_refused = false;
        let admit = |message_count: u64| {
            is_refused = quota == 0 && message_count > 0;
            let admitted_count = rng.u64(..=message_count.min(quota));
            quota -= admitted_count;
            admitted_count
        };
        let unsent_bytes = &client[sent_length..received_length];
        relay.approve_client_bytes(unsent_bytes, admit).unwrap();
        if is_refused {
            relay.close(CloseStatus::PolicyViolation);
        }
        let length = rng.usize(..=relay.approved_length());
        to_server.extend(&unsent_bytes[..length]);
        relay.record_sent_bytes(length);
        sent_length += length;
        to_server.extend(relay.take_close_frame_for_server().into_iter().flatten());

        let mut buffer = vec![0; rng.usize(1..8)];
        match relay.plan_server_read(&mut buffer) {
            ServerRead::Forward(max_length) => {
                let bytes = &server[to_client.len()..];
                let bytes = &bytes[..rng.usize(..=max_length).min(bytes.len())];
                relay.scan_server_bytes(bytes).unwrap();
                to_client.extend(bytes);
            }
            ServerRead::Injected(length) => to_client.extend(&buffer[..length]),
            ServerRead::EndOfStream => return [to_server, to_client],
        }
    }
}

#[test]
fn forwards_exactly_the_quota_and_closes_between_server_frames() {
    for seed in 0..300 {
        let rng = &mut Rng::with_seed(seed);
        let client = Stream::generate(rng, Sender::Client, 6, &[0, 20, 130]);
        let server = Stream::generate(rng, Sender::Server, 6, &[0, 20, 130]);
        let quota = rng.usize(..6);
        let [to_server, to_client] = run_proxy(rng, &client.bytes, &server.bytes, quota as u64);

        let admitted_bytes = &client.bytes[..client.message_offsets[quota]];
        let masked_close = [0x88, 0x82, 0, 0, 0, 0, 0x03, 0xF0];
        assert_eq!(
            to_server,
            [admitted_bytes, &masked_close].concat(),
            "seed {seed}"
        );
        let forwarded = to_client.strip_suffix(&CLOSE_1008).unwrap();
        assert!(server.bytes.starts_with(forwarded), "seed {seed}");
        let length = forwarded.len();
        assert!(server.frame_offsets.contains(&length) || length == server.bytes.len());
    }
}

#[test]
fn sends_no_second_close_frame_in_either_direction() {
    let mut relay = Relay::default();
    relay
        .approve_client_bytes(&[0x88, 0x80, 1, 2, 3, 4], |count| count)
        .unwrap();
    relay.record_sent_bytes(6);
    relay.scan_server_bytes(&[0x88, 0]).unwrap();
    relay.close(CloseStatus::PolicyViolation);
    assert_eq!(relay.take_close_frame_for_server(), None);
    assert_eq!(relay.plan_server_read(&mut [0; 8]), ServerRead::EndOfStream);
}

#[test]
fn injects_nothing_after_a_malformed_server_frame() {
    let mut relay = Relay::default();
    assert_eq!(
        relay.scan_server_bytes(&[0x81, 0, 0x83]),
        Err(FrameError::ReservedOpcode)
    );
    assert_eq!(relay.plan_server_read(&mut [0; 8]), ServerRead::EndOfStream);
}
