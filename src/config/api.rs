//! Parses the `origin_limit_api` directive.

use std::path::PathBuf;

use super::{ConfigError, Param, Params};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ApiSpec {
    pub write: bool,
    pub remote: bool,
    pub token_file: Option<PathBuf>,
}

impl ApiSpec {
    pub fn parse(arguments: &[&str]) -> Result<Self, ConfigError> {
        let mut params = Params::new(arguments);
        let (write, remote) = (params.take_param("write=")?, params.take_param("remote=")?);
        let token_file = params.take_param("token_file=")?;
        params.check_consumed()?;
        let parse_switch = |param: Option<Param>| {
            param.map_or(Ok(false), |param| {
                param.parse_choice(&[("on", true), ("off", false)])
            })
        };
        let parse_path = |param: Param| {
            param
                .require_non_empty("the path of a file")
                .map(PathBuf::from)
        };
        Ok(Self {
            write: parse_switch(write)?,
            remote: parse_switch(remote)?,
            token_file: token_file.map(parse_path).transpose()?,
        })
    }
}
