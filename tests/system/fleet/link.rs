//! `Link` without nginx: each operation produces one event, and no call blocks.

use std::path::Path;
use std::rc::Rc;
use std::sync::LazyLock;
use std::time::Instant;

use origin_limit::config::RedisSpec;
use origin_limit::fleet::{Call, Endpoint, Event, Health, Link, Scope, Script};
use testbed::redis::{Proxy, Redis};
use testbed::{Certificates, TEST_TIMEOUT};

use super::nodes::LONG_TIMEOUT;
use super::servers::with_tls;

/// Increments `KEYS[1]`, and returns the concatenation of `ARGV`.
static ECHO_SCRIPT: LazyLock<Script> =
    LazyLock::new(|| Script::new("redis.call('INCR', KEYS[1]) return table.concat(ARGV)"));

fn start_link(arguments: &str) -> Link {
    let arguments = Vec::from_iter(["main"].into_iter().chain(arguments.split_whitespace()));
    let endpoint = Endpoint::new(&RedisSpec::parse(&arguments).unwrap(), Path::new("")).unwrap();
    Link::start(endpoint, Rc::new(Health::new().unwrap())).unwrap()
}

fn send_call(link: &mut Link, id: u64, argument: &[u8]) {
    let mut call = Call::new(id, &ECHO_SCRIPT);
    call.push(b"runs", argument);
    link.send_call(call);
}

fn wait_for_event(link: &mut Link) -> Event {
    let started_at = Instant::now();
    loop {
        if let Some(event) = link.next_event() {
            return event;
        }
        assert!(
            started_at.elapsed() < TEST_TIMEOUT,
            "timed out waiting for a link event"
        );
        std::thread::yield_now();
        link.poll();
    }
}

#[track_caller]
fn assert_reply(link: &mut Link, expected_id: u64, expected: &[u8]) {
    match wait_for_event(link) {
        Event::Reply { id, reply, .. } => assert!(id == expected_id && reply == expected),
        other => panic!("{other:?}"),
    }
}

#[test]
fn delivers_calls_larger_than_socket_buffers_in_order() {
    let certificates = Certificates::generate();
    let (plaintext_server, tls_server) = (Redis::start(), Redis::start_with_tls(&certificates));
    for (redis, url) in [
        (&plaintext_server, plaintext_server.url()),
        (&tls_server, with_tls(&tls_server.url(), &certificates)),
    ] {
        let mut link = start_link(&format!("{url} {LONG_TIMEOUT}"));
        send_call(&mut link, 0, b"first");
        assert_reply(&mut link, 0, b"first");

        // With Redis suspended, a blocking write would hang the test.
        redis.suspend();
        let build_argument = |id: u64| format!("\r\n${id}").repeat(1 << (id % 20)).into_bytes();
        (1..40).for_each(|id| send_call(&mut link, id, &build_argument(id)));
        redis.resume();
        (1..40).for_each(|id| assert_reply(&mut link, id, &build_argument(id)));
    }
}

#[test]
fn fails_call_in_doubt_without_retry_when_reply_is_lost() {
    let redis = Redis::start();
    let proxy = Proxy::start(redis.addr());
    let mut link = start_link(&format!("{} {LONG_TIMEOUT}", proxy.url()));
    proxy.drop_reply_to("lost-reply");
    send_call(&mut link, 1, b"lost-reply");
    assert!(matches!(wait_for_event(&mut link), Event::Disconnected));
    assert!(matches!(
        wait_for_event(&mut link),
        Event::Failed {
            id: 1,
            scope: Scope::All,
            ..
        }
    ));
    send_call(&mut link, 2, b"next");
    assert_reply(&mut link, 2, b"next");
    assert_eq!(redis.query::<u32>("GET runs"), 2);
}

#[test]
fn replaces_timed_out_connection_and_delivers_late_reply() {
    let redis = Redis::start();
    let mut link = start_link(&format!("{} timeout=1500ms", redis.url()));
    send_call(&mut link, 1, b"first");
    assert_reply(&mut link, 1, b"first");

    redis.suspend();
    send_call(&mut link, 2, b"late");
    assert!(matches!(wait_for_event(&mut link), Event::Disconnected));
    send_call(&mut link, 3, b"refused");
    assert!(matches!(
        link.next_event(),
        Some(Event::Failed { id: 3, .. })
    ));
    redis.resume();
    assert_reply(&mut link, 2, b"late");
}

#[test]
fn detects_standalone_server_after_one_failed_handshake() {
    let redis = Redis::start();
    let proxy = Proxy::start(redis.addr());
    proxy.drop_reply_to("HELLO");
    let mut link = start_link(&format!("{} {LONG_TIMEOUT}", proxy.url()));
    let mut call = Call::new(1, &ECHO_SCRIPT);
    call.push(b"runs", b"a");
    call.push(b"other", b"b");
    link.send_call(call);
    assert_reply(&mut link, 1, b"ab");
}
