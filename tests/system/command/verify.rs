//! `verify` against nginx on the real clock. The command's unit tests cover each rule's failure.

use testbed::{Backend, BackendResponse, Certificates, Config, Port};

use super::*;

const KEY_HEADER: &str = "X-Api-Key: s3cret";

fn build_layered_config(edge_zone: &str, edge_limit: &str, listen: &str) -> Config {
    Config::new(format!(
        "origin_limit_zone $http_x_api_key zone=api:1m quota=20 window=4s tier=origin;
         {edge_zone}
         server {{ {listen} {edge_limit} location / {{ origin_limit zone=api; empty_gif; }} }}"
    ))
    .workers(2)
}

fn run_verify(url: &str, options: &[&str]) -> CommandOutput {
    run_command(
        &[
            &["verify", url, "--limit", "20 window=4s", "-H", KEY_HEADER],
            options,
        ]
        .concat(),
        b"",
    )
}

fn collect_rule_outcomes(output: &CommandOutput) -> Vec<String> {
    let format_outcome = |rule: &Value| {
        format!(
            "{} {}",
            rule["rule"].as_str().unwrap(),
            rule["outcome"].as_str().unwrap()
        )
    };
    output.json()["rules"]
        .as_array()
        .unwrap()
        .iter()
        .map(format_outcome)
        .collect()
}

#[test]
fn layered_limits_pass_verification_over_https() {
    let certificates = Certificates::generate();
    let listen = format!(
        "listen @ADDR@ ssl; ssl_certificate {}; ssl_certificate_key {};",
        certificates.cert.display(),
        certificates.key.display()
    );
    let edge = "origin_limit_zone $origin_limit_addr zone=edge:1m guards=api keys_per_ip=2;";
    let nginx = build_layered_config(edge, "origin_limit zone=edge;", &listen).start();
    let url = format!("https://{}/?token={SECRET}", nginx.addr());

    run_verify(&url, &[]).assert_fatal_error("certificate");
    let output = run_verify(
        &url,
        &[
            "--ca-file",
            certificates.ca.to_str().unwrap(),
            "--flood",
            "2000",
        ],
    );
    assert_eq!(output.exit_code, 0, "{output:?}");
    assert!(
        output
            .stdout
            .ends_with("7 hold, 0 violated, 0 unknown, 0 skipped\n"),
        "{output:?}"
    );
    assert!(output.stdout.contains("20 of 23 passed"), "{output:?}");
}

#[test]
fn detects_a_limit_req_edge_with_insufficient_burst() {
    let edge = "limit_req_zone $binary_remote_addr zone=edge:1m rate=6r/s;";
    let nginx = build_layered_config(
        edge,
        "limit_req zone=edge burst=5 nodelay;",
        "listen @ADDR@;",
    )
    .start();
    let output = run_verify(&nginx.url("/"), &["--json", "--flood", "500"]);
    assert_eq!(
        (output.exit_code, &output.json()["outcome"]),
        (1, &"violated".into())
    );
    for expected in [
        "burst violated",
        "origin-refuses violated",
        "edge-refuses holds",
        "edge-headers violated",
    ] {
        assert!(
            collect_rule_outcomes(&output)
                .iter()
                .any(|outcome| outcome == expected),
            "{expected}: {output:?}"
        );
    }
}

#[test]
fn stops_after_one_request_when_cost_exceeds_the_limit() {
    for status in [429, 403] {
        let backend = Backend::start(move |_| {
            BackendResponse::status(status)
                .header("X-RateLimit-Tier", "origin")
                .header("X-RateLimit-Limit", "20")
                .header("X-RateLimit-Remaining", "20")
                .body(r#"{"error":"exceeds_limit"}"#)
        });
        run_verify(&format!("http://{}/", backend.addr()), &[]).assert_fatal_error("whole limit");
        assert_eq!(backend.request_count(), 1);
    }
}

#[test]
fn invalid_arguments_and_unusable_targets_report_the_cause() {
    let closed_port = Port::reserve();
    let url = format!("http://{}/", closed_port.addr());
    run_verify(&url, &[]).assert_fatal_error("no answer from 127.0.0.1");
    run_verify(&url, &["-H", SECRET]).assert_fatal_error("header 2 is not of the form");
    run_verify(&url, &["--flood", "100001"]).assert_fatal_error("--flood");
    run_verify(&url.replace("http", "ftp"), &[]).assert_fatal_error("starts with http://");
    run_command(&["verify", &url, "--limit", "100001r/d"], b"").assert_fatal_error("smaller plan");

    let backend = Backend::start(move |_| BackendResponse::status(302).header("Location", &url));
    run_verify(&format!("http://{}/", backend.addr()), &[]).assert_fatal_error("answered 302");
    assert_eq!(
        backend.get_received_requests()[0].headers.get("X-Api-Key"),
        Some(SECRET)
    );
    assert_eq!(backend.request_count(), 1);
}

#[test]
fn verifies_a_calendar_quota_and_reports_a_settled_cost() {
    // The period must not end during the test.
    let hour = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() / 3_600 % 24;
    let timezone = if (6..18).contains(&hour) {
        "UTC"
    } else {
        "Etc/GMT+12"
    };
    let nginx = Config::new(format!(
        "origin_limit_zone $http_x_api_key zone=day:1m quota=20 period=day timezone={timezone} tier=origin;
         origin_limit_zone $http_x_api_key zone=tokens:1m quota=20 window=4s tier=origin;
         server {{
             listen @ADDR@;
             location /day    {{ origin_limit zone=day; empty_gif; }}
             location /tokens {{ origin_limit zone=tokens settle=$arg_cost; empty_gif; }}
         }}"
    ))
    .start();
    let output = run_command(
        &[
            "verify",
            &nginx.url("/day"),
            "--limit",
            "20 period=day",
            "-H",
            KEY_HEADER,
        ],
        b"",
    );
    assert!(
        output.exit_code == 0 && output.stdout.contains("20 of 23 passed"),
        "{output:?}"
    );
    run_verify(&nginx.url("/tokens?cost=5"), &[]).assert_fatal_error("2 requests have used 6");
    run_command(&["derive", "-", "--limit", "20 period=day"], b"")
        .assert_fatal_error("calendar quota");
}

#[test]
fn rate_beside_quotas_passes_verification() {
    let nginx = Config::new(
        "origin_limit_zone $http_x_api_key zone=second:1m rate=10r/s tier=origin;
         origin_limit_zone $http_x_api_key zone=window:1m quota=20 window=3s tier=origin;
         origin_limit_zone $http_x_api_key zone=day:1m    quota=1000000r/d tier=origin;
         server {
             listen @ADDR@;
             location / {
                 origin_limit zone=second burst=7 nodelay;
                 origin_limit zone=window;
                 origin_limit zone=day;
                 empty_gif;
             }
         }",
    )
    .start();
    let url = nginx.url("/");
    let mut arguments = vec!["verify", &url, "--json", "-H", KEY_HEADER];
    for limit in ["rate=10r/s burst=7", "20 window=3s", "1000000r/d"] {
        arguments.extend(["--limit", limit]);
    }
    let output = run_command(&arguments, b"");
    let outcomes = collect_rule_outcomes(&output);
    assert!(
        outcomes[..5]
            .iter()
            .all(|outcome| outcome.ends_with(" holds")),
        "{output:?}"
    );
}
