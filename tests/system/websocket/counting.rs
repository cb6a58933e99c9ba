//! What a quota counts.

use std::io::{Read, Write};
use std::process::Command;

use testbed::redis::Redis;
use testbed::websocket::PING;
use testbed::{Certificates, Port, project_root, run_concurrently};

use super::*;

#[test]
fn library_with_compression_gets_exactly_its_quota_over_tls() {
    let (Certificates { cert, key, .. }, port) = (&Certificates::generate(), Port::reserve());
    let nginx = Config::new(format!(
        "origin_limit_zone $remote_addr zone=api:1m quota=12r/h;
         server {{
             listen @ADDR@ ssl; ssl_certificate {}; ssl_certificate_key {};
             location / {{ origin_limit zone=api meter=messages; {PROXY_DIRECTIVES} }}
         }}",
        cert.display(),
        key.display()
    ))
    .set("BACKEND", port.addr())
    .start();
    // Another Python on PATH would not find Debian's python3-websockets.
    let output = Command::new("/usr/bin/python3")
        .arg(project_root().join("testbed/src/websocket_peer.py"))
        .args([port.to_string(), format!("wss://{}/", nginx.addr())])
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let expected = json!({
        "extensions": ["permessage-deflate"], "received": 12, "echoed": 12,
        "client_close_code": 1008, "server_close_code": 1008,
    });
    assert_eq!(
        serde_json::from_slice::<serde_json::Value>(&output.stdout).unwrap(),
        expected
    );
}

#[test]
fn counts_data_messages_and_forwards_every_byte_unchanged() {
    let (backend, mut random) = (Listener::bind(), fastrand::Rng::with_seed(1));
    let nginx = start_nginx(&backend, "quota=1000r/h", "cost=2");
    let mut bytes = Vec::new();
    for length in [0, 1, 125, 126, 5000, 70_000].repeat(5) {
        let payload = vec![TEXT; length];
        for (first_byte, payload) in [
            (0x42, &*payload),
            (PING, b"ping"),
            (0x80, &payload),
            (TEXT, &payload),
        ] {
            bytes.extend(encode_frame(first_byte, payload, true));
        }
    }
    let (early_bytes, mut remaining_bytes) = bytes.split_at(50);
    let (mut client, mut server) = backend.open_with_early_data(
        nginx.addr(),
        "/socket?key=a",
        "WebSocket",
        [early_bytes, &[]],
    );
    let mut received = vec![0; bytes.len()];
    std::thread::scope(|scope| {
        scope.spawn(|| server.stream.read_exact(&mut received).unwrap());
        while let Some(chunk) =
            remaining_bytes.split_off(..random.usize(1..3000).min(remaining_bytes.len()))
            && !chunk.is_empty()
        {
            client.write_bytes(chunk);
        }
    });
    assert!(received == bytes);
    server.send_frame(TEXT, b"not counted");
    assert_eq!(client.read_frame().1, b"not counted");
    assert_eq!(
        (
            get_usage(&nginx, "a"),
            read_counter(&nginx, "allowed", "api")
        ),
        (120, 60)
    );
}

#[test]
fn connections_of_one_key_get_exactly_the_quota_locally_and_in_redis() {
    let (redis, backend) = (Redis::start(), Listener::bind());
    let http = format!("origin_limit_redis main {} timeout=10s;", redis.url());
    for (parameters, node_count) in [
        ("quota=1000r/h", 1),
        ("quota=1000r/h redis=main slack=0", 2),
        ("quota=1000 period=month tier=origin redis=main", 2),
    ] {
        let config = build_config(
            &backend,
            &http,
            parameters,
            "origin_limit zone=api meter=messages;",
        );
        let nodes = Vec::from_iter((0..node_count).map(|_| config.clone().workers(2).start()));
        let open = |index: usize| backend.open(nodes[index % node_count].addr(), "/socket?key=a");
        let connections = Vec::from_iter((0..4).map(open).map(std::sync::Mutex::new));
        let counts = run_concurrently(4, |index| {
            let (client, server) = &mut *connections[index].lock().unwrap();
            client.write_bytes(&encode_messages(1001));
            assert_eq!(client.read_until_close(), (0, 1008));
            server.read_until_close().0
        });
        assert_eq!(counts.iter().sum::<usize>(), 1000, "{parameters}");
        assert_eq!(get_usage(&nodes[0], "a"), 1000, "{parameters}");
    }
}

