//! Keys with arbitrary client-supplied content.

use testbed::{Connection, http2};

use super::*;

const ZONE_LIMITS: [&str; 2] = ["quota=1r/h", "rate=1r/h"];

#[test]
fn skips_zone_for_empty_key() {
    for zone_limit in ZONE_LIMITS {
        let nginx = build_single_zone_config(&format!("{zone_limit} tier=origin"), "").start();
        assert_eq!(collect_statuses(&nginx, "/?key=", 3), [200; 3]);
        assert_no_quota_headers(&nginx.get("/"));
    }
}

#[test]
fn distinguishes_keys_of_any_length_and_content() {
    let build_long_key =
        |length: usize, last_byte: u8| [vec![b'k'; length], vec![last_byte]].concat();
    let mut keys = vec![
        b"0".to_vec(),
        b"%s%n%V$host\"\\".to_vec(),
        (0x80..=0xff).collect(),
    ];
    keys.extend(
        [7, 8, 254, 255, 4096, 65_535, 200_000]
            .iter()
            .flat_map(|&length| [build_long_key(length, b'a'), build_long_key(length, b'b')]),
    );
    for zone_limit in ZONE_LIMITS {
        let nginx = build_server_config(
            &format!("origin_limit_zone $http_x_key zone=z:1m {zone_limit}; large_client_header_buffers 4 256k;"),
            "location / { origin_limit zone=z; empty_gif; }",
        )
        .start();
        for key in &keys {
            let request = Request::get("/").header("X-Key", key);
            assert_eq!(
                nginx.collect_statuses(&request, 2),
                [200, 429],
                "{zone_limit}, {} bytes",
                key.len()
            );
        }
    }
}

#[test]
fn distinguishes_keys_that_contain_nul_bytes() {
    let nginx = build_server_config(
        "origin_limit_zone $binary_remote_addr zone=z:1m quota=1r/h;",
        "location / { origin_limit zone=z; empty_gif; }",
    )
    .start();
    let get_status = |last_octet| {
        Connection::open_from([127, 0, 0, last_octet], nginx.addr())
            .send(&Request::get("/"))
            .status
    };
    assert_eq!([2, 3, 2, 3].map(get_status), [200, 200, 429, 429]);
}

#[test]
fn omits_key_from_logs_and_responses() {
    let nginx = build_server_config(
        "origin_limit_zone $http_x_key zone=quota:32k quota=1r/h tier=origin;
         origin_limit_zone $http_x_key zone=rate:32k rate=100r/s;
         origin_limit_headers x-ratelimit tier draft-10;",
        "location / { origin_limit zone=quota; origin_limit zone=rate burst=5; empty_gif; }",
    )
    .start();
    let request = Request::get("/").header("X-Key", "hunter2");
    let responses = nginx.connect().send_pipelined([&request; 3]);
    assert_eq!(http2::send(nginx.addr2(), &request).status, 429);
    assert!(nginx.read_error_log().contains("quota exceeded"));
    assert!(
        !format!(
            "{responses:?}{}{}",
            responses[2].text(),
            nginx.read_error_log()
        )
        .contains("hunter2")
    );
}

#[test]
fn keys_ipv4_by_address_and_ipv6_by_prefix() {
    let nginx = build_server_config(
        "origin_limit_zone $origin_limit_addr zone=z:1m quota=1r/h;
         set_real_ip_from 127.0.0.1;",
        "location / { origin_limit zone=z; empty_gif; }",
    )
    .start();
    // No connection uses these addresses: the realip module reads them from `X-Real-IP`.
    for (address, expected_status) in [
        ("2001:db8:0:1::1", 200),
        ("2001:db8:0:1::2", 429),
        ("2001:db8:0:1:ffff:ffff:ffff:ffff", 429),
        ("2001:db8:0:2::1", 200),
        ("::ffff:198.51.100.1", 200),
        ("::ffff:198.51.100.2", 200),
        ("::ffff:198.51.100.3", 200),
        ("198.51.100.3", 429),
        ("198.51.100.4", 200),
        // Has the same first 4 bytes as 198.51.100.4.
        ("c633:6404::", 200),
    ] {
        assert_eq!(
            nginx
                .send(&Request::get("/").header("X-Real-IP", address))
                .status,
            expected_status,
            "{address}"
        );
    }
    assert_eq!(collect_statuses(&nginx, "/", 2), [200, 429]);
}

#[test]
fn uses_realip_address_after_earlier_variable_read() {
    let nginx = build_server_config(
        "origin_limit_zone $origin_limit_addr zone=z:1m quota=1r/h;",
        "set $early $origin_limit_addr;
         location / { set_real_ip_from 127.0.0.1; origin_limit zone=z; empty_gif; }",
    )
    .start();
    let get_status = |address| {
        nginx
            .send(&Request::get("/").header("X-Real-IP", address))
            .status
    };
    assert_eq!(
        ["198.51.100.1", "198.51.100.2", "198.51.100.1"].map(get_status),
        [200, 200, 429]
    );
}

#[test]
fn limits_unix_socket_clients() {
    let nginx = build_server_config(
        "origin_limit_zone $origin_limit_addr zone=z:1m quota=1r/h;
         server { listen unix:@DIR@/socket; location / { origin_limit zone=z; empty_gif; } }",
        "location / { proxy_pass http://unix:@DIR@/socket; }",
    )
    .start();
    assert_eq!(collect_statuses(&nginx, "/", 2), [200, 429]);
}

#[test]
fn rejects_unusual_requests_without_desynchronizing_pipeline() {
    let nginx = build_single_zone_config("quota=1r/h tier=origin", "").start();
    nginx.get("/?key=a");
    let requests = [
        Request::new("HEAD", "/?key=a"),
        Request::post("/?key=a", vec![b'x'; 50_000]),
        Request::new("BREW", "/?key=a"),
        Request::get("/?key=a").header("Range", "bytes=0-1"),
        Request::get("/?key=a").header("If-None-Match", "*"),
        Request::get("/?key=a").header("If-Match", "\"x\""),
    ];
    for (request, response) in requests
        .iter()
        .zip(nginx.connect().send_pipelined(&requests))
    {
        assert_eq!(
            response.status,
            429,
            "{:.40}",
            String::from_utf8_lossy(&request.to_bytes())
        );
    }
    assert_eq!(nginx.get("/%00?key=a").status, 400);
    assert_eq!(nginx.get(&"/long".repeat(4000)).status, 414);
}
