//! `origin_limit_key` with a credential.

use testbed::{ConfigCheckResult, http2};

use super::*;

const HEADER_KEY_DIRECTIVE: &str = "origin_limit_key $client header=X-Api-Key;";

fn build_real_ip_header(address: &str) -> (&str, &str) {
    ("X-Real-IP", address)
}

#[test]
fn variable_falls_back_from_credential_to_address() {
    let nginx = build_site_config(
        "origin_limit_key $by_header header=X-Api-Key;
         origin_limit_key $by_bearer bearer ipv4=24 ipv6=48;",
        "location / { return 200 '$by_header|$by_bearer'; }",
    )
    .start();
    for (headers, keys) in [
        (
            &[(KEY, "a b"), ("Authorization", "bearer  T.k")][..],
            "a b|T.k",
        ),
        (&[], " 127.0.0.1| 127.0.0.0/24"),
        (
            &[(KEY, ""), ("Authorization", "Bearer")],
            " 127.0.0.1| 127.0.0.0/24",
        ),
        (
            &[("Authorization", "Basic YTpi")],
            " 127.0.0.1| 127.0.0.0/24",
        ),
        (
            &[("Authorization", "Bearertoken")],
            " 127.0.0.1| 127.0.0.0/24",
        ),
        (
            &[build_real_ip_header("2001:db8:1:2::3")],
            " 2001:db8:1:2::/64| 2001:db8:1::/48",
        ),
    ] {
        assert_eq!(nginx.send(&build_request("", headers)).text(), keys);
    }
}

#[test]
fn missing_credential_is_charged_to_the_address() {
    let (nginx, _redis) = start_every_zone_kind(HEADER_KEY_DIRECTIVE, "", "$client");
    for zone in list_zone_names() {
        let keyless = build_request(&zone, &[build_real_ip_header("192.0.2.1")]);
        assert_eq!(
            nginx.collect_statuses(&keyless, 4),
            [200, 200, 200, 429],
            "{zone}"
        );
        let status = |header| {
            nginx
                .send(&build_request(
                    &zone,
                    &[build_real_ip_header("192.0.2.1"), header],
                ))
                .status
        };
        assert_eq!(
            [(KEY, ""), (KEY, "alice")].map(status),
            [429, 200],
            "{zone}"
        );
        assert_eq!(
            nginx
                .send(&build_request(&zone, &[build_real_ip_header("192.0.2.2")]))
                .status,
            200
        );
    }
}

#[test]
fn credential_cannot_collide_with_an_address_key() {
    for (source, header, scheme) in [
        ("header=X-Api-Key", KEY, ""),
        ("bearer", "Authorization", "Bearer "),
    ] {
        let nginx = build_site_config(
            &format!(
                "origin_limit_key $client {source};
                 origin_limit_zone $client zone=z:64k quota=100r/h tier=origin;"
            ),
            "location / { origin_limit zone=z; empty_gif; }",
        )
        .start();
        for forged_key in ["192.0.2.1", " 192.0.2.1", "  192.0.2.1", "\t 192.0.2.1"] {
            let value = format!("{scheme}{forged_key}");
            nginx.send(&build_request("", &[(header, &value)]));

            // HTTP/2 carries spaces at the start of a value, which HTTP/1.1 drops.
            let frame =
                http2::encode_get_frame_with_headers(1, "/", &[(&header.to_lowercase(), &value)]);
            http2::send_frame(nginx.addr2(), &frame);
        }
        let keyless = nginx.send(&build_request("", &[build_real_ip_header("192.0.2.1")]));
        assert_eq!(keyless.parse_integer_header(REMAINING), 99, "{source}");
    }
}

#[test]
fn skips_only_cors_preflight_without_credential() {
    let nginx = build_site_config(
        &format!(
            "{HEADER_KEY_DIRECTIVE} origin_limit_zone $client zone=z:64k quota=100r/h tier=origin;"
        ),
        "location / { origin_limit zone=z; return 204; }",
    )
    .start();
    let origin = ("Origin", "http://app.test");
    let request_method = ("Access-Control-Request-Method", "GET");
    for (method, headers, is_counted) in [
        ("OPTIONS", &[origin, request_method][..], false),
        ("OPTIONS", &[origin, request_method, (KEY, "alice")], true),
        ("OPTIONS", &[origin], true),
        ("OPTIONS", &[], true),
        ("GET", &[origin, request_method], true),
    ] {
        let add = |request: Request, (name, value): &(&str, &str)| request.header(name, value);
        let response = nginx.send(&headers.iter().fold(Request::new(method, "/"), add));
        assert_eq!(
            (response.status, response.header(LIMIT).is_some()),
            (204, is_counted),
            "{method} {headers:?}"
        );
    }
}

#[test]
fn api_accepts_credential_or_address_as_key() {
    let (nginx, _redis) = start_every_zone_kind(HEADER_KEY_DIRECTIVE, "", "$client");
    for zone in list_zone_names() {
        for (header, typed) in [
            ((KEY, "alice"), "alice"),
            (build_real_ip_header("192.0.2.1"), "192.0.2.1"),
            (build_real_ip_header("2001:db8::7"), "2001:DB8:0::8"),
        ] {
            let request = build_request(&zone, &[header]);
            assert_eq!(nginx.collect_statuses(&request, 4), [200, 200, 200, 429]);
            assert_eq!(get_usage(&nginx, &zone, typed), 3, "{zone} {typed}");
            call_api(&nginx, "reset", &zone, typed);
            assert_eq!(nginx.send(&request).status, 200, "{zone} {typed}");
        }
    }
}

#[test]
fn api_accepts_bearer_token_without_scheme() {
    let (nginx, _redis) =
        start_every_zone_kind("origin_limit_key $client bearer;", "", "${client}");
    nginx.send(&build_request(
        "origin_quota",
        &[("Authorization", "Bearer alice")],
    ));
    nginx.collect_statuses(&build_request("origin_quota", &[]), 2);
    let usage = ["alice", "127.0.0.1"].map(|key| get_usage(&nginx, "origin_quota", key));
    assert_eq!(usage, [1, 2]);
}

#[test]
fn invalid_directive_fails_with_its_source_location() {
    for (arguments, quoted) in [
        ("client bearer", "client"),
        ("$client", "header=NAME"),
        ("$client cookie=", "cookie="),
        ("$client query=$name", "query=$name"),
        ("$client basic query=key", "exactly one"),
        ("$client address ignore_case", "ignore_case"),
        ("$client header=", "header="),
        ("$client 'header=X Api'", "X Api"),
        ("$client bearer address", "address"),
        ("$client ipv4=24", "address"),
        ("$client address ipv4=33", "33"),
        ("$client address ipv6=129", "129"),
        ("$remote_addr bearer", "remote_addr"),
        ("$client bearer; origin_limit_key $client address", "client"),
    ] {
        let ConfigCheckResult { ok, output } =
            Config::new(format!("origin_limit_key {arguments};")).check();
        assert!(
            !ok && output.contains(quoted) && output.contains("nginx.conf:"),
            "{arguments}: {output}"
        );
    }
}
