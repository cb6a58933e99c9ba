//! A mock language model server for the APIs of OpenAI, Anthropic, Gemini and Ollama.
//!
//! Request headers control each response:
//!
//! | Header | Meaning |
//! | --- | --- |
//! | `X-Input-Tokens`, `X-Output-Tokens` | the usage; 100 and 20 by default |
//! | `X-Token` | the text of each output token; `word` by default |
//! | `X-Status` | responds with this status and no usage |
//! | `X-Pause-After` | waits for [`ModelServer::latch`] after this many tokens |
//! | `X-Interval-Us` | the delay after each token |
//! | `X-Chunk-Size` | splits each event into HTTP chunks of this size |

mod formats;

use std::io::{self, BufReader, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use serde_json::Value;

pub use formats::{Generation, build_generation};

use crate::message::{read_body, read_head};
use crate::{Latch, ReceivedRequest};

#[derive(Default)]
struct State {
    last_request: Mutex<Option<ReceivedRequest>>,
    request_count: AtomicUsize,
    aborted_count: AtomicUsize,
    is_stopped: AtomicBool,
    latch: Latch,
}

/// Stops accepting connections when dropped.
pub struct ModelServer {
    addr: SocketAddr,
    state: Arc<State>,
}

impl ModelServer {
    pub fn start() -> Self {
        let listener =
            TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("failed to bind a loopback port");
        let (addr, state) = (listener.local_addr().unwrap(), Arc::<State>::default());
        let listener_state = state.clone();
        thread::spawn(move || {
            let is_running = |_: &TcpStream| !listener_state.is_stopped.load(Relaxed);
            for stream in listener.incoming().flatten().take_while(is_running) {
                let state = listener_state.clone();
                thread::spawn(move || serve_connection(stream, &state));
            }
        });
        Self { addr, state }
    }

    pub fn addr(&self) -> SocketAddr {
        self.addr
    }

    pub fn latch(&self) -> &Latch {
        &self.state.latch
    }

    pub fn get_last_request(&self) -> ReceivedRequest {
        let last_request = self.state.last_request.lock().unwrap().clone();
        last_request.expect("the server has received no request")
    }

    pub fn get_request_count(&self) -> usize {
        self.state.request_count.load(Relaxed)
    }

    /// Returns the number of responses whose connection was closed before their end.
    pub fn get_aborted_count(&self) -> usize {
        self.state.aborted_count.load(Relaxed)
    }
}

impl Drop for ModelServer {
    fn drop(&mut self) {
        self.state.is_stopped.store(true, Relaxed);
        self.state.latch.open();
        // Unblocks `accept`.
        let _ = TcpStream::connect(self.addr);
    }
}

fn serve_connection(stream: TcpStream, state: &State) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut stream = BufReader::new(stream);
    loop {
        let (start_line, headers) = read_head(&mut stream)?;
        let request = ReceivedRequest {
            body: read_body(&mut stream, &headers)?.unwrap_or_default(),
            method: start_line[0].clone(),
            target: start_line[1].clone(),
            headers,
        };
        *state.last_request.lock().unwrap() = Some(request.clone());
        state.request_count.fetch_add(1, Relaxed);
        write_response(stream.get_mut(), &request, state)
            .inspect_err(|_| _ = state.aborted_count.fetch_add(1, Relaxed))?;
    }
}

fn write_response(
    stream: &mut TcpStream,
    request: &ReceivedRequest,
    state: &State,
) -> io::Result<()> {
    let get_number = |name| (request.headers.get(name)).map(|text| text.parse::<u64>().unwrap());
    let output_tokens = get_number("X-Output-Tokens").unwrap_or(20);
    let usage = (get_number("X-Input-Tokens").unwrap_or(100), output_tokens);
    let path = request.target.split('?').next().unwrap();
    let body: Value = serde_json::from_slice(&request.body).unwrap_or_default();
    let token = request.headers.get("X-Token").unwrap_or("word");
    let generation =
        build_generation(path, &body, usage, token).filter(|_| get_number("X-Status").is_none());
    let is_ollama = path.ends_with("/api/chat");
    let is_stream = body["stream"]
        .as_bool()
        .unwrap_or(is_ollama || path.contains(":stream"));

    let generation = match generation {
        Some(generation) if is_stream => generation,
        generation => {
            if get_number("X-Pause-After").is_some() {
                state.latch.wait();
            }
            let body =
                generation.map_or("{}".to_owned(), |generation| generation.object.to_string());
            let (status, length) = (get_number("X-Status").unwrap_or(200), body.len());
            let head = format!(
                "HTTP/1.1 {status} \r\nContent-Type: application/json\r\nContent-Length: {length}\r\n\
                 X-RateLimit-Limit-Tokens: 1\r\n\r\n"
            );
            return stream.write_all((head + &body).as_bytes());
        }
    };
    let content_type = if is_ollama {
        "application/x-ndjson"
    } else {
        "text/event-stream"
    };
    let head = format!(
        "HTTP/1.1 200 OK\r\nContent-Type: {content_type}\r\nTransfer-Encoding: chunked\r\n\r\n"
    );
    stream.write_all(head.as_bytes())?;
    let chunk_size = get_number("X-Chunk-Size").map_or(usize::MAX, |size| size as usize);
    let encode_chunks = |text: &str| {
        let encode =
            |chunk: &[u8]| [format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat();
        Vec::from_iter(text.as_bytes().chunks(chunk_size).flat_map(encode))
    };
    stream.write_all(&encode_chunks(&generation.first_events))?;
    let token_chunks = encode_chunks(&generation.token_event);
    let (pause_after, interval) = (get_number("X-Pause-After"), get_number("X-Interval-Us"));
    for token_count in 1..=output_tokens {
        stream.write_all(&token_chunks)?;
        if pause_after == Some(token_count) {
            state.latch.wait();
        }
        if let Some(microseconds) = interval {
            thread::sleep(Duration::from_micros(microseconds));
        }
    }
    stream.write_all(&[&encode_chunks(&generation.last_events), &b"0\r\n\r\n"[..]].concat())
}
