//! TLS connections to Redis: server verification and client certificates.

mod self_signed;

use std::fs;

use testbed::redis::{Cluster, Redis, Sentinel, format_tls_settings};
use testbed::{Certificates, Config};

use super::nodes::{LONG_TIMEOUT, build_api_config, build_keyed_request, get_source};
use super::servers::{assert_shared, read_minimal_acl_user, with_tls};

/// Starts a node with the arguments `redis`, asserts that it uses the fallback, and returns the
/// logged error.
fn wait_for_connect_error(redis: &str) -> String {
    let nginx = build_api_config(&format!("{redis} {LONG_TIMEOUT}"), "quota=10r/h").start();
    assert_eq!(
        get_source(&nginx.send(&build_keyed_request("a"))),
        "fallback"
    );
    nginx.wait_for_log("is unavailable")
}

fn format_client_files(Certificates { cert, key, .. }: &Certificates) -> String {
    format!("cert_file={} key_file={}", cert.display(), key.display())
}

#[test]
fn verifies_server_certificate() {
    let (certificates, untrusted) = (Certificates::generate(), Certificates::generate());
    let redis = Redis::start_with_settings(&format!(
        "{}\nbind 127.0.0.1 127.0.0.2",
        format_tls_settings(&certificates)
    ));
    assert_shared(&with_tls(&redis.url(), &certificates));

    let wrong_host = with_tls(
        &redis.url().replace("127.0.0.1", "127.0.0.2"),
        &certificates,
    );
    let system_roots = redis.url().replace("redis://", "rediss://");
    for redis in [with_tls(&redis.url(), &untrusted), wrong_host, system_roots] {
        assert!(wait_for_connect_error(&redis).contains("certificate"));
    }
}

#[test]
fn presents_client_certificate() {
    let (certificates, untrusted) = (Certificates::generate(), Certificates::generate());
    let redis = Redis::start_with_settings(&format!(
        "{}\ntls-auth-clients yes",
        format_tls_settings(&certificates)
    ));
    let url = with_tls(&redis.url(), &certificates);
    assert_shared(&format!("{url} {}", format_client_files(&certificates)));
    for files in [String::new(), format_client_files(&untrusted)] {
        assert!(wait_for_connect_error(&format!("{url} {files}")).contains("cannot connect"));
    }

    // The key and the certificate in one file, with a byte order mark and CRLF line endings.
    let combined_pem =
        [&certificates.key, &certificates.cert].map(|path| fs::read_to_string(path).unwrap());
    let combined_pem = format!("\u{feff}{}", combined_pem.concat().replace('\n', "\r\n"));
    let arguments = format!("{url} cert_file=combined.pem key_file=combined.pem {LONG_TIMEOUT}");
    let nginx = build_api_config(&arguments, "quota=10r/h")
        .file("combined.pem", combined_pem)
        .start();
    assert_eq!(get_source(&nginx.send(&build_keyed_request("a"))), "redis");
}

#[test]
fn logs_remedy_for_each_tls_error() {
    let (certificates, untrusted) = (Certificates::generate(), Certificates::generate());
    let start_redis = |settings| {
        Redis::start_with_settings(&format!(
            "{}\n{settings}",
            format_tls_settings(&certificates)
        ))
    };
    let tls_server = start_redis("bind 127.0.0.1 127.0.0.2");
    let mutual_tls = start_redis("tls-auth-clients yes");
    let mutual_tls12 = start_redis("tls-auth-clients yes\ntls-protocols TLSv1.2");
    let no_ecdhe = start_redis("tls-protocols TLSv1.2\ntls-ciphers AES128-SHA");
    let plaintext = Redis::start();
    let format_url = |redis: &Redis| with_tls(&redis.url(), &certificates);
    for (arguments, remedy) in [
        (
            with_tls(&tls_server.url(), &untrusted),
            "issuer's certificate in ca_file=",
        ),
        (
            format_url(&tls_server).replace("127.0.0.1", "127.0.0.2"),
            "use a host from its subjectAltName",
        ),
        (tls_server.url(), "use rediss://"),
        (format_url(&plaintext), "or use redis://"),
        (format_url(&mutual_tls), "give cert_file= and key_file="),
        (format_url(&mutual_tls12), "give cert_file= and key_file="),
        (
            format!(
                "{} {}",
                format_url(&mutual_tls),
                format_client_files(&untrusted)
            ),
            "that the server trusts",
        ),
        (format_url(&no_ecdhe), "with an ECDHE cipher"),
    ] {
        build_api_config(&arguments, "quota=10r/h")
            .start()
            .wait_for_log(remedy);
    }
}

