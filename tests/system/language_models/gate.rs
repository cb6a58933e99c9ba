//! `meter=` in an `upstream` block, and with retries and the queue.

use std::io::Write;

use testbed::{Backend, BackendResponse};

use super::*;

fn set_upstream(config: Config, directives: &str) -> Config {
    config.replace("server @MODEL@; keepalive 4;", directives)
}

#[test]
fn meters_and_cuts_off_at_the_gate() {
    let (server, redis) = (ModelServer::start(), Redis::start());
    for redis in [None, Some(&redis)] {
        let config = build_config(&server, redis, "quota=4000r/h", "");
        let nginx = set_upstream(
            config,
            "server @MODEL@; origin_limit zone=z meter=tokens cutoff;",
        )
        .start();
        let request = build_stream_request(CHAT_PATH, "a", 1500).header("X-Input-Tokens", "77");
        let body = nginx
            .send(&request.header("Accept-Encoding", "gzip"))
            .text();
        assert!(body.ends_with("[DONE]\n\n") && !body.contains("total_tokens"));
        assert_eq!(
            server.get_last_request().headers.get("Accept-Encoding"),
            Some("identity")
        );
        wait_for_usage(&nginx, "a", 1577);

        assert!(
            nginx
                .send(&build_stream_request(CHAT_PATH, "a", 5000))
                .text()
                .contains("over_limit")
        );
        let refusal = nginx.send(&build_stream_request("/v1/messages", "a", 1));
        assert_eq!(
            (refusal.status, &refusal.json()["error"]["type"]),
            (503, &json!("overloaded_error"))
        );
    }
}

#[test]
fn charges_a_retried_request_once_and_resends_its_edited_body() {
    let (server, failing_server) = (
        ModelServer::start(),
        Backend::start(|_| BackendResponse::status(503)),
    );
    let servers = format!(
        "server {} max_fails=0; server @MODEL@ backup;",
        failing_server.addr()
    );
    let (meter, retry) = (
        "origin_limit zone=z meter=tokens;",
        "proxy_next_upstream http_503 non_idempotent;",
    );
    for (location_meter, gate_meter) in [(meter, ""), ("", meter)] {
        // The reservation is the whole limit, so a second one would be refused.
        let config = build_config(
            &server,
            None,
            "quota=1000r/h",
            &[location_meter, retry].concat(),
        );
        let nginx = set_upstream(config, &[&servers, gate_meter].concat()).start();
        for (key, length) in [("memory", 10), ("file", 100_000)] {
            let mut body =
                json!({"stream": true, "stream_options": null, "user": "x".repeat(length)});
            let request = build_request(CHAT_PATH, key, &body).header("X-Input-Tokens", "77");
            assert_eq!(nginx.send(&request).status, 200);
            body["stream_options"] = json!({"include_usage": true});
            assert!(server.get_last_request().body == body.to_string().as_bytes());
            wait_for_usage(&nginx, key, 97);
        }
    }
    assert_eq!(failing_server.request_count(), 4);
}

#[test]
fn charges_a_queued_request_only_if_it_is_forwarded() {
    let server = ModelServer::start();
    let config = build_config(
        &server,
        None,
        MONTHLY_QUOTA,
        "origin_limit zone=z meter=tokens;",
    );
    let config = add_http_directives(config, "origin_limit_zone all zone=gpu:64k concurrency=1;");
    let nginx = set_upstream(
        config,
        "server @MODEL@; origin_limit zone=gpu; origin_limit_queue 10 timeout=60s;",
    )
    .start();
    let _first = open_paused_stream(&nginx, build_stream_request(CHAT_PATH, "first", 20), 1);
    let [aborted, mut served] = ["aborted", "served"].map(|key| {
        let mut connection = nginx.connect();
        connection.write(&build_stream_request(CHAT_PATH, key, 20));
        wait_for_usage(&nginx, key, 1124);
        connection
    });
    drop(aborted);
    wait_for_usage(&nginx, "aborted", 0);
    server.latch().open();
    assert!(served.read().text().ends_with("[DONE]\n\n"));
    wait_for_usage(&nginx, "served", 120);
}

#[test]
fn meters_an_unbuffered_request_body_at_the_gate() {
    let server = ModelServer::start();
    let config = build_config(&server, None, MONTHLY_QUOTA, "proxy_request_buffering off;");
    let nginx = set_upstream(config, "server @MODEL@; origin_limit zone=z meter=tokens;").start();
    let body = json!({"prompt": "x".repeat(900_000)});
    assert_eq!(
        nginx.send(&build_request(CHAT_PATH, "a", &body)).status,
        200
    );
    assert!(server.get_last_request().body == body.to_string().as_bytes());
    wait_for_usage(&nginx, "a", 120);

    // A chunked body has no length at admission, and this stream reports no usage.
    let body = json!({"prompt": "x".repeat(400_000), "stream": true}).to_string();
    let head = Request::new("POST", CHAT_PATH)
        .header("X-Key", "b")
        .header("Transfer-Encoding", "chunked");
    let mut connection = nginx.connect();
    connection.write(&head);
    write!(
        connection.stream().get_mut(),
        "{:x}\r\n{body}\r\n0\r\n\r\n",
        body.len()
    )
    .unwrap();
    assert_eq!(connection.read().status, 200);
    wait_until("the estimate", || {
        (100_020..100_100).contains(&get_usage(&nginx, "b"))
    });
}
