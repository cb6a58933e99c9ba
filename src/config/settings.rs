//! Parses the directives that configure the status, log level and headers of a response.

use super::{ConfigError, Param};

/// Parses the argument of `origin_limit_status`.
pub fn parse_status(argument: &str) -> Result<u16, ConfigError> {
    Param::positional(argument)
        .parse_u32(400..=599)
        .map(|status| status as u16)
}

/// Parses `on` or `off`.
pub fn parse_switch(argument: &str) -> Result<bool, ConfigError> {
    Param::positional(argument).parse_choice(&[("on", true), ("off", false)])
}

/// The argument of `origin_limit_log_level`. The discriminants are nginx's `NGX_LOG_*` values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogLevel {
    Error = 4,
    Warn = 5,
    Notice = 6,
    Info = 7,
}

impl LogLevel {
    pub fn parse(argument: &str) -> Result<Self, ConfigError> {
        Param::positional(argument).parse_choice(&[
            ("info", Self::Info),
            ("notice", Self::Notice),
            ("warn", Self::Warn),
            ("error", Self::Error),
        ])
    }

    /// Returns the level for logging delays, which is one step less severe than that for refusals.
    pub fn to_delay_level(self) -> Self {
        match self {
            Self::Error => Self::Warn,
            Self::Warn => Self::Notice,
            Self::Notice | Self::Info => Self::Info,
        }
    }
}

/// A version of the IETF's RateLimit header fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeaderDraft {
    Version10,
    Version12,
}

/// The arguments of `origin_limit_headers`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeaderStyle {
    pub x_ratelimit: bool,
    pub tier: bool,
    pub draft: Option<HeaderDraft>,
}

impl HeaderStyle {
    pub const DEFAULT: Self = Self {
        x_ratelimit: true,
        tier: true,
        draft: None,
    };
    pub const OFF: Self = Self {
        x_ratelimit: false,
        tier: false,
        draft: None,
    };

    pub fn parse(arguments: &[&str]) -> Result<Self, ConfigError> {
        let mut style = Self::OFF;
        for &argument in arguments {
            match argument {
                "x-ratelimit" => style.x_ratelimit = true,
                "tier" => style.tier = true,
                "draft-10" if arguments.contains(&"draft-12") => {
                    return Err(ConfigError::conflict(
                        "draft-10 and draft-12 define the same fields",
                        "keep one of them",
                    ));
                }
                "draft-10" => style.draft = Some(HeaderDraft::Version10),
                "draft-12" => style.draft = Some(HeaderDraft::Version12),
                "off" if arguments.len() == 1 => {}
                _ => {
                    let expected =
                        "any of x-ratelimit, tier and draft-10 or draft-12, or off by itself";
                    return Err(ConfigError::invalid_value(argument, expected));
                }
            }
        }
        Ok(style)
    }
}
