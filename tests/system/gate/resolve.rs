//! `server ... resolve`, whose addresses can change while a request waits.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

use testbed::{Backend, Request, TEST_TIMEOUT, wait_until};

use super::{SINGLE_SLOT_GATE, build_gate_config, enqueue_request, get_outcome, send_held_request};

/// A DNS server that returns NXDOMAIN until `is_resolvable` is set, and then 127.0.0.1 for every
/// name.
#[derive(Default)]
struct MockDnsServer {
    is_resolvable: AtomicBool,
    answer_count: AtomicU32,
}

impl MockDnsServer {
    fn start_thread(self: Arc<Self>) -> SocketAddr {
        let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        let addr = socket.local_addr().unwrap();
        std::thread::spawn(move || {
            let mut query = [0; 512];
            while let Ok((length, client_addr)) = socket.recv_from(&mut query) {
                socket
                    .send_to(&self.build_response(&query[..length]), client_addr)
                    .unwrap();
            }
        });
        addr
    }

    fn build_response(&self, query: &[u8]) -> Vec<u8> {
        const NXDOMAIN_FLAGS: [u8; 2] = [0x81, 0x83];
        const SINGLE_ANSWER_HEADER: [u8; 6] = [0x81, 0x80, 0, 1, 0, 1];
        // Name pointer, type A, class IN, TTL of 1 s, and a 4-byte address.
        const A_RECORD: [u8; 16] = [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 1, 0, 4, 127, 0, 0, 1];
        if !self.is_resolvable.load(SeqCst) {
            return [&query[..2], &NXDOMAIN_FLAGS, &query[4..]].concat();
        }
        self.answer_count.fetch_add(1, SeqCst);
        [&query[..2], &SINGLE_ANSWER_HEADER, &query[8..], &A_RECORD].concat()
    }
}

#[testbed::requires(upstream_resolve)]
#[test]
fn selects_server_for_waiter_after_dns_change() {
    let ((backend, latch), dns_server) = (
        Backend::start_blocking(),
        Arc::new(MockDnsServer::default()),
    );
    let resolver_directives = format!(
        "zone servers 64k; server origin.test:{} resolve; resolver {} valid=1s ipv6=off;",
        backend.addr().port(),
        dns_server.clone().start_thread()
    );
    let nginx = build_gate_config(
        backend.addr(),
        &format!("{SINGLE_SLOT_GATE} {resolver_directives}"),
        "",
    )
    .start();
    let _slot_holder = send_held_request(&nginx, &backend, &Request::get("/hold"));
    let mut waiter = enqueue_request(&nginx, &Request::get("/"));

    dns_server.is_resolvable.store(true, SeqCst);
    wait_until("a second DNS query from nginx", || {
        dns_server.answer_count.load(SeqCst) >= 2
    });
    latch.open();
    assert_eq!(get_outcome(&waiter.read()), (200, "delayed"));
}
