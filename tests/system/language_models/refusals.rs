//! Refusal bodies and headers, and the order of limits around the request body.

use std::io::Write;

use super::*;

#[test]
fn refuses_in_the_format_of_each_api() {
    let server = ModelServer::start();
    let nginx = build_config(
        &server,
        None,
        "quota=1200r/m",
        "origin_limit zone=z meter=tokens;",
    )
    .start();
    let first = nginx.send(&build_request(CHAT_PATH, "a", &build_body(false)));
    // The backend's own value is replaced.
    assert_eq!(first.header("x-ratelimit-limit-tokens"), Some("1200"));
    assert_eq!(first.header("x-ratelimit-remaining-tokens"), Some("76"));
    wait_for_usage(&nginx, "a", 120);

    let expected_members = [
        (
            "/error/code",
            "over_limit",
            Some("x-ratelimit-remaining-tokens"),
        ),
        ("/error/zone", "z", Some("x-ratelimit-remaining-tokens")),
        (
            "/error/type",
            "rate_limit_error",
            Some("anthropic-ratelimit-tokens-remaining"),
        ),
        ("/error/status", "RESOURCE_EXHAUSTED", None),
        ("/reason", "over_limit", None),
    ];
    for (path, (pointer, expected, header)) in STREAM_PATHS.into_iter().zip(expected_members) {
        let response = nginx.send(&build_stream_request(path, "a", 1));
        assert_eq!(
            (response.status, response.json().pointer(pointer)),
            (429, Some(&json!(expected)))
        );
        let seconds = response.parse_integer_header("Retry-After");
        assert_eq!(
            response.parse_integer_header("retry-after-ms"),
            seconds * 1000
        );
        assert_eq!(response.header("x-should-retry"), None);
        assert!(header.is_none_or(|name| response.header(name) == Some("1080")));
    }
}

#[test]
fn disables_retries_for_long_waits_in_any_location() {
    let server = ModelServer::start();
    for (quota, cost, expected) in [
        ("quota=1r/m", "1", None),
        ("quota=1r/h", "1", Some("false")),
        ("quota=1r/m", "2", Some("false")),
    ] {
        let nginx =
            build_config(&server, None, quota, "origin_limit zone=z cost=$arg_cost;").start();
        let request = Request::get(format!("/?cost={cost}")).header("X-Key", "a");
        let [_, response] = [(); 2].map(|()| nginx.send(&request));
        assert_eq!(
            (response.status, response.header("x-should-retry")),
            (429, expected)
        );
        assert!(
            response.json()["error"].is_string() && response.header("retry-after-ms").is_none()
        );
    }
}

#[test]
fn runs_other_limits_before_the_body_and_refunds_them_on_a_refusal() {
    let (server, redis) = (ModelServer::start(), Redis::start());
    for (redis, parameter) in [(None, ""), (Some(&redis), "redis=main")] {
        let directives = "origin_limit zone=tokens meter=tokens; origin_limit zone=z;";
        let nginx = add_http_directives(
            build_config(&server, redis, "quota=2r/h", directives),
            &format!("origin_limit_zone $origin_limit_model zone=tokens:1m quota=1200r/h tier=origin {parameter};"),
        )
        .start();
        let request = build_stream_request(CHAT_PATH, "a", 20);
        assert_eq!(nginx.send(&request).status, 200);
        assert_eq!(nginx.send(&request).json()["error"]["zone"], "tokens");
        wait_for_usage(&nginx, "a", 1);
        assert_eq!(
            nginx
                .send(&build_request(CHAT_PATH, "a", &json!({"model": "small"})))
                .status,
            200
        );

        // Only the header of this request is ever sent.
        let (mut connection, bytes) = (nginx.connect(), request.to_bytes());
        connection
            .stream()
            .get_mut()
            .write_all(&bytes[..bytes.len() - 400])
            .unwrap();
        assert_eq!(connection.read().json()["error"]["zone"], "z");
    }
}
