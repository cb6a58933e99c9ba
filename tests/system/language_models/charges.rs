//! Reservations, growth and final costs.

use super::*;

const METER: &str = "origin_limit zone=z meter=tokens;";
const WINDOW_QUOTA: &str = "quota=10000000r/h";

#[test]
fn charges_the_reported_usage_of_each_api() {
    let (server, redis) = (ModelServer::start(), Redis::start());
    for redis in [None, Some(&redis)] {
        let nginx = build_config(&server, redis, WINDOW_QUOTA, METER).start();
        for (index, path) in STREAM_PATHS.into_iter().enumerate() {
            let object_path = path.replace("streamGenerate", "generate");
            let object_request = build_request(&object_path, path, &build_body(false));
            for request in [
                build_stream_request(path, path, 900),
                object_request.header("X-Output-Tokens", "900"),
            ] {
                assert_eq!(
                    nginx
                        .send(&request.header("X-Input-Tokens", "30000"))
                        .status,
                    200
                );
            }
            wait_for_usage(&nginx, path, 2 * 30_900);
            assert_eq!(
                wait_for_log_lines(&nginx, 2 * index + 2)[2 * index..],
                ["200 large-1 30000 900"; 2]
            );
        }
    }
}

#[test]
fn reserves_the_input_estimate_plus_the_output_maximum() {
    let server = ModelServer::start();
    let nginx = build_config(&server, None, MONTHLY_QUOTA, METER).start();
    let image = json!([{"content": [{"image_url": {"url": "A".repeat(400_000)}}]}]);
    for (key, members, expected) in [
        ("default", json!({}), 100 + 1024),
        ("maximum", json!({"max_tokens": 5000, "n": 3}), 100 + 15_000),
        (
            "stream",
            json!({"max_tokens": 5000, "n": 3, "stream": true}),
            100 + 3072,
        ),
        (
            "image",
            json!({"max_tokens": 10, "messages": image}),
            256 + 10,
        ),
        ("capped", json!({"max_tokens": 1e12}), 10_000_000),
    ] {
        let mut body = build_body(false);
        body.as_object_mut()
            .unwrap()
            .extend(members.as_object().unwrap().clone());
        let response = nginx.send(&build_request(CHAT_PATH, key, &body));
        assert_eq!(
            10_000_000 - response.parse_integer_header("X-RateLimit-Remaining"),
            expected,
            "{key}"
        );
        wait_for_usage(&nginx, key, 120);
    }
}

#[test]
fn caps_the_reservation_at_an_override() {
    let server = ModelServer::start();
    let nginx = build_config(&server, None, MONTHLY_QUOTA, METER).start();
    call_api(
        &nginx,
        json!({"action": "override", "zone": "z", "key": "a", "limit": 500, "for": "10m"}),
    );
    assert_eq!(
        nginx.send(&build_stream_request(CHAT_PATH, "a", 20)).status,
        200
    );
    wait_for_usage(&nginx, "a", 120);
}

#[test]
fn charges_nothing_without_generation_and_the_reservation_without_usage() {
    let server = ModelServer::start();
    let nginx = build_config(&server, None, MONTHLY_QUOTA, METER).start();
    let post = |path: &str| Request::post(path, build_body(false).to_string());
    let mut background_body = build_body(false);
    background_body["background"] = true.into();
    let cases = [
        (Request::get("/v1/models"), 0),
        (Request::get("/v1/responses/resp_1"), 0),
        (Request::get(CHAT_PATH), 0),
        (post("/v1/messages/count_tokens"), 0),
        (post(CHAT_PATH).header("X-Status", "400"), 0),
        (post(CHAT_PATH).header("X-Status", "503"), 0),
        (post(CHAT_PATH).header("X-Status", "200"), 1124),
        (post("/v1/images/generations"), 1124),
        (
            Request::post("/v1/responses", background_body.to_string()),
            get_initial_usage("/v1/responses") + 1024,
        ),
    ];
    for (index, (request, expected)) in cases.into_iter().enumerate() {
        let key = index.to_string();
        nginx.send(&request.header("X-Key", &key));
        wait_for_log_lines(&nginx, index + 1);
        assert_eq!(get_usage(&nginx, &key), expected, "case {index}");
    }
}

