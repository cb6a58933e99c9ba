//! TLS error messages that name their remedy.

use std::io::{self, ErrorKind};

use rustls::{AlertDescription as Alert, CertificateError, Error};

/// The option names and remedies that differ between the module and the command.
pub struct TlsErrorHints {
    /// The option that names the trusted certificates.
    pub ca_option: &'static str,
    /// The remedy when the server requires or rejects a client certificate.
    pub client_certificate: &'static str,
    /// The remedy when the server does not use TLS.
    pub plaintext_server: &'static str,
}

impl TlsErrorHints {
    /// Appends a remedy to a TLS error. Other I/O errors are returned unchanged.
    pub fn annotate_error(&self, error: io::Error) -> io::Error {
        match error.get_ref().and_then(|source| source.downcast_ref()) {
            Some(tls_error) => io::Error::new(error.kind(), self.format_error(tls_error)),
            None => error,
        }
    }

    /// Like [`Self::annotate_error`], and also covers a timeout or a close during the handshake.
    pub fn annotate_handshake_error(&self, error: io::Error) -> io::Error {
        let problem = match error.kind() {
            ErrorKind::WouldBlock | ErrorKind::TimedOut => "timed out",
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => "the connection was closed",
            _ => return self.annotate_error(error),
        };
        let remedy = self.plaintext_server;
        io::Error::other(format!("{problem} during the TLS handshake; {remedy}"))
    }

    fn format_error(&self, error: &Error) -> String {
        let remedy = match error {
            Error::InvalidCertificate(error) => return self.format_certificate_error(error),
            Error::InvalidMessage(_) => self.plaintext_server,
            Error::AlertReceived(
                Alert::CertificateRequired
                | Alert::UnknownCA
                | Alert::BadCertificate
                | Alert::UnsupportedCertificate
                | Alert::CertificateExpired
                | Alert::CertificateRevoked
                | Alert::CertificateUnknown
                | Alert::DecryptError,
            ) => self.client_certificate,
            // TLS 1.2 has no alert of its own for a missing client certificate.
            Error::AlertReceived(Alert::HandshakeFailure) => {
                let remedy = self.client_certificate;
                return format!("{error}; {PROTOCOL_REMEDY}, or {remedy}");
            }
            Error::AlertReceived(Alert::ProtocolVersion | Alert::InsufficientSecurity)
            | Error::PeerIncompatible(_) => PROTOCOL_REMEDY,
            _ => "check the TLS settings and the log of the server and of any proxy before it",
        };
        format!("{error}; {remedy}")
    }

    fn format_certificate_error(&self, error: &CertificateError) -> String {
        use CertificateError::*;
        let ca_option = self.ca_option;
        let description = match (error, get_webpki_error(error)) {
            (UnknownIssuer | BadSignature, _) | (_, Some(webpki::Error::CaUsedAsEndEntity)) => {
                format!("is not trusted; put it or its issuer's certificate in {ca_option}")
            }
            (Expired | ExpiredContext { .. }, _) => {
                "has expired; renew it, or correct this host's clock".to_owned()
            }
            (NotValidYet | NotValidYetContext { .. }, _) => {
                "is not valid yet; correct this host's clock, or reissue it".to_owned()
            }
            (NotValidForNameContext { expected, .. }, _) => format!(
                "is not valid for \"{}\"; use a host from its subjectAltName in the URL, \
                 or put the certificate itself in {ca_option}",
                expected.to_str()
            ),
            (InvalidPurpose | InvalidPurposeContext { .. }, _) => {
                "is not for servers; reissue it with extendedKeyUsage=serverAuth".to_owned()
            }
            (_, Some(webpki::Error::UnsupportedCertVersion)) => {
                "is not X.509 version 3; reissue it with a subjectAltName extension".to_owned()
            }
            (
                UnsupportedSignatureAlgorithmContext { .. }
                | UnsupportedSignatureAlgorithmForPublicKeyContext { .. },
                _,
            ) => format!("uses an unsupported algorithm; {ALGORITHM_REMEDY}"),
            _ => format!("is invalid ({error}); {ALGORITHM_REMEDY}"),
        };
        format!("the server's certificate {description}")
    }
}

const PROTOCOL_REMEDY: &str = "enable TLS 1.3, or TLS 1.2 with an ECDHE cipher, on the server";
const ALGORITHM_REMEDY: &str = "reissue it with SHA-256 and a P-256, P-384 or 2048-bit RSA key";

/// Returns the webpki error inside `error`, for those that rustls has no variant for.
pub(super) fn get_webpki_error(error: &CertificateError) -> Option<&webpki::Error> {
    match error {
        CertificateError::Other(other) => other.0.downcast_ref(),
        _ => None,
    }
}
