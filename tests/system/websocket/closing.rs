//! How a quota, a ban and a malformed frame close a connection.

use std::io::Read;

use testbed::websocket::{PING, build_handshake};

use super::*;

#[track_caller]
fn expect_end_of_stream(peer: &mut Peer) {
    assert_eq!(peer.stream.read(&mut [0]).unwrap(), 0);
}

#[test]
fn close_frame_waits_for_the_end_of_the_server_frame() {
    let backend = Listener::bind();
    let nginx = start_nginx(&backend, "quota=1r/h", "");
    let (payload, next_frame) = (vec![7; 70_000], encode_frame(TEXT, b"too late", false));
    let frame = encode_frame(TEXT, &payload, false);
    for split_index in [1, 2, 5, 10, 1000] {
        let (target, (head, tail)) = (
            format!("/socket?key={split_index}"),
            frame.split_at(split_index),
        );
        let (mut client, mut server) =
            backend.open_with_early_data(nginx.addr(), &target, "websocket", [&[], head]);
        client.write_bytes(&encode_messages(2));
        assert_eq!(server.read_until_close(), (1, 1008));
        server.write_bytes(&[tail, &next_frame].concat());
        assert!(client.read_frame() == (TEXT, payload.clone()));
        assert_eq!(client.read_until_close(), (0, 1008));
        drop(server);
        expect_end_of_stream(&mut client);
    }
    nginx.wait_for_log("closing WebSocket, limiting messages by zone \"api\"");
}

#[test]
fn flooding_client_gets_its_close_frame_from_a_backend_that_never_closes() {
    let backend = Listener::bind();
    let nginx = start_nginx(&backend, "quota=3r/h ban=1h", "");
    let (mut client, mut server) = backend.open(nginx.addr(), "/socket?key=a");
    client.write_bytes(&encode_messages(100_000));
    assert_eq!(server.read_until_close(), (3, 1008));
    expect_end_of_stream(&mut server);
    assert_eq!(client.read_until_close(), (0, 1008));
    assert_eq!(read_counter(&nginx, "automatic_bans", "api"), 1);
}

#[test]
fn ban_closes_a_connection_on_its_next_frame_and_refuses_handshakes() {
    let backend = Listener::bind();
    let nginx = start_nginx(&backend, "rate=1r/h", "");
    let [
        mut sending,
        mut pinging,
        mut receiving,
        mut paused,
        mut other,
    ] = ["a", "a", "a", "a", "b"]
        .map(|key| backend.open(nginx.addr(), &format!("/socket?key={key}")));
    paused.0.write_bytes(&encode_messages(2));
    expect_messages(&mut paused.1, 1);
    call_api(&nginx, "ban", json!({"key": "a", "for": "1h"}));

    sending.0.send_frame(TEXT, b"");
    pinging.0.send_frame(PING, b"");
    receiving.1.send_frame(TEXT, b"");
    for (client, server) in [&mut sending, &mut pinging, &mut receiving, &mut paused] {
        assert_eq!(
            [client.read_until_close(), server.read_until_close()],
            [(0, 1008); 2]
        );
    }
    other.0.write_bytes(&encode_messages(1));
    expect_messages(&mut other.1, 1);
    assert_eq!(nginx.send(&build_handshake("/socket?key=a")).status, 429);
}

#[test]
fn ban_closes_a_connection_with_an_unlimited_plan() {
    let backend = Listener::bind();
    let nginx = start_nginx(&backend, "quota=$arg_plan default=1 window=1h", "");
    let (mut client, mut server) = backend.open(nginx.addr(), "/socket?key=a&plan=unlimited");
    client.write_bytes(&encode_messages(10));
    expect_messages(&mut server, 10);
    call_api(&nginx, "ban", json!({"key": "a", "for": "1h"}));
    client.send_frame(TEXT, b"");
    assert_eq!(client.read_until_close(), (0, 1008));
}

#[test]
fn malformed_frame_closes_only_its_connection() {
    let backend = Listener::bind();
    let nginx = start_nginx(&backend, "quota=1000r/h", "");
    let open = || backend.open(nginx.addr(), "/socket?key=a");
    let (mut healthy_client, mut healthy_server) = open();
    for frame in [
        encode_frame(0x83, b"", true),
        encode_frame(0x80, b"", true),
        encode_frame(TEXT, b"", false),
    ] {
        let (mut client, mut server) = open();
        client.write_bytes(&[encode_messages(2), frame, encode_messages(2)].concat());
        expect_messages(&mut server, 2);
        assert_eq!(client.read_until_close(), (0, 1002));
    }
    let (mut client, mut server) = open();
    server.write_bytes(&[0x83]);
    drop(server);
    client.stream.read_to_end(&mut Vec::new()).unwrap();
    nginx.wait_for_log("the backend sent a malformed frame");

    healthy_client.write_bytes(&encode_messages(2));
    expect_messages(&mut healthy_server, 2);
}