#[test]
fn charges_input_and_output_so_far_after_a_disconnect() {
    let (server, redis) = (ModelServer::start(), Redis::start());
    for (redis, directives) in [
        (None, "proxy_buffering on;"),
        (Some(&redis), "proxy_buffering off;"),
    ] {
        let nginx =
            build_config(&server, redis, WINDOW_QUOTA, &[METER, directives].concat()).start();
        for path in STREAM_PATHS {
            let connection =
                open_paused_stream(&nginx, build_stream_request(path, path, 5000), 2000);
            // The stream has outgrown its reservation, and is charged at most 1/8 ahead.
            wait_until("the growth", || {
                (2092..2400).contains(&get_usage(&nginx, path))
            });
            drop(connection);
            wait_for_usage(&nginx, path, get_initial_usage(path) + 2000);
        }
    }
}

#[test]
fn charges_the_input_if_the_client_leaves_before_the_header() {
    let server = ModelServer::start();
    let nginx = build_config(&server, None, MONTHLY_QUOTA, METER).start();
    let mut connection = nginx.connect();
    connection
        .write(&build_request(CHAT_PATH, "a", &build_body(false)).header("X-Pause-After", "0"));
    wait_until("the request", || server.get_request_count() == 1);
    drop(connection);
    assert_eq!(wait_for_log_lines(&nginx, 1), ["499 large-1 100 0"]);
    wait_for_usage(&nginx, "a", 100);
}

#[test]
fn refunds_growth_that_the_estimate_overstated() {
    let (server, redis) = (ModelServer::start(), Redis::start());
    for redis in [None, Some(&redis)] {
        for (index, quota) in [WINDOW_QUOTA, MONTHLY_QUOTA, "quota=5000r/h"]
            .into_iter()
            .enumerate()
        {
            let (nginx, key) = (
                build_config(&server, redis, quota, METER).start(),
                index.to_string(),
            );
            // Each token is estimated as five.
            let request =
                build_stream_request(CHAT_PATH, &key, 2000).header("X-Token", "x".repeat(20));
            assert!(nginx.send(&request).text().ends_with("[DONE]\n\n"));
            wait_for_usage(&nginx, &key, 2100);
        }
    }
}

#[test]
fn prices_each_model_and_counts_it_in_the_metrics() {
    let server = ModelServer::start();
    let directives =
        "origin_limit zone=z meter=price; origin_limit zone=output meter=output_tokens;";
    let nginx = add_http_directives(
        build_config(&server, None, MONTHLY_QUOTA, directives),
        "origin_limit_price large-* input=3 cached_input=0.3 output=15;
         origin_limit_price small input=0.15 output=20;
         map $origin_limit_model $family { ~^large large; default rest; }
         origin_limit_zone $family zone=output:1m quota=100000r/h tier=origin;",
    )
    .start();
    let send_message = |model: &str, status: Option<&str>| {
        let mut body = build_body(false);
        body["model"] = model.into();
        let request = build_request("/v1/messages", model, &body).header("X-Input-Tokens", "102");
        nginx.send(&status.into_iter().fold(request, |request, status| {
            request.header("X-Status", status)
        }))
    };
    // Each has 51 uncached and 51 cached input tokens, and 20 output tokens.
    for (model, cost, earlier_output) in [("large-1", 469, 0), ("small", 416, 0), ("a\"b", 569, 20)]
    {
        let response = send_message(model, None);
        let remaining =
            response.parse_integer_header("anthropic-ratelimit-output-tokens-remaining");
        assert_eq!(remaining, 100_000 - 1024 - earlier_output);
        wait_for_usage(&nginx, model, cost);
    }
    nginx.wait_for_log(r#"model "a\"b" has no origin_limit_price"#);

    nginx.reload();
    send_message("missing", Some("404"));
    for index in 0..110 {
        send_message(&format!("large-x{index}"), None);
    }
    wait_for_log_lines(&nginx, 114);
    let metrics = nginx.get("/metrics").text();
    for line in [
        r#"origin_limiter_cost_millionths_total{model="large-1"} 469"#,
        r#"origin_limiter_input_tokens_total{model="a\"b"} 102"#,
        r#"origin_limiter_cached_input_tokens_total{model="small"} 51"#,
        r#"origin_limiter_output_tokens_total{model="other"} 260"#,
    ] {
        assert!(
            metrics.lines().any(|other| other == line),
            "{line} is not in {metrics}"
        );
    }
    assert_eq!(
        metrics.matches("origin_limiter_cutoffs_total{").count(),
        101
    );
}
