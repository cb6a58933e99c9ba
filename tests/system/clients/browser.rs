//! A page on another origin, in Chromium.

use testbed::{Backend, BackendResponse, Browser};

use super::*;

const EXPOSE_HEADERS: &str = "Access-Control-Expose-Headers";

/// The backend exposes a header of its own, and so does nginx.
fn start_cross_origin_api(backend: &Backend) -> Nginx {
    build_site_config(
        "origin_limit_key $client header=X-Api-Key;
         origin_limit_zone $client zone=api:64k quota=1r/h tier=origin;
         origin_limit_zone $client zone=shield:64k rate=1r/h;
         origin_limit_zone $proxy_host zone=budget:64k quota=1r/h;
         origin_limit_headers x-ratelimit tier draft-10;
         upstream gated { server @BACKEND@; origin_limit zone=budget; }",
        "add_header Access-Control-Allow-Origin $http_origin always;
         add_header Access-Control-Allow-Credentials true always;
         add_header Access-Control-Allow-Headers X-Api-Key always;
         add_header Access-Control-Expose-Headers X-Site always;
         add_header X-Site site always;
         add_header X-Private private always;
         location /origin { origin_limit zone=api; proxy_pass http://@BACKEND@; }
         location /edge   { origin_limit zone=shield; proxy_pass http://@BACKEND@; }
         location /gate   { if ($request_method = OPTIONS) { return 204; } proxy_pass http://gated; }",
    )
    .set("BACKEND", backend.addr())
    .start()
}

#[test]
fn browser_reads_exposed_headers_and_preflights_are_not_charged() {
    let backend = Backend::start(|_| {
        BackendResponse::ok()
            .header(EXPOSE_HEADERS, "X-Own")
            .header("X-Own", "own")
    });
    let (nginx, browser) = (start_cross_origin_api(&backend), Browser::start());
    browser.open(&format!("http://app.test:{}/", backend.addr().port()));
    let mut fetches = 0;
    let mut assert_reads = |path: &str, status: u16, expected: &str| {
        // A new URL each time, or the browser would cache the preflight.
        fetches += 1;
        let seen = browser.execute_script(&format!(
            r#"return fetch("{}", {{credentials: "include", headers: {{"X-Api-Key": "alice"}}}})
                   .then(response => [response.status, [...response.headers.keys()]]);"#,
            nginx.url(&format!("{path}?{fetches}"))
        ));
        let names = seen[1].as_array().unwrap().iter().filter_map(Value::as_str);
        let names = Vec::from_iter(names.filter(|name| !name.starts_with("content-")));
        assert_eq!(
            (&seen[0], &*names.join(" ")),
            (&json!(status), expected),
            "{path}"
        );
    };
    let quota = "x-ratelimit-limit x-ratelimit-remaining x-ratelimit-reset x-ratelimit-tier x-site";
    assert_reads(
        "/origin",
        200,
        &format!("ratelimit ratelimit-policy x-own {quota}"),
    );
    assert_reads(
        "/origin",
        429,
        &format!(
            "ratelimit ratelimit-policy retry-after {}",
            quota.replace("x-site", "x-should-retry x-site")
        ),
    );
    assert_reads("/edge", 200, "x-own x-site");
    assert_reads(
        "/edge",
        429,
        "retry-after x-ratelimit-tier x-should-retry x-site",
    );
    assert_reads("/gate", 200, "x-origin-limiter x-own x-site");
    assert_reads(
        "/gate",
        503,
        "retry-after x-origin-limiter x-ratelimit-tier x-should-retry x-site",
    );

    let is_preflight = |request: &&testbed::ReceivedRequest| request.method == "OPTIONS";
    assert_eq!(
        backend
            .get_received_requests()
            .iter()
            .filter(is_preflight)
            .count(),
        4
    );
    assert_eq!(get_usage(&nginx, "api", "127.0.0.1"), 0);
}

#[test]
fn omits_expose_headers_without_origin() {
    let backend = Backend::start_ok();
    let nginx = start_cross_origin_api(&backend);
    for status in [200, 429] {
        let response = nginx.get("/origin");
        assert_eq!(
            (response.status, response.header(EXPOSE_HEADERS)),
            (status, Some("X-Site"))
        );
    }
}
