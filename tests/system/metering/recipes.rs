//! The configurations of docs/recipes.md, tested with curl and a browser.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener};
use std::process::{Command, Stdio};
use std::thread;

use testbed::{Browser, Latch, run_concurrently};

use super::*;

fn build_curl_command(url: &str, options: &[&str]) -> Command {
    let mut command = Command::new("curl");
    command
        .args(["--silent", "--noproxy", "*", "--max-time", "20", url])
        .args(options);
    command
}

/// Requests `url` with curl, and returns the status code and the body.
fn fetch_url(url: &str, options: &[&str]) -> (u16, String) {
    let output = build_curl_command(url, options)
        .args(["--write-out", "%{http_code}"])
        .output()
        .unwrap();
    let mut body = String::from_utf8(output.stdout).unwrap();
    (body.split_off(body.len() - 3).parse().unwrap(), body)
}

#[track_caller]
fn wait_for_zone_usage(nginx: &Nginx, zone: &str, key: &str, expected_usage: u64) {
    let query = json!({"action": "lookup", "zone": zone, "key": key}).to_string();
    let url = format!("http://{}/status", nginx.addr2());
    wait_until(
        &format!("the usage of {key} in {zone} to be {expected_usage}"),
        || {
            let (_, body) = fetch_url(
                &url,
                &[
                    "--header",
                    "Content-Type: application/json",
                    "--data",
                    &query,
                ],
            );
            serde_json::from_str::<Value>(&body).unwrap()["used"] == expected_usage
        },
    );
}

fn start_auth_and_api_backend() -> Backend {
    Backend::start(|request| {
        match (
            request.target.as_str(),
            request.headers.get("Authorization"),
        ) {
            ("/authenticate", Some("Bearer secret")) => BackendResponse::ok()
                .header("X-Customer", "acme")
                .header("X-Plan-Rate", "100r/s")
                .header("X-Plan-Burst", 50)
                .header("X-Plan-Month", "3.0")
                .header("X-Billing-Day", 17),
            ("/authenticate", _) => BackendResponse::status(401),
            ("/v1/broken", _) => BackendResponse::status(502),
            _ => BackendResponse::ok().header("Content-Type", "text/html"),
        }
    })
}

#[test]
fn paid_api_charges_monthly_quota_except_for_server_errors() {
    let backend = start_auth_and_api_backend();
    let nginx = Config::from_example("paid-api.conf", backend.addr()).start();
    let call_api = |path| {
        fetch_url(
            &nginx.url(path),
            &["--header", "Authorization: Bearer secret"],
        )
    };
    assert_eq!(fetch_url(&nginx.url("/usage"), &[]).0, 401);
    let paths = ["/v1/a", "/v1/broken", "/v1/broken", "/v1/b", "/v1/c"];
    assert_eq!(
        paths.map(|path| call_api(path).0),
        [200, 502, 502, 200, 200]
    );

    let (status, rejection) = call_api("/v1/d.html");
    let rejection: Value = serde_json::from_str(&rejection).unwrap();
    assert_eq!((status, &rejection["limit"]), (429, &json!("month")));
    let usage: Value = serde_json::from_str(&call_api("/usage").1).unwrap();
    assert_eq!([&usage["minute"]["used"], &usage["month"]["used"]], [5, 3]);
    let [retry_after, reset_seconds] =
        [&rejection["retry_after"], &usage["month"]["reset"]].map(|value| value.as_u64().unwrap());
    assert!(retry_after.abs_diff(reset_seconds) < 30);
}

#[test]
fn paid_api_exposes_quota_headers_and_errors_to_browser() {
    let backend = start_auth_and_api_backend();
    let page_url = format!("http://{}", backend.addr());
    let config = Config::from_example("paid-api.conf", backend.addr());
    let nginx = config.replace("https://app.example.com", &page_url).start();
    let browser = Browser::start();
    browser.open(&page_url);
    let actual = browser.execute_script(&format!(
        "return [1, 2, 3, 4].map(() => {{
             const call = new XMLHttpRequest();
             call.open('GET', '{}', false);
             call.setRequestHeader('Authorization', 'Bearer secret');
             call.send();
             const limit = call.status == 429 && JSON.parse(call.responseText).limit;
             return [call.getResponseHeader('{REMAINING_HEADER}'), call.getResponseHeader('Retry-After') > 0, limit];
         }})",
        nginx.url("/v1/")
    ));
    assert_eq!(
        actual,
        json!([
            ["2", false, false],
            ["1", false, false],
            ["0", false, false],
            ["0", true, "month"]
        ])
    );
}

