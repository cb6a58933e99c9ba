//! The cryptography provider and certificate verification of all TLS clients.

mod errors;
mod verifier;

use rustls::crypto::CryptoProvider;
use rustls::{ClientConfig, ConfigBuilder, WantsVerifier};

pub use self::errors::TlsErrorHints;
pub use self::verifier::{ServerVerifier, TrustStore};

/// Makes `ring` the provider that `ureq` uses. Calls after the first have no effect.
///
/// `ureq`'s own default is AWS-LC, which would be a second cryptography library in the module.
pub fn install_tls_provider() {
    let _ = create_provider().install_default();
}

/// Returns a builder for a TLS 1.2 and 1.3 client that uses `ring`.
pub fn create_client_builder() -> ConfigBuilder<ClientConfig, WantsVerifier> {
    ClientConfig::builder_with_provider(create_provider().into())
        .with_safe_default_protocol_versions()
        .expect("ring supports the default TLS versions")
}

#[expect(
    deprecated,
    reason = "ring lacks post-quantum key exchange, which these clients do not need"
)]
fn create_provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}
