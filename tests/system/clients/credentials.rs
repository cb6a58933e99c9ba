//! One credential is one key, however the client encodes or repeats its header.

use testbed::http2;

use super::*;

const ALICE: (&str, &str) = (KEY, "alice");

#[track_caller]
fn assert_ambiguous(response: &Response, case: &str) {
    assert_eq!(
        (response.status, response.text().trim_end()),
        (400, r#"{"error":"ambiguous_key"}"#),
        "{case}"
    );
    assert_eq!(response.header("Content-Type"), Some("application/json"));
    assert_eq!(response.header(RETRY_AFTER), None);
}

fn assert_one_credential_is_one_key(http: &str, server: &str, key: &str) {
    let (nginx, _redis) = start_every_zone_kind(http, server, key);
    for zone in list_zone_names() {
        for headers in [
            &[ALICE, (KEY, "1")][..],
            &[("x-api-key", "2"), ALICE],
            &[ALICE, ALICE, (KEY, "Alice")],
            &[ALICE, (KEY, "")],
            &[(KEY, ""), ALICE],
        ] {
            let case = format!("{zone} {headers:?}");
            assert_ambiguous(&nginx.send(&build_request(&zone, headers)), &case);
        }
        let over_http2 = |headers| http2::send(nginx.addr2(), &build_request(&zone, headers));
        assert_ambiguous(&over_http2(&[ALICE, (KEY, "3")]), &zone);

        // The refusals were not charged, and a repeated equal value is the same key.
        let statuses = [
            nginx.send(&build_request(&zone, &[ALICE])).status,
            nginx.send(&build_request(&zone, &[ALICE; 2])).status,
            over_http2(&[ALICE; 3]).status,
            nginx.send(&build_request(&zone, &[ALICE; 4])).status,
            nginx.send(&build_request(&zone, &[(KEY, "bob")])).status,
        ];
        assert_eq!(statuses, [200, 200, 200, 429, 200], "{zone}");
    }
    assert!(!nginx.read_error_log().contains("alice"));
}

#[test]
fn normalizes_header_variable() {
    assert_one_credential_is_one_key("", "", "$http_x_api_key");
}

#[test]
fn normalizes_header_in_composite_key() {
    assert_one_credential_is_one_key("", "", "\"$scheme:${http_X_API_KEY}:v1\"");
}

#[test]
fn normalizes_header_in_origin_limit_key() {
    let http = "origin_limit_key $client header=X-Api-Key;";
    assert_one_credential_is_one_key(http, "", "$client");
}

#[test]
fn normalizes_header_through_map() {
    let http = r#"map $http_x_api_key $client { "" "address $origin_limit_addr"; default "key $http_x_api_key"; }"#;
    assert_one_credential_is_one_key(http, "", "$client");
}

#[test]
fn normalizes_header_through_set() {
    assert_one_credential_is_one_key("", "set $client $http_x_api_key;", "$client");
}

#[test]
fn normalizes_origin_limit_key_through_map() {
    let http = "origin_limit_key $client header=X-Api-Key;
                map $client $tenant { default tenant:$client; }";
    assert_one_credential_is_one_key(http, "", "$tenant");
}

#[test]
fn normalizes_header_at_gate_and_in_concurrency_zone() {
    let backend = testbed::Backend::start_ok();
    let nginx = build_site_config(
        "origin_limit_zone $http_x_api_key zone=fetches:64k quota=2r/h;
         origin_limit_zone $http_x_api_key zone=slots:64k concurrency=1;
         upstream gated { server @BACKEND@; origin_limit zone=fetches; }",
        "location /gate  { proxy_pass http://gated; }
         location /slots { origin_limit zone=slots; empty_gif; }",
    )
    .set("BACKEND", backend.addr())
    .start();
    for path in ["gate", "slots"] {
        assert_ambiguous(
            &nginx.send(&build_request(path, &[ALICE, (KEY, "1")])),
            path,
        );
    }
    let status = |count| {
        nginx
            .send(&build_request("gate", &vec![ALICE; count]))
            .status
    };
    assert_eq!([1, 2, 3].map(status), [200, 200, 503]);
    assert_eq!(backend.request_count(), 2);
}

#[test]
fn treats_underscore_and_hyphen_names_as_one_header() {
    let (nginx, _redis) =
        start_every_zone_kind("underscores_in_headers on;", "", "$http_x_api_key");
    let send = |other| nginx.send(&build_request("edge_quota", &[ALICE, ("X_Api_Key", other)]));
    assert_ambiguous(&send("1"), "underscores");
    assert_eq!(send("alice").status, 200);
    assert_eq!(get_usage(&nginx, "edge_quota", "alice"), 1);
}

#[test]
fn refuses_repeated_header_only_where_a_limit_reads_it() {
    let nginx = build_site_config(
        "origin_limit_zone $http_x_api_key zone=api:64k quota=3r/h;
         origin_limit_zone $remote_addr zone=address:64k quota=9r/h;",
        "location /api     { origin_limit zone=api; empty_gif; }
         location /dry     { origin_limit zone=api; origin_limit_dry_run on; empty_gif; }
         location /bypass  { origin_limit zone=api; origin_limit_bypass 1; empty_gif; }
         location /address { origin_limit zone=address; empty_gif; }
         location /free    { empty_gif; }",
    )
    .start();
    let status = |path| {
        nginx
            .send(&build_request(path, &[ALICE, (KEY, "1")]))
            .status
    };
    assert_eq!(
        ["api", "dry", "bypass", "address", "free"].map(status),
        [400, 200, 200, 200, 200]
    );
    let other_header = build_request("api", &[ALICE, ("X-Trace", "1"), ("X-Trace", "2")]);
    assert_eq!(nginx.send(&other_header).status, 200);
}

#[test]
fn leaves_list_headers_unchanged() {
    for (header, variable) in [
        ("X-Forwarded-For", "$http_x_forwarded_for"),
        ("Cookie", "$http_cookie"),
    ] {
        let nginx = build_site_config(
            &format!("origin_limit_zone {variable} zone=z:64k quota=3r/h;"),
            &format!("location / {{ origin_limit zone=z; return 200 {variable}; }}"),
        )
        .start();
        for values in [["a=1", "b=2"], ["a=1", "a=1"]] {
            let response = nginx.send(&build_request("", &values.map(|value| (header, value))));
            assert_eq!((response.status, response.body.len()), (200, 8), "{header}");
            assert_eq!(get_usage(&nginx, "z", &response.text()), 1, "{header}");
        }
    }
}

fn assert_scheme_is_normalized(http: &str, key: &str) -> (Nginx, Redis) {
    let (nginx, redis) = start_every_zone_kind(http, "", key);
    for zone in list_zone_names() {
        let with = |value| build_request(&zone, &[("Authorization", value)]);
        let status = |value| nginx.send(&with(value)).status;
        assert_eq!(["Bearer t", "bearer t", "BEARER   t"].map(status), [200; 3]);
        assert_eq!(["Bearer t", "bEaReR t", "Bearer  t"].map(status), [429; 3]);
        assert_eq!(http2::send(nginx.addr2(), &with("beareR t")).status, 429);
        assert_eq!(status("Bearer T"), 200, "{zone}");
    }
    (nginx, redis)
}

#[test]
fn normalizes_authorization_scheme_to_canonical_form() {
    let (nginx, _redis) = assert_scheme_is_normalized("", "$http_authorization");
    assert_eq!(get_usage(&nginx, "origin_shared_quota", "Bearer t"), 3);
    for (canonical, other) in [
        ("Basic YTpi", "basic  YTpi"),
        ("ApiKey k", "APIKEY k"),
        ("AWS4-HMAC-SHA256 k", "aws4-hmac-sha256 k"),
    ] {
        for value in [canonical, other] {
            nginx.send(&build_request("edge_quota", &[("Authorization", value)]));
        }
        assert_eq!(get_usage(&nginx, "edge_quota", canonical), 2, "{canonical}");
    }
    // Without a scheme, the whole value is the secret.
    for value in ["secret", "SECRET"] {
        nginx.send(&build_request("edge_quota", &[("Authorization", value)]));
        assert_eq!(get_usage(&nginx, "edge_quota", value), 1);
    }
}

#[test]
fn normalizes_scheme_in_origin_limit_key() {
    for source in ["bearer", "header=Authorization"] {
        assert_scheme_is_normalized(&format!("origin_limit_key $client {source};"), "$client");
    }
}

#[test]
fn normalizes_scheme_through_map() {
    let http = "map $http_authorization $client { default key:$http_authorization; }";
    assert_scheme_is_normalized(http, "$client");
}

/// The statuses of requests with these headers, under a quota of 1 on `$key`.
fn send_with_quota_of_one<const N: usize>(http: &str, requests: [&[(&str, &str)]; N]) -> [u16; N] {
    let http = format!("{http} origin_limit_zone $key zone=z:64k quota=1r/h;");
    let nginx = build_site_config(&http, "location / { origin_limit zone=z; empty_gif; }").start();
    requests.map(|headers| nginx.send(&build_request("", headers)).status)
}

#[test]
fn normalizes_spaces_after_any_scheme_through_map() {
    let map = r#"map $http_authorization $key { "~*^token (.+)$" $1; }"#;
    let sent = ["Token abc", "token  abc", "TOKEN \t abc"].map(|value| [("Authorization", value)]);
    assert_eq!(
        send_with_quota_of_one(map, sent.each_ref().map(|one| &one[..])),
        [200, 429, 429]
    );
}

#[test]
fn authorization_does_not_alter_an_unrelated_key() {
    let map = r#"map $http_authorization $key { default "acme corp"; }"#;
    let sent = ["x", "e c", "me corp"].map(|value| [("Authorization", value)]);
    assert_eq!(
        send_with_quota_of_one(map, sent.each_ref().map(|one| &one[..])),
        [200, 429, 429]
    );
}

#[test]
fn x_forwarded_user_is_not_a_list_header() {
    let (key, user) = (
        "origin_limit_key $key header=X-Forwarded-User;",
        ("X-Forwarded-User", "a"),
    );
    assert_eq!(
        send_with_quota_of_one(key, [&[user], &[user, user]]),
        [200, 429]
    );
}

#[test]
fn header_does_not_override_configured_variable() {
    let http = "geo $http_is_staff { default 0; } map $uri $key { default all; } origin_limit_bypass $http_is_staff;";
    assert_eq!(
        send_with_quota_of_one(http, [&[("Is-Staff", "1")]; 2]),
        [200, 429]
    );
}