/// Starts a server that streams 5,000 events. The path selects how it reports the token count:
/// `header`, `trailer` or `usage`. With `hold` in the path, it waits for `latch` after the events.
fn start_model_server(latch: Latch) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let handle_connection = move |mut stream: std::net::TcpStream, latch: Latch| {
        let mut lines = BufReader::new(stream.try_clone()?)
            .lines()
            .map_while(Result::ok);
        let request_line = lines.next().unwrap_or_default();
        lines.find(String::is_empty);
        let format_token_field = |name| {
            if request_line.contains(name) {
                "X-Tokens: 123\r\n"
            } else {
                ""
            }
        };
        write!(
            stream,
            "HTTP/1.1 200 OK\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n{}\r\n",
            format_token_field("header")
        )?;
        let mut send_chunk = |text: &str| write!(stream, "{:x}\r\n{text}\r\n", text.len());
        send_chunk(&"data: {\"content\":\"\\\"total_tokens\\\": 1,\"}\n\n".repeat(5000))?;
        if request_line.contains("hold") {
            latch.wait();
        }
        write!(stream, "0\r\n{}\r\n", format_token_field("trailer"))
    };
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let latch = latch.clone();
            thread::spawn(move || handle_connection(stream, latch));
        }
    });
    address
}

fn start_settling_proxy(server: SocketAddr, final_cost: &str, directives: &str) -> Nginx {
    Config::new(format!(
        "origin_limit_key $client bearer;
         origin_limit_zone $client zone=tokens:1m quota=50000r/m tier=origin;
         server {{
             listen @ADDR@; proxy_http_version 1.1; proxy_buffering off; {directives}
             location / {{ origin_limit zone=tokens cost=4000 settle={final_cost}; proxy_pass http://{server}; }}
         }}
         server {{ listen @ADDR2@; location = /status {{ origin_limit_api; }} }}"
    ))
    .start()
}

fn read_full_stream(nginx: &Nginx, path: &str, key: &str) {
    let header = format!("Authorization: Bearer {key}");
    assert_eq!(fetch_url(&nginx.url(path), &["--header", &header]).0, 200);
}

/// Reads the first event and disconnects.
fn abort_stream(nginx: &Nginx, path: &str, key: &str) {
    let options = [
        "--no-buffer",
        "--header",
        &format!("Authorization: Bearer {key}"),
    ];
    let mut client = build_curl_command(&nginx.url(path), &options)
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let first_line = BufReader::new(client.stdout.as_mut().unwrap())
        .lines()
        .next();
    assert!(first_line.unwrap().unwrap().starts_with("data:"));
    client.kill().unwrap();
    client.wait().unwrap();
}

#[test]
fn charges_tokens_from_header_or_keeps_reservation() {
    let latch = Latch::default();
    let server = start_model_server(latch.clone());
    let nginx = start_settling_proxy(server, "$upstream_http_x_tokens", "");
    read_full_stream(&nginx, "/v1/header", "completed");
    wait_for_zone_usage(&nginx, "tokens", "completed", 123);
    abort_stream(&nginx, "/v1/trailer/hold", "aborted");
    wait_for_zone_usage(&nginx, "tokens", "aborted", 4000);
    latch.open();
}

#[testbed::requires(proxy_trailers)]
#[test]
fn charges_tokens_from_trailer() {
    let server = start_model_server(Latch::default());
    let directives =
        "proxy_pass_trailers on; proxy_set_header Connection te; proxy_set_header TE trailers;";
    let nginx = start_settling_proxy(server, "$upstream_trailer_x_tokens", directives);
    read_full_stream(&nginx, "/v1/trailer", "with_trailer");
    wait_for_zone_usage(&nginx, "tokens", "with_trailer", 123);
}

#[test]
fn login_counts_only_failures_and_limits_concurrent_attempts() {
    let latch = Latch::default();
    let backend_latch = latch.clone();
    let backend = Backend::start(move |request| match request.headers.get("Authorization") {
        // Base64 of `alice:right`.
        Some("Basic YWxpY2U6cmlnaHQ=") => BackendResponse::ok(),
        _ => {
            backend_latch.wait();
            BackendResponse::status(401)
        }
    });
    let nginx = Config::from_example("login.conf", backend.addr()).start();
    let attempt_login =
        |user: &str| fetch_url(&nginx.url("/login"), &["--request", "POST", "--user", user]).0;
    assert_eq!([(); 8].map(|()| attempt_login("alice:right")), [200; 8]);

    let attempts = thread::scope(|scope| {
        let attempts = scope
            .spawn(|| run_concurrently(20, |index| attempt_login(&format!("bob:guess{index}"))));
        wait_until("15 rejections", || {
            nginx.find_log_lines("limiting requests").len() == 15
        });
        latch.open();
        attempts.join().unwrap()
    });
    assert_eq!(attempts.iter().filter(|&&status| status == 401).count(), 5);
    assert_eq!(attempt_login("alice:right"), 200);
    wait_for_zone_usage(&nginx, "failures_by_address", "127.0.0.1", 5);

    let spray_statuses =
        Vec::from_iter((0..16).map(|index| attempt_login(&format!("user{index}:password"))));
    assert_eq!(spray_statuses, [[401; 15].as_slice(), &[429]].concat());
}
