//! Limits on UDP sessions.

use std::net::UdpSocket;
use std::time::Duration;

use testbed::TEST_TIMEOUT;
use testbed::redis::{Proxy, Redis};

use super::*;

fn bind_socket() -> UdpSocket {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    socket
}

fn receive_datagram(socket: &UdpSocket) -> (Vec<u8>, SocketAddr) {
    let mut buffer = [0; 2048];
    let (length, sender) = socket.recv_from(&mut buffer).unwrap();
    (buffer[..length].to_vec(), sender)
}

/// The UDP port on 127.0.0.1 is the lock of the port's reservation.
fn get_udp_address(nginx: &Nginx) -> SocketAddr {
    SocketAddr::from(([127, 0, 0, 2], nginx.addr().port()))
}

fn start_proxy(declarations: &str, directives: &str, backend: &UdpSocket) -> Nginx {
    let server = format!("listen 127.0.0.2:@PORT@ udp; proxy_pass @BACKEND@; {directives}");
    let config = build_custom_config(declarations, &server);
    config.set("BACKEND", backend.local_addr().unwrap()).start()
}

#[testbed::requires(stream)]
#[test]
fn limits_count_sessions_and_not_datagrams() {
    for limit in ["quota=1r/h", "concurrency=1"] {
        let (backend, admitted, refused) = (bind_socket(), bind_socket(), bind_socket());
        let zone = format!("origin_limit_zone $remote_addr zone=api:1m {limit};");
        let nginx = start_proxy(&zone, "origin_limit zone=api;", &backend);
        for (socket, text) in [(&admitted, "1"), (&refused, "2"), (&admitted, "3")] {
            socket
                .send_to(text.as_bytes(), get_udp_address(&nginx))
                .unwrap();
        }
        assert_eq!(receive_datagram(&backend).0, b"1");
        let (datagram, sender) = receive_datagram(&backend);
        assert_eq!(datagram, b"3");
        backend.send_to(b"reply", sender).unwrap();
        assert_eq!(receive_datagram(&admitted).0, b"reply");
        assert_eq!(wait_for_access_log(&nginx, 1), ["503 REJECTED api"]);
    }
}

/// Starts a proxy whose two tiers each wait for Redis, and sends it the datagrams 0 to 5 at once.
fn send_during_redis_calls(directives: &str, check: impl FnOnce(&Nginx, &UdpSocket, &UdpSocket)) {
    let (redis, backend, client) = (Redis::start(), bind_socket(), bind_socket());
    let proxy = Proxy::start(redis.addr());
    proxy.set_round_trip_time(Duration::from_millis(30));
    let declarations = format!(
        "origin_limit_redis main {} timeout=10s;
         origin_limit_zone $remote_addr zone=edge:1m quota=100r/h redis=main slack=0;
         origin_limit_zone $remote_addr zone=api:1m quota=4r/h redis=main tier=origin;
         origin_limit zone=edge; origin_limit zone=api;",
        proxy.url()
    );
    let nginx = start_proxy(&declarations, directives, &backend);
    for index in 0..6 {
        client.send_to(&[index], get_udp_address(&nginx)).unwrap();
    }
    check(&nginx, &backend, &client);
}

#[testbed::requires(stream)]
#[test]
fn suspended_session_loses_no_datagram() {
    send_during_redis_calls("", |_, backend, _| {
        let datagrams = [(); 6].map(|()| receive_datagram(backend));
        assert!(
            (0..)
                .zip(&datagrams)
                .all(|(index, datagram)| *datagram == (vec![index], datagrams[0].1))
        );
    });
}

#[testbed::requires(stream)]
#[test]
fn queued_datagrams_start_their_own_sessions_with_proxy_requests() {
    send_during_redis_calls(
        "proxy_requests 1; proxy_responses 1;",
        |nginx, backend, client| {
            let mut replies = [(); 4].map(|()| {
                let (datagram, sender) = receive_datagram(backend);
                backend.send_to(&datagram, sender).unwrap();
                receive_datagram(client).0[0]
            });
            replies.sort();
            assert_eq!(replies, [0, 1, 2, 3]);
            let log = wait_for_access_log(nginx, 6);
            assert_eq!(
                log.iter().filter(|line| line.starts_with("503")).count(),
                2,
                "{log:?}"
            );
        },
    );
}
