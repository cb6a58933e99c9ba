//! The TLS client configuration of an `origin_limit_redis`.

use std::io;
use std::path::Path;
use std::sync::Arc;

use rustls::client::Resumption;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, ClientConnection, RootCertStore};

use super::address::Address;
use super::files::read_file;
use crate::config::{ConfigError, RedisSpec};
use crate::crypto::{ServerVerifier, TlsErrorHints, TrustStore, create_client_builder};

pub(super) const TLS_ERROR_HINTS: TlsErrorHints = TlsErrorHints {
    ca_option: "ca_file=",
    client_certificate: "give cert_file= and key_file= with an unexpired certificate that the server trusts",
    plaintext_server: "check that the server is responsive and the port is its tls-port, or use redis://",
};

#[derive(Clone)]
pub(super) struct Tls {
    config: ClientConfig,
    trust_store: Arc<TrustStore>,
    /// The host names in the URLs.
    hosts: Vec<ServerName<'static>>,
}

impl Tls {
    pub fn new(
        spec: &RedisSpec,
        base_directory: &Path,
        addresses: &[Address],
    ) -> Result<Self, ConfigError> {
        let trust_store = match &spec.ca_file {
            Some(path) => {
                TrustStore::from_ca_file(read_certificates("ca_file", base_directory, path)?)
                    .map_err(|error| {
                        let problem =
                            format_args!("ca_file= holds an invalid certificate ({error})");
                        ConfigError::conflict(problem, "replace it")
                    })?
            }
            None => {
                // An unreadable file in the system store is skipped, and the others are loaded.
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
                TrustStore::from_roots(roots)
            }
        };
        // `create_client` replaces this verifier, which trusts no certificate.
        let builder = create_client_builder().with_root_certificates(RootCertStore::empty());
        let mut config = match &spec.client_files {
            Some((chain, key)) => builder
                .with_client_auth_cert(
                    read_certificates("cert_file", base_directory, chain)?,
                    read_key(base_directory, key)?,
                )
                .map_err(|error| {
                    ConfigError::conflict(
                        format_args!("cert_file= and key_file= cannot be used together ({error})"),
                        "give an X.509 version 3 certificate and its own key",
                    )
                })?,
            None => builder.with_no_client_auth(),
        };
        // Resumption requires the same verifier instance, and each connection has its own.
        config.resumption = Resumption::disabled();
        let hosts = addresses.iter().filter_map(Address::host);
        Ok(Self {
            config,
            trust_store: Arc::new(trust_store),
            hosts: hosts
                .filter_map(parse_server_name)
                .filter(is_dns_name)
                .collect(),
        })
    }

    /// Creates a TLS client for `host`. `announced_host` is its `cluster-announce-hostname`, if
    /// any.
    ///
    /// Clusters and sentinels report IP addresses, which few certificates contain. If `host` is an
    /// IP address, the certificate may instead match any host name in the URLs.
    pub fn create_client(
        &self,
        host: &str,
        announced_host: Option<&str>,
    ) -> io::Result<ClientConnection> {
        let mut names = Vec::from_iter(
            [host]
                .into_iter()
                .chain(announced_host)
                .filter_map(parse_server_name),
        );
        if !names.first().is_some_and(is_dns_name) {
            names.extend(self.hosts.iter().cloned());
        }
        let sni_name = names
            .iter()
            .find(|name| is_dns_name(name))
            .or(names.first());
        let sni_name = sni_name.cloned().ok_or_else(|| {
            io::Error::other("invalid TLS server name; use a DNS name or an IP address")
        })?;
        let mut config = self.config.clone();
        let verifier = ServerVerifier::new(self.trust_store.clone(), names);
        config
            .dangerous()
            .set_certificate_verifier(Arc::new(verifier));
        ClientConnection::new(Arc::new(config), sni_name).map_err(io::Error::other)
    }
}

fn parse_server_name(host: &str) -> Option<ServerName<'static>> {
    ServerName::try_from(host.to_owned()).ok()
}

fn is_dns_name(name: &ServerName) -> bool {
    matches!(name, ServerName::DnsName(_))
}

fn read_pem(parameter: &str, base_directory: &Path, path: &Path) -> Result<Vec<u8>, ConfigError> {
    let file = read_file(parameter, base_directory, path)?;
    // Concatenated PEM files may have a byte order mark before each block.
    let text = String::from_utf8_lossy(&file).replace('\u{feff}', "");
    Ok(text.into_bytes())
}

fn read_certificates(
    parameter: &str,
    base_directory: &Path,
    path: &Path,
) -> Result<Vec<CertificateDer<'static>>, ConfigError> {
    let pem = read_pem(parameter, base_directory, path)?;
    let certificates: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&pem).collect();
    let certificates = certificates
        .ok()
        .filter(|certificates| !certificates.is_empty());
    certificates.ok_or_else(|| {
        ConfigError::conflict(
            format_args!("{parameter}= holds no certificate"),
            "name a PEM file",
        )
    })
}

fn read_key(base_directory: &Path, path: &Path) -> Result<PrivateKeyDer<'static>, ConfigError> {
    PrivateKeyDer::from_pem_slice(&read_pem("key_file", base_directory, path)?).map_err(|_| {
        ConfigError::conflict(
            "key_file= holds no private key",
            "name a PEM file with a key that has no passphrase",
        )
    })
}
