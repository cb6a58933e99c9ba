//! Bandwidth, `stream` sessions and WebSocket messages.

use std::io::Read;
use std::thread;

use testbed::Connection;
use testbed::websocket::{Listener, PROXY_DIRECTIVES, TEXT, encode_frame};

use super::*;

pub const CASES: &[GrowthCase] = &[
    ("bandwidth: transfers of one key", 100, |size| {
        measure_transfers(size, "all", size)
    }),
    ("bandwidth: transfers, each of its own key", 100, |size| {
        measure_transfers(size, "$args", 1)
    }),
    (
        "stream: open sessions, each of its own key",
        150,
        measure_sessions,
    ),
    ("WebSocket: messages of one connection", 100_000, |size| {
        measure_messages(1, size)
    }),
    ("WebSocket: open connections", 80, |size| {
        measure_messages(size, 10)
    }),
];

/// Each transfer takes half a second, because a key's bandwidth grows with `transfers_per_key`.
fn measure_transfers(transfer_count: usize, key: &str, transfers_per_key: usize) -> ResourceCost {
    const FILE_KILOBYTES: usize = 20;
    let bandwidth = 2 * FILE_KILOBYTES * transfers_per_key;
    let (nginx, _) = start_servers(
        &format!("origin_limit_zone {key} zone=z:1m bandwidth={bandwidth}k;"),
        "location / { origin_limit zone=z; root .; }",
    );
    fs::write(nginx.directory().join("file"), [0; FILE_KILOBYTES << 10])
        .expect("failed to write the file");
    let start_transfer = |index| {
        let mut connection = nginx.connect();
        connection.write(&Request::get(format!("/file?{index}")));
        connection
    };
    measure_cost(&nginx, || {
        for mut connection in Vec::from_iter((0..transfer_count).map(start_transfer)) {
            assert_eq!(connection.read().body.len(), FILE_KILOBYTES << 10);
        }
    })
}

fn measure_sessions(session_count: usize) -> ResourceCost {
    let stream = "origin_limit_zone $remote_port zone=attempts:1m quota=9r/h;
        origin_limit_zone all zone=open:64k concurrency=10000;
        origin_limit_zone $remote_port zone=bytes:1m bandwidth=1m;
        server {
            listen @ADDR2@ backlog=4096; proxy_pass @ADDR@;
            origin_limit zone=attempts; origin_limit zone=open; origin_limit zone=bytes;
        }";
    let http = format!(
        "server {{ listen @ADDR@ backlog=4096; return 200; }} {}",
        batch::HTTP_DIRECTIVES
    );
    let nginx = Config::new(http.replace(" reuseport", ""))
        .stream(stream)
        .connections(5000)
        .start();
    let open_session = |_| {
        let mut connection = Connection::open(nginx.addr2());
        assert_eq!(connection.send(&Request::get("/")).status, 200);
        connection
    };
    measure_cost(&nginx, || {
        drop(Vec::from_iter((0..session_count).map(open_session)))
    })
}

fn measure_messages(connection_count: usize, message_count: usize) -> ResourceCost {
    let backend = Listener::bind();
    let proxy = PROXY_DIRECTIVES.replace("@BACKEND@", &backend.addr().to_string());
    let (nginx, _) = start_servers(
        "origin_limit_zone $args zone=z:1m quota=100000000r/h;",
        &format!("location / {{ origin_limit zone=z meter=messages; {proxy} }}"),
    );
    let frames = encode_frame(TEXT, b"hello", true).repeat(message_count);
    measure_cost(&nginx, || {
        let open_socket = |index| backend.open(nginx.addr(), &format!("/?{index}"));
        for (client, server) in &mut Vec::from_iter((0..connection_count).map(open_socket)) {
            thread::scope(|scope| {
                scope.spawn(|| client.write_bytes(&frames));
                (server.stream.read_exact(&mut vec![0; frames.len()]))
                    .expect("failed to read the messages");
            });
        }
    })
}
