//! A temporary certificate authority.

use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

/// A new CA, and a certificate that it signed for `localhost` and `127.0.0.1`, as PEM files.
#[derive(Debug)]
pub struct Certificates {
    pub ca: PathBuf,
    pub cert: PathBuf,
    pub key: PathBuf,
    _directory: TempDir,
}

impl Certificates {
    pub fn generate() -> Self {
        Self::generate_for_names("DNS:localhost,IP:127.0.0.1")
    }

    /// Issues the certificate for `names`, in OpenSSL's `subjectAltName` syntax.
    pub fn generate_for_names(names: &str) -> Self {
        let directory = TempDir::new().expect("failed to create a temporary directory");
        let issue_certificate = |options: &str| {
            let output = Command::new("openssl")
                .args(
                    "req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256"
                        .split(' '),
                )
                .args(options.split_whitespace())
                .current_dir(&directory)
                .output()
                .expect("failed to run openssl");
            assert!(
                output.status.success(),
                "{}",
                String::from_utf8_lossy(&output.stderr)
            );
        };
        issue_certificate("-subj /CN=testbed -keyout ca.key -out ca.pem");
        issue_certificate(&format!(
            "-subj /CN=localhost -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key
             -addext subjectAltName={names}
             -addext basicConstraints=critical,CA:FALSE",
        ));
        Self {
            ca: directory.path().join("ca.pem"),
            cert: directory.path().join("cert.pem"),
            key: directory.path().join("key.pem"),
            _directory: directory,
        }
    }
}
