//! `empty_key=skip|reject`, and the count of empty keys.

use testbed::{Backend, http2};

use super::*;

const ZONE_KINDS: [&str; 4] = [
    "quota=3r/h",
    "quota=3r/h tier=origin redis=main",
    "quota=$http_x_plan default=3 window=1h",
    "concurrency=3 tier=origin",
];

#[track_caller]
fn assert_missing_key(response: &Response, case: &str) {
    assert_eq!(
        (response.status, response.text().trim_end()),
        (403, r#"{"error":"missing_key"}"#),
        "{case}"
    );
    assert_eq!(
        [RETRY_AFTER, LIMIT].map(|name| response.header(name)),
        [None; 2]
    );
}

fn get_empty_key_count(nginx: &Nginx) -> u64 {
    let status = send_to_api(nginx, &Request::get("/status?format=json")).json();
    status["zones"][0]["empty_keys"].as_u64().unwrap()
}

#[test]
fn reject_refuses_an_empty_key_but_not_a_preflight() {
    let (redis, backend) = (Redis::start(), Backend::start_ok());
    for kind in ZONE_KINDS {
        let nginx = build_site_config(
            &format!(
                "{} origin_limit_zone $http_x_api_key zone=z:64k {kind} empty_key=reject;
                 upstream gated {{ server @BACKEND@; origin_limit zone=z; }}",
                format_redis_directive(&redis)
            ),
            "location /api   { origin_limit zone=z; proxy_pass http://@BACKEND@; }
             location /dry   { origin_limit zone=z dry_run; empty_gif; }
             location /gate  { proxy_pass http://gated; }
             location /usage { origin_limit_usage zone=z; }",
        )
        .set("BACKEND", backend.addr())
        .start();
        for path in ["api", "gate", "usage"] {
            let case = format!("{kind} /{path}");
            assert_missing_key(&nginx.send(&build_request(path, &[])), &case);
            let unlimited = build_request(path, &[(KEY, ""), ("X-Plan", "unlimited")]);
            assert_missing_key(&http2::send(nginx.addr2(), &unlimited), &case);
            assert_eq!(
                nginx.send(&build_request(path, &[(KEY, "alice")])).status,
                200
            );
        }
        assert_eq!(nginx.get("/dry").status, 200);

        let options = Request::new("OPTIONS", "/api").header("Origin", "http://app.test");
        assert_missing_key(&nginx.send(&options), kind);
        let preflight = options.header("Access-Control-Request-Method", "PUT");
        assert_eq!(nginx.send(&preflight).status, 200, "{kind}");
        // Two each at /api and /gate, the dry run, and the OPTIONS that is no preflight.
        assert_eq!(get_empty_key_count(&nginx), 6, "{kind}");
    }
    assert_eq!(backend.request_count(), 3 * ZONE_KINDS.len());
}

#[test]
fn skip_counts_each_request_once_across_redirects() {
    for parameter in ["", "empty_key=skip"] {
        let nginx = build_site_config(
            &format!("origin_limit_zone $http_x_api_key zone=z:64k quota=1r/h {parameter};"),
            "origin_limit zone=z;
             location /        { try_files /absent @target; }
             location @target  { empty_gif; }",
        )
        .start();
        assert_eq!(nginx.collect_statuses(&build_request("", &[]), 3), [200; 3]);
        assert_eq!(
            nginx.send(&build_request("", &[(KEY, "alice")])).status,
            200
        );
        let metrics = send_to_api(&nginx, &Request::get("/metrics")).text();
        assert!(
            metrics.contains("origin_limiter_empty_keys_total{zone=\"z\"} 3\n"),
            "{metrics}"
        );
    }
}

#[test]
fn grpc_call_gets_permission_denied_without_retry() {
    let nginx = build_site_config(
        "origin_limit_zone $http_x_api_key zone=z:64k quota=1r/h empty_key=reject;",
        "location / { origin_limit zone=z; empty_gif; }",
    )
    .start();
    let response =
        nginx.send(&Request::post("/", "").header("Content-Type", "application/grpc-web"));
    assert_eq!(
        ["grpc-status", "grpc-message", "grpc-retry-pushback-ms"].map(|name| response.header(name)),
        [Some("7"), Some("missing_key"), Some("-1")]
    );
}

#[test]
fn unknown_action_fails_the_configuration_check() {
    let check = Config::new("origin_limit_zone $uri zone=z:64k quota=1r/h empty_key=deny;").check();
    assert!(
        !check.ok && check.output.contains("reject"),
        "{}",
        check.output
    );
}
