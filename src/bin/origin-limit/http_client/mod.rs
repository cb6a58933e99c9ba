//! The HTTP client that the commands share.

mod tls;

use std::path::{Path, PathBuf};
use std::time::Duration;

use origin_limit::crypto::TrustStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use ureq::Agent;
use ureq::http::Uri;
use ureq::unversioned::resolver::DefaultResolver;
use ureq::unversioned::transport::{ConnectProxyConnector, Connector, TcpConnector};

use self::tls::TlsConnector;
use crate::error::CommandError;

/// The maximum number of idle keepalive connections per host.
pub const MAX_CONNECTIONS: usize = 16;

#[derive(Debug, clap::Args)]
pub struct ClientOptions {
    /// Trust the certificates in this PEM file, and not the public authorities
    #[arg(long, value_name = "PATH")]
    ca_file: Option<PathBuf>,
}

impl ClientOptions {
    /// Creates an agent that does not follow redirects, which could send a key to another host.
    pub fn create_agent(&self, timeout: Duration) -> Result<Agent, CommandError> {
        let trust_store = match &self.ca_file {
            Some(path) => read_ca_file(path)?,
            None => {
                TrustStore::from_roots(webpki_roots::TLS_SERVER_ROOTS.iter().cloned().collect())
            }
        };
        let connector =
            ().chain(ConnectProxyConnector::default())
                .chain(TcpConnector::default())
                .chain(TlsConnector::new(trust_store));
        let config = Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .max_idle_connections(MAX_CONNECTIONS)
            .max_idle_connections_per_host(MAX_CONNECTIONS)
            .timeout_global(Some(timeout))
            .user_agent(concat!("origin-limit/", env!("CARGO_PKG_VERSION")));
        Ok(Agent::with_parts(
            config.build(),
            connector,
            DefaultResolver::default(),
        ))
    }
}

/// Parses an `http` or `https` URL. The error omits `text`, which may contain a key.
pub fn parse_url(text: &str) -> Result<Uri, CommandError> {
    let url =
        (text.parse::<Uri>().ok()).filter(|url| matches!(url.scheme_str(), Some("http" | "https")));
    Ok(url.ok_or("the URL is not a valid one that starts with http:// or https://")?)
}

fn read_ca_file(path: &Path) -> Result<TrustStore, CommandError> {
    let pem = std::fs::read(path).map_err(|error| format!("{}: {error}", path.display()))?;
    let certificates = Vec::from_iter(CertificateDer::pem_slice_iter(&pem).flatten());
    if certificates.is_empty() {
        return Err(format!("{} holds no PEM certificate", path.display()).into());
    }
    TrustStore::from_ca_file(certificates).map_err(|error| {
        format!(
            "{} holds an invalid certificate ({error}); replace it",
            path.display()
        )
        .into()
    })
}
