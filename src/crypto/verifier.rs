//! Server certificate verification.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

use super::create_provider;
use super::errors::get_webpki_error;

/// The certificates that a client trusts.
#[derive(Debug)]
pub struct TrustStore {
    roots: RootCertStore,
    /// Certificates that a server may present as its own, under any host name.
    pinned: Vec<CertificateDer<'static>>,
}

impl TrustStore {
    /// Trusts `roots` as issuers only.
    pub fn from_roots(roots: RootCertStore) -> Self {
        let pinned = Vec::new();
        Self { roots, pinned }
    }

    /// Trusts each of `certificates` as an issuer and as a server's own certificate.
    pub fn from_ca_file(certificates: Vec<CertificateDer<'static>>) -> Result<Self, Error> {
        let mut roots = RootCertStore::empty();
        for certificate in &certificates {
            roots.add(certificate.clone())?;
        }
        let pinned = certificates;
        Ok(Self { roots, pinned })
    }
}

/// Accepts an unexpired certificate that is pinned, or that chains to a root and names the server.
#[derive(Debug)]
pub struct ServerVerifier {
    trust_store: Arc<TrustStore>,
    alternative_names: Vec<ServerName<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerVerifier {
    /// A certificate may have one of `alternative_names` instead of the connection's server name.
    pub fn new(trust_store: Arc<TrustStore>, alternative_names: Vec<ServerName<'static>>) -> Self {
        Self {
            trust_store,
            alternative_names,
            algorithms: create_provider().signature_verification_algorithms,
        }
    }
}

impl ServerCertVerifier for ServerVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        server_name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let parsed = ParsedCertificate::try_from(certificate)?;
        let verify_chain = |roots: &RootCertStore, intermediates: &[CertificateDer]| {
            let algorithms = self.algorithms.all;
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                roots,
                intermediates,
                now,
                algorithms,
            )
        };
        if self.trust_store.pinned.contains(certificate) {
            // webpki checks the validity period before the CA flag and the issuer, so either of
            // those errors implies that `now` is within the period.
            return match verify_chain(&RootCertStore::empty(), &[]) {
                Err(error) if !is_issuer_error(&error) => Err(error),
                _ => Ok(ServerCertVerified::assertion()),
            };
        }
        verify_chain(&self.trust_store.roots, intermediates)?;
        let matches_certificate = |name| verify_server_name(&parsed, name).is_ok();
        if !self.alternative_names.iter().any(matches_certificate) {
            verify_server_name(&parsed, server_name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// Whether `error` is about the issuer or the `CA:TRUE` flag, which `openssl req -x509` sets.
fn is_issuer_error(error: &Error) -> bool {
    matches!(error, Error::InvalidCertificate(error)
        if *error == CertificateError::UnknownIssuer
            || get_webpki_error(error) == Some(&webpki::Error::CaUsedAsEndEntity))
}
