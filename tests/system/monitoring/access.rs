//! Access control of the API.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::process::Command;

use super::*;

const RESET: &str = r#"{"action":"reset","zone":"api","key":"a"}"#;
const REMOTE_API_LOCATION: &str = "location /open { origin_limit_api write=on remote=on; }";

/// A server that has only the API, at `/status` and in the test's own locations.
fn build_api_server_config(http: &str, server: &str) -> Config {
    Config::new(format!(
        "origin_limit_zone $arg_key zone=api:1m quota=3r/h tier=origin;
         server {{ listen @ADDR@; location = /status {{ origin_limit_api write=on; }} {server} }}
         {http}"
    ))
}

/// The statuses of the page, the JSON and a reset, each sent with these headers.
fn get_access_statuses(nginx: &Nginx, path: &str, headers: &[(&str, &str)]) -> [u16; 3] {
    [
        Request::get(path),
        Request::get(format!("{path}?format=json")),
        build_json_post(path, RESET),
    ]
    .map(|request| {
        let request = headers.iter().fold(request, |request, (name, value)| {
            request.header(name, value)
        });
        nginx.send(&request).status
    })
}

#[test]
fn rejects_non_loopback_host_against_dns_rebinding() {
    let nginx = build_api_server_config("", REMOTE_API_LOCATION).start();
    for host in ["localhost", "LOCALHOST:8080", "127.0.0.1:1", "[::1]:8080"] {
        assert_eq!(
            get_access_statuses(&nginx, "/status", &[("Host", host)]),
            [200; 3],
            "{host}"
        );
    }
    for host in [
        "site.test",
        "localhost.site.test",
        "127.0.0.1.site.test",
        "192.0.2.1",
    ] {
        assert_eq!(
            get_access_statuses(&nginx, "/status", &[("Host", host)]),
            [403; 3],
            "{host}"
        );
        assert_eq!(
            get_access_statuses(&nginx, "/open", &[("Host", host)]),
            [200; 3],
            "{host}"
        );
    }
}

#[test]
fn proxied_request_is_not_direct() {
    let nginx = build_api_server_config(
        "server {
             listen @ADDR2@;
             location /proxied { proxy_http_version 1.0; proxy_pass http://@ADDR@/status; }
         }",
        &format!(
            "{REMOTE_API_LOCATION}
             location /realip {{ set_real_ip_from 127.0.0.1; real_ip_header X-Client; origin_limit_api write=on; }}"
        ),
    )
    .start();
    for header in [
        ("X-Forwarded-For", "127.0.0.1"),
        ("x-real-ip", "127.0.0.1"),
        ("Forwarded", "for=x"),
        ("Via", "1.1 x"),
    ] {
        assert_eq!(
            get_access_statuses(&nginx, "/status", &[header]),
            [403; 3],
            "{header:?}"
        );
        assert_eq!(
            get_access_statuses(&nginx, "/open", &[header]),
            [200; 3],
            "{header:?}"
        );
    }
    assert_eq!(get_access_statuses(&nginx, "/realip", &[]), [200; 3]);
    assert_eq!(
        get_access_statuses(&nginx, "/realip", &[("X-Client", "192.0.2.1")]),
        [403; 3]
    );
    for request in [
        Request::get("/proxied"),
        Request::get("/proxied?format=json"),
        build_json_post("/proxied", RESET),
    ] {
        assert_eq!(Connection::open(nginx.addr2()).send(&request).status, 403);
    }
}

#[test]
fn unix_socket_is_direct_but_proxy_protocol_is_not() {
    let nginx = build_api_server_config(
        "",
        "listen unix:@DIR@/status.sock; listen @ADDR3@ proxy_protocol;",
    )
    .start();
    let request = Request::get("/status?format=json").header("Connection", "close");
    let mut socket = UnixStream::connect(nginx.directory().join("status.sock")).unwrap();
    let mut response = String::new();
    socket
        .write_all(&request.to_bytes())
        .and_then(|()| socket.read_to_string(&mut response))
        .unwrap();
    assert!(response.starts_with("HTTP/1.1 200"), "{response}");

    let mut balancer = Connection::open(nginx.addr3());
    balancer
        .stream()
        .get_mut()
        .write_all(b"PROXY TCP4 192.0.2.1 192.0.2.2 1 2\r\n")
        .unwrap();
    assert_eq!(balancer.send(&request).status, 403);
}

#[test]
fn allows_only_navigation_cross_site() {
    let nginx = build_api_server_config("", REMOTE_API_LOCATION).start();
    for path in ["/status", "/open"] {
        for header in [
            ("Sec-Fetch-Site", "cross-site"),
            ("Sec-Fetch-Site", "same-site"),
            ("Origin", "http://site.test"),
            ("Origin", "http://localhost:3000"),
            ("Origin", "null"),
        ] {
            assert_eq!(
                get_access_statuses(&nginx, path, &[header]),
                [200, 403, 403],
                "{header:?}"
            );
        }
        assert_eq!(
            get_access_statuses(&nginx, path, &[("Origin", "http://localhost")]),
            [200; 3]
        );
        for kind in [
            "text/plain",
            "text/plain; application/json",
            "application/x-www-form-urlencoded",
        ] {
            assert_eq!(
                nginx
                    .send(&Request::post(path, RESET).header("Content-Type", kind))
                    .status,
                415
            );
        }
        let preflight =
            nginx.send(&Request::new("OPTIONS", path).header("Origin", "http://site.test"));
        assert_eq!(
            (
                preflight.status,
                preflight.header("Access-Control-Allow-Origin")
            ),
            (405, None)
        );
    }
}

#[test]
fn request_body_is_bounded_and_kept_in_memory() {
    let nginx =
        build_one_zone_config("client_body_buffer_size 1k; client_body_in_file_only on;").start();
    let lookup =
        |length| json!({"action": "lookup", "zone": "api", "key": "k".repeat(length)}).to_string();
    send_requests(&nginx, &format!("/?key={}", "k".repeat(8000)), 1);
    assert_eq!(
        nginx.send(&build_json_post("/status", lookup(8000))).json()["used"],
        1
    );
    assert_eq!(
        nginx
            .send(&build_json_post("/status", lookup(32_000)))
            .status,
        200
    );

    let over_http2 = Command::new("curl")
        .args([
            "--disable",
            "--silent",
            "--noproxy",
            "*",
            "--http2-prior-knowledge",
            "--json",
            &lookup(8000),
        ])
        .arg(format!("http://{}/status", nginx.addr2()))
        .output();
    assert_eq!(
        serde_json::from_slice::<Value>(&over_http2.unwrap().stdout).unwrap()["used"],
        1
    );

    // Neither body is sent: the refusal does not wait for it.
    for (framing, status) in [
        ("Content-Length: 32769", 413),
        ("Transfer-Encoding: chunked", 411),
    ] {
        let mut client = nginx.connect();
        let head = format!(
            "POST /status HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n{framing}\r\n\r\n"
        );
        client
            .stream()
            .get_mut()
            .write_all(head.as_bytes())
            .unwrap();
        let mut start = [0; 12];
        client.stream().read_exact(&mut start).unwrap();
        assert_eq!(start, format!("HTTP/1.1 {status}").as_bytes());
    }
}

#[test]
fn if_block_inherits_api_options() {
    let nginx = build_api_server_config(
        "",
        "location /if { origin_limit_api write=on remote=on; if ($uri) { set $x 1; } }",
    )
    .start();
    assert_eq!(
        get_access_statuses(&nginx, "/if", &[("Host", "site.test")]),
        [200; 3]
    );
}
