//! Limits on TLS connections, with OpenSSL's client.

use std::process::{Command, Stdio};

use testbed::Certificates;

use super::*;

/// Returns what the server sent, or `None` if the handshake failed.
fn connect_with_tls(nginx: &Nginx, server_name: &str) -> Option<String> {
    let output = Command::new("openssl")
        .args(["s_client", "-quiet", "-servername", server_name])
        .args(["-connect", &nginx.addr().to_string()])
        .stdin(Stdio::null())
        .output()
        .unwrap();
    let has_certificate = String::from_utf8_lossy(&output.stderr).contains("depth=0");
    has_certificate.then(|| String::from_utf8(output.stdout).unwrap())
}

fn format_certificate_directives(Certificates { cert, key, .. }: &Certificates) -> String {
    format!(
        "ssl_certificate {}; ssl_certificate_key {};",
        cert.display(),
        key.display()
    )
}

#[testbed::requires(stream)]
#[test]
fn refusal_precedes_the_handshake_in_both_tiers() {
    let (certificates, redis) = (Certificates::generate(), testbed::redis::Redis::start());
    for parameters in ["tier=edge", "tier=origin redis=main"] {
        let nginx = build_custom_config(
            &format!(
                "{} origin_limit_redis main {} timeout=10s;
                 origin_limit_zone $remote_addr zone=api:1m quota=1r/h {parameters};",
                format_certificate_directives(&certificates),
                redis.url()
            ),
            "listen @ADDR@ ssl; origin_limit zone=api; return hello;",
        )
        .start();
        assert_eq!(connect_with_tls(&nginx, "a.test").as_deref(), Some("hello"));
        assert_eq!(connect_with_tls(&nginx, "a.test"), None);
    }
}

#[testbed::requires(stream_server_name)]
#[test]
fn server_selected_by_sni_applies_its_own_limits() {
    let (certificates, redis) = (Certificates::generate(), testbed::redis::Redis::start());
    let nginx = build_custom_config(
        &format!(
            "{} origin_limit_redis main {} timeout=10s;
             origin_limit_zone $remote_addr zone=all:1m quota=4r/h;
             origin_limit_zone $remote_addr zone=api:1m quota=1r/h tier=origin redis=main;
             origin_limit zone=all;
             server {{ listen @ADDR@ ssl; return default; }}",
            format_certificate_directives(&certificates),
            redis.url()
        ),
        "listen @ADDR@ ssl; server_name a.test; origin_limit zone=api; return hello;",
    )
    .start();
    let replies = ["a.test", "a.test", "b.test", "b.test", "b.test"]
        .map(|name| connect_with_tls(&nginx, name));
    let expected = [
        Some("hello"),
        Some(""),
        Some("default"),
        Some("default"),
        None,
    ];
    assert_eq!(replies.each_ref().map(Option::as_deref), expected);
}
