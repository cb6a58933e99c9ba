//! Server certificates that are themselves in `ca_file=` or `--ca-file`.

use std::net::TcpListener;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, thread};

use origin_limit::crypto::{ServerVerifier, TrustStore, install_tls_provider};
use rustls::client::danger::ServerCertVerifier;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ServerConfig, ServerConnection};
use testbed::redis::Redis;
use testbed::{Certificates, Config};

use super::super::nodes::build_api_config;
use super::super::servers::{assert_shared, with_tls};
use super::wait_for_connect_error;

/// Runs `openssl` with `arguments` in the directory of `certificates`.
fn run_openssl(certificates: &Certificates, arguments: &str) {
    let output = Command::new("openssl")
        .args(arguments.split_whitespace())
        .current_dir(certificates.cert.parent().unwrap())
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
}

/// Returns a self-signed certificate that is valid for two days, and is its own `ca` file.
fn generate_self_signed(options: &str) -> Certificates {
    let mut certificates = Certificates::generate();
    certificates.ca = certificates.cert.clone();
    let command = "req -x509 -days 2 -subj /CN=redis -key key.pem -out cert.pem";
    run_openssl(&certificates, &format!("{command} {options}"));
    certificates
}

#[test]
fn accepts_self_signed_certificate_in_ca_file() {
    for options in [
        "",
        "-addext subjectAltName=IP:127.0.0.1",
        "-addext subjectAltName=DNS:other.test",
        "-addext basicConstraints=critical,CA:FALSE",
    ] {
        let certificates = generate_self_signed(options);
        let redis = Redis::start_with_tls(&certificates);
        assert_shared(&with_tls(&redis.url(), &certificates));
    }
}

#[test]
fn accepts_issued_certificate_in_ca_file_without_its_issuer() {
    let mut certificates = Certificates::generate();
    let redis = Redis::start_with_tls(&certificates);
    certificates.ca = certificates.cert.clone();
    assert_shared(&with_tls(&redis.url(), &certificates));
}

#[test]
fn rejects_other_self_signed_certificate_with_same_subject() {
    let [presented, trusted] = [""; 2].map(generate_self_signed);
    let redis = Redis::start_with_tls(&presented);
    assert!(
        wait_for_connect_error(&with_tls(&redis.url(), &trusted))
            .contains("is not trusted; put it")
    );
}

#[test]
fn rejects_expired_or_version_1_certificate_in_ca_file() {
    let expired = generate_self_signed("");
    run_openssl(
        &expired,
        "x509 -in cert.pem -key key.pem -days -1 -out cert.pem",
    );
    let redis = Redis::start_with_tls(&expired);
    assert!(
        wait_for_connect_error(&with_tls(&redis.url(), &expired)).contains("has expired; renew it")
    );

    let version_1 = generate_self_signed("-config /dev/null");
    let redis = Redis::start_with_tls(&version_1);
    assert!(
        wait_for_connect_error(&with_tls(&redis.url(), &version_1))
            .contains("is not X.509 version 3")
    );
}

#[test]
fn accepts_pinned_certificate_only_within_validity_period() {
    const DAY: u64 = 86_400;
    for options in ["", "-addext basicConstraints=critical,CA:FALSE"] {
        let certificate =
            CertificateDer::from_pem_file(&generate_self_signed(options).cert).unwrap();
        let trust_store = TrustStore::from_ca_file(vec![certificate.clone()]).unwrap();
        let verifier = ServerVerifier::new(Arc::new(trust_store), Vec::new());
        let (server_name, now) = ("localhost".try_into().unwrap(), UnixTime::now().as_secs());
        for (seconds, expected) in [
            (now - DAY, false),
            (now + DAY, true),
            (now + 3 * DAY, false),
        ] {
            let time = UnixTime::since_unix_epoch(Duration::from_secs(seconds));
            let result = verifier.verify_server_cert(&certificate, &[], &server_name, &[], time);
            assert_eq!(result.is_ok(), expected, "{options}: {result:?}");
        }
    }
}

#[test]
fn rejects_pinned_certificate_from_server_without_its_private_key() {
    install_tls_provider();
    let [pinned, other] = [""; 2].map(generate_self_signed);
    for version in rustls::ALL_VERSIONS {
        let other_key = PrivateKeyDer::from_pem_file(&other.key).unwrap();
        let provider = CryptoProvider::get_default().unwrap();
        let mismatched_key = CertifiedKey::new(
            vec![CertificateDer::from_pem_file(&pinned.cert).unwrap()],
            provider.key_provider.load_private_key(other_key).unwrap(),
        );
        let config = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[version])
            .unwrap()
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(mismatched_key)));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("redis://{}", listener.local_addr().unwrap());
        let server = thread::spawn(move || {
            let mut connection = ServerConnection::new(Arc::new(config)).unwrap();
            connection.complete_io(&mut listener.accept().unwrap().0)
        });
        let nginx = build_api_config(&with_tls(&url, &pinned), "quota=10r/h").start();
        let error = server.join().unwrap().unwrap_err();
        assert!(error.to_string().contains("DecryptError"), "{error}");
        nginx.wait_for_log("is unavailable");
    }
}

#[test]
fn command_accepts_self_signed_certificate_in_ca_file() {
    let [certificates, untrusted] = [""; 2].map(generate_self_signed);
    let nginx = Config::new(
        "origin_limit_zone $uri zone=api:64k quota=10r/h;
         server {
             listen @ADDR@ ssl; ssl_certificate cert.pem; ssl_certificate_key key.pem;
             location / { origin_limit_api; }
         }",
    )
    .file("cert.pem", fs::read(&certificates.cert).unwrap())
    .file("key.pem", fs::read(&certificates.key).unwrap())
    .start();
    let run_command = |trusted: &Certificates| {
        Command::new(env!("CARGO_BIN_EXE_origin-limit"))
            .args([
                "bans",
                &format!("https://{}/", nginx.addr()),
                "--zone",
                "api",
            ])
            .arg("--ca-file")
            .arg(&trusted.ca)
            .output()
            .unwrap()
    };
    let output = run_command(&certificates);
    assert!(output.status.success(), "{output:?}");
    let output = run_command(&untrusted);
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(
        !output.status.success() && stderr.contains("certificate in --ca-file"),
        "{output:?}"
    );
}

#[test]
fn logs_remedy_for_load_probe_with_self_signed_certificate() {
    let certificates = generate_self_signed("");
    let nginx = Config::new(
        "origin_limit_zone all zone=budget:64k rate=100r/s;
         upstream gated {
             server @ADDR2@;
             origin_limit zone=budget;
             origin_limit_adaptive zone=budget probe=https://@ADDR@/;
         }
         server { listen @ADDR@ ssl; ssl_certificate cert.pem; ssl_certificate_key key.pem; }",
    )
    .file("cert.pem", fs::read(&certificates.cert).unwrap())
    .file("key.pem", fs::read(&certificates.key).unwrap())
    .start();
    nginx.wait_for_log("with a publicly trusted certificate, or use http://");
}
