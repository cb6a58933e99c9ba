//! Protocols, buffers and filters between the client and the backend.

use std::process::Command;

use testbed::{Backend, BackendResponse, Certificates, http3};

use super::*;

const METER: &str = "origin_limit zone=z meter=tokens;";

fn run_curl(url: &str, options: &[&str]) -> String {
    let output = Command::new("curl")
        .args([
            "--disable",
            "--silent",
            "--show-error",
            "--noproxy",
            "*",
            "--max-time",
            "60",
            url,
        ])
        .args(options)
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn passes_the_backends_bytes_without_the_usage_that_it_requested() {
    let server = ModelServer::start();
    for directives in [
        "",
        "proxy_buffering off; proxy_buffer_size 1k; proxy_busy_buffers_size 4k;",
    ] {
        let nginx =
            build_config(&server, None, MONTHLY_QUOTA, &[METER, directives].concat()).start();
        for (index, chunk_size) in [1, 7, 100, 100_000].into_iter().enumerate() {
            for options in [json!(null), json!({"include_usage": true})] {
                let (mut body, key) = (build_body(true), format!("{index}{options}"));
                body["stream_options"] = options;
                let request = build_request(CHAT_PATH, &key, &body)
                    .header("X-Input-Tokens", "77")
                    .header("X-Chunk-Size", chunk_size.to_string());
                let expected = Connection::open(server.addr()).send(&request).text();
                assert_eq!(nginx.send(&request).text(), expected);
                wait_for_usage(&nginx, &key, 97);
            }
        }
    }
}

#[test]
fn leaves_the_request_unchanged_with_request_usage_off() {
    let server = ModelServer::start();
    let directives = [METER, "origin_limit_request_usage off;"].concat();
    let nginx = build_config(&server, None, MONTHLY_QUOTA, &directives).start();
    nginx.send(&build_stream_request(CHAT_PATH, "a", 20).header("X-Input-Tokens", "77"));
    assert_eq!(
        server.get_last_request().body,
        build_body(true).to_string().as_bytes()
    );
    wait_for_usage(&nginx, "a", 120);
}

#[test]
fn meters_every_protocol_with_gzip_and_auth_request() {
    let server = ModelServer::start();
    let directives = [
        METER,
        "gzip on; gzip_types *; auth_request /auth; add_header X-Model $origin_limit_model;",
    ]
    .concat();
    let nginx = build_config(&server, None, MONTHLY_QUOTA, &directives)
        .replace(
            "location = /usage",
            "location = /auth { return 204; } location = /usage",
        )
        .start();
    let clients: [(_, &[&str]); 4] = [
        (nginx.addr(), &[]),
        (nginx.addr(), &["--header", "Transfer-Encoding: chunked"]),
        (nginx.addr(), &["--header", "Expect: 100-continue"]),
        (nginx.addr2(), &["--http2-prior-knowledge"]),
    ];
    for length in [10, 200_000] {
        let mut body = json!({"model": "m", "stream": true, "stream_options": {"include_usage": false}, "user": "x".repeat(length)});
        let path = nginx.directory().join("body.json");
        std::fs::write(&path, body.to_string()).unwrap();
        body["stream_options"]["include_usage"] = true.into();
        for (index, (address, options)) in clients.into_iter().enumerate() {
            let (key, data) = (format!("{index}-{length}"), format!("@{}", path.display()));
            let common = [
                "--include",
                "--compressed",
                "--data-binary",
                &data,
                "--header",
                &format!("X-Key: {key}"),
            ];
            let response = run_curl(
                &format!("http://{address}{CHAT_PATH}"),
                &[&common, options].concat(),
            )
            .to_lowercase();
            assert!(
                response.contains("content-encoding: gzip") && response.contains("x-model: m\r\n"),
                "{response}"
            );
            assert!(response.ends_with("[done]\n\n") && !response.contains("total_tokens"));
            let received = server.get_last_request();
            assert_eq!(received.headers.get("Accept-Encoding"), Some("identity"));
            assert!(serde_json::from_slice::<Value>(&received.body).unwrap() == body);
            wait_for_usage(&nginx, &key, 120);
        }
    }
}

#[test]
fn ends_a_cut_stream_cleanly_over_http2_with_gzip() {
    let server = ModelServer::start();
    let directives = "origin_limit zone=z meter=tokens cutoff; gzip on; gzip_types *;";
    let nginx = build_config(&server, None, "quota=1500r/h", directives).start();
    let (url, body) = (
        format!("http://{}{CHAT_PATH}", nginx.addr2()),
        build_body(true).to_string(),
    );
    let options = [
        "--http2-prior-knowledge",
        "--compressed",
        "--data",
        &body,
        "--header",
        "X-Key: a",
        "--header",
        "X-Output-Tokens: 9000",
    ];
    assert!(run_curl(&url, &options).ends_with("\"zone\":\"z\"}}\n\n"));
}

#[testbed::requires(http3)]
#[test]
fn meters_a_stream_over_http3() {
    let (server, certificates) = (ModelServer::start(), Certificates::generate());
    let body = json!({"model": "m", "stream": true, "prompt": "x".repeat(100_000)});
    let nginx = build_config(&server, None, MONTHLY_QUOTA, METER)
        .replace("$http_x_key", "constant")
        .replace(
            "listen @ADDR@;",
            &format!(
                "listen @ADDR@; {}",
                http3::format_listen_directives(&certificates)
            ),
        )
        .file("body.json", body.to_string())
        .start();
    let data_option = format!("--data={}", nginx.directory().join("body.json").display());
    let responses =
        http3::send_with_options(&nginx, &[CHAT_PATH], &["--http-method=POST", &data_option]);
    assert_eq!(responses[0].status, 200);
    assert_eq!(wait_for_log_lines(&nginx, 1), ["200 m 100 20"]);
    wait_for_usage(&nginx, "", 120);
}

#[test]
fn reads_usage_from_a_temporary_file_and_keeps_the_reservation_if_it_is_compressed() {
    let body =
        json!({"data": "0".repeat(8_000_000), "usage": {"prompt_tokens": 55, "total_tokens": 55}})
            .to_string();
    let response = BackendResponse::ok().body(body.clone());
    let backend = Backend::start(move |request| match request.headers.get("X-Key") {
        Some("compressed") => BackendResponse::ok().header("Content-Encoding", "gzip"),
        _ => response.clone(),
    });
    let nginx = build_config(
        &ModelServer::start(),
        None,
        MONTHLY_QUOTA,
        &[METER, "sendfile on;"].concat(),
    )
    .set("MODEL", backend.addr())
    .start();
    let mut connection = nginx.connect();
    connection.write(&build_request("/v1/embeddings", "a", &build_body(false)));
    nginx.wait_for_log("an upstream response is buffered to a temporary file");
    assert!(connection.read().body == body.as_bytes());
    wait_for_usage(&nginx, "a", 55);

    nginx.send(&build_request(CHAT_PATH, "compressed", &build_body(false)));
    nginx.wait_for_log("cannot read the usage of a compressed response");
    wait_for_usage(&nginx, "compressed", 1124);
}
