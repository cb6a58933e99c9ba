//! A rate pauses reading.

use std::time::{Duration, Instant};

use testbed::redis::{Proxy, Redis};

use super::*;

#[test]
fn rate_delays_messages_after_the_burst_and_loses_none() {
    let (redis, backend) = (Redis::start(), Listener::bind());
    let http = format!("origin_limit_redis main {} timeout=10s;", redis.url());
    for parameters in ["rate=200r/s ban=1h", "rate=200r/s redis=main"] {
        let nginx = build_config(
            &backend,
            &http,
            parameters,
            "origin_limit zone=api burst=20 meter=messages;",
        )
        .start();
        let (mut client, mut server) = backend.open(nginx.addr(), "/socket?key=a");
        let start = Instant::now();
        client.write_bytes(&encode_messages(100));
        expect_messages(&mut server, 100);
        assert!(
            start.elapsed() >= Duration::from_millis(385),
            "{parameters}"
        );
        let [allowed, delayed, rejected] =
            ["allowed", "delayed", "rejected"].map(|name| read_counter(&nginx, name, "api"));
        assert!(
            allowed >= 21 && allowed + delayed == 100 && rejected == 0,
            "{allowed} {delayed} {rejected}"
        );
    }
}

#[test]
fn paused_connection_relays_the_server_and_does_not_time_out() {
    let backend = Listener::bind();
    let directives = "origin_limit zone=api burst=4 meter=messages; proxy_read_timeout 1s;";
    let nginx = build_config(&backend, "", "rate=40r/m", directives).start();
    let (mut client, mut server) = backend.open(nginx.addr(), "/socket?key=a");
    client.write_bytes(&[encode_messages(5), encode_messages(1)].concat());
    expect_messages(&mut server, 5);
    server.send_frame(TEXT, b"during the pause");
    assert_eq!(client.read_frame().1, b"during the pause");
    expect_messages(&mut server, 1);
}

#[test]
fn flooding_connection_does_not_starve_another_of_its_key() {
    let backend = Listener::bind();
    let nginx = start_nginx(&backend, "rate=50r/s", "");
    let [mut flooding, mut quiet] = [(); 2].map(|()| backend.open(nginx.addr(), "/socket?key=a"));
    flooding.0.write_bytes(&encode_messages(5000));
    expect_messages(&mut flooding.1, 2);
    // The flood alone would last 100 s, which is longer than the read timeout.
    quiet.0.write_bytes(&encode_messages(5));
    expect_messages(&mut quiet.1, 5);
}

#[test]
fn worker_survives_disconnects_during_pacing() {
    let (redis, backend) = (Redis::start(), Listener::bind());
    let proxy = Proxy::start(redis.addr());
    proxy.set_round_trip_time(Duration::from_millis(20));
    let http = format!("origin_limit_redis main {} timeout=10s;", proxy.url());
    let limit = "origin_limit zone=api meter=messages;";
    let nginx = build_config(&backend, &http, "rate=100r/s redis=main", limit).start();
    for index in 0..20 {
        let (mut client, server) = backend.open(nginx.addr(), "/socket?key=a");
        client.write_bytes(&encode_messages(10));
        std::thread::sleep(Duration::from_millis(index * 2));
        drop(server);
    }
    let (mut client, mut server) = backend.open(nginx.addr(), "/socket?key=a");
    client.write_bytes(&encode_messages(3));
    expect_messages(&mut server, 3);
}

#[test]
fn recipe_limits_messages_and_open_connections() {
    let backend = Listener::bind();
    let nginx = Config::from_example("websocket.conf", backend.addr()).start();
    let start = Instant::now();
    for (client, server) in &mut [(); 5].map(|()| backend.open(nginx.addr(), "/socket?token=a")) {
        client.write_bytes(&encode_messages(5));
        expect_messages(server, 5);
        assert_eq!(nginx.get("/socket?token=a").status, 429);
    }
    assert!(start.elapsed() >= Duration::from_millis(390));
    assert_eq!(
        read_counter(&nginx, "allowed", "message_quota")
            + read_counter(&nginx, "delayed", "message_quota"),
        25
    );
}
