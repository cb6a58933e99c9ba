//! Parses the `origin_limit_usage` directive.

use super::ConfigError;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UsageSpec {
    pub zones: Vec<String>,
}

impl UsageSpec {
    pub fn parse(arguments: &[&str]) -> Result<Self, ConfigError> {
        let mut zones = Vec::new();
        for &argument in arguments {
            let name = argument
                .strip_prefix("zone=")
                .filter(|name| !name.is_empty());
            let name = name
                .ok_or_else(|| ConfigError::invalid_value(argument, "zone=NAME"))?
                .to_owned();
            if zones.contains(&name) {
                return Err(ConfigError::Duplicate(argument.to_owned()));
            }
            zones.push(name);
        }
        Ok(Self { zones })
    }
}