#[test]
fn two_zones_are_charged_together_and_a_dry_run_only_counts() {
    let (redis, backend) = (Redis::start(), Listener::bind());
    let http = format!(
        "origin_limit_redis main {} timeout=10s;
         origin_limit_zone all zone=total:1m quota=30r/h;
         origin_limit_zone all zone=trial:1m quota=7r/h redis=main slack=0;
         log_format limits '$status $origin_limit_status $origin_limit_zone';",
        redis.url()
    );
    let directives = "origin_limit zone=api meter=messages; origin_limit zone=total meter=messages;
        origin_limit zone=trial meter=messages dry_run; access_log logs/socket.log limits;";
    let nginx = build_config(&backend, &http, "quota=100r/h", directives).start();
    let (mut client, mut server) = backend.open(nginx.addr(), "/socket?key=a");
    client.write_bytes(&encode_messages(50));
    assert_eq!(server.read_until_close(), (30, 1008));
    assert_eq!(get_usage(&nginx, "a"), 30);
    let counters = [
        ("allowed", "trial"),
        ("dry_run_rejected", "trial"),
        ("rejected", "total"),
    ];
    assert_eq!(
        counters.map(|(name, zone)| read_counter(&nginx, name, zone)),
        [7, 23, 1]
    );
    drop((client, server));
    testbed::wait_until("the access log", || {
        nginx.read_file("logs/socket.log") == "101 REJECTED total\n"
    });
}

#[test]
fn limit_survives_a_redirect_and_a_reload_and_keeps_inherited_limits() {
    let backend = Listener::bind();
    let http = "origin_limit_zone all zone=handshakes:1m quota=1r/h; origin_limit zone=handshakes;";
    let locations = format!(
        "location /socket {{ origin_limit zone=api meter=messages; try_files /absent @backend; }}
         location @backend {{ origin_limit off; {PROXY_DIRECTIVES} }}"
    );
    let config =
        build_custom_site_config(http, "quota=5r/h", &locations).set("BACKEND", backend.addr());
    let nginx = config.start();
    let (mut client, mut server) = backend.open(nginx.addr(), "/socket?key=a");
    assert_eq!(nginx.get("/socket?key=b").status, 429);
    nginx.reload();
    client.write_bytes(&encode_messages(9));
    assert_eq!(server.read_until_close(), (5, 1008));
}

#[test]
fn bypassed_connections_and_other_protocols_are_not_parsed() {
    let backend = Listener::bind();
    let directives = "origin_limit zone=api meter=messages; origin_limit_bypass $arg_bypass;";
    let nginx = build_config(&backend, "", "quota=1r/h", directives).start();
    for (target, protocol) in [
        ("/socket?key=a&bypass=1", "websocket"),
        ("/socket?key=a", "h2c"),
        ("/socket", "websocket"),
    ] {
        let (_client, mut server) = backend.open_with_early_data(
            nginx.addr(),
            target,
            protocol,
            [&encode_messages(3), &[]],
        );
        expect_messages(&mut server, 3);
    }
}

#[test]
fn invalid_combinations_are_rejected() {
    for (parameters, directives, message) in [
        (
            "concurrency=1",
            "origin_limit zone=api meter=messages;",
            "use quota= or rate=",
        ),
        (
            "quota=1r/h",
            "origin_limit zone=api meter=messages settle=$a;",
            "contradicts",
        ),
        (
            "quota=1r/h",
            "origin_limit zone=api meter=messages cutoff;",
            "contradicts",
        ),
        (
            "quota=1r/h",
            "origin_limit zone=api meter=message;",
            "price, messages",
        ),
    ] {
        let check = build_config(&Listener::bind(), "", parameters, directives).check();
        assert!(
            !check.ok && check.output.contains(message),
            "{}",
            check.output
        );
    }
    let upstream = "upstream u { server @BACKEND@; origin_limit zone=api meter=messages; }";
    let check = build_config(&Listener::bind(), upstream, "quota=1r/h", "").check();
    assert!(
        !check.ok && check.output.contains("move it to the location"),
        "{}",
        check.output
    );
}

#[test]
fn refuses_a_handshake_whose_body_could_hold_frames() {
    let backend = testbed::Backend::start_ok();
    let nginx = Config::new(format!(
        "origin_limit_zone $remote_addr zone=api:1m quota=1r/h;
         server {{
             listen @ADDR@;
             location /socket {{ origin_limit zone=api meter=messages; {PROXY_DIRECTIVES} }}
             location /dry {{ origin_limit zone=api meter=messages dry_run; {PROXY_DIRECTIVES} }}
         }}"
    ))
    .set("BACKEND", backend.addr())
    .start();
    let sized_body = "Content-Length: 2\r\n\r\nab";
    let chunked_body = "Transfer-Encoding: chunked\r\n\r\n2\r\nab\r\n0\r\n\r\n";
    for (method_and_path, body, expected_status) in [
        ("GET /socket", sized_body, "400"),
        ("GET /socket", chunked_body, "400"),
        ("GET /socket", "Content-Length: 0\r\n\r\n", "200"),
        ("POST /socket", sized_body, "200"),
        ("GET /dry", sized_body, "200"),
    ] {
        let request =
            format!("{method_and_path} HTTP/1.1\r\nHost: a\r\nUpgrade: websocket\r\n{body}");
        let (mut connection, mut status_line) = (nginx.connect(), [0; 12]);
        let stream = connection.stream();
        stream.get_mut().write_all(request.as_bytes()).unwrap();
        stream.read_exact(&mut status_line).unwrap();
        assert_eq!(&status_line[9..], expected_status.as_bytes(), "{request}");
    }
    assert_eq!(backend.request_count(), 3);
}
