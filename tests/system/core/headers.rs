//! Rate limit response headers.

use testbed::{Backend, BackendResponse, http2};

use super::*;

fn get_quota_headers(response: &Response) -> [u64; 3] {
    [LIMIT_HEADER, REMAINING_HEADER, RESET_HEADER].map(|name| response.parse_integer_header(name))
}

/// Starts a backend that sends its own rate limit headers.
fn start_rate_limited_backend() -> Backend {
    Backend::start(|request| {
        let reply = match request.target.as_str() {
            "/refused" => BackendResponse::status(429).header(RETRY_AFTER_HEADER, 7),
            _ => BackendResponse::ok(),
        };
        reply
            .header(LIMIT_HEADER, 70)
            .header("x-ratelimit-remaining", 69)
            .header(RESET_HEADER, 7)
            .header(TIER_HEADER, "origin")
            .header("RateLimit", "\"backend\";r=69;t=7")
    })
}

#[test]
fn sends_origin_quota_headers_with_every_status() {
    let (_clock, nginx) = start_with_frozen_clock(build_server_config(
        "origin_limit_zone all zone=api:1m quota=9r/m tier=origin;",
        "origin_limit zone=api;
         location /gif { empty_gif; }
         location /broken { proxy_pass http://@ADDR3@; }
         location /moved { try_files /none =301; }",
    ));
    for (used, (target, status)) in (1..).zip([
        ("/gif", 200),
        ("/missing", 404),
        ("/broken", 502),
        ("/moved", 301),
    ]) {
        let response = nginx.get(target);
        assert_eq!(
            (response.status, get_quota_headers(&response)),
            (status, [9, 9 - used, 60])
        );
        assert_eq!(
            (
                response.header(TIER_HEADER),
                response.header(RETRY_AFTER_HEADER)
            ),
            (Some("origin"), None)
        );
    }
    assert_eq!(
        get_quota_headers(&http2::send(nginx.addr2(), &Request::get("/gif"))),
        [9, 4, 60]
    );
}

#[test]
fn reports_zone_with_lowest_remaining_quota() {
    let (clock, nginx) = start_with_frozen_clock(build_server_config(
        "origin_limit_zone all zone=second:1m quota=3r/s tier=origin;
         origin_limit_zone all zone=minute:1m quota=4r/m tier=origin;",
        "location / { origin_limit zone=minute; origin_limit zone=second; empty_gif; }",
    ));
    assert_eq!(get_quota_headers(&nginx.get("/")), [3, 2, 1]);
    assert_eq!(get_quota_headers(&nginx.get("/")), [3, 1, 1]);
    clock.advance(from_secs(1));
    assert_eq!(get_quota_headers(&nginx.get("/")), [4, 1, 59]);
}

#[test]
fn sends_edge_tier_only_on_rejection_and_no_edge_quota() {
    let nginx = build_server_config(
        "origin_limit_zone all zone=z:1m quota=1r/h; origin_limit_headers x-ratelimit tier draft-10;",
        "location / { origin_limit zone=z; empty_gif; }",
    )
    .start();
    let [admitted_response, rejection] = [nginx.get("/"), nginx.get("/")];
    assert_eq!(
        [
            admitted_response.header(TIER_HEADER),
            rejection.header(TIER_HEADER)
        ],
        [None, Some("edge")]
    );
    assert_no_quota_headers(&admitted_response);
    assert_no_quota_headers(&rejection);
}

#[test]
fn enables_headers_per_parameter_and_always_sends_retry_after() {
    for (parameters, expected) in [
        ("x-ratelimit", [true, false, false]),
        ("tier", [false, true, false]),
        ("draft-10", [false, false, true]),
        ("tier draft-10 x-ratelimit", [true; 3]),
        ("off", [false; 3]),
    ] {
        let nginx = build_server_config(
            &format!("origin_limit_zone all zone=z:1m quota=1r/h tier=origin; origin_limit_headers {parameters};"),
            "location / { origin_limit zone=z; empty_gif; }",
        )
        .start();
        for response in [nginx.get("/"), nginx.get("/")] {
            assert_eq!(
                [LIMIT_HEADER, TIER_HEADER, "RateLimit"]
                    .map(|name| response.header(name).is_some()),
                expected,
                "{parameters}"
            );
            assert_eq!(
                response.header(RETRY_AFTER_HEADER).is_some(),
                response.status == 429
            );
        }
    }
}

#[test]
fn names_policy_in_draft_10_fields() {
    let (clock, nginx) = start_with_frozen_clock(build_server_config(
        "origin_limit_zone all zone=api:1m quota=100r/m tier=origin; origin_limit_headers draft-10;",
        "location / { origin_limit zone=api; empty_gif; }",
    ));
    nginx.get("/");
    clock.advance(from_secs(15));
    let response = nginx.get("/");
    assert_eq!(
        response.header("RateLimit-Policy"),
        Some("\"api\";q=100;w=60")
    );
    assert_eq!(response.header("RateLimit"), Some("\"api\";r=98;t=45"));
}

#[test]
fn sends_json_rejection_unless_error_page_is_configured() {
    let backend = start_rate_limited_backend();
    for tier in ["edge", "origin"] {
        let (_clock, nginx) = start_with_frozen_clock(
            build_server_config(
                "origin_limit_zone $uri zone=z:1m quota=1r/m tier=@TIER@; origin_limit_jitter 0;",
                "origin_limit zone=z;
                 add_header Access-Control-Allow-Origin * always;
                 location /json { error_page 404 /error.html; empty_gif; }
                 location /file { error_page 429 /error.html; empty_gif; }
                 location /named { error_page 429 @error; empty_gif; }
                 location /proxied { error_page 429 /refused; empty_gif; }
                 location /refused { proxy_pass http://@BACKEND@; }
                 location @error { return 429 named; }",
            )
            .set("TIER", tier)
            .set("BACKEND", backend.addr())
            .file("html/error.html", "file"),
        );
        let json_body = r#"{"error":"rate_limited","retry_after":60}"#;
        for (target, expected_body) in [
            ("/json", json_body),
            ("/file", "file"),
            ("/named", "named"),
            ("/proxied", ""),
        ] {
            nginx.get(target);
            for rejection in [
                nginx.get(target),
                http2::send(nginx.addr2(), &Request::get(target)),
            ] {
                assert_eq!(
                    (rejection.status, rejection.text().trim_end()),
                    (429, expected_body),
                    "{tier}"
                );
                assert_eq!(
                    rejection.header("Content-Type") == Some("application/json"),
                    expected_body == json_body
                );
                assert_eq!(
                    (
                        rejection.parse_integer_header(RETRY_AFTER_HEADER),
                        rejection.header(TIER_HEADER)
                    ),
                    (60, Some(tier))
                );
                assert_eq!(rejection.header("Access-Control-Allow-Origin"), Some("*"));
                assert_eq!(
                    rejection.header(LIMIT_HEADER),
                    (tier == "origin").then_some("1"),
                    "{target}"
                );
            }
        }
    }
}

#[test]
fn replaces_backend_quota_headers_only_in_origin_tier() {
    let backend = start_rate_limited_backend();
    let (_clock, nginx) = start_with_frozen_clock(
        build_server_config(
            "origin_limit_zone all zone=api:1m quota=5r/m tier=origin;
             origin_limit_zone all zone=edge:1m quota=5r/m;",
            "location /origin { origin_limit zone=api; proxy_pass http://@BACKEND@; }
             location / { origin_limit zone=edge; proxy_pass http://@BACKEND@; }",
        )
        .set("BACKEND", backend.addr()),
    );
    let origin_response = nginx.get("/origin");
    assert_eq!(
        (
            get_quota_headers(&origin_response),
            origin_response.header(TIER_HEADER)
        ),
        ([5, 4, 60], Some("origin"))
    );
    assert_eq!(origin_response.header("RateLimit"), None);
    assert_eq!(get_quota_headers(&nginx.get("/")), [70, 69, 7]);
    let rejection = nginx.get("/refused");
    assert_eq!(
        (
            rejection.status,
            rejection.parse_integer_header(RETRY_AFTER_HEADER)
        ),
        (429, 7)
    );
    assert_eq!(
        (get_quota_headers(&rejection), rejection.header(TIER_HEADER)),
        ([70, 69, 7], Some("origin"))
    );
}

#[test]
fn strips_quota_headers_from_cached_response() {
    let backend = start_rate_limited_backend();
    let nginx = build_server_config(
        "origin_limit_zone $http_x_key zone=api:1m quota=5r/h tier=origin;
         origin_limit_zone all zone=edge:1m quota=50r/h;
         proxy_cache_path cache keys_zone=cache:1m;",
        "proxy_cache cache;
         proxy_cache_valid 1h;
         location /origin { origin_limit zone=api; proxy_pass http://@BACKEND@; }
         location /edge { origin_limit zone=edge; proxy_pass http://@BACKEND@; }",
    )
    .set("BACKEND", backend.addr())
    .start();
    let get_remaining = |key| {
        nginx
            .send(&Request::get("/origin").header("X-Key", key))
            .parse_integer_header(REMAINING_HEADER)
    };
    assert_eq!(["a", "a", "b", "a"].map(get_remaining), [4, 3, 4, 2]);
    assert_no_quota_headers(&nginx.get("/origin"));

    assert_eq!(
        nginx.get("/edge").parse_integer_header(REMAINING_HEADER),
        69
    );
    assert_no_quota_headers(&nginx.get("/edge"));
    assert_eq!(backend.request_count(), 2);
}
