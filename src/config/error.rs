//! Errors in a directive's arguments.

use std::fmt::Display;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ConfigError {
    #[error("invalid value \"{word}\": use {expected}")]
    InvalidValue { word: String, expected: String },
    #[error("unknown parameter \"{word}\": use {known}")]
    UnknownParameter { word: String, known: String },
    #[error("duplicate \"{0}\": give it once")]
    Duplicate(String),
    /// Arguments that are individually valid, but conflict or require a missing argument.
    #[error("{problem}: {fix}")]
    Conflict { problem: String, fix: String },
}

impl ConfigError {
    pub fn invalid_value(word: &str, expected: impl Display) -> Self {
        Self::InvalidValue {
            word: word.to_owned(),
            expected: expected.to_string(),
        }
    }

    pub fn conflict(problem: impl Display, fix: impl Display) -> Self {
        Self::Conflict {
            problem: problem.to_string(),
            fix: fix.to_string(),
        }
    }
}
