//! Reads the files named by `origin_limit_redis` parameters.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use crate::config::{ConfigError, extract_secret};

pub(super) struct PasswordFile {
    path: PathBuf,
    cached_password: Mutex<String>,
}

impl PasswordFile {
    pub fn open(parameter: &str, base_directory: &Path, path: &Path) -> Result<Self, ConfigError> {
        let password =
            parse_password(read_file(parameter, base_directory, path)?).ok_or_else(|| {
                ConfigError::conflict(
                    format_args!("\"{parameter}={}\" holds no password", path.display()),
                    "put it on the first line, in UTF-8",
                )
            })?;
        Ok(Self {
            path: base_directory.join(path),
            cached_password: Mutex::new(password),
        })
    }

    /// Rereads the file. Returns the cached password if the file is unreadable or empty, as during
    /// a replacement.
    pub fn read(&self) -> String {
        // Skip a FIFO: the master process has drained it, so a read would block indefinitely.
        let bytes = self.path.is_file().then(|| fs::read(&self.path).ok());
        let mut cached_password = self
            .cached_password
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        if let Some(password) = bytes.flatten().and_then(parse_password) {
            *cached_password = password;
        }
        cached_password.clone()
    }
}

pub(super) fn read_file(
    parameter: &str,
    base_directory: &Path,
    path: &Path,
) -> Result<Vec<u8>, ConfigError> {
    fs::read(base_directory.join(path)).map_err(|error| {
        ConfigError::conflict(
            format_args!("cannot read \"{parameter}={}\" ({error})", path.display()),
            "check the path",
        )
    })
}

fn parse_password(file: Vec<u8>) -> Option<String> {
    extract_secret(&file).map(str::to_owned)
}
