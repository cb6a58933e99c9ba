//! `origin_limit_key ... field=`.

use std::io::Write;
use std::process::Command;

use testbed::{Backend, Certificates, http3, requires};

use super::*;

const FORM: &str = "application/x-www-form-urlencoded";
/// Exceeds `client_body_buffer_size`, so nginx writes the body to a temporary file.
const LARGE_PADDING: usize = 200_000;

/// Each location admits 3 requests of an account, except `/key`, which only returns the key.
fn build_field_config(backend: &Backend, server: &str) -> Config {
    let http = "origin_limit_key $account field=user.email ignore_case;
         map $account $mapped_account { ~^(.*)@example\\.com$ $1; default $account; }
         origin_limit_zone $account        zone=edge:64k   quota=3r/h;
         origin_limit_zone $account        zone=origin:64k quota=3r/h tier=origin;
         origin_limit_zone $account        zone=gate:64k   quota=3r/h;
         origin_limit_zone $mapped_account zone=mapped:64k quota=3r/h;
         origin_limit_zone $account        zone=large:64k  quota=1000r/h;
         origin_limit_zone all             zone=first:64k  quota=1r/h;
         upstream gated { server @BACKEND@; origin_limit zone=gate; }";
    let locations = "add_header X-Key \"[$account]\" always;
         location /key    { origin_limit zone=large; return 204; }
         location /edge   { origin_limit zone=edge; proxy_pass http://@BACKEND@; }
         location /origin {
             origin_limit zone=origin; proxy_request_buffering off; proxy_pass http://@BACKEND@;
         }
         location /mapped { origin_limit zone=mapped; proxy_pass http://@BACKEND@; }
         location /gate   { proxy_pass http://gated; }
         location /first  { origin_limit zone=large; origin_limit zone=first; return 204; }";
    build_site_config(http, &format!("{locations} {server}")).set("BACKEND", backend.addr())
}

/// Returns `(Content-Type, body)` for a form, JSON and a multipart form, with the field last.
fn encode_bodies(account: &str, padding_length: usize) -> [(&'static str, String); 3] {
    let padding = "x".repeat(padding_length);
    let part = |name, value| {
        format!("--B\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{value}\r\n")
    };
    [
        (FORM, format!("a={padding}&user%5Bemail%5D={account}")),
        (
            "application/json",
            json!({"a": padding, "user": {"email": account}}).to_string(),
        ),
        (
            "multipart/form-data; boundary=B",
            part("a", &*padding) + &part("user[email]", account) + "--B--\r\n",
        ),
    ]
}

fn build_post(path: &str, (content_type, body): &(&str, String)) -> Request {
    Request::post(path, body.clone()).header("Content-Type", content_type)
}

fn assert_counts_account_in_every_location(server: &str) {
    let backend = Backend::start_ok();
    let nginx = build_field_config(&backend, server).start();
    let mut connection = nginx.connect();
    for (path, refusal_status) in [
        ("/edge", 429),
        ("/origin", 429),
        ("/mapped", 429),
        ("/gate", 503),
    ] {
        for (padding_length, account) in [(0, "dana"), (LARGE_PADDING, "erin")] {
            let bodies = encode_bodies(account, padding_length);
            let previous_count = backend.request_count();
            for body in &bodies {
                assert_eq!(
                    connection.send(&build_post(path, body)).status,
                    200,
                    "{path}"
                );
            }
            let received = backend.get_received_requests().split_off(previous_count);
            assert!(
                (received.iter().map(|request| &*request.body))
                    .eq(bodies.iter().map(|body| body.1.as_bytes()))
            );
            let variant = account.to_uppercase()
                + if path == "/mapped" {
                    "@example.com"
                } else {
                    " "
                };
            for body in &encode_bodies(&variant, padding_length) {
                assert_eq!(
                    connection.send(&build_post(path, body)).status,
                    refusal_status,
                    "{path}"
                );
            }
        }
        let repeated = (FORM, "user.email=x&user.email=fred".to_owned());
        let response = connection.send(&build_post(path, &repeated));
        assert_eq!(
            (response.status, response.json()),
            (400, json!({"error": "ambiguous_key"}))
        );
    }
    assert_eq!(get_usage(&nginx, "edge", " Dana"), 3);
}

#[test]
fn counts_account_in_every_format_and_location() {
    assert_counts_account_in_every_location("");
}

#[requires(early_body_read)]
#[test]
fn counts_account_in_a_body_that_is_read_early() {
    assert_counts_account_in_every_location("client_body_early_read on;");
}

#[test]
fn counts_unusable_body_by_address() {
    let nginx = build_field_config(&Backend::start_ok(), "").start();
    let form = || Request::post("/key", "user.email=dana");
    for (request, expected_key) in [
        (form(), "[dana]"),
        (Request::get("/key?user.email=Dana"), "[dana]"),
        (Request::get("/key"), "[ 127.0.0.1]"),
        (Request::post("/key", "user.email="), "[ 127.0.0.1]"),
        (
            Request::post("/key", r#"{"user":{"email":"dana"}"#),
            "[ 127.0.0.1]",
        ),
        (form().header("Content-Encoding", "gzip"), "[ 127.0.0.1]"),
        (
            form().header("Content-Type", "text/plain; charset=utf-7"),
            "[ 127.0.0.1]",
        ),
    ] {
        assert_eq!(nginx.send(&request).header("X-Key"), Some(expected_key));
    }
    assert_eq!(get_usage(&nginx, "large", "dana"), 2);
    assert_eq!(
        nginx
            .send(&Request::post("/key?user.email=x", "user.email=dana"))
            .status,
        400
    );
    let oversized = Request::post("/key", vec![b'x'; 10]).to_bytes();
    let oversized = String::from_utf8(oversized)
        .unwrap()
        .replace(": 10\r", ": 2000000\r");
    assert_eq!(send_raw_request(&nginx, &oversized), "413");
}

/// Returns the status code.
fn send_raw_request(nginx: &Nginx, text: &str) -> String {
    let (mut connection, mut status_line) = (nginx.connect(), String::new());
    connection
        .stream()
        .get_mut()
        .write_all(text.as_bytes())
        .unwrap();
    std::io::BufRead::read_line(connection.stream(), &mut status_line).unwrap();
    status_line[9..12].to_owned()
}

#[test]
fn runs_other_limits_before_reading_the_body() {
    let nginx = build_field_config(&Backend::start_ok(), "").start();
    let head = "POST /first HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n";
    let chunks = "6\r\nuser.e\r\n7\r\nmail=da\r\n2\r\nna\r\n0\r\n\r\n";
    assert_eq!(send_raw_request(&nginx, &format!("{head}{chunks}")), "204");
    assert_eq!(get_usage(&nginx, "large", "dana"), 1);
    assert_eq!(send_raw_request(&nginx, head), "429");
}

#[test]
fn refunds_other_origin_zones_only_if_no_backend_got_the_request() {
    let backend = Backend::start(|_| testbed::BackendResponse::status(404));
    let http = "origin_limit_key $account field=email;
         origin_limit_zone $account zone=account:64k quota=1r/h   tier=origin;
         origin_limit_zone all      zone=plan:64k    quota=100r/h tier=origin;";
    let locations = "location /direct {
             origin_limit zone=plan; origin_limit zone=account; proxy_pass http://@BACKEND@;
         }
         location /redirected {
             origin_limit zone=plan; proxy_pass http://@BACKEND@;
             proxy_intercept_errors on; error_page 404 = @account;
         }
         location @account { origin_limit zone=account; proxy_pass http://@BACKEND@; }";
    let nginx = (build_site_config(http, locations).set("BACKEND", backend.addr())).start();
    let body = (FORM, "email=dana".to_owned());
    for (path, expected_status, expected_usage) in [
        ("/direct", 404, 1),
        ("/direct", 429, 1),
        ("/redirected", 429, 2),
    ] {
        let response = nginx.connect().send(&build_post(path, &body));
        assert_eq!(response.status, expected_status, "{path}");
        assert_eq!(backend.request_count() as u64, expected_usage, "{path}");
        assert_eq!(get_usage(&nginx, "plan", "all"), expected_usage, "{path}");
    }
}

#[test]
fn reads_field_over_http2_with_and_without_content_length() {
    let nginx = build_field_config(&Backend::start_ok(), "").start();
    let path = nginx.directory().join("body");
    for (padding_length, length_header) in [(0, "X-A:"), (LARGE_PADDING, "Content-Length:")] {
        for (content_type, body) in encode_bodies("dana", padding_length) {
            std::fs::write(&path, body).unwrap();
            let output = Command::new("curl")
                .args([
                    "--silent",
                    "--noproxy",
                    "*",
                    "--http2-prior-knowledge",
                    "--write-out",
                    "%header{x-key}",
                ])
                .args([
                    "--header",
                    length_header,
                    "--header",
                    &format!("Content-Type: {content_type}"),
                ])
                .args(["--data-binary", &format!("@{}", path.display())])
                .arg(format!("http://{}/key", nginx.addr2()))
                .output()
                .unwrap();
            assert_eq!(output.stdout, b"[dana]", "{content_type} {output:?}");
        }
    }
}

#[requires(http3)]
#[test]
fn reads_field_over_http3() {
    let certificates = Certificates::generate();
    let listen = http3::format_listen_directives(&certificates);
    let nginx = build_field_config(&Backend::start_ok(), &listen).start();
    let path = nginx.directory().join("body");
    for padding_length in [0, LARGE_PADDING] {
        std::fs::write(&path, &encode_bodies("dana", padding_length)[1].1).unwrap();
        let options = ["--http-method=POST", &format!("--data={}", path.display())];
        let responses = http3::send_with_options(&nginx, &["/key"], &options);
        assert_eq!(responses[0].header("X-Key"), Some("[dana]"));
    }
}

#[test]
fn reports_invalid_path_and_a_key_that_is_set_too_early() {
    for (http, server, expected) in [
        (
            "origin_limit_key $a field=user..name;",
            "",
            "such as user.name",
        ),
        (
            "origin_limit_key $a field=user[name];",
            "",
            "such as user.name",
        ),
        (
            "origin_limit_key $a field=name; origin_limit_zone $b zone=z:64k quota=1r/h;",
            "set $b $a;",
            "reads $b, which \"set\" assigns before the request body is read",
        ),
    ] {
        let output = build_site_config(http, server).check().output;
        assert!(output.contains(expected), "{output}");
    }
}
