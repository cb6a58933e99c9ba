//! TCP and UDP sessions.

use std::io::{Read, Write};
use std::net::{TcpListener, UdpSocket};
use std::thread;
use std::time::Instant;

use testbed::{Config, Nginx, Port, TEST_TIMEOUT, run_concurrently};

use super::assert_within_bandwidth;

fn start_proxy(listen: &str, direction: &str, backend: std::net::SocketAddr) -> Nginx {
    let stream = format!(
        "origin_limit_zone $origin_limit_addr zone=bytes:64k bandwidth=100k;
         server {{ listen {listen}; origin_limit zone=bytes direction={direction}; proxy_pass {backend}; }}"
    );
    Config::new("server { listen @ADDR2@; }")
        .stream(&stream)
        .start()
}

#[testbed::requires(stream)]
#[test]
fn tcp_sessions_share_a_bandwidth_in_each_direction() {
    for direction in ["download", "upload"] {
        let port = Port::reserve();
        let listener = TcpListener::bind(port.addr()).unwrap();
        let nginx = start_proxy("@ADDR@", direction, port.addr());
        let (message, start) = (
            Vec::from_iter((0..20_000).map(|index| index as u8)),
            Instant::now(),
        );
        run_concurrently(3, |_| {
            let (mut client, mut echo) = (nginx.connect(), vec![0; message.len()]);
            client.stream().get_mut().write_all(&message).unwrap();
            let backend = listener.accept().unwrap().0;
            let mut input = (&backend).take(message.len() as u64);
            std::io::copy(&mut input, &mut &backend).unwrap();
            client.stream().read_exact(&mut echo).unwrap();
            assert!(echo == message);
        });
        assert_within_bandwidth(60_000, 100 << 10, start, direction);
    }
}

/// Returns a proxy, a client that is connected to it, and its backend.
fn start_udp_proxy(direction: &str) -> (Nginx, UdpSocket, UdpSocket) {
    let [client, backend] = [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
    let nginx = start_proxy(
        "127.0.0.2:@PORT@ udp",
        direction,
        backend.local_addr().unwrap(),
    );
    client.connect(("127.0.0.2", nginx.addr().port())).unwrap();
    for socket in [&client, &backend] {
        socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    }
    (nginx, client, backend)
}

#[testbed::requires(stream)]
#[test]
fn udp_responses_are_delayed_but_not_split_or_lost() {
    let (_nginx, client, backend) = start_udp_proxy("download");
    client.send(b"query").unwrap();
    let (session_address, start) = (backend.recv_from(&mut [0; 16]).unwrap().1, Instant::now());
    for index in 0..12 {
        backend.send_to(&[index; 4000], session_address).unwrap();
    }
    for index in 0..12 {
        let mut datagram = [0; 8000];
        let length = client.recv(&mut datagram).unwrap();
        assert!(datagram[..length] == [index; 4000]);
    }
    assert_within_bandwidth(48_000, 100 << 10, start, "responses");
}

#[testbed::requires(stream)]
#[test]
fn udp_requests_over_the_bandwidth_are_discarded() {
    let ((_nginx, client, backend), start) = (start_udp_proxy("upload"), Instant::now());
    thread::scope(|scope| {
        let receiver = scope.spawn(|| {
            (0..80).for_each(|_| assert_eq!(backend.recv(&mut [0; 2000]).unwrap(), 1000));
        });
        while !receiver.is_finished() {
            client.send(&[0; 1000]).unwrap();
            thread::sleep(std::time::Duration::from_millis(1));
        }
    });
    // A session may overdraw its key by 100 ms.
    assert_within_bandwidth(80_000 - (10 << 10), 100 << 10, start, "requests");
}