#[test]
fn rejects_invalid_client_certificate_files() {
    let (certificates, untrusted) = (Certificates::generate(), Certificates::generate());
    for (cert, key, message) in [
        (
            &certificates.key,
            &certificates.key,
            "cert_file= holds no certificate",
        ),
        (
            &certificates.cert,
            &certificates.cert,
            "key_file= holds no private key",
        ),
        (
            &certificates.cert,
            &untrusted.key,
            "cannot be used together",
        ),
    ] {
        let (cert, key) = (cert.display(), key.display());
        let arguments = format!("rediss://localhost cert_file={cert} key_file={key}");
        let check = Config::new(format!("origin_limit_redis main {arguments};")).check();
        assert!(
            !check.ok && check.output.contains(message),
            "{}",
            check.output
        );
    }
}

#[test]
fn skips_unreadable_file_in_system_store() {
    let certificates = Certificates::generate();
    let (redis, store_directory) = (
        Redis::start_with_tls(&certificates),
        tempfile::tempdir().unwrap(),
    );
    fs::copy(&certificates.ca, store_directory.path().join("ca.pem")).unwrap();
    fs::write(
        store_directory.path().join("bad.pem"),
        "-----BEGIN CERTIFICATE-----\n!",
    )
    .unwrap();
    let start_node = |redis: &str| {
        build_api_config(&format!("{redis} {LONG_TIMEOUT}"), "quota=10r/h")
            .env("SSL_CERT_DIR", store_directory.path().display())
            .env(
                "SSL_CERT_FILE",
                store_directory.path().join("absent.pem").display(),
            )
            .start()
    };
    let system_roots = redis.url().replace("redis://", "rediss://");
    for url in [&with_tls(&redis.url(), &certificates), &system_roots] {
        assert_eq!(
            get_source(&start_node(url).send(&build_keyed_request("a"))),
            "redis"
        );
    }
    // With `ca_file=`, the system store is ignored.
    let nginx = start_node(&with_tls(&redis.url(), &Certificates::generate()));
    assert_eq!(
        get_source(&nginx.send(&build_keyed_request("a"))),
        "fallback"
    );
}

#[test]
fn connects_to_cluster_with_acl_user_and_dns_only_certificate() {
    let certificates = Certificates::generate_for_names("DNS:localhost");
    let cluster = Cluster::start_with_settings(&format!(
        "{}\n{}",
        format_tls_settings(&certificates),
        read_minimal_acl_user(Some("in a cluster"))
    ));
    let _nodes = assert_shared(&format!(
        "{} cluster password_file=password",
        with_tls(
            &cluster.primaries[0]
                .url()
                .replace("//127.0.0.1", "//nginx@localhost"),
            &certificates
        )
    ));
    for primary in &cluster.primaries {
        assert_eq!(primary.get_info_field("errorstat_NOPERM:count="), 0);
        assert!(
            primary
                .query::<String>("CLIENT LIST")
                .contains("user=nginx")
        );
    }
}

#[testbed::requires(redis7)]
#[test]
fn verifies_cluster_node_by_announced_host_name() {
    // The seed URL uses an IP address that differs from the one that the cluster announces.
    let certificates = Certificates::generate_for_names("DNS:shard.test,IP:127.0.0.2");
    let cluster = Cluster::start_with_settings(&format!(
        "{}\nbind 127.0.0.1 127.0.0.2\ncluster-announce-ip 127.0.0.1",
        format_tls_settings(&certificates)
    ));
    let url = cluster.primaries[0].url().replace("127.0.0.1", "127.0.0.2");
    let arguments = format!("{} cluster", with_tls(&url, &certificates));
    assert!(wait_for_connect_error(&arguments).contains("certificate"));

    for primary in &cluster.primaries {
        primary.run_command("CONFIG SET cluster-announce-hostname shard.test");
    }
    testbed::wait_until("the host names to propagate", || {
        let nodes: String = cluster.primaries[0].query("CLUSTER NODES");
        nodes.matches("shard.test").count() == 3
    });
    assert_shared(&arguments);
}

#[test]
fn connects_to_sentinel_with_mutual_tls_and_dns_only_certificate() {
    let certificates = Certificates::generate_for_names("DNS:localhost");
    let group = Sentinel::start_with_settings(&format!(
        "{}\ntls-auth-clients yes",
        format_tls_settings(&certificates)
    ));
    let url = group.sentinel.url().replace("127.0.0.1", "localhost");
    assert_shared(&format!(
        "{} {} sentinel={}",
        with_tls(&url, &certificates),
        format_client_files(&certificates),
        Sentinel::MASTER
    ));
}
