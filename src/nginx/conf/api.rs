//! `origin_limit_api`.

use std::fs;

use crate::api::AccessPolicy;
use crate::config::{ApiSpec, ConfigError, extract_secret};
use crate::nginx::sys::parser::{ConfigFailure, Parser, SourceLocation, to_path};

pub struct Api {
    pub access: AccessPolicy,
    pub location: SourceLocation,
}

impl Api {
    pub fn new(parser: &Parser, spec: ApiSpec) -> Result<Self, ConfigFailure> {
        let read_token = |file| {
            let file = to_path(&parser.cycle().conf_prefix).join(file);
            let create_error = |problem: &dyn std::fmt::Display, remedy| {
                ConfigError::conflict(
                    format_args!("\"token_file={}\" {problem}", file.display()),
                    remedy,
                )
            };
            let bytes = fs::read(&file).map_err(|error| {
                create_error(
                    &format_args!("cannot be read ({error})"),
                    "name a file that holds the token",
                )
            })?;
            let token = extract_secret(&bytes).filter(|token| !token.contains(char::is_control));
            (token.map(str::to_owned)).ok_or_else(|| {
                create_error(&"holds no token", "put it on the first line, in UTF-8")
            })
        };
        let token = spec.token_file.map(read_token).transpose()?;
        Ok(Self {
            access: AccessPolicy::new(spec.write, spec.remote, token.as_deref()),
            location: parser.source_location(),
        })
    }
}
