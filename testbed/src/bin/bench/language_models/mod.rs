//! The cost and the accuracy of `meter=`.

mod budget;
mod cpu;
mod litellm;
mod memory;

use std::io::{BufRead, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};

use serde_json::{Value, json};
use testbed::model_server::{Generation, build_generation};
use testbed::{Config, Connection, Nginx, Request};

const CHAT_PATH: &str = "/v1/chat/completions";
/// Each is a location of [`build_config`], and the first segment of its paths.
const VARIANTS: [&str; 3] = ["plain", "meter", "lua"];

pub fn run_language_model_benchmarks() {
    println!("## Language models\n");
    let request_microseconds = cpu::print_cpu_times();
    memory::print_stream_memory();
    budget::print_budget_accuracy();
    litellm::print_throughput(request_microseconds);
}

fn build_config(backend: SocketAddr) -> Config {
    Config::new(format!(
        "origin_limit_key $client bearer;
         origin_limit_price large-* input=3 output=15;
         origin_limit_zone $client zone=tokens:1m quota=1000000000000 period=month tier=origin;
         upstream model {{ server {backend}; keepalive 4; keepalive_requests 1000000; }}
         server {{
             listen @ADDR@; keepalive_requests 1000000;
             proxy_http_version 1.1; proxy_set_header Connection ''; proxy_buffering off;
             location /plain/ {{ proxy_pass http://model; }}
             location /meter/ {{ proxy_pass http://model; origin_limit zone=tokens meter=tokens cutoff; }}
             location /lua/   {{ proxy_pass http://model; {} }}
         }}",
        include_str!("lua_recipe.conf")
    ))
    .on_system_nginx()
}

fn build_body(prompt: &str, is_stream: bool) -> Value {
    let messages = json!([{"role": "user", "content": prompt}]);
    json!({"model": "large-1", "stream": is_stream, "messages": messages})
}

fn build_request(path: &str, body: &Value) -> Request {
    Request::post(path, body.to_string())
        .header("Authorization", "Bearer sk-benchmark")
        .header("Content-Type", "application/json")
}

/// Returns a chat completion whose stream includes its usage.
fn build_chat(output_tokens: u64, token: &str) -> Generation {
    let request = json!({"model": "large-1", "stream_options": {"include_usage": true}});
    build_generation(CHAT_PATH, &request, (100, output_tokens), token).unwrap()
}

fn bind_backend() -> TcpListener {
    TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("failed to bind a loopback port")
}

/// Both ends of one stream through nginx, so that one thread can pace its events.
struct Stream {
    client: Connection,
    backend: TcpStream,
}

impl Stream {
    fn open(nginx: &Nginx, listener: &TcpListener, variant: &str) -> Self {
        let mut client = nginx.connect();
        client.write(&build_request(
            &format!("/{variant}{CHAT_PATH}"),
            &build_body("Hello", true),
        ));
        let (mut backend, _) = listener
            .accept()
            .expect("failed to accept nginx's connection");
        backend.set_nodelay(true).unwrap();
        assert!(backend.read(&mut [0; 4096]).unwrap() > 0);
        let head = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\
                    Transfer-Encoding: chunked\r\n\r\n";
        backend.write_all(head.as_bytes()).unwrap();
        let mut stream = Self { client, backend };
        stream.read_until_line("\r\n", 1);
        stream
    }

    /// Sends `events` in one write, and reads them as the client.
    fn forward_events(&mut self, events: &[String]) {
        let encode_chunk = |event: &String| format!("{:x}\r\n{event}\r\n", event.len());
        let chunks = String::from_iter(events.iter().map(encode_chunk));
        self.backend.write_all(chunks.as_bytes()).unwrap();
        self.read_until_line("\n", events.len());
    }

    fn finish(mut self, last_events: &str) {
        let chunks = format!("{:x}\r\n{last_events}\r\n0\r\n\r\n", last_events.len());
        self.backend.write_all(chunks.as_bytes()).unwrap();
        self.read_until_line("0\r\n", 1);
    }

    fn read_until_line(&mut self, expected: &str, count: usize) {
        let lines = self.client.stream().split(b'\n').map(Result::unwrap);
        let matches = lines.filter(|line| line == expected.trim_end_matches('\n').as_bytes());
        assert_eq!(matches.take(count).count(), count);
    }
}
